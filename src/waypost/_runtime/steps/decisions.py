"""Keeps a model's recorded decision when a deploy has changed only how the model is asked.

A request with no exact record may claim the one decision that was made at its point of the same conversation. The
record then notes that request's digest as `kept_for`, so that later replays agree. Should a request turn up that equals
the record exactly, the guess was wrong: `kept_for` becomes empty, and the run is replayed from its start.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import NoReturn

from waypost._journal.records import Call
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind, State, Status
from waypost._policy import prompts
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, holds_up_a_loop
from waypost._runtime.execution import older_records
from waypost._runtime.execution.execution import Execution, IdleTimer
from waypost._runtime.steps.outlines import ModelRequest, fields_of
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
    asked: ModelRequest | None,
) -> None:
    """Gives the request the identity of the decision that stands for it, if it has no record of its own.

    `asked` is given for an integration's request to a model.
    """
    replay, names = execution.replay, older_records.names_of(request, fingerprint)
    transcript = next((name for name in fingerprint.arguments if isinstance(arguments.get(name), Transcript)), None)
    if not (transcript or asked or replay.kept):
        return
    newest = replay.newest

    def find() -> Call | None:
        found: list[Call] = []
        if asked:
            found = asked.records(replay, request, newest, functools.partial(_was_kept, request))
        elif transcript:
            point = transcript, fingerprint.arguments[transcript][0]
            found = [
                call
                for name in names
                for call in replay.under(_points, (request.scope, name, *point))
                if (call.twin is None) == (request.twin is None)
                and prompts.differ_only_in_prompt(fields_of(call.compared), fingerprint.arguments)
            ]
        return _single(request, found)

    def rely_on(call: Call) -> None:
        replay.relied_before = max(replay.relied_before, call.number)
        if asked:
            asked.note_answer(replay, call)

    with execution.lock:
        if any(replay.has(request.scope, Kind.STEP, name, request.digest) for name in names):
            # A prompt that is not compared may hold what a read returned, even if this code no longer makes that read.
            if asked and (exact := replay.first_by(_identities, (request.scope, request.name, request.digest))):
                rely_on(exact)
            return
        taken = next(filter(None, (replay.kept.get((request.scope, name, request.digest)) for name in names)), None)
        call = find()
    if taken:
        await start_over(driver, execution, lambda tx: _note(tx, execution, taken, ""))
    # After a crash, a task may have no record where its sibling has one. So give the sibling time to claim it.
    if call and request.twin is not None and not replay.kept and not _was_kept(request, call):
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
            if call and not _is_relied_on(replay, call, by_agent=asked is not None):
                return
    if (kept := call) is None:
        return
    with execution.lock:
        replay.kept[kept.scope, kept.name, kept.digest] = kept
        rely_on(kept)
    if not _was_kept(request, kept):
        execution.write_later(functools.partial(_note, execution=execution, call=kept, mark=_mark(request, kept)))
    request.name, request.digest, request.after, request.twin = kept.name, kept.digest, kept.after, kept.twin


async def start_over(driver: Driver, execution: Execution, correction: Work[object]) -> NoReturn:
    """Ends this execution, and commits what the next one needs in order not to repeat a wrong guess."""

    def queue(tx: Transaction) -> None:
        correction(tx)
        runs.set_status(tx, execution.run_id, Status.QUEUED)

    await execution.end(driver, queue, Status.QUEUED)


def _is_relied_on(replay: Replay, call: Call, *, by_agent: bool) -> bool:
    if by_agent:  # a framework runs its tools in other tasks, so their calls may not name this one as their predecessor
        return next(reversed(replay.unclaimed), 0) > call.number
    return replay.is_followed(call.number) or replay.has_built_on(call.scope, call.number)


def _single(request: Request, found: list[Call]) -> Call | None:
    """The record that the request had before, or else the only one at its point. Equal requests count as one."""
    if earlier := [call for call in found if _was_kept(request, call)]:
        return earlier[0]
    free = [call for call in found if fields_of(call.args).get("kept_for") != ""]
    return free[0] if len({(call.name, call.digest) for call in free}) == 1 else None


def _is_decided(call: Call) -> bool:
    return call.kind is Kind.STEP and call.state is State.DONE and not call.excused


def _identities(call: Call) -> Iterable[Hashable]:
    return [(call.scope, call.name, call.digest)] if _is_decided(call) else ()


def _points(call: Call) -> Iterable[Hashable]:
    compared = fields_of(call.compared) if _is_decided(call) else {}
    return [(call.scope, call.name, name, digest) for name, (digest, _) in compared.items()]


def _mark(request: Request, call: Call) -> str:
    return request.digest if request.name == call.name else f"{request.digest} {request.name}"


def _was_kept(request: Request, call: Call) -> bool:
    return fields_of(call.args).get("kept_for") == _mark(request, call)


def _note(tx: Transaction, execution: Execution, call: Call, mark: str) -> None:
    if stored := calls.get(tx, execution.run_id, call.number):
        stored.args = blobs.pack(fields_of(stored.args) | {"kept_for": mark})
        calls.update(tx, execution.run_id, stored)
