"""`waypost.Conversation`: an append-only log of messages, and a window on it that fits in a model's context."""

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any, Self

from waypost._context import formats, logs, openings, summaries, windows
from waypost._context.formats import Message
from waypost._context.openings import MOST_SYSTEM_MESSAGES, Opening, Place
from waypost._context.windows import Exchange, Item
from waypost._errors import Conflict, UsageError
from waypost._journal import tokens
from waypost._journal.records import MAX_ID_CHARACTERS
from waypost._journal.states import ENDED
from waypost._policy.classes import ErrorClass
from waypost._policy.durations import Duration, seconds
from waypost._policy.retries import whole_number
from waypost._runtime.extension import (
    ASYNC,
    BLOCKING,
    Caller,
    Driver,
    Execution,
    Outcome,
    StepDefinition,
    Transcript,
    blame_result,
    count_here,
    current_place,
    in_workflow,
    keeps_decisions,
    lane,
    recorded,
)
from waypost._store.interface import Transaction
from waypost._store.tables import conversations, runs
from waypost._store.tables.conversations import MESSAGE, SUMMARY, Entry, Header
from waypost._values import blobs

_MOST_OVERFLOWS = 4
_LEAST_SUMMARY_TOKENS = 8
_FAIR_SUMMARY_TOKENS = 100

_last_made: ContextVar[Place | None] = ContextVar("waypost.conversation_place", default=None)


@dataclass
class _Cursor:
    """A position in a conversation's log. A step's digest or a loop's checkpoint holds this, and not the messages."""

    key: str
    format: str
    budget: int | None
    length: int = 0
    head: str = ""
    system: int = 0
    """How many system messages the conversation starts with."""
    summary: int | None = None
    start: int = 0
    """The first position that the summary does not cover."""
    surplus: int | None = None
    """How many more tokens the provider counted in the latest window than the estimate.

    It is None, and is not stored, if the run began this conversation in format 1. That keeps the rules of format 1, so
    that a replay makes the same windows, requests and digests.
    """

    @property
    def dialect(self) -> formats.Format:
        return formats.named(self.format, is_first=self.surplus is None)

    @property
    def limit(self) -> int | None:
        """The budget in estimated tokens."""
        return self.budget and tokens.corrected(self.budget, self.surplus or 0)

    def forget_usage(self) -> None:
        self.surplus = self.surplus and 0

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if (name, value) != ("surplus", None)}


