"""The simulated services that receive effects. They check each action against their own records, not Waypost's."""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from waypost.testing._simulation.deploys import Code
from waypost.testing._simulation.machine import Machine
from waypost.testing._simulation.orders import ORDERS, Orders

TRANSIT_SECONDS = 0.3


@dataclass
class Action:
    key: str
    run: str
    place: str
    """Where in its workflow the action was made. Two standing actions with the same place are a duplicate."""
    amount: int
    deduplicated: bool
    needs_approval: bool = False
    business_key: str | None = None
    undoable: bool = False
    undoes: str | None = None
    order: str | None = None


class Asked(NamedTuple):
    code: Code
    prompt: list[Any]
    """The system prompt, the model and its tools. Only a deploy excuses a difference in these."""
    matter: list[Any]
    """The other arguments, and the messages after the system prompt, without the layout of tools' results."""


class World:
    def __init__(self, machine: Machine) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.landed: dict[str, Action] = {}
        self.undone: set[str] = set()
        self.approvals: Counter[tuple[str, str, int]] = Counter()
        self.asked: list[Asked] = []
        """What the model was shown, by the number of its answer."""
        self.stock = 0
        self.orders = Orders(machine)
        self.reliable = False
        self._machine = machine
        self._approved_keys: set[str] = set()
        self._sent_keys: set[str] = set()
        self._in_transit: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def send(self, action: Action) -> float | None:
        """Returns how long the reply takes, or None if the request or the reply is lost."""
        chance = self._machine.chance
        self._check_request(action)
        fate = "answered" if self.reliable else chance.choices(["answered", "request lost", "reply lost"], [8, 1, 1])[0]
        self.counts[fate] += 1
        delay = chance.uniform(0, 0.02 if fate == "answered" else TRANSIT_SECONDS)
        if fate != "request lost":
            heapq.heappush(self._in_transit, (self._machine.seconds + delay, next(self._order), action))
        return delay + 0.001 if fate == "answered" else None

    def _check_request(self, action: Action) -> None:
        sql = "SELECT 1 FROM waypost_calls WHERE run = ? AND entry LIKE ?"
        if not self._machine.store.read(lambda tx: tx.execute(sql, (action.run, f"%{action.key}%")).fetchone()):
            self.faults.append(f"{action} was sent with no record of it")
        if action.key not in self._sent_keys and not action.undoes:
            self._sent_keys.add(action.key)
            for change in self.orders.overlooked(action.run, action.place, action.key, action.order):
                self.faults.append(f"{action} was sent on a stale premise: {change}")
        if action.needs_approval and action.key not in self._approved_keys:
            self._approved_keys.add(action.key)
            self.approvals[action.run, action.place, action.amount] -= 1
            if self.approvals[action.run, action.place, action.amount] < 0:
                self.faults.append(f"{action} was sent without an approval of its own")

    def change_an_order(self) -> None:
        self.orders.versions[self._machine.chance.choice(ORDERS)] += 1
        self.counts["changes"] += 1

    def is_in_transit(self, key: str) -> bool:
        return any(action.key == key for *_, action in self._in_transit)

    def catch_up(self) -> None:
        while self._in_transit and self._in_transit[0][0] <= self._machine.seconds:
            self._land(heapq.heappop(self._in_transit)[2])

    def _land(self, action: Action) -> None:
        if action.key in self.landed:
            if not action.deduplicated or action != self.landed[action.key]:
                self.faults.append(f"{action} landed twice")
            return
        if action.undoes:
            if action.undoes in self.undone or action.undoes not in self.landed:
                self.faults.append(f"{action} undid what did not stand")
            self.undone.add(action.undoes)
        for other in () if action.undoes else self.standing():
            if (other.run, other.place) == (action.run, action.place):
                self.faults.append(f"{action} repeats {other}")
            elif action.business_key and other.business_key == action.business_key:
                self.faults.append(f"{action} has the once_per key of {other}")
        self.landed[action.key] = action
        if action.order:
            self.orders.actions[action.order] += 1
        self.counts["undos" if action.undoes else "effects"] += 1

    def standing(self) -> list[Action]:
        return [action for key, action in self.landed.items() if not action.undoes and key not in self.undone]
