"""Ends a run once its workflow function has returned or raised."""

import asyncio
import functools
import logging
from typing import NoReturn

from waypost._errors import Stale, Unstorable
from waypost._journal import rewinding, run_retry
from waypost._journal.records import Event
from waypost._journal.states import Kind, Reason, Status
from waypost._runtime.drivers import Driver, Outcome
from waypost._runtime.effects import sagas, undos
from waypost._runtime.effects.delivery import raised_at
from waypost._runtime.execution import claims, forks
from waypost._runtime.execution.execution import Execution
from waypost._runtime.premises.premises import source_of
from waypost._store.interface import Transaction
from waypost._store.tables import calls, history, premises, runs


async def finish(driver: Driver, execution: Execution, outcome: Outcome) -> NoReturn:
    """Commits the run's status. On success, replaces `outcome.value` with the value as it decodes from the store."""
    execution.check()
    if isinstance(outcome.error, asyncio.CancelledError):
        cancelled, outcome.error = outcome.error, RuntimeError("the workflow awaited something that was cancelled")
        outcome.error.__traceback__ = cancelled.__traceback__
    elif outcome.error is not None and not isinstance(outcome.error, Exception):
        raise outcome.error
    execution.closing = True
    stales = sagas.stales_in(outcome.error)
    await claims.catch_up(driver, execution, lambda saga: not (stales and saga.stale))
    if stales:
        await execution.land(driver)
        await execution.end(driver, functools.partial(_decide_afresh, execution, stales, outcome.error), Status.QUEUED)
    await sagas.undo_abandoned(driver, execution, outcome.error)
    if outcome.error is None:
        try:
            result, outcome.value = execution.workflow.store_result(outcome.value)
        except Unstorable as unstorable:
            outcome.error = unstorable
        else:
            await _complete(driver, execution, result)
    await _fail(driver, execution, outcome.error)


async def _complete(driver: Driver, execution: Execution, result: bytes) -> NoReturn:
    await _account(driver, execution, "returned")
    if not execution.raced and (execution.parked or execution.in_flight.count):
        logging.getLogger("waypost").warning(
            "Run %s returned before all its tasks had; they stop here.", execution.run_id
        )

    def complete(tx: Transaction) -> None:
        if execution.may_have_open_calls:
            calls.close_all(tx, execution.run_id)
        if execution.lease.interrupt:  # the pause or cancel came too late
            runs.set_interrupt(tx, execution.run_id, None)
        runs.set_status(tx, execution.run_id, Status.COMPLETED, outcome=result)

    await execution.end(driver, complete, Status.COMPLETED)


async def _fail(driver: Driver, execution: Execution, error: BaseException) -> NoReturn:
    codec, escaped = execution.home.codec, execution.calls_behind(error)
    raised = [number for number, stated in escaped.items() if stated]
    if raised:
        with execution.lock:
            execution.replay.excuse_after(min(raised))
    await _account(driver, execution, f"raised {codec.describe(error)}")
    outcome, where = codec.store_error(error), raised_at(_first_leaf(error))

    compensated = {n for left, members in execution.sagas.errors for n in members if _is_behind(left, error, set())}

    def fail(tx: Transaction) -> None:
        calls.withdraw_requests(tx, execution.run_id)
        detail = run_retry.plan(calls.load(tx, execution.run_id, large_results=False), raised, escaped, compensated)
        detail |= {"by_call": bool(escaped)} | ({"note": f"Raised {where}."} if where else {})
        runs.set_status(tx, execution.run_id, Status.FAILED, None, detail, outcome=outcome)

    await execution.end(driver, fail, Status.FAILED)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _is_behind(earlier: BaseException, error: BaseException | None, seen: set[int]) -> bool:
    """Whether `earlier` is `error`, or is in its group or its chain of causes."""
    if error is None or error is earlier or id(error) in seen:
        return error is earlier
    seen.add(id(error))
    links = (*getattr(error, "exceptions", ()), error.__cause__, error.__context__)
    return any(_is_behind(earlier, link, seen) for link in links)


async def _account(driver: Driver, execution: Execution, what_happened: str) -> None:
    """Waits until none of the run's effects is unclaimed, being sent or in doubt. Only then may the run end."""
    await claims.account_for_effects(driver, execution, what_happened)
    await execution.land(driver)
    if execution.fork:
        forks.set_unmade_aside(execution, steps=True)
    for call in execution.replay.unclaimed_effects():
        await undos.settle_unclaimed(driver.firm(), execution, call)


def _decide_afresh(execution: Execution, stales: list[Stale], error: BaseException | None, tx: Transaction) -> None:
    """Handles an uncaught `Stale`: rewinds the run to the stale read if that loses nothing, and otherwise blocks it."""
    run_id, reads = execution.run_id, [stale.read for stale in stales if stale.read]
    what = execution.home.codec.scrubber.text(str(stales[0]))[:1000]
    recorded = calls.load(tx, run_id)
    plan = rewinding.plan(recorded, min(reads)) if len(reads) == len(stales) else None
    # Count only the rewinds since the last checkpoint that is kept. Otherwise an endless loop would get three in its
    # whole life.
    saved = max(
        (c.number for c in recorded if c.kind is Kind.CHECKPOINT and plan and c.number < plan.before), default=0
    )
    rewinds = 0
    for event in history.load(tx, run_id):
        if event.action == "rewind" and (event.first_call or 0) > saved:
            rewinds = (rewinds + 1) * (event.by == history.AUTOMATIC)
    if plan is None:
        obstacle = "there is no read to go back to"
    elif plan.before <= (run.pruned_to if (run := runs.get(tx, run_id)) else 0):
        obstacle = "the passes since that read have been pruned"
    elif followed := [call for call in plan.standing if not call.ledger.adrift] + plan.messages + plan.undos:
        obstacle = f"the {followed[0].kind} {followed[0].name} (call {followed[0].number}) came after that read"
    elif rewinds >= rewinding.MAX_AUTOMATIC:
        obstacle = f"it has decided afresh {rewinds} times already"
    else:
        history.rewind(tx, run_id, plan, Event("rewind", history.AUTOMATIC, tx.now, what), undo=False, allow_new=None)
        return
    calls.withdraw_requests(tx, run_id)
    detail = {
        "why": what,
        "note": f"Waypost does not rewind it by itself: {obstacle}.",
        "read": min(reads, default=None),
    }
    changed = [each for each in premises.told(tx, run_id, min(reads)) if "opt_out" in each.notes] if reads else []
    steps = [each.read.source for each in changed if each.read.source.startswith("step ")]
    if gone := next((name[len("step ") :] for name in steps if not source_of(execution, execution.lease, name)), None):
        mend = f'Declare the step {gone} again, with formerly="{gone}" if it was renamed; `accept` then has it checked.'
        detail["note"] = f"{detail['note']} {mend}"
    escaped = execution.calls_behind(error)
    retry = run_retry.plan(recorded, [number for number, stated in escaped.items() if stated], escaped, ())
    if changed and retry.get("retry"):
        detail |= retry | {"opt_out": changed[0].notes["opt_out"]}
    runs.set_status(tx, run_id, Status.BLOCKED, Reason.STALE, detail)
