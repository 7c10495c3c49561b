"""The SQL for runs."""

import json
from typing import Any

from waypost._journal.records import Run
from waypost._journal.states import Reason, Status
from waypost._store.transaction import Transaction, escape, unescape

_FIELDS = (
    "id, app, workflow, input_digest, status, created_at, updated_at, location, source_digest, reason, detail, "
    "wake_at, owner, epoch, lease_until, crashes"
)


class Superseded(Exception):
    """The run's epoch has moved on: someone else has claimed or changed it."""


def _run(row: Any) -> Run:
    id_, app, workflow, digest, status, created, updated, location, source, reason, detail, *ownership, outcome = row
    return Run(
        *(id_, unescape(app), unescape(workflow), digest, Status(status), created, updated, unescape(location), source),
        *(Reason(reason) if reason else None, json.loads(detail) if detail else {}, outcome),
        *ownership,
    )


def get(tx: Transaction, run_id: str) -> Run | None:
    row = tx.execute(f"SELECT {_FIELDS}, outcome FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()
    return _run(row) if row else None


def newest(tx: Transaction, status: Status | None, limit: int | None) -> list[Run]:
    """Runs without their outcomes, newest first."""
    where, values = ("WHERE status = ?", [str(status)]) if status else ("", [])
    sql = f"SELECT {_FIELDS}, NULL FROM waypost_runs {where} ORDER BY created_at DESC, id DESC LIMIT ?"
    return [_run(row) for row in tx.execute(sql, (*values, min(limit or 2**62, 2**62))).fetchall()]


def create(tx: Transaction, run: Run, args: bytes) -> None:
    tx.execute(
        "INSERT INTO waypost_runs (id, app, workflow, input_digest, status, created_at, updated_at, location, "
        "source_digest, epoch, lease_until, crashes) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0, 0, 0)",
        (
            *(run.id, escape(run.app), escape(run.workflow), run.input_digest, str(run.status)),
            *(run.created_at, run.updated_at, escape(run.location), run.source_digest),
        ),
    )
    tx.execute("INSERT INTO waypost_inputs VALUES (?, ?)", (run.id, args))


def input_of(tx: Transaction, run_id: str) -> bytes:
    args: bytes = tx.execute("SELECT args FROM waypost_inputs WHERE run = ?", (run_id,)).fetchone()[0]
    return args


def hold(tx: Transaction, run_id: str, epoch: int, *, progress: bool = False) -> None:
    """The fence that comes before every write to a run. `progress` says that a new outcome is being recorded."""
    crashes = "0" if progress else "crashes"
    sql = f"UPDATE waypost_runs SET crashes = {crashes} WHERE id = ? AND epoch = ?"
    if not tx.execute(sql, (run_id, epoch)).rowcount:
        raise Superseded


def set_owner(tx: Transaction, run: Run, owner: str, lease_seconds: float) -> None:
    """Hands the run to a new owner under a new epoch. `run` is updated to match."""
    lease_until = tx.now + lease_seconds
    sql = "UPDATE waypost_runs SET owner = ?, lease_until = ?, epoch = epoch + 1 WHERE id = ? AND epoch = ?"
    if not tx.execute(sql, (owner, lease_until, run.id, run.epoch)).rowcount:
        raise Superseded
    run.owner, run.lease_until, run.epoch = owner, lease_until, run.epoch + 1


def renew(tx: Transaction, run_id: str, epoch: int, lease_seconds: float) -> bool:
    sql = "UPDATE waypost_runs SET lease_until = ? WHERE id = ? AND epoch = ?"
    return bool(tx.execute(sql, (tx.now + lease_seconds, run_id, epoch)).rowcount)


def set_crashes(tx: Transaction, run: Run, crashes: int) -> None:
    tx.execute("UPDATE waypost_runs SET crashes = ? WHERE id = ?", (crashes, run.id))
    run.crashes = crashes


def set_location(tx: Transaction, run_id: str, location: str) -> None:
    tx.execute("UPDATE waypost_runs SET location = ? WHERE id = ?", (escape(location), run_id))


def set_status(
    tx: Transaction,
    run_id: str,
    status: Status,
    reason: Reason | None = None,
    detail: dict[str, Any] | None = None,
    *,
    outcome: bytes | None = None,
    wake_at: float | None = None,
) -> None:
    tx.execute(
        "UPDATE waypost_runs SET status = ?, reason = ?, detail = ?, outcome = ?, wake_at = ?, updated_at = ? "
        "WHERE id = ?",
        (str(status), reason and str(reason), json.dumps(detail) if detail else None, outcome, wake_at, tx.now, run_id),
    )


def release(tx: Transaction, run_id: str) -> None:
    """Leaves the run without an owner, and fences off whoever had it."""
    sql = "UPDATE waypost_runs SET owner = NULL, lease_until = 0, epoch = epoch + 1, updated_at = ? WHERE id = ?"
    tx.execute(sql, (tx.now, run_id))
