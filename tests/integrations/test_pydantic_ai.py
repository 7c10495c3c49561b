"""What is particular to Pydantic AI. Each `project.call()` builds the agent afresh, as a restart would."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    CombinedToolset,
    FunctionToolset,
    InstrumentationSettings,
    ModelAPIError,
    ModelHTTPError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    UserPromptPart,
    exceptions,
)
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset

import waypost
from waypost.integrations.otel import instrument

from support.clerks import failure, replayed, writer
from support.programs import program
from support.scenarios import paid
from support.world import first_time, note, notes, until


@program
def greeting(clerk, scripted):
    agent = clerk(scripted())
    return agent


@pytest.fixture
def write(async_project):
    return writer(async_project)


def test_ids_replay_and_instructions_may_change(write):
    @program
    def with_history(clerk, pay, paying, scripted):
        fresh = os.urandom(8).hex()
        agent = clerk(scripted([paying()]), tools=[pay], instructions=fresh, system_prompt=fresh)

        async def talk():
            history = [ModelRequest.user_text_prompt("Hi."), ModelRequest([UserPromptPart("Anyone?")])]
            result = await agent.run("Go.", message_history=history)
            note("ids", [result.run_id, result.conversation_id])
            return result.output

    project = write(with_history)
    assert (replayed(project), paid()) == ("paid 50", [("W1", 50)])
    assert notes("ids")[0] == notes("ids")[1]


def test_another_user_prompt_is_asked_about_again(write):
    project = write(greeting)
    project.waits()
    project.edit(PROMPT="Stop.")
    with project.client() as client:
        client.send("r", "end")
    project.run()
    assert len(notes("model")) == 2


def test_a_set_in_a_result_matches_in_any_order():
    from waypost.integrations.pydantic_ai._comparison import essence

    assert list({0, 8}) != list({8, 0})
    assert essence({"ids": {0, 8}}) == essence({"ids": {8, 0}})


@pytest.mark.parametrize("in_step", [False, True])
def test_tokens_count_once_against_the_budget(write, in_step):
    @program
    def budgeted(app, clerk, scripted, talk):
        agent = clerk(scripted())
        ask = app.step(talk) if in_step else talk

        @app.workflow(name="limited", budget=waypost.Budget(tokens=25))
        async def main():
            await ask()
            await waypost.receive("end")
            while True:
                await ask()

        return agent

    project = write(budgeted)
    project.waits()
    with project.client() as client:
        client.send("r", "end")
    project.blocks("over_budget")
    assert len(notes("model")) == 3


@pytest.mark.parametrize(
    ("error", "has_fallback", "requests"),
    [
        (lambda: ModelHTTPError(503, "m"), False, 3),
        (lambda: exceptions.ModelConnectionError("m", "no route"), False, 3),
        (
            lambda: ModelHTTPError.for_category(exceptions.ModelQuotaExceededError, status_code=429, model_name="m"),
            False,
            1,
        ),
        (lambda: ModelHTTPError(400, "m"), False, 1),
        (lambda: ModelHTTPError(503, "m"), True, 6),
    ],
    ids=["overloaded", "no connection", "quota", "bad request", "fallback"],
)
def test_only_waypost_retries_and_the_last_error_replays(write, error, has_fallback, requests):
    @program
    def failing(clerk, scripted, ERROR):
        def fail(info):
            note("max_retries", info.model_settings["max_retries"])
            raise ERROR()

        model = scripted(before=fail)
        agent = clerk(
            FallbackModel(model, model) if has_fallback else model, durable={"retries": waypost.Retry(2, first=0)}
        )

        async def talk():
            try:
                await agent.run("Go.")
            except* ModelAPIError as group:
                name = group.exceptions[0].model_name
            return name

    project = write(failing, ERROR=error)
    assert (replayed(project), notes("max_retries")) == ("m", [0] * requests)


def test_running_a_failed_run_again_repeats_only_the_request_that_failed(write):
    @program
    def failing_once(clerk, pay, paying, scripted):
        def fail(info):
            if notes("bank") and first_time("failed"):
                raise ModelHTTPError(401, "m")

        agent = clerk(scripted([paying()], before=fail), tools=[pay])

        return agent

    project = write(failing_once)
    assert failure(project).status_code == 401
    assert (replayed(project), paid(), len(notes("model"))) == ("paid 50", [("W1", 50)], 3)


def test_a_stream_that_breaks_is_tried_again_and_its_events_say_so(write):
    @program
    def breaking(clerk):
        async def stream(messages, info):
            yield f"try {waypost.current_try().number}"
            if first_time("broken"):
                raise ConnectionError

        async def handler(ctx, events):
            async for event in events:
                note("tries", event.origin.execution_attempt)

        agent = clerk(FunctionModel(stream_function=stream), durable={"event_stream_handler": handler})

        return agent

    project = write(breaking)
    assert (replayed(project), set(notes("tries"))) == ("try 2", {1, 2})


def test_equal_runs_at_once_keep_their_own_answers(write):
    @program
    def racing(clerk):
        async def answer(messages, info):
            if info.instructions == "slow":
                await until("fast")
            note(info.instructions)
            return ModelResponse([TextPart(info.instructions)])

        agent = clerk(FunctionModel(answer))

        async def talk():
            results = await asyncio.gather(*(agent.run("Go.", instructions=pace) for pace in ("slow", "fast")))
            return [result.output for result in results]

    project = write(racing)
    assert (replayed(project), notes("slow"), notes("fast")) == (["slow", "fast"], [True], [True])


def test_a_steps_model_retry_replays(write):
    @program
    def retrying(app, clerk, scripted):
        @app.step
        async def find() -> str:
            raise ModelRetry(note("finds", "ask for the number"))

        agent = clerk(scripted([("find", {})]), tools=[find])

        return agent

    project = write(retrying)
    assert (replayed(project), len(notes("finds"))) == ("ask for the number", 1)


def test_the_providers_client_does_not_retry(write):
    @program
    def overloaded_provider(clerk):
        import httpx2
        import openai
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        def overloaded(request):
            note("requests")
            return httpx2.Response(503, headers={"retry-after-ms": "1"}, json={})

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(overloaded))
        provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(api_key="none", http_client=http))
        agent = clerk(OpenAIChatModel("m", provider=provider), durable={"retries": 1})

        return agent

    project = write(overloaded_provider)
    assert (failure(project).status_code, len(notes("requests"))) == (503, 2)


@program
def streaming_text(agent):
    async def talk():
        async with agent.run_stream("Go.") as run:
            return "".join([text async for text in run.stream_text(delta=True)])


@program
def streaming_events(agent):
    async def talk():
        async with agent.run_stream_events("Go.") as events:
            return [event async for event in events][-1].result.output


@pytest.mark.parametrize("talk", [streaming_text, streaming_events])
def test_a_stream_goes_on_after_an_approval_and_its_handler_hears_each_event_once(write, talk):
    @program
    def listening(clerk, pay, paying, scripted):
        async def handler(ctx, events):
            async for event in events:
                note("events", event.event_kind)

        agent = clerk(scripted([paying(900), paying()]), tools=[pay], durable={"event_stream_handler": handler})

        return agent

    project = write(listening, talk)
    project.approve(*project.waits())
    assert (replayed(project), paid()) == ("paid 900 | paid 50", [("W1", 50), ("W1", 900)])
    assert [notes("events").count(kind) for kind in ("function_tool_result", "part_delta")] == [2, 1]
    assert project.explain()["spent"]["tokens"] > 0


def test_structured_output_and_dependencies(write):
    @program
    def structured(app, clerk, scripted, send):
        class Refund(BaseModel):
            cents: int

        @app.effect(unrecorded=["ctx"])
        async def repay(ctx: RunContext[object], refund: Refund, order: str) -> str:
            return ctx.deps(order, refund.cents)

        turns = [("repay", {"refund": {"cents": 5}, "order": "W1"})], [("final_result", {"cents": "x"})]
        agent = clerk(scripted(*turns, [("final_result", {"cents": 5})]), tools=[repay], output_type=Refund)

        async def talk() -> Refund:
            return (await agent.run("Go.", deps=send)).output

        app.register(Refund)

    project = write(structured)
    assert (replayed(project).cents, paid()) == (5, [("W1", 5)])


@pytest.mark.parametrize(
    "toolset",
    [
        lambda charge: FunctionToolset([charge], id="bank").prefixed("my"),
        lambda charge: DynamicToolset(
            lambda ctx: CombinedToolset([FunctionToolset([charge]).prefixed("my")]), id="bank"
        ),
        lambda charge: DynamicToolset(
            lambda ctx: FunctionToolset([charge]).prefixed("my"), id="bank", per_run_step=False
        ),
    ],
    ids=["static", "for each step", "for each run"],
)
def test_an_effect_in_a_toolset_may_reject_again_and_again(write, toolset):
    @program
    def in_a_toolset(app, clerk, paying, scripted, send, TOOLSET):
        @app.effect(rejected_on=[KeyError])
        def charge(order: str, cents: int) -> str:
            return send(order, {50: 50}[cents])

        turns = [[paying(cents, tool="my_charge")] for cents in (1, 2, 3, 50)]
        agent = clerk(scripted(*turns), toolsets=[TOOLSET()])

        return agent

    project = write(in_a_toolset, TOOLSET=toolset)
    assert replayed(project).split(" | ") == [f"It was not done. KeyError: {n}" for n in (1, 2, 3)] + ["paid 50"]
    assert paid() == [("W1", 50)]


@pytest.mark.parametrize(
    ("tool", "durable"),
    [
        (lambda delegate: Tool(delegate, durable=False), {}),
        (lambda delegate: delegate, {"plain_tools": {"delegate": "workflow"}}),
    ],
    ids=["on the tool", "on the capability"],
)
def test_an_agent_in_a_tool_waits_for_approval(write, tool, durable):
    @program
    def delegating(clerk, pay, paying, scripted, TOOL):
        cashier = clerk(scripted([paying(900)]), tools=[pay], name="cashier")

        async def delegate(ctx: RunContext[None]) -> str:
            return (await cashier.run("Pay.", usage=ctx.usage)).output

        agent = clerk(scripted([("delegate", {}), ("delegate", {})]), tools=[TOOL()], durable=durable)

        return agent

    project = write(delegating, TOOL=tool)
    for call in project.waits():
        project.approve(call)
    assert (replayed(project), paid(), len(notes("model"))) == ("paid 900 | paid 900", [("W1", 900)] * 2, 6)


def test_a_plain_tool_that_is_called_a_step_is_recorded_and_cannot_pay(write):
    @program
    def plain_tools(clerk, pay, scripted, ASKED_FOR="look"):
        def look() -> int:
            note("looks")
            return len(notes("looks"))

        async def sneak() -> str:
            return await pay("W1", 50)

        agent = clerk(scripted([(ASKED_FOR, {})]), tools=[look, sneak], durable={"plain_tools": "step"})

        return agent

    project = write(plain_tools)
    assert (replayed(project), len(notes("looks"))) == ("1", 1)
    project.edit(ASKED_FOR="sneak")
    with pytest.raises(waypost.RunFailed, match="The effect pay was called from the step"):
        project.call(run="other")
    assert paid() == []


@program
def blocking(app, clerk, pay, scripted, send, TURN):
    @app.effect(needs_approval=lambda cents: cents > 100)
    def wire(order: str, cents: int) -> str:
        send(order, cents)
        if cents == 13:
            raise OSError("no reply")
        return waypost.idempotency_key()

    agent = clerk(scripted(TURN()), tools=[wire, pay])

    @app.workflow(name="blocking")
    def main():
        try:
            said = agent.run_sync("Go.").output
        finally:
            asyncio.get_event_loop().close()  # run_sync leaves it open
        waypost.receive_sync("end")
        return said


def in_a_thread(function, *args):
    """`run_sync` sets its thread's event loop, which must not outlast the test."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_run_sync_waits_for_approvals_and_keeps_equal_calls_in_threads_apart(write):
    project = write(blocking, TURN=lambda paying: [*[paying(tool="wire")] * 12, paying(900, tool="wire"), paying(900)])
    for call in in_a_thread(project.waits):
        project.approve(call)
    keys = in_a_thread(replayed, project).split(" | ")[:-1]
    assert (len(set(keys)), paid()) == (13, [("W1", 50)] * 12 + [("W1", 900)] * 2)


