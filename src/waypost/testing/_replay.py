"""`waypost.testing.replay`: an exported run as a regression test."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from waypost._app import forks, replays
from waypost._app.handles import definition_of
from waypost._app.replays import Replayed
from waypost._errors import UsageError
from waypost._journal.records import is_named
from waypost._journal.states import Kind, Reason, State, Status
from waypost._operations import backups
from waypost._operations.diffs import Diff
from waypost._policy import fork_rules
from waypost._runtime.declarations.base import WorkflowDefinition
from waypost._store.addresses import Address
from waypost._store.store import Store, keys_for
from waypost._store.tables import runs


def replay(
    file: str | os.PathLike[str],
    workflow: Callable[..., Any],
    *,
    live: str | Sequence[str] = (),
    bundle: Mapping[str, Any] | None = None,
) -> Replayed:
    """Replays the run that `waypost export --run` wrote to `file`. It sends nothing, and runs no step unless `live`.

    Raises AssertionError if the workflow fails, or if it leaves out an effect that the run made. A run that had
    completed must also ask for no other effect, and complete with the same result. One that had not may go further,
    and need not repeat what it did because it failed, such as a saga's undos.
    """
    definition = definition_of(workflow)
    if not isinstance(definition, WorkflowDefinition):
        raise UsageError(f"replay takes an @app.workflow, not {workflow!r:.60}.")
    forks.check_bundle(bundle)
    home = definition.home
    with contextlib.closing(Store(Address(None, keys=()), time.time, create=True)) as store:
        backups.load(file, store, keys_for(replace(store.address, keys=home.keys)))
        if len(found := store.read(lambda tx: runs.newest(tx, None, 2))) != 1:
            raise UsageError(f"{file} must hold exactly one run; write it with `waypost export --run RUN`.")
        recording = forks.recording_of(store, found[0].id)
    if forks.workflow_for(home, recording.run).name != definition.name:
        raise UsageError(f"{file} holds a run of {recording.run.workflow}, not of {definition.name}.")
    names = replays.check_live([home], live, lambda: replays.steps_in(recording))
    forks.check_entries([home], bundle, lambda: forks.bundle_of(home, recording.run.id, recording.bundle))
    with replays.scratch_engine(home, names) as engine, fork_rules.only_forks():
        replayed: Replayed = replays.in_own_loop(
            lambda: replays.replay_one(engine, definition, recording, names, bundle, is_in_store=False)
        )
    if fault := _fault(replayed, names):
        raise AssertionError(f"The replay of {fault}\n\n{replayed.diff}") from replayed.error
    return replayed


def _fault(replayed: Replayed, live: Sequence[str]) -> str:
    """Why the test fails, or nothing if it passes."""
    diff = replayed.diff
    if diff and diff._second.run.status is Status.FAILED:
        lines = [f"{replayed.run} ({replayed.workflow}) {diff._second.ending}", *_advice(diff, live)]
        return "\n".join(lines)
    if diff is None or diff._first.run.status is Status.COMPLETED:
        return "" if replayed.verdict == "same" else str(replayed)
    run, excused = diff._second.run, {call.number for call in replays.aftermath(diff._first)}
    if run.status is Status.WAITING:  # it must have come to the end of the record
        unclaimed = set(run.detail.get("unclaimed", ())) - excused
        fails = any(call.number in unclaimed for call in diff._second.shown)
    else:
        is_stuck = run.status is Status.BLOCKED and run.reason is not Reason.WOULD_SEND
        fails = is_stuck or any(call.number not in excused for call in diff._removed)
    return str(replayed) if fails else ""


def _advice(diff: Diff, live: Sequence[str]) -> list[str]:
    """Names the step whose recorded error has failed the replay, unless that step ran."""
    original, replayed = (
        [(call.name, call.digest) for call in side.calls if call.kind is Kind.STEP and call.state is State.FAILED]
        for side in (diff._first, diff._second)
    )
    if not diff._second.run.detail.get("by_call"):
        return []
    return [
        f'The error of {name} is the recorded one; pass live=["{name}"] to run that step.'
        for name, digest in replayed[-1:]
        if (name, digest) in original and not any(is_named(name, given) for given in live)
    ]
