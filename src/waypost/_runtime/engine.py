"""One process's presence in a store: its name as an owner, and the leases that it keeps alive."""

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import TypeVar

from waypost._errors import StoreError
from waypost._journal.checkpoints import Span
from waypost._journal.records import Run
from waypost._runtime.drivers import Driver
from waypost._runtime.environment import Environment
from waypost._store import calls, checkpoints, runs
from waypost._store.store import Store
from waypost._store.transaction import Transaction, Work

T = TypeVar("T")

_log = logging.getLogger("waypost")


class Engine:
    def __init__(self, store: Store, environment: Environment, lease_seconds: float, patience_seconds: float) -> None:
        self.store = store
        self.environment = environment
        self.lease_seconds = lease_seconds
        self.patience_seconds = patience_seconds
        self.stragglers: dict[tuple[str, float], Callable[[], bool]] = {}
        """Attempts that ran out of time here, by key and time of sending, and whether each is still going."""
        self.files_lost = False
        """The file of a large value was missing, so none is taken to exist because a row names it."""
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._owner: str | None = None
        self._reserved: dict[str, Lease | None] = {}
        self._beating = False
        self._closed = threading.Event()

    @property
    def owner(self) -> str:
        with self._lock:
            self._owner = self._owner or self.store.presence.enter(self.environment.token()[:16])
            return self._owner

    def is_taken(self, run: Run, now: float) -> bool:
        """Whether another process has the run. Within this one, `reserve` decides."""
        return run.owner != self._owner and self.store.is_owned(run, now)

    def is_reserved(self, run_id: str) -> bool:
        return run_id in self._reserved

    @contextlib.contextmanager
    def reserve(self, run_id: str) -> Iterator[bool]:
        """Yields whether the caller, alone in this process, may claim the run. Its lease is renewed until the end."""
        with self._lock:
            free = run_id not in self._reserved
            self._reserved.setdefault(run_id, None)
        try:
            yield free
        finally:
            if free:
                del self._reserved[run_id]

    def take(self, tx: Transaction, run: Run) -> "Lease":
        """Claims a reserved run. Pass the lease to `keep` once that is committed."""
        if run.owner is not None:
            runs.set_crashes(tx, run, run.crashes + 1)
            calls.doubt_sending(tx, run.id)
        runs.set_owner(tx, run, self.owner, self.lease_seconds)
        folded = checkpoints.folded(tx, run.id)
        return Lease(self, run, folded, *calls.last_used(tx, run.id, folded))

    def keep(self, lease: "Lease") -> None:
        with self._lock:
            self._reserved[lease.run_id] = lease
            if not self._beating:
                self._beating = True
                self.start_beating()

    def start_beating(self) -> None:
        """A thread of its own, so that a tool which blocks the event loop or fills a pool costs no lease."""

        def beat_on() -> None:
            while not self._closed.wait(self.lease_seconds / 3) and self.beat():
                pass

        threading.Thread(target=beat_on, name="waypost-leases", daemon=True).start()

    def beat(self) -> bool:
        """Renews the leases. False once there are none."""
        with self._lock:
            leases = [lease for lease in self._reserved.copy().values() if lease]
            self._beating = bool(leases)
        try:
            if leases:
                self.store.write(functools.partial(_renew_all, leases), alone=False)
        except StoreError as error:
            _log.warning("Leases were not renewed: %s", error)
        return bool(leases)

    async def commit(self, driver: Driver, work: Work[T], subject: str, *, alone: bool = True) -> T:
        self.environment.point("before commit", subject)
        result = await driver.commit(self.store, work, alone=alone and len(self._reserved) <= 1)
        self.environment.point("after commit", subject)
        return result

    def close(self) -> None:
        self._closed.set()
        # While an attempt may still be sending, this owner must not look dead.
        self.store.close(stay_present=any(going() for going in self.stragglers.values()))


def _renew_all(leases: "list[Lease]", tx: Transaction) -> None:
    for lease in leases:
        lease.renew(tx)


class Lease:
    """The right to write to one run, for as long as its epoch stands."""

    def __init__(self, engine: Engine, run: Run, folded: list[Span], last_number: int, last_position: int) -> None:
        self.engine = engine
        self.run_id = run.id
        self.epoch = run.epoch
        self.until = run.lease_until
        self.interrupt = run.interrupt
        self.heard_at = engine.environment.now()
        """When `interrupt` was last known to be right."""
        self.created_at = run.created_at
        self.spent = run.tokens, Decimal(run.cost)
        self.folded = folded
        """The calls that lay behind a checkpoint when the run was claimed."""
        self.first_number = last_number + 1
        self.last_number = last_number
        self.dropped: set[int] = set()
        """Numbers of its own whose records a later try has replaced."""
        self.next_position = itertools.count(last_position + 1).__next__
        self._numbering = threading.Lock()

    def next_number(self) -> int:
        with self._numbering:
            self.last_number += 1
            return self.last_number

    @functools.cached_property
    def bundle(self) -> bytes:
        return self.engine.store.read(lambda tx: runs.bundle_of(tx, self.run_id))

    async def write(
        self, driver: Driver, work: Work[T], subject: str, *, progress: bool = False, alone: bool = True
    ) -> T:
        """Commits `work` behind the fence. Raises Superseded if the run has changed hands."""

        def fenced(tx: Transaction) -> T:
            self.interrupt, self.heard_at = runs.hold(tx, self.run_id, self.epoch, progress=progress), tx.now
            return work(tx)

        return await self.engine.commit(driver, fenced, subject, alone=alone)

    def renew(self, tx: Transaction) -> None:
        if runs.renew(tx, self.run_id, self.epoch, self.engine.lease_seconds):
            self.until = tx.now + self.engine.lease_seconds

    def release(self, tx: Transaction) -> None:
        calls.doubt_sending(tx, self.run_id)
        runs.release(tx, self.run_id)
