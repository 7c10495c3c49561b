"""Reads a server's binary log as a replica would, and decodes the rows in it.

`Binlog` yields raw events from a position that it first checks against the log. `Layout` decodes one table's row
events.
"""

import contextlib
import itertools
import re
import secrets
import selectors
import socket
import ssl
import struct
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

from waypost._views.sources.mysql import values
from waypost._views.sources.mysql.catalog import Catalog, Name, Shape
from waypost._views.sources.mysql.connection import Connection, Place, quoted
from waypost._views.sources.mysql.values import Column, Read, from_binary
from waypost._views.sources.protocol import Gap, Row

FORMAT = 15
"""The type of the first event in each file, the format description."""
FIRST_OFFSET = 4

_STOP, _ROTATE, _HEARTBEATS = 3, 4, (27, 41)
_HEADER = struct.Struct("<4xB8xIH")
_FULL_PACKET = 2**24 - 1
_CANNOT_SERVE = 1236

INSERTS, UPDATES, DELETES = (23, 30), (24, 31), (25, 32)
"""The event types for rows: first MariaDB's, then MySQL's, which have a longer header."""

_FLOAT, _DOUBLE, _DATE, _YEAR, _VARCHAR, _BIT, _TIMESTAMP, _DATETIME, _TIME = 4, 5, 10, 13, 15, 16, 17, 18, 19
_VECTOR, _JSON, _DECIMAL, _ENUM, _SET, _BLOB, _STRING, _GEOMETRY = 242, 245, 246, 247, 248, 252, 254, 255
_INTEGER_SIZES = {1: 1, 2: 2, 9: 3, 3: 4, 8: 8}
_DETAIL_SIZES = {
    **dict.fromkeys((_FLOAT, _DOUBLE, _TIMESTAMP, _DATETIME, _TIME, _VECTOR, _JSON, _BLOB, _GEOMETRY), 1),
    **dict.fromkeys((_VARCHAR, _BIT, _DECIMAL, _STRING), 2),
}
_MOMENTS = {
    _TIMESTAMP: (4, values.timestamp_from_log),
    _DATETIME: (5, values.datetime_from_log),
    _TIME: (3, values.time_from_log),
}
_SIGNS, _NAMES, _SET_LABELS, _ENUM_LABELS = 1, 4, 5, 6
_TEXT_COLLATIONS, _LABEL_COLLATIONS = (2, 3), (10, 11)
"""The tags of each kind of collation metadata: one for a default with exceptions, and one for a full list."""
_HIDDEN = Column("", "", "", "", True)
"""MariaDB logs the hash behind a long unique index as one more column."""


