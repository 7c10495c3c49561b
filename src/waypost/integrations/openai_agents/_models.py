"""Makes each model request a step. A replay matches it by the agent's name and a digest of the input."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextvars import ContextVar
from typing import Any

import openai
from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, ModelSettings, OpenAIChatCompletionsModel
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.usage import Usage
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from waypost._app.app import App
from waypost._app.handles import definition_of
from waypost._errors import Interrupted, TurnFailed
from waypost._policy import stop_reasons
from waypost._runtime.extension import Outline, Part, report_model
from waypost.integrations.openai_agents import _agent_runs, _checks, _internals, _media, _tools, _turns

_USAGE = TypeAdapter(Usage)
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.failed", "response.incomplete")
_ERRORS = ("response.error", "error")
_PARAMETERS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs")

agent_name: ContextVar[str] = ContextVar("waypost.openai_agents.agent_name", default="")
"""The name of the agent whose turn it is, which the SDK does not tell a model."""


class _Parts(openai.BaseModel):
    """Rebuilds objects as the client builds them, without validation: servers leave fields out."""

    output: list[ResponseOutputItem]
    event: ResponseStreamEvent


def _plain(part: Any) -> Any:
    return part.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


class _Request:
    """One request to a model, which a step may send several times."""

    def __init__(self, model: Model, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        fields = dict(zip(_PARAMETERS, given, strict=False)) | named
        _checks.check_request(agent_name.get(), fields["model_settings"], fields["tools"])
        self.input = to_jsonable_python(fields["input"])
        self.expected = _expected(fields["tools"], fields["handoffs"], fields["output_schema"])
        self._settings = fields["model_settings"]
        self._model, self._given, self._named = model, list(given), dict(named)
        offered = [tool for tool in fields["tools"] if not hasattr(tool, _tools.ALIAS)]
        if "tools" in named:
            self._named["tools"] = offered
        else:
            self._given[_PARAMETERS.index("tools")] = offered
        if isinstance(model, OpenAIChatCompletionsModel) and "input" in named:
            self._named["input"] = _media.for_chat(named["input"])
        elif isinstance(model, OpenAIChatCompletionsModel):
            self._given[1] = _media.for_chat(given[1])

    def send(self, method: str) -> Any:
        _turns.report_request(self._model)
        return getattr(_turns.checking(self._model, self._settings), method)(*self._given, **self._named)


def _expected(tools: list[Any], handoffs: list[Any], schema: Any) -> _turns.Expected:
    agent_run = _agent_runs.current()
    names = {tool.name for tool in tools} | {handoff.tool_name for handoff in handoffs}
    names |= {"json_tool_call"} if schema else set()  # how LiteLLM gives a structured answer
    is_checked = schema and not (schema.is_plain_text() or agent_run.handles_invalid_output)
    return _turns.Expected(
        None if agent_run.handles_unknown_tools else frozenset(names), schema if is_checked else None
    )


def _explained(error: ModelBehaviorError | TurnFailed) -> Exception:
    """For a failed turn, an error that says how it ended, and that is a ModelBehaviorError too."""
    if isinstance(error, TurnFailed):
        return _turns.converted(error)
    _turns.report_usage(_internals.usage_of(error))  # an answer that ran out of tokens is paid for too
    try:
        _turns.check_error(error)
    except TurnFailed as failure:
        return _turns.converted(failure)
    return error


def _says_something(event: Any) -> bool:
    """Whether a reader has a use for the event at once. A step is retried only until it has yielded a chunk."""
    if event.type.endswith(".delta"):
        return bool(getattr(event, "delta", True))
    return not (event.type in _OPENINGS or event.type.endswith((".added", ".done")))


def _parts(input: Any) -> list[Part]:
    found = []
    for item in input if isinstance(input, list) else [{"role": "user", "content": input}]:
        if str(item.get("type")).endswith("_output"):
            found.append(Part("tool", item | {"output": None}, item.get("output")))
        elif (role := item.get("role")) not in ("system", "developer"):
            found.append(Part("user" if role == "user" else "model", item))
    return found


def _outline(step: str, arguments: Mapping[str, Any]) -> Outline:
    return Outline(functools.partial(_parts, arguments["input"]), step, agent_in="agent")


class Steps:
    def __init__(self, app: App, options: dict[str, Any]) -> None:
        self.app = app
        self.respond = app.step(self._respond, name="openai_agents.model", unrecorded=["request"], **options)
        self.stream = app.step(self._stream, name="openai_agents.stream", unrecorded=["request"], **options)
        for step in self.respond, self.stream:
            definition: Any = definition_of(step)
            definition.outline = functools.partial(_outline, definition.name)

    async def _respond(self, agent: str, input: Any, request: Any) -> dict[str, Any]:
        try:
            response = await request.send("get_response")
            _turns.report_usage(response.usage)
            request.expected.check(response.output)
        except (ModelBehaviorError, TurnFailed) as error:
            explained = _explained(error)
            raise explained from explained.__cause__
        return {
            "output": [_plain(item) for item in response.output],
            "usage": _USAGE.dump_python(response.usage, mode="json", exclude_defaults=True, warnings=False),
            "response_id": response.response_id,
            "request_id": response.request_id,
            "raw_usage": response.raw_usage,
        }

    async def _stream(self, agent: str, input: Any, request: Any) -> AsyncGenerator[dict[str, Any], None]:
        held: list[Any] = []
        items: list[Any] = []
        has_begun = has_ended = False
        events = request.send("stream_response")
        try:
            async for event in events:
                if event.type == "response.output_item.done":
                    items.append(event.item)
                elif event.type in _ERRORS:
                    raise stop_reasons.reported(_plain(event).get("error") or _plain(event))
                elif event.type in _ENDINGS:
                    has_ended = True
                    _check_ending(event, items, request.expected)
                held.append(_plain(event))
                has_begun = has_begun or _says_something(event)
                while held and has_begun:
                    yield held.pop(0)
        except (ModelBehaviorError, TurnFailed) as error:
            explained = _explained(error)
            raise explained from explained.__cause__
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()
        if not has_ended:
            raise Interrupted(f"The model's stream for the agent {agent} closed before its last event.")


def _check_ending(event: Any, items: list[Any], expected: _turns.Expected) -> None:
    """Checks the last event of a stream. Some servers leave its output empty, as they have sent the `items` before."""
    response, status = event.response, event.type.removeprefix("response.")
    _turns.report_usage(getattr(response, "usage", None))
    if getattr(response, "id", None) != FAKE_RESPONSES_ID:  # the SDK makes up the response for a chat completion
        report_model(response_model=getattr(response, "model", None), response_id=getattr(response, "id", None))
        report_model(finish_reason=status)
    if status != "completed" or getattr(response, "status", None) in ("failed", "incomplete", "cancelled"):
        _turns.check_response(response, status)
        raise stop_reasons.failure(stop_reasons.outcome("openai-responses", status), status)
    expected.check(response.output or items)


def _as_refusal(failure: TurnFailed) -> list[dict[str, Any]]:
    """An output for which the SDK calls its `model_refusal` handler, or raises. Any other failure is raised here."""
    if failure.outcome != stop_reasons.Stop.REFUSED:
        raise failure
    _agent_runs.current().refusal = failure
    content = [{"type": "refusal", "refusal": getattr(failure, "refusal", "") or str(failure)}]
    return [
        {"type": "message", "id": FAKE_RESPONSES_ID, "role": "assistant", "status": "completed", "content": content}
    ]


class RecordedModel(_internals.ModelWrapper):
    def __init__(self, inner: Model, steps: Steps) -> None:
        self._inner: Model = inner._inner if isinstance(inner, RecordedModel) else inner
        self._steps = steps

    async def get_response(self, *given: Any, **named: Any) -> ModelResponse:
        request = _Request(self._inner, given, named)
        try:
            fields = await self._steps.respond(agent_name.get(), request.input, request)
        except TurnFailed as failure:
            fields = {"output": _as_refusal(failure), "usage": {"requests": 1}, "response_id": None}
        finally:
            _agent_runs.current().note_answer()
        output, usage = _Parts.construct(output=fields["output"]).output, _USAGE.validate_python(fields["usage"])
        return ModelResponse(**fields | {"output": output, "usage": usage})

    async def stream_response(self, *given: Any, **named: Any) -> AsyncIterator[Any]:
        agent_run, request, closing = _agent_runs.current(), _Request(self._inner, given, named), []
        chunks = self._steps.stream(agent_name.get(), request.input, request)
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    agent_run.note()
                    if chunk["type"] == "response.completed":  # hold this back until the step is recorded
                        closing.append(chunk)
                    else:
                        yield _Parts.construct(event=chunk).event
        except TurnFailed as failure:
            response = {"id": FAKE_RESPONSES_ID, "output": _as_refusal(failure)}
            closing = [{"type": "response.completed", "response": response}]
        agent_run.note_answer()
        for chunk in closing:
            yield _Parts.construct(event=chunk).event

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._inner.get_default_model_settings()


class RecordedProvider(ModelProvider):
    def __init__(self, inner: ModelProvider, steps: Steps) -> None:
        self._inner, self._steps = inner, steps

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self._inner.get_model(model_name), self._steps)

    async def aclose(self) -> None:
        await self._inner.aclose()
