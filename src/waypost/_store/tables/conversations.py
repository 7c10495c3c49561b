"""The SQL for conversations. Each is a log of entries, which one run at a time may extend.

A message often repeats a step's result. It is then compressed with that result as the dictionary, and takes only a few
bytes. The entry's `source` is the number of that step.
"""

import json
import zlib
from collections.abc import Collection
from hashlib import blake2b
from typing import NamedTuple

from waypost._errors import Undecodable
from waypost._store.interface import Columns, Transaction, escape, unescape
from waypost._values import blobs

MESSAGE, SUMMARY = "m", "s"

_DEFLATE_FROM_BYTES = 256
_ROW = Columns("waypost_entries", "conversation position kind head run after source value")
_DETACHED = Columns("waypost_entries", "value conversation position")
_ENTRY = Columns("waypost_entries", "position kind head source value", alias="entry")
_ENTRY_AND_SOURCE = _ENTRY + Columns("waypost_calls", "outcome", alias="call")
_FORMAT = "SELECT format FROM waypost_conversations WHERE id = ?"
_JOINED = (
    "FROM waypost_entries AS entry LEFT JOIN waypost_calls AS call ON call.run = entry.run AND call.number = source "
    "WHERE conversation = ?"
)


class Entry(NamedTuple):
    position: int
    kind: str
    head: str
    """A digest of the log up to and including this entry."""
    text: bytes


class Header(NamedTuple):
    format: str
    run: str
    """The last run that opened the conversation."""
    opened_at: int = 0
    """The conversation's length when that run opened it. No rewind removes earlier entries."""


def key_of(*names: object) -> str:
    return blake2b(json.dumps(names).encode(), digest_size=10).hexdigest()


def key_in_fork(key: str, fork_id: str) -> str:
    """The key of a fork's own copy of a conversation."""
    return f"{key.partition('@')[0]}@{key_of(fork_id)}"


def head_after(head: str, text: bytes) -> str:
    return blake2b(head.encode() + text, digest_size=8).hexdigest()


def header(tx: Transaction, key: str) -> Header | None:
    row = tx.execute(
        f"SELECT format, run, opened_at FROM waypost_conversations WHERE id = ?{tx.for_update}", (key,)
    ).fetchone()
    return Header(*row) if row else None


def formats_of(tx: Transaction, keys: Collection[str]) -> dict[str, str]:
    sql = f"SELECT id, format FROM waypost_conversations WHERE id {tx.dialect.among_texts}"
    return dict(tx.execute(sql, (json.dumps([*keys]),)).fetchall())


def take(tx: Transaction, key: str, app: str, name: str | None, new: Header, ttl_seconds: float | None) -> None:
    tx.execute(
        "INSERT INTO waypost_conversations VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
        "DO UPDATE SET run = excluded.run, opened_at = excluded.opened_at, expires_at = excluded.expires_at",
        (key, escape(app), name and escape(name), *new, None if ttl_seconds is None else tx.now + ttl_seconds),
    )


def named(tx: Transaction) -> list[tuple[str, str, str, str, float | None, int]]:
    """The app, id, format, last run, expiry and count of messages of each conversation that has an id."""
    rows = tx.execute(
        "SELECT app, name, format, run, expires_at, (SELECT count(*) FROM waypost_entries WHERE conversation = id "
        "AND kind = 'm') FROM waypost_conversations WHERE name IS NOT NULL ORDER BY app, name"
    )
    return [(unescape(app), unescape(name), *rest) for app, name, *rest in rows]  # type: ignore[misc]


def apps_with(tx: Transaction, name: str) -> list[str]:
    rows = tx.execute("SELECT app FROM waypost_conversations WHERE name = ? ORDER BY app", (escape(name),))
    return [unescape(app) for (app,) in rows]


def entries(tx: Transaction, key: str, first: int = 0, stop: int = 2**31 - 1) -> list[Entry]:
    """Returns the entries from `first` up to `stop`. The one before `first` is read too, to verify their digests."""
    sql = f"{_JOINED} AND entry.position BETWEEN ? AND ? ORDER BY entry.position"
    found: list[Entry] = []
    rows = tx.select(_ENTRY_AND_SOURCE, sql, (key, first - 1, stop - 1)).fetchall()
    for position, kind, head, source, value, outcome in rows:
        text = _text(value, outcome if source else None)
        if position >= first and head != head_after(found[-1].head if found else "", text):
            raise Undecodable(f"entry {position} of the conversation is damaged")
        found.append(Entry(position, kind, head, text))
    return [entry for entry in found if entry.position >= first]


def _text(value: bytes, source: bytes | None) -> bytes:
    try:
        return zlib.decompressobj(-15, blobs.unwrap(source)).decompress(value) if source else blobs.unwrap(value)
    except (zlib.error, TypeError, Undecodable):
        return b""  # the caller's check of the digest then fails


def heads(tx: Transaction, key: str, first: int) -> dict[int, str]:
    sql = "SELECT position, head FROM waypost_entries WHERE conversation = ? AND position >= ?"
    return dict(tx.execute(sql, (key, first)).fetchall())


def after_of(tx: Transaction, key: str, position: int) -> int:
    """The number of the call that an entry followed, or was added inside."""
    sql = "SELECT abs(after) FROM waypost_entries WHERE conversation = ? AND position = ?"
    return int(tx.execute(sql, (key, position)).fetchone()[0])


def last(tx: Transaction, key: str, kind: str | None = None) -> Entry | None:
    sql = "SELECT max(position) FROM waypost_entries WHERE conversation = ? AND kind = coalesce(?, kind)"
    (position,) = tx.execute(sql, (key, kind)).fetchone()
    return None if position is None else next(iter(entries(tx, key, position, position + 1)), None)


