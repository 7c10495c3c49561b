"""What the tool loop makes of the turns that real providers and gateways send, through the real SDKs."""

import asyncio
import base64
import json

import httpx2
import pytest
from openai.types.chat import ChatCompletion

import waypost
from waypost._context import media, replies
from waypost._journal import tokens
from waypost._policy.stop_reasons import TABLE

from support.canned_models import FORMATS, body, client, is_summary, messages_of
from support.pairing import CHECKS

CHAT, RESPONSES, CLAUDE = FORMATS
PAY = [("pay", {"cents": 5})]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(30_000)
LIMIT = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", CLAUDE: "max_tokens"}
CUT = {CHAT: "length", RESPONSES: "max_output_tokens", CLAUDE: "max_tokens"}
HISTORY = [{"role": role, "content": "word " * 60} for role in ("assistant", "user")] * 12
HOSTED = [
    {"type": "clock_call", "id": "a", "call_id": "c"},
    {"type": "clock_call_output", "id": "b", "call_id": "c", "output": "2030-01-01T00:00:00Z"},
    {"type": "tool_search_call", "id": "d", "call_id": "e", "execution": "server"},
]
each_format = pytest.mark.parametrize("format", FORMATS)


def b64(data):
    return base64.b64encode(data).decode()


class Agent:
    """A loop whose model follows `script`, and `summaries` if it is asked for one. The last item of each repeats."""

    def __init__(self, format, script, *, summaries=(), history=(), budget=None, is_async=False, **options):
        self.format, self.script, self.summaries = format, script, list(summaries) or [body(format, "So far.")]
        self.requests, self.summary_requests, self.paid = [], [], []
        self.app = app = waypost.App("turns", store=options.pop("store_at", "memory:"))

        @app.effect
        def pay(cents: int = 1) -> str:
            self.paid.append(cents)
            return "paid"

        @app.step
        def photograph() -> dict:
            return {"of": "the parcel", "photo": PNG}

        @app.step
        def invoice() -> dict:
            return {"file": base64.b64decode(PDF)}

        model = client(format, self._answer, is_async=is_async)
        loop = app.tool_loop(model, tools=[pay, photograph, invoice], **{"model": "m"} | options)

        def opened():
            chat = waypost.Conversation(format, budget=budget)
            chat.append({"role": "user", "content": "Refund W1."}, *history)
            return chat

        async def awaited():
            return await loop(opened())

        def blocking():
            return loop(opened())

        self._flow, self._is_async = app.workflow(awaited if is_async else blocking), is_async

    def _answer(self, request):
        seen, script = (self.summary_requests, self.summaries) if is_summary(request) else (self.requests, self.script)
        seen.append(request)
        if request.keys() & {"messages", "input"}:
            CHECKS[self.format]([item for item in messages_of(request) if item not in HOSTED])
        item = script.pop(0) if len(script) > 1 else script[0]
        return item(request) if callable(item) else item

    def run(self):
        return asyncio.run(self._flow.run("r")) if self._is_async else self._flow.run("r")

    def failure(self):
        with pytest.raises(waypost.RunFailed) as raised:
            self.run()
        assert isinstance(raised.value.error, waypost.TurnFailed)
        return raised.value.error

    def sent(self):
        return messages_of(self.requests[-1])


@pytest.fixture
def agent():
    made = []
    yield lambda *args, **kwargs: made.append(Agent(*args, **kwargs)) or made[-1]
    for each in made:
        each.app.close()


def reasons(*outcomes):
    return [(format, why, stop) for format in FORMATS for why, stop in TABLE[format].items() if stop in outcomes]


@pytest.mark.parametrize(
    ("format", "reason", "outcome"),
    [*reasons("refused", "cut_off", "failed"), (CHAT, "odd", "unknown"), (CLAUDE, "odd", "unknown")],
)
def test_an_unfinished_turn_pays_nothing_and_is_asked_afresh(agent, format, reason, outcome):
    loop = agent(format, [body(format, "The refund is 1", PAY, reason=reason), body(format, "Done.")])
    error = loop.failure()
    assert (error.reason, error.outcome, len(loop.requests)) == (reason, outcome, 1)
    assert (loop.run(), loop.paid, len(loop.sent())) == ("Done.", [], 1)


