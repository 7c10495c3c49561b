"""The inbox: approvals, doubts and stopped runs that wait for a person."""

import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

from waypost._journal import documents, report
from waypost._journal.explanation import Situation, resend_warning
from waypost._journal.records import Call
from waypost._journal.states import ENDED, Interrupt, Reason, State, Status
from waypost._operations.pages import Page, Shown, bad_cursor, cursor_of, number_in, of_call, place_in
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.store import Store
from waypost._store.tables import runs

Question: TypeAlias = dict[str, Any]

MOST = 20
_READS = 6
_MOST_RUNNING = 2000


def _question(situation: Situation, kind: str, call: Call | None, **more: Any) -> Question:
    run = situation.run
    since = documents.timestamp(call.at if call and kind == "approval" else run.updated_at)
    about = {"run": situation.root_id, "workflow": run.workflow, "call": call and of_call(situation, call)}
    return {"kind": kind, **about, "since": since, **more}


def _requests(situation: Situation) -> list[Call]:
    awaiting = situation.in_state(State.AWAITING_APPROVAL) if situation.run.interrupt is not Interrupt.CANCEL else []
    return [call for call in awaiting if not situation.has_expired(call)]


def _approval(tx: Transaction, situation: Situation, call: Call, shown: Shown) -> Question:
    latest = reports.steps_before(tx, situation.root_id, call.number, _READS)
    is_alone = call.twin is None and not call.scope
    own = latest if is_alone else reports.steps_leading_to(tx, situation.root_id, call, _READS)
    steps = [*(step for step in latest if step not in own), *own][-_READS:]
    reads = [of_call(situation, s) | {"result": shown(s.name, s.outcome), "own": s in own} for s in steps]
    approval, args = call.ledger.approval, documents.tree_of(call.args) or {}
    secret = {name for name, tree in args.items() if isinstance(tree, dict) and tree.get("$") == "secret"}
    names = [name for name in args | (approval.schemas if approval else {}) if name not in secret]
    return _question(
        situation,
        "approval",
        call,
        reads=reads,
        correctable=names,
        seen=len(call.ledger.decisions),
        note=report.RESTORED if situation.is_restored else approval and approval.note,
        defaults=dict(approval.left_out) if approval else {},
    )


def _caution(call: Call) -> str | None:
    return report.UNTRACEABLE if call.ledger.is_untraceable else None


def _stops(situation: Situation) -> Iterator[Question]:
    run = situation.run
    if run.status in ENDED or situation.live:
        return
    doubts = [("doubt", call) for call in situation.questions[:MOST]]
    doubts += [("failed_undo", situation.failed_undo)] if situation.failed_undo else []
    doubts += [("lost_result", situation.lacking_result)] if situation.lacking_result else []
    for kind, call in doubts:
        warning = resend_warning(call) if kind == "doubt" else None
        yield _question(situation, kind, call, seen=len(call.ledger.decisions), note=_caution(call), warning=warning)
    detail = documents.detail_of(situation)
    cause = {"reason": run.reason and str(run.reason), "why": detail.get("why")}
    if run.reason is Reason.PAUSED:
        yield _question(situation, "paused", None, **cause)
    elif run.status is Status.BLOCKED and not doubts:
        yield _question(
            situation,
            "divergence" if run.reason is Reason.DIVERGED else "blocked",
            next(iter(situation.named), None),
            **cause,
            advice=report.advice(situation),
            differences=detail.get("differences"),
            can_retry=situation.can_resume and not situation.is_fenced,
            acceptable=situation.acceptable,
            rewind_before=situation.way_back,
            holder=(holder := run.detail.get("holder")) and {"run": holder[0], "call": holder[1]},
        )


def of_run(tx: Transaction, situation: Situation, shown: Shown) -> list[Question]:
    return [*_stops(situation), *(_approval(tx, situation, call, shown) for call in _requests(situation)[:MOST])]


def _marks(cursor: str | None) -> tuple[list[reports.Place], int]:
    """Parses a cursor into a position in each of four lists, and the call number of the last approval request.

    The lists are of crashed runs, blocked runs, paused runs and requests. A position is a time and a run id, so
    answering a question does not shift the later pages.
    """
    if not cursor:
        return [(0.0, "")] * 4, 0
    *places, number = str(cursor).split("~")
    if len(places) != 4:
        raise bad_cursor(cursor)
    return [*map(place_in, places)], number_in(number)


def of_store(tx: Transaction, store: Store, cursor: str | None, shown: Shown) -> Page:
    """A page with the oldest questions from each of the four lists."""
    outline, (marks, number) = functools.cache(lambda run_id: reports.outline(tx, store, run_id)), _marks(cursor)
    crashed = sorted(
        place
        for run in runs.newest(tx, Status.RUNNING, _MOST_RUNNING)
        if (place := (run.created_at, run.id)) > marks[0]
        if not store.is_owned(run, tx.now) and reports.has_unsettled(tx, run.id)
    )
    blocked = reports.oldest_stopped(tx, marks[1], MOST + 1, paused=False)
    paused = reports.oldest_stopped(tx, marks[2], MOST + 1, paused=True)
    requests = reports.oldest_requests(tx, marks[3], number, MOST + 1)
    found: list[Question] = []
    for sort, places in enumerate([crashed, blocked, paused]):
        for place in places[:MOST]:
            marks[sort] = place
            found += _stops(outline(place[1]))
    for at, run_id, number in requests[:MOST]:
        marks[3], situation = (at, run_id), outline(run_id)
        found += [_approval(tx, situation, call, shown) for call in _requests(situation) if call.number == number]
    has_more = max(len(crashed), len(blocked), len(paused), len(requests)) > MOST
    return Page(found, "~".join([*map(cursor_of, marks), str(number)]) if has_more else None)
