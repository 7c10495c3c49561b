"""Reads all that a report on a run needs."""

from dataclasses import replace
from pathlib import Path

from waypost._errors import UnknownRun
from waypost._journal.explanation import Situation
from waypost._journal.records import Run
from waypost._journal.states import UNSETTLED, Reason, Status
from waypost._store import calls, runs, urls
from waypost._store.store import Store
from waypost._store.transaction import Transaction


def require(tx: Transaction, store: Store, run_id: str) -> Run:
    run = runs.get(tx, run_id)
    if run is None:
        raise UnknownRun(f"The store {store.address} has no run {run_id!r}; `waypost list` shows those it has.")
    return run


def load(tx: Transaction, store: Store, run_id: str) -> Situation:
    run = require(tx, store, run_id)
    file, _, workflow = run.location.rpartition(":")
    return Situation(
        run=replace(run, location=f"{urls.nearby(Path(file))}:{workflow}"),
        calls=calls.load(tx, run_id, large_results=False),
        live=store.is_owned(run, tx.now),
        now=tx.now,
        store_option=store.address.option,
    )


def requeue_if_answered(tx: Transaction, store: Store, run_id: str) -> None:
    """Queues a run that was blocked by doubts, if a person need answer none of them now."""
    situation = load(tx, store, run_id)
    if situation.run.reason is not Reason.IN_DOUBT:
        return
    if holder := situation.run.detail.get("holder"):
        call = calls.get(tx, *holder)
        if call and call.state in UNSETTLED and not call.ledger.send_again:
            return
    if not situation.questions:
        runs.set_status(tx, run_id, Status.QUEUED)
    elif (call := situation.questions[0]).number not in situation.run.detail.get("calls", ()):
        detail = {"why": f"{call.name} (call {call.number}) may or may not have happened", "calls": [call.number]}
        runs.set_status(tx, run_id, Status.BLOCKED, Reason.IN_DOUBT, detail)
