"""Declares a server's tool as an effect that sends the request, inside a workflow that makes only that call."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import waypost
from waypost._context.tools import REFUSALS, refusal_text
from waypost._errors import Rejected, WaypostError
from waypost._journal.records import FENCE
from waypost._runtime.extension import Inside, current_place
from waypost.integrations.mcp import _replies, _tasks, _wire
from waypost.integrations.mcp._tasks import Task
from waypost.integrations.mcp._tools import Tool
from waypost.integrations.mcp._upstream import NoReply, Unsent, Upstream
from waypost.integrations.mcp._wire import Message, part

_log = logging.getLogger("waypost")


@dataclass
class Request:
    """A client's `tools/call`."""

    params: Message
    respond: Callable[[Message], bool]
    """Writes a response to the client, and returns whether that succeeded."""
    cancelled: bool = False
    told: str | None = None
    """The run whose outcome the client was given."""
    owed: str | None = None
    """The run whose outcome is in the response. The client of a task is told only when it fetches that."""
    task: Task | None = None
    """Once this is set, the first response is the task's handle, and the second is kept for the client to fetch."""
    wants_task: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Turn:
    """One client request while it drives a run, with any follow-ups that answer the server's questions."""

    request: Request
    late: Callable[[str, int, Message], object]
    run_id: str
    call_id: Any
    may_send: bool = True
    sent: bool = False
    follow_up: "queue.SimpleQueue[Request] | None" = None
    """Set while the client is answering the server's questions."""
    reply: Message | None = None
    """The server's response, if that is no success. Only its text is stored, as a sign-in URL may be a secret."""


class TurnOver(BaseException):
    """Stops the run until later. Re-sending at once to a dead or stuck server would use up its re-sends."""


class ServerError(WaypostError):
    """The server replied with an error, which does not say how far the tool had come."""


class ServerRefused(Rejected):
    result: Message


class Unprocessed(Rejected):
    """The call was turned away before its tool began."""


turn: ContextVar[Turn] = ContextVar("waypost.mcp.turn")


def result_of(tool: Tool, response: Message) -> Message:
    """The result of a call that happened. Raises ServerRefused if it did not, and ServerError if that is unknown."""
    result, error = response.get("result"), part(response, "error")
    if error.get("code") == _wire.CONNECTION_CLOSED:  # the SDK's code for a call that its shutdown cut short
        raise ServerError(str(error.get("message")))
    if not isinstance(result, dict):
        result = _replies.error(str(error.get("message", "its reply has no result")))
    elif _tasks.is_handle(result):
        raise ServerError("the server runs it as a task")
    elif result.get("resultType", "complete") != "complete":
        raise ServerError(f"the server replied with a result of the type {result['resultType']}")
    if not isinstance(result.get("content"), list):
        result = result | {"content": []}
    if not result.get("isError"):
        return result
    # No error code proves that the tool never began, because the SDK passes on errors from the tool's own requests.
    if not tool.rule.error_means_nothing_happened:
        raise ServerError(_replies.words(result))
    refused = ServerRefused(_replies.words(result))
    refused.result = result
    raise refused


def asks_for_sign_in(response: Message) -> bool:
    """Whether the server says that it cannot process the request until the user has been to a URL."""
    error = part(response, "error")
    return error.get("code") == _wire.URL_ELICITATION_REQUIRED and bool(part(error, "data").get("elicitations"))


def _conclude(tool: Tool, response: Message, *, is_first: bool) -> Message:
    """`is_first` means that this response is the first thing that the server has said about the call."""
    now = turn.get()
    now.reply = response
    if asks_for_sign_in(response):
        why = f"the server asks the user to open a URL first: {response['error'].get('message')}"
        # A doubt keeps the idempotency key for the next try, which is safe even if the tool had begun.
        if (is_first or tool.rule.error_means_nothing_happened) and not tool.rule.idempotent:
            raise Unprocessed(why)
        raise ServerError(why)
    result = result_of(tool, response)
    now.reply = None
    return result


def _exchange(upstream: Upstream, tool: Tool, arguments: Message, seconds: float) -> Message:
    now, key, here = turn.get(), waypost.idempotency_key(), current_place()
    assert isinstance(here, Inside) and here.effect
    run_id, number = here.run_id, here.effect.call.number
    now.may_send, now.sent = False, True
    # A rejected re-send would need a person, while a doubt lets the next call try again under the same key.
    is_resend = bool(tool.rule.idempotent) and len(here.effect.call.ledger.attempts) > 1
    is_first = True
    while True:
        params = now.request.params | {"arguments": tool.with_key(arguments, key)}
        if tool.rule.idempotent and tool.rule.idempotent.meta:
            params["_meta"] = part(params, "_meta") | {tool.rule.idempotent.meta: key}
        try:
            response = upstream.ask("tools/call", params, seconds, lambda late: now.late(run_id, number, late))
        except Unsent as error:
            raise (Unprocessed if is_first and not is_resend else NoReply)(str(error)) from None
        if _tasks.is_handle(result := part(response, "result")):
            task = now.request.task = Task(result)
            _log.info("Run %s goes on as the server's task %s.", run_id, task.id)
            now.request.respond({"result": task.handle})
            return _conclude(tool, task.follow(upstream, part(params, "_meta"), seconds), is_first=False)
        if result.get("resultType") != "input_required":
            return _conclude(tool, response, is_first=is_first)
        is_first = False
        # The client answers with a new request, which is still this call.
        follow_up = now.follow_up = queue.SimpleQueue()
        asked, now.request = now.request, Request({}, lambda _: False)
        with contextlib.suppress(queue.Empty):
            if not asked.cancelled and asked.respond({"result": response["result"]}):
                now.request = follow_up.get(timeout=seconds)
        now.follow_up = None
        if not now.request.params:
            raise NoReply("the server asked the client for input, and none came")


def declare(app: waypost.App, upstream: Upstream, tool: Tool, seconds: float) -> Any:
    """Returns the workflow. Its result is the reply for the client, whether the call happened or was refused."""
    rule = tool.rule

    @app.effect(
        name=tool.name,
        match_on=tool.identity,
        once_per=tool.key if rule.key else None,
        needs_approval=tool.needs_approval,
        idempotent=rule.idempotent.seconds if rule.idempotent else False,
    )
    def send(**arguments: Any) -> Any:
        return _exchange(upstream, tool, arguments, seconds)

    @send.guard
    def one_send_a_turn() -> None:
        if upstream.gone or not turn.get().may_send:
            raise TurnOver

    @app.workflow(name=tool.name, match_on=tool.identity)
    def call(**arguments: Any) -> Any:
        try:
            return send(**arguments)
        except ServerRefused as refused:
            return refused.result
        except Unprocessed as refusal:
            return _replies.unprocessed(str(refusal))
        except REFUSALS as refusal:
            return _replies.error(refusal_text(refusal, whole=True))

    workflow: Any = call
    workflow._waypost.location = f"{FENCE}:{tool.name}"
    return workflow
