"""Finds the images and PDFs in a tool's result, so that the model sees them and not their base64. No I/O."""

import re
from typing import Any

_MEDIA_TYPES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
    "JVBERi0": "application/pdf",
}
"""How the base64 of each kind of file that all the providers accept begins."""
_INLINE = re.compile(r"(?:data:[\w.+-]+/[\w.+-]+;base64,)?([A-Za-z0-9+/]{32,}+={0,2})")
_MOST_CHARACTERS = 5 * 2**20  # Anthropic's limit for an image, which is the lowest
_PARTS = ("image", "image_url", "input_image")


def is_document(url: str) -> bool:
    return url.startswith("data:application/pdf;")


def split(value: Any) -> tuple[Any, list[str]]:
    """Replaces each image and PDF in a JSON value with a label. Also returns their URLs, `data:` ones if inline."""
    urls: list[str] = []

    def without(part: Any) -> Any:
        if url := _inline(part) or _in_part(part):
            if len(url) > _MOST_CHARACTERS:
                return f"[{'A document' if is_document(url) else 'An image'} that is too large to show.]"
            urls.append(url)
            return f"[{'Document' if is_document(url) else 'Image'} {len(urls)}]"
        if isinstance(part, dict):
            return {name: without(inner) for name, inner in part.items()}
        return list(map(without, part)) if isinstance(part, list) else part

    return without(value), urls


def _inline(text: Any) -> str | None:
    if not isinstance(text, str) or not (found := _INLINE.fullmatch(text)) or len(data := found[1]) % 4:
        return None
    kind = next((kind for start, kind in _MEDIA_TYPES.items() if data.startswith(start)), None)
    if kind is None or (kind == "image/webp" and data[12:16] != "RUJQ"):  # other RIFF files, such as WAV, begin alike
        return None
    return f"data:{kind};base64,{data}"


def _in_part(part: Any) -> str | None:
    """The image in a content part of any provider, or of MCP."""
    if not isinstance(part, dict) or part.get("type") not in _PARTS:
        return None
    source = part.get("image_url") or part.get("source") or part.get("data")
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    is_link = isinstance(source, str) and source.startswith(("https://", "http://"))
    # A record that merely has such a type keeps its other fields.
    is_only_that = part.keys() <= {"type", "image_url", "source", "detail", "file_id", "cache_control"}
    return (str(source) if is_link else _inline(source)) if is_only_that else None
