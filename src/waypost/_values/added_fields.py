"""The shapes that objects may have had before fields with defaults were added to their classes.

A digest does not tell which fields it covers, so the likely shapes are tried in turn. Leaving out a field that has its
default loses nothing: an object that was stored without the field is read with that default.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from waypost._values.blobs import MAX_BYTES, serialise
from waypost._values.catalog import Catalog
from waypost._values.decoding import defaults_of
from waypost._values.encoding import Encoder, Fields, Purpose, to_tree

Shape: TypeAlias = frozenset[tuple[type, str]]
"""The fields to leave out, each with its class."""

_MOST_SHAPES, _FEWEST_SHAPES = 512, 16
_SEARCH_BYTES = 2**18


class Defaults:
    """Finds the fields that have their defaults, anywhere in a call's arguments."""

    def __init__(self, arguments: Mapping[str, Any], catalog: Catalog) -> None:
        self._catalog = catalog
        self._texts: dict[type, dict[str, bytes | None]] = {}
        self._found: dict[tuple[type, str], None] = {}
        encoder = Encoder(catalog, Purpose.DIGEST)
        encoder.select = self._note
        for name, value in arguments.items():
            encoder.whole(value, name)
        self._size_bytes = MAX_BYTES - encoder.room_bytes + 1

    def __bool__(self) -> bool:
        return bool(self._found)

    def _text(self, make: Callable[[], Any]) -> bytes | None:
        try:
            return serialise(to_tree(make(), self._catalog, "field", Purpose.COMPARISON))
        except Exception:  # a default's factory may need the other fields, or make what cannot be stored
            return None

    def _is_default(self, cls: type, name: str, value: Any) -> bool:
        if cls not in self._texts:
            self._texts[cls] = {field: self._text(make) for field, make in defaults_of(cls).items() if make}
        default = self._texts[cls].get(name)
        return default is not None and default == self._text(lambda: value)

    def _note(self, cls: type, fields: Fields) -> Fields:
        self._found |= {(cls, name): None for name, value in fields if self._is_default(cls, name, value)}
        return fields

    def without(self, shape: Shape) -> Callable[[type, Fields], Fields]:
        """An `Encoder.select` that leaves out the fields of `shape` wherever they have their defaults."""
        return lambda cls, fields: [
            (name, value) for name, value in fields if not ((cls, name) in shape and self._is_default(cls, name, value))
        ]

    def shapes(self, misses: int = 0) -> Iterator[Shape]:
        """The likeliest first. There are fewer for large arguments, and after searches that found nothing."""
        found = list(self._found)[::-1]
        by_class = [[field for field in found if field[0] is cls] for cls in dict.fromkeys(cls for cls, _ in found)]
        longest = max(map(len, by_class), default=0)
        lasts = (fields[:count] for count in range(1, longest + 1) for fields in by_class if count <= len(fields))
        subsets = (each for count in range(1, len(found) + 1) for each in itertools.combinations(found, count))
        most = max(min(_SEARCH_BYTES // self._size_bytes, _MOST_SHAPES) >> misses, _FEWEST_SHAPES)
        return map(frozenset, itertools.islice(itertools.chain(lasts, [found] * bool(found), subsets), most))
