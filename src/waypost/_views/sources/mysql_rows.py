"""The rows in the log's row events, read by the layout in the table map that comes before them."""

import itertools
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from waypost._views.sources import mysql_values as values
from waypost._views.sources.mysql_catalog import Catalog, Name, Shape
from waypost._views.sources.mysql_connection import quoted
from waypost._views.sources.mysql_json import from_binary
from waypost._views.sources.mysql_values import Column, Read
from waypost._views.sources.protocol import Gap, Row

INSERTS, UPDATES, DELETES = (23, 30), (24, 31), (25, 32)
"""The types of event: MariaDB's, and MySQL's with a longer header."""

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
"""Each comes in one of two forms: a default with its exceptions, or a list."""
_HIDDEN = Column("", "", "", "", True)
"""MariaDB logs the hash behind a long unique index as one more column."""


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
    """Reads the `wanted` columns of one table."""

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
        """Each row as it was and as it is."""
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
