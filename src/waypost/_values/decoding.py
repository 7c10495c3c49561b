"""Decodes trees into Python values, migrating objects whose classes have changed."""

import collections
import contextlib
import dataclasses
import enum
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from waypost._errors import Undecodable, Unstorable
from waypost._values import conversion, display, scalars
from waypost._values.blobs import Tree
from waypost._values.catalog import Catalog, Former, is_attrs, is_model, is_named_tuple, is_stripe_object
from waypost._values.encoding import FACTORIES, MAPPINGS, SEQUENCES, Purpose, snapshot, to_tree
from waypost._values.libraries import arrays, models

_SEQUENCES = {tag: kind for kind, tag in SEQUENCES.items()}
_MAPPINGS = {tag: kind for kind, tag in MAPPINGS.items()}


def from_tree(tree: Tree, catalog: Catalog) -> Any:
    try:
        return _value(tree, catalog)
    except Undecodable:
        raise
    except Exception as error:
        raise Undecodable(f"reading it raised {error!r}") from error


def _value(tree: Tree, catalog: Catalog) -> Any:
    kind = type(tree)
    if kind is list:
        return [_value(item, catalog) for item in tree]
    if kind is not dict:
        return tree
    if "$" not in tree:
        return {key: _value(item, catalog) for key, item in tree.items()}
    tag, body = tree["$"], tree["v"]
    if tag in scalars.BY_TAG:
        return scalars.BY_TAG[tag].read(body)
    if tag in _SEQUENCES:
        items = [_value(item, catalog) for item in body]
        return collections.deque(items, tree["maxlen"]) if tag == "deque" else _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        parts = [_value(item, catalog) for item in body]
        pairs = dict(zip(parts[::2], parts[1::2], strict=True))
        return _MAPPINGS[tag](FACTORIES[tree["factory"]], pairs) if tag == "defaultdict" else _MAPPINGS[tag](pairs)
    if tag == "numpy":
        return arrays.build(tree["dtype"], tree.get("shape"), _value(body, catalog))
    if tag == "enum":
        cls = catalog.find(tree["class"])
        is_made_up = "made_from" in tree and issubclass(cls, enum.Enum)
        return cls(_value(tree["made_from"], catalog)) if is_made_up else _member(cls, tree["member"])
    if tag == "custom":
        return _custom(catalog.find(tree["class"]), _value(body, catalog), catalog)
    if tag == "object":
        name = tree["class"]
        is_generic = "generic" in tree or name.endswith("]")
        cls = catalog.find_generic(name, tree.get("generic")) if is_generic else catalog.find(name)
        return _instance(cls, tree, catalog)
    raise Undecodable(f"it holds a value of an unknown form, {tag!r}")


def _member(cls: type, member: str | int) -> Any:
    if issubclass(cls, enum.Flag):
        return cls(member)
    if not issubclass(cls, enum.Enum) or member not in cls.__members__:
        raise Undecodable(f"{cls.__qualname__} has no member {member}")
    return cls[str(member)]


def _custom(cls: type, plain: Any, catalog: Catalog) -> Any:
    if cls not in catalog.custom:
        raise Undecodable(f"it holds one {cls.__qualname__}, which is no longer registered with decode=")
    try:
        value = catalog.custom[cls].decode(plain)
    except Exception as error:
        raise Undecodable(f"the decode= of {cls.__qualname__} raised {error!r}") from error
    if not isinstance(value, cls):
        raise Undecodable(f"the decode= of {cls.__qualname__} returned a {type(value).__qualname__}")
    return value


def _instance(cls: Any, tree: Tree, catalog: Catalog) -> Any:
    stored = {}
    for name, field in tree["v"].items():
        stored[name] = (
            models.field_from_json(cls, name, field["v"]) if _is_by_pydantic(field) else _value(field, catalog)
        )
    if is_stripe_object(cls):
        return models.stripe_object(cls, stored)
    others, private = _values(tree.get("others"), catalog), _values(tree.get("private"), catalog)
    defaults, migration, version = defaults_of(cls), catalog.migrations.get(cls), tree.get("version", 1)
    deleted = {name for name in tree.get("deleted", ()) if defaults.get(name)}
    defaults = {name: default for name, default in defaults.items() if name not in deleted} if deleted else defaults
    known_version = _version(cls, catalog)
    if version > known_version:
        raise Undecodable(f"it holds version {version} of {cls.__qualname__}, and this code has {known_version}")
    current = stored
    if migration and (version < known_version or stored.keys() != defaults.keys()):
        current = migration.apply(cls, stored, version)
    if "loose" in tree:  # without it, nothing says that any field had its annotated type when it was stored
        for name in catalog.field_types.misfits(cls, current.items()):
            is_as_stored = name in stored and current[name] is stored[name] and not _is_by_pydantic(tree["v"][name])
            if is_as_stored and name not in tree["loose"]:
                current = current | {name: _retyped(cls, name, stored[name], catalog)}
    fields = _fit(cls, defaults, current)
    if is_model(cls):
        value = models.build(cls, fields, others, private, {*current, *deleted} - set(tree.get("unset", ())))
    else:
        value = _build(cls, fields, others)
    qualname = tree["class"].partition(":")[2]
    if current is not stored or len(fields) != len(stored) or qualname != cls.__qualname__:
        new = {name: snapshot(v, catalog) for name, v in fields.items() if name not in stored or v is not stored[name]}
        catalog.formers.note(value, Former(qualname, stored, fields, new))
    return value


