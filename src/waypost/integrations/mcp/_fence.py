"""The MCP proxy. It passes lines through unchanged, except for calls of tools that are not read-only."""

import contextlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from waypost._app.app import App
from waypost._errors import UsageError, WaypostError
from waypost._store import addresses, projects
from waypost._store.sqlite import database
from waypost.integrations.mcp import _replies, _runs, _tasks, _wire
from waypost.integrations.mcp._effects import Request
from waypost.integrations.mcp._gate import Gate
from waypost.integrations.mcp._rules import Rules
from waypost.integrations.mcp._tasks import Task
from waypost.integrations.mcp._tools import Tool
from waypost.integrations.mcp._upstream import Connection, NoList, NoReply, Upstream
from waypost.integrations.mcp._wire import Message, part

_log = logging.getLogger("waypost")
_REQUESTS_REMEMBERED = 256
_TASKS_REMEMBERED = 1024
_DRAIN_SECONDS = 2


def survey(rules: Rules, server: Connection) -> list[Tool]:
    """Lists the server's tools with the rules that apply to them. It needs no client and no store."""
    upstream, client = Upstream(server), {"name": "waypost", "version": "1"}
    threading.Thread(target=upstream.listen, args=[lambda *_: None], daemon=True).start()
    try:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        meta = {}
        try:
            has_handshake = "result" in upstream.ask("initialize", hello, rules.timeout_seconds)
        except NoReply:  # over HTTP, a server with no handshake may turn it away by its status
            has_handshake = False
        if has_handshake:
            upstream.send(_wire.line({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        else:
            envelope = {"protocolVersion": "2026-07-28", "clientCapabilities": {}, "clientInfo": client}
            meta = {f"io.modelcontextprotocol/{name}": value for name, value in envelope.items()}
        listed = upstream.tools(meta, rules.timeout_seconds)
    except NoReply as error:
        raise UsageError(f"The tools cannot be checked: {error}.") from None
    finally:
        upstream.close()
    rules.check_tools(listed)
    rules.check_arguments(listed)
    return [Tool(tool, rules.of(tool)) for tool in listed.values()]


def _store_for(app: str, config: str | None, given: str | None) -> addresses.Address:
    """Chooses the fence's store. The MCP client picks the working directory, so a new store is never placed by that."""
    if (named := os.environ.get(addresses.VARIABLE) or None if given is None else given) is not None:
        address = addresses.parse(given)
        if addresses.is_relative(named):
            _log.warning("The store's path is relative, so a fence that starts elsewhere would know no earlier call.")
        return address
    anchored = projects.store_of_file(os.path.expanduser(config)) if config else None
    here = Path(projects.DIRECTORY, projects.FILE).absolute()
    if database.has_runs_of(here, app):
        if anchored and not anchored.parent.exists():
            with contextlib.suppress(OSError):  # so that a fence which starts elsewhere finds it too
                anchored.parent.symlink_to(here.parent, target_is_directory=True)
        if not anchored or anchored.resolve() != here.resolve():
            _log.warning("A fence that starts elsewhere would not know the calls in this store; add --store %s.", here)
        return addresses.parse(here)
    if anchored is None:
        raise UsageError(
            "The fence needs a store that it finds wherever the client starts it, or it would send a call again. "
            "Give --store with an absolute path, or --config to keep the store in that file's project."
        )
    return addresses.parse(anchored)


class Fence:
    def __init__(self, rules: Rules, server: Connection, store: str | None, to_client: BinaryIO) -> None:
        self._rules, self._to_client = rules, to_client
        if rules.name is None:
            _log.warning(
                "The fence has no name, so a change to the server's command or URL would hide all earlier calls."
            )
        # A digest, since a command may hold a token.
        name = f"mcp:{rules.name or _wire.digest(*server.identity)[:16]}"
        self._app = App(name, store=_store_for(name, rules.path, store))
        self._store = self._app._home.engine().store
        self._upstream = Upstream(server)
        self._listed: dict[str, Message] | None = None
        self._is_stale = True
        self._gates: dict[str, Gate] = {}
        self._requests: dict[str, Request] = {}
        self._answered: dict[str, Request] = {}
        self._tasks: dict[str, Request] = {}
        self._mistake: UsageError | None = None
        self._writing, self._listing, self._ended = threading.Lock(), threading.Lock(), threading.Event()
        self._telling = threading.Lock()
        self._idle = threading.Condition()
        self._busy = 0

    def run(self, from_client: BinaryIO) -> int:
        """Relays until either side ends, and then waits until each call under way has an outcome or is in doubt.

        Returns the exit code.
        """

        def until_over(work: Callable[[Any], None], argument: Any) -> None:
            try:
                work(argument)
            finally:
                self._ended.set()

        relay = threading.Thread(target=until_over, args=(self._upstream.listen, self._from_server), daemon=True)
        relay.start()
        threading.Thread(target=until_over, args=(self._read, from_client), daemon=True).start()
        try:
            self._ended.wait()
            with self._idle:
                self._upstream.leaving = True
                for request in self._tasks.values():
                    assert request.task
                    request.task.wake.set()
                self._idle.wait_for(lambda: not self._busy)
        finally:
            died, code = self._upstream.gone, self._upstream.close()
        relay.join(_DRAIN_SECONDS)
        if self._mistake:
            raise self._mistake
        if died and code:
            _log.error("The server exited with code %s.", code)
        return int(died and code != 0)

    def _write(self, line: bytes) -> bool:
        with self._writing, contextlib.suppress(OSError):
            self._to_client.write(line)
            self._to_client.flush()
            return True
        return False

    def _respond(self, request_id: Any, response: Message) -> bool:
        return self._write(_wire.line({"jsonrpc": "2.0", "id": request_id, **response}))

    def _from_server(self, line: bytes, message: object) -> None:
        if not isinstance(message, dict | list):
            print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            return
        if isinstance(message, dict) and message.get("method") == "notifications/tools/list_changed":
            self._is_stale = True
        if line:
            self._write(line if line.endswith(b"\n") else line + b"\n")

    def _read(self, from_client: BinaryIO) -> None:
        for line in from_client:
            if line.strip() and not self._mistake:
                self._from_client(line if line.endswith(b"\n") else line + b"\n")

    def _from_client(self, line: bytes) -> None:
        message = _wire.parse(line, strict=True)
        # In JSON a carriage return is a space, but many servers end a line there, and would read a part as a message.
        line = re.sub(rb"\r(?!\n)", b" ", line)
        if isinstance(message, list) and any(isinstance(m, dict) and m.get("method") == "tools/call" for m in message):
            refusal = _wire.failure(_wire.INVALID_REQUEST, "The fence takes a tool call alone, and not in a batch.")
            ids = [each["id"] for each in message if isinstance(each, dict) and "id" in each]
            self._write(_wire.line([{"jsonrpc": "2.0", "id": each, **refusal} for each in ids or [None]]))
        elif not all(map(_wire.is_plain, message if isinstance(message, list) else [message])):
            # The server might read a tool call in a line that the fence cannot parse.
            self._respond(None, _wire.failure(_wire.PARSE_ERROR, "The line is not a JSON-RPC message."))
        elif isinstance(message, dict) and message.get("method") in ("tools/call", "tools/list"):
            self._begin(line, message)
        elif not (isinstance(message, dict) and (self._is_own_cancellation(message) or self._is_own_task(message))):
            self._upstream.send(line)

    def _is_own_cancellation(self, message: Message) -> bool:
        """Handles a cancellation of a call that the fence is making, and returns whether the message was one.

        The server is not told, because it would stop at an unknown point and never reply.
        """
        if message.get("method") != "notifications/cancelled":
            return False
        name = _wire.text(part(message, "params").get("requestId"))
        with self._idle:
            request = self._requests.get(name) or self._answered.get(name)
        if request is None:
            return False
        with request.lock:
            request.cancelled = True
            if request.told:  # the reply is already on its way, and the client will discard it
                _runs.set_told(self._store, request.told, False)
        return True

    def _is_own_task(self, message: Message) -> bool:
        """Answers a request about the task of a call that the fence has made, and returns whether it was one."""
        method, params = message.get("method"), part(message, "params")
        if method not in ("tasks/get", "tasks/result", "tasks/cancel") or message.get("id") is None:
            return False
        call = self._tasks.get(str(params.get("taskId")))
        if not (call and (task := call.task)):
            return False
        if method == "tasks/cancel" and not (task.is_core and task.finished.is_set()):
            return False

        def answer() -> None:
            try:
                response, has_outcome = task.answer(self._upstream, method, params, self._rules.timeout_seconds)
            except NoReply as error:
                response, has_outcome = _wire.failure(_wire.INTERNAL_ERROR, str(error)), False
            with self._telling, request.lock:
                if not request.cancelled and request.respond(response) and has_outcome and call.owed:
                    request.told = call.owed
                    _runs.set_told(self._store, call.owed, True)

        request = self._request(message)
        self._work(message, request, answer)
        return True

    def _keep(self, request: Request, task: Task) -> None:
        with self._idle:
            self._tasks[task.id] = request
            if len(self._tasks) > _TASKS_REMEMBERED:
                ended = (name for name, each in self._tasks.items() if each.task and each.task.finished.is_set())
                self._tasks.pop(next(ended, ""), None)

    def _request(self, message: Message) -> Request:
        name = _wire.text(message["id"])

        def write(response: Message) -> bool:
            with self._idle:
                self._requests.pop(name, None)
                self._answered[name] = request
                if len(self._answered) > _REQUESTS_REMEMBERED:
                    del self._answered[next(iter(self._answered))]
            return self._respond(message["id"], response)

        def respond(response: Message) -> bool:
            result = part(response, "result")
            if not request.task and request.wants_task and result and not _tasks.is_handle(result):
                request.task = Task.finished_with(response)
                result = request.task.handle
            if not (task := request.task):
                return write(response)
            if result is task.handle:
                self._keep(request, task)
                if not request.cancelled:
                    write({"result": result})
            else:
                task.finish(response)
            return False

        request = Request(part(message, "params"), respond)
        return request

    def _begin(self, line: bytes, message: Message) -> None:
        if message.get("id") is None:
            _log.warning("A %s with no id was dropped.", message["method"])
            return
        params, name = part(message, "params"), _wire.text(message["id"])
        if message["method"] == "tools/call" and not self._is_stale and self._is_read_only(self._listed, params):
            self._upstream.send(line)
            return

        def forward() -> None:
            with self._idle:
                self._requests.pop(name, None)
                if not request.cancelled:
                    self._upstream.send(line)

        request = self._request(message)
        self._work(message, request, lambda: self._handle(message["method"], request, forward))

    def _work(self, message: Message, request: Request, handle: Callable[[], None]) -> None:
        """Handles a request on a thread of its own, which the fence waits for before it exits."""
        name = _wire.text(message["id"])

        def work() -> None:
            try:
                handle()
            except Exception as error:
                _log.error("%s", error, exc_info=not isinstance(error, WaypostError))
                why = f"The fence cannot go on with this request: {error}"
                request.respond(_wire.failure(_wire.INTERNAL_ERROR, why))
            finally:
                with self._idle:
                    if request.cancelled:
                        self._requests.pop(name, None)
                    self._busy -= 1
                    self._idle.notify_all()

        with self._idle:
            self._requests[name] = request
            self._busy += 1
        threading.Thread(target=work, daemon=True).start()

    def _is_read_only(self, listed: dict[str, Message] | None, params: Message) -> bool:
        tool = listed.get(name) if listed and isinstance(name := params.get("name"), str) else None
        return tool is not None and self._rules.of(tool).read_only

    def _handle(self, method: str, request: Request, forward: Callable[[], None]) -> None:
        params, name = request.params, request.params.get("name")
        try:
            listed = self._list(request, name if isinstance(name, str) else None)
        except UsageError as mistake:
            self._mistake = mistake
            request.respond(_wire.failure(_wire.INTERNAL_ERROR, str(mistake)))
            self._ended.set()
            return
        except NoReply as error:
            if isinstance(error, NoList) and error.error.get("code") in _wire.FOR_THE_CLIENT:
                request.respond({"error": error.error})
                return
            if method == "tools/call":
                raise
            listed = {}  # the client gets the server's own error
        if method == "tools/list" or self._is_read_only(listed, params):
            forward()
        elif not isinstance(name, str) or name not in listed:
            refusal = _replies.error(f"It was not done. The server lists no tool named {name!r:.80}.")
            request.respond(_replies.response(refusal, None, "not_sent"))
        elif not isinstance(params.get("arguments"), dict | None):
            request.respond(_wire.failure(_wire.INVALID_PARAMS, "The arguments of a tool are a JSON object."))
        else:
            support = part(listed[name], "execution").get("taskSupport")
            request.wants_task = params.get("task") is not None and support in ("optional", "required")
            gate = self._gate(listed[name])
            with self._telling:  # waits until a task's result that the client has just had is on record as told
                pass
            gate.call(request)

    def _list(self, request: Request, wanted: str | None) -> dict[str, Message]:
        with self._listing:
            if self._is_stale or self._listed is None or wanted not in self._listed:
                first, self._is_stale = self._listed is None, False
                self._listed = None if first else {}  # no old read-only hint is trusted meanwhile
                listed = self._upstream.tools(part(request.params, "_meta"), self._rules.timeout_seconds)
                if first:  # later on, a server may withdraw a tool
                    self._rules.check_tools(listed)
                self._rules.check_arguments(listed)
                self._listed = listed
            return self._listed

    def _gate(self, listed: Message) -> Gate:
        with self._listing:
            gate = self._gates.get(listed["name"])
            if gate is None or gate.tool.listed != listed:
                tool = Tool(listed, self._rules.of(listed))
                gate = self._gates[tool.name] = Gate(self._app, self._upstream, tool, self._rules)
            return gate
