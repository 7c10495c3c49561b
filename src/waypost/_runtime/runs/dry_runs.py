"""Dry runs: replays an in-memory copy of a run against new code, up to where a step, effect or hook would run."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from waypost._errors import RunStopped, Undecodable
from waypost._journal import report
from waypost._journal.documents import error_text
from waypost._journal.explanation import Situation
from waypost._journal.premises import Premise
from waypost._journal.records import Call, Run
from waypost._journal.states import ERRORS, Interrupt, Kind, Reason, State, Status
from waypost._runtime.declarations.base import DeclaringApp, WorkflowDefinition
from waypost._runtime.declarations.effect import effect_named
from waypost._runtime.drivers import ASYNC, BLOCKING
from waypost._runtime.environment import Environment
from waypost._runtime.execution.execution import Execution
from waypost._runtime.leases import Engine
from waypost._runtime.premises import premises
from waypost._runtime.runs.runner import Runner
from waypost._store.addresses import Address
from waypost._store.interface import Transaction
from waypost._store.queries import reports, run_copies
from waypost._store.store import Store
from waypost._store.tables import calls, large_values, queues, runs
from waypost._store.tables.once_names import Name
from waypost._values import blobs

_FAULTS = (Reason.DAMAGED, Reason.DIVERGED, Reason.UNDECODABLE, Reason.VERSION_MISSING)


@dataclass(frozen=True)
class Finding:
    """What new code would do with one unfinished run."""

    run: str
    workflow: str
    verdict: str
    """One of `ok`, `unverified` (the dry run cannot tell), `diverged`, `undecodable`, `version_missing`,
    `undo_missing`, `step_missing`, `renamed`, `failed`, and `refused` (it cannot be upgraded now).
    """
    why: str = ""

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class _DryRunEnvironment(Environment):
    is_dry_run = True


def dry_run(
    home: DeclaringApp,
    workflow: WorkflowDefinition | None,
    run: Run,
    rows: run_copies.Rows,
    held: Sequence[Premise],
    bundle: bytes | None = None,
) -> Finding:
    """Replays a copy of the run's `rows` with `workflow`, and reports what would happen.

    `held` has the premises that the run's next effects may check.
    With a `bundle`, the copy is first upgraded to that bundle and to the version of `workflow`.
    """
    if run.interrupt is Interrupt.CANCEL:
        return Finding(run.id, run.workflow, "ok")
    if workflow is None:
        version = f"version {run.version!r} of " if run.version else ""
        return Finding(run.id, run.workflow, "version_missing", f"The code has no {version}{run.workflow}.")
    environment = _DryRunEnvironment()
    with contextlib.closing(Store(Address(None, keys=()), environment.now, create=True)) as store:

        def prepare(tx: Transaction) -> None:
            run_copies.write(tx, rows)
            runs.release(tx, run.id)
            runs.set_crashes(tx, run, 0)
            queues.forget_line(tx, run.id)
            runs.set_interrupt(tx, run.id, None)
            calls.doubt_sending(tx, run.id)
            if bundle:
                runs.pin(tx, run.id, workflow.version, workflow.source_digest, bundle)

        store.write(prepare)
        engine = Engine(store, environment, 3600, home.patience_seconds)
        with contextlib.closing(engine), contextlib.suppress(RunStopped):
            runner = Runner(ASYNC if workflow.is_async else BLOCKING, workflow, run.id, None, engine=engine)
            try:
                asyncio.run(runner.run()) if workflow.is_async else BLOCKING.run(runner.run())
            finally:
                situation, recorded = store.read(lambda tx: (reports.load(tx, store, run.id), calls.load(tx, run.id)))
    return Finding(run.id, run.workflow, *_judge(home, situation, recorded, held, runner.execution))


def _judge(
    home: DeclaringApp, situation: Situation, recorded: list[Call], held: Sequence[Premise], execution: Execution | None
) -> tuple[str, str]:
    """The verdict and its explanation, from the state in which the dry run has left the copy."""
    run = situation.run
    if run.detail.get("lacks"):
        return "unverified", "Its input has a secret or an unrecorded argument."
    if run.reason in _FAULTS:
        return str(run.reason), report.differences(situation)
    if run.status is Status.FAILED and not run.detail.get("by_call"):
        return "failed", f"It would fail with {error_text(run.outcome)}. {run.detail.get('note', '')}".strip()
    for call in recorded:
        effect = effect_named(home, Name(home.name, call.name))
        if (
            call.in_open_saga
            and call.ledger.has_undo
            and call.ledger.app == home.name
            and not getattr(effect, "undo", None)
        ):
            return "undo_missing", f"Its open saga may need the undo of {call.name} (call {call.number})."
    if execution and run.status is not Status.COMPLETED and (gone := _deleted_step(execution, held)):
        return "step_missing", (
            f"It rests on a result of the step {gone}, which has to be checked again before an effect. Keep that step "
            f'declared, or if it was renamed, declare it with formerly="{gone}".'
        )
    numbers = set(run.detail.get("unclaimed", ()))
    unreached = [call for call in recorded if call.number in numbers]
    is_at_end = execution is not None and not execution.replay.is_catching_up
    if is_at_end and execution and not execution.replay.is_concurrent:  # so no task can still come to these steps
        unreached = [call for call in unreached if call.kind is not Kind.STEP]
    for call in unreached:
        try:
            if call.outcome and _is_plain(call):
                (home.codec.load_error if call.state in ERRORS else home.codec.load)(call.outcome)
        except Undecodable as error:
            return "undecodable", f"The outcome of {call.name} (call {call.number}) cannot be read: {error}."
    owed = [call for call in unreached if call.kind is not Kind.VALUE and not call.excused]
    if owed and not (is_at_end and all(call.kind is Kind.STEP for call in owed)):
        return "unverified", f"It comes to {run.detail['reached'][0]} with {len(owed)} recorded calls still ahead."
    return "ok", ""


def _deleted_step(execution: Execution, held: Sequence[Premise]) -> str | None:
    """The name of a step that gave the run a premise which is still in force, and that the code no longer declares."""
    steps = [each for each in execution.home.definitions.values() if each.kind == "step"]
    declared = {f"step {name}" for step in steps for name in step.names} | set(premises.known(execution.lease).sources)
    sources = (each.read.source for each in held if execution.replay.has_informed(each.call))
    gone = (source for source in sources if source.startswith("step ") and source not in declared)
    return next((source.removeprefix("step ") for source in gone), None)


def _is_plain(call: Call) -> bool:
    """Whether the codec alone can decode the call's outcome, with no type hint and no other record."""
    elsewhere = large_values.digest_in(call.outcome) or (call.outcome or b"").startswith(blobs.SUPPLIED)
    return not elsewhere and call.state is not State.RETRYING and call.kind is not Kind.CHECKPOINT