def _is_by_pydantic(field: Tree) -> bool:
    return type(field) is dict and field.get("$") == "json"


def _values(trees: dict[str, Tree] | None, catalog: Catalog) -> dict[str, Any]:
    return {name: _value(item, catalog) for name, item in trees.items()} if trees else {}


def _retyped(cls: type, name: str, value: Any, catalog: Catalog) -> Any:
    """Converts a stored field to the type that its class declares now, if its JSON is a value of that type."""
    hint = catalog.field_types.hint(cls, name)
    if _is_json(value) and "byte" not in repr(hint):  # JSON would read a text as base64
        with contextlib.suppress(ValueError, Unstorable):
            text = json.dumps(display.plain(to_tree(value, catalog, name, Purpose.JSON)))
            return conversion.convert(text, hint, catalog)
    raise Undecodable(
        f"it holds one {cls.__qualname__} whose field {name} has a value of type {type(value).__qualname__}, which "
        f"does not fit {hint.__qualname__ if isinstance(hint, type) else hint}; "
        f"add app.register({cls.__qualname__}, version={_version(cls, catalog) + 1}, migrate=...)"
    )


def _version(cls: type, catalog: Catalog) -> int:
    return catalog.migrations[cls].version if cls in catalog.migrations else 1


def _is_json(value: Any) -> bool:
    """Whether JSON says all that the value means. It does not for a date or for bytes, which it turns into text."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def _build(cls: Any, fields: dict[str, Any], others: dict[str, Any]) -> Any:
    # No constructor runs: a __post_init__ that has converted a field must not convert it again.
    value = tuple.__new__(cls, fields.values()) if is_named_tuple(cls) else cls.__new__(cls)
    for name, field in (others if is_named_tuple(cls) else fields | others).items():
        object.__setattr__(value, name, field)
    if is_attrs(cls) and models.CACHED_HASH in getattr(getattr(cls.__hash__, "__code__", None), "co_names", ()):
        object.__setattr__(value, models.CACHED_HASH, None)  # as the constructor does under cache_hash=True
    return value


def _fit(cls: type, defaults: Mapping[str, Callable[[], Any] | None], stored: dict[str, Any]) -> dict[str, Any]:
    """Fits the stored fields to the class as it is declared now, filling in the defaults of new fields."""
    if list(stored) == list(defaults):
        return dict(stored)
    hint = f"; add app.register({cls.__qualname__}, migrate=...)"
    if gone := [name for name in stored if name not in defaults]:
        raise Undecodable(f"it holds one {cls.__qualname__} with the field {gone[0]}, which it no longer has{hint}")
    fields = {}
    for name, default in defaults.items():
        if name in stored:
            fields[name] = stored[name]
        elif default:
            fields[name] = default()
        else:
            raise Undecodable(f"it holds one {cls.__qualname__} without the field {name}, which has no default{hint}")
    return fields


def made_by_factories(cls: Any) -> set[str]:
    """The fields whose defaults come from a function, other than those that are just an empty container."""
    if is_model(cls) or dataclasses.is_dataclass(cls):
        fields = cls.model_fields if is_model(cls) else cls.__dataclass_fields__
        factories = {name: field.default_factory for name, field in fields.items()}
    else:
        factories = {each.name: getattr(each.default, "factory", None) for each in getattr(cls, "__attrs_attrs__", ())}
    return {name for name, factory in factories.items() if callable(factory) and factory not in (list, dict, set)}


def defaults_of(cls: Any) -> Mapping[str, Callable[[], Any] | None]:
    """For each field, a function that gives its default, or None if it has none."""

    def of_model_field(field: Any) -> Callable[[], Any] | None:
        return None if field.is_required() else lambda: field.get_default(call_default_factory=True)

    if is_model(cls):  # not cached, as Pydantic may rebuild a model
        return {name: of_model_field(field) for name, field in cls.model_fields.items()}
    return _fixed_defaults(cls)


@functools.lru_cache(maxsize=256)
def _fixed_defaults(cls: Any) -> Mapping[str, Callable[[], Any] | None]:
    def constant(value: Any) -> Callable[[], Any] | None:
        return None if value is dataclasses.MISSING else lambda: value

    if is_named_tuple(cls):
        return {name: constant(cls._field_defaults.get(name, dataclasses.MISSING)) for name in cls._fields}
    if not dataclasses.is_dataclass(cls):
        return models.attrs_defaults(cls)
    return {
        field.name: constant(field.default) if field.default_factory is dataclasses.MISSING else field.default_factory
        for field in dataclasses.fields(cls)
    }
