"""Estimates the number of tokens in a text, erring on the high side, and in the media of a message.

Replays depend on the estimate, so it is part of the stored format and must not change.
"""

import binascii
import codecs
import re
from typing import Any

BYTES_PER_TOKEN = 3

_PER_PART = 2
_PER_IMAGE = 1600
_PER_PAGE = 2000
_BYTES_PER_PAGE = 50_000
_MOST_GUESSED_PAGES = 10
_BYTES_PER_MEDIA_TOKEN = {"audio/wav": 2000, "audio": 500, "video": 1000}
_CHARACTERS_PER_SEALED_TOKEN = 16
_MOST_SEALED_TOKENS = 2000

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)[^,]{0,200};base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{200}")
_PDF_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")
_IMAGE_PARTS = ("image", "image_url", "input_image", "computer_screenshot")
_SEALED_FIELDS = ("encrypted_content", "encrypted_index", "encrypted_stdout", "signature", "thought_signature")
_SEALED_PARTS = ("redacted_thinking", "reasoning.encrypted")


def in_text(text: str) -> int:
    return -(-len(text.encode("utf-8", "surrogatepass")) // BYTES_PER_TOKEN)


def in_value(value: Any) -> int:
    """The tokens in a message, or in a part of one."""
    if isinstance(value, str):
        return _in_media(url[1], value[url.end() :]) if (url := _DATA_URL.match(value)) else in_text(value)
    if isinstance(value, dict):
        if value.get("type") in _IMAGE_PARTS and _is_picture(value):
            return _PER_IMAGE
        return sum(_PER_PART + _in_field(value, name) for name in value)
    return sum(map(in_value, value)) if isinstance(value, list) else 1


def _is_picture(part: dict[str, Any]) -> bool:
    return isinstance(part.get("source"), dict) or bool(part.keys() & {"image_url", "file_id"})


def _in_field(part: dict[str, Any], name: str) -> int:
    value, kind = part[name], part.get("type")
    if not (isinstance(value, str) and _BASE64.match(value)):
        return in_value(value)
    if name in _SEALED_FIELDS or (name == "data" and kind in _SEALED_PARTS):
        return min(len(value) // _CHARACTERS_PER_SEALED_TOKEN, _MOST_SEALED_TOKENS)
    if (name, kind) == ("result", "image_generation_call"):
        return _PER_IMAGE
    if name == "file_data":
        return _in_media("application/pdf", value)
    if name == "data" and (media_type := part.get("media_type") or part.get("mime_type") or part.get("mimeType")):
        return _in_media(str(media_type), value)
    if name == "data" and part.keys() & {"format", "transcript"}:
        return _in_media(f"audio/{part.get('format', 'wav')}", value)
    return in_text(value)


def _in_media(media_type: str, data: str) -> int:
    """Providers count a file by its pages or its duration, of which its size in bytes is only a sign."""
    family, size = media_type.partition("/")[0], len(data) * 3 // 4
    if family == "image":
        return _PER_IMAGE
    if family == "text" or media_type.endswith(("json", "/xml")):
        return size // BYTES_PER_TOKEN
    if per_token := _BYTES_PER_MEDIA_TOKEN.get(media_type) or _BYTES_PER_MEDIA_TOKEN.get(family):
        return 1 + size // per_token
    try:
        pages = len(_PDF_PAGE.findall(binascii.a2b_base64(data)))  # none if its objects are compressed
    except ValueError:
        pages = 0
    return _PER_PAGE * (pages or min(1 + size // _BYTES_PER_PAGE, _MOST_GUESSED_PAGES))


def in_first_value(value: Any) -> int:
    """`in_value` for a conversation that a run began in format 1, which counted all but inline images as text."""
    if isinstance(value, str):
        return _PER_IMAGE if value.startswith("data:image/") else in_text(value)
    if isinstance(value, dict):
        if value.get("type") == "base64" and str(value.get("media_type")).startswith("image/"):
            return _PER_IMAGE
        return sum(_PER_PART + in_first_value(part) for part in value.values())
    return sum(map(in_first_value, value)) if isinstance(value, list) else 1


def surplus(estimated: int, reported: int) -> int:
    """How many more tokens the provider counted in a window than we did, which is usually negative.

    A report far below the estimate is ignored: some servers leave out cached tokens, or count what they cut it to.
    """
    return reported - estimated if reported * 3 > estimated else 0


def corrected(budget: int, surplus: int) -> int:
    """The estimate at which a window reaches the budget. It is bounded, since a report may count more than a window."""
    return min(max(budget - surplus, -(-budget // 4)), budget * 2)


def split(text: str, most: int) -> list[str]:
    """Splits a text into pieces of about `most` tokens."""
    whole, width = text.encode(), most * BYTES_PER_TOKEN
    return list(codecs.iterdecode((whole[at : at + width] for at in range(0, len(whole), width)), "utf-8"))


def cut(text: str, most: int) -> str:
    """The first `most` tokens of a text, with an ellipsis if there was more."""
    if in_text(text) <= most:
        return text
    kept = text.encode("utf-8", "surrogatepass")[: max(0, most - 1) * BYTES_PER_TOKEN]
    return kept.decode("utf-8", "ignore") + "…" * (most > 0)
