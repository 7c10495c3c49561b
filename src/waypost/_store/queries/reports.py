"""The queries behind reports and the console: everything that explains one run, and pages of runs or of calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from waypost._errors import UnknownRun, UsageError
from waypost._journal.explanation import Situation, child_run
from waypost._journal.records import Call, Entry, Run
from waypost._journal.states import FINAL, UNSETTLED, Kind, Reason, State, Status
from waypost._store import addresses
from waypost._store.interface import Transaction, escape, unescape
from waypost._store.store import Store
from waypost._store.tables import calls, checkpoints, messages, queues, restores, runs

SEARCHED_RUNS = 50_000
"""The most runs that one page of a search looks at."""

_CURRENT = "set_aside IS NULL"
_NEAR_CALLS = 10_000
_MOST_HOPS = 50

Place = tuple[float, str]
"""A run's place in the list: when it was created, and its id."""


def child_named(tx: Transaction, run_id: str) -> tuple[Run, Call] | None:
    """The top-level run and the call that a child's id stands for."""
    root_id, _, number = run_id.rpartition("#")
    is_number = number.isascii() and number.isdigit() and number == str(int(number[:10]))
    root = runs.get(tx, root_id) if root_id and is_number else None  # locked, so that it starts no child meanwhile
    call = calls.get(tx, root_id, int(number)) if root else None
    return (root, call) if root and call and call.kind is Kind.CHILD else None


def find(tx: Transaction, store: Store, run_id: str) -> tuple[Run, Call | None]:
    """The top-level run, and the child's call if the id is that of a child."""
    if run := runs.get(tx, run_id):
        return run, None
    if child := child_named(tx, run_id):
        return child
    raise UnknownRun(f"The store {store.address} has no run {run_id!r}; `waypost list` shows those it has.")


def require(tx: Transaction, store: Store, run_id: str) -> Run:
    run, child = find(tx, store, run_id)
    if child:
        raise UsageError(f"Run {run_id} is a child of run {run.id}, and goes where that goes; name that one.")
    return run


def load(tx: Transaction, store: Store, run_id: str, *, whole: bool = False) -> Situation:
    """Loads what explains a run.

    Without `whole`, it skips the calls that a checkpoint has folded, which no verdict needs.
    """

    def choose(root: Run) -> list[Call]:
        return calls.load(tx, root.id, large_results=False, without=() if whole else checkpoints.folded(tx, root.id))

    return _with_calls(tx, store, run_id, choose)


def outline(tx: Transaction, store: Store, run_id: str) -> Situation:
    """Like `load`, with only the few calls that say what the run needs.

    It can miss damage that no process has found yet, and some of the commands that a report would suggest.
    """
    if find(tx, store, run_id)[0].reason is Reason.DAMAGED:
        return load(tx, store, run_id)
    return _with_calls(tx, store, run_id, lambda root: telling(tx, root))


def for_brief(tx: Transaction, store: Store, run_id: str, most_effects: int) -> Situation:
    if find(tx, store, run_id)[1]:
        return load(tx, store, run_id, whole=True)
    return _with_calls(tx, store, run_id, lambda root: calls_for_brief(tx, root.id, most_effects))


def _with_calls(tx: Transaction, store: Store, run_id: str, choose: Callable[[Run], list[Call]]) -> Situation:
    root, child = find(tx, store, run_id)
    file, _, workflow = root.location.rpartition(":")
    root = replace(root, location=f"{addresses.nearby(Path(file))}:{workflow}")
    recorded = choose(root)
    return Situation(
        run=child_run(root, child) if child else root,
        root_id=root.id,
        calls=[call for call in recorded if call.scope.startswith(child.inner_scope)] if child else recorded,
        messages=messages.unread(tx, root.id),
        live=store.is_owned(root, tx.now),
        now=tx.now,
        store_option=store.address.option,
        ahead=first.id if root.behind and (first := queues.first_in_line(tx, root.line or "")) else None,
        is_restored=bool(root.status not in FINAL and restores.pending(tx) and restores.origin(tx, root.id).gap),
    )


def set_paused(tx: Transaction, run_id: str, why: str = "a person has paused it") -> None:
    runs.set_status(tx, run_id, Status.WAITING, Reason.PAUSED, {"why": why})


def requeue_if_answered(tx: Transaction, store: Store, run_id: str) -> None:
    """Queues a run that was blocked by effects in doubt, if none of them needs a person's answer any longer."""
    situation = load(tx, store, run_id)
    if situation.run.reason is not Reason.IN_DOUBT:
        return
    if holder := situation.run.detail.get("holder"):
        call = calls.get(tx, *holder)
        if call and call.state in UNSETTLED and not (call.ledger.send_again or call.ledger.is_cleared):
            return
    if situation.run.detail.get("restored") and restores.origin(tx, run_id).gap:
        return
    if not situation.questions:
        runs.set_status(tx, run_id, Status.QUEUED)
    elif (call := situation.questions[0]).number not in situation.run.detail.get("calls", ()):
        detail = {"why": f"{call.name} (call {call.number}) may or may not have happened", "calls": [call.number]}
        runs.set_status(tx, run_id, Status.BLOCKED, Reason.IN_DOUBT, detail)


