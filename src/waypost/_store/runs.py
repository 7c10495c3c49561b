"""The SQL for runs."""

import json
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from waypost._errors import StoreError
from waypost._journal.records import Run
from waypost._journal.states import Interrupt, Reason, Status
from waypost._store.transaction import Transaction, escape, unescape

_FIELDS = (
    "id, app, workflow, input_digest, status, created_at, updated_at, location, source_digest, version, interrupt, "
    "reason, detail, wake_at, owner, epoch, lease_until, crashes, tokens, cost"
)
_NAMES = [*_FIELDS.split(", "), "outcome"]


class Superseded(Exception):
    """The run's epoch has moved on: someone else has claimed or changed it."""


def _run(row: Any) -> Run:
    run = Run(**dict(zip(_NAMES, row, strict=True)))
    try:
        run.app, run.workflow, run.location, run.version = map(
            unescape, (run.app, run.workflow, run.location, run.version)
        )
        run.status, run.reason = Status(run.status), Reason(run.reason) if run.reason else None
        run.interrupt, run.detail = (
            Interrupt(run.interrupt) if run.interrupt else None,
            json.loads(str(run.detail or "{}")),
        )
    except (TypeError, ValueError):
        raise StoreError(f"The record of run {run.id} is damaged; restore the store from a backup.") from None
    return run


