"""Making a fork: where it is cut, which results are replaced, and which code and bundle it gets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from waypost._errors import Undecodable, Unstorable, UsageError, WrongState
from waypost._journal import ledger
from waypost._journal.records import FENCE, Call, Fork, Run, check_id, is_named
from waypost._journal.states import Kind, State
from waypost._operations.audit_log import Deed, check_reason, person
from waypost._runtime.declarations.base import DeclaringApp, Definition, WorkflowDefinition, stored_bundle
from waypost._runtime.declarations.effect import effect_named
from waypost._runtime.runs import worker
from waypost._store.interface import Transaction
from waypost._store.queries import forks, reports
from waypost._store.queries.forks import Recording
from waypost._store.store import Store
from waypost._store.tables import runs
from waypost._store.tables.once_names import Name
from waypost._values import blobs, codec

_MOST_LISTED = 20


def recording_of(store: Store, run_id: str) -> Recording:
    check_id(run_id, child=True)
    return store.read(lambda tx: forks.read(tx, reports.require(tx, store, run_id), store.id_in(tx)))


def workflow_for(home: DeclaringApp, run: Run) -> WorkflowDefinition:
    """The newest version of the run's workflow."""
    versions = [found for (name, _), found in worker.drivable(home).items() if name == run.workflow]
    if run.app != home.name or not versions or run.location.startswith(FENCE):
        raise UsageError(f"Run {run.id} is of {run.workflow} in the app {run.app}, which this code does not declare.")
    return versions[-1]


def start_of(recorded: Sequence[Call], call: Call) -> int:
    """The number to cut at for the call to be made again. A graph's node is recorded after the calls inside it."""
    scopes = tuple(blobs.unpack(call.args)[0]) if call.kind is Kind.VALUE and call.args else ()
    return next((each.number for each in recorded if each.scope.startswith(scopes)), call.number)


def check_bundle(bundle: object) -> None:
    if bundle is not None and not isinstance(bundle, Mapping):
        raise UsageError(f"A bundle is a mapping of names to values, not {bundle!r:.60}.")


def check_entries(
    homes: Sequence[DeclaringApp], entries: Mapping[str, Any] | None, recorded: Callable[[], Iterable[str]]
) -> None:
    """Each entry must be in an app's bundle or among those that `recorded` gives. No code reads a misspelt one."""
    known = {name for home in homes for name in home.bundle}
    if not known.issuperset(entries or ()):
        known.update(recorded())
    if unknown := [name for name in entries or () if name not in known]:
        raise UsageError(
            f"The bundle has no entry {unknown[0]!r:.60}; it has {', '.join(sorted(map(str, known))) or 'none'}. "
            "To add one, declare it in App(bundle=)."
        )


def bundle_of(home: DeclaringApp, run_id: str, stored: bytes) -> Mapping[str, Any]:
    try:
        entries: Mapping[str, Any] = home.codec.load(stored)
    except Undecodable as error:
        raise UsageError(f"The bundle of run {run_id} cannot be read: {error}.") from None
    return entries


def with_bundle(home: DeclaringApp, recording: Recording, entries: Mapping[str, Any] | None) -> Recording:
    """The fork gets the origin's bundle with these entries, and with any that the app has gained."""
    old = bundle_of(home, recording.run.id, recording.bundle)
    return recording._replace(bundle=stored_bundle(home, {**old, **(entries or {})}))


def create(
    tx: Transaction, workflow: WorkflowDefinition, recording: Recording, run_id: str, fork: Fork, cut: int, by: str
) -> None:
    origin = recording.run
    run = workflow.new_run(run_id, origin.input_digest, tx.now, {"queue": workflow.queue, "format": origin.format})
    versions = dict(worker.drivable(workflow.home).keys())
    forks.create(tx, recording, run, fork, cut, versions=versions, by=by)


def fork_of(origin: Run, before: int, **more: Any) -> Fork:
    return Fork(origin.id, origin.fork.alias if origin.fork else origin.id, before, 0, **more)


