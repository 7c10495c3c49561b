"""A simulated operator, who answers waiting runs truthfully. While faults last, it also rewinds, cancels and pauses."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from waypost._client import Client
from waypost._errors import UsageError
from waypost.testing._simulation.machine import Machine
from waypost.testing._simulation.world import World


class Person:
    def __init__(self, machine: Machine, world: World, client: Client, may_edits_block: Callable[[], bool]) -> None:
        self.rewound: set[str] = set()
        self.left_standing: set[str] = set()
        self._machine = machine
        self._chance = machine.chance
        self._world = world
        self._client = client
        self._may_edits_block = may_edits_block
        self._messages = itertools.count()

    def attend(self, found: dict[str, Any]) -> None:
        run = found["run"]
        with contextlib.suppress(UsageError):  # the run has moved on, or is live
            if not self._world.reliable:
                self._interfere(found)
            if found["reason"] == "paused":
                self._client.resume(run, by="person")
            elif found["reason"] == "diverged":
                self._get_past_divergence(found)
            elif found["reason"] == "stale":
                self._get_past_change(found)
            for call in found["calls"]:
                self._answer(found, call)

    def _interfere(self, found: dict[str, Any]) -> None:
        run, roll = found["run"], self._chance.random()
        if roll < 0.08 and found["calls"]:
            call, undo = self._chance.choice(found["calls"]), self._chance.random() < 0.5
            self._client.rewind(
                run, undo=undo, by="person", **{"checkpoint" if "pass" in call else "before": call["call"]}
            )
            self._note_rewind(run)
        elif roll < 0.09:
            self._client.cancel(run, by="person")
        elif roll < 0.12:
            self._client.pause(run, by="person")
        elif roll < 0.2:
            self._world.stock += 1

    def _note_rewind(self, run: str) -> None:
        self.rewound.add(run)
        self._world.counts["rewinds"] += 1
        pending = [call for call in self._client.explain(run).calls if call["state"] in ("approved", "in_doubt")]
        kept = {(run, call["args"].get("place"), call["args"].get("amount")) for call in pending}
        for approval in [approval for approval in self._world.approvals if approval[0] == run and approval not in kept]:
            del self._world.approvals[approval]

    def _get_past_divergence(self, found: dict[str, Any]) -> None:
        branches = self._client.history(found["run"]).to_json()["branches"]
        went_back = found["run"] in self.rewound or any(branch["action"] == "setback" for branch in branches)
        if not (went_back or self._may_edits_block()):
            self._world.faults.append(f"{found['run']} diverged by itself: {found['why']}")
        self._world.counts["divergences"] += 1
        self._client.cancel(found["run"], by="person")

    def _get_past_change(self, found: dict[str, Any]) -> None:
        run = found["run"]
        if "waypost accept" in str(found["next"]) and self._chance.random() < 0.9:
            self._client.accept(run, by="person")
            self._world.orders.note_acceptance(run)
            self._world.counts["changes accepted"] += 1
        else:
            self._client.cancel(run, by="person")

    def _answer(self, found: dict[str, Any], call: dict[str, Any]) -> None:
        run, number, state = found["run"], call["call"], call["state"]
        if state == "awaiting_approval":
            self._approve(run, call)
        elif call["kind"] == "message" and state == "waiting" and found["status"] == "waiting":
            message = f"message {next(self._messages)}"
            for _ in range(self._chance.randint(1, 2)):
                self._client.send(run, "news", message, id=message)
        elif state == "in_doubt" and found["verdict"] == "needs_decision":
            self._settle(run, call)
        elif call["kind"] == "undo" and state == "not_sent" and not call["decisions"]:  # another run took the result
            self._client.resolve(run, number, abandon=True, by="person")
            self.left_standing.add(next(other["key"] for other in found["calls"] if other["call"] == call["undoes"]))

    def _approve(self, run: str, call: dict[str, Any]) -> None:
        roll = self._chance.random()
        if roll < 0.15:
            self._client.deny(run, call["call"], by="person")
            return
        amount = 7 if roll < 0.35 else call["args"]["amount"]
        self._client.approve(run, call["call"], args={"amount": 7} if amount == 7 else None, by="person")
        self._world.approvals[run, call["args"]["place"], amount] += 1
        self._world.orders.note_approval(run, call["args"]["place"])
        self._world.counts["approvals"] += 1

    def _settle(self, run: str, call: dict[str, Any]) -> None:
        """Resolves a doubt, but only once no request can still be in transit, as the guarantees require."""
        machine, key = self._machine, call["key"]
        if self._world.is_in_transit(key) or any(p.frozen_until > machine.seconds for p in machine.processes.values()):
            return
        if key in self._world.landed:
            self._client.resolve(run, call["call"], happened=key, by="person")
        elif call["kind"] == "undo" or self._chance.random() < 0.7:
            self._client.resolve(run, call["call"], send_again=True, by="person")
            self._world.orders.unchecked.add(key)
        else:
            self._client.resolve(run, call["call"], abandon=True, by="person")
        self._world.counts["doubts resolved"] += 1
