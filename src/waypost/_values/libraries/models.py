"""Support for the classes of Pydantic, attrs and Stripe."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from waypost._values.catalog import is_model

CACHED_HASH = "_attrs_cached_hash"
# A stored Stripe object has lost its key, its account and a list's filters. With no key at all it would use the global
# one, and a list would then page on through every customer's objects.
NO_STRIPE_KEY = "a-stored-object-has-no-api-key"


@functools.lru_cache(maxsize=256)
def _adapter(cls: Any, field: str) -> Any:
    return sys.modules["pydantic"].TypeAdapter(cls.model_fields[field].rebuild_annotation())


def field_as_json(cls: Any, field: str, value: Any) -> str | None:
    """Returns Pydantic's JSON for a field whose type only Pydantic knows, such as a URL, if it round-trips exactly."""
    if not is_model(cls) or field not in cls.model_fields:
        return None
    try:
        text: str = _adapter(cls, field).dump_json(value, warnings=False).decode()
        again = field_from_json(cls, field, text)
        return text if type(again) is type(value) and again == value else None
    except Exception:
        return None


def field_from_json(cls: Any, field: str, text: str) -> Any:
    return _adapter(cls, field).validate_json(text)


def build(cls: Any, fields: dict[str, Any], extra: dict[str, Any], private: dict[str, Any], given: set[str]) -> Any:
    """Rebuilds a model without its validators, which have run once already and may not be safe to run twice."""
    model = cls.__new__(cls)
    model.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": given | set(extra),
            "__pydantic_extra__": extra if extra or cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": private if cls.__private_attributes__ else None,
        }
    )
    return model


def attrs_defaults(cls: Any) -> dict[str, Callable[[], Any] | None]:
    """Returns a function that gives each field's default, or None if it has none that can be known beforehand."""
    attr = sys.modules["attr"]

    def maker(default: Any) -> Any:
        if isinstance(default, attr.Factory):
            return None if default.takes_self else default.factory
        return None if default is attr.NOTHING else lambda: default

    return {field.name: maker(field.default) for field in cls.__attrs_attrs__}


def stripe_object(cls: Any, fields: dict[str, Any]) -> Any:
    value = cls(api_key=NO_STRIPE_KEY)
    value.__setstate__(fields)
    return value


def is_validation_error(cls: type) -> bool:
    return cls is getattr(sys.modules.get("pydantic_core"), "ValidationError", None)


def validation_error(cls: Any, title: str, problems: list[dict[str, Any]]) -> Exception:
    """Rebuilds a ValidationError, which is implemented in Rust and has no ordinary constructor."""
    custom = sys.modules["pydantic_core"].PydanticCustomError
    lines = [{"type": custom(p["type"], p["msg"]), "loc": p["loc"], "input": p["input"]} for p in problems]
    error: Exception = cls.from_exception_data(title, lines)
    return error
