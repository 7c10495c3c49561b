"""The crash test: kills a workflow at every crash point in turn, resumes it, and checks what its processes did."""

import asyncio
import contextlib
import inspect
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from waypost import _loading
from waypost._app.handles import definition_of
from waypost._errors import UsageError
from waypost._journal import report
from waypost._journal.explanation import Situation
from waypost._journal.records import Call, check_topic
from waypost._journal.states import Kind, Reason, State, Status
from waypost._operations import explain, pages
from waypost._policy.durations import Duration, seconds
from waypost._runtime.declarations.base import WorkflowDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._store import addresses
from waypost._store.store import Store
from waypost._values import annotations, codec, failures
from waypost.testing._crash_report import CrashReport, Trial

WARNING = (
    "The crash test REALLY CALLS this workflow's steps and effects, many times, and gives every approval. "
    "Point them at test doubles."
)

_RUN = "crashtest"
_EMPTY_STORE = "The test's store is empty, with no views or memories."


class _Event(NamedTuple):
    what: str
    subject: str
    key: str | None
    fatal: bool


@dataclass
class _ProcessResult:
    """What one process traced, the runs that it left in the store, and its failure if it ended unexpectedly."""

    events: list[_Event]
    runs: list[Situation]
    """The run under test, and then those that it started."""
    failure: str | None

    @property
    def situation(self) -> Situation | None:
        """The run to report on: a blocked one if there is any, or else the run under test."""
        return next((each for each in self.runs if each.run.status is Status.BLOCKED), next(iter(self.runs), None))

    @property
    def calls(self) -> list[Call]:
        return [call for situation in self.runs for call in situation.calls]

    @property
    def has_acted(self) -> bool:
        """Whether the process sent an effect or committed a transaction."""
        return bool(self.named("before effect")) or any(call.entry and call.state is State.DONE for call in self.calls)

    def named(self, what: str) -> list[_Event]:
        return [event for event in self.events if event.what == what]


class CrashTest:
    def __init__(
        self,
        workflow: WorkflowDefinition,
        arguments: Arguments,
        messages: Sequence[tuple[str, Any]],
        reset: Callable[[], object] | None,
        check: Callable[..., object] | None,
        timeout: Duration,
    ) -> None:
        self._workflow = workflow
        self._input = workflow.home.codec.store_arguments(arguments).hex()
        self._messages = [(check_topic(topic), codec.supplied(value, topic)["v"]) for topic, value in messages]
        self._reset = reset
        self._check = check
        self._timeout_seconds = seconds(timeout, "The timeout")
        self._baseline_effects: Counter[str] = Counter()
        self._baseline_status = ""

    def run(self, progress: Callable[..., object]) -> CrashReport:
        with tempfile.TemporaryDirectory(prefix="waypost-crashtest-") as scratch:
            self._call_reset()
            result = self._run_process(Path(scratch, "uncrashed"), None)
            if result.failure or not result.situation:
                raise UsageError(f"{self._workflow.name} does not run even without a crash: {result.failure}")
            cause = None if result.situation.run.status is Status.COMPLETED else report.cause(result.situation)
            if result.situation.run.status is Status.FAILED and not result.has_acted:
                raise UsageError(
                    f"{self._workflow.name} fails before any effect even without a crash. {_EMPTY_STORE}\n{cause}"
                )
            self._baseline_effects = Counter(event.subject for event in result.named("after effect"))
            self._baseline_status = result.situation.run.status
            uncrashed = self._judged(Trial("never", "(not resumed)", "", None), result)
            points = sum(event.what != "step" for event in result.events)
            trials = []
            for point in range(1, points + 1):
                progress(total=points, completed=point - 1)
                trials.append(self._trial(Path(scratch, str(point)), point))
            progress(completed=points)
        return CrashReport(self._workflow.name, uncrashed, trials, cause)

    def _call_reset(self) -> None:
        try:
            _call(self._reset)
        except Exception as error:
            raise UsageError(f"The reset hook raised {failures.describe(error)}") from error

    def _trial(self, directory: Path, point: int) -> Trial:
        self._call_reset()
        first, second = self._run_process(directory, point), self._run_process(directory, None)
        killed = next((event for event in first.events if event.fatal), None)
        last = first.calls[-1] if first.calls else None
        trial = Trial(
            point=f"{killed.what} {killed.subject}".replace("commit ", "committing ") if killed else "(ended earlier)",
            resumed_from=f"call {last.number}, {last.name}" if last else "the start",
            status="",
            reason=None,
            problems=[first.failure] if first.failure else [],
        )
        cut_short = Counter(event.subject for event in first.named("step"))
        cut_short -= Counter(call.name for call in first.calls if call.kind is Kind.STEP)
        trial.ran_twice = list((cut_short & Counter(event.subject for event in second.named("step"))).elements())
        self._compare_effects(trial, first, second)
        return self._judged(trial, second)

    def _compare_effects(self, trial: Trial, first: _ProcessResult, second: _ProcessResult) -> None:
        ledger = {call.entry.key: call for call in first.calls + second.calls if call.entry}
        before, after = first.named("after effect"), second.named("after effect")
        counts = Counter(subject for subject, _ in {(event.subject, event.key) for event in before + after})

        def digest(event: _Event) -> str | None:
            return ledger[event.key].digest if event.key in ledger else None

        for event in after:
            earlier = [other for other in before if other.subject == event.subject]
            if any(other.key == event.key for other in earlier):
                if event.key in ledger and ledger[event.key].ledger.idempotent_seconds:
                    trial.resent.append(event.subject)
                    continue
                how = "its lookup said that the first had not happened, and it is not idempotent"
            elif counts[event.subject] > self._baseline_effects[event.subject] and any(
                digest(other) in (None, digest(event)) for other in earlier
            ):
                how = "the second time under another key"
            else:
                continue
            trial.repeated.append(event.subject)
            trial.problems.append(f"{event.subject} was carried out twice: {how}.")

    def _judged(self, trial: Trial, result: _ProcessResult) -> Trial:
        if result.situation:
            run = result.situation.run
            trial.status, trial.reason = str(run.status), run.reason and str(run.reason)
            if run.reason is Reason.DIVERGED or (
                run.status != self._baseline_status and run.reason is not Reason.IN_DOUBT
            ):
                trial.problems.append(report.cause(result.situation))
        if result.failure:
            trial.problems.append(result.failure)
        try:
            wants_trial = self._check is not None and annotations.signature(self._check).parameters
            if _call(self._check, *([trial] if wants_trial else [])) is False:
                trial.problems.append("The check returned False.")
        except BaseException as error:  # pytest.fail raises a BaseException
            if isinstance(error, KeyboardInterrupt):
                raise
            trial.problems.append(f"The check raised {failures.describe(error)}")
        return trial

    def _run_process(self, directory: Path, kill_at: int | None) -> _ProcessResult:
        directory.mkdir(exist_ok=True)
        store, trace, log = directory / "state.db", directory / "trace", directory / "log"
        trace.write_bytes(b"")
        plan: dict[str, Any] = {
            "target": self._workflow.location,
            "run": _RUN,
            "input": self._input,
            "kill_at": kill_at,
        }
        plan |= {"store": str(store), "trace": str(trace), "messages": self._messages}
        command = [sys.executable, "-P", "-m", "waypost.testing._crash_process"]
        try:
            with log.open("wb") as output:
                text = json.dumps({**plan, "path": sys.path}).encode()
                ended = subprocess.run(command, input=text, stdout=output, stderr=output, timeout=self._timeout_seconds)
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            failure = f"its process exited with {ended.returncode}: {last_line}" if ended.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"its process took more than {self._timeout_seconds:g} seconds"
        events = [_Event(*json.loads(line)) for line in trace.read_bytes().splitlines()]
        return _ProcessResult(
            events, _runs(store, self._workflow.home.keys), None if any(event.fatal for event in events) else failure
        )


