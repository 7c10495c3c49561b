"""Gives each task of a graph its own scope in the journal, and notices when a node or a tool fails.

Both are done by a callback handler, which LangGraph calls in the task's own context.
"""

import re
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp

from waypost._errors import UsageError
from waypost._journal.records import Call
from waypost._runtime.extension import (
    Caller,
    Region,
    Signal,
    Watch,
    began_in_format_1,
    current_place,
    current_task,
    framework_scopes,
    lost_results,
    move_to,
    recorded_points,
)
from waypost.integrations.langgraph import _internals, _losses, _model_turns

_TASK_IDS = re.compile(r":[^|]*")


class _NodeWatch(Watch):
    """Watches a node's effects.

    Any node of the same invocation counts as a retry, because a model that hears of a failure asks again in a later
    step of the graph.
    """

    def __init__(self, caller: Caller, invocation: str, scope: str, check: Callable[[], None]) -> None:
        super().__init__(caller, "a node", invocation, scope)
        self._check = check

    def before_effect(self) -> None:
        self._check()


class _ToolWatch(Watch):
    """Watches a tool's effects.

    A callback cannot remove the watch from the context of the tool's caller, so after a failure it refuses only the
    calls that come from the tool's own code.
    """

    node: "Node"
    run_id: UUID
    has_ended = is_given_up = False

    @property
    def shut(self) -> bool:
        callbacks = _current_config().get("callbacks")
        return self.is_given_up and (not self.has_ended or getattr(callbacks, "parent_run_id", None) == self.run_id)

    @shut.setter
    def shut(self, value: bool) -> None:
        self.is_given_up = value

    def note(self, number: int) -> None:
        if not self.has_ended:
            super().note(number)

    def is_beside(self, call: Call) -> bool:
        """Whether another tool of the same model turn made this call. Those tools run in one step of the graph."""
        node, step = self.node.scope, self.node.scope[: self.node.scope.rindex(".") + 1]
        is_own = call.scope == node or call.scope.startswith(self.scope or node)
        return not (self.has_ended or is_own) and call.scope.startswith(step)

    def give_up(self) -> list[Call]:
        return _losses.give_up(self, self.node.name, self.node.scope)


class Node(framework_scopes.Task):
    """One try of a LangGraph task: a node, a `@task` or an error handler."""

    watch: Watch
    state: Any = None
    """What it was given, until it ends."""
    is_checked = True
    """False if it replays calls in a run of release 0.1.0, whose steps recorded a turn however it ended."""

    def __init__(self, scope: str, metadata: dict[str, Any]) -> None:
        super().__init__(f"the node {metadata['langgraph_node']}", scope)
        self.node: str = metadata["langgraph_node"]
        self.reader = self.name
        self.step: int = metadata["langgraph_step"]
        self.namespace: str = metadata["langgraph_checkpoint_ns"]
        self.is_call = metadata["langgraph_path"][-1] is True
        """Whether it is a `@task`, which LangGraph runs as a task of its caller's graph."""
        self.is_handler = "node_error_handler" in metadata["langgraph_path"][1:]
        self.failed = self.is_superseded = self.has_bad_turn = False
        self.tool_calls: list[tuple[object, str]] = []
        self.tools: dict[str | None, _ToolWatch] = {}
        """The latest try of each tool call, by its id."""
        self._counters = _internals.ChildCounters(self.namespace)
        self._task = current_task()
        self._cancels = self._task.cancelling() if self._task else 0

    @property
    def is_cancelled(self) -> bool:
        """Whether a timeout has cancelled the node. No callback says so while an effect delays the cancellation."""
        return not self.shut and self._task is not None and self._task.cancelling() > self._cancels

    def give_up(self) -> None:
        if not self.watch.shut:
            self.shut = self.failed = True
            _losses.give_up(self.watch, self.name, self.scope)

    def report_lost_effects(self, output: Any) -> None:
        """Where a tool message reports a failure, adds to it the effects that the tool carried out anyway."""
        messages = list(_losses.tool_messages(output)) if self.tools or self.is_handler else []
        for message in messages:
            said = _losses.fields(message)
            watch = self.tools.get(said["tool_call_id"])
            if watch and (watch.failed or not watch.has_ended or said.get("status") == "error"):
                _losses.tell(message, watch.give_up(), in_detail=watch.failed or not watch.has_ended)
        if self.is_handler and messages:
            step = self.scope[: self.scope.rindex(".") + 1]
            _losses.tell(messages[-1], lost_results.lost_in(self.watch.execution, step))

    def note_child(self) -> None:
        """Called when a runnable starts inside the node, which is when the node's config is the current one."""
        self._counters.find_in_config(_current_config())

    def note_error(self, error: BaseException) -> None:
        self.shut = self.failed = True
        self._counters.find_in_traceback(error)

    def supersede(self) -> None:
        """Ends this try because the next is starting, and lets that one resume the same subgraphs and `@task`s."""
        self.shut = self.is_superseded = True
        self._counters.reset()