def runs_in(tx: Transaction, key: str) -> list[str]:
    sql = "SELECT run FROM waypost_entries WHERE conversation = ? GROUP BY run ORDER BY min(position)"
    return [run_id for (run_id,) in tx.execute(sql, (key,))]


def packed(text: bytes, source: bytes | None) -> bytes:
    """`source` is the text of a step's result."""
    if source is None:
        return blobs.wrap(text, _DEFLATE_FROM_BYTES)
    deflater = zlib.compressobj(6, wbits=-15, zdict=source)
    return deflater.compress(text) + deflater.flush()


def add(tx: Transaction, key: str, entry: Entry, run_id: str, after: int, source: int | None, value: bytes) -> None:
    """`after` is the previous call of the task that adds the entry.

    It is negated if that call opened the entry's scope.
    """
    tx.insert(_ROW, (key, entry.position, entry.kind, entry.head, run_id, after, source, value))


def copy(tx: Transaction, key: str, to: str, app: str, run_id: str) -> None:
    """Gives a run its own unnamed copy of a conversation, unless it has one or there is nothing to copy."""
    if header(tx, to) is None and (found := tx.execute(_FORMAT, (key,)).fetchone()):
        copied = entries(tx, key)
        take(tx, to, app, None, Header(found[0], run_id, len(copied)), None)
        for entry, (author, _) in zip(copied, authors(tx, key), strict=False):
            add(tx, to, entry, author, 0, None, packed(entry.text, None))


def authors(tx: Transaction, key: str) -> list[tuple[str, int]]:
    """For each entry, the run that added it and the call that it follows."""
    sql = "SELECT run, after FROM waypost_entries WHERE conversation = ? ORDER BY position"
    return tx.execute(sql, (key,)).fetchall()


def cut(tx: Transaction, key: str, first: int) -> None:
    tx.execute("DELETE FROM waypost_entries WHERE conversation = ? AND position >= ?", (key, first))


def is_tail_from_elsewhere(tx: Transaction, key: str, first: int, scope: str) -> bool:
    """Whether an entry from `first` on was added in a scope that does not enclose `scope`.

    Entries whose calls were set aside or excused do not count. Entries whose calls were pruned always do.
    """
    sql = (
        "SELECT DISTINCT entry.after, call.scope FROM waypost_entries AS entry LEFT JOIN waypost_calls AS call "
        "ON call.run = entry.run AND call.number = abs(entry.after) WHERE conversation = ? AND entry.position >= ? "
        "AND entry.after != 0 AND set_aside IS NULL AND coalesce(excused, 0) = 0"
    )
    return any(
        theirs is None or not scope.startswith(f"{theirs}{-after}/" if after < 0 else theirs)
        for after, theirs in tx.execute(sql, (key, first)).fetchall()
    )


def take_back(tx: Transaction, run_id: str, numbers: Collection[int]) -> None:
    """Removes the entries that followed these calls, unless a later run has opened the conversation."""
    owned = tx.execute("SELECT id, opened_at FROM waypost_conversations WHERE run = ? ORDER BY id", (run_id,))
    for key, opened_at in owned.fetchall():
        sql = "SELECT position, after FROM waypost_entries WHERE conversation = ? AND position >= ? ORDER BY position"
        if tail := [position for position, after in tx.execute(sql, (key, opened_at)) if abs(after) in numbers]:
            cut(tx, key, tail[0])


def detach(tx: Transaction, run_id: str, numbers: Collection[int] | None = None) -> None:
    """Stores in full the entries that are compressed against calls which are about to be pruned.

    Without `numbers`, those are all of the run's calls.
    """
    sql = "SELECT conversation, position, source FROM waypost_entries WHERE run = ? AND source IS NOT NULL"
    for key, position, source in tx.execute(sql, (run_id,)).fetchall():
        if numbers is None or source in numbers:
            *_, value, outcome = tx.select(
                _ENTRY_AND_SOURCE, f"{_JOINED} AND entry.position = ?", (key, position)
            ).fetchone()
            sql = "UPDATE waypost_entries SET source = NULL, value = ? WHERE conversation = ? AND position = ?"
            tx.execute(sql, tx.encrypt(_DETACHED, (packed(_text(value, outcome), None), key, position)))


def drop(tx: Transaction, key: str) -> None:
    cut(tx, key, 0)
    tx.execute("DELETE FROM waypost_conversations WHERE id = ?", (key,))


def leave_run(tx: Transaction, run_id: str) -> None:
    """Called when a run's journal is deleted.

    Conversations without an id are deleted too, and the others outlive it.
    """
    sql = "SELECT id FROM waypost_conversations WHERE run = ? AND name IS NULL"
    for (key,) in tx.execute(sql, (run_id,)).fetchall():
        drop(tx, key)
    detach(tx, run_id)
    tx.execute("UPDATE waypost_conversations SET run = '' WHERE run = ?", (run_id,))  # its id may be used again


def drop_expired(tx: Transaction, app: str | None, most: int) -> int:
    sql = (
        "SELECT id FROM waypost_conversations AS own WHERE expires_at < ? AND app = coalesce(?, app) AND NOT EXISTS "
        "(SELECT 1 FROM waypost_runs WHERE id = own.run AND status NOT IN ('completed', 'failed', 'cancelled')) LIMIT ?"
    )
    expired = tx.execute(sql + tx.skip_locked, (tx.now, app and escape(app), most)).fetchall()
    for (key,) in expired:
        drop(tx, key)
    return len(expired)
