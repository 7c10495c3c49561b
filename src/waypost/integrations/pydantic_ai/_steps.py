"""Runs Pydantic AI's durable operations, such as model requests, as Waypost steps."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from pydantic_ai import durable_exec as durable
from pydantic_ai import exceptions

from waypost._errors import TurnFailed
from waypost._policy import classes
from waypost._policy.classes import ErrorClass
from waypost._policy.stop_reasons import Stop
from waypost._runtime.extension import (
    ASYNC,
    DeclaringApp,
    Outline,
    StepDefinition,
    call_as_step,
    current_try,
    in_workflow,
)
from waypost.integrations.pydantic_ai import _losses, _turns
from waypost.integrations.pydantic_ai._comparison import digest, essence, parts_of
from waypost.integrations.pydantic_ai._tools import Rules

_CLASSES: dict[type[Exception], ErrorClass] = {
    exceptions.ModelQuotaExceededError: ErrorClass.PERMANENT,
    exceptions.ModelRateLimitError: ErrorClass.RATE_LIMITED,
    exceptions.ModelContextWindowExceededError: ErrorClass.CONTEXT_OVERFLOW,
    exceptions.ModelConnectionError: ErrorClass.TRANSIENT,
    exceptions.ModelRequestTimeout: ErrorClass.TRANSIENT,
    exceptions.ModelServerError: ErrorClass.TRANSIENT,
    exceptions.ModelUnavailableError: ErrorClass.TRANSIENT,
    exceptions.ModelEmptyResponseError: ErrorClass.TRANSIENT,
    exceptions.ModelInvalidResponseError: ErrorClass.INVALID_OUTPUT,
}


def _classify(error: Exception) -> ErrorClass:
    if isinstance(error, exceptions.FallbackExceptionGroup):
        found = set(map(_classify, error.exceptions))
        # ErrorClass lists the most retryable classes first.
        return next((each for each in ErrorClass if each in found), ErrorClass.PERMANENT)
    error = _turns.reported(error) or error
    if isinstance(error, TurnFailed) and error.outcome == Stop.INVALID:
        return ErrorClass.INVALID_OUTPUT
    if known := next((found for kind, found in _CLASSES.items() if isinstance(error, kind)), None):
        return known
    if durable.is_non_retryable(error) and not isinstance(error, TurnFailed):
        return ErrorClass.PERMANENT
    return classes.classify(error)


def policy(home: DeclaringApp, **options: Any) -> StepDefinition:
    """A step definition that only holds retry options. The real steps get their names as the agent runs."""

    async def operation(**compared: Any) -> Any: ...

    def classify(error: Exception) -> ErrorClass | str:
        return (home.classify and home.classify(error)) or _classify(error)

    return StepDefinition(home, operation, name="WaypostDurability", classify=classify, **options)


class Steps(durable.JournalCallableOperationBackend[StepDefinition]):
    def __init__(
        self, agent_name: str, default_model_id: str | None, rules: Rules, model: StepDefinition, other: StepDefinition
    ) -> None:
        def for_tool(_: object, tool: Any, name: str) -> StepDefinition | Literal[False]:
            # Other tools make recorded calls of their own. They get no step, because a step cannot call an effect.
            return other if tool is None or rules.role(name, tool) == "step" else False

        config = durable.RoleBasedOperationConfig(
            model=model, event=other, capability=other, tool=other, resolve_tool=for_tool
        )
        super().__init__(agent_name=agent_name, default_model_id=default_model_id, config=config)
        self._model_label = f"{agent_name}.model"

    def execution_attempt(self) -> int:
        return current_try().number

    async def execute(
        self,
        *,
        operation_id: durable.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: StepDefinition,
    ) -> object:
        ran = False

        async def run() -> object:
            nonlocal ran
            ran = True
            try:
                result: Any = await body()
            except exceptions.ModelAPIError as error:
                if failure := _turns.reported(error):
                    raise failure from None
                raise
            if isinstance(operation_id, durable.ModelRequestId | durable.ModelCompactMessagesId):
                response = result.get("response", result)
                _turns.report(response)
                settings = cache_key[2] if isinstance(operation_id, durable.ModelRequestId) else None
                _turns.check(response, settings, was_streamed=getattr(operation_id, "streaming", False))
            return result

        compared = _compared(operation_id, cache_key)
        label = self._model_label if isinstance(operation_id, durable.ModelRequestId) else compared.get("tool", name)
        if isinstance(operation_id, durable.EventStreamHandlerId):
            # Parallel tools finish in any order. If their events shared one name, a new event would wait for the
            # recorded ones to be replayed.
            name = f"{name}:{digest(compared)[:8]}"
        outline = None
        if isinstance(operation_id, durable.ModelRequestId):
            stem = name.removesuffix(f".{operation_id.model_id}") if operation_id.model_id else name
            outline = Outline(lambda: parts_of(cache_key[1]), stem)
        outcome = await call_as_step(ASYNC, config, compared, run, name=name, label=label, outline=outline)
        if isinstance(operation_id, durable.ModelRequestId):
            _losses.note_answer(in_workflow(name).after)
        durable.record_durable_unit(executed=ran)
        return outcome.unwrap()


def _compared(operation_id: durable.DurableOperationId, key: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments that a replay compares. The latest message is kept readable, for the report of a divergence."""
    match operation_id:
        case durable.ModelRequestId() | durable.ModelCountTokensId():
            messages = essence(key[1])
            latest = [part.get("content") for message in messages[-1:] for part in message["parts"]]
            return {"latest": latest, "history": digest(messages)}
        case durable.ToolsetCallToolId() | durable.ToolsetValidateToolArgumentsId():
            return {"tool": key[0], "arguments": essence(key[1])}
        case durable.EventStreamHandlerId():
            return {"event": essence(key[0]), "tool_call": getattr(key[0], "tool_call_id", None)}
    return {"arguments": essence(key)}
