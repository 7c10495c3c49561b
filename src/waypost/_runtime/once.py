"""`once_per`: what a call gets when another holds its key."""

from dataclasses import replace

from waypost._errors import Conflict, StoreError, Undecodable
from waypost._journal import explanation
from waypost._journal.records import Call, Run
from waypost._journal.states import Reason, State
from waypost._policy.doubt import Stuck, Wait
from waypost._runtime import parking
from waypost._runtime.definitions import EffectDefinition
from waypost._runtime.delivery import Delivery
from waypost._runtime.drivers import Driver
from waypost._runtime.engine import Engine, Lease
from waypost._runtime.execution import TICK_SECONDS, Execution
from waypost._runtime.outcomes import Sealed
from waypost._runtime.signatures import Arguments
from waypost._store import calls, runs, situations
from waypost._store.transaction import Transaction


def answer(effect: EffectDefinition, draft: Call, holder_run: str, holder: Call) -> Call | None:
    """The record for a call whose key is held, or None while the holder has no outcome."""
    if holder.digest != draft.digest:
        theirs = ", ".join(f"{name}={text}" for name, text in explanation.previews(holder).items())
        conflict = Conflict(
            f"{effect.name} was not sent: its once_per key {draft.ledger.once_per!r} already belongs to "
            f"{effect.name}({theirs}), call {holder.number} of run {holder_run}."
        )
        return replace(draft, state=State.NOT_SENT, once_key=None, outcome=effect.home.codec.store_error(conflict))
    if holder.state is not State.DONE:
        return None
    source = [holder_run, holder.number]
    entry = replace(draft.ledger, key=holder.ledger.key, problem=holder.ledger.problem, taken_from=source)
    return replace(draft, state=State.DONE, once_key=None, outcome=holder.outcome, entry=entry)


async def await_holder(
    driver: Driver, execution: Execution, effect: EffectDefinition, draft: Call, live: Arguments
) -> None:
    """Returns when the holder of the key has an outcome. If nobody has the holder's run, its doubt is settled here."""
    engine = execution.engine

    def look(tx: Transaction) -> tuple[Run, Call, bool] | None:
        holder = calls.holder(tx, draft.once_key or "")
        if holder is None or holder[1].state is State.DONE:
            return None
        run = situations.require(tx, engine.store, holder[0])
        return run, holder[1], engine.is_taken(run, tx.now)

    while found := execution.read(look):
        run, call, taken = found
        await driver.give_way()
        obstacle = None
        if run.id == execution.lease.run_id:
            execution.check()
            await driver.wait(execution.changed, execution.changed.version, TICK_SECONDS)
            continue
        with execution.in_flight, engine.reserve(run.id) as free:
            if free and not taken:
                with execution.unfinished:
                    obstacle = await _settle(driver.firm(), execution, effect, run, call.number, live)
            else:
                await driver.wait(execution.changed, execution.changed.version, TICK_SECONDS)
        theirs = f"{call.name} (call {call.number} of run {run.id})"
        if isinstance(obstacle, Wait):
            await parking.sleep_until(driver, execution, obstacle.until, f"an attempt at {theirs} may still arrive")
        elif isinstance(obstacle, Stuck):
            detail = {
                "why": f"{theirs} has the same once_per key, and may or may not have happened",
                "note": f"Waypost does not send it again: {obstacle.why}. Its key is {call.ledger.key}.",
                "holder": [run.id, call.number],
            }
            await execution.block(driver, Reason.IN_DOUBT, detail)


async def _settle(
    driver: Driver, execution: Execution, effect: EffectDefinition, seen: Run, number: int, live: Arguments
) -> Wait | Stuck | None:
    engine = execution.engine
    try:
        borrowed = await engine.commit(driver, lambda tx: _borrow(tx, engine, seen, number), "the claim of a holder")
        if borrowed is None:
            return None
        lease, call = borrowed
        engine.keep(lease)
        try:
            obstacle = await Delivery(driver, effect, call, live, lease, lease.write).settle()
        except Undecodable as error:
            obstacle = Stuck(f"its arguments cannot be read ({error})")
        await lease.write(driver, lambda tx: _give_back(tx, lease), "the release of a holder")
        return obstacle
    except runs.Superseded:
        return None
    except (StoreError, KeyboardInterrupt, SystemExit) as trouble:
        execution.stop(trouble)
        raise Sealed from None


def _borrow(tx: Transaction, engine: Engine, seen: Run, number: int) -> tuple[Lease, Call] | None:
    run = situations.require(tx, engine.store, seen.id)
    if run.epoch != seen.epoch or engine.is_taken(run, tx.now):
        return None
    call = calls.get(tx, run.id, number)
    if call is None or call.state not in (State.SENDING, State.IN_DOUBT):
        return None
    return engine.take(tx, run), replace(call, state=State.IN_DOUBT)


def _give_back(tx: Transaction, lease: Lease) -> None:
    lease.release(tx)
    situations.requeue_if_answered(tx, lease.engine.store, lease.run_id)
