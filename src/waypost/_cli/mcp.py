"""The commands for the Model Context Protocol."""

import functools
import os
from typing import TYPE_CHECKING, Annotated

import typer

from waypost import _loading
from waypost._cli import terminal
from waypost._cli.runs import show_log
from waypost._cli.server import require_server, serve_until_stopped
from waypost._cli.terminal import File, StoreOption, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._values.display import printable

if TYPE_CHECKING:
    from waypost.integrations.mcp._upstream import Connection

commands = typer.Typer(no_args_is_help=True, help="Guard an MCP server's tools, or serve views and memory.")

_SCOPE = "NAME:PART/PART"
_HOST, _PORT = "127.0.0.1", 8471


def _connection(command: list[str], url: str | None, token_env: str | None, header_env: list[str]) -> "Connection":
    if bool(command) == (url is not None):
        raise UsageError("Give either the server's command after --, or its URL with --url.")
    if url is not None:
        from waypost.integrations.mcp import _remote  # needs the extra

        return _remote.Remote(url, _remote.headers_of(token_env, header_env))
    if token_env is not None or header_env:
        raise UsageError("--token-env and --header-env are options of --url.")
    from waypost.integrations.mcp._process import Process

    return Process(command)


@commands.command(context_settings={"allow_interspersed_args": False})
def fence(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- SERVER_COMMAND...]", show_default=False)] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="A server on Streamable HTTP.")] = None,
    token_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="The environment variable with its bearer token.")
    ] = None,
    header_env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VARIABLE", help="A header, and its variable. Repeatable.")
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="The TOML file with each tool's rules.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Only print how each tool would be treated.")] = False,
    store: StoreOption = None,
) -> None:
    """Proxy an MCP server, and record its tool calls as effects.

    Its client is on stdio, and its server is a command or a URL. Read-only tools pass through unrecorded.
    """
    from waypost.integrations.mcp import _fence, _rules  # slow to import

    server, rules = _connection(command or [], url, token_env, header_env or []), _rules.Rules(config)
    if check:
        for tool in _fence.survey(rules, server):
            print(printable(str(tool)))
        return
    stdout = terminal.reserve_stdout()
    show_log()
    # Not sys.stdin, whose lock a thread would still hold when Python exits.
    raise typer.Exit(_fence.Fence(rules, server, store, stdout.buffer).run(os.fdopen(os.dup(0), "rb")))


@commands.command()
def serve(
    file: File,
    view: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A view to read.")] = None,
    contract: Annotated[str | None, typer.Option(metavar="NAME", help="A Contract in FILE, for every read.")] = None,
    memory: Annotated[list[str] | None, typer.Option(metavar=_SCOPE, help="A memory's scope to read.")] = None,
    write_memory: Annotated[list[str] | None, typer.Option(metavar=_SCOPE, help="A scope to read and write.")] = None,
    run: Annotated[list[str] | None, typer.Option("--run", metavar="RUN", help="A run whose brief to serve.")] = None,
    http: Annotated[bool, typer.Option("--http", help="Listen on Streamable HTTP, for clients with a token.")] = False,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = _PORT,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = _HOST,
    url: Annotated[
        list[str] | None, typer.Option("--url", metavar="URL", help="A public URL of the server. Repeatable.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Serve views, memory and briefs as MCP tools, over stdio or HTTP.

    Only what you name with an option is served.
    """
    stdout = terminal.reserve_stdout()
    stdout.reconfigure(encoding="utf-8", newline="\n")  # type: ignore[attr-defined]
    from waypost.integrations.mcp import _served_tools  # slow to import

    if not http and (url or (host, port) != (_HOST, _PORT)):
        raise UsageError("--host, --port and --url are options of --http.")
    if contract and not view:
        raise UsageError("--contract is for the reads of a --view, and none is given.")
    show_log()
    apps, module = _loading.apps(file, store), _loading.module_at(file)
    if not write_memory and (view or memory or run):
        Client(_loading.store_of(apps[0])).close()  # reading must not create a store
    offers = [
        *_served_tools.of_views(module, view or (), contract),
        *_served_tools.of_memory(module, memory or (), write_memory or ()),
        *_served_tools.of_runs(module, run or ()),
    ]
    if not offers:
        say("No tool is served. Name what may be read with --view, --memory or --run.")
    if http:
        server_class = require_server()
        from waypost._server import mcp

        server = server_class(apps, server_class.listen(host, port), url or (), functools.partial(mcp.build, offers))
        where = f"Serving MCP at {server.address}/mcp"
        serve_until_stopped(server, f"{where}\nEach request needs a token; see `waypost token create`.")
        return
    from waypost.integrations.mcp import _server

    with stdout:
        _server.serve(offers, stdout)
