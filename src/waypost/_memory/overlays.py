"""A fork's own changes to a memory. They are records in its journal, and its reads apply them to the real memory."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from waypost._memory import words
from waypost._runtime.extension import Execution, framework_scopes
from waypost._store.interface import Transaction
from waypost._store.tables.memory.memories import Scope
from waypost._values import blobs


class Changes(NamedTuple):
    """The net effect of a fork's changes on a scope and the scopes inside it."""

    rows: dict[tuple[Scope, str], list[Any] | None]
    """By scope and key, oldest first, what it has put. None stands for a key that it has forgotten."""
    emptied: list[tuple[str, ...]]

    def hides(self, scope: Scope, key: str) -> bool:
        """Whether the fork has replaced or forgotten this real memory."""
        return (scope, key) in self.rows or any(_is_inside(scope.parts, outer) for outer in self.emptied)


def _is_inside(parts: tuple[str, ...], outer: tuple[str, ...]) -> bool:
    return parts[: len(outer)] == outer


def matches(scope: Scope, row: list[Any], query: str | None, fields: list[int]) -> bool:
    """Whether a search finds a fork's own memory. That is in no index, so one word in common is enough."""
    own = words.of_value(scope.id, blobs.parse(row[7].encode("utf-8", "surrogatepass"))).keys()
    return own >= set(fields) and (query is None or not own.isdisjoint(words.of_query(scope.id, query)))


@dataclass
class _Net:
    """The net effect of a fork's changes on one memory, as far as an execution has read them from the journal."""

    puts: dict[tuple[str, ...], dict[str, list[list[Any]]]] = field(default_factory=dict)
    """By scope and key, the versions since it was last forgotten. The key that was changed last comes last."""
    forgotten: set[tuple[tuple[str, ...], str]] = field(default_factory=set)
    emptied: set[tuple[str, ...]] = field(default_factory=set)
    read_to: int = 0
    written_to: int = 0
    """The number of the newest change, which may not be committed yet."""
    is_loaded: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def apply(self, parts: tuple[str, ...], key: str | None, row: list[Any] | None) -> None:
        if key is None:
            self.puts = {at: kept for at, kept in self.puts.items() if not _is_inside(at, parts)}
            self.emptied.add(parts)
            return
        shelf = self.puts.setdefault(parts, {})
        shelf[key] = versions = shelf.pop(key, [])
        if row:
            versions.append(row)
        else:
            versions.clear()
            self.forgotten.add((parts, key))

    def has_erased(self, parts: tuple[str, ...], key: str) -> bool:
        return (parts, key) in self.forgotten or any(parts[:depth] in self.emptied for depth in range(len(parts) + 1))


_nets: WeakKeyDictionary[Execution, dict[str, _Net]] = WeakKeyDictionary()


class Overlay:
    def __init__(self, execution: Execution, scope: Scope) -> None:
        self._execution, self._scope = execution, scope
        self._subject = f"memory {scope._replace(parts=()).id}"
        self._net = _nets.setdefault(execution, {}).setdefault(self._subject, _Net())

    def record(self, tx: Transaction, key: str | None, row: list[Any] | None) -> None:
        """Records a put, or without a `row` a forget. Without a `key`, that covers the scopes inside this one too."""
        name, change = f"{self._scope.name}.overlay", {"parts": list(self._scope.parts), "key": key, "row": row}
        self._net.written_to = framework_scopes.mark(tx, self._execution, name, self._subject, "", [], **change)

    def _catch_up(self) -> None:
        """Reads the new changes. They are numbered inside the run's commits, which take turns, so none is passed by."""
        execution, net, after = self._execution, self._net, self._net.read_to
        if net.is_loaded and net.written_to <= after:
            return
        marks = execution.read(
            lambda tx: framework_scopes.marks(tx, execution.run_id, self._subject, set_aside=False, after=after)
        )
        with net.lock:
            for mark in marks:
                if mark.number > net.read_to:
                    net.apply(tuple(mark.details["parts"]), mark.details["key"], mark.details["row"])
                    net.read_to = mark.number
            net.is_loaded = True

    def changes(self) -> Changes:
        self._catch_up()
        with self._net.lock:
            rows = [
                ((self._scope._replace(parts=parts), key), versions[-1] if versions else None)
                for parts, shelf in self._net.puts.items()
                if _is_inside(parts, self._scope.parts)
                for key, versions in shelf.items()
            ]
            return Changes(dict(sorted(rows, key=lambda each: each[1][5] if each[1] else 0)), list(self._net.emptied))

    def of_key(self, key: str, found: list[list[Any]], *, history: bool = False) -> list[list[Any]]:
        """The versions of `key` that a read has `found`, after the fork's changes."""
        self._catch_up()
        with self._net.lock:
            own = self._net.puts.get(self._scope.parts, {}).get(key, [])
            real = [] if self._net.has_erased(self._scope.parts, key) else found
            return [*real, *own] if history else own[-1:] or real

    def searched(self, found: list[list[Any]], is_wanted: Callable[[list[Any]], bool], limit: int) -> list[list[Any]]:
        """A search's hits after the fork's changes. Its own memories have no rank, and come first."""
        self._catch_up()
        with self._net.lock:
            shelf = self._net.puts.get(parts := self._scope.parts, {})
            own = (versions[-1] for versions in reversed(shelf.values()) if versions and is_wanted(versions[-1]))
            real = (row for row in found if not (row[0] in shelf or self._net.has_erased(parts, row[0])))
            return list(itertools.islice(itertools.chain(own, real), limit))
