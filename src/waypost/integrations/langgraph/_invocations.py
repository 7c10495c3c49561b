"""One call of a graph in a run. It is replayed if it has ended, resumed if it has begun, and otherwise started."""

import base64
import contextlib
import copy
import dataclasses
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any, Self
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from waypost._errors import UsageError
from waypost._journal.records import Call
from waypost._journal.states import Reason
from waypost._runtime.extension import (
    Driver,
    Execution,
    Mark,
    Outcome,
    PlaceSwitch,
    framework_scopes,
    in_workflow,
    inside_call,
    shares_store,
)
from waypost._store.interface import Transaction, unescape
from waypost._store.queries import forks
from waypost._values import blobs
from waypost.integrations.langgraph import _inputs, _internals, _marks, _tools
from waypost.integrations.langgraph._model_turns import TurnCheck
from waypost.integrations.langgraph._saver import WaypostSaver
from waypost.integrations.langgraph._storage import _turns
from waypost.integrations.langgraph._tasks import Tasks, node_at
from waypost.integrations.langgraph._thread_setup import Purpose, Start, ThreadChanged, ThreadSetup

AnyGraph = Pregel[Any, Any, Any, Any]

_running: "WeakKeyDictionary[Execution, dict[str, str]]" = WeakKeyDictionary()
"""For each LangGraph thread, the scope of the invocation that is running on it."""
_running_lock = threading.Lock()


