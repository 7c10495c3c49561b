"""Where the running code is: in a workflow, inside a call, or outside any run."""

import contextlib
import threading
from contextvars import ContextVar, Token
from typing import NamedTuple

from waypost._errors import UsageError
from waypost._journal.replay import Request
from waypost._journal.states import Kind
from waypost._runtime.definitions import Definition
from waypost._runtime.drivers import current_task
from waypost._runtime.execution import Execution


def lane() -> object:
    """The task or thread that is running."""
    return current_task() or threading.current_thread()


class Branch(NamedTuple):
    """A line of calls in workflow code. A new task or thread inherits its place, and goes its own way from there."""

    execution: Execution
    trunk: object
    scope: str = ""
    after: int = 0

    def request(self, kind: Kind, name: str, digest: str) -> Request:
        request = Request(kind, name, digest, self.scope, self.after)
        if lane() is not self.trunk:
            with self.execution.lock:
                self.execution.replay.count_twin(request)
        return request

    def passed(self, number: int) -> None:
        place.set(Branch(self.execution, self.trunk, self.scope, number))


class Inside(NamedTuple):
    """The body of a step, an effect or a hook."""

    what: str
    run_id: str
    key: str | None = None


place: ContextVar[Branch | Inside | None] = ContextVar("waypost", default=None)


def leave(token: Token[Branch | Inside | None]) -> None:
    # A coroutine that is dropped with its loop is closed from some other context, where there is nothing to undo.
    with contextlib.suppress(ValueError):
        place.reset(token)


def outside_any_run(definition: Definition) -> UsageError:
    alone = ", or declare it with standalone=True" if definition.kind == "effect" else ""
    return UsageError(
        f"The {definition.kind} {definition.name} was called outside any run. Call it from a workflow started with "
        f".run(id, ...){alone}. Thread pools lose the run: use asyncio.to_thread, or "
        "pool.submit(contextvars.copy_context().run, function, ...)."
    )


def idempotency_key() -> str:
    """The key of the effect being sent or looked up. It is the same for every attempt at that effect, and no other."""
    here = place.get()
    if not isinstance(here, Inside) or here.key is None:
        raise UsageError("waypost.idempotency_key() works only inside an effect or one of its hooks.")
    return here.key


def run_id() -> str:
    """The id of the current run."""
    here = place.get()
    if here is None:
        raise UsageError("waypost.run_id() works only inside a run.")
    return here.run_id if isinstance(here, Inside) else here.execution.lease.run_id
