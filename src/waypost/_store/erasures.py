"""The SQL that follows a memory into the runs that used it, and out of the store's files."""

from collections.abc import Iterable
from hashlib import blake2b

from waypost._store.memories import Scope
from waypost._store.transaction import Transaction


def _digest(key: str) -> str:
    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


def note_use(tx: Transaction, scope: Scope, keys: Iterable[str], run_id: str) -> None:
    """The run has read or written these. It is noted in digests, which may outlast the memories."""
    path = scope.path
    for key in sorted(set(keys)):
        tx.execute("INSERT INTO waypost_uses VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (path, _digest(key), run_id))


def has_used(tx: Transaction, scope: Scope, keys: Iterable[str], run_id: str) -> bool:
    sql, path = "SELECT 1 FROM waypost_uses WHERE path = ? AND key = ? AND run = ?", scope.path
    return all(rows.fetchone() for rows in [tx.execute(sql, (path, _digest(key), run_id)) for key in keys])


def users(tx: Transaction, scope: Scope, key: str | None) -> list[str]:
    if key is None:
        rows = tx.execute("SELECT DISTINCT run FROM waypost_uses WHERE path >= ? AND path < ?", scope.span)
    else:
        rows = tx.execute("SELECT run FROM waypost_uses WHERE path = ? AND key = ?", (scope.path, _digest(key)))
    return sorted(run_id for (run_id,) in rows)


def owe_scrub(tx: Transaction, memory: Scope) -> None:
    tx.execute("UPDATE waypost_collections SET erasures = erasures + 1 WHERE id = ?", (memory.id,))


def owed(tx: Transaction) -> list[tuple[int, str]]:
    return tx.execute("SELECT erasures, id FROM waypost_collections WHERE erasures > scrubbed").fetchall()


def mark_scrubbed(tx: Transaction, paid: Iterable[tuple[int, str]]) -> None:
    for count, memory_id in paid:
        tx.execute(
            "UPDATE waypost_collections SET scrubbed = ? WHERE id = ? AND scrubbed < ?", (count, memory_id, count)
        )
