"""NumPy's arrays and scalars, as a dtype, a shape and nested lists of Python values."""

import itertools
import math
import operator
import sys
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from waypost._errors import Undecodable

_CHUNK_ITEMS = 2**16
_WIDEST_BYTES = {"f": 8, "c": 16}  # a long double fits no Python number
_FROM_JSON = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float), "U": (str,), "M": (str,), "m": (int,)}
_NOT_NUMBERS = ("NaN", "Infinity", "-Infinity")


def is_numpy(cls: object) -> bool:
    """Whether this is the class of NumPy's plain arrays or of its scalars. A subclass may hold more, such as a mask."""
    if not isinstance(cls, type) or cls.__module__ != "numpy":
        return False
    numpy = sys.modules["numpy"]
    return cls is numpy.ndarray or issubclass(cls, numpy.generic)


def is_storable(dtype: Any) -> bool:
    return dtype.kind in "biufcSUMmO" and dtype.itemsize <= _WIDEST_BYTES.get(dtype.kind, dtype.itemsize)


def least_bytes(shape: Sequence[int]) -> int:
    """A lower bound on the size of the nested lists. An array with no items can still have a billion empty rows."""
    return 2 * max(itertools.accumulate(shape, operator.mul), default=0)


def layout(value: Any) -> dict[str, Any]:
    """A scalar has no shape, which tells it from an array of no dimensions."""
    is_array = type(value) is sys.modules["numpy"].ndarray
    return {"dtype": value.dtype.str, **({"shape": list(value.shape)} if is_array else {})}


def items(value: Any) -> Iterator[Any]:
    """Yields the items in row order, a chunk at a time, so that an array over the limit is never converted whole."""
    array = sys.modules["numpy"].asarray(value)
    # tolist() would give a time as a date, a datetime or a number, depending on its unit.
    exact = {"M": str, "m": "int64"}.get(array.dtype.kind)
    for start in range(0, array.size, _CHUNK_ITEMS):
        chunk = array.flat[start : start + _CHUNK_ITEMS]
        yield from (chunk.astype(chunk.dtype.newbyteorder("=")).astype(exact) if exact else chunk).tolist()


def nested(flat: list[Any], shape: Sequence[int]) -> Any:
    for axis in reversed(range(len(shape))):
        flat = [flat[row * shape[axis] : (row + 1) * shape[axis]] for row in range(math.prod(shape[:axis]))]
    return flat[0]


def build(dtype: str, shape: list[int] | None, rows: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) is None:
        raise Undecodable("it holds a NumPy value, and NumPy is not loaded; import numpy when the app starts")
    flat = [rows]
    for _ in shape or ():
        flat = [item for row in flat for item in row]
    kind = numpy.dtype(dtype)
    # array() would take a list inside an array of objects for one more dimension.
    array = numpy.fromiter(flat, kind) if kind.kind == "O" else numpy.array(flat, kind.newbyteorder("=")).astype(kind)
    return array[0] if shape is None else array.reshape(shape)


def from_json(annotation: Any, raw: Any) -> Any:
    """Converts a person's JSON to an annotated array or scalar. Raises ValueError where NumPy would round or guess."""
    numpy = sys.modules["numpy"]
    is_array = (typing.get_origin(annotation) or annotation) is numpy.ndarray
    named = [part for dtype in typing.get_args(annotation)[1:] for part in typing.get_args(dtype)]
    scalar = next(iter(named), None) if is_array else annotation
    try:
        dtype = numpy.dtype(scalar) if scalar in numpy.sctypeDict.values() else numpy.array(raw).dtype
        for item in numpy.array(raw, object).flat:
            if type(item) not in _FROM_JSON.get(dtype.kind, ()) and not (dtype.kind == "f" and item in _NOT_NUMBERS):
                raise ValueError(f"expected {dtype.name}, got {item!r:.60}")
        with numpy.errstate(over="raise"):
            array = numpy.array(raw, dtype)
    except ArithmeticError as error:
        raise ValueError(str(error)) from None
    if array.ndim and not is_array:
        raise ValueError(f"expected one {dtype.name}, got an array")
    return array if is_array else array[()]
