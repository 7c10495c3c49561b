"""What each framework's agent does with a turn that did not finish, through its real model classes."""

import asyncio
import contextlib
import json

import agents
import pydantic
import pydantic_ai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import waypost
from waypost._app import telemetry
from waypost.integrations import _stop_reasons
from waypost.integrations.openai_agents import enable, replayable
from waypost.integrations.otel import instrument
from waypost.integrations.pydantic_ai import WaypostDurability

from support.staged_turns import AT_ONCE, CLOSED, PIXEL, UNFINISHED, Stage, Turn, _chat, split_turn

DONE = Turn("Done.")
both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
openai_formats = pytest.mark.parametrize("format", ["chat", "responses"])


def pydantic_model(stage, **options):
    client = stage.client()
    if stage.format == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel("small", provider=AnthropicProvider(anthropic_client=client))
    kind = OpenAIChatModel if stage.format == "chat" else OpenAIResponsesModel
    return kind("small", provider=OpenAIProvider(openai_client=client), **options)


def with_pydantic_ai(stage, streams=False, tools=(), **options):
    async def read(ctx, events):
        async for _ in events:
            pass

    durability = WaypostDurability(stage.app, retries=AT_ONCE, event_stream_handler=read if streams else None)
    model = pydantic_model(stage, **options)
    agent = pydantic_ai.Agent(model, name="clerk", tools=[stage.pay, *tools], capabilities=[durability])

    async def ask():
        return (await agent.run("Go.")).output

    return stage.workflow(ask)


def with_agents_sdk(stage, streams=False, tools=(), output_type=None, **options):
    enable(stage.app, retries=AT_ONCE)
    kind = agents.OpenAIChatCompletionsModel if stage.format == "chat" else agents.OpenAIResponsesModel
    agent = agents.Agent(
        "clerk", tools=[stage.pay, *tools], model=kind("small", stage.client()), output_type=output_type
    )
    options["run_config"] = {"tracing_disabled": True, **options.get("run_config", {})}

    async def ask():
        if not streams:
            return str((await agents.Runner.run(agent, "Go.", **options)).final_output)
        result = agents.Runner.run_streamed(agent, "Go.", **options)
        async for _ in result.stream_events():
            pass
        return str(result.final_output)

    return stage.workflow(ask)


each_framework = pytest.mark.parametrize("framework", [with_pydantic_ai, with_agents_sdk])


@both_ways
@pytest.mark.parametrize(
    ("framework", "format", "reason", "outcome"),
    [
        (framework, *case)
        for framework in (with_pydantic_ai, with_agents_sdk)
        for case in UNFINISHED
        if framework is with_pydantic_ai or case[0] != "anthropic"
    ],
)
def test_an_unfinished_turn_pays_nothing_is_no_answer_and_is_asked_again(framework, format, reason, outcome, streams):
    stage = framework(Stage(format, Turn("I will", "pay", reason), Turn("Half an", reason=reason), DONE), streams)
    for _ in range(2):
        failure = stage.failure()
        if framework is with_agents_sdk and outcome == "refused":
            assert (type(failure), reason in failure.refusal) == (agents.ModelRefusalError, True)
        else:
            assert (failure.outcome, failure.reason) == (outcome, reason)
    assert (stage.run(), stage.paid, stage.turns) == ("Done.", [], [])


@both_ways
@each_framework
@pytest.mark.parametrize(
    ("format", "reason"),
    [("responses", "server_error"), ("responses", "rate_limit_exceeded"), ("chat", "insufficient_system_resource")],
)
def test_a_passing_failure_is_retried(framework, format, reason, streams):
    stage = framework(Stage(format, Turn(reason=reason), Turn(tool="pay"), DONE), streams)
    assert (stage.run(), stage.paid) == ("Done.", [1])


