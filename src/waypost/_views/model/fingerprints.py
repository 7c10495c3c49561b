"""Computes a fingerprint of a view's function: its code, and the constants and user's code that it refers to.

Different fingerprints prove that the code differs. Equal ones do not prove that it behaves the same, because a
function can depend on other things, such as a file.
"""

import contextlib
import dis
import enum
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from waypost._errors import Unstorable
from waypost._values import blobs
from waypost._values.catalog import Catalog
from waypost._values.encoding import Purpose, to_tree

_WAYPOST = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    re.Pattern: ("pattern", "flags"),
    enum.Enum: ("name", "value"),
    SimpleNamespace: ("__dict__",),
}
"""For each of these types, the attributes that decide how an instance behaves."""


def of(function: Callable[..., Any] | None, more: Any) -> str:
    """Returns the fingerprint of `function` and of everything in `more`."""
    digest = blake2b(digest_size=12)
    for value, inside in OwnCode(function).reached(more):
        part = _plain(value) if inside is None else b"%d" % len(inside)
        digest.update(b"%d %b" % (len(part), part))
    return digest.hexdigest()


def _plain(value: Any) -> bytes:
    try:
        return blobs.serialise(to_tree(value, Catalog(), "", Purpose.COMPARISON))
    except Unstorable:
        return type(value).__qualname__.encode()


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _version(module: object) -> str | None:
    """Returns the version of the third-party library that the named module belongs to."""
    if (package := _package(module)) == "waypost" or package in sys.stdlib_module_names:
        return None
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else None


def _place(package: str) -> str | None:
    """Returns the path from which the package would be imported, without importing it."""
    if package in sys.stdlib_module_names or (spec := importlib.util.find_spec(package)) is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _nested(inner))]


class OwnCode:
    """The user's own code around one function: that function's package, and whatever is not installed as a library."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function
        self.variables: set[str] | None = None
        """The texts that `reached` has taken for names of environment variables, once some code has mentioned those."""
        package = _package(getattr(function, "__module__", None) or "builtins")
        self._package = None if package in sys.stdlib_module_names else package

    def has(self, module: object, file: str | None) -> bool:
        """Returns whether the module with this name and file is the user's own."""
        if file and file.startswith(_WAYPOST):
            return False
        if _package(module) == self._package:
            return True
        return (
            bool(file)
            and not re.search("(site|dist)-packages", str(file))
            and not str(file).startswith((sysconfig.get_path("stdlib"), "<frozen"))
        )

    def _has_module(self, module: object) -> bool:
        found = getattr(module, "__dict__", {})
        return self.has(found.get("__name__"), found.get("__file__") or next(iter(found.get("__path__", ())), None))

    def reached(self, more: Any) -> Iterator[tuple[Any, list[Any] | None]]:
        """Yields each value reachable from the function and from `more`, with its parts, in a fixed order."""
        waiting, seen = [self._function, more], dict[int, Any]()  # `seen` keeps values alive, so no id is reused
        while waiting:
            if (inside := self._inside(value := waiting.pop())) is None:
                yield value, None
            elif isinstance(value, tuple) or id(value) not in seen:  # whether equal tuples are one object is arbitrary
                seen[id(value)] = value
                yield value, inside
                waiting += reversed(inside)

    def _inside(self, value: Any) -> list[Any] | None:
        """Returns the parts that decide how `value` behaves, or None for plain data and for a library's objects."""
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_varnames, *value.co_consts]
        if isinstance(value, ModuleType):
            return [] if self._has_module(value) else [_version(value.__name__)]
        if isinstance(value, FunctionType):
            wrapped = [vars(value).get("__wrapped__"), vars(value).get("registry")]  # `registry` is singledispatch's
            if value is self._function or self.has(value.__globals__.get("__name__"), value.__code__.co_filename):
                return [value.__code__, value.__defaults__, value.__kwdefaults__, *self._named(value), *wrapped]
            return [_version(value.__globals__.get("__name__")), *wrapped]
        if isinstance(value, type):
            return [value.__qualname__, *self._of_class(value)]
        for kind, names in _PARTS.items():
            if isinstance(value, kind):
                return [getattr(value, name) for name in names]
        if value is os.environ:  # `_named` adds just the variables that the code mentions
            return []
        if isinstance(value, Mapping | list | tuple):
            return list(value.items() if isinstance(value, Mapping) else value)
        if self._has_module(sys.modules.get(type(value).__module__)):
            slots = [name for name in getattr(value, "__slots__", ()) if not name.startswith("__")]
            return [type(value), getattr(value, "__dict__", None), [getattr(value, name, None) for name in slots]]
        return None

    def _of_class(self, cls: type) -> list[Any]:
        if not self._has_module(sys.modules.get(cls.__module__)):
            return [_version(cls.__module__)]
        found = vars(cls)
        own = [
            (name, each) for name, each in found.items() if not name.startswith("__") or isinstance(each, FunctionType)
        ]
        fields = found.get("__pydantic_fields__") or found.get("model_fields")
        defaults = [
            (name, getattr(field, "default", None), getattr(field, "default_factory", None))
            for name, field in (fields.items() if isinstance(fields, dict) else ())
        ]
        return [*own, *defaults, *cls.__bases__]

    def _named(self, function: FunctionType) -> list[Any]:
        """Returns the globals, closure values, module attributes and environment variables that `function` mentions."""
        codes = _nested(function.__code__)
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        found = [*map(function.__globals__.get, names), *self._imported(function, codes)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        opened = set()
        for value in found:  # the list grows, so `package.module.function` is followed to its end
            if isinstance(value, ModuleType) and value not in opened and self._has_module(value):
                opened.add(value)
                found += map(vars(value).get, names)
        if {"environ", "getenv"} & {*names} or any(value is os.environ or value is os.getenv for value in found):
            values = [*(constant for code in codes for constant in code.co_consts), *found]
            texts = [text for text in values if type(text) is str and text.isascii()]
            self.variables = {*(self.variables or ()), *texts}
            found += [(text, os.environ[text]) for text in texts if text in os.environ]
        return found

    def _imported(self, function: FunctionType, codes: list[CodeType]) -> Iterator[ModuleType]:
        """Yields the user's modules that `function` imports in its body.

        They are imported now, because otherwise the fingerprint would change after the function's first call.
        """
        for code in codes:
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME":
                    with contextlib.suppress(Exception):  # the function will raise the same error when it runs
                        if level.argval or self.has(step.argval, _place(_package(step.argval))):
                            yield __import__(step.argval, function.__globals__, None, names.argval or (), level.argval)
