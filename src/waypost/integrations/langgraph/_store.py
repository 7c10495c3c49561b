"""LangGraph's long-term store on a Waypost memory."""

import functools
import heapq
import itertools
import operator
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

from waypost._errors import Undecodable, UsageError
from waypost._journal.states import Reason
from waypost._memory import facts, words
from waypost._memory.access import Access, Found, current_access
from waypost._memory.facts import Fact
from waypost._memory.memory import Memory
from waypost._memory.overlays import Changes, Overlay, matches
from waypost._memory.ranking import Search
from waypost._policy.retries import whole_number
from waypost._runtime.extension import ASYNC, BLOCKING, Caller, Driver, current_place
from waypost._store.interface import Transaction
from waypost._store.tables.memory import memories
from waypost._store.tables.memory.memories import Scope, Version

_Hit = tuple[Scope, Version, float]
_Predicate = Callable[[Any], bool]

_MOST_HITS = 1000
_PAGE_ROWS = 100
_EQUALITIES = {"$eq": operator.eq, "$ne": operator.ne}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class WaypostStore(BaseStore):
    """A store on `app.memory(...)`, whose scopes are the namespaces. In a workflow each operation is recorded.

    A batch reads before it writes, and is no transaction. What a memory cannot do raises UsageError: `index=`, and
    putting off an expiry by reading.
    """

    supports_ttl = True

    def __init__(self, memory: Memory) -> None:
        if not isinstance(memory, Memory):
            raise UsageError(f'WaypostStore takes a memory, such as app.memory("facts"), not {type(memory).__name__}.')
        self.memory = memory
        self._home = memory._home
        minutes = memory._ttl_seconds and memory._ttl_seconds / 60
        self.ttl_config = TTLConfig(refresh_on_read=False, default_ttl=minutes)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return BLOCKING.run(self._batch(BLOCKING, list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._batch(ASYNC, list(ops))

    async def _batch(self, driver: Driver, ops: list[Op]) -> list[Result]:
        puts = {(tuple(op.namespace), op.key): self._checked(op) for op in ops if isinstance(op, PutOp)}
        results = [await self._read(driver, op) for op in ops]
        for op in puts.values():
            if op.value is None:
                await self.memory._forget(driver, op.namespace, op.key, erase_runs=False, scrub=False)
            else:
                await self.memory._put(driver, op.namespace, op.key, dict(op.value), None, op.ttl and op.ttl * 60)
        return results

    def _checked(self, op: PutOp) -> PutOp:
        facts.scope_in(self.memory._whole, op.namespace)
        facts.check_text(op.key, "A key")  # a delete with no key would erase the whole scope
        if op.value is None:
            return op
        if not isinstance(op.value, Mapping):
            raise UsageError(f"A value in a LangGraph store is a mapping, not {op.value!r:.60}.")
        if op.index is not None:
            raise UsageError("WaypostStore has no index=, as a memory indexes every string of a value; leave it out.")
        if op.ttl is None and self.memory._ttl_seconds:
            raise UsageError(f"ttl=None asks for no expiry, and the memory {self.memory.name} has ttl=; give minutes.")
        if op.ttl is not None and (type(op.ttl) not in (int, float) or not op.ttl > 0):
            raise UsageError(f"ttl= is a number of minutes above zero, not {op.ttl!r}.")
        return op

    async def _read(self, driver: Driver, op: Op) -> Result:
        match op:
            case PutOp():
                return None
            case GetOp():
                found = await self.memory._by_key(driver, "get", op.namespace, op.key)
                return Item(**_fields(found[0], op.refresh_ttl)) if found else None
            case SearchOp():
                found = await self._search(driver, op)
                return [
                    SearchItem(**_fields(fact, op.refresh_ttl), score=fact.score if op.query else None)
                    for fact in found
                ]
            case ListNamespacesOp():
                return await self._namespaces(driver, op)
        raise UsageError(f"WaypostStore has no operation {type(op).__name__}.")

    async def _recall(
        self,
        driver: Driver,
        action: str,
        scope: Scope,
        asked: dict[str, Any],
        find: Callable[[Access], Awaitable[Found]],
    ) -> Found:
        """Makes a recorded read whose rows come from several scopes.

        A row's first item is noted as a key that the run used in `scope`. These rows belong to other scopes, so each is
        recorded with an empty key in front.
        """
        access = current_access(driver, self._home)

        async def keyless() -> Found:
            return [["", *row] for row in await find(access)]

        found = await access.recall(f"{self.memory.name}.{action}", {"scope": scope.parts, **asked}, scope, keyless)
        return [row[1:] for row in found]

    async def _namespaces(self, driver: Driver, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        conditions, window, whole = op.match_conditions or (), _window(op), self.memory._whole
        tests = [_namespace_predicate(condition) for condition in conditions]
        depth = None if op.max_depth is None else whole_number(op.max_depth, "max_depth=", least=0)
        prefix = next((condition.path for condition in conditions if condition.match_type == "prefix"), ())
        within = whole._replace(parts=tuple(itertools.takewhile(lambda part: part != "*", prefix)))

        def work(changes: Changes, tx: Transaction) -> Found:
            own = {scope for (scope, _), row in changes.rows.items() if row}

            def is_live(scope: Scope) -> bool:
                serials = memories.newest(tx, scope.id, [], len(changes.rows) + 1)
                if not (changes.rows or changes.emptied):
                    return bool(serials)
                real = memories.versions_at(tx, scope.id, serials).values()
                return scope in own or not all(changes.hides(scope, version.key) for version in real)

            every = sorted(own.union(scope for scope, _ in memories.inside(tx, within)))
            scopes = (each for each in every if all(test(each.parts) for test in tests))
            live = (scope.parts[:depth] for scope in scopes if is_live(scope))
            distinct = (list(parts) for parts, _ in itertools.groupby(live))
            return list(itertools.islice(distinct, window.start, window.stop))

        async def find(access: Access) -> Found:
            return await access.read(functools.partial(work, _changes(access, within)))

        asked = op._asdict() | {"match_conditions": [[kind, list(path)] for kind, path in conditions]}
        return list(map(tuple, await self._recall(driver, "list_namespaces", whole, asked, find)))

    async def _search(self, driver: Driver, op: SearchOp) -> list[Fact]:
        within, window = facts.scope_in(self.memory._whole, op.namespace_prefix, whole=True), _window(op)
        test = _filter_predicate(op.filter) if op.filter else None
        if op.query:
            self.memory._finder.plan(within, op.query, None, 1)  # only to validate the query
            if window.stop > _MOST_HITS:
                raise UsageError(f"With a query, offset= and limit= come to at most {_MOST_HITS}, not {window.stop}.")

        async def find(access: Access) -> Found:
            hits = await self._hits(access, within, op.query, functools.partial(self._passes, test), window)
            for scope in sorted({scope for scope, _, _ in hits}):
                await self._note_use(driver, scope, [[version.key] for at, version, _ in hits if at == scope])
            return [[list(scope.parts), facts.row_of(version, score)] for scope, version, score in hits]

        asked = {"query": op.query, "filter": dict(op.filter or {}), "limit": op.limit, "offset": op.offset}
        found = await self._recall(driver, "search_within", within, asked, find)
        try:
            decode = self._home.codec.value_of
            return [facts.fact_of(within._replace(parts=tuple(parts)), row, decode) for parts, row in found]
        except Undecodable as error:
            why = f"what a search of {self.memory.name} found cannot be read: {error}"
        if isinstance(caller := current_place(), Caller):
            await caller.execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [caller.after]})
        raise Undecodable(f"W{why[1:]}.")

    async def _note_use(self, driver: Driver, scope: Scope, keys: Found) -> None:
        """Notes that the run used these keys, so that a `forget` in their scope finds the run.

        This happens inside the search's recorded call, and adds no call to the journal.
        """

        async def found() -> Found:
            return keys

        await current_access(driver, self._home).recall("", {}, scope, found)

    def _passes(self, test: _Predicate | None, version: Version) -> bool:
        try:
            return test is None or test(
                _as_dict(facts.fact_of(self.memory._whole, facts.row_of(version), self._home.codec.value_of).value)
            )
        except Undecodable:  # the error is reported after the search has been recorded
            return True

    async def _hits(
        self, access: Access, within: Scope, query: str | None, passes: Callable[[Version], bool], window: slice
    ) -> list[_Hit]:
        indexer = self.memory._indexer
        meaning = await indexer.meaning(access, within, query) if indexer and query and query.strip() else None
        changes = _changes(access, within)
        puts = [(scope, row) for (scope, _), row in reversed(changes.rows.items()) if row]
        own = [(scope, facts.version_of(row), 0.0) for scope, row in puts if matches(scope, row, query or None, [])]

        def newest(tx: Transaction, scope: Scope, count: int) -> Iterator[_Hit]:
            done, most = 0, min(window.stop, _PAGE_ROWS)
            while done < count and (serials := memories.newest(tx, scope.id, [], most)[done:]):
                found = memories.versions_at(tx, scope.id, serials)
                yield from ((scope, found[serial], 0.0) for serial in serials if passes(found[serial]))
                done, most = most, most * 2

        def best(tx: Transaction, scope: Scope, count: int) -> Iterator[_Hit]:
            # Always ask for the maximum. The ranking depends on the limit, and all pages must come from one ranking.
            found = Search(scope.id, words.of_query(scope.id, query or ""), [], _MOST_HITS, meaning).run(tx)
            yield from ((scope, version, score) for version, score in found if passes(version))
            if len(found) == _MOST_HITS < count:
                raise UsageError(
                    f"Too few of the {_MOST_HITS} best hits in {scope.parts} pass filter=, and a search sees no "
                    "others; narrow the query, or leave it out."
                )

        def work(tx: Transaction) -> list[_Hit]:
            each = [(best if query else newest)(tx, *shelf) for shelf in memories.inside(tx, within)]
            merged = heapq.merge(*each, key=lambda hit: (hit[2], hit[1].at), reverse=True)
            real = (hit for hit in merged if not changes.hides(hit[0], hit[1].key))
            hits = itertools.chain((hit for hit in own if passes(hit[1])), real)  # a fork's own have no rank
            return list(itertools.islice(hits, window.start, window.stop))

        return await access.read(work)


def _changes(access: Access, within: Scope) -> Changes:
    return Overlay(access.fork, within).changes() if access.fork else Changes({}, [])


def _window(op: SearchOp | ListNamespacesOp) -> slice:
    offset = whole_number(op.offset, "offset=", least=0)
    return slice(offset, offset + whole_number(op.limit, "limit=", least=0))


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"value": value}


