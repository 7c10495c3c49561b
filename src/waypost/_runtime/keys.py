"""`once_per` keys. Equal things must give one key in every process and every later version of the code."""

import enum
import json
import re
import string
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from hashlib import blake2b
from typing import Any
from uuid import UUID

from waypost._errors import UsageError
from waypost._runtime.definitions import Definition
from waypost._runtime.signatures import Arguments, Hook
from waypost._values.secrets import mask_urls

_SCALARS = (str, int, float, Decimal, UUID, date, time, bytes)


class BusinessKey(string.Formatter):
    def __init__(self, effect: Definition, once_per: str | Callable[..., Any]) -> None:
        self._effect = effect
        self._source = once_per if isinstance(once_per, str) else Hook(once_per, effect.signature, "once_per=")
        used = self._source.wants if isinstance(self._source, Hook) else self._fields(self._source)
        if secret := used & effect.unrecorded:
            raise self._refusal(f"is stored, so it cannot use the unrecorded {min(secret)}")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"once_per= of {self._effect.name} {problem}.")

    def _fields(self, template: str) -> frozenset[str]:
        try:
            fields = [field for _, field, _, _ in self.parse(template) if field is not None]
        except ValueError as error:
            raise self._refusal(f"is no valid format string: {error}") from None
        if template in self._effect.signature.names:
            raise self._refusal(f'would be one key for every call; write "{{{template}}}"')
        return self._effect.signature.check_names([re.split(r"[.\[]", field)[0] for field in fields], "once_per=")

    def of(self, arguments: Arguments) -> tuple[str, str]:
        """A call's key: its digest for the whole store, and its text for people."""
        if isinstance(self._source, str):
            key = self.vformat(self._source, (), self._effect.signature.defaults | arguments)
        elif (found := self._source(arguments)) is None:
            raise self._refusal("returned None, which identifies nothing")
        else:
            key = self._text(found)
        whole = json.dumps([self._effect.home.name, self._effect.name, key]).encode()
        return blake2b(whole, digest_size=16).hexdigest(), mask_urls(key)[:256]

    def format_field(self, value: Any, format_spec: str) -> str:
        return format(value, format_spec) if format_spec else self._text(value)

    def _text(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return self._text(value.value)
        if value is None or isinstance(value, _SCALARS):
            return str(value)
        if isinstance(value, Mapping):
            return json.dumps(sorted(map(self._text, value.items())))
        if isinstance(value, list | tuple | set | frozenset):
            parts = [self._text(part) for part in value]
            return json.dumps(parts if isinstance(value, list | tuple) else sorted(parts))
        raise self._refusal(
            f"uses a whole {type(value).__qualname__}, whose text may change; name the fields that identify it"
        )
