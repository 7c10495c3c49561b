"""Plays the part of workers, people and time for the runs in a sandbox.

A run is suspended and replayed where it would be in production. The clock jumps only when no run can do anything
else, and then only to the next moment at which one can, so that things happen in the order in which they really would.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from waypost._app.state import AppState
from waypost._errors import RunFailed, RunStopped, RunWaiting, UsageError
from waypost._journal.records import Call, Run
from waypost._journal.states import Kind, State, Status
from waypost._runtime import drivers
from waypost._runtime.declarations.base import Definition, WorkflowDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome, Signal
from waypost._runtime.execution import context
from waypost._runtime.execution.lobby import Wait
from waypost._runtime.runs.runner import Runner
from waypost._runtime.runs.worker import Dispatcher
from waypost._store.addresses import Address
from waypost._store.interface import Transaction
from waypost._store.store import Store
from waypost._store.tables import calls, queues, runs
from waypost.testing._clock import SkippingClock
from waypost.testing._sandbox import scripts
from waypost.testing._sandbox.scripts import Answer, Script
from waypost.testing._sandbox.stores import ScratchStores

_POLL_SECONDS = 0.002
_ALL = 2**31 - 1


class _Key(NamedTuple):
    store: object
    run_id: str


def _key(store: Store, run_id: str) -> _Key:
    return _Key(store.address.path or store, run_id)


class Schedule:
    """Implements `waypost._runtime.sandboxes.Sandbox`."""

    def __init__(self, max_waits: Callable[[], int], undo: contextlib.ExitStack) -> None:
        self.clock = SkippingClock()
        self.scripts: list[Script] = []
        self._stores = ScratchStores(self.clock, undo)
        self._max_waits = max_waits
        self._waits: Counter[_Key] = Counter()
        self._awaited: list[_Key] = []
        """The runs whose callers wait for them, and drive them."""
        self._stalled: list[_Key] = []
        """The runs that wait in one of their calls for another run."""
        self._direct: set[str] = set()
        self._numbers = itertools.count(1)
        self._horizon = math.inf
        self._thread = threading.current_thread()
        self._lock = threading.RLock()

    def adopt(self, home: AppState) -> None:
        self._stores.adopt(home)

    def address_for(self, address: Address) -> Address:
        return self._stores.address_for(address)

    def store_for(self, address: Address) -> Store:
        return self._stores.store_for(address)

    # What the runs are doing

    def _open_homes(self) -> list[tuple[AppState, Store]]:
        return [(home, store) for home in list(self._stores.homes) if (store := home.open_store())]

    def _driven(self) -> set[_Key]:
        engines = [home.engine() for home, _ in self._open_homes()]
        return {_key(engine.store, run_id) for engine in engines for run_id in engine._reserved.copy()}

    def _in_status(self, status: Status) -> Iterator[tuple[Store, Run]]:
        for store in {_key(store, ""): store for _, store in self._open_homes()}.values():
            found = store.read(functools.partial(_newest, status=status))
            yield from ((store, run) for run in reversed(found))

    def _answers(self, store: Store, run_id: str, numbers: Collection[int] | None = None) -> list[Answer]:
        if all(script.is_spent for script in self.scripts):
            return []
        waiting = [call for call in store.read(lambda tx: calls.open_in(tx, run_id)) if _takes_answer(call)]
        asking = [call for call in waiting if numbers is None or call.number in numbers]
        return list(scripts.answers(self.scripts, run_id, asking))

    def _moments(self) -> dict[_Key, float]:
        """For each waiting run, the next time at which the clock or a script will wake it."""
        moments = {}
        for store, run in self._in_status(Status.WAITING):
            due = [answer.script.due for answer in self._answers(store, run.id, run.detail.get("calls", ()))]
            if due := due + ([] if run.wake_at is None else [run.wake_at]):
                moments[_key(store, run.id)] = min(due)
        return moments

    def _ready(self) -> Iterator[tuple[WorkflowDefinition, _Key]]:
        """The queued runs that a worker would take, in its order."""
        for home, store in self._open_homes():
            workflows = Dispatcher(home, None).workflows
            by_name = {name: workflow for (name, _), workflow in workflows.items()}
            work = functools.partial(_queued, home=home, known=frozenset(workflows))
            for run in store.read(work) if workflows else ():
                yield by_name[run.workflow], _key(store, run.id)

    # Moving them on

    def _wake(self) -> None:
        """Gives the scripted answers that are due, and queues the runs whose deadlines have come."""
        for store, run in list(self._in_status(Status.WAITING)):
            if run.wake_at is not None and run.wake_at <= self.clock.now():
                store.write(functools.partial(queues.queue_due, app=run.app))
                continue
            for script, call in self._answers(store, run.id, run.detail.get("calls", ())):
                if script.due <= self.clock.now() and not script.is_spent:
                    script.answered.append(script.give(store, run.id, call))
                    if call.kind is Kind.MESSAGE:  # another wait on its topic can have one once this one is read
                        break

    def _count_wait(self, key: _Key) -> None:
        self._waits[key] += self._horizon == math.inf
        if self._waits[key] > self._max_waits():
            del self._waits[key]
            raise UsageError(
                f"Run {key.run_id} has waited {self._max_waits()} times, and may never end. Start it with .start(id, "
                "...) and move the clock with the sandbox's advance, or raise the sandbox's max_waits."
            )

    async def _move(self, driver: Driver, wanted: Callable[[_Key], bool], own: _Key | None = None) -> bool:
        """Does the next thing that can be done. Returns False if that can no longer wake any `wanted` run."""
        with self._lock:
            self._wake()
            queued = {_key(store, run.id) for store, run in self._in_status(Status.QUEUED) if not run.behind}
            if own in queued:
                return True
            busy = self._driven() - {*self._stalled}
            ready = next((each for each in self._ready() if each[1] not in {*self._awaited, *busy}), None)
            others = busy or queued & {*self._awaited} - {*self._stalled}
            if not ready and (not others or drivers.holds_up_a_loop(driver)):
                moments = self._moments()
                if not any(map(wanted, moments)) or min(moments.values()) > self._horizon:
                    return False
                self.clock.skip_to(min(moments.values()))
                return True
        if ready:
            self._count_wait(ready[1])
            await _drive(driver, ready[0], ready[1].run_id)
        else:
            await driver.wait(Signal(), 0, _POLL_SECONDS)
        return True

    async def finish(self, driver: Driver, store: Store, run_id: str, drive: Callable[[], Awaitable[Any]]) -> Any:
        key, here = _key(store, run_id), context.place.get()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_listed(self._awaited, key))
            if here:
                stack.enter_context(_listed(self._stalled, _key(here.execution.store, here.execution.run_id)))
            self._waits.pop(key, None)
            while True:
                try:
                    return await drive()
                except RunWaiting as waiting:
                    if not await self._until_woken(driver, store, key):
                        waiting.add_note(_UNSCRIPTED)
                        raise
                self._count_wait(key)

    async def _until_woken(self, driver: Driver, store: Store, key: _Key) -> bool:
        while run := store.read(lambda tx: runs.get(tx, key.run_id)):
            if run.status is not Status.WAITING and not run.behind:
                return True
            ahead = run.behind and store.read(functools.partial(queues.first_in_line, line=run.line or ""))
            wanted = {*self._awaited, *([_key(store, ahead.id)] if ahead else [])}
            if not await self._move(driver, wanted.__contains__, key):
                break
        return False

    async def play(self, driver: Driver, until: float = math.inf) -> None:
        """Drives every run for as long as one can go on before this time, and then moves the clock there."""
        if context.place.get() is None:  # a step that only wants to take time must not drive runs
            before, self._horizon = self._horizon, until
            self._waits.clear()
            try:
                while await self._move(driver, lambda _: True):
                    pass
            finally:
                self._horizon = before
        if until < math.inf:
            self.clock.skip_to(until)

    def can_end(self, store: Store, run_id: str, waits: Sequence[Wait]) -> bool:
        numbers = {wait.call for wait in waits if wait.call}
        return any(wait.until is not None for wait in waits) or bool(self._answers(store, run_id, numbers))

    def skip(self, store: Store, run_id: str, until: float) -> bool:
        key = _key(store, run_id)
        with self._lock:
            if self._driven() - {*self._stalled} - {key} or self._waits[key] >= self._max_waits():
                return False
            if any(not run.behind for _, run in self._in_status(Status.QUEUED)):
                return False
            own = [answer.script.due for answer in self._answers(store, run_id)]
            if min([self._horizon, *own, *self._moments().values()]) < until:
                return False
            self._count_wait(key)
            self.clock.skip_to(until)
            return True

    async def call(self, driver: Driver, called: Definition, body: Callable[[], Any]) -> Outcome:
        in_a_workflow = any(key.run_id not in self._direct for key in self._driven())
        if in_a_workflow and threading.current_thread() is not self._thread:
            raise context.outside_any_run(called)  # a thread pool has lost its run, as it would in production
        errors: list[Exception] = []

        def blocking() -> Any:
            try:
                return list(body()) if called.streams else body()
            except Exception as error:
                errors.append(error)
                raise

        async def asynchronous() -> Any:
            try:
                return [chunk async for chunk in body()] if called.streams else await body()
            except Exception as error:
                errors.append(error)
                raise

        workflow = WorkflowDefinition(called.home, asynchronous if called.is_async else blocking, name=called.name)
        self._direct.add(run_id := f"{workflow.id_prefix}-{next(self._numbers)}")
        try:
            return Outcome(await Runner(driver, workflow, run_id, {}).run())
        except RunFailed as failed:
            return Outcome(error=errors[-1] if errors else failed)


_UNSCRIPTED = (
    "The test has scripted nothing that ends this wait. Call the sandbox's approve(effect), deny(effect) or "
    "send(topic, value) first."
)


async def _drive(driver: Driver, workflow: WorkflowDefinition, run_id: str) -> None:
    """Drives a run that no caller waits for. As under a worker, how it ends is only recorded."""
    with context.PlaceSwitch(None), contextlib.suppress(RunStopped):
        work = Runner(ASYNC if workflow.is_async else BLOCKING, workflow, run_id, None).run_until_stopped
        if not workflow.is_async:
            await driver.offload(lambda: BLOCKING.run(work()))
        else:
            (await drivers.invoke(driver, work, is_async=True, timeout=None)).unwrap()


@contextlib.contextmanager
def _listed(keys: list[_Key], key: _Key) -> Iterator[None]:
    keys.append(key)
    try:
        yield
    finally:
        keys.remove(key)


def _takes_answer(call: Call) -> bool:
    return call.state is State.AWAITING_APPROVAL or (call.kind is Kind.MESSAGE and call.state is State.WAITING)


def _newest(tx: Transaction, status: Status) -> list[Run]:
    return runs.newest(tx, status, _ALL)


def _queued(tx: Transaction, home: AppState, known: frozenset[tuple[str, str]]) -> list[Run]:
    found = [run for queue in home.queues for run in queues.ready(tx, home.name, known, queue, _ALL)]
    return sorted(found, key=lambda run: (-run.priority, run.created_at))
