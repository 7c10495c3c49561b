"""Finds and masks undeclared credentials by their names, such as `api_key=` or `{"Authorization": ...}`.

Unlike a `Secret`, such a credential is part of a call's digest, so that calls for two tenants are different calls. A
digest that covers one is salted with the store's id, so it reveals nothing about the same password in another store.

The set of names is therefore part of the stored format. If one version salted a call's digest and the next did not,
replay would diverge.
"""

import base64
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from hashlib import blake2b
from typing import Any

from waypost._values.blobs import Tree
from waypost._values.secrets import MASK

WITHHELD = "withheld"
"""The tag of a recorded argument from which the credentials were left out."""


class _Absent:
    def __repr__(self) -> str:
        return "<a credential, not stored>"


ABSENT = _Absent()
"""Replaces a withheld argument that no live call supplies. If it were omitted, its default would silently apply."""

_TOKENS = (
    "access|refresh|auth|oauth|authorization|bearer|api|session|security|secret|private|personal|identity|admin|app|"
    "bot|service|csrf|xsrf|jwt|github|gitlab|slack|discord|telegram|vault|npm|pypi|huggingface"
)
_KEYS = "api|access|secret|private|signing|encryption|master|account|subscription|license|auth|ssh|servicerole"
_NAME = re.compile(
    rf".*(?:password|passwd|passphrase|secret|credential|(?:{_TOKENS})token|(?:{_KEYS})key)s?"
    r"|(?:x|http|proxy)?(?:authorization|auth)|basicauth|auth(?:orization)?header|(?:set|session)?cookies?"
    r"|(?:x|id|gh|hf)token|(?:db|smtp|mysql)(?:pwd|pass)|bearer|jwt"
)
_VAGUE = frozenset({"token", "pwd"})
_NOT_A_TOKEN = re.compile(r".{0,5}|/.*|0x[0-9a-fA-F]{40}", re.DOTALL)  # a currency, a directory, a contract's address
_STEMS = ("pass", "pwd", "key", "secret", "token", "auth", "credential", "cookie", "bearer", "jwt")
_STEM = re.compile("|".join(_STEMS))
_SEPARATORS = re.compile(r"[\W_]+")
_LONGEST_NAME = 80
_MOST_ORDINARY = 4096
_MAPPINGS = ("dict", "ordereddict", "counter", "defaultdict")
_LABELS = ("name", "key", "Name", "Key")
_VALUES = ("value", "Value")

_WORD = rf"[A-Za-z_][\w-]{{0,{_LONGEST_NAME}}}"
# These three are compiled when a text first needs them, to keep `import waypost` quick.
_INTRODUCED = rf"""(?x)(?<![\w-])(?:
        ({_WORD})(?: =(?!=) | :\ (?=(?:Bearer|Basic)\ ) )
      | ["']({_WORD})["'](?: \s?[:=]\s? | ,\ "value":\ | \]\ was\ )
      | (?<=[\[(])["']({_WORD})["'],\ (?=b?["'])
    ) | \.({_WORD})\ was\ """
_STRING = r"""(?:"(?:[^"\\…]|\\.)*["…]?|'(?:[^'\\…]|\\.)*['…]?)"""
_PIECE = rf"(?s){_STRING}|."
_VALUE = rf"""b?{_STRING}|(?:(?:Bearer|Basic) )?[^\s,;&"'()\[\]{{}}]*"""
_NOTHING = frozenset({"", "None", "null", "True", "true", "False", "false", "absent", "(not passed)"})
_NOW = " and is now "

ordinary: set[str] = set()
"""A cache of short, plain keys that are known not to name a credential. Most dicts have only such keys."""


@functools.lru_cache(maxsize=_MOST_ORDINARY)
def _compact(name: str) -> str:
    """Returns the name in lower case and without separators, or "" if it does not name a credential."""
    compact = _SEPARATORS.sub("", name.lower())
    return compact if compact in _VAGUE or _NAME.fullmatch(compact) else ""


def is_name(name: object) -> bool:
    if isinstance(name, bytes):
        name = name[: _LONGEST_NAME + 1].decode("latin-1")
    return isinstance(name, str) and len(name) <= _LONGEST_NAME and bool(_STEM.search(name.lower()) and _compact(name))


