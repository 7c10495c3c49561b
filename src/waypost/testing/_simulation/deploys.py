"""The edits that deploys make to the simulated app's code. Each process runs the code of the time when it started."""

import random
from collections import Counter
from typing import NamedTuple


class Code(NamedTuple):
    """One version of the code. Each field is a thing that a deploy can edit, and its number says which variant."""

    prompt: int = 0
    model: int = 0
    tools: int = 0
    """A new parameter of the model's step, which says how to ask."""
    layout: int = 0
    """How a tool's result is worded."""
    side_reads: int = 0
    """Which reads are made whose results the model never sees."""
    read_order: int = 0
    read_name: int = 0
    read_fields: int = 0
    """A new parameter of the tools' reads."""
    region: int = 0
    """A new parameter of the model's step, which says what is asked about."""
    question: int = 0
    follow_up: int = 0


_HARMLESS = ("prompt", "model", "tools", "side_reads", "read_order")
"""The edits after which every recorded decision must stand.

A new layout is not one: the engine asks again if an added read or another task may have changed the tool's result.
"""


class Deploys:
    def __init__(self, chance: random.Random, counts: Counter[str]) -> None:
        self.history = [Code(side_reads=chance.randrange(8))]
        self._chance = chance
        self._counts = counts
        self._editable = chance.choices([(), _HARMLESS, Code._fields], [1, 3, 4])[0]

    def maybe_deploy(self) -> None:
        chance, code = self._chance, self.history[-1]
        if not self._editable or chance.random() < 0.4:
            return
        if len(self.history) > 1 and chance.random() < 0.3:
            self.history.append(chance.choice(self.history[:-1]))
            self._counts["rollbacks"] += 1
        else:
            edited = chance.sample(self._editable, chance.randint(1, 3))
            self.history.append(code._replace(**{name: chance.randrange(8) for name in edited}))
            self._counts["deploys"] += 1

    @property
    def edited(self) -> set[str]:
        return {name for name in Code._fields if len({getattr(code, name) for code in self.history}) > 1}

    @property
    def are_harmless(self) -> bool:
        return self.edited <= set(_HARMLESS)
