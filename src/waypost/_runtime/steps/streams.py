"""Streaming steps. Each chunk reaches the caller at once, and is saved with the run's next commit.

So a call that the workflow makes because of a chunk is never recorded without that chunk. After a crash, a stream
starts again if the workflow had made no call since its first chunk. Otherwise the replay yields the saved chunks and
then raises `Interrupted`. Until a stream ends, its record has the state `cancelled`, which is what a crash should
leave.
"""

import asyncio
import functools
from collections.abc import AsyncGenerator, Iterator
from dataclasses import asdict, replace
from typing import Any

from waypost._errors import Interrupted, Undecodable, Unstorable
from waypost._journal.records import Call, failures_of
from waypost._journal.states import Kind, Reason, State
from waypost._policy import endings
from waypost._runtime.declarations.observers import Span
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome, raise_pending_cancellation
from waypost._runtime.execution import claims, context, forks, large_results, suspend
from waypost._runtime.execution.context import Caller, Inside
from waypost._runtime.steps.steps import StepCall
from waypost._store.interface import Transaction
from waypost._store.tables import calls
from waypost._values import blobs
from waypost._values.blobs import Tree
from waypost._values.encoding import TOO_LARGE

_END: Any = object()
_SAVE_SECONDS = 1.0


def blocking(step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    if (stream := _open(BLOCKING, step, args, kwargs)) is None:
        yield from step.function(*args, **kwargs)
        return
    try:
        while (chunk := BLOCKING.run(stream.next()).unwrap()) is not _END:
            yield chunk
    finally:
        BLOCKING.run(stream.close())


async def asynchronous(
    step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    if (stream := _open(ASYNC, step, args, kwargs)) is None:
        async for chunk in step.function(*args, **kwargs):
            yield chunk
        return
    try:
        while (chunk := (await stream.next()).unwrap()) is not _END:
            yield chunk
    finally:
        await stream.close()


def _open(driver: Driver, step: StepDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Cascade | None":
    """Starts a recorded stream. Returns None inside another call, where the step is an ordinary generator."""
    if (here := context.place.get()) is None:
        raise context.outside_any_run(step)
    return _Cascade(driver, step.cascade, args, kwargs) if isinstance(here, Caller) else None


class _Cascade:
    """A streaming step and its fallbacks. A fallback can take over only before the first chunk has been yielded."""

    def __init__(
        self, driver: Driver, steps: list[StepDefinition], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._begin = functools.partial(self._stream, driver, list(steps), args, kwargs)
        self._current = self._begin()

    @staticmethod
    def _stream(driver: Driver, left: list[StepDefinition], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Stream":
        step, caller = left.pop(0), context.in_workflow("A streaming step")
        body = functools.partial(step.function, *args, **kwargs)
        return _Stream(driver, caller, step, step.signature.bind(args, kwargs), body, bool(left))

    async def next(self) -> Outcome:
        while (outcome := await self._current.next()).error and self._current.may_fall_back:
            self._current = self._begin()
        return outcome

    async def close(self) -> None:
        self._current.note_left()
        await self._current.close()


class _Stream(StepCall):
    """One call of a streaming step. It yields chunks from the function, or on replay from the record."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._call: Call | None = None
        self._is_queued = self._is_over = self._was_left = False
        self._source: Any = None
        self._span: Span | None = None
        self._recorded: list[Any] | None = None
        """The chunks that a replay has yet to yield, last first. None if the function is running."""
        self._trees: list[Tree] = []
        self._values: list[Any] = []
        self._interrupted: list[list[Tree]] = []
        self._size_bytes = 0
        self._started = self._saved_at = 0.0
        self._ran_seconds: float | None = None

    @property
    def may_fall_back(self) -> bool:
        return self._tries.has_fallback and not self._values

    async def next(self) -> Outcome:
        """The next chunk, the end, or the stream's error."""
        self._execution.check()
        if self._call is None:
            await self._admit()
        while self._recorded is None:
            if outcome := await self._pull():
                return outcome
        if self._recorded:
            return self._hand_on(self._recorded.pop())
        return await self._end_of_record()

    @property
    def _record(self) -> Call:
        if self._call is None:
            raise RuntimeError("The stream has no record yet. This is a fault in Waypost.")
        return self._call

    async def _admit(self) -> None:
        """Claims the stream's record, if any, and decides whether to replay its chunks or to start again."""
        driver, execution, codec = self._driver, self._execution, self._step.home.codec
        request = self._caller.request(Kind.STEP, self._name, self._fingerprint.digest)
        if execution.replay.unclaimed or execution.replay.kept:
            await self._keep_decision(request)
        call = await claims.admit(driver, self._caller, request, self._fingerprint)
        if call is None and execution.fork:
            call = await forks.take(driver, execution, request, self._fingerprint)
        if call is None:
            self._call = request.call(0, State.CANCELLED, execution.environment.now())
            self._call.compared = blobs.pack_compared(self._fingerprint.arguments)
            return
        self._call, self._tries.failures = call, failures_of(call)
        particulars = blobs.unpack(call.args) if call.args else {}
        self._interrupted, seen = particulars.get("interrupted", []), particulars.get("chunks", [])
        was_cancelled = "ran_seconds" in particulars and "left" not in particulars
        with execution.lock:
            acted_on = was_cancelled or execution.replay.is_followed(call.number)
        if call.state is State.DONE:
            await claims.keep_order(driver, execution, call, replayed=True)
            self._recorded = (await claims.read(driver, execution, codec, call)).value[::-1]
        elif call.state is State.FAILED or (call.state is State.CANCELLED and acted_on and seen):
            try:
                self._trees, self._recorded = seen, codec.value_of(seen)[::-1]
            except Undecodable as error:
                why = f"the chunks of {call.name} (call {call.number}) cannot be read: {error}"
                await execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [call.number]})
        else:
            self._interrupted += [seen] * bool(seen)
            await self._wait_for_turn(call)

    def _hand_on(self, chunk: Any) -> Outcome:
        if not self._values:  # so that the workflow's next call names this one as its predecessor
            context.in_workflow("A streaming step").passed(self._record.number)
        self._values.append(chunk)
        return Outcome(chunk)

    async def _end_of_record(self) -> Outcome:
        if self._record.state is State.CANCELLED:
            await claims.await_cancellation(self._driver, self._execution, self._record)
            self._started = self._execution.environment.now()
            await self._conclude(
                Interrupted(f"The stream {self._name} was cut off after the workflow had acted on it.")
            )
        return await self._last()

    async def _last(self) -> Outcome:
        call, outcome = self._record, Outcome(_END)
        if call.state is State.FAILED:
            outcome = await claims.read(self._driver, self._execution, self._step.home.codec, call)
        return claims.hand_over(context.in_workflow("A streaming step"), call, outcome)

    async def _pull(self) -> Outcome | None:
        """Gets the next chunk from the function. Returns None if this try has failed and another is to follow."""
        driver, execution = self._driver, self._execution
        if execution.environment.is_dry_run:
            await suspend.end_of_record(driver, execution, f"the step {self._name}")
        with execution.in_flight:
            outcome = await self._advance()
            if outcome.error is None and outcome.value is not _END:
                try:
                    return await self._keep(outcome.value)
                except Unstorable as unstorable:
                    outcome.error = unstorable
            span, self._span = self._span, None
            await self.close()
            error = outcome.error or self._verdict()
            if span:
                span.end(Outcome(self._values, error))
            await self._conclude(error)
        if self._record.state is not State.RETRYING:
            return await self._last()
        await self._wait_for_turn(self._record)
        return None

    async def _advance(self) -> Outcome:
        driver, execution, step = self._driver, self._execution, self._step
        if self._source is None:
            self._started = self._saved_at = execution.environment.now()
            await driver.give_way()
            if refusal := self._tries.overdue(self._started) or await self._tries.pass_breaker(driver):
                return Outcome(error=refusal)
            execution.environment.point("step", self._name)
            self._source = self._body()
            if execution.watcher:
                self._span = execution.watcher.call(execution.run_id, "step", step, self._arguments, self._tries)
        advance = functools.partial(anext if step.is_async else next, self._source, _END)
        what, caller = f"the step {self._name}", self._caller
        inside = Inside(what, execution, execution.lease, caller.child, tries=self._tries, caller=caller)
        try:
            raise_pending_cancellation()  # one may have been deferred while chunks were committed
            with context.PlaceSwitch(inside):
                work = driver.invoke(advance, step.timeout_seconds)
                return await (self._span.around(work, is_last=False) if self._span else work)
        except asyncio.CancelledError:
            if not execution.sealed:
                self._ran_seconds = execution.environment.now() - self._started
                self._queue_save()
            raise
        except (KeyboardInterrupt, SystemExit) as interruption:
            execution.stop(interruption)
            raise

    async def _keep(self, chunk: Any) -> Outcome:
        execution, what = self._execution, f"Chunk {len(self._trees) + 1} of {self._name}"
        try:
            tree, value = self._step.home.codec.tree_of(chunk, "chunk")
        except Unstorable as error:
            raise Unstorable(f"{what} cannot be stored: {error}") from None
        self._size_bytes += len(blobs.serialise(tree)) + 1
        if self._size_bytes >= blobs.MAX_BYTES:
            raise Unstorable(f"The stream {self._name} {TOO_LARGE}")
        self._trees.append(tree)
        self._queue_save()
        if (now := execution.environment.now()) > self._saved_at + _SAVE_SECONDS:
            self._saved_at = now
            await execution.write(self._driver, bool, f"the chunks of {self._name}")
        execution.check()
        return self._hand_on(value)

    def _verdict(self) -> Exception | None:
        if endings.ended_early(self._values):
            return Interrupted(
                f"The stream {self._name} closed before its last event, after {len(self._values)} chunks."
            )
        return self._step.verify(self._arguments, self._values)

    def _particulars(self, *, whole: bool) -> bytes | None:
        found = {
            "failures": [*map(asdict, self._tries.failures)],
            "interrupted": self._interrupted,
            "chunks": None if whole else self._trees.copy(),
            "ran_seconds": self._ran_seconds,
            "left": self._was_left,
        }
        given = {name: value for name, value in found.items() if value}
        return blobs.pack(given) if given else None

    def _queue_save(self) -> None:
        call = self._record
        call.number = call.number or self._execution.lease.next_number()

        def save(tx: Transaction) -> None:
            self._is_queued = False
            if not self._is_over:
                self._store(tx, replace(call, state=State.CANCELLED, outcome=None, args=self._particulars(whole=False)))

        if not self._is_queued:
            self._is_queued = True
            self._execution.write_later(save)

    def _store(self, tx: Transaction, call: Call) -> None:
        calls.delete(tx, self._execution.run_id, call.number)
        calls.insert(tx, self._execution.run_id, call)
        for finish in self._tries.numbered:
            finish(tx, call.number)

    async def _conclude(self, error: BaseException | None) -> None:
        """Commits the end of this try: the whole list of chunks, or the error."""
        execution, call, tries = self._execution, self._record, self._tries
        call.number = call.number or execution.lease.next_number()
        if error is None:
            call.state, call.outcome = State.DONE, blobs.pack(self._trees)
        else:
            self._step.note_secrets(self._arguments)
            again = tries.failed(error, self._started, final=bool(self._trees))
            call.state = State.RETRYING if again else State.FAILED
            call.outcome = self._step.home.codec.store_error(error)
        self._is_over, self._ran_seconds = call.state is not State.RETRYING, None
        call.args, call.position = self._particulars(whole=error is None), execution.lease.next_position()
        if self._to_model and error is None:
            self._to_model.stamp(call)
        keep_value = await large_results.spill(self._driver, execution, call)

        def save(tx: Transaction) -> None:
            self._store(tx, call)
            tries.save(tx, call.number)
            if keep_value:
                keep_value(tx)

        with execution.in_flight:
            await execution.write(self._driver, save, f"the outcome of {self._name}", progress=True)

    def note_left(self) -> None:
        """Records how long the stream had run when the caller stopped reading.

        The caller may have been cancelled between two chunks, and a replay must allow time for that to happen again.
        """
        if self._trees and self._source and self._ran_seconds is None and not self._execution.sealed:
            self._ran_seconds, self._was_left = self._execution.environment.now() - self._started, True
            self._queue_save()

    async def close(self) -> None:
        """Closes the generator, so that its `finally` clauses run and can close a connection."""
        source, self._source = self._source, None
        if self._span:
            self._span.end(Outcome(self._values))
        if source is not None:
            inside = Inside(f"the step {self._name}", self._execution, self._execution.lease, self._caller.child)
            with context.PlaceSwitch(inside):
                await self._driver.invoke(source.aclose if self._step.is_async else source.close)
