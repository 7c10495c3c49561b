"""Lists, searches, exports and erases memories for an operator. It needs the store, and none of the app's code."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from waypost._errors import NotFound, UsageError
from waypost._memory import facts
from waypost._memory.access import Access
from waypost._memory.facts import Fact
from waypost._memory.search import Finder
from waypost._operations import retention
from waypost._operations.audit_log import Deed, veiled
from waypost._runtime.extension import BLOCKING
from waypost._store.interface import Transaction
from waypost._store.store import Store
from waypost._store.tables.memory import memories
from waypost._store.tables.memory.memories import Scope
from waypost._values import display
from waypost._values.codec import Codec

_PAGE_ROWS = 200


def _named(tx: Transaction, name: str | None, app: str | None) -> list[Scope]:
    found = [each for each in memories.declared(tx) if name in (None, each.name) and app in (None, each.app)]
    if name is not None and not found:
        where = f" in the app {app}" if app else ""
        raise NotFound(f"There is no memory {name!r}{where}; `waypost memory list` shows those there are.")
    return found


def _scope(store: Store, name: str, parts: Sequence[str], app: str | None, *, whole: bool = False) -> Scope:
    found = store.read(lambda tx: _named(tx, facts.check_text(name, "The name of a memory"), app))
    if len(found) > 1:
        raise UsageError(
            f"The apps {' and '.join(each.app for each in found)} each have a memory {name!r}; name the app."
        )
    return facts.scope_in(found[0], parts, whole=whole)


def listed(
    tx: Transaction, name: str | None, parts: Sequence[str], app: str | None, most: int | None
) -> list[dict[str, Any]]:
    return [
        {"app": scope.app, "memory": scope.name, "scope": list(scope.parts), "count": live}
        for memory in _named(tx, name, app)
        for scope, count in memories.inside(tx, facts.scope_in(memory, parts, whole=True), most)
        if (live := count - len(memories.expired(tx, scope.id)))
    ]


def search(
    store: Store,
    name: str,
    parts: Sequence[str],
    app: str | None,
    query: str | None,
    where: Mapping[str, Any] | None,
    limit: int,
) -> list[Fact]:
    scope = _scope(store, name, parts, app)
    found = BLOCKING.run(Finder(Codec(), None).plan(scope, query, where, limit)(Access(BLOCKING, lambda: store)))
    return [facts.fact_of(scope, row, display.plain) for row in found]


def export(store: Store, name: str, parts: Sequence[str], app: str | None) -> Iterator[Fact]:
    def versions(scope: Scope) -> Iterator[Fact]:
        after = 0
        while page := store.read(functools.partial(memories.page, shelf_id=scope.id, after=after, most=_PAGE_ROWS)):
            yield from (facts.fact_of(scope, facts.row_of(version), display.plain) for _, version in page)
            after = page[-1][0]

    around = _scope(store, name, parts, app, whole=True)
    return (fact for scope, _ in store.read(lambda tx: memories.inside(tx, around)) for fact in versions(scope))


def forget(
    store: Store, name: str, parts: Sequence[str], app: str | None, key: str | None, erase_runs: bool
) -> retention.Forgotten:
    scope, key = _scope(store, name, parts, app), None if key is None else facts.check_text(key, "A key")
    deed = Deed(
        "memory forget", name, scope=veiled(*scope.parts), key=key and veiled(key), erase_runs=erase_runs or None
    )

    def work(tx: Transaction) -> retention.Forgotten:
        done = retention.forget(tx, scope, key, erase_runs=erase_runs)
        deed.record(tx, count=done.count)
        return done

    forgotten = store.database.write_apart(work)
    retention.finish_erasures(store)
    return forgotten
