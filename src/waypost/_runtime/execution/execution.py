"""`Execution`: the state of one pass through a run, its writes to the store, and the ways in which it ends."""

import contextlib
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

from waypost._errors import StoreError, UsageError
from waypost._journal.explanation import Situation
from waypost._journal.records import Call, failures_of
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Interrupt, Reason, State, Status
from waypost._runtime.declarations.base import WorkflowDefinition
from waypost._runtime.declarations.effect import EffectDefinition, effect_named
from waypost._runtime.declarations.observers import RunInfo
from waypost._runtime.drivers import Driver, Sealed, Signal, Turnstile, holds_up_a_loop, is_fatal
from waypost._runtime.execution import force_stop
from waypost._runtime.execution.lobby import Lobby
from waypost._runtime.leases import Lease
from waypost._store.interface import Transaction, Work
from waypost._store.queries import reports
from waypost._store.tables import calls, queues, runs
from waypost._store.tables.once_names import Name

T = TypeVar("T")

TICK_SECONDS = 0.05

_REMEMBERED_ERRORS = 1000
_REMEMBERED_RESULTS = 16
_FRESH_SECONDS = 0.002
_POLLS_PER_SECOND = 4000


class OpenSaga(Protocol):
    """What an execution needs of a saga. `effects/sagas.py` implements it."""

    id: str
    stale: bool
    shut: bool
    calls: dict[int, Call]

    def is_due(self, lanes: tuple[object, ...]) -> bool: ...
    async def undo(self, driver: Driver) -> None: ...


@dataclass(slots=True)
class Sagas:
    """What one execution knows of its sagas and their undos."""

    open: list[OpenSaga] = field(default_factory=list)
    """The sagas that have neither ended without an error nor been undone."""
    overdue: list[OpenSaga] = field(default_factory=list)
    """The sagas that have failed, and whose undoing is postponed until the next call."""
    undoing: set[int] = field(default_factory=set)
    """The numbers of the effects that are being undone now."""
    undone: set[int] = field(default_factory=set)
    """The numbers of the effects whose undo this execution has sent or replayed."""
    errors: deque[tuple[BaseException, dict[int, Call]]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_ERRORS)
    )
    """Each error that has left a saga, with that saga's effects by number."""


