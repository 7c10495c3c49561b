"""Reads a model's response, in each format, into messages that can be recorded, acted on and sent back.

The SDKs do not validate responses, and compatible servers leave out, add and nest fields. So a response is read as
plain JSON, and whatever cannot be read raises TurnFailed while the model's step can still try again.
"""

import contextlib
import functools
import json
import secrets
from typing import Any, NamedTuple

from waypost._context import formats
from waypost._context.formats import Message
from waypost._errors import TurnFailed, Unstorable, UsageError
from waypost._policy import stop_reasons
from waypost._policy.stop_reasons import Stop

_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")  # Anthropic leaves these out of input_tokens
_UNANSWERABLE = ("custom_tool_call", "mcp_approval_request")
_QUOTED_CHARACTERS = 200
_PROMISE_CALLS = ("tool_calls", "function_call", "tool_use")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON, as the model wrote it."""


class Turn(NamedTuple):
    reply: list[Message]
    answer: str | None
    """None if the model has called tools or paused."""
    images: tuple[str, ...] = ()
    """The URLs of the generated images, if the model gave no text with them."""


class Usage(NamedTuple):
    read: int
    written: int
    total: int
    cache_read: int
    cache_written: int


def body_of(response: Any) -> dict[str, Any]:
    """The JSON of an SDK's response. Of anything but an object it keeps the start, for the error to quote."""
    if hasattr(response, "model_dump"):
        response = response.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    if not isinstance(response, dict):
        return {"body": str(response)[:_QUOTED_CHARACTERS]}
    nested = (response.get(name) for name in ("provider", "data") if not response.get("choices"))
    return next((inner for inner in nested if isinstance(inner, dict) and inner.get("choices")), response)


def usage_of(response: Any) -> Usage:
    """The tokens that a response reports, with zero for what it does not."""

    def field(holder: Any, name: str) -> Any:
        return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)

    def count(*paths: str) -> int:
        found = [functools.reduce(field, ["usage", *path.split(".")], response) for path in paths]
        return sum(int(each) for each in found if type(each) in (int, float) and 0 < each < 2**40)

    read = count("prompt_tokens") or count("input_tokens", *_CACHED)
    written = count("completion_tokens") or count("output_tokens")
    cached = count(_CACHED[0]) or count("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens")
    return Usage(read, written, count("total_tokens") or read + written, cached, count(_CACHED[1]))


def stated_reason(body: dict[str, Any]) -> Any:
    """Why a response says that it ended, in any format, for traces."""
    with contextlib.suppress(LookupError, TypeError):
        return body["choices"][0]["finish_reason"]
    with contextlib.suppress(LookupError, TypeError):
        return body["incomplete_details"]["reason"]
    return body.get("stop_reason") or body.get("status")


def _invalid(reason: str, detail: str) -> TurnFailed:
    return stop_reasons.failure(Stop.INVALID, reason, detail)


def _arguments(given: Any) -> str:
    """Servers leave out the arguments of a tool that takes none, and some send an object in place of its JSON."""
    text = given if isinstance(given, str) else json.dumps(given)
    return "{}" if text.strip() in ("", "null") else text


def _recorded_arguments(call: Message) -> str:
    """Text stays as it is. Format 1 recorded arguments such as "null" and refused them, so a replay must as well."""
    given = call.get("arguments")
    return given if isinstance(given, str) else _arguments(given)


def _request(call: Message) -> str:
    """What a call of any format asks for, however its JSON is laid out."""
    function = call.get("function", call)
    given = _arguments(function.get("arguments", function.get("input")))
    with contextlib.suppress(ValueError, RecursionError):
        given = json.dumps(json.loads(given), sort_keys=True)
    return f"{function.get('name')} {given}"


def _identified(items: list[Message], kind: str, key: str) -> list[Message]:
    """The items, in which each call has an id of its own. The calls are those of the type `kind`.

    A call that repeats another's id, name and arguments is a gateway's duplicate. It is left out, so it pays once.
    """
    kept, ids, calls = [], set(), set()
    for item in items:
        if item["type"] == kind:
            given = item[key] if isinstance(item.get(key), str) else ""
            if (call := (given, _request(item))) in calls:
                continue
            calls.add(call)
            if not given or given in ids:
                item[key] = secrets.token_hex(5)[:9]  # Mistral takes only nine letters or digits
            ids.add(item[key])
        kept.append(item)
    return kept