def through_gateway(response, native_reason):
    return response | {"choices": [response["choices"][0] | {"native_finish_reason": native_reason}]}


@pytest.mark.parametrize(
    ("first", "outcome"),
    [
        (through_gateway(body(CHAT, None, PAY), "max_output_tokens"), "cut_off"),
        (through_gateway(body(CHAT, "The refund is 1"), "MAX_TOKENS"), "cut_off"),
        (through_gateway(body(CHAT, None, PAY), "SAFETY"), "refused"),
        (body(CHAT, None, PAY, reason="content_filter: PROHIBITED_CONTENT"), "refused"),
    ],
)
def test_a_providers_own_word_for_an_unfinished_turn_is_heeded(agent, first, outcome):
    loop = agent(CHAT, [first, through_gateway(body(CHAT, "Done."), "STOP")])
    assert (loop.failure().outcome, loop.run(), loop.paid) == (outcome, "Done.", [])


@each_format
def test_calls_that_took_the_last_token_are_cut_off_whatever_the_server_says(agent, format):
    script = [body(format, None, PAY, written=50), body(format, None, PAY, written=49), body(format, "Done.")]
    loop = agent(format, script, **{LIMIT[format]: 50})
    assert (loop.failure().outcome, loop.paid) == ("cut_off", [])
    assert (loop.run(), loop.paid) == ("Done.", [5])


@pytest.mark.parametrize("arguments", ["null", " "])
def test_arguments_that_format_1_recorded_and_refused_are_replayed_unchanged(arguments):
    call = {"name": "pay", "arguments": arguments}
    recorded = {CHAT: {"tool_calls": [{"id": "a", "function": call}]}, RESPONSES: {"type": "function_call", **call}}
    for format, message in recorded.items():
        assert replies.BY_FORMAT[format].calls([message | {"call_id": "a"}]) == [("a", "pay", arguments)]


def test_calls_that_the_server_has_answered_itself_go_back_as_they_came(agent):
    loop = agent(RESPONSES, [{"output": [*HOSTED, *body(RESPONSES, None, PAY)["output"]]}, body(RESPONSES, "Done.")])
    assert (loop.run(), loop.paid, loop.sent()[1:4]) == ("Done.", [5], HOSTED)


@pytest.mark.parametrize("format", [CHAT, RESPONSES])
def test_a_generated_image_is_the_answer_only_if_there_is_no_text_and_is_never_a_summary(agent, format):
    def drawn(text):
        response = body(format, text)
        if format == CHAT:
            response["choices"][0]["message"]["images"] = [image_part(CHAT)]
        else:
            response["output"].append({"type": "image_generation_call", "result": b64(PNG)})
        return response

    assert agent(format, [drawn(None)]).run() == f"data:image/png;base64,{b64(PNG)}"
    assert agent(format, [drawn("Here.")]).run() == "Here."
    with pytest.raises(waypost.TurnFailed, match="has no text"):
        replies.summary_in(drawn(None))


@each_format
def test_the_tokens_of_a_rejected_reply_are_spent(agent, format):
    loop = agent(format, [body(format, ""), body(format, "Ha", reason=CUT[format])], store_at="state.db")
    loop.failure()
    with waypost.Client("state.db") as store:
        assert store.explain("r").to_json()["spent"]["tokens"] == 60


