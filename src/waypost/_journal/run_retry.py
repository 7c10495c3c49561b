"""Plans the retry of a failed run: which calls are made again, and which records need no longer be claimed."""

from collections.abc import Collection, Sequence
from typing import Any

from waypost._journal.records import Call
from waypost._journal.states import Kind, State


def plan(
    calls: Sequence[Call], raised: Collection[int], handled: Collection[int], compensated: Collection[int]
) -> dict[str, Any]:
    """Which calls to `retry`, and after which call (`excuse_after`) records need not be claimed.

    `raised` are the calls whose errors left the workflow, directly or as the `__cause__` of another. `handled` are
    those whose errors were only being handled at the time. The handler may have taken a real alternative, so these are
    retried only if no effect followed. `compensated` are the effects of the sagas that the error passed through.

    A step that is done can be among them, if its result proved unusable. It is made again unless the run has acted
    since, because a new result could ask for the same act once more.
    """
    behind = {*raised, *handled}
    acted_on = {call.number for call in calls if call.number in behind and _was_acted_on(call, calls)}
    raised, handled = set(raised) - acted_on, set(handled) - acted_on
    since = min([*raised, *handled], default=float("inf"))
    undos = [call for call in calls if call.kind is Kind.UNDO and call.stands]
    if any(undo.number > since or undo.ledger.undoes in compensated for undo in undos):
        return {"undone": True}
    last_effect = max((call.number for call in calls if call.stands), default=0)
    escaped = set(raised) or {number for number in handled if number > last_effect}
    if not escaped:
        return {}
    first = min(escaped)
    # Parallel tasks often fail together and only the first error leaves the workflow, so retry the later ones too.
    retry = [
        call.number
        for call in calls
        if (call.number in escaped and (_can_retry(call) or _has_result(call)))
        or (call.number > max(first, last_effect) and _can_retry(call))
    ]
    # An effect made while handling the error, such as an alert, is part of the failure. Any other effect after the
    # error is work that the retry may reach again.
    later = [call for call in calls if call.number > first and call.is_own_act]
    work = [call.number for call in later if not escaped.intersection(call.ledger.handling)]
    return {"retry": retry, "excuse_after": first, "adrift": work} if retry else {}


def _has_result(call: Call) -> bool:
    return call.kind is Kind.STEP and call.state is State.DONE


def _was_acted_on(step: Call, calls: Sequence[Call]) -> bool:
    """Whether an effect stands that came after the step's result, other than one that reported the error."""
    later = (call for call in calls if call.number > step.number and call.stands)
    return _has_result(step) and any(step.number not in call.ledger.handling for call in later)


def _can_retry(call: Call) -> bool:
    if call.entry:
        return (call.state is State.NOT_SENT and call.entry.guard_failed) or (
            call.entry.rolled_back and call.kind is Kind.EFFECT
        )
    return call.kind is Kind.STEP and call.state is State.FAILED
