"""A fork's own changes to a memory. They are records in its journal, and its reads apply them to the real memory."""

from collections.abc import Callable
from typing import Any

from waypost._runtime.extension import Execution, framework_scopes
from waypost._store.interface import Transaction
from waypost._store.tables.memory.memories import Scope


class Overlay:
    def __init__(self, execution: Execution, scope: Scope) -> None:
        self._execution, self._scope = execution, scope
        self._subject = f"memory {scope._replace(parts=()).id}"

    def record(self, tx: Transaction, key: str | None, row: list[Any] | None) -> None:
        """Records a put, or without a `row` a forget. Without a `key`, that covers the scopes inside this one too."""
        change = {"parts": list(self._scope.parts), "key": key, "row": row}
        framework_scopes.mark(tx, self._execution, f"{self._scope.name}.overlay", self._subject, "", [], **change)

    def applied(
        self, found: list[list[Any]], is_wanted: Callable[[list[Any]], bool], *, history: bool = False
    ) -> list[list[Any]]:
        """The rows that a read has `found`, after the fork's changes. Those of its puts that are wanted come last."""
        execution, parts = self._execution, list(self._scope.parts)
        for mark in execution.read(
            lambda tx: framework_scopes.marks(tx, execution.run_id, self._subject, set_aside=False)
        ):
            where, key, row = (mark.details[name] for name in ("parts", "key", "row"))
            if key is None and parts[: len(where)] == where:
                found = []
            elif where == parts:
                found = [each for each in found if each[0] != key or (history and row)]
                found += [row] if row and is_wanted(row) else []
        return found
