"""`app.tool_loop`: asks a model, runs the tools that it calls, and repeats until the model gives an answer."""

import asyncio
import contextvars
import functools
import json
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from waypost._context import providers
from waypost._context.conversation import Conversation
from waypost._context.formats import Message
from waypost._context.notes import notes
from waypost._context.providers import ToolCall
from waypost._context.tools import Callee, refusal_text
from waypost._errors import InvalidOutput, OutOfTurns, UsageError
from waypost._policy.classes import ErrorClass
from waypost._policy.retries import whole_number
from waypost._runtime.extension import (
    ASYNC,
    BLOCKING,
    Caller,
    Driver,
    Outcome,
    StartingCaller,
    Watch,
    in_workflow,
    is_async,
    lane,
    move_to,
    spend,
)
from waypost._values.codec import Codec

_FETCHED_CHARACTERS = 4000
_MOST_THREADS = 16
_WINDOW_FILLED = "the model's context window filled in the middle of its answer"

_chat: contextvars.ContextVar[Conversation] = contextvars.ContextVar("waypost.conversation")


def fetch_message(message: int, offset: int = 0) -> str:
    """Read a message whose content was left out. A long one comes in parts: ask again with the offset given."""
    chat = _chat.get()
    text = json.dumps(chat.fetch(message), ensure_ascii=False)
    # About a third of the budget, which is in tokens.
    end = max(offset, 0) + min(_FETCHED_CHARACTERS, chat._mark.budget or _FETCHED_CHARACTERS)
    return text[max(offset, 0) : end] + (f" [It goes on at offset {end}.]" if end < len(text) else "")


