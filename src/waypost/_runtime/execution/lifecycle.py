"""The path of a call through the engine, from its admission to the hand-over of its outcome.

A new kind of call should use `make_call`, or `record_value` if it never waits, so that it cannot forget a stage.
Effects, emits, streams and the calls that contain others (children, loops and races) do extra work when they are
replayed, so they call the stages in `claims.py` themselves.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import Kind, State
from waypost._runtime.drivers import Driver, Outcome
from waypost._runtime.execution import claims, forks, suspend
from waypost._runtime.execution.context import Caller
from waypost._store.tables import calls
from waypost._values import blobs
from waypost._values.codec import Codec, Fingerprint

_ENDED = (State.DONE, State.FAILED)


async def make_call(
    driver: Driver,
    caller: Caller,
    codec: Codec,
    request: Request,
    fingerprint: Fingerprint,
    perform: Callable[[Call | None], Awaitable[tuple[Call, Outcome | None]]],
    *,
    dry_run_stops_at: str | None,
    resume: Callable[[Call], Awaitable[None]] | None = None,
) -> Outcome:
    """Returns the recorded outcome of a call. If there is none, `perform` produces it first.

    If an earlier execution left an unfinished record, such as a step that awaits a retry, that record goes to `resume`
    and then to `perform`. `perform` commits the finished record (a new one comes from `Execution.new_call`). It returns
    that record and the outcome, or None as the outcome to have it decoded from the record.

    A dry run must not run user code, so it stops before `perform` and reports `dry_run_stops_at` as the place that it
    has reached. Pass None only for a call that runs no user code, such as a timer.
    """
    execution = caller.execution
    earlier = await claims.admit(driver, caller, request, fingerprint)
    if earlier is None and execution.fork:
        earlier = await forks.take(driver, execution, request, fingerprint)
    if earlier and earlier.state in _ENDED:
        return await claims.replayed(driver, caller, codec, earlier)
    if earlier and resume:
        await resume(earlier)
    if dry_run_stops_at and execution.environment.is_dry_run:
        await suspend.end_of_record(driver, execution, dry_run_stops_at)
    call, outcome = await perform(earlier)
    if execution.turnstile.waiting:
        await claims.keep_order(driver, execution, call, replayed=False)
    if outcome is None or outcome.error:  # give the workflow the same decoded error that a replay would
        traceback = outcome and outcome.error and outcome.error.__traceback__
        outcome = await claims.read(driver, execution, codec, call)
        if traceback and outcome.error:
            outcome.error.__traceback__ = traceback
    return claims.hand_over(caller, call, outcome)


def record_value(caller: Caller, request: Request, make: Callable[[], Any]) -> Call:
    """Claims or creates the record of a call that never waits, such as `now()` or a note.

    A new record is saved with the run's next commit.
    """
    execution = caller.execution
    with execution.lock:
        if (call := execution.replay.claim(request)) is None:
            call = execution.new_call(request, State.DONE)
            recorded = forks.next_equal(execution, request, claims.NO_ARGUMENTS) if request.kind is Kind.VALUE else None
            call.outcome = recorded.outcome if recorded else blobs.pack(make())
            execution.write_later(functools.partial(calls.insert, run_id=execution.run_id, call=call))
    return call
