import contextlib

import pytest

import waypost
from waypost._journal import tokens

from support.pairing import CHECKS, translated


def user(text):
    return {"role": "user", "content": text}


def calling(*ids):
    calls = [{"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, text="found"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


REPLY = {"role": "assistant", "content": "Here it is."}


def with_chat(format, messages, action):
    app = waypost.App("test", store="memory:")

    @app.workflow
    def main():
        chat = waypost.Conversation(format)
        chat.append(*translated(messages, format))
        return action(chat)

    with contextlib.closing(app):
        try:
            return main.run("r")
        except waypost.RunFailed as failed:
            raise failed.error from None


@pytest.mark.parametrize("format", CHECKS)
def test_a_call_and_its_result_stay_or_go_together_at_every_limit(format):
    def windows(chat):
        found = {}
        for budget in range(1, 400):
            with contextlib.suppress(waypost.UsageError):
                found[budget] = chat.window(budget)
        return found, chat.messages()

    found, originals = with_chat(
        format, [user("hi " * 40), calling("a", "b"), result("b"), result("a"), REPLY], windows
    )
    assert list(found) == list(range(min(found), 400))
    assert len({len(window) for window in found.values()}) >= 2
    for budget, window in found.items():
        CHECKS[format](window)
        assert tokens.in_value(window) <= budget and window[-1] == originals[-1]
    assert found[399][0] == originals[0]


@pytest.mark.parametrize("format", CHECKS)
def test_a_call_with_no_result_is_closed_with_one_that_says_so(format):
    window = with_chat(format, [user("hi"), calling("a", "b"), result("a"), user("hello?")], lambda chat: chat.window())
    CHECKS[format](window)
    assert str(window).count("No result") == 1


@pytest.mark.parametrize("format", CHECKS)
def test_a_bulky_old_result_gives_way_to_a_reference_that_can_be_fetched(format):
    def look(chat):
        window = chat.window(1500)
        return window, chat.fetch(int(str(window).partition("fetch message ")[2].split()[0]))

    old, new = "old " * 750, "new " * 750
    window, fetched = with_chat(
        format, [user("hi"), calling("a"), result("a", old), calling("a"), result("a", new)], look
    )
    CHECKS[format](window)
    assert (old in str(window), new in str(window), old in str(fetched)) == (False, True, True)


def test_half_a_surrogate_pair_is_replaced():
    assert (
        with_chat("anthropic", [user("hi \ud83d 😀")], lambda chat: chat.window()[0]["content"][0]["text"])
        == "hi \ufffd 😀"
    )


def test_system_messages_stay_and_a_budget_too_small_for_them_is_refused():
    messages = [{"role": "system", "content": "rules " * 50}, *(user(f"{n} " * 20) for n in range(50))]
    assert with_chat("openai-chat", messages, lambda chat: chat.window(200))[0] == messages[0]
    with pytest.raises(waypost.UsageError, match="A budget of 100 tokens is too small: the system messages"):
        with_chat("openai-chat", messages, lambda chat: chat.window(100))


def test_reasoning_that_led_to_nothing_is_left_out_and_thinking_comes_back_unchanged():
    def after(*messages):
        return lambda chat: (chat.append(*messages), chat.window())[1]

    assert with_chat("openai-responses", [user("a")], after({"type": "reasoning"}, user("b"))) == [user("a"), user("b")]
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "\0$", "signature": "s", "$": 1}]}
    assert with_chat("anthropic", [user("a")], after(thought))[-1] == thought


@pytest.mark.parametrize(
    ("format", "message", "cause"),
    [
        ("openai-chat", "hello", "a dict or an SDK's object"),
        ("openai-chat", {"role": "robot", "content": "x"}, "its role is 'robot'"),
        ("openai-chat", {"role": "user"}, "its content is text or a list"),
        ("openai-chat", {"role": "user", "content": [b"x"]}, "must be JSON"),
        ("openai-chat", {"role": "assistant", "tool_calls": [{}]}, "lacks its id"),
        ("openai-chat", result("nobody"), "must come straight after that call"),
        ("openai-responses", {"type": "function_call_output", "call_id": "a"}, "its output is text"),
        ("anthropic", {"role": "user", "content": []}, "is empty"),
    ],
)
def test_a_malformed_message_is_refused_and_not_added(format, message, cause):
    def append(chat):
        with pytest.raises(waypost.UsageError, match=cause):
            chat.append(message)
        return len(chat.messages())

    assert with_chat(format, [user("hi")], append) == 1


def appended(format, *messages):
    return with_chat(format, [user("hi")], lambda chat: (chat.append(*messages), chat.window())[1])[1:]


def test_an_sdks_object_is_kept_as_that_sdk_would_send_it():
    responses = pytest.importorskip("openai.types.responses.parsed_response")
    anthropic = pytest.importorskip("anthropic.types")
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    parsed = responses.ParsedResponseFunctionToolCall(**call, parsed_arguments={})
    assert appended("openai-responses", parsed)[0] == call

    place = {"document_index": 0, "document_title": None, "start_char_index": 0, "end_char_index": 1}
    block = {"type": "text", "text": "So.", "citations": [{"type": "char_location", "cited_text": "a", **place}]}
    said = appended("anthropic", {"role": "assistant", "content": [anthropic.TextBlock(**block)]})
    assert said == [{"role": "assistant", "content": [block]}]


def test_anthropic_takes_a_system_message_after_the_first():
    system = {"role": "system", "content": "Be brief."}
    assert appended("anthropic", system) == [system]
    with pytest.raises(waypost.UsageError, match="a parameter of the request"):
        with_chat("anthropic", [], lambda chat: chat.append(system))


def test_a_paused_turn_stays_with_the_result_of_its_server_tool():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "word " * 50}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}

    def windows(chat):
        chat.append(*({"role": "assistant", "content": [block]} for block in (search, found)), user("so?"))
        return [str(chat.window(budget)) for budget in range(40, 200)]

    seen = with_chat("anthropic", [user("hi")], windows)
    assert {("server_tool_use" in each, "tool_result" in each) for each in seen} == {(False, False), (True, True)}
