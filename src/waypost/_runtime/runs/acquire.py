"""Acquires a run for this process in one transaction, or records in its status why it cannot be driven."""

import logging
from dataclasses import dataclass

from waypost._journal.explanation import Situation
from waypost._journal.records import MAX_CRASHES, Call, Run
from waypost._journal.states import Interrupt, Reason, State, Status
from waypost._runtime.declarations.base import WorkflowDefinition, extended_bundle
from waypost._runtime.leases import Engine, Lease
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.tables import calls, history, queues, runs

_log = logging.getLogger("waypost")


@dataclass
class AcquiredRun:
    """All that an execution needs in order to start."""

    workflow: WorkflowDefinition
    lease: Lease
    input: bytes
    recorded: list[Call]


def new_run(
    tx: Transaction, engine: Engine, workflow: WorkflowDefinition, run: Run, args: bytes, bundle: bytes
) -> AcquiredRun | None:
    """Creates a run and acquires it. Returns None if it must wait behind another run with its `serial_by` key."""
    queues.take_ticket(tx, run)
    if not run.behind:
        run.status, run.owner, run.epoch = Status.RUNNING, engine.owner, runs.next_epoch(tx, run)
        run.lease_until = tx.now + engine.lease_seconds
    runs.create(tx, run, args, bundle)
    if run.behind:
        return None
    lease = Lease(engine, run, engine.salt(tx, run), [], 0, 0, is_first=True)
    lease.bundle = bundle
    return AcquiredRun(workflow, lease, args, [])


def existing_run(
    tx: Transaction, engine: Engine, declared: WorkflowDefinition, run: Run
) -> AcquiredRun | Situation | None:
    """Acquires a run that the caller has locked and reserved, and that no live process owns.

    Returns None if it must wait behind another run with its `serial_by` key. If it is paused or has to be blocked,
    returns its `Situation` and releases it again.
    """
    queues.rejoin_line(tx, run)
    if run.status is Status.FAILED and run.detail.get("retry") and not run.interrupt:
        history.retry(tx, run, history.AUTOMATIC)
    if run.behind:
        if run.status is Status.FAILED:
            runs.set_status(tx, run.id, Status.QUEUED)
        return None
    is_new = run.epoch == 0
    lease = engine.take(tx, run)
    if run.location != declared.location:
        runs.set_location(tx, run.id, declared.location)
    # A cancel runs none of the workflow's code, so any version will do.
    workflow = declared if run.interrupt is Interrupt.CANCEL else declared.at_version(run.version)
    recorded = [] if is_new else calls.load(tx, run.id, without=lease.folded)
    if lease.folded and any(call.state is State.DAMAGED for call in recorded):
        recorded = calls.load(tx, run.id)
    damaged = [call for call in recorded if call.state is State.DAMAGED]
    if beyond_repair := next((call for call in damaged if call.entry), None):
        why = f"the record of call {beyond_repair.number} is not as it was written, and cannot be made again"
        runs.set_status(tx, run.id, Status.BLOCKED, Reason.DAMAGED, {"why": why})
    elif run.interrupt is Interrupt.PAUSE:
        reports.set_paused(tx, run.id)
    elif workflow is None:
        why = f"it needs version {run.version!r} of {run.workflow}, which is not loaded"
        runs.set_status(tx, run.id, Status.BLOCKED, Reason.VERSION_MISSING, {"why": why})
    elif run.crashes >= MAX_CRASHES:
        why = f"its process died {MAX_CRASHES} times in a row with no new outcome"
        runs.set_status(tx, run.id, Status.BLOCKED, Reason.CRASH_LOOP, {"why": why})
        runs.set_crashes(tx, run, MAX_CRASHES - 1)  # a person who runs it again gets one more try
    else:
        if damaged:
            _log.warning("Run %s cannot use the record of call %s, which is damaged.", run.id, damaged[0].number)
            history.recover(tx, run.id, recorded)
            recorded = calls.load(tx, run.id)
        runs.set_status(tx, run.id, Status.RUNNING)
        args, lease.bundle = runs.input_of(tx, run.id)
        if extended := extended_bundle(workflow.home, lease.bundle):
            runs.pin(tx, run.id, run.version, run.source_digest, extended)
            lease.bundle = extended
        return AcquiredRun(workflow, lease, args, recorded)
    lease.release(tx)
    return reports.load(tx, engine.store, run.id)
