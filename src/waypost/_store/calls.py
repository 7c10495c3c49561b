"""The SQL for calls: the journal and the ledger."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from waypost._journal.records import Attempt, Call, Decision, Entry
from waypost._journal.states import Kind, State, check_move
from waypost._store.transaction import Transaction, escape, unescape

_FIELDS = (
    "number, kind, name, digest, scope, after, twin, state, at, compared, args, position, excused, once_key, entry"
)
_INSERT = f"INSERT INTO waypost_calls (run, {_FIELDS}, outcome) VALUES ({', '.join('?' * 17)})"
_KINDS = {str(kind): kind for kind in Kind}
_STATES = {str(state): state for state in State}
_PREVIEWED_BYTES = 8192


def _call(row: Any) -> Call:
    number, kind, name, digest, scope, after, twin, state, at, compared, args, position, excused, key, entry, out = row
    return Call(
        *(number, _KINDS[kind], unescape(name), digest, scope, after, twin, _STATES[state], at),
        *(compared, args, out, position, bool(excused), key, _entry(entry) if entry else None),
    )


def _entry(text: str) -> Entry:
    entry = Entry(**(fields := json.loads(text)))
    entry.attempts = [Attempt(**attempt) for attempt in fields["attempts"]]
    entry.decisions = [Decision(**decision) for decision in fields["decisions"]]
    return entry


def _entry_text(call: Call) -> str | None:
    return json.dumps(asdict(call.entry), separators=(",", ":")) if call.entry else None


def load(tx: Transaction, run_id: str, *, large_results: bool = True) -> list[Call]:
    """The calls that are not set aside, in order. A report can do without the large results of steps."""
    wanted = f"entry IS NOT NULL OR state != 'done' OR length(outcome) < {_PREVIEWED_BYTES}"
    outcome = "outcome" if large_results else f"CASE WHEN {wanted} THEN outcome END"
    sql = f"SELECT {_FIELDS}, {outcome} FROM waypost_calls WHERE run = ? AND set_aside IS NULL ORDER BY number"
    return [_call(row) for row in tx.execute(sql, (run_id,)).fetchall()]


def get(tx: Transaction, run_id: str, number: int) -> Call | None:
    sql = f"SELECT {_FIELDS}, outcome FROM waypost_calls WHERE run = ? AND number = ? AND set_aside IS NULL"
    row = tx.execute(sql, (run_id, number)).fetchone() if 0 < number < 2**31 else None
    return _call(row) if row else None


def holder(tx: Transaction, once_key: str) -> tuple[str, Call] | None:
    """The run and the effect that hold a `once_per` key."""
    row = tx.execute(f"SELECT run, {_FIELDS}, outcome FROM waypost_calls WHERE once_key = ?", (once_key,)).fetchone()
    return (row[0], _call(row[1:])) if row else None


def last_used(tx: Transaction, run_id: str) -> tuple[int, int]:
    """The highest call number and position that the run has ever had."""
    sql = "SELECT max(number), max(position) FROM waypost_calls WHERE run = ?"
    number, position = tx.execute(sql, (run_id,)).fetchone()
    return number or 0, position or 0


def insert(tx: Transaction, run_id: str, call: Call) -> None:
    if call.entry:
        check_move(None, call.state)
    tx.execute(
        _INSERT,
        (
            *(run_id, call.number, str(call.kind), escape(call.name), call.digest, call.scope, call.after, call.twin),
            *(str(call.state), call.at, call.compared, call.args, call.position, int(call.excused), call.once_key),
            *(_entry_text(call), call.outcome),
        ),
    )


def update(tx: Transaction, run_id: str, call: Call) -> None:
    """Saves an effect's progress. It gives up its `once_per` key when it no longer stands."""
    where = (run_id, call.number)
    (state,) = tx.execute("SELECT state FROM waypost_calls WHERE run = ? AND number = ?", where).fetchone()
    check_move(_STATES[state], call.state)
    key = call.once_key if call.stands else None
    tx.execute(
        "UPDATE waypost_calls SET state = ?, position = ?, once_key = ?, entry = ?, outcome = ? "
        "WHERE run = ? AND number = ?",
        (str(call.state), call.position, key, _entry_text(call), call.outcome, *where),
    )


def doubt_sending(tx: Transaction, run_id: str) -> None:
    """For when a run changes hands: nobody is left to report on what was being sent."""
    tx.execute("UPDATE waypost_calls SET state = 'in_doubt' WHERE run = ? AND state = 'sending'", (run_id,))


def set_aside(tx: Transaction, run_id: str, numbers: Iterable[int], epoch: int) -> None:
    for number in numbers:
        tx.execute("UPDATE waypost_calls SET set_aside = ? WHERE run = ? AND number = ?", (epoch, run_id, number))


def excuse_after(tx: Transaction, run_id: str, number: int) -> None:
    tx.execute("UPDATE waypost_calls SET excused = 1 WHERE run = ? AND number > ?", (run_id, number))
