"""What a worker does for one app besides driving runs: listening for work, showing that it lives, and pruning."""

import contextlib
import logging
import threading
from collections.abc import Callable

from waypost._errors import StoreError, WaypostError
from waypost._runtime.dispatching import Dispatcher
from waypost._steering import pruning
from waypost._store import queues
from waypost._store.transaction import Transaction

_PRUNE_SECONDS = 3600
_CHORE_SECONDS = 60
_PARTING_SECONDS = 2

_log = logging.getLogger("waypost")


class Upkeep:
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
        """Threads, so that a tool which blocks the event loop does not make the worker look dead."""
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
            with contextlib.suppress(StoreError):  # the worker reports that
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
        while (retention := self._home.retention) and not stop.is_set():
            try:
                if pruned := pruning.prune(self._engine.store, retention, self._home.name, stop=stop.is_set):
                    _log.info("%s", pruned)
            except WaypostError as error:
                _log.warning("Pruning has to wait: %s", error)
            stop.wait(_PRUNE_SECONDS * (0.5 + self._engine.environment.random()))
