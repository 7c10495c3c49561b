"""Steps: run the function, record its outcome, and only then hand it over."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any

from waypost._errors import Unstorable
from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import Kind, State
from waypost._runtime import claims, context, parking
from waypost._runtime.context import Branch, Inside
from waypost._runtime.definitions import StepDefinition
from waypost._runtime.drivers import Driver, raise_pending_cancellation
from waypost._runtime.outcomes import Outcome
from waypost._runtime.signatures import Arguments
from waypost._store import calls
from waypost._values import blobs
from waypost._values.codec import Fingerprint

_WATCHED_CALLS = 3


async def perform(step: StepDefinition, driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    branch = context.place.get()
    body = functools.partial(step.function, *args, **kwargs)
    if branch is None:
        raise context.outside_any_run(step)
    if not isinstance(branch, Branch):
        return await driver.invoke(body, step.timeout_seconds)
    return await record(step, step.name, driver, branch, step.signature.bind(args, kwargs), body)


async def record(
    step: StepDefinition, name: str, driver: Driver, branch: Branch, arguments: Arguments, body: Callable[[], Any]
) -> Outcome:
    execution, codec = branch.execution, step.home.codec
    fingerprint = step.fingerprint(arguments)
    request = branch.request(Kind.STEP, name, fingerprint.digest)
    earlier = await claims.admit(driver, branch, request, fingerprint)
    if earlier and earlier.state is not State.CANCELLED:
        return await claims.replayed(driver, branch, codec, earlier)
    if earlier:
        await claims.await_cancellation(driver, execution, earlier)
    if execution.environment.rehearsing:
        await parking.end_of_record(driver, execution, f"the step {name}")

    started = execution.environment.now()
    with execution.in_flight:
        try:
            first = await _invoke(driver, branch, step, name, body)
        except asyncio.CancelledError:
            if not (earlier or execution.sealed):
                claims.note_cancelled(branch, _new_call(branch, request, fingerprint), started, new=True)
            raise
        call = earlier or _new_call(branch, request, fingerprint)
        outcome = _fill_in(call, branch, step, arguments, first)
        save = functools.partial(calls.update if earlier else calls.insert, run_id=execution.run_id, call=call)
        await execution.write(driver, save, f"the outcome of {name}", progress=True)
    if step.watched_calls < _WATCHED_CALLS:
        _warn_of_changed_arguments(step, arguments, fingerprint)
    raise_pending_cancellation()
    await claims.keep_order(driver, execution, call, replayed=False)
    if outcome is None:
        outcome = await claims.read(driver, execution, codec, call)
        if outcome.error and first.error:
            outcome.error.__traceback__ = first.error.__traceback__
    return claims.hand_over(branch, call, outcome)


async def _invoke(driver: Driver, branch: Branch, step: StepDefinition, name: str, body: Callable[[], Any]) -> Outcome:
    execution = branch.execution
    await driver.give_way()
    execution.check()
    execution.environment.point("step", name)
    try:
        with context.Entering(Inside(f"the step {name}", execution, execution.lease, branch.child)):
            return await driver.invoke(body, step.timeout_seconds)
    except (KeyboardInterrupt, SystemExit) as interruption:
        execution.stop(interruption)
        raise


def _new_call(branch: Branch, request: Request, fingerprint: Fingerprint) -> Call:
    call = request.call(branch.execution.lease.next_number(), State.CANCELLED, branch.execution.environment.now())
    call.compared = blobs.pack(fingerprint.arguments)
    return call


def _fill_in(call: Call, branch: Branch, step: StepDefinition, arguments: Arguments, first: Outcome) -> Outcome | None:
    """Puts a step's outcome in its record. Returns its value as a replay will see it, if it has one."""
    call.position, error = branch.execution.lease.next_position(), first.error
    if error is None:
        try:
            call.outcome, value = step.store_result(first.value, call.number)
            call.state = State.DONE
            return Outcome(value)
        except Unstorable as unstorable:
            error = unstorable
    step.note_secrets(arguments)
    call.state, call.outcome = State.FAILED, step.home.codec.store_error(error)
    return None


def _warn_of_changed_arguments(step: StepDefinition, arguments: Arguments, before: Fingerprint) -> None:
    """Only a step's first few calls are checked, as each check costs another digest."""
    step.watched_calls += 1
    try:
        changed = step.fingerprint(arguments).digest != before.digest
    except Exception:
        changed = True
    if changed:
        step.watched_calls = _WATCHED_CALLS
        logging.getLogger("waypost").warning(
            "The step %s changed one of its arguments. A replay will not, so return the change instead.", step.name
        )
