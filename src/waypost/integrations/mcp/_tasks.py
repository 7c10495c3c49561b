"""Tool calls that a server runs as tasks.

The client gets the server's handle at once, and the effect stays `sending` while the fence follows the task. The client
gets the end of the task from the fence, so an outcome is on record before the client has it.

Protocol 2025-11-25 has tasks in its core: the client asks for one, and fetches its result with `tasks/result`. Later
versions have an extension: the server decides, and `tasks/get` holds the result.
"""

import secrets
import threading
import time
from datetime import UTC, datetime

from waypost.integrations.mcp import _replies, _wire
from waypost.integrations.mcp._upstream import NoReply, Upstream
from waypost.integrations.mcp._wire import Message, part

_ENDS = ("completed", "failed", "cancelled")
_LAST_POLL_SECONDS = 2
_POLL_SECONDS, _LEAST_POLL_SECONDS, _MOST_POLL_SECONDS = 1, 0.05, 60


def is_handle(result: Message) -> bool:
    return result.get("resultType") == "task" or ("taskId" in part(result, "task") and "content" not in result)


class Task:
    def __init__(self, handle: Message) -> None:
        self.handle = handle
        self.is_core = handle.get("resultType") != "task"
        self.state = part(handle, "task") if self.is_core else handle
        self.id = str(self.state.get("taskId"))
        self.wake = threading.Event()
        """Set to have the next poll made at once."""
        self.finished = threading.Event()
        self.response: Message = {}
        """The fence's response to the call, once it has finished."""

    @classmethod
    def finished_with(cls, response: Message) -> "Task":
        """A task of the fence's own, for a client that asked for one and whose call the server has not made one."""
        now = datetime.now(UTC).isoformat()
        state = {"taskId": f"waypost-{secrets.token_hex(16)}", "createdAt": now, "lastUpdatedAt": now, "ttl": None}
        task = cls({"task": state | {"status": "working", "pollInterval": 50}})
        task.finish(response)
        return task

    def suits(self, params: Message) -> bool:
        """Whether the client of this `tools/call` can take the handle."""
        capabilities = part(part(params, "_meta"), "io.modelcontextprotocol/clientCapabilities")
        has_extension = "io.modelcontextprotocol/tasks" in part(capabilities, "extensions")
        return params.get("task") is not None if self.is_core else has_extension

    def finish(self, response: Message) -> None:
        self.response = response
        self.finished.set()

    def follow(self, upstream: Upstream, meta: Message, seconds: float) -> Message:
        """Polls until the task ends, and returns the response that the call would have had without a task.

        A task may take any time. Raises NoReply once the server has not reported on it for `seconds`.
        """
        params, heard = {"taskId": self.id} | _wire.envelope(meta), time.monotonic()
        while True:
            if self.state.get("status") not in _ENDS and not upstream.leaving:
                self.wake.wait(self._interval())
            self.wake.clear()
            is_last = upstream.leaving
            try:
                if response := self._poll(upstream, params, _LAST_POLL_SECONDS if is_last else seconds):
                    return response
                heard, why = time.monotonic(), "the client left before it ended"
            except NoReply as error:
                why, self.state = str(error), self.state | {"status": "working"}
            if self.state.get("status") == "cancelled":
                raise NoReply(f"its task {self.id} was cancelled at an unknown point")
            if is_last or upstream.gone or time.monotonic() - heard > seconds:
                raise NoReply(f"the server ran it as the task {self.id}, and {why}")

    def _interval(self) -> float:
        asked = self.state.get("pollInterval" if self.is_core else "pollIntervalMs")
        seconds = asked / 1000 if isinstance(asked, int | float) and asked >= 0 else _POLL_SECONDS
        return min(max(seconds, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS)

    def _poll(self, upstream: Upstream, params: Message, seconds: float) -> Message | None:
        response = upstream.ask("tasks/get", params, seconds)
        if "status" not in (state := part(response, "result")):
            raise NoReply(f"the server did not report on it: {part(response, 'error').get('message')}")
        self.state, status = state, state["status"]
        if status not in ("completed", "failed", "input_required"):
            return None
        if self.is_core:  # a server asks its questions while this request is open
            try:
                state = upstream.ask("tasks/result", params, seconds)
            except NoReply:
                if status == "input_required":
                    return None
                raise
        # Unless the task has failed, an error is about this request, and not about the call.
        if isinstance(state.get("result"), dict) and (self.is_core or status != "input_required"):
            return {"result": state["result"]}
        if status == "failed" and part(state, "error"):
            return {"error": state["error"]}
        if status == "input_required":
            return None
        raise NoReply("it ended with no result")

    def answer(self, upstream: Upstream, method: str, params: Message, seconds: float) -> tuple[Message, bool]:
        """The response to a client's request about this task, and whether it gives the call's outcome."""
        if method == "tasks/get" and not self.finished.is_set():
            response = upstream.ask(method, params, seconds)
            if part(response, "result").get("status") not in _ENDS:
                return {name: response[name] for name in ("result", "error") if name in response}, False
        if method == "tasks/cancel":
            return _wire.failure(_wire.INVALID_PARAMS, "The task has ended."), False
        self.wake.set()
        self.finished.wait()
        result = part(self.response, "result")
        if method == "tasks/result":
            meta = part(result, "_meta") | {"io.modelcontextprotocol/related-task": {"taskId": self.id}}
            return {"result": result | {"_meta": meta}} if result else self.response, True
        state = {name: value for name, value in self.state.items() if name not in ("result", "error", "inputRequests")}
        if state.get("status") == "cancelled":
            return {"result": state | {"statusMessage": _replies.words(result)}}, False
        if self.is_core:
            return {
                "result": state | {"status": "failed" if not result or result.get("isError") else "completed"}
            }, False
        ending = {"resultType": "complete", "status": "completed" if result else "failed"}
        return {"result": state | ending | self.response}, True