@pytest.mark.parametrize(
    ("format", "first"),
    [
        (CLAUDE, body(CLAUDE, None, PAY, reason="schema_enforcement_failed")),
        (RESPONSES, body(RESPONSES, None, PAY, reason="server_error")),
        (CHAT, {"error": {"code": 502, "message": "Provider returned error"}}),
        (CHAT, {"choices": [body(CHAT, None, PAY)["choices"][0] | {"error": {"code": 503}}]}),
        (CHAT, {"choices": []}),
        (CHAT, {"choices": [{"finish_reason": "stop"}]}),
        (CHAT, body(CHAT, "I will pay.", reason="tool_calls")),
        (CHAT, body(CHAT, None, [*PAY, (None, {})])),
        (CHAT, {"choices": [{"message": {"content": 7}}]}),
        (RESPONSES, {"status": "completed"}),
        (RESPONSES, {"output": [*body(RESPONSES, None, PAY)["output"], {"type": "shell_call", "call_id": "c"}]}),
        (CLAUDE, body(CLAUDE, None, [("pay", "five")])),
        (CHAT, body(CHAT, None, PAY, reason="function_call_filter: MALFORMED_FUNCTION_CALL")),
        (CHAT, through_gateway(body(CHAT, "I will pay."), "MALFORMED_FUNCTION_CALL")),
        (RESPONSES, {"output": [*body(RESPONSES, "May I?")["output"], {"type": "mcp_approval_request", "id": "a"}]}),
        (RESPONSES, {"output": [*body(RESPONSES, "Wait.")["output"], {"type": "custom_tool_call", "call_id": "c"}]}),
        *[(format, body(format, text)) for format in FORMATS for text in (None, " \n")],
        *[(format, lambda _: httpx2.Response(200, text="<html>")) for format in FORMATS],
    ],
)
def test_a_passing_failure_or_an_unusable_reply_is_retried_and_never_recorded(agent, format, first):
    loop = agent(format, [first, body(format, "Done.")])
    assert (loop.run(), loop.paid, len(loop.requests)) == ("Done.", [], 2)
    assert {message["role"] for message in loop.sent()} == {"user"}


def test_no_answer_is_never_a_result(agent):
    loop = agent(CLAUDE, [body(CLAUDE, None, PAY), body(CLAUDE)])
    assert (loop.failure().reason, len(loop.requests)) == ("empty", 5)
    assert "was empty" in loop.sent()[-1]["content"]
    loop.script = [body(CLAUDE, "Done.")]
    assert (loop.run(), loop.paid) == ("Done.", [5])


@pytest.mark.parametrize(
    ("format", "refusal"),
    [
        (CHAT, {"choices": [{"finish_reason": "stop", "message": {"refusal": "I cannot."}}]}),
        (RESPONSES, {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "I cannot."}]}]}),
    ],
)
def test_a_refusal_in_a_completed_turn_is_no_answer(agent, format, refusal):
    error = agent(format, [refusal]).failure()
    assert error.outcome == "refused" and "I cannot" in str(error)


def test_a_paused_turn_goes_on(agent):
    loop = agent(CLAUDE, [body(CLAUDE, "Let me search. ", reason="pause_turn"), body(CLAUDE, "Leeds")])
    assert loop.run() == "Leeds"
    assert loop.sent()[-1] == {"role": "assistant", "content": [{"type": "text", "text": "Let me search."}]}


def test_commentary_is_not_the_answer(agent):
    aside = body(RESPONSES, "Looking.")["output"][0] | {"phase": "commentary"}
    loop = agent(RESPONSES, [{"output": [aside]}, {"output": [aside, *body(RESPONSES, "Leeds")["output"]]}])
    assert (loop.run(), loop.sent()[-1]["phase"]) == ("Leeds", "commentary")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_background_response_is_awaited(agent, is_async):
    script = [body(RESPONSES, reason="queued"), body(RESPONSES, "Leeds")]
    loop = agent(RESPONSES, script, background=True, is_async=is_async)
    assert (loop.run(), ["input" in request for request in loop.requests]) == ("Leeds", [True, False])


@pytest.mark.parametrize(
    ("format", "full"),
    [
        *[(format, body(format, "Ha", PAY, reason=why)) for format, why, _ in reasons("window_full")],
        (CHAT, {"error": {"code": 400, "metadata": {"raw": "This model's maximum context length is 8192"}}}),
        (CHAT, {"object": "error", "code": 400, "message": "This model's maximum context length is 8192"}),
        (CHAT, {"error": {"code": 400, "type": "exceed_context_size_error"}}),
    ],
)
def test_a_full_window_is_compacted_however_the_server_says_so(agent, format, full):
    loop = agent(format, [full, body(format, "Done.")], history=HISTORY)
    assert (loop.run(), loop.paid) == ("Done.", []) and "So far." in loop.sent()[0]["content"]


def test_a_large_max_tokens_gets_the_time_that_it_needs(agent):
    loop = agent(CLAUDE, [body(CLAUDE, "Done.")], max_tokens=128_000)
    assert loop.run() == "Done."
    assert loop.requests[0]["timeout"]["read"] >= 3600 and loop.requests[0]["timeout"]["connect"] < 60


