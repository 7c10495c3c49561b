"""A proxy like Neon's: each client has its own session, but is told a made-up process id."""

import socket

from support.relay import Relay

PLAIN = "sslmode=disable&gssencmode=disable"
"""The options with which the proxy can read the server's greeting."""


class Proxy(Relay):
    def _forward(self, client, server):
        server.sendall(_message(client, 0))
        while (message := _message(server, 1))[:1] not in (b"K", b""):
            client.sendall(message)
            if message[:1] == b"R" and int.from_bytes(message[5:9]) in (10, 11):  # SCRAM awaits an answer
                server.sendall(_message(client, 1))
        if message:
            client.sendall(message[:5] + (123456789).to_bytes(4) + message[9:])
            super()._forward(client, server)


def _message(peer, type_bytes):
    head = peer.recv(type_bytes + 4, socket.MSG_WAITALL)
    return head and head + peer.recv(int.from_bytes(head[type_bytes:]) - 4, socket.MSG_WAITALL)
