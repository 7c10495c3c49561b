"""MCP messages as lines of JSON. Numbers keep all their digits."""

import json
from collections.abc import Collection
from decimal import Decimal
from hashlib import blake2b
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32602, -32603
CONNECTION_CLOSED, URL_ELICITATION_REQUIRED = -32000, -32042
FOR_THE_CLIENT = (-32020, -32021, -32022, URL_ELICITATION_REQUIRED)
"""Errors that a client acts on itself: headers that do not match, a missing capability, a version, and a sign-in."""


def _fraction(text: str) -> float | Decimal:
    return near if Decimal(repr(near := float(text))) == Decimal(text) else Decimal(text)


def _each_once(pairs: list[tuple[str, Any]]) -> Message:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("A name is given twice.")
    return found


def parse(line: bytes, *, strict: bool = False) -> Any:
    """Returns None for invalid JSON. `strict` also refuses duplicate keys, since parsers differ on which one counts."""
    try:
        hook = _each_once if strict else None
        return json.loads(line.decode(errors="replace"), parse_float=_fraction, object_pairs_hook=hook)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def miscased(given: Message, known: Collection[str]) -> str | None:
    """A name that differs from a known one only in case, or None. Go's JSON parser treats the two as equal."""
    folded = {name.casefold() for name in known}
    return next((name for name in given if name not in known and name.casefold() in folded), None)


def is_plain(message: object) -> bool:
    """Whether the message is unambiguous: any server would read the same method, tool and arguments as the fence."""
    if not isinstance(message, dict) or miscased(message, ("method", "params")):
        return False
    if (method := message.get("method")) == "tools/call":
        return not miscased(part(message, "params"), ("name", "arguments", "task", "_meta"))
    return isinstance(method, str | None)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _by_value(number: float | Decimal) -> str:
    exact = Decimal(str(number))
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return str(exact)
    digits = f"{exact or Decimal(0):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def text(value: Any, *, canonical: bool = False) -> str:
    """If `canonical`, equal values give one text, whatever the order of their keys and the spelling of numbers."""
    if isinstance(value, dict):
        names = sorted(value) if canonical else value
        return "{" + ",".join(f"{json.dumps(name)}:{text(value[name], canonical=canonical)}" for name in names) + "}"
    if isinstance(value, list):
        return "[" + ",".join(text(item, canonical=canonical) for item in value) + "]"
    if canonical and is_number(value):
        return _by_value(value)
    return str(value) if isinstance(value, Decimal) else json.dumps(value)


def line(message: Any) -> bytes:
    return text(message).encode() + b"\n"


def digest(*parts: Any) -> str:
    return blake2b(text(list(parts), canonical=True).encode(), digest_size=16).hexdigest()


def part(message: Any, name: str) -> Message:
    """The object under this name, or an empty one."""
    found = message.get(name) if isinstance(message, dict) else None
    return found if isinstance(found, dict) else {}


def envelope(meta: Message) -> Message:
    """The params that a request of the fence takes from a client's `_meta`. They may name the protocol version."""
    found = {name: value for name, value in meta.items() if name.startswith("io.modelcontextprotocol/")}
    return {"_meta": found} if found else {}


def failure(code: int, message: str) -> Message:
    return {"error": {"code": code, "message": message}}
