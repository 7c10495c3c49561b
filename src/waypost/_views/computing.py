"""Recomputes entities: gathers their rows a level at a time, calls the view's function, and stores what is new."""

import json
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from waypost._store.transaction import Transaction
from waypost._values import display
from waypost._values.blobs import Tree
from waypost._values.codec import Codec
from waypost._values.encoding import to_tree
from waypost._views import entities, indexing, keys, registry, rows
from waypost._views.entities import Entity
from waypost._views.mirroring import Mirrors, TooMany
from waypost._views.plans import Edge, Mirror, ViewPlan
from waypost._views.sources.protocol import Row

MOST_ROWS = 100_000
MOST_BYTES = 16 * 2**20

_UNFIT = re.compile(r"(\\\\)|\\u0000|[\ud800-\udfff]")
_GROUP = 512
_MOST_GATHERED_BYTES = 4 * MOST_BYTES


class _Draft:
    """An entity's rows."""

    __slots__ = ("behind", "joins", "problem", "row")

    def __init__(self, row: Row) -> None:
        self.row = row
        self.joins: dict[str, Any] = {}
        self.behind: dict[Mirror, dict[str, str]] = {}
        """The position of each, by key."""
        self.problem: str | None = None


class _Gathering:
    def __init__(self, found: Mirrors, room_bytes: int) -> None:
        self._mirrors = found
        self._room_rows, self._room_bytes = MOST_ROWS, room_bytes

    def _stored(self, mirror: Mirror, wanted: Sequence[str]) -> dict[str, tuple[str, bytes]]:
        stored, room_bytes = {}, self._room_bytes
        for key, position, packed in self._mirrors.rows_at(mirror, wanted):
            stored[key] = position, packed
            if (room_bytes := room_bytes - len(packed)) < 0:
                raise TooMany
        return stored

    def drafts(self, view: ViewPlan, wanted: Sequence[str]) -> dict[str, _Draft]:
        drafts = {}
        for key, (position, packed) in self._stored(view.root, wanted).items():
            drafts[key] = draft = _Draft(rows.unpack(packed))
            draft.behind[view.root] = {key: position}
            self._room_bytes -= len(packed)
        self._join(view.edges, [(draft, draft.row, draft.joins) for draft in drafts.values()])
        return drafts

    def _join(self, edges: Sequence[Edge], parents: list[tuple[_Draft, Row, dict[str, Any]]]) -> None:
        """Each parent comes with where its joins go. Below the root that is the row, whose columns they may hide."""
        all_values = [[keys.of_row(row, edge.down.given) for _, row, _ in parents] for edge in edges]
        for edge, values in zip(edges, all_values, strict=True):
            mirror, children = edge.down.mirror, []
            linked = self._mirrors.keys_by(edge.down, set(filter(None, values)), self._room_rows)
            stored = self._stored(mirror, [key for found in linked.values() for key in found])
            for (draft, _, joins), value in zip(parents, values, strict=True):
                matches = [
                    self._row(draft, mirror, key, *stored[key]) for key in linked.get(value or "", ()) if key in stored
                ]
                if len(matches) > 1:
                    _sort(matches, mirror.key)
                    if not edge.is_many:
                        draft.problem = (
                            f"{edge.name} is joined with one(), and {len(matches)} rows of {mirror.table} match"
                        )
                joins[edge.name] = matches if edge.is_many else matches[0] if matches else None
                if edge.below:
                    children += [(draft, row, row) for row in matches]
            if children:
                self._join(edge.below, children)

    def _row(self, draft: _Draft, mirror: Mirror, key: str, position: str, packed: bytes) -> Row:
        """A copy of its own for each use, as a function may change it."""
        self._room_rows, self._room_bytes = self._room_rows - 1, self._room_bytes - len(packed)
        if self._room_rows < 0 or self._room_bytes < 0:
            raise TooMany
        draft.behind.setdefault(mirror, {})[key] = position
        return rows.unpack(packed)


