"""Reads all that one run has recorded, and writes it again: as it was for an export, or as a fork.

A fork shares no row with its origin but a bundle and large values, which a prune keeps while any run refers to them.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias

from waypost._errors import Undecodable, WrongState
from waypost._journal import ledger, rewinding
from waypost._journal.records import Call, Event, Fork, Run
from waypost._journal.states import UNSENT, UNSETTLED, Kind, State, Status
from waypost._store.interface import Transaction, columns_of, unescape
from waypost._store.tables import calls, conversations, history, runs
from waypost._store.tables.conversations import Entry, Header
from waypost._values import blobs

OPENS_CONVERSATION = "conversation.open"

_Row: TypeAlias = dict[str, Any]
_OF_THREAD = ("waypost_graph_checkpoints", "waypost_graph_writes", "waypost_graph_pieces", "waypost_graph_turns")
_OF_RUN = ("waypost_premises", "waypost_messages", "waypost_uses")
_ERASED = "a conversation that it opened has been erased or has expired"
_UNFINISHED = UNSENT | UNSETTLED | {State.WAITING, State.RETRYING}
_IN_CHILDREN_AND_LOOPS = re.compile(r"(\d+/(p\d+/)?)*")


class Log(NamedTuple):
    """A conversation as the run left it. Each entry comes with the run that added it and the call that it follows."""

    key: str
    header: Header
    entries: list[tuple[Entry, str, int]]


class Recording(NamedTuple):
    run: Run
    args: bytes
    bundle: bytes
    calls: list[Call]
    logs: list[Log]
    rows: dict[str, list[_Row]]
    """By table, its premises, messages, uses of memory, large values and LangGraph threads."""
    store_id: str


def thread_in_fork(thread: str, fork_id: str) -> str:
    """The name of a fork's own copy of a LangGraph thread. No app's name starts with a control character."""
    return f"{_threads_of(fork_id)} {shared_thread(thread)}"


def _threads_of(fork_id: str) -> str:
    return f"\x01{conversations.key_of(fork_id)}"


def shared_thread(thread: str) -> str:
    return thread.partition(" ")[2] if thread.startswith("\x01") else thread


def subject_of(thread: str) -> str:
    """The digest by which a run's journal names a thread. A fork's copy has that of the original."""
    return blake2b(shared_thread(thread).encode(), digest_size=16).hexdigest()


def drop_threads(tx: Transaction, run_id: str) -> None:
    """Deletes a fork's copies of threads."""
    if tx.execute("SELECT 1 FROM waypost_runs WHERE id = ? AND fork IS NOT NULL", (run_id,)).fetchone():
        start = _threads_of(run_id)
        for table in _OF_THREAD:
            tx.execute(f"DELETE FROM {table} WHERE thread >= ? AND thread < ?", (f"{start} ", f"{start}!"))


def _rows(tx: Transaction, table: str, condition: str, value: str) -> list[_Row]:
    found = tx.select(columns_of(table, "*"), f"FROM {table} WHERE {condition}", (value,))
    rows = found.fetchall()
    return [dict(zip((column[0] for column in found.description), row, strict=True)) for row in rows]


def read(tx: Transaction, run: Run, store_id: str) -> Recording:
    """Raises WrongState if a part of the journal is missing or damaged."""
    if run.pruned_to:
        raise WrongState(f"The journal of run {run.id} has been pruned, so it cannot be forked or replayed.")
    recorded = calls.load(tx, run.id)
    if damaged := next((call for call in recorded if call.state is State.DAMAGED), None):
        raise WrongState(f"The record of call {damaged.number} of run {run.id} is damaged, so it cannot be copied.")
    rows = {table: _rows(tx, table, "run = ?", run.id) for table in _OF_RUN}
    rows["waypost_blobs"] = _rows(
        tx, "waypost_blobs", "digest IN (SELECT blob_digest FROM waypost_calls WHERE run = ?)", run.id
    )
    try:
        logs = _logs(tx, run.id, recorded)
    except Undecodable as error:
        raise WrongState(f"Run {run.id} cannot be copied: {error}.") from None
    return Recording(run, *runs.input_of(tx, run.id), recorded, logs, rows | _threads(tx, run.id, recorded), store_id)


