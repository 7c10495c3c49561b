"""`app.memory`: versioned values under a scope and a key, which can be searched and erased."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, TypeAlias

from waypost._errors import Conflict, Undecodable, Unstorable, UsageError
from waypost._journal.states import Reason
from waypost._memory import facts, words
from waypost._memory.access import Access, Author, Change, Found, current_access
from waypost._memory.backfill import Indexer
from waypost._memory.drafts import Draft
from waypost._memory.embeddings import Embed, Embedder
from waypost._memory.facts import Fact
from waypost._memory.overlays import Overlay
from waypost._memory.search import Finder
from waypost._operations import retention
from waypost._operations.retention import Forgotten
from waypost._policy.durations import Duration, seconds
from waypost._policy.retries import whole_number
from waypost._runtime.extension import ASYNC, BLOCKING, Caller, DeclaringApp, Driver, current_place
from waypost._store.interface import Transaction
from waypost._store.queries import deletion
from waypost._store.tables.memory import memories, postings
from waypost._store.tables.memory.memories import CURRENT, Scope, Version
from waypost._values import blobs

_Parts: TypeAlias = Sequence[str]
_Where: TypeAlias = Mapping[str, Any] | None

_MAX_BYTES = 2**20


class Memory:
    """Long-term memory, from `App.memory`. A scope is a tuple of strings, such as `("users", "alice")`.

    In workflow code each call is recorded, and a write commits together with its record. In an `@app.transaction`, a
    write is part of that transaction. Anywhere else it commits at once.
    """

    def __init__(self, home: DeclaringApp, name: str, ttl: Duration | None, embed: Embed | None) -> None:
        self.name = facts.check_text(name, "The name of a memory")
        self._home = home
        self._whole = Scope(home.name, self.name)
        self._ttl_seconds = None if ttl is None else seconds(ttl, "ttl=")
        self._indexer = None if embed is None else Indexer(self._whole, Embedder(embed))
        self._finder = Finder(home.codec, self._indexer)
        for answer in (Fact, Forgotten):
            home.codec.catalog.register(answer, None)
        if indexer := self._indexer:
            home.chores[f"memory {name}"] = lambda: BLOCKING.run(
                indexer.complete(current_access(BLOCKING, home), patient=True)
            )

    def __repr__(self) -> str:
        return f"<Memory {self.name!r}>"

    async def put(
        self, scope: _Parts, key: str, value: Any, *, expected: int | None = None, ttl: Duration | None = None
    ) -> int:
        """Stores a new version of the key's value, and returns its version number.

        If `expected` is given, raises Conflict unless that is the current version. 0 means that the key has no value.
        """
        return await self._put(ASYNC, scope, key, value, expected, ttl)

    def put_sync(
        self, scope: _Parts, key: str, value: Any, *, expected: int | None = None, ttl: Duration | None = None
    ) -> int:
        """`put` for a plain `def`."""
        return BLOCKING.run(self._put(BLOCKING, scope, key, value, expected, ttl))

    async def get(self, scope: _Parts, key: str, default: Any = None) -> Any:
        """The key's current value."""
        return fact.value if (fact := await self.latest(scope, key)) else default

    def get_sync(self, scope: _Parts, key: str, default: Any = None) -> Any:
        """`get` for a plain `def`."""
        return fact.value if (fact := self.latest_sync(scope, key)) else default

    async def latest(self, scope: _Parts, key: str) -> Fact | None:
        """The key's current value, with its version and what wrote it."""
        return next(iter(await self._by_key(ASYNC, "get", scope, key)), None)

    def latest_sync(self, scope: _Parts, key: str) -> Fact | None:
        """`latest` for a plain `def`."""
        return next(iter(BLOCKING.run(self._by_key(BLOCKING, "get", scope, key))), None)

    async def history(self, scope: _Parts, key: str) -> list[Fact]:
        """Every version of the key that has not expired, oldest first."""
        return await self._by_key(ASYNC, "history", scope, key)

    def history_sync(self, scope: _Parts, key: str) -> list[Fact]:
        """`history` for a plain `def`."""
        return BLOCKING.run(self._by_key(BLOCKING, "history", scope, key))

    async def search(
        self, scope: _Parts, query: str | None = None, *, where: _Where = None, limit: int = 10
    ) -> list[Fact]:
        """The current memories that match the query best, or the newest if there is no query.

        Only this exact scope is searched, and not those inside it. The query is plain text, and any of its words may
        match. `where` gives values that fields must have.
        """
        return await self._search(ASYNC, scope, query, where, limit)

    def search_sync(
        self, scope: _Parts, query: str | None = None, *, where: _Where = None, limit: int = 10
    ) -> list[Fact]:
        """`search` for a plain `def`."""
        return BLOCKING.run(self._search(BLOCKING, scope, query, where, limit))

    async def forget(
        self, scope: _Parts, key: str | None = None, *, erase_runs: bool = False, scrub: bool = True
    ) -> Forgotten:
        """Erases every version of a key, or all in this scope and the scopes inside it. No rewind brings it back.

        `erase_runs` also erases the journal, input and outcome of each ended run that used it. `scrub` rewrites a
        SQLite store's files before returning; without it, the next prune does.
        """
        return await self._forget(ASYNC, scope, key, erase_runs, scrub)

    def forget_sync(
        self, scope: _Parts, key: str | None = None, *, erase_runs: bool = False, scrub: bool = True
    ) -> Forgotten:
        """`forget` for a plain `def`."""
        return BLOCKING.run(self._forget(BLOCKING, scope, key, erase_runs, scrub))

    async def index(self, *, afresh: bool = False) -> int:
        """Embeds the memories that have no vector, and returns how many could not be embedded.

        `afresh` embeds all of them again, which is needed after a change of model.
        """
        return await self._index(ASYNC, afresh)

    def index_sync(self, *, afresh: bool = False) -> int:
        """`index` for a plain `def`."""
        return BLOCKING.run(self._index(BLOCKING, afresh))

    async def _put(
        self, driver: Driver, parts: _Parts, key: str, value: Any, expected: int | None, ttl: Duration | None
    ) -> int:
        scope, key, codec = facts.scope_in(self._whole, parts), facts.check_text(key, "A key"), self._home.codec
        ttl_seconds = self._ttl_seconds if ttl is None else seconds(ttl, "ttl=")
        expected = None if expected is None else whole_number(expected, "expected=", least=0)
        tree, access = codec.tree_of(value, "value")[0], current_access(driver, self._home)
        if len(text := blobs.serialise(tree)) > _MAX_BYTES:
            raise Unstorable(f"A memory is at most {_MAX_BYTES // 2**20} MiB; split it, or keep a reference to it.")

        async def prepare() -> Change[int]:
            if access.fork:
                return await self._put_in_fork(access, Overlay(access.fork, scope), scope, key, text, expected)
            draft = Draft(
                scope, key, blobs.wrap(text), postings.pack(words.of_value(scope.id, tree)), expected, ttl_seconds
            )
            if self._indexer and not access.in_transaction:  # a transaction should not stay open while a model answers
                draft.vector = await self._indexer.vector(access, words.text_of(tree))
            return draft.write

        # The journal gets only a digest of the value, so that `forget` leaves no copy in the run that wrote it.
        arguments = {"scope": scope.parts, "key": key, "value": codec.digest({"value": value}), "expected": expected}
        return await access.change(f"{self.name}.put", arguments, prepare)

    async def _put_in_fork(
        self, access: Access, overlay: Overlay, scope: Scope, key: str, text: bytes, expected: int | None
    ) -> Change[int]:
        real = await access.read(lambda tx: memories.current(tx, scope.id, key))
        current = overlay.of_key(key, [facts.row_of(real)] if real else [])
        version: int = current[0][1] if current else 0
        if expected not in (None, version):
            raise Conflict(f"The memory {key!r} is at version {version}, and {expected} was expected; read it again.")

        def write(tx: Transaction, author: Author) -> int:
            new = Version(key, version + 1, CURRENT, author.run, author.call, tx.now, None, blobs.wrap(text))
            overlay.record(tx, key, facts.row_of(new))
            deletion.note_use(tx, scope, [key], author.run or "")
            return new.version

        return write

    async def _by_key(self, driver: Driver, action: str, parts: _Parts, key: str) -> list[Fact]:
        scope, key = facts.scope_in(self._whole, parts), facts.check_text(key, "A key")

        def work(tx: Transaction) -> Found:
            found = (
                memories.history(tx, scope.id, key) if action == "history" else [memories.current(tx, scope.id, key)]
            )
            return [facts.row_of(version) for version in found if version]

        async def find(access: Access) -> Found:
            found = await access.read(work)
            if access.fork:
                return Overlay(access.fork, scope).of_key(key, found, history=action == "history")
            return found

        return await self._recall(driver, action, scope, {"key": key}, find)

    async def _search(self, driver: Driver, parts: _Parts, query: str | None, where: _Where, limit: int) -> list[Fact]:
        scope = facts.scope_in(self._whole, parts)
        find = self._finder.plan(scope, query, where, limit)
        return await self._recall(
            driver, "search", scope, {"query": query, "where": dict(where or {}), "limit": limit}, find
        )

    async def _recall(
        self,
        driver: Driver,
        action: str,
        scope: Scope,
        arguments: dict[str, Any],
        find: Callable[[Access], Awaitable[Found]],
    ) -> list[Fact]:
        access, name = current_access(driver, self._home), f"{self.name}.{action}"
        found = await access.recall(name, {"scope": scope.parts, **arguments}, scope, functools.partial(find, access))
        try:
            return [facts.fact_of(scope, row, self._home.codec.value_of) for row in found]
        except Undecodable as error:
            why = f"what {name} found cannot be read: {error}"
        if isinstance(caller := current_place(), Caller):
            await caller.execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [caller.after]})
        raise Undecodable(f"W{why[1:]}.")

    async def _forget(self, driver: Driver, parts: _Parts, key: str | None, erase_runs: bool, scrub: bool) -> Forgotten:
        scope, access = facts.scope_in(self._whole, parts), current_access(driver, self._home)
        key = None if key is None else facts.check_text(key, "A key")

        async def prepare() -> Change[tuple[Any, ...]]:
            if fork := access.fork:
                return functools.partial(_forget_in_fork, Overlay(fork, scope), key)
            return lambda tx, _: astuple(retention.forget(tx, scope, key, erase_runs=erase_runs))

        # The scope and key must not stay in the journal either.
        which = self._home.codec.digest({"scope": scope.parts, "key": key})
        forgotten = Forgotten(*await access.change(f"{self.name}.forget", {"which": which}, prepare))
        if scrub and not (access.in_transaction or access.fork):
            await access.offload(lambda: retention.finish_erasures(access.store))
        return forgotten

    async def _index(self, driver: Driver, afresh: bool) -> int:
        if self._indexer is None or current_place() is not None:
            raise UsageError("index is for a memory with embed=, and is called outside any run.")
        return await self._indexer.complete(current_access(driver, self._home), afresh=afresh)


def _forget_in_fork(overlay: Overlay, key: str | None, tx: Transaction, _: Author) -> tuple[Any, ...]:
    overlay.record(tx, key, None)
    return astuple(Forgotten(0, [], []))
