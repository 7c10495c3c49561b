"""An effect as the workflow calls it.

In order, the call waits for approval, checks its `once_per` key, runs its guard, commits its intent, and only then runs
its body. Any stage may be skipped, or resumed from the record that an earlier execution left.
"""

import contextlib
import functools
import logging
import sys
from typing import Any

from waypost._errors import Undecodable, Unstorable, UsageError
from waypost._journal import ledger
from waypost._journal.records import Approval, Call
from waypost._journal.replay import Request
from waypost._journal.states import UNSENT, UNSETTLED, Kind, Reason, State
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, Outcome, Sealed
from waypost._runtime.effects import approvals, fakes, intents, lost_results, once_per, stored_credentials
from waypost._runtime.effects.delivery import Delivery, run_attempt, settle_doubt
from waypost._runtime.effects.transactions import TransactionCall
from waypost._runtime.execution import claims, suspend
from waypost._runtime.execution.context import Caller, Inside
from waypost._runtime.premises import premises, rechecks
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls
from waypost._values import blobs, secrets
from waypost._values.codec import Fingerprint

_log = logging.getLogger("waypost")


async def perform(driver: Driver, effect: EffectDefinition, caller: Caller, arguments: Arguments) -> Outcome:
    caller.check_may_act(f"The effect {effect.name}")
    execution = caller.execution
    execution.effects[effect.home.name, effect.name] = effect
    seen_before = execution.lease.last_number + 1
    fingerprint = effect.fingerprint(arguments, execution.lease.salt)
    live = stored_credentials.offered(effect, caller, arguments, fingerprint)
    request = caller.request(Kind.EFFECT, effect.name, fingerprint.digest)
    call = await claims.admit(driver, caller, request, fingerprint)
    if call is None:
        call = _draft(caller, effect, request, fingerprint, arguments, seen_before)
        call.args = stored_credentials.recorded(effect, arguments, live)
        if execution.fork:
            call = await fakes.answer(driver, caller, call, fingerprint, effect, live)
    return await _EffectCall(driver, caller, effect, call, live, sys.exception()).run()


async def replay_settled(
    driver: Driver, effect: EffectDefinition, caller: Caller, call: Call, arguments: Arguments
) -> Outcome:
    """Hands over the outcome of a claimed effect that is neither unsent nor unsettled."""
    return await _EffectCall(driver, caller, effect, call, arguments, None).run()


def _draft(
    caller: Caller,
    effect: EffectDefinition,
    request: Request,
    fingerprint: Fingerprint,
    arguments: Arguments,
    seen_before: int,
) -> Call:
    """The record of a new effect. It has no number until its intent or its request for approval is committed."""
    for name, value in arguments.items():
        if effect.undo and name in effect.undo.hook.wants and secrets.is_secret(value):
            raise UsageError(f"The undo of {effect.name} asks for {name}, which is a secret and so is not stored.")
    call = request.call(0, State.APPROVED, 0)
    call.compared = blobs.pack_compared(fingerprint.arguments)
    approval = None
    repeat = None if effect.business_key else lost_results.doubt_about(caller, call)
    if effect.needs_approval(arguments) or repeat:
        defaults, left_out = effect.defaults_digest(arguments, caller.execution.lease.salt), effect.left_out(arguments)
        approval = Approval(
            effect.schemas,
            effect.approval_seconds,
            defaults=defaults,
            left_out=left_out,
            shapes=effect.shapes_digest,
            note=repeat,
        )
    handling = list(caller.execution.calls_behind(error)) if (error := sys.exception()) else ()
    return ledger.draft(call, effect.home.name, approval, handling=handling, seen_before=seen_before)


def _sending(caller: Caller) -> contextlib.AbstractContextManager[object]:
    """Counts the effect as being sent in each enclosing saga, tool and node, for the length of a block."""
    if not caller.regions:
        return contextlib.nullcontext()
    with contextlib.ExitStack() as stack:
        for gauge in caller.gauges:
            stack.enter_context(gauge)
        return stack.pop_all()