def _fields(fact: Fact, refresh_ttl: bool) -> dict[str, Any]:
    if refresh_ttl and fact.expires_at:
        raise UsageError(
            f"refresh_ttl=True would put off the expiry of {fact.key!r}, and a memory's counts from its write; pass "
            "refresh_ttl=False, and put the item again to keep it."
        )
    times = dict.fromkeys(("created_at", "updated_at"), fact.written_at)
    return {"namespace": fact.scope, "key": fact.key, "value": _as_dict(fact.value), **times}


def _filter_predicate(fields: Mapping[str, Any]) -> _Predicate:
    """Compiles a search's `filter`, as LangGraph defines it. A bad one is refused even if there are no items."""
    if not isinstance(fields, Mapping):
        raise UsageError(f"filter= is a mapping of fields to their values, not {fields!r:.60}.")
    if misplaced := [name for name in fields if _is_operator(name)]:
        raise UsageError(f"filter= has {misplaced[0]} where a field belongs; write {{field: {{operator: value}}}}.")
    tests = {name: _value_predicate(wanted) for name, wanted in fields.items()}
    return lambda value: isinstance(value, dict) and all(test(value.get(name)) for name, test in tests.items())


def _is_operator(name: object) -> bool:
    return isinstance(name, str) and name.startswith("$")


