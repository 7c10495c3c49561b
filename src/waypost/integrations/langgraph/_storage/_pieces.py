"""Stores a thread's values cut into pieces, so that what two values have in common is stored once.

The parts of a value always join up to exactly the bytes that were cut. So this module need not know what a message is,
or notice that one was edited: different bytes are simply a different piece. A value is stored as a recipe, which lists
its parts.

Each item of a list is a piece, each row of eight items is a piece, each row of eight such rows is another, and so on. A
list that has grown by one item therefore reuses all the pieces that it had before.

Code that adds or removes pieces must hold the thread's lock, and must ask the store, not a cache, which pieces exist.
"""

import binascii
import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from waypost._errors import StoreError
from waypost._store.interface import Columns, Transaction

_SMALL_BYTES = 128
"""Fewer bytes than this are kept inside the recipe, and get no row."""
_WHOLE_BYTES = 4096
"""An object below this size, such as most messages, is not cut any further."""
_FAN = 8
_FEW_FIELDS = 32
_MOST_DEPTH = 24

_ARRAY_HEADS = dict.fromkeys(range(0x90, 0xA0), 1) | {0xDC: 3, 0xDD: 5}
_MAP_HEADS = dict.fromkeys(range(0x80, 0x90), 1) | {0xDE: 3, 0xDF: 5}
_EXTENSION_HEADS = {0xC8: 4, 0xC9: 6}
"""The length of a MessagePack header, by its first byte."""

_BATCHES = (1, 4, 16, 64, 256)
_RECENT_BYTES = 32 * 2**20
_WORTH_KEEPING_BYTES = 4096

ROW = Columns("waypost_graph_pieces", "thread digest recipe value")
_DIGEST = Columns("waypost_graph_pieces", "digest")
_RECIPE = Columns("waypost_graph_pieces", "digest recipe")
_CONTENT = Columns("waypost_graph_pieces", "digest recipe value")
_RECIPES_IN_USE = Columns("waypost_graph_checkpoints", "recipe"), Columns("waypost_graph_writes", "recipe")
_WITH_DIGESTS = "FROM waypost_graph_pieces WHERE thread = ? AND digest IN"

