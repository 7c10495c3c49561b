"""Reads an effect's premises again before it is sent, and afterwards updates them with the effect's own changes."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from waypost._errors import Stale
from waypost._journal.premises import QUIET, Premise, Read, after_effect, is_still_due
from waypost._journal.records import LAST_NUMBER, Call
from waypost._journal.states import Kind
from waypost._policy import entity_names
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, holds_up_a_loop
from waypost._runtime.execution import context
from waypost._runtime.execution.execution import TICK_SECONDS, Execution
from waypost._runtime.leases import Lease
from waypost._runtime.premises import premises
from waypost._runtime.premises.premises import Source, Unavailable, Unreadable
from waypost._store.interface import Transaction
from waypost._store.tables import calls
from waypost._store.tables import premises as stored
from waypost._values import blobs, display

_MOST_SHOWN = 10


def of(execution: Execution, lease: Lease, effect: object, since: int = 0) -> "Recheck | None":
    """A `Recheck` for the effect, or None if the run has no premises."""
    if premises.may_have_any(lease) and isinstance(effect, EffectDefinition):
        return Recheck(execution, lease, effect, since)
    return None


def exempt_until(execution: Execution, error: BaseException | None) -> int:
    """The `since` of a `Recheck`: 0, unless the effect is made while the workflow handles a `Stale` in `error`."""
    if not _has_stale(error, set()):
        return 0
    return max(execution.calls_behind(error), default=LAST_NUMBER)


def _has_stale(error: BaseException | None, seen: set[int]) -> bool:
    if error is None or id(error) in seen:
        return False
    seen.add(id(error))
    causes = (*(error.exceptions if isinstance(error, BaseExceptionGroup) else ()), error.__cause__, error.__context__)
    return isinstance(error, Stale) or any(_has_stale(cause, seen) for cause in causes)


def _plain_forms(call: Call) -> list[dict[str, Any]]:
    """The call's arguments as plain JSON, and then as the workflow gave them if an approver has corrected them."""
    requested = call.ledger.approval.requested if call.ledger.approval else None
    forms = [blobs.unpack(call.args or b""), *([] if requested is None else [requested])]
    return [{name: display.plain(tree) for name, tree in form.items()} for form in forms]