def runs_before(
    tx: Transaction, place: Place | None, status: Status | None, workflow: str | None, text: str | None, most: int
) -> tuple[list[Run], Place | None]:
    """Returns a page of runs, newest first, and the place at which the next page starts."""
    where: dict[str, Sequence[Any]] = {"1 = 1": ()}
    if status:
        where["status = ?"] = [str(status)]
    if place:
        where["created_at <= ?"] = place[:1]
    horizon = None
    if workflow is not None or text:
        sql = f"SELECT created_at FROM waypost_runs WHERE {' AND '.join(where)} ORDER BY created_at DESC"
        if horizon := tx.execute(f"{sql} LIMIT 1 OFFSET {SEARCHED_RUNS}", _values(where)).fetchone():
            where["created_at >= ?"] = horizon
    if place:
        where["(created_at < ? OR id < ?)"] = place
    if workflow is not None:
        where["workflow = ?"] = [escape(workflow)]
    if text:
        pattern = "%" + "".join(f"!{each}" if each in "!%_" else each for each in text) + "%"
        where["(lower(id) LIKE lower(?) ESCAPE '!' OR lower(workflow) LIKE lower(?) ESCAPE '!')"] = [pattern] * 2
    sql = f"FROM waypost_runs WHERE {' AND '.join(where)} ORDER BY created_at DESC, id DESC LIMIT ?"
    found = [*map(runs.from_row, tx.select(runs.WITHOUT_OUTCOME, sql, (*_values(where), most + 1)).fetchall())]
    if len(found) > most:
        return found[:most], (found[most - 1].created_at, found[most - 1].id)
    if horizon and place == (horizon[0], ""):  # all that it could look at were created at one time
        return found, (horizon[0] - 1e-6, "")
    return found, horizon and (horizon[0], "")


def _values(where: dict[str, Sequence[Any]]) -> list[Any]:
    return [value for values in where.values() for value in values]


def oldest_requests(tx: Transaction, after: Place, number: int, most: int) -> list[tuple[float, str, int]]:
    """The times, runs and numbers of the calls that await approval."""
    sql = f"SELECT at, run, number FROM waypost_calls WHERE state = 'awaiting_approval' AND {_CURRENT}"
    rest = "AND (at, run, number) > (?, ?, ?) ORDER BY at, run, number LIMIT ?"
    return tx.execute(f"{sql} {rest}", (*after, number, most)).fetchall()


def oldest_stopped(tx: Transaction, after: Place, most: int, *, paused: bool) -> list[Place]:
    condition = "reason = 'paused'" if paused else "status = 'blocked' AND fork IS NULL"
    sql = f"SELECT created_at, id FROM waypost_runs WHERE {condition} AND (created_at, id) > (?, ?)"
    return tx.execute(f"{sql} ORDER BY created_at, id LIMIT ?", (*after, most)).fetchall()


def _current(tx: Transaction, run_id: str, condition: str, *values: Any, rest: str = "") -> list[Call]:
    return [call for call, _ in calls.where(tx, run_id, f"{_CURRENT} AND {condition}", values, rest)]


def numbered(tx: Transaction, run_id: str, numbers: Sequence[int]) -> list[tuple[Call, int | None]]:
    return calls.where(tx, run_id, f"number {tx.dialect.among}", [str(list(numbers))]) if numbers else []


def telling(tx: Transaction, run: Run) -> list[Call]:
    """The calls on which a run's verdict and its questions depend, and its last call."""
    named = [call for call, aside in numbered(tx, run.id, run.detail.get("calls", ())) if not aside]
    last = _current(tx, run.id, "1 = 1", rest="ORDER BY number DESC LIMIT 1")
    found = [*calls.open_in(tx, run.id), *_current(tx, run.id, "state = 'in_doubt'"), *named, *last]
    return [call for _, call in sorted({call.number: call for call in found}.items())]


def page(
    tx: Transaction, run_id: str, scope: str, before: int, most: int, *, effects: bool
) -> list[tuple[Call, int | None]]:
    """The last calls before a number, in order, with those that are set aside."""
    condition = "number < ? AND scope LIKE ?" + " AND entry IS NOT NULL" * effects
    return calls.where(tx, run_id, condition, (before, f"{scope}%"), f"ORDER BY number DESC LIMIT {most:d}")[::-1]