@each_format
def test_the_span_of_a_turn_has_its_provider_model_and_usage(agent, format):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from waypost.integrations.otel import instrument

    loop, provider = agent(format, [body(format, "Ha", reason=CUT[format]) | {"model": "m-1"}]), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    instrument(loop.app, tracer_provider=provider)
    loop.failure()
    [found] = [span.attributes for span in spans.get_finished_spans() if span.name == "chat m"]
    names = ["provider.name", "response.model", "response.finish_reasons", "usage.input_tokens", "usage.output_tokens"]
    assert [found[f"gen_ai.{name}"] for name in names] == [format.partition("-")[0], "m-1", (CUT[format],), 10, 20]


def test_calls_are_read_whatever_a_server_leaves_out(agent):
    calls = [
        {"function": {"name": "pay"}},
        {"id": "a", "index": 1, "function": {"name": "pay", "arguments": {"cents": 2}}},
        {"id": "a", "type": "function", "function": {"name": "pay", "arguments": ""}},
        {"id": "b", "type": "function", "function": {"name": "pay", "arguments": '{"cents": 9'}},
    ]
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Done."}]
    nested = {"choices": None, "provider": {"choices": [{"message": {"content": parts}}]}}
    loop = agent(CHAT, [{"choices": [{"message": {"tool_calls": calls}}]}, nested])
    assert (loop.run(), sorted(loop.paid)) == ("Done.", [1, 1, 2])
    sent = loop.sent()[1]["tool_calls"]
    assert len({call["id"] for call in sent}) == 4 and "JSON" in loop.sent()[-1]["content"]
    assert all(call.keys() == {"id", "type", "function"} for call in sent)
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [{}, {"cents": 2}, {}, {}]


def test_reasoning_goes_back_and_what_servers_refuse_does_not(agent):
    first = body(CHAT, None, PAY)
    needed = {"reasoning_content": "", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x", "index": 0}]}
    message = first["choices"][0]["message"]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "sealed"}}
    message |= needed | {"refusal": None, "annotations": [{"type": "url_citation"}], "audio": {"id": "a", "data": "x"}}
    loop = agent(CHAT, [first, body(CHAT, None, PAY), body(CHAT, "Done.")])
    assert loop.run() == "Done."
    expected = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"], "audio": {"id": "a"}}
    assert (loop.sent()[1], loop.sent()[3]["reasoning_content"]) == (expected | needed, "")


def test_reasoning_that_was_not_stored_goes_back_only_with_its_content(agent):
    first = body(RESPONSES, None, PAY)
    first["output"][:0] = [{"type": "reasoning", "id": "a"}, {"type": "reasoning", "id": "b", "encrypted_content": "x"}]
    loop = agent(RESPONSES, [first, body(RESPONSES, "Done.")], store=False)
    loop.run()
    assert [item["id"] for item in loop.sent() if item.get("type") == "reasoning"] == ["b"]


def test_a_blank_text_block_is_not_sent_back(agent):
    loop = agent(CLAUDE, [body(CLAUDE, "\n\n", PAY), body(CLAUDE, "Done.")])
    loop.run()
    assert [block["type"] for block in loop.sent()[1]["content"]] == ["tool_use"]


def image_part(format):
    url = f"data:image/png;base64,{b64(PNG)}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        CLAUDE: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(PNG)}},
    }[format]


@each_format
def test_a_tools_image_reaches_the_model_as_an_image_and_can_be_fetched_again(agent, format):
    fetch = [("fetch_message", {"message": 3 if format == RESPONSES else 2})]
    script = [body(format, None, [("photograph", {}), *PAY]), body(format, None, fetch), body(format, "Torn.")]
    loop = agent(format, script, budget=5000)
    assert loop.run() == "Torn."
    for count, request in enumerate(loop.requests):
        sent = json.dumps(messages_of(request))
        assert sent.count(json.dumps(image_part(format))) == sent.count(b64(PNG)[:100]) == count
    assert "the parcel" in sent
    assert all("image_url" not in str(message) for message in loop.sent() if message.get("role") == "tool")


def test_mistral_gets_no_users_message_straight_after_a_tools(agent):
    loop = agent(CHAT, [body(CHAT, None, [("photograph", {})]), body(CHAT, "Torn.")], model="pixtral-large")
    loop.run()
    assert [message["role"] for message in loop.sent()] == ["user", "assistant", "tool", "assistant", "user"]


