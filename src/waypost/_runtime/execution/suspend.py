"""Waiting. A wait parks its caller, and once the whole execution is idle the run is suspended.

A suspended run has the status `waiting` and holds no process. When it is woken, a new execution replays it.
"""

import asyncio
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NoReturn

from waypost._journal.states import UNSENT, Reason, Status
from waypost._runtime import sandboxes
from waypost._runtime.drivers import BLOCKING, Driver, Signal, holds_up_a_loop
from waypost._runtime.execution.context import Caller
from waypost._runtime.execution.execution import TICK_SECONDS, Execution, IdleTimer
from waypost._runtime.execution.lobby import Wait
from waypost._store.interface import Transaction
from waypost._store.tables import calls, messages, runs

IN_PROCESS_SECONDS = 60

_STILL_ALONE_SECONDS = 0.01
_LONGEST_NAP_SECONDS = 60
_URGENCY = [Reason.APPROVAL, Reason.MESSAGE, Reason.TIMER, None]


async def park(
    driver: Driver, execution: Execution, wait: Wait, caller: Caller | None = None, ready: Callable[[], object] = bool
) -> None:
    """Waits until `ready()` is true or the wait's deadline has passed. `ready` may read the store.

    Raises `Sealed` if the run is suspended first. It also raises if `caller` loses its race, or outlives its saga or
    its pass.
    """
    environment, lobby, bell = execution.environment, execution.parked, wait.bell
    # An approval never keeps the run in its process, even if it expires within the minute.
    patient = wait.reason is not Reason.APPROVAL and not environment.is_dry_run
    if wait.until is not None and patient:
        environment.timer_set(wait.until)
    idle, news, regions = IdleTimer(execution, bell), None, caller.regions if caller else ()
    with execution.lock:
        lobby.enter(wait, _group(driver), patient=patient)
        for region in regions:
            region.on_shut = region.on_shut or Signal()
            region.on_shut.listeners[bell.notify] = None
    try:
        while True:
            seen = bell.version
            left = float("inf") if wait.until is None else wait.until - environment.now()
            if caller:
                caller.check_open()
            if left <= 0:
                return
            await execution.stop_if_asked(driver, parked=True)
            with execution.lock:
                is_sentry = lobby.is_sentry(wait)
            if is_sentry:
                execution.changed.listeners[bell.notify] = None
                _ring_for_news(execution)
            known, news = news, (seen, execution.lease.nudges, execution.lease.writes)
            if news != known and ready():
                return
            execution.check()
            if is_sentry:
                await _keep_watch(driver, execution, idle, seen, left)
            else:
                await driver.wait(bell, seen, min(left, _LONGEST_NAP_SECONDS))
                execution.check()
    finally:
        execution.changed.listeners.pop(bell.notify, None)
        with execution.lock:
            lobby.leave(wait)
            for region in regions:
                if region.on_shut:
                    region.on_shut.listeners.pop(bell.notify, None)


def ring(execution: Execution, waits: Iterable[Wait]) -> None:
    """Wakes these waits. Hold the execution's lock.

    Waking counts as progress, so the run is not suspended before they have checked their conditions.
    """
    for wait in waits:
        execution.moves += 1
        wait.bell.notify()


def _group(driver: Driver) -> Hashable:
    """The group of a waiting caller. Callers can share a sentry only if none of them can block it."""
    if holds_up_a_loop(driver):
        return threading.current_thread()
    return None if driver is BLOCKING else asyncio.get_running_loop()