def test_run_sync_blocks_on_a_doubt(write):
    project = write(blocking, TURN=lambda paying: [paying(13, tool="wire")])
    in_a_thread(project.blocks, "in_doubt")
    assert (paid(), len(notes("model"))) == ([("W1", 13)], 1)


def test_a_slow_thread_keeps_its_place(write):
    @program
    def in_threads(app, clerk, paying, scripted, send):
        @app.effect
        def wire(order: str, cents: int) -> str:
            return send(order, cents)

        def refund(order: str, cents: int) -> str:
            time.sleep(0.2 if order == "first" else 0)
            note("started", order)
            return wire("W1", cents)

        turn = [paying(order=order, tool="refund") for order in ("first", "second")]
        agent = clerk(scripted(turn), tools=[refund], durable={"plain_tools": "workflow"})

        return agent

    project = write(in_threads)
    assert (replayed(project), notes("started")) == ("paid 50 | paid 50", ["first", "second"] * 2)


def test_a_saga_undoes_what_the_agent_did(write):
    @program
    def undoing(clerk, pay, paying, scripted, send):
        @pay.undo
        async def _(order, cents):
            send(order, -cents)

        agent = clerk(scripted([paying(5), paying(6)]), tools=[pay])

        async def talk():
            async with waypost.saga():
                await agent.run("Go.")
                raise ValueError

    project = write(undoing)
    assert isinstance(failure(project), ValueError)
    assert paid() == [("W1", -6), ("W1", -5), ("W1", 5), ("W1", 6)]