def is_telling(key: object, owner: object = None) -> bool:
    """Returns whether a dict or object with this key may hold a credential. If not, the key is added to `ordinary`."""
    if type(key) is str and key in _VALUES:  # as in {"name": "Authorization", "value": ...}
        fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
        if fields is None:
            return owner is not None
        return any(is_name(fields[label]) for label in _LABELS if label in fields)
    if is_name(key):
        return True
    if type(key) is str and len(key) <= _LONGEST_NAME and _is_plain(key):
        if len(ordinary) >= _MOST_ORDINARY:
            ordinary.clear()
        ordinary.add(key)
    return False


def are_ordinary(keys: Collection[Any]) -> bool:
    """Returns whether all these keys would qualify for `ordinary`, checking them in one pass."""
    if set(map(type, keys)) != {str} or max(map(len, keys)) > _LONGEST_NAME or any(key in keys for key in _VALUES):
        return False
    joined = " ".join(keys)
    return _is_plain(joined) and not _has_stem(joined)


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and "@" not in text


def _has_stem(text: str) -> bool:
    lowered = text.lower()
    return any(stem in lowered for stem in _STEMS)


def _tag(tree: Tree) -> Any:
    return tree.get("$") if type(tree) is dict else None


def _text(tree: Tree) -> str | None:
    """Returns the text of a string, of bytes or of an enum member, and None for anything else."""
    if (tag := _tag(tree)) in ("bytes", "bytearray"):
        return base64.b64decode(tree["v"]).decode(errors="replace")
    text = tree["v"] if tag in ("enum", "numpy") else tree
    return text if type(text) is str else None


def _is_one(name: str | None, tree: Tree) -> bool:
    """Returns whether a value with this name is a credential."""
    if not is_name(name) or tree is None or type(tree) is bool or tree in ("", MASK, [], {}):
        return False
    if _compact(name) in _VAGUE:
        return (text := _text(tree)) is not None and not _NOT_A_TOKEN.fullmatch(text)
    return _tag(tree) not in ("secret", WITHHELD)


class _Masking:
    """One pass that masks credentials, in a tree if `tagged` and otherwise in plain JSON, where "$" is not special."""

    def __init__(self, found: list[Tree], *, tagged: bool) -> None:
        self._found = found
        self._tagged = tagged

    def named(self, name: str | None, tree: Tree) -> Tree:
        if self._tagged and _tag(tree) == "json":
            return tree | {"v": self._json(name, tree["v"])}
        if _is_one(name, tree if self._tagged or _tag(tree) is None else [tree]):
            self._found.append(tree)
            return MASK
        if type(tree) is str:
            return self._json(None, tree) if tree.startswith(("{", "[")) else tree
        if type(tree) is list:
            label = self._label(tree[0]) if len(tree) == 2 else None
            return [self.named(label if index else None, item) for index, item in enumerate(tree)]
        if type(tree) is not dict:
            return tree
        return self._tagged_value(tree) if self._tagged and "$" in tree else self._fields(tree)

    def _label(self, tree: Tree) -> str | None:
        return _text(tree) if self._tagged or type(tree) is str else None

    def _fields(self, fields: dict[str, Tree]) -> dict[str, Tree]:
        label = next((self._label(fields[key]) for key in _LABELS if key in fields), None)
        return {key: self.named(label if key in _VALUES else key, item) for key, item in fields.items()}

    def _tagged_value(self, tree: dict[str, Tree]) -> Tree:
        tag, body = tree["$"], tree["v"]
        if tag == "object":
            return tree | {part: self._fields(tree[part]) for part in ("v", "others", "private") if part in tree}
        if tag in _MAPPINGS:
            return tree | {"v": [part for at in range(0, len(body), 2) for part in self.named(None, body[at : at + 2])]}
        if tag in ("tuple", "deque", "custom", "numpy", WITHHELD):
            return tree | {"v": self.named(None, body)}
        return tree | {"v": [self.named(None, item) for item in body]} if tag in ("set", "frozenset") else tree

    def _json(self, name: str | None, text: str) -> str:
        if not (is_name(name) or _has_stem(text)):
            return text
        count = len(self._found)
        try:
            hidden = _Masking(self._found, tagged=False).named(name, json.loads(text))
        except (ValueError, RecursionError):
            return text
        return json.dumps(hidden, ensure_ascii=False) if len(self._found) > count else text


