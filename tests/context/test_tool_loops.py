"""Through the real SDKs, against a server that refuses what the providers would."""

import contextlib
import json
import re
import signal
import ssl
import time
from dataclasses import dataclass

import pytest

import waypost
from waypost._context.tools import Callee

from support import refunds
from support.pairing import CHECKS
from support.programs import program
from support.project import KILLED, finish
from support.provider import Cut, Provider
from support.world import die_once, note, notes, together, until, until_sync

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Spares each client the time to load the system's certificates. The server speaks plain HTTP."""


@program
def openai_client(IS_ASYNC, URL):
    import openai

    http = (openai.DefaultAsyncHttpxClient if IS_ASYNC else openai.DefaultHttpxClient)(verify=NO_CERTIFICATES)
    kind = openai.AsyncOpenAI if IS_ASYNC else openai.OpenAI
    client = kind(base_url=URL, api_key="key", http_client=http, default_headers={"Connection": "close"})
    return client


@program
def anthropic_client(IS_ASYNC, URL):
    import anthropic

    http = (anthropic.DefaultAsyncHttpxClient if IS_ASYNC else anthropic.DefaultHttpxClient)(verify=NO_CERTIFICATES)
    kind = anthropic.AsyncAnthropic if IS_ASYNC else anthropic.Anthropic
    client = kind(base_url=URL, api_key="key", http_client=http, default_headers={"Connection": "close"})
    return client


@program
def refunding(app, client, FORMAT, LIMITS, OPEN_STREAM, CRASH=lambda: die_once(), IS_STORED=False):
    @dataclass
    class Card:
        number: str

    @app.step
    async def get_order(order: str) -> dict:
        """Look an order up."""
        return {"disputed": bool(notes("disputes")), "terms": "long " * 400 * (order == "bulky")}

    @app.effect(needs_approval=lambda cents: cents > 1000, rejected_on=[KeyError])
    async def pay(order: str, cents: int, card: Card | None = None) -> str:
        if card and card.number == "closed":
            raise KeyError("the card is closed")
        return note("bank", f"{order} {cents}")

    @pay.guard
    async def _(order):
        await get_order.unchanged(order)

    @app.step
    async def crash():
        CRASH()

    tools = [get_order, pay, crash, *waypost.notes.tools]
    agent = app.tool_loop(client, model=lambda: "m", system="Be kind.", tools=tools, **LIMITS)

    @app.step
    async def streamed():
        async for event in await OPEN_STREAM():
            yield event.model_dump()

    @app.workflow
    async def main(budget: int | None = None):
        if IS_STORED:
            chat = await waypost.Conversation.open("ann", FORMAT, budget=budget)
        else:
            chat = waypost.Conversation(FORMAT, budget=budget)
        chat.append({"role": "user", "content": "Refund W1."})
        return await agent(chat)

    @app.workflow
    async def listen():
        return len([event async for event in streamed()])


HELLO = [{"role": "user", "content": "hi"}]
STREAMS = {
    "openai-chat": lambda client: client.chat.completions.create(messages=HELLO, model="m", stream=True),
    "openai-responses": lambda client: client.responses.create(input=HELLO, model="m", stream=True),
    "anthropic": lambda client: client.messages.create(messages=HELLO, max_tokens=9, model="m", stream=True),
}
LOOK = ("get_order", {"order": "W1"})


