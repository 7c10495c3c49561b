"""MySQL's binary JSON, read as the values that its text would give."""

import base64
import struct
from typing import Any

from waypost._views.sources.mysql_values import decimal_reader, json_number

_LITERAL, _STRING = 4, 12
_NUMBERS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q", 11: "<d"}
_DECIMAL, _TIMESTAMP, _DATE, _TIME, _DATETIME = 246, 7, 10, 11, 12


def from_binary(data: bytes) -> Any:
    return _value(data[0], data, 1) if data else None


def _value(tag: int, data: bytes, at: int) -> Any:
    if tag < _LITERAL:
        return _container(data, at, is_object=tag < 2, width=4 if tag & 1 else 2)
    if tag == _LITERAL:
        return (None, True, False)[data[at]]
    if tag in _NUMBERS:
        return struct.unpack_from(_NUMBERS[tag], data, at)[0]
    if tag == _STRING:
        return _counted(data, at).decode(errors="replace")
    return _opaque(data[at], _counted(data, at + 1))


def _container(data: bytes, start: int, is_object: bool, width: int) -> Any:
    def number(at: int, size: int = width) -> int:
        return int.from_bytes(data[at : at + size], "little")

    count, at = number(start), start + 2 * width
    keys, values = [], []
    for _ in range(count if is_object else 0):
        key_at = start + number(at)
        keys.append(data[key_at : key_at + number(at + width, 2)].decode(errors="replace"))
        at += width + 2
    last_inlined = 8 if width == 4 else 6
    for _ in range(count):
        tag = data[at]
        values.append(_value(tag, data, at + 1 if _LITERAL <= tag <= last_inlined else start + number(at + 1)))
        at += 1 + width
    return dict(zip(keys, values, strict=True)) if is_object else values


def _counted(data: bytes, at: int) -> bytes:
    size = shift = 0
    while True:
        size |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return data[at : at + size]


def _opaque(sql_type: int, data: bytes) -> Any:
    if sql_type == _DECIMAL:
        number = decimal_reader(data[0], data[1])(data, 2)[0]
        return json_number(str(number)) if data[1] else int(number)
    if sql_type not in (_TIMESTAMP, _DATE, _TIME, _DATETIME):
        return f"base64:type{sql_type}:{base64.encodebytes(data).decode().rstrip()}"
    packed = int.from_bytes(data, "little", signed=True)
    whole, microseconds = divmod(abs(packed), 1 << 24)
    rest = f"{whole >> 6 & 63:02}:{whole & 63:02}.{microseconds:06}"
    if sql_type == _TIME:
        return f"{'-' if packed < 0 else ''}{whole >> 12:02}:{rest}"
    year, month = divmod(whole >> 22, 13)
    day = f"{year:04}-{month:02}-{whole >> 17 & 31:02}"
    return day if sql_type == _DATE else f"{day} {whole >> 12 & 31:02}:{rest}"
