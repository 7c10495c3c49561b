"""The SQL for the checkpoints and pending writes of LangGraph's threads. All text here has been through `escape`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec

from waypost._errors import UsageError
from waypost._store.interface import Columns, Transaction, escape, unescape
from waypost.integrations.langgraph._storage import _pieces, _turns
from waypost.integrations.langgraph._storage._pieces import Part, Recent

WRITE_ROW = Columns("waypost_graph_writes", "thread namespace checkpoint task position path channel format recipe")
_CHECKPOINT_ROW = Columns("waypost_graph_checkpoints", "thread namespace id parent graph_run channels metadata recipe")
_ROWS = _CHECKPOINT_ROW, WRITE_ROW, _pieces.ROW
"""All columns of each table that holds a thread. The first column is always `thread`."""
_CHECKPOINT = Columns("waypost_graph_checkpoints", "id parent metadata recipe")
_KEY = Columns("waypost_graph_checkpoints", "thread namespace id")
_KEY_AND_METADATA = _KEY + Columns("waypost_graph_checkpoints", "metadata")
_ANCESTRY = Columns("waypost_graph_checkpoints", "id parent channels")
_NAMESPACE_AND_ANCESTRY = Columns("waypost_graph_checkpoints", "namespace") + _ANCESTRY
_WRITE = Columns("waypost_graph_writes", "path task position channel format recipe checkpoint")
PAGE_ROWS = 200


class Key(NamedTuple):
    thread: str
    namespace: str
    id: str


class Channels(msgspec.Struct, array_like=True):
    """What is needed to follow a DeltaChannel's history without reading any value."""

    held: list[str]
    """The channels whose values this checkpoint holds."""
    owed: list[str]
    """The channels that are rebuilt from the writes of ancestors, back to a checkpoint that holds them."""


class Write(NamedTuple):
    """A pending write. The fields are ordered so that writes sort as LangGraph applies them."""

    path: str
    task: str
    position: int
    channel: str
    format: str
    data: bytes


class Saved(NamedTuple):
    key: Key
    parent: str | None
    metadata: bytes
    data: bytes
    writes: list[Write]


_Lineage = dict[str, tuple[str | None, Channels]]
_read_channels = msgspec.msgpack.Decoder(Channels).decode


def thread_of(app: str, thread_id: object) -> str:
    return f"{escape(app)}\n{escape(str(thread_id))}"


def id_of(thread: str) -> str:
    return unescape(thread.partition("\n")[2])


def _bounds(app: str) -> tuple[str, str]:
    return f"{escape(app)}\n", f"{escape(app)}\v"


def _lock(tx: Transaction, *threads: str) -> None:
    for thread in sorted(threads):
        tx.lock(f"graph {thread}")


def put(tx: Transaction, key: Key, row: tuple[Any, ...], parts: list[Part]) -> None:
    _lock(tx, key.thread)
    _pieces.add(tx, key.thread, parts)
    tx.insert(
        _CHECKPOINT_ROW,
        (*key, *row),
        "ON CONFLICT (thread, namespace, id) DO UPDATE SET parent = excluded.parent, graph_run = excluded.graph_run, "
        "channels = excluded.channels, metadata = excluded.metadata, recipe = excluded.recipe",
    )


def put_writes(tx: Transaction, key: Key, writes: list[Write], parts: list[Part]) -> None:
    """Stores a task's writes.

    Its first result is kept, but an error, interrupt or answer (position < 0) is replaced.
    """
    _lock(tx, key.thread)
    _pieces.add(tx, key.thread, parts)
    for path, task, position, channel, form, recipe in writes:
        tx.insert(
            WRITE_ROW,
            (*key, task, position, path, channel, form, recipe),
            "ON CONFLICT (thread, namespace, checkpoint, task, position) DO UPDATE SET path = excluded.path, "
            "format = excluded.format, recipe = excluded.recipe WHERE excluded.position < 0",
        )


