"""The private names of LangGraph that this integration needs, each with the reason why no public API will do.

tests/integrations/test_internals.py fails when a release of LangGraph changes one of them.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.serde.types import ERROR, RESUME
from langgraph.types import PregelExecutableTask

EXECUTION_KEY = "__pregel_waypost"
"""Our entry in a config. LangGraph leaves only keys with this prefix out of everything that it stores and streams."""

ERROR_SOURCE_NODE = "__error_source_node__"
"""A task that writes to this channel has had its error handled. A saver is told that in no other way."""

FAILURE_CHANNELS = (ERROR, ERROR_SOURCE_NODE, RESUME)
"""All that a task writes to if its node raises."""

NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"
"""The task under which a saver gets the writes of a `Command`, which belong to no node."""


def is_of_running_graph(config: RunnableConfig) -> bool:
    """Whether a saver was given this config by a graph that is starting, and not by `get_state` or by a user.

    The checkpointer interface does not say who is calling.
    """
    return "__pregel_runtime" in config["configurable"]


def checkpointer_of(config: RunnableConfig) -> object:
    """The checkpointer of the graph that a node's config belongs to. The public `Runtime` does not have it."""
    return config.get("configurable", {}).get("__pregel_checkpointer")


@contextlib.contextmanager
def outside_any_node() -> Iterator[None]:
    """Hides the current node's config, so that a graph invoked in the block does not become a subgraph of it.

    A node of another graph may have started the run. As a subgraph, our graph would use that graph's checkpointer.
    """
    outer = var_child_runnable_config.get()
    if not (outer and "__pregel_task_id" in outer.get("configurable", {})):
        yield
        return
    var_child_runnable_config.set(None)
    try:
        yield
    finally:
        var_child_runnable_config.set(outer)


def is_missing_checkpoint_future(error: BaseException | None) -> bool:
    """Whether this is how LangGraph crashes on a subgraph with `checkpointer=False` under `durability="sync"`.

    A node can call any subgraph, so the combination cannot be refused in advance.
    """
    return isinstance(error, AttributeError) and error.name == "_put_checkpoint_fut"


def drop_update(error: BaseException) -> None:
    """Takes back the update of the task that `error` ended after its node had returned.

    If the node has an error handler, LangGraph would apply that update too. No callback is given the task, so this
    takes it from the local variables of LangGraph's frames.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        task = frame.f_locals.get("task")
        if isinstance(task, PregelExecutableTask) and any(value is error for _, value in task.writes):
            for _ in range(len(task.writes)):
                if (write := task.writes.popleft())[0] in FAILURE_CHANNELS:
                    task.writes.append(write)
            return


class ChildCounters:
    """The counters from which LangGraph makes the ids of one node's subgraphs and `@task`s.

    LangGraph does not reset them when it retries the node. The retry's children would get new ids, run as new work and
    repeat their effects. The counters are in a private entry of the node's config, which no callback is given.
    """

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._scratchpad: Any = None

    def find_in_config(self, config: Any) -> None:
        configurable = config.get("configurable", {}) if isinstance(config, dict) else {}
        if configurable.get("checkpoint_ns") == self._namespace:
            self._scratchpad = configurable["__pregel_scratchpad"]

    def find_in_traceback(self, error: BaseException) -> None:
        """Takes the config from the local variables of LangGraph's frames.

        A `@task` is counted when it is submitted. If the node fails before the task starts, no callback has run inside
        the node, and the traceback is the only way to its config.
        """
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("langgraph.") and not self._scratchpad:
                self.find_in_config(frame.f_locals.get("config"))

    def reset(self) -> None:
        if self._scratchpad:
            self._scratchpad.subgraph_counter.__init__()
            self._scratchpad.call_counter.__init__()
