"""The images and files that tools return."""

from typing import Any

from agents import ToolOutputText
from agents.tool import ValidToolOutputPydanticModelsTypeAdapter
from pydantic import ValidationError


def has_media(result: Any) -> bool:
    """Whether a tool's result is an image or a file in a form of the SDK's, or a list of such parts and of texts."""
    given = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(part, dict) and "type" not in part for part in given):
        return False
    try:
        parts = [ValidToolOutputPydanticModelsTypeAdapter.validate_python(part) for part in given]
    except ValidationError:
        return False
    return not all(isinstance(part, ToolOutputText) for part in parts)


def for_chat(input: Any) -> Any:
    """Moves the images and files of tool results to a user message that follows those results.

    In chat completions a tool's message holds only text, and the SDK would leave the rest out.
    """
    if isinstance(input, str):
        return input
    items: list[Any] = []
    moved: list[Any] = []
    for item in input:
        is_result = isinstance(item, dict) and item.get("type") == "function_call_output"
        if moved and not is_result:
            items.append({"role": "user", "content": moved})
            moved = []
        parts = item["output"] if is_result and isinstance(item["output"], list) else []
        if media := [part for part in parts if part["type"] != "input_text"]:
            moved += [_text(f"The result of the tool call {item['call_id']}:"), *media]
            texts = [part for part in parts if part["type"] == "input_text"]
            items.append(
                item | {"output": [*texts, _text("The next user message has this result's images and files.")]}
            )
        else:
            items.append(item)
    return [*items, {"role": "user", "content": moved}] if moved else items


def _text(text: str) -> dict[str, str]:
    return {"type": "input_text", "text": text}
