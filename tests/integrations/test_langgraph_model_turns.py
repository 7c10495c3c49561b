"""What LangChain's agent and a ToolNode do with a turn that did not finish."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

import waypost
from waypost.integrations.langgraph import WaypostGraph, WaypostMiddleware, WaypostSaver, awrap_tool_call, check_turn

from support.staged_turns import AT_ONCE, CLOSED, PIXEL, UNFINISHED, Stage, Turn, split_turn

ASKED, THREAD = {"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "t"}}
PAY = [{"name": "pay", "args": {}, "id": "c1"}]
DONE = Turn("Done.")
both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


class Fake(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def real_model(stage, streams):
    options = {"model": "small", "api_key": "none", "base_url": "http://models.invalid", "streaming": streams}
    if stage.format != "anthropic":
        kind = pytest.importorskip("langchain_openai").ChatOpenAI
        return kind(http_async_client=stage.http, use_responses_api=stage.format == "responses", **options)
    model = pytest.importorskip("langchain_anthropic").ChatAnthropic(**options)
    vars(model)["_async_client"] = stage.client()
    return model


def running(stage, graph):
    async def ask():
        return str((await WaypostGraph(graph).ainvoke(ASKED, THREAD))["messages"][-1].text)

    return stage.workflow(ask)


def with_agent(stage, model, tools=()):
    options = {"middleware": [WaypostMiddleware(retries=AT_ONCE)], "checkpointer": WaypostSaver(stage.app)}
    return running(stage, create_agent(model, [stage.pay, *tools], **options))


def with_real_agent(stage, streams, tools=()):
    return with_agent(stage, real_model(stage, streams), tools)


@pytest.mark.parametrize(
    ("metadata", "outcome"),
    [
        ({"finish_reason": "length"}, "cut_off"),
        ({"finish_reason": "MAX_TOKENS"}, "cut_off"),
        ({"finish_reason": "SAFETY", "normalized_finish_reason": "content_filter"}, "refused"),
        ({"finish_reason": "brand_new", "normalized_finish_reason": "other"}, "unknown"),
        ({"finish_reason": "tool_calls", "native_finish_reason": "MAX_TOKENS"}, "cut_off"),
        ({"stop_reason": "refusal"}, "refused"),
        ({"stopReason": "guardrail_intervened"}, "refused"),
        ({"done_reason": "length"}, "cut_off"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refused"),
    ],
)
def test_the_middleware_keeps_an_unfinished_turn_out_of_the_thread(metadata, outcome):
    turns = [AIMessage("I will", tool_calls=PAY, response_metadata=metadata), "Done."]
    stage = with_agent(Stage("chat"), Fake(messages=iter(turns)))
    assert (stage.failure().outcome, stage.run(), stage.paid) == (outcome, "Done.", [])


@pytest.mark.parametrize(
    "bad",
    [
        AIMessage(" "),
        AIMessage([{"type": "reasoning", "reasoning": "Hm."}]),
        AIMessage("Paying.", invalid_tool_calls=[{"name": "pay", "args": "{", "id": "c1", "error": None}]),
        AIMessage("Half an", response_metadata={"model_provider": "openai"}),
        AIMessage("Looking.", response_metadata={"stop_reason": "pause_turn"}),
    ],
)
def test_the_middleware_asks_again_in_a_sync_agent(bad):
    agent = create_agent(Fake(messages=iter([bad, "Done."])), [], middleware=[WaypostMiddleware(retries=AT_ONCE)])
    assert agent.invoke(ASKED)["messages"][-1].text == "Done."


def test_calls_that_took_the_last_token_pay_nothing():
    stage = Stage("chat", Turn(tool="pay"), DONE)
    with_agent(stage, real_model(stage, False).model_copy(update={"max_tokens": 20}))
    assert (stage.failure().outcome, stage.run(), stage.paid) == ("cut_off", "Done.", [])


@pytest.mark.parametrize(("second_id", "paid"), [("c1", [1]), ("c2", [1, 1])])
def test_a_gateways_duplicate_of_a_call_is_paid_once(second_id, paid):
    turn = AIMessage("", tool_calls=[*PAY, PAY[0] | {"id": second_id}])
    stage = with_agent(Stage("chat"), Fake(messages=iter([turn, "Done."])))
    assert (stage.run(), stage.paid) == ("Done.", paid)


def with_tool_node(stage):
    """A graph that is given a cut-off turn, and answers with its tool's result."""
    tools = ToolNode([stage.pay], awrap_tool_call=awrap_tool_call)
    builder = StateGraph(MessagesState).add_sequence([("tools", tools), ("same", lambda state: state)])
    graph = WaypostGraph(builder.add_edge(START, "tools").compile(checkpointer=WaypostSaver(stage.app)))

    async def ask():
        turn = AIMessage("", id="m", tool_calls=PAY, response_metadata={"finish_reason": "length"})
        return (await graph.ainvoke({"messages": [turn]}, THREAD))["messages"][-1].content

    return stage.workflow(ask)


