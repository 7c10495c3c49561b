"""The SQL that removes old records, and that follows a memory into the runs that used it."""

from collections.abc import Collection, Iterable
from hashlib import blake2b

from waypost._journal.records import LAST_NUMBER
from waypost._store.interface import Columns, Transaction, escape
from waypost._store.queries import forks
from waypost._store.tables import conversations, counts, large_values
from waypost._store.tables.memory.memories import Scope
from waypost._values import blobs

_IS_ENDED = "status IN ('completed', 'failed', 'cancelled')"
_DAY_SECONDS = 86_400
_OUTCOME = Columns("waypost_runs", "outcome id")


def _of(app: str | None) -> tuple[str, list[str]]:
    return ("", []) if app is None else (" AND app = ?", [escape(app)])


def ended(tx: Transaction, app: str | None, before: float, *, with_journal: bool) -> list[str]:
    """The runs that ended before this time. `with_journal` leaves out those whose journal has been pruned."""
    of_app, values = _of(app)
    pruned = f"pruned_to {'<' if with_journal else '<='} {LAST_NUMBER}"
    sql = f"SELECT id FROM waypost_runs WHERE {_IS_ENDED} AND {pruned} AND updated_at <= ?{of_app}"
    return [run_id for (run_id,) in tx.execute(sql, (before, *values))]


def still_ended(tx: Transaction, run_ids: list[str], before: float) -> list[str]:
    """Locks and returns those of the runs that have not changed since `before`, and that have no owner."""
    sql = f"SELECT id FROM waypost_runs WHERE id = ? AND {_IS_ENDED} AND updated_at <= ? AND lease_until < ?"
    found = [tx.execute(sql + tx.skip_locked, (run_id, before, tx.now)) for run_id in run_ids]
    return [run_id for rows in found for (run_id,) in rows]


def drop_journal(tx: Transaction, run_id: str) -> None:
    """Deletes a run's journal. The ids of messages stay, so that one which is delivered again is still recognised."""
    conversations.leave_run(tx, run_id)
    forks.drop_threads(tx, run_id)
    tx.execute("DELETE FROM waypost_calls WHERE run = ? AND entry IS NULL", (run_id,))
    tx.execute("DELETE FROM waypost_premises WHERE run = ?", (run_id,))
    tx.execute("DELETE FROM waypost_messages WHERE run = ? AND sender_id IS NULL", (run_id,))
    tx.execute("UPDATE waypost_messages SET value = ?, read_by = coalesce(read_by, 0) WHERE run = ?", (b"", run_id))
    tx.execute("UPDATE waypost_inputs SET args = ? WHERE run = ?", (b"", run_id))
    tx.execute("UPDATE waypost_runs SET pruned_to = ?, epoch = epoch + 1 WHERE id = ?", (LAST_NUMBER, run_id))


def erase_run(tx: Transaction, run_id: str) -> None:
    """Erases a run's values. Its id and its effects stay, because without them the effects could be repeated."""
    drop_journal(tx, run_id)
    sql = "UPDATE waypost_runs SET outcome = ?, detail = NULL WHERE id = ?"
    tx.execute(sql, tx.encrypt(_OUTCOME, (blobs.ERASED, run_id)))
    tx.execute("UPDATE waypost_messages SET refusal = NULL WHERE run = ?", (run_id,))
    for table in ("history", "uses"):
        tx.execute(f"DELETE FROM waypost_{table} WHERE run = ?", (run_id,))


def drop_run(tx: Transaction, run_id: str) -> None:
    counts.retire(tx, run_id)
    forks.drop_threads(tx, run_id)
    conversations.leave_run(tx, run_id)
    for table in ("calls", "premises", "messages", "history", "inputs", "uses", "fenced"):
        tx.execute(f"DELETE FROM waypost_{table} WHERE run = ?", (run_id,))
    tx.execute("DELETE FROM waypost_runs WHERE id = ?", (run_id,))


def looping(tx: Transaction, app: str | None, checkpoints: int) -> list[str]:
    """The unfinished runs that have gained at least this many checkpoints since they were last pruned."""
    of_app, values = _of(app)
    sql = (
        f"SELECT id FROM waypost_runs WHERE status IN ('queued', 'running', 'waiting', 'blocked'){of_app} AND ? <= "
        "(SELECT count(*) FROM waypost_calls WHERE run = id AND kind = 'checkpoint' AND number > pruned_to)"
    )
    return [run_id for (run_id,) in tx.execute(sql, (*values, checkpoints))]


def drop_calls(tx: Transaction, run_id: str, numbers: Collection[int], horizon: int) -> None:
    conversations.detach(tx, run_id, set(numbers))
    for number in numbers:
        tx.execute("DELETE FROM waypost_calls WHERE run = ? AND number = ? AND entry IS NULL", (run_id, number))
    tx.execute("UPDATE waypost_runs SET pruned_to = ? WHERE id = ? AND pruned_to < ?", (horizon, run_id, horizon))