class Reader:
    format: str

    def turn(self, body: dict[str, Any]) -> Turn:
        """Raises TurnFailed unless the turn has finished or paused, and a conversation would accept its reply."""
        if error := body.get("error") or (body.get("object") == "error" and body):
            raise stop_reasons.reported(error)
        try:
            reason, detail = self._reason(body)
            stop = stop_reasons.check(self.format, reason, detail)
            reply = [json.loads(formats.text_of(message)) for message in self._reply(body)]
            sides = {formats.named(self.format).shape(message).side for message in reply}
            calls, answer, images = self.calls(reply), self._answer(reply), self._images(reply)
        except (UsageError, Unstorable, LookupError, TypeError, AttributeError) as fault:
            is_explained = isinstance(fault, UsageError | Unstorable)
            sent = f"it is not in the format {self.format}; the server sent {body!r:.{_QUOTED_CHARACTERS}}"
            failure = _invalid("malformed", str(fault) if is_explained else sent)
            raise failure from failure.__cause__
        if sides - {"model", "reasoning"}:
            raise _invalid("malformed", "it holds a message that is not the model's")
        if not all(isinstance(call.name, str) and call.name for call in calls):
            raise _invalid("malformed", "a tool call has no name")
        if calls or (reply and (stop is Stop.PAUSED or self._is_preamble(reply))):
            return Turn(reply, None)
        if str(reason).lower() in _PROMISE_CALLS:
            raise _invalid("malformed", f"it ended with {reason}, and has no tool call")
        if not (answer.strip() or images):
            raise _invalid("empty", "it has no text and no tool call")
        return Turn(reply, answer, () if answer.strip() else tuple(images))

    def calls(self, reply: list[Message]) -> list[ToolCall]:
        raise NotImplementedError

    def first_answer(self, reply: list[Message]) -> str:
        """The answer in a reply that was recorded in format 1, on which the run's later calls may depend."""
        return self._answer(reply)

    def _reason(self, body: dict[str, Any]) -> tuple[str | None, str]:
        """The word for `stop_reasons`, and any explanation that came with it."""
        raise NotImplementedError

    def _reply(self, body: dict[str, Any]) -> list[Message]:
        """The messages to append: with all that the server needs back, and nothing that it would refuse."""
        raise NotImplementedError

    def _answer(self, reply: list[Message]) -> str:
        raise NotImplementedError

    def _is_preamble(self, reply: list[Message]) -> bool:
        return False

    def _images(self, reply: list[Message]) -> list[str]:
        return []


class OpenAIChat(Reader):
    format = "openai-chat"

    def _reason(self, body: dict[str, Any]) -> tuple[str | None, str]:
        endings = list(map(self._ending, self._choices(body)))
        unfinished = (each for each in endings if stop_reasons.outcome(self.format, each[0]) is not Stop.FINISHED)
        return next(unfinished, endings[0])

    def _choices(self, body: dict[str, Any]) -> list[Message]:
        """The choices that make up the turn. Some gateways give the text in one, and the tool calls in others."""
        first, rest = body["choices"][0], body["choices"][1:]
        is_split = any(
            (choice.get("message") or {}).get("tool_calls") or choice.get("finish_reason") in _PROMISE_CALLS
            for choice in rest
        )
        return [first, *rest] if is_split else [first]

    def _message(self, body: dict[str, Any]) -> Message:
        joined, *others = (dict(choice["message"]) for choice in self._choices(body))
        for other in others:
            earlier = joined.get("tool_calls") or []
            asked = set(map(_request, earlier))  # choices that agree may be alternatives, with ids of their own
            later = [call for call in other.get("tool_calls") or () if _request(call) not in asked]
            joined = other | {name: value for name, value in joined.items() if value} | {"tool_calls": earlier + later}
        return joined

    def _ending(self, choice: Message) -> tuple[str | None, str]:
        if choice.get("error"):
            raise stop_reasons.reported(choice["error"])
        message = choice.get("message") or {}
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if refusal := next((p["refusal"] for p in [message, *parts] if isinstance(p, dict) and p.get("refusal")), None):
            return "refusal", str(refusal)
        native = choice.get("native_finish_reason")
        return stop_reasons.chat_reason(choice.get("finish_reason"), native), str(native or "")

    def _reply(self, body: dict[str, Any]) -> list[Message]:
        # Unknown fields stay, as they carry reasoning and its signatures. DeepSeek needs even empty reasoning back.
        given = self._message(body)
        kept = {name: value for name, value in given.items() if value or (name, value) == ("reasoning_content", "")}
        message = {"content": "", **kept, "role": "assistant"}
        for name in ("annotations", "executed_tools"):
            message.pop(name, None)
        if isinstance(parts := message["content"], list):
            message["content"] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        if audio := message.get("audio"):
            message |= {"audio": {"id": audio["id"]}, "content": message["content"] or audio.get("transcript", "")}
        if "tool_calls" in message:
            message["tool_calls"] = _identified(list(map(self._call, message["tool_calls"])), "function", "id")
        return [message]

    def _call(self, given: Message) -> Message:
        function = given["function"] | {"arguments": _arguments(given["function"].get("arguments"))}
        return {k: v for k, v in given.items() if k != "index"} | {"type": "function", "function": function}

    def calls(self, reply: list[Message]) -> list[ToolCall]:
        return [
            ToolCall(call["id"], call["function"]["name"], _recorded_arguments(call["function"]))
            for call in reply[0].get("tool_calls", ())
        ]

    def _answer(self, reply: list[Message]) -> str:
        if isinstance(content := reply[0]["content"], str):
            return content
        return "".join(part["text"] for part in content if part.get("type") == "text")

    def first_answer(self, reply: list[Message]) -> str:
        return str(reply[0]["content"] or reply[0].get("refusal", ""))

    def _images(self, reply: list[Message]) -> list[str]:
        return [part["image_url"]["url"] for part in reply[0].get("images", ()) if "image_url" in part]