def after(tx: Transaction, run_id: str, number: int, most: int) -> list[tuple[Call, int | None]]:
    return calls.where(tx, run_id, "number > ?", [number], f"ORDER BY number LIMIT {most:d}")


def around(tx: Transaction, run_id: str, number: int) -> set[int]:
    """The children, races and loops that hold this call or later ones."""
    scopes = tx.execute("SELECT DISTINCT scope FROM waypost_calls WHERE run = ? AND number >= ?", (run_id, number))
    return {int(part) for (scope,) in scopes for part in scope.split("/") if part.isdecimal() and len(part) < 10}


def steps_before(tx: Transaction, run_id: str, number: int, most: int) -> list[Call]:
    condition = "number BETWEEN ? AND ? AND kind = 'step' AND state = 'done'"
    rest = f"ORDER BY number DESC LIMIT {most:d}"
    return _current(tx, run_id, condition, number - _NEAR_CALLS, number - 1, rest=rest)[::-1]


def steps_leading_to(tx: Transaction, run_id: str, call: Call, most: int) -> list[Call]:
    """The last steps before a call in its own task, thread or child, and in those that started that one."""
    found: list[Call] = []
    for _ in range(_MOST_HOPS):
        if len(found) == most or not (earlier := _current(tx, run_id, "number = ?", min(call.after, call.number - 1))):
            break
        [call] = earlier
        found += [call] * (call.kind is Kind.STEP and call.state is State.DONE)
    return found[::-1]


def steps_named(tx: Transaction, run_id: str, name: str, most: int) -> list[Call]:
    return _current(tx, run_id, "kind = 'step' AND name = ?", escape(name), rest=f"ORDER BY number LIMIT {most:d}")


def notes(tx: Transaction, run_id: str) -> list[Call]:
    return _current(tx, run_id, "kind = 'note'", rest="ORDER BY number")


def calls_for_brief(tx: Transaction, run_id: str, most_effects: int) -> list[Call]:
    """The calls that a brief needs: all but successful steps. With too many effects, the done ones have only names."""
    done = f"{_CURRENT} AND state = 'done' AND kind IN ('effect', 'emit')"
    sql = f"SELECT name, count(*) FROM waypost_calls WHERE run = ? AND {done} GROUP BY name ORDER BY min(number)"
    counts = tx.execute(sql, (run_id,)).fetchall()
    if sum(count for _, count in counts) <= most_effects:
        return _current(tx, run_id, "(state != 'done' OR kind = 'note' OR entry IS NOT NULL)", rest="ORDER BY number")
    found = _current(tx, run_id, "(state != 'done' OR kind = 'note')", rest="ORDER BY number")
    for name, count in counts:
        found += [Call(0, Kind.EFFECT, unescape(name), "", "", 0, None, State.DONE, 0, entry=Entry(""))] * count
    return found


def for_rewind(tx: Transaction, run_id: str, number: int, *, branched: bool) -> list[Call]:
    """Enough to say what a rewind to before this call would set aside, and what would stand."""
    while True:
        tail = _current(tx, run_id, "number >= ?", number, rest="ORDER BY number")
        undone = [call.ledger.undoes or number for call in tail if call.kind is Kind.UNDO and call.state is State.DONE]
        if min(undone, default=number) >= number:
            break
        number = min(undone)
    if not branched:  # after an earlier rewind, an effect before this call may be adrift
        return tail
    return _current(tx, run_id, "number < ? AND entry IS NOT NULL", number, rest="ORDER BY number") + tail


def conversations_of(tx: Transaction, run_id: str, keys: Sequence[str]) -> list[tuple[str, str | None, str]]:
    """The key, id and format of the conversations in `keys`, and of those that the run holds or has added to."""
    own = (
        "SELECT id FROM waypost_conversations WHERE run = ? "
        "AND (name IS NOT NULL OR EXISTS (SELECT 1 FROM waypost_entries WHERE conversation = id))"
    )
    leaning = "SELECT DISTINCT conversation FROM waypost_entries WHERE run = ? AND source IS NOT NULL"
    found = [key for sql in (own, leaning) for (key,) in tx.execute(f"{sql} LIMIT 50", (run_id,)).fetchall()]
    sql = "SELECT id, name, format FROM waypost_conversations WHERE id = ?"
    rows = [tx.execute(sql, (key,)).fetchone() for key in dict.fromkeys([*keys, *found])]
    return [(key, name and unescape(name), format) for key, name, format in filter(None, rows)]


def has_unsettled(tx: Transaction, run_id: str) -> bool:
    doubt = tx.execute("SELECT 1 FROM waypost_calls WHERE run = ? AND state = 'in_doubt' LIMIT 1", (run_id,))
    return bool(doubt.fetchone()) or any(call.state is State.SENDING for call in calls.open_in(tx, run_id))