class Position(NamedTuple):
    """A position in the binary log.

    A file and an offset mean something else after a reset or on another server, so `check` ties them to this log. It
    is a checksum of the file's first event and of the event, `size` bytes long, that ends at `offset`.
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
    """The stream of events, which takes over a connection. `read` never blocks, and `wake` interrupts `wait`."""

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
        # The server disconnects a replica when another has its id. With a fixed id, a stale maintainer and its
        # successor would keep disconnecting each other.
        self._socket = connection.dump(f"{base}.{start.file:06}", self.place[1], 2**31 + secrets.randbits(31))
        self._socket.setblocking(False)
        self._heard_at = time.monotonic()

    @property
    def position(self) -> Position:
        """The position just after the last event that was read."""
        return Position(*self.place, len(self._last), zlib.crc32(self._last, self._stamp))

    def verify(self) -> None:
        """Reads up to the starting position, and raises Gap if the log is not the one that the position came from."""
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
        """Waits until there is more to read, the `wake` socket is written to, or the time is up."""
        with selectors.DefaultSelector() as selector:
            for readable in filter(None, (self._socket, self._wake)):
                selector.register(readable, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(seconds)]
        if self._wake and self._wake in ready:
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
                service = self._connection.service
                advice = f" {service.name} may have deleted it. {service.retention}" if service else ""
                raise Gap(f"{self._lost(text)}{advice}")
            raise self._connection.failure(code, text, "REPLICATION SLAVE ON *.*")
        event = packet[1:]
        kind, end, flags = _HEADER.unpack_from(event)
        if kind in _HEARTBEATS:
            return None
        if kind == _ROTATE:
            has_checksum = zlib.crc32(event[:-4]) == int.from_bytes(event[-4:], "little")
            self._file = int(event[: -4 if has_checksum else None].rpartition(b".")[2])
            # The server also sends an artificial rotation, with end 0, before each file.
            self._is_file_closed |= end != 0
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
        self._stamp, self._last = zlib.crc32(event[:9]), b""  # the file's creation time and server id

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


class _Cursor:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self) -> int:
        first = self.take(1)[0]
        return first if first < 251 else int.from_bytes(self.take({252: 2, 253: 3, 254: 8}[first]), "little")

    def string(self) -> bytes:
        return self.take(self.number())


def mapped_table(body: bytes) -> Name:
    end = 9 + body[8]
    return body[9:end].decode(), body[end + 2 : end + 2 + body[end + 1]].decode()


class Layout:
    """Decodes the `wanted` columns from one table's row events, as described by a table map event."""

    def __init__(self, table_map: bytes, shape: Shape, wanted: Collection[str], catalog: Catalog) -> None:
        self.name = shape.name
        cursor = _Cursor(table_map, 8)
        for _ in shape.name:
            cursor.take(cursor.take(1)[0] + 1)
        types, details = cursor.string(), _Cursor(cursor.string())
        self._bitmap_size = (len(types) + 7) // 8
        self._every_column = (1 << len(types)) - 1
        cursor.take(self._bitmap_size)
        extras = dict.fromkeys((_SIGNS, _NAMES, _SET_LABELS, _ENUM_LABELS), _Cursor(b""))
        while cursor:
            tag = cursor.take(1)[0]
            extras[tag] = _Cursor(cursor.string())
        if not extras[_NAMES]:
            raise Gap(f"A change to {quoted(*shape.name)} was logged without binlog_row_metadata=FULL.")
        names = [extras[_NAMES].string().decode() for _ in types]
        if [name for name in names if name in shape.columns or not name.startswith("DB_ROW_HASH_")] != [*shape.columns]:
            raise Gap(f"The columns of {quoted(*shape.name)} have changed.")
        self._columns: list[tuple[str | None, Read]] = []
        signs = (bool(byte << bit & 128) for byte in extras[_SIGNS].data for bit in range(8))
        texts, labels = _collations(extras, *_TEXT_COLLATIONS), _collations(extras, *_LABEL_COLLATIONS)
        for name, code in zip(names, types, strict=True):
            column, detail = shape.columns.get(name, _HIDDEN), details.take(_DETAIL_SIZES.get(code, 0))
            fits = True
            if code in (*_INTEGER_SIZES, _DECIMAL, _FLOAT, _DOUBLE, _YEAR):
                fits = next(signs, None) == ("unsigned" in column.declared) or code == _YEAR
            elif code in (_STRING, _VARCHAR, _BLOB, _VECTOR) or (code == _GEOMETRY and catalog.is_mariadb):
                collation = next(labels if code == _STRING and detail[0] in (_ENUM, _SET) else texts, 0)
                fits = values.CODECS.get(catalog.charsets.get(collation, "")) == values.CODECS[column.charset]
            if not fits and column is not _HIDDEN:
                raise Gap(f"The sign or character set of the column {name} of {quoted(*shape.name)} has changed.")
            self._columns.append((name if name in wanted else None, _reader(column, code, detail, extras)))

    def changes(self, event: int, body: bytes) -> Iterator[tuple[Row | None, Row | None]]:
        """Yields the old and the new version of each row in the event."""
        cursor = _Cursor(body, 8 + int.from_bytes(body[8:10], "little") if event >= 30 else 8)
        cursor.number()
        has_old, has_new = event not in INSERTS, event not in DELETES
        for _ in range(has_old + has_new):
            if ~int.from_bytes(cursor.take(self._bitmap_size), "little") & self._every_column:
                raise Gap(f"A change to {quoted(*self.name)} was logged without binlog_row_image=FULL.")
        at, old, new = cursor.at, None, None
        while at < len(body):
            if has_old:
                old, at = self._row(body, at)
            if has_new:
                new, at = self._row(body, at)
            if at > len(body):
                raise Gap(f"A row of {quoted(*self.name)} in the log does not fit the table's columns.")
            yield old, new

    def _row(self, data: bytes, at: int) -> tuple[Row, int]:
        nulls = int.from_bytes(data[at : at + self._bitmap_size], "little")
        at += self._bitmap_size
        row: dict[Any, Any] = {}
        for name, read in self._columns:
            if nulls & 1:
                row[name] = None
            else:
                row[name], at = read(data, at)
            nulls >>= 1
        row.pop(None, None)
        return row, at


