"""`app.tool_loop`: asks a model, runs the tools that it calls, and repeats until the model gives an answer."""

import asyncio
import contextvars
import functools
import json
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from waypost._context import media, providers, replies, summaries
from waypost._context.conversation import Conversation
from waypost._context.formats import Message
from waypost._context.notes import notes
from waypost._context.providers import Result, Tool
from waypost._context.replies import ToolCall
from waypost._context.tools import Callee, refusal_text
from waypost._errors import OutOfTurns, TurnFailed, UsageError
from waypost._journal import tokens
from waypost._policy import stop_reasons
from waypost._policy.classes import ErrorClass, classify
from waypost._policy.retries import whole_number
from waypost._policy.stop_reasons import Stop
from waypost._runtime.extension import (
    ASYNC,
    BLOCKING,
    Caller,
    Driver,
    Outcome,
    StartingCaller,
    Watch,
    current_try,
    in_workflow,
    is_async,
    lane,
    move_to,
    recorded_outcome,
    report_model,
    spend,
)
from waypost._values.codec import Codec

_FETCHED_CHARACTERS = 4000
_MOST_THREADS = 16
_HOSTS = {"Azure": "azure", "Bedrock": "bedrock", "Vertex": "google-vertex"}
"""Providers by a word in the name of the client's class."""
_OUT_OF_TOKENS = ("length", "max_tokens", "max_output_tokens")
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS, _MOST_POLLS = 0.05, 2, 1800
_MOST_FAILED_POLLS = 8

_Ending = TypeVar("_Ending", bound=Outcome | None)

_chat: contextvars.ContextVar[Conversation] = contextvars.ContextVar("waypost.conversation")


