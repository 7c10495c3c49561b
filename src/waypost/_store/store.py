"""An open store."""

import threading
from collections.abc import Callable
from typing import TypeVar

from waypost._journal.records import Run
from waypost._store.committer import Committer, Job
from waypost._store.presence import Presence
from waypost._store.sqlite import Busy, SQLite
from waypost._store.transaction import Work
from waypost._store.urls import Address

T = TypeVar("T")


class Store:
    def __init__(self, address: Address, clock: Callable[[], float], *, create: bool) -> None:
        self.address = address
        self._database = SQLite(address, clock, create=create)
        self.created = self._database.created
        self.committer = Committer(self._database)
        self.presence = Presence(address.path)

    def read(self, work: Work[T]) -> T:
        return self._database.read(work)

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

    def examine(self) -> list[str]:
        return self._database.examine()

    def is_owned(self, run: Run, now: float) -> bool:
        return run.owner is not None and now < run.lease_until and not self.presence.is_dead(run.owner)

    def close(self, *, stay_present: bool = False) -> None:
        self._database.close()
        if not stay_present:
            self.presence.leave()
