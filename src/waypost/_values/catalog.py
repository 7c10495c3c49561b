"""The classes that an app may store, and their migrations. Stored data can refer only to these classes."""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import operator
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from waypost._errors import Undecodable, UsageError
from waypost._values import annotations, scalars
from waypost._values.blobs import Tree

_MOST_HELD = 10_000
_PLAIN_TYPES: list[Any] = [str, bool, type(None), object, Any, list, dict, tuple, set, frozenset, *scalars.BY_TYPE]
_TYPE_ARGUMENTS: dict[str, Any] = {kind.__name__: kind for kind in _PLAIN_TYPES} | {
    "...": ...,
    "|": types.UnionType,
    "Union": typing.Union,
    "Literal": typing.Literal,
}
"""What the arguments of a generic model can be made of, besides the classes in the catalog."""


class Migration(NamedTuple):
    function: Callable[..., Mapping[str, Any]]
    version: int

    def apply(self, cls: type, fields: dict[str, Any], stored_version: int) -> dict[str, Any]:
        wants_version = len(annotations.signature(self.function).parameters) > 1
        try:
            return dict(self.function(dict(fields), *[stored_version] * wants_version))
        except Exception as error:
            raise Undecodable(f"the migrate= of {cls.__qualname__} raised {error!r}") from error


class Former(NamedTuple):
    """An object's class name and fields as they were stored, and its fields after migration."""

    qualname: str
    fields: dict[str, Any]
    migrated: dict[str, Any]
    new: dict[str, bytes | None]
    """A snapshot of each field that was added or converted, to show whether it has been changed in place."""


class Formers:
    """Remembers the stored form of each object that was migrated when it was read.

    A replay passes such an object to calls that were recorded with its old form, so its digest must use that form.
    """

    def __init__(self) -> None:
        self._formers: dict[int, Former] = {}
        self._held: dict[int, object] = {}
        self._lock = threading.Lock()

    def note(self, value: object, former: Former) -> None:
        self._formers[id(value)] = former
        try:
            weakref.finalize(value, self._formers.pop, id(value), None)
        except TypeError:  # it allows no weak references, so keep it alive to stop its id being reused
            with self._lock:
                self._held[id(value)] = value
                if len(self._held) > _MOST_HELD:
                    oldest = next(iter(self._held))
                    del self._formers[oldest], self._held[oldest]

    def of(self, value: object) -> Former | None:
        """Returns the object's stored form, unless a field has been reassigned since it was read."""
        former = self._formers.get(id(value))
        untouched = former and all(getattr(value, name, None) is field for name, field in former.migrated.items())
        return former if untouched else None


