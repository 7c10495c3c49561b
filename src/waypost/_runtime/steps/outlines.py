"""Finds the record that stands for an integration's model request, when no record equals that request.

The request's record stores two more digests. `said` covers its messages without the system prompt. `point` also leaves
out what the tools returned, so it names a point in a conversation. Format 1 stored neither, so its records are found by
their order, and only where no other run of an agent can have made them.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from waypost._errors import Undecodable
from waypost._journal.records import Call
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind, State
from waypost._values import blobs
from waypost._values.codec import Fingerprint


class Part(NamedTuple):
    """A message, or a part of one. System messages have no part."""

    side: Literal["user", "model", "tool"]
    fixed: Any
    result: Any = None
    """What a tool returned, which new code may render differently."""


@dataclass(frozen=True)
class Outline:
    """How an integration describes a request to a model."""

    parts: Callable[[], Sequence[Part]]
    stem: str
    """The step's name, without the dot and the model's id that may end it."""
    agent_in: str = ""
    """The argument that names the agent, if the step's name does not."""


class _Answers:
    """The records that a replay has given to model requests."""

    def __init__(self) -> None:
        self.by_point: dict[tuple[str, str], list[Call]] = {}
        self.first: dict[int, int] = {}
        """For a record of format 1, the first record of the same run of an agent."""
        self.after: dict[tuple[str, int], set[int]] = {}
        """For a scope and a predecessor, the `first` of each such record that was made there."""


_answers: "WeakKeyDictionary[Replay, _Answers]" = WeakKeyDictionary()


class ModelRequest:
    """Hold the execution's lock for every method but `stamp`."""

    def __init__(self, outline: Outline, fingerprint: Fingerprint, digest: Callable[[dict[str, Any]], str]) -> None:
        self._outline, self._arguments, self._digest = outline, fingerprint.arguments, digest

    @functools.cached_property
    def _parts(self) -> Sequence[Part]:
        return self._outline.parts()

    def _point_of(self, parts: Sequence[Part]) -> str:
        return self._digest({"messages": [[part.side, part.fixed] for part in parts]})

    @functools.cached_property
    def _point(self) -> str:
        return self._point_of(self._parts)

    @functools.cached_property
    def _said(self) -> str:
        return self._digest({"point": self._point, "messages": [part.result for part in self._parts]})

    @functools.cached_property
    def _turn(self) -> tuple[str, bool]:
        """The point at which the model was last asked, and whether only its reply and tools' results came since."""
        parts, at = self._parts, len(self._parts)
        while at and parts[at - 1].side != "model":
            at -= 1
        is_tools_only = {part.side for part in parts[at:]} == {"tool"}
        while at and parts[at - 1].side == "model":
            at -= 1
        return self._point_of(parts[:at]), is_tools_only

    def stamp(self, call: Call) -> None:
        call.args = blobs.pack(fields_of(call.args) | {"point": self._point, "said": self._said})

    def note_answer(self, replay: Replay, call: Call) -> None:
        answers, point = _answers.setdefault(replay, _Answers()), fields_of(call.args).get("point")
        if point is None:
            previous = self._previous(replay, call.scope, call.after)
            first = answers.first[call.number] = answers.first.get(previous.number, 0) if previous else call.number
            answers.after.setdefault((call.scope, call.after), set()).add(first)
        answers.by_point.setdefault((call.scope, point or self._point), []).append(call)

    def records(self, replay: Replay, request: Request, newest: int, was_kept: Callable[[Call], bool]) -> list[Call]:
        """The records that may stand for the request. `newest` is the newest call whose outcome the workflow had."""
        equal = self._under(replay, request.scope, "digest", request.digest)
        at_point = self._under(replay, request.scope, "point", self._point)
        if same := equal or [call for call in at_point if fields_of(call.args)["said"] == self._said]:
            return same
        if (previous := self._previous(replay, request.scope, request.after)) is None:
            return []
        found = at_point or self._next_in_order(replay, previous)
        if len(_answers[replay].by_point[request.scope, self._turn[0]]) > 1:
            found = [call for call in found if call.after == request.after]
        return [call for call in found if was_kept(call) or _had_these_results(replay, previous, call, newest)]

    def _under(self, replay: Replay, *key: Hashable) -> list[Call]:
        stem, agent = self._outline.stem, self._outline.agent_in
        return [
            call
            for call in replay.under(_keys, key)
            if f"{call.name}.".startswith(f"{stem}.")
            and (not agent or fields_of(call.compared).get(agent, [""])[0] == self._arguments[agent][0])
        ]

    def _previous(self, replay: Replay, scope: str, after: int) -> Call | None:
        """The record of the model's last reply. Where several conversations read the same, the caller's own."""
        found = _answers.setdefault(replay, _Answers()).by_point.get((scope, self._turn[0]), [])
        if len(found) > 1:
            found = [call for call in found if after in (call.after, call.number)]
        return found[0] if len(found) == 1 else None

    def _next_in_order(self, replay: Replay, previous: Call) -> list[Call]:
        """Depending on its task, a framework's next request follows the previous one or shares its predecessor."""
        answers, scope, places = _answers[replay], previous.scope, (previous.after, previous.number)
        if not self._turn[1] or answers.after.get((scope, previous.after)) != {answers.first.get(previous.number)}:
            return []
        found = [call for after in places for call in self._under(replay, scope, "after", after)]
        earliest = min(found, key=lambda call: call.number, default=None)
        return [earliest] if earliest and earliest.number > previous.number else []


def _had_these_results(replay: Replay, previous: Call, call: Call, newest: int) -> bool:
    """Whether the workflow has no outcome that it lacked at `call`, and lacks none that the last tools then had."""
    skipped = (replay.unclaimed.get(number) for number in range(max(newest, previous.number) + 1, call.number))
    places = previous.after, previous.number
    return newest < call.number and not any(each and each.after in places and not each.excused for each in skipped)


def _keys(call: Call) -> Iterable[Hashable]:
    if call.kind is Kind.STEP and call.state is State.DONE and not call.excused:
        point = fields_of(call.args).get("point")
        yield call.scope, "digest", call.digest
        yield (call.scope, "point", point) if point else (call.scope, "after", call.after)


def fields_of(blob: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(Undecodable):
        return dict(blobs.unpack(blob)) if blob else {}
    return {}
