"""What an app declares about views: its sources, and the tree of joins under each view."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from waypost._errors import UsageError
from waypost._runtime.signatures import is_async
from waypost._values.secrets import mask_urls
from waypost._views import fingerprints
from waypost._views.sources import urls
from waypost._views.sources.protocol import Source


def check_name(name: object, what: str) -> str:
    """These become part of names in SQL, the source's too."""
    if not isinstance(name, str) or not re.fullmatch("[a-z_][a-z0-9_]{0,39}", name):
        raise UsageError(f"The name of {what} is 1 to 40 of a-z, 0-9 and _, with no digit first; got {name!r:.60}.")
    return name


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
        """The database, without the user and the options."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self._place)

    @property
    def _place(self) -> str:
        return mask_urls(self._given) if isinstance(self._given, str) else type(self._given).__qualname__


@dataclass(frozen=True)
class TableOf:
    system: System
    name: str

    def __str__(self) -> str:
        return f"{self.system.name}.{self.name}"


@dataclass(frozen=True)
class Join:
    """A table under a view's root, from `one` or `many`."""

    _table: TableOf
    _on: Mapping[str, str]
    _is_many: bool
    _joins: "Mapping[str, Join]"

    def _walk(self) -> "Iterator[Join]":
        yield self
        for join in self._joins.values():
            yield from join._walk()

    def _outline(self) -> list[Any]:
        below = {name: join._outline() for name, join in self._joins.items()}
        return [self._table.system.name, self._table.name, dict(self._on), self._is_many, below]


def check_table(table: object) -> TableOf:
    if not isinstance(table, TableOf):
        raise UsageError(f"A view and a join start with a source's table, such as shop['orders'], not {table!r:.60}.")
    return table


def _join(table: TableOf, on: Mapping[str, str], is_many: bool, joins: Mapping[str, Join]) -> Join:
    for name, join in joins.items():
        if not isinstance(join, Join):
            raise UsageError(f"{name}= must be a waypost.one(...) or a waypost.many(...), not {join!r:.60}.")
    return Join(check_table(table), dict(on), is_many, dict(joins))


def _on(on: object) -> Mapping[str, str]:
    if not (isinstance(on, Mapping) and on and all(isinstance(name, str) for pair in on.items() for name in pair)):
        raise UsageError(
            f"on= maps the joined table's columns to its parent's, such as {{'order_id': 'id'}}; got {on!r:.60}."
        )
    return on


def one(table: TableOf, /, *, on: Mapping[str, str], **joins: Join) -> Join:
    """Joins the row that matches, or None. `on` maps its columns to its parent's. It gains `joins` by name."""
    return _join(table, _on(on), False, joins)


def many(table: TableOf, /, *, on: Mapping[str, str], **joins: Join) -> Join:
    """As `one`, for a list of all the rows that match, in the order of their keys."""
    return _join(table, _on(on), True, joins)


class ViewDefinition:
    def __init__(
        self,
        function: Callable[..., Any],
        table: TableOf,
        joins: Mapping[str, Join],
        name: str | None,
        index: Collection[str],
        version: str,
    ) -> None:
        self.root = _join(table, {}, False, joins)
        if not callable(function) or is_async(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"A view is a plain `def` of its rows, which waits for nothing; got {function!r:.60}.")
        self.name = check_name(getattr(function, "__name__", None) if name is None else name, "a view (see name=)")
        try:
            inspect.signature(function).bind(None, **dict.fromkeys(joins))
        except TypeError:
            wanted = ", ".join(["row", *joins])
            raise UsageError(
                f"The view {self.name} must take its root row and then its joins by name: ({wanted})."
            ) from None
        self.function = function
        self.index = _names(index, "index=")
        self._version = str(version)

    def fingerprint(self) -> str:
        return fingerprints.of(self.function, [self.root._outline(), sorted(self.index), self._version])


@dataclass
class Declared:
    """All of one app's."""

    systems: dict[str, System] = field(default_factory=dict)
    views: dict[str, ViewDefinition] = field(default_factory=dict)

    def add_view(self, view: ViewDefinition) -> None:
        for join in view.root._walk():
            if self.systems.get(join._table.system.name) is not join._table.system:
                raise UsageError(
                    f"The view {view.name} uses {join._table}, which is not of a source that its app has now."
                )
        earlier = self.views.get(view.name)
        if earlier and getattr(earlier.function, "__qualname__", 0) != getattr(view.function, "__qualname__", 1):
            raise UsageError(f"The app already has a view named {view.name}; give one of them name=.")
        self.views[view.name] = view

    def add_system(self, system: System) -> System:
        earlier = self.systems.setdefault(system.name, system)
        if (earlier._given, earlier._excluded) != (system._given, system._excluded):
            raise UsageError(f"The app already has another source named {system.name}.")
        return earlier

    def tables(self) -> dict[str, list[str]]:
        """Those that the views use, by source."""
        used = {join._table for view in self.views.values() for join in view.root._walk()}
        names = sorted({table.system.name for table in used})
        return {name: sorted(table.name for table in used if table.system.name == name) for name in names}
