"""Sends one effect, from its committed intent to a recorded outcome, and settles any doubt on the way.

An effect is *in doubt* when its body raised, timed out or was cut off by a crash, so that it may or may not have
happened. To *settle* the doubt, Waypost asks the effect's lookup, and sends it again if `_policy/doubt.py` finds that
safe. If neither works, the run is blocked until a person decides.
"""

import contextlib
import functools
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

from waypost._errors import Stale, Undecodable, Unstorable
from waypost._journal import ledger
from waypost._journal.premises import Read
from waypost._journal.records import Call, Send
from waypost._journal.states import UNSETTLED, Interrupt, Kind, Reason, State, Status
from waypost._policy import doubt, verdicts
from waypost._policy.doubt import Action, RetryAt, Stuck
from waypost._runtime import drivers
from waypost._runtime.declarations.effect import Sendable
from waypost._runtime.declarations.signatures import Arguments, Hook
from waypost._runtime.drivers import Driver, NeverRan, Outcome, Sealed
from waypost._runtime.effects import fakes, intents, stored_credentials
from waypost._runtime.execution import context, suspend
from waypost._runtime.execution.execution import Execution
from waypost._runtime.execution.lobby import Wait
from waypost._runtime.leases import Lease, unended
from waypost._runtime.premises.rechecks import Recheck
from waypost._runtime.steps import unchanged
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls
from waypost._values import blobs

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_POLL_SECONDS, _LEAST_WAIT_SECONDS = 0.1, 1
_OWN_FILES = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Happened(Generic[T_co]):
    """A lookup's answer that the effect did happen, with the result that the effect would have returned."""

    result: T_co


class _LeaseLapsed(Exception):
    """The lease ran out between the commit of the intent and the send, so another process may own the run by now."""


