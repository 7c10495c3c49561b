"""Reduces Pydantic AI's values to the parts that a replay must repeat.

The content of messages is compared. Their timestamps and ids, and the system prompt, are not.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

from pydantic import BaseModel
from pydantic_ai import ModelMessage, ModelResponse, RunContext, SystemPromptPart, ToolReturnPart, ToolsetTool
from pydantic_ai.durable_exec import ModelRequestContextProjection
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from waypost._runtime.extension import Part

# The fields are listed explicitly, so that a field added by a new release does not make old runs diverge.
_MESSAGE_FIELDS = ("part_kind", "event_kind", "parts", "part", "tool_name", "args", "content", "outcome")


def essence(value: Any) -> Any:
    """The compared parts of the value, as JSON data that is the same in every process."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [essence(item) for item in value if not isinstance(item, SystemPromptPart | RunContext | ToolsetTool)]
    if isinstance(value, Mapping):
        return {str(key): essence(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(essence, value), key=digest)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, BaseModel):
        return essence(value.model_dump())
    if isinstance(value, ModelRequestContext | ModelRequestContextProjection):
        return essence(value.messages)
    if dataclasses.is_dataclass(value):
        return {name: essence(getattr(value, name)) for name in _compared_fields(value)}
    return to_jsonable_python(value, fallback=lambda unknown: type(unknown).__name__)


def parts_of(messages: Sequence[ModelMessage]) -> list[Part]:
    """The ids of tool calls are included, as they tell apart two conversations that read the same."""
    found = []
    for message in messages:
        for part in message.parts:
            if isinstance(message, ModelResponse):
                found.append(Part("model", [essence(part), getattr(part, "tool_call_id", None)]))
            elif isinstance(part, ToolReturnPart):
                found.append(Part("tool", [part.tool_name, part.outcome], essence(part.content)))
            elif not isinstance(part, SystemPromptPart):
                found.append(Part("user", essence(part)))
    return found


def _compared_fields(value: Any) -> list[str]:
    if type(value).__module__.startswith("pydantic_ai.") and any(hasattr(value, name) for name in _MESSAGE_FIELDS[:3]):
        return [name for name in _MESSAGE_FIELDS if hasattr(value, name)]
    return [field.name for field in dataclasses.fields(value)]


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
