"""The SQL for calls. Rows that have an `entry` are effects and form the ledger. The others form the journal."""

import itertools
import json
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any
from zlib import crc32

from waypost._journal import ledger
from waypost._journal.checkpoints import Span, gaps
from waypost._journal.records import LAST_NUMBER, Approval, Call, Decision, Entry, Send
from waypost._journal.states import MOVES, Kind, State, check_move
from waypost._store.interface import Columns, Transaction, escape, unescape
from waypost._store.tables import large_values

_FIELDS = "number kind name digest scope after twin state at compared args position excused once_key entry"
_WHOLE = Columns("waypost_calls", f"{_FIELDS} checksum outcome")
_RUN_AND_WHOLE = Columns("waypost_calls", "run") + _WHOLE
_RUN_WITHOUT_OUTCOME = Columns("waypost_calls", f"run {_FIELDS} NULL NULL")
"""A record without its outcome cannot be verified, so it comes without its checksum."""
_IS_LARGE = (
    "entry IS NULL AND kind != 'note' AND state = 'done' AND (length(outcome) >= 8192 OR blob_digest IS NOT NULL)"
)
_REPORTED = Columns(
    "waypost_calls", f"{_FIELDS} checksum outcome", unless={"checksum": _IS_LARGE, "outcome": _IS_LARGE}
)
"""Leaves out the large results of steps, which reports do not show."""
_REPORTED_AND_SET_ASIDE = _REPORTED + Columns("waypost_calls", "set_aside")
_WHOLE_AND_SET_ASIDE = _WHOLE + Columns("waypost_calls", "set_aside")
ROW = _RUN_AND_WHOLE + Columns("waypost_calls", "taken_from blob_digest")
"""The columns that `row_of` gives."""
_UPDATED = Columns("waypost_calls", "position excused once_key entry args outcome taken_from checksum run number")
_CURRENT = "FROM waypost_calls WHERE run = ? AND set_aside IS NULL"
_IS_OPEN = "state IN ('sending', 'awaiting_approval', 'approved', 'waiting', 'running', 'retrying')"
"""This must match the condition of the partial index word for word, or SQLite does not use the index."""
_KINDS = {str(kind): kind for kind in Kind}
_STATES = {str(state): state for state in State}
_SUMMED_AS = {name: name for name in _STATES} | {"sending": "in_doubt"}
"""The state as the checksum covers it. `sending` and `in_doubt` count as the same, which stored checksums rely on."""
_LISTS_OF_RECORDS: dict[str, Callable[..., object]] = {"attempts": Send, "decisions": Decision}
_DEFAULTS = {
    kind: [kind._field_defaults.get(name, ...) for name in kind._fields] for kind in (Entry, Send, Decision, Approval)
}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _update_to(new: State) -> str:
    """The UPDATE to a new state. For an effect, an illegal move sets the state to NULL, which the table refuses."""
    before = sorted({f"'{old}'" for old, after in MOVES if old and after is new} | {f"'{new}'"})
    return (
        f"UPDATE waypost_calls SET state = CASE WHEN entry IS NULL OR state IN ({', '.join(before)}) THEN '{new}' END, "
        "position = ?, excused = ?, once_key = ?, entry = ?, args = ?, outcome = ?, taken_from = ?, checksum = ? "
        "WHERE run = ? AND number = ?"
    )


_UPDATE_TO = {state: _update_to(state) for state in State}


def _checksum(head: str, args: bytes | None, outcome: bytes | None) -> bytes:
    """Covers all that a replay relies on.

    It is bytes so that it can be encrypted, as it leaks facts about the values.
    """
    checksum = crc32(head.encode())
    return crc32(outcome or b"", crc32(args + b" ", checksum) if args else checksum).to_bytes(4)


def _checksum_of(call: Call, entry: str | None) -> bytes:
    identity = f"{call.number} {call.kind!s} {escape(call.name)} {call.digest} {call.scope} {call.after} {call.twin}"
    return _checksum(f"{identity} {_SUMMED_AS[call.state]} {entry}", call.args, call.outcome)