def raised_at(error: BaseException) -> str | None:
    """Describes the innermost frame of the error's traceback that is outside Waypost."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    theirs = [(code, line) for code, line in frames if not code.co_filename.startswith(_OWN_FILES)]
    return "in {0.co_name}, at {0.co_filename}:{1}".format(*theirs[-1]) if theirs else None


@dataclass
class Delivery:
    """The checks, sends and lookups of one effect or undo. `call` is kept up to date with each commit."""

    driver: Driver
    execution: Execution
    effect: Sendable
    call: Call
    live: Arguments
    """The arguments as the workflow has just passed them. They supply the values that are not recorded."""
    lease: Lease
    """The lease of the effect's run. It is not the execution's when a `once_per` waiter settles another run's doubt."""
    child: int | None = None
    wanted: bool = True
    """False if the run no longer asks for the effect, and only needs to learn whether it happened."""
    traceback: TracebackType | None = None
    recheck: Recheck | None = None
    foresee_key: Work[str] | None = None
    foreseen_key: str | None = None
    """The idempotency key that a guard or a transaction was given before the intent was committed."""

    @property
    def is_for_agent(self) -> bool:
        return self.recheck is not None and self.recheck.is_for_agent

    def arguments(self) -> Arguments:
        # Decoded again each time, because a body may mutate its arguments.
        return self.effect.restore_arguments(self.call.args or b"", self.live)[0]

    def key(self, loan: context.Loan | None) -> str:
        if not (self.call.ledger.key_pending and self.foresee_key):
            return self.call.ledger.key
        self.foreseen_key = self.foreseen_key or (loan.do if loan else self.execution.read)(self.foresee_key)
        return self.foreseen_key

    def narrow(self, read: Read) -> None:
        if self.recheck:
            self.recheck.narrow(read)

    async def check(self, driver: Driver) -> BaseException | None:
        """Runs the guard and rechecks the premises. Returns the error that stops the effect, if any."""
        if self.recheck:
            self.recheck.reset()
        refusal = await self._check_guard(driver)
        self.execution.check()
        if refusal is None and self.recheck:
            return await self.recheck.run(driver, self.call, self.arguments(), self._requested())
        return refusal

    def _requested(self) -> Arguments | None:
        """The arguments as the workflow gave them, if an approver has corrected them."""
        if (approval := self.call.ledger.approval) is None or approval.requested is None:
            return None
        return self.effect.restore_arguments(blobs.pack(approval.requested), self.live)[0]

    async def first(self, work: Awaitable[object]) -> None:
        """Awaits the first send. Changes made meanwhile to the entities that it names are attributed to the effect."""
        with self.recheck.sending() if self.recheck else contextlib.nullcontext():
            await work
            if self.recheck and self.call.state is State.DONE and not self.call.ledger.taken_from:
                await self.recheck.take_in(self.driver, self.call)

    async def _check_guard(self, driver: Driver) -> BaseException | None:
        with unchanged.watching() as unawaited:
            verdict = await self._ask(driver, "guard of", self.effect.guard)
        if verdict is None:
            return None
        self.traceback = verdict.error.__traceback__ if verdict.error else None
        if verdict.error is not None:
            return verdict.error
        whose = f"the guard of {self.call.name}"
        if unawaited:
            return NeverRan(f"{whose} did not await `unchanged`; in a `def`, use unchanged_sync")
        try:
            complaint = verdicts.complaint_in(verdict.value, f"The guard of {self.call.name}")
        except Exception as error:  # a generator may raise while it is read
            return error
        return (
            None if complaint is None else Stale(complaint or f"{whose} returned False", [complaint] * bool(complaint))
        )

    async def send(self) -> None:
        """Runs the body for the send whose intent has just been committed, and records how it ended."""
        call, effect, environment = self.call, self.effect, self.execution.environment
        arguments, leftovers = self.arguments(), environment.leftovers()

        def body() -> Any:
            if environment.now() >= self.lease.until:
                raise _LeaseLapsed
            return effect.body(arguments)

        watched = functools.partial(leftovers.await_ if effect.is_async else leftovers.call, body)
        unended[name := self._name_of(call.ledger.attempts[-1])] = leftovers, self.lease.engine
        environment.point("before effect", call.name, call.ledger.key)
        while isinstance((outcome := await self._invoke(self.driver, "effect", watched, effect)).error, _LeaseLapsed):
            self.lease.until = await self._write(self.lease.renew, "the renewal of the lease")
        environment.point("after effect" if outcome.error is None else "after error in", call.name, call.ledger.key)

        if outcome.error is None:
            changed = ledger.sent(call, environment.now(), *self._stored(outcome.value))
        else:
            changed = self._failed(outcome.error, timed_out=outcome.timed_out)
        if changed.ledger.attempts[-1].ended_at is not None:
            unended.pop(name, None)
        await self._save(self._with_ends_noted(changed) if changed.state is State.IN_DOUBT else changed)

    def _failed(self, error: BaseException, *, timed_out: bool) -> Call:
        now, codec = self.execution.environment.now(), self.effect.home.codec
        self.effect.note_secrets(self.live)
        if timed_out:
            return ledger.raised(self.call, now, f"it timed out ({error})", None, None)
        how = f"it raised {codec.describe(error)}"
        if not isinstance(error, self.effect.rejections):
            return ledger.raised(self.call, now, how, type(error).__name__, raised_at(error))
        self.traceback = error.__traceback__
        return ledger.rejected(self.call, now, how, codec.store_error(error))

    def _stored(self, result: Any) -> tuple[bytes | None, str | None]:
        """Returns the encoded result and None, or else None and the reason why the result cannot be stored."""
        try:
            return self.effect.store_result(result, self.call.number)[0], None
        except Unstorable as error:
            return None, str(error)

    async def settle(self) -> RetryAt | Stuck | None:
        """Takes one step towards settling a doubt. Returns what prevents the next step, if anything."""
        call, now = self.call, self.execution.environment.now
        if (changed := self._with_lost_resend_presumed(self._with_ends_noted(call))) is not call:
            await self._save(changed)
        asked_at = now()
        can_tell = not (call.ledger.is_untraceable or call.ledger.is_cleared)
        answer = await self._ask(self.driver, "lookup of", self.effect.lookup) if can_tell else None
        if answer and isinstance(answer.value, Happened):
            await self._save(ledger.happened(call, *self._stored(answer.value.result)))
            return None
        absent = answer is not None and answer.error is None and answer.value is None
        decide = functools.partial(self._decide, asked_at if absent else None)
        move = Action.SEND if call.ledger.send_again else decide()
        if move is Action.SEND and (lacking := self.effect.restore_arguments(call.args or b"", self.live)[1]):
            return Stuck(f"its argument {lacking[0]} is not recorded, and no call is at hand to supply it")
        if move is Action.SEND and not call.ledger.send_again:
            is_first = not call.ledger.possible_attempts
            if refusal := (ledger.expiry(call, now()) if is_first else None) or await self.check(self.driver):
                codec, sender = self.effect.home.codec, self.lease.engine.owner
                why = f"the check before it raised {codec.describe(refusal)}"
                await self._save(ledger.withheld(call, now(), sender, why, codec.store_error(refusal)))
                return None
            move = decide()  # the receiver may have forgotten the key while the guard ran
        if move is Action.SEND:
            return await self._resend()
        if move is Action.REJECT:
            await self._save(ledger.give_up(call))
            return None
        if isinstance(move, Stuck):
            return self._wait_for_leftovers(absent) or Stuck(move.why + (self._about_lookup(answer) * can_tell))
        return move

    def _decide(self, absent_at: float | None) -> Action | RetryAt | Stuck:
        return doubt.decide(
            self.call.ledger,
            absent_at=absent_at,
            now=self.execution.environment.now(),
            idempotent_seconds=self.effect.idempotent_seconds,
            arrives_within_seconds=self.effect.arrives_within_seconds,
            wanted=self.wanted,
        )

    async def _resend(self) -> Stuck | None:
        """Commits the intent of another send and makes it, unless a pause or a cancel has arrived by that commit."""
        lease, execution = self.lease, self.execution
        is_own, has_lookup = lease is execution.lease, self.effect.lookup is not None
        again = ledger.resend(self.call, execution.environment.now(), lease.engine.owner, has_lookup=has_lookup)

        def intend(tx: Transaction) -> bool:
            if allowed := not (execution.is_asked_to_stop if is_own else lease.interrupt is Interrupt.PAUSE):
                calls.update(tx, lease.run_id, again)
            return allowed

        if await self._write(intend, f"the intent of {again.name}"):
            self.call.become(again)
            await (self.first(self.send()) if is_own and len(again.ledger.possible_attempts) == 1 else self.send())
            return None
        return await execution.halt(self.driver, Status.QUEUED) if is_own else Stuck("its run is paused")

    async def recover_result(self) -> None:
        """Asks the lookup for the result of an effect that happened, but whose result could not be stored."""
        answer = await self._ask(self.driver, "lookup of", self.effect.lookup)
        if answer and isinstance(answer.value, Happened):
            await self._save(ledger.happened(self.call, *self._stored(answer.value.result)))

    def _name_of(self, attempt: Send) -> tuple[str, str, float]:
        return attempt.sender, self.call.ledger.key, attempt.sent_at

    def _with_ends_noted(self, call: Call) -> Call:
        """The call with an end time on each send whose process has died, or whose leftover work has finished."""
        for index, attempt in enumerate(call.ledger.attempts):
            if attempt.ended_at is None and not attempt.presumed:
                here = unended.get(name := self._name_of(attempt))
                if (here and not here[0].may_be_running()) or self.lease.engine.store.presence.is_dead(attempt.sender):
                    call = ledger.ended(call, index, self.execution.environment.now())
                    unended.pop(name, None)
        return call

    def _with_lost_resend_presumed(self, call: Call) -> Call:
        """After a restore, the call with a presumed send for any re-send that the lost commits may have recorded."""
        matters = call.ledger.send_again or call.ledger.has_lookup
        gap = self.execution.read(lambda tx: intents.origin(tx, self.lease).gap) if matters else None
        now = self.execution.environment.now()
        return ledger.resend_lost(call, gap.restore._replace(used_since=now)) if gap else call

    def _wait_for_leftovers(self, absent: bool) -> RetryAt | None:
        """When to look again, if a failed body's threads or tasks may soon end. An empty lookup can be trusted then."""
        now, arrives_within = self.execution.environment.now(), self.effect.arrives_within_seconds
        since = now - max(arrives_within, _LEAST_WAIT_SECONDS)
        recent = [attempt for attempt in self.call.ledger.attempts if (attempt.failed_at or 0) > since]
        if absent and any(self._name_of(attempt) in unended for attempt in recent):
            return RetryAt(now + max(_POLL_SECONDS, arrives_within / 10))
        return None

    async def _ask(self, driver: Driver, role: str, hook: Hook | None) -> Outcome | None:
        return await self._invoke(driver, role, functools.partial(hook, self.arguments()), hook) if hook else None

    async def _invoke(self, driver: Driver, role: str, function: Callable[[], Any], of: Hook | Sendable) -> Outcome:
        what = f"the {role} {self.call.name}"
        await fakes.bar(driver, self.execution, what)
        with context.PlaceSwitch(context.Inside(what, self.execution, self.lease, self.child, self, role == "effect")):
            work = drivers.invoke(driver, function, is_async=of.is_async, timeout=self.effect.timeout_seconds)
            if not (watcher := self.execution.watcher):
                return await work
            kind = self.effect.kind if role == "effect" else role.partition(" ")[0]
            return await watcher.call(self.execution.run_id, kind, self.effect, self.arguments()).around(work)

    async def _save(self, changed: Call) -> None:
        call, settled = self.call, changed.state not in UNSETTLED
        call.become(self.lease.place(stored_credentials.shed(self.effect, changed, self.live)))
        subject = f"the {'outcome' if settled else 'doubt'} of {call.name}"
        await self._write(lambda tx: calls.update(tx, self.lease.run_id, call), subject, progress=settled)

    async def _write(self, work: Work[T], subject: str, *, progress: bool = False) -> T:
        writer = self.execution if self.lease is self.execution.lease else self.lease
        return await writer.write(self.driver, work, subject, progress=progress)

    def _about_lookup(self, answer: Outcome | None) -> str:
        if answer is None:
            return ", and it has no lookup"
        if answer.error is not None:
            return f", and its lookup raised {self.effect.home.codec.describe(answer.error)}"
        if answer.value is not None:
            return f", and its lookup returned a {type(answer.value).__name__}, not waypost.Happened(...) or None"
        return ""


