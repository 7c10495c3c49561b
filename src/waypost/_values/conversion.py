"""JSON that a person wrote: parses it strictly, converts it to annotated types, and fills in its masks.

Masks matter when an approver corrects an argument. The approver edits the value as it was shown, with `***` in place
of each credential, and a mask that is left in place stands for the value that it hid.
"""

import base64
import collections
import dataclasses
import json
import math
import pathlib
import re
import types
import typing
from decimal import Decimal
from typing import Any

from waypost._errors import UsageError
from waypost._values import annotations
from waypost._values.blobs import MAX_BYTES, MAX_DEPTH
from waypost._values.catalog import Catalog, is_attrs, is_model, is_stripe_object
from waypost._values.libraries import arrays, models
from waypost._values.secrets import MASK, is_secret_type

_MASKED_TEXT = re.compile(r':\*\*\*@|: ?"\*\*\*"')  # in a URL, or in JSON


def read_json(source: bytes | str, what: str) -> Any:
    """Parses JSON in any UTF encoding, with or without a BOM. Fractions come as Decimal, so no digit is lost."""
    if len(source) > MAX_BYTES:
        raise UsageError(f"{what} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
        text.encode()
        text = text.lstrip("\ufeff")
        if not text.strip():
            raise UsageError(f"{what} is empty.")
        parsed = json.loads(text, parse_float=_fraction, parse_constant=_constant, object_pairs_hook=_object)
    except UsageError:
        raise
    except UnicodeError:
        raise UsageError(f"{what} is not UTF-8 or UTF-16 text; save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{what} is nested deeper than the limit of {MAX_DEPTH}.") from None
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON: {error}.") from None
    if _depth(parsed) > MAX_DEPTH + 1:  # the object that holds the arguments is not a level of any of them
        raise UsageError(f"{what} is nested deeper than the limit of {MAX_DEPTH}.")
    return parsed


def _fraction(text: str) -> Decimal:
    if math.isinf(float(text)):
        raise ValueError(f"{text[:20]} is too large for a number")
    return Decimal(text)


def _constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return found


def _depth(parsed: Any) -> int:
    depth, level = 0, [parsed]
    while level := [node for node in level if isinstance(node, list | dict)]:
        depth += 1
        level = [item for node in level for item in (node.values() if isinstance(node, dict) else node)]
    return depth


def write_json(parsed: Any) -> str:
    """The inverse of `read_json`."""
    if isinstance(parsed, dict):
        return "{" + ", ".join([f"{json.dumps(key)}: {write_json(item)}" for key, item in parsed.items()]) + "}"
    if isinstance(parsed, list):
        return "[" + ", ".join([write_json(item) for item in parsed]) + "]"
    if isinstance(parsed, Decimal):
        return f"{parsed}.0" if parsed.as_tuple().exponent == 0 else str(parsed)
    return json.dumps(parsed)


def convert(text: str, annotation: Any, catalog: Catalog) -> Any:
    """Converts JSON text to the type `annotation`. Raises ValueError, saying what does not fit."""
    import msgspec  # slow to import, and only input from people needs it

    if annotation is Any or annotation is object:
        return json.loads(text)
    if isinstance(annotation, type) and annotation in catalog.custom:
        return _by_other_means(annotation, json.loads(text), catalog)
    try:
        value = msgspec.json.decode(text, type=annotation, dec_hook=lambda cls, raw: _by_other_means(cls, raw, catalog))
    except (TypeError, NameError) as unsupported:
        return _convert_in_parts(text, annotation, catalog, unsupported)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error).replace("`", "").replace("Expected", "expected", 1)) from None
    _refuse_unread_keys(json.loads(text), value)
    return value


def _convert_in_parts(text: str, annotation: Any, catalog: Catalog, unsupported: Exception) -> Any:
    """Converts the types that msgspec does not support: unions of several classes, and containers of those."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    parsed = read_json(text, "it")
    if origin in (typing.Union, types.UnionType):
        problems = []
        for part in parts:
            try:
                return convert(text, part, catalog)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError(f"it fits no type of the union ({'; '.join(problems)})")
    if origin is typing.Annotated:
        return convert(text, parts[0], catalog)
    if origin is list and isinstance(parsed, list):
        return [convert(write_json(item), parts[0], catalog) for item in parsed]
    if origin is dict and parts[0] is str and isinstance(parsed, dict):
        return {key: convert(write_json(item), parts[1], catalog) for key, item in parsed.items()}
    if isinstance(annotation, type) and (names := _parameters(annotation)) is not None and isinstance(parsed, dict):
        hints = annotations.of_class(annotation)
        fields = {key: convert(write_json(item), hints.get(key, Any), catalog) for key, item in parsed.items()}
        try:
            return annotation(**{names.get(key, key): field for key, field in fields.items()})
        except TypeError as error:
            raise ValueError(str(error)) from None
    raise ValueError(f"it cannot be read as {annotation} ({unsupported})")


def _parameters(cls: Any) -> dict[str, str] | None:
    """The constructor's parameter for each field of a dataclass or an attrs class, and None for other classes."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name for field in dataclasses.fields(cls)}
    return {field.name: field.alias for field in cls.__attrs_attrs__} if is_attrs(cls) else None


