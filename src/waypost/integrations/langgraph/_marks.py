"""A saver that commits each of its writes together with a mark in the run's journal.

The marks say which checkpoints and writes a run has made, so that a rewind or a retry can take them back.
"""

import base64
from collections.abc import Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from waypost._runtime.extension import TICK_SECONDS, Caller, Driver, Mark, PlaceSwitch, framework_scopes
from waypost._store.interface import Columns, Transaction, escape
from waypost.integrations.langgraph._internals import ERROR_SOURCE_NODE, FAILURE_CHANNELS, NULL_TASK_ID
from waypost.integrations.langgraph._saver import WaypostSaver
from waypost.integrations.langgraph._storage import _pieces
from waypost.integrations.langgraph._storage._pieces import recipe_of
from waypost.integrations.langgraph._storage._threads import WRITE_ROW, Key
from waypost.integrations.langgraph._storage._turns import STAMP, head
from waypost.integrations.langgraph._tasks import Node, Tasks, without_ids

_MOST_TICKS = 1000
_WRITE = Columns("waypost_graph_writes", "position path channel format recipe")
_WRITES_OF = "waypost_graph_writes WHERE thread = ? AND namespace = ? AND checkpoint = ?"


class MarkingSaver(WaypostSaver):
    """The saver for one invocation of a graph."""

    _is_bare = False

    def __init__(self, saver: WaypostSaver, caller: Caller, subject: str, tasks: Tasks) -> None:
        vars(self).update(vars(saver))
        self._caller, self._subject, self._tasks = caller, subject, tasks

    async def _put(
        self, driver: Driver, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> RunnableConfig:
        key, execution = self._key(config)._replace(id=escape(checkpoint["id"])), self._caller.execution
        nodes = await self._await_writes(driver, config["configurable"].get("checkpoint_ns") or "", metadata["step"])
        if metadata["source"] != "update":  # an update may undo a task that has run, so it gets no stamp
            metadata = cast(CheckpointMetadata, {**metadata, STAMP: f"{execution.run_id} {self._caller.scope}"})

        def mark(tx: Transaction) -> None:
            self._mark(tx, "graph:checkpoint", nodes, at=[key.namespace, key.id], source=metadata["source"])

        with PlaceSwitch(self._caller):
            await self._account(driver, nodes)
            saved = await super()._put(
                cast(Driver, framework_scopes.JointCommitDriver(driver, mark)), config, checkpoint, metadata
            )
        self._tasks.finish(nodes)
        await execution.stop_if_asked(driver)
        return saved

    async def _put_writes(
        self, driver: Driver, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> None:
        key, channels = self._key(config), {channel for channel, _ in writes}
        for node in self._tasks.with_id(task) if ERROR in channels else ():
            node.give_up()
            if node.has_bad_turn:  # it failed only after it had made its writes
                writes = [write for write in writes if write[0] in FAILURE_CHANNELS]
        done = ERROR_SOURCE_NODE in channels or (ERROR not in channels and bool(channels - {RESUME, INTERRUPT}))
        nodes = self._tasks.with_id(task) if done else []

        details: dict[str, Any] = {"task": escape(task), "answered": RESUME in channels}

        def note_what_it_replaces(tx: Transaction) -> None:
            details["over"] = _rows(tx, key, escape(task))

        def mark(tx: Transaction) -> None:
            name, of = f"node:{nodes[0].node}" if nodes else "graph:writes", [escape(node.namespace) for node in nodes]
            self._mark(tx, name, nodes, at=[key.namespace, key.id], of=of, **details)

        with PlaceSwitch(self._caller):
            await self._account(driver, nodes)
            joining = cast(Driver, framework_scopes.JointCommitDriver(driver, mark, note_what_it_replaces))
            await super()._put_writes(joining, config, writes, task, path)
        self._tasks.finish(nodes)

    async def _account(self, driver: Driver, nodes: list[Node]) -> None:
        self._caller.execution.check()
        for node in nodes:
            await framework_scopes.finish_task(driver, self._caller.execution, node)

    async def _await_writes(self, driver: Driver, namespace: str, step: int) -> list[Node]:
        """Waits until a step's writes are committed, and returns the tasks that have no writes to wait for.

        LangGraph hands over a step's writes and its checkpoint concurrently, but the writes' marks must come first.
        """
        for _ in range(_MOST_TICKS):
            seen, nodes = self._tasks.changed.version, self._tasks.up_to(namespace, step)
            if all(node.failed for node in nodes):
                break
            await driver.wait(self._tasks.changed, seen, TICK_SECONDS)
            self._caller.execution.check()
        return nodes

    def _mark(self, tx: Transaction, name: str, nodes: list[Node], **details: Any) -> None:
        finishes = [node.scope for node in nodes]
        framework_scopes.mark(tx, self._caller.execution, name, self._subject, self._caller.scope, finishes, **details)


def _rows(tx: Transaction, key: Key, task: str) -> list[list[Any]]:
    rows = tx.select(_WRITE, f"FROM {_WRITES_OF} AND task = ?", (*key, task)).fetchall()
    values = _pieces.join(tx, key.thread, [row[4] for row in rows], _pieces.Recent())
    return [[*row[:4], base64.b64encode(value).decode()] for row, value in zip(rows, values, strict=True)]


def has_checkpoint(tx: Transaction, thread: str, checkpoint: str) -> bool:
    sql = "SELECT 1 FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = '' AND id = ?"
    return tx.execute(sql, (thread, checkpoint)).fetchone() is not None


def root_checkpoints(marks: Sequence[Mark]) -> list[str]:
    made = [mark.details["at"] for mark in marks if "at" in mark.details and "task" not in mark.details]
    return [checkpoint for namespace, checkpoint in made if not namespace]


def left_over(tx: Transaction, thread: str, marks: Sequence[Mark]) -> list[Mark]:
    """The marks for the errors, questions and answers of tasks that are about to run again."""
    finished = {mark.details.get("task") for mark in marks if mark.finishes}
    writes = [mark for mark in marks if "task" in mark.details and mark.details["task"] not in finished]
    heads = {namespace: head(tx, thread, namespace) for namespace in {mark.details["at"][0] for mark in writes}}
    return [mark for mark in writes if heads[mark.details["at"][0]] == mark.details["at"][1]]


def not_gone_past(marks: Sequence[Mark]) -> list[Mark]:
    """The checkpoints at which a graph or a subgraph may have had to stop for `interrupt_before` or `interrupt_after`.

    LangGraph treats any resume as permission to pass such a stop. So these checkpoints are taken back and made again
    from their parents' writes.
    """
    found: list[Mark] = []
    seen: set[str] = set()
    ended: set[str] = set()
    for mark in reversed([mark for mark in marks if "at" in mark.details]):
        namespace = mark.details["at"][0]
        is_left = any(_is_in(namespace, task) or _is_in(namespace, without_ids(task)) for task in ended)
        if mark.details.get("source") == "loop" and not is_left and not any(_is_in(each, namespace) for each in seen):
            found.append(mark)
        if not namespace and "task" not in mark.details:
            break
        seen.add(namespace)
        ended.update(mark.details.get("of", ()))
    return found


def _is_in(namespace: str, outer: str) -> bool:
    return not outer or f"{namespace}|".startswith(f"{outer}|")


def take_back(tx: Transaction, thread: str, marks: Sequence[Mark]) -> None:
    for mark in sorted(marks, key=lambda mark: mark.number, reverse=True):
        if "at" not in mark.details:
            continue
        key = Key(thread, *mark.details["at"])
        if (task := mark.details.get("task")) is None:
            tx.execute("DELETE FROM waypost_graph_checkpoints WHERE thread = ? AND namespace = ? AND id = ?", key)
            tx.execute(f"DELETE FROM {_WRITES_OF}", key)
            continue
        tx.execute(f"DELETE FROM {_WRITES_OF} AND task = ?", (*key, task))
        for *row, value in mark.details["over"]:
            recipe = recipe_of([base64.b64decode(value)])
            tx.insert(WRITE_ROW, (*key, task, *row, recipe))


def drop_answer(tx: Transaction, thread: str) -> None:
    """Deletes the value of `Command(resume=)`.

    LangGraph keeps it after a task has used it, and would give it to the next.
    """
    where = (thread, "", head(tx, thread), NULL_TASK_ID, RESUME)
    tx.execute(f"DELETE FROM {_WRITES_OF} AND task = ? AND channel = ?", where)