async def run_attempt(delivery: Delivery, work: Awaitable[T]) -> T:
    """Awaits a part of a delivery, and seals the execution if anything interrupts it.

    The workflow must not see the interruption as the effect's failure, because it might then pay another way.
    """
    try:
        return await work
    except Undecodable as error:
        why = f"the recorded arguments of {delivery.call.name} (call {delivery.call.number}) cannot be read: {error}"
    except Sealed:
        raise
    except BaseException as interruption:
        delivery.execution.stop(interruption)
        raise Sealed from None
    await delivery.execution.block(delivery.driver, Reason.UNDECODABLE, {"why": why})


async def settle_doubt(delivery: Delivery) -> None:
    """Returns once the call is not in doubt. If only a person can settle it, blocks the run."""
    driver, execution, call = delivery.driver, delivery.execution, delivery.call
    while call.state is State.IN_DOUBT:
        if execution.environment.is_dry_run:
            await suspend.end_of_record(driver, execution, f"the doubt about {call.name}")
        with execution.in_flight:
            obstacle = await run_attempt(delivery, delivery.settle())
        if isinstance(obstacle, doubt.RetryAt):
            why = f"an earlier attempt at {call.name} (call {call.number}) may still arrive"
            await suspend.park(driver, execution, Wait(Reason.TIMER, why, until=obstacle.until))
        elif isinstance(obstacle, doubt.Stuck):
            await block_in_doubt(driver, execution, call, obstacle.why)


async def block_in_doubt(driver: Driver, execution: Execution, call: Call, why_not: str) -> NoReturn:
    raised = call.kind is Kind.UNDO and call.ledger.attempts[-1].error
    detail = {
        "why": f"{call.name} (call {call.number}) may or may not have happened",
        "calls": [call.number],
        "note": f"Waypost does not send it again: {why_not}.",
    }
    await execution.block(driver, Reason.UNDO_FAILED if raised else Reason.IN_DOUBT, detail)
