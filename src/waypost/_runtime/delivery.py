"""Takes one effect from its committed intent to a recorded outcome, through doubt if need be."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, Protocol, TypeVar

from waypost._errors import Unstorable
from waypost._journal.records import Attempt, Call
from waypost._journal.states import State
from waypost._policy import doubt
from waypost._policy.doubt import Action, Stuck, Wait
from waypost._runtime import context
from waypost._runtime.definitions import EffectDefinition
from waypost._runtime.drivers import Driver
from waypost._runtime.engine import Lease
from waypost._runtime.outcomes import Outcome
from waypost._runtime.signatures import Arguments
from waypost._store import calls
from waypost._store.transaction import Work
from waypost._values import failures

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_STRAGGLER_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Happened(Generic[T_co]):
    """A lookup's answer that the effect did happen, with the result that the effect would have returned."""

    result: T_co


class Write(Protocol):
    async def __call__(self, driver: Driver, work: Work[T], subject: str, *, progress: bool = ...) -> T: ...


class Delivery:
    """The caller holds the lease of the effect's run, which need not be its own run."""

    def __init__(
        self, driver: Driver, effect: EffectDefinition, call: Call, live: Arguments, lease: Lease, write: Write
    ) -> None:
        self.call = call
        self.traceback: TracebackType | None = None
        self._driver = driver
        self._effect = effect
        self._live = live
        self._lease = lease
        self._write = write
        self._environment = lease.engine.environment
        self._stragglers: list[tuple[Attempt, threading.Thread]] = []

    async def send(self) -> None:
        """Runs the body for the attempt whose intent has just been committed, and records how it ended."""
        call, entry = self.call, self.call.ledger
        args, kwargs = self._effect.signature.unbind(self._arguments())
        self._environment.point("before effect", call.name, entry.key)
        if self._environment.now() >= self._lease.until:  # paused since the commit: someone may have taken over
            await self._write(self._driver, self._lease.renew, "the renewal of the lease")
        outcome = await self._invoke("effect", functools.partial(self._effect.function, *args, **kwargs))
        self._environment.point("after effect" if outcome.error is None else "after error in", call.name, entry.key)

        attempt = entry.attempts[-1]
        if outcome.straggler:
            self._stragglers.append((attempt, outcome.straggler))
        else:
            attempt.ended_at = self._environment.now()
        if outcome.error is None:
            await self._happened(outcome.value)
        else:
            await self._raised(outcome.error, timed_out=outcome.timed_out)

    async def _raised(self, error: BaseException, *, timed_out: bool) -> None:
        attempts = self.call.ledger.attempts
        attempt = attempts[-1]
        attempt.rejected = isinstance(error, self._effect.rejections) and not timed_out
        attempt.error = f"it timed out ({error})" if timed_out else f"it raised {failures.describe(error)}"
        if attempt.rejected:
            self.call.outcome = self._effect.home.codec.store_error(error)
            self.traceback = error.__traceback__
        elif not timed_out:
            attempt.error_class = type(error).__name__
        await self._save(State.REJECTED if attempt.rejected and len(attempts) == 1 else State.IN_DOUBT)

    async def _happened(self, result: Any) -> None:
        entry = self.call.ledger
        try:
            self.call.outcome, entry.problem = self._effect.store_result(result, self.call.number)[0], None
        except Unstorable as error:
            self.call.outcome, entry.problem = None, str(error)
        await self._save(State.DONE)

    async def settle(self) -> Wait | Stuck | None:
        """Makes one move towards settling a doubt. Returns what stands in the way of the next, if anything."""
        entry = self.call.ledger
        if self._note_ended_attempts():
            await self._save(State.IN_DOUBT)
        asked_at = self._environment.now()
        answer = await self._look()
        if answer and isinstance(answer.value, Happened):
            await self._happened(answer.value.result)
            return None
        absent = answer is not None and answer.error is None and answer.value is None
        move = Action.SEND if entry.send_again else self._decide(asked_at if absent else None)
        if move is Action.SEND:
            now, owner = self._environment.now(), self._lease.engine.owner
            entry.attempts.append(Attempt(now, owner, ordered=entry.send_again))
            entry.send_again, entry.has_lookup, self.call.outcome = False, answer is not None, None
            await self._save(State.SENDING)
            await self.send()
        elif move is Action.REJECT:
            await self._save(State.REJECTED)
        elif isinstance(move, Stuck):
            return self._wait_for_straggler(absent) or Stuck(f"{move.why}{_about_lookup(answer)}")
        else:
            return move
        return None

    def _decide(self, absent_at: float | None) -> Action | Wait | Stuck:
        return doubt.decide(
            self.call.ledger,
            absent_at=absent_at,
            now=self._environment.now(),
            idempotent_seconds=self._effect.idempotent_seconds,
            arrives_within_seconds=self._effect.arrives_within_seconds,
        )

    async def recover_result(self) -> None:
        """Asks the lookup for the result of an effect that happened, but whose result could not be stored."""
        answer = await self._look()
        if answer and isinstance(answer.value, Happened):
            await self._happened(answer.value.result)

    def _note_ended_attempts(self) -> bool:
        presence = self._lease.engine.store.presence
        ended = [attempt for attempt, thread in self._stragglers if not thread.is_alive()]
        ended += [attempt for attempt in self.call.ledger.attempts if presence.is_dead(attempt.sender)]
        ended = [attempt for attempt in ended if attempt.ended_at is None]
        for attempt in ended:
            attempt.ended_at = self._environment.now()
        return bool(ended)

    def _wait_for_straggler(self, absent: bool) -> Wait | None:
        """A body that ran out of time may yet return, after which the lookup's answer can be trusted."""
        now, effect = self._environment.now(), self._effect
        patience = (effect.timeout_seconds or 0) + effect.arrives_within_seconds
        if absent and any(a.ended_at is None and now < a.sent_at + patience for a, _ in self._stragglers):
            return Wait(now + max(_STRAGGLER_POLL_SECONDS, effect.arrives_within_seconds / 10))
        return None

    async def _look(self) -> Outcome | None:
        lookup = self._effect.lookup
        return await self._invoke("lookup of", functools.partial(lookup, self._arguments())) if lookup else None

    def _arguments(self) -> Arguments:
        # Decoded afresh each time, since a body may change what it is given.
        return self._effect.restore_arguments(self.call.args or b"", self._live)

    async def _invoke(self, role: str, function: Callable[[], Any]) -> Outcome:
        inside = context.Inside(f"the {role} {self.call.name}", self._lease.run_id, self.call.ledger.key)
        token = context.place.set(inside)
        try:
            return await self._driver.invoke(function, self._effect.timeout_seconds)
        finally:
            context.leave(token)

    async def _save(self, state: State) -> None:
        call = self.call
        call.state = state
        settled = state in (State.DONE, State.REJECTED)
        if settled and call.position is None:
            call.position = self._lease.next_position()
        subject = f"the {'intent' if state is State.SENDING else 'outcome' if settled else 'doubt'} of {call.name}"
        await self._write(
            self._driver, lambda tx: calls.update(tx, self._lease.run_id, call), subject, progress=settled
        )


def _about_lookup(answer: Outcome | None) -> str:
    if answer is None:
        return ", and it has no lookup"
    if answer.error is not None:
        return f", and its lookup raised {failures.describe(answer.error)[:200]}"
    if answer.value is not None:
        return f", and its lookup returned a {type(answer.value).__name__} rather than waypost.Happened(...) or None"
    return ""
