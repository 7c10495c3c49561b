"""Records the turns of a thread, and finds the effects of earlier turns that a new one could repeat.

A turn is one invocation of a graph on the thread, from a scope of a run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from waypost._journal.records import Call
from waypost._journal.states import ENDED
from waypost._runtime.extension import framework_scopes
from waypost._store.interface import Columns, Transaction
from waypost._store.tables import calls, runs
from waypost.integrations.langgraph._tasks import step_of

STAMP = "waypost"
"""The key, in a checkpoint's metadata, of the run and the scope of the invocation that made it."""

_SELECT = "SELECT number, run, scope, is_open, adopted FROM waypost_graph_turns WHERE thread = ?"
_STAMPED = (
    f"{_SELECT} AND scope = ? AND (run = ? OR EXISTS (SELECT 1 FROM waypost_runs WHERE id = run AND fork IS NOT NULL)) "
    "ORDER BY run = ? DESC"
)
"""The turn that a stamp names. In a fork's copy of a thread, the origin's turns have become the fork's."""
_PARENT_AND_METADATA = Columns("waypost_graph_checkpoints", "parent metadata")


class Turn(NamedTuple):
    number: int
    run: str
    scope: str
    is_open: int
    adopted: str | None


class Origin(NamedTuple):
    """The checkpoint that a graph starts from, or else its nearest ancestor, that was made by a turn."""

    id: str | None = None
    step: int = -2
    turn: int = 0


def last(tx: Transaction, thread: str) -> Turn | None:
    row = tx.execute(f"{_SELECT} ORDER BY number DESC LIMIT 1", (thread,)).fetchone()
    return Turn(*row) if row else None


def is_busy(tx: Transaction, turn: Turn) -> bool:
    run = runs.get(tx, turn.run) if turn.is_open else None
    return run is not None and run.status not in ENDED


def add(tx: Transaction, thread: str, turn: Turn) -> None:
    tx.execute("INSERT INTO waypost_graph_turns VALUES (?, ?, ?, ?, ?, ?)", (thread, *turn))


def set_open(tx: Transaction, thread: str, run: str, scope: str, *, to: bool) -> None:
    sql = "UPDATE waypost_graph_turns SET is_open = ? WHERE thread = ? AND run = ? AND scope = ?"
    tx.execute(sql, (int(to), thread, run, scope))


def remove_from(tx: Transaction, thread: str, number: int) -> None:
    tx.execute("DELETE FROM waypost_graph_turns WHERE thread = ? AND number >= ?", (thread, number))


def forget(tx: Transaction, thread: str) -> None:
    """Removes the turns of a deleted thread.

    A turn that is under way is kept, as it may still write and send effects.
    """
    turn = last(tx, thread)
    remove_from(tx, thread, 0)
    if turn and is_busy(tx, turn):
        add(tx, thread, turn)


def origin(
    tx: Transaction, thread: str, checkpoint: str | None, load: Callable[[bytes], Any], *, applied: bool = False
) -> Origin:
    """Finds a checkpoint's `Origin`.

    `applied` skips checkpoints that hold only an input, which new input would drop.
    """
    sql = "FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = '' AND id = ?"
    while checkpoint and (row := tx.select(_PARENT_AND_METADATA, sql, (thread, checkpoint)).fetchone()):
        metadata = load(row[1])
        run, _, scope = str(metadata.get(STAMP, "")).rpartition(" ")
        counts = run and not (applied and metadata["source"] == "input")
        if counts and (turn := tx.execute(_STAMPED, (thread, scope, run, run)).fetchone()):
            return Origin(checkpoint, metadata["step"], turn[0])
        checkpoint = row[0]
    return Origin()


class Effect(NamedTuple):
    run: str
    call: Call
    is_pending: bool
    """The effect belongs to the graph's step that directly follows the origin."""

    def __str__(self) -> str:
        return f"{self.call.name} (call {self.call.number} of run {self.run})"


def head(tx: Transaction, thread: str, namespace: str = "") -> str | None:
    sql = "SELECT id FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = ? ORDER BY id DESC LIMIT 1"
    row = tx.execute(sql, (thread, namespace)).fetchone()
    return row[0] if row else None


def effects_since(tx: Transaction, thread: str, since: Origin) -> Iterator[Effect]:
    """The effects that have happened since the origin and were not undone, on any fork of the thread."""
    for row in tx.execute(f"{_SELECT} AND number >= ? ORDER BY number", (thread, since.turn)).fetchall():
        turn = Turn(*row)
        for call in calls.notes_and_ledger(tx, turn.run):
            if call.is_own_act and call.scope.startswith(f"{turn.scope}s"):
                step = step_of(call.scope.removeprefix(turn.scope))
                if turn.number > since.turn or step > since.step:
                    yield Effect(turn.run, call, step == since.step + 1)


def cut_off(tx: Transaction, thread: str, checkpoint: str | None, load: Callable[[bytes], Any]) -> list[Effect]:
    """The effects that have happened, although the results of their tasks are not in this checkpoint's state."""
    return list(effects_since(tx, thread, origin(tx, thread, checkpoint, load, applied=True)))


def unfinished(tx: Transaction, subject: str, effects: Sequence[Effect]) -> list[Effect]:
    """Those of the effects whose tasks would run again on a plain resume."""
    finished = {run: tuple(finished_scopes(tx, run, subject)) for run in {effect.run for effect in effects}}
    return [effect for effect in effects if not effect.call.scope.startswith(finished[effect.run])]


def finished_scopes(tx: Transaction, run: str, subject: str) -> set[str]:
    return {scope for mark in framework_scopes.marks(tx, run, subject, set_aside=False) for scope in mark.finishes}
