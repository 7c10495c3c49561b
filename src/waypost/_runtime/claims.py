"""A call's way in and out of the journal: claiming a record or getting leave to start, and handing over the outcome."""

from collections.abc import Callable, Collection
from typing import Any

from waypost._errors import Undecodable
from waypost._journal import divergence
from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import ERRORS, Kind, Reason
from waypost._runtime.context import Branch
from waypost._runtime.definitions import Definition
from waypost._runtime.drivers import BLOCKING, Driver, current_task, raise_pending_cancellation
from waypost._runtime.execution import Execution, Stillness
from waypost._runtime.outcomes import Outcome
from waypost._values.codec import Fingerprint

PATIENCE_SECONDS = 2.5


async def admit(driver: Driver, execution: Execution, request: Request, fingerprint: Fingerprint) -> Call | None:
    """The record of this call, or None once it may start as a new one."""
    if execution.sealed or execution.interrupted():
        await execution.refuse(driver)
    raise_pending_cancellation()
    claimed: Call | None = None

    def obstacles() -> Collection[Call]:
        nonlocal claimed
        claimed = execution.replay.claim(request)
        return () if claimed else execution.replay.obstacles(request)

    with execution.lock:
        execution.moves += 1
        held_back = bool(obstacles())
    if held_back:
        # A `def` called from a task holds up the loop, so it would wait in vain for other tasks to make their claims.
        # A step is safe to run, and the effects that follow it are checked in their turn.
        if driver is BLOCKING and current_task() and request.kind is Kind.STEP and request.twin is not None:
            return None
        await clear(driver, execution, obstacles, lambda left: divergence.between(request, fingerprint, left))
    if claimed and execution.changed.listeners and execution.replay.cleared(claimed):
        execution.changed.notify()
    return claimed


async def clear(
    driver: Driver,
    execution: Execution,
    obstacles: Callable[[], Collection[Call]],
    explain: Callable[[list[Call]], dict[str, Any]],
) -> None:
    """Waits for other branches to claim the `obstacles`. If nothing moves, the run has diverged."""
    stillness = Stillness(execution)
    blind = driver is BLOCKING and current_task() is not None
    with execution.held_back:
        while True:
            seen = execution.changed.version
            with execution.lock:
                if not (left := obstacles()):
                    return
                stalled = list(left) if stillness.seconds >= PATIENCE_SECONDS else None
                if stalled and execution.replay.loosen():
                    execution.changed.notify()
                    stillness.seconds = PATIENCE_SECONDS * 0.8
                    continue
            if stalled:
                await execution.block(driver, Reason.DIVERGED, explain(stalled))
            await stillness.tick(driver, seen, blind=blind)


async def read(driver: Driver, execution: Execution, definition: Definition, call: Call) -> Outcome:
    """Decodes the outcome of a call, or blocks the run."""
    codec = definition.home.codec
    try:
        if call.state in ERRORS:
            return Outcome(error=codec.load_error(call.outcome or b""))
        return Outcome(codec.load(call.outcome or b"", definition.annotations.get("return", Any)))
    except Undecodable as error:
        why = f"the outcome of {call.name} (call {call.number}) cannot be read: {error}"
    await execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [call.number]})


async def keep_order(driver: Driver, execution: Execution, call: Call, *, replayed: bool) -> None:
    """Holds an outcome back until those recorded before it, and waiting with it, have been handed over."""
    if execution.turnstile.waiting or (replayed and execution.replay.branched):
        await driver.take_turn(execution.turnstile, call.position or 0)


def hand_over(branch: Branch, call: Call, outcome: Outcome) -> Outcome:
    execution = branch.execution
    execution.check()
    branch.passed(call.number)
    if outcome.error is not None:
        execution.errors.append((outcome.error, call.number))
    return outcome