def test_messages_can_be_the_state_of_a_loop(write):
    @program
    def looping(clerk, pay, paying, scripted):
        agent = clerk(scripted([paying()]), tools=[pay])

        async def turn(history):
            note("passes")
            history = (await agent.run(await waypost.receive("say"), message_history=history)).all_messages()
            return waypost.Done(len(history)) if len(history) > 4 else history

        async def talk():
            return await waypost.loop(turn, [])

    project = write(looping)
    for _ in range(2):
        project.waits()
        with project.client() as client:
            client.send("r", "say", "Hello.")
    assert (replayed(project), paid(), len(notes("model"))) == (6, [("W1", 50)], 3)


def test_the_history_is_not_stored_with_each_request(write):
    @program
    def reading(app, clerk, scripted):
        @app.step
        async def read(page: int) -> str:
            return os.urandom(1000).hex()

        agent = clerk(scripted(*[[("read", {"page": page})] for page in range(30)]), tools=[read])

        async def talk():
            await agent.run("Go.")

    project = write(reading)
    project.waits()
    assert sum(len(value) for row in project.dump() for value in row.values() if isinstance(value, bytes)) < 200_000


def test_a_replayed_request_makes_no_span(write):
    @program
    def instrumented(clerk, scripted):
        class Noting(SpanProcessor):
            def on_end(self, span):
                note("spans", span.name.split()[0])

        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(Noting())
        agent = clerk(scripted(), capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))])

        return agent

    project = write(instrumented)
    replayed(project)
    assert notes("spans").count("chat") == 1


