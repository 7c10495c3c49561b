"""`waypost serve`."""

import asyncio
import contextlib
import gc
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost import _loading
from waypost._app.app import App
from waypost._app.services import Worker
from waypost._cli import terminal
from waypost._cli.runs import Concurrency, Grace, Queues, show_log
from waypost._cli.terminal import File, StoreOption, say
from waypost._cli.views.views import OBJECTS_BETWEEN_COLLECTIONS, with_views
from waypost._errors import UsageError, missing_extra

if TYPE_CHECKING:
    from waypost._app.services import Maintainer
    from waypost._server.server import Server

PORT = 8470
Port = Annotated[
    int | None, typer.Option(metavar="N", min=0, max=65535, help=f"0 picks a free port.  [default: {PORT}]")
]


def serve(
    file: File,
    port: Port = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    url: Annotated[
        list[str] | None, typer.Option("--url", metavar="URL", help="A public URL of the server. Repeatable.")
    ] = None,
    worker: Annotated[bool, typer.Option("--worker", help="Also drive runs, as `waypost worker` does.")] = False,
    views: Annotated[bool, typer.Option("--views", help="Also maintain views, as `waypost views run` does.")] = False,
    concurrency: Concurrency = 100,
    queue: Queues = None,
    grace: Grace = 25,
    store: StoreOption = None,
) -> None:
    """Serve the HTTP API and the console until stopped."""
    server_class = require_server()
    if not worker and (queue or (concurrency, grace) != (100, 25)):
        raise UsageError("--concurrency, --queue and --grace are options of --worker.")
    show_log()
    apps = _loading.apps(file, store)
    working = Worker(*apps, queues=queue or None, concurrency=concurrency, grace=grace) if worker else None
    maintained = with_views(apps, file) if views else []
    listener = server_class.listen(host, PORT if port is None else port)
    run_until_stopped(server_class(apps, listener, url or ()), working, maintained)


def require_server() -> "type[Server]":
    try:
        from waypost._server.server import Server
    except ImportError:
        raise missing_extra("The server", "server") from None
    return Server


def run_until_stopped(
    server: "Server", worker: Worker | None, maintained: Sequence[App], on_link: Callable[[str], object] = bool
) -> None:
    from waypost._app.services import Maintainer  # slow to import

    if maintained:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)

    async def announce_and_work() -> None:
        parts = _Parts(worker, [Maintainer(app) for app in maintained], server.site.draining.set)
        link = server.first_link()  # it needs the store, and a server that has announced itself outlives an outage
        say(f"Serving the console and the API at {server.address}")
        if link:
            say(f"Sign in as an admin with this link, which works once, within an hour:\n  {link}")
            on_link(link)
        await parts.work()

    with server.running():
        asyncio.run(announce_and_work())


def serve_until_stopped(server: "Server", announcement: str) -> None:
    """Runs a server that has no console, and so makes no sign-in link."""

    async def announce_and_wait() -> None:
        parts = _Parts(None, [], server.site.draining.set)
        say(announcement)
        await parts.work()

    with server.running():
        asyncio.run(announce_and_wait())


class _Parts:
    """The worker and maintainers inside a server. When one ends, all do.

    The maintainers stop last, because the worker's last guards may still read views.
    """

    def __init__(self, worker: Worker | None, maintainers: "list[Maintainer]", on_stop: Callable[[], None]) -> None:
        self._worker, self._maintainers, self._on_stop = worker, maintainers, on_stop
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        self._working: asyncio.Future[Any] = asyncio.ensure_future(worker.run() if worker else self._stopped.wait())
        self._responses: list[Callable[[], object]] = [self._stop, self._working.cancel]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        """Responds to the first, second and third signal as `waypost worker` does."""
        if not self._responses or self._loop.is_closed():
            os._exit(terminal.INTERRUPTED)
        self._loop.call_soon_threadsafe(self._responses.pop(0))

    def _stop(self) -> None:
        self._stopped.set()
        self._on_stop()
        if self._worker:
            self._worker.stop()

    async def work(self) -> None:
        with ThreadPoolExecutor(len(self._maintainers) or 1, "waypost-views") as pool:
            maintaining = [self._loop.run_in_executor(pool, each.run_sync) for each in self._maintainers]
            await asyncio.wait([self._working, *maintaining], return_when=asyncio.FIRST_COMPLETED)
            self._stop()
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await self._working
            finally:
                for maintainer in self._maintainers:
                    maintainer.stop()
                await asyncio.gather(*maintaining)
