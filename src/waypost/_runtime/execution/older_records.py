"""Matches a call with a record that older code made of the same call.

The identity of such a record differs because the function had another name, an argument was not ignored yet, or a class
lacked a field that now has its default. The record is never rewritten, so the older code can still replay it.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast
from weakref import WeakKeyDictionary

from waypost._errors import Undecodable, Unstorable
from waypost._journal.documents import tree_of
from waypost._journal.records import Call
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind
from waypost._runtime.declarations.base import Definition
from waypost._runtime.execution import context
from waypost._values import blobs
from waypost._values.added_fields import Defaults, Shape
from waypost._values.codec import Codec, Fingerprint, Origin
from waypost._values.encoding import Select


@dataclass
class _Learnt:
    """What the searches of one replay have found so far."""

    shapes: dict[Shape, None] = field(default_factory=dict)
    misses: Counter[str] = field(default_factory=Counter)
    identities: dict[tuple[str, str], set[tuple[str, str]]] = field(default_factory=dict)
    indexes: dict[Hashable, Callable[[Call], Iterable[Hashable]]] = field(default_factory=dict)


_learnt: WeakKeyDictionary[Replay, _Learnt] = WeakKeyDictionary()


def claim(replay: Replay, request: Request, fingerprint: Fingerprint, salt: str) -> Call | None:
    """Claims the request's record, whether its identity is the same or an older one. Hold the execution's lock."""
    ahead = replay.next_in_line()
    if not (ahead and fingerprint.origin) or (ahead.digest == request.digest and ahead.name == request.name):
        return replay.claim(request)
    if request.twin is not None and (exact := replay.claim(request)):
        return exact
    # A run may have made the same call before and after a deploy. The earlier record belongs to the earlier call.
    exact = replay.first_by(_identity, (request.scope, request.kind, request.name, request.digest))
    is_in_place = exact is not None and exact.after == request.after
    with context.PlaceSwitch(None):  # a default's factory, such as `waypost.now`, must not make a call of its own
        older = None if is_in_place else _Search(replay, request, fingerprint, salt).best()
    if older is None or (exact and request.twin is None and exact.number < older.number):
        return replay.claim(request)
    twin = older.twin if request.twin is not None and older.after == request.after else request.twin
    if call := replay.claim(replace(request, name=older.name, digest=older.digest, twin=twin)):
        _learnt[replay].identities.setdefault((request.name, request.digest), set()).add((call.name, call.digest))
    return call or replay.claim(request)


def names_of(request: Request, fingerprint: Fingerprint) -> list[str]:
    """The request's name, and then its former names."""
    owner = fingerprint.origin and fingerprint.origin[2]
    if owner and request.name in (owner.name, f"{owner.name}.unchanged"):
        return [name + request.name.removeprefix(owner.name) for name in owner.names]
    return [request.name]


def identities(replay: Replay, definition: Definition, digest: str) -> set[tuple[str, str]]:
    """The names and digests under which the run is known to have recorded a call."""
    found = _learnt[replay].identities.get((definition.name, digest), ()) if replay in _learnt else ()
    return {*found, *((name, digest) for name in definition.names)}


def _named(call: Call) -> Iterable[Hashable]:
    return [(call.scope, call.kind, call.name)]


def _identity(call: Call) -> Iterable[Hashable]:
    return _placed(call, call.digest)


def _placed(call: Call, mark: Hashable) -> Iterable[Hashable]:
    key = call.scope, call.kind, call.name, mark
    return key, (key, call.after), (key, call.after, call.twin)


def _parts(compared: Mapping[str, list[str]], ignored: frozenset[str]) -> Hashable:
    return tuple(sorted((name, *part) for name, part in compared.items() if name not in ignored))


def _by_arguments(codec: Codec, owner: Definition | None, names: list[str], call: Call) -> Iterable[Hashable]:
    """Indexes an effect by its stored arguments as today's code reads them, and another call by each argument's digest.

    An effect whose credentials are not stored is like another call.
    """
    if call.name not in names or (owner and owner.match_on):
        return ()
    ignored = owner.uncompared if owner else frozenset()
    if call.entry:
        with contextlib.suppress(Undecodable, Unstorable):
            trees = (call.entry.approval and call.entry.approval.requested) or blobs.unpack(call.args or b"")
            kept = {name: tree for name, tree in trees.items() if name not in ignored}
            arguments, lacking = codec.load_arguments(blobs.pack(kept), owner.annotations if owner else {}, {})
            if not lacking:
                return _placed(call, codec.present_digest(arguments))
    compared = tree_of(call.compared) or {}
    return _placed(call, _parts(compared, ignored)) if ignored.intersection(compared) else ()


class _Search:
    def __init__(self, replay: Replay, request: Request, fingerprint: Fingerprint, salt: str) -> None:
        self._replay, self._request, self._fingerprint, self._salt = replay, request, fingerprint, salt
        self._codec, self._values, self._owner = cast(Origin, fingerprint.origin)
        self._names = names_of(request, fingerprint)

    def best(self) -> Call | None:
        replay, request = self._replay, self._request
        if not any(replay.first_by(_named, (request.scope, request.kind, name)) for name in self._names):
            return None
        learnt = _learnt.setdefault(replay, _Learnt())
        by_arguments = functools.partial(_by_arguments, self._codec, self._owner, self._names)
        self._index = learnt.indexes.setdefault((self._codec, self._owner, request.name), by_arguments)
        found = list(self._records_of(self._fingerprint))
        if request.kind in (Kind.EFFECT, Kind.EMIT):
            found += self._records(self._index, self._codec.present_digest(self._values))
        is_settled = any(call.after == request.after for call in found)
        if not is_settled and (defaults := Defaults(self._values, self._codec.catalog)):
            found += self._in_older_shapes(defaults, learnt)
        return min((call for call in found if not self._is_exact(call)), key=self._rank, default=None)

    def _in_older_shapes(self, defaults: Defaults, learnt: _Learnt) -> list[Call]:
        def look_up(select: Select) -> list[Call]:
            older = self._codec.reshaped(self._fingerprint, self._salt, select)
            return [] if older.digest == self._fingerprint.digest else list(self._records_of(older))

        name = self._request.name
        match = defaults.search(look_up, dict.fromkeys([*learnt.shapes, *defaults.shapes(learnt.misses[name])]))
        if match is None:
            learnt.misses[name] += 1
            return []
        learnt.shapes[match[0]], learnt.misses[name] = None, 0
        return match[1]

    def _is_exact(self, call: Call) -> bool:
        return (call.name, call.digest) == (self._request.name, self._request.digest)

    def _rank(self, call: Call) -> tuple[bool, bool, int]:
        if (request := self._request).twin is None:
            return False, call.twin is not None, call.number
        # Calls that differed in an argument which is now ignored were not counted as twins, so their order decides.
        was_apart = bool(self._owner and self._owner.uncompared.intersection(tree_of(call.compared) or ()))
        return call.after != request.after, was_apart or call.twin != request.twin, call.number

    def _records_of(self, fingerprint: Fingerprint) -> Iterator[Call]:
        yield from self._records(_identity, fingerprint.digest)
        if self._owner and self._owner.uncompared:
            yield from self._records(self._index, _parts(fingerprint.arguments, self._owner.uncompared))

    def _records(self, index: Callable[[Call], Iterable[Hashable]], mark: Any) -> Iterator[Call]:
        request = self._request
        for name in self._names:
            key = request.scope, request.kind, name, mark
            places = (key, (key, request.after), (key, request.after, request.twin))
            yield from filter(None, (self._replay.first_by(index, place) for place in places))
