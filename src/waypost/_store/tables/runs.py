"""The SQL for runs."""

import json
from collections.abc import Iterable
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from waypost._errors import StoreError
from waypost._journal.records import Fork, Run
from waypost._journal.states import Interrupt, Reason, Status
from waypost._store.interface import REPEATABLE, Columns, Transaction, escape, unescape
from waypost._store.tables import counts

_FIELDS = (
    "id app workflow input_digest status created_at updated_at location source_digest version interrupt reason detail "
    "wake_at owner epoch lease_until crashes tokens cost queue priority line ticket behind pruned_to format "
    "fork"
)
WITHOUT_OUTCOME = Columns("waypost_runs", f"{_FIELDS} NULL")
"""What `from_row` takes, for callers that do not need a run's outcome, which may be large."""
_WHOLE = Columns("waypost_runs", f"{_FIELDS} outcome")
_NEW_INPUT = Columns("waypost_inputs", "run bundle args")
_NEW_BUNDLE = Columns("waypost_bundles", "digest value")
_INPUT = Columns("waypost_inputs", "args") + Columns("waypost_bundles", "value")
_SET_STATUS = Columns("waypost_runs", "status reason detail outcome wake_at updated_at awaits id")


class Superseded(Exception):
    """The run's epoch has changed: another process has acquired or changed the run."""


def from_row(row: Any) -> Run:
    run = Run(**dict(zip(_WHOLE.names, row, strict=True)))
    try:
        run.app, run.workflow, run.location, run.version = map(
            unescape, (run.app, run.workflow, run.location, run.version)
        )
        run.status, run.reason = Status(run.status), Reason(run.reason) if run.reason else None
        run.interrupt, run.detail = (
            Interrupt(run.interrupt) if run.interrupt else None,
            json.loads(str(run.detail or "{}")),
        )
        run.fork = Fork(**json.loads(str(run.fork))) if run.fork else None
    except (TypeError, ValueError):
        raise StoreError(f"The record of run {run.id} is damaged; restore the store from a backup.") from None
    return run


def get(tx: Transaction, run_id: str) -> Run | None:
    """In a write, this locks the run, so what is then read of the run and its calls stays true until the commit."""
    row = tx.select(_WHOLE, f"FROM waypost_runs WHERE id = ?{tx.for_update}", (run_id,)).fetchone()
    return from_row(row) if row else None


def count(tx: Transaction, app: str, status: Status) -> int:
    sql = "SELECT count(*) FROM waypost_runs WHERE status = ? AND app = ? AND fork IS NULL"
    return int(tx.execute(sql, (status.value, escape(app))).fetchone()[0])


def newest(tx: Transaction, status: Status | None, limit: int | None) -> list[Run]:
    """Runs without their outcomes, newest first."""
    where, values = ("WHERE status = ?", [str(status)]) if status else ("", [])
    sql = f"FROM waypost_runs {where} ORDER BY created_at DESC, id DESC LIMIT ?"
    return [from_row(row) for row in tx.select(WITHOUT_OUTCOME, sql, (*values, min(limit or 2**62, 2**62))).fetchall()]


def create(tx: Transaction, run: Run, args: bytes, bundle: bytes) -> None:
    """If the run has a `serial_by` key, call `queues.take_ticket` first."""
    tx.execute(
        "INSERT INTO waypost_runs (id, app, workflow, input_digest, status, created_at, updated_at, location, "
        "source_digest, version, owner, epoch, lease_until, queue, priority, line, ticket, behind, format, fork, "
        f"crashes, nudged, generation) VALUES ({'?, ' * 20}0, 0, {counts.NEXT_GENERATION})",
        (
            *(run.id, escape(run.app), escape(run.workflow), run.input_digest, str(run.status)),
            *(run.created_at, run.updated_at, escape(run.location), run.source_digest, escape(run.version)),
            *(run.owner, run.epoch, run.lease_until, run.queue, run.priority, run.line, run.ticket, run.behind),
            *(run.format, run.fork and json.dumps(run.fork._asdict())),
        ),
    )
    tx.insert(_NEW_INPUT, (run.id, _keep_bundle(tx, bundle), args))
    if run.status is Status.QUEUED:
        tx.wake()


def _keep_bundle(tx: Transaction, bundle: bytes) -> str:
    digest = blake2b(bundle, digest_size=16).hexdigest()
    tx.insert(_NEW_BUNDLE, (digest, bundle), "ON CONFLICT DO NOTHING")
    return digest


def input_of(tx: Transaction, run_id: str) -> tuple[bytes, bytes]:
    """Returns the run's arguments and its bundle. If they are missing, both are empty, and fail to decode."""
    sql = "FROM waypost_inputs JOIN waypost_bundles ON digest = bundle WHERE run = ?"
    args, bundle = tx.select(_INPUT, sql, (run_id,)).fetchone() or (b"", b"")
    return args, bundle


def pin(tx: Transaction, run_id: str, version: str, source_digest: str, bundle: bytes) -> None:
    sql = "UPDATE waypost_runs SET version = ?, source_digest = ? WHERE id = ?"
    tx.execute(sql, (escape(version), source_digest, run_id))
    tx.execute("UPDATE waypost_inputs SET bundle = ? WHERE run = ?", (_keep_bundle(tx, bundle), run_id))


