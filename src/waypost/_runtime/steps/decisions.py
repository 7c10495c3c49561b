"""Keeps a model's recorded decision when a deploy has changed only how the model is asked.

A request with no exact record may claim the one decision that was made at its point of the same conversation. The
record then notes that request's digest as `kept_for`, so that later replays agree. Should a request turn up that equals
the record exactly, the guess was wrong: `kept_for` becomes empty, and the run is replayed from its start.
"""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any, NoReturn

from waypost._errors import Undecodable
from waypost._journal.records import Call
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind, State, Status
from waypost._policy import prompts
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, holds_up_a_loop
from waypost._runtime.execution import older_records
from waypost._runtime.execution.execution import Execution, IdleTimer
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls, runs
from waypost._values import blobs
from waypost._values.codec import Fingerprint


class Transcript:
    """The base of an argument whose digest is a point in a conversation."""


async def keep(
    driver: Driver,
    execution: Execution,
    request: Request,
    fingerprint: Fingerprint,
    arguments: Arguments,
    *,
    continues: bool,
) -> None:
    """Gives the request the digest of the decision that stands for it, if it has no record of its own.

    `continues` says that the request is its caller's previous one with only the results of tools added.
    """
    replay, names = execution.replay, older_records.names_of(request, fingerprint)
    transcript = next((name for name in fingerprint.arguments if isinstance(arguments.get(name), Transcript)), None)
    if not (transcript or continues or replay.kept):
        return

    def find() -> Call | None:
        if transcript:
            point = transcript, fingerprint.arguments[transcript][0]
            found = [call for name in names for call in replay.under(_points, (request.scope, name, *point))]
            found = [call for call in found if prompts.differ_only_in_prompt(_of(call.compared), fingerprint.arguments)]
        else:
            found = replay.under(_points, (request.scope, request.name, request.after)) if continues else []
            found = [call for call in found if replay.newest < call.number]
        return _single(request, found)

    with execution.lock:
        if any(replay.has(request.scope, Kind.STEP, name, request.digest) for name in names):
            return
        taken = next(filter(None, (replay.kept.get((request.scope, name, request.digest)) for name in names)), None)
        call = find()
    if taken:
        await start_over(driver, execution, lambda tx: _note(tx, execution, taken, ""))
    # After a crash, a task may have no record where its sibling has one. So give the sibling time to claim it.
    if call and request.twin is not None and not replay.kept and _kept_for(call) != request.digest:
        if holds_up_a_loop(driver):  # no sibling could run meanwhile
            return
        idle = IdleTimer(execution)
        with execution.held_back:
            while call and not replay.kept and idle.seconds < execution.engine.patience_seconds / 2:
                await idle.tick(driver, execution.changed.version)
                with execution.lock:
                    call = find()
        # The sibling may be slower still. If nothing rests on the record yet, asking again is safe and loses little.
        with execution.lock:
            if call and transcript and not _is_relied_on(replay, call):
                return
    if call is None:
        return
    with execution.lock:
        replay.kept[call.scope, call.name, call.digest] = kept = call
        replay.relied_before = max(replay.relied_before, call.number)
    if _kept_for(kept) != (digest := request.digest):
        execution.write_later(lambda tx: _note(tx, execution, kept, digest))
    request.name, request.digest, request.twin = kept.name, kept.digest, kept.twin


async def start_over(driver: Driver, execution: Execution, correction: Work[object]) -> NoReturn:
    """Ends this execution, and commits what the next one needs in order not to repeat a wrong guess."""

    def queue(tx: Transaction) -> None:
        correction(tx)
        runs.set_status(tx, execution.run_id, Status.QUEUED)

    await execution.end(driver, queue, Status.QUEUED)


def _is_relied_on(replay: Replay, call: Call) -> bool:
    return replay.is_followed(call.number) or replay.has_built_on(call.scope, call.number)


def _single(request: Request, found: list[Call]) -> Call | None:
    """The record that the request had before, or else the only one at its point. Equal requests count as one."""
    if earlier := [call for call in found if _kept_for(call) == request.digest]:
        return earlier[0]
    free = [call for call in found if _kept_for(call) != "" and (call.twin is None) == (request.twin is None)]
    return free[0] if len({call.digest for call in free}) == 1 else None


def _points(call: Call) -> Iterable[Hashable]:
    if call.kind is Kind.STEP and call.state is State.DONE and not call.excused:
        yield call.scope, call.name, call.after
        yield from ((call.scope, call.name, name, digest) for name, (digest, _) in _of(call.compared).items())


def _of(blob: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(Undecodable):
        return dict(blobs.unpack(blob)) if blob else {}
    return {}


def _kept_for(call: Call) -> str | None:
    return _of(call.args).get("kept_for")


def _note(tx: Transaction, execution: Execution, call: Call, digest: str) -> None:
    if stored := calls.get(tx, execution.run_id, call.number):
        stored.args = blobs.pack(_of(stored.args) | {"kept_for": digest})
        calls.update(tx, execution.run_id, stored)
