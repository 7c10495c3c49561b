"""A wait parks its branch, and the run suspends once no call is in flight and nothing moves."""

import functools
from collections.abc import Callable
from typing import NoReturn

from waypost._journal.states import UNSENT, Reason, Status
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import Execution, Stillness, Wait
from waypost._store import calls, runs
from waypost._store.transaction import Transaction

IN_PROCESS_SECONDS = 60

_STILL_ALONE_SECONDS = 0.01
_URGENCY = [Reason.APPROVAL, Reason.MESSAGE, Reason.TIMER, None]


async def park(
    driver: Driver,
    execution: Execution,
    wait: Wait,
    check: Callable[[], object] = bool,
    ready: Callable[[], object] = bool,
) -> None:
    """Returns when `ready()`, which reads the store, or when the wait's time is up, unless the run suspends first.

    `check` raises if the branch is to stop waiting.
    """
    environment, stillness = execution.environment, Stillness(execution)
    # A person is not expected within the minute, even if their approval expires by then.
    patient = wait.reason is not Reason.APPROVAL and not environment.rehearsing
    if wait.until is not None and patient:
        environment.timer_set(wait.until)
    execution.parked[id(wait)], news = wait, None
    try:
        while True:
            seen = execution.changed.version
            left = float("inf") if wait.until is None else wait.until - environment.now()
            check()
            if left > 0:
                await execution.heed(driver, parked=True)
            known, news = news, (execution.lease.nudges, execution.lease.writes)
            if left <= 0 or (news != known and ready()):
                return
            if patient and left <= IN_PROCESS_SECONDS:
                with execution.in_flight:
                    await stillness.tick(driver, seen, left)
                continue
            needed = _stillness_needed(execution)
            if stillness.seconds >= needed and not execution.held_back.count:
                waits = list(execution.parked.copy().values())
                await execution.end(driver, functools.partial(_suspend, execution, waits), Status.WAITING)
            await stillness.tick(driver, seen, needed)
    finally:
        del execution.parked[id(wait)]


def _stillness_needed(execution: Execution) -> float:
    with execution.lock:
        if not execution.replay.branched:
            return _STILL_ALONE_SECONDS
        # Suspending withdraws the requests that no branch has come back for, so give a slow branch its time.
        requests = any(call.state in UNSENT for call in execution.replay.unclaimed_effects())
    return execution.engine.patience_seconds / (1 if requests else 4)


def _suspend(execution: Execution, waits: list[Wait], tx: Transaction) -> None:
    if runs.was_nudged(tx, execution.run_id):  # perhaps with the very thing that a branch was waiting for
        runs.set_status(tx, execution.run_id, Status.QUEUED)
        return
    numbers = sorted(wait.call for wait in waits if wait.call)
    calls.withdraw_requests(tx, execution.run_id, lambda call: call.number not in numbers)
    first = min(waits, key=lambda wait: (_URGENCY.index(wait.reason), wait.call or 0))
    detail = {"why": first.why, "calls": numbers}
    if ends := [wait.why for wait in waits if wait.reason is None]:
        detail |= {"reached": ends, "unclaimed": list(execution.replay.unclaimed)}
    wake_at = min((wait.until for wait in waits if wait.until is not None), default=None)
    runs.set_status(tx, execution.run_id, Status.WAITING, first.reason, detail, wake_at=wake_at)


async def end_of_record(driver: Driver, execution: Execution, what: str) -> NoReturn:
    """In a rehearsal, stops a branch where user code would run."""
    while True:
        await park(driver, execution, Wait(None, what))
