"""Checking unfinished runs against new code, and moving a run to it."""

import contextvars
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from waypost._errors import UsageError
from waypost._journal.premises import Premise
from waypost._journal.records import LAST_NUMBER, Event, Run
from waypost._journal.states import FINAL, Reason, Status
from waypost._operations.audit_log import Deed, check_reason
from waypost._operations.decisions import decider, take_from_owner
from waypost._runtime.declarations.base import DeclaringApp, extended_bundle, newest_workflows, stored_bundle
from waypost._runtime.effects import renames
from waypost._runtime.runs import dry_runs, worker
from waypost._runtime.runs.dry_runs import Finding
from waypost._store.interface import Transaction
from waypost._store.queries import reports, run_copies
from waypost._store.store import Store
from waypost._store.tables import calls, history, once_names, premises, runs

_UNFINISHED = (Status.QUEUED, Status.RUNNING, Status.WAITING, Status.BLOCKED)
_AT_ONCE = 16  # a replay that diverges spends seconds in waiting


def check(store: Store, home: DeclaringApp) -> list[Finding]:
    workflows = worker.drivable(home)

    def check_one(run_id: str) -> Finding:
        run, rows, held = store.read(lambda tx: _copy(tx, store, run_id))
        return dry_runs.dry_run(home, workflows.get((run.workflow, run.version)), run, rows, held)

    unfinished = store.read(lambda tx: [run for status in _UNFINISHED for run in runs.newest(tx, status, None)])
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        findings = list(
            pool.map(check_one, sorted(run.id for run in unfinished if run.app == home.name and not run.fork))
        )
    findings += _of_other_apps(unfinished, {name for name, _ in workflows})
    return findings + store.read(lambda tx: list(_renames(tx, store, home)))


def _of_other_apps(unfinished: list[Run], workflows: set[str]) -> Iterator[Finding]:
    """The runs that may be this app's under a former name. Another app that shares the store would look the same."""
    declared = {app.name for app in list(renames.loaded)}
    for run in sorted(unfinished, key=lambda run: run.id):
        if run.app not in declared and run.workflow in workflows and not run.fork:
            why = (
                f"It belongs to the app {run.app}, which this code does not declare. If that is this app renamed, "
                "restore the name, or the run cannot resume. If it is another app, import its module in this code."
            )
            yield Finding(run.id, run.workflow, "unverified", why)


def _renames(tx: Transaction, store: Store, home: DeclaringApp) -> Iterator[Finding]:
    """Each is reported on one of the runs whose keys would no longer be honoured."""
    for effect, name in renames.suspected(home, once_names.ask(tx)()):
        for run_id, _ in calls.holders_named(tx, name.effect, "", 1):
            why = f"It holds a once_per key for {renames.shown(effect, name)}, which this code does not declare."
            workflow = reports.require(tx, store, run_id).workflow
            yield Finding(run_id, workflow, "renamed", f"{why} {renames.advice(effect, name)}")


def _copy(tx: Transaction, store: Store, run_id: str) -> tuple[Run, run_copies.Rows, list[Premise]]:
    sources = [each.read.source for each in premises.one_of_each_source(tx, run_id)]
    held = [each for source in sources for each in premises.due(tx, run_id, source, LAST_NUMBER, is_approved=True)]
    return reports.require(tx, store, run_id), run_copies.read(tx, run_id), held


def upgrade(
    store: Store, home: DeclaringApp, run_id: str, by: str | None, reason: str | None, *, strict: bool
) -> Finding:
    finding = _upgrade(store, home, run_id, by, reason, strict)
    if not passes(finding, strict):
        hint = " To upgrade it all the same, give --no-strict (strict=False)." * (finding.verdict == "unverified")
        raise UsageError(f"Run {run_id} was not upgraded ({finding.verdict}). {finding.why}{hint}")
    return finding


def upgrade_all(store: Store, home: DeclaringApp, by: str | None, reason: str | None, *, strict: bool) -> list[Finding]:
    """Upgrades each unfinished run that is behind the code. One that cannot be moved does not stop the others."""
    by, reason = decider("all", by), check_reason(reason)
    current = {(name, found.version) for found in newest_workflows(home) for name in found.names}
    bundle = stored_bundle(home)

    def behind(tx: Transaction) -> list[Run]:
        every = [run for status in _UNFINISHED for run in runs.newest(tx, status, None) if run.app == home.name]
        every = [run for run in every if not run.fork]  # its bundle is meant to differ
        return [r for r in every if (r.workflow, r.version) not in current or runs.input_of(tx, r.id)[1] != bundle]

    def upgrade_one(run: Run) -> Finding:
        try:
            return _upgrade(store, home, run.id, by, reason, strict)
        except UsageError as refusal:
            return Finding(run.id, run.workflow, "refused", str(refusal))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        ordered = sorted(store.read(behind), key=lambda run: run.id)
        jobs = [pool.submit(contextvars.copy_context().run, upgrade_one, run) for run in ordered]  # with who is acting
        return [job.result() for job in jobs]


def passes(finding: Finding, strict: bool) -> bool:
    return finding.ok or (finding.verdict == "unverified" and not strict)


def _upgrade(
    store: Store, home: DeclaringApp, run_id: str, by: str | None, reason: str | None, strict: bool
) -> Finding:
    """Moves the run if its finding passes."""
    by, reason = decider(run_id, by), check_reason(reason)
    run, rows, held = store.read(lambda tx: _copy(tx, store, run_id))
    workflow = next((found for found in newest_workflows(home) if run.workflow in found.names), None)
    if run.app != home.name or workflow is None:
        raise UsageError(f"Run {run_id} is of {run.workflow} in the app {run.app}, which this code does not declare.")
    if run.status in FINAL:
        raise UsageError(f"Run {run_id} has ended, so there is nothing to upgrade.")
    bundle = stored_bundle(home)
    if run.fork:  # its bundle is the experiment
        own = store.read(lambda tx: runs.input_of(tx, run_id)[1])
        bundle = extended_bundle(home, own) or own
    with ThreadPoolExecutor(1) as pool:  # the caller may be inside an event loop
        finding = pool.submit(dry_runs.dry_run, home, workflow, run, rows, held, bundle).result()
    if not passes(finding, strict):
        return finding

    deed = Deed("upgrade", run_id, by, reason=reason)

    def move(tx: Transaction) -> None:
        situation = reports.load(tx, store, run_id)
        if situation.live or situation.run.epoch != run.epoch:
            raise UsageError(f"Run {run_id} is being driven; stop it, or use `waypost pause`, before you upgrade it.")
        old, new = (home.codec.load(blob) for blob in (runs.input_of(tx, run_id)[1], bundle))
        changed = ", ".join(key for key in old | new if key not in old or key not in new or old[key] != new[key])
        moved = (
            f"version {run.version or '(none)'} to {workflow.version or '(none)'}; bundle changes: {changed or 'none'}"
        )
        take_from_owner(tx, situation)
        runs.pin(tx, run_id, workflow.version, workflow.source_digest, bundle)
        history.add(tx, run_id, Event("upgrade", by, tx.now, f"{reason} ({moved})" if reason else moved))
        deed.record(tx, version=workflow.version or None)
        if run.reason in (Reason.VERSION_MISSING, Reason.DIVERGED):
            runs.set_status(tx, run_id, Status.QUEUED)

    store.write(move)
    return finding
