"""The only way into the engine for conversations, memory, views and integrations. An import contract enforces that.

It offers four things, with the types and declarations that go with them:

- **The current run.** `current_place()` says where the running code is: in a workflow's own code (a `Caller`), in the
  body of a call (`Inside`), or in no run (None). Either has the run's `execution`.
  `in_workflow(name)` gives the `Caller`, and raises anywhere else.
- **A recorded call**, whose outcome a replay gets again: `recorded` and `prepared` for work on the store,
  `record_value` for what never waits, `perform` for a declared step, and `call_as_step` for other code.
- **A write that goes with the next commit**: `execution.write_later(work)`. `execution.write` commits at once.
- **A scope** for a framework that keeps checkpoints of its own: `framework_scopes`. `lost_results` watches a tool, a
  node or a turn for effects whose result the framework loses, and `premises` keeps what a view's reader has seen.

Of an `Execution`, code outside the engine uses only the members in `EXECUTION_MEMBERS`. A test checks that.
"""

from collections.abc import Callable
from typing import Any

from waypost._journal import divergence
from waypost._journal.records import LAST_NUMBER
from waypost._journal.replay import Request
from waypost._journal.states import Kind
from waypost._runtime.declarations.base import DeclaringApp, Definition, WorkflowDefinition, check_flag
from waypost._runtime.declarations.signatures import Arguments, Signature, is_async
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import (
    ASYNC,
    BLOCKING,
    Driver,
    Outcome,
    Sealed,
    Signal,
    current_task,
    invoke,
    raise_pending_cancellation,
)
from waypost._runtime.effects import lost_results, renames
from waypost._runtime.effects.lost_results import FailOnError, Watch
from waypost._runtime.execution import context
from waypost._runtime.execution.context import (
    Caller,
    Inside,
    PlaceSwitch,
    Region,
    StartingCaller,
    in_workflow,
    lane,
    shares_store,
)
from waypost._runtime.execution.execution import TICK_SECONDS, Execution
from waypost._runtime.execution.lifecycle import record_value
from waypost._runtime.flow import framework_scopes
from waypost._runtime.flow.framework_scopes import Mark
from waypost._runtime.flow.retired_tools import recorded_outcome
from waypost._runtime.flow.waits import sleep
from waypost._runtime.premises import premises
from waypost._runtime.premises.premises import Unavailable, Unreadable
from waypost._runtime.runs.runner import Runner
from waypost._runtime.steps.builtin import Numbered, impure_call_error, prepared, recorded, uuid
from waypost._runtime.steps.decisions import Transcript, start_over
from waypost._runtime.steps.outlines import Outline, Part
from waypost._runtime.steps.steps import StepCall, perform
from waypost._runtime.steps.tries import current_try, report_model, spend
from waypost._runtime.steps.unchanged import watched
from waypost._store.interface import Transaction

__all__ = [
    "ASYNC",
    "BLOCKING",
    "TICK_SECONDS",
    "Caller",
    "DeclaringApp",
    "Definition",
    "Driver",
    "Execution",
    "FailOnError",
    "Inside",
    "Mark",
    "Numbered",
    "Outcome",
    "Outline",
    "Part",
    "PlaceSwitch",
    "Region",
    "Sealed",
    "Signal",
    "Signature",
    "StartingCaller",
    "StepDefinition",
    "Transcript",
    "Unavailable",
    "Unreadable",
    "Watch",
    "WorkflowDefinition",
    "began_in_format_1",
    "blame_result",
    "call_as_step",
    "check_flag",
    "count_here",
    "current_place",
    "current_task",
    "current_try",
    "framework_scopes",
    "has_built_on",
    "has_unclaimed_effects",
    "impure_call_error",
    "in_workflow",
    "inside_call",
    "invoke",
    "is_async",
    "keeps_decisions",
    "lane",
    "loaded_apps",
    "lost_results",
    "move_to",
    "newest_seen",
    "note_changed_message",
    "perform",
    "premises",
    "prepared",
    "queue_run",
    "raise_pending_cancellation",
    "record_value",
    "recorded",
    "recorded_outcome",
    "recorded_points",
    "report_model",
    "shares_store",
    "sleep",
    "spend",
    "start_over",
    "uuid",
    "watched",
]

