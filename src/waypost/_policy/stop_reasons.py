"""What becomes of a model's turn, by the reason that its provider gives for its end. No I/O.

Only a finished or a paused turn may be recorded or have its tools run, and only a finished one may be a result.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from waypost._errors import InvalidOutput, TurnFailed
from waypost._policy.classes import ErrorClass, classify


class Stop(StrEnum):
    """The outcome of a turn. The value is the `outcome` of a `TurnFailed`."""

    FINISHED = "finished"
    PAUSED = "paused"
    """The model has more to say, once it is sent its own reply."""
    INTERRUPTED = "interrupted"
    """A passing failure of the server, which the step retries."""
    INVALID = "invalid"
    """The reply is empty or malformed. The step retries this too."""
    WINDOW_FULL = "window_full"
    """A conversation is compacted, and the model is asked again."""
    CUT_OFF = "cut_off"
    REFUSED = "refused"
    FAILED = "failed"
    UNKNOWN = "unknown"


def _by_reason(**reasons: str) -> dict[str, Stop]:
    return {reason: Stop(stop) for stop, words in reasons.items() for reason in words.split()}


TABLE: Mapping[str, Mapping[str, Stop]] = {
    # `finish_reason`, with the words of compatible servers. "refusal" stands for a message that has that field.
    "openai-chat": _by_reason(
        finished="stop tool_calls function_call end eos eos_token stop_sequence",
        interrupted="error network_error insufficient_system_resource abort aborted",
        invalid="function_call_filter",
        window_full="model_length model_context_window_exceeded",
        cut_off="length repetition",
        refused="content_filter refusal sensitive guardrail_intervened",
    ),
    # `status`, or the more exact `incomplete_details.reason` or `error.code`. "refusal" stands for such a part.
    "openai-responses": _by_reason(
        finished="completed",
        interrupted="server_error rate_limit_exceeded vector_store_timeout",
        window_full="context_length_exceeded",
        cut_off="incomplete max_output_tokens max_messages reasoning_deadline_exceeded steered",
        refused="content_filter refusal invalid_prompt bio_policy misalignment_policy_violation "
        "image_content_policy_violation",
        failed="failed cancelled queued in_progress",
    ),
    # `stop_reason`.
    "anthropic": _by_reason(
        finished="end_turn tool_use stop_sequence",
        paused="pause_turn compaction",
        interrupted="server_timeout",
        invalid="schema_enforcement_failed",
        window_full="model_context_window_exceeded",
        cut_off="max_tokens",
        refused="refusal",
    ),
}

_NATIVE_REASONS = {
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens"], "length"),
    **dict.fromkeys(["content_filter", "refusal", "safety", "recitation", "prohibited_content"], "content_filter"),
    "malformed_function_call": "function_call_filter",
    "model_context_window_exceeded": "model_context_window_exceeded",
}
"""The `finish_reason` that goes with the word of the provider behind a gateway."""
_SENTENCES = {
    Stop.PAUSED: "The model paused its turn, where it cannot be continued",
    Stop.INTERRUPTED: "The provider failed during the model's turn",
    Stop.INVALID: "The model's reply cannot be used",
    Stop.WINDOW_FULL: "The model's context window is full",
    Stop.CUT_OFF: "The model's reply was cut off at a limit of its output",
    Stop.REFUSED: "The model or its provider refused the turn",
    Stop.FAILED: "The provider did not complete the model's turn",
    Stop.UNKNOWN: "The model's turn ended for a reason that Waypost does not know",
}
_STATUSES = {
    **dict.fromkeys(["rate_limit_exceeded", "rate_limit_error", "too_many_requests", "insufficient_quota"], 429),
    **dict.fromkeys(["service_unavailable", "service_unavailable_error", "unavailable_error"], 503),
    **dict.fromkeys(["server_error", "api_error", "overloaded_error", "timeout_error", "vector_store_timeout"], 500),
}
"""The HTTP status that goes with an error's code or type."""
_BY_CLASS = {
    ErrorClass.TRANSIENT: Stop.INTERRUPTED,
    ErrorClass.RATE_LIMITED: Stop.INTERRUPTED,
    ErrorClass.CONTEXT_OVERFLOW: Stop.WINDOW_FULL,
}
_DETAIL_CHARACTERS = 500


