"""`workflow.run` and `workflow.start`: acquires a run, or waits for its owner, and reports how it ended."""

import asyncio
import contextlib
import functools
from typing import Any

from waypost._errors import (
    RunBlocked,
    RunCancelled,
    RunFailed,
    RunStopped,
    RunWaiting,
    Undecodable,
    UsageError,
    WrongState,
)
from waypost._journal import report
from waypost._journal.explanation import Situation
from waypost._journal.records import LAST_NUMBER, Run, check_id
from waypost._journal.states import FINAL, Interrupt, Reason, Status
from waypost._policy import fork_rules
from waypost._runtime import sandboxes
from waypost._runtime.declarations.base import RunOptions, WorkflowDefinition, stored_bundle
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, Outcome, Sealed, Signal, raise_pending_cancellation
from waypost._runtime.effects import fakes, undos
from waypost._runtime.execution import context, hosts
from waypost._runtime.execution.execution import Execution
from waypost._runtime.leases import Engine
from waypost._runtime.runs import acquire, finish
from waypost._runtime.runs.acquire import AcquiredRun
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.tables import queues, runs
from waypost._values import credentials

_STOPS: dict[Status, type[RunStopped]] = {
    Status.WAITING: RunWaiting,
    Status.BLOCKED: RunBlocked,
    Status.FAILED: RunFailed,
    Status.CANCELLED: RunCancelled,
}
_LONGEST_POLL_SECONDS = 0.1


