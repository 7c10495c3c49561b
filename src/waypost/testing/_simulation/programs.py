"""Generates random workflows as trees, and declares the app that interprets them."""

import asyncio
import random
from dataclasses import dataclass, field
from typing import Any

from waypost._app.app import App
from waypost._errors import Conflict, Denied, Rejected, Stale
from waypost._runtime.effects.delivery import Happened
from waypost._runtime.effects.sagas import attempts, saga
from waypost._runtime.execution import context
from waypost._runtime.flow.loops import Done, loop
from waypost._runtime.flow.waits import receive, sleep
from waypost.testing._simulation.conversations import Talker
from waypost.testing._simulation.deploys import Code
from waypost.testing._simulation.machine import PATIENCE_SECONDS, Process
from waypost.testing._simulation.orders import ORDERS, STEPS, Trace, trace
from waypost.testing._simulation.world import TRANSIT_SECONDS, Action, World

RECEIVERS = ("keyed", "askable", "blind")


@dataclass
class Node:
    kind: str
    parts: "list[Node]" = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        inside = [*map(repr, self.parts), *(f"{name}={value}" for name, value in self.traits.items() if value)]
        return f"{self.kind}({', '.join(inside)})"


class Failure(Exception):
    """What the workflows raise inside their sagas."""


def generate(chance: random.Random, depth: int = 3, *, reads: bool, in_saga: bool = False) -> Node:
    """A random workflow. With `reads`, it reads orders as premises, and has effects that name and change them."""
    leaves = {"read": 5 * reads, "effect": 8, "step": 2, "sleep": 1, "receive": 1, "fail": 2 * in_saga}
    groups = {"sequence": 3, "gather": 2, "task_group": 2, "child": 2, "saga": 3, "attempts": 1, "loop": 3}
    kinds = groups if depth == 3 else leaves | groups if depth else leaves
    [kind] = chance.choices(list(kinds), list(kinds.values()))
    if kind in groups:
        inner = in_saga or kind in ("saga", "attempts")
        parts = [generate(chance, depth - 1, reads=reads, in_saga=inner) for _ in range(chance.randint(2, 3))]
        if reads and depth == 3:  # so that most effects have a premise
            parts.insert(0, Node("read", traits={"step": STEPS[0], "order": ORDERS[0], "maybe": False}))
        return Node(kind, parts, {"check_every": chance.choice([0, 0, 1, 2])} if kind == "loop" else {})
    if kind == "sleep":
        return Node(kind, traits={"seconds": chance.choice([0.1, 100])})
    if kind == "read":
        step, order = chance.choices(STEPS, [4, 1])[0], chance.choices(ORDERS, [4, 1])[0]
        return Node(kind, traits={"step": step, "order": order, "maybe": chance.random() < 0.3})
    if kind != "effect":
        return Node(kind)
    return _effect(chance, reads=reads)


def _effect(chance: random.Random, *, reads: bool) -> Node:
    odds = {"undo": 0.75, "approval": 0.2, "guard": 0.2, "rejects": 0.08}
    traits: dict[str, Any] = {name: chance.random() < odd for name, odd in odds.items()}
    if reads:
        traits |= {"order": chance.choices([*ORDERS, None], [4, 1, 1])[0], "lets_stale_out": chance.random() < 0.3}
        traits["unchecked"] = chance.random() < 0.25
    traits |= {"receiver": chance.choice(RECEIVERS), "key": chance.choice([0] * 8 + [1, 2])}
    return Node("effect", traits=traits)


def add_conversations(chance: random.Random, program: Node, *, alike: bool) -> Node:
    """The workflow with conversations among its parts, and then a wait, so that a deploy finds it unfinished.

    With `alike`, they open with the same question, and so differ in little more than their prompts, and some
    ask two models at once.
    """

    def conversation() -> Node:
        traits: dict[str, Any] = {name: chance.random() < 0.4 for name in ("is_edited", "follows_up", "in_passes")}
        traits |= {name: chance.randint(0, 1) for name in ("persona", "model")}
        traits |= {"turns": chance.randint(0, 2), "topic": chance.choice("sst"), "question": "alike" * alike}
        traits["hesitates"] = chance.choice([0, 0, chance.uniform(0, 0.1)])
        traits["panel"] = chance.choice([1, 1, 2]) if alike else 1
        return Node("conversation", [_effect(chance, reads=False)] * (chance.random() < 0.7), traits)

    groups = [node for node in _walk(program) if node.parts]
    for group in chance.choices(groups, k=chance.randint(1, 2)):
        for _ in range(chance.randint(1, 2)):
            group.parts.insert(chance.randint(0, len(group.parts)), conversation())
    tasks = [[*[Node("step")] * chance.randint(0, 3), conversation()] for _ in range(chance.randint(1, 3))]
    first = Node(chance.choice(["sequence", "gather", "gather"]), [Node("sequence", parts) for parts in tasks])
    waits = [Node("sleep", traits={"seconds": 100}), Node("receive")]
    return Node("sequence", [first, waits[0], program, conversation(), waits[1]])


