"""Finds the stored log of a conversation without an id, when a replay makes that conversation again.

A log's key comes from the place in the run where the conversation was made. A deploy that adds or removes a call moves
that place. So the log is recognised by its *opening*: its system messages, and the first message after those.

A log that has stood for a reworded opening gets an empty *mark*, which is a header with no entries. A later
conversation may be stored with that very opening, and the mark keeps the next replay from confusing the two.
"""

import functools
import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from waypost._context import formats, logs
from waypost._runtime.extension import (
    BLOCKING,
    Caller,
    Execution,
    has_built_on,
    lane,
    note_changed_message,
    recorded_points,
    start_over,
)
from waypost._store.interface import Transaction
from waypost._store.tables import conversations
from waypost._store.tables.conversations import Header
from waypost._values import blobs

MOST_SYSTEM_MESSAGES = 16


class Opening(NamedTuple):
    system: tuple[bytes, ...]
    first: bytes | None
    """None if the conversation was read or passed on before it had such a message."""

    def as_far_as(self, other: "Opening") -> "Opening":
        return self if other.first else Opening(self.system[: len(other.system)], None)


class Place(NamedTuple):
    """Where a conversation was made: after which call, and how many were made there before it."""

    run_id: str
    scope: str
    after: int
    ordinal: int

    @property
    def first_key(self) -> str:
        """The key under which format 1 stored it."""
        return conversations.key_of(*self)

    @property
    def key(self) -> str:
        return conversations.key_of(self.first_key, 2)

    @property
    def spare_key(self) -> str:
        """For a conversation whose usual key has the log of another."""
        return conversations.key_of(self.first_key, 3)


class Stored(NamedTuple):
    key: str
    place: Place
    format: str
    opening: Opening


@dataclass
class _Found:
    """What one execution has learnt of its run's logs."""

    takers: dict[str, tuple[Place, Opening]] = field(default_factory=dict)
    """By key, the conversation that has the log."""
    by_scope: dict[str, dict[bytes | None, list[Stored]]] = field(default_factory=dict)
    """The logs of each scope that has been searched, by their first message. None has all of them."""
    lock: threading.RLock = field(default_factory=threading.RLock)


_found: "WeakKeyDictionary[Execution, _Found]" = WeakKeyDictionary()


def recognise(caller: Caller, place: Place, format: str, opening: Opening) -> tuple[str, bool]:
    """The key of the conversation's log, and whether format 1 began that log."""
    execution = caller.execution
    found = _found.get(execution) or _found.setdefault(execution, _Found())
    with found.lock:
        own = logs.verified(execution, functools.partial(_stored_at, execution, places=[place]))
        is_used, own = bool(own), _comparable(own, format, opening)
        log = _own(own, opening) or _moved(caller, found, place, own, format, opening)
        if log is None:
            if own and (old := own[0].opening.first) and opening.first not in (None, old):
                note_changed_message(execution, len(opening.system), old, opening.first or b"")
            return place.spare_key if is_used else place.key, False
        taker, _ = found.takers.setdefault(log.key, (place, opening))
        if taker != place and log.opening != opening:
            return place.key if log.key == place.spare_key else place.spare_key, False
    if taker != place:  # a conversation that only resembles this one has its log
        give_spare = functools.partial(_add_header, execution, logs.stored_key(execution, taker.spare_key), format)
        BLOCKING.run(start_over(BLOCKING, execution, give_spare))
    if log.opening.system != opening.system:
        execution.write_later(functools.partial(_add_header, execution, _mark_of(execution, log, opening), format))
    return log.key, log.key == log.place.first_key


def _add_header(execution: Execution, key: str, format: str, tx: Transaction) -> None:
    conversations.take(tx, key, execution.home.name, None, Header(format, execution.run_id), None)


def _mark_of(execution: Execution, log: Stored, opening: Opening) -> str:
    head = functools.reduce(conversations.head_after, opening.system, "")
    return logs.stored_key(execution, conversations.key_of(log.key, head))


