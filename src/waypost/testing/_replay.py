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
from waypost._journal.states import Reason, Status
from waypost._operations import audit_log, backups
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
    completed must also ask for no other effect, and complete with the same result. One that had not may go further.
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
    names = replays.check_live(home, live, lambda: replays.steps_in(recording))
    with replays.scratch_engine(home, names) as engine, audit_log.only_forks():
        replayed: Replayed = replays.in_own_loop(
            lambda: replays.replay_one(engine, definition, recording, names, bundle, is_in_store=False)
        )
    if not _passes(replayed, had_completed=recording.run.status is Status.COMPLETED):
        advice = "\nA step's recorded error is replayed; give its name in live= to run it." * bool(
            replayed.diff and replayed.diff._second.run.detail.get("by_call")
        )
        raise AssertionError(f"The replay of {replayed}\n\n{replayed.diff}{advice}") from replayed.error
    return replayed


def _passes(replayed: Replayed, *, had_completed: bool) -> bool:
    if had_completed or replayed.diff is None:
        return replayed.verdict == "same"
    diff = replayed.diff
    run = diff._second.run
    if run.status is Status.WAITING:  # it must have come to the end of the record
        return not any(call.number in run.detail.get("unclaimed", ()) for call in diff._second.shown)
    is_stuck = run.status is Status.BLOCKED and run.reason is not Reason.WOULD_SEND
    return not (run.status is Status.FAILED or is_stuck or diff._removed)
