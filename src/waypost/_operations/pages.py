"""Lists of runs, and pages of one run's calls and conversations."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from waypost._errors import NotFound, Undecodable, UsageError
from waypost._journal import documents
from waypost._journal.explanation import Situation, child_run
from waypost._journal.records import LAST_NUMBER, Call, Event, Run, check_id
from waypost._journal.states import Kind, Reason, State, Status, Verdict
from waypost._policy.retries import whole_number
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.store import Store
from waypost._store.tables import calls, conversations, history, large_values, runs
from waypost._values import blobs, credentials, display

Shown: TypeAlias = Callable[[str, bytes | None], Any]
"""Turns a call's name and stored result into JSON. It is passed in because only `_views` can decode a view's read."""

_MAX_PAGE_ITEMS = 1000


@dataclass(frozen=True)
class RunSummary:
    """One line of `waypost list`."""

    run: str
    app: str
    workflow: str
    parent: str | None
    """For a child, its top-level run."""
    fork_of: str | None
    """For a fork, the run that it was made from."""
    status: str
    reason: str | None
    created_at: str
    """In ISO 8601 and UTC, like the two below."""
    updated_at: str
    wake_at: str | None
    needs_person: bool
    approvals: list[dict[str, Any]]
    """The calls that await approval, as in `waypost explain --json`."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summaries(store: Store, status: str | None, limit: int | None, needs_person: bool) -> list[RunSummary]:
    wanted = _check_status(status)
    if limit is not None and limit < 1:
        raise UsageError(f"A limit is 1 or more, not {limit}.")
    return store.read(lambda tx: _summaries(tx, store, wanted, limit, needs_person))


def _summaries(
    tx: Transaction, store: Store, status: Status | None, limit: int | None, needs_person: bool
) -> list[RunSummary]:
    approvals = defaultdict(list)
    for run_id, call in calls.awaiting_approval(tx):
        expires_at = call.ledger.approval and call.ledger.approval.expires_at
        if not expires_at or expires_at > tx.now:
            approvals[run_id].append(documents.of_call(call, run_id))

    def needs_one(run: Run) -> bool:
        if run.parent is None and run.status is Status.RUNNING and not store.is_owned(run, tx.now):
            return run.id in approvals or reports.load(tx, store, run.id).verdict is Verdict.NEEDS_DECISION
        return (
            run.parent is None
            and run.fork is None
            and (run.id in approvals or run.status is Status.BLOCKED or run.reason is Reason.PAUSED)
        )

    found = runs.newest(tx, status, None if needs_person else limit)
    if needs_person:
        found = [run for run in found if needs_one(run)]
    else:
        root_of = functools.cache(functools.partial(runs.get, tx))
        children = [child_run(root, call) for root_id, call in calls.children(tx) if (root := root_of(root_id))]
        found += [child for child in children if status in (None, child.status)]
        found.sort(key=lambda run: run.created_at, reverse=True)
    return [
        RunSummary(**documents.of_run(run), needs_person=needs_one(run), approvals=approvals.get(run.id, []))
        for run in found[:limit]
    ]


@dataclass(frozen=True)
class Page:
    """One page of a long list."""

    __module__ = "waypost"

    items: list[dict[str, Any]]
    next: str | None
    """The cursor of the next page, or None after the last. A page of a search can be empty and still have one."""


def check_limit(limit: int, most: int = _MAX_PAGE_ITEMS) -> int:
    if whole_number(limit, "A limit", least=1) > most:
        raise UsageError(f"A limit is at most {most:,}, not {limit}.")
    return limit


def _check_status(status: str | None) -> Status | None:
    if status is not None and status not in set(Status):
        raise UsageError(f"There is no status {status!r:.60}; the statuses are {', '.join(Status)}.")
    return Status(status) if status else None


def bad_cursor(cursor: object) -> UsageError:
    return UsageError(f"A cursor is the `next` of the page before, not {cursor!r:.60}.")


def number_in(cursor: str) -> int:
    if not (isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 11):
        raise bad_cursor(cursor)
    return min(int(cursor), LAST_NUMBER)


def cursor_of(place: reports.Place) -> str:
    return f"{place[0]!r}_{place[1].encode().hex()}"


def place_in(cursor: str) -> reports.Place:
    time, _, run_id = str(cursor).partition("_")
    with contextlib.suppress(ValueError):
        if math.isfinite(float(time)) and (run_id := bytes.fromhex(run_id).decode()).isprintable():
            return float(time), run_id
    raise bad_cursor(cursor)


def runs_page(
    store: Store, cursor: str | None, status: str | None, workflow: str | None, text: str | None, limit: int
) -> Page:
    wanted, most = _check_status(status), check_limit(limit)
    if text and not text.isprintable():  # no id has such characters
        return Page([], None)
    start = place_in(cursor) if cursor else None
    found, place = store.read(lambda tx: reports.runs_before(tx, start, wanted, workflow, text, most))
    return Page([*map(documents.of_run, found)], place and cursor_of(place))


