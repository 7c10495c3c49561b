"""Turns the end of a workflow's code into the end of its run."""

import asyncio
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from waypost._errors import Unstorable
from waypost._journal import divergence, retrying
from waypost._journal.states import UNSETTLED, Reason, Status
from waypost._runtime import claims
from waypost._runtime.definitions import WorkflowDefinition
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import Execution
from waypost._runtime.outcomes import Outcome
from waypost._store import calls
from waypost._values import failures

_OWN_FILES = str(Path(__file__).parents[1])


async def finish(driver: Driver, execution: Execution, workflow: WorkflowDefinition, outcome: Outcome) -> NoReturn:
    """Commits the run's final status, and leaves in `outcome` the value that a later reader would get."""
    execution.check()
    if isinstance(outcome.error, asyncio.CancelledError):
        cancelled, outcome.error = outcome.error, RuntimeError("the workflow awaited something that was cancelled")
        outcome.error.__traceback__ = cancelled.__traceback__
    elif outcome.error is not None and not isinstance(outcome.error, Exception):
        raise outcome.error
    execution.closing = True
    if outcome.error is None:
        try:
            result, outcome.value = workflow.store_result(outcome.value)
        except Unstorable as unstorable:
            outcome.error = unstorable
        else:
            await _account(driver, execution, "returned")
            await execution.halt(driver, Status.COMPLETED, outcome=result)
    await _fail(driver, execution, workflow, outcome.error)


async def _fail(driver: Driver, execution: Execution, workflow: WorkflowDefinition, error: BaseException) -> NoReturn:
    numbers = {id(raised): number for raised, number in execution.errors.copy()}
    escaped = list(_calls_behind(error, numbers, set(), stated=True))
    raised = [number for number, stated in escaped if stated]
    if raised:
        with execution.lock:
            execution.replay.excuse_after(min(raised))
    await _account(driver, execution, f"raised {failures.describe(error)[:200]}")
    recorded = execution.read(lambda tx: calls.load(tx, execution.lease.run_id, large_results=False))
    detail = retrying.plan(recorded, raised, [number for number, _ in escaped]) | _where(error)
    await execution.halt(driver, Status.FAILED, None, detail, outcome=workflow.home.codec.store_error(error))


async def _account(driver: Driver, execution: Execution, what_happened: str) -> None:
    """A run cannot finish while an effect of its own is unclaimed, being sent, or in doubt."""
    if execution.replay.owed_effects():
        await claims.clear(
            driver, execution, execution.replay.owed_effects, lambda left: divergence.unclaimed_at(what_happened, left)
        )
    await execution.land(driver)
    for call in execution.replay.unclaimed_effects():
        if call.state in UNSETTLED:
            why = f"{call.name} (call {call.number}) may or may not have happened"
            await execution.block(driver, Reason.IN_DOUBT, {"why": why, "calls": [call.number]})


def _calls_behind(
    error: BaseException | None, numbers: dict[int, int], seen: set[int], *, stated: bool
) -> Iterator[tuple[int, bool]]:
    """The calls whose errors led to this one, and whether each is a stated cause or was only being handled."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    if id(error) in numbers:
        yield numbers[id(error)], stated
        return
    for cause in (*getattr(error, "exceptions", ()), error.__cause__):
        yield from _calls_behind(cause, numbers, seen, stated=stated)
    yield from _calls_behind(error.__context__, numbers, seen, stated=False)


def _where(error: BaseException) -> dict[str, Any]:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    theirs = [(code, line) for code, line in frames if not code.co_filename.startswith(_OWN_FILES)]
    if not theirs:
        return {}
    code, line = theirs[-1]
    return {"note": f"Raised in {code.co_name}, at {code.co_filename}:{line}."}