def _collations(extras: Mapping[int, _Cursor], with_default: int, listed: int) -> Iterator[int]:
    cursor, numbers = extras.get(with_default) or extras.get(listed), []
    while cursor:
        numbers.append(cursor.number())
    if with_default not in extras:
        return iter(numbers)
    exceptions = dict(zip(numbers[1::2], numbers[2::2], strict=True))
    return (exceptions.get(index, numbers[0]) for index in itertools.count())


def _reader(column: Column, code: int, detail: bytes, extras: dict[int, _Cursor]) -> Read:
    if code in _INTEGER_SIZES:
        return values.integer_reader(_INTEGER_SIZES[code], signed="unsigned" not in column.declared)
    if code == _STRING and detail[0] in (_ENUM, _SET):
        labels = extras[_ENUM_LABELS if detail[0] == _ENUM else _SET_LABELS]
        return _label_reader(column, detail, [labels.string() for _ in range(labels.number())])
    if code in (_STRING, _VARCHAR):
        is_long = detail[1] if code == _VARCHAR else detail[0] != _STRING
        return values.string_reader(2 if is_long else 1, values.from_string(column))
    if code in (_BLOB, _GEOMETRY, _VECTOR, _JSON):
        return values.string_reader(detail[0], from_binary if code == _JSON else values.from_string(column))
    if code in _MOMENTS:
        size, convert = _MOMENTS[code]
        return values.fixed_reader(size + (detail[0] + 1) // 2, convert)
    if code == _DECIMAL:
        return values.decimal_reader(*detail)
    if code == _FLOAT:
        return values.fixed_reader(4, lambda data: values.shortest_float(struct.unpack("<f", data)[0]))
    if code == _DOUBLE:
        return values.fixed_reader(8, lambda data: struct.unpack("<d", data)[0] + 0.0)
    if code == _DATE:
        return values.fixed_reader(3, values.date_from_log)
    if code == _YEAR:
        return values.fixed_reader(1, lambda data: data[0] and 1900 + data[0])
    if code == _BIT:
        return values.fixed_reader(detail[1] + bool(detail[0]), int.from_bytes)
    raise Gap(f"The column {column.name} is logged as type {code}, which cannot be read.")


def _label_reader(column: Column, detail: bytes, encoded: list[bytes]) -> Read:
    labels = list(map(values.decoder(column), [b"", *encoded]))
    if detail[0] == _ENUM:
        return values.fixed_reader(detail[1], lambda data: labels[int.from_bytes(data, "little")])

    def members(data: bytes) -> list[Any]:
        bits = int.from_bytes(data, "little") << 1
        return [label for number, label in enumerate(labels) if label and bits >> number & 1]

    return values.fixed_reader(detail[1], members)