def of_call(situation: Situation, call: Call, set_aside_by: int | None = None) -> dict[str, Any]:
    """A call as in `waypost explain --json`, plus a preview of its result."""
    found = documents.of_call(replace(call, state=situation.state_of(call)), situation.root_id)
    has_result = call.state in (State.DONE, State.UNDONE) and call.kind not in (Kind.CHECKPOINT, Kind.NOTE)
    is_large = call.outcome is None and call.kind in (Kind.STEP, Kind.CHILD)
    preview = "(a large value)" if is_large else call.outcome and display.preview(documents.result_of(call), 200)
    return found | {
        "depth": call.scope.count("/"),
        "result_preview": preview if has_result else None,
        "set_aside_by": set_aside_by,
    }


def of_event(event: Event) -> dict[str, Any]:
    fields = {name: getattr(event, name) for name in ("action", "by", "reason", "branch", "before", "first_call")}
    return fields | {"at": documents.timestamp(event.at)}


def calls_page(store: Store, run_id: str, cursor: str | None, limit: int, *, effects: bool) -> Page:
    check_id(run_id, child=True)
    most = check_limit(limit)
    return store.read(lambda tx: _calls_page(tx, store, run_id, cursor, most, effects=effects))


def _calls_page(tx: Transaction, store: Store, run_id: str, cursor: str | None, most: int, *, effects: bool) -> Page:
    situation, (_, child) = reports.outline(tx, store, run_id), reports.find(tx, store, run_id)
    before, scope = number_in(cursor) if cursor else LAST_NUMBER, child.inner_scope if child else ""
    found = reports.page(tx, situation.root_id, scope, before, most + 1, effects=effects)
    items = [of_call(situation, *each) for each in found[-most:]]
    return Page(items, str(items[0]["call"]) if len(found) > most else None)


def one_call(store: Store, run_id: str, number: int, shown: Shown) -> dict[str, Any]:
    check_id(run_id, child=True)
    whole_number(number, "A call's number", least=1)
    found, outcome = store.read(lambda tx: _one_call(tx, store, run_id, number))
    return found | {"result": shown(found["name"], outcome)}


def _one_call(tx: Transaction, store: Store, run_id: str, number: int) -> tuple[dict[str, Any], bytes | None]:
    """The call's JSON and its whole stored result. The result is None if it is kept in a file."""
    situation = reports.outline(tx, store, run_id)
    if not (found := reports.numbered(tx, situation.root_id, [number] * (0 < number <= LAST_NUMBER))):
        raise NotFound(f"Run {situation.root_id} has no call {number}.")
    [(call, set_aside_by)] = found
    outcome = call.outcome or ((whole := calls.get(tx, situation.root_id, number)) and whole.outcome) or None
    if outcome and large_values.digest_in(outcome):
        value, location = large_values.get(tx, outcome)
        outcome = None if location else value
    is_result = call.state in (State.DONE, State.UNDONE) and call.kind is not Kind.CHECKPOINT
    return of_call(situation, call, set_aside_by), outcome if is_result else None


def events_of(tx: Transaction, run_id: str) -> list[dict[str, Any]]:
    return [*map(of_event, history.load(tx, run_id))]


def input_of(tx: Transaction, run_id: str) -> dict[str, Any]:
    args, bundle = (documents.by_name(documents.tree_of(blob)) for blob in runs.input_of(tx, run_id))
    return {"input": args, "bundle": bundle}


def conversations_page(store: Store, run_id: str, before: int | None, limit: int) -> list[dict[str, Any]]:
    check_id(run_id, child=True)
    most, stop = check_limit(limit), before and whole_number(before, "before=", least=1)
    return store.read(lambda tx: _conversations_page(tx, store, run_id, stop, most))


def _conversations_page(
    tx: Transaction, store: Store, run_id: str, before: int | None, most: int
) -> list[dict[str, Any]]:
    run, keys = reports.find(tx, store, run_id)[0], []
    for call in reports.steps_named(tx, run.id, "conversation.open", 20):
        with contextlib.suppress(KeyError, TypeError):  # a call that failed has no key
            keys.append(str(documents.tree_of(call.outcome)["key"]))
    return [
        {"id": name, "format": format, **_entries(tx, key, before, most)}
        for key, name, format in reports.conversations_of(tx, run.id, keys)
    ]


def _entries(tx: Transaction, key: str, before: int | None, most: int) -> dict[str, Any]:
    try:
        last = conversations.last(tx, key)
        stop = min(before or LAST_NUMBER, last.position + 1 if last else 0)
        found = conversations.entries(tx, key, max(0, stop - most), stop)
    except Undecodable as error:
        return {"entries": [], "error": f"It cannot be read: {error}."}
    kinds = {conversations.MESSAGE: "message", conversations.SUMMARY: "summary"}
    entries = [
        {"position": each.position, "kind": kinds[each.kind], "value": credentials.masked_json(blobs.parse(each.text))}
        for each in found
    ]
    return {"entries": entries, "error": None}