def _sorted(rows: list[Any], values: Sequence[bytes]) -> list[Write]:
    return sorted(
        Write(unescape(path), unescape(task), position, unescape(channel), form, data)
        for (path, task, position, channel, form, *_), data in zip(rows, values, strict=True)
    )


def get(tx: Transaction, key: Key, recent: Recent) -> Saved | None:
    """Returns a checkpoint with its writes. If the key has no id, returns the latest."""
    sql = "FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = ?"
    which, parameters = ("AND id = ?", key[:]) if key.id else ("ORDER BY id DESC LIMIT 1", key[:2])
    if (row := tx.select(_CHECKPOINT, f"{sql} {which}", parameters).fetchone()) is None:
        return None
    key = Key(key.thread, key.namespace, row[0])
    sql = "FROM waypost_graph_writes WHERE thread = ? AND namespace = ? AND checkpoint = ?"
    writes = tx.select(_WRITE, sql, key).fetchall()
    data, *values = _pieces.join(tx, key.thread, [row[3], *(write[5] for write in writes)], recent)
    return Saved(key, row[1], row[2], data, _sorted(writes, values))


def page(tx: Transaction, app: str, tests: dict[str, str], after: Key | None) -> list[tuple[Key, bytes]]:
    """Keys and metadata, newest first."""
    sql = "FROM waypost_graph_checkpoints WHERE "
    if "thread = ?" not in tests:
        tests = dict(zip(("thread >= ?", "thread < ?"), _bounds(app), strict=True)) | tests
    where, values = list(tests), list(tests.values())
    if after:
        where += ["id <= ?", "(id, thread, namespace) < (?, ?, ?)"]
        values += [after.id, after.id, after.thread, after.namespace]
    order = f" ORDER BY id DESC, thread DESC, namespace DESC LIMIT {PAGE_ROWS}"
    return [(Key(*row[:3]), row[3]) for row in tx.select(_KEY_AND_METADATA, sql + " AND ".join(where) + order, values)]


def history(
    tx: Transaction, key: Key, channels: Collection[str], recent: Recent
) -> tuple[list[Write], dict[str, bytes]]:
    """Returns the ancestors' writes to these channels, oldest first, and for each channel the checkpoint they start
    from.
    """
    sql = f"FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = ? {{}} ORDER BY id DESC LIMIT {PAGE_ROWS}"
    rows: dict[str, Any] = {}

    def row_of(checkpoint: str) -> Any:
        if checkpoint not in rows:
            page = tx.select(_ANCESTRY, sql.format("AND id <= ?"), (*key[:2], checkpoint))
            rows.update((row[0], row) for row in page)
        return rows.get(checkpoint)

    row = row_of(key.id) if key.id else tx.select(_ANCESTRY, sql.format(""), key[:2]).fetchone()
    remaining = set(channels)
    seeds: dict[str, bytes] = {}
    wanted: dict[str, set[str]] = {}
    while remaining and row and row[1] and row[1] not in wanted and (row := row_of(row[1])):
        wanted[row[0]] = remaining
        if held := remaining.intersection(_read_channels(row[2]).held):
            saved = get(tx, key._replace(id=row[0]), recent)
            seeds |= dict.fromkeys(held, saved.data if saved else b"")
            remaining = remaining - held
    of_ancestors = "FROM waypost_graph_writes WHERE thread = ? AND namespace = ? AND checkpoint IN"
    writes = _pieces.select_in(tx, _WRITE, of_ancestors, key[:2], wanted)
    found = [row for row in writes if unescape(row[3]) in wanted[row[6]]]
    steps: defaultdict[str, list[Write]] = defaultdict(list)
    for row, data in zip(found, _pieces.join(tx, key.thread, [row[5] for row in found], recent), strict=True):
        steps[row[6]] += _sorted([row], [data])
    return [write for checkpoint in reversed(wanted) for write in sorted(steps[checkpoint])], seeds