def _value_predicate(wanted: Any) -> _Predicate:
    if isinstance(wanted, dict):
        if not any(map(_is_operator, wanted)):
            return _filter_predicate(wanted)
        tests = [_comparison(*each) for each in wanted.items()]
        return lambda value: all(test(value) for test in tests)
    if isinstance(wanted, list | tuple):
        tests = [_value_predicate(each) for each in wanted]
        return lambda value: (
            isinstance(value, list | tuple) and len(value) == len(tests) and all(map(operator.call, tests, value))
        )
    return _comparison("$eq", wanted)


def _comparison(name: str, operand: Any) -> _Predicate:
    if name in _EQUALITIES:
        return lambda value: bool(_EQUALITIES[name](value, operand))
    if name not in _ORDERS:
        raise UsageError(f"filter= has no operator {name}; it has {', '.join(_EQUALITIES | _ORDERS)}.")
    if (bound := _number(operand)) is None:
        raise UsageError(f"{name} in filter= compares numbers, and was given {operand!r:.60}.")
    return lambda value: (number := _number(value)) is not None and _ORDERS[name](number, bound)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _namespace_predicate(condition: MatchCondition) -> _Predicate:
    if condition.match_type not in ("prefix", "suffix"):
        raise UsageError(f'match_type is "prefix" or "suffix", not {condition.match_type!r}.')
    way = 1 if condition.match_type == "prefix" else -1
    path = condition.path[::way]
    return lambda parts: (
        len(parts) >= len(path) and all(wanted in ("*", part) for wanted, part in zip(path, parts[::way], strict=False))
    )