def _call(row: Any) -> Call:
    """Decodes a row, and never raises. A row that fails its checksum becomes a call in the state DAMAGED."""
    (
        number, kind, name, digest, scope, after, twin, state, at,
        compared, args, position, excused, key, entry, checksum, outcome,
    ) = row  # fmt: skip
    try:
        head = f"{number} {kind} {name} {digest} {scope} {after} {twin} {_SUMMED_AS[state]} {entry}"
        if checksum is None or _checksum(head, args, outcome) == checksum:
            name, entry = unescape(name), entry and _entry(entry)
            return Call(
                number, _KINDS[kind], name, digest, scope, after, twin, _STATES[state], at,
                compared, args, outcome, position, excused == 1, key, entry,
            )  # fmt: skip
    except (LookupError, TypeError, ValueError):
        pass
    harmless = entry is None and _KINDS.get(kind) in (Kind.STEP, Kind.VALUE, Kind.CHECKPOINT, Kind.NOTE)
    blank = None if harmless else Entry("")
    return Call(number, _KINDS.get(kind, Kind.EFFECT), str(name), "", "", 0, None, State.DAMAGED, 0.0, entry=blank)


def _entry(text: str) -> Entry:
    fields = json.loads(text)
    for name, kind in _LISTS_OF_RECORDS.items():
        if name in fields:
            fields[name] = [kind(**record) for record in fields[name]]
    if "approval" in fields:
        fields["approval"] = Approval(**fields["approval"])
    return Entry(**fields)


