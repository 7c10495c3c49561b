"""Computes a view's entities from the mirrors with the run's own code, which may differ from the maintainer's.

The maintainer still supplies the mirrors, their links and the identities, and the run waits until those match its
declarations. The stored entities supply only version numbers, and the `find` index of a view too large to scan.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b

import msgspec

from waypost._errors import EntityFailed, SourceError
from waypost._store.interface import Transaction
from waypost._values.codec import Codec
from waypost._views.encoding import rows
from waypost._views.encoding.keys import folded
from waypost._views.maintain.compute import Computer
from waypost._views.maintain.mirror import Mirrors
from waypost._views.model.declarations import Declared, ViewDefinition
from waypost._views.model.plans import Edge, Mirror, Plan, ViewPlan
from waypost._views.tables import entities, find_index, mirrors, progress
from waypost._views.tables.entities import Entity
from waypost._views.tables.progress import Progress, ViewState

_FEW = 256
"""`find` computes every entity of a view up to this size, which takes about as long as a barrier."""
_MOST_SCANNED = 10_000
"""`find` also scans a view up to this size, if other code may have built the index."""
_SAMPLE = 16
_DEPLOY = "deploy the maintainer with this code"


class NotBuilt(Exception):
    """The store lacks something that the reader's code needs. The message says what."""


@functools.lru_cache(maxsize=256)
def _plan(view: ViewDefinition, shapes: tuple[tuple[str, str], ...]) -> ViewPlan:
    """`shapes` has the table schemas of each source, as the maintainer recorded them."""
    found = {name: progress.shapes_in(text) for name, text in shapes}
    for table in sorted(view.used(), key=str):
        if (shape := found[table.system.name].get(table.name)) is None:
            raise NotBuilt(f"the table {table} is not captured; {_DEPLOY}")
        if {*shape.excluded} != {*table.system._excluded.get(table.name, ())}:
            raise NotBuilt(f"the table {table} is captured with another exclude=; {_DEPLOY}")
    systems = {table.system.name: table.system for table in view.used()}
    declared = Declared(systems, {each.name: each for each in view.resolvers()}, {view.name: view})
    try:
        plan = Plan(declared, {name: {table: each.table for table, each in found[name].items()} for name in found})
        for name in found:
            plan.check(name)
    except SourceError as error:
        raise NotBuilt(f"its code does not fit the tables as they are captured ({error})") from None
    return plan.views[0]


def _joined(edges: Iterable[Edge]) -> Iterator[tuple[Mirror, str | None, str]]:
    for edge in edges:
        yield edge.down.mirror, edge.down.link, f"the join {edge.name}"
        yield from _joined(edge.below)


