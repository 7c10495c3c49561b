"""An open store: its database, with encryption, group commit and the detection of dead owners on top."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from waypost._errors import StoreError, missing_extra
from waypost._journal.records import Run
from waypost._store import schema
from waypost._store.addresses import KEYS_FILE_VARIABLE, KEYS_VARIABLE, Address
from waypost._store.group_commit import Committer, Job
from waypost._store.interface import Busy, Database, Transaction, Work
from waypost._store.liveness import Presence
from waypost._store.older_formats import Older
from waypost._store.sqlite.database import SQLite

if TYPE_CHECKING:
    from waypost._store.encryption.unlock import Encrypted
    from waypost._store.postgres.database import Postgres
    from waypost._store.postgres.pgvector import Indexes

T = TypeVar("T")

_BATCH_CACHE_KIB, _BATCH_LOG_BYTES = 144 * 1024, 200 * 2**20


def _open(address: Address, clock: Callable[[], float], create: bool) -> "SQLite | Postgres":
    database = _connect(address, clock, create)
    if create and 0 < database.found_format < len(schema.CHANGES):
        logging.getLogger("waypost").warning(
            "Migrated the store %s from format %d to %d. An older Waypost can no longer open it.",
            address,
            database.found_format,
            len(schema.CHANGES),
        )
    return database


def _connect(address: Address, clock: Callable[[], float], create: bool) -> "SQLite | Postgres":
    if address.server is None:
        return SQLite(address, clock, create=create)
    try:
        from waypost._store.postgres.database import Postgres
    except ImportError:
        raise missing_extra("A store on PostgreSQL", "postgres") from None
    return Postgres(address, address.server, create=create)


def keys_for(address: Address) -> tuple[bytes, ...]:
    if address.keys is not None or not (KEYS_VARIABLE in os.environ or KEYS_FILE_VARIABLE in os.environ):
        return address.keys or ()
    from waypost._store.encryption import keys

    return keys.from_environment(KEYS_VARIABLE, KEYS_FILE_VARIABLE)


def is_marked(tx: Transaction) -> bool:
    """Whether the store is marked as encrypted."""
    return tx.execute("SELECT 1 FROM waypost_encryption").fetchone() is not None


def _id(tx: Transaction) -> str:
    return str(tx.execute("SELECT id FROM waypost_store").fetchone()[0])


class Store:
    def __init__(self, address: Address, clock: Callable[[], float], *, create: bool, unlock: bool = True) -> None:
        """With `create`, a store of an older format is migrated now. Without it, the first write migrates it.

        With `unlock=False`, work sees values as they are stored, even in an encrypted store. `clock` is used only for
        SQLite, as PostgreSQL has its own.
        """
        if keys := keys_for(address):
            from waypost._store.encryption import unlock as unlocking  # first, so a missing extra creates no store
        self.address = replace(address, keys=keys)
        self.dialect = address.dialect
        self._clock = clock
        self._is_tuned_for_batches = False
        self.original = _open(address, clock, create)
        """The database as it was opened, which may have an older format. Backups and exports copy it."""
        self.bare: Database = self.original
        self.encrypted: Encrypted | None = None
        try:
            if unlock and keys:
                self.encrypted = unlocking.unlock(self.bare, address, keys, create=create)
            elif unlock and self.bare.read(is_marked, snapshot=False):
                raise StoreError(
                    f"The store {address} is encrypted, and this process has no key; "
                    f"set ${KEYS_VARIABLE} or ${KEYS_FILE_VARIABLE}, or pass keys=."
                )
        except BaseException:
            self.bare.close()
            raise
        if not create and self.original.found_format < len(schema.CHANGES):
            self.bare = Older(self.original, address, self._reopen)
            if self.encrypted:
                self.encrypted.bare = self.bare
        self.database: Database = self.encrypted or self.bare
        if self.database.created and not address.in_memory:
            logging.getLogger("waypost").info("Created the store %s.", address)
        self.committer = Committer(self.database)
        self.presence = Presence.of(address)

    def _reopen(self, migrate: bool) -> Database:
        vars(self).pop("id", None)  # a scratch copy may have made up its own
        return _open(self.address, self._clock, migrate)

    @property
    def is_older(self) -> bool:
        """Whether the store has an older format, so that a write would migrate it."""
        return isinstance(self.bare, Older) and self.bare.is_still_older()

    @functools.cached_property
    def id(self) -> str:
        """A random id, which the store's backups and exports share."""
        return self.read(_id, snapshot=False)

    def id_in(self, tx: Transaction) -> str:
        """`id`, for work that is inside a transaction."""
        if "id" not in vars(self):
            self.id = _id(tx)
        return self.id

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

    @contextlib.contextmanager
    def with_own_connections(self, *, create: bool) -> Iterator["Store"]:
        """Opens the store again, so that long work holds up no other. A store in memory can only yield itself."""
        if self.address.in_memory:
            yield self
        else:
            with contextlib.closing(Store(self.address, self.database.now, create=create)) as own:
                yield own

    def copy_to(self, path: Path) -> SQLite:
        """Copies a store whose dialect `is_one_file`, and opens the copy. Its clock stays at the start of the copy."""
        assert isinstance(self.original, SQLite)
        began_at = self.database.now()
        self.original.copy_to(path)
        return SQLite(Address(path), lambda: began_at, create=False)

    def begin_batch(self, tx: Transaction) -> None:
        """Tunes the database for a transaction that changes thousands of rows, as the views' maintainer does."""
        if self.address.server:  # otherwise each long list of keys is planned again
            tx.execute("SELECT set_config('plan_cache_mode', 'force_generic_plan', true)")
        elif isinstance(self.bare, SQLite) and not self._is_tuned_for_batches:  # a batch changes pages all over
            tx.execute(f"PRAGMA cache_size = -{_BATCH_CACHE_KIB}")
            self.bare.allow_log(_BATCH_LOG_BYTES)
            self._is_tuned_for_batches = True

    @property
    def vector_indexes(self) -> "Indexes | None":
        """The database's own indexes of memories' vectors. SQLite has none, and ciphertexts cannot be indexed."""
        if self.address.server is None or self.encrypted:
            return None
        from waypost._store.postgres import pgvector

        return pgvector.Indexes(self.address.server)

    def close(self, *, stay_present: bool = False) -> None:
        self.database.close()
        if not stay_present:
            self.presence.leave()
