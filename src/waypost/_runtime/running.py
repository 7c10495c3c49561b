"""`workflow.run` and `workflow.start`: claim the run, or wait for whoever has it, and report how it ended."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from waypost._errors import RunBlocked, RunCancelled, RunFailed, RunStopped, RunWaiting, Undecodable, UsageError
from waypost._journal import report
from waypost._journal.explanation import Situation
from waypost._journal.records import MAX_CRASHES, Call, Run, check_id
from waypost._journal.states import Reason, Status
from waypost._runtime import context, ending, hosts
from waypost._runtime.definitions import WorkflowDefinition
from waypost._runtime.drivers import Driver, raise_pending_cancellation
from waypost._runtime.engine import Engine, Lease
from waypost._runtime.execution import Execution
from waypost._runtime.outcomes import Outcome, Sealed
from waypost._runtime.signatures import Arguments
from waypost._runtime.wakeups import Signal
from waypost._store import calls, runs, situations
from waypost._store.transaction import Transaction

_FINAL = (Status.COMPLETED, Status.CANCELLED)
_STOPS: dict[Status, type[RunStopped]] = {
    Status.WAITING: RunWaiting,
    Status.BLOCKED: RunBlocked,
    Status.FAILED: RunFailed,
    Status.CANCELLED: RunCancelled,
}
_LONGEST_POLL_SECONDS = 0.1


@dataclass
class _Claim:
    lease: Lease
    input: bytes
    recorded: list[Call]


class Runner:
    """One caller's wish for the outcome of one run. With `arguments` of None, the run must exist already."""

    def __init__(self, driver: Driver, workflow: WorkflowDefinition, run_id: str, arguments: Arguments | None) -> None:
        self._driver = driver
        self._workflow = workflow
        self._id = check_id(run_id)
        self._live = arguments or {}
        if missing := workflow.unrecorded.intersection(workflow.signature.required) - self._live.keys():
            raise UsageError(f"{workflow.name} needs {min(missing)}, which is unrecorded; give the whole input again.")
        self._digest = None if arguments is None else workflow.fingerprint(arguments).digest
        self._input = None if arguments is None else workflow.store_arguments(arguments)
        self._engine: Engine = workflow.home.engine()

    async def start(self) -> None:
        await self._engine.commit(self._driver, self._find_or_create, "the new run", alone=False)
        raise_pending_cancellation()

    async def run(self) -> Any:
        if context.place.get() is not None and context.run_id() == self._id:
            raise UsageError(f"Run {self._id} cannot run itself: it would wait for its own outcome for ever.")
        engine, pause, watched = self._engine, 0.005, False
        while True:
            with engine.reserve(self._id) as free:
                run, taken = engine.store.read(self._look)
                # Whoever waited for another owner shares that owner's outcome, and does not try again after it.
                if run and (run.status in _FINAL or (watched and run.status in _STOPS and run.owner is None)):
                    if run.status is Status.COMPLETED:
                        return self._result(run)
                    self._raise_if_stopped(engine.store.read(self._situation))
                elif free and not taken and (outcome := await self._drive(run)):
                    return outcome.value
            watched = True
            await self._driver.wait(Signal(), 0, pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

    def _look(self, tx: Transaction) -> tuple[Run | None, bool]:
        run = self._find(tx)
        return run, run is not None and self._engine.is_taken(run, tx.now)

    def _situation(self, tx: Transaction) -> Situation:
        return situations.load(tx, self._engine.store, self._id)

    def _find(self, tx: Transaction) -> Run | None:
        workflow, store = self._workflow, self._engine.store
        run = situations.require(tx, store, self._id) if self._input is None else runs.get(tx, self._id)
        if run and (run.app, run.workflow) != (workflow.home.name, workflow.name):
            raise UsageError(
                f"The id {run.id} belongs to a run of {run.workflow} in the app {run.app}, "
                f"not of {workflow.name} in {workflow.home.name}; choose another id."
            )
        if run and self._digest not in (None, run.input_digest):
            raise UsageError(
                f"Run {run.id} was started with other input; give the same input or none to resume it, "
                "or choose another id."
            )
        return run

    def _find_or_create(self, tx: Transaction) -> Run:
        if run := self._find(tx):
            return run
        workflow = self._workflow
        run = Run(
            *(self._id, workflow.home.name, workflow.name, self._digest or "", Status.QUEUED, tx.now, tx.now),
            *(workflow.location, workflow.source_digest),
        )
        runs.create(tx, run, self._input or b"")
        return run

    def _claim(self, seen: Run | None, tx: Transaction) -> _Claim | Situation | None:
        """Takes the run if it is as we saw it. A Situation says that it has just been blocked."""
        run = self._find_or_create(tx)
        if run.epoch != (seen.epoch if seen else 0) or self._engine.is_taken(run, tx.now):
            return None
        lease = self._engine.take(tx, run)
        if run.location != self._workflow.location:
            runs.set_location(tx, run.id, self._workflow.location)
        if run.crashes >= MAX_CRASHES:
            why = f"its process died {MAX_CRASHES} times in a row with no new outcome"
            runs.set_status(tx, run.id, Status.BLOCKED, Reason.CRASH_LOOP, {"why": why})
            runs.set_crashes(tx, run, MAX_CRASHES - 1)  # a person who runs it again gets one more try
            lease.release(tx)
            return self._situation(tx)
        if run.status is Status.FAILED and "excuse_after" in run.detail:
            calls.set_aside(tx, run.id, run.detail["retry"], run.epoch)
            calls.excuse_after(tx, run.id, run.detail["excuse_after"])
        runs.set_status(tx, run.id, Status.RUNNING)
        return _Claim(lease, runs.input_of(tx, run.id), calls.load(tx, run.id))

    async def _drive(self, seen: Run | None) -> Outcome | None:
        """The run's result, or None if someone else has it now. Raises for every other way to end."""
        claim = await self._engine.commit(self._driver, functools.partial(self._claim, seen), "the claim of the run")
        if not isinstance(claim, _Claim):
            raise_pending_cancellation()
            self._raise_if_stopped(claim)
            return None
        self._engine.keep(claim.lease)
        execution = Execution(claim.lease, claim.recorded)
        outcome = await self._execute(execution, claim.input)
        raise_pending_cancellation()
        trouble = execution.trouble
        if trouble and not isinstance(trouble, Exception):
            raise asyncio.CancelledError if isinstance(trouble, Sealed) else trouble
        if execution.released and execution.situation is None:
            return outcome
        if trouble and not isinstance(trouble, runs.Superseded) and not execution.released:
            raise trouble
        self._raise_if_stopped(execution.situation, outcome.error)
        return None

    async def _execute(self, execution: Execution, stored_input: bytes) -> Outcome:
        driver, workflow, outcome = self._driver, self._workflow, Outcome()
        hosting = hosts.hosting_async_def if workflow.is_async else hosts.hosting_def
        async with hosting(execution) as play:
            try:
                raise_pending_cancellation()
                try:
                    args, kwargs = workflow.signature.unbind(workflow.restore_arguments(stored_input, self._live))
                except Undecodable as error:
                    await execution.block(driver, Reason.UNDECODABLE, {"why": f"its input cannot be read: {error}"})
                outcome = await play(functools.partial(workflow.function, *args, **kwargs))
                await ending.finish(driver, execution, workflow, outcome)
            except BaseException as stop:
                if not (isinstance(stop, Sealed) and execution.sealed):
                    execution.stop(stop)
            if not execution.released:
                await execution.leave(driver.firm())
        return outcome

    def _result(self, run: Run) -> Any:
        try:
            return self._workflow.home.codec.load(run.outcome or b"")
        except Undecodable as error:
            raise Undecodable(f"Run {run.id} has completed, but its result cannot be read: {error}.") from None

    def _raise_if_stopped(self, situation: Situation | None, first: BaseException | None = None) -> None:
        if situation is None or situation.run.status not in _STOPS:
            return
        run, cause = situation.run, first
        if run.status is Status.FAILED:
            with contextlib.suppress(Undecodable):
                cause = self._workflow.home.codec.load_error(run.outcome or b"")
                cause.__traceback__ = first.__traceback__ if first else None
        else:
            cause = None
        raise _STOPS[run.status](report.alert(situation), run.id, run.reason and str(run.reason)) from cause
