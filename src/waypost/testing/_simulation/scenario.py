"""One seed: a period with faults, then one without, in which every run must end, and then the final checks."""

import asyncio
import random
from typing import Any

from waypost._client import Client
from waypost._errors import RunStopped, StoreError
from waypost.testing._simulation import programs
from waypost.testing._simulation.deploys import Deploys
from waypost.testing._simulation.machine import Machine, Process
from waypost.testing._simulation.orders import Trace, trace
from waypost.testing._simulation.people import Person
from waypost.testing._simulation.programs import Agent
from waypost.testing._simulation.world import World

_ROUND_SECONDS = 0.7
_CALM_ROUNDS = 300
_MOST_TURNS = 100_000
_ENDED = ("completed", "cancelled")


class Scenario:
    def __init__(self, seed: int, *, deploys: bool = False) -> None:
        self._chance = random.Random(seed)
        self._machine = Machine(self._chance)
        self.world = World(self._machine)
        self._change_odds = self._chance.choice([0, 0, 0.02, 0.1])
        runs = ("a", "b")[: self._chance.randint(1, 2)]
        self._programs = {run: programs.generate(self._chance, reads=bool(self._change_odds)) for run in runs}
        edits = random.Random(f"deploys {seed}")  # its own generator, so that a seed without deploys is unaffected
        self._deploys, self._has_deploys = Deploys(edits, self.world.counts), deploys
        self._are_alike = deploys and edits.random() < 0.4
        for run in runs if deploys else ():
            self._programs[run] = programs.add_conversations(edits, self._programs[run], alike=self._are_alike)
        self._kill_odds = self._chance.choice([0, 0.01, 0.04])
        self._freeze_odds = self._chance.choice([0, 0.02])
        self._living: dict[Process, asyncio.Task[Any]] = {}
        self._operator_process = Process(self._machine, lambda _: None)
        self._client = Client(Agent(self._operator_process, self.world, {}, self._deploys.history[0]).app)
        self._person = Person(self._machine, self.world, self._client, self._may_edits_block)

    def play(self) -> None:
        faulty_rounds = self._chance.randint(2, 15)
        found: list[dict[str, Any]] = []
        for number in range(faulty_rounds + _CALM_ROUNDS):
            self.world.reliable = number >= faulty_rounds
            if len(self._living) < 2:
                self._spawn()
            self._run_until(self._machine.seconds + _ROUND_SECONDS)
            found = [self._client.explain(run.run).to_json() for run in self._client.list() if run.parent is None]
            self._raise_faults()
            if (
                self.world.reliable
                and len(found) == len(self._programs)
                and all(run["status"] in _ENDED for run in found)
            ):
                break
            for run in found:
                self._person.attend(run)
            self._jump(found)
        self._run_until(self._machine.seconds + 10)
        self._check_runs(found)
        self._raise_faults()

    def _may_edits_block(self) -> bool:
        """After any edit, conversations that open alike may be impossible to tell apart, and so be asked again."""
        return bool(self._deploys.edited) if self._are_alike else not self._deploys.are_harmless

    def _raise_faults(self) -> None:
        if self.world.faults:
            raise AssertionError(self.world.faults[0])

    def _spawn(self) -> None:
        if self._has_deploys and not self.world.reliable:
            self._deploys.maybe_deploy()
        process = Process(self._machine, self._at_point)
        agent = Agent(process, self.world, self._programs, self._deploys.history[-1])

        async def drive(run: str) -> None:
            trace.set(Trace(run))
            try:
                await agent.main.run(run, run)
            except RunStopped:
                pass
            except StoreError:
                if not process.dead:
                    raise

        async def drive_all() -> None:
            await asyncio.gather(*map(drive, self._programs))

        self._living[process] = process.loop.create_task(drive_all())

    def _at_point(self, process: Process) -> None:
        if not self.world.reliable and self._chance.random() < self._change_odds:
            self.world.change_an_order()
        roll = 1 if self.world.reliable else self._chance.random()
        if roll < self._kill_odds:
            process.dead = True
            self.world.counts["kills"] += 1
        elif roll < self._kill_odds + self._freeze_odds:
            process.frozen_until = self._machine.seconds + self._chance.uniform(0.5, 3)
            self.world.counts["pauses"] += 1

    def _jump(self, found: list[dict[str, Any]]) -> None:
        """Advances the clock past any timer when all runs are idle, and sometimes at random while faults last."""
        idle = all(run["status"] in _ENDED or run["reason"] == "timer" for run in found)
        if idle or (not self.world.reliable and self._chance.random() < 0.05):
            self._machine.seconds += 101
            self.world.catch_up()

    def _run_until(self, end: float) -> None:
        for _ in range(_MOST_TURNS):
            turns = {process: at for process in self._living if (at := process.next_turn()) is not None}
            soonest = min(turns.values(), default=end)
            self._machine.seconds = max(self._machine.seconds, min(soonest, end))
            self.world.catch_up()
            if soonest >= end:
                return
            process = self._chance.choice([p for p, at in turns.items() if at <= self._machine.seconds])
            process.loop.turn()
            if process.dead or self._living[process].done():
                task, was_dead = self._living.pop(process), process.dead
                process.shut_down()
                if (error := task.done() and not task.cancelled() and task.exception()) and not was_dead:
                    raise error
        raise AssertionError("a process keeps running without the clock advancing")

    def _check_runs(self, found: list[dict[str, Any]]) -> None:
        world = self.world
        for run in found:
            name, world.counts[run["status"]] = run["run"], world.counts[run["status"]] + 1
            standing = {action.key: action for action in world.standing() if action.run == name}
            effects = [call for call in run["calls"] if call["kind"] == "effect"]
            recorded = {call["key"] for call in effects if call["state"] == "done" and not call["taken_from"]}
            if run["status"] not in _ENDED:
                world.faults.append(f"{name} did not end after the faults stopped")
            elif recorded != standing.keys():
                world.faults.append(f"the ledger of {name} and the world differ on {recorded ^ standing.keys()}")
            elif run["status"] == "completed":
                self._check_result(name, run["result"], {call["key"] for call in effects if call["taken_from"]})

    def _check_result(self, name: str, result: list[str], taken: set[str]) -> None:
        world = self.world
        standing = {action.key: action for action in world.standing() if action.run == name}
        messages = [item for item in result if item.startswith("message")]
        if len(set(messages)) < len(messages):
            world.faults.append(f"{name} took a message twice")
        if unbacked := set(result) - set(messages) - taken - standing.keys():
            world.faults.append(f"{name} returned receipts for what does not stand: {unbacked}")
        for key, action in standing.items():
            if action.undoable and key not in result and key not in self._person.left_standing:
                world.faults.append(f"{action} outlived its saga")

    def describe(self) -> str:
        runs = [self._client.explain(run.run).to_text(everything=True) for run in self._client.list() if not run.parent]
        versions = ["\n".join(map(repr, self._deploys.history))] if self._has_deploys else []
        return "\n\n".join([*(f"{run}: {program}" for run, program in self._programs.items()), *versions, *runs])

    def close(self) -> None:
        for process in [*self._living, self._operator_process]:
            process.shut_down()
        self._machine.store.close()