class Reader:
    """Computes entities within one transaction, which must be a snapshot."""

    def __init__(self, tx: Transaction, view: ViewDefinition, codec: Codec, stored: ViewState) -> None:
        self._tx = tx
        self._view = view
        self._codec = codec
        self._stored = stored
        self._build = stored.serving or 0
        known = progress.sources_of(tx, stored.app)
        self._names = sorted({table.system.name for table in view.used()})
        self._sources = {name: known[name] for name in self._names if name in known}
        self.progress: dict[str, Progress] = {name: each.progress for name, each in self._sources.items()}
        """The progress of the mirrors, which may be ahead of the stored entities."""

    def prepare(self) -> ViewState:
        """The view's state according to this code. Raises NotBuilt if the store lacks something that it needs."""
        for name in self._names:
            if not (name in self._sources and self._sources[name].shapes):
                raise NotBuilt(f"the source {name} is not captured for it; {_DEPLOY}")
        self._plan = plan = _plan(self._view, tuple((name, each.shapes) for name, each in self._sources.items()))
        for name, source in self._sources.items():
            if not (source.whole and source.progress.complete):
                raise NotBuilt(f"a snapshot or a large change of {name} is being applied")
        picked = [
            (each.mirror, each.stamps, f"the pick {name}") for name in plan.supplies for each in plan.supplies[name]
        ]
        for mirror, link, what in (
            *_joined(plan.edges),
            *picked,
            (plan.root, plan.by_key.link, "the index of its key"),
        ):
            if link and link not in self._sources[mirror.source].numbers:
                raise NotBuilt(f"{what} is not built; {_DEPLOY}")
            if link and link in self._sources[mirror.source].linking:
                raise NotBuilt(f"{what} is being built")
        identities = progress.identities_of(self._tx, self._stored.app) if plan.identities else {}
        for resolver in self._view.resolvers():
            if (identity := identities.get(str(resolver))) is None or identity.code != resolver._code:
                raise NotBuilt(f"the identity {resolver.name} is not built from this code; {_DEPLOY}")
            if not identity.is_current:
                raise NotBuilt(f"the identity {resolver.name} is being resolved")
        self._mirrors = Mirrors(self._tx, self._sources, identities)
        return msgspec.structs.replace(
            self._stored,
            sources=self.progress,
            key_kinds=list(plan.key_kinds),
            index=list(self._view.index),
            aliased=plan.root.is_identity,
            torn=False,
        )

    @property
    def _is_index_current(self) -> bool:
        """Whether, as far as we can tell, this same code computed all the stored entities from the current mirrors."""
        stored = self._stored
        is_settled = not (stored.building or stored.backlog or stored.refusal) and stored.refreshed_to is None
        return is_settled and stored.fingerprint == self._view.code.fingerprint

    @property
    def _outside_read(self) -> str | None:
        """Something that this code reads and its fingerprint does not cover, so that no stored index is sure to fit."""
        code, seen = self._view.code, self._stored.outside_read
        return seen[1] if seen and seen[0] == code.fingerprint else code.outside_reads.first

    def _computed(self, wanted: Sequence[str]) -> Iterator[tuple[Entity, Entity]]:
        """Each entity as this code makes it, and as it is stored."""
        computer = Computer(self._tx, self._mirrors, self._codec, self._plan, for_run=True)
        for group in computer.compute(wanted):
            if computer.refusal:
                raise EntityFailed(f"The view {self._view.name} has failed: {computer.refusal}")
            stored = entities.at(self._tx, self._build, [entity.key for entity in group])
            for entity in group:
                old = stored.get(entity.key) or entities.nothing(entity.key)
                is_same = (entity.error, entity.value, entity.typed) == (old.error, old.value, old.typed)
                yield entity._replace(version=old.version if is_same else _unstored_version(entity)), old

    def at(self, wanted: Sequence[str]) -> list[Entity]:
        meant = self._aliases({*wanted}) if self._plan.root.is_identity else self._spellings(wanted)
        found = {own.key: own for own, _ in self._computed(sorted({meant.get(key, key) for key in wanted}))}
        return [found[meant.get(key, key)]._replace(key=key) for key in wanted]

    def _spellings(self, wanted: Sequence[str]) -> dict[str, str]:
        """Maps each wanted key to the stored key that equals it under the root table's collations."""
        if not (lookup := self._plan.by_key).link:
            return {}
        entries = {key: folded(key, lookup.collations) for key in wanted}
        return find_index.meant(self._tx, self._mirrors.number(lookup.mirror, lookup.link), entries)

    def _aliases(self, wanted: set[str]) -> dict[str, str]:
        """Maps each former id to the entity that it was merged into."""
        root = self._plan.root
        if not (former := wanted - {key for key, _, _ in self._mirrors.rows_at(root, wanted)}):
            return {}
        linked = mirrors.first_linked(self._tx, self._build, map(find_index.of_alias, former), 1)

        def among(keys: Iterable[str]) -> dict[str, str]:
            found = self._mirrors.rows_at(root, keys)
            return {id: key for key, _, packed in found for id in rows.from_json(packed)["merged"] if id in former}

        meant = among({keys[0] for keys in linked.values()})
        return meant if len(meant) == len(former) or self._is_index_current else among(self._all_keys(None))

    def _keys(self, after: str | None, most: int) -> list[str]:
        return mirrors.page(self._tx, "rows", self._mirrors.number(self._plan.root), after, most)

    def _all_keys(self, after: str | None) -> list[str]:
        if len(keys := self._keys(after, _MOST_SCANNED + 1)) <= _MOST_SCANNED:
            return keys
        stored = self._stored
        if stored.refusal:
            raise EntityFailed(f"The view {self._view.name} has failed: {stored.refusal}")
        if self._is_index_current and self._outside_read:
            raise EntityFailed(
                f"A run cannot search the view {self._view.name}: it has over {_MOST_SCANNED:,} rows, and its index "
                f"may not fit the run's code, because its function reads {self._outside_read}. Read that into a "
                "constant when the module is imported."
            )
        if stored.fingerprint in ("", self._view.code.fingerprint) and not self._is_index_current:
            raise NotBuilt("its index is being computed anew")
        raise NotBuilt(f"its index is made by other code or configuration; {_DEPLOY}")

    def matching(self, entries: Sequence[str], after: str | None, most: int) -> list[Entity]:
        fields, keys = self._view.index, self._keys(after, _FEW + 1)
        if len(keys) > _FEW and self._is_index_current and not self._outside_read:
            indexed = mirrors.linked_to_all(self._tx, self._build, list(entries), after, most)
            pairs = {own.key: (own, old) for own, old in self._computed(sorted({*indexed, *keys[:_SAMPLE]}))}
            if all(
                old.error if own.error else find_index.entries_of(fields, own) == find_index.entries_of(fields, old)
                for own, old in pairs.values()
            ):
                return [pairs[key][0] for key in indexed]
        found = []
        for own, old in self._computed(keys if len(keys) <= _FEW else self._all_keys(after)):
            # A failed entity is matched by its last good value. If it fails only under this code, we cannot tell
            # whether it matches, so it is included.
            if (own.error and not old.error) or {*entries} <= find_index.entries_of(fields, old if own.error else own):
                found.append(own)
                if len(found) == most:
                    break
        return found


def _unstored_version(entity: Entity) -> int:
    """A version for a value that differs from the stored one. It is negative, and equal only for equal values."""
    return -1 - int.from_bytes(blake2b(rows.to_json(entity.typed or entity.value), digest_size=6).digest())