def _given(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    differs = map(operator.ne, record, _DEFAULTS[type(record)])
    return dict(itertools.compress(zip(record._fields, record, strict=True), differs))


def _entry_text(call: Call) -> str | None:
    if call.entry is None:
        return None
    fields = _given(call.entry)
    for name in _LISTS_OF_RECORDS:
        if name in fields:
            fields[name] = [_given(record) for record in fields[name]]
    if "approval" in fields:
        fields["approval"] = _given(fields["approval"])
    return _to_json(fields)


def _taken_from(call: Call) -> str | None:
    return "{1} {0}".format(*call.entry.taken_from) if call.entry and call.entry.taken_from else None


def load(tx: Transaction, run_id: str, *, large_results: bool = True, without: Iterable[Span] = ()) -> list[Call]:
    """The calls that are not set aside, in order. A report can do without the large results of steps."""
    columns = _WHOLE if large_results else _REPORTED
    sql = "FROM waypost_calls WHERE run = ? AND number BETWEEN ? AND ? AND set_aside IS NULL ORDER BY number"
    return [_call(row) for gap in gaps(without) for row in tx.select(columns, sql, (run_id, *gap))]


def load_with_set_aside(
    tx: Transaction, run_id: str, first: int = 1, last: int = LAST_NUMBER
) -> list[tuple[Call, int | None]]:
    """Every call that the run has made, each with the number of the branch that set it aside, or None."""
    return where(tx, run_id, "number BETWEEN ? AND ?", (first, last), "ORDER BY number")


def where(
    tx: Transaction, run_id: str, condition: str, values: Sequence[Any], rest: str = ""
) -> list[tuple[Call, int | None]]:
    """Like `load_with_set_aside`, for the calls that meet a SQL condition. `rest` can add ORDER BY or LIMIT."""
    sql = f"FROM waypost_calls WHERE run = ? AND {condition} {rest}"
    return [(_call(row[:-1]), row[-1]) for row in tx.select(_REPORTED_AND_SET_ASIDE, sql, (run_id, *values)).fetchall()]


def set_aside_up_to(tx: Transaction, run_id: str, last: int) -> list[tuple[Call, int]]:
    """The whole records of the calls up to `last` that are set aside, each with the branch that did so."""
    sql = "FROM waypost_calls WHERE run = ? AND number <= ? AND set_aside IS NOT NULL ORDER BY number"
    return [(_call(row[:-1]), row[-1]) for row in tx.select(_WHOLE_AND_SET_ASIDE, sql, (run_id, last)).fetchall()]


def load_journal(tx: Transaction, run_id: str) -> list[tuple[Call, int | None]]:
    """`load_with_set_aside` without the ledger."""
    return where(tx, run_id, "entry IS NULL", (), "ORDER BY number")


def notes_and_ledger(tx: Transaction, run_id: str) -> list[Call]:
    sql = f"{_CURRENT} AND (entry IS NOT NULL OR kind = 'note') ORDER BY number"
    return [_call(row) for row in tx.select(_WHOLE, sql, (run_id,))]


def newest_checkpoint(tx: Transaction, run_id: str) -> Call | None:
    row = tx.select(_WHOLE, f"{_CURRENT} AND kind = 'checkpoint' ORDER BY number DESC LIMIT 1", (run_id,)).fetchone()
    return _call(row) if row else None


def checkpoints_between(tx: Transaction, run_id: str, first: int, last: int) -> dict[int, Call]:
    rows = tx.select(_WHOLE, f"{_CURRENT} AND kind = 'checkpoint' AND number BETWEEN ? AND ?", (run_id, first, last))
    return {row[0]: _call(row) for row in rows.fetchall()}


def get(tx: Transaction, run_id: str, number: int) -> Call | None:
    row = tx.select(_WHOLE, f"{_CURRENT} AND number = ?", (run_id, number)).fetchone() if 0 < number < 2**31 else None
    return _call(row) if row else None


def inside(tx: Transaction, run_id: str, container: Call) -> list[Call]:
    later = map(
        _call, tx.select(_WHOLE, f"{_CURRENT} AND number > ? ORDER BY number", (run_id, container.number)).fetchall()
    )
    return [call for call in later if call.scope.startswith(container.inner_scope)]


def under(tx: Transaction, run_id: str, scope: str) -> list[Call]:
    return [
        *map(_call, tx.select(_WHOLE, f"{_CURRENT} AND scope LIKE ? ORDER BY number", (run_id, f"{scope}%")).fetchall())
    ]


def values_of(tx: Transaction, run_id: str, digest: str, *, set_aside: bool, after: int = 0) -> list[Call]:
    sql = "FROM waypost_calls WHERE run = ? AND number > ? AND kind = 'value' AND digest = ? AND set_aside IS"
    rows = tx.select(_WHOLE, f"{sql} {'NOT ' * set_aside}NULL ORDER BY number", (run_id, after, digest))
    found = map(_call, rows.fetchall())
    return [call for call in found if call.state is not State.DAMAGED]


def open_in(tx: Transaction, run_id: str) -> list[Call]:
    """The calls that are being sent, or that wait for something."""
    found = map(_call, tx.select(_WHOLE, f"{_CURRENT} AND {_IS_OPEN}", (run_id,)).fetchall())
    return sorted((call for call in found if call.state is not State.DAMAGED), key=lambda call: call.number)


def last_read(tx: Transaction, run_id: str, name: str, digest: str, before: int) -> Call | None:
    sql = f"{_CURRENT} AND number < ? AND kind = 'step' AND name = ? AND digest = ? AND state = 'done'"
    row = tx.select(_WHOLE, f"{sql} ORDER BY number DESC LIMIT 1", (run_id, before, escape(name), digest)).fetchone()
    return _call(row) if row else None


def holders(tx: Transaction, once_keys: Sequence[str]) -> list[tuple[str, Call]]:
    """The effects that hold any of these `once_per` keys, each with its run."""
    sql = f"FROM waypost_calls WHERE once_key = ?{tx.for_update}"
    results = [tx.select(_RUN_AND_WHOLE, sql, (key,)) for key in once_keys]
    return [(row[0], _call(row[1:])) for rows in results for row in rows]


def holders_named(tx: Transaction, name: str, after_key: str, limit: int = 500) -> list[tuple[str, Call]]:
    sql = "FROM waypost_calls WHERE once_key > ? AND name = ? ORDER BY once_key LIMIT ?"
    return [(row[0], _call(row[1:])) for row in tx.select(_RUN_AND_WHOLE, sql, (after_key, escape(name), limit))]


def respell_keys(tx: Transaction, moves: Iterable[tuple[str, str]]) -> None:
    """Moves effects from an old spelling of their `once_per` key to a new one, unless an effect already holds that."""
    free = "NOT EXISTS (SELECT 1 FROM waypost_calls WHERE once_key = ?)"
    for old, new in moves:
        tx.execute(f"UPDATE waypost_calls SET once_key = ? WHERE once_key = ? AND {free}", (new, old, new))


def takers(tx: Transaction, run_id: str, number: int) -> list[tuple[str, Call]]:
    """The calls that reused this effect's result, each with its run. In a write, none can be added until the commit."""
    tx.execute(f"SELECT 1 FROM waypost_calls WHERE run = ? AND number = ?{tx.for_update}", (run_id, number))
    sql = "FROM waypost_calls WHERE taken_from = ? AND set_aside IS NULL ORDER BY run, number"
    return [(row[0], _call(row[1:])) for row in tx.select(_RUN_WITHOUT_OUTCOME, sql, (f"{number} {run_id}",))]


def in_doubt(tx: Transaction, run_id: str) -> list[Call]:
    return [*map(_call, tx.select(_WHOLE, f"{_CURRENT} AND state = 'in_doubt'", (run_id,)).fetchall())]


def awaiting_approval(tx: Transaction) -> list[tuple[str, Call]]:
    """The calls of all runs that await approval, each with its run."""
    sql = "FROM waypost_calls WHERE state = 'awaiting_approval' AND set_aside IS NULL"
    return [(row[0], _call(row[1:])) for row in tx.select(_RUN_WITHOUT_OUTCOME, sql)]


def count_doubts(tx: Transaction, app: str) -> int:
    """Counts the app's effects in doubt, including those being sent by an owner whose lease has run out."""
    sql = "SELECT count(*) FROM waypost_calls JOIN waypost_runs ON id = run WHERE app = ? AND set_aside IS NULL AND"
    known = tx.execute(f"{sql} state = 'in_doubt'", (escape(app),)).fetchone()[0]
    orphaned = f"{sql} {_IS_OPEN} AND state = 'sending' AND status = 'running' AND lease_until < ?"
    return int(known + tx.execute(orphaned, (escape(app), tx.now)).fetchone()[0])


def children(tx: Transaction) -> list[tuple[str, Call]]:
    """The calls of all runs that started a child, each with its run."""
    sql = "FROM waypost_calls WHERE kind = 'child' AND set_aside IS NULL"
    return [(row[0], _call(row[1:])) for row in tx.select(_RUN_WITHOUT_OUTCOME, sql)]


def last_used(tx: Transaction, run_id: str, without: Iterable[Span] = ()) -> tuple[int, int]:
    """The highest call number and position that the run has ever used.

    Calls that a checkpoint has folded never have either, so their spans can be left out with `without`.
    """
    sql = "SELECT max(number), max(position) FROM waypost_calls WHERE run = ? AND number BETWEEN ? AND ?"
    rows = [tx.execute(sql, (run_id, *gap)).fetchone() for gap in gaps(without)]
    return max(row[0] or 0 for row in rows), max(row[1] or 0 for row in rows)


def row_of(run_id: str, call: Call) -> tuple[Any, ...]:
    entry = _entry_text(call)
    return (
        run_id, call.number, str(call.kind), escape(call.name), call.digest, call.scope, call.after, call.twin,
        str(call.state), call.at, call.compared, call.args, call.position, int(call.excused), call.once_key,
        entry, _checksum_of(call, entry), call.outcome, entry and _taken_from(call),
        large_values.digest_in(call.outcome),
    )  # fmt: skip


def insert(tx: Transaction, run_id: str, call: Call) -> None:
    if call.entry:
        check_move(None, call.state)
    tx.insert(ROW, row_of(run_id, call))


def update(tx: Transaction, run_id: str, call: Call) -> None:
    """Saves a call's progress. When an undo is done, the effect that it undid is marked too."""
    if call.state is State.DAMAGED:  # it is left as it was found
        return
    entry = _entry_text(call)
    values = (
        *(call.position, int(call.excused), call.once_key, entry, call.args, call.outcome),
        *(_taken_from(call), _checksum_of(call, entry), run_id, call.number),
    )
    tx.execute(_UPDATE_TO[call.state], tx.encrypt(_UPDATED, values))
    if call.kind is Kind.UNDO and call.state is State.DONE:
        amend(tx, run_id, call.ledger.undoes or 0, ledger.undone)


def delete(tx: Transaction, run_id: str, number: int) -> None:
    """Deletes a step's record, which is allowed only when a later record of the same call replaces it."""
    tx.execute("DELETE FROM waypost_calls WHERE run = ? AND number = ? AND kind = 'step'", (run_id, number))


def set_outcome(tx: Transaction, run_id: str, call: Call) -> None:
    if stored := get(tx, run_id, call.number):
        update(tx, run_id, replace(stored, outcome=call.outcome))


def amend(tx: Transaction, run_id: str, number: int, event: Callable[[Call], Call]) -> None:
    """Applies an event of the ledger to the stored effect, and not to a copy in memory, which may be out of date."""
    amend_all(tx, run_id, filter(None, [get(tx, run_id, number)]), event)


def amend_all(tx: Transaction, run_id: str, found: Iterable[Call], event: Callable[[Call], Call]) -> None:
    """Applies an event to the effects among `found`, which this transaction must have read with their outcomes."""
    for call in found:
        if call.entry and call.state is not State.DAMAGED and (changed := event(call)) is not call:
            update(tx, run_id, changed)


def doubt_sending(tx: Transaction, run_id: str) -> None:
    """Puts the effects that were being sent in doubt. Called when a run gets a new owner."""
    found = tx.select(_WHOLE, f"{_CURRENT} AND {_IS_OPEN} AND state = 'sending'", (run_id,)).fetchall()
    amend_all(tx, run_id, map(_call, found), ledger.orphaned)


def withdraw_requests(tx: Transaction, run_id: str, unwanted: Callable[[Call], bool] = bool) -> None:
    """Closes requests for approval that the run is not waiting for."""
    found = tx.select(
        _WHOLE, f"{_CURRENT} AND {_IS_OPEN} AND state IN ('awaiting_approval', 'approved')", (run_id,)
    ).fetchall()
    amend_all(tx, run_id, filter(unwanted, map(_call, found)), ledger.withdraw)


def close_all(tx: Transaction, run_id: str) -> None:
    """Withdraws or cancels every open call. Called when a run ends."""
    amend_all(tx, run_id, found := open_in(tx, run_id), ledger.withdraw)
    for call in found:
        if not call.entry:
            update(tx, run_id, replace(call, state=State.CANCELLED, outcome=None))


def set_aside(tx: Transaction, run_id: str, numbers: Iterable[int], branch: int) -> None:
    for number in numbers:
        tx.execute("UPDATE waypost_calls SET set_aside = ? WHERE run = ? AND number = ?", (branch, run_id, number))


def excuse_after(tx: Transaction, run_id: str, number: int, work: Collection[int]) -> None:
    """Lets a retry skip the calls after `number`.

    `work` are the effects among them that did not just report the error.
    """
    tx.execute("UPDATE waypost_calls SET excused = 1 WHERE run = ? AND number > ? AND entry IS NULL", (run_id, number))
    later = tx.select(_WHOLE, f"{_CURRENT} AND number > ? AND entry IS NOT NULL", (run_id, number)).fetchall()
    amend_all(tx, run_id, map(_call, later), lambda call: ledger.retry(call, is_work=call.number in work))


def excuse_steps(tx: Transaction, run_id: str, names: Iterable[str], after: int) -> None:
    sql = "UPDATE waypost_calls SET excused = 1 WHERE run = ? AND kind = 'step' AND name = ? AND number > ?"
    for name in names:
        tx.execute(sql, (run_id, escape(name), after))
