"""Where the running code is: in workflow code (`Caller`), in the body of a call (`Inside`), or in no run (None).

The context variable `place` holds the answer, so a new task, or a thread started with a copied context, inherits it.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

from waypost._errors import UsageError
from waypost._journal.premises import Read
from waypost._journal.records import Call, child_id
from waypost._journal.replay import Request
from waypost._journal.states import Kind
from waypost._runtime.declarations.base import DeclaringApp, Definition
from waypost._runtime.drivers import Readiness, Sealed, Signal, current_task, note_own_task
from waypost._runtime.execution.execution import Execution, Gauge
from waypost._runtime.leases import Lease
from waypost._store.interface import Transaction, Work

T = TypeVar("T")

_MOST_LANES = 32


def lane() -> object:
    """The task or thread that is running, as an object to compare by identity."""
    return current_task() or threading.current_thread()


class Region:
    """A part of a workflow that can end while some of its tasks or threads still run.

    Sagas, contenders in a race, passes of a loop and a framework's tool calls are regions. Once `shut` is set, a new
    call from inside the region raises its `refusal`.
    """

    shut = False
    sending: Gauge | None = None
    """Counts the region's effects that are between their intent and their outcome."""
    on_shut: Signal | None = None
    """Notified when `shut` is set, to wake the callers parked in the region. The first one to park creates it."""
    reader = ""
    """The name of the agent, node or tool that this region runs, if any. Its reads replace only its own premises."""

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "shut" and self.on_shut:
            self.on_shut.notify()

    def note(self, number: int) -> None:
        """Called with the number of each call whose outcome is handed over inside the region."""

    def is_beside(self, call: Call) -> bool:
        """For a tool: whether another tool made `call` in the same turn, so that the model had not seen its result."""
        return False

    def refusal(self) -> BaseException:
        """The error for a call that is made after the region was shut."""
        return Sealed()


class Pass(Region):
    """One pass of a loop.

    It tracks its tasks and threads so that the loop can wait for them. Replay skips a pass that has a checkpoint, so a
    task that outlived its pass would never be resumed.
    """

    def __init__(self, name: str) -> None:
        self.trunk = lane()
        self.callers: set[Any] = set()
        """The tasks that have made a call in this pass, and the threads that are in a call now.

        A thread counts only during a call, because the threads of a pool never end.
        """
        self._name = name

    def has_running_callers(self) -> bool:
        return any(
            each.is_alive() if isinstance(each, threading.Thread) else not each.done() for each in self.callers.copy()
        )

    def refusal(self) -> BaseException:
        return UsageError(
            f"A task or thread of {self._name} made a call after that pass had ended; await it within the pass."
        )


class Contender(Region):
    """One of the contenders of `waypost.first`."""

    def __init__(self, readiness: Readiness) -> None:
        self.readiness = readiness


class SagaRegion(Region):
    """An open saga, with the effects made inside it by call number."""

    sending: Gauge

    def __init__(self, execution: Execution, saga_id: str) -> None:
        self.id = saga_id
        self.calls: dict[int, Call] = {}
        self.sending = Gauge(execution)
        self.has_repair = False


class Caller(NamedTuple):
    """A task or thread of workflow code, and the point that it has reached.

    It is immutable: after each call, `passed` puts a new one in `place`. So a new task or thread starts from its
    parent's point, and then moves independently.
    """

    execution: Execution
    trunk: object
    """The task or thread that runs this scope's own function. None where several run side by side as equals."""
    scope: str = ""
    after: int = 0
    """The number of the last call whose outcome this caller got: the predecessor of its next call."""
    regions: tuple[Region, ...] = ()
    child: int | None = None
    """The call number of the child run that the code is in, if any."""
    lanes: tuple[object, ...] = ()
    """The most recent tasks and threads that made calls on the way to this point."""

    def request(self, kind: Kind, name: str, digest: str = "") -> Request:
        """Describes a call made from this point, for matching against the journal."""
        request = Request(kind, name, digest, self.scope, self.after)
        if (here := lane()) is not self.trunk:
            note_own_task()
            with self.execution.lock:
                self.execution.replay.count_twin(request)
        for region in self.regions[::-1]:
            if isinstance(region, Contender):  # a race stops its own contenders
                break
            if isinstance(region, Pass) and here is not region.trunk:
                region.callers.add(here)
        return request

    def passed(self, number: int, here: object = None) -> None:
        """Moves the running task or thread past the call with this number."""
        execution, trunk, scope, _, regions, child, lanes = self
        here = here or lane()
        if not (lanes and lanes[-1] is here):
            lanes = (*lanes[-_MOST_LANES:], here)
        for region in regions:
            region.note(number)
            if isinstance(region, Pass) and isinstance(here, threading.Thread):
                region.callers.discard(here)
        place.set(tuple.__new__(Caller, (execution, trunk, scope, number, regions, child, lanes)))

    @property
    def sagas(self) -> list[SagaRegion]:
        return [region for region in self.regions if isinstance(region, SagaRegion)]

    @property
    def readers(self) -> list[str]:
        return [region.reader for region in self.regions if region.reader]

    @property
    def gauges(self) -> list[Gauge]:
        return [region.sending for region in self.regions if region.sending]

    def check_open(self) -> None:
        """Raises if this caller has outlived its saga or its pass, or has lost its race."""
        for region in self.regions:
            if region.shut:
                raise region.refusal()

    def check_may_act(self, what: str) -> None:
        if any(isinstance(region, Contender) for region in self.regions):
            raise UsageError(f"{what} was called inside waypost.first, which races only steps and waits.")