def _sort(matches: list[Row], key: Sequence[str]) -> None:
    try:
        matches.sort(key=itemgetter(*key))
    except (TypeError, ArithmeticError):  # keys of several types
        matches.sort(key=lambda row: keys.of_row(row, key) or "")


def _for_sql(tree: Tree) -> str:
    """Plain JSON without what PostgreSQL's operators refuse: U+0000, and half a surrogate pair."""
    text = json.dumps(display.plain(tree), ensure_ascii=False, separators=(",", ":"))
    return _UNFIT.sub(lambda found: found[1] or "\ufffd", text)


class Computer:
    def __init__(self, tx: Transaction, found: Mirrors, codec: Codec, view: ViewPlan) -> None:
        self._tx = tx
        self._mirrors = found
        self._codec = codec
        self._view = view

    def recompute(self, wanted: Sequence[str], build: int, former_build: int | None) -> None:
        """An entity keeps its version for as long as it keeps its value, also from the former build to this."""
        for start in range(0, len(wanted), _GROUP):
            for group in self._computed(wanted[start : start + _GROUP]):
                self._store(group, build, former_build)

    def _computed(self, wanted: Sequence[str]) -> Iterator[list[Entity]]:
        try:
            drafts = _Gathering(self._mirrors, MOST_BYTES if wanted[1:] else _MOST_GATHERED_BYTES).drafts(
                self._view, wanted
            )
        except TooMany:
            drafts = None
        if drafts is not None:
            yield [
                self._entity(key, drafts[key]) if key in drafts else Entity(key, 0, None, None, None, None)
                for key in wanted
            ]
        elif len(wanted) == 1:
            limit = f"{MOST_ROWS:,} rows or {_MOST_GATHERED_BYTES // 2**20} MiB"
            yield [Entity(wanted[0], 0, f"its joins have more than {limit}", None, None, None)]
        else:
            yield from self._computed(wanted[: len(wanted) // 2])
            yield from self._computed(wanted[len(wanted) // 2 :])

    def _entity(self, key: str, draft: _Draft) -> Entity:
        behind = [(mirror.source, mirror.table, found) for mirror, found in draft.behind.items()]
        provenance = rows.to_json(behind).decode()
        if draft.problem:
            return Entity(key, 0, draft.problem, provenance, None, None)
        try:
            if (value := self._view.definition.function(draft.row, **draft.joins)) is None:
                return Entity(key, 0, None, None, None, None)
            typed = rows.to_json(tree := to_tree(value, self._codec.catalog, "its value"))
        except (Exception, SystemExit) as error:
            return Entity(key, 0, display.printable(self._codec.describe(error)), provenance, None, None)
        if len(typed) > MOST_BYTES:
            return Entity(key, 0, f"its value is larger than {MOST_BYTES // 2**20} MiB", provenance, None, None)
        if b'"$"' not in typed and b"\\u" not in typed:
            return Entity(key, 0, None, provenance, typed.decode(), None)
        return Entity(key, 0, None, provenance, _for_sql(tree), typed.decode())

    def _store(self, computed: list[Entity], build: int, former_build: int | None) -> None:
        tx, wanted = self._tx, [entity.key for entity in computed]
        own = entities.at(tx, build, wanted)
        known = entities.at(tx, former_build, {*wanted} - own.keys()) | own if former_build else own
        kept, renewed = [], []
        for new in computed:
            if (old := known.get(new.key)) is None:
                renewed += [new] * bool(new.value or new.error)
                continue
            if new.error and new.key in own:  # not from the former build, which may hold what is now excluded
                new = new._replace(value=old.value, typed=old.typed)
            if (new.error, new.value, new.typed) != (old.error, old.value, old.typed):
                renewed.append(new)
            elif new.provenance != old.provenance or new.key not in own:
                kept.append(new._replace(version=old.version))
        first = registry.take_numbers(tx, len(renewed)) if renewed else 0
        changed = kept + [Entity(new.key, version, *new[2:]) for version, new in enumerate(renewed, first)]
        entities.put(tx, build, changed)
        if fields := self._view.definition.index:
            indexing.update(tx, build, fields, [(own.get(new.key), new) for new in changed])
