"""Reads of a view inside a run. They are recorded and become premises, and the run waits while the view lags."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from waypost._errors import EntityFailed, Lagging, Stale, StoreError, Undecodable, Unmet, UsageError
from waypost._journal import ledger
from waypost._journal.premises import Alias, Read
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._policy import entity_names
from waypost._runtime.extension import (
    Caller,
    Driver,
    Execution,
    Inside,
    Numbered,
    Sealed,
    Unavailable,
    Unreadable,
    current_place,
    inside_call,
    loaded_apps,
    premises,
    prepared,
)
from waypost._store.interface import Transaction
from waypost._values import added_fields, blobs, display
from waypost._values.codec import Codec
from waypost._values.encoding import Purpose, to_tree
from waypost._views.encoding import keys, rows
from waypost._views.model import answers
from waypost._views.model.answers import Contract, refuse_problem
from waypost._views.read import aliases, freshness
from waypost._views.read.freshness import Reading, Request
from waypost._views.tables import progress
from waypost._views.tables.entities import Entity

T = TypeVar("T")

READS = ("read", "read_many", "find")
ROUND_SECONDS = 1.0
"""The timeout of each try, for a read that waits with no timeout of its own."""

_ROUNDS = 5
_SLOWEST_BARRIER_SECONDS = 30
_MOST_ENTITIES = 10_000
_MOST_MATCHES = 100
_MATCHES = "\0matches"
"""The one field in the value of a search's premise: the keys that it found. No entity has a field of this name."""


async def perform(
    driver: Driver,
    name: str,
    arguments: Mapping[str, Any],
    work: Callable[[Driver], Awaitable[T]],
    reads: Callable[[T], list[Read]] = lambda _: [],
) -> Any:
    """Does `work`, as a recorded step if workflow code called it. `reads` extracts the premises from its result."""
    caller = current_place()
    if not isinstance(caller, Caller):
        result = await work(driver)
        if caller:
            premises.note(reads(result))
        return result
    execution = caller.execution

    async def prepare() -> Numbered:
        try:
            with inside_call(caller, name):
                result = await work(driver.firm())
        except StoreError as trouble:
            execution.stop(trouble)
            raise Sealed from None
        found = reads(result)

        def record(tx: Transaction, number: int) -> T:
            premises.record(tx, caller, "", number, found)
            return result

        return record

    return await prepared(driver, caller, name, arguments, prepare, writes=False)


async def waiting(driver: Driver, request: Request, read: Callable[[], Awaitable[T]]) -> T:
    """Retries a read until the view catches up, suspending the run if that takes long."""
    here = current_place()
    assert here is not None
    return await premises.patiently(driver, here.execution, lambda: _once(request, read))


async def _once(request: Request, read: Callable[[], Awaitable[T]]) -> T:
    try:
        return await read()
    except Lagging as lagging:
        why = str(lagging).replace(f" within {ROUND_SECONDS:g} seconds", "")

    def unavailable(tx: Transaction) -> Unavailable:
        """How to retry. A running maintainer gets more tries, and the longer the lag, the longer the pause."""
        state, app = progress.view(tx, request.name), progress.app_with(tx, "views", request.name)
        lag = max((tx.now - each.as_of for each in state.sources.values() if each.as_of), default=0) if state else 0
        is_maintained = app is None or progress.maintainer(tx, request.store, app)
        # A barrier takes about as long as its source lags, and a run that is suspended has to send a new one.
        rounds = max(_ROUNDS, int(3 * lag / ROUND_SECONDS)) if lag < _SLOWEST_BARRIER_SECONDS else _ROUNDS
        return Unavailable(
            f"t{why[1:]}", rounds=rounds if is_maintained else 2, retry_seconds=min(max(2, lag / 10), 60)
        )

    raise request.store.read(unavailable)


def _value(entity: Sequence[Any]) -> Any:
    """The entity's value as plain JSON, which needs none of the app's classes."""
    return _either(*entity[4:6])


def _matches(found: Iterable[str]) -> dict[str, Any]:
    return {_MATCHES: dict.fromkeys(found, True)}


def _either(plain: str | None, typed: str | None) -> Any:
    return plain and display.plain(rows.from_json(typed or plain))


