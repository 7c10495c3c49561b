"""The stages that calls share: admission, decoding a recorded outcome, and handing the outcome to the caller.

At admission a call either claims its record in the journal or is allowed to start as a new call. A new call is *held
back* while the journal has unclaimed records that it might duplicate. Another task may be about to claim them, so it
waits. If nothing moves for the app's patience, the replay has diverged and the run is blocked.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

from waypost._errors import Undecodable
from waypost._journal import divergence, ledger
from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import ERRORS, Kind, Reason, State
from waypost._runtime.drivers import Driver, Outcome, holds_up_a_loop, raise_pending_cancellation
from waypost._runtime.execution import large_results, older_records
from waypost._runtime.execution.context import Caller
from waypost._runtime.execution.execution import Execution, IdleTimer, OpenSaga
from waypost._store.tables import calls, large_values
from waypost._values import blobs
from waypost._values.codec import Codec, Fingerprint

NO_ARGUMENTS = Fingerprint("", {})


async def admit(driver: Driver, caller: Caller, request: Request, fingerprint: Fingerprint) -> Call | None:
    """Claims and returns the record of this call. If it has none, returns None once it may start as a new call."""
    execution = caller.execution
    execution.check_process()
    if execution.sealed or execution.interrupted():
        await execution.refusals.refuse(driver)
    raise_pending_cancellation()
    if execution.sagas.overdue and not execution.closing:
        caller.check_open()
        await catch_up(driver, execution, lambda saga: saga.is_due(caller.lanes))
    claimed: Call | None = None

    def obstacles() -> Collection[Call]:
        nonlocal claimed
        if claimed := older_records.claim(execution.replay, request, fingerprint, execution.lease.salt):
            return ()
        caller.check_open()
        return execution.replay.obstacles(request)

    with execution.lock:
        execution.moves += 1
        held_back = bool((execution.replay.unclaimed or caller.regions) and obstacles())
    # A sync step blocks the event loop, so other tasks cannot claim their records while it waits. Let it run now: an
    # effect that follows is still checked for divergence.
    if held_back and not (request.kind is Kind.STEP and request.twin is not None and holds_up_a_loop(driver)):
        await clear(driver, execution, obstacles, lambda left: divergence.between(request, fingerprint, left))
    if claimed is None:
        await execution.stop_if_asked(driver)
        if execution.workflow.budget:
            await keep_to_budget(driver, execution, new_call=True)
        return None
    note_claimed(caller, claimed)
    return claimed


def note_claimed(caller: Caller, call: Call) -> None:
    """Follows up a claim, and wakes the callers that it was holding back."""
    execution = caller.execution
    if call.entry and call.entry.adrift:
        _rejoin(caller, call)
    if execution.changed.listeners:
        with execution.lock:
            cleared = execution.replay.cleared()
        if cleared:
            execution.changed.notify()


async def keep_to_budget(driver: Driver, execution: Execution, *, new_call: bool) -> None:
    """Blocks the run if it has used up its workflow's budget."""
    lease, budget = execution.lease, execution.workflow.budget
    if budget and not execution.environment.is_dry_run:
        # Calls that are in flight have no number yet, but count against the budget too.
        made = lease.last_number + execution.in_flight.count if new_call else 0
        made -= lease.fork.skipped if lease.fork and new_call else 0
        age = execution.environment.now() - lease.created_at
        if why := budget._exhausted(calls=made, age_seconds=age, tokens=lease.spent[0], cost=lease.spent[1]):
            while execution.in_flight.count and not holds_up_a_loop(driver):  # they are paid for, so let them finish
                await IdleTimer(execution).tick(driver, execution.changed.version)
            await execution.block(driver, Reason.OVER_BUDGET, {"why": why})


async def catch_up(driver: Driver, execution: Execution, which: Callable[[OpenSaga], bool]) -> None:
    """Undoes those failed sagas, picked by `which`, whose undoing had been postponed."""
    for saga in filter(which, execution.sagas.overdue.copy()):
        await saga.undo(driver)


def _rejoin(caller: Caller, call: Call) -> None:
    """Attaches an effect that a rewind or a retry left adrift to the place where this caller has claimed it."""
    execution, sagas = caller.execution, [saga.id for saga in caller.sagas]
    rejoin = functools.partial(ledger.rejoin, last_number=execution.lease.last_number, sagas=sagas)
    call.become(rejoin(call))
    execution.amend_later(call.number, rejoin)