EXECUTION_MEMBERS = frozenset(
    {"run_id", "fork", "alias", "home", "store", "results", "class_of"}  # its identity, and the outcomes of its steps
    | {"read", "write", "write_later", "offload", "in_flight"}  # work on its store
    | {"check", "check_process", "stop_if_asked", "sealed", "is_ending"}  # whether it may go on
    | {"block", "halt", "stop"}  # ways to end it
)

current_place = context.place.get
move_to = context.place.set
"""Moves the running task or thread to another place. `PlaceSwitch` does that for the length of a block."""


def inside_call(caller: Caller, name: str) -> PlaceSwitch:
    """A context for the work of a recorded call. Whatever that work calls is a part of it, and is not recorded."""
    return PlaceSwitch(Inside(f"the call {name}", caller.execution, caller.execution.lease, caller.child))


async def call_as_step(
    driver: Driver,
    policy: StepDefinition,
    compared: Arguments,
    body: Callable[[], Any],
    *,
    name: str,
    label: str,
    outline: Outline | None = None,
) -> Outcome:
    """Runs `body` as a step called `name`, with the retries of `policy`. A replay must give the same `compared`.

    `label` stands for the name in traces and metrics, so it should have few values. A request to a model has an
    `outline`.
    """
    call = StepCall(driver, in_workflow(name), policy, compared, body, name=name, label=label, outline=outline)
    return await call.make()


def count_here(caller: Caller, what: str) -> int:
    """How many times `what` has been counted at this point of the run before now. A replay gets the same count."""
    with caller.execution.lock:
        return caller.execution.replay.count(Request(Kind.VALUE, what, "", caller.scope, caller.after))


def blame_result(execution: Execution, number: int, error: BaseException) -> None:
    """Says that the result of the step `number` led to `error`. If that fails the run, a retry makes the step again.

    It does not if the result may have started another run, because a new result could start one more.
    """
    if number and execution.has_started_runs:
        return
    if not any(raised is error for raised, _ in execution.errors.copy()):
        causes = [cause for cause, stated in execution.calls_behind(error).items() if stated]
        execution.errors.extend((error, each) for each in (number, *causes))


def began_in_format_1(execution: Execution) -> bool:
    """Whether release 0.1.0 began the run, so that its replay must compare what that release did."""
    return execution.lease.format == 1


def has_unclaimed_effects(execution: Execution, scope: str = "") -> bool:
    """Whether the run has standing effects in `scope` that this replay has not reached yet."""
    with execution.lock:
        return any(call.scope.startswith(scope) for call in execution.replay.owed_effects())


def recorded_points(caller: Caller) -> set[int]:
    """The numbers of the calls in the caller's scope after which an earlier execution made another."""
    with caller.execution.lock:
        replay = caller.execution.replay
        return replay.points_in(caller.scope) if replay.unclaimed else set()


def note_changed_message(execution: Execution, position: int, old: bytes, new: bytes) -> None:
    """Has the report of a later divergence name this message, unless it names an earlier one."""
    replay, scrub = execution.replay, execution.home.codec.scrubber.text
    replay.changed_message = replay.changed_message or divergence.of_message(position, old, new, scrub)


def has_built_on(caller: Caller, number: int) -> bool:
    """Whether an earlier execution went on from this call to work that a new answer could put at stake."""
    with caller.execution.lock:
        return caller.execution.replay.has_built_on(caller.scope, number)


def newest_seen(execution: Execution) -> int:
    """In a replay, the number of the newest call whose outcome the workflow got ahead of its turn, if any."""
    return execution.replay.newest


def keeps_decisions(caller: Caller, after: int | None, *, strictly: bool = True) -> bool:
    """Whether recorded decisions stand although a message differs. If so, their premises stay in force too.

    For a message that may hold what a call returned, `after` is the call that the recorded message followed.
    """
    with caller.execution.lock:
        replay, on_trunk = caller.execution.replay, lane() is caller.trunk
        has_departed = after is not None and replay.has_departed_at(after, on_trunk=on_trunk, strictly=strictly)
        if keeps := bool(replay.unclaimed) and not has_departed:
            replay.relied_before = LAST_NUMBER
        return keeps


def queue_run(tx: Transaction, workflow: WorkflowDefinition, run_id: str, *arguments: Any) -> None:
    """Queues a run for a worker as a part of this transaction, unless a run with that id exists."""
    Runner(BLOCKING, workflow, run_id, workflow.signature.bind(arguments, {})).find_or_create(tx)


def loaded_apps() -> list[DeclaringApp]:
    """All the apps of this process."""
    return list(renames.loaded)