def test_images_are_found_in_each_form_and_nothing_else_is():
    url, link = f"data:image/png;base64,{b64(PNG)}", "https://example.com/a.png"
    for form in [url, b64(PNG), *map(image_part, FORMATS), {"type": "image", "data": b64(PNG), "mimeType": "x"}]:
        assert media.split([form])[1] == [url]
    assert media.split({"type": "image_url", "image_url": {"url": link}}) == ("[Image 1]", [link])
    webp, wav = (b64(b"RIFF\1\2\3\4" + kind + bytes(60)) for kind in (b"WEBP", b"WAVE"))
    assert media.split(webp)[1] == [f"data:image/webp;base64,{webp}"]
    others = [link, wav, b64(bytes(99)), {"type": "image", "source": link, "price": 5}, {"type": ["image"]}]
    assert media.split(others) == (others, [])
    assert media.split(b64(PNG + bytes(4 * 2**20))) == ("[An image that is too large to show.]", [])


BLOB = b64(bytes(300_000))
PDF = b64(b"%PDF-1.4 /Type /Pages" + b" /Type /Page " * 3 + bytes(300_000))


@pytest.mark.parametrize(
    ("part", "about"),
    [
        ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}, 6000),
        ({"type": "input_file", "file_data": f"data:application/pdf;base64,{BLOB}"}, 14_000),
        ({"type": "file", "file": {"file_data": PDF}}, 6000),
        ({"type": "input_file", "file_data": f"data:text/plain;base64,{BLOB}"}, 100_000),
        ({"type": "input_audio", "input_audio": {"data": BLOB, "format": "mp3"}}, 600),
        ({"role": "assistant", "audio": {"data": BLOB, "transcript": ""}}, 150),
        ({"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{BLOB}"}}, 300),
        ({"type": "image_generation_call", "result": BLOB}, 1600),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, 1600),
        ({"type": "reasoning", "encrypted_content": BLOB}, 2000),
        ({"type": "redacted_thinking", "data": BLOB}, 2000),
        ({"type": "thinking", "signature": BLOB[:1600]}, 100),
        ({"type": "text", "text": BLOB, "data": "words " * 500}, 134_333),
    ],
    ids=lambda each: str(each)[:30],
)
def test_media_are_not_counted_as_text(part, about):
    assert about <= tokens.in_value(part) < about + 30


@pytest.mark.parametrize(("read", "is_compacted"), [(10, False), (2900, False), (5000, True)])
@each_format
def test_usage_above_the_estimate_compacts_early_and_replays_alike(agent, format, read, is_compacted):
    script = [body(format, None, PAY, read=read), body(format, None, PAY), body(format, reason=CUT[format])]
    loop = agent(format, script, history=HISTORY, budget=4000)
    loop.failure()
    asked, loop.script = len(loop.summary_requests), [body(format, "Done.")]
    assert (loop.run(), loop.paid, bool(asked), len(loop.summary_requests)) == ("Done.", [5, 5], is_compacted, asked)
    assert loop.requests[-1] == loop.requests[-2]


def test_usage_below_the_estimate_spares_a_compaction(agent):
    script = [body(CHAT, "word " * 300, PAY, read=2000), body(CHAT, "Done.")]
    loop = agent(CHAT, script, history=HISTORY, budget=2700)
    assert (loop.run(), loop.summary_requests, len(loop.sent())) == ("Done.", [], len(HISTORY) + 3)
    assert tokens.in_value(loop.sent()) > 2700


@each_format
@pytest.mark.parametrize("is_cut", [False, True])
def test_an_empty_or_cut_summary_never_replaces_the_history(agent, format, is_cut):
    bad = body(format, "Ann wa", reason=CUT[format]) if is_cut else body(format, "")
    limit = {LIMIT[format]: 20}
    loop = agent(format, [body(format, "Done.")], summaries=[bad], history=HISTORY, budget=1500, **limit)
    assert (loop.failure().outcome, loop.requests) == ("cut_off" if is_cut else "invalid", [])
    assert [each[LIMIT[format]] for each in loop.summary_requests] == ([20, 4096, 8192, 16384] if is_cut else [20] * 4)
    loop.summaries = [body(format, "Ann wants a refund.")]
    assert loop.run() == "Done." and loop.sent()[0]["content"].endswith("Ann wants a refund.")


