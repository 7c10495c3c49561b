"""One execution's view of a conversation's log. An append never waits: it goes with the run's next commit."""

import functools
import threading
from weakref import WeakKeyDictionary

from waypost._errors import Undecodable, UsageError
from waypost._runtime.context import Branch
from waypost._runtime.execution import Execution
from waypost._store import conversations
from waypost._store.conversations import Entry
from waypost._values import blobs

OUTDATED = (
    "This conversation has been added to in a child or a pass of a loop. Keep it in the loop's state, or return it "
    "from the child, and go on with that."
)

_PROBE_BYTES = 48

_logs: "WeakKeyDictionary[Execution, dict[str, Log]]" = WeakKeyDictionary()


def of(execution: Execution, key: str) -> "Log":
    with execution.lock:
        return _logs.setdefault(execution, {}).setdefault(key, Log(key))


class Log:
    def __init__(self, key: str) -> None:
        self.lock = threading.RLock()
        self._key = key
        self._held: dict[int, Entry] = {}
        """The entries that are in use, which may not be committed yet."""
        self._recorded: dict[int, str] | None = None
        """The heads of the entries that a replay is yet to append again."""
        self._has_added = False
        self._length = 0

    def read(self, execution: Execution, first: int, stop: int, *, keep: bool = True) -> list[Entry]:
        found = self._held if keep else self._held.copy()
        if missing := [position for position in range(first, stop) if position not in found]:
            read = functools.partial(conversations.entries, key=self._key, first=missing[0], stop=missing[-1] + 1)
            for entry in execution.read(read):
                found.setdefault(entry.position, entry)
            if not found.keys() >= set(missing):
                raise Undecodable("the conversation has been erased")
        return [found[position] for position in range(first, stop)]

    def release(self, first: int, stop: int) -> None:
        """For entries that are committed, and have left the window."""
        for position in range(first, stop):
            self._held.pop(position, None)

    def append(self, branch: Branch, entry: Entry) -> None:
        execution, key = branch.execution, self._key
        if entry.position < self._length:
            raise UsageError(OUTDATED)
        if self._recorded is None:
            self._recorded = execution.read(lambda tx: conversations.heads(tx, key, entry.position))
        if self._recorded.pop(entry.position, None) != entry.head:
            source, text = _source(execution, entry.text)
            value = conversations.packed(entry.text, text)
            if not self._has_added:  # what is there from here on belongs to another branch of the history
                execution.unsaved.append(lambda tx: conversations.cut(tx, key, entry.position))
            execution.unsaved.append(
                lambda tx: conversations.add(tx, key, entry, execution.run_id, branch.after, source, value)
            )
            self._recorded, self._has_added = {}, True
        self._held[entry.position], self._length = entry, entry.position + 1


def _source(execution: Execution, text: bytes) -> tuple[int | None, bytes | None]:
    """The number and the text of a recent step's result that this repeats."""
    middle = len(text) // 2
    probe = text[middle : middle + _PROBE_BYTES]
    for number, outcome in reversed(execution.results.copy()) if len(text) > 4 * _PROBE_BYTES else ():
        if probe in (result := blobs.unwrap(outcome)):
            return number, result
    return None, None
