"""Two runs side by side."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from waypost._errors import WrongState
from waypost._journal import documents, report
from waypost._journal.records import Call, Run, check_id
from waypost._journal.states import ERRORS, Kind, Reason, Status
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.store import Store
from waypost._store.tables import calls
from waypost._values import display

_SHOWN = (Kind.STEP, Kind.EFFECT, Kind.UNDO, Kind.EMIT, Kind.MESSAGE, Kind.TIMER, Kind.CHILD)
_COLUMN = 56
_CONTEXT = 2
_WINDOW = 500


class Side(NamedTuple):
    run: Run
    calls: Sequence[Call]

    @property
    def shown(self) -> list[Call]:
        """Its calls, without requests that it withdrew. The one at which a fork has stopped counts."""
        stopped_at = self.run.detail.get("calls", ()) if self.run.reason is Reason.WOULD_SEND else ()
        return [
            call
            for call in self.calls
            if call.kind in _SHOWN and (not (call.entry and call.entry.withdrawn) or call.number in stopped_at)
        ]

    @property
    def effects(self) -> list[Call]:
        return [call for call in self.shown if call.entry]

    @property
    def result(self) -> Any:
        return display.shown(documents.tree_of(self.run.outcome)) if self.run.status is Status.COMPLETED else None

    @property
    def error(self) -> str | None:
        return documents.error_text(self.run.outcome, *self.calls[-20:]) if self.run.status is Status.FAILED else None

    @property
    def ending(self) -> str:
        if self.run.status is Status.COMPLETED:
            return f"completed with {display.preview(documents.tree_of(self.run.outcome))}"
        if self.error:
            return f"failed with {self.error}"
        return f"{self.run.status}{f' ({self.run.reason})' if self.run.reason else ''}"

    def to_json(self) -> dict[str, Any]:
        facts = {"result": self.result, "error": self.error, "tokens": self.run.tokens, "cost": self.run.cost}
        return documents.of_run(self.run) | facts


def _identity(call: Call) -> tuple[Kind, str, str]:
    return call.kind, call.name, call.digest


def _is_same_value(one: bytes | None, other: bytes | None) -> bool:
    trees = documents.tree_of(one), documents.tree_of(other)
    return one == other or (None not in trees and display.plain(trees[0]) == display.plain(trees[1]))


def _beyond(these: Sequence[Call], those: Sequence[Call]) -> list[Call]:
    """Those of `these` calls that have no equal among `those`, in any order."""
    left = Counter(map(_identity, those))
    found = []
    for call in these:
        left[_identity(call)] -= 1
        found += [call] * (left[_identity(call)] < 0)
    return found


def _alignment(first: list[Any], second: list[Any]) -> Iterator[tuple[str, int, int, int, int]]:
    """Opcodes as difflib gives them. That takes quadratic time, so it gets a window at a time."""
    one = other = 0
    while one < len(first) or other < len(second):
        windows = first[one : one + _WINDOW], second[other : other + _WINDOW]
        for tag, a, b, c, d in difflib.SequenceMatcher(None, *windows, autojunk=False).get_opcodes():
            yield tag, one + a, one + b, other + c, other + d
        one, other = one + len(windows[0]), other + len(windows[1])


class Diff:
    """How two runs differ in their calls, their effects and their endings. `str()` sets them side by side."""

    def __init__(self, first: Side, second: Side) -> None:
        self._first, self._second = first, second
        self._removed = _beyond(first.effects, second.effects)
        self._added = _beyond(second.effects, first.effects)

    @property
    def same_effects(self) -> bool:
        """Whether both asked for the same effects with the same arguments, in any order."""
        return not (self._removed or self._added)

    @property
    def same_ending(self) -> bool:
        """Whether both have the same status, and the same result or error."""
        first, second = self._first, self._second
        if first.run.status is not second.run.status or first.error != second.error:
            return False
        return first.run.status is not Status.COMPLETED or _is_same_value(first.run.outcome, second.run.outcome)

    @property
    def same(self) -> bool:
        """Whether their calls, the outcomes of those, and their endings are all equal."""
        return self.same_ending and all(change == "same" for change, _, _ in self._pairs())

    def _pairs(self) -> Iterator[tuple[str, Call | None, Call | None]]:
        """Lines the calls up by kind and name, so that a call with other arguments is beside its counterpart."""
        first, second = self._first.shown, self._second.shown
        for tag, *at in _alignment(*([(call.kind, call.name) for call in side] for side in (first, second))):
            for one, other in zip_longest(first[at[0] : at[1]], second[at[2] : at[3]]):
                if tag != "equal":
                    yield from [("removed", one, None)] * bool(one) + [("added", None, other)] * bool(other)
                elif one.digest != other.digest:
                    yield "arguments", one, other
                else:
                    yield "same" if _is_same_value(one.outcome, other.outcome) else "outcome", one, other

    def to_json(self) -> dict[str, Any]:
        first, second = self._first.run.id, self._second.run.id
        return {
            "first": self._first.to_json(),
            "second": self._second.to_json(),
            "same": self.same,
            "same_effects": self.same_effects,
            "same_ending": self.same_ending,
            "calls": [
                {
                    "change": change,
                    "first": one and documents.of_call(one, first),
                    "second": other and documents.of_call(other, second),
                }
                for change, one, other in self._pairs()
            ],
        }

    def effect_lines(self) -> list[str]:
        """The effects that only the first run (-) or only the second (+) asked for."""
        sides = ("-", self._removed), ("+", self._added)
        return [f"{sign} {report.described(call, 200)}" for sign, found in sides for call in found]

    def to_text(self, *, everything: bool = False) -> str:
        """Without `everything`, long stretches of equal calls are only counted."""
        pairs, sides = list(self._pairs()), (self._first, self._second)
        changed = [at for at, pair in enumerate(pairs) if pair[0] != "same"]
        near = {at + by for at in changed for by in range(-_CONTEXT, _CONTEXT + 1)}
        lines, hidden = [_line(" ", *(_title(side.run) for side in sides))], 0
        for at, (change, one, other) in enumerate([*pairs, ("end", None, None)]):
            if change == "same" and not (everything or at in near):
                hidden += 1
                continue
            lines += [f"  ({hidden} equal)"] * bool(hidden)
            hidden, sign = 0, {"same": " ", "removed": "-", "added": "+"}.get(change, "~")
            lines += [_line(sign, _cell(one), _cell(other))] * (change != "end")
        lines.append(_line(" " if self.same_ending else "~", *(side.ending for side in sides)))
        if any(side.run.tokens or side.run.cost != "0" for side in sides):
            lines.append(_line(" ", *(f"{side.run.tokens} tokens, cost {side.run.cost}" for side in sides)))
        summary = ["Their effects differ:", *report.indented(self.effect_lines())]
        return report.text([*lines, "", *(["Their effects are the same."] if self.same_effects else summary)])

    def __str__(self) -> str:
        return self.to_text()


def _title(run: Run) -> str:
    return f"Run {run.id}{f', a fork of {run.fork.origin}' if run.fork else ''}"


def _cell(call: Call | None) -> str:
    if call is None:
        return ""
    if call.state in ERRORS or not call.outcome:
        outcome = f": {call.state}".replace("_", " ")
    else:
        outcome = f" -> {display.preview(documents.result_of(call), 24)}"
    return f"{call.number} {_cut(report.described(call, 24), _COLUMN - len(outcome) - 6)}{outcome}"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _line(sign: str, left: str, right: str) -> str:
    return f"{sign} {_cut(left, _COLUMN):<{_COLUMN}} | {_cut(right, _COLUMN)}".rstrip()


def side_of(tx: Transaction, store: Store, run_id: str) -> Side:
    run = reports.require(tx, store, run_id)
    if run.pruned_to:
        raise WrongState(f"The journal of run {run_id} has been pruned, so it cannot be compared.")
    return Side(run, calls.load(tx, run_id))


def diff(store: Store, first: str, second: str) -> Diff:
    for run_id in (first, second):
        check_id(run_id, child=True)
    return store.read(lambda tx: Diff(side_of(tx, store, first), side_of(tx, store, second)))