def delete(tx: Transaction, threads: Sequence[str]) -> None:
    _lock(tx, *threads)
    for columns in _ROWS:
        _pieces.delete_in(tx, f"FROM {columns.table} WHERE thread IN", [], threads)
    for thread in threads:
        _turns.forget(tx, thread)


def copy(tx: Transaction, source: str, target: str) -> None:
    _lock(tx, source, target)
    for columns in _ROWS:
        of_source = f"FROM {columns.table} WHERE thread = ?"
        if tx.encrypted:  # a ciphertext is valid only in its own row, so each value is decrypted and encrypted again
            for _, *row in tx.select(columns, of_source, (source,)).fetchall():
                tx.insert(columns, (target, *row), "ON CONFLICT DO NOTHING")
        else:
            copies = f"SELECT ?, {', '.join(columns.names[1:])} {of_source}"
            tx.execute(f"INSERT INTO {columns.table} {copies} ON CONFLICT DO NOTHING", (target, source))


def _lineages(tx: Transaction, thread: str) -> dict[str, _Lineage]:
    """By namespace, each checkpoint's parent and channels."""
    found: defaultdict[str, _Lineage] = defaultdict(dict)
    sql = "FROM waypost_graph_checkpoints WHERE thread = ?"
    for namespace, checkpoint, parent, channels in tx.select(_NAMESPACE_AND_ANCESTRY, sql, (thread,)):
        found[namespace][checkpoint] = parent, _read_channels(channels)
    return found


def _needed_by(lineage: _Lineage, kept: Collection[str]) -> set[str]:
    """The ancestors that the `kept` checkpoints need in order to rebuild their DeltaChannels."""
    seen: set[tuple[str, str]] = set()
    for checkpoint in kept:
        for channel in lineage[checkpoint][1].owed:
            parent = lineage[checkpoint][0]
            while parent is not None and parent in lineage and (parent, channel) not in seen:
                seen.add((parent, channel))
                parent = None if channel in lineage[parent][1].held else lineage[parent][0]
    return {checkpoint for checkpoint, _ in seen}


def _remove(tx: Transaction, thread: str, namespace: str, checkpoints: Collection[str]) -> None:
    for table, column in ("waypost_graph_checkpoints", "id"), ("waypost_graph_writes", "checkpoint"):
        sql = f"FROM {table} WHERE thread = ? AND namespace = ? AND {column} IN"
        _pieces.delete_in(tx, sql, [thread, namespace], checkpoints)


def keep_latest(tx: Transaction, threads: Sequence[str]) -> None:
    _lock(tx, *threads)
    for thread in threads:
        for namespace, lineage in _lineages(tx, thread).items():
            latest = {max(lineage)}
            _remove(tx, thread, namespace, lineage.keys() - latest - _needed_by(lineage, latest))
        _pieces.sweep(tx, thread)


def delete_for_runs(tx: Transaction, app: str, graph_runs: Collection[str]) -> None:
    sql = "FROM waypost_graph_checkpoints WHERE thread >= ? AND thread < ? AND graph_run IN"
    doomed: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for thread, namespace, checkpoint in _pieces.select_in(tx, _KEY, sql, _bounds(app), graph_runs):
        doomed[thread][namespace].add(checkpoint)
    _lock(tx, *doomed)
    for thread, namespaces in doomed.items():
        for namespace, lineage in _lineages(tx, thread).items():
            if needed := namespaces[namespace] & _needed_by(lineage, lineage.keys() - namespaces[namespace]):
                raise UsageError(
                    f"Nothing was deleted: a later checkpoint of thread {id_of(thread)} rebuilds a DeltaChannel from "
                    f"checkpoint {max(needed)} of these runs. Delete the later runs with them, or prune the thread."
                )
            _remove(tx, thread, namespace, namespaces[namespace])
        _pieces.sweep(tx, thread)