def _ring_for_news(execution: Execution) -> None:
    """Wakes the waits whose deadline has passed, whose approval has been answered, or whose message has come."""
    lobby, run_id = execution.parked, execution.run_id
    with execution.lock:
        # Each caller has its own timer, but that misses a change of the clock and time that the machine spent asleep.
        ring(execution, lobby.overdue(execution.environment.now() - TICK_SECONDS))
        known, lobby.nudges = lobby.nudges, execution.lease.nudges
        if lobby.nudges == known or len(lobby) == 1:
            return
        approvals, after = list(lobby.approvals), lobby.last_message
    awaiting = execution.read(lambda tx: _awaiting_approval(tx, run_id)) if approvals else set()
    arrived = execution.read(lambda tx: messages.unread_after(tx, run_id, after))
    with execution.lock:
        ring(execution, [wait for wait in approvals if wait.call not in awaiting])
        for address, count in Counter(arrived.values()).items():
            ring(execution, lobby.first_receivers(address, count))
        lobby.last_message = max([lobby.last_message, *arrived])


def _awaiting_approval(tx: Transaction, run_id: str) -> set[int]:
    sql = "SELECT number FROM waypost_calls WHERE run = ? AND state = 'awaiting_approval'"
    return {number for (number,) in tx.execute(sql, (run_id,))}


async def _keep_watch(driver: Driver, execution: Execution, idle: IdleTimer, seen: int, left: float) -> None:
    """One tick of a sentry. It suspends the run if that has been idle long enough and no deadline is near."""
    lobby = execution.parked
    with execution.lock:
        soonest = lobby.earliest_patient_deadline()
    is_near = soonest - execution.environment.now() <= IN_PROCESS_SECONDS
    sandbox = sandboxes.around(execution.environment)
    if is_near and not sandbox:
        with execution.in_flight:
            await idle.tick(driver, seen, left)
        return
    needed = _idle_seconds_needed(execution, idle.seconds)
    if idle.seconds >= needed and idle.is_current and not execution.held_back.count:
        with execution.lock:
            waits = list(lobby.waits)
        if is_near and sandbox and sandbox.skip(execution.store, execution.run_id, soonest):
            with execution.lock:
                ring(execution, lobby.overdue(execution.environment.now()))
            return
        await execution.end(driver, functools.partial(_suspend, execution, waits), Status.WAITING)
    await idle.tick(driver, seen, needed)


def _idle_seconds_needed(execution: Execution, so_far: float) -> float:
    """How long the execution must be idle before it is suspended. With several callers, one may only be slow."""
    patience = execution.engine.patience_seconds
    with execution.lock:
        if not execution.replay.is_concurrent:
            return _STILL_ALONE_SECONDS
        # Suspending withdraws the approval requests that no caller has claimed, so wait longer if there are any.
        requests = so_far >= patience / 4 and any(call.state in UNSENT for call in execution.replay.unclaimed_effects())
        sandbox = sandboxes.around(execution.environment)
        waits = list(execution.parked.waits) if sandbox else []
        if sandbox and any(call.state in UNSENT for call in execution.replay.unclaimed_effects()):
            sandbox = None
    if sandbox and sandbox.can_end(execution.store, execution.run_id, waits):
        return min(TICK_SECONDS, patience / 4)
    return patience / (1 if requests else 4)


def _suspend(execution: Execution, waits: list[Wait], tx: Transaction) -> None:
    if runs.was_nudged(tx, execution.run_id):  # perhaps by the very message or approval that a caller awaits
        runs.set_status(tx, execution.run_id, Status.QUEUED)
        return
    numbers = {wait.call for wait in waits if wait.call}
    calls.withdraw_requests(tx, execution.run_id, lambda call: call.number not in numbers)
    first = min(waits, key=lambda wait: (_URGENCY.index(wait.reason), wait.call or 0))
    detail = {"why": first.why, "calls": sorted(numbers)}
    if ends := [wait.why for wait in waits if wait.reason is None]:
        detail |= {"reached": ends, "unclaimed": list(execution.replay.unclaimed)}
    wake_at = min((wait.until for wait in waits if wait.until is not None), default=None)
    runs.set_status(tx, execution.run_id, Status.WAITING, first.reason, detail, wake_at=wake_at)


async def end_of_record(driver: Driver, execution: Execution, what: str) -> NoReturn:
    """In a dry run, parks a caller for good at the point where user code would run. `what` names that point."""
    while True:
        await park(driver, execution, Wait(None, what))
