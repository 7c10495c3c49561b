"""What a unit of work sees of the database."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Execute(Protocol):
    def __call__(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows: ...


@dataclass(slots=True)
class Transaction:
    execute: Execute
    now: float
    """The database's clock."""


Work: TypeAlias = Callable[[Transaction], T]


def escape(text: str) -> str:
    """Makes any string fit a text column: databases differ on U+0000 and on lone surrogates."""
    return text if text.isprintable() and "\\" not in text else text.encode("unicode_escape").decode()


def unescape(text: str) -> str:
    return text.encode().decode("unicode_escape") if "\\" in text else text