_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class Piece:
    """Bytes that are stored once in a thread, under their digest."""

    __slots__ = ("_depth", "_row", "data", "digest")

    def __init__(self, data: bytes, depth: int = _MOST_DEPTH, row: Sequence[msgspec.Raw] = ()) -> None:
        self.data = data
        self.digest = binascii.b2a_base64(sha256(data).digest()[:18], newline=False).decode()
        self._depth = depth
        self._row = row

    def parts(self) -> "list[Part] | None":
        """The parts of this piece, or None if it contains no other piece.

        It is called only for a piece that is not stored.
        """
        if self._row:
            parts = _in_rows(self._row, self._depth, len(self._row) // _FAN)
        elif len(self.data) >= _WHOLE_BYTES:
            parts = _split(self.data, self._depth)
        else:
            return None
        return parts if any(isinstance(part, Piece) for part in parts) else None


Part = bytes | Piece


def cut(data: bytes, depth: int = 0) -> list[Part]:
    if len(data) < _SMALL_BYTES:
        return [data]
    if data[0] in _EXTENSION_HEADS and len(data) < _WHOLE_BYTES:
        return [Piece(data)]
    return _split(data, depth) or [Piece(data)]


def _split(data: bytes, depth: int) -> list[Part]:
    """Cuts a MessagePack array, map or extension into parts. Returns an empty list for any other value."""
    first, depth = data[0], depth + 1
    if depth > _MOST_DEPTH:
        return []
    try:
        if head := _ARRAY_HEADS.get(first):
            return [data[:head], *_in_rows(_items(data), depth)]
        if head := _MAP_HEADS.get(first):
            count = int.from_bytes(data[1:head]) if head > 1 else first & 0x0F
            items = _items(b"".join((b"\xdd", (2 * count).to_bytes(4), memoryview(data)[head:])))
            if count > _FEW_FIELDS:
                return [data[:head], *_in_rows(items, depth)]
            return [data[:head], *(part for item in items for part in cut(bytes(item), depth))]
    except (msgspec.DecodeError, OverflowError, RecursionError):  # the user's bytes only began like MessagePack
        return []
    if head := _EXTENSION_HEADS.get(first):
        return [data[:head], *cut(data[head:], depth)]
    return []


def _in_rows(items: Sequence[msgspec.Raw], depth: int, width: int = _FAN**8) -> list[Part]:
    """Groups items into rows whose lengths are powers of `_FAN`, longest first, with at most `width` items in each."""
    parts: list[Part] = []
    start = 0
    while start < len(items):
        while start + width > len(items):
            width //= _FAN
        row = items[start : start + width]
        data = b"".join(row)
        parts.append(data if len(data) < _SMALL_BYTES else Piece(data, depth, row if width > 1 else ()))
        start += width
    return parts


def recipe_of(parts: Iterable[Part]) -> bytes:
    """Encodes parts as a list in which bytes are literal content, and a string is the digest of a piece."""
    recipe: list[bytearray | str] = []
    for part in parts:
        if isinstance(part, Piece):
            recipe.append(part.digest)
        elif recipe and isinstance(last := recipe[-1], bytearray):
            last += part
        else:
            recipe.append(bytearray(part))
    return msgspec.msgpack.encode(recipe)


read_recipe = msgspec.msgpack.Decoder(list).decode


class Recent:
    """A cache of large pieces that were read recently. A digest always means the same bytes, so none goes stale.

    It takes no lock, because a fork could copy one while it is held. A race can only make it drop a piece early.
    """

    def __init__(self) -> None:
        self._pieces: OrderedDict[str, bytes] = OrderedDict()

    def among(self, digests: Iterable[str]) -> dict[str, bytes]:
        return {digest: data for digest in digests if (data := self._pieces.get(digest))} if self._pieces else {}

    def keep(self, pieces: dict[str, bytes]) -> None:
        if large := {digest: data for digest, data in pieces.items() if len(data) >= _WORTH_KEEPING_BYTES}:
            for digest in large:
                self._pieces.pop(digest, None)
            self._pieces.update(large)
            excess = sum(map(len, list(self._pieces.values()))) - _RECENT_BYTES
            with contextlib.suppress(KeyError):
                while excess > 0:
                    excess -= len(self._pieces.popitem(last=False)[1])


def select_in(tx: Transaction, columns: Columns, rest: str, before: Sequence[str], keys: Collection[str]) -> list[Any]:
    """Runs a query that ends in `IN`. `before` are the parameters that come before the list of keys."""
    results = [tx.select(columns, f"{rest} {marks}", [*before, *batch]) for marks, batch in _batches(keys)]
    return [row for result in results for row in result.fetchall()]


def delete_in(tx: Transaction, rest: str, before: Sequence[str], keys: Collection[str]) -> None:
    """Deletes the rows that `select_in` would find."""
    for marks, batch in _batches(keys):
        tx.execute(f"DELETE {rest} {marks}", [*before, *batch])


def _batches(keys: Collection[str]) -> Iterator[tuple[str, list[str | None]]]:
    """Yields placeholders and their values. Lists are padded to a few lengths, so that few statements are prepared."""
    listed = list(keys)
    for start in range(0, len(listed), _BATCHES[-1]):
        batch = listed[start : start + _BATCHES[-1]]
        size = next(size for size in _BATCHES if size >= len(batch))
        yield f"({', '.join('?' * size)})", [*batch, *[None] * (size - len(batch))]


def add(tx: Transaction, thread: str, parts: Iterable[Part]) -> None:
    while wanted := {part.digest: part for part in parts if isinstance(part, Piece)}:
        for (digest,) in select_in(tx, _DIGEST, _WITH_DIGESTS, [thread], wanted):
            del wanted[digest]
        parts = []
        for digest, piece in wanted.items():
            inner = piece.parts()
            row = (thread, digest, recipe_of(inner), None) if inner else (thread, digest, None, piece.data)
            tx.insert(ROW, row)
            parts += inner or ()


def _digests(recipes: Iterable[list[Any]]) -> set[str]:
    return {part for recipe in recipes for part in recipe if type(part) is str}


def join(tx: Transaction, thread: str, recipes: Iterable[bytes], recent: Recent) -> list[bytes]:
    """The bytes that each recipe stands for."""
    tops = level = [read_recipe(recipe) for recipe in recipes]
    found: dict[str, Any] = {}
    while wanted := _digests(level).difference(found):
        level = []
        found |= (known := recent.among(wanted))
        for digest, recipe, value in select_in(tx, _CONTENT, _WITH_DIGESTS, [thread], wanted.difference(known)):
            if recipe is not None:
                level.append(value := read_recipe(recipe))
            found[digest] = value
        if lost := wanted.difference(found):
            name = thread.partition("\n")[2]
            raise StoreError(f"The LangGraph thread {name} is damaged: its piece {min(lost)} is not in the store.")

    def spell(recipe: list[Any], chunks: list[bytes]) -> list[bytes]:
        for part in recipe:
            chunk = found[part] if type(part) is str else part
            if type(chunk) is list:
                spell(chunk, chunks)
            else:
                chunks.append(chunk)
        return chunks

    whole = {digest: b"".join(spell([digest], [])) for digest in _digests(tops)}
    recent.keep(whole)
    found |= whole
    return [b"".join(spell(recipe, [])) for recipe in tops]


def sweep(tx: Transaction, thread: str) -> None:
    """Removes the thread's pieces that no checkpoint or write needs."""
    unused = dict(tx.select(_RECIPE, "FROM waypost_graph_pieces WHERE thread = ?", (thread,)).fetchall())
    recipes = [
        recipe
        for columns in _RECIPES_IN_USE
        for (recipe,) in tx.select(columns, f"FROM {columns.table} WHERE thread = ?", (thread,))
    ]
    while recipes:
        recipes = [inner for digest in _digests(map(read_recipe, recipes)) if (inner := unused.pop(digest, None))]
    delete_in(tx, _WITH_DIGESTS, [thread], unused)