class Agent:
    """One simulated process's instance of the app."""

    def __init__(self, process: Process, world: World, programs: dict[str, Node], code: Code) -> None:
        self._process = process
        self._world = world
        self._programs = programs
        self._effects: dict[str, Any] = {}
        self.app = App("simulation", patience=PATIENCE_SECONDS)
        self.app._home.environment, self.app._home._engine = process, process.engine
        self._think = self.app.step(name="think", retries=20)(self._think_body)
        self._stock = self.app.step(name="stock")(self._stock_body)
        self._feel = self.app.step(name="feel")(self._feel_body)
        self._readers = {step: self._declare_reader(step) for step in STEPS}
        self._talker = Talker(self.app, process, world, code)
        self._child = self.app.workflow(name="child")(self._child_body)
        self.main = self.app.workflow(name="main")(self._main_body)
        for node in [node for program in programs.values() for node in _walk(program) if node.kind == "effect"]:
            if (name := _effect_name(node)) not in self._effects:
                self._effects[name] = self._declare(name, node.traits)

    async def _think_body(self, place: str, fail: bool = False) -> int:
        chance = self._process.machine.chance
        await asyncio.sleep(chance.uniform(0, 0.05))
        if fail:
            raise Failure(place)
        if not self._world.reliable and chance.random() < 0.1:
            raise ConnectionError
        return chance.choice([1, 1, 1, 2])

    async def _stock_body(self, place: str) -> int:
        return self._world.stock

    def _declare_reader(self, step: str) -> Any:
        async def read(order_id: str) -> dict[str, Any]:
            here = context.place.get()
            is_check = isinstance(here, context.Inside) and here.tries is None
            value = self._world.orders.read(step, order_id, is_check=is_check and not self._process.dead)
            await asyncio.sleep(self._process.machine.chance.uniform(0, 0.02))
            return value

        return self.app.step(name=step, recheck=True)(read)

    async def _send(self, action: Action) -> str:
        wait = None if self._process.dead else self._world.send(action)
        await asyncio.sleep(wait or 0.01)
        if wait is None:
            raise ConnectionError
        self._world.orders.note_success(action.order)
        return action.key

    async def _look(self) -> Happened[str] | None:
        key = context.idempotency_key()
        return Happened(key) if key in self._world.landed else None

    def _declare(self, name: str, traits: dict[str, Any]) -> Any:
        keyed, business_key = traits["receiver"] == "keyed", f"{name} {traits['key']}" if traits["key"] else None
        sending: dict[str, Any] = {"idempotent": keyed, "arrives_within": TRANSIT_SECONDS}

        async def act(run: str, place: str, amount: int, order_id: str | None) -> str:
            if traits["rejects"]:
                raise Rejected("closed")
            key, approval = context.idempotency_key(), traits["approval"]
            if traits.get("unchecked"):
                self._world.orders.unchecked.add(key)
            return await self._send(
                Action(key, run, place, amount, keyed, approval, business_key, traits["undo"], order=order_id)
            )

        async def undo(run: str, place: str, amount: int, order_id: str | None, result: str) -> str:
            key = context.idempotency_key()
            return await self._send(Action(key, run, place, amount, keyed, undoes=result, order=order_id))

        async def guard(place: str) -> None:
            await self._stock.unchanged(place)

        once: dict[str, Any] = {"once_per": "one", "ignore": ["run", "place", "order_id"]} if business_key else {}
        checks: dict[str, Any] = {"needs_approval": traits["approval"], "recheck": not traits.get("unchecked")}
        effect = self.app.effect(name=name, **checks, **once, **sending)(act)
        if traits["guard"]:
            effect.guard(guard)
        if traits["undo"]:
            effect.undo(**sending)(undo)
        if traits["receiver"] == "askable":
            effect.lookup(self._look)
            if traits["undo"]:
                effect.undo.lookup(self._look)
        return effect

    async def _main_body(self, run: str) -> list[str]:
        return await self._play(run, self._programs[run], "0")

    async def _child_body(self, run: str, place: str) -> list[str]:
        node = self._programs[run]
        for part in place.split(".")[1:]:
            node = node.parts[int(part.partition("@")[0])]
        return await self._play(run, Node("sequence", node.parts), place)

    async def _play(self, run: str, node: Node, place: str) -> list[str]:
        """Returns the keys of the node's effects that stand, and the messages that it received."""
        match node.kind:
            case "effect":
                return await self._act(run, node, place, await self._think(place))
            case "conversation":
                amount = await self._talker.talk(place, node.traits)
                return await self._act(run, node.parts[0], place, amount) if node.parts else []
            case "step" | "fail":
                await self._think(place, node.kind == "fail")
            case "read":
                # A replay after a rewind may skip this read.
                if not node.traits["maybe"] or await self._think(place) == 2:
                    await self._readers[node.traits["step"]](node.traits["order"])
            case "sleep":
                await sleep(node.traits["seconds"] + len(place) / 1000)
            case "receive":
                return [await receive("news")]
            case "child":
                return await self._child(run, place)
            case "loop":
                return await self._play_loop(run, node, place)
            case "saga" | "attempts":
                return await self._play_saga(run, node, place)
            case _:
                return await self._play_parts(run, node, place)
        return []

    async def _play_parts(self, run: str, node: Node, place: str, suffix: str = "") -> list[str]:
        parts = [(part, f"{place}.{index}{suffix}") for index, part in enumerate(node.parts)]
        if node.kind == "gather":
            results = await asyncio.gather(*(self._play_task(run, *part) for part in parts))
        elif node.kind == "task_group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._play_task(run, *part)) for part in parts]
            results = [task.result() for task in tasks]
        else:
            results = [await self._play(run, *part) for part in parts]
        return [item for result in results for item in result]

    async def _play_task(self, run: str, node: Node, place: str) -> list[str]:
        trace.set(Trace(run))
        return await self._play(run, node, place)

    async def _play_loop(self, run: str, node: Node, place: str) -> list[str]:
        """Runs a loop with one pass for each part of the node."""

        async def turn(state: dict[str, Any]) -> dict[str, Any] | Done[list[str]]:
            if (index := state["passes"]) == len(node.parts):
                return Done(state["items"])
            items = await self._play(run, node.parts[index], f"{place}.{index}")
            return state | {"passes": index + 1, "items": state["items"] + items}

        async def healthy(state: dict[str, Any]) -> bool:
            return await self._feel(place)

        every = node.traits["check_every"]
        checks: dict[str, Any] = {"healthy": healthy, "check_every": every, "setbacks": 100} if every else {}
        return await loop(turn, {"place": place, "passes": 0, "items": []}, **checks)

    async def _feel_body(self, place: str) -> bool:
        if healthy := self._world.reliable or self._process.machine.chance.random() < 0.7:
            return healthy
        self._world.counts["setbacks"] += 1
        return False

    async def _play_saga(self, run: str, node: Node, place: str) -> list[str]:
        try:
            if node.kind == "saga":
                async with saga():
                    return await self._play_parts(run, node, place)
            async for attempt in attempts(2):
                async with attempt:
                    return await self._play_parts(run, node, place, f"@{attempt.number}")
        except* Failure:
            pass
        return []

    async def _act(self, run: str, node: Node, place: str, amount: int) -> list[str]:
        if node.traits["guard"]:
            await self._stock(place)
        self._world.orders.note_call(context.in_workflow("An effect").execution.replay.unclaimed)
        try:
            return [await self._effects[_effect_name(node)](run, place, amount, node.traits.get("order"))]
        except (Rejected, Denied, Conflict):
            return []
        except Stale:
            self._world.counts["stale"] += 1
            if node.traits.get("lets_stale_out"):
                raise
            return []


def _walk(node: Node) -> list[Node]:
    return [node, *(inner for part in node.parts for inner in _walk(part))]


def _effect_name(node: Node) -> str:
    traits = {name: value for name, value in node.traits.items() if value and name not in ("order", "lets_stale_out")}
    return "_".join(name if value is True else str(value) for name, value in traits.items())