@pytest.mark.parametrize(
    ("format", "options", "kept"),
    [
        (CHAT, {"response_format": {"type": "json_object"}, "stop": ["."], "temperature": 0}, {"temperature": 0}),
        (CHAT, {"extra_body": {"guided_json": {}, "tool_choice": "required", "top_k": 3}}, {"top_k": 3}),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}, "tool_choice": "required", "instructions": "x"}, {}),
        (
            CLAUDE,
            {"output_config": {"format": {}, "effort": "low"}, "tool_choice": {"type": "any"}},
            {"output_config": {"effort": "low"}, "max_tokens": 4096},
        ),
    ],
)
def test_a_summary_inherits_nothing_that_shapes_an_answer(agent, format, options, kept):
    loop = agent(format, [body(format, "Done.")], history=HISTORY, budget=1500, **options)
    loop.run()
    request = loop.summary_requests[0]
    assert {name: request[name] for name in request.keys() - {"messages", "input", "model", "timeout"}} == kept
    assert options.keys() - {"extra_body"} <= loop.requests[0].keys()


@pytest.fixture
def app():
    app = waypost.App("by-hand", store="memory:")
    yield app
    app.close()


def fitting(app, answers, *, budget=2400, is_first=False, **options):
    """A hand-written workflow that returns its summary message. Its step gives `answers`, and repeats the last."""

    @app.step(**options)
    def summarise(request: str):
        return answers.pop(0) if len(answers) > 1 else answers[0]

    @app.workflow
    def fit() -> str:
        chat = waypost.Conversation(CHAT, budget=budget)
        chat._mark.surplus = None if is_first else 0
        chat.append(*HISTORY)
        chat.fit_sync(summarise)
        return chat.window()[0]["content"]

    return fit


@pytest.mark.parametrize("has_fallback", [False, True])
@pytest.mark.parametrize("bad", ["", " \n", None, body(CHAT, "Ann wa", reason="length")])
def test_a_hand_written_summary_that_is_empty_or_cut_is_asked_for_afresh(app, bad, has_fallback):
    @app.step
    def spare(request: str):
        return bad

    fit = fitting(app, answers := [bad], fallback=[spare] * has_fallback)
    with pytest.raises(waypost.RunFailed, match=r"has no text|was cut off"):
        fit.run("r")
    answers[:] = [body(CLAUDE, "Ann wants a refund.")]
    assert fit.run("r").endswith("\nAnn wants a refund.")


@pytest.mark.parametrize("is_first", [False, True])
def test_a_retry_asks_for_a_summary_from_the_first_step_again(app, is_first):
    @app.step
    def spare(request: str):
        return ""

    fit = fitting(app, answers := [""], is_first=is_first, fallback=spare)
    with pytest.raises(waypost.RunFailed, match="has no text"):
        fit.run("r")
    answers[:] = ["Ann wants a refund."]
    assert fit.run("r").endswith("\nAnn wants a refund.")


def test_a_run_that_format_1_began_falls_back_from_an_empty_summary_and_accepts_none(app):
    spare_answers = [""]

    @app.step
    def spare(request: str):
        return spare_answers[0]

    fit = fitting(app, [""], is_first=True, fallback=spare)
    with pytest.raises(waypost.RunFailed, match="has no text"):
        fit.run("r")
    spare_answers[0] = "Ann wants a refund."
    assert fit.run("r").endswith("\nAnn wants a refund.")


def test_a_summary_that_is_too_long_is_summarised_in_its_turn(app):
    assert fitting(app, ["So far.", "word " * 500, "Short."]).run("r").endswith("\nShort.")


def test_a_budget_with_no_room_for_a_summary_is_refused(app):
    with pytest.raises(waypost.RunFailed, match="leaves no room for a summary"):
        fitting(app, ["So far."], budget=130).run("r")


