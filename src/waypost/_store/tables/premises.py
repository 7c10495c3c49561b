"""The SQL for premises. Each is a row of its own, so it outlasts the replay's skipping of the call that read it.

A premise is followed by one quiet row for each of its aliases, in the next slots. Such a row has no subject, and its
query is the slot of the premise.
"""

import functools
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from waypost._journal import ledger, premises
from waypost._journal.premises import CHECKED, QUIET, UNCHECKED, Alias, Premise, Read
from waypost._journal.records import LAST_NUMBER, Call
from waypost._journal.states import State
from waypost._store.interface import Columns, Transaction, escape, unescape
from waypost._values import blobs

_PREMISE = Columns("waypost_premises", "call slot reader replaced stage told value checked_by")
_NEW = Columns("waypost_premises", "run call slot source name reader replaced stage value")
_SAVED = Columns("waypost_premises", "told value run call slot")
_OF_RUN = "FROM waypost_premises WHERE run = ?"
_IS_LIVE = "+call < ? AND replaced >= ?"
"""At the time of the call with that number. The plus keeps the planner from scanning the run by its primary key."""
_SET_ASIDE = "IN (SELECT number FROM waypost_calls WHERE run = ? AND set_aside IS NOT NULL)"


def _premise(row: Any) -> Premise:
    call, slot, reader, replaced, stage, told, value, checked_by = row
    read, notes = blobs.unpack(value)
    read = Read(*read[:-1])._replace(aliases=[Alias(*each) for each in read[-1]])
    return Premise(read, call, slot, reader, replaced, stage, told and unescape(told), notes, checked_by)


def _name(source: str, token: str) -> str:
    return ledger.digest_of(source, token)


def _name_of(read: Read) -> str:
    """What its row is looked up by: a digest of the last part of its key."""
    return _name(read.source, read.parts[-1] if read.parts else read.subject)


def _names_of(read: Read) -> list[str]:
    """What the rows of reads of the same entity are looked up by."""
    return [_name_of(read), *(_name(read.source, parts[-1]) for parts in read.other_subjects.values())]


def _by_names(
    tx: Transaction, run_id: str, names: Sequence[str], condition: str, values: Sequence[int]
) -> list[Premise]:
    sql = f"{_OF_RUN} AND name {tx.dialect.among_texts} AND {condition}"
    rows = tx.select(_PREMISE, sql, (run_id, json.dumps(names), *values)).fetchall()
    return sorted(map(_premise, rows), key=lambda each: (each.call, each.slot))


def add(
    tx: Transaction, run_id: str, call: int, reader: str, reads: Sequence[Read], *, is_inserted: bool = False
) -> None:
    """Of several reads of one thing in one call, the last counts, unless a `find` only came upon it.

    A read that `is_inserted` before recorded calls replaces nothing, because those calls were made without it.
    """
    latest: dict[str, Read] = {}
    for read in reads:
        if not (read.was_met and read.subject in latest and not latest[read.subject].was_met):
            latest[read.subject] = read
    names = sorted({name for read in latest.values() for name in _names_of(read)})
    by_other_key = {subject for read in latest.values() for subject in read.other_subjects}
    for earlier in _by_names(tx, run_id, names, "replaced = ?", [LAST_NUMBER]):
        again, is_told = latest.get(earlier.read.subject), earlier.told is not None
        if is_inserted and not is_told:
            continue
        if premises.replaces(again, reader, earlier) if again else is_told and earlier.read.subject in by_other_key:
            sql = "UPDATE waypost_premises SET replaced = ? WHERE run = ? AND call = ? AND slot BETWEEN ? AND ?"
            tx.execute(sql, (call, run_id, earlier.call, earlier.slot, earlier.slot + len(earlier.read.aliases)))
    rows: list[Read] = []
    for read in latest.values():
        pointer = Read(read.source, len(rows), "", [], read.words, None, is_quiet=True)
        rows += [read, *(pointer._replace(parts=each.parts) for each in read.aliases)]
    for slot, read in enumerate(rows):
        tx.insert(
            _NEW,
            (
                *(run_id, call, slot, escape(read.source), _name_of(read), reader, LAST_NUMBER),
                *(QUIET if read.is_quiet else UNCHECKED, blobs.pack([read, {"inserted": True} if is_inserted else {}])),
            ),
        )


