"""The approvals and messages that a test has scripted, and which waiting call gets each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost._journal.records import Call
from waypost._store.store import Store


@dataclass
class Script:
    fits: Callable[[str, Call], bool]
    """Whether it is for this waiting call of the run with this id."""
    give: Callable[[Store, str, Call], Any]
    """Answers the call, and returns what to add to `answered`."""
    due: float
    times: int | None
    answered: list[Any] = field(default_factory=list)

    @property
    def is_spent(self) -> bool:
        return self.times is not None and len(self.answered) >= self.times


class Answer(NamedTuple):
    script: Script
    call: Call


def answers(scripts: Iterable[Script], run_id: str, waiting: Iterable[Call]) -> Iterator[Answer]:
    """For each waiting call, the script that fits it and is due first. Of equally due ones, that is the first made."""
    left = sorted((script for script in scripts if not script.is_spent), key=lambda script: script.due)
    for call in waiting:
        if script := next((each for each in left if each.fits(run_id, call)), None):
            yield Answer(script, call)
