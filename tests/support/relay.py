"""A TCP relay to one of the tests' own servers, which fails in the ways that a network does."""

import contextlib
import select
import socket
import threading

_LOOPBACK = "127.0.0.1"
_TICK_SECONDS = 0.02


class Relay:
    """Forwards from `self.port` to `port` until closed. `lost` counts the requests and replies lost on purpose."""

    def __init__(self, port):
        self._target = port
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.lost = 0
        self._changed = threading.Condition()
        self._refusing = self._stalled = self._closed = False
        self._traps = []
        self._clients = set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closed = True
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self):
        """Drops every connection now."""
        with self._changed:
            for client in self._clients:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
            self._clients.clear()
            self._changed.notify_all()

    def refuse(self, refusing=True):
        """An outage: drops every connection, and each new one as it arrives."""
        with self._changed:
            self._refusing = refusing
            if refusing:
                self.cut()

    def stall(self, stalled=True):
        """A black hole: accepts connections and forwards nothing, not even a hang-up. What it held flows afterwards."""
        with self._changed:
            self._stalled = stalled
            self._changed.notify_all()

    def lose_request(self, matching):
        """Drops the connection that next sends these bytes, before the server sees them."""
        with self._changed:
            self._traps.append((matching, "request"))

    def lose_reply(self, matching):
        """Forwards the next packet that has these bytes, and drops its connection when the server answers.

        A prepared statement's text is sent only once, so match its parameters or turn preparing off.
        """
        with self._changed:
            self._traps.append((matching, "reply"))

    def _accept(self):
        self._listener.settimeout(_TICK_SECONDS)
        while not self._closed:
            with contextlib.suppress(TimeoutError, ConnectionError):
                client, _ = self._listener.accept()
                with self._changed:
                    if self._refusing:
                        client.close()
                    else:
                        self._clients.add(client)
                        threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client:
            with contextlib.suppress(OSError):
                if self._may_forward(client):
                    with socket.create_connection((_LOOPBACK, self._target)) as server:
                        self._forward(client, server)
            with self._changed:
                self._clients.discard(client)

    def _forward(self, client, server):
        readable = select.poll()
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            readable.register(end, select.POLLIN)
        losing = None
        while True:
            for descriptor, _ in readable.poll():
                source, sink = (client, server) if descriptor == client.fileno() else (server, client)
                if not self._may_forward(client) or not (packet := source.recv(1 << 16)):
                    return
                if source is client:
                    losing = losing or self._spring_trap(packet)
                if losing == ("request" if source is client else "reply"):
                    with self._changed:
                        self.lost += 1
                    return
                sink.sendall(packet)

    def _may_forward(self, client):
        """Waits out a stall, and says whether the connection is still uncut."""
        with self._changed:
            self._changed.wait_for(lambda: not self._stalled or client not in self._clients)
            return client in self._clients

    def _spring_trap(self, packet):
        with self._changed:
            for matching, loss in self._traps:
                if matching in packet:
                    self._traps.remove((matching, loss))
                    return loss
        return None
