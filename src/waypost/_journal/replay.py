"""Matches the calls that a replay makes with the recorded ones, and says when a new call may start.

Calls are matched by *identity* (scope, kind, name and digest of the arguments) and not by position, so concurrent tasks
may make them in any order. Among records with one identity, a task or thread gets the one that it made itself, which is
known by its predecessor (`after`) and its `twin` number.

A call with no record may start only when the replay *owes* nothing that it might duplicate. A new effect waits until
every standing effect has been claimed. A new timer, child, loop or write to the store waits for those with its name in
its scope. For example, if `pay(100)` is recorded and the replay asks for `pay(120)`, the new call does not start. Any
other step changes nothing, so with new arguments it simply runs.
"""

import bisect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from waypost._journal.records import Call, scopes_around
from waypost._journal.states import Kind, State

_Identity: TypeAlias = tuple[str, Kind, str, str]
_Bucket: TypeAlias = OrderedDict[int, Call]
"""Calls by number, earliest first. A plain dict becomes slow to iterate once its first keys have been removed."""

_OWED_BY_NAME = frozenset({Kind.STEP, Kind.TIMER, Kind.CHILD, Kind.LOOP})
_ACTS = frozenset({Kind.EFFECT, Kind.UNDO, Kind.EMIT})
_WORK = _ACTS | {Kind.CHILD, Kind.LOOP}
"""The kinds of calls that block the run if a replay makes them with other arguments."""


@dataclass(slots=True)
class Request:
    """A call as the workflow makes it. The fields mean what they do in `Call`."""

    kind: Kind
    name: str
    digest: str
    scope: str
    after: int
    twin: int | None = None
    writes: bool = False
    """For a step: whether it changes the store, as a memory's `put` does, and so must not run with new arguments."""

    def call(self, number: int, state: State, at: float) -> Call:
        return Call(number, self.kind, self.name, self.digest, self.scope, self.after, self.twin, state, at)


def _identity(call: Call | Request) -> _Identity:
    return call.scope, call.kind, call.name, call.digest


