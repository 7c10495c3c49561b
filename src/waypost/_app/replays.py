"""Replays: a finished run is forked into a scratch store, driven there, and compared with what it did."""

import asyncio
import contextlib
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from waypost._app import forks
from waypost._errors import RunStopped, UsageError, WrongState
from waypost._journal import report
from waypost._journal.records import FENCE, LAST_NUMBER, Call, Run, is_named
from waypost._journal.states import ENDED, Kind, Reason, State, Status
from waypost._operations.diffs import Diff, Side, side_of
from waypost._runtime.declarations.base import DeclaringApp, WorkflowDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING
from waypost._runtime.environment import Environment
from waypost._runtime.leases import Engine
from waypost._runtime.runs.runner import Runner
from waypost._store.addresses import Address
from waypost._store.interface import Transaction
from waypost._store.queries import deletion, reports
from waypost._store.queries import forks as recordings
from waypost._store.queries.forks import Recording
from waypost._store.store import Store
from waypost._store.tables import runs

Progress: TypeAlias = Callable[[int, int], object]

_AT_ONCE = 8
_LEASE_SECONDS = 3600
_LINES_PER_RUN = 8


@dataclass(frozen=True)
class Replayed:
    """What today's code would have done in one run."""

    run: str
    workflow: str
    verdict: str
    """`same`, `different`, or `unverified` if the replay could not go on to the run's end."""
    why: str = ""
    status: str | None = None
    """How the replay ended."""
    result: Any = None
    effects: Sequence[str] = ()
    """The effects that only the original (-) or only the replay (+) asked for."""
    tokens: int = 0
    """What the replay's live steps have spent, as is `cost`."""
    cost: Decimal = Decimal(0)
    original_tokens: int = 0
    original_cost: Decimal = Decimal(0)
    diff: Diff | None = field(default=None, repr=False)
    error: BaseException | None = field(default=None, repr=False)
    """What the workflow raised, if the replay failed."""

    def to_json(self) -> dict[str, Any]:
        plain = ("run", "workflow", "verdict", "why", "status", "tokens", "original_tokens")
        costs = {"cost": str(self.cost), "original_cost": str(self.original_cost)}
        ending = {"result": self.diff and self.diff._second.result, "effects": list(self.effects)}
        return {name: getattr(self, name) for name in plain} | costs | ending

    def __str__(self) -> str:
        lines = [*self.why.split("\n"), *self.effects[:_LINES_PER_RUN]]
        lines += [f"({len(self.effects) - _LINES_PER_RUN} more)"] * (len(self.effects) > _LINES_PER_RUN)
        return report.text([f"{self.run} ({self.workflow}): {self.verdict}", *report.indented(filter(None, lines))])


class _NothingLive(Environment):
    is_dry_run = True


def check_live(homes: Sequence[DeclaringApp], live: str | Sequence[str], recorded: Callable[[], set[str]]) -> list[str]:
    """The live steps' names and former names. Each must be declared, or be among those that `recorded` gives."""
    names = [live] if isinstance(live, str) else list(live)
    declared = {name for home in homes for kind, name, _ in home.definitions if kind == "step"}
    if unknown := [given for given in names if not any(is_named(name, given) for name in declared)]:
        known = declared | recorded()
        for given in unknown:
            if not any(is_named(name, given) for name in known):
                is_effect = any(("effect", given, "") in home.definitions for home in homes)
                cause = "it is an effect, and a replay sends nothing" if is_effect else "there is no such step"
                raise UsageError(
                    f"{given} cannot be live: {cause}. The steps are {', '.join(sorted(known)) or 'none'}."
                )
    steps = [each for home in homes for each in forks.steps_of(home)]
    return names + [former for each in steps if each.name in names for former in each.former_names]


def steps_in(recording: Recording) -> set[str]:
    return {call.name for call in recording.calls if call.kind is Kind.STEP or call.name.startswith("node:")}


