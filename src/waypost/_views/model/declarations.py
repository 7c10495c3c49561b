"""What an app declares about views: its sources, and each view's joins, picks and rules of completeness.

Nothing here connects to a source. `plans` checks these declarations against the real tables.
"""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from waypost._errors import UsageError
from waypost._policy.durations import Duration, seconds
from waypost._runtime.extension import WorkflowDefinition, is_async
from waypost._values import annotations
from waypost._views.model import clocks, fingerprints
from waypost._views.model.answers import Candidate
from waypost._views.model.outside_reads import OutsideReads
from waypost._views.sources import urls
from waypost._views.sources.protocol import Source

if TYPE_CHECKING:
    from waypost._views.identity.model import Model

_WAYS = ("priority", "latest", "review")


def check_name(name: object, what: str) -> str:
    """Validates a name that will be used in SQL identifiers, both in the store and in the source."""
    if not isinstance(name, str) or not re.fullmatch("[a-z_][a-z0-9_]{0,39}", name):
        raise UsageError(
            f"The name of {what} must be 1 to 40 of a-z, 0-9 and _, with no digit first; got {name!r:.60}."
        )
    return name


def check_function(function: object, what: str) -> Callable[..., Any]:
    if not callable(function) or is_async(function) or inspect.isgeneratorfunction(function):
        raise UsageError(f"{what} is a plain `def`, not async and not a generator; got {function!r:.60}.")
    return function


def _names(names: object, what: str) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) and n for n in names):
        raise UsageError(f"{what} is a list of names, not {names!r:.60}.")
    return tuple(names)


class System:
    """A system of record, from `App.source`. `system["name"]` is one of its tables."""

    def __init__(self, name: str, source: str | Source, exclude: Mapping[str, Collection[str]] | None) -> None:
        self.name = check_name(name, "a source")
        if not isinstance(exclude, Mapping | None):
            raise UsageError(f"exclude= is a mapping of tables to their columns, not {exclude!r:.60}.")
        self._excluded = {table: _names(names, f"exclude= for {table}") for table, names in (exclude or {}).items()}
        self._given = source if isinstance(source, Source) else urls.check(source, name)

    def __repr__(self) -> str:
        return f"<System {self.name!r}>"

    def __getitem__(self, table: str) -> "TableOf":
        if not isinstance(table, str) or not table or not table.isprintable():
            raise UsageError(f"A table of {self.name} is named by printable text, not {table!r:.60}.")
        return TableOf(self, table)

    def _open(self) -> Source:
        return self._given if isinstance(self._given, Source) else urls.source_at(self._given)

    @property
    def _home(self) -> str:
        """Identifies the database: its URL without the user and the options."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self._place)

    @property
    def _place(self) -> str:
        """Identifies where the rows come from. A change to it forces a new snapshot."""
        return urls.place(self._given) if isinstance(self._given, str) else type(self._given).__qualname__


@dataclass(frozen=True)
class TableOf:
    """A table of a source, as returned by `system["name"]`."""

    system: System
    name: str

    def __str__(self) -> str:
        return f"{self.system.name}.{self.name}"


class IdentityLike(Protocol):
    """What this module needs of an `IdentityDefinition`, which cannot be imported because it imports this module."""

    name: str
    model_path: str | None

    @property
    def tables(self) -> Collection[TableOf]: ...

    def used(self) -> list[TableOf]: ...

    def load_model(self) -> "Model | None": ...

    def fingerprint(self, model: "Model | None") -> str: ...


class Resolver:
    """An identity, from `App.identity`, which decides which rows are the same person or thing.

    A view can join `on=` it, or use it as its root in place of a table.
    """

    def __init__(self, definition: IdentityLike) -> None:
        self.name = definition.name
        self._definition = definition

    def __repr__(self) -> str:
        return f"<Resolver {self.name!r}>"

    def __str__(self) -> str:
        return f"@{self.name}"

    @functools.cached_property
    def _code(self) -> str:
        """The identity's fingerprint without the contents of the model's file, which a reader may not have."""
        return f"{self._definition.fingerprint(None)}{'+' * bool(self._definition.model_path)}"


@dataclass(frozen=True)
class Join:
    """A table that is joined to a view's root or to another join, as returned by `one` or `many`."""

    _table: TableOf | Resolver
    _on: Mapping[str, str] | Resolver
    _is_many: bool
    _joins: "Mapping[str, Join]"

    def _walk(self) -> "Iterator[Join]":
        yield self
        for join in self._joins.values():
            yield from join._walk()

    def _outline(self) -> list[Any]:
        below = {name: join._outline() for name, join in self._joins.items()}
        return [str(self._table), str(self._on), self._is_many, below]