def _first_marked(execution: Execution, candidates: Iterable[Stored], opening: Opening) -> Stored | None:
    """The first of these logs that has stood for this opening in an earlier replay."""
    marks = {_mark_of(execution, log, opening): log for log in candidates}
    stored = execution.read(lambda tx: conversations.formats_of(tx, marks)) if marks else {}
    return next((log for mark, log in marks.items() if mark in stored), None)


def _comparable(stored: list[Stored], format: str, opening: Opening) -> list[Stored]:
    return [log._replace(opening=log.opening.as_far_as(opening)) for log in stored if log.format == format]


def _own(own: list[Stored], opening: Opening) -> Stored | None:
    """The log at the conversation's own place, if no other can be meant. A rewind may have cut its opening short."""
    for log in own:
        if log.opening == opening:
            return log
    return next(
        (log for log in own if log.key == log.place.spare_key or (opening.first and not log.opening.first)), None
    )


def _moved(
    caller: Caller, found: _Found, place: Place, own: list[Stored], format: str, opening: Opening
) -> Stored | None:
    """The log with this very opening, or else the only one that differs from it in its system messages alone."""

    def is_free(log: Stored) -> bool:
        return found.takers.get(log.key, (place,))[0] == place

    # Too many conversations open alike with no first message, for a task to tell its own from a sibling's.
    points = recorded_points(caller) if opening.first or lane() is caller.trunk else None
    if points and place.scope not in found.by_scope:
        stored = logs.verified(
            caller.execution, functools.partial(_stored_after, caller.execution, place=place, points=points)
        )
        by_first = found.by_scope[place.scope] = {None: stored}
        for log in stored:
            if log.opening.first:
                by_first.setdefault(log.opening.first, []).append(log)
    others = found.by_scope[place.scope].get(opening.first, []) if points else []
    others = _comparable(others, format, opening)
    alike = [log for log in dict.fromkeys([*own, *others]) if log.opening.first == opening.first]
    for at, log in enumerate(alike):
        if log.opening == opening and (is_free(log) or found.takers[log.key][1] != opening):
            return _first_marked(caller.execution, filter(is_free, alike[:at]), opening) or log
    if lane() is not caller.trunk:  # a log from elsewhere may be a slow sibling's, so guess only to save the run's work
        alike = [log for log in alike if log.place == place or has_built_on(caller, log.place.after)]
    free = [log for log in alike if is_free(log)]
    rivals = [log for log in alike if log.place.after == place.after] or free
    return next((log for log in rivals if is_free(log)), None) if len({log.opening for log in rivals}) == 1 else None


def _stored_after(execution: Execution, tx: Transaction, place: Place, points: Iterable[int]) -> list[Stored]:
    stored: list[Stored] = []
    for ordinal in itertools.count():
        more = _stored_at(execution, tx, [place._replace(after=after, ordinal=ordinal) for after in points])
        if not more:
            break
        stored += more
        points = {log.place.after for log in more}
    return sorted(stored, key=lambda log: log.place)


def _stored_at(execution: Execution, tx: Transaction, places: Iterable[Place]) -> list[Stored]:
    keys = ((key, place) for place in places for key in (place.first_key, place.key, place.spare_key))
    wanted = {logs.stored_key(execution, key): (key, place) for key, place in keys}
    found = conversations.formats_of(tx, wanted)
    return [Stored(*wanted[key], found[key], _opening(tx, key, found[key])) for key in wanted if key in found]


def _opening(tx: Transaction, key: str, format: str) -> Opening:
    dialect = formats.named(format)
    system: list[bytes] = []
    for position in range(MOST_SYSTEM_MESSAGES + 1):
        if not (entries := conversations.entries(tx, key, position, position + 1)):
            break
        if position == MOST_SYSTEM_MESSAGES or dialect.shape(blobs.parse(entries[0].text)).side != "system":
            return Opening(tuple(system), entries[0].text)
        system.append(entries[0].text)
    return Opening(tuple(system), None)
