"""The events of a server's binary log, from a position that is checked to be in that very log."""

import contextlib
import re
import secrets
import selectors
import socket
import ssl
import struct
import time
import zlib
from typing import NamedTuple, Self

from waypost._views.sources.mysql_connection import Connection, Place
from waypost._views.sources.protocol import Gap

FORMAT = 15
"""The type of the first event in each file."""
FIRST_OFFSET = 4

_STOP, _ROTATE, _HEARTBEATS = 3, 4, (27, 41)
_HEADER = struct.Struct("<4xB8xIH")
_FULL_PACKET = 2**24 - 1
_CANNOT_SERVE = 1236


class Position(NamedTuple):
    """A file and an offset mean something else after a reset or on another server, so `check` ties them to this log.

    It covers the first event of the file, and the `size` bytes of the event that ends at `offset`.
    """

    file: int
    offset: int
    size: int = 0
    check: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.offset}:{self.size}:{self.check:x}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"(\d{1,10}):(\d{1,15}):(\d{1,10}):([0-9a-f]{1,8})", text)):
            raise Gap(f"{text!r} is not a position in a binary log.")
        return cls(int(found[1]), int(found[2]), int(found[3]), int(found[4], 16))


class Event(NamedTuple):
    type: int
    flags: int
    body: bytes


class Binlog:
    """Takes over a connection. `read` never blocks, and `wait` can be interrupted."""

    def __init__(self, connection: Connection, start: Position, wake: socket.socket | None = None) -> None:
        self._connection, self._start, self._wake = connection, start, wake
        self.place: Place = start.file, start.offset - start.size
        self.is_verified = False
        self._buffer, self._at = bytearray(), 0
        self._file, self._stamp, self._last = start.file, 0, b""
        self._checksum_size = 0
        self._is_begun = self._is_file_closed = False
        name, end, *_ = connection.status()
        base, _, number = name.rpartition(".")
        if start[:2] > (int(number), int(end)) or not FIRST_OFFSET <= self.place[1] < 2**32:
            raise self._lost("it ends before that")
        ((is_durable,),) = connection.ask("SELECT @@sync_binlog = 1 AND @@innodb_flush_log_at_trx_commit = 1")
        self._survives_crashes = is_durable == "1"
        heartbeat_nanoseconds = int(min(1, connection.timeout_seconds / 4) * 1e9)
        connection.ask(
            "SET @master_binlog_checksum = @@global.binlog_checksum, @mariadb_slave_capability = 4, "
            f"@master_heartbeat_period = {heartbeat_nanoseconds}"
        )
        # The server drops any replica with the same id, so a fixed one would let a stale maintainer fight its heir.
        self._socket = connection.dump(f"{base}.{start.file:06}", self.place[1], 2**31 + secrets.randbits(31))
        self._socket.setblocking(False)
        self._heard_at = time.monotonic()
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        for readable in filter(None, (self._socket, wake)):
            self._selector.register(readable, selectors.EVENT_READ)

    @property
    def position(self) -> Position:
        """Just after the last event that was read."""
        return Position(*self.place, len(self._last), zlib.crc32(self._last, self._stamp))

    def verify(self) -> None:
        """Reads up to the starting position."""
        while not self.is_verified:
            if (packet := self._packet()) is None:
                self.wait(0.1)
            elif self._event(packet) and self.place >= self._start[:2]:
                if self.place != self._start[:2] or self._start.check not in (None, self.position.check):
                    raise self._lost("it has been reset, or this is another server")
                self.is_verified = True

    def read(self) -> Event | None:
        while (packet := self._packet()) is not None:
            if event := self._event(packet):
                return event
        return None

    def wait(self, seconds: float) -> None:
        """Returns early when there is more to read, or when it is woken."""
        for key, _ in self._selector.select(seconds):
            if self._wake and key.fileobj is self._wake:
                with contextlib.suppress(BlockingIOError):
                    self._wake.recv(4096)

    def _lost(self, why: str) -> Gap:
        file, offset = self.place if self.is_verified else self._start[:2]
        return Gap(f"The binary log at {self._connection.address} cannot be read from {file}:{offset}: {why}.")

    def _event(self, packet: bytes) -> Event | None:
        if packet[0] != 0:
            is_error = packet[0] == 255
            code = int.from_bytes(packet[1:3], "little") if is_error else None
            text = packet[9:].decode(errors="replace") if is_error else "it has stopped sending its log"
            if code == _CANNOT_SERVE:
                raise self._lost(text)
            raise self._connection.failure(code, text, "REPLICATION SLAVE ON *.*")
        event = packet[1:]
        kind, end, flags = _HEADER.unpack_from(event)
        if kind in _HEARTBEATS:
            return None
        if kind == _ROTATE:
            has_checksum = zlib.crc32(event[:-4]) == int.from_bytes(event[-4:], "little")
            self._file = int(event[: -4 if has_checksum else None].rpartition(b".")[2])
            self._is_file_closed |= end != 0  # The server also makes one up before each file.
            return None
        if kind == FORMAT:
            self._begin_file(event)
            return Event(kind, flags, b"")
        if end == 0:
            return None
        file, offset = self.place
        self.place = file, offset + (end - offset) % 2**32  # One transaction can take a file past 4 GB.
        self._last, self._is_file_closed = event, kind == _STOP
        return Event(kind, flags, event[_HEADER.size : len(event) - self._checksum_size])

    def _begin_file(self, event: bytes) -> None:
        if self._is_begun:
            if self._file <= self.place[0]:
                raise self._lost("it has been reset")
            if not self._is_file_closed and not self._survives_crashes:
                raise self._lost("the server crashed, and sync_binlog or innodb_flush_log_at_trx_commit is not 1")
            self.place = self._file, FIRST_OFFSET
        self._is_begun, self._is_file_closed = True, False
        self._checksum_size = 4 if event[-5] == 1 else 0
        self._stamp, self._last = zlib.crc32(event[:9]), b""  # When the file was made, and by which server id.

    def _packet(self) -> bytes | None:
        while True:
            at, spans = self._at, []
            while at + 4 <= len(self._buffer):
                size = int.from_bytes(self._buffer[at : at + 3], "little")
                spans.append(slice(at + 4, at := at + 4 + size))
                if size < _FULL_PACKET and at <= len(self._buffer):
                    self._at = at
                    return b"".join([self._buffer[span] for span in spans])
            if not self._receive():
                return None

    def _receive(self) -> bool:
        del self._buffer[: self._at]
        self._at = 0
        try:
            data = self._socket.recv(1 << 16)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if time.monotonic() - self._heard_at > (seconds := self._connection.timeout_seconds):
                raise self._connection.failure(None, f"it has been silent for {seconds:g} seconds") from None
            return False
        except OSError as error:
            raise self._connection.failure(None, error) from None
        if not data:
            raise self._connection.failure(None, "it has closed the connection")
        self._buffer += data
        self._heard_at = time.monotonic()
        return True
