"""A tool or a turn whose result is replaced or lost after it has paid."""

import asyncio
import time

import pytest
from pydantic_ai import (
    ModelRetry,
    ToolFailed,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.capabilities import Hooks

import waypost

from support.clerks import replayed, writer
from support.programs import awaited, program
from support.scenarios import paid
from support.world import note, notes


@pytest.fixture
def write(async_project):
    return writer(async_project)


@program
def losing_a_result(clerk, pay, paying, scripted, HOOK, THEN, TRIES):
    hooks = Hooks()

    async def settle(order: str, cents: int) -> str:
        await pay(order, cents)
        THEN()

    HOOK()

    twice = scripted(*[[paying(tool="settle")]] * TRIES)
    agent = clerk(twice, tools=[settle], retries=3, capabilities=[hooks], durable={"plain_tools": "workflow"})

    return agent


@program
def answering_for_it(hooks):
    hooks.on.tool_execute_error(lambda ctx, **_: "It failed.")


@program
def timing_out(hooks):
    @hooks.on.tool_execute
    async def outer(ctx, *, args, handler, **_):
        try:
            return await handler(args)
        except TimeoutError:
            return "It timed out."

    @hooks.on.tool_execute(timeout=0.8)
    async def inner(ctx, *, args, handler, **_):
        return await handler(args)


@program
def rejecting_afterwards(hooks):
    @hooks.on.after_tool_execute
    async def _(ctx, **_):
        raise ModelRetry("Try again.")


def ask_for_a_retry():
    raise ModelRetry("Try again.")


def report_a_failure():
    raise ToolFailed("No receipt.")


def refuse():
    raise waypost.Rejected("No mail.")


def break_down():
    raise OSError


def succeed():
    return "paid"


_LOSSES = {
    "retry": (ask_for_a_retry, None),
    "failure": (report_a_failure, None),
    "refusal": (refuse, None),
    "error hook": (break_down, answering_for_it),
    "hook's timeout": (lambda: awaited(asyncio.sleep(5)), timing_out),
    "after hook": (succeed, rejecting_afterwards),
}


def settling(write, loss, tries):
    then, hook = _LOSSES[loss]
    return write(losing_a_result, THEN=then, HOOK=hook, TRIES=tries)


@pytest.mark.parametrize("loss", _LOSSES)
def test_a_tool_whose_result_is_lost_after_it_paid_is_told_and_a_repeat_waits_for_a_person(write, loss):
    project = settling(write, loss, 2)
    (repeat,) = project.waits()
    with project.client() as client:
        client.deny("r", repeat)
    replayed(project)
    assert paid() == [("W1", 50)]
    assert [heard.count("Done; do not repeat") for heard in notes("model")] == [0, 1, 1]


def test_a_run_whose_model_answered_with_no_notice_resumes(write, monkeypatch):
    project = settling(write, "retry", 1)
    with monkeypatch.context() as patch:
        patch.setattr("waypost._runtime.effects.lost_results.Watch._record", lambda *_: None)
        patch.setattr("waypost._runtime.effects.lost_results.Watch.notice", lambda *_: "")
        project.waits()
    assert (replayed(project), len(notes("model"))) == ("Try again.", 2)


def test_a_turn_that_follows_a_failed_one_does_not_repeat_its_payment(write):
    @program
    def asking_again(clerk, pay, paying, scripted):
        agent = clerk(scripted([paying()]), tools=[pay])

        async def talk():
            try:
                await agent.run("Go.", usage_limits=UsageLimits(request_limit=1))
            except UsageLimitExceeded:
                await agent.run("Go.")

    project = write(asking_again)
    assert (len(project.waits()), len(project.waits()), paid()) == (1, 1, [("W1", 50)])


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])
def test_a_hook_that_times_out_in_mid_send_never_hides_the_payment(write, is_async):
    @program
    def sending_slowly(app, clerk, scripted, HOOK):
        hooks = Hooks()

        if is_async:

            @app.effect
            async def slow() -> str:
                note("bank", "sent")
                await asyncio.sleep(0.7)
                return "receipt"
        else:

            @app.effect
            def slow() -> str:
                note("bank", "sent")
                time.sleep(0.7)
                return "receipt"

        HOOK()
        agent = clerk(scripted([("slow", {})]), tools=[slow], capabilities=[hooks])

        return agent

    project = write(sending_slowly, HOOK=timing_out)
    project.waits()
    assert (notes("bank"), notes("model")[-1].count("receipt")) == (["sent"], 1)
