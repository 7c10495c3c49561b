"""The fence between the official client and the official server on loopback. The bank's book is the judge."""

import asyncio
import json
import queue
import socket
import threading
from typing import Annotated

import pytest
import uvicorn
from mcp import MCPError, UrlElicitationRequiredError, types
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from waypost._errors import UsageError
from waypost.integrations.mcp._remote import Post, Remote, headers_of

from support.mcp_client import client_of
from support.mcp_fence import Fenced, state_of
from support.world import first_time, note, notes

SECRET = "s3cret-of-the-bank"
KEYED = 'key = ["order"]\n'
LENIENT = "error_means_nothing_happened = true"
MODERN = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


class Sure(BaseModel):
    sure: bool


class Bank:
    """The SDK's server behind a gateway, which makes the next of `troubles` for each call."""

    def __init__(self):
        server, self.troubles, self.bodies = MCPServer("bank", log_level="CRITICAL"), [], []

        @server.tool()
        async def pay(order: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Order"})], context: Context):
            if order == "sign in" and first_time("signed in"):
                url = types.ElicitRequestURLParams(message="Sign in", url="https://example.invalid", elicitation_id="e")
                raise UrlElicitationRequiredError([url])
            if order == "ask" and context.protocol_version < "2026":
                await context.elicit("Sure?", Sure)
            elif order == "ask" and not context.request_state:
                return types.InputRequiredResult(request_state="again")
            return f"paid {note('bank', order)}"

        self.session, self.resumed, self.renewed = None, queue.SimpleQueue(), asyncio.Event()
        self._app = server.streamable_http_app()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/mcp"

    async def __call__(self, scope, receive, send):
        if b"last-event-id" in dict(scope.get("headers", ())):
            self.resumed.put(dict(scope["headers"])[b"mcp-session-id"])
            return await Response(status_code=404)(scope, receive, send)
        if scope.get("path") == "/mcp/old":
            return await Response(status_code=307, headers={"location": self.url})(scope, receive, send)
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        body = b""
        while (chunk := await receive()).get("more_body"):
            body += chunk["body"]
        self.bodies.append(body := body + chunk["body"])
        unread, headers = [{"type": "http.request", "body": body}], dict(scope["headers"])

        async def again():
            return unread.pop() if unread else await receive()

        async def lose(_):
            pass

        due = b'"ping"' if self.troubles and self.troubles[0] in ("expire", "busy") else b'"tools/call"'
        trouble = self.troubles.pop(0) if due in body and self.troubles else None
        if trouble == "busy":
            return await Response(status_code=429)(scope, again, send)
        if self.session and b"notifications/initialized" in body:
            self.renewed.set()
        if trouble == "challenge" or headers.get(b"authorization") != f"Bearer {SECRET}".encode():
            error = {"code": -32001, "message": f"{headers.get(b'authorization')} is no good"}
            refusal = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 401, {"www-authenticate": "Bearer"})
            return await refusal(scope, again, send)
        if trouble == "expire":
            await self._app(scope | {"method": "DELETE"}, again, lose)
            unread[:] = [{"type": "http.request", "body": body}]
        if trouble in (None, "expire"):
            return await self._app(scope, again, send)
        await self._app(scope, again, lose)
        if trouble == "pause":
            self.session, stream = headers[b"mcp-session-id"], [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": stream})
            event = b'id: 1\nretry: 0\ndata: {"jsonrpc":"2.0","method":"notifications/paused"}\n\n'
            await send({"type": "http.response.body", "body": event, "more_body": True})
            await self.renewed.wait()
            return await send({"type": "http.response.body"})
        if trouble != "drop":
            return await JSONResponse({}, trouble, {"location": self.url})(scope, again, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        return await send({"type": "http.response.body", "body": b"{", "more_body": True})

    def remote(self, suffix=""):
        return Remote(self.url + suffix, {"authorization": f"Bearer {SECRET}"})


@pytest.fixture(scope="module")
def shared_bank():
    bank = Bank()
    server = uvicorn.Server(uvicorn.Config(bank, interface="asgi3", ws="none", log_config=None))
    thread = threading.Thread(target=server.run, args=[[bank.listener]], daemon=True)
    thread.start()
    yield bank
    server.should_exit = True
    thread.join(60)


@pytest.fixture
def bank(shared_bank, sync_project):
    shared_bank.troubles, shared_bank.bodies = [], []
    return shared_bank


def talk(fence, mode, *orders):
    async def agree(*_):
        return types.ElicitResult(action="accept", content={"sure": True})

    async def pay(client, order):
        try:
            return (await client.call_tool("pay", {"order": order})).content[0].text
        except MCPError as error:
            return error.error.data["elicitations"][0]["url"]

    async def all_of_them():
        async with client_of(fence, mode=mode, elicitation_callback=agree) as client:
            return [await pay(client, order) for order in orders]

    return asyncio.run(all_of_them())


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_remote_tool_pays_once_through_questions_and_a_sign_in(bank, mode):
    with Fenced(bank.remote(), KEYED) as fence:
        said = talk(fence, mode, "é", "é", "ask", "sign in", "sign in")
    assert said == ["paid é", "paid é", "paid ask", "https://example.invalid", "paid sign in"]
    assert notes("bank") == ["é", "ask", "sign in"]


def shake_hands(fence, version="2025-11-25"):
    hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    assert fence.ask("initialize", **hello)["result"]["protocolVersion"] == version
    fence.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_an_expired_session_is_replaced_unseen(bank, version):
    bank.troubles = ["expire"]
    with Fenced(bank.remote()) as fence:
        shake_hands(fence, version)
        assert state_of(fence.pay()["result"]) == "done"
    assert (notes("bank"), sum(b'"initialize"' in body for body in bank.bodies)) == (["W1"], 2)


def test_a_404_after_the_tool_has_run_does_not_send_it_again(bank):
    bank.troubles = [404]
    with Fenced(bank.remote()) as fence:
        shake_hands(fence)
        assert [state_of(fence.pay()["result"]) for _ in range(2)] == ["in_doubt"] * 2
    assert notes("bank") == ["W1"]


def test_a_call_whose_ping_is_turned_away_can_be_made_again(bank):
    bank.troubles = ["busy"]
    with Fenced(bank.remote()) as fence:
        shake_hands(fence)
        assert [state_of(fence.pay()["result"]) for _ in range(2)] == ["rejected", "done"]
    assert notes("bank") == ["W1"]


def test_a_reply_is_resumed_only_in_the_session_of_its_call(bank):
    bank.troubles = ["pause", "expire"]
    with Fenced(bank.remote()) as fence:
        shake_hands(fence)
        assert fence.pay()["method"] == "notifications/paused"
        replies = {reply["id"]: reply["result"] for reply in (fence.ask("ping"), json.loads(fence.stdout.readline()))}
    assert (state_of(replies[2]), replies[3]) == ("in_doubt", {})
    assert bank.resumed.get_nowait() == bank.session


def test_a_call_goes_to_where_the_url_redirects(bank):
    with Fenced(bank.remote("/old")) as fence:
        assert state_of(fence.pay(_meta=MODERN)["result"]) == "done"
    assert notes("bank") == ["W1"]


@pytest.mark.parametrize("trouble", ["drop", 202, 303, 307, 308, 400, 401, 403, 404, 429, 502])
def test_a_reply_that_is_lost_is_a_doubt_whatever_the_file_says(bank, trouble):
    bank.troubles = [trouble]
    with Fenced(bank.remote(), LENIENT) as fence:
        assert [state_of(fence.pay(_meta=MODERN)["result"]) for _ in range(2)] == ["in_doubt"] * 2
    assert notes("bank") == ["W1"]


def test_a_call_that_is_turned_away_can_be_made_again_and_shows_no_secret(bank, sync_project):
    bank.troubles, meta = ["challenge"], MODERN | {"waypost/call-id": "c"}
    with Fenced(bank.remote()) as fence:
        refused = fence.pay(_meta=meta)["result"]
        assert (state_of(refused), state_of(fence.pay(_meta=meta)["result"])) == ("rejected", "done")
    assert ("401" in str(refused), SECRET in str(refused), notes("bank")) == (True, False, ["W1"])
    assert SECRET.encode() not in sync_project.stored_bytes()


def test_a_resend_that_is_turned_away_needs_no_person(bank):
    bank.troubles = [502, "challenge"]
    with Fenced(bank.remote(), 'idempotent = { seconds = 99, meta = "key" }') as fence:
        assert [state_of(fence.pay(_meta=MODERN)["result"]) for _ in range(3)] == ["in_doubt", "in_doubt", "done"]
    calls = [json.loads(body)["params"] for body in bank.bodies if b'"tools/call"' in body]
    assert len({call["_meta"]["key"] for call in calls}) == 1


def test_a_server_that_cannot_be_reached_has_not_had_the_call(bank):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Fenced(Remote(f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp", {})) as fence:
            fence._fence._listed, fence._fence._is_stale = {"pay": {"name": "pay"}}, False
            assert state_of(fence.pay(_meta=MODERN)["result"]) == "rejected"
            assert "could not be reached" in fence.ask("ping")["error"]["message"]


def test_a_number_reaches_the_server_with_all_its_digits(bank):
    with Fenced(bank.remote()) as fence:
        fence.stdin.write(b'{"jsonrpc":"2.0","id":"a","method":"ping","params":{"n":0.1000000000000000000001}}\n')
        fence.stdin.flush()
        fence.stdout.readline()
    assert b":0.1000000000000000000001}" in bank.bodies[0]


def test_only_these_statuses_prove_that_nothing_happened():
    proofs = [status for status in range(100, 600) if Post({}, status).is_unsent]
    assert proofs == [405, 407, 411, 414, 415, 421, 426, 431]
    assert all(Post({}, status, has_challenge=True).is_unsent for status in (401, 403))
    assert not Post({}, 405, has_reply=True).is_unsent


def test_the_command_takes_its_token_from_the_environment(bank, sync_project):
    sync_project.environment["BANK_TOKEN"] = SECRET
    command = ["mcp", "fence", "--check", "--url", bank.url, "--token-env", "BANK_TOKEN"]
    assert sync_project.waypost(*command).out == "pay: effect; no key\n"


@pytest.mark.parametrize(
    ("url", "token", "headers", "words"),
    [
        ("ftp://127.0.0.1", None, [], "the URL of an MCP server"),
        (f"https://ann:{SECRET}@127.0.0.1", None, [], "process list"),
        ("http://example.invalid", "GOOD", [], "unencrypted"),
        ("https://127.0.0.1", SECRET, [], "is not set"),
        ("https://127.0.0.1", "BROKEN", [], "a character"),
        ("https://127.0.0.1", None, [f"Authorization: Bearer {SECRET}"], "X-Api-Key=BANK_KEY"),
        ("https://127.0.0.1", None, ["Mcp-Session-Id=GOOD"], "set already"),
    ],
)
def test_a_mistake_is_named_without_the_secret(monkeypatch, url, token, headers, words):
    monkeypatch.setenv("GOOD", SECRET)
    monkeypatch.setenv("BROKEN", f"{SECRET}\nmore")
    with pytest.raises(UsageError, match=words) as refused:
        Remote(url, headers_of(token, headers))
    assert SECRET not in str(refused.value)


def test_a_refused_token_is_explained():
    from waypost.integrations.mcp._remote import Post

    filler = {"error": {"code": -32603, "message": "Server returned an error response"}}
    said = Post({"method": "tools/call", "id": 1}, status=401).judged(filler)["error"]["message"]
    assert said.endswith("HTTP status 401, so check the token or the headers that the fence sends")
