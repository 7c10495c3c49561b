"""Undoes effects. An undo is an effect too, with its own intent, idempotency key and doubt.

`undo` undoes one effect, as a saga does for each of its own. `wind_back` undoes all those that a cancel or a rewind
asks for. It works from the ledger alone, and runs none of the workflow's code.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

from waypost._errors import Undecodable, Unstorable
from waypost._journal import ledger
from waypost._journal.records import LAST_NUMBER, Call
from waypost._journal.states import Interrupt, Kind, Reason, State, Status
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.drivers import Driver
from waypost._runtime.effects import fakes, intents
from waypost._runtime.effects.delivery import Delivery, block_in_doubt, run_attempt, settle_doubt
from waypost._runtime.effects.transactions import TransactionCall
from waypost._runtime.execution import claims, suspend
from waypost._runtime.execution.context import Inside
from waypost._runtime.execution.execution import Execution, IdleTimer
from waypost._runtime.premises import rechecks
from waypost._store.interface import Transaction
from waypost._store.tables import calls, premises, runs
from waypost._store.tables.memory import memories


async def undo(driver: Driver, execution: Execution, number: int) -> None:
    """Undoes the effect with this number, or blocks the run if that fails. `driver` must be a firm one.

    The effect stays if it has no undo, or if a person has abandoned the undo.
    """
    while True:  # nested sagas may fail together, and each would undo the effects that they share
        with execution.lock:
            if number not in execution.sagas.undoing:
                execution.sagas.undoing.add(number)
                break
        await IdleTimer(execution).tick(driver, execution.changed.version)
    try:
        await _undo(driver, execution, number)
        execution.sagas.undone.add(number)
    finally:
        execution.sagas.undoing.discard(number)


def wind_back_is_due(execution: Execution, recorded: Sequence[Call]) -> bool:
    """Whether the run has been cancelled, or has effects that a rewind has marked to be undone."""
    return execution.lease.interrupt is Interrupt.CANCEL or any(call.entry and call.entry.doomed for call in recorded)


async def wind_back(driver: Driver, execution: Execution, recorded: Sequence[Call]) -> NoReturn:
    """Undoes the effects of a cancel or a rewind, newest first. The run is then cancelled, or queued to replay."""
    execution.winding_back = True
    cancelling = execution.cancelling = execution.lease.interrupt is Interrupt.CANCEL
    if cancelling:  # withdraw the requests now, as a failed undo may block the run for a long time
        execution.write_later(lambda tx: calls.withdraw_requests(tx, execution.run_id))
    effects = [call for call in recorded if call.entry]
    for call in effects:
        if cancelling or call.ledger.doomed:
            await settle_unclaimed(driver, execution, call)
    targets = [call for call in effects if ledger.is_to_be_undone(call, cancelling=cancelling)]
    for call in sorted(targets, key=lambda call: call.position or 0, reverse=True):
        await undo(driver, execution, call.number)

    def conclude(tx: Transaction) -> None:
        _set_undone_aside(tx, execution.run_id)
        premises.take_back(tx, execution.run_id)
        if cancelling:
            calls.close_all(tx, execution.run_id)
        runs.set_status(tx, execution.run_id, status)

    status = Status.CANCELLED if cancelling else Status.QUEUED
    await execution.end(driver, conclude, status)


async def settle_unclaimed(driver: Driver, execution: Execution, call: Call) -> None:
    """Settles the doubt about a call that the workflow is not waiting for. Does nothing if it is not in doubt."""
    if call.state is not State.IN_DOUBT:
        return
    is_undo = call.kind is Kind.UNDO
    target = execution.read(lambda tx: calls.get(tx, execution.run_id, call.ledger.undoes or 0)) if is_undo else call
    effect = execution.effect_of(target) if target else None
    sendable = effect.undo if effect and is_undo else effect
    if sendable is None:
        await block_in_doubt(driver, execution, call, "the code that is loaded does not declare it")
    with execution.unfinished:
        delivery = Delivery(driver, execution, sendable, call, {}, execution.lease, wanted=is_undo)
        delivery.recheck = rechecks.of(execution, execution.lease, sendable)
        await settle_doubt(delivery)


async def _undo(driver: Driver, execution: Execution, number: int) -> None:
    def read(number: int | None) -> Call | None:
        return execution.read(lambda tx: calls.get(tx, execution.run_id, number or 0))

    if target := read(number):
        await settle_unclaimed(driver, execution, target)
    if target and target.is_borrowed:
        execution.amend_later(number, functools.partial(ledger.give_back, last_number=execution.lease.last_number))
    if target is None or not (target.is_own_act or target.state is State.UNDONE):
        return
    call, effect = read(target.ledger.undo), execution.effect_of(target) if target.kind is Kind.EFFECT else None
    if call:
        with execution.lock:
            execution.replay.claim_number(call.number)
    elif not target.ledger.has_undo and not (effect and effect.undo):
        execution.amend_later(number, ledger.keep)
        return
    if call is None or (call.state is State.NOT_SENT and not call.ledger.abandoned):
        call = await _send(driver, execution, effect, target, call)
    await settle_unclaimed(driver, execution, call)
    if call.state is not State.DONE and not call.ledger.abandoned:
        why = f"{target.name} (call {number}) still stands, as its undo (call {call.number}) failed"
        await execution.block(driver, Reason.UNDO_FAILED, {"why": why, "calls": [call.number]})


async def _send(
    driver: Driver, execution: Execution, effect: EffectDefinition | None, target: Call, unsent: Call | None
) -> Call:
    """Commits the intent of an undo, sends it, and returns its record.

    `unsent` is the record of an earlier undo that could not be sent. It is returned if there is still an obstacle.
    """
    await claims.account_for_effects(driver, execution, f"came to undo {target.name}")
    if execution.environment.is_dry_run and not execution.fork:
        await suspend.end_of_record(driver, execution, f"the undo of {target.name}")
    args, obstacle = _arguments(effect, target)
    definition = effect.undo if effect else None
    name = definition.name if definition else f"{target.name}.undo"
    if execution.fork:
        return await fakes.undo(driver, execution, ledger.draft_undo(target, name, args))

    is_transaction = bool(definition and definition.is_transaction)

    def intend(tx: Transaction) -> Call | None:
        """Returns None if the run is paused, or must be confirmed after a restore."""
        lease = execution.lease
        if lease.interrupt is Interrupt.PAUSE or (is_transaction and intents.may_have_transacted(tx, lease)):
            return None
        problem = _relied_on(tx, lease.run_id, target) or obstacle
        if problem and unsent:
            return unsent
        call = ledger.draft_undo(target, name, args)
        if problem or definition is None:
            call = ledger.refuse_undo(call, problem or "it has no undo")
        else:
            seconds, has_lookup = definition.idempotent_seconds, definition.lookup is not None
            call = ledger.declared(call, idempotent_seconds=seconds, has_lookup=has_lookup, has_undo=False, sagas=())
            lost = None if is_transaction else intents.lost_attempt(tx, execution, call)
            call = ledger.intend(call, now=tx.now, sender=lease.engine.owner, lost=lost)
        call = intents.with_key(tx, lease, call, ledger.digest_of(Kind.UNDO, target.ledger.key))
        call.number, call.at = lease.next_number(), tx.now
        calls.insert(tx, lease.run_id, call)
        calls.amend(tx, lease.run_id, target.number, lambda stored: ledger.undoing(stored, call))
        return call

    # Premises never stop an undo. But the run goes on afterwards, and must not take the undo's changes for someone
    # else's.
    recheck = (
        None if execution.winding_back or obstacle else rechecks.of(execution, execution.lease, effect, LAST_NUMBER)
    )
    if recheck and effect:
        with execution.in_flight:
            await recheck.run(driver, target, effect.restore_arguments(target.args or b"", {})[0], None)
    with execution.unfinished, execution.in_flight, recheck.sending() if recheck else contextlib.nullcontext():
        if definition and is_transaction and args:
            inside = Inside(f"the transaction {name}", execution, execution.lease)
            transaction = TransactionCall(
                execution, definition, lambda: definition.restore_arguments(args, {})[0], intend, inside
            )
            delivery = Delivery(driver, execution, definition, target, {}, execution.lease)
            call = await run_attempt(delivery, transaction.commit(driver))
        else:
            call = await execution.write(driver, intend, f"the intent of {name}")
            if definition and call and call.state is State.SENDING:
                delivery = Delivery(driver, execution, definition, call, {}, execution.lease)
                await run_attempt(delivery, delivery.send())
        if recheck and call and call.state is State.DONE:
            await recheck.take_in(driver, call)
    if call is None and execution.lease.interrupt is Interrupt.PAUSE:
        await execution.halt(driver, Status.QUEUED)
    return call or await intents.block_for_restore(driver, execution, f"the transaction {name}")


def _relied_on(tx: Transaction, run_id: str, target: Call) -> str | None:
    """Why `target` must not be undone, if other calls have taken its result through `once_per`."""
    takers = ledger.relying_on(target, calls.takers(tx, run_id, target.number))
    who = dict.fromkeys(f"call {call.number} of this run" if run == run_id else f"run {run}" for run, call in takers)
    return f"{', '.join([*who][:5])} took the result of {target.name} through once_per" if who else None


def _arguments(effect: EffectDefinition | None, target: Call) -> tuple[bytes | None, str | None]:
    """Returns the encoded arguments for the undo of `target` and None, or else None and the obstacle."""
    if effect is None or effect.undo is None:
        return None, f"the code that is loaded has no undo for {target.name}"
    try:
        arguments = effect.restore_arguments(target.args or b"", {})[0]
        if effect.undo.wants("result"):
            if target.outcome is None:
                return None, f"the undo needs the result of {target.name}, which could not be stored"
            arguments["result"] = effect.home.codec.load(target.outcome, effect.annotations.get("return", Any))
        return effect.undo.store_arguments(arguments), None
    except (Undecodable, Unstorable) as error:
        return None, f"what the undo needs cannot be read: {error}"


def _set_undone_aside(tx: Transaction, run_id: str) -> None:
    """Moves the effects that were undone for a rewind, and their undos, to the history branch of that rewind."""
    recorded = calls.load(tx, run_id)
    undos = defaultdict(list)
    for call in recorded:
        if call.kind is Kind.UNDO:
            undos[call.ledger.undoes].append(call.number)
    for call in recorded:
        if call.entry and (branch := call.entry.doomed):
            calls.update(tx, run_id, ledger.wound_back(call))
            if not call.stands:
                calls.set_aside(tx, run_id, [call.number, *undos[call.number]], branch)
                memories.retract(tx, run_id, [call.number, *undos[call.number]])
