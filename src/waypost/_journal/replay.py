"""Matches the calls that a replay makes with those on record, and says when a new one may start."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from waypost._journal.records import Call
from waypost._journal.states import Kind, State

_Identity: TypeAlias = tuple[str, Kind, str, str]


@dataclass(slots=True)
class Request:
    """A call as the workflow makes it. The fields mean what they do in `Call`."""

    kind: Kind
    name: str
    digest: str
    scope: str
    after: int
    twin: int | None = None

    def call(self, number: int, state: State, at: float) -> Call:
        return Call(number, self.kind, self.name, self.digest, self.scope, self.after, self.twin, state, at)


def _identity(call: Call | Request) -> _Identity:
    return call.scope, call.kind, call.name, call.digest


class Replay:
    """The recorded calls that this execution has not claimed yet. Not thread-safe."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self.branched = False
        self._strict = True
        self._equal: dict[_Identity, dict[int, Call]] = {}
        self._twins: dict[tuple[_Identity, int, int], Call] = {}
        self._twins_made: Counter[tuple[_Identity, int]] = Counter()
        self._owed_steps: dict[tuple[str, str], dict[int, Call]] = {}
        self._owed_effects: dict[int, Call] = {}
        self._effects: list[Call] = []
        for call in calls:
            if call.entry:
                self._effects.append(call)
            identity = _identity(call)
            self._equal.setdefault(identity, {})[call.number] = call
            if call.twin is not None:
                self.branched = True
                self._twins.setdefault((identity, call.after, call.twin), call)
            if call.kind is Kind.STEP and not call.excused:
                self._owed_steps.setdefault((call.scope, call.name), {})[call.number] = call
            elif call.stands and not call.excused:
                self._owed_effects[call.number] = call

    def count_twin(self, request: Request) -> None:
        """Numbers a call made off the trunk. Twins are counted as they start, since they may finish in any order."""
        key = _identity(request), request.after
        request.twin = self._twins_made[key]
        self._twins_made[key] += 1

    def claim(self, request: Request) -> Call | None:
        identity = _identity(request)
        equal = self._equal.get(identity)
        call = self._choose(identity, equal, request) if equal else None
        if call and equal:
            del equal[call.number]
            self._owed_effects.pop(call.number, None)
            self._owed_steps.get((call.scope, call.name), {}).pop(call.number, None)
        return call

    def _choose(self, identity: _Identity, equal: dict[int, Call], request: Request) -> Call | None:
        if request.twin is None:
            call = next((call for call in equal.values() if call.twin is None), None)
        else:
            call = self._twins.get((identity, request.after, request.twin))
        if call and call.number in equal:
            return call
        return None if self._strict else next(iter(equal.values()))

    def loosen(self) -> bool:
        """Stops keeping equal calls for the branch that made them. For when that branch has not come for its own."""
        was_strict, self._strict = self._strict, False
        return was_strict

    def obstacles(self, request: Request) -> Collection[Call]:
        """The recorded calls that must be claimed before this unrecorded one may start."""
        owed = self._owed_steps.get((request.scope, request.name)) if request.kind is Kind.STEP else self._owed_effects
        return (owed or self._equal.get(_identity(request)) or {}).values()

    def owed_effects(self) -> Collection[Call]:
        return self._owed_effects.values()

    def unclaimed_effects(self) -> list[Call]:
        """With those that need no claim."""
        return [call for call in self._effects if call.number in self._equal[_identity(call)]]

    def cleared(self, call: Call) -> bool:
        """Whether claiming `call` removed the last obstacle of some kind of request."""
        if call.kind is Kind.STEP:
            return not self._owed_steps.get((call.scope, call.name))
        return not self._owed_effects

    def excuse_after(self, number: int) -> None:
        self._owed_effects = {n: call for n, call in self._owed_effects.items() if n < number}
