"""One process's pass through one run: what it has claimed, what is in flight, and how it stops."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from waypost._errors import StoreError
from waypost._journal.explanation import Situation
from waypost._journal.records import Call
from waypost._journal.replay import Replay
from waypost._journal.states import Reason, Status
from waypost._runtime import unwinding
from waypost._runtime.drivers import Driver
from waypost._runtime.engine import Lease
from waypost._runtime.outcomes import Sealed
from waypost._runtime.wakeups import Signal, Turnstile
from waypost._store import calls, runs, situations
from waypost._store.transaction import Transaction, Work

T = TypeVar("T")

TICK_SECONDS = 0.05

_REMEMBERED_ERRORS = 1000


class Gauge:
    """Counts the blocks that are inside it. A sealed execution lets none in."""

    def __init__(self, execution: "Execution") -> None:
        self.count = 0
        self._execution = execution

    def __enter__(self) -> None:
        with self._execution.lock:
            self._execution.check()
            self.count += 1

    def __exit__(self, *_: object) -> None:
        execution = self._execution
        with execution.lock:
            self.count -= 1
            execution.moves += 1
        if not self.count and (execution.sealed or execution.closing):
            execution.changed.notify()


class Execution:
    def __init__(self, lease: Lease, recorded: list[Call]) -> None:
        self.lease = lease
        self.engine = lease.engine
        self.environment = lease.engine.environment
        self.replay = Replay(recorded)
        self.lock = threading.RLock()
        self.changed = Signal()
        self.ended = Signal()
        self.turnstile = Turnstile()

        self.moves = 0
        """Rises with all progress, so a waiting branch can tell whether any other is moving."""
        self.in_flight = Gauge(self)
        """User code or a commit is running for a call."""
        self.unfinished = Gauge(self)
        """Effects between their intent and their outcome, and a status being written: the lease outlasts these."""
        self.held_back = Gauge(self)
        """Unrecorded calls that wait for recorded ones to be claimed."""
        self.parked: dict[object, tuple[Reason, str, float | None]] = {}

        self.closing = False
        """The workflow has returned or raised, so no new effect starts."""
        self.sealed = False
        self.trouble: BaseException | None = None
        """What sealed the execution, if not its own status: an interruption, a store error or a new owner."""
        self.interrupted: Callable[[], bool] = bool
        self.released = False
        self.situation: Situation | None = None

        self.unsaved: deque[Call] = deque()
        """Values such as `now()`, which never wait. They go with the next commit, before anything that used them."""
        self.errors: deque[tuple[BaseException, int]] = deque(maxlen=_REMEMBERED_ERRORS)
        self._refusals = unwinding.Refusals()

    def check(self) -> None:
        if self.sealed or self.interrupted():
            raise Sealed

    async def refuse(self, driver: Driver) -> NoReturn:
        """Ends a call that was made after the seal."""
        await self._refusals.refuse(driver)

    def seal(self, trouble: BaseException) -> None:
        """Takes no lock, as a signal handler calls it."""
        if self.trouble is None or not isinstance(trouble, Exception):
            self.trouble = trouble
        self.sealed = True

    def stop(self, trouble: BaseException) -> None:
        self.seal(trouble)
        self.changed.notify()
        self.ended.notify()

    async def write(self, driver: Driver, work: Work[T], subject: str, *, progress: bool = False) -> T:
        """Commits `work`, or seals the execution: workflow code must not see a store's failure as a call's."""
        values: list[Call] = []

        def with_values(tx: Transaction) -> T:
            while self.unsaved:
                values.append(self.unsaved.popleft())
            for value in values:
                calls.insert(tx, self.lease.run_id, value)
            return work(tx)

        try:
            return await self.lease.write(
                driver, with_values, subject, progress=progress, alone=self.in_flight.count < 2
            )
        except (runs.Superseded, StoreError) as trouble:
            self.stop(trouble)
            raise Sealed from None

    def read(self, work: Work[T]) -> T:
        try:
            return self.engine.store.read(work)
        except StoreError as trouble:
            self.stop(trouble)
            raise Sealed from None

    async def halt(
        self,
        driver: Driver,
        status: Status,
        reason: Reason | None = None,
        detail: dict[str, Any] | None = None,
        *,
        outcome: bytes | None = None,
        wake_at: float | None = None,
    ) -> NoReturn:
        """Seals the execution and commits its status. With nothing in flight, the same commit gives up the run."""

        def record(tx: Transaction) -> Situation | None:
            runs.set_status(tx, self.lease.run_id, status, reason, detail, outcome=outcome, wake_at=wake_at)
            return self._release(tx, report=status is not Status.COMPLETED) if last else None

        with self.lock:
            self.unfinished.__enter__()
            self.sealed = True
            last = not self.in_flight.count or (self.closing and self.unfinished.count == 1)
        try:
            self.situation = await self.write(driver, record, f"the status {status}", progress=True)
            self.released = last
        finally:
            self.unfinished.__exit__()
            self.changed.notify()
            self.ended.notify()
        raise Sealed

    async def block(self, driver: Driver, reason: Reason, detail: dict[str, Any]) -> NoReturn:
        await self.halt(driver, Status.BLOCKED, reason, detail)

    async def land(self, driver: Driver) -> None:
        """Waits until every effect that has been sent has its outcome on record."""
        while True:
            seen = self.changed.version
            if not self.unfinished.count:
                return
            await driver.wait(self.changed, seen, TICK_SECONDS)

    async def leave(self, driver: Driver) -> None:
        """Gives up the run, after the seal."""
        await self.land(driver)
        if not self.released:
            try:
                self.situation = await self.lease.write(driver, self._release, "the release of the run")
            except (runs.Superseded, StoreError) as trouble:
                self.seal(trouble)

    def _release(self, tx: Transaction, *, report: bool = True) -> Situation | None:
        self.lease.release(tx)
        return situations.load(tx, self.engine.store, self.lease.run_id) if report else None


class Stillness:
    """Measures how long no call has been in flight and nothing has moved.

    It counts ticks and not time, so a process that was paused or starved does not find its run stalled on waking.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._moves = execution.moves
        self.seconds = 0.0

    async def tick(self, driver: Driver, seen: int, *, at_most: float = TICK_SECONDS, blind: bool = False) -> None:
        """Waits a moment. `blind` is for a caller that holds up the very loop on which other calls are in flight."""
        execution = self._execution
        await driver.wait(execution.changed, seen, min(at_most, TICK_SECONDS))
        execution.check()
        still = execution.moves == self._moves and (blind or not execution.in_flight.count)
        self.seconds = self.seconds + min(at_most, TICK_SECONDS) if still else 0.0
        self._moves = execution.moves
