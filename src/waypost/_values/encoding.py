"""Encodes Python values as trees, and refuses those that are too large or cannot be stored."""

import collections
import dataclasses
import enum
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from waypost._errors import Unstorable
from waypost._values import credentials, scalars, secrets
from waypost._values.blobs import MAX_BYTES, MAX_DEPTH, Tree, parse, serialise
from waypost._values.catalog import (
    Catalog,
    Former,
    generic_parts,
    has_known_shape,
    is_attrs,
    is_model,
    is_named_tuple,
    is_stripe_object,
)
from waypost._values.libraries import arrays, models

Fields: TypeAlias = list[tuple[str, Any]]
Select: TypeAlias = Callable[[type, Fields], Fields]

SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", collections.deque: "deque"}
MAPPINGS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "ordereddict",
    collections.Counter: "counter",
    collections.defaultdict: "defaultdict",
}
FACTORIES: dict[str | None, Any] = {None: None} | {kind.__name__: kind for kind in (list, dict, set, int, float, str)}

TOO_LARGE = f"is larger than the limit of {MAX_BYTES // 2**20} MiB; store it elsewhere and pass a reference"
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH}, or contains itself"
_SECRET = "is a secret or a URL with a password, which is never stored; fetch it where it is used"
_PLAIN_INT_BITS = 2000  # 603 digits: Python can be set to refuse decimal text of more than 640
_OF_THE_WHOLE = (TOO_LARGE, _TOO_DEEP)
_ROUGH_BYTES = 2**20
_EXACT_BELOW = MAX_BYTES - _ROUGH_BYTES
_MANY_KEYS = 32  # a dict with more keys probably has ids as keys, which are not worth caching
_TAG_BYTES = len('{"$":"","v":}')


class _Refused(Exception):
    """A part of a value cannot be stored. Each enclosing level adds to `path` as the exception propagates."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []


class Purpose(enum.Enum):
    """What a tree is for. Only STORE requires the value's classes to be in the catalog."""

    STORE = enum.auto()
    JSON = enum.auto()
    COMPARISON = enum.auto()
    """Equal values give equal trees."""
    DIGEST = enum.auto()
    """Like COMPARISON, except that an object that was migrated when it was read keeps its stored form."""


def to_tree(value: Any, catalog: Catalog, root: str, purpose: Purpose = Purpose.STORE) -> Tree:
    """Returns the tree of `value`. Errors call the value `root`."""
    return value if is_own_tree(value) else Encoder(catalog, purpose).whole(value, root)


def snapshot(value: Any, catalog: Catalog) -> bytes | None:
    """Returns a text that is the same for equal values, or None if the value cannot be stored."""
    try:
        return serialise(to_tree(value, catalog, "value", Purpose.COMPARISON))
    except Unstorable:
        return None


def is_own_tree(value: Any) -> bool:
    """Returns whether `value` is one of the common simple values that are already a tree, and need no encoder."""
    if type(value) is str:
        return len(value) < _ROUGH_BYTES and "@" not in value
    return value is None or (type(value) is int and abs(value) < 2**63)


def is_too_large(value: Any, catalog: Catalog) -> bool:
    """Returns whether `value` exceeds the size limit, before other code serialises it. It may hold any types."""
    try:
        _Gauge(catalog, Purpose.COMPARISON).tree(value, 0)
    except _Refused as refused:
        return refused.problem == TOO_LARGE
    except Exception:  # from the `__str__` of some part, or from nesting
        return False
    return False


def _text_bytes(text: str) -> int:
    """Returns the size of `text` as JSON without its quotes, never copying the whole string."""
    return sum(len(serialise(text[at : at + _ROUGH_BYTES])) - 2 for at in range(0, len(text), _ROUGH_BYTES))


