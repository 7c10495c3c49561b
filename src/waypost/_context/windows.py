"""Cuts a conversation to a budget, and never between a tool call and its result. No I/O."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from waypost._context.formats import Format, Message, Shape
from waypost._errors import UsageError

BULKY_TOKENS = 200
LEFT_OUT = {"role": "user", "content": "[Earlier messages are left out.]"}

_SHOWN_CHARACTERS = 120


@dataclass
class Item:
    """A message and its position in the log."""

    position: int
    message: Message
    dialect: Format
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        self.shape = self.dialect.shape(self.message)

    @functools.cached_property
    def size(self) -> int:
        return self.dialect.tokens_in(self.message)


@dataclass
class Exchange:
    """Messages that are kept or dropped together: a user's message, or a model turn with its tool results."""

    turn: list[Item]
    results: list[Item] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)

    @property
    def position(self) -> int:
        return self.turn[0].position


def unanswered_after(exchanges: Sequence[Exchange], shape: Shape) -> list[str]:
    """The tool calls that still lack a result after this message. Raises UsageError if a result matches no call."""
    left = list(exchanges[-1].unanswered) if exchanges else []
    for call_id in shape.results:
        if call_id not in left:
            raise UsageError(
                f"The result for the tool call {call_id!r:.80} must come straight after that call, once; "
                f"the calls that are open here are: {', '.join(left) or 'none'}."
            )
        left.remove(call_id)
    return left


def extend(exchanges: list[Exchange], item: Item, dialect: Format) -> None:
    last, shape = exchanges[-1] if exchanges else None, item.shape
    joins = shape.resumes or (dialect.splits_turns and _is_from_model(item))
    if last and shape.results:
        last.unanswered = unanswered_after(exchanges, shape)
        last.results.append(item)
    elif joins and last and not last.results and _is_from_model(last.turn[0]):
        last.turn.append(item)
        last.unanswered += shape.calls
    else:
        exchanges.append(Exchange([item], [], list(shape.calls)))


def _is_from_model(item: Item) -> bool:
    return item.shape.side in ("model", "reasoning")


def _reference(dialect: Format, position: int, content: Any) -> Any:
    if (size := dialect.tokens_in(content)) < BULKY_TOKENS:
        return content
    start = f" It begins: {content[:_SHOWN_CHARACTERS]}" if isinstance(content, str) else ""
    return f"[A result of about {size} tokens is left out; fetch message {position} to read it.{start}]"


def rendered(exchange: Exchange, dialect: Format, *, short: bool) -> list[Message]:
    """The exchange as valid messages for the provider. `short` replaces large results with references."""
    turn = list(exchange.turn)
    while turn and turn[-1].shape.side == "reasoning":  # reasoning is invalid without the item that follows it
        turn.pop()
    spoken = [item.message for item in turn]
    results = [
        dialect.shortened(item.message, functools.partial(_reference, dialect, item.position))
        if short
        else item.message
        for item in exchange.results
    ]
    return spoken + dialect.arranged(results + [dialect.no_result(each, spoken) for each in exchange.unanswered])


def size(exchange: Exchange, dialect: Format, *, short: bool) -> int:
    if exchange.unanswered or any(i.shape.is_split or (short and i.size >= BULKY_TOKENS) for i in exchange.results):
        return dialect.tokens_in(rendered(exchange, dialect, short=short))
    return sum(item.size for item in exchange.turn) + sum(item.size for item in exchange.results)


def tail(exchanges: Sequence[Exchange], dialect: Format, room: int) -> list[bool]:
    """One flag for each of the latest exchanges that fit in `room`: whether its results must be shortened.

    Older results are shortened first.
    """
    sizes: list[int] = []
    for exchange in reversed(exchanges):
        short = bool(sizes) or size(exchange, dialect, short=False) > room  # shorten the latest only if needed
        if (needed := size(exchange, dialect, short=short)) > room:
            break
        sizes.append(needed)
        room -= needed
    shorts: list[bool] = []
    for exchange, counted in zip(reversed(exchanges), sizes, strict=False):
        extra = size(exchange, dialect, short=False) - counted
        shorts.append(extra > room)
        room -= 0 if shorts[-1] else extra
    return shorts[::-1]


def window(head: list[Message], exchanges: Sequence[Exchange], dialect: Format, budget: int | None) -> list[Message]:
    """The messages to send. `head`, which has the system messages and any summary, is always included."""
    shorts = [False] * len(exchanges)
    pinned = dialect.tokens_in(head)
    if budget is not None:
        shorts = tail(exchanges, dialect, budget - pinned)
        if len(shorts) < len(exchanges):
            head = [*head, LEFT_OUT]
            shorts = tail(exchanges, dialect, budget - dialect.tokens_in(head))
        if not shorts and (exchanges or pinned > budget):
            latest = size(exchanges[-1], dialect, short=True) if exchanges else 0
            raise UsageError(
                f"A budget of {budget} tokens is too small: the system messages, notes and summary take {pinned}, "
                f"and the latest message {latest}."
            )
    kept = zip(exchanges[len(exchanges) - len(shorts) :], shorts, strict=True)
    return [*head, *(message for exchange, short in kept for message in rendered(exchange, dialect, short=short))]


def grouped(item: Iterable[Item], dialect: Format) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for each in item:
        extend(exchanges, each, dialect)
    return exchanges