@dataclass(eq=False)
class Premises:
    """One view, as a source of premises."""

    name: str
    request: Callable[[Contract | None], Request]
    """Makes a request that waits for all changes committed so far (a barrier read)."""
    codec: Codec
    words: Sequence[str] = ()
    volatile: Collection[str] = ()

    @property
    def source(self) -> str:
        return f"view {self.name}"

    def note_use(self) -> None:
        if here := current_place():
            premises.note_source(here.execution, self.source, self)

    def of_entity(self, key: str, value: Any, contract: Contract | None = None) -> Read:
        """The premise that this entity has this value. `key` is in its stored encoding."""
        query = {"key": key, "contract": _clauses(contract)}
        return Read(self.source, query, self._subject(key), self._tokens(key), [*self.words], value)

    def _subject(self, key: str) -> str:
        return ledger.digest_of(self.source, key)

    def _tokens(self, key: str) -> list[str]:
        parts = display.plain(to_tree(keys.value_of(key), self.codec.catalog, "key", Purpose.JSON))
        return [entity_names.token(part) or "" for part in (parts if isinstance(parts, list) else [parts])]

    def _aliases(self, entity: Sequence[Any]) -> list[Alias]:
        return aliases.of(Entity(*entity), self._tokens, self._subject)

    def of_reading(self, reading: Reading, contract: Contract | None, *, is_quiet: bool, was_met: bool) -> list[Read]:
        return [
            self.of_entity(entity[0], _value(entity), contract)._replace(
                is_quiet=is_quiet, was_met=was_met, aliases=() if is_quiet else self._aliases(entity)
            )
            for entity in reading[2]
        ]

    def same_keys(self, tx: Transaction, tokens: Collection[str]) -> set[str]:
        if not (tokens and (state := progress.view(tx, self.name)) and (state.aliased or state.key_collations)):
            return set()
        _, found = freshness.several(self.name, lambda *_: [*map(keys.of_value, tokens)]).stored(tx)
        return {part for entity in found for each in self._aliases(entity) if each.subject for part in each.parts}

    def of_search(self, where: dict[str, Any], entries: dict[str, str], after: str | None) -> Read:
        """The premise that a `find` has no match. `of_matches` completes it with what it found."""
        query, key = {"where": where, "entries": entries, "after": after}, entity_names.key_among(where)
        subject = ledger.digest_of(self.source, sorted(entries.values()), after)
        words = [*self.words, *entity_names.words(key[0] if key else "")]
        return Read(self.source, query, subject, [key[1]] if key else [], words, _matches([]))

    def of_matches(self, search: Read, reading: Reading, limit: int, *, is_quiet: bool) -> Read:
        """Completes the premise of a search with its matches.

        A search with matches is rechecked only if it filtered by a key and got every match, such as all refunds of one
        order. For a filter like `status="open"`, new matches arrive all the time and say nothing about the earlier
        ones.
        """
        found = [entity[0] for entity in reading[2]]
        is_by_key = any(map(entity_names.is_key_like, search.query["where"]))
        if found and not (is_by_key and len(found) < min(limit, _MOST_MATCHES + 1)):
            return search._replace(is_quiet=True, names_entity=False)
        return search._replace(value=_matches(found), is_quiet=is_quiet, names_entity=not found)

    async def again(self, driver: Driver, reads: Sequence[Read], barriers: dict[str, int]) -> list[Any]:
        """Reads the current values of these premises, behind a barrier."""
        found: dict[str, Any] = {}
        entities = sorted((read for read in reads if "key" in read.query), key=lambda read: str(read.query["contract"]))
        for clauses, group in itertools.groupby(entities, lambda read: read.query["contract"]):
            request, alike = replace(self.request(clauses and Contract(**clauses)), barriers=barriers), list(group)
            for first in range(0, len(alike), _MOST_ENTITIES):
                found |= await self._entities(driver, request, alike[first : first + _MOST_ENTITIES])
        for read in reads:
            if "entries" in read.query:
                look = freshness.matching(self.name, read.query["entries"], read.query["after"], _MOST_MATCHES + 1)
                reading = await self._read(driver, replace(self.request(None), barriers=barriers), look)
                matches = reading if isinstance(reading, Unreadable) else _matches(entity[0] for entity in reading[2])
                found[read.subject] = matches
        return [found[read.subject] for read in reads]

    async def _entities(self, driver: Driver, request: Request, reads: Sequence[Read]) -> dict[str, Any]:
        wanted = [read.query["key"] for read in reads]
        reading = await self._read(driver, request, freshness.several(self.name, lambda *_: wanted))
        if not isinstance(reading, Unreadable):
            return {
                read.subject: self._as_before(entity, read.value)
                for read, entity in zip(reads, reading[2], strict=True)
            }
        if len(reads) == 1:
            return {reads[0].subject: reading}
        half = len(reads) // 2  # bisect to find the entities that cannot be read
        return await self._entities(driver, request, reads[:half]) | await self._entities(driver, request, reads[half:])

    def _as_before(self, entity: Sequence[Any], before: Any) -> Any:
        """The entity's value, without the defaults of fields that its class has gained since it was read."""
        now, typed = _value(entity), entity[5]
        if typed and now != before:
            with contextlib.suppress(Undecodable):
                return added_fields.as_before(
                    self.codec.value_of(rows.from_json(typed)), now, before, self.codec.catalog
                )
        return now

    async def _read(self, driver: Driver, request: Request, look: freshness.Look) -> Reading | Unreadable:
        try:
            reading = await _once(request, lambda: request.read(driver, look, alone=False, check=bool))
            refuse_problem(self.name, reading, request.contract)
        except (EntityFailed, Unmet, UsageError) as refusal:
            return Unreadable(str(refusal).rstrip("."))
        return reading

    def differences(self, old: Any, new: Any, fields: Collection[str] | None = None) -> list[str]:
        if isinstance(old, dict) and _MATCHES in old:
            added = [key for key in new[_MATCHES] if key not in old[_MATCHES]]
            return [f"it now also finds {self.name}[{keys.value_of(key)!r:.60}]" for key in added[:3]]
        if fields and old is not None and new is not None:
            if unknown := [field for field in fields if not (rows.has(old, field) or rows.has(new, field))]:
                raise UsageError(
                    f"fields= names {unknown[0]}, which this entity of the view {self.name} does not have."
                )
            old, new = ({field: rows.field(value, field) for field in fields} for value in (old, new))
        elif self.volatile:
            old, new = rows.without(old, self.volatile), rows.without(new, self.volatile)
        return [text.replace("result", "value", 1) for text in self.codec.differences(old, new)]

    def shown(self, read: Read) -> str:
        if "key" in read.query:
            return f"{self.name}[{keys.value_of(read.query['key'])!r:.60}]"
        return f"{self.name}.find({read.query['where']!r:.200})"

    def opt_out(self, old: Any, new: Any) -> str:
        if not (isinstance(old, dict) and isinstance(new, dict)) or _MATCHES in old:
            return f"recheck=False on the read of {self.name}"
        changed = [name for name in old | new if name not in self.volatile and old.get(name, ...) != new.get(name, ...)]
        return f"volatile={[*self.volatile, *changed][:20]!r} on the view {self.name}"

    async def unchanged(
        self, driver: Driver, key: str, fields: Collection[str] | None, read: Callable[[], Awaitable[Reading]]
    ) -> None:
        """Raises Stale if the entity differs from what the run read. Changes by the run's own effects count too."""
        here, asked = current_place(), self.of_entity(key, None)
        assert isinstance(here, Inside)
        found, shown = await premises.earlier_reads(driver, here, asked), self.shown(asked)
        if not (earlier := [each for each in found if not each.read.was_met] or found):
            raise Stale(f"the run has not read {shown}, so there is nothing to compare with")
        now = _value((await read())[2][0])
        if stale := [(each, how) for each in earlier if (how := self.differences(each.read.value, now, fields))]:
            for each, _ in stale:
                each.notes |= {"found": now, "opt_out": f"other fields= in {self.name}.unchanged"}
            premises.tell_from_guard(here, [each for each, _ in stale])
            (first, how), *_ = stale
            raise Stale(f"{shown} has changed since call {first.call}: {'; '.join(how)}", how, first.call)
        if here.effect:
            here.effect.narrow(earlier[-1].read._replace(value=now))


