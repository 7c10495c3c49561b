"""Checks a model's turn before it is recorded. Pydantic AI would run the tools of any turn, and accept any text.

Each error is a TurnFailed and also the error of Pydantic AI's that means the same, so `ModelFallback` falls back on it.
"""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from waypost import _errors
from waypost._policy import stop_reasons
from waypost._policy.stop_reasons import Stop
from waypost._runtime.extension import report_model, spend
from waypost.integrations._stop_reasons import GOES_ON, LACKS_CALLS, lacks_calls, outcome

_NEEDS_REASON = "openai_chat_streaming_requires_finish_reason"

_asked: ContextVar[Model | None] = ContextVar("waypost.pydantic_ai.asked", default=None)


class ContentFilterError(exceptions.ContentFilterError, _errors.TurnFailed):
    pass


class OutputTokenLimitExceeded(exceptions.OutputTokenLimitExceeded, _errors.TurnFailed):
    pass


class ModelAPIError(exceptions.ModelAPIError, _errors.TurnFailed):
    pass


def note_request(model: Model) -> None:
    """Called inside a step, with the model that it is about to ask."""
    _asked.set(model)
    first = next(_models_in(model))
    report_model(provider=first.system, model=first.model_name, url=first.base_url)


def report(response: Mapping[str, Any]) -> None:
    """Charges a response, given as JSON data, to the budget, and describes it to the step's span."""
    usage = response["usage"]
    spend(tokens=usage["input_tokens"] + usage["output_tokens"], cost=Decimal(str(usage.get("cost") or 0)))
    report_model(
        provider=response.get("provider_name"),
        url=response.get("provider_url"),
        response_model=response.get("model_name"),
        response_id=response.get("provider_response_id"),
        finish_reason=_reason(response) or response.get("finish_reason"),
        input_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
        cache_read_tokens=usage.get("cache_read_tokens"),
        cache_write_tokens=usage.get("cache_write_tokens"),
    )


def check(
    response: Mapping[str, Any], settings: Mapping[str, Any] | None = None, *, was_streamed: bool = False
) -> None:
    """Raises unless the turn has finished, or is one that Pydantic AI will continue.

    An empty turn passes, because Pydantic AI answers it with a prompt to try again.
    """
    if response["state"] == "suspended":
        return
    reason, translated = _reason(response), response["finish_reason"]
    if (stop := outcome(reason, translated)) not in GOES_ON:
        refusal = (response["provider_details"] or {}).get("refusal")
        raise _error(response, stop, reason or translated, str(refusal or ""))
    parts = [part if isinstance(part, Mapping) else vars(part) for part in response["parts"]]
    usage = response["usage"]
    written = usage["output_tokens"] if isinstance(usage, Mapping) else usage.output_tokens
    has_calls = any(part.get("part_kind") == "tool-call" for part in parts)
    if stop_reasons.at_limit(has_calls=has_calls, written=written, limit=(settings or {}).get("max_tokens")):
        raise _error(response, Stop.CUT_OFF, "length", f"Its tool calls took all {written} tokens")
    if response["state"] != "complete":
        raise _error(response, Stop.INTERRUPTED, reason, "The stream closed before its last event")
    if parts and lacks_calls(reason, has_calls=has_calls):
        raise _error(response, Stop.INVALID, reason, LACKS_CALLS)
    if was_streamed and not reason and _owes_reason(response):
        advice = f"If this server never sends one, set {_NEEDS_REASON}=False in the model's profile"
        raise _error(response, Stop.INTERRUPTED, None, f"The stream closed with no finish_reason. {advice}")


def _reason(response: Mapping[str, Any]) -> str | None:
    reason = (response.get("provider_details") or {}).get("finish_reason")
    return reason if isinstance(reason, str) else None


def _models_in(model: Model) -> Iterator[Model]:
    if isinstance(model, WrapperModel):
        yield from _models_in(model.wrapped)
    elif isinstance(model, FallbackModel):
        for each in model.models:
            yield from _models_in(each)
    else:
        yield model


def _owes_reason(response: Mapping[str, Any]) -> bool:
    """Whether the model has one of OpenAI's formats, whose stream Pydantic AI takes for whole without a reason."""
    asked = _asked.get()
    return any(
        model.system == response["provider_name"]
        and any(base.__name__ in ("OpenAIChatModel", "OpenAIResponsesModel") for base in type(model).__mro__)
        and model.profile.get(_NEEDS_REASON, True)
        for model in (_models_in(asked) if asked else ())
    )


def _error(response: Mapping[str, Any], stop: Stop, reason: str | None, detail: str) -> Exception:
    return _converted(stop_reasons.failure(stop, reason, detail), response["model_name"] or "")


def reported(error: Exception) -> Exception | None:
    """The error in the body of a response with status 200, which Pydantic AI takes for an empty or invalid reply."""
    if not isinstance(error, exceptions.ModelInvalidResponseError | exceptions.ModelEmptyResponseError):
        return None
    said = isinstance(error.body, dict) and error.body.get("error")
    return _converted(stop_reasons.reported(said), error.model_name) if said else None


def _converted(failure: _errors.TurnFailed, model_name: str) -> Exception:
    stop = Stop(failure.outcome)
    error: Exception
    if stop is Stop.REFUSED:
        error = ContentFilterError(str(failure))
    elif stop in (Stop.CUT_OFF, Stop.WINDOW_FULL):
        error = OutputTokenLimitExceeded(str(failure))
    else:
        error = ModelAPIError(model_name, str(failure))
    vars(error).update(vars(failure))
    error.__cause__ = failure.__cause__
    return error
