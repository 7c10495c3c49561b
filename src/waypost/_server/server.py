"""Runs the HTTP server inside a process, on a thread and an event loop of its own, so no workflow can hold it up."""

import contextlib
import errno
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence

import uvicorn
from starlette.types import ASGIApp

from waypost._app.app import App
from waypost._client import Client
from waypost._errors import UsageError
from waypost._operations import audit_log, tokens
from waypost._operations.audit_log import Deed
from waypost._server import application
from waypost._server.gate import SIGN_IN, Hosts
from waypost._server.site import Site

_LAST_REQUESTS_SECONDS = 5


def _client(apps: Sequence[App]) -> Client:
    """Returns a client with connections of its own, so that runs in this process do not queue behind a long report."""
    addresses = {app._home.engine().store.address for app in apps}
    if len(addresses) > 1:
        raise UsageError("The apps have different stores, and a server has one; choose it with --store.")
    address = addresses.pop()
    return Client(apps[0] if address.in_memory else address)


class Server:
    def __init__(
        self,
        apps: Sequence[App],
        listener: socket.socket,
        urls: Sequence[str],
        build: Callable[[Site, Hosts], ASGIApp] = application.build,
    ) -> None:
        self._socket, (host, port, *_) = listener, listener.getsockname()
        hosts = Hosts(host, urls)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms for an ACK
        self.site = Site(apps, _client(apps))
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.address = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}"
        self._public = [*hosts.origins, self.address][0]
        logging.getLogger("uvicorn.error").handlers = logging.getLogger("waypost").handlers
        config = uvicorn.Config(
            build(self.site, hosts),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # it would contain sign-in links, and people's ids and keys
            server_header=False,
            timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    @staticmethod
    def listen(host: str, port: int) -> socket.socket:
        try:
            return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, TypeError) as error:
            is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
            cause = "it is in use; choose another with --port" if is_taken else getattr(error, "strerror", error)
            raise UsageError(f"The server cannot listen on port {port} of {host}: {cause}.") from None

    def first_link(self) -> str | None:
        deed = Deed("sign-in link", name := audit_log.user())
        code = self.site.store.write(lambda tx: tokens.first_link(tx, name, deed))
        return code and f"{self._public}{SIGN_IN}?code={code}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._uvicorn.run, args=[[self._socket]], name="waypost-http", daemon=True),
            threading.Thread(target=self.site.sample_lags, name="waypost-lags", daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.site.stopping.set()
            self._uvicorn.should_exit = True
            for thread in threads:
                thread.join(2 * _LAST_REQUESTS_SECONDS)
            self.site.client.close()