def _current_config() -> RunnableConfig:
    """The config of the node or tool whose code is running. It is empty outside a graph."""
    try:
        return get_config()
    except RuntimeError:
        return {}


def _current_namespace() -> str | None:
    return _current_config().get("configurable", {}).get("checkpoint_ns")


class _BareGraph(Region):
    """Refuses calls from the nodes of a bare graph, one that has a WaypostSaver but no WaypostGraph around it.

    Such nodes have no scopes, so a resume would skip them without accounting for their calls.
    """

    def __init__(self) -> None:
        self._outside = _current_namespace()

    @property
    def shut(self) -> bool:  # type: ignore[override]
        is_bare = getattr(_internals.checkpointer_of(_current_config()), "_is_bare", False)
        return is_bare and _current_namespace() != self._outside

    def refusal(self) -> BaseException:
        return UsageError(
            "A node of a bare graph made a call, which a resume could repeat or skip; call WaypostGraph(graph) "
            "instead. From another graph's node, call it with no thread_id of its own."
        )


def refuse_calls_from_nodes() -> None:
    """Makes steps and effects raise UsageError in the nodes of the bare graph that is starting here."""
    here = current_place()
    if isinstance(here, Caller) and not any(isinstance(region, _BareGraph) for region in here.regions):
        move_to(here._replace(regions=(_BareGraph(), *here.regions)))


def node_at(caller: Caller) -> Node | None:
    return next((region for region in reversed(caller.regions) if isinstance(region, Node)), None)


def without_ids(namespace: str) -> str:
    return _TASK_IDS.sub("", namespace)


def step_of(scope: str) -> int:
    """The graph's step number in a scope that starts at its task's part: 3 for `s3.<digest>/`."""
    return int(scope[1:].partition(".")[0])


class _NodeCaller(Caller):
    """A Caller that acts as the node's while the node runs, and as the graph's caller afterwards.

    LangGraph runs a lone task in its caller's context, but reports its end from a copy of that context. The callback
    therefore cannot reset the context variable.
    """

    node: Node
    caller: Caller
    own: Caller

    def now(self) -> Caller:
        if not self.node.shut:
            return self.own
        running = _current_config().get("metadata", {}).get("langgraph_checkpoint_ns")
        return self.own if running == self.node.namespace else self.caller

    def __iter__(self) -> Iterator[Any]:
        return iter(self.now())

    def __getattribute__(self, name: str) -> Any:
        is_forwarded = name in Caller._fields or name == "_replace"
        return getattr(self.now(), name) if is_forwarded else super().__getattribute__(name)


