"""Checks a model's turn before it is recorded.

The SDK drops the `finish_reason` of a chat completion, so it would run the tools of a turn that was filtered or cut
off, and it takes an empty reply for the answer "".
"""

import functools
import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from agents import AgentOutputSchemaBase, ItemHelpers, Model, ModelBehaviorError, ModelSettings, OpenAIResponsesWSModel
from agents import OpenAIChatCompletionsModel as ChatModel
from agents import OpenAIResponsesModel as ResponsesModel
from pydantic import BaseModel

from waypost import _errors
from waypost._context.providers import has_alternatives
from waypost._policy import stop_reasons
from waypost._policy.stop_reasons import Stop
from waypost._runtime.extension import report_model, spend
from waypost.integrations._stop_reasons import LACKS_CALLS, lacks_calls
from waypost.integrations.openai_agents import _internals


class TurnFailed(_errors.TurnFailed, ModelBehaviorError):
    """An `except ModelBehaviorError` catches it too."""

    refusal = ""
    """The words with which the model refused, if it gave any."""


def converted(failure: _errors.TurnFailed) -> TurnFailed:
    error = TurnFailed(str(failure))
    vars(error).update(vars(failure))
    error.__cause__ = failure.__cause__
    return error


def _refused(reason: str, words: str) -> TurnFailed:
    error = converted(stop_reasons.failure(Stop.REFUSED, reason, words))
    error.refusal = words
    return error


def _invalid(reason: str, detail: str) -> _errors.TurnFailed:
    return stop_reasons.failure(Stop.INVALID, reason, detail)


def report_request(model: Model) -> None:
    name = getattr(model, "model", None)
    if isinstance(model, ChatModel | ResponsesModel):
        report_model(provider="openai", model=name, url=_internals.url_of(model))
    elif isinstance(name, str):  # LiteLLM and any-llm name a model as provider/model
        report_model(provider=name.partition("/")[0] if "/" in name else None, model=name)


def report_usage(usage: Any) -> None:
    """Charges usage, in the form of either API, to the budget, and describes it to the step's span."""
    if not usage:
        return
    is_chat = hasattr(usage, "prompt_tokens")
    read = getattr(usage, "prompt_tokens" if is_chat else "input_tokens") or 0
    written = getattr(usage, "completion_tokens" if is_chat else "output_tokens") or 0
    details = getattr(usage, "prompt_tokens_details" if is_chat else "input_tokens_details", None)
    spend(tokens=usage.total_tokens or read + written)
    report_model(input_tokens=read, output_tokens=written, cache_read_tokens=getattr(details, "cached_tokens", None))


@dataclass(frozen=True)
class Expected:
    """What a reply must fit. The SDK would raise for a misfit only after the reply was recorded, and on each replay."""

    tools: frozenset[str] | None
    """The names that the model may call. None if the SDK is to tell the model of a wrong one."""
    schema: AgentOutputSchemaBase | None
    """None for plain text, and if the run has a handler for an answer that does not fit."""

    def check(self, output: Sequence[Any]) -> None:
        messages = [item for item in output if item.type == "message"]
        actions = [item for item in output if item.type not in ("message", "reasoning")]
        if refusal := "".join(ItemHelpers.extract_refusal(message) or "" for message in messages):
            raise _refused("refusal", refusal)
        for item in output:
            if item.type in ("message", "function_call") and getattr(item, "status", None) == "incomplete":
                raise stop_reasons.failure(Stop.CUT_OFF, "incomplete")
            if item.type == "function_call" and self.tools is not None and item.name not in self.tools:
                raise _invalid("unknown_tool", f"Tool {item.name} not found")
        if actions:
            return
        text = (ItemHelpers.extract_text(messages[-1]) if messages else None) or ""
        if not text.strip():
            raise _invalid("empty", "It has no text and no tool call")
        if self.schema:
            try:
                self.schema.validate_json(text)
            except ModelBehaviorError as misfit:
                failure = _invalid("invalid_final_output", misfit.message)
                raise failure from failure.__cause__  # which is what has it retried


def check_response(response: Any, status: str | None = None) -> None:
    """Checks how a response of the Responses API ended. `status` stands in for one that it lacks."""
    error, details = getattr(response, "error", None), getattr(response, "incomplete_details", None)
    status = getattr(response, "status", None) or status
    fields = error.model_dump(warnings=False) if isinstance(error, BaseModel) else error
    _check_ending(status, getattr(details, "reason", None), fields)


def _check_ending(status: str | None, incomplete_reason: str | None, error: Any) -> None:
    reason = stop_reasons.responses_reason(status, incomplete_reason, None)
    report_model(finish_reason=reason)
    if error:
        raise stop_reasons.reported(error)
    stop_reasons.check("openai-responses", reason)


def check_error(error: ModelBehaviorError) -> None:
    """Raises the TurnFailed for a failed or incomplete response, of which the SDK's error has only a description."""
    if ending := re.match(r"Responses stream ended with terminal event `response\.(failed|incomplete)`", error.message):
        fields = dict(reversed(re.findall(r"""\b(code|message|reason)=['"](.*?)['"](?=[,)])""", error.message)))
        _check_ending(ending[1], fields.pop("reason", None), fields)