def _call_named(recording: Recording, given: str | int) -> Call:
    """As for a rewind, a name means the last call that has it."""
    recorded = [call for call in recording.calls if call.kind is not Kind.CHECKPOINT]
    numbered = [call for call in recording.calls if str(call.number) == str(given)]
    if found := numbered or [call for call in recorded if is_named(call.name, str(given))]:
        return found[-1]
    shown = [call for call in recorded[-200:] if call.kind is not Kind.VALUE or call.name.startswith("node:")]
    if str(given).lstrip("-").isdigit():
        names = ", ".join(f"{call.number} ({call.name})" for call in shown[-_MOST_LISTED:])
        names += ", and earlier ones that `waypost explain` lists" * (len(shown) > _MOST_LISTED)
    else:
        names = ", ".join(dict.fromkeys(call.name for call in shown))
    raise WrongState(f"Run {recording.run.id} has no call {given!r}; it has {names or 'no calls'}.")


def steps_of(home: DeclaringApp) -> list[Definition]:
    return [each for each in list(home.definitions.values()) if each.kind == "step"]


def _replaced(home: DeclaringApp, call: Call, value: Any) -> Call:
    """The call with this result, which is checked against the annotation of its step or effect."""
    where = f"{call.name} (call {call.number})"
    declared = next((each for each in steps_of(home) if call.name in each.names), None)
    if call.kind is Kind.EFFECT:
        declared = effect_named(home, Name(call.ledger.app, call.name))
    if call.kind not in (Kind.STEP, Kind.EFFECT) or declared is None or declared.streams:
        raise UsageError(
            f"The result of {where} cannot be replaced: it is not an effect or a plain step that this code declares."
        )
    try:
        given = blobs.pack(codec.supplied(value, "the replacement"))
        outcome = declared.store_result(home.codec.load(given, declared.annotations.get("return", Any)))[0]
    except (Undecodable, Unstorable) as error:
        raise UsageError(f"The replacement does not fit the result of {where}: {str(error).rstrip('.')}.") from None
    if call.entry:
        return ledger.pretended(call, State.DONE, outcome, "replacement")
    return replace(call, state=State.DONE, outcome=outcome)


def fork(
    store: Store,
    home: DeclaringApp,
    run_id: str,
    new_id: str,
    before: str | int | None,
    *,
    bundle: Mapping[str, Any] | None,
    replacements: Mapping[int, Any] | None,
    by: str | None,
    reason: str | None,
) -> WorkflowDefinition:
    """Queues a fork, and returns its workflow."""
    check_id(new_id)
    check_bundle(bundle)
    if replacements is not None and not isinstance(replacements, Mapping):
        raise UsageError(f"replace= maps the numbers of calls to their new results, not {replacements!r:.60}.")
    if before is None and not replacements:
        raise UsageError("A fork needs the call to start before, or a result to replace.")
    deed = Deed("fork", new_id, who := person(by), origin=run_id, before=before, reason=check_reason(reason))
    recording = recording_of(store, run_id)
    workflow = workflow_for(home, recording.run)
    check_entries([home], bundle, lambda: bundle_of(home, run_id, recording.bundle))
    named = [(_call_named(recording, given), value) for given, value in (replacements or {}).items()]
    changed = {call.number: _replaced(home, call, value) for call, value in named}
    first_live = max(changed) + 1 if before is None else start_of(recording.calls, _call_named(recording, before))
    recorded = [changed.get(call.number, call) for call in recording.calls]
    recording = with_bundle(home, recording._replace(calls=recorded), bundle)
    cut = min([first_live, *changed])

    def work(tx: Transaction) -> None:
        if runs.exists(tx, new_id) or reports.child_named(tx, new_id):
            raise WrongState(f"Run {new_id} exists already; give the fork another id, or resume that run.")
        create(tx, workflow, recording, new_id, fork_of(recording.run, first_live, replaced=sorted(changed)), cut, who)

    deed.commit_with(store, work)
    return workflow