def save(tx: Transaction, run_id: str, changed: Iterable[Premise]) -> None:
    for each in changed:
        sql = "UPDATE waypost_premises SET told = ?, value = ? WHERE run = ? AND call = ? AND slot = ?"
        values = each.told and escape(each.told), blobs.pack([each.read, each.notes]), run_id, each.call, each.slot
        tx.execute(sql, tx.encrypt(_SAVED, values))


def one_of_each_source(tx: Transaction, run_id: str) -> list[Premise]:
    """A step through the index for each source, however many premises it has."""
    found: list[Premise] = []
    sql = f"{_OF_RUN} AND source > ? ORDER BY source, stage LIMIT 1"
    while row := tx.select(_PREMISE, sql, (run_id, escape(found[-1].read.source) if found else "")).fetchone():
        found.append(_premise(row))
    return found


def named(
    tx: Transaction, run_id: str, source: str, tokens: Collection[str], at: int
) -> list[tuple[Premise, Alias | None]]:
    """Those that were live at the time of call `at`, and whose whole key or alias is among the tokens.

    Each comes with the alias that matched, or with None for its key.
    """

    @functools.cache
    def in_slot(call: int, slot: int) -> Premise:
        return _premise(tx.select(_PREMISE, f"{_OF_RUN} AND call = ? AND slot = ?", (run_id, call, slot)).fetchone())

    def meant(row: Premise) -> tuple[Premise, Alias | None]:
        if row.read.subject:
            return row, None
        premise = in_slot(row.call, row.read.query)
        return premise, premise.read.aliases[row.slot - premise.slot - 1]

    found = _by_names(tx, run_id, [_name(source, token) for token in tokens], _IS_LIVE, [at, at])
    return [meant(each) for each in found if each.read.parts and all(part in tokens for part in each.read.parts)]


def replaced_by(tx: Transaction, run_id: str, premise: Premise) -> list[Premise]:
    subjects = {premise.read.subject, *premise.read.other_subjects}
    found = _by_names(tx, run_id, _names_of(premise.read), "replaced = ?", [premise.call])
    return [each for each in found if each.read.subject in subjects]


def about(tx: Transaction, run_id: str, read: Read, at: int) -> list[Premise]:
    """Those about the same subject that were live at the time of call `at`."""
    found = _by_names(tx, run_id, [_name_of(read)], _IS_LIVE, [at, at])
    return [each for each in found if each.read.subject == read.subject]


def due(tx: Transaction, run_id: str, source: str, at: int, *, is_approved: bool) -> list[Premise]:
    """Those that an effect which names nothing of the source has to check.

    After an approval, these are all that no approved effect has checked, or if there are none, those that the last one
    did. So a run that reads, asks and pays in a loop is not held to the orders that it has finished with.
    """
    where = f"{_OF_RUN} AND source = ? AND stage BETWEEN ? AND ? AND {_IS_LIVE} ORDER BY call, slot"

    def between(first: int, last: int) -> list[Premise]:
        return [*map(_premise, tx.select(_PREMISE, where, (run_id, escape(source), first, last, at, at)).fetchall())]

    found = between(UNCHECKED, CHECKED if is_approved else UNCHECKED)
    if not is_approved or not all(each.is_held_over for each in found):
        return found
    sql = "SELECT max(stage) FROM waypost_premises WHERE run = ? AND source = ?"
    (last,) = tx.execute(sql, (run_id, escape(source))).fetchone()
    return found + (between(last, last) if last and last > CHECKED else [])