def drop_read_messages(tx: Transaction, run_id: str, horizon: int) -> None:
    """Deletes messages that were read before call `horizon`. A race may still put a later one back."""
    gone = "run = ? AND read_by < ? AND read_by NOT IN (SELECT number FROM waypost_calls WHERE run = ?)"
    tx.execute(f"DELETE FROM waypost_messages WHERE {gone} AND sender_id IS NULL", (run_id, horizon, run_id))
    tx.execute(
        f"UPDATE waypost_messages SET value = ? WHERE {gone} AND length(value) > 0", (b"", run_id, horizon, run_id)
    )


def drop_unused_blobs(tx: Transaction, most: int) -> int:
    """Each value is checked again once it is locked, as a call that refers to it may have been committed meanwhile."""
    unused = "NOT EXISTS (SELECT 1 FROM waypost_calls WHERE blob_digest = kept.digest)"
    sql = f"SELECT digest, location FROM waypost_blobs AS kept WHERE {unused} LIMIT ?{tx.skip_locked}"
    dropped = 0
    for digest, location in tx.execute(sql, (most,)).fetchall():
        if tx.execute(f"DELETE FROM waypost_blobs AS kept WHERE digest = ? AND {unused}", (digest,)).rowcount:
            dropped += 1
            if location:
                large_values.add_litter(tx, location, 0)
    return dropped


def drop_unused_bundles(tx: Transaction) -> None:
    unused = "FROM waypost_bundles WHERE NOT EXISTS (SELECT 1 FROM waypost_inputs WHERE bundle = digest)"
    if tx.execute(f"SELECT 1 {unused} LIMIT 1").fetchone():
        if not tx.dialect.has_one_writer:  # a new run that finds its bundle there does not lock the row
            tx.execute("LOCK TABLE waypost_bundles IN SHARE ROW EXCLUSIVE MODE")
        tx.execute(f"DELETE {unused}")


def condemn_litter(tx: Transaction) -> list[str]:
    """Returns the files that can be removed, after making sure that no call can start to refer to them."""
    tx.execute("UPDATE waypost_litter SET since = 0 WHERE since > 0 AND since < ?", (tx.now - _DAY_SECONDS,))
    return [location for (location,) in tx.execute("SELECT location FROM waypost_litter WHERE since = 0")]


def forget_litter(tx: Transaction, location: str) -> None:
    tx.execute("DELETE FROM waypost_litter WHERE location = ?", (location,))


def drop_traces(tx: Transaction) -> None:
    """Deletes the rows left by workers and connections that ended without cleaning up."""
    tx.execute("DELETE FROM waypost_workers WHERE live_until < ?", (tx.now - _DAY_SECONDS,))
    tx.execute("DELETE FROM waypost_receipts WHERE at < ?", (tx.now - 30 * _DAY_SECONDS,))


def _digest(key: str) -> str:
    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


def note_use(tx: Transaction, scope: Scope, keys: Iterable[str], run_id: str) -> None:
    """Records that the run has read or written these keys.

    Only digests are stored, as they may outlast the memories.
    """
    path = scope.path
    for key in sorted(set(keys)):
        tx.execute("INSERT INTO waypost_uses VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (path, _digest(key), run_id))


def has_used(tx: Transaction, scope: Scope, keys: Iterable[str], run_id: str) -> bool:
    sql, path = "SELECT 1 FROM waypost_uses WHERE path = ? AND key = ? AND run = ?", scope.path
    return all(rows.fetchone() for rows in [tx.execute(sql, (path, _digest(key), run_id)) for key in keys])


def runs_that_used(tx: Transaction, scope: Scope, key: str | None) -> list[str]:
    if key is None:
        rows = tx.execute("SELECT DISTINCT run FROM waypost_uses WHERE path >= ? AND path < ?", scope.span)
    else:
        rows = tx.execute("SELECT run FROM waypost_uses WHERE path = ? AND key = ?", (scope.path, _digest(key)))
    return sorted(run_id for (run_id,) in rows)


def owe_scrub(tx: Transaction, memory: Scope) -> None:
    tx.execute("UPDATE waypost_collections SET erasures = erasures + 1 WHERE id = ?", (memory.id,))


def scrubs_owed(tx: Transaction) -> list[tuple[int, str]]:
    return tx.execute("SELECT erasures, id FROM waypost_collections WHERE erasures > scrubbed").fetchall()


def mark_scrubbed(tx: Transaction, paid: Iterable[tuple[int, str]]) -> None:
    for count, memory_id in paid:
        tx.execute(
            "UPDATE waypost_collections SET scrubbed = ? WHERE id = ? AND scrubbed < ?", (count, memory_id, count)
        )
