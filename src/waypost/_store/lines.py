"""The SQL for one run at a time per key. Runs with one key form a line, in which all but the first are `behind`."""

import json
from hashlib import blake2b

from waypost._journal.records import Run
from waypost._store import runs
from waypost._store.transaction import Transaction


def named(app: str, key: str) -> str:
    return blake2b(json.dumps([app, key]).encode(), digest_size=16).hexdigest()


def take_ticket(tx: Transaction, run: Run) -> None:
    """Gives a run that is about to be created its place."""
    if run.line:
        tx.lock(f"line {run.line}")
        sql = "SELECT max(ticket) FROM waypost_runs WHERE line = ? AND ticket IS NOT NULL"
        (last,) = tx.execute(sql, (run.line,)).fetchone()
        run.ticket, run.behind = (last or 0) + 1, int(last is not None)


def rejoin(tx: Transaction, run: Run) -> None:
    """A run that has ended and is to go on again starts from the back."""
    if run.line and run.ticket is None:
        take_ticket(tx, run)
        tx.execute("UPDATE waypost_runs SET ticket = ?, behind = ? WHERE id = ?", (run.ticket, run.behind, run.id))


def leave_if_ended(tx: Transaction, run_id: str, line: str | None) -> None:
    sql = (
        "UPDATE waypost_runs SET ticket = NULL, behind = 0 "
        "WHERE id = ? AND ticket IS NOT NULL AND status IN ('completed', 'failed', 'cancelled')"
    )
    if line and tx.execute(sql, (run_id,)).rowcount:
        tx.lock(f"line {line}")
        if (following := first(tx, line)) and following.behind:  # its owner may have the row, and want the line
            tx.execute("UPDATE waypost_runs SET behind = 0 WHERE id = ?", (following.id,))
            tx.wake()


def forget(tx: Transaction, run_id: str) -> None:
    tx.execute("UPDATE waypost_runs SET line = NULL, ticket = NULL, behind = 0 WHERE id = ?", (run_id,))


def first(tx: Transaction, line: str) -> Run | None:
    sql = f"SELECT {runs.FIELDS}, NULL FROM waypost_runs WHERE line = ? AND ticket IS NOT NULL ORDER BY ticket LIMIT 1"
    row = tx.execute(sql, (line,)).fetchone()
    return runs.from_row(row) if row else None
