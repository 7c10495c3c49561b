"""A worker: finds the runs of some apps that are queued, due or orphaned, acquires them and drives them.

`Worker` is the main loop. For each app it has a `Dispatcher`, which picks and acquires runs, and an `Upkeep`, which
does background work in threads.

An *orphan* is a run that is marked as running but has no live owner. An orphan whose owners keep dying is a *suspect*,
because it may be what kills them. A worker drives a suspect alone, so that its next crash takes no other run with it.
"""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from waypost._errors import RunStopped, StoreError, WaypostError
from waypost._journal import report
from waypost._journal.explanation import Situation
from waypost._journal.records import Run
from waypost._operations import retention
from waypost._runtime.declarations.base import DeclaringApp, WorkflowDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Outcome, note_own_task, raise_pending_cancellation
from waypost._runtime.leases import Lease
from waypost._runtime.runs import acquire
from waypost._runtime.runs.acquire import AcquiredRun
from waypost._runtime.runs.runner import Runner
from waypost._store.interface import Transaction
from waypost._store.tables import queues

ISOLATION_SECONDS = 30

_SUSPECT_FROM_CRASHES = 3
_VACATING_SECONDS = 5
"""How long a busy worker takes no new run, in the hope that some worker becomes idle and takes a suspect."""
_TIMER_SECONDS = 0.1
_PATROL_SECONDS = 0.5
_MOST_AT_ONCE = 100
_POLL_SECONDS = 0.1
_REST_SECONDS = 1
_PRUNE_SECONDS = 3600
_CHORE_SECONDS = 60
_PARTING_SECONDS = 2

_log = logging.getLogger("waypost")