class Conversation(Transcript):
    """Messages in a provider's own `format`: `openai-chat`, `openai-responses` or `anthropic`.

    A conversation that is created in a workflow belongs to that run. One from `open` continues across runs. `budget` is
    the most tokens that its window may hold. A conversation can be passed to steps and child workflows, and kept in a
    loop's state.
    """

    __module__ = "waypost"  # the name under which it is stored

    _reported: tuple[str, int] | None = None
    """The scope of the latest `ask`, and the surplus that its usage showed, until a message is added."""

    _is_passed_on = False
    """Whether a call has taken it, and so is matched by its digests."""
    _unopened: tuple[Caller, Place, list[tuple[Caller, bytes]]] | None = None
    """Until its opening is known and has shown which log is its own: its maker, its place and its system messages."""

    def __init__(self, format: str, *, budget: int | None = None) -> None:
        caller = in_workflow("waypost.Conversation")
        self._mark = _Cursor("", formats.named(format).name, _budget(budget), surplus=0)
        self._unopened = caller, _new_place(caller), []
        self._opening_lock = threading.RLock()
        self._grouped: list[Exchange] | None = None
        self._changed_in = ""

    def _find_log(self, first: bytes | None = None) -> None:
        """Chooses the log, and adds the system messages that have waited for that."""
        with self._opening_lock:
            if self._unopened is None:
                return
            (maker, place, system), mark = self._unopened, self._mark
            execution, opening = maker.execution, Opening(tuple(text for _, text in system), first)
            key, is_first = openings.recognise(maker, place, mark.format, opening)
            mark.key, mark.surplus, self._changed_in = key, None if is_first else 0, ""
            stored, header = logs.stored_key(execution, key), Header(mark.format, execution.run_id)
            execution.write_later(lambda tx: conversations.take(tx, stored, execution.home.name, None, header, None))
            with logs.of(execution, key).lock:
                for caller, text in system:
                    self._add(caller, MESSAGE, text)
                    mark.system = mark.start = mark.length
                self._unopened = None

    @classmethod
    def _restore(cls, fields: dict[str, Any]) -> Self:
        restored = cls.__new__(cls)
        restored._mark, restored._grouped, restored._changed_in = _Cursor(**fields), None, ""
        return restored

    def _save(self) -> dict[str, Any]:
        self._check_current()
        self._is_passed_on = True
        return self._mark.fields()

    def _check_current(self) -> None:
        if self._unopened:
            self._find_log()
        here = current_place()
        if isinstance(here, Caller) and not logs.replays_changes(here, self._changed_in):
            raise UsageError(logs.OUTDATED)

    def _note_change(self, caller: Caller) -> None:
        caller.execution.check()
        if not caller.scope.startswith(self._changed_in):  # a replay would skip that scope, and lose its changes
            raise UsageError(logs.OUTDATED)
        self._changed_in = caller.scope

    @classmethod
    async def open(cls, id: str, format: str, *, budget: int | None = None, ttl: Duration | None = None) -> Self:
        """The app's conversation with this id, as earlier runs left it. It expires `ttl` after it was last opened.

        Raises Conflict while another run that has opened it is unfinished.
        """
        return cls._restore(await _open(ASYNC, id, format, budget, ttl))

    @classmethod
    def open_sync(cls, id: str, format: str, *, budget: int | None = None, ttl: Duration | None = None) -> Self:
        """`open` for a plain `def`."""
        return cls._restore(BLOCKING.run(_open(BLOCKING, id, format, budget, ttl)))

    def __repr__(self) -> str:
        return f"<Conversation in {self._mark.format}, at {self._length}>"

    @property
    def _length(self) -> int:
        return len(unopened[2]) if (unopened := self._unopened) else self._mark.length

    @property
    def format(self) -> str:
        return self._mark.format

    @property
    def is_empty(self) -> bool:
        if not self._unopened:
            self._check_current()
        return not self._length

    def append(self, *messages: Any) -> None:
        """Adds messages, each a dict or an SDK's own object. A malformed one raises UsageError and is not added."""
        caller = in_workflow("Conversation.append")
        for message in messages:
            text, mark = formats.text_of(message), self._mark
            shape = mark.dialect.shape(plain := blobs.parse(text))
            if shape.side == "system" and not (mark.length or mark.dialect.opens_with_system):
                raise UsageError(f"The system prompt of {mark.format} is a parameter of the request, not a message.")
            if unopened := self._unopened:
                if (
                    shape.side == "system"
                    and len(unopened[2]) < MOST_SYSTEM_MESSAGES
                    and caller.scope == unopened[0].scope
                ):
                    self._note_change(caller)
                    unopened[2].append((caller, text))
                    continue
                self._find_log(None if shape.side == "system" else text)
            with logs.of(caller.execution, mark.key).lock:
                windows.unanswered_after(self._exchanges(), shape)
                entry = self._add(caller, MESSAGE, text)
                if shape.side == "system" and entry.position == mark.system < MOST_SYSTEM_MESSAGES:
                    mark.system = mark.start = mark.length
                else:
                    item = Item(entry.position, plain if entry.text is text else blobs.parse(entry.text), mark.dialect)
                    windows.extend(self._exchanges(), item, mark.dialect)

    def _stands_for(self, caller: Caller, text: bytes, stored: Entry) -> bool:
        """Whether the decisions that were made on a stored message stand, though the replay appends `text` instead.

        They do for the system prompt. For a tool's result or a later system message, they do if only code has changed
        it, and no call's new outcome can have.
        """
        mark, old, new = self._mark, blobs.parse(stored.text), blobs.parse(text)
        if stored.kind != MESSAGE or (shape := mark.dialect.shape(old)) != mark.dialect.shape(new):
            return False
        if shape.side == "system" and stored.position == mark.system:
            return keeps_decisions(caller, None)
        emptied = functools.partial(mark.dialect.shortened, shorten=lambda _: "")
        if not (shape.side == "system" or (shape.results and emptied(old) == emptied(new))):
            return False
        key = logs.stored_key(caller.execution, mark.key)
        after = caller.execution.read(lambda tx: conversations.after_of(tx, key, stored.position))
        return keeps_decisions(caller, after, strictly=self._is_passed_on)

    def _add(self, caller: Caller, kind: str, text: bytes) -> Entry:
        self._note_change(caller)
        mark, execution = self._mark, caller.execution
        log = logs.of(execution, mark.key)
        log.cursor = mark.fields
        entry = log.append(
            caller,
            Entry(mark.length, kind, conversations.head_after(mark.head, text), text),
            lambda stored: kind == MESSAGE and self._stands_for(caller, text, stored),
        )
        mark.length, mark.head = mark.length + 1, entry.head
        # Asking changes nothing by itself, so a child that only asks leaves its parent's copy current.
        if self._reported and self._reported[0] == caller.scope:
            mark.surplus = self._reported[1]
        self._reported = None
        return entry

    def _read(self, first: int, stop: int, *, keep: bool = True) -> list[Entry]:
        self._check_current()
        execution = _execution()
        log = logs.of(execution, self._mark.key)
        with log.lock:
            return log.read(execution, first, stop, keep=keep)

    def _is_stored_ahead(self, message: Message) -> bool:
        """Whether an earlier execution appended this message among the results that the last turn is waiting for."""
        execution, first, text = _execution(), self._mark.length, formats.text_of(message)
        key, last = logs.stored_key(execution, self._mark.key), self._exchanges()[-1]
        stop = first + len(last.unanswered)
        return any(each.text == text for each in execution.read(lambda tx: conversations.entries(tx, key, first, stop)))

    def _reworded(self) -> dict[int, bytes]:
        self._check_current()
        return logs.of(_execution(), self._mark.key).reworded

    def _exchanges(self) -> list[Exchange]:
        if self._unopened:
            self._find_log()
        if self._grouped is None:
            dialect, found = self._mark.dialect, self._read(self._mark.start, self._mark.length)
            messages = [(entry.position, blobs.parse(entry.text)) for entry in found if entry.kind == MESSAGE]
            self._grouped = windows.grouped((Item(at, each, dialect) for at, each in messages), dialect)
        return self._grouped

    def _summary(self) -> dict[str, Any] | None:
        at = self._mark.summary
        return None if at is None else blobs.parse(self._read(at, at + 1)[0].text)

    def _system(self) -> list[Message]:
        return [blobs.parse(entry.text) for entry in self._read(0, self._mark.system)]

    def _head(self) -> list[Message]:
        summary = self._summary()
        return self._system() + ([summaries.message(summary["text"], summary["pinned"])] if summary else [])

    def window(self, budget: int | None = None) -> list[Any]:
        """The messages to send: within the budget, and valid for the provider. They are copies, which you may change.

        To fit the budget, large old tool results are first replaced by references. Then the oldest messages are
        dropped.
        """
        return self._window(self._reworded(), budget)

    def _window(self, reworded: dict[int, bytes], budget: int | None = None) -> list[Any]:
        """Whatever decides a replay's course must leave `reworded` empty, so as to see what was stored."""
        mark, exchanges, head = self._mark, self._exchanges(), self._head()
        if reworded:
            head = [
                blobs.parse(reworded[at]) if at < mark.system and at in reworded else m for at, m in enumerate(head)
            ]
            items = (item for exchange in exchanges for item in (*exchange.turn, *exchange.results))
            exchanges = windows.grouped(
                (
                    Item(at, blobs.parse(reworded[at]), mark.dialect) if (at := i.position) in reworded else i
                    for i in items
                ),
                mark.dialect,
            )
        within = functools.partial(windows.window, head, exchanges, mark.dialect)
        try:
            chosen = within(_budget(budget) or mark.limit)
        except UsageError:
            if budget is not None or not mark.surplus:
                raise
            chosen = within(mark.budget)  # a correction alone is no reason to refuse
        found: list[Any] = blobs.parse(blobs.serialise(chosen))
        return found

    def messages(self) -> list[Any]:
        """Every message as it was appended, whatever has been summarised since."""
        reworded, found = self._reworded(), self._read(0, self._mark.length, keep=False)
        return [blobs.parse(reworded.get(entry.position, entry.text)) for entry in found if entry.kind == MESSAGE]

    def fetch(self, message: int) -> Any:
        """The original of the message that a reference in the window names."""
        reworded = self._reworded()
        known = type(message) is int and 0 <= message < self._mark.length
        if not known or (entry := self._read(message, message + 1, keep=False)[0]).kind != MESSAGE:
            raise UsageError(f"The conversation has no message {message!r:.40}.")
        return blobs.parse(reworded.get(message, entry.text))

    async def fit(self, summarise: Callable[[str], Any]) -> None:
        """If the window would drop messages, replaces the older half with a summary from the step `summarise(text)`."""
        await self._fit(ASYNC, _step(summarise, "summarise", ASYNC))

    def fit_sync(self, summarise: Callable[[str], Any]) -> None:
        """`fit` for a plain `def`."""
        BLOCKING.run(self._fit(BLOCKING, _step(summarise, "summarise", BLOCKING)))

    async def ask(self, step: Callable[..., Any], /, *args: Any, summarise: Callable[[str], Any], **kwargs: Any) -> Any:
        """Calls `fit`, and returns `step(conversation, ...)`.

        If the provider reports that the context overflowed, it summarises more and asks again. If the step returns the
        provider's response, its `usage` corrects the estimate of tokens from the next `append` on.
        """
        return (await self._ask(ASYNC, step, args, kwargs, summarise)).unwrap()

    def ask_sync(self, step: Callable[..., Any], /, *args: Any, summarise: Callable[[str], Any], **kwargs: Any) -> Any:
        """`ask` for a plain `def`."""
        return BLOCKING.run(self._ask(BLOCKING, step, args, kwargs, summarise)).unwrap()

    async def _ask(
        self, driver: Driver, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any], summarise: Any
    ) -> Outcome:
        from waypost._context.replies import usage_of  # slow to import

        caller, mark = in_workflow("Conversation.ask"), self._mark
        step, summarise = _step(step, "The first argument", driver), _step(summarise, "summarise", driver)
        for overflows in range(_MOST_OVERFLOWS + 1):
            await self._fit(driver, summarise)
            sent = mark.dialect.tokens_in(self._window({}))  # raises if the budget is too small, before a model is paid
            outcome = await driver.invoke(functools.partial(step, self, *args, **kwargs))
            if overflows == _MOST_OVERFLOWS or caller.execution.class_of(outcome.error) != ErrorClass.CONTEXT_OVERFLOW:
                break
            self._note_change(caller)
            # The provider's window is smaller than the budget, or it counted more tokens than we did.
            size = mark.dialect.tokens_in(self._window({}))
            mark.budget = max(1, min(size, max(size // 2, size + (mark.surplus or 0))) * 2 // 3)
            mark.forget_usage()
        if mark.surplus is not None and (reported := usage_of(outcome.value).read):
            self._reported = caller.scope, tokens.surplus(sent, reported)
        return outcome

    async def _fit(self, driver: Driver, summarise: Callable[[str], Any]) -> None:
        caller, mark, exchanges = in_workflow("Conversation.fit"), self._mark, self._exchanges()
        dialect, budget, limit = mark.dialect, mark.budget, mark.limit
        if budget is None or limit is None or len(exchanges) < 2:
            return
        if len(windows.tail(exchanges, dialect, limit - dialect.tokens_in(self._head()))) == len(exchanges):
            return
        pinned = await recorded(
            driver,
            caller,
            "conversation.pinned",
            {"at": mark.head},
            functools.partial(summaries.pinned_by, caller.execution, logs.stored_key(caller.execution, mark.key)),
            writes=False,
        )
        fixed = dialect.tokens_in([*self._system(), summaries.message("", pinned)])
        if budget <= fixed:
            raise UsageError(
                f"A budget of {budget} tokens is smaller than the {fixed} that the system messages, the notes "
                "and the list of effects take; raise it, or settle notes that no longer matter."
            )
        for room in (min(limit, budget) - fixed, budget - fixed):
            kept = min(max(1, len(windows.tail(exchanges, dialect, room // 2))), len(exchanges) - 1)
            latest = sum(windows.size(exchange, dialect, short=True) for exchange in exchanges[-kept:])
            if (most_tokens := max(0, min(room // 4, room - latest))) >= _FAIR_SUMMARY_TOKENS:
                break
        if most_tokens < _LEAST_SUMMARY_TOKENS and not dialect.is_first:
            raise UsageError(
                f"A budget of {budget} tokens is too small: the system messages, the notes and the list of effects "
                f"take {fixed} and the latest message {latest}, which leaves no room for a summary."
            )
        # Read now, since other tasks may append while we wait for the summary.
        text, start = (self._summary() or {}).get("text", ""), exchanges[-kept].position
        ask = functools.partial(summaries.ask, driver, summarise)
        for part in summaries.transcripts(exchanges[:-kept], dialect, max(1, room // 2)):
            text = await ask(summaries.request(text, part, most_tokens))
            if tokens.in_text(text) > most_tokens and not dialect.is_first:  # a cut would lose its end
                text = await ask(summaries.request("", tokens.cut(text.strip(), room), most_tokens * 2 // 3))
            text = tokens.cut(text, most_tokens)
        summary = {"text": text, "pinned": pinned, "start": start}
        log = logs.of(caller.execution, mark.key)
        with log.lock:
            log.release(mark.start, start)
            self._add(in_workflow("Conversation.fit"), SUMMARY, blobs.serialise(summary))
            mark.summary, mark.start, self._grouped = mark.length - 1, start, None
            mark.forget_usage()


def _new_place(caller: Caller) -> Place:
    """Threads run in no repeatable order, so two of them may not create a conversation after the same call."""
    running = lane()
    place = Place(caller.execution.alias, caller.scope, caller.after, count_here(caller, "conversation"))
    in_side_thread = isinstance(running, threading.Thread) and running is not caller.trunk
    if in_side_thread and place.ordinal and _last_made.get() != place._replace(ordinal=place.ordinal - 1):
        raise UsageError(
            "Two threads made a conversation at the same point of the run, and a replay could not tell them apart. "
            "Make them before the threads start, or each in a child workflow."
        )
    _last_made.set(place)
    return place


def _execution() -> Execution:
    if (here := current_place()) is None:
        raise UsageError("A conversation is read inside a run; outside one, use Client.conversation.")
    return here.execution


def _budget(budget: int | None) -> int | None:
    return None if budget is None else whole_number(budget, "budget=", least=1)


def _step(step: Any, role: str, driver: Driver) -> Any:
    definition = getattr(step, "_waypost", None)
    if not isinstance(definition, StepDefinition):
        raise UsageError(f"{role} must be an @app.step, so that its answer is recorded; got {step!r:.60}.")
    if definition.streams:
        raise UsageError(f"The step {definition.name} streams; use fit, and then call it yourself.")
    if definition.is_async and driver is BLOCKING:
        raise UsageError(f"The step {definition.name} is `async def`, so await the method without _sync.")
    return step


def _stored_cursor(tx: Transaction, key: str, dialect: formats.Format) -> _Cursor:
    mark = _Cursor(key, dialect.name, None, surplus=0)
    if last := conversations.last(tx, key):
        mark.length, mark.head = last.position + 1, last.head
    for entry in conversations.entries(tx, key, 0, MOST_SYSTEM_MESSAGES):
        if entry.kind != MESSAGE or dialect.shape(blobs.parse(entry.text)).side != "system":
            break
        mark.system = mark.start = mark.system + 1
    if summary := conversations.last(tx, key, SUMMARY):
        mark.summary, mark.start = summary.position, blobs.parse(summary.text)["start"]
    return mark


async def _open(driver: Driver, name: str, format: str, budget: int | None, ttl: Duration | None) -> dict[str, Any]:
    caller = in_workflow("Conversation.open")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_ID_CHARACTERS:
        raise UsageError(
            f"The id of a conversation is a string of 1 to {MAX_ID_CHARACTERS} characters, not {name!r:.60}."
        )
    run_id, app, dialect = caller.execution.run_id, caller.execution.home.name, formats.named(format)
    shared, ttl_seconds, budget = (
        conversations.key_of(app, name),
        None if ttl is None else seconds(ttl, "ttl="),
        _budget(budget),
    )
    key = logs.stored_key(caller.execution, shared)
    name_and_ttl = (name, ttl_seconds) if key == shared else (None, None)  # a fork's copy goes with its journal

    def work(tx: Transaction) -> dict[str, Any]:
        tx.lock(f"conversation {key}")
        if key != shared:
            conversations.copy(tx, shared, key, app, run_id)
        if (header := conversations.header(tx, key)) and header.format != dialect.name:
            raise Conflict(f"The conversation {name!r} is in the format {header.format}, not {dialect.name}.")
        if header and header.run != run_id and (other := runs.get(tx, header.run)) and other.status not in ENDED:
            raise Conflict(
                f"Run {other.id} has the conversation {name!r} and is {other.status}; serial_by= makes runs take turns."
            )
        mark = _stored_cursor(tx, key, dialect)
        opened_at = header.opened_at if header and header.run == run_id else mark.length
        conversations.take(tx, key, app, name_and_ttl[0], Header(dialect.name, run_id, opened_at), name_and_ttl[1])
        return mark.fields() | {"key": shared}

    def look(tx: Transaction) -> None:
        header = conversations.header(tx, key)
        if header and header.format == dialect.name:
            _stored_cursor(tx, key, dialect)

    # Check for damaged entries first, because an error in `work` would roll back everything in its commit.
    logs.verified(caller.execution, look)
    fields: dict[str, Any] = await recorded(driver, caller, "conversation.open", {"id": name}, work)
    # A run that is retried or rewound must not act on a conversation that another run has continued since.
    header = caller.execution.read(lambda tx: conversations.header(tx, key))
    if header is None or header.run != run_id:
        since = f"run {header.run} has gone on with it" if header else "it has been erased"
        conflict = Conflict(f"Run {run_id} cannot go back to the conversation {name!r}: {since}.")
        # If this escapes, the run must fail without reaching its effects, and not block the runs in its line. Blaming
        # the run's start does that, and has no call made again.
        blame_result(caller.execution, 0, conflict)
        raise conflict
    log = logs.of(caller.execution, shared)
    log.opened = caller.scope, in_workflow("Conversation.open").after
    if log.cursor and not log.leads_to(caller.execution, fields["length"], fields["head"]):
        fields = log.cursor()  # the run had opened it before, and a deploy has changed what was said since
    return fields | {"budget": budget}