class StartingCaller(Caller):
    """A caller that calls `counted` each time that a call of its own has been counted.

    Equal calls from parallel threads are told apart by the order in which they start. Code that starts such threads
    waits for each one's first call before it starts the next, so that a replay has the same order.
    """

    counted: Callable[[], object] | None = None  # a copy made by `_replace` has none

    def request(self, kind: Kind, name: str, digest: str = "") -> Request:
        request = super().request(kind, name, digest)
        if self.counted:
            self.counted()
        return request


class Loan:
    """The open transaction of an `@app.transaction` function, for work that Waypost does on that function's behalf."""

    def __init__(self, tx: Transaction) -> None:
        self.tx: Transaction | None = tx
        self.numbered: list[Callable[[Transaction, int], None]] = []
        """Work to do in this transaction once the call has its number."""

    def do(self, work: Work[T]) -> T:
        if self.tx is None:
            raise UsageError("The transaction that this was called from has ended; await it within the function.")
        result = work(self.tx)
        # Flushes pipelined statements, which could otherwise be sent after the function's next savepoint..
        self.tx.execute("SELECT 1").fetchone()
        return result


class EffectInFlight(Protocol):
    """An effect that is being checked, sent or looked up, as its body and its hooks see it."""

    @property
    def call(self) -> Call: ...
    @property
    def is_for_agent(self) -> bool:
        """Whether an agent, a node or a tool has asked for it."""

    def key(self, loan: Loan | None) -> str: ...
    def narrow(self, read: Read) -> None: ...


class Inside(NamedTuple):
    """The body of a step, an effect or a hook."""

    what: str
    execution: Execution
    lease: Lease
    """The lease of the call's run. It is not the execution's when a `once_per` waiter settles another run's doubt."""
    child: int | None = None
    effect: EffectInFlight | None = None
    may_run_workflows: bool = False
    tries: object = None
    loan: Loan | None = None
    caller: Caller | None = None
    """For a step, the caller that made it."""

    @property
    def run_id(self) -> str:
        """The id of the top-level run that the call belongs to."""
        return self.lease.run_id

    @property
    def lowest_number(self) -> int:
        """The lowest number that a call which is still running can get."""
        return self.lease.last_number + 1

    @property
    def when_numbered(self) -> list[Callable[[Transaction, int], None]] | None:
        """In a step, a list of work to commit with its record, given its call number. None anywhere else."""
        return getattr(self.tries, "numbered", None)


place: ContextVar[Caller | Inside | None] = ContextVar("waypost", default=None)


class PlaceSwitch:
    """Sets `place` for the length of a `with` block. It takes effect when it is created."""

    __slots__ = ("_token",)

    def __init__(self, there: Caller | Inside | None) -> None:
        self._token = place.set(there)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        # A coroutine that is dropped with its loop is closed from another context, where the token is not valid.
        if kind is not GeneratorExit:
            place.reset(self._token)


def in_workflow(what: str) -> Caller:
    """The current caller. Raises a UsageError about `what` if the running code is not workflow code."""
    here = place.get()
    if not isinstance(here, Caller):
        where = f"from {here.what}" if here else "outside any run"
        raise UsageError(f"{what} was called {where}, and works only in a workflow's own code.")
    return here


def shares_store(execution: Execution, home: DeclaringApp) -> bool:
    """Whether the app `home` uses the same store as this execution."""
    if home is execution.home or execution.environment.is_dry_run:
        return True
    address = home.engine().store.address
    return address == execution.store.address and not address.in_memory


def outside_any_run(definition: Definition) -> UsageError:
    alone = ", or declare it with standalone=True" if definition.kind == "effect" else ""
    return UsageError(
        f"The {definition.kind} {definition.name} was called outside any run. Call it from a workflow started with "
        f".run(id, ...){alone}. Thread pools lose the run: use asyncio.to_thread, or "
        "pool.submit(contextvars.copy_context().run, function, ...)."
    )


def _in_run(what: str) -> tuple[Caller | Inside, Lease]:
    here = place.get()
    if here is None:
        raise UsageError(f"{what} works only inside a run.")
    return here, here.lease if isinstance(here, Inside) else here.execution.lease


def idempotency_key() -> str:
    """The idempotency key of the effect that is being sent or looked up.

    Every attempt at that effect has the same key, and no other effect has it.
    """
    here = place.get()
    if not isinstance(here, Inside) or here.effect is None:
        raise UsageError("waypost.idempotency_key() works only inside an effect or one of its hooks.")
    return here.effect.key(here.loan)


def run_id() -> str:
    """The id of the current run, which may be a child. A fork gets its origin's, so that its calls stay equal."""
    here, lease = _in_run("waypost.run_id()")
    root = lease.fork.alias if lease.fork else lease.run_id
    return child_id(root, here.child) if here.child else root


def bundle() -> Mapping[str, Any]:
    """The bundle that the run was started with, whatever has been deployed since."""
    here, lease = _in_run("waypost.bundle()")
    return MappingProxyType(here.execution.home.codec.load(lease.bundle))


class ReplayFilter(logging.Filter):
    """A filter for log handlers that drops the lines which workflow code logs again during a replay.

    It also gives every log record a `run_id` attribute.
    """

    __module__ = "waypost"

    def filter(self, record: logging.LogRecord) -> bool:
        here = place.get()
        vars(record).setdefault("run_id", here and run_id())
        if not isinstance(here, Caller) or record.name == "waypost":
            return True
        with here.execution.lock:
            return not here.execution.replay.has_passed(here.scope, here.after)
