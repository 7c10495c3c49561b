"""Steps: runs the function, commits its outcome, and only then gives that outcome to the workflow."""

import asyncio
import functools
import logging
import threading
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any

from waypost._errors import Undecodable, Unstorable
from waypost._journal.records import Call, failures_of
from waypost._journal.replay import Request
from waypost._journal.states import Kind, Reason, State
from waypost._runtime import drivers, sandboxes
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import Driver, Outcome, Sealed, raise_pending_cancellation
from waypost._runtime.execution import claims, context, large_results, suspend
from waypost._runtime.execution.context import Caller, Inside
from waypost._runtime.execution.lifecycle import make_call
from waypost._runtime.execution.lobby import Wait
from waypost._runtime.premises.step_premises import RecheckedCall
from waypost._runtime.steps import decisions
from waypost._runtime.steps.outlines import ModelRequest, Outline
from waypost._runtime.steps.tries import Tries
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls, large_values
from waypost._store.tables.memory import memories
from waypost._values import blobs

_WATCHED_CALLS = 3
_TURN_SECONDS = 0.005
_STEP, _DONE, _RETRYING = (
    Kind.STEP,
    State.DONE,
    State.RETRYING,
)  # looking up an enum member costs as much as a function call


async def perform(
    step: StepDefinition,
    driver: Driver,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    has_fallback: bool = False,
    asked: RecheckedCall | None = None,
) -> Outcome:
    """Calls a step, and then its fallbacks while it fails. Inside another call, it only runs the step's function.

    `asked` is passed for a fallback, whose result becomes a premise of the step that it replaces.
    """
    caller = context.place.get()
    if caller is None:
        return await _outside_any_run(step, driver, args, kwargs)
    if step.recheck and asked is None:
        asked = RecheckedCall(step, caller.execution, args, kwargs)
    if not isinstance(caller, Caller):
        plain = await driver.invoke(functools.partial(step.function, *args, **kwargs), step.timeout_seconds)
        if asked and plain.error is None:
            asked.answered(plain.value)
        return plain
    arguments = step.signature.bind(args, kwargs)
    if caller.execution.replay.unclaimed and not step.outline and (outcome := _replay_in_line(step, caller, arguments)):
        return outcome
    body = functools.partial(step.function, *args, **kwargs)
    call = StepCall(driver, caller, step, arguments, body, has_fallback or bool(step.fallbacks))
    call.asked = asked
    outcome = await call.make()
    for fallback in step.fallbacks:
        if (error := outcome.error) is None:
            break
        more = has_fallback or fallback is not step.fallbacks[-1]
        outcome = await perform(fallback, driver, args, kwargs, has_fallback=more, asked=asked)
        if outcome.error:  # if this error fails the run, a retry starts again from the first step
            outcome.error.__context__ = error
            caller.execution.errors.extend([(outcome.error, number) for number in caller.execution.calls_behind(error)])
    return outcome


