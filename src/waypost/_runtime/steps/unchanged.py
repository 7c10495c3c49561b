"""`step.unchanged`: runs a step again, and raises `Stale` if the result differs from the one that the run saw.

In an `async def` step, `unchanged` must be awaited. A guard that forgot to would pass without checking anything, so
`watched` and `watching` detect the checks that a guard has called and not awaited.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import Any

from waypost._errors import Stale, Undecodable, UsageError
from waypost._journal.records import Call
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome
from waypost._runtime.execution import context, large_results, older_records
from waypost._runtime.execution.context import Caller, Inside
from waypost._runtime.premises import premises, step_premises
from waypost._runtime.steps import steps
from waypost._store.tables import calls

_unfinished: ContextVar[list[Coroutine[Any, Any, Any]] | None] = ContextVar("waypost.checks", default=None)


async def unchanged(step: StepDefinition, driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    here = context.place.get()
    if step.streams:
        raise UsageError(f"{step.name} streams, so it has no one result that could be compared.")
    if here is None:
        raise context.outside_any_run(step)
    if isinstance(here, Caller):  # in workflow code the answer must replay, so record it as a step
        compare = functools.partial(unchanged, step, driver, args, kwargs)

        async def awaited() -> None:
            (await compare()).unwrap()

        body = awaited if driver is ASYNC else lambda: BLOCKING.run(awaited())
        arguments = step.signature.bind(args, kwargs)
        return await steps.StepCall(driver, here, step, arguments, body, name=f"{step.name}.unchanged").make()

    salt = here.lease.salt
    fingerprint = step.fingerprint(step.signature.bind(args, kwargs), salt)
    shown = f"{step.name}({', '.join(f'{name}={text}' for name, (_, text) in fingerprint.arguments.items())})"
    digests = {each: each.fingerprint(each.signature.bind(args, kwargs), salt).digest for each in step.cascade}
    known = [older_records.identities(here.execution.replay, each, digest) for each, digest in digests.items()]
    reads = [_last_seen(here, name, digest) for identities in known for name, digest in identities]
    read = max(filter(None, reads), key=lambda call: call.number, default=None)
    if read is None:
        return Outcome(error=Stale(f"the run has not read {shown}, so there is nothing to compare with"))
    fresh = await step_premises.ask_again(step, driver, step.signature.bind(args, kwargs))
    if fresh.error:
        return fresh
    now = step_premises.RecheckedCall(step, here.execution, args, kwargs).read(fresh.value) if step.recheck else None
    if now and here.effect:
        here.effect.narrow(now)
    codec = step.home.codec
    seen = await large_results.fetch(driver, here.execution, read)
    try:
        differences = codec.differences(codec.load(seen or b""), fresh.value)
    except Undecodable as error:
        differences = [f"what was read then cannot be read now: {error}"]
    if not differences:
        return Outcome()
    if now:
        stale = [each for each in await premises.earlier_reads(driver, here, now) if each.read.value != now.value]
        for each in stale:
            each.notes["found"] = now.value
        premises.tell_from_guard(here, stale)
    message = f"{shown} has changed since call {read.number}: {'; '.join(differences)}"
    return Outcome(error=Stale(message, differences, read.number))


def _last_seen(here: Inside, name: str, digest: str) -> Call | None:
    """The latest recorded call of this step with these arguments that the run saw before the current call."""
    execution, lease = here.execution, here.lease
    before = here.effect.call.ledger.seen_before if here.effect else lease.last_number + 1
    while True:
        look = functools.partial(calls.last_read, run_id=lease.run_id, name=name, digest=digest)
        read = execution.read(functools.partial(look, before=before))
        # Skip a read that this replay has not made, such as one in the handler of an error that has since been retried.
        if read is None or lease is not execution.lease or read.number not in execution.replay.unclaimed:
            return read
        before = read.number


def watched(function: Callable[..., Any]) -> Any:
    """Wraps an async `unchanged`, so that `watching` sees its calls."""
    return functools.update_wrapper(_Watched(function), function)


@contextlib.contextmanager
def watching() -> Iterator[list[Coroutine[Any, Any, Any]]]:
    """Yields a list which, after the block, holds the checks that were called in it and not awaited to their end."""
    checks: list[Coroutine[Any, Any, Any]] = []
    token = _unfinished.set(checks)
    try:
        yield checks
    finally:
        with contextlib.suppress(ValueError):  # a coroutine that is dropped with its loop ends in another context
            _unfinished.reset(token)
        checks[:] = filter(_has_not_ended, checks)


class _Watched(functools.partial[Any]):
    """Notes each coroutine that the function returns. It is a `partial` so that `inspect` still sees an `async def`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check = self.func(*args, **kwargs)
        if (checks := _unfinished.get()) is not None:
            checks.append(check)
        return check


def _has_not_ended(check: object) -> bool:
    return inspect.iscoroutine(check) and inspect.getcoroutinestate(check) != inspect.CORO_CLOSED
