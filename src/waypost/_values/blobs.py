"""Trees as stored bytes, and the limits on them."""

import json
import zlib
from typing import Any, TypeAlias

from waypost._errors import Undecodable

Tree: TypeAlias = Any

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 200

_PLAIN = b"j1:"
_DEFLATED = b"z1:"
SUPPLIED = _PLAIN + b'{"$":"json"'
"""How the blob of JSON from a person starts. It is never deflated."""
_DEFLATE_FROM_BYTES = 4096

_to_text = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")).encode
_quote = json.encoder.encode_basestring
_from_text = json.JSONDecoder().decode


def serialise(tree: Tree) -> bytes:
    if type(tree) is int:
        return b"%d" % tree
    # Escapes would not do for lone surrogates: JSON readers join two of them into one character.
    return _to_text(tree).encode("utf-8", "surrogatepass")


def wrap(text: bytes) -> bytes:
    if len(text) >= _DEFLATE_FROM_BYTES and not text.startswith(SUPPLIED[3:]):
        deflated = zlib.compress(text, 1)
        if len(deflated) < len(text):
            return _DEFLATED + deflated
    return _PLAIN + text


def pack(tree: Tree) -> bytes:
    return wrap(serialise(tree))


def pack_compared(arguments: dict[str, list[str]]) -> bytes:
    """`pack` for the digests and previews of a call's arguments, which every step stores."""
    parts = [f'{_quote(name)}:["{digest}",{_quote(preview)}]' for name, (digest, preview) in arguments.items()]
    return wrap(f"{{{','.join(parts)}}}".encode("utf-8", "surrogatepass"))


def unpack(blob: bytes) -> Tree:
    header, text = blob[:3], blob[3:]
    try:
        if header == _DEFLATED:
            inflater = zlib.decompressobj()
            text = inflater.decompress(text, 2 * MAX_BYTES)
            if not inflater.eof:
                raise Undecodable("the stored bytes are cut short")
        elif header != _PLAIN:
            raise Undecodable(f"the stored bytes are in an unknown format, {header!r}")
        return _from_text(text.decode("utf-8", "surrogatepass"))
    except (ValueError, zlib.error, RecursionError) as error:
        raise Undecodable(f"the stored bytes are damaged ({error})") from None
