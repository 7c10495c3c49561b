"""The recorded calls that Waypost itself provides.

`now`, `uuid` and `random` record a value. `recorded` and `prepared` let memory, views and integrations do work on the
store in the same commit as the record of that work, so that it happens exactly once and replays like a step.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NoReturn, TypeAlias
from uuid import UUID

from waypost._errors import Conflict, EntityFailed, Stale, Unmet, UsageError
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._runtime import sandboxes
from waypost._runtime.drivers import Driver
from waypost._runtime.environment import Environment
from waypost._runtime.execution import context
from waypost._runtime.execution.context import Caller
from waypost._runtime.execution.lifecycle import make_call, record_value
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls
from waypost._values import blobs

Numbered: TypeAlias = Callable[[Transaction, int], Any]
"""Work on the store that is given the number of its call."""

_REFUSALS = (Conflict, EntityFailed, Stale, Unmet, UsageError)
"""The errors of work on the store that are recorded as the call's outcome."""
_REAL = Environment()

impure_call_error: ContextVar[Callable[[str], Exception] | None] = ContextVar("waypost_refuse", default=None)
"""Set while a function runs that must be pure, such as a view's.

Given the name of an impure call such as `waypost.now()`, it returns the error to raise.
"""


def now() -> datetime:
    """The time in UTC. A replay gets the value that the first execution got."""
    return datetime.fromisoformat(_drawn("now", lambda world: datetime.fromtimestamp(world.now(), UTC).isoformat()))


def uuid() -> UUID:
    """A random UUID. A replay gets the value that the first execution got."""
    return UUID(_drawn("uuid", lambda world: str(UUID(bytes=world.entropy(16), version=4))))


def random() -> float:
    """A random number from 0 up to 1. A replay gets the value that the first execution got."""
    return float(_drawn("random", lambda world: world.random()))


def _drawn(name: str, draw: Callable[[Environment], Any]) -> Any:
    """Draws a value. It is recorded and replayed in workflow code, and drawn afresh anywhere else."""
    caller = context.place.get()
    if not isinstance(caller, context.Caller):
        if refusal := impure_call_error.get():
            raise refusal(f"waypost.{name}()")
        return draw(sandboxes.current.clock if sandboxes.current else _REAL)
    call = record_value(caller, caller.request(Kind.VALUE, name), functools.partial(draw, caller.execution.environment))
    caller.passed(call.number)
    return blobs.unpack(call.outcome or b"")


async def recorded(
    driver: Driver, caller: Caller, name: str, arguments: Mapping[str, Any], work: Work[Any], *, writes: bool = True
) -> Any:
    """Runs `work` as a recorded call, and returns its result.

    If a replay gives other arguments, a call that `writes` blocks the run, and any other runs again.
    `work` may raise one of `_REFUSALS`, but only before it has written anything, because the transaction still commits.
    """

    async def ready() -> Numbered:
        return lambda tx, _: work(tx)

    return await prepared(driver, caller, name, arguments, ready, writes=writes)


async def prepared(
    driver: Driver,
    caller: Caller,
    name: str,
    arguments: Mapping[str, Any],
    prepare: Callable[[], Awaitable[Numbered]],
    *,
    writes: bool = True,
) -> Any:
    """Like `recorded`, but `prepare` first builds the work outside the transaction. A replay skips both."""
    execution, codec = caller.execution, caller.execution.home.codec
    fingerprint = codec.fingerprint(arguments, execution.lease.salt)
    request = caller.request(Kind.STEP, name, fingerprint.digest)
    request.writes = writes

    def record(work: Numbered, tx: Transaction) -> Call:
        number = execution.lease.next_number()
        try:
            state, outcome = State.DONE, codec.store(work(tx, number), "result")[0]
        except _REFUSALS as refusal:
            state, outcome = State.FAILED, codec.store_error(refusal)
        call = request.call(number, state, tx.now)
        call.compared, call.outcome = blobs.pack_compared(fingerprint.arguments), outcome
        call.position = execution.lease.next_position()
        calls.insert(tx, execution.run_id, call)
        return call

    async def perform(_: Call | None) -> tuple[Call, None]:
        with execution.in_flight:
            try:
                work = await prepare()
            except _REFUSALS as refusal:
                work = functools.partial(_refuse, refusal)
            return await execution.write(driver, functools.partial(record, work), name, progress=True), None

    return (await make_call(driver, caller, codec, request, fingerprint, perform, dry_run_stops_at=name)).unwrap()


def _refuse(refusal: Exception, *_: object) -> NoReturn:
    raise refusal