@dataclass(frozen=True)
class Pick:
    """A field whose value is chosen among several columns, as returned by `pick`."""

    _columns: tuple[str, ...]
    _by: str | Callable[..., Any]
    _at: Mapping[str, str]
    _compare: str | Callable[[Any], Any] | None
    _region: str | None


def check_table(table: object) -> TableOf:
    if not isinstance(table, TableOf):
        raise UsageError(f"A view and a join start with a source's table, such as shop['orders'], not {table!r:.60}.")
    return table


def _join(table: TableOf | Resolver, on: Mapping[str, str] | Resolver, is_many: bool, joins: Mapping[str, Any]) -> Join:
    for name, join in joins.items():
        if not isinstance(join, Join):
            raise UsageError(f"{name}= must be a waypost.one(...) or a waypost.many(...), not {join!r:.60}.")
        if isinstance(table, Resolver) and join._on is not table:
            raise UsageError(f"{name}= is joined to the identity {table.name}, so its on= must be that identity.")
        for side in (table, join._table) if isinstance(join._on, Resolver) else ():
            if isinstance(join._on, Resolver) and side is not join._on and side not in join._on._definition.tables:
                raise UsageError(f"{name}= joins on the identity {join._on.name}, which does not have {side}.")
    return Join(table, on, is_many, dict(joins))


def _on(on: object) -> Mapping[str, str] | Resolver:
    if isinstance(on, Resolver):
        return on
    if not (isinstance(on, Mapping) and on and all(isinstance(name, str) for pair in on.items() for name in pair)):
        raise UsageError(
            f"on= maps the joined table's columns to its parent's, such as {{'order_id': 'id'}}; got {on!r:.60}."
        )
    return dict(on)


def one(table: TableOf, /, *, on: Mapping[str, str] | Resolver, **joins: Join) -> Join:
    """Joins the one row of `table` that matches, or None if no row does.

    `on` maps columns of `table` to columns of the parent row, as in `{"id": "customer_id"}`. It can also be an
    identity, and then a row matches if it is in the same entity as the parent. Each of `joins` is added to the row
    under its name.
    """
    return _join(check_table(table), _on(on), False, joins)


def many(table: TableOf, /, *, on: Mapping[str, str] | Resolver, **joins: Join) -> Join:
    """Like `one`, but joins a list of all the matching rows, ordered by key."""
    return _join(check_table(table), _on(on), True, joins)


class Code(NamedTuple):
    fingerprint: str
    names_a_clock: bool
    outside_reads: OutsideReads


