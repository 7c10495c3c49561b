"""Validates the arguments of a memory search, and runs it."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from waypost._errors import UsageError
from waypost._memory import facts, words
from waypost._memory.access import Access, Found
from waypost._memory.backfill import Indexer
from waypost._memory.overlays import Overlay, matches
from waypost._memory.ranking import Search
from waypost._policy.retries import whole_number
from waypost._store.interface import Transaction
from waypost._store.tables.memory.memories import Scope
from waypost._values.codec import Codec
from waypost._values.encoding import Purpose, to_tree

_MOST_CHARACTERS = 100_000
_MOST_FIELDS = 16
_MOST_HITS = 1000


class Finder:
    def __init__(self, codec: Codec, indexer: Indexer | None) -> None:
        self._codec = codec
        self._indexer = indexer

    def plan(
        self, scope: Scope, query: str | None, where: Mapping[str, Any] | None, limit: int
    ) -> Callable[[Access], Coroutine[Any, Any, Found]]:
        """Validates the arguments now, and returns a function that searches. A replay never calls that function."""
        if query is not None and not (isinstance(query, str) and len(query) <= _MOST_CHARACTERS):
            raise UsageError(f"A query is text of at most {_MOST_CHARACTERS} characters, not {query!r:.60}.")
        if whole_number(limit, "limit=", least=1) > _MOST_HITS:
            raise UsageError(f"limit= is at most {_MOST_HITS}, not {limit}.")
        fields = self._fields(scope, {} if where is None else where)

        async def find(access: Access) -> Found:
            search = Search(scope.id, None if query is None else words.of_query(scope.id, query), fields, limit)
            if self._indexer and query and query.strip():
                search.meaning = await self._indexer.meaning(access, scope, query)

            def work(tx: Transaction) -> Found:
                return [facts.row_of(*hit) for hit in search.run(tx)]

            found = await access.read(work)
            if access.fork:
                return Overlay(access.fork, scope).searched(
                    found, lambda row: matches(scope, row, query, fields), limit
                )
            return found

        return find

    def _fields(self, scope: Scope, where: Mapping[str, Any]) -> list[int]:
        if not isinstance(where, Mapping) or len(where) > _MOST_FIELDS:
            raise UsageError(
                f"where= is a mapping of at most {_MOST_FIELDS} fields to their values, not {where!r:.60}."
            )
        trees = {
            facts.check_text(name, "A field in where="): to_tree(value, self._codec.catalog, name, Purpose.JSON)
            for name, value in where.items()
        }
        return words.of_where(scope.id, trees)
