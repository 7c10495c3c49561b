"""How user code ended, and the signal that unwinds it."""

import asyncio
import threading
from dataclasses import dataclass
from typing import Any


class Sealed(asyncio.CancelledError):
    """The execution is over, so this call does not run. Catching it changes nothing.

    It is a cancellation so that `except Exception` lets it by, and so that tasks end by it without complaint.
    """


@dataclass(slots=True)
class Outcome:
    """Carried as a value, because a coroutine would turn a raised StopIteration into something else."""

    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    straggler: threading.Thread | None = None
    """The thread of a `def` that ran out of time. Python cannot stop it."""

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value
