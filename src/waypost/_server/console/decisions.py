"""The forms by which a person steers a run or settles a review."""

from typing import Any

from fastapi import Request, Response

from waypost._errors import Unstorable, UsageError, WrongState
from waypost._server import token_limits
from waypost._server.console.pages import done, page, url
from waypost._server.routes import Routes
from waypost._server.site import Bearer, Here
from waypost._values import conversion
from waypost._values.codec import Text

routes = Routes()

_RESOLVED = {"happened": "is recorded as done", "send_again": "will be sent again", "abandon": "is abandoned"}


class Form:
    def __init__(self, request: Request) -> None:
        self.fields: dict[str, str] = request.state.form
        self.reason = self.fields.get("reason", "").strip() or None

    def text(self, name: str) -> str:
        if not self.fields.get(name):
            raise UsageError(f"The form lacks its {name}.")
        return self.fields[name]

    def number(self, name: str) -> int:
        if not ((text := self.text(name).strip()).isascii() and text.isdigit() and len(text) < 11):
            raise UsageError(f"The form's {name} is a number, not {text!r:.60}.")
        return int(text)

    def json(self, name: str, what: str) -> Text:
        return Text(conversion.write_json(conversion.read_json(self.fields.get(name, ""), what)))

    def done(self, said: str, *parts: str) -> Response:
        return done("/" if self.fields.get("back") == "inbox" else url(*parts), said)


@routes.post("/runs/{id}/approve", "approver")
def approve(request: Request, site: Here, id: str) -> Response:
    form, changes = Form(request), dict[str, Any]()
    call, seen = form.number("call"), form.number("seen")
    try:
        for field, text in form.fields.items():
            kind, _, name = field.partition(":")
            if kind in ("text", "json") and text.strip("\n") != form.fields.get(f"was:{name}", "").strip("\n"):
                changes[name] = text.strip("\n") if kind == "text" else form.json(field, f"The correction of {name}")
        site.client.approve(id, call, args=changes, seen=seen, reason=form.reason)
    except (UsageError, Unstorable) as error:
        asked = [
            q for q in site.client.outline(id)["questions"] if q["kind"] == "approval" and q["call"]["call"] == call
        ]
        if isinstance(error, WrongState) or not asked or asked[0]["seen"] != seen:
            raise
        # Show the form again with what was typed, or the next click would approve the call uncorrected.
        return page(request, "correct", 422, q=asked[0], typed=form.fields, problem=str(error))
    corrected = f", with {', '.join(changes)} corrected" if changes else ""
    return form.done(f"Call {call} of run {id} is approved{corrected}.", "runs", id)


@routes.post("/runs/{id}/deny", "approver")
def deny(request: Request, site: Here, id: str) -> Response:
    site.client.deny(id, call := (form := Form(request)).number("call"), seen=form.number("seen"), reason=form.reason)
    return form.done(f"Call {call} of run {id} is denied.", "runs", id)


@routes.post("/runs/{id}/resolve", "operator")
def resolve(request: Request, site: Here, id: str) -> Response:
    if (answer := (form := Form(request)).text("answer")) not in _RESOLVED:
        raise UsageError(f"The answer is one of {', '.join(_RESOLVED)}, not {answer!r:.60}.")
    if answer != "happened" and form.fields.get("result", "").strip():
        raise UsageError("You gave a result, and also said that it did not happen. Go back and choose one.")
    given: dict[str, Any] = {answer: form.json("result", "The result") if answer == "happened" else True}
    site.client.resolve(id, call := form.number("call"), **given, seen=form.number("seen"), reason=form.reason)
    return form.done(f"Call {call} of run {id} {_RESOLVED[answer]}.", "runs", id)


@routes.post("/runs/{id}/rewind", "operator")
def rewind(request: Request, site: Here, id: str) -> Response:
    form = Form(request)
    before, digest, fields = form.number("before"), form.text("previewed"), form.fields
    site.client.rewind(
        id, before, undo="undo" in fields, allow_new="allow_new" in fields, previewed=digest, reason=form.reason
    )
    return form.done(f"Run {id} is rewound to before call {before}.", "runs", id)


@routes.post("/runs/{id}/send", "operator")
def send(request: Request, site: Here, id: str) -> Response:
    form = Form(request)
    site.client.send(id, form.text("topic"), form.json("value", "The message"), call=form.number("call"))
    return form.done(f"Run {id} has the message.", "runs", id)


@routes.post("/runs/{id}/cancel", "operator")
def cancel(request: Request, site: Here, id: str) -> Response:
    site.client.cancel(id, undo="no_undo" not in (form := Form(request)).fields, reason=form.reason)
    is_over = site.client.outline(id)["status"] == "cancelled"
    later = "ends when it is next driven, once none of its effects is in doubt"
    return form.done(f"Run {id} {'is cancelled' if is_over else later}.", "runs", id)


@routes.post("/runs/{id}/pause", "operator")
def pause(request: Request, site: Here, id: str) -> Response:
    site.client.pause(id, reason=(form := Form(request)).reason)
    return form.done(f"Run {id} makes no further call.", "runs", id)


@routes.post("/runs/{id}/resume", "operator")
def resume(request: Request, site: Here, id: str) -> Response:
    site.client.resume(id, reason=(form := Form(request)).reason)
    return form.done(f"Run {id} may go on.", "runs", id)


@routes.post("/runs/{id}/accept", "operator")
def accept(request: Request, site: Here, id: str) -> Response:
    site.client.accept(id, call=(form := Form(request)).number("call"), reason=form.reason)
    return form.done(f"Run {id} goes on despite the change.", "runs", id)


@routes.post("/runs/{id}/retry", "operator")
def retry(request: Request, site: Here, id: str) -> Response:
    site.client.retry(id, reason=(form := Form(request)).reason)
    return form.done(f"Run {id} is queued.", "runs", id)


@routes.post("/reviews/{id}/settle", "approver", limited=True)
def settle(request: Request, site: Here, token: Bearer, id: str) -> Response:
    form = Form(request)
    site.client.settle_review(token_limits.review(site, token, id).id, form.text("answer"), reason=form.reason)
    return form.done("The review is settled.", "reviews", id)


@routes.post("/reviews/{id}/reopen", "operator", limited=True)
def reopen(site: Here, token: Bearer, id: str) -> Response:
    site.client.reopen_review(token_limits.review(site, token, id).id)
    return done("/", "The answer is taken back.")
