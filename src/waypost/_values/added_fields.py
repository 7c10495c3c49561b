"""The shapes that objects may have had before fields with defaults were added to their classes.

A digest does not tell which fields it covers, so the likely shapes are tried in turn. Leaving out a field that has its
default loses nothing: an object that was stored without the field is read with that default.

A default's factory may count, or read a clock, so it is called only once a record is known to lack its field.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from waypost._values import display
from waypost._values.blobs import MAX_BYTES
from waypost._values.catalog import Catalog
from waypost._values.decoding import defaults_of, made_by_factories
from waypost._values.encoding import Encoder, Fields, Purpose, Select, snapshot

T = TypeVar("T")

Shape: TypeAlias = frozenset[tuple[type, str]]
"""The fields to leave out, each with its class."""

_MOST_SHAPES, _FEWEST_SHAPES = 512, 16
_SEARCH_BYTES = 2**18


class Defaults:
    """Finds the fields that may have their defaults, anywhere in a call's arguments."""

    def __init__(self, arguments: Mapping[str, Any], catalog: Catalog) -> None:
        self._catalog = catalog
        self._defaults: dict[tuple[type, str], bytes | None] = {}
        self._made_by_factories = functools.cache(made_by_factories)
        self._found: dict[tuple[type, str], list[Any]] = {}
        encoder = Encoder(catalog, Purpose.DIGEST)
        encoder.select = self._note
        for name, value in arguments.items():
            encoder.whole(value, name)
        self._size_bytes = MAX_BYTES - encoder.room_bytes + 1

    def __bool__(self) -> bool:
        return bool(self._found)

    def _is_default(self, cls: type, name: str, value: Any) -> bool:
        if (cls, name) not in self._defaults:
            self._defaults[cls, name] = None
            with contextlib.suppress(Exception):  # a factory may need the other fields
                if make := defaults_of(cls).get(name):
                    self._defaults[cls, name] = snapshot(make(), self._catalog)
        default = self._defaults[cls, name]
        return default is not None and default == snapshot(value, self._catalog)

    def _may_be_default(self, cls: type, name: str, value: Any) -> bool:
        return name in self._made_by_factories(cls) or self._is_default(cls, name, value)

    def _note(self, cls: type, fields: Fields) -> Fields:
        for name, value in fields:
            if self._may_be_default(cls, name, value):
                self._found.setdefault((cls, name), []).append(value)
        return fields

    def _without(self, shape: Shape, cls: type, fields: Fields) -> Fields:
        return [(name, v) for name, v in fields if not ((cls, name) in shape and self._may_be_default(cls, name, v))]

    def search(self, look_up: Callable[[Select], T], shapes: Iterable[Shape] | None = None) -> tuple[Shape, T] | None:
        """The first shape that leaves out only defaults and for which `look_up` finds something, and what it finds."""
        for shape in self.shapes() if shapes is None else shapes:
            found = look_up(functools.partial(self._without, shape))
            if found and all(self._is_default(*field, v) for field in shape for v in self._found.get(field, ())):
                return shape, found
        return None

    def trim(self, value: Any, now: Any, before: Any) -> Any:
        def without(is_left_out: Callable[[type, str, Any], bool]) -> Any:
            encoder = Encoder(self._catalog, Purpose.COMPARISON)
            encoder.select = lambda cls, fields: [(name, v) for name, v in fields if not is_left_out(cls, name, v)]
            return _trimmed(now, display.plain(encoder.whole(value, "value")), before)

        return now if without(self._may_be_default) == now else without(self._is_default)

    def shapes(self, misses: int = 0) -> Iterator[Shape]:
        """The likeliest first. There are fewer for large arguments, and after searches that found nothing."""
        found = list(self._found)[::-1]
        by_class = [[field for field in found if field[0] is cls] for cls in dict.fromkeys(cls for cls, _ in found)]
        longest = max(map(len, by_class), default=0)
        lasts = (fields[:count] for count in range(1, longest + 1) for fields in by_class if count <= len(fields))
        subsets = (each for count in range(1, len(found) + 1) for each in itertools.combinations(found, count))
        most = max(min(_SEARCH_BYTES // self._size_bytes, _MOST_SHAPES) >> misses, _FEWEST_SHAPES)
        return map(frozenset, itertools.islice(itertools.chain(lasts, [found] * bool(found), subsets), most))


def as_before(value: Any, now: Any, before: Any, catalog: Catalog) -> Any:
    """`now`, which is `value` as plain JSON, without the fields that `before` lacks and that have their defaults."""
    return now if now == before else Defaults({"value": value}, catalog).trim(value, now, before)


def _trimmed(now: Any, bare: Any, before: Any) -> Any:
    if all(type(each) is dict for each in (now, bare, before)):
        kept = (name for name in now if name in bare or name in before)
        return {name: _trimmed(now[name], bare.get(name), before.get(name)) for name in kept}
    if all(type(each) is list and len(each) == len(now) for each in (now, bare, before)):
        return list(map(_trimmed, now, bare, before))
    return now
