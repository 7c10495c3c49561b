"""Tells the model of a tool's effects when an error, a hook or a hook's timeout has replaced the tool's result."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    RunContext,
    ToolReturnPart,
    UnexpectedModelBehavior,
    UserPromptPart,
)

from waypost._runtime.extension import FailOnError, Watch, blame_result, in_workflow
from waypost.integrations.pydantic_ai._comparison import digest, essence


@dataclass
class _Turn:
    watch: Watch
    tools: dict[str | None, Watch] = field(default_factory=dict)
    """The tool calls since the last model request, by their ids."""
    late: dict[str | None, Any] = field(default_factory=dict)
    """The results of tools that were cancelled but still returned, because an effect delayed the cancellation."""
    answered_at: int | None = None
    """The number of the call that recorded the model's latest answer."""


_turns: dict[tuple[object, str | None], _Turn] = {}
"""The agents' runs that are under way."""
_turn: ContextVar[_Turn | None] = ContextVar("waypost.pydantic_ai.turn", default=None)
"""The current agent run, for the step of a model request, which is given no RunContext."""
_last_answers: "WeakKeyDictionary[object, dict[str | None, int]]" = WeakKeyDictionary()
"""For each execution, the `answered_at` of its finished agent runs, by their ids.

A later agent run may make the tool calls that one of them deferred.
"""


def _key(ctx: RunContext[Any]) -> tuple[object, str | None]:
    return in_workflow("An agent").execution, ctx.run_id


@contextlib.asynccontextmanager
async def watching_run(ctx: RunContext[Any], name: str) -> AsyncIterator[None]:
    """Watches the effects of a whole agent run.

    An agent run that fails returns no messages. The next one could then be given the same task without knowing what the
    first has already paid.
    """
    key, prompt = _key(ctx), digest(essence(ctx.prompt))
    turn = _turns[key] = _Turn(Watch(in_workflow(name), f"the agent {name}", prompt))
    outer = _turn.get()
    _turn.set(turn)
    try:
        async with FailOnError(turn.watch):
            yield
        turn.watch.reported()
    except UnexpectedModelBehavior as error:
        # The answer is on record, and would fail every replay in the same way. But a tool that ran from it may have
        # acted in a way that leaves no record, such as `workflow.start`, and a new answer could have it act again.
        if turn.answered_at and not turn.tools:
            blame_result(turn.watch.execution, turn.answered_at, error)
        raise
    finally:
        _turns.pop(key, None)
        _turn.set(outer)
        _last_answers.setdefault(key[0], {})[ctx.run_id] = turn.answered_at or 0


def note_answer(number: int) -> None:
    if turn := _turn.get():
        turn.answered_at = number


def _deferred_at(ctx: RunContext[Any]) -> int:
    """The number of the call in which an earlier agent run's model asked for this deferred tool.

    It is 0 if that is unknown, so that the model counts as having seen no reads.
    """
    asked_in = next((each.run_id for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
    return _last_answers.get(_key(ctx)[0], {}).get(asked_in, 0)


async def call_tool(
    ctx: RunContext[Any], name: str, arguments: dict[str, Any], call: Callable[[], Awaitable[Any]]
) -> Any:
    watch = Watch(in_workflow(name), f"the tool {name}", digest(essence(arguments)))
    turn = _turns.get(_key(ctx)) or _Turn(watch)
    if earlier := turn.tools.get(ctx.tool_call_id):  # a hook has thrown a result away, and tries again
        earlier.lost()
    watch.asked_at = turn.answered_at or _deferred_at(ctx)
    turn.tools[ctx.tool_call_id] = watch
    task = asyncio.current_task()
    cancels = task.cancelling() if task else 0
    async with FailOnError(watch):
        with turn.watch, watch:
            result = await call()
    if task and task.cancelling() > cancels:
        turn.late[ctx.tool_call_id] = result
    return result


def tell(ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> None:
    """Adds the notice of lost results to the request that carries the tools' results, so it stays in the history."""
    turn, request = _turns.get(_key(ctx)), messages[-1]
    if turn is None or not isinstance(request, ModelRequest):
        return
    notices = []
    for part in request.parts:
        if isinstance(part, ToolReturnPart | RetryPromptPart) and (watch := turn.tools.pop(part.tool_call_id, None)):
            watch.failed |= turn.late.pop(part.tool_call_id, part.content) is not part.content
            if watch.failed or isinstance(part, RetryPromptPart) or part.outcome != "success":
                notices.append(watch.notice(lambda step: "__model." in step))
            else:
                watch.reported()
    turn.tools.clear()
    if text := "\n\n".join(filter(None, notices)):
        request.parts = [*request.parts, UserPromptPart(text)]