async def _outside_any_run(
    step: StepDefinition, driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outcome:
    """Only a unit test may call a step directly."""
    if sandboxes.current is None:
        raise context.outside_any_run(step)

    async def body() -> Any:
        return (await perform(step, driver, args, kwargs)).unwrap()

    return await sandboxes.current.call(driver, step, body if step.is_async else lambda: drivers.BLOCKING.run(body()))


def _replay_in_line(step: StepDefinition, caller: Caller, arguments: Arguments) -> Outcome | None:
    """A fast path for the commonest replay: the only caller asks for the very next record.

    Returns None in any other case, which `StepCall` then handles.
    """
    execution, codec = caller.execution, step.home.codec
    replay, task = execution.replay, drivers.current_task()
    if replay.is_concurrent or execution.sealed or execution.sagas.overdue or execution.interrupted():
        return None
    if (task or threading.current_thread()) is not caller.trunk or (task and task.cancelling()):
        return None
    with execution.lock:
        call = replay.next_in_line()
        if not (call and call.kind is _STEP and call.state is _DONE and call.name == step.name):
            return None
        try:
            if call.scope != caller.scope or call.digest != step.digest(arguments, execution.lease.salt):
                return None
            value = codec.load(call.outcome or b"")
        except (Unstorable, Undecodable):  # which includes a reference to a large value
            return None
        replay.claim_number(call.number)
        execution.moves += 1
    caller.passed(call.number, caller.trunk)
    return Outcome(value)


class StepCall:
    """One call of a step, through all its tries.

    Pass `name` for a call that only borrows the step's signature and retry policy. The step's `check=` is then skipped.
    `label` replaces the name in traces and metrics, so it should have few distinct values.
    """

    asked: RecheckedCall | None = None
    _to_model: ModelRequest | None = None

    def __init__(
        self,
        driver: Driver,
        caller: Caller,
        step: StepDefinition,
        arguments: Arguments,
        body: Callable[[], Any],
        has_fallback: bool = False,
        name: str | None = None,
        label: str = "",
        outline: Outline | None = None,
    ) -> None:
        self._driver = driver
        self._caller = caller
        self._execution = caller.execution
        self._step = step
        self._arguments = arguments
        self._body = body
        self._name = name or step.name
        self._fingerprint = step.fingerprint(arguments, caller.execution.lease.salt)
        self._tries = Tries(caller.execution, step, has_fallback, label)
        self._what = f"the step {self._name}"
        self._request = caller.request(_STEP, self._name, self._fingerprint.digest)
        if outline := outline or (step.outline(arguments) if step.outline else None):
            digest = functools.partial(step.home.codec.digest, salt=caller.execution.lease.salt)
            self._to_model = ModelRequest(outline, self._fingerprint, digest)

    def make(self) -> Awaitable[Outcome]:
        replay = self._execution.replay
        return self._make_in_replay() if replay.unclaimed or replay.kept else self._make()

    async def _make_in_replay(self) -> Outcome:
        await self._keep_decision(self._request)
        return await self._make()

    async def _keep_decision(self, request: Request) -> None:
        given = self._driver, self._execution, request, self._fingerprint, self._arguments
        await decisions.keep(*given, self._to_model)

    def _make(self) -> Awaitable[Outcome]:
        return make_call(
            self._driver,
            self._caller,
            self._step.home.codec,
            self._request,
            self._fingerprint,
            self._perform,
            dry_run_stops_at=self._what,
            resume=self._wait_for_turn,
        )

    async def _perform(self, call: Call | None) -> tuple[Call, Outcome]:
        execution = self._execution
        while True:
            with execution.in_flight:
                call, outcome = await self._try(call)
            raise_pending_cancellation()
            if call.state is not _RETRYING:
                break
            await self._wait_for_turn(call)
        if self._step.watched_calls < _WATCHED_CALLS:
            self._warn_of_changed_arguments()
        return call, outcome

    async def _wait_for_turn(self, call: Call) -> None:
        """Waits until the next try is due, and checks that the run may still go on."""
        driver, execution, tries = self._driver, self._execution, self._tries
        await claims.await_cancellation(driver, execution, call)
        if call.state is State.RETRYING:
            tries.failures = failures_of(call)
            error = (await claims.read(driver, execution, self._step.home.codec, call)).error
            tries.last_error = error if isinstance(error, Exception) else None
            why = f"{call.name} (call {call.number}) is to be tried again"
            wait = Wait(Reason.TIMER, why, call.number, tries.failures[-1].due)
            await suspend.park(driver, execution, wait, self._caller)
            tries.tokens, tries.cost, tries.model = 0, Decimal(0), {}
        await execution.stop_if_asked(driver)
        await claims.keep_to_budget(driver, execution, new_call=False)

    async def _try(self, earlier: Call | None) -> tuple[Call, Outcome]:
        """Runs one try and commits its record, which replaces the `earlier` one."""
        execution = self._execution
        started = execution.environment.now()
        try:
            outcome = await self._invoke(started)
        except asyncio.CancelledError:
            if not (earlier or execution.sealed):
                claims.note_cancelled(self._caller, self._new_call(), started, new=True)
            raise
        # Each try gets a new number, so that numbers stay in the order in which the run saw things.
        call = self._new_call()
        self._fill_in(call, outcome, started)
        is_large = len(call.outcome or b"") >= large_values.FROM_BYTES
        keep_value = await large_results.spill(self._driver, execution, call) if is_large else None
        subject = f"the outcome of {self._name}"
        if earlier or keep_value or self._tries.has_news():
            save = functools.partial(self._save, call, earlier, keep_value)
            await execution.write(self._driver, save, subject, progress=True)
        else:
            await execution.append(self._driver, call, subject)
        if call.state is _DONE and call.outcome and not is_large:
            execution.results.append((call.number, call.outcome))
        if self._driver is not drivers.BLOCKING and not execution.engine.is_alone:  # the commit let the loop run
            execution.turned_at = execution.environment.now()
        return call, outcome

    def _save(self, call: Call, earlier: Call | None, keep_value: Work[None] | None, tx: Transaction) -> None:
        """Saves the record of a try, with all else that the try has to commit."""
        execution, tries = self._execution, self._tries
        if earlier:
            calls.delete(tx, execution.run_id, earlier.number)
            memories.pass_on(tx, execution.run_id, earlier.number, call.number)
            execution.lease.dropped.add(earlier.number)
        calls.insert(tx, execution.run_id, call)
        tries.save(tx, call.number)
        for finish in tries.numbered:
            finish(tx, call.number)
        if keep_value:
            keep_value(tx)

    async def _invoke(self, now: float) -> Outcome:
        driver, execution, step = self._driver, self._execution, self._step
        # Yielding to the event loop costs a tenth of a step, so a run with only one caller yields only now and then.
        task = driver is not drivers.BLOCKING and drivers.current_task()
        if task and (execution.replay.is_concurrent or task.cancelling() or now > execution.turned_at + _TURN_SECONDS):
            execution.turned_at = now
            await driver.give_way()
        execution.check()
        if self._tries.failures and (last_error := self._tries.overdue(now)):
            return Outcome(error=last_error)
        if step.breaker and (refusal := await self._tries.pass_breaker(driver)):
            return Outcome(error=refusal)
        execution.environment.point("step", self._name)
        caller = self._caller
        inside = Inside(self._what, execution, execution.lease, caller.child, tries=self._tries, caller=caller)
        try:
            with context.PlaceSwitch(inside):
                work = drivers.invoke(driver, self._body, is_async=step.is_async, timeout=step.timeout_seconds)
                watcher = execution.watcher
                span = watcher and watcher.call(execution.run_id, "step", step, self._arguments, self._tries)
                outcome = await (span.around(work, is_last=False) if span else work)
                if outcome.error is None and self._name == step.name:
                    outcome.error = step.verify(self._arguments, outcome.value)
                if self.asked and outcome.error is None:
                    self.asked.answered(outcome.value)
                if span:
                    span.end(outcome)
                return outcome
        except (asyncio.CancelledError, GeneratorExit, Exception):
            raise
        except BaseException as interruption:
            execution.stop(interruption)
            if isinstance(interruption, KeyboardInterrupt):
                raise
            raise Sealed from None  # raised in a task, SystemExit would stop the loop and every other run on it

    def _new_call(self) -> Call:
        call = self._execution.new_call(self._request, _DONE)
        call.compared = blobs.pack_compared(self._fingerprint.arguments)
        return call

    def _fill_in(self, call: Call, outcome: Outcome, started: float) -> None:
        """Puts the outcome in the record, and replaces `outcome.value` with the value that a replay will decode."""
        step = self._step
        if outcome.error is None:
            try:
                call.outcome, outcome.value = step.store_result(outcome.value, call.number)
            except Unstorable as unstorable:
                outcome.error = unstorable
        if outcome.error is not None:
            step.note_secrets(self._arguments)
            call.state = State.RETRYING if self._tries.failed(outcome.error, started) else State.FAILED
            call.outcome = step.home.codec.store_error(outcome.error)
        if self._tries.failures:
            self._tries.write_into(call)
        if self._to_model and outcome.error is None:
            self._to_model.stamp(call)
        call.position = self._execution.lease.next_position()

    def _warn_of_changed_arguments(self) -> None:
        """Warns if the step has mutated an argument.

        Only its first few calls are checked, as each check costs a digest.
        """
        step = self._step
        step.watched_calls += 1
        try:
            changed = step.digest(self._arguments, self._execution.lease.salt) != self._fingerprint.digest
        except Exception:
            changed = True
        if changed:
            step.watched_calls = _WATCHED_CALLS
            logging.getLogger("waypost").warning(
                "The step %s changed one of its arguments. A replay will not, so return the change instead.", step.name
            )
