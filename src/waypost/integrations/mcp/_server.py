"""The server behind `waypost mcp serve`."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, TextIO

from waypost._errors import WaypostError
from waypost.integrations._versions import require
from waypost.integrations.mcp._served_tools import ServedTool
from waypost.integrations.mcp._tools import schema_error

require("mcp", (2, 4), (3,), "mcp")

import anyio  # noqa: E402
from mcp import types  # noqa: E402
from mcp.server.lowlevel import Server  # noqa: E402
from mcp.server.stdio import stdio_server  # noqa: E402
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager  # noqa: E402
from starlette.types import Receive, Scope, Send  # noqa: E402

_VERSION = metadata.version("waypost")


def _listed(tool: ServedTool) -> types.Tool:
    # A write supersedes a value and makes a new version each time, so it is neither additive nor idempotent.
    hints = types.ToolAnnotations(
        read_only_hint=not tool.writes,
        destructive_hint=tool.writes,
        idempotent_hint=not tool.writes,
        open_world_hint=False,
    )
    return types.Tool(name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints)


def _sendable(text: str) -> str:
    """Replaces lone surrogates. A store can hold them, but they would crash the SDK's writer and so the server."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=_sendable(text))], is_error=True)


def _server(tools: Sequence[ServedTool], describe: Callable[[WaypostError], str]) -> Server[Any]:
    by_name = {tool.name: tool for tool in tools}

    async def list_tools(*_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_listed(tool) for tool in tools])

    async def call_tool(_: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if (tool := by_name.get(params.name)) is None:
            return _error(f"There is no tool {params.name!r:.80}; there are: {', '.join(by_name) or 'none'}.")
        if problem := schema_error(tool.schema, arguments := params.arguments or {}):
            return _error(f"The arguments do not fit {tool.name}: {problem}.")
        if arguments.get(tool.subject) not in tool.choices:  # `schema_error` lets through what it fails to check
            return _error(f"{tool.name} has no such {tool.subject}.")
        try:
            answer = await asyncio.to_thread(tool.function, **arguments)
        except WaypostError as error:
            return _error(f"{type(error).__name__}: {describe(error)}")
        if isinstance(answer, str):
            return types.CallToolResult(content=[types.TextContent(text=_sendable(answer))])
        text = _sendable(json.dumps(answer, ensure_ascii=False))
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=json.loads(text))

    return Server("waypost", version=_VERSION, on_list_tools=list_tools, on_call_tool=call_tool)


async def answer_http(
    tools: Sequence[ServedTool], describe: Callable[[WaypostError], str], scope: Scope, receive: Receive, send: Send
) -> None:
    """Answers one HTTP request. There are no sessions, so nothing outlives the token that came with it."""
    manager = StreamableHTTPSessionManager(_server(tools, describe), json_response=True, stateless=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)


def serve(tools: Sequence[ServedTool], stdout: TextIO) -> None:
    async def run() -> None:
        server = _server(tools, str)
        async with stdio_server(stdout=anyio.wrap_file(stdout)) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    asyncio.run(run())
