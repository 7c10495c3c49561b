"""Recomputes entities: gathers their rows, calls the view's function and rules, and stores what has changed."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from waypost._store.interface import Transaction
from waypost._values import display
from waypost._values.blobs import Tree
from waypost._values.codec import Codec
from waypost._values.encoding import to_tree
from waypost._views.encoding import rows
from waypost._views.maintain import completeness, joins
from waypost._views.maintain.joins import Draft, Gathering
from waypost._views.maintain.mirror import Mirrors, TooMany
from waypost._views.maintain.picks import Picker
from waypost._views.model import clocks
from waypost._views.model.plans import ViewPlan
from waypost._views.tables import entities, find_index, progress, reviews
from waypost._views.tables.entities import Entity
from waypost._views.tables.reviews import Decision

MOST_BYTES = 16 * 2**20

_UNFIT = re.compile(r"(\\\\)|\\u0000|[\ud800-\udfff]")
_GROUP = 512
_MOST_GATHERED_BYTES = 4 * MOST_BYTES

_Group: TypeAlias = tuple[list[Entity], Mapping[str, Draft] | None]
"""A group of entities, with their drafts or with None if there were too many rows to gather."""


def _for_sql(tree: Tree) -> str:
    """Returns plain JSON without the characters that PostgreSQL refuses: U+0000 and unpaired surrogates."""
    text = json.dumps(display.plain(tree), ensure_ascii=False, separators=(",", ":"))
    return _UNFIT.sub(lambda found: found[1] or "\ufffd", text)


def _notes(draft: Draft) -> str | None:
    if draft.identities:
        draft.notes["identities"] = list(draft.identities.values())
    return rows.to_json(draft.notes).decode() if draft.notes else None


class Computer:
    def __init__(self, tx: Transaction, found: Mirrors, codec: Codec, view: ViewPlan, *, for_run: bool = False) -> None:
        self._is_for_run = for_run
        self._tx = tx
        self._mirrors = found
        self._codec = codec
        self._view = view
        self._picker: Picker | None = None
        self._decisions: dict[str, Decision] = {}
        self._broken_since: dict[str, float] = {}
        self.refusal: str | None = None
        """The error, if an entity failed because it made a call that views must not make, such as reading the clock."""

    def compute(self, wanted: Sequence[str]) -> Iterator[list[Entity]]:
        """Yields the entities in groups, in the order given and without versions. It writes nothing."""
        return (computed for computed, _ in self._groups(wanted))

    def recompute(self, wanted: Sequence[str], build: int, former_build: int | None) -> None:
        """Computes and stores these entities. One whose value is unchanged keeps its version, even across builds."""
        for computed, drafts in self._groups(wanted):
            if self._view.definition.asks and drafts is not None:
                self._ask(computed, drafts, build)
            self._store(computed, build, former_build)

    def _groups(self, wanted: Sequence[str]) -> Iterator[_Group]:
        for start in range(0, len(wanted), _GROUP):
            yield from self._computed(wanted[start : start + _GROUP])

    def _computed(self, wanted: Sequence[str]) -> Iterator[_Group]:
        """Computes a group, and splits it in half whenever its rows do not fit in memory."""
        room_bytes = MOST_BYTES if wanted[1:] else _MOST_GATHERED_BYTES
        try:
            drafts = Gathering(self._mirrors, self._view, room_bytes).drafts(wanted)
        except TooMany:
            drafts = None
        if drafts is not None:
            yield self._all(wanted, drafts), drafts
        elif len(wanted) == 1:
            limit = f"{joins.MOST_ROWS:,} rows or {_MOST_GATHERED_BYTES // 2**20} MiB"
            yield [Entity(wanted[0], 0, f"its joins have more than {limit}", None, None, None)], None
        else:
            yield from self._computed(wanted[: len(wanted) // 2])
            yield from self._computed(wanted[len(wanted) // 2 :])

    def _all(self, wanted: Sequence[str], drafts: Mapping[str, Draft]) -> list[Entity]:
        tx, view, computed = self._tx, self._view.definition, []
        if view.asks:
            self._picker = Picker(tx, self._mirrors, self._view, drafts)
            self._decisions = {each.id: each for each in reviews.decisions_on(tx, view.name, wanted)}
            self._broken_since = reviews.since(tx, view.name, wanted) if view.rules else {}
        reads = view.code.outside_reads if view.index and not self._is_for_run else None
        note_variable = reads.note_variable if reads and reads.variables is not None else None
        with (
            reads.watched() if reads else contextlib.nullcontext(),
            clocks.Watch(view.function if view.code.names_a_clock or note_variable else None, note_variable) as watch,
        ):
            for key in wanted:
                entity = self._entity(key, drafts[key]) if key in drafts else entities.nothing(key)
                if watch.refusal:
                    self.refusal, watch.refusal = str(watch.refusal), None
                    entity = entity._replace(error=self.refusal, value=None, typed=None)
                computed.append(entity)
        return computed

    def _ask(self, computed: list[Entity], drafts: Mapping[str, Draft], build: int) -> None:
        """Brings the questions and answers of a view that has picks or rules up to date."""
        tx, view, wanted = self._tx, self._view.definition, [entity.key for entity in computed]
        failed = {entity.key for entity in computed if entity.error}
        questions = {each.id: each for draft in drafts.values() for each in draft.questions}
        questions |= {each.id: each for key in failed for each in completeness.held(view, key, self._broken_since)}
        reviews.sync(tx, view.name, build, wanted, list(questions.values()))

        def has_lapsed(made: Decision) -> bool:
            """An answer to a conflict names its candidates, so it is kept in case a deleted row comes back."""
            if made.key not in drafts:
                return made.other in view.rules
            is_declared = made.other in view.picks or made.other in view.rules
            return is_declared and made.key not in failed and made.id not in drafts[made.key].live

        reviews.forget(tx, [id for id, made in self._decisions.items() if has_lapsed(made)])

    def _entity(self, key: str, draft: Draft) -> Entity:
        view, behind = self._view.definition, [(at.source, at.table, found) for at, found in draft.behind.items()]
        provenance = rows.to_json(behind).decode()
        if draft.problem:
            return Entity(key, 0, draft.problem, provenance, None, None, _notes(draft))
        try:
            if self._picker:
                self._picker.pick(key, draft, self._decisions)
            if (value := view.function(draft.row, **draft.joins, **draft.picked)) is None:
                return self._left_out(key, draft, provenance)
            typed = rows.to_json(tree := to_tree(value, self._codec.catalog, "its value"))
            if view.rules:
                completeness.check(view, key, value, draft, self._broken_since, self._decisions, self._tx.now)
        except (Exception, SystemExit) as error:
            return Entity(key, 0, display.printable(self._codec.describe(error)), provenance, None, None, _notes(draft))
        if len(typed) > MOST_BYTES:
            too_large = f"its value is larger than {MOST_BYTES // 2**20} MiB"
            return Entity(key, 0, too_large, provenance, None, None, _notes(draft))
        if b'"$"' not in typed and b"\\u" not in typed:
            return Entity(key, 0, None, provenance, typed.decode(), None, _notes(draft))
        return Entity(key, 0, None, provenance, _for_sql(tree), typed.decode(), _notes(draft))

    def _left_out(self, key: str, draft: Draft, provenance: str) -> Entity:
        """An entity whose function returned None. It keeps what shows a doubt, and what its aliases are found by."""
        view = self._view
        is_in_doubt = draft.questions or any(each["confidence"] < 1 for each in draft.identities.values())
        has_former_ids = view.root.is_identity and draft.identities[key]["merged"]
        is_premise = self._is_for_run and bool(draft.identities or view.by_key.collations)
        if not is_in_doubt:
            draft.notes = {}
        notes = _notes(draft) if is_in_doubt or has_former_ids or is_premise else None
        return Entity(key, 0, None, provenance if is_premise else None, None, None, notes)

    def _store(self, computed: list[Entity], build: int, former_build: int | None) -> None:
        tx, wanted = self._tx, [entity.key for entity in computed]
        own = entities.at(tx, build, wanted)
        known = entities.at(tx, former_build, {*wanted} - own.keys()) | own if former_build else own
        kept, renewed = [], []
        for new in computed:
            if (old := known.get(new.key)) is None:
                renewed += [new] * bool(new.value or new.error or new.notes)
                continue
            # Never from the former build, which may hold columns that are now excluded.
            if new.error and new.key in own:
                new = new._replace(value=old.value, typed=old.typed, notes=new.notes or old.notes)
            if (new.error, new.value, new.typed) != (old.error, old.value, old.typed):
                renewed.append(new)
            elif (new.provenance, new.notes) != (old.provenance, old.notes) or new.key not in own:
                kept.append(new._replace(version=old.version))
        first = progress.take_numbers(tx, len(renewed)) if renewed else 0
        changed = kept + [Entity(new.key, version, *new[2:]) for version, new in enumerate(renewed, first)]
        entities.put(tx, build, changed)
        if fields := self._view.definition.index:
            find_index.update(tx, build, fields, [(own.get(new.key), new) for new in changed])
        if self._view.root.is_identity:
            find_index.update_aliases(tx, build, [(own.get(new.key), new) for new in changed])
        if under := self._view.by_key.collations:
            find_index.update_spellings(tx, build, under, [(own.get(new.key), new) for new in changed])
