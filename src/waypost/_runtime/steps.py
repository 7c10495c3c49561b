"""Steps: run the function, record its outcome, and only then hand it over."""

import functools
from collections.abc import Callable
from typing import Any

from waypost._errors import Unstorable
from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import Kind, State
from waypost._runtime import claims, context
from waypost._runtime.context import Branch, Inside
from waypost._runtime.definitions import StepDefinition
from waypost._runtime.drivers import Driver, raise_pending_cancellation
from waypost._runtime.execution import Execution
from waypost._runtime.outcomes import Outcome
from waypost._store import calls
from waypost._values import blobs
from waypost._values.codec import Fingerprint


async def perform(step: StepDefinition, driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    branch = context.place.get()
    body = functools.partial(step.function, *args, **kwargs)
    if branch is None:
        raise context.outside_any_run(step)
    if not isinstance(branch, Branch):
        return await driver.invoke(body, step.timeout_seconds)

    execution = branch.execution
    fingerprint = step.fingerprint(step.signature.bind(args, kwargs))
    request = branch.request(Kind.STEP, step.name, fingerprint.digest)
    if call := await claims.admit(driver, execution, request, fingerprint):
        await claims.keep_order(driver, execution, call, replayed=True)
        return claims.hand_over(branch, call, await claims.read(driver, execution, step, call))

    with execution.in_flight:
        await driver.give_way()
        execution.check()
        first = await _invoke(driver, execution, step, body)
        call, outcome = _record(execution, step, request, fingerprint, first)
        await execution.write(
            driver,
            lambda tx: calls.insert(tx, execution.lease.run_id, call),
            f"the outcome of {step.name}",
            progress=True,
        )
    raise_pending_cancellation()
    await claims.keep_order(driver, execution, call, replayed=False)
    if outcome is None:
        outcome = await claims.read(driver, execution, step, call)
        if outcome.error and first.error:
            outcome.error.__traceback__ = first.error.__traceback__
    return claims.hand_over(branch, call, outcome)


async def _invoke(driver: Driver, execution: Execution, step: StepDefinition, body: Callable[[], Any]) -> Outcome:
    execution.environment.point("step", step.name)
    token = context.place.set(Inside(f"the step {step.name}", execution.lease.run_id))
    try:
        return await driver.invoke(body, step.timeout_seconds)
    except (KeyboardInterrupt, SystemExit) as interruption:
        execution.stop(interruption)
        raise
    finally:
        context.leave(token)


def _record(
    execution: Execution, step: StepDefinition, request: Request, fingerprint: Fingerprint, first: Outcome
) -> tuple[Call, Outcome | None]:
    """The record of a step that has ended, and its value as a replay will see it."""
    call = request.call(execution.lease.next_number(), State.DONE, execution.environment.now())
    call.compared = blobs.pack(fingerprint.arguments)
    call.position = execution.lease.next_position()
    error = first.error
    if error is None:
        try:
            call.outcome, value = step.store_result(first.value, call.number)
            return call, Outcome(value)
        except Unstorable as unstorable:
            error = unstorable
    call.state, call.outcome = State.FAILED, step.home.codec.store_error(error)
    return call, None