class Encoder:
    """Builds trees, which together share one limit on size.

    The size is counted while encoding, so a huge value is refused before its tree is complete. The count never
    exceeds the real size of the JSON: a container counts the first byte of each part, and the part counts the rest.

    The first MiB is counted roughly, which is fast. After that, text and numbers are measured exactly, and a part
    that occurs again is counted again but not traversed again. So a million references to one list cost one
    traversal.
    """

    __slots__ = (
        "canonical", "catalog", "foreign", "purpose", "reused", "room_bytes", "seen", "select", "sorts", "suspects"
    )  # fmt: skip

    def __init__(self, catalog: Catalog, purpose: Purpose = Purpose.STORE) -> None:
        self.catalog = catalog
        self.purpose = purpose
        self.canonical = purpose is not Purpose.STORE
        self.sorts = self.canonical and purpose is not Purpose.JSON
        self.room_bytes = MAX_BYTES
        self.seen: dict[tuple[int, int], tuple[Tree, int, int, Any]] = {}
        """Each part's tree, size and `foreign` count, by id and depth. The part is kept, so its id is not reused."""
        self.reused = False
        self.select: Select | None = None
        """Picks the fields of each object that are encoded. Without it, all are."""
        self.foreign = 0
        """How many values of NumPy, attrs and Stripe the encoder has seen."""
        self.suspects = False
        """Whether the encoder has seen a name that may be a credential's."""

    def whole(self, value: Any, root: str) -> Tree:
        """Returns the tree of `value`, which errors call `root`. A refused value does not count towards the limit."""
        room_bytes, self.reused = self.room_bytes, False
        try:
            tree = self.tree(value, 0)
            # Patches change a tree in place, so no part may be in it twice.
            return parse(serialise(tree)) if self.reused and not self.canonical else tree
        except RecursionError:
            problem = f"{root} {_TOO_DEEP}"
        except _Refused as refused:
            path = "" if refused.problem in _OF_THE_WHOLE else "".join(reversed(refused.path))
            problem = f"{root}{path} {refused.problem}"
        self.room_bytes = room_bytes
        raise Unstorable(problem)

    def spend(self, size_bytes: int) -> None:
        self.room_bytes -= size_bytes
        if self.room_bytes < 0:
            raise _Refused(TOO_LARGE)

    def tree(self, value: Any, depth: int) -> Tree:
        kind = type(value)
        if kind is str:
            self.room_bytes -= len(value)
            if self.room_bytes < _EXACT_BELOW:
                self.spend(0)
                if not (value.isascii() and value.isprintable()):
                    self.spend(_text_bytes(value) - len(value))
            return self.secret(value)["v"] if "@" in value and secrets.is_url_with_password(value) else value
        if kind is int:
            if (bits := value.bit_length()) <= 16:
                return value
            if bits < _PLAIN_INT_BITS:
                self.spend(bits * 3 // 10 - 1)
                return value
        elif value is None or kind is bool:
            return value
        if kind is float and math.isfinite(value):
            if self.room_bytes < _EXACT_BELOW:
                self.spend(len(repr(value)) - 1)
            return value
        if self.room_bytes >= _EXACT_BELOW:
            return self.compound(value, kind, depth)
        if known := self.seen.get(place := (id(value), depth)):
            self.spend(known[1])
            self.foreign += known[2]
            self.reused = True
            return known[0]
        room_bytes, foreign = self.room_bytes, self.foreign
        tree = self.compound(value, kind, depth)
        self.seen[place] = tree, room_bytes - self.room_bytes, self.foreign - foreign, value
        return tree

    def compound(self, value: Any, kind: type, depth: int) -> Tree:
        if kind in scalars.BY_TYPE and kind not in self.catalog.custom:
            return self.scalar(value)
        if depth >= MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        if kind is list:
            return self.items(value, depth + 1)
        if kind is not dict and secrets.is_secret_type(kind):
            return self.secret(value)
        if kind in self.catalog.custom:
            return self.custom(value, depth + 1)
        if kind in MAPPINGS:
            return self.mapping(value, depth + 1)
        if kind in SEQUENCES:
            return self.sequence(value, depth + 1)
        if has_known_shape(kind):
            self.foreign += not dataclasses.is_dataclass(kind) and (is_attrs(kind) or is_stripe_object(kind))
            return self.instance(value, depth + 1)
        if arrays.is_numpy(kind):
            self.foreign += 1
            return self.array(value, depth + 1)
        return self.unknown(value, depth + 1)

    def unknown(self, value: Any, depth: int) -> Tree:
        name = type(value).__qualname__
        if isinstance(value, types.CoroutineType):
            raise _Refused("is a coroutine: await it, or in a plain `def` call the `_sync` form")
        raise _Refused(f"is of type {name}, which needs app.register({name}, encode=..., decode=...)")

    def secret(self, value: Any) -> Tree:
        if not self.sorts:
            raise _Refused(_SECRET)
        self.spend(_TAG_BYTES)
        return {"$": "secret", "v": secrets.masked(value)}

    def scalar(self, value: Any) -> Tree:
        scalar = scalars.BY_TYPE[type(value)]
        if scalars.least_bytes(value) > self.room_bytes:
            raise _Refused(TOO_LARGE)
        try:
            body = scalar.write(value)
            # A character takes at most three times the room in a repr that it does in JSON.
            self.spend(_TAG_BYTES + len(scalar.tag) + (len(body) if type(body) is str else len(repr(body)) // 3))
            return {"$": scalar.tag, "v": body}
        except ValueError as error:
            raise _Refused(f"is a {type(value).__name__} that cannot be stored: {error}") from None

    def array(self, value: Any, depth: int) -> Tree:
        """Encodes a NumPy array or scalar. Its items are ordinary trees, to be shown and masked without NumPy."""
        if not arrays.is_storable(value.dtype):
            raise _Refused(
                f"has the NumPy dtype {value.dtype}, which cannot be stored; convert it with astype() or tolist()"
            )
        if depth + value.ndim > MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        if value.nbytes > self.room_bytes:
            raise _Refused(TOO_LARGE)
        self.spend(_TAG_BYTES + arrays.least_bytes(value.shape))
        flat = [self.tree(item, depth + value.ndim) for item in arrays.items(value)]
        self.suspects |= value.dtype.kind in "OSU"  # a row may be a header's name and value
        return {"$": "numpy", **arrays.layout(value), "v": arrays.nested(flat, value.shape)}

    def items(self, values: Any, depth: int) -> list[Tree]:
        self.spend(2 * len(values) or 1)
        trees: list[Tree] = []
        try:
            for value in values:
                trees.append(self.tree(value, depth))
        except _Refused as refused:
            refused.path.append(f"[{len(trees)}]")
            raise
        if len(trees) == 2 and isinstance(first := next(iter(values)), str | bytes):
            self.suspects = self.suspects or credentials.is_name(first)  # a pair may be a header's name and value
        return trees

    def sequence(self, values: Any, depth: int) -> Tree:
        self.spend(_TAG_BYTES)
        tree: dict[str, Tree] = {"$": SEQUENCES[type(values)], "v": self.items(values, depth)}
        if self.canonical and isinstance(values, set | frozenset):
            tree["v"].sort(key=serialise)
        if isinstance(values, collections.deque):
            tree["maxlen"] = values.maxlen
        return tree

    def mapping(self, mapping: Mapping[Any, Any], depth: int) -> Tree:
        self.spend(4 * len(mapping) or 1)
        plain = type(mapping) is dict and "$" not in mapping
        pairs = []
        ordinary = mapping if len(mapping) > _MANY_KEYS and credentials.are_ordinary(mapping) else credentials.ordinary
        for key, value in mapping.items():
            try:
                if type(key) is str and key in ordinary:  # such a key is short and plain, so it needs no encoding
                    self.room_bytes -= len(key)
                    pairs.append((key, self.tree(value, depth)))
                    continue
                plain = plain and type(key) is str
                self.suspects |= credentials.is_telling(key, mapping)
                pairs.append((self.tree(key, depth), self.tree(value, depth)))
            except _Refused as refused:
                if refused.problem not in _OF_THE_WHOLE:  # skip the key's repr, as the key itself may be what is huge
                    refused.path.append(f"[{key!r:.60}]")
                raise
        if self.sorts:
            pairs.sort(key=None if plain else serialise)
        if plain:
            return dict(pairs)
        self.spend(_TAG_BYTES)
        tree: dict[str, Tree] = {"$": MAPPINGS[type(mapping)], "v": [part for pair in pairs for part in pair]}
        if isinstance(mapping, collections.defaultdict) and not self.canonical:
            tree["factory"] = getattr(mapping.default_factory, "__name__", None)
            if FACTORIES.get(tree["factory"]) is not mapping.default_factory:
                raise _Refused("is a defaultdict whose factory is not a built-in type; convert it with dict()")
        return tree

    def name(self, cls: type) -> str:
        name = cls.__qualname__ if self.canonical else self.catalog.name_of(cls)
        if name is None:
            raise _Refused(
                f"is of type {cls.__qualname__}, which no annotation of the app names; "
                f"annotate the function or add app.register({cls.__qualname__})"
            )
        self.spend(_TAG_BYTES + len(name))
        return name

    def custom(self, value: Any, depth: int) -> Tree:
        cls = type(value)
        try:
            plain = self.catalog.custom[cls].encode(value)
        except Exception as error:
            raise _Refused(f"is of type {cls.__qualname__}, whose encode= raised {error!r}") from None
        return {"$": "custom", "class": self.name(cls), "v": self.tree(plain, depth)}

    def instance(self, value: Any, depth: int) -> Tree:
        cls = type(value)
        name = self.name(cls)
        if isinstance(value, enum.Enum):
            shown = value.value if type(value.value) in (str, int) else value.name
            member = value.value if isinstance(value, enum.Flag) else value.name
            self.spend(len(serialise([member, shown])))
            found = {"$": "enum", "class": name, "member": member, "v": shown}
            # An SDK's `_missing_` may make up a member for a value that is newer than the SDK.
            is_made_up = not (self.canonical or isinstance(value, enum.Flag) or member in cls.__members__)
            return found | {"made_from": self.tree(value.value, depth)} if is_made_up else found
        if not is_named_tuple(cls) and any(base.__module__ == "builtins" for base in cls.__mro__[:-1]):
            raise _Refused(
                f"is of type {cls.__qualname__}, which extends a built-in type and needs encode= and decode="
            )
        if is_stripe_object(cls):
            data = value.to_dict(recursive=False)
            return {"$": "object", "class": name, "v": self.fields(data, data.items(), depth)}
        names, others = _layout(value)
        if self.purpose is Purpose.DIGEST and (former := self._former(value)):
            name, fields = former.qualname, list(former.fields.items())
        else:
            fields = self.select(cls, _read(value, names)) if self.select else _read(value, names)
        tree: dict[str, Tree] = {"$": "object", "class": name, "v": self.fields(value, fields, depth)}
        if not self.canonical and self.catalog.field_types.checks(cls):
            # A reader converts or refuses only those fields which are known to have had their annotated types.
            tree["loose"] = self.catalog.field_types.misfits(cls, fields)
        if others and (is_model(cls) or not self.canonical):
            tree["others"] = self.fields(value, others.items(), depth)
        if not self.canonical and (migration := self.catalog.migrations.get(cls)) and migration.version > 1:
            tree["version"] = migration.version
        if is_model(cls) and not self.canonical:
            tree["unset"] = [field for field in cls.model_fields if field not in value.model_fields_set]
            if len(names) < len(cls.model_fields):
                tree["deleted"] = [field for field in cls.model_fields if field not in names]
            if generic_parts(cls):
                tree["generic"] = self.catalog.recipe(cls)
            if value.__pydantic_private__:
                tree["private"] = self.fields(value, value.__pydantic_private__.items(), depth)
        return tree

    def _former(self, value: Any) -> Former | None:
        """The stored form of an object that was migrated when it was read, unless it has been changed since."""
        former = self.catalog.formers.of(value)
        if former and all(snapshot(getattr(value, name), self.catalog) == was for name, was in former.new.items()):
            return former
        return None

    def fields(self, owner: Any, fields: Iterable[tuple[str, Any]], depth: int) -> dict[str, Tree]:
        trees = {}
        for name, value in fields:
            self.room_bytes = room_bytes = self.room_bytes - len(name) - 4
            if name not in credentials.ordinary:
                self.spend(0)
                self.suspects |= credentials.is_telling(name, owner)
            foreign, text = self.foreign, None
            try:
                trees[name] = self.tree(value, depth)
                # Stored digests have Pydantic's JSON for such a field, as for a dict that holds a NumPy float.
                if self.foreign != foreign and self.purpose is Purpose.DIGEST:
                    text = models.field_as_json(type(owner), name, value)
            except _Refused as refused:
                final = refused.problem in (*_OF_THE_WHOLE, _SECRET) or not is_model(type(owner))
                if not final and is_too_large(value, self.catalog):
                    raise _Refused(TOO_LARGE) from None
                text = None if final else models.field_as_json(type(owner), name, value)
                if text is None:
                    refused.path.append(f".{name}")
                    raise
            if text is not None:
                self.room_bytes, self.suspects, self.foreign = room_bytes, True, foreign
                self.spend(_TAG_BYTES + len(text))
                if secrets.mask_urls(text) != text:
                    text = self.secret(text)["v"]
                trees[name] = {"$": "json", "v": text}
        return dict(sorted(trees.items())) if self.sorts else trees


def _read(value: Any, names: list[str]) -> list[tuple[str, Any]]:
    try:
        return [(name, getattr(value, name)) for name in names]
    except AttributeError as error:
        raise _Refused(f"is a {type(value).__qualname__} with a field that was never set ({error})") from None


def _layout(value: Any) -> tuple[list[str], dict[str, Any]]:
    """Returns the names of an instance's declared fields, and its other attributes."""
    cls = type(value)
    if is_model(cls):
        held = vars(value)  # LiteLLM deletes the optional fields that a response lacks
        names = [name for name, field in cls.model_fields.items() if name in held or field.is_required()]
        return names, value.__pydantic_extra__ or {}
    if is_named_tuple(cls):
        names = list(cls._fields)
    else:
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
        names = [field.name for field in declared]
    others = {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name not in names
        and not name.startswith(("__", models.CACHED_HASH))
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    return names, others


class _Gauge(Encoder):
    """An encoder that only measures. A part that cannot be stored is measured by its `str`."""

    def unknown(self, value: Any, depth: int) -> Tree:
        if isinstance(value, Mapping):
            return self.mapping(dict(value), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return self.items(value, depth)
        if isinstance(value, BaseException):
            return self.items(value.args, depth)
        self.spend(len(str(value)) // 2)  # its JSON may be shorter than its text
        return None