class OpenAIResponses(Reader):
    format = "openai-responses"

    def _reason(self, body: dict[str, Any]) -> tuple[str | None, str]:
        exact = (body.get("incomplete_details") or {}).get("reason")
        reason = stop_reasons.responses_reason(body.get("status"), exact, None)
        if stop_reasons.outcome(self.format, reason) is not Stop.FINISHED:
            return exact or reason, ""
        if refusals := [part.get("refusal", "") for part in self._parts(body["output"]) if part["type"] == "refusal"]:
            return "refusal", " ".join(refusals)
        said = [item for item in body["output"] if item["type"] in ("message", "function_call")]
        return "incomplete" if any(item.get("status") == "incomplete" for item in said) else reason, ""

    def _reply(self, body: dict[str, Any]) -> list[Message]:
        reply = [{k: v for k, v in item.items() if k != "created_by"} for item in body["output"]]
        if asked := next((item["type"] for item in reply if item["type"] in _UNANSWERABLE), None):
            raise UsageError(f"it waits for the answer to a {asked}, which Waypost cannot give")
        calls = [item for item in reply if item["type"] == "function_call"]
        for call in calls:
            call["arguments"] = _arguments(call.get("arguments"))
        return _identified(reply, "function_call", "call_id")

    def _parts(self, items: list[Message]) -> list[Message]:
        return [part for item in items if item["type"] == "message" for part in item["content"]]

    def calls(self, reply: list[Message]) -> list[ToolCall]:
        calls = [item for item in reply if item["type"] == "function_call"]
        return [ToolCall(call["call_id"], call["name"], _recorded_arguments(call)) for call in calls]

    def _answer(self, reply: list[Message]) -> str:
        return self.first_answer([item for item in reply if item.get("phase") != "commentary"])

    def first_answer(self, reply: list[Message]) -> str:
        return "".join(part.get("text") or part.get("refusal", "") for part in self._parts(reply))

    def _is_preamble(self, reply: list[Message]) -> bool:
        return {item.get("phase") for item in reply if item["type"] == "message"} == {"commentary"}

    def _images(self, reply: list[Message]) -> list[str]:
        made = [item for item in reply if item["type"] == "image_generation_call" and item.get("result")]
        kinds = [item.get("output_format", "png").replace("svg", "svg+xml") for item in made]
        return [f"data:image/{kind};base64,{item['result']}" for kind, item in zip(kinds, made, strict=True)]


class Anthropic(Reader):
    format = "anthropic"

    def _reason(self, body: dict[str, Any]) -> tuple[str | None, str]:
        if not body.keys() & {"content", "stop_reason"}:
            raise KeyError("content")
        return body.get("stop_reason"), str((body.get("stop_details") or {}).get("explanation") or "")

    def _reply(self, body: dict[str, Any]) -> list[Message]:
        # The API refuses a blank text block, and white space at the end of a turn that is to go on.
        blocks: list[Message] = []
        for block in body["content"]:
            if block["type"] != "text" or block["text"].strip():
                blocks.append(dict(block))
            elif blocks and blocks[-1]["type"] == "text":  # such as the space between two citations
                blocks[-1]["text"] += block["text"]
        if blocks and blocks[-1]["type"] == "text" and body["stop_reason"] == "pause_turn":
            blocks[-1]["text"] = blocks[-1]["text"].rstrip()
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            call["input"] = {**(call.get("input") or {})}
        blocks = _identified(blocks, "tool_use", "id")
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def _blocks(self, reply: list[Message], kind: str) -> list[Any]:
        return [block for message in reply for block in message["content"] if block["type"] == kind]

    def calls(self, reply: list[Message]) -> list[ToolCall]:
        return [ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in self._blocks(reply, "tool_use")]

    def _answer(self, reply: list[Message]) -> str:
        return "".join(block["text"] for block in self._blocks(reply, "text"))


BY_FORMAT = {reader.format: reader for reader in (OpenAIChat(), OpenAIResponses(), Anthropic())}
_TELLING_FIELDS = {"choices": "openai-chat", "output": "openai-responses", "stop_reason": "anthropic"}


def summary_in(result: Any) -> str:
    """The summary in what a `summarise` step returned: text, or a whole response, which shows if it was cut off."""
    if result is not None and not isinstance(result, str):
        body = body_of(result)
        if not (format := next((format for name, format in _TELLING_FIELDS.items() if name in body), None)):
            raise UsageError(
                f"summarise must return text or a model's response, and returned a {type(result).__name__}."
            )
        result = BY_FORMAT[format].turn(body).answer
    if not (result and result.strip()):
        raise _invalid("empty", "the summary has no text")
    return str(result)