class _Index:
    """The unclaimed calls, indexed in each of the ways that a request looks them up."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self.equal: defaultdict[_Identity, _Bucket] = defaultdict(OrderedDict)
        self.twins: dict[tuple[_Identity, int, int], Call] = {}
        self.owed_by_name: defaultdict[tuple[str, Kind, str], _Bucket] = defaultdict(OrderedDict)
        self.owed_effects: _Bucket = OrderedDict()
        self.barring: defaultdict[tuple[Kind, str], _Bucket] = defaultdict(OrderedDict)
        """Effects with `bars_namesakes`, regardless of scope: a retry may reach the same work in a new child or loop.
        """
        self.inside: defaultdict[str, list[Call]] = defaultdict(list)
        self.choices: dict[_Identity, _Groups] = {}
        self.awaited = {id(self.owed_effects)}
        """The ids of the buckets that some caller may be waiting to see empty."""
        for call in calls:
            self._add(call)

    def _add(self, call: Call) -> None:
        identity = _identity(call)
        self.equal[identity][call.number] = call
        if call.twin is not None:
            self.twins.setdefault((identity, call.after, call.twin), call)
        if call.kind in _OWED_BY_NAME and not call.excused:
            self.owed_by_name[identity[:3]][call.number] = call
        elif call.stands and (not call.excused or call.kind is Kind.UNDO):
            self.owed_effects[call.number] = call
        elif call.stands and call.ledger.bars_namesakes:
            self.barring[identity[1:3]][call.number] = call
        for scope in scopes_around(call.scope) if call.scope else ():
            self.inside[scope].append(call)

    def remove(self, call: Call) -> bool:
        """Removes a call. Returns whether that emptied a bucket which some caller may be waiting for."""
        identity, cleared = _identity(call), False
        named = self.barring.get(identity[1:3]) if call.entry else self.owed_by_name.get(identity[:3])
        for bucket in (self.equal[identity], self.owed_effects, named):
            if bucket and bucket.pop(call.number, None) and not bucket:
                cleared |= id(bucket) in self.awaited
        return cleared


class _Groups:
    """Calls grouped under each key that `keys_of` gives for them. Claimed calls are dropped lazily."""

    def __init__(
        self, calls: Iterable[Call], keys_of: Callable[[Call], Iterable[Hashable]], unclaimed: Collection[int]
    ) -> None:
        self._unclaimed = unclaimed
        self._groups: defaultdict[Hashable, deque[Call]] = defaultdict(deque)
        for call in calls:
            for key in keys_of(call):
                self._groups[key].append(call)

    def first(self, key: Hashable) -> Call | None:
        group = self._groups.get(key)
        while group and group[0].number not in self._unclaimed:
            group.popleft()
        return group[0] if group else None

    def all(self, key: Hashable) -> list[Call]:
        return [call for call in self._groups.get(key, ()) if call.number in self._unclaimed]


def _place(call: Call) -> int | None:
    """The only predecessor after which this call can be claimed, or None if it has no such limit.

    A retry adds calls in the middle of a run. A new `now()` there must not take the recorded value of a later one.
    """
    return call.after if call.kind is Kind.VALUE and call.excused else None


def _predecessor(call: Call) -> Iterable[Hashable]:
    return (call.after,) if call.excused else (call.after, (call.scope, call.after))


def _sagas_and_target(call: Call) -> Iterable[Hashable]:
    return (*call.entry.sagas, call.entry.undoes) if call.entry else ()


class Replay:
    """The recorded calls that this execution has not claimed yet. Not thread-safe.

    Most replays make their calls in the recorded order, so each index is built only when it is first needed.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.unclaimed = {call.number: call for call in calls if not (call.entry and call.entry.withdrawn)}
        self.is_concurrent = any(call.twin is not None for call in self.unclaimed.values())
        self._numbers = {0, *self.unclaimed}
        self._line = list(reversed(self.unclaimed.values()))
        self._last = next((call.number for call in self._line if call.kind is not Kind.VALUE and not call.excused), 0)
        self.newest = 0
        """The highest number among the calls that were handed over out of line, or are new."""
        self.relied_before = 0
        """A decision has been kept that may rest on any read below this number, even on one that stays unclaimed."""
        self.changed_message = ""
        """For the report of a divergence: the first message of a conversation that differs from the stored one."""
        self.kept: dict[tuple[str, str, str], Call] = {}
        """By their scope, name and digest, the decisions that a request with other arguments has claimed."""
        self._strict = True
        self._cleared = False
        self._places = [(call.scope, call.after) for call in calls]
        self._points: defaultdict[str, set[int]] | None = None
        self._last_built: dict[str | None, int] | None = None
        self._twins_made: dict[str, Counter[tuple[_Identity, int]]] = {}
        self._counted_inside: dict[str, set[str]] = {}
        """For each scope, the scopes in it that have counts."""
        self._built: _Index | None = None
        self._grouped: dict[object, _Groups] = {}

    def _by(self, keys_of: Callable[[Call], Iterable[Hashable]]) -> _Groups:
        if keys_of not in self._grouped:
            self._grouped[keys_of] = _Groups(self.unclaimed.values(), keys_of, self.unclaimed)
        return self._grouped[keys_of]

    @property
    def _index(self) -> _Index:
        self._built = self._built or _Index(self.unclaimed.values())
        return self._built

    def next_in_line(self) -> Call | None:
        """The earliest unclaimed call. If a request on the trunk is equal to it, that is its record."""
        line = self._line
        while line and line[-1].number not in self.unclaimed:
            line.pop()
        return line[-1] if line else None

    @property
    def is_catching_up(self) -> bool:
        """Whether the run's last recorded call is still ahead, so that a new call is inserted into its past."""
        return self._last in self.unclaimed

    def has_departed_at(self, number: int, *, on_trunk: bool, strictly: bool) -> bool:
        """Whether the replay has had other outcomes than the execution that went on from the call with this number.

        It has if a record up to that call is unclaimed, or if it has seen a newer one than the next. With `strictly`,
        it also has if the next record is not this caller's next call, as that may be a read which a deploy inserted.
        """
        if (earliest := self.next_in_line()) and earliest.number <= number:
            return True
        line = self._line
        for place in range(bisect.bisect_left(line, -number, key=lambda call: -call.number) - 1, -1, -1):
            if (later := line[place]).number in self.unclaimed:
                is_next = later.after == number and (later.twin is None or not on_trunk)
                return self.newest > later.number or (strictly and not is_next)
        return True

    def has_informed(self, number: int, effect: int = 0) -> bool:
        """Whether the read with this number can have influenced what the workflow does now, or that recorded effect."""
        call = self.unclaimed.get(number)
        return call is None or (number < max(self.relied_before, effect) and not call.excused)

    def under(self, keys_of: Callable[[Call], Iterable[Hashable]], key: Hashable) -> list[Call]:
        """The unclaimed calls for which `keys_of` gives this key."""
        return self._by(keys_of).all(key)

    def points_in(self, scope: str) -> set[int]:
        """The predecessors of the calls that were recorded in this scope."""
        if self._points is None:
            self._points = defaultdict(set)
            for its_scope, after in self._places:
                self._points[its_scope].add(after)
        return self._points.get(scope, set())

    def has_built_on(self, scope: str, number: int) -> bool:
        """Whether the run went on from this call to an effect, a child, a loop or a call on the scope's trunk."""
        if self._last_built is None:
            self._last_built = {
                None if call.kind in _WORK else call.scope: call.number
                for call in self.unclaimed.values()
                if call.kind in _WORK or call.twin is None
            }
        return number < max(self._last_built.get(None, 0), self._last_built.get(scope, 0))

    def count_twin(self, request: Request) -> None:
        """Sets the `twin` of a call made off the trunk.

        Twins are counted as they start, as they may end in any order.
        """
        self.is_concurrent = True
        request.twin = self.count(request)

    def count(self, request: Request) -> int:
        """How many equal requests with the same predecessor came before this one."""
        if request.scope not in self._twins_made:
            self._twins_made[request.scope] = Counter()
            for outer in scopes_around(request.scope):
                self._counted_inside.setdefault(outer, set()).add(request.scope)
        made, key = self._twins_made[request.scope], (_identity(request), request.after)
        made[key] += 1
        return made[key] - 1

    def forget(self, scope: str) -> None:
        """Drops the counts of a finished scope, which would otherwise pile up in an endless loop."""
        for inner in list(self._counted_inside.get(scope, ())):
            del self._twins_made[inner]
            for outer in scopes_around(inner):
                self._counted_inside[outer].remove(inner)
                if not self._counted_inside[outer]:
                    del self._counted_inside[outer]

    def claim(self, request: Request) -> Call | None:
        """Removes and returns the record that matches the request, if there is one."""
        identity, call = _identity(request), self.next_in_line()
        if call and (self.is_concurrent or call.excused or _identity(call) != identity):
            equal = self._index.equal.get(identity)
            call = self._choose(identity, equal, request) if equal else None
        return call and self.claim_number(call.number)

    def has(self, scope: str, kind: Kind, name: str, digest: str) -> bool:
        return bool(self.unclaimed and self._index.equal.get((scope, kind, name, digest)))

    def first_by(self, keys_of: Callable[[Call], Iterable[Hashable]], key: Hashable) -> Call | None:
        """The earliest unclaimed call that has `key` among its `keys_of`. Each such function gets an index."""
        return self._by(keys_of).first(key)

    def claim_number(self, number: int) -> Call | None:
        call = self.unclaimed.pop(number, None)
        if call and self._built:
            self._cleared |= self._built.remove(call)
        return call

    def is_followed(self, number: int) -> bool:
        """Whether the task or thread that made this call has a later call that is still unclaimed."""
        return self._by(_predecessor).first(number) is not None

    def has_passed(self, scope: str, after: int) -> bool:
        """Whether an earlier execution went on from this point to a call that has not been replayed yet."""
        call = self._by(_predecessor).first((scope, after)) if self.is_concurrent else self.next_in_line()
        return call is not None and (call.scope, call.after) == (scope, after) and not call.excused

    def inside(self, scope: str) -> list[Call]:
        return [call for call in self._index.inside.get(scope, ()) if call.number in self.unclaimed]

    def claim_scope(self, scope: str, which: Callable[[Call], bool] = bool) -> list[Call]:
        """Claims the calls in a finished scope, which need not be replayed."""
        return [call for call in self.inside(scope) if which(call) and self.claim_number(call.number)]

    def put_back(self, calls: Iterable[Call]) -> None:
        """Makes calls unclaimed again, for a scope whose code is about to run once more."""
        if not (calls := list(calls)):
            return
        again = Replay(sorted([*calls, *self.unclaimed.values()], key=lambda call: call.number))
        self.unclaimed, self._line, self._built, self._grouped = again.unclaimed, again._line, None, {}
        self._numbers |= again._numbers

    def _choose(self, identity: _Identity, equal: _Bucket, request: Request) -> Call | None:
        """Among equal records, the one that the request's own caller made, or else the earliest that any may claim."""
        if request.twin is not None:
            call = self._index.twins.get((identity, request.after, request.twin))
            if call and call.number in equal:
                return call
        elif (call := next(iter(equal.values()))).twin is None and _place(call) is None:
            return call
        choices = self._index.choices
        if identity not in choices:
            choices[identity] = _Groups(equal.values(), self._open_to, self.unclaimed)
        for group in ["trunk"] * (request.twin is None) + ["stray" if self._strict else "any"]:
            firsts = [choices[identity].first((group, place)) for place in (None, request.after)]
            if call := min(filter(None, firsts), key=lambda call: call.number, default=None):
                return call
        return None

    def _open_to(self, call: Call) -> Iterable[Hashable]:
        # A call is a stray if its predecessor was set aside, because it then belongs to no caller.
        groups = {"any": True, "trunk": call.twin is None, "stray": call.after not in self._numbers}
        return [(group, _place(call)) for group, belongs in groups.items() if belongs]

    def loosen(self) -> bool:
        """Lets any caller claim any equal record, as a last resort. Returns False if that was already allowed."""
        was_strict, self._strict = self._strict, False
        return was_strict

    def obstacles(self, request: Request) -> Collection[Call]:
        """The recorded calls that must be claimed before this unrecorded one may start."""
        identity = _identity(request)
        index = self._index
        effects = (index.owed_effects or index.barring.get(identity[1:3])) if request.kind in _ACTS else None
        namesakes = index.owed_by_name.get(identity[:3]) if request.writes or request.kind is not Kind.STEP else None
        if bucket := effects or namesakes or index.equal.get(identity):
            index.awaited.add(id(bucket))
            return bucket.values()
        return ()

    def unclaimed_named(self, scope: str, kind: Kind, name: str, *, unless: str) -> list[Call]:
        """The owed calls with this scope, kind and name, or none at all if one has the digest `unless`."""
        if self._index.equal.get((scope, kind, name, unless)):
            return []
        bucket = self._index.owed_by_name.get((scope, kind, name))
        return list(bucket.values()) if bucket else []

    def owed_effects(self) -> Collection[Call]:
        """The unclaimed effects that must be claimed before a new effect may start or the run may end."""
        return self._index.owed_effects.values()

    def owes(self, call: Call) -> bool:
        return call.number in self._index.owed_effects

    def owes_before(self, number: int) -> bool:
        return next(iter(self._index.owed_effects), number) < number

    def unclaimed_effects(self) -> list[Call]:
        """All unclaimed effects, including those that need not be claimed."""
        return [call for call in self.unclaimed.values() if call.entry]

    def members_of(self, saga_id: str) -> list[Call]:
        """The unclaimed effects that were made inside this saga."""
        return self._by(_sagas_and_target).all(saga_id)

    def undos_of(self, number: int) -> list[Call]:
        """The unclaimed undos of this effect."""
        return self._by(_sagas_and_target).all(number)

    def cleared(self) -> bool:
        """Whether a claim has removed the last obstacle of a request that may be waiting, since this was last asked."""
        cleared, self._cleared = self._cleared, False
        return cleared

    def excuse_after(self, number: int) -> None:
        """Stops owing the effects from this call on, which an error may have kept the replay from reaching."""
        owed = self._index.owed_effects
        for later in [n for n, call in owed.items() if n >= number and call.kind is not Kind.UNDO]:
            del owed[later]