class ViewDefinition:
    """A view as declared: its function, its root table with the joins under it, and its picks and rules."""

    def __init__(
        self,
        function: Callable[..., Any],
        table: TableOf | Resolver,
        given: Mapping[str, Join | Pick],
        name: str | None,
        index: Collection[str],
        version: str,
        volatile: Collection[str] = (),
    ) -> None:
        self.picks = {name: each for name, each in given.items() if isinstance(each, Pick)}
        self.root = _join(table, {}, False, {name: each for name, each in given.items() if name not in self.picks})
        if not callable(function) or is_async(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"A view is a plain `def`, not async and not a generator; got {function!r:.60}.")
        self.name = check_name(getattr(function, "__name__", None) if name is None else name, "a view (see name=)")
        try:
            annotations.signature(function).bind(None, **dict.fromkeys(given))
        except TypeError:
            wanted = ", ".join(["row", *given])
            raise UsageError(
                f"The view {self.name} must take its root row and then its joins by name: ({wanted})."
            ) from None
        self.function = function
        self.index = _names(index, "index=")
        self.volatile = _names(volatile, "volatile=")
        self.rules: dict[str, Expectation] = {}
        self.version = str(version)
        for column in (column for pick in self.picks.values() for column in pick._columns):
            self.locate(column)

    @property
    def asks(self) -> bool:
        """Whether the view can open reviews for a person."""
        return bool(self.picks or self.rules)

    def locate(self, path: str) -> tuple[tuple[str, ...], TableOf, str]:
        """Resolves a pick's path, such as `account.mail`, to the names of its joins, its table and its column."""
        join, names, column = self.root, list[str](), path
        while (first := column.partition(".")[0]) in join._joins:
            join, names, column = join._joins[first], [*names, first], column.partition(".")[2]
        if not column or isinstance(join._table, Resolver):
            raise UsageError(f"The view {self.name} picks from {path}, which is not a column of any of its rows.")
        return tuple(names), join._table, column

    def resolvers(self) -> set[Resolver]:
        return {each for join in self.root._walk() for each in (join._table, join._on) if isinstance(each, Resolver)}

    def tables(self) -> set[TableOf]:
        return {join._table for join in self.root._walk() if isinstance(join._table, TableOf)}

    def used(self) -> set[TableOf]:
        """Returns the view's own tables and the tables of its identities."""
        return self.tables().union(*(resolver._definition.used() for resolver in self.resolvers()))

    def add_rule(self, rule: "Expectation") -> None:
        earlier = self.rules.get(rule.name)
        if rule.name in self.picks or (earlier and earlier.holds.__qualname__ != rule.holds.__qualname__):
            raise UsageError(f"The view {self.name} already has a rule or a pick named {rule.name}; see name=.")
        self.rules[rule.name] = rule
        vars(self).pop("code", None)

    @functools.cached_property
    def code(self) -> Code:
        """The view's fingerprint. Read it before the function first runs, which may fill a cache that it covers."""
        picks = {name: vars(pick) for name, pick in self.picks.items()}
        rules = {name: [rule.holds, rule.within_seconds, rule.since] for name, rule in self.rules.items()}
        more = [self.root._outline(), sorted(self.index), self.version, picks, rules]
        function = self.function
        return Code(fingerprints.of(function, more), clocks.are_named(function, more), OutsideReads(function, more))


class Edition(NamedTuple):
    """The version of the code that one maintainer runs.

    Each mapping is keyed by subject, which is a view's name or `@` followed by an identity's name.
    """

    fingerprints: Mapping[str, str]
    models: "Mapping[str, Model | None]"
    codes: Mapping[str, str]
    """Each identity's fingerprint without its model's file, which is the one that readers can compute."""


@dataclass
class Declared:
    """All the sources, identities and views of one app."""

    systems: dict[str, System] = field(default_factory=dict)
    identities: dict[str, Resolver] = field(default_factory=dict)
    views: dict[str, ViewDefinition] = field(default_factory=dict)

    def _check_own(self, tables: Collection[TableOf], user: str) -> None:
        for table in tables:
            if self.systems.get(table.system.name) is not table.system:
                raise UsageError(f"{user} uses {table}, which is not of a source that its app has now.")

    def add_view(self, view: ViewDefinition) -> None:
        self._check_own(view.tables(), f"The view {view.name}")
        for resolver in view.resolvers():
            if self.identities.get(resolver.name) is not resolver:
                raise UsageError(f"The view {view.name} uses the identity {resolver.name} of another app.")
        earlier = self.views.get(view.name)
        if earlier and getattr(earlier.function, "__qualname__", 0) != getattr(view.function, "__qualname__", 1):
            raise UsageError(f"The app already has a view named {view.name}; give one of them name=.")
        self.views[view.name] = view

    def add_identity(self, definition: IdentityLike) -> Resolver:
        self._check_own(definition.used(), f"The identity {definition.name}")
        earlier = self.identities.setdefault(definition.name, Resolver(definition))
        if earlier._definition is not definition:
            old, new = ((each.fingerprint(None), each.model_path) for each in (earlier._definition, definition))
            if old != new:
                raise UsageError(f"The app already has another identity named {definition.name}.")
        return earlier

    def add_system(self, system: System) -> System:
        earlier = self.systems.setdefault(system.name, system)
        if (earlier._given, earlier._excluded) != (system._given, system._excluded):
            raise UsageError(f"The app already has another source named {system.name}.")
        return earlier

    def tables(self) -> dict[str, list[str]]:
        """Returns the names of the tables that the views and identities use, by source."""
        used = {table for view in self.views.values() for table in view.tables()}
        used.update(table for resolver in self.identities.values() for table in resolver._definition.used())
        names = sorted({table.system.name for table in used})
        return {name: sorted(table.name for table in used if table.system.name == name) for name in names}

    def edition(self) -> Edition:
        """Loads the models' files and computes every fingerprint again."""
        for view in self.views.values():
            vars(view).pop("code", None)
        for resolver in self.identities.values():
            vars(resolver).pop("_code", None)
        resolvers = {str(resolver): resolver._definition for resolver in self.identities.values()}
        models = {subject: definition.load_model() for subject, definition in resolvers.items()}
        found = {subject: definition.fingerprint(models[subject]) for subject, definition in resolvers.items()}
        codes = {str(resolver): resolver._code for resolver in self.identities.values()}
        return Edition(found | {name: view.code.fingerprint for name, view in self.views.items()}, models, codes)