class Custom(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_attrs(cls: type) -> bool:
    return hasattr(cls, "__attrs_attrs__")


def is_stripe_object(cls: type) -> bool:
    """Before stripe 15 its objects were dicts. Those need `encode=` and `decode=`, as any subclass of dict does."""
    base = getattr(sys.modules.get("stripe._stripe_object"), "StripeObject", None)
    return isinstance(base, type) and issubclass(cls, base) and not issubclass(cls, dict)


def has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or is_model(cls) or is_named_tuple(cls) or is_attrs(cls)


def has_known_shape(cls: type) -> bool:
    return has_fields(cls) or issubclass(cls, enum.Enum) or is_stripe_object(cls)


def generic_parts(cls: object) -> tuple[Any, ...]:
    """Returns `(Page, Order)` for the Pydantic model `Page[Order]`, and nothing for any other class."""
    generic = getattr(cls, "__pydantic_generic_metadata__", None)
    return (generic["origin"], *generic["args"]) if generic and generic["origin"] else ()


def module_name(name: str) -> str:
    """Returns the name to store for a module. A script gets the same name whether it is run or imported."""
    if name not in ("__main__", "__mp_main__"):
        return name
    main = sys.modules.get(name)
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    return spec.name if spec else _stem(file) if file else name


@functools.cache
def _stem(file: str) -> str:
    return Path(file).stem


def class_name(cls: type) -> str:
    return f"{module_name(cls.__module__)}:{cls.__qualname__}"


class Catalog:
    """The classes that were registered with the app, or that appear in the annotations of its functions."""

    def __init__(self) -> None:
        self.custom: dict[type, Custom] = {}
        self.migrations: dict[type, Migration] = {}
        self.formers = Formers()
        self.modules: set[str] = set()
        self.field_types = annotations.FieldTypes(self.modules)
        self.raised: dict[str, type] = {}
        """The error classes raised in this process, by name. A name alone cannot find a class defined in a function."""
        self._classes: dict[str, type] = {}
        self._searched: set[str] = set()
        self._unread: dict[object, Callable[..., Any]] = {}
        self._lock = threading.RLock()

    def watch(self, function: Callable[..., Any]) -> None:
        """Allows the classes in the annotations of `function`.

        They are read later, so that forward references resolve.
        """
        with self._lock:
            self._unread[getattr(inspect.unwrap(function), "__code__", function)] = function
            self.modules.add(getattr(function, "__module__", ""))

    def register(self, cls: type, custom: Custom | None, formerly: tuple[str, ...] = ()) -> None:
        if not isinstance(cls, type):
            raise UsageError(f"register() takes a class, not {cls!r}.")
        if custom is None and not has_known_shape(cls) and not issubclass(cls, Exception):
            raise UsageError(
                f"{cls.__qualname__} is not a dataclass, enum, named tuple, attrs class or Pydantic model, "
                "so register() needs encode= and decode= for it."
            )
        with self._lock:
            if custom:
                self.custom[cls] = custom
            self._admit(cls, set())
            self._classes |= dict.fromkeys((class_name(cls), *formerly), cls)

    def admit(self, annotation: Any) -> None:
        if annotation is not Any:
            with self._lock:
                self._admit(annotation, set())

    def name_of(self, cls: type) -> str | None:
        """Returns the name to store `cls` under, or None if that name would not find it again."""
        name = class_name(cls)
        if parts := generic_parts(cls):
            return self.name_of(parts[0]) and name
        if self._classes.get(name) is not cls:
            self._catch_up()
        return name if self._classes.get(name) is cls else None

    def recipe(self, annotation: Any) -> Tree:
        """Describes a type such as `Page[list[Order]]`, which may not exist yet in the process that reads it.

        A part that cannot be described is None.
        """
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Literal:
            return ["Literal", *({"is": part} if type(part) in (str, int, bool) else None for part in parts)]
        if origin is not None:
            return [self.recipe(part) for part in (origin, *parts)]
        if parts := generic_parts(annotation):
            return [self.recipe(part) for part in parts]
        if isinstance(annotation, typing.TypeVar):
            return {"variable": f"{module_name(annotation.__module__)}:{annotation.__name__}"}
        if name := next((name for name, kind in _TYPE_ARGUMENTS.items() if kind is annotation), None):
            return name
        return self.name_of(annotation) if isinstance(annotation, type) else None

    def _made(self, recipe: Tree) -> Any:
        if type(recipe) is list:
            origin, *parts = map(self._made, recipe)
            if origin is types.UnionType:
                return functools.reduce(operator.or_, parts)
            return origin[parts[0] if len(parts) == 1 else tuple(parts)]
        if type(recipe) is str:
            return _TYPE_ARGUMENTS[recipe] if recipe in _TYPE_ARGUMENTS else self.find(recipe)
        if recipe and "is" in recipe:
            return recipe["is"]
        if recipe and isinstance(found := loaded(*recipe["variable"].split(":")), typing.TypeVar):
            return found
        raise Undecodable("an argument of its generic class is not known")

    def find_generic(self, name: str, recipe: Tree) -> type:
        """Finds a class such as `Page[Order]`. Without its arguments it gives `Page`, whose objects compare equal."""
        with contextlib.suppress(Undecodable, TypeError):  # the class may take other arguments now
            return typing.cast(type, self._made(recipe))
        with contextlib.suppress(Undecodable):
            return self.find(name)
        return self.find(name.partition("[")[0])

    def registered(self, name: str) -> type | None:
        return self._classes.get(name) or self._classes.get(name.partition(":")[2])

    def find(self, name: str) -> type:
        if self._unread or name not in self._classes:
            self._catch_up()
        if cls := self.registered(name):
            return cls
        # The class may have moved to another module. If the old module still has that name, it must be this class.
        module, _, qualname = name.partition(":")
        moved = {cls for cls in list(self._classes.values()) if cls.__qualname__ == qualname}
        if loaded(module, qualname) is not None:
            moved = {cls for cls in moved if loaded(module, qualname) is cls}
        if len(moved) == 1:
            return moved.pop()
        raise Undecodable(
            f"it holds an object of class {qualname} (from {module}), and the app has no such class; "
            f"if it was renamed, add app.register(NewName, formerly={qualname!r})"
        )

    def _catch_up(self) -> None:
        with self._lock:
            seen: set[int] = set()
            for function in list(self._unread.values()):
                for annotation in annotations.of_function(function).values():
                    self._admit(annotation, seen)
            self._unread.clear()
            for cls in list(self._classes.values()):
                if has_known_shape(cls):
                    self._admit_subclasses(cls, seen)

    def _admit_subclasses(self, cls: type, seen: set[int]) -> None:
        subclass: type
        # Newest first: a decorator that adds slots makes a second class, and the first lingers under the same name.
        for subclass in reversed(cls.__subclasses__()):
            if class_name(subclass) not in self._classes:
                self._admit(subclass, seen)

    def _admit(self, annotation: Any, seen: set[int]) -> None:
        origin = typing.get_origin(annotation)
        if origin is not None:
            parts = [origin, *typing.get_args(annotation)]
        elif id(annotation) in seen:
            return
        else:
            seen.add(id(annotation))
            parts = self._parts(annotation, seen)
        for part in parts:
            self._admit(part, seen)

    def _parts(self, annotation: Any, seen: set[int]) -> list[Any]:
        if isinstance(annotation, enum.Enum):  # inside a Literal
            return [type(annotation)]
        if not isinstance(annotation, type):  # an alias, a NewType or a TypeVar
            names = ("__value__", "__supertype__", "__bound__")
            from_typing = type(annotation).__module__.startswith("typing")
            return [getattr(annotation, name) for name in names if from_typing and hasattr(annotation, name)]
        if has_known_shape(annotation):
            self._classes[class_name(annotation)] = annotation
            self._admit_subclasses(annotation, seen)
        elif not hasattr(annotation, "__required_keys__"):  # a TypedDict is stored as a dict, but has fields
            return []
        if is_model(annotation):
            fields = [field.annotation for field in getattr(annotation, "model_fields", {}).values()]
            return [*fields, *generic_parts(annotation), *self._possible_extras(annotation)]
        if is_stripe_object(annotation):
            return self._stripe_classes()
        declared = [field.type for field in getattr(annotation, "__attrs_attrs__", ())]
        return [*annotations.of_class(annotation).values(), *declared]

    def _possible_extras(self, model: Any) -> list[type]:
        """The models defined beside one that allows extra fields. LiteLLM keeps its `Usage` in such a field."""
        if model.model_config.get("extra") != "allow" or model.__module__ in self._searched:
            return []
        self._searched.add(model.__module__)
        members = list(getattr(sys.modules.get(model.__module__), "__dict__", {}).values())
        classes = [cls for cls in members if issubclass(type(cls), type) and cls.__module__ == model.__module__]
        return list(filter(is_model, classes))

    def _stripe_classes(self) -> list[type]:
        """Loads all of Stripe's resources, as any of them can be expanded inside another.

        Stripe imports each when a response first names it, which stored bytes may not do.
        """
        if "stripe" in self._searched:
            return []
        self._searched.add("stripe")
        stripe, table = sys.modules["stripe"], importlib.import_module("stripe._object_classes")
        modes = {"V1": table.OBJECT_CLASSES, "V2": table.V2_OBJECT_CLASSES}
        resources = [table.get_object_class(mode, name) for mode, names in modes.items() for name in names]
        return [*resources, stripe.v2.ListObject, stripe.ErrorObject, stripe.StripeObject]


def loaded(module: str, qualname: str) -> object:
    """Looks up a name in a module that is already loaded. It reads only `__dict__`, so no hook can start an import."""
    found: object = sys.modules.get(module)
    if found is None and module == module_name("__main__"):
        found = sys.modules["__main__"]
    for part in qualname.split("."):
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found
