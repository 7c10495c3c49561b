"""Reads type annotations, skipping any that cannot be resolved, and tells whether a field's value fits its own."""

import contextlib
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

_Test: TypeAlias = Callable[[Any], bool]

# From Python 3.14 on, annotations are evaluated when read, and may name things that are not defined at run time.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    def as_written(owner: Any) -> dict[str, Any]:
        return inspect.get_annotations(owner, format=Format.FORWARDREF)

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
else:
    as_written, signature = inspect.get_annotations, inspect.signature


def of_function(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of `function` by parameter name. One that cannot be resolved is left out."""
    function = inspect.unwrap(function)
    nearby: dict[str, Any] = {}
    if inspect.isfunction(function):
        # A class that is defined inside a function is in no module, but code that uses it has it in its closure.
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                nearby[name] = cell.cell_contents
    return _resolve(function, getattr(function, "__globals__", {}), nearby)


def of_class(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        module = getattr(sys.modules.get(base.__module__), "__dict__", {})
        nested = {name: member for name, member in vars(base).items() if isinstance(member, type)}
        found |= _resolve(base, module, {base.__name__: base, **nested})
    return found


def _resolve(owner: Any, module: dict[str, Any], nearby: dict[str, Any]) -> dict[str, Any]:
    resolved: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        for name, annotation in as_written(owner).items():
            # One at a time, so that a name imported only for type checkers does not hide the others.
            with contextlib.suppress(Exception):
                holder = SimpleNamespace(__annotations__={name: annotation})
                resolved |= typing.get_type_hints(holder, module, nearby, include_extras=True)
    return resolved


class FieldTypes:
    """Checks the fields of an app's own classes against their annotations.

    A library's classes are not checked. An SDK fills its models with whatever a server sent, and its user could not
    migrate them.
    """

    def __init__(self, own_modules: set[str]) -> None:
        self._own_modules = own_modules
        self._tests: dict[type, dict[str, _Test]] = {}

    def hint(self, cls: type, name: str) -> Any:
        return _field_hints(cls)[name]

    def checks(self, cls: type) -> bool:
        return bool(self._tests_of(cls))

    def misfits(self, cls: type, fields: Iterable[tuple[str, Any]]) -> list[str]:
        tests = self._tests_of(cls)
        return [name for name, value in fields if name in tests and not tests[name](value)]

    def _tests_of(self, cls: type) -> dict[str, _Test]:
        if cls not in self._tests:
            hints = {} if self._is_foreign(cls) else _field_hints(cls)
            self._tests[cls] = {name: _test_for(hint) for name, hint in hints.items()}
        return self._tests[cls]

    def _is_foreign(self, cls: type) -> bool:
        package = cls.__module__.partition(".")[0]
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        is_own = any(str(module).partition(".")[0] == package for module in list(self._own_modules))
        return package == "waypost" or (not is_own and ("site-packages" in file or "dist-packages" in file))


def _field_hints(cls: Any) -> dict[str, Any]:
    hints, fields = of_class(cls), getattr(cls, "__pydantic_fields__", None) or getattr(cls, "__dataclass_fields__", {})
    for name, hint in hints.items():
        kinds = [kind for kind in (hint, *typing.get_args(hint)) if isinstance(kind, enum.EnumType)]
        if kinds and getattr(cls, "model_config", {}).get("use_enum_values"):
            hints[name] = Any
        elif getattr(fields.get(name), "default", ...) is None:  # as in `note: str = None`
            with contextlib.suppress(TypeError):
                hints[name] = hint | None
    return hints


def _test_for(hint: Any) -> _Test:
    """A test that fails only a value which is certainly not of the type. It does not look at an object's fields."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda _: True
    if origin in (typing.Annotated, typing.Final):
        return _test_for(parts[0])
    if origin is typing.Literal:
        return lambda value: any(type(value) is type(part) and value == part for part in parts)
    if isinstance(hint, typing.NewType):
        return _test_for(hint.__supertype__)
    if not parts:
        return lambda value: type(value) is hint or _is_instance(value, origin or hint)
    tests = [_test_for(part) for part in parts]
    if origin in (typing.Union, types.UnionType):
        exact = {id(part) for part in parts}
        return lambda value: id(type(value)) in exact or any(test(value) for test in tests)
    return functools.partial(_holds_only, origin, tests, origin is tuple and parts[-1] is not ...)


def _holds_only(origin: Any, tests: list[_Test], is_by_position: bool, value: Any) -> bool:
    if type(value) is not origin and not _is_instance(value, origin):
        return False
    if type(value) is dict and len(tests) == 2:
        return all(map(tests[0], value)) and all(map(tests[1], value.values()))
    if is_by_position:
        return len(value) == len(tests) and all(test(item) for test, item in zip(tests, value, strict=True))
    return type(value) not in (list, tuple, set, frozenset) or all(map(tests[0], value))


def _is_instance(value: Any, cls: Any) -> bool:
    if typing.is_typeddict(cls):
        return isinstance(value, dict)
    if not isinstance(cls, type) or (cls in (float, complex) and isinstance(value, int | float)):
        return True
    if cls.__module__.startswith("pydantic") and not hasattr(cls, "model_fields"):  # such as EmailStr, which is a str
        return True
    try:
        name = cls.__qualname__.partition("[")[0]  # by name too, as a notebook's cell may have defined the class again
        return isinstance(value, cls) or any(base.__qualname__ == name for base in type(value).__mro__)
    except TypeError:  # a protocol
        return True
