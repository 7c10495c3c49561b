"""Explains a divergence, by comparing the call that a replay asked for with the recorded ones."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from waypost._errors import Undecodable, Unstorable
from waypost._journal.records import Call
from waypost._journal.replay import Request
from waypost._journal.states import Kind
from waypost._values import blobs, credentials, differences
from waypost._values.codec import Fingerprint
from waypost._values.encoding import Purpose, to_tree

_ABSENT = ["", "(not passed)"]
_MOST_CALLS = 20
_MOST_FIELDS = 5
_DIGEST = re.compile(r'"[0-9a-f]{32,}"')


def between(request: Request, requested: Fingerprint, unclaimed: Iterable[Call]) -> dict[str, Any]:
    """The detail of a run that is blocked because `request` cannot start while `unclaimed` remain."""
    calls, owner = list(unclaimed), requested.origin and requested.origin[2]
    namesakes = [call for call in calls if call.name in (request.name, *(owner.names if owner else ()))]
    if not namesakes:
        shown = ", ".join(f"{name}={preview}" for name, (_, preview) in requested.arguments.items())
        return unclaimed_at(f"asked for the new {request.kind} {request.name}({shown})", calls)
    ignored = owner.uncompared if owner else ()
    tables = [(call, _table(call, requested, ignored)) for call in namesakes[:_MOST_CALLS]]
    nearest, rows = min(tables, key=lambda each: sum(not row["same"] for row in each[1]))
    rows = [detailed for row in rows for detailed in _detailed(row, nearest, requested)]
    same = all(row["same"] for row in rows)
    how = "in another child run or pass than call {} was" if same else "with other arguments than call {} had"
    return {
        "why": f"the replay asked for {request.name} {how.format(nearest.number)}",
        "calls": [nearest.number],
        "differences": rows,
    }


def unclaimed_at(what_happened: str, unclaimed: Iterable[Call]) -> dict[str, Any]:
    calls = list(unclaimed)[:_MOST_CALLS]
    missed = f"call {calls[0].number} ({calls[0].name}), which stands"
    if what_happened.startswith("raised "):  # an error's message may be whole sentences, so it comes last
        why = f"the replay ended without making {missed}, because it {what_happened.rstrip('.')}"
    else:
        why = f"the replay {what_happened} without making {missed}"
    return {"why": why, "calls": [call.number for call in calls]}


def with_reruns(detail: dict[str, Any], unclaimed: Iterable[Call], recorded: Sequence[Call]) -> dict[str, Any]:
    """Adds a note on a step that came before the call in question, and has since run again with other arguments."""
    number, left = min(detail.get("calls") or [0]), {call.number: call for call in unclaimed}
    later = [call for call in recorded if call.kind is Kind.STEP and call.number > number and call.number not in left]
    again = {(call.scope, call.name): call for call in reversed(later)}
    for old in left.values():
        new = again.get((old.scope, old.name)) if old.kind is Kind.STEP and old.number < number else None
        if new and new.digest != old.digest:
            was, now = _compared(old), _compared(new)
            names = ", ".join(name for name in was | now if was.get(name, _ABSENT)[0] != now.get(name, _ABSENT)[0])
            note = (
                f"The step {old.name} (call {old.number}) ran again as call {new.number}, because its arguments have "
                f"changed{f' ({names})' * bool(names)}. Its new result may be the cause."
            )
            return detail | {"note": note}
    return detail


def of_message(position: int, old: bytes, new: bytes, scrub: Callable[[str], str]) -> str:
    """A sentence on how a conversation's message differs from the stored one. Each is given as JSON."""
    change = next(differences.in_cells(blobs.parse(old), blobs.parse(new), "message", scrub), None)
    how = ": {} was {} and is now {}".format(*change) if change else " in the order of its fields"
    return f"Message {position} of a conversation differs{how}."


def particulars(fingerprint: Fingerprint) -> dict[str, Any]:
    """What a child stores so that a divergence can name a field which the previews of its arguments do not show."""
    cut = [name for name, (_, preview) in fingerprint.arguments.items() if "…" in preview]
    if not (cut := [name for name in cut if name not in fingerprint.sensitive]) or not fingerprint.origin:
        return {}
    codec, values, _ = fingerprint.origin
    trees = {name: to_tree(values[name], codec.catalog, name, Purpose.COMPARISON) for name in cut}
    return {"outlines": {name: differences.outline(tree, name) for name, tree in trees.items()}}


def _compared(call: Call) -> dict[str, list[str]]:
    try:
        return blobs.unpack(call.compared) if call.compared else {}
    except Undecodable:
        return {}


def _row(argument: str, recorded: str, requested: str, *, same: bool = False) -> dict[str, Any]:
    return {"argument": argument, "recorded": recorded, "requested": requested, "same": same}


def _table(call: Call, requested: Fingerprint, ignored: Iterable[str]) -> list[dict[str, Any]]:
    recorded, rows = _compared(call), []
    for name in recorded | requested.arguments:
        old, new = recorded.get(name, _ABSENT), requested.arguments.get(name, _ABSENT)
        rows += [_row(name, old[1], new[1], same=old[0] == new[0])] * (name not in ignored)
    return rows


def _detailed(row: dict[str, Any], call: Call, requested: Fingerprint) -> list[dict[str, Any]]:
    """Replaces the row of an argument that differs with rows for its fields that do."""
    name, old, new = row["argument"], row["recorded"], row["requested"]
    if name == "history" and _DIGEST.fullmatch(old) and _DIGEST.fullmatch(new):  # as the integrations record it
        return [_row(name, "(the messages so far)", "(the same)" if row["same"] else "(others)", same=row["same"])]
    if row["same"] or _ABSENT[1] in (old, new):
        return [row]
    with contextlib.suppress(Undecodable, Unstorable, LookupError):
        if found := list(itertools.islice(_fields(name, call, requested), _MOST_FIELDS)):
            return found
    return [
        row if old != new or name in requested.sensitive else _row(name, old, "(differs in a part that is not shown)")
    ]


def _fields(name: str, call: Call, requested: Fingerprint) -> Iterator[dict[str, Any]]:
    if not (requested.origin and call.args):
        return
    codec, values, owner = requested.origin
    new, stored = to_tree(values[name], codec.catalog, name, Purpose.COMPARISON), blobs.unpack(call.args)
    if call.kind is Kind.CHILD:
        changes = differences.against_outline(stored["outlines"][name], new, name, codec.scrubber.text)
    elif call.kind is Kind.LOOP or (call.entry and not (owner and owner.match_on)):
        asked = call.entry and call.entry.approval and call.entry.approval.requested
        old = (asked or stored)[name] if call.entry else stored
        if type(old) is dict and old.get("$") == credentials.WITHHELD:
            old, new = old["v"], credentials.masked(new, name)
        with contextlib.suppress(Undecodable):  # its class may be gone
            old = to_tree(codec.value_of(old), codec.catalog, name, Purpose.COMPARISON)
        changes = differences.in_cells(old, new, name, codec.scrubber.text)
    else:
        return
    yield from itertools.starmap(_row, changes)
