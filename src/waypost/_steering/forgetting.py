"""Erases memories, and the runs that used them."""

from dataclasses import asdict, dataclass
from typing import Any

from waypost._store import calls, erasures, memories, pruning
from waypost._store.memories import Scope
from waypost._store.transaction import Transaction

_EVER = 1e18


@dataclass(frozen=True)
class Forgotten:
    """What a `forget` erased."""

    __module__ = "waypost"  # the name under which it is stored

    count: int
    """Of memories, each with all its versions."""
    erased_runs: list[str]
    runs: list[str]
    """Those that read or wrote there, and whose records may still hold the words."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def forget(tx: Transaction, scope: Scope, key: str | None, *, erase_runs: bool) -> Forgotten:
    count = memories.erase(tx, scope, key)
    users = erasures.users(tx, scope, key)  # only now, as erasing waits for those who are writing there
    for run_id in users:  # which grows: an emit hands what a run has read to the runs that it starts
        ledger = [call.entry for call in calls.notes_and_ledger(tx, run_id) if call.entry]
        for started in sorted({started for entry in ledger for started in entry.started} - {*users}):
            erasures.note_use(tx, scope, [key or ""], started)
            users.append(started)
    erased = pruning.still_ended(tx, users, _EVER) if erase_runs else []
    for run_id in erased:
        pruning.erase_run(tx, run_id)
    memories.declare(tx, scope.memory)  # a run may have searched a memory that was never written
    erasures.owe_scrub(tx, scope.memory)  # even for none: what had expired may be in the files still
    return Forgotten(count, erased, sorted({*users} - {*erased}))