def aftermath(side: Side) -> list[Call]:
    """What a run did because it failed or was cancelled: its last undos, and all after a call whose error failed it."""
    if side.run.status is Status.COMPLETED:
        return []
    shown = side.shown
    causes = [call for call in shown if call.kind in (Kind.STEP, Kind.EFFECT) and call.state is not State.UNDONE]
    failed = [call.number for call in causes if call.state is not State.DONE]
    if side.run.status is Status.FAILED and side.run.detail.get("by_call") and failed:
        return [call for call in shown if call.number > failed[-1]]
    return [*itertools.takewhile(lambda call: call.kind is Kind.UNDO, reversed(shown))][::-1]


def scratch_engine(home: DeclaringApp, live: Sequence[str]) -> contextlib.closing[Engine]:
    """An engine on a store in memory, for one replay after another. With no `live` step it runs none."""
    environment = Environment() if live else _NothingLive()
    store = Store(Address(None, keys=()), environment.now, create=True)
    return contextlib.closing(Engine(store, environment, _LEASE_SECONDS, home.patience_seconds))


async def replay_one(
    engine: Engine,
    workflow: WorkflowDefinition,
    recording: Recording,
    live: Sequence[str],
    bundle: Mapping[str, Any] | None,
    *,
    is_in_store: bool,
) -> Replayed:
    home, origin = workflow.home, recording.run
    recording, steps = forks.with_bundle(home, recording, bundle), steps_in(recording)
    again = {name for name in steps if any(is_named(name, given) for given in live)}
    first = next((call for call in recording.calls if call.name in again and not call.entry), None)
    cut = forks.start_of(recording.calls, first) if first else LAST_NUMBER
    # Code that no longer fails must not find its saga's undos standing in the journal.
    cut = min([cut, *(call.number for call in aftermath(Side(origin, recording.calls)) if call.entry)])
    store, result, error = engine.store, None, None

    def prepare(tx: Transaction) -> None:
        tx.execute("UPDATE waypost_store SET id = ?", (recording.store_id,))  # it salts digests
        fork = forks.fork_of(origin, LAST_NUMBER, live=live, is_origin_in_store=is_in_store)
        forks.create(tx, workflow, recording, origin.id, fork, cut, "replay")

    def conclude(tx: Transaction) -> tuple[Side, str]:
        side = side_of(tx, store, origin.id)
        stop = report.differences(reports.load(tx, store, origin.id)) if side.run.detail.get("why") else ""
        deletion.drop_run(tx, origin.id)
        deletion.drop_unused_blobs(tx, LAST_NUMBER)
        return side, stop

    store.write(prepare)
    try:
        runner = Runner(ASYNC if workflow.is_async else BLOCKING, workflow, origin.id, None, engine=engine)
        result = await (runner.run() if workflow.is_async else asyncio.to_thread(BLOCKING.run, runner.run()))
    except RunStopped as stopped:
        error = stopped.__cause__
    side, stop = store.write(conclude)
    diff, run = Diff(Side(origin, recording.calls), side), side.run
    verdict, why = _judge(diff, run, stop)
    if run.reason is Reason.DIVERGED and not diff._added and recordings.lacks_checkpoints(recording):
        verdict, why = "unverified", "Checkpoints that it made have been deleted or pruned from its graph's thread."
    spent = run.tokens, Decimal(run.cost), origin.tokens, Decimal(origin.cost)
    is_cut_short = run.status not in ENDED  # then it has not shown that it would leave an effect out
    effects = [line for line in diff.effect_lines() if verdict == "different" or not is_cut_short]
    return Replayed(origin.id, origin.workflow, verdict, why, str(run.status), result, effects, *spent, diff, error)


def _judge(diff: Diff, run: Run, stop: str) -> tuple[str, str]:
    """`stop` says why the replay has stopped, if it has not ended."""
    original, replayed = diff._first, diff._second
    if diff._added or (diff._removed and run.status in ENDED):
        return "different", "It would have acted differently."
    if run.reason is Reason.DIVERGED:
        return "different", stop
    if reached := run.detail.get("reached"):
        return "unverified", f"It comes to {reached[0]}, which has no record and is not live."
    if run.status not in ENDED:
        return "unverified", stop
    if not diff.same_ending:
        return "different", f"It has the same effects, but {replayed.ending}. The original {original.ending}."
    return "same", ""


