"""Run ownership: this process as an owner (`Engine`), and its right to write to each of its runs (`Lease`).

Acquiring a run raises the run's *epoch*, and every write checks in its own transaction that the epoch is unchanged. So
a process that was paused, and lost its run to another, cannot write when it wakes. A heartbeat thread renews the
leases. When one runs out, or its owner is known to be dead, another process may acquire the run.
"""

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Iterator
from decimal import Decimal
from typing import TypeVar

from waypost._errors import StoreError
from waypost._journal.checkpoints import Span
from waypost._journal.records import Call, Run
from waypost._journal.states import UNSENT, UNSETTLED
from waypost._runtime.drivers import Driver
from waypost._runtime.effects.leftovers import Leftovers
from waypost._runtime.environment import Environment
from waypost._store.group_commit import Append
from waypost._store.interface import Transaction, Work
from waypost._store.store import Store
from waypost._store.tables import calls, checkpoints, history, once_names, runs
from waypost._store.tables.restores import Origin

T = TypeVar("T")

_NO_OUTCOME = UNSENT | UNSETTLED
_log = logging.getLogger("waypost")


class Engine:
    """One process's connection to one store. It reserves runs, acquires them, and renews their leases."""

    def __init__(self, store: Store, environment: Environment, lease_seconds: float, patience_seconds: float) -> None:
        self.store = store
        self.environment = environment
        self.lease_seconds = lease_seconds
        self.patience_seconds = patience_seconds
        """How long an execution may make no progress before a replay that is held back counts as diverged."""
        self.once_names: once_names.Names = {}
        """A cache of the store's table of the effects that have held `once_per` keys."""
        self.listened_at = 0.0
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._owner: str | None = None
        self._reserved: dict[str, Lease | None] = {}
        self._beating = self._closing = False
        self._closed = threading.Event()

    @property
    def owner(self) -> str:
        with self._lock:
            self._owner = self._owner or self.store.presence.enter(self.environment.token()[:16])
            return self._owner

    @property
    def site(self) -> str:
        """The prefix shared by the names of all owners whose death this process can detect."""
        return self.owner.partition("/")[0]

    def is_taken(self, run: Run, now: float) -> bool:
        """Whether another process owns the run. Between the threads and tasks of this one, `reserve` decides."""
        return run.owner != self._owner and self.store.is_owned(run, now)

    @property
    def is_alone(self) -> bool:
        """Whether this process drives at most one run, so that there is no other to share a commit with."""
        return len(self._reserved) <= 1

    def is_reserved(self, run_id: str) -> bool:
        return run_id in self._reserved

    def try_reserve(self, run_id: str) -> bool:
        """Reserves the run among the threads and tasks of this process. Returns False if it is reserved already.

        Only the holder of the reservation may acquire the run. Its lease is then renewed until `unreserve`.
        """
        with self._lock:
            free = run_id not in self._reserved
            self._reserved.setdefault(run_id, None)
        return free

    def unreserve(self, run_id: str) -> None:
        del self._reserved[run_id]
        if self._closing:
            self.close()

    @contextlib.contextmanager
    def reserve(self, run_id: str) -> Iterator[bool]:
        free = self.try_reserve(run_id)
        try:
            yield free
        finally:
            if free:
                self.unreserve(run_id)

    def take(self, tx: Transaction, run: Run) -> "Lease":
        """Acquires a reserved run. Pass the lease to `keep` once the transaction has committed.

        If the run still has an owner, that owner has crashed, and whatever it was sending is now in doubt.
        """
        is_new = run.epoch == 0
        if run.owner is not None:
            runs.set_crashes(tx, run, run.crashes + 1)
            history.note_crash(tx, run)
            calls.doubt_sending(tx, run.id)
        runs.set_owner(tx, run, self.owner, self.lease_seconds)
        salt = self.salt(tx, run)
        if is_new:
            return Lease(self, run, salt, [], 0, 0, is_first=True)
        folded = checkpoints.folded(tx, run.id)
        return Lease(self, run, salt, folded, *calls.last_used(tx, run.id, folded))

    def salt(self, tx: Transaction, run: Run) -> str:
        """The salt for digests that cover a credential. Runs created in stored format 1 were recorded without one."""
        return self.store.id_in(tx) if run.format > 1 else ""

    def keep(self, lease: "Lease") -> None:
        """Starts renewing a lease."""
        with self._lock:
            self._reserved[lease.run_id] = lease
            if not self._beating:
                self._beating = True
                self.start_beating()

    def start_beating(self) -> None:
        """Starts the heartbeat in a thread, so that leases survive a tool that blocks the loop or fills a pool."""

        def beat_on() -> None:
            while not self._closed.wait(self.lease_seconds / 3) and self.beat():
                pass

        threading.Thread(target=beat_on, name="waypost-leases", daemon=True).start()

    def beat(self) -> bool:
        """Renews the leases. Returns False once there are none."""
        with self._lock:
            leases = [lease for lease in self._reserved.copy().values() if lease]
            self._beating = bool(leases)
        try:
            for lease, until in self.store.write(functools.partial(_renew_all, leases), alone=False) if leases else ():
                lease.until = until
        except StoreError as error:
            _log.warning("Leases were not renewed: %s", error)
        return bool(leases)

    def listen(self, tx: Transaction) -> None:
        """Reads the pauses, cancels and nudges for all this process's runs in one query, and updates their leases."""
        for run_id, interrupt, nudges in runs.news(tx, self.owner):
            if lease := self._reserved.get(run_id):
                lease.interrupt, lease.nudges = interrupt or lease.interrupt, nudges
        self.listened_at = self.environment.now()

    async def commit(self, driver: Driver, work: Work[T], subject: str, *, alone: bool = True) -> T:
        self.environment.point("before commit", subject)
        result = await driver.commit(self.store, work, alone=alone and self.is_alone)
        self.environment.point("after commit", subject)
        return result

    def close(self) -> None:
        """Closes the store, now or when the last run is unreserved.

        If a send may still be running in some thread, the process stays registered as alive. Otherwise another process
        could conclude that the send has ended, and repeat it.
        """
        self._closing = True
        if not self._reserved:
            self._closed.set()
            own = [leftovers for leftovers, engine in list(unended.values()) if engine is self]
            self.store.close(stay_present=any(leftovers.may_be_running() for leftovers in own))