class Gauge:
    """A context manager that counts the blocks inside it. Entering it raises `Sealed` once the execution is sealed."""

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
    """One pass through a run's workflow function, by the process that holds the run's lease.

    All the run's callers share it, and `lock` guards what their threads change. It ends by being *sealed*. `end`,
    `halt` and `block` seal it and commit a new status for the run. `stop` seals it without one, after an interruption
    or a store error. From then on calls raise `Sealed`, which unwinds the workflow's code.
    """

    def __init__(self, workflow: WorkflowDefinition, lease: Lease, recorded: list[Call]) -> None:
        self.workflow = workflow
        self.home = workflow.home
        self.lease = lease
        self.run_id = lease.run_id
        self.fork = lease.fork
        self.alias = lease.fork.alias if lease.fork else lease.run_id
        """The id that the run's code sees, and that its conversations' keys derive from. A fork has its origin's."""
        self.engine = lease.engine
        self.store = lease.engine.store
        self.environment = lease.engine.environment
        self.watcher = None if self.environment.is_dry_run else workflow.home.watcher()
        self.replay = Replay(recorded)
        self.lock = threading.RLock()
        self.changed = Signal()
        """Notified when a waiting caller should check its condition again."""
        self.ended = Signal()
        self.turnstile = Turnstile()

        self.may_have_open_calls = bool(recorded)
        """False while all the run's records are of steps that ended at their first try, so that none needs closing."""
        self.turned_at = 0.0
        """When a step last yielded to the event loop."""
        self.moves = 0
        """Rises whenever a caller makes progress, so that a waiting caller can tell whether the execution is idle."""
        self.in_flight = Gauge(self)
        """Counts the calls for which user code or a commit is running."""
        self.unfinished = Gauge(self)
        """Counts the effects between their intent and their outcome, and any write of the run's status.

        The lease is not released until this is zero.
        """
        self.held_back = Gauge(self)
        """Counts the calls that are waiting for recorded ones to be claimed."""
        self.parked = Lobby()
        self.sagas = Sagas()

        self.closing = False
        """Set when the workflow function has returned or raised, after which no new effect starts."""
        self.host: object = None
        """The thread or task in which a `def` workflow runs."""
        self.cancelling = False
        """Set when this execution is carrying out a cancel."""
        self.winding_back = False
        """Set while effects are undone for a cancel or a rewind, with no workflow code running."""
        self.has_started_runs = False
        """Set once the run's code has started or driven another run, which leaves no record."""
        self.raced = False
        """Set by the first race. Its losers may still be running when the workflow returns, which needs no warning."""
        self.sealed = False
        self.trouble: BaseException | None = None
        """What sealed the execution, if not a new status: an interruption, a store error or the loss of the lease."""
        self.interrupted: Callable[[], bool] = bool
        """Whether the task that awaits this run has been cancelled."""
        self.released = False
        """Whether the commit of the run's status also released the lease."""
        self.situation: Situation | None = None

        self.unsaved: deque[Work[object]] = deque()
        """Writes queued by `write_later`, such as the record of `now()`. The next commit makes them first."""
        self.errors: deque[tuple[BaseException, int]] = deque(maxlen=_REMEMBERED_ERRORS)
        """Recent errors that calls have raised into workflow code, each with its call's number."""
        self.results: deque[tuple[int, bytes]] = deque(maxlen=_REMEMBERED_RESULTS)
        """The latest results of steps, with their numbers.

        A conversation can refer to one instead of storing a copy.
        """
        self.effects: dict[tuple[str, str], EffectDefinition] = {}
        """The effects that this execution has called, by app and name."""
        self.refusals = force_stop.Refusals()

    def watched(self) -> contextlib.AbstractContextManager[object]:
        """The span of this execution in a trace, if the app has any."""
        if not self.watcher:
            return contextlib.nullcontext()
        lease = self.lease
        run = RunInfo(self.run_id, self.workflow.name, lease.created_at, lease.epoch, lease.is_first)
        return self.watcher.execution(run, self._ending)

    def _ending(self) -> tuple[Status, Reason | None]:
        if self.situation:
            return self.situation.run.status, self.situation.run.reason
        return Status.COMPLETED if self.released else Status.RUNNING, None

    def check(self) -> None:
        """Raises `Sealed` if the execution is over."""
        if self.sealed or self.interrupted():
            raise Sealed

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether a person has asked for a pause or a cancel, which only the run's next execution can carry out."""
        return self.lease.interrupt is Interrupt.PAUSE or (self.lease.interrupt is not None and not self.cancelling)

    @property
    def is_ending(self) -> bool:
        """Whether the workflow has returned or the execution is being stopped, so that no new effect will start."""
        return self.sealed or self.closing or self.interrupted()

    def check_process(self) -> None:
        if os.getpid() != self.engine.pid:
            raise UsageError(f"A forked process cannot make calls in run {self.run_id}; fork inside a step instead.")

    def seal(self, trouble: BaseException) -> None:
        """Seals the execution without waking anyone. It takes no lock, because a signal handler calls it."""
        if self.trouble is None or not (isinstance(trouble, Exception) or is_fatal(self.trouble)):
            self.trouble = trouble
        self.sealed = True

    def stop(self, trouble: BaseException) -> None:
        """Seals the execution and wakes its waiting callers. The run's status stays as it is."""
        self.seal(trouble)
        self.changed.notify()
        self.ended.notify()

    @property
    def poll_seconds(self) -> float:
        """The longest wait for `changed`. It grows with the number of waiters, so that they do not swamp the loop."""
        return max(TICK_SECONDS, len(self.changed.listeners) / _POLLS_PER_SECOND)

    def effect_of(self, call: Call) -> EffectDefinition | None:
        name = Name(call.ledger.app, call.name)
        return self.effects.get(name) or effect_named(self.home, name)

    def calls_behind(self, error: BaseException | None) -> dict[int, bool]:
        """The numbers of the calls whose errors led to `error`.

        Each maps to True if its error is `error` itself, a member of its group or its `__cause__`, and to False if that
        error was only being handled when `error` was raised.
        """
        numbers: defaultdict[int, list[int]] = defaultdict(list)
        for raised, number in self.errors.copy() if error else ():
            numbers[id(raised)].append(number)
        seen: set[int] = set()

        def walk(error: BaseException | None, stated: bool) -> Iterator[tuple[int, bool]]:
            if error is None or id(error) in seen:
                return
            seen.add(id(error))
            if id(error) in numbers:
                yield from ((number, stated) for number in numbers[id(error)])
                return
            for cause in (*getattr(error, "exceptions", ()), error.__cause__):
                yield from walk(cause, stated)
            yield from walk(error.__context__, False)

        return dict(walk(error, True))

    def class_of(self, error: BaseException | None) -> str | None:
        """The recorded `ErrorClass` of a step's error. Classifying a replayed error again might give another class."""
        numbers = [number for raised, number in self.errors.copy() if raised is error]
        call = self.read(lambda tx: calls.get(tx, self.run_id, max(numbers))) if numbers else None
        return failures[-1].error_class if call and (failures := failures_of(call)) else None

    def read(self, work: Work[T]) -> T:
        """Reads from the store. A store error seals the execution."""
        try:
            return self.store.read(work, snapshot=False)
        except StoreError as trouble:
            self.stop(trouble)
            raise Sealed from None

    async def offload(self, driver: Driver, work: Callable[[], T]) -> T:
        """Runs slow work on the store without blocking an event loop. A store error seals the execution."""
        try:
            return await driver.offload(work)
        except (runs.Superseded, StoreError) as trouble:
            self.stop(trouble)
            raise Sealed from None

    async def write(self, driver: Driver, work: Work[T], subject: str, *, progress: bool = False) -> T:
        """Commits `work`, after any queued writes.

        A store error or a lost lease seals the execution. Workflow code must not mistake either for the failure of a
        call, because it might then try another way.
        """
        earlier: list[Work[object]] = []
        self.may_have_open_calls |= not self.sealed

        def with_unsaved(tx: Transaction) -> T:
            while self.unsaved:
                earlier.append(self.unsaved.popleft())
            for unsaved in earlier:
                unsaved(tx)
            return work(tx)

        try:
            alone = self.in_flight.count < 2
            return await self.lease.write(driver, with_unsaved, subject, progress=progress, alone=alone)
        except (runs.Superseded, StoreError) as trouble:
            self.stop(trouble)
            raise Sealed from None
        except Exception:  # raised by `work`, and the queued writes were rolled back with it
            self.unsaved.extendleft(reversed(earlier))
            raise

    def write_later(self, work: Work[object]) -> None:
        """Queues `work` to run at the start of the run's next commit. It never waits."""
        self.unsaved.append(work)

    def new_call(self, request: Request, state: State) -> Call:
        """The record of a call that is being made now, with the run's next number. It is not saved yet."""
        return request.call(self.lease.next_number(), state, self.environment.now())

    def amend_later(self, number: int, event: Callable[[Call], Call]) -> None:
        """Queues a change to a stored effect for the next commit. `event` is a function of `_journal/ledger.py`."""
        self.write_later(lambda tx: calls.amend(tx, self.run_id, number, event))

    async def append(self, driver: Driver, call: Call, subject: str) -> None:
        """Commits the record of a step, by a faster path if no other write is queued."""
        if self.unsaved:
            return await self.write(driver, lambda tx: calls.insert(tx, self.run_id, call), subject, progress=True)
        try:
            await self.lease.append(driver, call, subject, alone=self.in_flight.count < 2)
        except (runs.Superseded, StoreError) as trouble:
            self.stop(trouble)
            raise Sealed from None

    async def save(self, driver: Driver, call: Call, subject: str, *, new: bool, also: Work[object] = bool) -> None:
        """Commits the record of any call but an effect, with `also` in the same transaction."""

        def work(tx: Transaction) -> None:
            (calls.insert if new else calls.update)(tx, self.run_id, call)
            also(tx)

        with self.in_flight:
            await self.write(driver, work, subject, progress=call.position is not None)

    async def stop_if_asked(self, driver: Driver, *, parked: bool = False) -> None:
        """Puts the run back in the queue if a person has paused or cancelled it, or if its worker is stopping.

        Whoever acquires the run next carries out the pause or the cancel.
        """
        lease, now = self.lease, self.environment.now()
        if parked and abs(now - self.engine.listened_at) > TICK_SECONDS / 2:
            self.read(self.engine.listen)
        elif not parked and now - lease.heard_at > _FRESH_SECONDS:
            lease.interrupt, lease.heard_at = self.read(lambda tx: runs.interrupt_of(tx, self.run_id)), now
        if (lease.interrupt and self.is_asked_to_stop) or (lease.yielding and not (self.closing or self.winding_back)):
            while not lease.interrupt and self.in_flight.count and not holds_up_a_loop(driver):
                await IdleTimer(self).tick(driver, self.changed.version)  # let the calls in flight finish
            await self.halt(driver, Status.QUEUED)

    async def end(self, driver: Driver, set_status: Work[object], status: Status) -> NoReturn:
        """Seals the execution, commits its new status, and raises `Sealed`.

        If no call is in flight, the same commit releases the lease. Otherwise `leave` does that later.
        """

        def record(tx: Transaction) -> Situation | None:
            set_status(tx)
            if self.lease.interrupt is Interrupt.CANCEL and not self.cancelling and status is not Status.COMPLETED:
                runs.set_status(tx, self.run_id, Status.QUEUED)  # no worker would pick up a blocked or failed run
            queues.leave_line_if_ended(tx, self.run_id, self.lease.line)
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

    async def halt(
        self, driver: Driver, status: Status, reason: Reason | None = None, detail: dict[str, Any] | None = None
    ) -> NoReturn:
        await self.end(driver, lambda tx: runs.set_status(tx, self.run_id, status, reason, detail), status)

    async def block(self, driver: Driver, reason: Reason, detail: dict[str, Any]) -> NoReturn:
        await self.halt(driver, Status.BLOCKED, reason, detail)

    async def land(self, driver: Driver, gauge: Gauge | None = None) -> None:
        """Waits until every effect that has been sent has its outcome recorded, or only those that `gauge` counts."""
        while True:
            seen = self.changed.version
            if not (gauge or self.unfinished).count:
                return
            await driver.wait(self.changed, seen, TICK_SECONDS)

    async def leave(self, driver: Driver) -> None:
        """Releases the lease of a sealed execution, once the effects that are being sent have their outcomes."""
        await self.land(driver)
        if not self.released:
            try:
                self.situation = await self.lease.write(driver, self._release, "the release of the run")
            except (runs.Superseded, StoreError) as trouble:
                self.seal(trouble)

    def _release(self, tx: Transaction, *, report: bool = True) -> Situation | None:
        if is_fatal(self.trouble) and (run := runs.get(tx, self.run_id)):
            runs.set_crashes(tx, run, run.crashes + 1)  # otherwise a worker would retry it for ever
        if not report:  # it has completed, so nothing is being sent
            runs.release(tx, self.run_id)
            return None
        self.lease.release(tx)
        return reports.load(tx, self.store, self.run_id)


