"""What LangChain's agent and a ToolNode do with a turn that did not finish."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import waypost
from waypost.integrations.langgraph import WaypostGraph, WaypostMiddleware, WaypostSaver, awrap_tool_call, check_turn

from support.staged_turns import AT_ONCE, CLOSED, PIXEL, UNFINISHED, Stage, Turn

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


def test_a_tool_node_runs_no_tool_of_an_unfinished_turn():
    def model(state):
        if (last := state["messages"][-1]).type == "tool":
            return {"messages": [AIMessage(last.content)]}
        return {"messages": [AIMessage("", tool_calls=PAY, response_metadata={"finish_reason": "length"})]}

    stage = Stage("chat")
    builder = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    builder.add_node("tools", ToolNode([stage.pay], awrap_tool_call=awrap_tool_call)).add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    told = running(stage, builder.compile(checkpointer=WaypostSaver(stage.app))).run()
    assert (told.startswith("It was not done. TurnFailed"), "cut off" in told, stage.paid) == (True, True, [])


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