def pick(
    *columns: str,
    by: Literal["priority", "latest", "review"] | Callable[[Sequence[Candidate]], Candidate | None] = "priority",
    at: str | Mapping[str, str] | None = None,
    compare: str | Callable[[Any], Any] | None = None,
    region: str | None = None,
) -> Pick:
    """Chooses one value among several columns, ignoring nulls.

    Name a column of the root row directly, and a column of a joined row as `join.column`.

    When the values differ, `by` decides: "priority" takes the first column, "latest" the value that changed last,
    and "review" asks a person. It can also be a function that returns one of the candidates. If there is no single
    winner, the view's function receives None and the conflict waits for a person.

    `at` names the column that holds the time of a row's last change, either one name for all the columns or a
    mapping with a name for each. `compare` is a kind of field, such as "email", or a function. Two values count as
    equal if it normalises them to the same thing.
    """
    if not columns or not all(isinstance(column, str) and column for column in columns):
        raise UsageError(f"pick takes the names of columns, such as 'email', 'account.mail'; got {columns!r:.80}.")
    if callable(by):
        check_function(by, "by=")
    elif by not in _WAYS:
        raise UsageError(f"by= is {', '.join(_WAYS)} or a function of the candidates, not {by!r:.60}.")
    times = dict.fromkeys(columns, at) if isinstance(at, str) else at or {}
    if not isinstance(times, Mapping) or not all(key in columns and isinstance(to, str) for key, to in times.items()):
        raise UsageError(f"at= is a column, or maps each picked column to one; got {at!r:.80}.")
    if callable(compare):
        check_function(compare, "compare=")
    elif compare is not None:
        from waypost._views.identity.normal_forms import KINDS, check_region  # slow to import

        if compare not in KINDS:
            raise UsageError(f"compare= is a function or one of {', '.join(KINDS)}, not {compare!r:.60}.")
        check_region(region)
    return Pick(tuple(dict.fromkeys(columns)), by, dict(times), compare, region)


@dataclass(frozen=True)
class Expectation:
    """A rule of completeness, which each entity must satisfy within a given time."""

    name: str
    holds: Callable[[Any], object]
    within_seconds: float
    since: Callable[[Any], Any] | None
    repair: WorkflowDefinition | None


def expectation(
    holds: Callable[[Any], object], name: str | None, within: Duration, since: object, repair: object
) -> Expectation:
    """Validates the arguments of a rule of completeness."""
    check_function(holds, "A rule")
    workflow = getattr(repair, "_waypost", None)
    if repair is not None:
        if not isinstance(workflow, WorkflowDefinition):
            raise UsageError(f"repair= is a workflow, not {repair!r:.60}.")
        try:
            workflow.signature.bind((None,), {})
        except (TypeError, UsageError):
            raise UsageError(f"The workflow {workflow.name} must take the entity's key alone, to repair it.") from None
    return Expectation(
        check_name(getattr(holds, "__name__", None) if name is None else name, "a rule (see name=)"),
        holds,
        seconds(within, "within=", zero=True),
        None if since is None else check_function(since, "since="),
        workflow,
    )


def time_of(value: object) -> float:
    """Converts a time from a row to seconds since 1970, which a number already is. A time with no zone is UTC."""
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        if not abs(float(value)) < 250_000_000_000:
            raise ValueError(f"{value} is too large for seconds since 1970")
        value = datetime.fromtimestamp(float(value), UTC)
    if not isinstance(value, date):
        raise TypeError(f"{value!r:.60} is not a time")
    moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
