"""Backups, exports and imports. Each either completes or leaves nothing behind."""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from waypost._errors import UsageError
from waypost._journal.records import Event, check_id
from waypost._operations import control
from waypost._operations.audit_log import Deed, person
from waypost._store import schema
from waypost._store.addresses import Address
from waypost._store.files import sync_directory
from waypost._store.interface import Transaction
from waypost._store.queries import exports, forks, reports
from waypost._store.store import Store, keys_for
from waypost._store.tables import large_values, restores

File: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def _new_file(to: File) -> Iterator[Path]:
    """Yields a temporary file that only its owner can read, and renames it to `to` once it is synced to disk."""
    path = Path(os.path.abspath(os.path.expanduser(to)))
    if taken := next((name for name in (f"{path}", f"{path}-wal") if os.path.lexists(name)), None):
        raise UsageError(f"{taken} exists already; name a new file.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".waypost-") as directory:
            (draft := Path(directory, "draft")).touch(0o600)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.rename(path)
        with contextlib.suppress(OSError):  # some file systems cannot sync a directory
            sync_directory(path.parent)
    except OSError as error:
        raise UsageError(f"{to} cannot be written: {error.strerror}.") from None


def back_up(store: Store, to: File) -> None:
    if not store.dialect.is_one_file:
        raise UsageError("A store on PostgreSQL is backed up with the server's own tools, or with `waypost export`.")
    with _new_file(to) as draft, contextlib.closing(store.copy_to(draft)) as copy:
        if can_be_marked := copy.found_format == len(schema.CHANGES):
            copy.write(lambda tx: restores.mark(tx, "backup", is_whole=True))
    if not can_be_marked:
        logging.getLogger("waypost").warning(
            "The backup keeps the store's older format, so it does not know that it is a copy. "
            "If you restore it, run `waypost hold` before any worker starts."
        )
    Deed("backup").record_copy(store)


def export(store: Store, to: File | BinaryIO) -> int:
    count = _export(store, to)
    if store.is_older:
        logging.getLogger("waypost").warning(
            "The export keeps the store's older format. Imported by an older Waypost, it does not know that it is a "
            "copy, so use `waypost import --hold` there."
        )
    Deed("export", runs=count).record_copy(store)
    return count


def _export(store: Store, to: File | BinaryIO) -> int:
    if isinstance(to, str | os.PathLike):
        with _new_file(to) as draft, draft.open("wb") as file:
            return store.original.read(lambda tx: exports.write(tx, file))
    with tempfile.TemporaryFile() as spool:  # a slow reader must not keep the snapshot open
        count = store.original.read(lambda tx: exports.write(tx, spool))
        spool.seek(0)
        shutil.copyfileobj(spool, to)
        return count


def export_run(store: Store, run_id: str, to: File | BinaryIO) -> int:
    """Exports a store that holds only this run, with its large values. It is encrypted if the original is."""
    check_id(run_id, child=True)
    deed = Deed("export", run_id, runs=1)
    recording = store.read(lambda tx: forks.read(tx, reports.require(tx, store, run_id), store.id_in(tx)))
    for row in recording.rows["waypost_blobs"]:
        if row["location"]:
            row |= {"value": large_values.read_file(row["location"], row["value"]), "location": None}

    def fill(tx: Transaction) -> None:
        tx.execute("UPDATE waypost_store SET id = ?", (recording.store_id,))
        forks.write(tx, recording)

    with contextlib.closing(Store(Address(None, keys=store.address.keys), time.time, create=True)) as scratch:
        scratch.write(fill)
        count = _export(scratch, to)
    deed.record_copy(store)
    return count


def load(source: File, scratch: Store, keys: tuple[bytes, ...]) -> None:
    """Fills a scratch store from an export."""
    try:
        with open(os.path.expanduser(source), "rb") as file, exports.staged(file, keys) as copy:
            scratch.write(copy)
    except OSError as error:
        raise UsageError(f"The export {source} cannot be read: {error.strerror}.") from None


def import_(source: File | BinaryIO, address: Address, by: str | None, *, hold: bool) -> int:
    """Fills a store from an export. The store is opened only once the export is known to be complete."""
    who = person(by)
    deed = Deed("import", by=who, hold=hold or None)
    with contextlib.ExitStack() as stack:
        try:
            file = (
                stack.enter_context(open(os.path.expanduser(source), "rb"))
                if isinstance(source, str | os.PathLike)
                else source
            )
            copy = stack.enter_context(exports.staged(file, keys_for(address)))
        except OSError as error:
            raise UsageError(f"The export {source} cannot be read: {error.strerror}.") from None
        store = stack.enter_context(contextlib.closing(Store(address, time.time, create=True)))

        def work(tx: Transaction) -> int:
            count = copy(tx)
            if hold:
                control.hold_in(tx, store, Event("hold", who, tx.now, "it was imported"))
            deed.record(tx)
            return count

        return store.database.write_apart(work)