class _OrderedThreads:
    """Starts sync tools in the model's order. A replay can tell identical calls apart only by their order.

    The threads wait for each other, because a sync tool loop has no event loop on which to wait for them.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._latest: threading.Event | None = None

    def next(self, work: Callable[[], Coroutine[Any, Any, Outcome]]) -> Callable[[], Outcome]:
        """Returns a job for a thread. The job starts once the previous job has made its first call or has ended."""
        earlier, starting = self._latest, StartingCaller(*self._caller)
        counted = self._latest = threading.Event()
        starting.counted = counted.set

        def job() -> Outcome:
            try:
                if earlier:
                    earlier.wait()
                move_to(starting)
                return BLOCKING.run(work())
            finally:
                counted.set()

        return job


class ToolLoop:
    def __init__(
        self,
        declare: Callable[..., Any],
        codec: Codec,
        client: Any,
        tools: Sequence[Callable[..., Any]],
        *,
        name: str,
        system: str | Callable[[], str] | None,
        max_turns: int,
        request: dict[str, Any],
    ) -> None:
        package = type(client).__module__.partition(".")[0]
        if package not in ("openai", "anthropic"):
            raise UsageError(f"A tool loop takes a client of openai or anthropic, not a {type(client).__name__}.")
        if "model" not in request or request.keys() & {"stream", "messages", "input"}:
            raise UsageError("A tool loop needs model=, and sets stream=, messages= and input= itself.")
        self.is_async = is_async(client.close)
        self._client = client.with_options(max_retries=0)  # the step does the retries, and records them
        self._package, self._name, self._system, self._request = package, name, system, request
        self._max_turns = whole_number(max_turns, "max_turns=", least=1)
        own = [fetch_message, *notes.tools]
        callees = [Callee(tool, codec, is_own=tool in own) for tool in [*tools, fetch_message]]
        self._callees = {callee.name: callee for callee in callees}
        if not self.is_async and (awaited := [callee.name for callee in callees if is_async(callee.function)]):
            raise UsageError(f"The tool {awaited[0]} is `async def`, so it needs an async client.")
        if len(self._callees) < len(callees):
            raise UsageError(f"Two tools of {name} have the same name.")
        self._model = declare(self._as_sync_or_async(self._answer), name=f"{name}.model", classify=_classify)
        self._summarisers = {
            format: declare(
                self._as_sync_or_async(functools.partial(self._summary, format)), name=f"{name}.summary.{format}"
            )
            for format in providers.BY_FORMAT
            if format.startswith(package)
        }

    def handle(self) -> Callable[[Conversation], Any]:
        return self._as_sync_or_async(self._converse)

    def _as_sync_or_async(self, work: Callable[[Driver, Any], Any]) -> Callable[[Any], Any]:
        async def asynchronous(given: Any) -> Any:
            return await work(ASYNC, given)

        def blocking(given: Any) -> Any:
            return BLOCKING.run(work(BLOCKING, given))

        return asynchronous if self.is_async else blocking

    async def _send(self, driver: Driver, format: str, messages: list[Message], *, with_tools: bool) -> Any:
        """Sends one request. A request for a summary has neither the tools nor the system prompt."""
        provider, options = providers.BY_FORMAT[format], {k: _value(v) for k, v in self._request.items()}
        if not with_tools:
            options = {name: value for name, value in options.items() if "tool" not in name}
        tools, system = (
            ([c.described for c in self._callees.values()], _value(self._system)) if with_tools else ([], None)
        )
        response = (await driver.invoke(lambda: provider.send(self._client, messages, tools, system, options))).unwrap()
        spend(tokens=provider.tokens(response))
        if with_tools and provider.filled_the_window(response, options):
            raise InvalidOutput(_WINDOW_FILLED, provider.reply(response))
        return response

    async def _answer(self, driver: Driver, chat: Conversation) -> list[Message]:
        provider = providers.BY_FORMAT[chat.format]
        reply = provider.reply(response := await self._send(driver, chat.format, chat.window(), with_tools=True))
        if provider.was_cut_short(response) and provider.calls(reply):
            raise InvalidOutput("the model ran out of tokens in the middle of its tool calls", reply)
        return reply

    async def _summary(self, format: str, driver: Driver, request: str) -> str:
        provider = providers.BY_FORMAT[format]
        return provider.text(
            provider.reply(await self._send(driver, format, [{"role": "user", "content": request}], with_tools=False))
        )

    async def _converse(self, driver: Driver, chat: Conversation) -> str:
        in_workflow(f"The tool loop {self._name}")
        if not isinstance(chat, Conversation) or chat.format not in self._summarisers:
            raise UsageError(
                f"{self._name} takes a waypost.Conversation in the format {' or '.join(self._summarisers)}."
            )
        provider = providers.BY_FORMAT[chat.format]
        for _ in range(self._max_turns):
            reply = (await chat._ask(driver, self._model, (), {}, self._summarisers[chat.format])).unwrap()
            chat.append(*reply)
            if not (calls := provider.calls(reply)):
                return provider.text(reply)
            outcomes = await self._run_all(driver, chat, calls)
            # Keep each successful result, even if another tool failed.
            for call, outcome in zip(calls, outcomes, strict=True):
                if outcome.error is None:
                    chat.append(provider.result(call, outcome.value[0], failed=outcome.value[1]))
            for outcome in outcomes:
                outcome.unwrap()
        raise OutOfTurns(f"{self._name} has asked the model {self._max_turns} times, and it still calls tools.")

    async def _run_all(self, driver: Driver, chat: Conversation, calls: list[ToolCall]) -> list[Outcome]:
        """Runs the calls concurrently. All of them finish before any error is raised."""
        if len(calls) == 1:
            return [await self._run_alone(driver, chat, calls[0])]
        caller = in_workflow(self._name)
        reached, threads = [caller.after], _OrderedThreads(caller)

        async def run(driver: Driver, call: ToolCall) -> Outcome:
            outcome = await self._run(driver, chat, call)
            reached.append(in_workflow(self._name).after)
            return outcome

        if driver is ASYNC:
            room = asyncio.Semaphore(_MOST_THREADS)

            async def start(call: ToolCall) -> Outcome:
                if not self._blocks(call):
                    return await run(ASYNC, call)
                async with room:
                    return await ASYNC.offload(threads.next(functools.partial(run, BLOCKING, call)))

            outcomes = await asyncio.gather(*map(start, calls))
        else:
            with ThreadPoolExecutor(min(len(calls), _MOST_THREADS)) as pool:
                jobs = [threads.next(functools.partial(run, BLOCKING, call)) for call in calls]
                running = [pool.submit(contextvars.copy_context().run, job) for job in jobs]
                outcomes = [each.result() for each in running]
        caller.passed(max(reached))  # so that a rewind of any of these calls removes the results from the conversation
        return outcomes

    async def _run_alone(self, driver: Driver, chat: Conversation, call: ToolCall) -> Outcome:
        if driver is BLOCKING or not self._blocks(call):
            return await self._run(driver, chat, call)
        caller = in_workflow(self._name)
        is_main_task = lane() is caller.trunk

        def in_thread() -> tuple[Outcome, int]:
            # Treat the thread as the main task, because a run with concurrent tasks is slower to suspend.
            if is_main_task:
                move_to(caller._replace(trunk=lane()))
            return BLOCKING.run(self._run(BLOCKING, chat, call)), in_workflow(self._name).after

        outcome, reached = await driver.offload(in_thread)
        caller.passed(reached)
        return outcome

    def _blocks(self, call: ToolCall) -> bool:
        return (callee := self._callees.get(call.name)) is not None and callee.blocks

    async def _run(self, driver: Driver, chat: Conversation, call: ToolCall) -> Outcome:
        """The outcome's value is a pair: the text for the model, and whether that text reports a failure."""
        if (callee := self._callees.get(call.name)) is None:
            return Outcome((f"There is no tool {call.name!r}.", True))
        try:
            function = callee.bound(call.arguments)
        except ValueError as error:
            return Outcome((str(error), True))
        _chat.set(chat)
        outcome = await _watched(driver, self._name, call, function)
        if outcome.error and isinstance(outcome.error, callee.refusals):
            return Outcome((refusal_text(outcome.error, whole=callee.is_one_call), True))
        return outcome if outcome.error else Outcome((callee.text_of(outcome.value), False))


async def _watched(driver: Driver, loop: str, call: ToolCall, function: Callable[[], Any]) -> Outcome:
    """Runs a tool and watches its effects. A workflow may pay and then fail, and a later tool could pay again."""
    caller = in_workflow(call.name)
    watch = Watch(caller, f"the tool {call.name}", json.loads(call.arguments or "{}"))
    watch.reader, watch.asked_at = f"the tool {call.name} of {loop}", caller.after
    with watch:
        outcome = await driver.invoke(function)
    if outcome.error:
        await watch.fail(driver)
    else:
        watch.reported()
    return outcome


def _classify(error: Exception) -> ErrorClass | None:
    return ErrorClass.CONTEXT_OVERFLOW if isinstance(error, InvalidOutput) and str(error) == _WINDOW_FILLED else None


def _value(given: Any) -> Any:
    """An option may be a function. It is called for each request, so it can read the run's bundle."""
    return given() if callable(given) else given