def _chosen(
    tx: Transaction, home: DeclaringApp, status: str | None, workflow: str | None, last: int | None
) -> list[Run]:
    found: list[Run] = []
    place, statuses = None, (status,) if status else (Status.COMPLETED, Status.FAILED)
    while True:
        page, place = reports.runs_before(tx, place, Status(status) if status else None, workflow, None, 500)
        found += [
            run
            for run in page
            if run.app == home.name
            and run.status in statuses
            and not (run.fork or run.pruned_to or run.location.startswith(FENCE))
        ]
        if place is None or len(found) >= (last or LAST_NUMBER):
            return found[:last]


class Source(NamedTuple):
    """An app, and the store that has its runs."""

    store: Store
    home: DeclaringApp


def _newest(
    sources: Sequence[Source], status: str | None, workflow: str | None, last: int | None
) -> list[tuple[Source, Run]]:
    def of(source: Source) -> list[tuple[Source, Run]]:
        return [(source, run) for run in source.store.read(lambda tx: _chosen(tx, source.home, status, workflow, last))]

    return list(heapq.merge(*map(of, sources), key=lambda found: found[1].created_at, reverse=True))[:last]


def _recorded_steps(chosen: Mapping[Source, list[Run]]) -> set[str]:
    names: set[str] = set()
    for source, own in chosen.items():
        names |= source.store.read(functools.partial(recordings.step_names, run_ids=[run.id for run in own]))
    return names


def _recorded_entries(chosen: Sequence[tuple[Source, Run]]) -> Iterator[str]:
    for (store, home), run in chosen:
        with contextlib.suppress(UsageError):  # that run's verdict gives the cause
            yield from forks.bundle_of(home, run.id, store.read(functools.partial(runs.input_of, run_id=run.id))[1])


def replay(
    sources: Sequence[Source],
    *,
    last: int | None,
    status: str | None,
    workflow: str | None,
    live: str | Sequence[str],
    bundle: Mapping[str, Any] | None,
    progress: Progress | None,
) -> list[Replayed]:
    """Replays the apps' finished runs, newest first. It writes nothing to their stores."""
    if status is not None and status not in ENDED:
        raise UsageError(
            f"A replay takes finished runs, so the status is one of {', '.join(sorted(ENDED))}; got {status!r}."
        )
    if last is not None and (type(last) is not int or last < 1):
        raise UsageError(f"The number of runs to replay is 1 or more, not {last!r}.")
    homes = [source.home for source in sources]
    if workflow is not None and not any(name == workflow for home in homes for _, name, _ in home.definitions):
        raise UsageError(f"The app {' or '.join(home.name for home in homes)} has no workflow named {workflow}.")
    forks.check_bundle(bundle)
    chosen = _newest(sources, status, workflow, last)
    by_source = {source: [run for owner, run in chosen if owner is source] for source in sources}
    names = check_live(homes, live, lambda: _recorded_steps(by_source))
    forks.check_entries(homes, bundle, lambda: _recorded_entries(chosen))
    done: dict[tuple[Source, str], Replayed] = {}

    async def work(source: Source, waiting: Iterator[Run]) -> None:
        with scratch_engine(source.home, names) as engine:
            for run in waiting:
                try:
                    found, recording = forks.workflow_for(source.home, run), forks.recording_of(source.store, run.id)
                    replayed = await replay_one(engine, found, recording, names, bundle, is_in_store=True)
                except (UsageError, WrongState) as refusal:
                    replayed = Replayed(run.id, run.workflow, "unverified", str(refusal))
                    replayed = replace(replayed, original_tokens=run.tokens, original_cost=Decimal(run.cost))
                done[source, run.id] = replayed
                if progress:
                    progress(len(done), len(chosen))

    async def work_together() -> None:
        most = _AT_ONCE if names else 1  # with nothing to wait for, more would only contend
        for source, own in by_source.items():
            waiting = iter(own)
            await asyncio.gather(*(work(source, waiting) for _ in own[:most]))

    in_own_loop(work_together)
    return [done[source, run.id] for source, run in chosen]


def in_own_loop(work: Callable[[], Any]) -> Any:
    """Runs a coroutine function to its end, even if the caller is inside an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(in_own_loop, work).result()
    return asyncio.run(work())