async def clear(
    driver: Driver,
    execution: Execution,
    obstacles: Callable[[], Collection[Call]],
    explain: Callable[[list[Call]], dict[str, Any]],
) -> None:
    """Waits for other callers to claim the `obstacles`. If the execution stays idle, blocks the run as diverged."""
    idle, patience = IdleTimer(execution), execution.engine.patience_seconds
    with execution.held_back:
        while True:
            seen = execution.changed.version
            with execution.lock:
                if not (left := obstacles()):
                    return
                if idle.seconds >= patience * 0.8 and execution.replay.loosen():
                    idle.seconds = patience * 0.8  # however late this tick came, other callers get time to claim
                    execution.changed.notify()
                    continue
                stalled = list(left) if idle.seconds >= patience else None
            if stalled:
                recorded = execution.read(lambda tx: calls.load(tx, execution.run_id, large_results=False))
                with execution.lock:
                    unclaimed = list(execution.replay.unclaimed.values())
                detail = divergence.with_reruns(explain(stalled), unclaimed, recorded)
                if changed := execution.replay.changed_message:
                    detail["note"] = f"{changed} {detail.get('note', '')}".strip()
                await execution.block(driver, Reason.DIVERGED, detail)
            await idle.tick(driver, seen)


async def account_for_effects(driver: Driver, execution: Execution, what_happened: str) -> None:
    """Waits until the replay has claimed every effect that stands, or blocks the run as diverged."""
    owed = execution.replay.owed_effects
    with execution.lock:
        owes = bool(owed())
    if owes and not execution.winding_back:
        await clear(driver, execution, owed, lambda left: divergence.unclaimed_at(what_happened, left))


async def read(driver: Driver, execution: Execution, codec: Codec, call: Call, annotation: Any = Any) -> Outcome:
    """Decodes the outcome of a call. If it cannot be decoded, blocks the run."""
    try:
        if call.state in ERRORS or call.state is State.RETRYING:
            return Outcome(error=codec.load_error(call.outcome or b""))
        blob = (
            await large_results.outcome_of(driver, execution, call)
            if large_values.digest_in(call.outcome)
            else call.outcome
        )
        return Outcome(codec.load(blob or b"", annotation))
    except Undecodable as error:
        why = f"the outcome of {call.name} (call {call.number}) cannot be read: {error}"
    await execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [call.number]})


async def keep_order(driver: Driver, execution: Execution, call: Call, *, replayed: bool) -> None:
    """Waits until earlier outcomes that are waiting too have been handed over, so that tasks resume in order."""
    if replayed and execution.replay.is_concurrent:
        if call.state in ERRORS and not holds_up_a_loop(driver):
            await _let_earlier_effects_be_claimed(driver, execution, call)
        await driver.take_turn(execution.turnstile, call.position or 0)
    elif execution.turnstile.waiting:
        await driver.take_turn(execution.turnstile, call.position or 0)


async def _let_earlier_effects_be_claimed(driver: Driver, execution: Execution, call: Call) -> None:
    """Delays a replayed error until the effects recorded before it have been claimed.

    The error may cancel sibling tasks, as in a TaskGroup. Replay is faster than the first execution was, so a sibling
    could otherwise be cancelled before it has claimed an effect that it did send.
    """
    idle = IdleTimer(execution)
    with execution.held_back:
        while idle.seconds < execution.engine.patience_seconds / 2:
            seen = execution.changed.version
            with execution.lock:
                if not execution.replay.owes_before(call.number):
                    return
            await idle.tick(driver, seen)


def note_cancelled(caller: Caller, call: Call, since: float, *, new: bool) -> None:
    """Records that a step or a wait was cancelled, and how long it had run."""
    execution = caller.execution
    particulars = blobs.unpack(call.args) if call.args else {}
    call.state = State.CANCELLED
    call.args = blobs.pack(particulars | {"ran_seconds": execution.environment.now() - since})
    save = calls.insert if new else calls.update
    execution.write_later(lambda tx: save(tx, execution.run_id, call))


async def await_cancellation(driver: Driver, execution: Execution, call: Call) -> None:
    """On replay of a call that was cancelled, waits a little longer than it had run before running it again.

    That gives whatever cancelled it, such as `wait_for`, the time to do so again.
    """
    ran_seconds = blobs.unpack(call.args).get("ran_seconds") if call.args else None
    if call.state is State.CANCELLED and ran_seconds is not None and not call.excused:
        until = execution.environment.now() + ran_seconds * 1.1 + 0.5
        with execution.in_flight:
            while execution.environment.now() < until:
                await IdleTimer(execution).tick(driver, execution.changed.version)


def hand_over(caller: Caller, call: Call, outcome: Outcome) -> Outcome:
    """Moves the caller past this call, and remembers which call an error came from. Returns `outcome`."""
    execution = caller.execution
    execution.check()
    caller.passed(call.number)
    if execution.replay.unclaimed:
        with execution.lock:
            execution.replay.newest = max(execution.replay.newest, call.number)
    if outcome.error is not None:
        execution.errors.append((outcome.error, call.number))
    return outcome


async def replayed(driver: Driver, caller: Caller, codec: Codec, call: Call) -> Outcome:
    """Hands over the recorded outcome of a call that has ended."""
    await keep_order(driver, caller.execution, call, replayed=True)
    return hand_over(caller, call, await read(driver, caller.execution, codec, call))