def fetch_message(message: int, offset: int = 0) -> Any:
    """Read a message whose content was left out. A long one comes in parts: ask again with the offset given."""
    chat = _chat.get()
    original, shown = chat.fetch(message), list[str]()
    if chat._mark.dialect.is_first:
        text = json.dumps(original, ensure_ascii=False)
    else:
        original, shown = media.split(original)
        text = summaries.readable(original)
    # About a third of the budget, which is in tokens.
    end = max(offset, 0) + min(_FETCHED_CHARACTERS, chat._mark.budget or _FETCHED_CHARACTERS)
    part = text[max(offset, 0) : end] + (f" [It goes on at offset {end}.]" if end < len(text) else "")
    return [part, *({"type": "image_url", "image_url": url} for url in shown)] if shown and offset <= 0 else part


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
        self._provider = next((host for word, host in _HOSTS.items() if word in type(client).__name__), package)
        self._name, self._system, self._request = name, system, request
        self._max_turns = whole_number(max_turns, "max_turns=", least=1)
        own = [fetch_message, *notes.tools]
        callees = [Callee(tool, codec, is_own=tool in own) for tool in [*tools, fetch_message]]
        self._callees = {callee.name: callee for callee in callees}
        self._by_any_name = {name: callee for callee in callees for name in callee.former_names} | self._callees
        if not self.is_async and (awaited := [callee.name for callee in callees if is_async(callee.function)]):
            raise UsageError(f"The tool {awaited[0]} is `async def`, so it needs an async client.")
        if len(self._callees) < len(callees):
            raise UsageError(f"Two tools of {name} have the same name.")
        self._model = declare(self._as_sync_or_async(self._answer), name=f"{name}.model")
        self._summarisers = {
            format: declare(
                self._as_sync_or_async(functools.partial(self._summary, format)),
                name=f"{name}.summary.{format}",
                classify=_classify_summary,
            )
            for format in providers.BY_FORMAT
            if format.startswith(package)
        }

    def handle(self) -> Callable[[Conversation], Any]:
        handle = self._as_sync_or_async(self._converse)
        vars(handle)["_waypost_loop"] = self
        return handle

    def _as_sync_or_async(self, work: Callable[[Driver, Any], Any]) -> Callable[[Any], Any]:
        async def asynchronous(given: Any) -> Any:
            return await work(ASYNC, given)

        def blocking(given: Any) -> Any:
            return BLOCKING.run(work(BLOCKING, given))

        return asynchronous if self.is_async else blocking

    def _options(self, format: str) -> dict[str, Any]:
        return dict(providers.BY_FORMAT[format].defaults) | {k: _value(v) for k, v in self._request.items()}

    async def _send(
        self,
        driver: Driver,
        format: str,
        options: dict[str, Any],
        messages: list[Message],
        tools: list[Tool],
        system: str | None,
    ) -> dict[str, Any]:
        """Sends one request, and returns the JSON of its response. Its tokens are spent whatever that holds."""
        report_model(provider=self._provider, model=options["model"], url=str(self._client.base_url))
        send = functools.partial(providers.BY_FORMAT[format].send, self._client, messages, tools, system, options)
        body = replies.body_of((await driver.invoke(send)).unwrap())
        if options.get("background"):
            body = await self._awaited(driver, body)
        if providers.has_alternatives(options) and isinstance(body.get("choices"), list):
            body["choices"] = body["choices"][:1]
        usage = replies.usage_of(body)
        spend(tokens=usage.total)
        report_model(
            response_model=body.get("model"),
            response_id=body.get("id"),
            finish_reason=replies.stated_reason(body),
            input_tokens=usage.read or None,
            output_tokens=usage.written or None,
            cache_read_tokens=usage.cache_read or None,
            cache_write_tokens=usage.cache_written or None,
        )
        return body

    async def _awaited(self, driver: Driver, body: dict[str, Any]) -> dict[str, Any]:
        """Polls a background response until it ends. It outlasts a short outage, as a retry would pay for another."""
        failed = 0
        for polls in range(_MOST_POLLS):
            if body.get("status") not in ("queued", "in_progress"):
                break
            pause = min(_FIRST_POLL_SECONDS * (1 + polls) ** 2, _LONGEST_POLL_SECONDS)
            await driver.invoke(functools.partial(asyncio.sleep if self.is_async else time.sleep, pause))
            outcome = await driver.invoke(functools.partial(self._client.responses.retrieve, body["id"]))
            failed = failed + 1 if outcome.error else 0
            if outcome.error and failed < _MOST_FAILED_POLLS and classify(outcome.error) is not ErrorClass.PERMANENT:
                continue
            if "status" in (polled := replies.body_of(outcome.unwrap())):  # and not, say, a proxy's page
                body = polled
        return body

    async def _answer(self, driver: Driver, chat: Conversation) -> dict[str, Any]:
        messages, options = chat.window(), self._options(chat.format)
        tools, system = [callee.described for callee in self._callees.values()], _value(self._system)
        # The same request would often get the same empty reply.
        if _follows(Stop.INVALID) and messages and chat._mark.dialect.shape(messages[-1]).side != "model":
            messages.append({"role": "user", "content": "Your reply was empty or malformed. Please give it again."})
        body = await self._send(driver, chat.format, options, messages, tools, system)
        usage, reader = replies.usage_of(body), replies.BY_FORMAT[chat.format]
        try:
            turn = reader.turn(body)
        except TurnFailed as failure:
            if str(failure.reason).lower() in _OUT_OF_TOKENS and providers.stopped_short_of_limit(usage, options):
                raise stop_reasons.failure(Stop.WINDOW_FULL, failure.reason) from None
            raise
        limit = providers.output_limit(options)
        if stop_reasons.at_limit(has_calls=bool(reader.calls(turn.reply)), written=usage.written, limit=limit):
            raise stop_reasons.failure(Stop.CUT_OFF, "length", f"its tool calls took all {usage.written} tokens")
        # A server that runs tools of its own reads the window several times, and reports the sum.
        read = 0 if _ran_tools(turn.reply) else usage.read - tokens.in_value([system or "", *map(list, tools)])
        answer = "\n".join(turn.images) or turn.answer
        found = {"reply": turn.reply, "answer": answer, "usage": {"input_tokens": max(0, read)}}
        made_up = [call.name for call in reader.calls(turn.reply) if call.name not in self._by_any_name]
        return found | ({"not_offered": made_up} if made_up else {})

    async def _summary(self, format: str, driver: Driver, request: str) -> str:
        """Asks with neither the tools nor the system prompt. After a cut, it allows more tokens and asks for fewer."""
        least_tokens = 0
        if _follows(Stop.CUT_OFF):
            least_tokens = 1024 << current_try().number
            request += "\nYour last summary was cut off. Write a much shorter one."
        options = providers.for_summary(self._options(format), least_tokens)
        body = await self._send(driver, format, options, [{"role": "user", "content": request}], [], None)
        return replies.summary_in(replies.BY_FORMAT[format].turn(body).answer)

    async def _converse(self, driver: Driver, chat: Conversation) -> str:
        in_workflow(f"The tool loop {self._name}")
        if not isinstance(chat, Conversation) or chat.format not in self._summarisers:
            raise UsageError(
                f"{self._name} takes a waypost.Conversation in the format {' or '.join(self._summarisers)}."
            )
        provider, reader = providers.BY_FORMAT[chat.format], replies.BY_FORMAT[chat.format]
        for _ in range(self._max_turns):
            turn = (await chat._ask(driver, self._model, (), {}, self._summarisers[chat.format])).unwrap()
            if is_first := isinstance(turn, list):  # format 1 recorded only the reply
                turn = {"reply": turn, "answer": None if reader.calls(turn) else reader.first_answer(turn)}
            chat.append(*turn["reply"])
            if turn["answer"] is not None:
                return str(turn["answer"])
            if not (calls := reader.calls(turn["reply"])):
                continue  # the turn has paused
            # A record with a name that the model made up belongs to the workflow's own code, and not to this call.
            retired = {call.name for call in calls} - self._by_any_name.keys() - set(turn.get("not_offered", ()))
            if is_first and retired:
                retired -= {c.name for c in calls if chat._is_stored_ahead(provider.result(c, _no_tool(c)))}
            outcomes = await self._run_all(driver, chat, calls, retired)
            # Keep each successful result, even if another tool failed.
            for call, outcome in zip(calls, outcomes, strict=True):
                if outcome.error is None:
                    chat.append(provider.result(call, outcome.value))
            for outcome in outcomes:
                outcome.unwrap()
        raise OutOfTurns(f"{self._name} has asked the model {self._max_turns} times, and it has not answered.")

    async def _run_all(
        self, driver: Driver, chat: Conversation, calls: list[ToolCall], retired: set[str]
    ) -> list[Outcome]:
        """Runs the calls concurrently. All of them finish before any error is raised."""
        if len(calls) == 1:
            return [await self._run_alone(driver, chat, calls[0], retired)]
        caller = in_workflow(self._name)
        reached, threads = [caller.after], _OrderedThreads(caller)

        async def run(driver: Driver, call: ToolCall) -> Outcome:
            outcome = await self._run(driver, chat, call, retired)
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

    async def _run_alone(self, driver: Driver, chat: Conversation, call: ToolCall, retired: set[str]) -> Outcome:
        if driver is BLOCKING or not self._blocks(call):
            return await self._run(driver, chat, call, retired)
        caller = in_workflow(self._name)
        is_main_task = lane() is caller.trunk

        def in_thread() -> tuple[Outcome, int]:
            # Treat the thread as the main task, because a run with concurrent tasks is slower to suspend.
            if is_main_task:
                move_to(caller._replace(trunk=lane()))
            return BLOCKING.run(self._run(BLOCKING, chat, call, retired)), in_workflow(self._name).after

        outcome, reached = await driver.offload(in_thread)
        caller.passed(reached)
        return outcome

    def _blocks(self, call: ToolCall) -> bool:
        return (callee := self._by_any_name.get(call.name)) is not None and callee.blocks

    async def _run(self, driver: Driver, chat: Conversation, call: ToolCall, retired: set[str]) -> Outcome:
        """The outcome's value is the `Result` for the model."""
        if (callee := self._by_any_name.get(call.name)) is None:
            return await self._replay_retired(driver, chat, call) if call.name in retired else Outcome(_no_tool(call))
        try:
            function = callee.bound(call.arguments)
        except ValueError as error:
            return Outcome(Result(str(error), failed=True))
        _chat.set(chat)
        return _told(chat, callee, await _watched(driver, self._name, call, functools.partial(driver.invoke, function)))

    async def _replay_retired(self, driver: Driver, chat: Conversation, call: ToolCall) -> Outcome:
        """A call to a tool that is not offered gets the record that it has from when the tool was, if any."""
        for tool in reversed(list(in_workflow(self._name).execution.home.definitions.values())):
            if call.name not in (tool.name, *tool.former_names):
                continue
            try:
                callee = Callee(tool.function, tool.codec, definition=tool)
                bound = callee.bound(call.arguments)
            except (UsageError, ValueError):
                continue
            replay = functools.partial(recorded_outcome, driver, tool, *bound.args, **bound.keywords)
            if outcome := await _watched(driver, self._name, call, replay):
                return _told(chat, callee, outcome)
        return Outcome(_no_tool(call))


