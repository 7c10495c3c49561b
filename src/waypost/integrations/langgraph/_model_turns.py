"""Checks a chat model's turn. LangChain would run the tools of any turn, and end an agent on any text or none."""

from typing import TypeVar

from langchain_core.messages import AIMessage

from waypost._errors import TurnFailed, UsageError
from waypost._policy import stop_reasons
from waypost._policy.stop_reasons import Stop
from waypost.integrations._stop_reasons import GOES_ON, outcome

Message = TypeVar("Message")

_REASON_KEYS = ("stop_reason", "finish_reason", "stopReason", "done_reason")
"""Where a message's metadata has the provider's reason. The last two are Bedrock's and Ollama's."""
_ASIDES = ("reasoning", "non_standard", "server_tool_call", "server_tool_result", "invalid_tool_call")
"""The kinds of content that are no answer."""


def check_turn(message: Message) -> Message:
    """For a node of yours that calls a chat model: returns its message, or raises TurnFailed if it did not finish."""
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
    if said.get("object") == "response" or "incomplete_details" in said:
        exact = (said.get("incomplete_details") or {}).get("reason")
        reason = stop_reasons.responses_reason(said.get("status"), exact, None)
    stop = outcome(reason, said.get("normalized_finish_reason"))
    has_ended = reason or said.keys() & _REASON_KEYS  # a reply that was not streamed has the key, even with no reason
    if stop in GOES_ON and not has_ended and said.get("model_provider") in ("openai", "anthropic"):
        return Stop.INTERRUPTED, None, "The stream closed before its last event"
    return stop, reason, ""
