"""What a view answers with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from waypost._journal.documents import timestamp
from waypost._values import display
from waypost._values.blobs import Tree
from waypost._views import keys, rows


@dataclass(frozen=True)
class Freshness:
    """How far a view has come in one source."""

    __module__ = "waypost"  # the name under which it is stored

    as_of: datetime | None
    """All that the source had committed before this time is in the view."""
    lag: float | None
    """The seconds from then to the read."""
    position: str | None
    complete: bool
    """False while a new snapshot is owed, so that the view is known to be out of date."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"as_of": self.as_of and timestamp(self.as_of.timestamp())}


@dataclass(frozen=True)
class Origin:
    """A row behind an entity, and the position in its source's log at which it was last written or copied."""

    __module__ = "waypost"

    source: str
    table: str
    key: Any
    position: str


@dataclass(frozen=True)
class Seen:
    """An entity as it was read. `value` is None if there is no such entity."""

    __module__ = "waypost"

    key: Any
    value: Any
    version: int
    """It rises when the value changes."""
    freshness: dict[str, Freshness]
    provenance: list[Origin]
    conflicts: dict[str, Any] = field(default_factory=dict)
    identity: Any = None

    def to_json(self) -> dict[str, Any]:
        """For one from a Client, whose value is plain JSON."""
        return vars(self) | {
            "key": plain_key(self.key),
            "freshness": {source: each.to_json() for source, each in self.freshness.items()},
            "provenance": [vars(origin) | {"key": plain_key(origin.key)} for origin in self.provenance],
        }


@dataclass(frozen=True)
class Update:
    """The latest state of an entity that has changed. With neither a value nor an error, it has gone."""

    __module__ = "waypost"

    key: Any
    value: Any
    version: int
    error: str | None


@dataclass(frozen=True)
class Feed:
    __module__ = "waypost"

    updates: list[Update]
    cursor: str
    """Where the next call goes on."""


def plain_key(key: Any) -> Any:
    return display.plain(rows.tree_of(key))


def freshness_of(as_of: float | None, position: str | None, complete: bool, now: float) -> Freshness:
    if as_of is None:
        return Freshness(None, None, position, complete)
    return Freshness(datetime.fromtimestamp(as_of, UTC), max(0.0, now - as_of), position, complete)


def value_in(entity: Sequence[Any], decode: Callable[[Tree], Any]) -> Any:
    _, _, error, _, plain, typed = entity
    return None if error else decode(rows.from_json(typed)) if typed else plain and rows.from_json(plain)


def seen_in(reading: Sequence[Any], decode: Callable[[Tree], Any]) -> list[Seen]:
    now, sources, found = reading
    freshness = {
        name: freshness_of(as_of, position, complete, now) for name, (as_of, position, complete) in sources.items()
    }
    return [
        Seen(keys.value_of(entity[0]), value_in(entity, decode), entity[1], freshness, _origins(entity[3]))
        for entity in found
    ]


def _origins(provenance: str | None) -> list[Origin]:
    return [
        Origin(source, table, keys.value_of(key), position)
        for source, table, found in (rows.from_json(provenance) if provenance else ())
        for key, position in found.items()
    ]