def _logs(tx: Transaction, run_id: str, recorded: Sequence[Call]) -> list[Log]:
    """The run's conversations, without what later runs have added."""
    own = [key for (key,) in tx.execute("SELECT id FROM waypost_conversations WHERE run = ?", (run_id,)).fetchall()]
    opened_at: dict[str, int] = {}
    heads: dict[str, str] = {}
    for call in recorded:
        if call.name == OPENS_CONVERSATION and call.state is State.DONE:
            with contextlib.suppress(LookupError, TypeError):  # a user's own step may have this name
                cursor = blobs.unpack(call.outcome or b"")
                opened_at.setdefault(cursor["key"], cursor["length"])
                heads.setdefault(cursor["key"], cursor["head"])
    logs = []
    for key in [*own, *(key for key in opened_at if not any(each.startswith(key) for each in own))]:
        if (header := conversations.header(tx, key)) is None:
            raise Undecodable(_ERASED)
        authors, first = conversations.authors(tx, key), opened_at.get(key, header.opened_at)
        length = max([first, *(at + 1 for at, (author, _) in enumerate(authors) if author == run_id)])
        entries = conversations.entries(tx, key, 0, length)
        if first and key in heads and [entry.head for entry in entries[first - 1 : first]] != [heads[key]]:
            raise Undecodable(_ERASED)  # and a later run has begun it anew
        authored = [(entry, *by) for entry, by in zip(entries, authors, strict=False)]
        logs.append(Log(key, Header(header.format, run_id, first), authored))
    return logs


def _threads(tx: Transaction, run_id: str, recorded: Sequence[Call]) -> dict[str, list[_Row]]:
    """The run's threads, without what later runs have added. The ids of checkpoints rise with time."""
    newest: dict[str, str] = {}
    marks: defaultdict[str, list[_Row]] = defaultdict(list)
    for call in recorded:
        if call.kind is Kind.VALUE and call.args:
            details = blobs.unpack(call.args)[1]
            marks[call.digest].append(details)
            made = details["at"][1] if "at" in details else details.get("head")
            newest[call.digest] = max(newest.get(call.digest, ""), made or "")
    sql = "SELECT thread, max(number) FROM waypost_graph_turns WHERE run = ? GROUP BY thread"
    found: dict[str, list[_Row]] = {table: [] for table in _OF_THREAD}
    for thread, last_turn in tx.execute(sql, (run_id,)).fetchall() if newest else ():
        last = newest.get(subject_of(thread), "")
        checkpoints, writes, pieces, turns = (_rows(tx, table, "thread = ?", thread) for table in _OF_THREAD)
        checkpoints = [row for row in checkpoints if row["id"] <= last]
        writes = [row for row in writes if row["checkpoint"] <= last]
        if any(row["number"] > last_turn for row in turns):
            writes = _without_later_answers(writes, checkpoints, marks[subject_of(thread)])
        turns = [row for row in turns if row["number"] <= last_turn]
        kept = checkpoints, writes, _pieces_of([*checkpoints, *writes], pieces), turns
        for table, rows in zip(_OF_THREAD, kept, strict=True):
            found[table] += rows
    return found


def lacks_checkpoints(recording: Recording) -> bool:
    """Whether a graph's checkpoint that the run made has since been deleted or pruned."""
    kept = {row["id"] for row in recording.rows["waypost_graph_checkpoints"]}
    made = (call for call in recording.calls if call.kind is Kind.VALUE and call.name == "graph:checkpoint")
    return any(blobs.unpack(call.args or b"")[1]["at"][1] not in kept for call in made)


def _without_later_answers(writes: list[_Row], checkpoints: list[_Row], marks: list[_Row]) -> list[_Row]:
    """A later run that resumes a thread adds its answer and its tasks' results to this run's last checkpoint."""
    made = {tuple(mark["at"]) for mark in marks if "at" in mark and "task" not in mark}
    heads = made - {(row["namespace"], row["parent"]) for row in checkpoints}
    finished, answered = (
        {(*mark["at"], mark["task"]) for mark in marks if "task" in mark and mark.get(flag)}
        for flag in ("of", "answered")
    )
    begun = {(*mark["at"], mark["task"]) for mark in marks if "task" in mark}
    own = {"__interrupt__": begun, "__error__": begun, "__resume__": answered}
    return [
        row
        for row in writes
        if (at := (row["namespace"], row["checkpoint"])) not in heads
        or (*at, row["task"]) in own.get(row["channel"], finished)
    ]