class Invocation:
    def __init__(
        self, driver: Driver, graph: AnyGraph, saver: WaypostSaver, config: RunnableConfig | None, given: Any = None
    ) -> None:
        self._name = f"graph:{graph.get_name()}"
        self._caller = caller = in_workflow("A WaypostGraph")
        caller.check_may_act("A WaypostGraph")
        if node := node_at(caller):
            raise UsageError(f"A WaypostGraph was called from {node.name}; call the compiled subgraph itself there.")
        if caller.execution.fork:
            saver = copy.copy(saver)
            saver._fork_id = caller.execution.run_id
            graph = graph.copy({"checkpointer": saver})
        with _internals.outside_any_node():
            self.config, own_config = merge_configs(graph.config, config), merge_configs(config)
        key = saver._key(self.config)
        if key.namespace or self.config["configurable"].get("checkpoint_map"):
            raise UsageError("A WaypostGraph starts from a checkpoint of the graph itself; leave checkpoint_ns out.")
        if not shares_store(caller.execution, saver._home):
            raise UsageError(f"The saver of {self._name} has another store than the run; give it the workflow's app.")
        self._driver, self._execution, self._plain, self._saver = driver, caller.execution, graph, saver
        self._thread, self._thread_id = key.thread, str(self.config["configurable"]["thread_id"])
        self._subject = forks.subject_of(key.thread)
        self._scope = framework_scopes.scope_for(caller, self._subject)
        self._tasks = Tasks(self._thread_id, self._scope)
        self.place = caller._replace(scope=self._scope, after=0)
        self.graph, self.input, self.config = graph, given, own_config
        self.has_input = False
        self.extra: Any = None
        """Data that is recorded together with the result, such as the other fields of a snapshot."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with PlaceSwitch(self.place), _internals.outside_any_node():
            yield

    async def begin(self, purpose: Purpose) -> Outcome | None:
        """Returns the recorded outcome, if there is one.

        Otherwise it prepares the thread and returns None. The caller then calls `graph` with `input` and `config`,
        inside `entered()`.
        """
        driver, execution = self._driver, self._execution
        marks, end = framework_scopes.recorded(execution, self._scope)
        await framework_scopes.admit(driver, self._caller, self._scope)
        began = next((mark for mark in marks if "head" in mark.details), None)
        digests = {"input": _inputs.digest(self.input), "said": _inputs.digest(self.input, with_prompt=False)}
        if began and not await self._had_this_input(marks[marks.index(began) :], digests):
            why = f"the replay gave {self._name} other input than it had at call {began.number}"
            await execution.block(driver, Reason.DIVERGED, {"why": why, "calls": [began.number]})
        if began:
            framework_scopes.keep_premises(execution, began)
        if end:
            decode = functools.partial(self._result_of, end)
            return await framework_scopes.replay_end(driver, self._caller, self._saver._home.codec, end, decode)
        if purpose is not Purpose.LOOK and not self.take_thread() and not began:
            busy = f"The run is using the thread {self._thread_id!r} already; invoke a thread one at a time."
            return await self.end(Outcome(error=UsageError(busy)))
        await framework_scopes.resume(driver, self._caller, marks, f"the next node of {self._name}")
        setup = ThreadSetup(
            execution, self._name, self._thread, self._subject, self._scope, self._caller.scope, self._saver._load
        )
        checkpoint = self.config.get("configurable", {}).get("checkpoint_id")
        work = (
            functools.partial(setup.resume, marks[marks.index(began) :])
            if began
            else functools.partial(setup.begin, purpose, checkpoint, digests)
        )
        try:
            with execution.in_flight:
                start = await execution.write(driver, work, f"the start of {self._name}")
                self._prepare(start, purpose)
        except ThreadChanged as changed:
            await framework_scopes.block_as_overtaken(driver, execution, str(changed))
        except UsageError as refusal:
            return await self.end(Outcome(error=refusal))
        if purpose is Purpose.INPUT and start.checkpoint and isinstance(self.input, dict):
            before = await self.snapshot(start.checkpoint)
            self.input = _inputs.repaired(self.input, before, self._plain.channels, start.notice)
        return None

    async def _had_this_input(self, marks: list[Mark], digests: dict[str, str]) -> bool:
        """Whether the invocation began with this input, apart from its system messages.

        The first checkpoint holds the input too. Read from there, an object has the fields that its class has gained.
        """
        began = marks[0].details
        if began.get("input", digests["input"]) == digests["input"] or began.get("said") == digests["said"]:
            return True
        inputs = _marks.root_checkpoints([mark for mark in marks if mark.details.get("source") == "input"])

        def read() -> bool:
            with self._reading():
                where = {"thread_id": self._thread_id, "checkpoint_id": unescape(inputs[0])}
                saved = self._saver.get_tuple({"configurable": where})
            held = saved.checkpoint["channel_values"] if saved else {}
            return START in held and _inputs.digest(held[START], with_prompt=False) == digests["said"]

        with self._execution.in_flight:
            return bool(inputs) and await self._execution.offload(self._driver, read)

    def take_thread(self) -> bool:
        """Reserves the thread until this invocation's `with` block ends. Returns False if another one has it.

        The turn in the store cannot serve as this lock, because a turn stays open after a timeout.
        """
        with _running_lock:
            running = _running.setdefault(self._execution, {})
            return running.setdefault(self._thread, self._scope) == self._scope

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _running_lock:
            if _running.get(self._execution, {}).get(self._thread) == self._scope:
                del _running[self._execution][self._thread]

    def _prepare(self, start: Start, purpose: Purpose) -> None:
        self._tasks.adopted, self._tasks.finished, self.has_input = start.adopted, start.finished, start.has_input
        if purpose is Purpose.LOOK:
            return
        saver = _marks.MarkingSaver(self._saver, self.place, self._subject, self._tasks)
        self.graph = self._plain.copy({"checkpointer": saver})
        with _internals.outside_any_node():
            self.config = merge_configs(self.config, {"callbacks": [self._tasks, TurnCheck()]})
        self.config["metadata"] = {**self.config.get("metadata", {}), "thread_id": self._thread_id}
        if start.has_input or not start.travels:  # given a checkpoint id, LangGraph would run the finished tasks again
            self.config.get("configurable", {}).pop("checkpoint_id", None)
        if start.has_input:
            self.input = None
        elif start.has_answer and isinstance(command := self.input, Command) and not _is_by_id(command.resume):
            self.input = dataclasses.replace(command, resume=None) if command.update or command.goto else None

    async def end(self, outcome: Outcome) -> Outcome:
        """Records the outcome like a step's. Values that the thread's checkpoint holds are not stored again."""
        driver, execution, codec = self._driver, self._execution, self._saver._home.codec
        if outcome.error:
            self._tasks.note_failure()
        execution.check()  # LangGraph turns Sealed into an error of its own
        if _internals.is_missing_checkpoint_future(outcome.error):
            outcome.error = UsageError(
                'LangGraph cannot run a subgraph with checkpointer=False under durability="sync"; leave that out.'
            )
        if outcome.error:
            _tools.advise(outcome.error)
        adopted = self._tasks.adopted
        own = [self._scope, adopted[1]] if adopted else [self._scope]

        async def stored() -> bytes:
            return codec.store_error(outcome.error) if outcome.error else blobs.pack(await self._stored(outcome.value))

        def close(tx: Transaction) -> None:
            _turns.set_open(tx, self._thread, execution.run_id, self._scope, to=False)

        return await framework_scopes.end(driver, self._caller, self._name, own, outcome, stored, close)

    def _reading(self) -> PlaceSwitch:
        """A dry run's scratch store has no threads, so it reads the real store. A replay's has its copies."""
        return inside_call(self._caller, self._name) if self._execution.fork else PlaceSwitch(None)

    async def snapshot(self, checkpoint: str | None) -> StateSnapshot:
        def read() -> StateSnapshot:
            with self._reading():
                where = {"thread_id": self._thread_id, "checkpoint_id": checkpoint}
                return self._plain.get_state({"configurable": {k: v for k, v in where.items() if v is not None}})

        with self._execution.in_flight:
            return await self._execution.offload(self._driver, read)

    def can_store(self, value: Any) -> bool:
        try:
            return bool(self._saver.serde.dumps_typed(value))
        except (TypeError, ValueError):
            return False

    async def _stored(self, value: Any) -> dict[str, Any]:
        checkpoint = self._execution.read(lambda tx: _turns.head(tx, self._thread))
        shared: list[str] = []
        if (
            checkpoint
            and isinstance(value, dict)
            and isinstance(held := (await self.snapshot(checkpoint)).values, dict)
        ):
            shared = [name for name in value if name in held and _equal(value[name], held[name])]
            value = value | dict.fromkeys(shared)
        form, data = self._saver.serde.dumps_typed([value, self.extra])
        return {"checkpoint": checkpoint, "shared": shared, "rest": [form, base64.b64encode(data).decode()]}

    async def _result_of(self, end: Call) -> Any:
        driver, execution = self._driver, self._execution
        stored = blobs.unpack(end.outcome or b"")
        value, self.extra = self._saver.serde.loads_typed((stored["rest"][0], base64.b64decode(stored["rest"][1])))
        if stored["shared"]:
            held = (await self.snapshot(stored["checkpoint"])).values
            if lost := [name for name in stored["shared"] if name not in held]:
                why = (
                    f"the result of {self._name} (call {end.number}) needs {lost[0]} from checkpoint "
                    f"{stored['checkpoint']} of the thread {self._thread_id!r}, which has been pruned or has changed"
                )
                await execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [end.number]})
            value |= {name: held[name] for name in stored["shared"]}
        return value


def _is_by_id(answer: Any) -> bool:
    """Whether a `Command(resume=)` value is keyed by interrupt ids, so that no other interrupt can consume it."""
    return isinstance(answer, dict) and all(re.fullmatch("[0-9a-f]{32}", str(name)) for name in answer)


def _equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # comparing arrays gives no single truth value
        return bool(one == other)
    return False
