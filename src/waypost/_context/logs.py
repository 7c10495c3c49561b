"""One execution's cache of a conversation's log. An append never waits: it is written with the run's next commit."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from waypost._errors import Conflict, Undecodable, UsageError
from waypost._journal.states import Reason, State
from waypost._runtime.extension import BLOCKING, Caller, Execution, newest_seen, note_changed_message
from waypost._store.interface import Work
from waypost._store.tables import calls, conversations
from waypost._store.tables.conversations import Entry
from waypost._values import blobs

T = TypeVar("T")

OUTDATED = (
    "This conversation has been added to in a child or a pass of a loop. Keep it in the loop's state, or return it "
    "from the child, and go on with that."
)

_PROBE_BYTES = 48

_logs: "WeakKeyDictionary[Execution, dict[str, Log]]" = WeakKeyDictionary()
_logs_lock = threading.Lock()


def of(execution: Execution, key: str) -> "Log":
    with _logs_lock:
        return _logs.setdefault(execution, {}).setdefault(key, Log(stored_key(execution, key)))


def stored_key(execution: Execution, key: str) -> str:
    """Where the store has the log. A fork has its origin's keys in its digests, but writes to logs of its own."""
    return conversations.key_in_fork(key, execution.run_id) if execution.fork else key


def verified(execution: Execution, work: Work[T]) -> T:
    """Runs a read of entries, and blocks the run if they cannot be decoded."""
    try:
        return execution.read(work)
    except Undecodable as error:
        _block(execution, Reason.UNDECODABLE, str(error))


def _block(execution: Execution, reason: Reason, why: str) -> NoReturn:
    BLOCKING.run(execution.block(BLOCKING, reason, {"why": why}))


def replays_changes(caller: Caller, scope: str) -> bool:
    """Whether a replay that reaches the caller would also have made the changes that were made in `scope`.

    That holds inside the scope, and after a child or a loop that has not completed. A replay skips a completed one.
    """
    if caller.scope.startswith(scope):
        return True
    execution, inner = caller.execution, re.fullmatch(rf"{caller.scope}(\d+)/(p\d+/)?", scope)
    call = execution.read(lambda tx: calls.get(tx, execution.run_id, int(inner[1]))) if inner else None
    return call is not None and call.state is not State.DONE


class Log:
    def __init__(self, key: str) -> None:
        self.lock = threading.RLock()
        self.opened = "", 0
        """The scope and the call number of the latest `Conversation.open`."""
        self.reworded: dict[int, bytes] = {}
        """By position, today's text of the messages whose stored text is kept for the decisions made on it."""
        self.cursor: Callable[[], dict[str, Any]] | None = None
        """Gives the fields of the conversation that has appended last."""
        self._key = key
        self._held: dict[int, Entry] = {}
        """The entries that are in use, which may not be committed yet."""
        self._recorded: dict[int, str] | None = None
        """By position, the hashes of the stored entries that the replay has not appended again yet."""
        self._has_added = False
        self._length = 0

    def read(self, execution: Execution, first: int, stop: int, *, keep: bool = True) -> list[Entry]:
        found = self._held if keep else self._held.copy()
        if missing := [position for position in range(first, stop) if position not in found]:
            read = functools.partial(conversations.entries, key=self._key, first=missing[0], stop=missing[-1] + 1)
            for entry in verified(execution, read):
                found.setdefault(entry.position, entry)
            if not found.keys() >= set(missing):
                _block(execution, Reason.UNDECODABLE, "messages of its conversation have been erased")
        return [found[position] for position in range(first, stop)]

    def leads_to(self, execution: Execution, length: int, head: str) -> bool:
        """Whether a recorded position is still on this log, which a replay may have rewritten."""
        if held := self._held.get(length - 1):
            return held.head == head
        if length > self._length and self._has_added:
            return False
        return (
            not length
            or execution.read(lambda tx: conversations.heads(tx, self._key, length - 1)).get(length - 1) == head
        )

    def release(self, first: int, stop: int) -> None:
        """For entries that are committed, and have left the window."""
        for position in range(first, stop):
            self._held.pop(position, None)

    def append(self, caller: Caller, entry: Entry, stands_for: Callable[[Entry], bool] = lambda _: False) -> Entry:
        """Returns the entry that the log now has. That is the stored one, if it differs and `stands_for` accepts it."""
        execution, key = caller.execution, self._key
        if entry.position < self._length:
            raise UsageError(OUTDATED)
        if self._recorded is None:
            self._check_owner(execution, entry.position)
            self._recorded = execution.read(lambda tx: conversations.heads(tx, key, entry.position))
        recorded = self._recorded.pop(entry.position, None)
        if recorded and recorded != entry.head:
            (stored,) = self.read(execution, entry.position, entry.position + 1, keep=False)
            if stands_for(stored):
                self.reworded[entry.position], entry = entry.text, stored
            else:
                note_changed_message(execution, entry.position, stored.text, entry.text)
        if recorded != entry.head:
            after = self._after(caller)
            if recorded:
                self._check_replaceable(caller, entry.position)
                # It may differ because a step ran again. If so, code that skips that step must not take it for its own.
                after = max(after, newest_seen(execution), key=abs)
            source, text = _source(execution, entry.text)
            value = conversations.packed(entry.text, text)
            if not self._has_added:  # stored entries from here on belong to another branch of the history
                execution.write_later(lambda tx: conversations.cut(tx, key, entry.position))
            execution.write_later(lambda tx: conversations.add(tx, key, entry, execution.run_id, after, source, value))
            self._recorded, self._has_added = {}, True
        self._held[entry.position], self._length = entry, entry.position + 1
        return entry

    def _after(self, caller: Caller) -> int:
        """The number of the call that a new entry follows, by which a rewind finds the entries to remove.

        It is negative if the entry is made inside that call, such as a child workflow, and not after it.
        """
        scope, opening = self.opened  # another task may have opened it, and then `caller.after` can be lower
        after = max(caller.after, opening if scope == caller.scope else 0)
        return -after if re.search(rf"(^|/){after}/([a-z]\d+/)?$", caller.scope) else after

    def _check_owner(self, execution: Execution, length: int) -> None:
        """Raises Conflict unless this run has the conversation.

        `open` checks that too, but it may have been called in a scope that the replay skips, or in another run.
        """
        header = execution.read(lambda tx: conversations.header(tx, self._key))
        if header.run != execution.run_id if header else length:  # a new one has no header until the next commit
            since = f"run {header.run} has it" if header and header.run else "no run has it open any more"
            raise Conflict(f"Run {execution.run_id} cannot add to this conversation: {since}.")

    def _check_replaceable(self, caller: Caller, position: int) -> None:
        """Blocks the run instead of overwriting entries of a finished scope, which no replay would append again."""
        if caller.execution.read(
            lambda tx: conversations.is_tail_from_elsewhere(tx, self._key, position, caller.scope)
        ):
            why = (
                f"the replay appended another message {position} to a conversation that went on in a child or a loop; "
                "unless the code has changed, keep it in the loop's state or return it from the child"
            )
            _block(caller.execution, Reason.DIVERGED, why)


def _source(execution: Execution, text: bytes) -> tuple[int | None, bytes | None]:
    """The number and the text of a recent step result that contains this message, so it need not be stored twice."""
    middle = len(text) // 2
    probe = text[middle : middle + _PROBE_BYTES]
    for number, outcome in reversed(execution.results.copy()) if len(text) > 4 * _PROBE_BYTES else ():
        if probe in (result := blobs.unwrap(outcome)):
            return number, result
    return None, None
