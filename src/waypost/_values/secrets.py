"""Keeps credentials out of the store: secret types, unrecorded arguments, and passwords in URLs."""

import base64
import re
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

MASK = "***"
SHORTEST = 6  # masking anything shorter would blank out ordinary words

_REMEMBERED = 64
_ORDINARY = frozenset({int, float, bool, list, dict})
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)(?!\*\*\*@)[^\s/]{1,1024}(?=@)")
_WHOLE_URL = re.compile(r"[A-Za-z][\w+.:-]{0,40}://[^\s/:@]*:(?!\*\*\*@)[^\s/]+@\S*")
_ESCAPED = re.compile(r"""[\\%+&]|''|""|'"'""")
_PLAIN = re.compile(r"[A-Za-z0-9]+")
_PIECE = re.compile(r"(\\*)([^\\]|\Z)")
_BACKSLASH = r"(?:\\|%(?:25)*5[Cc])"
_MOST_BACKSLASHES = 16  # what one becomes when it is escaped four times
_SHORT_FORMS = {
    "\n": "n",
    "\r": "r",
    "\t": "t",
    "\b": "b",
    "\f": "f",
    " ": r"\+|%2B",
    "'": "''|'\"'\"'|&apos;",
    '"': '""|&quot;',
    "&": "&amp;",
    "<": "&lt;",
    ">": "&gt;",
    "\ufffd": "[x%][89a-f][0-9a-f]",  # a byte that is not UTF-8
}


class Secret:
    """A credential. As an argument it is neither stored nor compared, and its text is masked in errors."""

    __slots__ = ("__weakref__", "_text")

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"A Secret holds a string, not a {type(text).__name__}.")
        self._text = text
        _LIVING[id(self)] = self

    def reveal(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return MASK


_LIVING: weakref.WeakValueDictionary[int, Secret] = weakref.WeakValueDictionary()


def is_secret_type(cls: type) -> bool:
    return cls is Secret or hasattr(cls, "get_secret_value")


def is_url_with_password(text: str) -> bool:
    return len(text) < 2048 and "@" in text and _WHOLE_URL.fullmatch(text) is not None


def is_secret(value: Any) -> bool:
    kind = type(value)
    return is_url_with_password(value) if kind is str else kind not in _ORDINARY and is_secret_type(kind)


def masked(value: Any) -> str:
    """Returns the form of a secret that is safe to store or show."""
    return mask_urls(value) if isinstance(value, str) else MASK


def mask_urls(text: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{MASK}", text) if "://" in text else text


def without(text: str, secrets: Iterable[str]) -> str:
    """Masks each secret as it is, and as `repr`, JSON, a URL, HTML, SQL or a shell would escape it."""
    has_escapes = _ESCAPED.search(text)
    for secret in sorted(secrets, key=len, reverse=True):
        # Escaping leaves letters and digits alone, so few texts need the pattern.
        if has_escapes and not _PLAIN.fullmatch(secret) and all(word[0] in text for word in _PLAIN.finditer(secret)):
            text = re.sub(_spellings(secret), MASK, text)
        text = text.replace(secret, MASK)
    return text


def _spellings(secret: str) -> str:
    """Returns a pattern that matches the secret however it is escaped.

    Each run of backslashes is matched by a single quantifier, so that a near miss cannot cause long backtracking.
    """
    pattern = ""
    for backslashes, character in _PIECE.findall(secret):
        is_plain = not character or _PLAIN.match(character)
        if backslashes or not is_plain:
            pattern += f"{_BACKSLASH}{{{len(backslashes)},{(len(backslashes) + 1) * _MOST_BACKSLASHES}}}"
        pattern += character if is_plain else f"(?:(?i:{'|'.join(_escapes(character))})|{re.escape(character)})"
    return pattern


def _escapes(character: str) -> list[str]:
    """Returns a pattern for each way to escape the character, without the leading backslash."""
    code, then = ord(character), f"{_BACKSLASH}+"
    utf8 = character.encode("utf-8", "surrogatepass").hex(" ").split()
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        then.join(f"x{byte}" for byte in utf8),
        then.join(f"u{unit}" for unit in utf16),
        "".join(f"%(?:25)*{byte}" for byte in utf8),
        f"x{code:02x}",
        f"u{code:08x}",
        f"&#(?:0*{code}|x0*{code:x});",
        _SHORT_FORMS.get(character),
    ]
    return list(dict.fromkeys(filter(None, forms)))


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, Secret):
        yield value.reveal()
    elif is_secret_type(type(value)):
        yield from _texts(value.get_secret_value())
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, str):
        found = _URL_PASSWORD.search(value) if is_url_with_password(value) else None
        yield (text := found[0].removeprefix(found[1]) if found else value)
        if found and "%" in text:
            yield unquote(text)
        if value.startswith(("Bearer ", "Basic ")):
            yield value.partition(" ")[2]
    elif depth < 2 and isinstance(value, dict | list | tuple) and len(value) <= _REMEMBERED:  # headers, or a login
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item, depth + 1)


class Scrubber:
    """Masks passwords in URLs, every Secret that still exists, and the credentials most recently passed to calls."""

    def __init__(self) -> None:
        self._known: dict[str, None] = {}
        self._lock = threading.Lock()

    def remember(self, value: Any) -> None:
        self.remember_texts(_texts(value))

    def remember_texts(self, texts: Iterable[str]) -> None:
        with self._lock:
            for text in texts:
                if SHORTEST <= len(text) <= 8192:
                    self._known.pop(text, None)
                    self._known[text] = None
            while len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]

    def text(self, text: str) -> str:
        if len(text) >= SHORTEST and (self._known or _LIVING):
            has_escapes = _ESCAPED.search(text)
            found = [secret for secret in self._known.copy() if has_escapes or secret in text]
            if _LIVING:
                living = [alive.reveal() for reference in _LIVING.valuerefs() if (alive := reference())]
                found += [secret for secret in living if len(secret) >= SHORTEST]
            text = without(text, found) if found else text
        return mask_urls(text)

    def tree(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.tree(item) for item in tree]
        if type(tree) is not dict:
            return self.text(tree) if type(tree) is str else tree
        if tree.get("$") in ("bytes", "bytearray"):
            return tree | {"v": self._bytes(tree["v"])}
        if tree.get("$") == "numpy":
            return tree | {"v": self.tree(tree["v"])}
        if "$" in tree:  # text directly under a tag is structured or names a class, so it must stay intact
            return {key: item if type(item) is str else self.tree(item) for key, item in tree.items()}
        return {key: self.tree(item) for key, item in tree.items()}

    def _bytes(self, encoded: str) -> str:
        text = self.text(base64.b64decode(encoded).decode("utf-8", "surrogateescape"))
        return base64.b64encode(text.encode("utf-8", "surrogateescape")).decode()