def _runs(store: Path, keys: tuple[bytes, ...] | None) -> list[Situation]:
    if not store.exists():
        return []
    # A Client would open a scratch store in its place if the test has a sandbox.
    with contextlib.closing(Store(replace(addresses.parse(store), keys=keys), time.time, create=False)) as opened:
        summaries = reversed(pages.summaries(opened, None, None, False))
        return [explain.explain(opened, run.run)._situation for run in summaries if run.parent is None]


def _call(hook: Callable[..., object] | None, *args: object) -> object:
    result = hook(*args) if hook else None
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def crashtest(
    workflow: Callable[..., Any] | str,
    input: Mapping[str, Any] | None = None,
    *,
    messages: Sequence[tuple[str, Any]] = (),
    reset: Callable[[], object] | None = None,
    check: Callable[..., object] | None = None,
    timeout: Duration = 120,
) -> CrashReport:
    """Kills `workflow` before and after every commit and effect in turn, and resumes it each time.

    It runs in real subprocesses on a scratch store, and really calls its effects. `workflow` is one that a file
    defines at its top level, or "FILE:WORKFLOW"; `input` has its arguments by name. `reset()` is called before each
    trial, and `check()` or `check(trial)` after it, both in this process. A check fails by raising or returning False.
    `messages` are the topics and values to send it. Approvals are given, timers skipped, and emitted runs driven too.
    """
    if isinstance(workflow, str):
        definition = _loading.target(workflow, None).workflow
    elif isinstance(found := definition_of(workflow), WorkflowDefinition):
        definition = found
    else:
        raise UsageError(f'crashtest takes a workflow or "FILE:WORKFLOW", not {workflow!r}.')
    args, kwargs = definition.signature.unbind(dict(input or {}))
    test = CrashTest(definition, definition.signature.bind(args, kwargs), messages, reset, check, timeout)
    print(WARNING, file=sys.stderr)
    return test.run(lambda **_: None)


def assert_survives_crashes(
    workflow: Callable[..., Any] | str,
    input: Mapping[str, Any] | None = None,
    *,
    messages: Sequence[tuple[str, Any]] = (),
    reset: Callable[[], object] | None = None,
    check: Callable[..., object] | None = None,
    timeout: Duration = 120,
) -> CrashReport:
    """Like `crashtest`, but raises AssertionError with the report unless it is clean."""
    __tracebackhide__ = True
    found = crashtest(workflow, input, messages=messages, reset=reset, check=check, timeout=timeout)
    if not found.ok:
        raise AssertionError(f"{found.workflow} does not survive every crash:\n{found}")
    return found
