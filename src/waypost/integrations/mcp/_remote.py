"""A tool server at a URL, reached through the SDK's Streamable HTTP transport.

The SDK reports a failure of HTTP as an error of JSON-RPC, like those of the server. The fence must tell the two apart,
and must know which failures prove that the server never had the request, so it watches the SDK's POSTs.

An effect is posted once. Only other messages follow a redirect, or are repeated in a new session.
"""

import asyncio
import contextlib
import ipaddress
import json
import logging
import os
import queue
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from waypost._errors import UsageError
from waypost.integrations._versions import require
from waypost.integrations.mcp import _wire
from waypost.integrations.mcp._upstream import OWN_ID, Failure
from waypost.integrations.mcp._wire import Message, part

require("mcp", (2, 4), (3,), "mcp")

import httpx2  # noqa: E402
from mcp import types  # noqa: E402
from mcp.client.streamable_http import LAST_EVENT_ID, MCP_SESSION_ID, streamable_http_client  # noqa: E402
from mcp.shared import inbound  # noqa: E402
from mcp.shared.message import ClientMessageMetadata, SessionMessage  # noqa: E402

_log = logging.getLogger("waypost")
_CONNECT_SECONDS = 30
_CLOSE_SECONDS = 2
_SHORTEST_SECRET = 8
_CREDENTIAL = re.compile("auth|cookie|credential|key|password|secret|token", re.I)
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
# These fault the request's form or route. Any other status can come after the tool has run: a redirect to its result,
# a 404 or 429 from its backend or from a gateway's second try, a 406, 408, 413 or 5xx that is about the reply.
_TURNED_AWAY = frozenset({405, 407, 411, 414, 415, 421, 426, 431})
_STAND_IN_CODES = (_wire.CONNECTION_CLOSED, _wire.PARSE_ERROR, _wire.INVALID_REQUEST)


@dataclass
class Post:
    """One message, and what became of its POST."""

    message: Message
    status: int | None = None
    error: Exception | None = None
    session: str | None = None
    has_challenge: bool = False
    has_reply: bool = False
    """Whether the body under an error status answers this request by its id, so that the server has read it."""

    @property
    def is_effect(self) -> bool:
        """The call of a read-only tool keeps the client's id."""
        return self.message.get("method") == "tools/call" and str(self.message.get("id")).startswith(OWN_ID)

    @property
    def is_unsent(self) -> bool:
        """Whether the server certainly did not act on it."""
        if self.status is None:
            return isinstance(self.error, _NEVER_CONNECTED)
        # With no challenge, it may come from the tool's backend, or from a firewall that withholds the reply.
        wants_credentials = self.status in (401, 403) and self.has_challenge
        return not self.has_reply and (self.status in _TURNED_AWAY or wants_credentials)

    @property
    def trouble(self) -> str | None:
        if self.error:  # its text can quote a header
            what = "could not be reached" if self.is_unsent else "was cut off"
            return f"the server {what} ({type(self.error).__name__})"
        advice = ", so check the token or the headers that the fence sends" * (self.status in (401, 403))
        return None if self.status in (200, None) else f"the server answered with HTTP status {self.status}{advice}"

    def judged(self, response: Message) -> Message:
        """The SDK's response, as a Failure unless it is certainly the server's own answer."""
        error, is_answer = part(response, "error"), self.has_reply and (self.status or 0) < 500
        if not error or is_answer or not (self.trouble or error["code"] in _STAND_IN_CODES):
            return response
        is_filler = self.error or (self.trouble and error["message"] == "Server returned an error response")
        text = ": ".join(filter(None, [self.trouble, None if is_filler else error["message"]]))
        return Failure(response | {"error": error | {"message": text}}, is_unsent=self.is_unsent)


_post: ContextVar[Post] = ContextVar("waypost.mcp.post")
"""The SDK makes each POST in the context of the task that sent its message."""