def test_usage_in_the_result_of_a_hand_written_step_corrects_the_estimate(app):
    @app.step
    def model(chat: waypost.Conversation) -> ChatCompletion:
        return client(CHAT, lambda _: body(CHAT, "Hello.", read=5000)).chat.completions.create(messages=[], model="m")

    @app.step
    def summarise(request: str) -> str:
        return "So far."

    @app.workflow
    def talk() -> list[bool]:
        chat = waypost.Conversation(CHAT, budget=4000)
        chat.append(*HISTORY)
        compacted = []
        for _ in range(2):
            chat.append(chat.ask_sync(model, summarise=summarise).choices[0].message)
            compacted.append("So far." in chat.window()[0]["content"])
        return compacted

    assert talk.run("r") == [False, True]


def choices(*responses):
    return {"choices": [response["choices"][0] for response in responses]}


def test_a_turn_that_is_split_over_choices_is_one_turn(agent):
    split = choices(body(CHAT, "I will pay."), body(CHAT, None, PAY), body(CHAT, None, [("pay", {"cents": 6}), *PAY]))
    loop = agent(CHAT, [split, body(CHAT, "Done.")])
    assert (loop.run(), sorted(loop.paid), loop.sent()[1]["content"]) == ("Done.", [5, 6], "I will pay.")
    loop = agent(CHAT, [choices(body(CHAT, "I will pay."), body(CHAT, None, PAY, reason="length"))])
    assert (loop.failure().outcome, loop.paid) == ("cut_off", [])
    loop = agent(CHAT, [split], n=3)
    assert (loop.run(), loop.paid) == ("I will pay.", [])


@each_format
@pytest.mark.parametrize(("second_id", "paid"), [("call_0", [5]), ("call_1", [5, 5])])
def test_a_gateways_duplicate_of_a_call_is_paid_once(agent, format, second_id, paid):
    twice = json.loads(json.dumps(body(format, None, PAY * 2)).replace("call_1", second_id))
    loop = agent(format, [twice, body(format, "Done.")])
    assert (loop.run(), loop.paid) == ("Done.", paid)


@pytest.mark.parametrize(("format", "kind"), [(CHAT, "file"), (RESPONSES, "input_file"), (CLAUDE, "document")])
def test_a_tools_pdf_reaches_the_model_as_a_document_and_can_be_fetched_again(agent, format, kind):
    fetch = [("fetch_message", {"message": 2})]
    script = [body(format, None, [("invoice", {})]), body(format, None, fetch), body(format, "Due.")]
    loop = agent(format, script, budget=30_000)
    assert loop.run() == "Due."
    for count, request in enumerate(loop.requests):
        sent = json.dumps(messages_of(request))
        assert sent.count(f'"type": "{kind}"') == sent.count(PDF[:100]) == count
    assert all(PDF not in str(message) for message in loop.sent() if message.get("role") == "tool")


@each_format
def test_the_error_for_a_page_quotes_it(agent, format):
    loop = agent(format, [lambda _: httpx2.Response(200, html="<html>Please log in</html>")])
    assert "<html>Please log in" in str(loop.failure())


def test_a_stop_reason_is_read_in_any_case(agent):
    loop = agent(CHAT, [body(CHAT, "Ha", reason="MAX_TOKENS"), body(CHAT, "Done.", reason="STOP")])
    assert (loop.failure().outcome, loop.run()) == ("cut_off", "Done.")


def test_a_passing_error_while_polling_asks_for_no_second_response(agent, monkeypatch):
    monkeypatch.setattr("waypost._context.tool_loops._FIRST_POLL_SECONDS", 0)
    troubles = [httpx2.Response(503), httpx2.Response(429), httpx2.Response(200, html="<html>")]
    loop = agent(RESPONSES, [body(RESPONSES, reason="queued"), *troubles, body(RESPONSES, "Leeds")], background=True)
    assert (loop.run(), sum("input" in request for request in loop.requests)) == ("Leeds", 1)


def test_a_long_outage_while_polling_retries_the_step(agent, monkeypatch):
    monkeypatch.setattr("waypost._context.tool_loops._FIRST_POLL_SECONDS", 0)
    outage = [httpx2.Response(503, headers={"Retry-After": "0"}) for _ in range(8)]
    loop = agent(RESPONSES, [body(RESPONSES, reason="queued"), *outage, body(RESPONSES, "Leeds")], background=True)
    assert (loop.run(), sum("input" in request for request in loop.requests)) == ("Leeds", 2)