def _pieces_of(rows: list[_Row], pieces: list[_Row]) -> list[_Row]:
    """The pieces that these rows' recipes name, directly or through other pieces. The rest are other runs' data."""
    if not pieces:
        return []
    import msgspec

    left, found = {row["digest"]: row for row in pieces}, list(rows)
    for row in found:
        parts = msgspec.msgpack.decode(row["recipe"]) if row["recipe"] else ()
        found += [left.pop(part) for part in parts if isinstance(part, str) and part in left]
    return found[len(rows) :]


def write(tx: Transaction, recording: Recording) -> None:
    """Writes the run as it was, to a store that does not have it."""
    run = recording.run
    _write(tx, recording, replace(run, owner=None, lease_until=0, line=None, ticket=None, behind=0), recording.calls)
    runs.set_status(tx, run.id, run.status, run.reason, run.detail, outcome=run.outcome, wake_at=run.wake_at)
    runs.add_spending(tx, run.id, run.tokens, Decimal(run.cost))


def _write(tx: Transaction, recording: Recording, run: Run, recorded: Sequence[Call]) -> None:
    origin = recording.run.id
    runs.create(tx, run, recording.args, recording.bundle)
    for call in recorded:
        tx.insert(calls.ROW, calls.row_of(run.id, call))
    for key, header, entries in recording.logs:
        key = conversations.key_in_fork(key, run.id) if run.fork else key
        conversations.take(tx, key, run.app, None, header._replace(run=run.id), None)
        for entry, author, after in entries:
            value = conversations.packed(entry.text, None)
            conversations.add(tx, key, entry, run.id if author == origin else author, after, None, value)
    for table, rows in recording.rows.items():
        for row in rows:
            row = row | ({"run": run.id} if row.get("run") == origin else {})
            row |= {"thread": thread_in_fork(row["thread"], run.id)} if run.fork and "thread" in row else {}
            tx.insert(columns_of(table, " ".join(row)), list(row.values()), "ON CONFLICT DO NOTHING")


def create(
    tx: Transaction,
    recording: Recording,
    run: Run,
    fork: Fork,
    cut: int,
    *,
    versions: Mapping[str, str],
    by: str,
) -> None:
    """Queues `run` as a fork that has the recording's calls before `cut`, and the later ones set aside.

    `versions` has the version of each workflow that its children are to run.
    """
    plan = rewinding.plan([call for call in recording.calls if _is_settled(call)], cut)
    tail = {call.number for call in [*plan.set_aside, *plan.standing, *plan.reopened] if call.number >= plan.before}
    tail |= {call.number for call in [*plan.set_aside, *plan.standing]}
    reopened = {call.number for call in plan.reopened}

    def copy(call: Call) -> Call:
        if call.entry:
            return ledger.reopen(ledger.forked(call), plan.before)
        is_skipped = not _IN_CHILDREN_AND_LOOPS.fullmatch(call.scope)  # by a race or a graph that has ended
        if call.number in reopened or (call.kind in (Kind.CHILD, Kind.LOOP) and not is_skipped):
            call = replace(call, state=State.RUNNING, outcome=None, position=None)  # so that its code runs again
        if call.kind is Kind.CHILD and call.name in versions:
            call = replace(call, args=blobs.pack({"version": versions[call.name]}))
        return call

    copies = [copy(call) for call in recording.calls if _is_settled(call)]
    fork = fork._replace(copied=max((call.number for call in copies), default=0), skipped=len(tail))
    _write(tx, recording, replace(run, status=Status.QUEUED, fork=fork), copies)
    runs.release(tx, run.id)  # a run in its first epoch is taken to have no calls
    history.branch(
        tx, run.id, Event("fork", by, tx.now, f"of run {fork.origin}"), min(plan.before, fork.copied + 1), tail
    )
    conversations.take_back(tx, run.id, tail)


def _is_settled(call: Call) -> bool:
    """Whether a fork gets a copy of the call. It makes checkpoints anew, so that the code of every pass runs."""
    if call.entry and (call.entry.withdrawn or call.entry.problem):
        return False
    is_failed_undo = call.kind is Kind.UNDO and call.state is not State.DONE
    return not (call.state in _UNFINISHED or call.kind is Kind.CHECKPOINT or is_failed_undo)


def step_names(tx: Transaction, run_ids: Sequence[str]) -> set[str]:
    """The names of the steps and the graph nodes that these runs have recorded."""
    sql = (
        f"SELECT DISTINCT name FROM waypost_calls WHERE run {tx.dialect.among_texts} AND (kind = 'step' OR name LIKE ?)"
    )
    return {unescape(name) for (name,) in tx.execute(sql, (json.dumps(run_ids), "node:%"))}
