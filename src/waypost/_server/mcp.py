"""The ASGI application of `waypost mcp serve --http`: the served tools, behind the checks of `gate`."""

from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from waypost._server.errors import MCP, Refusal
from waypost._server.gate import Gate, Hosts
from waypost._server.site import Site
from waypost.integrations.mcp import _server
from waypost.integrations.mcp._served_tools import ServedTool

_POLICY = "default-src 'none'; frame-ancestors 'none'"


def build(tools: Sequence[ServedTool], site: Site, hosts: Hosts) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != MCP:  # the gate lets the console's public paths through with no token
            return await Refusal(404, f"The MCP endpoint is {MCP}.").as_json()(scope, receive, send)
        if scope["method"] != "POST":
            refusal = Refusal(405, "This server has no sessions or streams, so it takes only POST.")
            refusal.headers["allow"] = "POST"
            return await refusal.as_json()(scope, receive, send)
        allowed = [narrowed for tool in tools if (narrowed := tool.for_token(scope["state"]["token"]))]
        return await _server.answer_http(allowed, lambda error: Refusal.of(error).text, scope, receive, send)

    return Gate(answer, site, hosts, _POLICY, lambda _, refusal: refusal.as_json(), lambda *_: None)