def _by_other_means(cls: Any, raw: Any, catalog: Catalog) -> Any:
    if cls in catalog.custom:
        try:
            return catalog.custom[cls].decode(raw)
        except Exception as error:
            if isinstance(raw, str):  # JSON has no bytes, so a binary encoding arrives as base64
                return _by_other_means(cls, base64.b64decode(raw, validate=True), catalog)
            raise ValueError(f"the decode= of {cls.__qualname__} raised {error!r}") from None
    if isinstance(cls, type) and is_model(cls):
        model: Any = cls
        try:
            return model.model_validate_json(json.dumps(raw))
        except ValueError as error:
            invalid: Any = error
            problems = [f"{'.'.join(map(str, p['loc'])) or cls.__name__}: {p['msg']}" for p in invalid.errors()]
            raise ValueError("; ".join(problems)) from None
    if arrays.is_numpy(typing.get_origin(cls) or cls):
        return arrays.from_json(cls, raw)
    if isinstance(cls, type) and is_stripe_object(cls) and isinstance(raw, dict):
        return typing.cast(Any, cls).construct_from(raw, models.NO_STRIPE_KEY)
    if isinstance(cls, type) and issubclass(cls, pathlib.PurePath):
        return cls(raw)
    if isinstance(cls, type) and is_secret_type(cls) and isinstance(raw, str):
        return cls(raw)
    if cls is object:
        return raw
    raise ValueError(f"JSON cannot give a {getattr(cls, '__qualname__', cls)} unless it is registered with decode=")


def _refuse_unread_keys(raw: Any, value: Any) -> None:
    """Refuses keys that a class lacks. msgspec ignores them, so a misspelt field would silently get its default."""
    if isinstance(raw, dict) and (names := _parameters(type(value))) is not None:
        for key, item in raw.items():
            if key not in names:
                raise ValueError(f"{type(value).__qualname__} has no field {key!r}")
            _refuse_unread_keys(item, getattr(value, key, None))
    elif isinstance(raw, dict) and isinstance(value, dict):
        if len(value) < len(raw):
            raise ValueError(f"the key {next(key for key in raw if key not in value)!r} is not expected")
        for key, item in raw.items():
            _refuse_unread_keys(item, value.get(key))
    elif isinstance(raw, list) and isinstance(value, list | tuple):
        for item, converted in zip(raw, value, strict=False):
            _refuse_unread_keys(item, converted)


class StrayMask(ValueError):
    """A correction has a mask that cannot be matched to a credential in the original."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"{path} has the mask {MASK}, and it is not clear which credential that stands for; "
            "leave that part as it was shown, or give its real value"
        )


def has_mask(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_mask, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and MASK in value


def unmasked(given: Any, shown: Any, real: Any, path: str) -> Any:
    """Returns `given` with each mask from `shown` replaced by its value in `real`. All three are plain JSON."""
    if not has_mask(given):
        return given
    if given == shown:
        return real
    if isinstance(given, dict):
        shown, real = (each if isinstance(shown, dict) else {} for each in (shown, real))
        return {key: unmasked(part, shown.get(key), real.get(key), f"{path}.{key}") for key, part in given.items()}
    if isinstance(given, list):
        shown, real = (each if isinstance(shown, list) else [] for each in (shown, real))
        return [unmasked(part, *_counterpart(given, at, shown, real), f"{path}[{at}]") for at, part in enumerate(given)]
    if given == MASK or _MASKED_TEXT.search(given):  # asterisks in other text, such as Markdown, are not masks
        raise StrayMask(path)
    return given


def _counterpart(given: list[Any], at: int, shown: list[Any], real: list[Any]) -> tuple[Any, Any]:
    """Returns the list item that `given[at]` was edited from, both as shown and unmasked, or else two Nones.

    It never guesses, because one account must not get another's password.
    """
    if not has_mask(given[at]):
        return None, None
    equal = [index for index, item in enumerate(shown) if item == given[at]]
    if len(equal) == 1 and given[at] != MASK:
        return shown[equal[0]], real[equal[0]]
    changed = [index for index, item in enumerate(given) if shown[index : index + 1] != [item] and has_mask(item)]
    is_renamed_pair = given[at] == MASK and given[:at] != shown[:at]
    if len(given) == len(shown) and (at in equal or changed == [at]) and not is_renamed_pair:
        return shown[at], real[at]
    return None, None
