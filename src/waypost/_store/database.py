"""What a store needs of its database."""

from collections.abc import Callable
from threading import Event
from typing import Protocol, TypeVar

from waypost._errors import StoreError
from waypost._store.transaction import Work

T = TypeVar("T")


class Busy(Exception):
    """The work would have to wait, and the caller asked not to."""


class Absent(StoreError):
    """There is no store at that address, and none was to be created."""


class Indigestible(StoreError):
    """The database is sound, but has refused something that one unit of work gave it."""


class Database(Protocol):
    created: bool

    def now(self) -> float:
        """Its clock."""

    def read(self, work: Work[T], *, snapshot: bool = True) -> T:
        """Runs `work`. Without `snapshot`, each statement may see a later state than the one before."""

    def write(self, work: Work[T], *, wait: bool = True) -> T:
        """Runs `work` and commits it durably, once, or leaves no trace of it."""

    def write_apart(self, work: Work[T]) -> T:
        """`write` for work that may take long, or that lends the connection to the user's code."""

    def watch(self, wake: Callable[[], None], stop: Event) -> None:
        """Calls `wake` when a run may have become ready, until `stop`. It can miss one, so callers also poll."""

    def scrub(self) -> None:
        """Leaves nothing that has been deleted in its files, if that is in its power."""

    def examine(self) -> list[tuple[str, str]]:
        """The severity and text of each thing that is wrong with the database or its settings."""

    def is_own(self, error: Exception) -> bool:
        """Whether the database raised this, rather than the work."""

    def close(self) -> None: ...
