"""The official MCP client, connected to a command of a project. Its own transport would start a new interpreter."""

import contextlib
import math

import anyio
from mcp import Client, types
from mcp.shared.message import SessionMessage


def client_of(project, *arguments, **options):
    return Client(_stdio(project, arguments), **options)


@contextlib.asynccontextmanager
async def _stdio(project, arguments):
    process = project.spawn(*arguments, stderr=None)
    to_client, from_server = anyio.create_memory_object_stream(math.inf)
    to_server, from_client = anyio.create_memory_object_stream(math.inf)

    async def read():
        with to_client, contextlib.suppress(anyio.BrokenResourceError):
            while line := await anyio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True):
                await to_client.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line, by_name=False)))

    async def write():
        with from_client, contextlib.suppress(BrokenPipeError), process.stdin:
            async for sent in from_client:
                process.stdin.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                process.stdin.flush()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        tasks.start_soon(write)
        with from_server, to_server:
            yield from_server, to_server
        await anyio.to_thread.run_sync(process.wait, 60)
