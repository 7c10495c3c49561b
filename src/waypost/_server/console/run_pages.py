"""The inbox, and the pages of runs."""

import json
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response
from fastapi.responses import RedirectResponse

from waypost._errors import UsageError, WrongState
from waypost._journal import briefs
from waypost._journal.explanation import rewind_warning
from waypost._journal.records import LAST_NUMBER, MAX_ID_CHARACTERS
from waypost._journal.states import Status
from waypost._server import token_limits
from waypost._server.console import diagrams
from waypost._server.console.pages import page, url
from waypost._server.routes import Routes
from waypost._server.site import Bearer, Here, Site

routes = Routes()

_REVIEWS = 20
_MOST_EVENTS = 50
_LONG_BRIEF_TOKENS = 1_000_000


@routes.get("/", "viewer", limited=True)
def inbox(
    request: Request,
    site: Here,
    token: Bearer,
    number: Annotated[int, Query(alias="page", ge=1, le=1000)] = 1,
    cursor: str | None = None,
) -> Response:
    has_only_reviews = token.is_limited or (number > 1 and not cursor)
    asked = None if has_only_reviews else site.client.inbox(cursor=cursor)
    reviews = token_limits.reviews(site, token, None, settled=False, limit=number * _REVIEWS + 1)[
        (number - 1) * _REVIEWS :
    ]
    return page(
        request,
        "inbox",
        questions=asked.items if asked else [],
        reviews=[each.to_json() for each in reviews[:_REVIEWS]],
        number=number,
        following=asked and asked.next,
        has_more=bool(asked and asked.next) or len(reviews) > _REVIEWS,
        is_unstaffed=bool(asked and asked.items) and not site.has_workers(),
    )


@routes.get("/runs", "viewer")
def runs(
    request: Request,
    site: Here,
    q: Annotated[str, Query(max_length=MAX_ID_CHARACTERS)] = "",
    status: str = "",
    cursor: str = "",
) -> Response:
    found = site.client.runs(status=status or None, search=(q := q.strip()), cursor=cursor)
    if q and not (status or cursor) and all(each["run"] != q for each in found.items) and site.has_run(q):
        return RedirectResponse(url("runs", q), 303)  # this exact id is older than the search reached
    return page(request, "runs", found=found, q=q, status=status, cursor=cursor, statuses=list(Status))


def _run_page(request: Request, site: Site, tab: str, run: dict[str, Any], **values: Any) -> Response:
    is_unstaffed = run["verdict"] == "safe_to_resume" and run["status"] != "failed" and not site.has_workers()
    return page(request, f"run_{tab}", run=run, tab=tab, is_unstaffed=is_unstaffed, **values)


@routes.get("/runs/{id}", "viewer")
def timeline(request: Request, site: Here, id: str, effects: bool = False, cursor: str = "") -> Response:
    run, calls = site.client.outline(id), site.client.calls(id, effects=effects, cursor=cursor)
    first, last = (calls.items[end]["at"] for end in (0, -1)) if calls.items else ("", "")
    events = [e for e in run["events"] if (not calls.next or e["at"] >= first) and (not cursor or e["at"] <= last)]
    rows, events = [], events[-_MOST_EVENTS:]
    for call in calls.items:
        while events and _comes_before(events[0], call):
            rows.append(events.pop(0))
        rows.append(call)
    return _run_page(
        request, site, "timeline", run, rows=rows + events, earlier=calls.next, cursor=cursor, effects=effects
    )


def _comes_before(event: dict[str, Any], call: dict[str, Any]) -> bool:
    number = event["first_call"] or event["before"]
    return bool(call["call"] >= number if number else event["at"] < call["at"])


@routes.get("/runs/{id}/branches", "viewer")
def branches(request: Request, site: Here, id: str) -> Response:
    run = site.client.outline(id)
    last = site.client.calls(run["parent"] or id, limit=1).items
    lanes, width, height = diagrams.branches(run["events"], last[0]["call"] if last else 0)
    return _run_page(request, site, "branches", run, lanes=lanes, width=width, height=height)


@routes.get("/runs/{id}/conversation", "viewer")
def conversation(
    request: Request, site: Here, id: str, before: Annotated[int | None, Query(ge=1, le=LAST_NUMBER)] = None
) -> Response:
    found = site.client._conversations_of(id, before=before, limit=50)
    for entry in (entry for each in found for entry in each["entries"]):
        entry["speaker"], entry["parts"] = _spoken(entry)
    return _run_page(request, site, "conversation", site.client.outline(id), conversations=found, before=before)


def _spoken(entry: dict[str, Any]) -> tuple[str, list[tuple[bool, str]]]:
    """A message's speaker and its parts, each as prose or JSON, from any provider's format."""
    rest = {name: part for name, part in entry["value"].items() if part not in (None, "", [])}
    if entry["kind"] == "summary":
        return "summary of what came before", [(True, str(rest.get("text", "")))]
    speaker, content = str(rest.pop("role", None) or rest.pop("type", "")), rest.pop("content", [])
    parts = [*(content if isinstance(content, list) else [content]), *filter(None, [rest])]
    texts = [part["text"] if isinstance(part, dict) and "text" in part else part for part in parts]
    return speaker, [
        (True, text) if isinstance(text, str) else (False, json.dumps(text, ensure_ascii=False, indent=2))
        for text in texts
    ]


@routes.get("/runs/{id}/brief", "viewer")
def brief(request: Request, site: Here, id: str) -> Response:
    try:
        text = site.client.brief(id, budget=briefs.BUDGET)
    except UsageError:  # the run's notes alone exceed the budget
        text = site.client.brief(id, budget=_LONG_BRIEF_TOKENS)
    return _run_page(request, site, "brief", site.client.outline(id), text=text, notes=site.client.notes(id))


@routes.get("/runs/{id}/calls/{number}", "viewer")
def call(request: Request, site: Here, id: str, number: Annotated[int, Path(ge=1, le=LAST_NUMBER)]) -> Response:
    return _run_page(request, site, "call", site.client.outline(id), call=site.client.call(id, number))


@routes.get("/runs/{id}/rewind", "operator")
def preview_rewind(
    request: Request, site: Here, id: str, before: str = "", undo: bool = False, allow_new: bool = False
) -> Response:
    run, plan, problem = site.client.outline(id), None, None
    if before := before.strip():
        place = int(before) if before.isascii() and before.isdigit() and len(before) < 11 else before
        try:
            preview = site.client.rewind(id, place, undo=undo, allow_new=allow_new, dry_run=True)
            plan = preview.to_json(limit=_MOST_EVENTS)
            if at_risk := [(each["name"], each["call"]) for each in plan["standing"] if each["fate"] != "claim"]:
                plan["warning"] = rewind_warning(at_risk, undo=undo and not allow_new, unlisted=plan["more_standing"])
        except WrongState as error:
            problem = str(error)
    return _run_page(
        request, site, "rewind", run, plan=plan, problem=problem, before=before, undo=undo, allow_new=allow_new
    )