unended: dict[tuple[str, str, float], tuple[Leftovers, Engine]] = {}
"""This process's sends whose end is not recorded yet, by sender, idempotency key and time of sending.

The table is global because a send can outlive its app.
"""


def _renew_all(leases: "list[Lease]", tx: Transaction) -> "list[tuple[Lease, float]]":
    lease_seconds = leases[0].engine.lease_seconds
    renewed = runs.renew(tx, [(lease.run_id, lease.epoch) for lease in leases], lease_seconds)
    return [(lease, tx.now + lease_seconds) for lease, stands in zip(leases, renewed, strict=True) if stands]


class Lease:
    """The right to write to one run, which lasts until someone else acquires the run and so raises its epoch.

    It also caches what its owner knows of the run, and hands out call numbers and positions.
    """

    def __init__(
        self,
        engine: Engine,
        run: Run,
        salt: str,
        folded: list[Span],
        last_number: int,
        last_position: int,
        is_first: bool = False,
    ) -> None:
        self.engine = engine
        self.run_id = run.id
        self.epoch = run.epoch
        self.is_first = is_first
        self.until = run.lease_until
        self.interrupt = run.interrupt
        self.heard_at = engine.environment.now()
        """When `interrupt` was last read from the store."""
        self.nudges = self.writes = 0
        """How often others have nudged the run (with a message or an approval, say), and this owner has written to it.

        A parked caller need not read the store again until one of the two counts rises.
        """
        self.progressed = False
        self.yielding = False
        """Set when the worker is stopping, so that the run goes back to the queue at its next call."""
        self.line = run.line
        self.format = run.format
        self.fork = run.fork
        self.salt = salt
        self.bundle = b""
        self.created_at = run.created_at
        self.spent = run.tokens, Decimal(run.cost)
        self.folded = folded
        """The ranges of call numbers that were not loaded, because they lay in finished passes of a loop."""
        self.origin: Origin | None = None
        """What the run's idempotency keys derive from, and any gap that a restore has left.

        Read at its first effect.
        """
        self.decided_anew, self.unchecked_from = False, 0
        """For a restored store: whether the run has had an outcome that may differ from the one that was lost, and the
        first call not yet checked for that. See `intents.lost_attempt`.
        """
        self.first_number = last_number + 1
        self.last_number = last_number
        self.dropped: set[int] = set()
        """The call numbers, handed out by this lease, whose records a later try of the same step has replaced."""
        self.next_position = itertools.count(last_position + 1).__next__
        self._numbering = threading.Lock()

    def next_number(self) -> int:
        with self._numbering:
            self.last_number += 1
            return self.last_number

    def place(self, call: Call) -> Call:
        """Gives an effect the next position in the order of outcomes, if it has an outcome and no position yet."""
        if call.position is None and call.state not in _NO_OUTCOME:
            call.position = self.next_position()
        return call

    def check_epoch(self, tx: Transaction, *, progress: bool = False) -> None:
        """Raises `Superseded` if someone else has acquired the run. `progress` resets the run's count of crashes."""
        self.interrupt = runs.hold(tx, self.run_id, self.epoch, progress=progress)
        self.progressed |= progress

    async def write(
        self, driver: Driver, work: Work[T], subject: str, *, progress: bool = False, alone: bool = True
    ) -> T:
        """Commits `work` in one transaction with the epoch check. `subject` names the commit at crash points."""

        def checked(tx: Transaction) -> T:
            self.check_epoch(tx, progress=progress)
            return work(tx)

        result = await self.engine.commit(driver, checked, subject, alone=alone)
        self.heard_at, self.writes = self.engine.environment.now(), self.writes + 1
        return result

    async def append(self, driver: Driver, call: Call, subject: str, *, alone: bool) -> None:
        """A faster `write` for a commit that inserts the record of one step and nothing else."""
        work = Append(self.run_id, self.epoch, call)
        await self.engine.commit(driver, work, subject, alone=alone)
        self.interrupt, self.heard_at, self.progressed = work.interrupt(), self.engine.environment.now(), True

    def renew(self, tx: Transaction) -> float:
        """Renews the lease, after an epoch check. Returns the new value for `until`, valid once this has committed."""
        runs.renew(tx, [(self.run_id, self.epoch)], self.engine.lease_seconds)
        return tx.now + self.engine.lease_seconds

    def release(self, tx: Transaction) -> None:
        """Gives up the run. An effect that is still being sent is left in doubt."""
        calls.doubt_sending(tx, self.run_id)
        runs.release(tx, self.run_id)