class _EffectCall:
    """Takes one call of an effect from the state in its record to an outcome."""

    def __init__(
        self,
        driver: Driver,
        caller: Caller,
        effect: EffectDefinition,
        call: Call,
        live: Arguments,
        handled: BaseException | None,
    ) -> None:
        self._driver = driver
        self._caller = caller
        self._execution = caller.execution
        self._effect = effect
        self._delivery = Delivery(
            driver.firm(), caller.execution, effect, call, live, caller.execution.lease, caller.child
        )
        # A kept decision may rest on a source that no code declares any more.
        if premises.may_have_any(lease := caller.execution.lease) or caller.execution.replay.relied_before:
            since = rechecks.exempt_until(caller.execution, handled)
            self._delivery.recheck = rechecks.Recheck(caller.execution, lease, effect, since, caller.regions)
        self._series = ledger.series_of(call, effect.first_name.effect)
        self._wanted: once_per.KeyRequest | None = None
        """The `once_per` key that the call asks for."""
        self._number = 0
        self._awaits_confirmation = self._has_tried = False

    async def run(self) -> Outcome:
        delivery, execution = self._delivery, self._execution
        while delivery.call.state in UNSENT:
            cleared = await self._clear_the_way()
            if cleared is None:
                continue
            with execution.unfinished:
                with _sending(self._caller):
                    if execution.closing:
                        _log.warning("%s was not sent: its workflow had ended.", delivery.call.name)
                        raise Sealed
                    self._caller.check_open()
                    await self._begin(*cleared)
                    if delivery.call.state in UNSENT:
                        continue
                    await self._settle()
                return await self._finish(replayed=False)
        with execution.unfinished:
            with _sending(self._caller) if delivery.call.state in UNSETTLED else contextlib.nullcontext():
                await self._settle()
            return await self._finish(replayed=True)

    async def _clear_the_way(self) -> tuple[bool, BaseException | None] | None:
        """Does all that comes before the intent, during which the call can still be cancelled.

        Returns None if the state has changed and this must be called again. Otherwise returns whether another call
        holds the `once_per` key, and the error of the guard or the recheck, if any.
        """
        driver, execution, effect, delivery = self._driver, self._execution, self._effect, self._delivery
        await driver.give_way()
        await execution.stop_if_asked(driver)
        call, delivery.foreseen_key = delivery.call, None
        if call.number and call.state is State.AWAITING_APPROVAL:
            delivery.call = await approvals.answered(driver, self._caller, effect, call)
            return None
        if call.number:
            await approvals.confirm(driver, self._caller, effect, call, delivery.live)
            if call.state is State.AWAITING_APPROVAL:
                return None
            await claims.account_for_effects(driver, execution, f"came to send the approved {call.name}")
        try:
            if effect.business_key:
                self._wanted = once_per.KeyRequest(execution, effect, effect.business_key, call, delivery.arguments())
                if self._looks_first() and await once_per.is_held(driver, delivery, self._wanted):
                    return True, None
            if call.state is State.AWAITING_APPROVAL or ledger.expiry(call, execution.environment.now()):
                return False, None
            if execution.environment.is_dry_run:
                delivery.arguments()
                await suspend.end_of_record(driver, execution, f"the effect {call.name}")
            if not (effect.guard or delivery.recheck):
                return False, None
            delivery.foresee_key = self._foresee_key
            with execution.in_flight:
                return False, await delivery.check(driver)
        except Undecodable as error:
            why = f"the recorded arguments of {call.name} cannot be read: {error}"
        await execution.block(driver, Reason.UNDECODABLE, {"why": why})

    def _looks_first(self) -> bool:
        """Whether to look up the `once_per` key before the transaction of the intent.

        A call with no approval, guard or premise skips this on its first try. Most keys are free, and the transaction
        checks the key anyway.
        """
        effect, delivery, is_again, self._has_tried = self._effect, self._delivery, self._has_tried, True
        is_plain = not (effect.guard or effect.is_transaction or delivery.recheck or delivery.call.ledger.approval)
        return is_again or not is_plain or self._execution.environment.is_dry_run

    def _foresee_key(self, tx: Transaction) -> str:
        once_key = self._wanted.key if self._wanted else None
        return intents.next_key(tx, self._execution.lease, self._series, once_key, take=False)

    async def _begin(self, held: bool, refusal: BaseException | None) -> None:
        """Commits the call's next state, and sends the effect if that state is `sending`."""
        delivery, execution = self._delivery, self._execution
        asking = delivery.call.state is State.AWAITING_APPROVAL
        subject = f"the {'request for' if asking else 'intent of'} {delivery.call.name}"
        intend, self._number = functools.partial(self._intend, held, refusal), 0
        with execution.in_flight:
            if self._effect.is_transaction and not (asking or held or refusal):
                await delivery.first(self._transact(intend))
            else:
                recorded = await execution.write(delivery.driver, intend, subject)
                delivery.call = recorded or delivery.call
                if recorded and recorded.state is State.SENDING:
                    await run_attempt(delivery, delivery.first(delivery.send()))
        if self._awaits_confirmation:
            await intents.block_for_restore(delivery.driver, execution, f"the transaction {delivery.call.name}")

    async def _transact(self, intend: Work[Call | None]) -> None:
        delivery, execution, effect = self._delivery, self._execution, self._effect
        delivery.foresee_key, delivery.foreseen_key = self._foresee_key, None
        inside = Inside(f"the transaction {effect.name}", execution, execution.lease, self._caller.child, delivery)
        transaction = TransactionCall(execution, effect, delivery.arguments, intend, inside)
        recorded = await run_attempt(delivery, transaction.commit(delivery.driver))
        delivery.call = recorded or delivery.call
        delivery.traceback = transaction.error.__traceback__ if transaction.error else None

    def _intend(self, held: bool, refusal: BaseException | None, tx: Transaction) -> Call | None:
        """Records the call's next state. Returns None if what `_clear_the_way` found is no longer true."""
        lease, effect, wanted = self._execution.lease, self._effect, self._wanted
        if lease.interrupt:
            return None
        call = ledger.declared(
            self._delivery.call,
            idempotent_seconds=effect.idempotent_seconds,
            has_lookup=effect.lookup is not None,
            has_undo=effect.undo is not None,
            sagas=[saga.id for saga in self._caller.sagas],
        )
        holder = wanted.holder(tx) if wanted else None
        if bool(holder) != held or (wanted and wanted.misspelt and not held):
            return None
        if wanted:
            wanted.note_name(tx)
            call = ledger.identified(call, wanted.key, wanted.text)
        decided = wanted.answer(tx, call, holder) if wanted and holder else self._decide(tx, call, refusal)
        if decided is None:
            return None
        call = lease.place(intents.with_key(tx, lease, decided, self._series, call.once_key))
        call = stored_credentials.shed(effect, call, self._delivery.live)
        if call.number:
            calls.update(tx, lease.run_id, call)
        else:
            self._number = self._number or lease.next_number()  # the store may retry this transaction
            call.number, call.at = self._number, tx.now
            calls.insert(tx, lease.run_id, call)
        if self._delivery.recheck and call.state in UNSETTLED:
            self._delivery.recheck.passed(tx, call)
        return call

    def _decide(self, tx: Transaction, call: Call, refusal: BaseException | None) -> Call | None:
        lease, effect, foreseen = self._execution.lease, self._effect, self._delivery.foreseen_key
        if foreseen and foreseen != self._foresee_key(tx):  # an equal call took the key that user code was given
            return None
        lost = None
        if call.state is State.APPROVED and effect.is_transaction:
            self._awaits_confirmation = intents.may_have_transacted(tx, lease)
        elif call.state is State.APPROVED:
            lost = intents.lost_attempt(tx, self._execution, call)
        if self._awaits_confirmation:
            return None
        stored = None if refusal is None else effect.home.codec.store_error(refusal)
        return ledger.intend(call, now=tx.now, sender=lease.engine.owner, refusal=stored, lost=lost)

    async def _settle(self) -> None:
        for region in self._caller.regions:
            region.note(self._delivery.call.number)
        call = self._delivery.call
        for saga in self._caller.sagas:
            saga.calls[call.number] = call
        await settle_doubt(self._delivery)

    async def _finish(self, *, replayed: bool) -> Outcome:
        """Hands the recorded outcome to the caller. Blocks the run if the effect happened but has no result."""
        delivery, execution, effect = self._delivery, self._execution, self._effect
        driver, call = delivery.driver, delivery.call
        if call.ledger.problem and replayed and not execution.environment.is_dry_run:
            with execution.in_flight:
                await run_attempt(delivery, delivery.recover_result())
        if call.ledger.problem:
            why = f"{call.name} (call {call.number}) happened, but has no result"
            detail = {"why": why, "calls": [call.number], "note": f"{call.ledger.problem}."}
            await execution.block(driver, Reason.UNDECODABLE, detail)
        if (
            replayed and stored_credentials.shed(effect, call, delivery.live).args != call.args
        ):  # a person has settled it
            execution.amend_later(call.number, lambda stored: stored_credentials.shed(effect, stored, delivery.live))
        await claims.keep_order(driver, execution, call, replayed=replayed)
        outcome = await claims.read(driver, execution, effect.home.codec, call, effect.annotations.get("return", Any))
        if outcome.error:
            outcome.error.__traceback__ = delivery.traceback
        elif (call.outcome or b"").startswith(blobs.SUPPLIED):
            outcome.value = self._keep_typed(call, outcome.value)
        return claims.hand_over(self._caller, call, outcome)

    def _keep_typed(self, call: Call, value: Any) -> Any:
        """Replaces a result that a person supplied as JSON with the value decoded from it.

        Otherwise a default such as a timestamp could come out differently in each replay.
        """
        with contextlib.suppress(Unstorable):
            call.outcome, value = self._effect.store_result(value, call.number)
            self._execution.write_later(functools.partial(calls.set_outcome, run_id=self._execution.run_id, call=call))
        return value
