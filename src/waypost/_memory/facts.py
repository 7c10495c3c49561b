"""`Fact`, which a memory's reads return, and the validation of keys and scopes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from waypost._errors import UsageError
from waypost._journal.documents import timestamp
from waypost._journal.records import MAX_ID_CHARACTERS
from waypost._store.tables.memory.memories import Scope, Version
from waypost._values import blobs
from waypost._values.blobs import Tree

_MOST_PARTS = 16


@dataclass(frozen=True)
class Fact:
    """One version of a memory."""

    __module__ = "waypost"  # the name under which it is stored

    scope: tuple[str, ...]
    key: str
    value: Any
    version: int
    state: str
    """`current`, `superseded`, or `retracted` by a rewind."""
    run: str | None
    call: int | None
    """The number of the call in `run` that wrote it."""
    written_at: datetime
    expires_at: datetime | None
    score: float = 0.0
    """How well it matches, compared with the other hits of the same search."""

    def to_json(self) -> dict[str, Any]:
        """For a fact from a Client, whose value is plain JSON."""
        times = {"written_at": self.written_at, "expires_at": self.expires_at}
        shown = {name: at and timestamp(at.timestamp()) for name, at in times.items()}
        return vars(self) | {"scope": list(self.scope)} | shown


def row_of(version: Version, score: float = 0.0) -> list[Any]:
    """A fact as the journal records it. The value stays as text, so reading it needs none of the app's classes."""
    return [*version[:-1], blobs.unwrap(version.value).decode("utf-8", "surrogatepass"), score]


def version_of(row: Sequence[Any]) -> Version:
    key, version, state, run, call, at, expires_at, text, _ = row
    return Version(key, version, state, run, call, at, expires_at, blobs.wrap(text.encode("utf-8", "surrogatepass")))


def fact_of(scope: Scope, row: Sequence[Any], decode: Callable[[Tree], Any]) -> Fact:
    key, version, state, run, call, at, expires_at, text, score = row
    value = decode(blobs.parse(text.encode("utf-8", "surrogatepass")))
    expiry = None if expires_at is None else datetime.fromtimestamp(expires_at, UTC)
    return Fact(scope.parts, key, value, version, state, run, call, datetime.fromtimestamp(at, UTC), expiry, score)


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID_CHARACTERS:
        raise UsageError(f"{what} is a string of 1 to {MAX_ID_CHARACTERS} characters, not {text!r:.60}.")
    return str.__str__(text)


def scope_in(memory: Scope, parts: object, *, whole: bool = False) -> Scope:
    """Validates `parts` as a scope of this memory. With `whole`, an empty tuple is allowed and means all scopes."""
    if not isinstance(parts, tuple | list):
        raise UsageError(f"A scope is a tuple of strings, such as ('users', 'alice'), not {parts!r:.60}.")
    if not (parts or whole):
        raise UsageError(
            "The scope is empty, which would mean everybody's memories; name one, such as ('users', 'alice')."
        )
    if len(parts) > _MOST_PARTS:
        raise UsageError(f"A scope has at most {_MOST_PARTS} parts, and this one has {len(parts)}.")
    return memory._replace(parts=tuple(check_text(part, "Each part of a scope") for part in parts))