def test_outside_a_run_it_is_an_ordinary_agent(write):
    assert asyncio.run(write(greeting).load().talk()) == "hello"


def test_waypost_spans_tell_requests_from_tools_even_when_they_fail(write):
    @program
    def traced(app, clerk, scripted):
        class Noting(SpanProcessor):
            def on_end(self, span):
                if span.attributes.get("waypost.kind"):
                    note("spans", span.name)

        def fail(info):
            if first_time("failed"):
                raise ConnectionError

        def look() -> None: ...

        instrument(app, tracer_provider=(provider := TracerProvider(shutdown_on_exit=False)))
        provider.add_span_processor(Noting())
        durable = {"plain_tools": "step", "retries": waypost.Retry(1, first=0)}
        agent = clerk(scripted([("look", {})], before=fail), tools=[look], durable=durable)

        return agent

    project = write(traced)
    replayed(project)
    request, tool = "chat function:answer:stream", "execute_tool look"
    assert notes("spans") == [request, request, tool, request]


def test_an_agent_without_the_capability_blocks_if_it_answers_otherwise_and_the_brief_has_its_payment(write):
    @program
    def unrecorded(pay, paying, scripted):
        agent = Agent(scripted([paying(50 if first_time("asked") else 60)]), tools=[pay])
        return agent

    project = write(unrecorded)
    project.waits()
    assert "a model that is not recorded" in project.blocks("diverged")
    with project.client() as client:
        client.cancel("r")
        assert "cents=50" in client.brief("r").partition("Done; do not repeat")[2]
    assert paid() == [("W1", 50)]