class Recheck:
    """The check of the premises of one effect, or of its undo.

    `since` is for an effect that is made while `Stale` is being handled, and is the number of the call that was
    stopped. The reads before that call do not stop a different effect, such as an apology. They do still stop another
    try at the same action.
    """

    def __init__(
        self,
        execution: Execution,
        lease: Lease,
        effect: EffectDefinition,
        since: int = 0,
        regions: Sequence[context.Region] = (),
    ) -> None:
        self._regions = regions
        self.is_for_agent = any(region.reader for region in regions)
        self._execution = execution
        self._lease = lease
        self._effect = effect
        self._since = since if effect.recheck else LAST_NUMBER
        self._is_namesake = False
        """Whether the effect has the same name as the one whose `Stale` is being handled."""
        self._state = premises.known(lease)
        self._named: dict[str, tuple[Read, Any]] = {}
        """By subject, each read that the effect names, with its value just before the send."""
        self._narrowed: set[str] = set()
        self._confirmed: set[tuple[int, int]] = set()
        """The call and slot of each premise that the check found unchanged."""
        self._changes_at_check = 0

    def reset(self) -> None:
        self._named.clear()
        self._confirmed.clear()
        self._narrowed.clear()

    def narrow(self, read: Read) -> None:
        """Skips this subject in the check, because the effect's guard has read it again and compared what matters."""
        self._narrowed.add(read.subject)
        self._named[read.subject] = read, read.value

    async def run(self, driver: Driver, call: Call, arguments: Arguments, requested: Arguments | None) -> Stale | None:
        """Reads the premises again, and returns a `Stale` if any that applies to the effect has changed.

        `requested` has the workflow's own arguments, if an approver has corrected them. The run decided on what those
        name, so that is checked too. The effect does not act on it, so no change in it counts as the effect's doing.
        """
        execution, state = self._execution, await premises.load(driver, self._execution, self._lease)
        forms = _plain_forms(call)
        given = entity_names.given(forms[0], self._effect.about(arguments))
        relied_on = None if requested is None else entity_names.given(forms[-1], self._effect.about(requested))
        self._compare_with_stopped(call)
        while True:
            changes = self._changes_at_check = state.changes
            named, due = self._choose(call, given)
            if relied_on is not None:
                chosen = {(each.call, each.slot) for each in named + due}
                due += [e for e in itertools.chain(*self._choose(call, relied_on)) if (e.call, e.slot) not in chosen]
            asked = [each for each in named + due if each.read.subject not in self._narrowed]
            binding = [each for each in asked if self._binds(each)]
            read = functools.partial(self._read, driver, call, [each.read for each in asked], {})
            if binding:
                found = await premises.patiently(driver, execution, read)
            else:
                try:
                    found = await read()
                except Unavailable:
                    return None
            self._named |= {e.read.subject: (e.read, found[e.read.subject]) for e in named if e.read.subject in found}
            if not (stale := [(each, how) for each in binding if (how := self._differences(each, found))]):
                self._confirmed = {(each.call, each.slot) for each in binding}
                return None
            # Another effect of this run may have made the change, so wait for it and check again.
            while any(state.sending[each.read.subject] for each, _ in stale) and not holds_up_a_loop(driver):
                await driver.wait(execution.changed, execution.changed.version, TICK_SECONDS)
                execution.check()
            if state.changes == changes:
                return self._tell(call, stale, found)

    def _compare_with_stopped(self, call: Call) -> None:
        """Ends the exemption of `since` if this call looks like another try at the one that was stopped."""
        if not 0 < self._since < LAST_NUMBER:
            return
        stopped = self._execution.read(lambda tx: calls.get(tx, self._lease.run_id, self._since))
        if stopped and stopped.kind is Kind.EFFECT:
            self._is_namesake = stopped.name == call.name
            pairs = itertools.product(_plain_forms(stopped), _plain_forms(call))
            if any(entity_names.is_same_act(*pair, same_effect=self._is_namesake) for pair in pairs):
                self._since = 0

    def _binds(self, premise: Premise) -> bool:
        """Whether a change in the premise stops this effect.

        If the handler of a stale payment pays another order, the premises about that other order still apply.
        """
        return premise.call > self._since or (self._is_namesake and premise.told is None)

    def _choose(self, call: Call, given: list[entity_names.Given]) -> tuple[list[Premise], list[Premise]]:
        """The premises to check: those that the effect names, and those due from sources where it names no entity."""
        execution, lease, words = self._execution, self._lease, self._state.words.copy()
        at, is_approved = call.ledger.seen_before or LAST_NUMBER, call.ledger.approval is not None
        narrowed = {read.source for read, _ in self._named.values() if read.subject in self._narrowed}

        def look(tx: Transaction, at: int = at) -> tuple[list[Premise], list[Premise]]:
            named, due = [], []
            for source, own in words.items():
                others = {word for other, theirs in words.items() if other != source for word in theirs} - own
                found, by_record = self._named_in(tx, source, given, own, others, at)
                named += found + by_record
                names_entity = source in narrowed or any(each.read.names_entity for each in found)
                if not names_entity and self._since < LAST_NUMBER:
                    due += stored.due(tx, lease.run_id, source, at, is_approved=is_approved)
                    due += stored.checked_by(tx, lease.run_id, source, call.number, at) if call.ledger.attempts else []
            unseen = functools.partial(premises.unseen, tx, lease.run_id, regions=self._regions)
            return named + unseen(named), due + unseen(due)

        both = execution.read(look)
        if 0 < call.number < lease.last_number:
            for found, later in zip(both, execution.read(lambda tx: look(tx, LAST_NUMBER)), strict=True):
                found += [each for each in later if each.call >= at and "inserted" in each.notes]
        named, due = (premises.informing(execution, lease, found, call.number) for found in both)
        read_anew = {each.read.source for each in due if each.checked_by in (None, call.number)}
        due = [
            each
            for each in due
            if each.call > self._since and is_still_due(each, call.name, has_read_since=each.read.source in read_anew)
        ]
        return [each for each in named if each.stage != QUIET], due

    def _named_in(
        self, tx: Transaction, name: str, given: list[entity_names.Given], own: set[str], others: set[str], at: int
    ) -> tuple[list[Premise], list[Premise]]:
        """The premises of one source that the effect names by a key, and those that it names by one of their records.

        Tables share numbers, so the second kind may be a coincidence, and must not spare other premises their check.
        """
        tokens = entity_names.names(given, own, others)
        if source := premises.source_of(self._execution, self._lease, name):
            tokens |= source.same_keys(tx, tokens)
        found = stored.named(tx, self._lease.run_id, name, tokens | {each.token for each in given}, at)
        records = [(each, alias) for each, alias in found if alias and not alias.subject]
        tables = {tuple(alias.words) for _, alias in records}
        every_word = others.union(*tables)
        of_table = {words: entity_names.names(given, words, every_word - {*words}) for words in tables}
        return (
            [e for e, alias in found if (not alias or alias.subject) and tokens.issuperset((alias or e.read).parts)],
            [each for each, alias in records if of_table[tuple(alias.words)].issuperset(alias.parts)],
        )

    def _source(self, read: Read) -> Source | None:
        return premises.source_of(self._execution, self._lease, read.source)

    async def _read(
        self, driver: Driver, call: Call, reads: Iterable[Read], barriers: dict[str, int]
    ) -> dict[str, Any]:
        """The current values by subject. All the views among the sources wait only once to catch up.

        A later try must be given the same `barriers`, or a source that takes longer than one try would never answer.
        """
        by_source: defaultdict[str, dict[str, Read]] = defaultdict(dict)
        for read in reads:
            by_source[read.source][read.subject] = read
        found: dict[str, Any] = {}
        with context.PlaceSwitch(context.Inside(f"the check before {call.name}", self._execution, self._lease)):
            # Sorting puts steps before views, so that the views are read as late as possible.
            for name, asked in sorted(by_source.items()):
                source = self._source(next(iter(asked.values())))
                gone = [Unreadable(f"the code that is loaded does not declare the {name}")] * len(asked)
                values = await source.again(driver, [*asked.values()], barriers) if source else gone
                found |= zip(asked, values, strict=True)
        return found

    def _differences(self, premise: Premise, found: dict[str, Any]) -> list[str]:
        value, source = found[premise.read.subject], self._source(premise.read)
        if isinstance(value, Unreadable):
            # A deploy may delete a read that no kept decision rests on.
            is_dropped = self._lease is self._execution.lease and not self._execution.replay.has_informed(premise.call)
            return [] if is_dropped or premise.notes.get("waived") == value.why else [value.why]
        return source.differences(premise.expected, value) if source and value != premise.expected else []

    def _tell(self, call: Call, stale: Sequence[tuple[Premise, list[str]]], found: dict[str, Any]) -> Stale:
        parts, differences = [], []
        for each, how in stale[:_MOST_SHOWN]:
            value, source = found[each.read.subject], self._source(each.read)
            opt_out = f"@app.{self._effect.decorator or 'effect'}(recheck=False) on {self._effect.name}"
            if isinstance(value, Unreadable):
                each.notes |= {"unreadable": value.why, "opt_out": opt_out}
            elif source:
                each.notes |= {"found": value, "opt_out": f"{source.opt_out(each.expected, value)}, or {opt_out}"}
            shown = source.shown(each.read) if source else each.read.source
            parts.append(f"{shown} has changed since call {each.call}: {'; '.join(how)}")
            differences += how
        premises.tell(self._execution, self._lease, [each for each, _ in stale], call, to_agent=self.is_for_agent)
        more = [f"{len(stale) - _MOST_SHOWN} more have changed"] * (len(stale) > _MOST_SHOWN)
        return Stale(". ".join([*dict.fromkeys(parts), *more]), differences, min(each.call for each, _ in stale))

    def passed(self, tx: Transaction, call: Call) -> None:
        """Records which premises this effect has checked, in the transaction of its intent."""
        if self._effect.recheck:
            stored.pass_(tx, self._lease.run_id, list(self._state.words), call)

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Marks the subjects that the effect names as changing, so that others wait before calling them stale."""
        state, subjects = self._state, list(self._named)
        with state.lock:
            state.sending.update(subjects)
        try:
            yield
        finally:
            with state.lock:
                state.sending -= Counter(subjects)
                state.changes += bool(subjects)

    async def take_in(self, driver: Driver, call: Call) -> None:
        """Updates the premises with what changed during an effect that succeeded at its first send.

        If their sources cannot be read, the premises stay as they are.
        """
        execution, state = self._execution, self._state
        before = {subject: value for subject, (_, value) in self._named.items() if not isinstance(value, Unreadable)}
        found: dict[str, Any] = {}
        order, most_rounds = [execution.lease.epoch, next(state.rereads)], None
        read = functools.partial(self._read, driver, call, [self._named[subject][0] for subject in before], {})
        for number in itertools.count(1):
            try:
                found = await read()
                break
            except Unavailable as unavailable:
                if number >= (most_rounds := most_rounds or unavailable.rounds):
                    return

        def may_have_changed(subject: str) -> bool:
            """Overlapping effects may cancel out, so an equal value is saved too: one may have recorded its change."""
            overlapped = state.sending[subject] > 1 or state.changes != self._changes_at_check
            return not isinstance(found[subject], Unreadable) and (overlapped or found[subject] != before[subject])

        def save(tx: Transaction) -> None:
            for subject in changed:
                for each in stored.about(tx, execution.run_id, self._named[subject][0], LAST_NUMBER):
                    was_true = (each.call, each.slot) in self._confirmed
                    taken_in = after_effect(each, before[subject], found[subject], order, was_true=was_true)
                    stored.save(tx, execution.run_id, [taken_in])

        if changed := [*filter(may_have_changed, found)]:
            await execution.write(driver, save, f"what {call.name} has changed")
