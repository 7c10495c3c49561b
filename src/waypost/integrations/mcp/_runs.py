"""Decides which run a tool call belongs to: that of an earlier call, or a new one.

Identical calls share a `slot`. A run is `told` once its outcome has been written to a client. Until then, an identical
call must be treated as a retry of it.
"""

from enum import Enum, auto

from waypost._journal.records import Call
from waypost._journal.states import State
from waypost._store.interface import Transaction
from waypost._store.store import Store
from waypost._store.tables import calls, runs


class Match(Enum):
    OWN = auto()
    """The run is this call's own: a new one, or one found by the call's key or id."""
    PRESUMED = auto()
    """The call has neither a key nor an id, and is treated as a retry of an identical call that got no outcome."""
    BEHIND = auto()
    """The call's id is new, but no client has been told the outcome of an identical call."""
    ID_TAKEN = auto()
    """The call's id was used before for a different call."""


def effect_of(tx: Transaction, run_id: str) -> Call | None:
    return next(reversed(calls.load(tx, run_id)), None)


def _stands(tx: Transaction, run_id: str) -> bool:
    return bool((call := effect_of(tx, run_id)) and call.stands)


def _is_under_way(tx: Transaction, store: Store, run_id: str) -> bool:
    """Whether a live fence is making the first attempt, so that the outcome has never been in doubt."""
    run, call = runs.get(tx, run_id), effect_of(tx, run_id)
    first = call and call.state is not State.IN_DOUBT and len(call.ledger.attempts) == 1
    return bool(first and run and store.is_owned(run, tx.now))


def find(
    tx: Transaction, store: Store, slot: str, call_id: str | None, new_id: str, *, keyed: bool
) -> tuple[Match, str] | None:
    """Returns the run for a call, and how it matches. On None, another fence has just added a run, so ask again."""
    # With the queries in this order, a row that another fence adds meanwhile is either seen or makes our insert
    # conflict.
    sql = "SELECT number, run, told FROM waypost_fenced WHERE slot = ? ORDER BY number DESC LIMIT 1"
    number, latest, told = tx.execute(sql, (slot,)).fetchone() or (0, None, 1)
    sql = "SELECT run FROM waypost_fenced WHERE slot = ? AND told = 0 ORDER BY number"
    owed = [run_id for (run_id,) in tx.execute(sql, (slot,)).fetchall()]
    sent = [run_id for run_id in owed if _stands(tx, run_id)]
    if keyed:
        if sent or (latest and (not told or _stands(tx, latest))):
            return Match.OWN, sent[0] if sent else str(latest)
    elif call_id:
        if own := tx.execute("SELECT slot, run FROM waypost_fenced WHERE call_id = ?", (call_id,)).fetchone():
            return Match.OWN if own[0] == slot else Match.ID_TAKEN, own[1]
        if ahead := [run_id for run_id in sent if not _is_under_way(tx, store, run_id)]:
            return Match.BEHIND, ahead[0]
    elif owed:
        return Match.PRESUMED, (sent or owed)[0]
    sql = "INSERT INTO waypost_fenced VALUES (?, ?, ?, ?, 0) ON CONFLICT DO NOTHING"
    added = tx.execute(sql, (new_id, slot, number + 1, None if keyed else call_id)).rowcount
    return (Match.OWN, new_id) if added else None


def release(store: Store, run_id: str) -> None:
    """Makes the next identical call a new one, even if it has the same id. The run's call must not have happened."""
    sql = "UPDATE waypost_fenced SET told = 1, call_id = NULL WHERE run = ?"
    store.write(lambda tx: tx.execute(sql, (run_id,)).rowcount)


def set_told(store: Store, run_id: str, told: bool) -> None:
    store.write(lambda tx: tx.execute("UPDATE waypost_fenced SET told = ? WHERE run = ?", (int(told), run_id)).rowcount)