class _Http(httpx2.AsyncClient):
    _endpoint: httpx2.URL | None = None
    """Where the last POST that succeeded went, after any redirects."""

    def build_request(self, method: str, url: Any, **options: Any) -> httpx2.Request:
        if method == "POST":
            message = _post.get().message
            if _post.get().is_effect:
                url = self._endpoint or url
            options |= {"json": None, "content": _wire.text(message).encode()}  # the SDK would round long numbers
            if message.get("method") == "initialize":
                options["headers"].pop(MCP_SESSION_ID, None)
            if not _is_request(message):  # the SDK sends nothing else until this is acknowledged
                options["timeout"] = _CONNECT_SECONDS
        elif LAST_EVENT_ID in options["headers"] and (session := _post.get().session):
            # The SDK would resume in the newest session, where the event's id may belong to another call's reply.
            options["headers"][MCP_SESSION_ID] = session
        return super().build_request(method, url, **options)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        post = _post.get()
        post.status, post.session = None, request.headers.get(MCP_SESSION_ID)
        try:
            response = await super().send(request, **options)
            if post.is_effect:
                response.next_request = None  # the redirect that the SDK would follow
            if response.is_success:
                self._endpoint = request.url
            if response.is_error:
                body = _wire.parse(await response.aread())
                post.has_reply = isinstance(body, dict) and body.get("id") == post.message.get("id")
            post.status, post.has_challenge = response.status_code, "www-authenticate" in response.headers
            return response
        except httpx2.RequestError as error:
            post.error = error
            raise
        finally:
            if not _is_request(post.message) and post.status != 202 and post.trouble:
                _log.warning("A notification or a response was lost: %s.", post.trouble)


def _is_request(message: Message) -> bool:
    return "method" in message and "id" in message


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _from_environment(header: str, variable: str) -> str:
    """No error quotes what was given, which may be the secret itself."""
    if not (value := os.environ.get(variable, "").strip()):
        raise UsageError(f"The variable for the header {header} is not set. Give a variable's name, not its value.")
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"The variable for the header {header} holds a character that a header cannot have.")
    return value


def headers_of(token_variable: str | None, given: Sequence[str]) -> dict[str, str]:
    """Reads the headers from the environment. Each of `given` is NAME=VARIABLE."""
    headers: dict[str, str] = {}
    if token_variable is not None:
        headers["authorization"] = f"Bearer {_from_environment('authorization', token_variable)}"
    for each in given:
        if not (found := re.fullmatch(r"([A-Za-z][\w-]*)=(\w+)", each, re.A)):
            raise UsageError("--header-env takes a header's name and a variable's, as in X-Api-Key=BANK_KEY.")
        name = found[1].lower()
        if name in headers or name in ("accept", "transfer-encoding") or name.startswith(("mcp-", "content-")):
            raise UsageError(f"The header {name} is set already, by the protocol or by another option.")
        headers[name] = _from_environment(name, found[2])
    return headers