def test_a_tool_node_runs_no_tool_of_an_unfinished_turn():
    stage = with_tool_node(Stage("chat"))
    told = stage.run()
    assert (told.startswith("It was not done. TurnFailed"), "cut off" in told, stage.paid) == (True, True, [])


def test_a_tool_that_has_paid_from_an_unfinished_turn_is_replayed(monkeypatch):
    def crash(*_):
        raise OSError("The disk is gone")

    stage = with_tool_node(Stage("chat"))
    with monkeypatch.context() as as_the_release:
        as_the_release.setattr("waypost.integrations.langgraph._tools.failure_of", lambda turn: None)
        as_the_release.setattr(ToolNode, "_combine_tool_outputs", crash)
        stage.failure()
    assert (stage.run(), stage.paid) == ("paid", [1])


def with_node(stage, node):
    graph = StateGraph(MessagesState).add_node("model", node).add_edge(START, "model")
    stage.graph = graph.compile(checkpointer=WaypostSaver(stage.app))
    return running(stage, stage.graph)


@pytest.mark.parametrize(("reason", "outcome"), [("length", "cut_off"), ("content_filter", "refused")])
@pytest.mark.parametrize("way", ["message", "text", "sync", "unseen", "command"])
def test_half_an_answer_does_not_end_a_graph_built_by_hand(way, reason, outcome):
    turns = iter([AIMessage("Half an", response_metadata={"finish_reason": reason}), AIMessage("Done.")])
    model = Fake(messages=turns)

    async def message(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def text(state):
        return {"messages": [("ai", (await model.ainvoke(state["messages"])).text)]}

    nodes = {
        "message": message,
        "text": text,
        "sync": lambda state: {"messages": [("ai", model.invoke(state["messages"]).text)]},
        "unseen": lambda state: {"messages": [next(turns)]},
        "command": lambda state: Command(update={"messages": [next(turns)]}),
    }
    stage = with_node(Stage("chat"), nodes[way])
    assert stage.failure().outcome == outcome
    assert "Half an" not in str(stage.graph.checkpointer.get_tuple(THREAD))
    assert stage.run() == "Done."


@both_ways
@pytest.mark.parametrize(("format", "reason", "outcome"), UNFINISHED)
def test_a_real_model_raises_in_a_node(format, reason, outcome, streams):
    stage = Stage(format, Turn("Half an", reason=reason), DONE)
    model = real_model(stage, streams)

    async def node(state):
        if streams:
            return {"messages": [("ai", "".join([chunk.text async for chunk in model.astream("Go.")]))]}
        return {"messages": [("ai", (await model.ainvoke("Go.")).text)]}

    assert (with_node(stage, node).failure().outcome, stage.run()) == (outcome, "Done.")


def test_a_node_can_fall_back_or_ask_for_a_partial_answer():
    cut = Fake(messages=iter([AIMessage("Y", response_metadata={"finish_reason": "length"})] * 2))

    def node(state):
        whole = cut.with_fallbacks([Fake(messages=iter(["Done."]))]).invoke("Go.")
        return {"messages": [("ai", whole.text + cut.invoke("Go.", config={"callbacks": []}).text)]}

    assert with_node(Stage("chat"), node).run() == "Done.Y"


def test_a_node_can_check_its_own_turn():
    whole = AIMessage("Done.", response_metadata={"finish_reason": None, "model_provider": "openai"})
    assert check_turn(whole) is whole
    with pytest.raises(waypost.TurnFailed, match=r"refused.*I won't"):
        check_turn(AIMessage("", additional_kwargs={"refusal": "I won't"}))
    with pytest.raises(waypost.UsageError, match="AIMessage"):
        check_turn("Done.")


@both_ways
@pytest.mark.parametrize(("format", "reason", "outcome"), UNFINISHED)
def test_a_real_models_unfinished_turn_pays_nothing(format, reason, outcome, streams):
    stage = with_real_agent(Stage(format, Turn("I will", "pay", reason), DONE), streams)
    assert (stage.failure().outcome, stage.run(), stage.paid) == (outcome, "Done.", [])


@pytest.mark.parametrize(
    ("format", "streams", "first"),
    [
        *((format, True, Turn("I will", "pay", CLOSED)) for format in ("chat", "responses")),
        *(("responses", streams, Turn(reason="server_error")) for streams in (False, True)),
        ("responses", True, Turn(reason="rate_limit_exceeded")),
        ("chat", False, {"error": {"code": 502, "message": "The upstream went away"}}),
        ("anthropic", True, [{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}]),
        *(("chat", False, split_turn(reason, False)) for reason in ("stop", "tool_calls")),
        ("chat", False, Turn("I will", reason="tool_calls")),
        ("anthropic", False, Turn("Looking.", reason="pause_turn")),
    ],
)
def test_a_real_model_is_asked_again_after_a_passing_failure_or_a_pause(format, streams, first):
    stage = with_real_agent(Stage(format, first, DONE), streams)
    assert (stage.run(), stage.paid) == ("Done.", [])
    assert ("Looking." in str(stage.requests[1])) == (getattr(first, "reason", "") == "pause_turn")


def test_a_tools_image_stays_a_content_block_after_a_resume():
    stage, seen, image = Stage("chat"), [], {"type": "image", "base64": PIXEL, "mime_type": "image/png"}

    @stage.app.step
    async def look() -> list[dict]:
        """Shows the screen."""
        return [image]

    class Seeing(Fake):
        def _generate(self, messages, *given, **options):
            seen.append(messages[-1].content)
            return super()._generate(messages, *given, **options)

    turns = [AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "c1"}])]
    turns += [AIMessage("Half an", response_metadata={"finish_reason": "length"}), "Done."]
    with_agent(stage, Seeing(messages=iter(turns)), [look]).failure()
    assert (stage.run(), seen[1:]) == ("Done.", [[image], [image]])


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_handler_does_not_let_half_an_answer_into_the_state(is_async):
    app = waypost.App("handled", store="memory:")
    half = {"messages": [AIMessage("Half an", response_metadata={"finish_reason": "length"})]}
    builder = StateGraph(MessagesState).add_edge(START, "model")
    builder.add_node("model", lambda state: half, error_handler=lambda state: {"messages": [("ai", "Sorry.")]})
    graph = WaypostGraph(builder.compile(checkpointer=WaypostSaver(app)))

    @app.workflow
    def blocking():
        return [message.content for message in graph.invoke(ASKED, THREAD)["messages"]]

    @app.workflow
    async def awaiting():
        return [message.content for message in (await graph.ainvoke(ASKED, THREAD))["messages"]]

    assert (asyncio.run(awaiting.run("r")) if is_async else blocking.run("r")) == ["Go.", "Sorry."]


@pytest.mark.parametrize("by_release", [False, True])
def test_only_a_run_of_the_release_goes_on_with_a_turn_that_its_step_recorded(monkeypatch, by_release):
    stage, crashes = Stage("chat"), [OSError("The disk is gone")]
    monkeypatch.setattr("waypost.integrations.langgraph._tasks.began_in_format_1", lambda execution: by_release)

    @stage.app.step
    async def ask() -> AIMessage:
        return AIMessage("Half an", response_metadata={"finish_reason": "length"})

    async def node(state):
        message = await ask()
        await stage.pay()
        if crashes:
            raise crashes.pop()
        return {"messages": [message]}

    with_node(stage, node).failure()
    assert (stage.run() == "Half an") if by_release else (stage.failure().outcome == "cut_off")
    assert stage.paid == [1]
