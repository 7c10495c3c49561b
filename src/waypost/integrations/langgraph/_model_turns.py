"""Checks a chat model's turn. LangChain would run the tools of any turn, and end an agent on any text or none."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from pydantic import BaseModel

from waypost._context.providers import has_alternatives
from waypost._errors import TurnFailed, UsageError
from waypost._policy import stop_reasons
from waypost._policy.stop_reasons import Stop
from waypost.integrations._stop_reasons import GOES_ON, LACKS_CALLS, lacks_calls, outcome

Message = TypeVar("Message")

_REASON_KEYS = ("stop_reason", "finish_reason", "stopReason", "done_reason")
"""Where a message's metadata has the provider's reason. The last two are Bedrock's and Ollama's."""
_ASIDES = ("reasoning", "non_standard", "server_tool_call", "server_tool_result", "invalid_tool_call")
"""The kinds of content that are no answer."""

is_checked_by_caller = ContextVar("waypost.langgraph.is_checked_by_caller", default=False)
"""Set while `WaypostMiddleware` asks a model. It needs the message, to continue a turn that is paused."""


class TurnCheck(BaseCallbackHandler):
    """Makes each call of a chat model in a graph raise for a turn that did not finish, before any code can use it."""

    run_inline = raise_error = True

    def __init__(self) -> None:
        self._asked: dict[UUID, tuple[int | None, bool]] = {}
        """For each call under way: its limit of tokens, and whether it asks for alternatives."""

    def on_chat_model_start(self, *_: Any, run_id: UUID, **given: Any) -> None:
        limit = (given.get("metadata") or {}).get("ls_max_tokens")
        self._asked[run_id] = limit, has_alternatives(given.get("invocation_params") or {})

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._asked.pop(run_id, None)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        limit, wants_alternatives = self._asked.pop(run_id, (None, False))
        for choices in response.generations:
            if choices and isinstance(message := getattr(choices[0], "message", None), AIMessage):
                _drop_duplicate_calls(message)
                written = message.usage_metadata["output_tokens"] if message.usage_metadata else None
                if stop_reasons.at_limit(has_calls=bool(message.tool_calls), written=written, limit=limit):
                    raise stop_reasons.failure(Stop.CUT_OFF, "length", f"Its tool calls took all {written} tokens")
                if not wants_alternatives and _is_split(message, choices[1:]):
                    raise stop_reasons.failure(Stop.INVALID, _ending(message)[1], LACKS_CALLS)
                if not is_checked_by_caller.get():
                    check_turn(message)


def _is_split(first: AIMessage, others: Sequence[Any]) -> bool:
    """It goes by the word of OpenAI's chat format, since Gemini's candidates, for one, are always alternatives."""
    calling = any((other.generation_info or {}).get("finish_reason") == "tool_calls" for other in others)
    return lacks_calls(None, has_calls=bool(first.tool_calls), others_have_calls=calling)


def _drop_duplicate_calls(message: AIMessage) -> None:
    """A call that repeats another's id, name and arguments is a gateway's duplicate, which a ToolNode would run too."""
    calls = message.tool_calls
    message.tool_calls = [call for at, call in enumerate(calls) if call not in calls[:at]]
    if len(message.tool_calls) < len(calls) and isinstance(blocks := message.content, list):
        repeats = {at for at, block in enumerate(blocks) if isinstance(block, dict) and block in blocks[:at]}
        message.content = [block for at, block in enumerate(blocks) if at not in repeats]


def failure_in_update(update: Any, state: Any) -> TurnFailed | None:
    """The error for an unfinished turn that a node adds to `state`. It covers a model that no callback has seen."""
    for message in _messages_in(update):
        stop, reason, detail = _ending(message)
        if stop not in GOES_ON and message not in _messages_in(state):
            return stop_reasons.failure(stop, reason, detail)
    return None


def _messages_in(value: Any, depth: int = 4) -> Iterator[AIMessage]:
    if isinstance(value, AIMessage):
        yield value
    elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):  # a state, or a Command
        names = type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__
        yield from _messages_in([getattr(value, name, None) for name in names], depth)
    elif depth and isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _messages_in(part, depth - 1)


def check_turn(message: Message) -> Message:
    """Returns a chat model's message, or raises TurnFailed if it did not finish. For calls outside a WaypostGraph."""
    if not isinstance(message, AIMessage):
        raise UsageError(f"check_turn takes the AIMessage that a chat model returned, not {message!r:.60}.")
    if error := failure_of(message):
        raise error
    return message


def is_paused(message: AIMessage) -> bool:
    return _ending(message)[0] is Stop.PAUSED


def failure_of(message: AIMessage) -> TurnFailed | None:
    """Why the turn's tools must not run and its text is no answer. None if it has finished."""
    stop, reason, detail = _ending(message)
    if stop is not Stop.FINISHED:
        return stop_reasons.failure(stop, reason, detail)
    if message.tool_calls:
        return None
    if message.invalid_tool_calls:
        return stop_reasons.failure(Stop.INVALID, reason, "The arguments of its tool calls are not JSON")
    if lacks_calls(reason, has_calls=False):
        return stop_reasons.failure(Stop.INVALID, reason, LACKS_CALLS)
    has_media = any(block["type"] not in ("text", *_ASIDES) for block in message.content_blocks)
    if not (message.text.strip() or has_media or message.additional_kwargs.keys() & {"audio", "function_call"}):
        return stop_reasons.failure(Stop.INVALID, reason, "It has no text and no tool call")
    return None


def _ending(message: AIMessage) -> tuple[Stop, str | None, str]:
    """The turn's outcome, the provider's word for it, and an explanation."""
    said = message.response_metadata
    blocks = [block for block in message.content if isinstance(block, dict) and block.get("type") == "refusal"]
    refusal = str(message.additional_kwargs.get("refusal") or "".join(block.get("refusal") or "" for block in blocks))
    if refusal or blocks:
        return Stop.REFUSED, "refusal", refusal
    reason = next((str(said[key]) for key in _REASON_KEYS if said.get(key)), None)
    reason = stop_reasons.chat_reason(reason, said.get("native_finish_reason"))
    if said.get("object") == "response" or "incomplete_details" in said:
        exact = (said.get("incomplete_details") or {}).get("reason")
        reason = stop_reasons.responses_reason(said.get("status"), exact, None)
    stop = outcome(reason, said.get("normalized_finish_reason"))
    has_ended = reason or said.keys() & _REASON_KEYS  # a reply that was not streamed has the key, even with no reason
    if stop in GOES_ON and not has_ended and said.get("model_provider") in ("openai", "anthropic"):
        return Stop.INTERRUPTED, None, "The stream closed before its last event"
    return stop, reason, ""