class Remote:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        try:
            parts = httpx2.URL(url)
        except httpx2.InvalidURL:
            parts = httpx2.URL()
        if parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) > 65535:
            raise UsageError("--url takes the URL of an MCP server, such as https://example.com/mcp.")
        if parts.userinfo:
            raise UsageError("A password in --url would show in the process list; use --token-env or --header-env.")
        self._is_plain = parts.scheme == "http"
        if headers and self._is_plain and not _is_loopback(parts.host):
            raise UsageError(f"Over http, the headers would travel to {parts.host} unencrypted; use https.")
        self.identity: Sequence[str] = [url]
        self._url, self._headers = url, headers
        self._inbox: queue.SimpleQueue[tuple[bytes, object] | None] = queue.SimpleQueue()
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting: dict[Any, asyncio.Future[Message | None]] = {}
        self._schemas: dict[str, Any] = {}
        self._hello: Message | None = None
        self._version: str | None = None
        self._replaced: set[str] = set()
        self._greeting = asyncio.Lock()
        self._code = 1

    def open(self) -> None:
        logging.getLogger("mcp.client.streamable_http").disabled = True  # its tracebacks can quote a header
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, line: bytes | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed, and `messages` ends
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, line)

    def messages(self) -> Iterator[tuple[bytes, object]]:
        return iter(self._inbox.get, None)

    def close(self) -> int:
        self.send(None)
        self._thread.join(_CLOSE_SECONDS)
        return self._code

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._relay())
        except Exception as error:
            _log.error("The connection to the server has failed: %s", self._masked(repr(error), is_error=True))
        finally:
            self._inbox.put(None)

    async def _relay(self) -> None:
        http = _Http(
            headers=self._headers,
            timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),  # a reply settles a doubt however late it is
            # A call that is written to a connection just as the server closes it for idleness would be in doubt.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
            trust_env=not (self._is_plain and self._headers),  # a proxy would read them
        )
        transport = streamable_http_client(
            self._url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        async with http, transport as (reading, self._writing), asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(self._read(reading))
            under_way: set[asyncio.Task[None]] = set()
            while (line := await self._outbox.get()) is not None:
                for message in parsed if isinstance(parsed := _wire.parse(line), list) else [parsed]:
                    under_way.add(task := tasks.create_task(self._carry(message)))
                    task.add_done_callback(under_way.discard)
            if under_way:
                await asyncio.wait(under_way, timeout=_CLOSE_SECONDS / 2)
            self._code = 0
            for task in (reader, *under_way):
                task.cancel()

    async def _read(self, reading: Any) -> None:
        async for received in reading:
            if isinstance(received, Exception):
                _log.warning("The server sent an event that is no JSON-RPC message.")
                continue
            message = received.message.model_dump(by_alias=True, exclude_unset=True)
            if "method" in message:
                self._deliver(message)
            else:
                self._settle(message["id"], message)
        raise ConnectionError("The transport has closed.")

    def _settle(self, request_id: Any, response: Message | None) -> None:
        if (waiting := self._waiting.pop(request_id, None)) and not waiting.done():
            waiting.set_result(response)

    def _deliver(self, message: Message) -> None:
        is_error = "error" in message or bool(part(message, "result").get("isError"))
        line = self._masked(_wire.text(message), is_error=is_error).encode() + b"\n"
        parsed = _wire.parse(line)
        if isinstance(message, Failure) and parsed:
            parsed = Failure(parsed, is_unsent=message.is_unsent)
        self._inbox.put((line, parsed))

    def _masked(self, text: str, *, is_error: bool) -> str:
        """Hides a header that the server quotes. One that is no credential, such as a tenant, may be in a result."""
        for name, value in self._headers.items():
            secret = value.split()[-1] if name.endswith("authorization") else value
            if len(secret) >= _SHORTEST_SECRET and (is_error or _CREDENTIAL.search(name)):
                text = text.replace(json.dumps(secret)[1:-1], "***")
        return text

    async def _carry(self, message: Message) -> None:
        post, method = Post(message), message.get("method")
        if post.is_effect and self._hello and (trouble := await self._check_session()):
            failure = _wire.failure(_wire.CONNECTION_CLOSED, trouble)
            return self._deliver(Failure({"jsonrpc": "2.0", "id": message["id"], **failure}, is_unsent=True))
        try:
            # Nothing overtakes a handshake, except an answer that the server may be waiting for.
            async with self._greeting if method else contextlib.nullcontext():
                reply = await self._submit(post)
                if method == "initialize" and reply and (result := part(await reply, "result")):
                    self._hello, self._version = message, result.get("protocolVersion")
        except ValueError:
            refusal = _wire.failure(_wire.INVALID_REQUEST, "The line is not a JSON-RPC message.")
            return self._deliver({"jsonrpc": "2.0", "id": message.get("id"), **refusal})
        response = await reply if reply else None
        if response and not post.is_effect and await self._renew(post) and not post.has_reply:
            reply = await self._submit(post := Post(message))
            response = await reply if reply else None
        if response:
            listed = part(response, "result").get("tools") if method == "tools/list" else None
            for tool in listed if isinstance(listed, list) else ():
                if schema := part(tool, "inputSchema"):
                    self._schemas[str(tool.get("name"))] = schema
            self._deliver(post.judged(response))
        return None

    async def _submit(self, post: Post) -> "asyncio.Future[Message | None] | None":
        """Hands a message to the SDK. The future of a request gets its response, or None if it is cancelled."""
        message = post.message
        # The SDK only routes by this outline. `_Http` sends the message itself.
        outline: Message = {name: message[name] for name in ("jsonrpc", "id", "method") if name in message}
        if "method" not in message:
            outline = {"jsonrpc": "2.0", "id": 0, "result": {}}
        elif message["method"] == "notifications/cancelled":
            outline["params"] = {"requestId": (cancelled := part(message, "params").get("requestId"))}
            if isinstance(cancelled, int | str):
                self._settle(cancelled, None)
        kind = types.JSONRPCRequest if _is_request(message) else None
        routed = kind.model_validate(outline) if kind else types.jsonrpc_message_adapter.validate_python(outline)
        metadata, reply = ClientMessageMetadata(headers=self._routing(message)), None
        if kind:
            reply = self._waiting[message["id"]] = self._loop.create_future()
        _post.set(post)
        await self._writing.send(SessionMessage(routed, metadata))
        return reply

    def _routing(self, message: Message) -> dict[str, str]:
        """The headers that repeat parts of the message. A client on stdio has sent none."""
        method, params = message.get("method"), part(message, "params")
        stated = part(params, "_meta").get("io.modelcontextprotocol/protocolVersion")
        version = None if method == "initialize" else stated or self._version
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: version} if version else {}
        if stated and method:
            headers[inbound.MCP_METHOD_HEADER] = method
            key = "taskId" if method.startswith("tasks/") else inbound.NAME_BEARING_METHODS.get(method, "")
            if isinstance(name := params.get(key), str):
                headers[inbound.MCP_NAME_HEADER] = name
        headers = {header: inbound.encode_header_value(str(value)) for header, value in headers.items()}
        schema = self._schemas.get(str(params.get("name"))) if stated and method == "tools/call" else None
        if schema and not inbound.find_invalid_x_mcp_header(schema):
            headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), part(params, "arguments"))
        return headers

    async def _ask(self, post: Post) -> Message | None:
        """Makes a request of the connection's own. Returns None if no response comes in time."""
        reply = await self._submit(post)
        assert reply
        await asyncio.wait([reply], timeout=_CONNECT_SECONDS)
        self._settle(post.message["id"], None)
        return reply.result()

    async def _check_session(self) -> str | None:
        """Renews the session if it has expired, and returns why no effect can be sent, if so.

        A ping finds that out, since a 404 for the effect itself would not prove that its tool never ran.
        """
        ping = Post({"jsonrpc": "2.0", "id": OWN_ID + secrets.token_hex(8), "method": "ping"})
        if not await self._ask(ping):
            return f"the server did not answer a ping within {_CONNECT_SECONDS} seconds"
        return None if await self._renew(ping) or ping.has_reply else ping.trouble

    async def _renew(self, post: Post) -> bool:
        """Whether the post's session had expired, and is now replaced.

        It repeats the client's handshake, since on stdio a client makes only one.
        """
        if post.status != 404 or not (session := post.session):
            return False
        async with self._greeting:
            if session in self._replaced or not self._hello:
                return session in self._replaced
            hello = Post(self._hello | {"id": OWN_ID + secrets.token_hex(8)})
            if not (result := part(await self._ask(hello), "result")):
                return False
            self._version = result.get("protocolVersion")
            await self._submit(Post({"jsonrpc": "2.0", "method": "notifications/initialized"}))
            self._replaced.add(session)
            # A restarted server may have other tools. With no line, only the fence hears of it.
            self._inbox.put((b"", {"method": "notifications/tools/list_changed"}))
            return True