def _no_tool(call: ToolCall) -> Result:
    return Result(f"There is no tool {call.name!r}.", failed=True)


def _told(chat: Conversation, callee: Callee, outcome: Outcome) -> Outcome:
    """Turns a tool's value or refusal into the `Result` for the model."""
    if outcome.error and isinstance(outcome.error, callee.refusals):
        return Outcome(Result(refusal_text(outcome.error, whole=callee.is_one_call), failed=True))
    if outcome.error:
        return outcome
    is_first = chat._mark.dialect.is_first
    return Outcome(Result(callee.text_of(outcome.value)) if is_first else callee.with_media(outcome.value))


async def _watched(driver: Driver, loop: str, call: ToolCall, work: Callable[[], Awaitable[_Ending]]) -> _Ending:
    """Runs a tool and watches its effects. A workflow may pay and then fail, and a later tool could pay again."""
    caller = in_workflow(call.name)
    watch = Watch(caller, f"the tool {call.name}", json.loads(call.arguments or "{}"))
    watch.reader, watch.asked_at = f"the tool {call.name} of {loop}", caller.after
    with watch:
        outcome = await work()
    if isinstance(outcome, Outcome) and outcome.error:
        await watch.fail(driver)
    else:
        watch.reported()
    return outcome


def _follows(stop: Stop) -> bool:
    """Whether the try before this one had that outcome."""
    error = current_try().last_error
    return isinstance(error, TurnFailed) and error.outcome == stop


def _classify_summary(error: Exception) -> ErrorClass | None:
    return ErrorClass.INVALID_OUTPUT if isinstance(error, TurnFailed) and error.outcome == Stop.CUT_OFF else None


def _ran_tools(reply: list[Message]) -> bool:
    blocks = [block for item in reply if isinstance(item.get("content"), list) for block in item["content"]]
    kinds = {str(part.get("type")) for part in [*reply, *blocks]} - {"function_call"}
    return any(kind.endswith(("_call", "_tool_use", "_tool_result")) for kind in kinds)


def _value(given: Any) -> Any:
    """An option may be a function. It is called for each request, so it can read the run's bundle."""
    return given() if callable(given) else given