def hold(tx: Transaction, run_id: str, epoch: int, *, progress: bool = False) -> Interrupt | None:
    """The epoch check that comes before every write to a run. Raises Superseded if the epoch has changed.

    Returns the pending pause or cancel, which costs nothing when there is none. `progress` says that a new outcome is
    being recorded, which resets the count of crashes.
    """
    sql = f"UPDATE waypost_runs SET crashes = {'0' if progress else 'crashes'} WHERE id = ? AND epoch = ?"
    if tx.execute(f"{sql} AND interrupt IS NULL", (run_id, epoch)).rowcount:
        return None
    if not tx.execute(sql, (run_id, epoch)).rowcount:
        raise Superseded
    return interrupt_of(tx, run_id)


def interrupt_of(tx: Transaction, run_id: str) -> Interrupt | None:
    row = tx.execute("SELECT interrupt FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()
    return Interrupt(row[0]) if row and row[0] else None  # a prune or a failover may have removed the run


def set_interrupt(tx: Transaction, run_id: str, interrupt: Interrupt | None) -> None:
    tx.execute("UPDATE waypost_runs SET interrupt = ? WHERE id = ?", (interrupt and str(interrupt), run_id))


def nudge(tx: Transaction, run: Run) -> None:
    """Tells a run that something it may be waiting for has arrived. An owner that is about to suspend it sees this."""
    tx.execute("UPDATE waypost_runs SET nudged = nudged + 1 WHERE id = ?", (run.id,))
    if run.status is Status.WAITING and run.reason is not Reason.PAUSED:
        set_status(tx, run.id, Status.QUEUED)


def was_nudged(tx: Transaction, run_id: str) -> bool:
    """Whether the run has been nudged since it was last acquired."""
    return bool(tx.execute("SELECT nudged FROM waypost_runs WHERE id = ?", (run_id,)).fetchone()[0])


def news(tx: Transaction, owner: str) -> list[tuple[str, Interrupt | None, int]]:
    """For each run of this owner, returns its id, its pending pause or cancel, and how often it was nudged."""
    rows = tx.execute("SELECT id, interrupt, nudged FROM waypost_runs WHERE status = 'running' AND owner = ?", (owner,))
    return [(run_id, Interrupt(interrupt) if interrupt else None, nudged) for run_id, interrupt, nudged in rows]


def next_epoch(tx: Transaction, run: Run) -> int:
    """An epoch is the time in microseconds. A counter would repeat when an id is reused or a backup is restored."""
    return max(run.epoch + 1, int(tx.now * 1e6))


def set_owner(tx: Transaction, run: Run, owner: str, lease_seconds: float) -> None:
    """Hands a run that is locked to a new owner under a new epoch. `run` is updated to match."""
    run.owner, run.lease_until, run.epoch = owner, tx.now + lease_seconds, next_epoch(tx, run)
    sql = "UPDATE waypost_runs SET owner = ?, lease_until = ?, epoch = ?, nudged = 0 WHERE id = ?"
    tx.execute(sql, (owner, run.lease_until, run.epoch, run.id))


def renew(tx: Transaction, epochs: Iterable[tuple[str, int]], lease_seconds: float) -> list[bool]:
    """Extends the leases, and returns for each run whether its epoch is still the given one."""
    sql = f"{REPEATABLE}UPDATE waypost_runs SET lease_until = ? WHERE id = ? AND epoch = ?"
    renewals = [tx.execute(sql, (tx.now + lease_seconds, run_id, epoch)) for run_id, epoch in epochs]
    return [bool(renewal.rowcount) for renewal in renewals]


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
    text, awaits = (json.dumps(detail), detail.get("holder", [None])[0]) if detail else (None, None)
    tx.execute(
        "UPDATE waypost_runs SET status = ?, reason = ?, detail = ?, outcome = ?, wake_at = ?, updated_at = ?, "
        "awaits = ? WHERE id = ?",
        tx.encrypt(_SET_STATUS, (str(status), reason and str(reason), text, outcome, wake_at, tx.now, awaits, run_id)),
    )
    if status is Status.QUEUED:
        tx.wake()


def awaiting(tx: Transaction, run_id: str) -> list[Run]:
    """The runs that are blocked because this run holds a `once_per` key whose effect is in doubt."""
    sql = f"FROM waypost_runs WHERE awaits = ?{tx.for_update}"
    # Runs from format 1 get their `awaits` here.
    for run in map(from_row, tx.select(WITHOUT_OUTCOME, sql, ("",)).fetchall()):
        tx.execute("UPDATE waypost_runs SET awaits = ? WHERE id = ?", (run.detail.get("holder", [None])[0], run.id))
    return [from_row(row) for row in tx.select(WITHOUT_OUTCOME, sql, (run_id,)).fetchall()]


def exists(tx: Transaction, run_id: str) -> bool:
    return tx.execute("SELECT 1 FROM waypost_runs WHERE id = ?", (run_id,)).fetchone() is not None


def release(tx: Transaction, run_id: str) -> None:
    """Leaves the run without an owner, and changes its epoch so that the former owner can write no more."""
    sql = "UPDATE waypost_runs SET owner = NULL, lease_until = 0, epoch = epoch + 1, updated_at = ? WHERE id = ?"
    tx.execute(sql, (tx.now, run_id))