def _clauses(contract: Contract | None) -> dict[str, Any] | None:
    """The contract's clauses other than `max_lag`. They must hold again when the run acts."""
    given = asdict(contract).items() if contract else ()
    clauses = {name: value for name, value in given if name != "max_lag" and value is not None and value is not False}
    return clauses or None


class Views:
    """Finds a view by name, for premises that were read by calls which this replay has skipped."""

    def __init__(self, undeclared: Callable[[Execution, str], Premises]) -> None:
        self._undeclared = undeclared

    def source(self, execution: Execution, name: str) -> Premises:
        own, store = execution.home, execution.store.address
        for home in [own, *loaded_apps()]:
            view = home.views.get(name)
            if isinstance(view, Premises) and (home is own or home.whereabouts() == store):
                return view
        return self._undeclared(execution, name)

    def reads_in(self, execution: Execution, call: Call) -> list[Read]:
        if call.kind is not Kind.STEP or call.state is not State.DONE:
            return []
        found: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(Undecodable, LookupError, TypeError):  # a user's step may be named like a read
            if call.args:
                found = blobs.unpack(call.args).get("seen", {})
            elif call.name.rpartition(".")[2] in READS:
                entities = execution.home.codec.load(call.outcome or b"")[2]
                found = {call.name: {entity[0]: entity[4:6] for entity in entities}}
        return [
            view.of_entity(key, _either(*forms))._replace(was_met=name.endswith(".find"))
            for name, entities in found.items()
            for view in [self.source(execution, name.rpartition(".")[0])]
            for key, forms in entities.items()
        ]


def as_json(name: str, recorded: Any) -> Any:
    """The recorded result of a view's read, as a Client would have given it. None for that of any other step."""
    view, _, action = name.rpartition(".")
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # a user's step may have such a name
        if view and action in READS:
            found = [each.to_json() for each in answers.seen_in(recorded, display.shown)]
            return found[0] if action == "read" else found
    return None