@pytest.fixture(params=CHECKS)
def model(request, project, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    client = anthropic_client if request.param == "anthropic" else openai_client
    with contextlib.closing(Provider()) as provider:
        project.write(
            client,
            refunding,
            URL=provider.url,
            FORMAT=request.param,
            OPEN_STREAM=STREAMS[request.param],
            LIMITS={"max_turns": 30},
        )
        provider.format = request.param
        yield provider
    assert provider.faults == []


def last_sent(model):
    return json.dumps(model.requests[-1].get("messages") or model.requests[-1]["input"])


@pytest.mark.slow
def test_a_kill_among_parallel_calls_repeats_no_turn_and_no_payment(project, model):
    pays = [("pay", {"order": "W1", "cents": 5})] * 2
    model.script = [[LOOK], [*pays, LOOK], [("crash", {})], "Refunded."]
    project.run(exits=KILLED)
    assert (project.call(), notes("bank"), len(model.requests)) == ("Refunded.", ["W1 5"] * 2, 4)
    assert project.explain()["spent"]["tokens"] == 40
    request = json.dumps(model.requests[0])
    assert "Look an order up." in request and "Be kind." in request and '"number"' in request and "$ref" not in request


def test_what_was_refused_reaches_the_model_as_a_result(project, model):
    def pay(**more):
        return "pay", {"order": "W1", "cents": 5000} | more

    mistakes = [pay(cents="many"), pay(colour="red"), ("steal", {}), pay(cents=5, card={"number": "closed"})]
    model.script = [[LOOK], mistakes, [pay(), pay(cents=6000)], "I could not."]
    first, second = project.waits()
    note("disputes")
    with project.client() as client:
        client.approve("r", first)
        client.deny("r", second, reason="too much")
    assert (project.call(), notes("bank")) == ("I could not.", [])
    for words in ("cents does not fit", "takes no 'colour'", "no tool 'steal'", "is closed", "Stale: ", "too much"):
        assert words in last_sent(model)


def test_an_overflow_is_compacted_and_the_notes_and_payments_stay(project, model):
    model.most_characters = 4000
    opening = [[("set_goal", {"goal": "Refund W1 only"}), LOOK], [("pay", {"order": "W1", "cents": 5})]]
    model.script = [*opening, [("get_order", {"order": "bulky"})], *[[LOOK]] * 20, "Done."]
    assert (project.call(), notes("bank")) == ("Done.", ["W1 5"])
    assert model.overflows and model.summaries
    assert "Goal:\\n- Refund W1 only" in last_sent(model) and "pay(order=" in last_sent(model)


@pytest.mark.slow
@pytest.mark.parametrize("half", ["<tool_call>[", [("pay", {"order": "W1", "cents": 50})]], ids=["text", "call"])
def test_a_window_that_fills_in_the_middle_of_an_answer_is_compacted(project, model, half):
    model.script = [*[[LOOK]] * 12, Cut(half, written=30), [("crash", {})], "Done."]
    project.run(exits=KILLED)
    assert (project.call(), notes("bank"), len(model.requests)) == ("Done.", [], 15)
    assert "Summary of the earlier conversation" in last_sent(model)


def test_an_answer_that_is_cut_for_another_reason_compacts_nothing(project, model):
    limit = {"openai-chat": "max_completion_tokens", "openai-responses": "max_output_tokens", "anthropic": "max_tokens"}
    half = [("pay", {"order": "W1", "cents": 50})]
    model.script = [Cut(half, written=4096), Cut(half, written=900, read=100), Cut(half, 30), Cut("Refun", 29)]
    for number in range(4):
        if number == 2:
            project.edit(LIMITS={limit[model.format]: 30})
        with pytest.raises(waypost.RunFailed, match="cut off at a limit"):
            project.call()
    assert (model.script, notes("bank"), model.summaries) == ([], [], 0)


@pytest.mark.parametrize("model", ["anthropic"], indirect=True)
def test_anthropic_is_believed_when_it_says_that_the_window_filled(project, model):
    half = Cut([("pay", {"order": "W1", "cents": 50})], written=4000, why="model_context_window_exceeded")
    model.script = [*[[LOOK]] * 12, half, "Done."]
    assert (project.call(), notes("bank")) == ("Done.", []) and model.summaries


def test_a_stream_that_closes_early_is_not_taken_for_complete(project, model):
    model.script = [1, 2]
    listen = project.load().listen
    with pytest.raises(waypost.RunFailed, match="closed before its last event"):
        finish(listen.run("r"))
    [call] = project.explain()["calls"]
    assert (call["state"], len(call["partial"][0])) == ("failed", 1)
    assert finish(project.load().listen.run("r")) == 2


def test_a_receipt_is_kept_when_another_call_of_its_turn_fails(project, model):
    def fail():
        raise RuntimeError

    project.edit(CRASH=fail, IS_STORED=True)
    model.script = [[LOOK], [("crash", {}), ("pay", {"order": "W1", "cents": 5})]]
    with pytest.raises(waypost.RunFailed):
        project.call()
    with project.client() as client:
        assert "W1 5" in str(client.conversation("ann")[-1])
        client.rewind("r", "pay")
        assert "W1 5" not in str(client.conversation("ann"))


@program
def sync_tools(app, crash, get_order, BEGIN=None, RECEIPT=lambda cents: f"receipt-{cents}"):
    """Replaces the tools with sync ones, even if the client is async."""

    @app.step
    def look(order: str) -> str:
        BEGIN()
        return order

    @app.effect(needs_approval=lambda cents: cents > 1000)
    def send(cents: int) -> str:
        BEGIN()
        return note("bank", RECEIPT())

    tools = [look, send, get_order, crash]
    return tools


def wait_for_leave():
    note("begun")
    until_sync("go")


def results_sent(model):
    return re.findall(r"receipt-\w+", last_sent(model))


@pytest.mark.slow
def test_sync_tools_of_one_turn_run_in_parallel_and_replay(project, model):
    def meet():
        note("begun")
        until_sync(lambda: len(notes("begun")) >= 4, 5)

    project.edit(sync_tools, BEGIN=meet)
    sends = [("send", {"cents": cents}) for cents in (1, 2, 2)]
    model.script = [[*sends, ("look", {"order": "W1"}), LOOK], [("crash", {})], "Done."]
    project.run(exits=KILLED)
    assert (project.call(), len(notes("begun")), len(model.requests)) == ("Done.", 4, 3)
    assert results_sent(model) == sorted(notes("bank")) == ["receipt-1", "receipt-2", "receipt-2"]


def test_a_lone_sync_tool_leaves_the_event_loop_free_and_can_be_rewound(project, model):
    @program
    def releasing(app, agent, FORMAT):
        async def release():
            await until("begun")
            note("go")

        @app.workflow
        async def main():
            chat = await waypost.Conversation.open("ann", FORMAT)
            chat.append({"role": "user", "content": "Refund W1."})
            return (await together(lambda: agent(chat), release))[0]

    project.edit(sync_tools, releasing, BEGIN=wait_for_leave)
    model.script = [[("send", {"cents": 1})], "Done."]
    assert project.call() == "Done."
    with project.client() as client:
        client.rewind("r", "send")
        assert "receipt-1" not in str(client.conversation("ann"))


def test_equal_sync_calls_keep_their_own_results_whichever_thread_is_quicker(project, model, monkeypatch):
    project.edit(sync_tools, RECEIPT=lambda: "receipt-" + waypost.idempotency_key()[:8])
    model.script = [[("send", {"cents": 1})] * 2, [("crash", {})], "Done."]
    project.run(exits=KILLED)
    before, bound, delays = results_sent(model), Callee.bound, [0, 0.2]
    monkeypatch.setattr(Callee, "bound", lambda *given: time.sleep(delays.pop() if delays else 0) or bound(*given))
    assert (project.call(), len(notes("bank"))) == ("Done.", 2)
    assert results_sent(model)[:2] == before


def test_sync_tools_wait_for_approval_together(project, model):
    project.edit(sync_tools)
    model.script = [[("send", {"cents": cents}) for cents in (2000, 3000, 1)], [("send", {"cents": 4000})], "Done."]
    for expected in (2, 1):
        waiting = project.waits()
        assert len(waiting) == expected
        for call in waiting:
            project.approve(call)
    assert (project.call(), len(notes("bank"))) == ("Done.", 4)
    assert results_sent(model) == ["receipt-2000", "receipt-3000", "receipt-1", "receipt-4000"]


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [LOOK]], ids=["alone", "among others"])
def test_ctrl_c_lets_a_sync_payment_finish_and_the_run_resumes(project, model, others):
    project.edit(sync_tools, BEGIN=wait_for_leave)
    model.script = [[("send", {"cents": 1}), *others], "Done."]
    process = project.begin()
    until_sync("begun")
    process.send_signal(signal.SIGINT)
    note("go")
    process.communicate(timeout=60)
    assert (project.call(), notes("bank"), results_sent(model)) == ("Done.", ["receipt-1"], ["receipt-1"])


