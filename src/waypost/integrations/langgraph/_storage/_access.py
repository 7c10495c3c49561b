"""How the saver reads and writes the store. Inside a run, each write is subject to that run's epoch check."""

import threading
from typing import TYPE_CHECKING, TypeVar

from waypost._app.state import AppState
from waypost._errors import UsageError
from waypost._policy import fork_rules
from waypost._runtime.extension import (
    BLOCKING,
    Driver,
    Execution,
    Inside,
    Sealed,
    current_place,
    raise_pending_cancellation,
    shares_store,
)
from waypost._store.interface import Transaction, Work
from waypost._store.store import Store
from waypost.integrations.langgraph import _internals
from waypost.integrations.langgraph._tasks import refuse_calls_from_nodes

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig

T = TypeVar("T")

_LINGER_SECONDS = 0.001


class _SealedBeforeCommit(Exception):
    """Raised in place of Sealed inside a group commit, which other writers share."""


def attach_execution(config: "RunnableConfig", *, is_bare: bool) -> None:
    """Stores the current execution in the config of a graph that is starting.

    Under `invoke`, parallel tasks write from their futures' callbacks, where our context variables are not set. The
    config of each write is derived from this one, so the execution can be found there.
    """
    if (here := current_place()) and _internals.is_of_running_graph(config):
        config["configurable"][_internals.EXECUTION_KEY] = here.execution
        if is_bare:
            refuse_calls_from_nodes()


def fork_id(config: "RunnableConfig | None") -> str | None:
    """The id of the current run, if it is a fork."""
    here = current_place()
    execution = here.execution if here else (config or {}).get("configurable", {}).get(_internals.EXECUTION_KEY)
    return execution.run_id if execution and execution.fork else None


def _execution(home: AppState, config: "RunnableConfig | None") -> Execution | None:
    here = current_place()
    if isinstance(here, Inside) and here.loan:
        raise UsageError(f"WaypostSaver was used in {here.what}, which holds a transaction; run the graph outside it.")
    execution = here.execution if here else (config or {}).get("configurable", {}).get(_internals.EXECUTION_KEY)
    if execution and not shares_store(execution, home):
        raise UsageError(
            f"Run {execution.run_id} uses a WaypostSaver of the app {home.name}, which has another store; give the "
            "saver the workflow's own app."
        )
    return execution


async def _own_store(driver: Driver, home: AppState) -> Store:
    """The app's store. It is opened in a thread, because that can wait for a lock or a server."""
    return (home.engine() if home._engine else await driver.offload(home.engine)).store


async def read(driver: Driver, home: AppState, work: Work[T]) -> T:
    if execution := _execution(home, None):
        result = await execution.offload(driver, lambda: execution.store.read(work))
    else:
        result = await driver.offload(lambda: home.engine().store.read(work))
    if driver is not BLOCKING:
        raise_pending_cancellation()
    return result


async def write(driver: Driver, home: AppState, work: Work[object], config: "RunnableConfig | None" = None) -> None:
    if execution := _execution(home, config):
        await _write_in(execution, driver, work)
    else:
        fork_rules.refuse_stray("change a graph's thread")
        # Async writes use the group commit: a step's writes, its checkpoint and those of other graphs arrive together.
        await driver.commit(await _own_store(driver, home), work, alone=driver is BLOCKING)
    if driver is not BLOCKING:
        raise_pending_cancellation()


async def _write_in(execution: Execution, driver: Driver, work: Work[object]) -> None:
    def unless_sealed(tx: Transaction) -> None:
        if execution.sealed:  # it was sealed while this write waited for its commit
            raise _SealedBeforeCommit
        work(tx)

    execution.check_process()
    try:
        with execution.in_flight:
            await execution.write(driver, unless_sealed, "a graph's checkpoint")
    except _SealedBeforeCommit:
        raise Sealed from None


class _PendingWrite:
    def __init__(self, work: Work[object], place: object) -> None:
        self.work = work
        self.place = place
        self.committed = False
        self.settled = threading.Event()


class WriteBatcher:
    """Commits a task's writes together with the next checkpoint, which halves the commits of a graph step.

    Under `invoke`, the writes reach the saver in one thread just before the checkpoint does in another. So the writes
    wait a moment, and commit alone only if no checkpoint comes.
    """

    def __init__(self, home: AppState) -> None:
        self._home = home
        self._waiting: dict[_PendingWrite, bool] = {}
        """The thread that pops a write from here must commit it."""
        self.worth_waiting = True

    async def put_writes(self, driver: Driver, work: Work[object], config: "RunnableConfig", thread: str) -> None:
        if driver is BLOCKING and self.worth_waiting:
            pending = _PendingWrite(work, (thread, _execution(self._home, config)))
            self._waiting[pending] = True
            try:
                pending.settled.wait(_LINGER_SECONDS)
            finally:
                taken = not self._waiting.pop(pending, False)
            if taken and pending.settled.wait() and pending.committed:
                return
        await write(driver, self._home, work, config)

    async def put_checkpoint(self, driver: Driver, work: Work[object], config: "RunnableConfig", thread: str) -> None:
        place = thread, _execution(self._home, config)
        batch = [
            pending for pending in self._waiting.copy() if pending.place == place and self._waiting.pop(pending, False)
        ]

        def together(tx: Transaction) -> None:
            for pending in batch:
                pending.work(tx)
            work(tx)

        try:
            await write(driver, self._home, together, config)
            for pending in batch:
                pending.committed = True
        finally:
            for pending in batch:
                pending.settled.set()
