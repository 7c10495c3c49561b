"""An open store."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from waypost._errors import missing_extra
from waypost._journal.records import Run
from waypost._store.committer import Committer, Job
from waypost._store.database import Busy, Database
from waypost._store.presence import Presence
from waypost._store.sqlite import SQLite
from waypost._store.transaction import Work
from waypost._store.urls import Address

T = TypeVar("T")


def _open(address: Address, clock: Callable[[], float], create: bool) -> Database:
    if address.server is None:
        return SQLite(address, clock, create=create)
    try:
        from waypost._store.postgres import Postgres
    except ImportError:
        raise missing_extra("A store on PostgreSQL", "postgres") from None
    return Postgres(address, address.server, clock, create=create)


class Store:
    def __init__(self, address: Address, clock: Callable[[], float], *, create: bool) -> None:
        self.address = address
        self.database = _open(address, clock, create)
        if self.database.created and (address.path or address.server):
            logging.getLogger("waypost").info("Created the store %s.", address)
        self.committer = Committer(self.database)
        self.presence = Presence.of(address)

    def read(self, work: Work[T], *, snapshot: bool = True) -> T:
        return self.database.read(work, snapshot=snapshot)

    def write(self, work: Work[T], *, alone: bool = True) -> T:
        """Blocks until `work` is durable. `alone` says that nothing else is likely to share the commit."""
        if alone:
            try:
                return self.committer.inline(work)
            except Busy:
                pass
        done = threading.Event()
        job = Job(work, done)
        self.committer.submit(job)
        done.wait()
        return job.result()

    def is_owned(self, run: Run, now: float) -> bool:
        return run.owner is not None and now < run.lease_until and not self.presence.is_dead(run.owner)

    def close(self, *, stay_present: bool = False) -> None:
        self.database.close()
        if not stay_present:
            self.presence.leave()