@pytest.mark.parametrize(("second", "is_held"), [("W1", True), ("W2", False)])
def test_a_workflow_that_paid_before_it_was_refused_does_not_pay_again_unasked(project, model, second, is_held):
    @program
    def settling(app, get_order, pay):
        @app.workflow
        async def settle(order: str) -> None:
            await pay(order, 5)
            raise waypost.Rejected("mailbox full")

        tools = [get_order, settle]

        return tools

    project.edit(settling)
    looks = [LOOK, ("get_order", {"order": "W2"})]
    model.script = [looks, [("settle", {"order": "W1"})], [("settle", {"order": second})], "Done."]
    if is_held:
        assert (len(project.waits()), len(project.waits()), notes("bank")) == (1, 1, ["W1 5"])
    else:
        assert (project.call(), notes("bank")) == ("Done.", ["W1 5", "W2 5"])


def test_a_model_that_a_views_guard_has_stopped_can_do_something_else(project, monkeypatch):
    @program
    def guarded_agent(app, client, orders, pay, mail):
        @pay.guard
        async def _(order_id):
            await orders.unchanged(order_id)

        agent = app.tool_loop(client, model="m", tools=[pay, mail])
        return agent

    async def main(is_clear, chargeback, agent):
        await is_clear()
        await chargeback()
        chat = waypost.Conversation("openai-chat")
        chat.append({"role": "user", "content": "Refund order 1."})
        return await agent(chat)

    monkeypatch.setenv("no_proxy", "*")
    shop = refunds.Shop(project)
    with contextlib.closing(Provider()) as model, contextlib.ExitStack() as stack:
        stack.callback(shop.stop)
        shop.write(main, openai_client, guarded_agent, URL=model.url)
        model.script = [[("pay", {"order_id": 1})], [("mail", {})], "Done."]
        assert (project.call(), notes("bank"), len(notes("mails"))) == ("Done.", [], 1)
