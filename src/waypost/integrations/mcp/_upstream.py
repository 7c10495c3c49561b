"""The fence's own requests to the tool server, whichever way it is reached."""

import queue
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from waypost._errors import WaypostError
from waypost.integrations.mcp import _wire
from waypost.integrations.mcp._wire import Message, part

OWN_ID = "waypost-"
"""How the ids of the fence's own requests begin."""
_MOST_PAGES = 1000


class NoReply(WaypostError):
    """The server may or may not have acted on a request."""


class Unsent(NoReply):
    """The server certainly did not act on a request."""


class NoList(NoReply):
    """The server answered a request for its tools with an error."""

    error: Message


class Failure(Message):
    """An error response that stands for a failure of the connection. No JSON from a server can be one."""

    def __init__(self, response: Message, *, is_unsent: bool) -> None:
        super().__init__(response)
        self.is_unsent = is_unsent


class Connection(Protocol):
    identity: Sequence[str]
    """The server's command or URL."""

    def open(self) -> None: ...

    def send(self, line: bytes) -> None:
        """Queues the line without blocking, so that timeouts still fire when the server has stopped reading."""

    def messages(self) -> Iterator[tuple[bytes, object]]:
        """Each line from the server with its parsed JSON, until the server is gone."""

    def close(self) -> int:
        """Returns the server's exit code."""


class Upstream:
    def __init__(self, connection: Connection) -> None:
        connection.open()
        self._connection, self.send, self.close = connection, connection.send, connection.close
        self.gone = False
        self.leaving = False
        """The fence is about to exit, so it waits for no task."""
        self._prefix = f"{OWN_ID}{secrets.token_hex(4)}-"
        self._reply_handlers: dict[str, Callable[[Message | None], object]] = {}
        self._lock = threading.Lock()

    def listen(self, relay: Callable[[bytes, object], object]) -> None:
        """Reads the server's output until it closes.

        Replies to the fence's own requests are consumed here, and every other line goes to `relay` with its parsed
        JSON.
        """
        try:
            for line, message in self._connection.messages():
                replied = message.get("id") if isinstance(message, dict) and "method" not in message else None
                if not (isinstance(replied, str) and replied.startswith(self._prefix)):
                    relay(line, message)
                    continue
                with self._lock:
                    if handler := self._reply_handlers.pop(replied, None):
                        assert isinstance(message, dict)
                        handler(message)
        finally:
            with self._lock:
                self.gone = True
                while self._reply_handlers:
                    self._reply_handlers.popitem()[1](None)

    def ask(self, method: str, params: Message, seconds: float, late: Callable[[Message], object] = bool) -> Message:
        """Sends a request and returns the response.

        One that comes after the timeout goes to `late`, which must not block.
        """
        request_id = self._prefix + secrets.token_hex(8)
        inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

        def on_late(response: Message | None) -> None:
            if response and not isinstance(response, Failure):
                late(response)

        with self._lock:
            if self.gone:
                raise NoReply("the server has exited")
            self._reply_handlers[request_id] = inbox.put
        self.send(_wire.line({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}))
        try:
            response = inbox.get(timeout=seconds)
        except queue.Empty:
            with self._lock:
                if inbox.empty():
                    self._reply_handlers[request_id] = on_late
                    raise NoReply(f"the server did not reply within {seconds:g} seconds") from None
            response = inbox.get()
        if response is None:
            raise NoReply("the server exited before it replied")
        if isinstance(response, Failure):
            raise (Unsent if response.is_unsent else NoReply)(response["error"]["message"])
        return response

    def tools(self, meta: Message, seconds: float) -> dict[str, Message]:
        """Lists the tools. `meta` comes from a client's request."""
        params = _wire.envelope(meta)
        found: dict[str, Message] = {}
        for _ in range(_MOST_PAGES):
            response = self.ask("tools/list", params, seconds)
            if not isinstance(page := part(response, "result").get("tools"), list):
                refused = NoList(f"the server did not list its tools: {part(response, 'error').get('message')}")
                refused.error = part(response, "error")
                raise refused
            found |= {t["name"]: t for t in page if isinstance(t, dict) and isinstance(t.get("name"), str)}
            if not (cursor := response["result"].get("nextCursor")):
                return found
            params = params | {"cursor": cursor}
        raise NoReply("the server's list of tools has no end")