class Runner:
    """One request to start a run or to get its outcome. If `arguments` is None, the run must exist already.

    `typed` is the digest of the JSON that the arguments were made from, if they were. The same JSON counts as the same
    input, even if one of its classes has a default that differs each time, such as a timestamp.
    """

    def __init__(
        self,
        driver: Driver,
        workflow: WorkflowDefinition,
        run_id: str,
        arguments: Arguments | None,
        *,
        options: RunOptions = RunOptions(),
        typed: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        if arguments is not None:
            fork_rules.refuse_stray(f"run {workflow.name}")
        self._driver = driver
        self._workflow = workflow
        self._id = check_id(run_id)
        self._live = arguments or {}
        missing = workflow.unrecorded.intersection(workflow.signature.required) - self._live.keys()
        if missing and engine is None:  # a scratch engine's run is blocked instead
            raise UsageError(f"{workflow.name} needs {min(missing)}, which is unrecorded; give the whole input again.")
        fingerprint = None if arguments is None else workflow.fingerprint(arguments, "")
        self._digests = {fingerprint.digest: bool(fingerprint.sensitive)} if fingerprint else {}
        """The digests that identify this input, each with whether it may cover a credential and so needs a salt."""
        if fingerprint and typed:
            self._digests[typed] = True
        self._input = None if arguments is None else workflow.store_arguments(arguments)
        self._bundle = b"" if arguments is None else stored_bundle(workflow.home, options.bundle)
        self._placement = {} if arguments is None else workflow.placement(arguments, options)
        self._engine = engine or workflow.home.engine()
        self._execution: Execution | None = None
        self._interrupted = False
        if here := context.place.get():
            here.execution.has_started_runs = True

    async def start(self) -> None:
        if (here := context.place.get()) and here.execution.fork:
            if self._engine.store.read(self.find) is None:
                what = f"started run {self._id} of {self._workflow.name}"
                await fakes.hold_back_unrecorded(self._driver, here, what, has_id=True)
            return
        await self._engine.commit(self._driver, self.find_or_create, "the new run", alone=False)
        raise_pending_cancellation()

    async def run(self) -> Any:
        """Drives the run, or waits while someone else does. Returns its result, or raises a `RunStopped`."""
        if sandbox := sandboxes.around(self._engine.environment):
            return await sandbox.finish(self._driver, self._engine.store, self._id, self.run_until_stopped)
        return await self.run_until_stopped()

    async def run_until_stopped(self) -> Any:
        engine, pause, watched = self._engine, 0.002, False
        hope_until = engine.environment.now() + engine.patience_seconds
        # Most runs are new, so when others are running, try to acquire it without reading first. That write shares
        # their commit, while a read would block the event loop.
        with engine.reserve(self._id) as free:
            if free and not engine.is_alone and (outcome := await self._acquire_and_drive(None)):
                return outcome.value
        while True:
            with engine.reserve(self._id) as free:
                run, taken = engine.store.read(self._look, snapshot=False)
                if run and run.status is Status.COMPLETED:
                    return self._result(run)
                # After waiting for another owner, report how that owner's execution ended instead of retrying the run.
                if run and (_is_over(run) or (watched and run.status in _STOPS and run.owner is None)):
                    self._raise_if_stopped(engine.store.read(self._situation))
                elif run and run.behind:
                    hope_until = self._wait_in_line(run, hope_until)
                elif free and not taken and (outcome := await self._acquire_and_drive(run)):
                    return outcome.value
            watched = True
            await self._driver.wait(Signal(), 0, pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

    def _wait_in_line(self, run: Run, hope_until: float) -> float:
        """For a run behind another with its key: returns the time until which to keep waiting.

        That time moves on for as long as someone drives the run that is ahead. Once it has passed, raises `RunWaiting`.
        """
        engine, now = self._engine, self._engine.environment.now()
        ahead = engine.store.read(lambda tx: queues.first_in_line(tx, run.line or ""), snapshot=False)
        if ahead and (here := context.place.get()) and here.execution.run_id == ahead.id:
            raise UsageError(f"Run {run.id} has the key of run {ahead.id}, which cannot wait for it; it stays queued.")
        if ahead is None or ahead.id == run.id or engine.store.is_owned(ahead, now):
            return now + engine.patience_seconds
        if now < hope_until and not sandboxes.around(engine.environment):
            return hope_until
        message = (
            f"Run {run.id} ({run.workflow}) is queued behind run {ahead.id}, which has its key and is not being driven."
        )
        raise RunWaiting(message, run.id)

    @property
    def execution(self) -> Execution | None:
        """The latest execution that this runner has driven."""
        return self._execution

    def interrupt(self) -> Execution | None:
        """Stops the run at its next call. It may be called from another thread."""
        self._interrupted = True
        if self._execution:
            self._execution.stop(KeyboardInterrupt())
        return self._execution

    def _look(self, tx: Transaction) -> tuple[Run | None, bool]:
        run = self.find(tx)
        return run, run is not None and self._engine.is_taken(run, tx.now)

    def _situation(self, tx: Transaction) -> Situation:
        return reports.load(tx, self._engine.store, self._id)

    def find(self, tx: Transaction) -> Run | None:
        """The run with this id, if any. Raises `WrongState` if it has another workflow or other input."""
        workflow, store = self._workflow, self._engine.store
        run = runs.get(tx, self._id)
        if run is None and (self._input is None or reports.child_named(tx, self._id)):
            reports.require(tx, store, self._id)
        if run and not (
            run.app == workflow.home.name and (run.workflow == workflow.name or run.workflow in workflow.names)
        ):
            mend = (
                f'If that workflow was renamed, declare it with formerly="{run.workflow}"'
                if run.app == workflow.home.name
                else f"If that app was renamed, give it the name {run.app} again"
            )
            raise WrongState(
                f"The id {run.id} belongs to a run of {run.workflow} in the app {run.app}, not of {workflow.name} in "
                f"{workflow.home.name}. {mend}, and keep this id: a new run would repeat the effects of that one. "
                "Only different work needs a different id."
            )
        if run and self._digests and not self._has_this_input(tx, run):
            raise WrongState(
                f"Run {run.id} was started with other input; give the same input, or choose another id. To resume it "
                f"with its own input, call {workflow.name}.resume(id), or leave --input out of the command."
            )
        return run

    def _has_this_input(self, tx: Transaction, run: Run) -> bool:
        digests = set(run.input_digest.split())
        return bool(digests & {*self._digests, *self._salted(tx)}) or self._workflow.was_given(
            self._live, runs.input_of(tx, run.id)[0], digests, self._engine.store.id_in(tx)
        )

    def _salted(self, tx: Transaction) -> list[str]:
        """The digests of the input as a new run stores them. Runs of stored format 1 have them unsalted."""
        store = self._engine.store
        return [credentials.salted(digest, store.id_in(tx)) if may else digest for digest, may in self._digests.items()]

    def _new_run(self, tx: Transaction) -> Run:
        return self._workflow.new_run(self._id, " ".join(self._salted(tx)), tx.now, self._placement)

    def find_or_create(self, tx: Transaction) -> bool:
        """Queues the run unless it exists. Returns whether it is new."""
        if is_new := self.find(tx) is None:
            queues.take_ticket(tx, run := self._new_run(tx))
            runs.create(tx, run, self._input or b"", self._bundle)
        return is_new

    def _acquire(self, seen: Run | None, tx: Transaction) -> AcquiredRun | Situation | None:
        """Creates or acquires the run, unless someone has acquired it since it was `seen`.

        A `Situation` is returned for a run that cannot be driven.
        """
        if (run := self.find(tx)) is None:
            return acquire.new_run(
                tx, self._engine, self._workflow, self._new_run(tx), self._input or b"", self._bundle
            )
        if run.epoch != (seen.epoch if seen else 0) or self._engine.is_taken(run, tx.now) or run.status in FINAL:
            return None
        return acquire.existing_run(tx, self._engine, self._workflow, run)

    async def _acquire_and_drive(self, seen: Run | None) -> Outcome | None:
        acquired = await self._engine.commit(
            self._driver, functools.partial(self._acquire, seen), "the acquisition of the run"
        )
        if isinstance(acquired, AcquiredRun):
            return await self.drive(acquired)
        raise_pending_cancellation()
        self._raise_if_stopped(acquired)
        return None

    async def drive(self, acquired: AcquiredRun) -> Outcome | None:
        """Runs one execution. Returns the run's result, or None if the run must be acquired again.

        If the run failed, was cancelled, or is waiting or blocked, raises the matching `RunStopped`.
        """
        self._engine.keep(acquired.lease)
        execution = self._execution = Execution(acquired.workflow, acquired.lease, acquired.recorded)
        if self._interrupted:
            self.interrupt()
        with execution.watched(), fork_rules.hands_off(self._id if execution.fork else None):
            outcome = await self._execute(execution, acquired)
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

    async def _execute(self, execution: Execution, acquired: AcquiredRun) -> Outcome:
        driver, outcome = self._driver, Outcome()
        host = hosts.async_host if acquired.workflow.is_async else hosts.sync_host
        async with host(execution) as play:
            try:
                raise_pending_cancellation()
                if undos.wind_back_is_due(execution, acquired.recorded):
                    await undos.wind_back(driver.firm(), execution, acquired.recorded)
                outcome = await play(await self._body(execution, acquired))
                if outcome.error:
                    acquired.workflow.note_secrets(self._live)
                    acquired.workflow.home.codec.note_stored(acquired.input)
                await finish.finish(driver, execution, outcome)
            except BaseException as stop:
                if not (isinstance(stop, Sealed) and execution.sealed):
                    execution.stop(stop)
            if not execution.released:
                await execution.leave(driver.firm())
        return outcome

    async def _body(self, execution: Execution, acquired: AcquiredRun) -> "functools.partial[Any]":
        """The workflow's function, bound to the run's stored input. Blocks the run if that cannot be restored."""
        workflow = acquired.workflow
        try:
            workflow.home.codec.load(acquired.lease.bundle)
            arguments, lacking = workflow.restore_arguments(acquired.input, self._live)
            if not lacking:
                args, kwargs = workflow.signature.unbind(arguments)
                return functools.partial(workflow.function, *args, **kwargs)
            detail = {"why": f"its argument {lacking[0]} is not stored; give the whole input again", "lacks": True}
        except Undecodable as error:
            detail = {"why": f"its input or bundle cannot be read: {error}"}
        await execution.block(self._driver, Reason.UNDECODABLE, detail)

    def _result(self, run: Run) -> Any:
        try:
            return self._workflow.home.codec.load(run.outcome or b"")
        except Undecodable as error:
            raise Undecodable(f"Run {run.id} has completed, but its result cannot be read: {error}.") from None

    def _raise_if_stopped(self, situation: Situation | None, first: BaseException | None = None) -> None:
        if situation is None or situation.run.status not in _STOPS:
            return
        run, cause = situation.run, None
        if run.status is Status.FAILED:
            with contextlib.suppress(Undecodable):
                cause = self._workflow.home.codec.load_error(run.outcome or b"")
                cause.__traceback__ = first.__traceback__ if first else None
        raise _STOPS[run.status](report.alert(situation), run.id, run.reason and str(run.reason)) from cause


def _is_over(run: Run) -> bool:
    """Whether running it again can change nothing: it is final, or it failed and has been undone or pruned."""
    undone = run.status is Status.FAILED and bool(run.detail.get("undone") or run.pruned_to == LAST_NUMBER)
    return run.status in FINAL or (undone and run.interrupt is not Interrupt.CANCEL)
