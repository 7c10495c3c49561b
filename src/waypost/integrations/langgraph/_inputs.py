"""An invocation's input: the digest that a replay compares, and the repair of a thread that was interrupted."""

import dataclasses
import enum
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from hashlib import blake2b
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langgraph.channels import LastValue
from langgraph.types import Send, StateSnapshot
from pydantic import BaseModel

_SCALARS = (type(None), str, bytes, int, float, Decimal, UUID, date, time, timedelta, enum.Enum)
_MOST_DEPTH = 32
_SYSTEM_ROLES = ("system", "developer")
_NO_RESULT = "This call has no result, as its turn ended first. Only what is listed here is on record as done."


def digest(given: Any, *, with_prompt: bool = True) -> str:
    text = _text(given, _MOST_DEPTH, with_prompt)
    return blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def _holds_messages(name: Any) -> bool:
    return isinstance(name, str) and "messages" in name


def _is_prompt(value: Any, is_chat: bool) -> bool:
    """A pair such as `("system", "down")` may be data, so it counts only in a list of messages."""
    if isinstance(value, Mapping):
        return "content" in value and value.get("role") in _SYSTEM_ROLES
    is_pair = is_chat and isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)
    return isinstance(value, SystemMessage) or (is_pair and value[0] in _SYSTEM_ROLES)


def _text(value: Any, depth: int, with_prompt: bool, is_chat: bool = False) -> str:
    """A stable text for the value.

    It omits message ids, which LangGraph fills in. An object of an unknown type is represented by its class name alone.
    """
    if isinstance(value, _SCALARS):
        return str(value) if isinstance(value, date | time) else repr(value)
    if isinstance(value, BaseMessage):
        value = [value.type, value.content, [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]]
    elif isinstance(value, Send):
        value = [value.node, value.arg]
    elif isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if depth and isinstance(value, Mapping):
        value = {name: part for name, part in value.items() if name != "id" or not {"role", "content"} <= value.keys()}
        pairs = (
            f"[{_text(name, depth - 2, True)},{_text(part, depth - 2, with_prompt, _holds_messages(name))}]"
            if depth > 1
            else "tuple"
            for name, part in value.items()
        )
        return f"{{{','.join(sorted(pairs))}}}"
    if depth and isinstance(value, list | tuple | set | frozenset):
        kept = (part for part in value if with_prompt or not _is_prompt(part, is_chat))
        parts = [_text(part, depth - 1, with_prompt) for part in kept]
        return f"[{','.join(parts if isinstance(value, list | tuple) else sorted(parts))}]"
    return type(value).__name__


def repaired(
    given: dict[str, Any], before: StateSnapshot, channels: Mapping[str, object], notice: str
) -> dict[str, Any]:
    """Returns the input with the tool results that the thread lacks, and with the `notice` of effects that stand.

    When a thread gets new input, LangGraph drops its unfinished tasks and with them the results of their tools.
    """
    if not (notice or before.tasks) or not isinstance(before.values, dict):
        return given
    result = dict(given)
    for name, new in given.items():
        held = before.values.get(name)
        is_chat = isinstance(held, list) and held and isinstance(held[-1], BaseMessage)
        if is_chat and name in channels and not isinstance(channels[name], LastValue):
            result[name] = _repaired_messages(before.values[name], new if isinstance(new, list) else [new], notice)
    return result


def _repaired_messages(held: list[Any], new: list[Any], notice: str) -> list[Any]:
    asked = next((each for each in reversed(held) if not isinstance(each, ToolMessage)), None)
    removals = [each for each in new if isinstance(each, RemoveMessage)]
    lacking = []
    if isinstance(asked, AIMessage) and not removals:
        answered = {_field(each, "tool_call_id") for each in (*held[held.index(asked) :], *new)}
        replaced = (each for each in new if asked.id and _field(each, "id") == asked.id)
        kept = _field(next(replaced, asked), "tool_calls") or ()
        lacking = [call for call in asked.tool_calls if call["id"] not in answered and call in kept]
    if lacking:
        text = f"{_NO_RESULT}\n\n{notice or '(Nothing.)'}"
        return [*(ToolMessage(text, name=call["name"], tool_call_id=call["id"]) for call in lacking), *new]
    # Nothing may come between a call and its result, and a removal may clear all that is before it.
    at = max((at + 1 for at, each in enumerate(new) if each in removals or _field(each, "tool_call_id")), default=0)
    return [*new[:at], HumanMessage(notice), *new[at:]] if notice else new


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, dict) else getattr(message, name, None)