def split(tree: Tree, name: str | None = None) -> tuple[Tree, list[Tree]]:
    """Returns the tree with its credentials masked, and those credentials. `name` is the name of the whole value."""
    found: list[Tree] = []
    return _Masking(found, tagged=True).named(name, tree), found


def masked(tree: Tree, name: str | None = None) -> Tree:
    return split(tree, name)[0]


def masked_json(value: Any) -> Any:
    return _Masking([], tagged=False).named(None, value)


def texts(found: Iterable[Tree]) -> Iterator[str]:
    """Yields the strings that would reveal, in a message, the credentials that `split` found."""
    for tree in found:
        tag = _tag(tree)
        if (text := _text(tree)) is not None:
            yield text
            if (header := re.fullmatch(r"(?i:bearer|basic|token) +(\S+)", text)) is not None:
                yield header[1]
        elif type(tree) is list or tag in ("tuple", "custom", "numpy"):
            yield from texts(tree if type(tree) is list else [tree["v"]])
        elif type(tree) is dict and type(fields := tree["v"] if tag == "object" else tree) is dict:
            # Only long values count, because these also hold ordinary words, such as {"type": "string"} in a schema.
            yield from (text for text in fields.values() if type(text) is str and re.fullmatch(r"\S{16,}", text))
            yield from texts(split(tree)[1] if tag in (None, "object") else ())


def in_arguments(trees: dict[str, Tree]) -> Iterator[str]:
    return texts(each for name, tree in trees.items() for each in split(tree, name)[1])


def not_stored(name: str) -> str:
    return f"the credential in {name} was not stored, as nothing asked for it when the effect was sent"


def salted(digest: str, salt: str) -> str:
    """Salts a digest. With no salt, as in a run of stored format 1, the digest is unchanged."""
    return blake2b(f"{salt} {digest}".encode(), digest_size=16).hexdigest() if salt else digest


def same(digest: str, other: str, salt: str) -> bool:
    """Returns whether calls in two runs have equal arguments, even if only one run's format salts its digests."""
    return digest in (other, salted(other, salt)) or other == salted(digest, salt)


def _end_of_value(text: str, start: int) -> int:
    """Returns where the value at `start` ends. A preview may be cut off anywhere by an ellipsis."""
    end, depth = (found.end() if (found := re.compile(_VALUE).match(text, start)) else start), 0
    if not text.startswith(("(", "[", "{"), end):
        return end
    for piece in re.compile(_PIECE).finditer(text, end):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if not depth or piece[0].endswith("…"):
            return piece.end()
    return len(text)


def _in_text(text: str) -> Iterator[tuple[int, int]]:
    end = 0
    for found in re.finditer(_INTRODUCED, text) if _has_stem(text) else ():
        if found.start() >= end and is_name(name := found[found.lastindex or 0]):
            start = found.end()
            while True:
                end = _end_of_value(text, start)
                if (bare := text[start:end].strip("\"'")) not in _NOTHING and _is_one(name, bare):
                    yield start, end
                if not text.startswith(_NOW, end):
                    break
                start = end + len(_NOW)


def masked_text(text: str) -> str:
    """Masks whatever follows a credential's name, as in `password="..."`, in a message or a stored preview."""
    parts, at = [], 0
    for start, end in _in_text(text):
        parts += [text[at:start], f'"{MASK}"' if text[start] in "\"'" else MASK]
        at = end
    return "".join([*parts, text[at:]])


def masked_preview(name: str, preview: str) -> str:
    """Masks a preview that was stored with its credentials, as previews were in stored format 1."""
    bare = preview.strip('"')
    return f'"{MASK}"' if bare not in _NOTHING and _is_one(name, bare) else masked_text(preview)


def in_preview(name: str, preview: str) -> Iterator[str]:
    """Yields the strings that `masked_preview` hides, in the form that `texts` gives."""
    text = f"{name}={preview}"
    return texts(_unquoted(text[start:end]) for start, end in _in_text(text))


def _unquoted(preview: str) -> str:
    try:
        return str(json.loads(preview.replace("…", '"'))) if preview.startswith('"') else preview.strip('"…')
    except ValueError:
        return preview.strip('"…')
