"""A digest of what a view's function computes with: its code, and the constants and own functions that it names."""

import functools
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from hashlib import blake2b
from types import CodeType, FunctionType, ModuleType
from typing import Any

from waypost._errors import Unstorable
from waypost._values import blobs
from waypost._values.catalog import Catalog
from waypost._values.encoding import Purpose, to_tree


def of(function: Callable[..., Any], more: Any) -> str:
    digest = blake2b(digest_size=12)
    for part in (*_parts(more, set()), *_parts(function, set())):
        digest.update(b"%d %b" % (len(part), part))
    return digest.hexdigest()


def _is_own(file: str | None) -> bool:
    return bool(file) and "site-packages" not in str(file) and not str(file).startswith(sysconfig.get_path("stdlib"))


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _named(function: FunctionType) -> Iterator[Any]:
    names = list(dict.fromkeys(_names(function.__code__)))
    for value in [function.__globals__.get(name) for name in names]:
        if isinstance(value, ModuleType) and _is_own(getattr(value, "__file__", None)):
            yield from map(vars(value).get, names)
        yield value
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _parts(value: Any, seen: set[int]) -> Iterator[bytes]:
    inner: list[Any] = []
    if isinstance(value, CodeType):
        yield value.co_code
        inner = [value.co_names, value.co_varnames, *value.co_consts]
    elif isinstance(value, functools.partial):
        inner = [value.func, value.args, value.keywords]
    elif callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
        if id(function) not in seen and (not seen or _is_own(function.__code__.co_filename)):
            seen.add(id(function))
            inner = [function.__code__, function.__defaults__, function.__kwdefaults__, *_named(function)]
    else:
        try:
            yield blobs.serialise(to_tree(value, Catalog(), "", Purpose.COMPARISON))
        except Unstorable:
            yield type(value).__qualname__.encode()
    for each in inner:
        yield from _parts(each, seen)