class IdleTimer:
    """Measures how long an execution has been idle: no call was in flight, and no caller made progress.

    It adds up ticks instead of reading the clock, so that a process which was paused or starved of CPU does not wake to
    conclude that its run has stalled.
    """

    def __init__(self, execution: Execution, signal: Signal | None = None) -> None:
        """A tick ends early when `signal` is notified, which by default is the execution's `changed`."""
        self._execution = execution
        self._signal = signal
        self._moves = execution.moves
        self.seconds = 0.0

    @property
    def is_current(self) -> bool:
        """Whether nothing has moved since the last tick."""
        return self._moves == self._execution.moves

    async def tick(self, driver: Driver, seen: int, at_most: float = TICK_SECONDS) -> None:
        """Waits for one tick, and then adds it to `seconds`, or resets that if anything has moved."""
        execution, seconds = self._execution, min(at_most, TICK_SECONDS)
        signal, pause = self._signal or execution.changed, seconds
        if not self._signal and execution.poll_seconds > TICK_SECONDS:
            pause = execution.poll_seconds
        await driver.wait(signal, seen, pause)
        # Add at most a tenth of the patience, so that one long pause does not count as a stall.
        if signal.version == seen:
            seconds = max(seconds, min(pause, execution.engine.patience_seconds / 10))
        execution.check()
        still = execution.moves == self._moves and (not execution.in_flight.count or holds_up_a_loop(driver))
        self.seconds = self.seconds + seconds if still else 0.0
        self._moves = execution.moves