def checked_by(tx: Transaction, run_id: str, source: str, effect: int, at: int) -> list[Premise]:
    """Those that this effect was the first to check, or the first approved one."""
    sql = f"{_OF_RUN} AND source = ? AND (checked_by = ? OR stage = ?) AND {_IS_LIVE} ORDER BY call, slot"
    return [*map(_premise, tx.select(_PREMISE, sql, (run_id, escape(source), effect, effect + 1, at, at)).fetchall())]


def pass_(tx: Transaction, run_id: str, sources: Iterable[str], effect: Call) -> None:
    """An effect is being sent, so it was the first since the reads that it has seen.

    A premise that has stopped another effect is held over: it stays unchecked until its source is read again.
    """
    unchecked = f"run = ? AND source = ? AND stage = {UNCHECKED} AND +call < ?"
    let_go = (
        f"UPDATE waypost_premises SET stage = {CHECKED} WHERE {unchecked} AND checked_by IS NOT NULL "
        f"AND EXISTS (SELECT 1 FROM waypost_premises WHERE {unchecked} AND checked_by IS NULL)"
    )
    advance = (
        f"UPDATE waypost_premises SET stage = CASE WHEN stage = {UNCHECKED} AND told NOT IN ('', ?) THEN stage "
        "ELSE ? END, checked_by = coalesce(checked_by, ?) "
        "WHERE run = ? AND source = ? AND stage BETWEEN ? AND ? AND call < ?"
    )
    number, at = effect.number, effect.ledger.seen_before
    stage, last = (CHECKED, UNCHECKED) if effect.ledger.approval is None else (number + 1, CHECKED)
    for source in map(escape, sources):
        tx.execute(let_go, (run_id, source, at) * 2)
        tx.execute(advance, (escape(effect.name), stage, number, run_id, source, UNCHECKED, last, at))


def told(tx: Transaction, run_id: str, since: int) -> list[Premise]:
    """The live ones, read by call `since` or later, that the run has been told are stale."""
    sql = f"{_OF_RUN} AND call >= ? AND told IS NOT NULL AND replaced = ? ORDER BY call, slot"
    return [*map(_premise, tx.select(_PREMISE, sql, (run_id, since, LAST_NUMBER)).fetchall())]


def take_back(tx: Transaction, run_id: str) -> None:
    """Forgets the reads and the checks of the calls that have been set aside."""
    if not tx.execute("SELECT 1 FROM waypost_premises WHERE run = ? LIMIT 1", (run_id,)).fetchone():
        return
    both = run_id, run_id
    tx.execute(f"DELETE FROM waypost_premises WHERE run = ? AND call {_SET_ASIDE}", both)
    change = "UPDATE waypost_premises SET {} WHERE run = ? AND {} " + _SET_ASIDE
    tx.execute(change.format(f"replaced = {LAST_NUMBER}", "replaced"), both)
    tx.execute(change.format(f"stage = {CHECKED}", f"stage > {CHECKED} AND stage - 1"), both)
    tx.execute(change.format(f"stage = {UNCHECKED}, checked_by = NULL", "checked_by"), both)
    for each in [*map(_premise, tx.select(_PREMISE, f"{_OF_RUN} AND told IS NOT NULL", (run_id,)).fetchall())]:
        if not _is_still_told(tx, run_id, each):
            each.told, each.notes = None, {name: note for name, note in each.notes.items() if name in ("own", "waived")}
            save(tx, run_id, [each])


def _is_still_told(tx: Transaction, run_id: str, premise: Premise) -> bool:
    """Whether the call that got the Stale stands: an effect that was not sent, or a failed `unchanged`."""
    sql = "SELECT 1 FROM waypost_calls WHERE run = ? AND number >= ? AND set_aside IS NULL AND state = ? LIMIT 1"
    state = State.NOT_SENT if premise.told else State.FAILED
    return bool(tx.execute(sql, (run_id, premise.notes.get("told_at", premise.call), state.value)).fetchone())


def drop_replaced(tx: Transaction, run_id: str, horizon: int) -> None:
    """No rewind can go back to before the `horizon`."""
    tx.execute("DELETE FROM waypost_premises WHERE run = ? AND replaced < ?", (run_id, horizon))
