"""One transaction of the maintainer: it applies a batch to the mirrors, updates the views and saves the positions.

A view is recomputed only while each of its sources is "whole", meaning that its mirrors are at a transaction
boundary, so no entity reflects half of a source's transaction. Work that is too large for one transaction is stored
as a backlog, and the view's freshness does not advance until the backlog is done.

Clearing the `fingerprint` of a view's or an identity's state schedules a new build of it.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from waypost._store.interface import Transaction
from waypost._values.codec import Codec
from waypost._views.maintain import completeness, refresh
from waypost._views.maintain.capture import Cleared, Edit, Edits, Item, Mark, Restart, Trouble
from waypost._views.maintain.compute import Computer
from waypost._views.maintain.mirror import Mirrors, TooMany
from waypost._views.model import clocks, plans
from waypost._views.model.declarations import Edition
from waypost._views.model.plans import IdentityPlan, Mirror, Plan, ViewPlan
from waypost._views.tables import entities, mirrors, progress, reviews
from waypost._views.tables.progress import IdentityState, Progress, SourceState, ViewState

_MOST_AT_ONCE = 10_000
"""The most entities to recompute in the same transaction as the changes that touched them."""
_PAGE = 2000
_SWEPT = 5000
_FEED_SECONDS = 7 * 86_400


class Applier:
    """Applies one batch in one transaction. Afterwards its attributes tell the maintainer what work remains."""

    def __init__(self, tx: Transaction, app: str, plan: Plan, edition: Edition, codec: Codec) -> None:
        self.plan = plan
        self.sources = progress.sources_of(tx, app)
        self.identities = progress.identities_of(tx, app) if plan.identities else {}
        self.views = progress.views_of(tx, app)
        self.has_more = False
        """Whether work remains that can be done without a further batch."""
        self.is_overrun = False
        """Whether that work must be done before any further batch."""
        self.is_refreshing = False
        """Whether a refresh is in progress, which is not urgent."""
        self.built: list[str] = []
        self._is_awaited = False
        self._tx = tx
        self._app = app
        self._fingerprints, self._models = edition.fingerprints, edition.models
        self._codec = codec
        self._mirrors = Mirrors(tx, self.sources, self.identities)
        self._pending: defaultdict[Mirror, list[tuple[Edit, str]]] = defaultdict(list)

    def run(self, batch: Sequence[tuple[str, Item]], *, tidy: bool = False) -> "Applier":
        """Applies the batch. A Restart must be the only item in its batch. With `tidy`, it also deletes old data."""
        states = {**self.sources, **self.identities, **{f"view {name}": each for name, each in self.views.items()}}
        tx, before = self._tx, {name: msgspec.json.encode(state) for name, state in states.items()}
        self._is_awaited = any(isinstance(item, Mark) for _, item in batch)
        for source, item in batch:
            self._take(source, self.sources[source], item)
        for mirror, edits in self._pending.items():
            is_snapshot = not self.sources[mirror.source].progress.complete
            (self._mirrors.load if is_snapshot else self._mirrors.apply)(mirror, edits)
        for name in self.plan.mirrors:
            self._link(name, self.sources[name])
            if msgspec.json.encode(self.sources[name]) != before[name]:
                progress.save_source(tx, self._app, name, self.sources[name])
        for identity in self.plan.identities.values():
            with clocks.Watch():
                self._resolve(identity, resolved := self.identities[subject := identity.entities.source])
            if msgspec.json.encode(resolved) != before[subject]:
                progress.save_identity(tx, self._app, subject, resolved)
        for view in self.plan.views:
            state = self.views[name := view.definition.name]
            self._follow(view, state)
            if (code := view.definition.code).outside_reads.first:
                state.outside_read = code.fingerprint, code.outside_reads.first
            if tidy and state.serving and not state.building:
                gone_to = entities.drop_gone(tx, state.serving, tx.now - _FEED_SECONDS, _SWEPT)
                state.horizon, self.has_more = max(state.horizon, gone_to), self.has_more or gone_to > 0
            if msgspec.json.encode(state) != before[f"view {name}"]:
                progress.save_view(tx, self._app, name, state)
        if tidy:
            self.has_more |= progress.sweep(tx, _SWEPT)
        return self

    def _take(self, name: str, state: SourceState, item: Item) -> None:
        progress = state.progress
        if isinstance(item, Edits):
            tables = self.plan.mirrors[name]
            position = item.position or (f"after {progress.position}" if progress.complete else progress.position) or ""
            for edit in item.edits:
                self._pending[tables[edit.table]].append((edit, position))
            state.copied += 0 if progress.complete else len(item.edits)
            state.whole = item.position is not None
            if state.whole:
                progress.position, progress.complete = item.position, True
        elif isinstance(item, Mark):
            progress.answered, progress.as_of = max(progress.answered, item.answered), item.as_of
            state.retained_bytes, state.trouble = item.retained_bytes, None
        elif isinstance(item, Trouble):
            state.trouble = item.text
            if item.is_gap:
                state.whole = progress.complete = False
        elif isinstance(item, Cleared):
            self._clear(state, self.plan.mirrors[name][item.table])
        else:
            self._restart(name, state, item)

    def _restart(self, name: str, state: SourceState, item: Restart) -> None:
        """Empties a source's mirrors for a new snapshot. When each column last changed is kept, as picks need it."""
        self.plan = Plan(self.plan.declared, {**self.plan.described, name: item.tables})
        stamped = [each for mirror in self.plan.mirrors[name].values() for each in mirror.stamped]
        kept = {each: state.numbers.pop(each, 0) or progress.take_numbers(self._tx, 1) for each in stamped}
        progress.scrap(self._tx, state.numbers.values())
        state.numbers, state.linking, state.trouble = kept, {}, None
        state.specification = plans.specification(self.plan.declared.systems[name], item.tables)
        state.shapes = progress.shapes_of(item.tables, self.plan.declared.systems[name]._excluded)
        state.progress.position, state.progress.complete = item.snapshot.position, False
        state.copied, state.expected = 0, item.snapshot.expected_rows
        for mirror in self.plan.mirrors[name].values():
            self._clear(state, mirror)

    def _clear(self, state: SourceState, mirror: Mirror) -> None:
        self._pending.pop(mirror, None)
        state.whole = False
        for name in (mirror.name, *mirror.links):
            progress.scrap(self._tx, [state.numbers.get(name)])
            state.numbers[name] = progress.take_numbers(self._tx, 1)
            state.linking.pop(name, None)
        for view in self.plan.views:
            if mirror in view.mirrors():
                self.views[view.definition.name].fingerprint = ""
        for identity in self.plan.identities.values():
            if mirror in identity.mirrors():
                self.identities[identity.entities.source].fingerprint = ""

    def _link(self, name: str, state: SourceState) -> None:
        """Fills one more page of each link that a new join needs, and of the change times that a new pick needs."""
        for mirror in self.plan.mirrors[name].values() if state.linking and state.whole else ():
            for link in {*mirror.links, *mirror.stamped} & state.linking.keys():
                page = mirrors.page(self._tx, "rows", self._mirrors.number(mirror), state.linking.pop(link), _PAGE)
                found = self._mirrors.joinable(mirror, page)
                if link in mirror.links:
                    self._mirrors.relink(mirror, link, {}, found)
                else:
                    self._mirrors.stamp(mirror, link, found, is_live=False)
                if len(page) == _PAGE:
                    state.linking[link], self.has_more = page[-1], True

    def _resolve(self, identity: IdentityPlan, state: IdentityState) -> None:
        """Brings an identity up to date with the batch, starting a new build if one is due."""
        from waypost._views.maintain.identity_entities import IdentityBatch  # slow to import

        subject, sources = identity.entities.source, [self.sources[mirror.source] for mirror in identity.mirrors()]
        resolving = IdentityBatch(self._tx, self._mirrors, self._codec, identity, state)
        if not all(source.progress.complete for source in sources):
            state.fingerprint = ""
        is_ready = all(source.whole and (state.fingerprint or not source.linking) for source in sources)
        if not state.is_built:
            for view in self.plan.views:
                if identity in view.identities:
                    self.views[view.definition.name].fingerprint = ""
        if not state.fingerprint:
            if not is_ready:
                return
            resolving.begin_build(self._fingerprints[subject])
            state.refreshed_to = None
        resolving.follow(self._models[subject], is_ready=is_ready)
        if is_ready and state.is_current and state.refreshed_to is not None:
            refresh.check_records(self._tx, self._mirrors, identity, state, is_awaited=self._is_awaited)
            self.is_refreshing = True
        self.has_more |= is_ready and not state.is_current
        self.is_overrun |= is_ready and (state.unmatched or (state.unclustered and not state.building))

    def _follow(self, view: ViewPlan, state: ViewState) -> None:
        """Brings a view up to date with the batch, or adds to its backlog if it cannot be computed yet."""
        sources = {name: self.sources[name] for name in view.sources}
        for name, source in sources.items():
            if not source.progress.complete:
                state.fingerprint = ""
                state.sources.setdefault(name, Progress()).complete = False
        try:
            touched = sorted(self._mirrors.touched(view)) if state.fingerprint else []
        except TooMany:
            touched, state.fingerprint, state.overrun = [], "", bool(state.building)
        if view.definition.asks:
            touched += reviews.take_nudges(self._tx, view.definition.name)
        is_ready = all(source.whole for source in sources.values()) and all(
            self.identities[identity.entities.source].is_current for identity in view.identities
        )
        if not state.fingerprint:
            if not is_ready or any(source.linking for source in sources.values()):
                return
            self._begin_build(view, state)
        build = state.building or state.serving or 0
        if not is_ready or len(touched) > _MOST_AT_ONCE:
            mirrors.mark_dirty(self._tx, build, touched)
            state.overrun |= bool(touched) and (state.torn or bool(state.building))
            state.backlog, touched = state.backlog or bool(touched), []
        if is_ready:
            self._compute(view, state, build, touched)
            state.overrun &= bool(state.backlog or state.building)
            self.is_overrun |= state.overrun
            if not (state.backlog or state.building):
                state.sources = {name: msgspec.structs.replace(source.progress) for name, source in sources.items()}
                if view.definition.rules:
                    known_to = min(progress.as_of or 0 for progress in state.sources.values())
                    self.has_more |= completeness.act(self._tx, view.definition, known_to)

    def _begin_build(self, view: ViewPlan, state: ViewState) -> None:
        progress.scrap(self._tx, [state.building])
        state.fingerprint, state.building = self._fingerprints[view.definition.name], progress.take_numbers(self._tx, 1)
        state.built_to, state.carried_to, state.backlog = None, None, False
        state.refreshed_to = state.refusal = None
        state.collated = view.collated

    def _compute(self, view: ViewPlan, state: ViewState, build: int, touched: list[str]) -> None:
        """Recomputes the touched entities, plus a page of the backlog, the build or the refresh."""
        tx = self._tx
        if state.backlog:
            owed = mirrors.page(tx, "dirty", build, None, _PAGE)
            mirrors.remove(tx, "dirty", build, owed)
            touched, state.backlog = touched + owed, len(owed) == _PAGE
            state.torn = state.torn if state.building else state.backlog
        has_all = False
        if state.building and not state.backlog:
            page, has_all = self._next_of_build(view, state, build)
            touched = touched + page
        if state.refreshed_to is not None and not state.backlog:
            root, self.is_refreshing = self._mirrors.number(view.root), True
            touched = touched + refresh.next_keys(tx, root, state, is_awaited=self._is_awaited)
        computer = Computer(tx, self._mirrors, self._codec, view)
        computer.recompute(sorted(set(touched)), build, state.serving if state.building else None)
        state.refusal = computer.refusal or state.refusal
        if has_all:
            progress.scrap(tx, [state.serving])
            state.serving, state.building, state.torn = build, None, False
            state.key_kinds, state.index = list(view.key_kinds), list(view.definition.index)
            state.aliased, state.key_collations = view.root.is_identity, list(view.by_key.collations)
            reviews.drop_others(tx, view.definition.name, build)
            self.built.append(view.definition.name)
        self.has_more |= bool(state.backlog or state.building)

    def _next_of_build(self, view: ViewPlan, state: ViewState, build: int) -> tuple[list[str], bool]:
        """Returns the build's next page of keys, and whether it is the last.

        The root table's keys come first. Then come the keys that only the serving build has, so that their deletion
        reaches the view's feed.
        """
        if state.carried_to is None:
            page = mirrors.page(self._tx, "rows", self._mirrors.number(view.root), state.built_to, _PAGE)
            if len(page) == _PAGE:
                state.built_to = page[-1]
                return page, False
            state.carried_to = 0
            return page, not state.serving
        former = entities.since(self._tx, state.serving or 0, state.carried_to, _PAGE)
        state.carried_to = former[-1].version if former else 0
        known = entities.at(self._tx, build, [entity.key for entity in former])
        return [entity.key for entity in former if entity.key not in known], len(former) < _PAGE