@each_framework
@pytest.mark.parametrize(
    ("format", "streams", "reply"),
    [
        ("chat", False, {"error": {"code": 502, "message": "The upstream went away"}}),
        ("chat", False, {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": []}),
        ("chat", True, [{"error": {"type": "server_error", "message": "Try again"}}]),
        ("responses", True, [{"type": "error", "code": "server_error", "message": "Try again"}]),
    ],
)
def test_an_error_or_nothing_with_the_status_200_is_retried(framework, format, streams, reply):
    assert framework(Stage(format, reply, DONE), streams).run() == "Done."


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic"])
def test_pydantic_ai_retries_a_stream_that_closed_early(format):
    stage = with_pydantic_ai(Stage(format, Turn("I will", "pay", CLOSED), DONE), streams=True)
    assert (stage.run(), stage.paid) == ("Done.", [])


def test_a_profile_can_say_that_a_server_sends_no_finish_reason():
    profile = {"openai_chat_streaming_requires_finish_reason": False}
    assert with_pydantic_ai(Stage("chat", Turn("Done.", reason=CLOSED)), True, profile=profile).run() == "Done."


@both_ways
def test_pydantic_ai_continues_a_paused_turn(streams):
    stage = with_pydantic_ai(Stage("anthropic", Turn("Looking.", reason="pause_turn"), DONE), streams)
    assert stage.run().endswith("Done.")


@pytest.mark.parametrize("reason", ["length", "content_filter", "brand_new"])
def test_pydantic_ai_falls_back_to_another_model(reason):
    stage = Stage("chat", Turn("I will", "pay", reason), DONE)
    other = pydantic_model(stage)
    capabilities = [ModelFallback(other), WaypostDurability(stage.app, models={"other": other})]
    agent = pydantic_ai.Agent(pydantic_model(stage), name="clerk", tools=[stage.pay], capabilities=capabilities)

    async def ask():
        return (await agent.run("Go.")).output

    assert (stage.workflow(ask).run(), stage.paid) == ("Done.", [])


def test_half_an_answer_is_not_the_result_of_a_step_that_runs_a_pydantic_ai_agent():
    stage = Stage("chat", Turn("Half an", reason="length"))
    agent = pydantic_ai.Agent(pydantic_model(stage), name="clerk", capabilities=[WaypostDurability(stage.app)])

    @stage.app.step
    async def ask() -> str:
        return (await agent.run("Go.")).output

    assert stage.workflow(ask).failure().outcome == "cut_off"


@both_ways
@pytest.mark.parametrize("bad", [Turn(), Turn(tool="steal")], ids=["empty", "tool"])
def test_a_run_that_spent_pydantic_ais_retries_asks_again(bad, streams):
    stage = with_pydantic_ai(Stage("chat", Turn(tool="pay"), bad, bad, bad, DONE), streams)
    for left in (2, 1):
        assert ("Exceeded" in type(stage.failure()).__name__, len(stage.turns)) == (True, left)
    assert (stage.run(), stage.paid) == ("Done.", [1])


@both_ways
def test_a_reply_that_the_agents_sdk_refuses_after_it_is_recorded_is_asked_for_again(streams):
    stage = Stage("responses", Turn(tool="pay"), Turn(tool="look"), DONE)  # both calls have one id
    with_agents_sdk(stage, streams, tools=[agents_image(stage.app)])
    assert "reused" in str(stage.failure())
    assert (stage.run(), stage.paid) == ("Done.", [1])


def test_a_reply_that_has_paid_is_not_asked_for_again():
    stage = Stage("chat", Turn(tool="order"), Turn(tool="order"), DONE)

    @stage.app.workflow
    async def order() -> str:
        await stage.pay()
        raise pydantic_ai.ModelRetry("Try again")

    tool = pydantic_ai.Tool(order, max_retries=0)
    with_pydantic_ai(stage, tools=[tool])
    for _ in range(2):
        assert (type(stage.failure()), len(stage.requests), stage.paid) == (pydantic_ai.ToolRetriesExceeded, 1, [1])


class Verdict(pydantic.BaseModel):
    refund: bool


@both_ways
@openai_formats
@pytest.mark.parametrize("bad", [Turn(), Turn(tool="steal"), Turn("Not JSON")], ids=["empty", "tool", "output"])
def test_the_agents_sdk_records_no_reply_that_it_cannot_use(format, bad, streams):
    stage = with_agents_sdk(Stage(format, bad, Turn('{"refund": true}')), streams, output_type=Verdict)
    if streams and bad != Turn():  # its reader has seen a part of it, so the run has to be run again
        failure = stage.failure()
        assert (isinstance(failure, agents.ModelBehaviorError), failure.outcome) == (True, "invalid")
    assert stage.run() == "refund=True"


@both_ways
def test_the_agents_sdk_keeps_its_own_handlers(streams):
    handlers = dict.fromkeys(["model_refusal", "invalid_final_output"], lambda _: Verdict(refund=False))
    options = {"error_handlers": handlers, "run_config": {"tool_not_found_behavior": "return_error_to_model"}}
    for last in (Turn("I will", "pay", "content_filter"), Turn("Not JSON")):
        stage = with_agents_sdk(Stage("chat", Turn(tool="steal"), last), streams, output_type=Verdict, **options)
        assert (stage.run(), stage.paid) == ("refund=False", [])
        assert stage.requests[1]["messages"][-1]["role"] == "tool"


def test_the_agents_sdk_takes_a_call_whose_arguments_are_left_out():
    message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": {"name": "pay"}}]}
    stage = with_agents_sdk(Stage("chat", {"id": "r", "choices": [{"message": message}]}, DONE))
    assert (stage.run(), stage.paid) == ("Done.", [1])


def pydantic_ai_image(app):
    @app.step
    async def look() -> pydantic_ai.BinaryContent:
        return pydantic_ai.BinaryContent.from_data_uri(f"data:image/png;base64,{PIXEL}")

    return look


def pydantic_ai_return(app):
    @app.step
    async def look() -> pydantic_ai.ToolReturn:
        image = pydantic_ai.BinaryContent.from_data_uri(f"data:image/png;base64,{PIXEL}")
        return pydantic_ai.ToolReturn("Here.", content=["The screen:", image])

    return look


def agents_image(app):
    @app.step
    async def look() -> agents.ToolOutputImage:
        return agents.ToolOutputImage(image_url=f"data:image/png;base64,{PIXEL}")

    return look


def agents_file(app):
    @app.step
    async def look() -> list[dict]:
        file = {"type": "file", "filename": "bill.pdf", "file_data": f"data:application/pdf;base64,{PIXEL}"}
        return [{"type": "text", "text": "The bill:"}, file]

    return look


def parts_with(text, data):
    """The types of the innermost parts of a request that hold the text."""
    if isinstance(data, list):
        return [kind for item in data for kind in parts_with(text, item)]
    if not isinstance(data, dict) or text not in json.dumps(data):
        return []
    return parts_with(text, list(data.values())) or ([data["type"]] if "type" in data else [])


@openai_formats
@pytest.mark.parametrize(
    ("framework", "tool", "kind"),
    [
        (with_pydantic_ai, pydantic_ai_image, "image"),
        (with_pydantic_ai, pydantic_ai_return, "image"),
        (with_agents_sdk, agents_image, "image"),
        (with_agents_sdk, lambda app: agents.function_tool(agents_image(app)), "image"),
        (with_agents_sdk, agents_file, "file"),
    ],
)
def test_a_tools_image_or_file_reaches_the_model_as_one_also_on_a_replay(framework, tool, kind, format):
    stage = Stage(
        format, Turn(tool="look"), Turn("Half an", reason="length" if format == "chat" else "cancelled"), DONE
    )
    framework(stage, tools=[tool(stage.app)]).failure()
    assert stage.run() == "Done."
    _, first, replayed = stage.requests
    (part,) = parts_with(PIXEL, first)
    assert (kind in part, replayed) == (True, first)


def test_a_run_of_the_release_that_sent_an_image_as_json_goes_on(monkeypatch):
    stage = Stage("responses", Turn(tool="look"), Turn(reason="cancelled"), DONE)
    with monkeypatch.context() as as_the_release:
        as_the_release.setattr("waypost.integrations.openai_agents._media.has_media", lambda result: False)
        with_agents_sdk(stage, tools=[agents_image(stage.app)]).failure()
    stage.app._home.open_store().write(lambda tx: tx.execute("UPDATE waypost_runs SET format = 1"))
    assert stage.run() == "Done."
    assert parts_with(PIXEL, stage.requests[-1]) == ["function_call_output"]


@pytest.mark.parametrize(
    ("said", "name"), [("google", "gcp.gemini"), ("google-cloud", "gcp.vertex_ai"), ("vertex_ai", "gcp.vertex_ai")]
)
def test_a_provider_has_the_name_that_the_conventions_give_it(said, name):
    assert telemetry._model_attributes({"provider": said}) == {"gen_ai.provider.name": name}


@both_ways
@each_framework
@pytest.mark.parametrize(
    ("format", "failing", "finished"), [("chat", "abort", "stop"), ("responses", "server_error", "completed")]
)
def test_a_model_span_follows_the_genai_conventions(framework, format, failing, finished, streams):
    stage, tracers, exporter = Stage(format, Turn(reason=failing), DONE), TracerProvider(), InMemorySpanExporter()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(stage.app, tracer_provider=tracers)
    framework(stage, streams).run()
    failed, span = [span for span in exporter.get_finished_spans() if span.name == "chat small"]
    request = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "small"}
    request |= {"server.address": "models.invalid", "server.port": 8000}
    response = {"gen_ai.response.model": "small-1", "gen_ai.response.id": "reply-1", "waypost.tokens": 30}
    response |= {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.output_tokens": 20}
    response["gen_ai.response.finish_reasons"] = (finished,)
    assert {name: failed.attributes.get(name) for name in request} == request
    assert {name: span.attributes.get(name) for name in request | response} == request | response
    assert (span.kind, "error.type" in failed.attributes) == (SpanKind.CLIENT, True)


@each_framework
def test_a_refused_key_with_the_status_200_is_not_asked_again(framework):
    stage = framework(Stage("chat", {"error": {"code": 401, "message": "Bad key"}}, DONE))
    assert "Bad key" in str(stage.failure()) and stage.turns == [DONE]


@pytest.mark.parametrize(("reason", "name"), [("length", "OutputTokenLimitExceeded"), ("odd", "ModelAPIError")])
def test_pydantic_ais_failures_are_reported_under_its_own_names(reason, name):
    assert type(with_pydantic_ai(Stage("chat", Turn("Ha", reason=reason))).failure()).__name__ == name


@both_ways
@each_framework
def test_calls_that_took_the_last_token_pay_nothing(framework, streams):
    options = {"settings": {"max_tokens": 20}}
    if framework is with_agents_sdk:
        options = {"run_config": {"model_settings": agents.ModelSettings(max_tokens=20)}}
    stage = framework(Stage("chat", Turn(tool="pay"), DONE), streams, **options)
    assert (stage.failure().outcome, stage.run(), stage.paid) == ("cut_off", "Done.", [])


def test_a_gateways_native_reason_is_heeded():
    reply = _chat(Turn(tool="pay"), "tool_calls", False)
    reply["choices"][0]["native_finish_reason"] = "MAX_TOKENS"
    stage = with_agents_sdk(Stage("chat", reply))
    assert (stage.failure().outcome, stage.paid) == ("cut_off", [])
    assert _stop_reasons.outcome("SAFETY", "stop") == "refused"  # as Pydantic AI's OpenRouterModel reports it


@pytest.mark.parametrize(
    ("framework", "reason", "streams"),
    [
        (with_pydantic_ai, "tool_calls", False),
        *((with_agents_sdk, reason, streams) for reason in ("tool_calls", "stop") for streams in (False, True)),
    ],
)
def test_the_first_half_of_a_split_turn_is_no_answer(framework, reason, streams):
    stage = framework(Stage("chat", split_turn(reason, streams), DONE), streams)
    if streams:  # its reader has had the text, so the step is not retried
        assert stage.failure().outcome == "invalid"
    assert (stage.run(), stage.paid) == ("Done.", [])


def test_the_agents_sdk_takes_the_first_of_several_alternatives():
    config = {"model_settings": agents.ModelSettings(extra_args={"n": 2})}
    assert with_agents_sdk(Stage("chat", split_turn("stop", False)), run_config=config).run() == "I will"


@each_framework
def test_a_reply_whose_tool_started_a_run_is_not_asked_for_again(framework):
    stage, started = Stage("chat", *(Turn(tool="order", arguments={"name": name}) for name in "ab")), set()

    @stage.app.workflow
    async def ship() -> None:
        await stage.pay()

    async def order(name: str) -> str:
        started.add(await ship.start(name))
        raise (agents.ModelBehaviorError if framework is with_agents_sdk else pydantic_ai.ModelRetry)("Try again")

    if framework is with_agents_sdk:
        framework(stage, tools=[replayable(order)])
    else:
        framework(stage, tools=[pydantic_ai.Tool(stage.app.workflow(order), max_retries=0)])
    for _ in range(2):
        stage.failure()
    assert (len(stage.requests), started) == (1, {"a"})


def test_a_reply_is_not_asked_for_again_once_a_validator_has_started_a_run_from_it():
    app, replies = waypost.App("test", store="memory:"), []

    def model(messages, info):
        replies.append(f"order-{len(replies)}")
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(replies[-1])])

    agent = pydantic_ai.Agent(FunctionModel(model), name="clerk", retries=0, capabilities=[WaypostDurability(app)])

    @app.workflow
    async def ship() -> None: ...

    @agent.output_validator
    async def start_and_refuse(output: str) -> str:
        await ship.start(output)
        raise pydantic_ai.ModelRetry("Try again")

    @app.workflow
    async def main() -> None:
        await agent.run("Ship it.")

    with contextlib.closing(app):
        for _ in range(2):
            with pytest.raises(waypost.RunFailed, match="retries"):
                asyncio.run(main.run("r"))
    assert replies == ["order-0"]


def test_a_reply_whose_arguments_the_agents_sdk_refused_is_asked_for_again():
    async def order(name: str) -> str:
        return name

    tool = replayable(agents.function_tool(order, failure_error_function=None))
    stage = with_agents_sdk(Stage("chat", Turn(tool="order"), DONE), tools=[tool])
    assert "Invalid JSON input" in str(stage.failure())
    assert stage.run() == "Done."
