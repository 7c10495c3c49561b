"""A fork's own changes to a memory. They are records in its journal, and its reads apply them to the real memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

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


class Overlay:
    def __init__(self, execution: Execution, scope: Scope) -> None:
        self._execution, self._scope = execution, scope
        self._subject = f"memory {scope._replace(parts=()).id}"

    def record(self, tx: Transaction, key: str | None, row: list[Any] | None) -> None:
        """Records a put, or without a `row` a forget. Without a `key`, that covers the scopes inside this one too."""
        change = {"parts": list(self._scope.parts), "key": key, "row": row}
        framework_scopes.mark(tx, self._execution, f"{self._scope.name}.overlay", self._subject, "", [], **change)

    def _recorded(self) -> list[tuple[tuple[str, ...], str | None, list[Any] | None]]:
        execution = self._execution
        marks = execution.read(lambda tx: framework_scopes.marks(tx, execution.run_id, self._subject, set_aside=False))
        return [(tuple(mark.details["parts"]), mark.details["key"], mark.details["row"]) for mark in marks]

    def changes(self) -> Changes:
        rows: dict[tuple[Scope, str], list[Any] | None] = {}
        emptied = []
        for parts, key, row in self._recorded():
            if key is None:
                rows = {at: kept for at, kept in rows.items() if not _is_inside(at[0].parts, parts)}
                emptied.append(parts)
            elif _is_inside(parts, self._scope.parts):
                rows.pop(at := (self._scope._replace(parts=parts), key), None)
                rows[at] = row
        return Changes(rows, emptied)

    def applied(
        self, found: list[list[Any]], is_wanted: Callable[[list[Any]], bool], *, history: bool = False
    ) -> list[list[Any]]:
        """The rows that a read has `found`, after the fork's changes. Those of its puts that are wanted come last."""
        parts = self._scope.parts
        for where, key, row in self._recorded():
            if key is None and _is_inside(parts, where):
                found = []
            elif where == parts:
                found = [each for each in found if each[0] != key or (history and row)]
                found += [row] if row and is_wanted(row) else []
        return found
