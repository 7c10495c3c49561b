"""The SQL for checkpoints, and for the calls that lie behind them."""

from collections.abc import Callable, Container

from waypost._journal.checkpoints import Checkpoint, Span, gaps, merged
from waypost._journal.records import Call
from waypost._journal.states import State
from waypost._store import calls, history
from waypost._store.transaction import Transaction


def folded(tx: Transaction, run_id: str, *, trusted_from: float = float("inf")) -> list[Span]:
    """The calls that a replay need not load. A branch begun since the last checkpoint may have changed any of them.

    No branch is newer than call `trusted_from`.
    """
    newest = calls.newest_checkpoint(tx, run_id)
    if newest is None or newest.state is State.DAMAGED:
        return []
    if newest.number < trusted_from and any((e.first_call or 0) > newest.number for e in history.load(tx, run_id)):
        return []
    return Checkpoint.of(newest).folded


def fold(
    tx: Transaction,
    run_id: str,
    since: int,
    finished: Callable[[Call], bool],
    *,
    first_own: int,
    dropped: Container[int],
) -> list[Span]:
    """What is folded already, with the `finished` calls from number `since` on.

    A missing number from `first_own` on may be a call that is yet to be committed, unless it was `dropped`.
    """
    spans = folded(tx, run_id, trusted_from=first_own)
    for start, end in list(gaps(spans, since)):
        for call, set_aside in calls.load_with_set_aside(tx, run_id, start, end):
            if start < call.number and all(number in dropped for number in range(max(start, first_own), call.number)):
                spans.append((start, call.number - 1))
            if set_aside or finished(call):
                spans.append((call.number, call.number))
            start = call.number + 1
    return merged(spans)