def get(tx: Transaction, run_id: str) -> Run | None:
    row = tx.execute(f"SELECT {_FIELDS}, outcome FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()
    return _run(row) if row else None


def newest(tx: Transaction, status: Status | None, limit: int | None) -> list[Run]:
    """Runs without their outcomes, newest first."""
    where, values = ("WHERE status = ?", [str(status)]) if status else ("", [])
    sql = f"SELECT {_FIELDS}, NULL FROM waypost_runs {where} ORDER BY created_at DESC, id DESC LIMIT ?"
    return [_run(row) for row in tx.execute(sql, (*values, min(limit or 2**62, 2**62))).fetchall()]


def due(tx: Transaction, app: str, workflows: list[tuple[str, str]], limit: int) -> list[Run]:
    """Runs of these workflows and versions whose time has come or that are queued, and all that are running."""
    known = " OR ".join(["workflow = ? AND (version = ? OR interrupt = 'cancel')"] * len(workflows))
    values = [escape(app), *(escape(part) for workflow in workflows for part in workflow)]
    select = f"SELECT {_FIELDS}, NULL FROM waypost_runs WHERE app = ? AND ({known})"
    rows = [
        *tx.execute(f"{select} AND status = 'running'", values).fetchall(),
        *tx.execute(f"{select} AND wake_at <= ? ORDER BY wake_at LIMIT ?", (*values, tx.now, limit)).fetchall(),
        *tx.execute(f"{select} AND status = 'queued' ORDER BY created_at LIMIT ?", (*values, limit)).fetchall(),
    ]
    return [_run(row) for row in rows]


def create(tx: Transaction, run: Run, args: bytes, bundle: bytes) -> None:
    tx.execute(
        "INSERT INTO waypost_runs (id, app, workflow, input_digest, status, created_at, updated_at, location, "
        "source_digest, version, epoch, lease_until, crashes, nudged) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, 0, 0, 0)",
        (
            *(run.id, escape(run.app), escape(run.workflow), run.input_digest, str(run.status)),
            *(run.created_at, run.updated_at, escape(run.location), run.source_digest, escape(run.version)),
        ),
    )
    tx.execute("INSERT INTO waypost_inputs VALUES (?, ?, ?)", (run.id, _keep_bundle(tx, bundle), args))


def _keep_bundle(tx: Transaction, bundle: bytes) -> str:
    digest = blake2b(bundle, digest_size=16).hexdigest()
    tx.execute("INSERT INTO waypost_bundles VALUES (?, ?) ON CONFLICT DO NOTHING", (digest, bundle))
    return digest


def input_of(tx: Transaction, run_id: str) -> bytes:
    args: bytes = tx.execute("SELECT args FROM waypost_inputs WHERE run = ?", (run_id,)).fetchone()[0]
    return args


def bundle_of(tx: Transaction, run_id: str) -> bytes:
    sql = "SELECT value FROM waypost_bundles JOIN waypost_inputs ON digest = bundle WHERE run = ?"
    bundle: bytes = tx.execute(sql, (run_id,)).fetchone()[0]
    return bundle


def pin(tx: Transaction, run_id: str, version: str, source_digest: str, bundle: bytes) -> None:
    sql = "UPDATE waypost_runs SET version = ?, source_digest = ? WHERE id = ?"
    tx.execute(sql, (escape(version), source_digest, run_id))
    tx.execute("UPDATE waypost_inputs SET bundle = ? WHERE run = ?", (_keep_bundle(tx, bundle), run_id))


def hold(tx: Transaction, run_id: str, epoch: int, *, progress: bool = False) -> Interrupt | None:
    """The fence that comes before every write to a run. `progress` says that a new outcome is being recorded.

    It also brings word of a pause or a cancel, at no cost when there is none.
    """
    sql = f"UPDATE waypost_runs SET crashes = {'0' if progress else 'crashes'} WHERE id = ? AND epoch = ?"
    if tx.execute(f"{sql} AND interrupt IS NULL", (run_id, epoch)).rowcount:
        return None
    if not tx.execute(sql, (run_id, epoch)).rowcount:
        raise Superseded
    return interrupt_of(tx, run_id)


def interrupt_of(tx: Transaction, run_id: str) -> Interrupt | None:
    (interrupt,) = tx.execute("SELECT interrupt FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()
    return Interrupt(interrupt) if interrupt else None


def set_interrupt(tx: Transaction, run_id: str, interrupt: Interrupt | None) -> None:
    tx.execute("UPDATE waypost_runs SET interrupt = ? WHERE id = ?", (interrupt and str(interrupt), run_id))


def nudge(tx: Transaction, run: Run) -> None:
    """Tells a run that something it may be waiting for has come. An owner that is about to suspend it sees this."""
    tx.execute("UPDATE waypost_runs SET nudged = 1 WHERE id = ?", (run.id,))
    if run.status is Status.WAITING and run.reason is not Reason.PAUSED:
        set_status(tx, run.id, Status.QUEUED)


def was_nudged(tx: Transaction, run_id: str) -> bool:
    """Since it was last claimed."""
    return bool(tx.execute("SELECT nudged FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()[0])


def set_owner(tx: Transaction, run: Run, owner: str, lease_seconds: float) -> None:
    """Hands the run to a new owner under a new epoch. `run` is updated to match."""
    lease_until = tx.now + lease_seconds
    sql = "UPDATE waypost_runs SET owner = ?, lease_until = ?, epoch = epoch + 1, nudged = 0 WHERE id = ? AND epoch = ?"
    if not tx.execute(sql, (owner, lease_until, run.id, run.epoch)).rowcount:
        raise Superseded
    run.owner, run.lease_until, run.epoch = owner, lease_until, run.epoch + 1


def renew(tx: Transaction, run_id: str, epoch: int, lease_seconds: float) -> bool:
    sql = "UPDATE waypost_runs SET lease_until = ? WHERE id = ? AND epoch = ?"
    return bool(tx.execute(sql, (tx.now + lease_seconds, run_id, epoch)).rowcount)


def set_crashes(tx: Transaction, run: Run, crashes: int) -> None:
    tx.execute("UPDATE waypost_runs SET crashes = ? WHERE id = ?", (crashes, run.id))
    run.crashes = crashes


def add_spending(tx: Transaction, run_id: str, tokens: int, cost: Decimal) -> tuple[int, Decimal]:
    """Returns the run's totals."""
    row = tx.execute("SELECT tokens, cost FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()
    tokens, cost = min(row[0] + tokens, 2**63 - 1), Decimal(row[1]) + cost
    tx.execute("UPDATE waypost_runs SET tokens = ?, cost = ? WHERE id = ?", (tokens, str(cost), run_id))
    return tokens, cost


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