class Tasks(BaseCallbackHandler):
    """The tasks of one invocation, with those of its subgraphs."""

    run_inline = raise_error = True

    def __init__(self, thread_id: str, scope: str) -> None:
        self.finished: set[str] = set()
        self.changed = Signal()
        self.adopted: tuple[int, str] | None = None
        """The number and the scope of a graph step that an earlier invocation began and this one continues."""
        self._thread_id, self._scope = thread_id, scope
        self._tried: set[str] = set()
        self._running: dict[UUID, Node] = {}
        self._unfinished: dict[str, Node] = {}
        self._tools: dict[UUID, _ToolWatch] = {}
        self._has_calls = False
        self._ended_late: list[Node] = []
        """Nodes that were cancelled but still returned, because an effect delayed the cancellation."""
        self._bad_turns: dict[str, BaseException] = {}
        """The errors of the nodes that returned an unfinished turn, by their namespaces."""

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **given: Any) -> None:
        here, metadata = current_place(), given.get("metadata") or {}
        namespace = metadata.get("langgraph_checkpoint_ns")
        if not (namespace and isinstance(here, Caller)) or str(metadata.get("thread_id")) != self._thread_id:
            return
        caller = here.now() if isinstance(here, _NodeCaller) else here
        parent = node_at(caller)
        if parent:
            parent.note_child()
            if parent.namespace == namespace:
                return
        caller.execution.check()
        for region in caller.regions:
            # A child of an old try must not replace the child of the current try.
            if isinstance(region, Node) and region.is_superseded:
                raise region.refusal()
        node = Node(self._scope_of(metadata, caller.scope if parent else None), metadata)
        node.watch = _NodeWatch(caller, self._scope, node.scope, self._before_effect)
        node.state = inputs
        self._has_calls |= node.is_call
        earlier = self._unfinished.get(namespace)
        if earlier or node.is_handler:
            self.give_up_on_cancelled()
        if earlier:
            earlier.supersede()
        if node.is_handler and (failure := self._bad_turns.pop(namespace.rpartition("|")[0], None)):
            _internals.drop_update(failure)
        node.watch.reported()
        if node.scope in self._tried or node.scope in self.finished or not node.scope.startswith(self._scope):
            returned = {each.scope for each in self._unfinished.copy().values() if each.shut and not each.failed}
            # The writes of `returned` nodes may not have reached the saver yet.
            framework_scopes.reopen(caller.execution, node, returned | self.finished)
        self._tried.add(node.scope)
        self._running[run_id] = self._unfinished[namespace] = node
        own = node.watch.around(node.inside(caller))
        node.is_checked = not (began_in_format_1(caller.execution) and recorded_points(own))
        node_caller = _NodeCaller(*own)
        node_caller.node, node_caller.caller, node_caller.own = node, caller, own
        move_to(node_caller)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        node = self._running.get(run_id)
        if node and node.is_checked and (failure := _model_turns.failure_in_update(outputs, node.state)):
            node.has_bad_turn, self._bad_turns[node.namespace] = True, failure
            self.on_chain_error(failure, run_id=run_id)
            raise failure
        if node := self._running.pop(run_id, None):
            if node.is_cancelled:
                self._ended_late.append(node)
            node.shut, node.state = True, None
            node.report_lost_effects(outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if node := self._running.pop(run_id, None):
            node.note_error(error)
            if not isinstance(error, GraphBubbleUp) and not node.is_superseded:
                node.give_up()

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **given: Any) -> None:
        here, call_id = current_place(), given.get("tool_call_id")
        if not isinstance(here, Caller) or (node := node_at(here)) is None:
            return
        around = tuple(each for each in here.regions if not (isinstance(each, _ToolWatch) and each.has_ended))
        is_nested = any(isinstance(each, _ToolWatch) and each.node is node for each in around)
        has_scope = not is_nested and any(scope == here.scope for _, scope in node.tool_calls)
        watch = _ToolWatch(here, f"the tool {serialized.get('name')}", input_str, here.scope if has_scope else None)
        watch.node, watch.run_id = node, run_id
        if has_scope and (earlier := node.tools.get(call_id)) and earlier.scope == here.scope and not earlier.has_ended:
            earlier.give_up()  # a middleware is retrying while the earlier try still runs in its thread
        self._tools[run_id] = watch
        if call_id:
            node.tools[call_id] = watch
        move_to(here._replace(regions=(*around, watch)))

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if getattr(output, "status", None) == "error":
            self._end_tool(run_id, failed=True)
        elif (watch := self._end_tool(run_id, failed=False)) and not watch.is_given_up:
            watch.reported()

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._end_tool(run_id, failed=not isinstance(error, GraphBubbleUp))

    def _end_tool(self, run_id: UUID, *, failed: bool) -> _ToolWatch | None:
        if watch := self._tools.pop(run_id, None):
            watch.has_ended, watch.failed, watch.reader = True, failed, ""
            if failed and not watch.node.is_superseded:
                watch.give_up()
        return watch

    def give_up_on_cancelled(self) -> None:
        for node in self._unfinished.copy().values():
            if node.is_cancelled:
                node.give_up()

    def note_failure(self) -> None:
        """Called when the graph raises. The results of the step that was under way are then lost."""
        self.give_up_on_cancelled()
        for node in self._ended_late:
            node.give_up()

    def _before_effect(self) -> None:
        """The caller of a `@task` learns of its timeout before the saver does, so check for one before each effect."""
        if self._has_calls:
            self.give_up_on_cancelled()

    def _scope_of(self, metadata: dict[str, Any], around: str | None) -> str:
        """The task's scope. It leaves out the ids of checkpoints and tasks, because those change after a rewind."""
        step = metadata["langgraph_step"]
        if around is None:
            around = self.adopted[1] if self.adopted and self.adopted[0] == step else self._scope
        where = f"{without_ids(metadata['langgraph_checkpoint_ns'])} {metadata['langgraph_path']!r}"
        return f"{around}s{step}.{blake2b(where.encode(errors='replace'), digest_size=8).hexdigest()}/"

    def with_id(self, task_id: str) -> list[Node]:
        return [node for namespace, node in self._unfinished.copy().items() if namespace.endswith(f":{task_id}")]

    def up_to(self, namespace: str, step: int) -> list[Node]:
        nodes = self._unfinished.copy().values()
        return [node for node in nodes if node.namespace.rpartition("|")[0] == namespace and node.step <= step]

    def finish(self, nodes: list[Node]) -> None:
        for node in nodes:
            self.finished.add(node.scope)
            self._unfinished.pop(node.namespace, None)
            # Nodes of an inner graph that has its own thread never send writes to this saver.
            for inner in self._unfinished.copy().values():
                if inner.scope.startswith(node.scope) and not inner.is_call:
                    self._unfinished.pop(inner.namespace, None)
        self.changed.notify()
