"""How a memory reaches the store from workflow code, from the body of a call, or from outside any run.

That decides whether a read is recorded, and which commit a write is part of.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from waypost._errors import UsageError
from waypost._policy import fork_rules
from waypost._runtime.extension import (
    Caller,
    DeclaringApp,
    Driver,
    Execution,
    Inside,
    current_place,
    inside_call,
    prepared,
    shares_store,
)
from waypost._store.interface import Transaction, Work
from waypost._store.queries import deletion
from waypost._store.store import Store
from waypost._store.tables.memory.memories import Scope

T = TypeVar("T")


class Author(NamedTuple):
    """The run and the call that write a memory."""

    run: str | None = None
    call: int | None = None
    numbered: list[Callable[[Transaction, int], None]] | None = None
    """Callbacks for when the call gets its number. Until then, `call` is the lowest number that it can get."""


Change: TypeAlias = Callable[[Transaction, Author], T]
Found: TypeAlias = list[list[Any]]
"""Rows that begin with a key."""


class Access:
    """Access from outside any run: nothing is recorded, and each write commits at once. Subclasses handle runs."""

    in_transaction = False
    fork: Execution | None = None
    """The execution of the fork that the code is in. It reads the real memory, and keeps its writes in an overlay."""

    def __init__(self, driver: Driver, open_store: Callable[[], Store]) -> None:
        self.driver = driver
        self._open_store = open_store

    @property
    def store(self) -> Store:
        return self._open_store()

    async def offload(self, work: Callable[[], T]) -> T:
        """Does slow work on the store without blocking the event loop."""
        return await self.driver.offload(work)

    async def read(self, work: Work[T]) -> T:
        return await self.offload(lambda: self.store.read(work))

    async def commit(self, work: Work[T]) -> T:
        """Commits at once, with no record in any run's journal."""
        return await self.driver.commit(self.store, work, alone=True)

    async def recall(
        self, name: str, arguments: Mapping[str, Any], scope: Scope, find: Callable[[], Awaitable[Found]]
    ) -> Found:
        """Reads memories with `find`. In a run it also notes which keys the run used, for `forget`."""
        return await find()

    async def change(self, name: str, arguments: Mapping[str, Any], prepare: Callable[[], Awaitable[Change[T]]]) -> T:
        """Awaits `prepare`, which may be slow, and then commits the change that it returns."""
        fork_rules.refuse_stray(f"call {name}")
        change = await prepare()
        return await self.commit(lambda tx: change(tx, Author()))


def _note_use(scope: Scope, found: Found, run_id: str, tx: Transaction) -> Found:
    deletion.note_use(tx, scope, ["", *(row[0] for row in found)], run_id)
    return found


class _InWorkflow(Access):
    """Each call is recorded, in the same commit as what it writes."""

    def __init__(self, driver: Driver, caller: Caller) -> None:
        super().__init__(driver, lambda: caller.execution.store)
        self._caller = caller

    async def offload(self, work: Callable[[], T]) -> T:
        with self._caller.execution.in_flight:
            return await self._caller.execution.offload(self.driver, work)

    async def commit(self, work: Work[T]) -> T:
        return await self._caller.execution.write(self.driver, work, "the vectors of memories")

    async def recall(
        self, name: str, arguments: Mapping[str, Any], scope: Scope, find: Callable[[], Awaitable[Found]]
    ) -> Found:
        async def prepare() -> Change[Found]:
            found = await find()
            return lambda tx, _: _note_use(scope, found, self._caller.execution.run_id, tx)

        return await self._recorded(name, arguments, prepare, writes=False)

    async def change(self, name: str, arguments: Mapping[str, Any], prepare: Callable[[], Awaitable[Change[T]]]) -> T:
        return await self._recorded(name, arguments, prepare, writes=True)

    async def _recorded(
        self, name: str, arguments: Mapping[str, Any], prepare: Callable[[], Awaitable[Change[T]]], *, writes: bool
    ) -> T:
        execution = self._caller.execution

        async def numbered() -> Callable[[Transaction, int], T]:
            with inside_call(self._caller, name):
                change = await prepare()
            return lambda tx, number: change(tx, Author(execution.run_id, number))

        result: T = await prepared(self.driver, self._caller, name, arguments, numbered, writes=writes)
        return result


class _InCall(Access):
    """In a step, an effect or a hook, a write is committed at once. In a transaction, it is part of that."""

    def __init__(self, driver: Driver, inside: Inside) -> None:
        super().__init__(driver, lambda: inside.execution.store)
        self._inside = inside
        self.in_transaction = inside.loan is not None

    async def read(self, work: Work[T]) -> T:
        return self._inside.loan.do(work) if self._inside.loan else await super().read(work)

    async def recall(
        self, name: str, arguments: Mapping[str, Any], scope: Scope, find: Callable[[], Awaitable[Found]]
    ) -> Found:
        execution, found = self._inside.execution, await find()
        note = functools.partial(_note_use, scope, found, execution.run_id)
        # Commit the note now: a `forget` that comes while the step is still running must find this run.
        is_urgent = found and not (self.in_transaction or self.fork)
        if is_urgent and not await self.read(functools.partial(self._is_noted, scope, found)):
            await self.commit(note)
        else:
            execution.write_later(note)
        return found

    def _is_noted(self, scope: Scope, found: Found, tx: Transaction) -> bool:
        return deletion.has_used(tx, scope, [row[0] for row in found], self._inside.execution.run_id)

    async def change(self, name: str, arguments: Mapping[str, Any], prepare: Callable[[], Awaitable[Change[T]]]) -> T:
        inside, change = self._inside, await prepare()
        author = Author(inside.run_id, inside.effect.call.number or None if inside.effect else None)
        if loan := inside.loan:
            return loan.do(lambda tx: change(tx, author._replace(numbered=loan.numbered)))
        if (numbered := inside.when_numbered) is not None:
            author = author._replace(call=inside.lowest_number, numbered=numbered)
        return await inside.execution.write(self.driver, lambda tx: change(tx, author), name)


def current_access(driver: Driver, home: DeclaringApp) -> Access:
    place = current_place()
    if place and place.execution.fork:
        access = _InWorkflow(driver, place) if isinstance(place, Caller) else _InCall(driver, place)
        access._open_store, access.fork = lambda: home.engine().store, place.execution  # a replay's own store is empty
        return access
    if place is None or not shares_store(place.execution, home):
        if isinstance(place, Caller):
            raise UsageError(f"This memory is not in the store of run {place.execution.run_id}; use it from a step.")
        store = home.engine().store
        return Access(driver, lambda: store)
    return _InWorkflow(driver, place) if isinstance(place, Caller) else _InCall(driver, place)
