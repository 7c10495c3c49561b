"""Effects as the workflow calls them: the intent is committed first, and a recorded effect is never started anew."""

import functools
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

from waypost._errors import Undecodable
from waypost._journal.records import Attempt, Call, Entry
from waypost._journal.replay import Request
from waypost._journal.states import Kind, Reason, State
from waypost._policy.doubt import Stuck, Wait
from waypost._runtime import claims, once, parking
from waypost._runtime.context import Branch
from waypost._runtime.definitions import EffectDefinition
from waypost._runtime.delivery import Delivery
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import Execution
from waypost._runtime.outcomes import Outcome, Sealed
from waypost._runtime.signatures import Arguments
from waypost._store import calls
from waypost._store.transaction import Transaction
from waypost._values import blobs
from waypost._values.codec import Fingerprint

T = TypeVar("T")


async def perform(driver: Driver, effect: EffectDefinition, branch: Branch, arguments: Arguments) -> Outcome:
    execution = branch.execution
    fingerprint = effect.fingerprint(arguments)
    request = branch.request(Kind.EFFECT, effect.name, fingerprint.digest)
    sender = _Sender(driver.firm(), execution, effect, arguments)
    if recorded := await claims.admit(driver, execution, request, fingerprint):
        with execution.unfinished:
            return claims.hand_over(branch, *await sender.resume(recorded))

    draft = _draft(execution, effect, request, fingerprint, arguments)
    while True:
        await driver.give_way()
        with execution.unfinished:
            if execution.closing:
                raise Sealed
            if finished := await sender.begin(draft):
                return claims.hand_over(branch, *finished)
        await once.await_holder(driver, execution, effect, draft, arguments)


def _draft(
    execution: Execution, effect: EffectDefinition, request: Request, fingerprint: Fingerprint, arguments: Arguments
) -> Call:
    call = request.call(0, State.SENDING, 0)
    call.compared = blobs.pack(fingerprint.arguments)
    call.args = effect.store_arguments(arguments)
    call.entry = Entry(execution.environment.token(), effect.idempotent_seconds, effect.lookup is not None)
    call.once_key, call.entry.once_per = effect.business_key(arguments) or (None, None)
    return call


@dataclass
class _Sender:
    """The part of a call that no cancellation interrupts."""

    driver: Driver
    execution: Execution
    effect: EffectDefinition
    arguments: Arguments

    async def begin(self, draft: Call) -> tuple[Call, Outcome] | None:
        """None if another call holds the `once_per` key and has no outcome yet."""
        with self.execution.in_flight:
            intend = functools.partial(self._intend, draft)
            call = await self.execution.write(self.driver, intend, f"the intent of {draft.name}")
            if call is None:
                return None
            delivery = self._delivery(call)
            if call.state is State.SENDING:
                await self._guarded(delivery.send())
        return await self._finish(delivery, replayed=False)

    async def resume(self, call: Call) -> tuple[Call, Outcome]:
        delivery = self._delivery(call)
        if call.ledger.problem:
            with self.execution.in_flight:
                await self._guarded(delivery.recover_result())
        return await self._finish(delivery, replayed=True)

    def _intend(self, draft: Call, tx: Transaction) -> Call | None:
        lease = self.execution.lease
        if draft.once_key and (holder := calls.holder(tx, draft.once_key)):
            call = once.answer(self.effect, draft, *holder)
            if call is None:
                return None
            call.position = lease.next_position()
        else:
            call = replace(draft, entry=replace(draft.ledger, attempts=[Attempt(tx.now, lease.engine.owner)]))
        call.number, call.at = lease.next_number(), tx.now
        calls.insert(tx, lease.run_id, call)
        return call

    def _delivery(self, call: Call) -> Delivery:
        return Delivery(self.driver, self.effect, call, self.arguments, self.execution.lease, self.execution.write)

    async def _finish(self, delivery: Delivery, *, replayed: bool) -> tuple[Call, Outcome]:
        call, execution = delivery.call, self.execution
        while call.state is State.IN_DOUBT:
            with execution.in_flight:
                obstacle = await self._guarded(delivery.settle())
            if isinstance(obstacle, Wait):
                why = f"an earlier attempt at {call.name} (call {call.number}) may still arrive"
                await parking.sleep_until(self.driver, execution, obstacle.until, why)
            elif isinstance(obstacle, Stuck):
                note = f"Waypost does not send it again: {obstacle.why}."
                await self._block(Reason.IN_DOUBT, call, "may or may not have happened", note=note)
        if call.ledger.problem:
            await self._block(Reason.UNDECODABLE, call, "happened, but has no result", note=f"{call.ledger.problem}.")
        await claims.keep_order(self.driver, execution, call, replayed=replayed)
        outcome = await claims.read(self.driver, execution, self.effect, call)
        if outcome.error:
            outcome.error.__traceback__ = delivery.traceback
        return call, outcome

    async def _guarded(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except Undecodable as error:
            why = f"the recorded arguments of {self.effect.name} cannot be read: {error}"
        except Sealed:
            raise
        except BaseException as interruption:
            # The effect has no outcome, so the workflow must not get the chance to catch this and try another.
            self.execution.stop(interruption)
            raise Sealed from None
        await self.execution.block(self.driver, Reason.UNDECODABLE, {"why": why})

    async def _block(self, reason: Reason, call: Call, problem: str, *, note: str) -> NoReturn:
        detail = {"why": f"{call.name} (call {call.number}) {problem}", "calls": [call.number], "note": note}
        await self.execution.block(self.driver, reason, detail)
