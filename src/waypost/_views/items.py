"""What a capture hands to the maintainer, and the queue between them."""

import threading
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from waypost._views.sources.protocol import Row, Snapshot, Table

CHUNK_WEIGHT = 5000
"""A transaction up to this weight is applied in one piece. A change weighs 1, and 1 more for each 2 KB."""
_BATCH_WEIGHT = 8000


class Edit(NamedTuple):
    table: str
    key: str
    former_key: str
    row: Row | None
    packed: bytes | None
    """None for a partial row too."""


class Edits(NamedTuple):
    edits: list[Edit]
    weight: int
    position: str | None
    """None in the middle of a transaction or a snapshot."""


class Restart(NamedTuple):
    tables: Mapping[str, Table]
    snapshot: Snapshot


class Cleared(NamedTuple):
    table: str


class Mark(NamedTuple):
    """A barrier that has been reached."""

    answered: int
    as_of: float
    retained_bytes: int | None


class Trouble(NamedTuple):
    text: str
    is_gap: bool


Item: TypeAlias = Edits | Restart | Cleared | Mark | Trouble


def _weight(item: Item) -> int:
    return 1 + item.weight if isinstance(item, Edits) else 1


class Queue:
    """Each source may be a batch or one chunk ahead."""

    def __init__(self) -> None:
        self._items: deque[tuple[str, Item]] = deque()
        self._weights: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._closed = self._is_urgent = False

    def put(self, source: str, item: Item) -> None:
        with self._changed:
            while self._weights[source] >= _BATCH_WEIGHT and not self._closed:
                self._changed.wait()
            self._items.append((source, item))
            self._weights[source] += _weight(item)
            self._is_urgent |= type(item) is not Edits or self._weights[source] > CHUNK_WEIGHT
            if self._is_urgent or len(self._items) == 1:
                self._changed.notify_all()

    def take(self, seconds: float, linger_seconds: float) -> list[tuple[str, Item]]:
        """What is there, or comes within that time. A chunk begins a batch, and a Restart is alone in its own.

        It lingers for more, unless a barrier is waiting.
        """
        batch: list[tuple[str, Item]] = []
        with self._changed:
            self._changed.wait_for(lambda: self._is_urgent or self._closed, linger_seconds)
            self._changed.wait_for(lambda: self._items or self._closed, seconds)
            total = 0
            while self._items and total < _BATCH_WEIGHT:
                item = self._items[0][1]
                if batch and (_weight(item) > CHUNK_WEIGHT or Restart in (type(item), type(batch[0][1]))):
                    break
                batch.append(self._items.popleft())
                total += _weight(item)
            self._is_urgent = bool(self._items)
        return batch

    def make_room(self) -> None:
        """Apart from `take`, so that captures which are ahead use the interpreter while a commit waits for the disk."""
        with self._changed:
            self._weights = Counter()
            for source, item in self._items:
                self._weights[source] += _weight(item)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