def outcome(format: str, reason: str | None) -> Stop:
    """Ollama and some gateways give no reason for a whole reply, so a turn without one has finished.

    That does not hold for a stream, which `endings.ended_early` judges, nor for Anthropic, which always gives one.
    """
    if not reason and format != "anthropic":
        return Stop.FINISHED
    return TABLE[format].get(
        str(reason).lower().partition(":")[0], Stop.UNKNOWN
    )  # Gemini says "content_filter: SAFETY"


def chat_reason(stated: str | None, native: str | None) -> str | None:
    """A gateway may say that a turn has finished, while its `native_finish_reason` says otherwise.

    Some pass on the provider's word, such as `MAX_TOKENS`, as the `finish_reason` itself.
    """
    word = {Stop.FINISHED: native, Stop.UNKNOWN: stated}.get(outcome("openai-chat", stated))
    return _NATIVE_REASONS.get(str(word).lower(), stated)


def at_limit(*, has_calls: bool, written: int | None, limit: int | None) -> bool:
    """Whether a turn is cut off, whatever its reason. vLLM says `tool_calls` even if the limit fell among the calls."""
    return has_calls and bool(limit) and written == limit


def responses_reason(status: str | None, incomplete_reason: str | None, error_code: str | None) -> str | None:
    """The most exact of the words with which a response of the Responses API says how it ended."""
    return next((word for word in (error_code, incomplete_reason) if word in TABLE["openai-responses"]), status)


def check(format: str, reason: str | None, detail: str = "") -> Stop:
    """Returns FINISHED or PAUSED, and raises TurnFailed for any other outcome. Call it inside the model's step."""
    if (stop := outcome(format, reason)) in (Stop.FINISHED, Stop.PAUSED):
        return stop
    raise failure(stop, reason, detail)


def failure(stop: Stop, reason: str | None, detail: str = "") -> TurnFailed:
    """The error for a turn, which `classify` sorts as its outcome demands. `detail` is the provider's explanation.

    An invalid turn is retried for its `__cause__`, so do not raise it `from` another error.
    """
    said = f": {detail[:_DETAIL_CHARACTERS].rstrip('.')}" if detail else ""
    error = TurnFailed(f"{_SENTENCES[stop]} ({reason or 'no reason given'}){said}.", reason, stop.value)
    if stop is Stop.INTERRUPTED:
        error.status_code = _STATUSES.get(reason or "", 500)
    elif stop is Stop.WINDOW_FULL:
        error.status_code, error.body = 400, {"code": "context_length_exceeded"}
    elif stop is Stop.INVALID:
        error.__cause__ = InvalidOutput(detail)
    return error


def reported(body: Any) -> TurnFailed:
    """The error for the `error` field of a response that came with status 200. It is judged as an HTTP error is."""
    fields = body if isinstance(body, dict) else {"message": body}
    words = [str(fields[name]) for name in ("code", "type", "status") if fields.get(name)]
    statuses = [int(word) if word.isdecimal() else _STATUSES.get(word, 0) for word in words]
    probe = TurnFailed("")
    probe.status_code, probe.body = next((status for status in statuses if 400 <= status < 600), 400), body
    reason = words[0] if words else "error"
    is_refusal = outcome("openai-responses", reason) is Stop.REFUSED
    stop = _BY_CLASS.get(classify(probe), Stop.REFUSED if is_refusal else Stop.FAILED)
    error = failure(stop, reason, str(fields.get("message") or ""))
    error.status_code, error.body = probe.status_code, body
    return error
