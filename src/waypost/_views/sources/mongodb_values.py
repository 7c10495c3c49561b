"""Turns BSON into the plain values of a row."""

import datetime
import re
import uuid
from collections.abc import Callable, Collection
from typing import Any

from bson import Binary, DBRef, Decimal128, Int64, ObjectId, json_util
from bson.binary import UUID_SUBTYPE
from bson.codec_options import CodecOptions, DatetimeConversion

from waypost._views.sources.protocol import Row

CODEC: CodecOptions[Row] = CodecOptions(
    tz_aware=True,
    tzinfo=datetime.UTC,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    unicode_decode_error_handler="replace",
)
"""No document that the server holds may fail to decode, or it would stop the capture for good."""

_PLAIN = frozenset({str, int, float, bool, type(None), bytes, datetime.datetime})
_OBJECT_ID = re.compile("[0-9a-f]{24}")
_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def row_of(document: Row | DBRef, fields: Collection[str] | None = None) -> Row:
    if isinstance(document, DBRef):  # The driver takes any document with $ref and $id for one.
        document = dict(document.as_doc())
    if fields is not None:
        document = {field: value for field, value in document.items() if field in fields}
    return _converted(document)


def twin_of(key: Any) -> Any:
    """The other `_id` that makes the same key, if there can be one."""
    if isinstance(key, ObjectId) or (isinstance(key, Binary) and key.subtype == 4):
        return str(_plain(key))
    if type(key) is str and _OBJECT_ID.fullmatch(key):
        return ObjectId(key)
    return Binary.from_uuid(uuid.UUID(key)) if type(key) is str and _UUID.fullmatch(key) else None


def _converted(document: Row) -> Row:
    """Converts it in place."""
    for field, value in document.items():
        if type(value) not in _PLAIN:
            document[field] = _plain(value)
    return document


def _plain(value: Any) -> Any:
    convert = _CONVERTERS.get(type(value))
    return convert(value) if convert else _extended_json(value)


def _binary(value: Binary) -> uuid.UUID | bytes:
    """A legacy UUID stays bytes, as each driver wrote them in an order of its own."""
    return uuid.UUID(bytes=bytes(value)) if value.subtype == UUID_SUBTYPE and len(value) == 16 else bytes(value)


def _extended_json(value: Any) -> Row:
    return _converted(dict(json_util.default(value, json_util.RELAXED_JSON_OPTIONS)))


_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    dict: _converted,
    list: lambda items: [item if type(item) in _PLAIN else _plain(item) for item in items],
    ObjectId: str,
    Int64: int,
    Decimal128: Decimal128.to_decimal,
    Binary: _binary,
    DBRef: lambda reference: _converted(dict(reference.as_doc())),
}