class Worker:
    """Drives up to `concurrency` runs at once: each `async def` workflow in a task, and each `def` in a thread."""

    def __init__(
        self,
        homes: Sequence[DeclaringApp],
        concurrency: int,
        queues: Collection[str] | None = None,
        grace_seconds: float = 0,
    ) -> None:
        self._dispatchers = [Dispatcher(home, queues) for home in homes]
        self._concurrency = concurrency
        self._grace_seconds = grace_seconds
        self._driving: dict[asyncio.Task[None], Lease] = {}
        self._isolated: tuple[Lease, float] | None = None
        self._woken = asyncio.Event()
        self._stopping = False
        self._trouble: str | None = None

    def stop(self) -> None:
        """Stops taking runs. Each current run goes back to the queue at its next call."""
        self._stopping = True
        self._woken.set()

    async def work(self, *, drain: bool) -> None:
        """Works until it is stopped or cancelled, or with `drain` until no run is ready.

        Any run that it leaves unfinished can be resumed.
        """
        note_own_task()
        upkeeps = [Upkeep(dispatcher, self._concurrency) for dispatcher in self._dispatchers]
        try:
            with self._watching(upkeeps, drain):
                while not self._stopping:
                    self._woken.clear()
                    last_look = drain and not self._driving
                    if await self._start_ready(thorough=last_look):
                        await asyncio.sleep(0)
                    elif last_look and self._trouble:
                        raise StoreError(self._trouble)
                    elif last_look:
                        break
                    else:
                        await self._rest(_POLL_SECONDS if self._trouble is None else _REST_SECONDS)
                await self._hand_back()
        finally:
            await _to_the_end(self._wind_up(upkeeps))

    async def _wind_up(self, upkeeps: "list[Upkeep]") -> None:
        await asyncio.sleep(0)  # a task that is cancelled before it starts would not release its run
        for task in self._driving:
            task.cancel()
        if self._driving:
            await asyncio.wait(self._driving)
        for upkeep in upkeeps:
            await ASYNC.offload(upkeep.finish)

    @contextlib.contextmanager
    def _watching(self, upkeeps: "list[Upkeep]", drain: bool) -> Iterator[None]:
        loop, stop = asyncio.get_running_loop(), threading.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._woken.set)

        for upkeep in upkeeps:
            upkeep.start(wake, stop, pruning=not drain)
        try:
            yield
        finally:
            stop.set()

    async def _rest(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()

    async def _hand_back(self) -> None:
        for lease in self._driving.values():
            lease.yielding = True
        if self._driving:
            _log.info("Stopping: %s runs finish their present calls.", len(self._driving))
            await asyncio.wait(self._driving, timeout=self._grace_seconds)

    def _room(self) -> int:
        """How many more runs to take. None are taken beside a suspect until it has made progress."""
        if self._isolated:
            lease, until = self._isolated
            if lease in self._driving.values() and not lease.progressed and time.monotonic() < until:
                return 0
        return self._concurrency - len(self._driving)

    async def _start_ready(self, *, thorough: bool) -> bool:
        started, trouble = False, None
        self._dispatchers.append(self._dispatchers.pop(0))  # so that no app always comes first
        for dispatcher in [each for each in self._dispatchers if each.wants_solitude] or self._dispatchers:
            try:
                room = self._room()
                for taken in await dispatcher.take(room, idle=not self._driving, thorough=thorough) if room else ():
                    self._start(dispatcher.home, taken)
                    started = True
            except StoreError as error:
                trouble = str(error)
            raise_pending_cancellation()
        if trouble != self._trouble:
            _log.warning("%s", f"{trouble} The worker keeps trying." if trouble else "The store is back.")
        self._trouble = trouble
        return started

    def _start(self, home: DeclaringApp, taken: "Taken") -> None:
        engine = home.engine()
        if not isinstance(taken.acquired, AcquiredRun):
            engine.unreserve(taken.run.id)
            _log.info("%s", report.alert(taken.acquired).partition("\n")[0])
            return
        engine.keep(lease := taken.acquired.lease)
        task = asyncio.create_task(self._drive(taken.acquired))
        self._driving[task] = lease
        if taken.isolated:
            self._isolated = lease, time.monotonic() + ISOLATION_SECONDS
        task.add_done_callback(self._end)

    def _end(self, task: "asyncio.Task[None]") -> None:
        lease = self._driving.pop(task)
        lease.engine.unreserve(lease.run_id)
        self._woken.set()

    async def _drive(self, acquired: AcquiredRun) -> None:
        run_id, is_async = acquired.lease.run_id, acquired.workflow.is_async
        note_own_task()
        try:
            runner = Runner(ASYNC if is_async else BLOCKING, acquired.workflow, run_id, None)
            if await (runner.drive(acquired) if is_async else _in_thread(runner, acquired)):
                _log.info("Run %s (%s) completed.", run_id, acquired.workflow.name)
        except RunStopped as stopped:
            _log.info("%s", str(stopped).partition("\n")[0])
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            _log.warning("Run %s was interrupted: %r", run_id, error)
            await asyncio.sleep(_REST_SECONDS)


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` to its end and only then raises any cancellation, because an effect may be in flight."""
    task, cancelled = asyncio.create_task(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError


async def _in_thread(runner: Runner, acquired: AcquiredRun) -> object:
    """Drives a `def` workflow in a new thread.

    Cancelling this stops the run at its next call, and waits only for an effect that is being sent.
    """
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Outcome] = loop.create_future()

    def drive() -> None:
        try:
            outcome = Outcome(BLOCKING.run(runner.drive(acquired)))
        except BaseException as error:
            outcome = Outcome(error=error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set_result, outcome)

    threading.Thread(target=drive, name=f"waypost-{acquired.lease.run_id}", daemon=True).start()
    try:
        return (await asyncio.shield(ended)).unwrap()
    except asyncio.CancelledError:
        if execution := runner.interrupt():
            await execution.leave(ASYNC.firm())
        raise


@dataclass
class Taken:
    run: Run
    acquired: AcquiredRun | Situation
    """A `Situation` if the run turned out to be paused or had to be blocked."""
    isolated: bool = False


class Dispatcher:
    """Picks and acquires the runs of one app, within the limits of its queues."""

    def __init__(self, home: DeclaringApp, wanted: Collection[str] | None) -> None:
        self.home = home
        self.queues = [queue for queue in sorted(home.queues) if wanted is None or queue in wanted]
        # A worker cannot supply a required argument that is not recorded.
        self.workflows = {key: w for key, w in drivable(home).items() if not w.unrecorded & set(w.signature.required)}
        self.wants_solitude = False
        """Whether a suspect is waiting for a worker that has no other run."""
        self._known = frozenset(self.workflows)
        self._by_name = {name: workflow for (name, _), workflow in self.workflows.items()}
        self._timed_at = self._patrolled_at = float("-inf")
        self._suspected_since: dict[str, float] = {}

    async def take(self, room: int, *, idle: bool, thorough: bool) -> list[Taken]:
        """Acquires up to `room` runs. Each is reserved, and the caller must call `engine.unreserve` for it.

        `idle` says that the worker has no run. `thorough` looks for due timers and orphans even if it did so just now.
        """
        if not (self.workflows and self.queues):
            return []
        engine, now = self.home.engine(), time.monotonic()
        timers = thorough or now > self._timed_at + _TIMER_SECONDS
        orphans = thorough or self.wants_solitude or now > self._patrolled_at + _PATROL_SECONDS
        self._timed_at, self._patrolled_at = now if timers else self._timed_at, now if orphans else self._patrolled_at
        reserved: set[str] = set()
        work = functools.partial(self._take, min(room, _MOST_AT_ONCE), idle, timers, orphans, reserved)
        taken: list[Taken] = []
        try:
            taken = await ASYNC.commit(engine.store, work, alone=False)
        finally:
            for run_id in reserved - {each.run.id for each in taken}:
                engine.unreserve(run_id)
        return taken

    def _take(
        self, room: int, idle: bool, timers: bool, orphans: bool, reserved: set[str], tx: Transaction
    ) -> list[Taken]:
        engine, app = self.home.engine(), self.home.name
        if timers:
            queues.queue_due(tx, app)
        found = self._orphans(tx, reserved) if orphans else []
        limits = {queue: limit for queue in self.queues if (limit := self.home.queues[queue])}
        occupants = {queue: queues.occupants(tx, app, queue) for queue in limits}

        def has_place(run: Run) -> bool:
            taken = occupants.get(run.queue, ())
            return run.queue not in limits or run.id in taken or len(taken) < limits[run.queue]

        suspects = self._suspects([run for run in found if has_place(run)], idle) if orphans else []
        self.wants_solitude = bool(suspects)
        if suspects:
            found, room = suspects, int(idle)
        else:
            places = {queue: min(room, limits[queue] - len(occupants[queue])) for queue in limits}
            ready = [
                run
                for queue in self.queues
                if places.get(queue, room) > 0
                for run in queues.ready(tx, app, self._known, queue, places.get(queue, room))
            ]
            found += sorted(ready, key=lambda run: (-run.priority, run.created_at))
        taken: list[Taken] = []
        for seen in found:
            if len(taken) == room or not has_place(seen) or not (seen.id in reserved or engine.try_reserve(seen.id)):
                continue
            reserved.add(seen.id)
            run = queues.lock_if_unchanged(tx, seen) if seen.status == "running" else seen
            if run is None or engine.is_taken(run, tx.now):
                continue
            if acquired := self._acquire(tx, run):
                taken.append(Taken(run, acquired, bool(suspects)))
                occupants.get(run.queue, set()).add(run.id)
        return taken

    def _acquire(self, tx: Transaction, run: Run) -> AcquiredRun | Situation | None:
        engine = self.home.engine()
        try:
            return acquire.existing_run(tx, engine, self._by_name[run.workflow], run)
        except Exception as error:
            if engine.store.database.is_own(error):
                raise
            _log.warning("Run %s cannot be acquired, and is blocked: %r", run.id, error)
            queues.put_aside(tx, run.id, f"its records cannot be read ({self.home.codec.describe(error)})")
            return None

    def _orphans(self, tx: Transaction, reserved: set[str]) -> list[Run]:
        engine = self.home.engine()
        found = queues.unattended(tx, self.home.name, self._known, engine.site)
        free = [run for run in found if run.id in reserved or not engine.is_reserved(run.id)]
        return [run for run in free if run.queue in self.queues and not engine.is_taken(run, tx.now)]

    def _suspects(self, orphans: list[Run], idle: bool) -> list[Run]:
        """The orphans that should be driven alone.

        One that has waited too long for an idle worker is treated as usual.
        """
        now, suspects = time.monotonic(), [run for run in orphans if run.owner and run.crashes >= _SUSPECT_FROM_CRASHES]
        known = {} if idle else self._suspected_since
        self._suspected_since = {run.id: known.get(run.id, now) for run in suspects}
        return [run for run in suspects if now < self._suspected_since[run.id] + _VACATING_SECONDS]


def drivable(home: DeclaringApp) -> dict[tuple[str, str], WorkflowDefinition]:
    """The app's workflows by name, former name and version, with the one-call workflows of standalone effects."""
    declared = [getattr(definition, "alone", definition) for definition in list(home.definitions.values())]
    workflows = [found for found in declared if isinstance(found, WorkflowDefinition)]
    return {(name, found.version): found for found in workflows for name in found.names}


class Upkeep:
    """A worker's background work for one app: its heartbeat, watching for new runs, pruning and the app's chores."""

    def __init__(self, dispatcher: Dispatcher, concurrency: int) -> None:
        self._home = dispatcher.home
        self._engine = engine = dispatcher.home.engine()
        self._id = engine.environment.token()[:12]
        self._about = {
            "id": self._id,
            "owner": engine.owner,
            "app": dispatcher.home.name,
            "queues": dispatcher.queues,
            "workflows": list(dispatcher.workflows),
            "concurrency": concurrency,
            "started_at": engine.environment.now(),
        }
        self._threads: list[threading.Thread] = []

    def start(self, wake: Callable[[], None], stop: threading.Event, *, pruning: bool) -> None:
        """Starts a thread for each job, so that a tool which blocks the loop does not make the worker look dead."""
        chores = [lambda: self._announce(stop), lambda: self._engine.store.database.watch(wake, stop)]
        chores += [lambda: self._prune(stop)] * (pruning and self._home.retention is not None)
        chores += [lambda: self._tend(stop)] * bool(self._home.chores)
        self._threads = [threading.Thread(target=chore, name="waypost-upkeep", daemon=True) for chore in chores]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        for thread in self._threads:
            thread.join(_PARTING_SECONDS)

    def _announce(self, stop: threading.Event) -> None:
        store, lease_seconds = self._engine.store, self._engine.lease_seconds

        def announce(tx: Transaction) -> None:
            queues.announce(tx, self._id, tx.now + lease_seconds, self._about)

        while not stop.is_set():
            with contextlib.suppress(StoreError):  # the main loop reports store errors
                store.write(announce, alone=False)
            stop.wait(lease_seconds / 3)
        with contextlib.suppress(StoreError):
            store.write(lambda tx: queues.withdraw(tx, self._id), alone=False)

    def _tend(self, stop: threading.Event) -> None:
        while not stop.is_set():
            for name, chore in list(self._home.chores.items()):
                try:
                    chore()
                except WaypostError as error:
                    _log.warning("The upkeep of %s has to wait: %s", name, error)
            stop.wait(_CHORE_SECONDS * (0.5 + self._engine.environment.random()))

    def _prune(self, stop: threading.Event) -> None:
        while (policy := self._home.retention) and not stop.is_set():
            try:
                if pruned := retention.prune(self._engine.store, policy, self._home.name, stop=stop.is_set):
                    _log.info("%s", pruned)
            except WaypostError as error:
                _log.warning("Pruning has to wait: %s", error)
            stop.wait(_PRUNE_SECONDS * (0.5 + self._engine.environment.random()))