def _check_chat(reason: str | None, refusal: str, error: Any) -> None:
    report_model(finish_reason=reason)
    if error:
        raise stop_reasons.reported(error)
    if refusal:
        raise _refused("refusal", refusal)
    stop_reasons.check("openai-chat", reason and reason.partition(":")[0])  # Gemini says "content_filter: SAFETY"


def _chat_reason(choice: Any) -> str | None:
    """LiteLLM keeps the provider's own word among `provider_specific_fields`."""
    fields = getattr(choice, "provider_specific_fields", None) or {}
    native = getattr(choice, "native_finish_reason", None) or fields.get("native_finish_reason")
    return stop_reasons.chat_reason(getattr(choice, "finish_reason", None), native)


def _check_calls(reason: str | None, usage: Any, settings: ModelSettings, calling: set[int]) -> None:
    """Raises if the turn may lack some of its tool calls. `calling` are the numbers of the choices that have any."""
    written = getattr(usage, "completion_tokens", None)
    if stop_reasons.at_limit(has_calls=0 in calling, written=written, limit=settings.max_tokens):
        raise stop_reasons.failure(Stop.CUT_OFF, "length", f"Its tool calls took all {written} tokens")
    is_one_turn = not has_alternatives({"extra_body": settings.extra_body, **(settings.extra_args or {})})
    if lacks_calls(reason, has_calls=0 in calling, others_have_calls=is_one_turn and any(calling)):
        raise _invalid(reason or "stop", LACKS_CALLS)


def _checked_completion(completion: Any, settings: ModelSettings) -> Any:
    choice = next(iter(getattr(completion, "choices", None) or ()), None)
    message = getattr(choice, "message", None)
    report_model(response_model=getattr(completion, "model", None), response_id=getattr(completion, "id", None))
    try:
        error = getattr(completion, "error", None) or getattr(choice, "error", None)
        _check_chat(_chat_reason(choice), getattr(message, "refusal", None) or "", error)
        if message is None:
            raise _invalid("empty", "It has no message")
        calling = {at for at, each in enumerate(completion.choices) if getattr(each.message, "tool_calls", None)}
        _check_calls(_chat_reason(choice), getattr(completion, "usage", None), settings, calling)
    except _errors.TurnFailed:
        report_usage(getattr(completion, "usage", None))
        raise
    for call in message.tool_calls or ():  # some servers leave the arguments out, or give them as an object
        if (function := getattr(call, "function", None)) and not isinstance(function.arguments, str):
            function.arguments = json.dumps(function.arguments or {})
    return completion


class _Chunks:
    """A stream of chat completions that raises at its end, unless the turn has finished."""

    def __init__(self, stream: Any, settings: ModelSettings) -> None:
        self._stream, self._settings = stream, settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        reason = usage = error = None
        refusal: list[str] = []
        calling: set[int] = set()
        async for chunk in self._stream:
            report_model(response_model=chunk.model, response_id=chunk.id)
            usage = getattr(chunk, "usage", None) or usage
            calling |= {each.index or 0 for each in chunk.choices or () if getattr(each.delta, "tool_calls", None)}
            for choice in (chunk.choices or ())[:1]:
                if stop_reasons.outcome("openai-chat", reason) is Stop.FINISHED:  # a later "stop" undoes no failure
                    reason = _chat_reason(choice) or reason
                error = getattr(choice, "error", None) or error
                if words := getattr(choice.delta, "refusal", None):
                    refusal.append(words)
            yield chunk
        try:
            _check_chat(reason, "".join(refusal), error)
            _check_calls(reason, usage, self._settings, calling)
            if not reason:
                raise _errors.Interrupted("The model's stream closed before it gave a finish_reason.")
        except _errors.WaypostError:
            report_usage(usage)
            raise


def _checked_chat(settings: ModelSettings, fetched: Any) -> Any:
    if isinstance(fetched, tuple):
        return fetched[0], _Chunks(fetched[1], settings)
    return _checked_completion(fetched, settings)


def _checked_response(fetched: Any) -> Any:
    if hasattr(fetched, "__aiter__"):  # the step sees a stream's events for itself
        return fetched
    report_model(response_model=getattr(fetched, "model", None), response_id=getattr(fetched, "id", None))
    try:
        check_response(fetched)
        if getattr(fetched, "output", None) is None:
            raise _invalid("empty", "It has no output")
    except _errors.TurnFailed:
        report_usage(getattr(fetched, "usage", None))
        raise
    return fetched


def checking(model: Model, settings: ModelSettings) -> Model:
    """The model, made to raise for a turn whose ending the SDK would hide."""
    if isinstance(model, ChatModel) or any(base.__name__ == "LitellmModel" for base in type(model).__mro__):
        return _internals.with_raw_reply(model, functools.partial(_checked_chat, settings))
    # A copy of the WebSocket model would not share its connection, and that model accepts only a completed response.
    if isinstance(model, ResponsesModel) and not isinstance(model, OpenAIResponsesWSModel):
        return _internals.with_raw_reply(model, _checked_response)
    return model
