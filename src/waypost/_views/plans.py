"""The declared views, checked against their sources' tables and made ready to compute."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from waypost._errors import SourceError
from waypost._views.definitions import Declared, Join, System, TableOf, ViewDefinition
from waypost._views.sources.protocol import Kind, Source, Table

Tables: TypeAlias = Mapping[str, Table]


def describe(system: System, source: Source, names: list[str]) -> dict[str, Table]:
    """Without the excluded columns. One that is not there is refused, as it may have been misspelt or renamed."""
    try:
        whole = source.describe(sorted({*names, *system._excluded}))
    except SourceError as error:
        raise SourceError(f"The source {system.name} cannot be captured. {error}") from None
    tables = dict(whole)
    for name, excluded in system._excluded.items():
        table = whole[name]
        for other in names:
            is_alike = (
                other.rpartition(".")[2].casefold() == name.rpartition(".")[2].casefold() and whole[other] == table
            )
            if is_alike and table.columns is not None and {*excluded} - {*system._excluded.get(other, ())}:
                raise SourceError(f"exclude= names {system[name]}, which the views call {other}; spell it as they do.")
        for column in excluded:
            _kind(system[name], table, column, "exclude=")
            if column in table.key:
                raise SourceError(f"exclude= names {column}, which is in the key of {system[name]}.")
        if table.columns is not None:
            tables[name] = replace(table, columns={c: kind for c, kind in table.columns.items() if c not in excluded})
    return {name: tables[name] for name in names}


def specification(system: System, tables: Tables) -> str:
    """A digest of all that its mirrors depend on."""
    parts = [system._place, {name: [vars(table), system._excluded.get(name)] for name, table in tables.items()}]
    return blake2b(json.dumps(parts, sort_keys=True, default=dict).encode(), digest_size=12).hexdigest()


def _kind(name: TableOf, table: Table, column: str, user: str) -> Kind:
    if table.columns is None:
        return "any"
    if column in table.columns:
        return table.columns[column]
    if table.columns.get(column.partition(".")[0]) in ("other", "any"):  # a path into JSON
        return "any"
    close = difflib.get_close_matches(column, table.columns, n=1)
    hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(table.columns)}."
    raise SourceError(f"{user} names the column {column}, which {name} does not have; {hint}")


@dataclass(eq=False)
class Mirror:
    source: str
    table: str
    key: tuple[str, ...]
    links: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The other columns that it is looked up by, under the name of each one's index."""
    joined: set[str] = field(default_factory=set)
    """The columns that its joins need."""

    @property
    def name(self) -> str:
        return json.dumps([self.table])


class Lookup(NamedTuple):
    """Finds rows of `mirror` by the columns `given` of a row from the other side of a join."""

    mirror: Mirror
    given: tuple[str, ...]
    link: str | None
    """None where they are its key."""


def _lookup(mirror: Mirror, on: Mapping[str, str]) -> Lookup:
    mirror.joined |= {*on, *(column.partition(".")[0] for column in on)}
    if set(on) == set(mirror.key):
        return Lookup(mirror, tuple(on[column] for column in mirror.key), None)
    columns = tuple(sorted(on))
    mirror.links[link := json.dumps([mirror.table, *columns])] = columns
    return Lookup(mirror, tuple(on[column] for column in columns), link)


@dataclass(eq=False)
class Edge:
    name: str
    is_many: bool
    down: Lookup
    up: Lookup
    below: "list[Edge]"


@dataclass(eq=False)
class ViewPlan:
    definition: ViewDefinition
    root: Mirror
    edges: list[Edge]
    key_kinds: list[Kind]

    def mirrors(self) -> set[Mirror]:
        return {self.root, *(edge.down.mirror for edge in _all(self.edges))}

    @property
    def sources(self) -> list[str]:
        return sorted({mirror.source for mirror in self.mirrors()})


def _all(edges: Iterable[Edge]) -> Iterator[Edge]:
    for edge in edges:
        yield edge
        yield from _all(edge.below)


class Plan:
    def __init__(self, declared: Declared, described: Mapping[str, Tables]) -> None:
        self.declared = declared
        self.described = described
        self.mirrors = {
            source: {name: Mirror(source, name, table.key) for name, table in tables.items()}
            for source, tables in described.items()
        }
        self.views = [self._view(view) for view in declared.views.values()]

    def _mirror(self, table: TableOf) -> Mirror:
        return self.mirrors[table.system.name][table.name]

    def _kind(self, table: TableOf, column: str, view: ViewDefinition) -> Kind:
        if any(f"{column}.".startswith(f"{name}.") for name in table.system._excluded.get(table.name, ())):
            raise SourceError(f"The view {view.name} joins on {table}.{column}, which is excluded.")
        return _kind(table, self.described[table.system.name][table.name], column, f"The view {view.name}")

    def _view(self, view: ViewDefinition) -> ViewPlan:
        root = self._mirror(view.root._table)
        kinds = [self._kind(view.root._table, column, view) for column in root.key]
        return ViewPlan(view, root, self._edges(view.root), kinds)

    def _edges(self, parent: Join) -> list[Edge]:
        edges = []
        for name, join in parent._joins.items():
            down = _lookup(self._mirror(join._table), join._on)
            up = _lookup(self._mirror(parent._table), {theirs: own for own, theirs in join._on.items()})
            edges.append(Edge(name, join._is_many, down, up, self._edges(join)))
        return edges

    def check(self, source: str) -> None:
        """Raises SourceError for a join on this source that cannot work."""
        for view in self.declared.views.values():
            for parent, join in [(above, below) for above in view.root._walk() for below in above._joins.values()]:
                if source in (parent._table.system.name, join._table.system.name):
                    for own, theirs in join._on.items():
                        self._check_pair(view, source, (join._table, own), (parent._table, theirs))

    def _check_pair(self, view: ViewDefinition, source: str, *sides: tuple[TableOf, str]) -> None:
        kinds = []
        for table, column in sides:
            try:
                kinds.append(self._kind(table, column, view))
            except SourceError:
                if table.system.name == source:  # else it is the other source that has to wait
                    raise
                kinds.append("any")
        if kinds[0] != kinds[1] and "any" not in kinds:
            named = [f"{table}.{column} ({kind})" for (table, column), kind in zip(sides, kinds, strict=True)]
            raise SourceError(f"The view {view.name} joins {named[0]} to {named[1]}, which can never be equal.")
