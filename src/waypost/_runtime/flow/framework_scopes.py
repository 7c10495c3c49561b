"""Scopes for a framework that keeps its own checkpoints, and so does not run its finished tasks again.

Each write of the framework is committed with a *mark*: a record in the journal that names the scopes which the write
finishes. A resumed run skips those scopes. A rewind sets marks aside like any other record, which tells the integration
which of the framework's writes to take back.
"""

import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from waypost._errors import UsageError
from waypost._journal import briefs
from waypost._journal.records import LAST_NUMBER, Call
from waypost._journal.replay import Request
from waypost._journal.states import Kind, Reason, State
from waypost._runtime.drivers import BLOCKING, Driver, Outcome
from waypost._runtime.execution import claims, suspend
from waypost._runtime.execution.context import Caller, Region
from waypost._runtime.execution.execution import Execution
from waypost._runtime.flow import scopes
from waypost._store.interface import Transaction, Work
from waypost._store.store import Store
from waypost._store.tables import calls
from waypost._values import blobs
from waypost._values.codec import Codec

T = TypeVar("T")


class Task(Region):
    """One try of a framework's task. `scope` must be the same for every try, on every branch of the run's history."""

    def __init__(self, name: str, scope: str) -> None:
        self.name, self.scope = name, scope

    def refusal(self) -> BaseException:
        return UsageError(f"A task or thread of {self.name} made a call after {self.name} had ended; await it there.")

    def inside(self, caller: Caller) -> Caller:
        """The caller for the task's code.

        It has no trunk, since other tasks may run beside it, and no predecessor, since a rewind would renumber that.
        """
        return Caller(caller.execution, None, self.scope, 0, (*caller.regions, self), caller.child, caller.lanes)


@dataclass(frozen=True)
class Mark:
    number: int
    scope: str
    finishes: list[str]
    details: dict[str, Any]


class JointCommitDriver:
    """Wraps a driver to add work to each of its commits.

    `before` runs first in the transaction. `after` runs last, once the commit's own work has passed the epoch check.
    """

    def __init__(self, driver: Driver, after: Work[object] = bool, before: Work[object] = bool) -> None:
        self._driver, self._after, self._before = driver, after, before

    async def commit(self, store: Store, work: Work[T], *, alone: bool) -> T:
        def both(tx: Transaction) -> T:
            self._before(tx)
            result = work(tx)
            self._after(tx)
            return result

        return await self._driver.commit(store, both, alone=alone)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)


def notice(effects: Sequence[Call], *, in_detail: bool = True) -> str:
    """A notice of these standing effects, for a model whose conversation history may lack them."""
    names = ", ".join(dict.fromkeys(call.name for call in effects))
    listed = briefs.pinned(effects) if in_detail else f"May have been done; check before you repeat any: {names}"
    return f"[Automatic notice] An earlier turn ended without an answer. These actions came before its end.\n\n{listed}"


async def block_as_overtaken(driver: Driver, execution: Execution, why: str) -> NoReturn:
    """Blocks a run whose framework thread or session a later run has continued. It can then only be cancelled."""
    await execution.block(driver, Reason.DIVERGED, {"why": why, "overtaken": True})


def scope_for(caller: Caller, subject: str) -> str:
    """The scope for the next use of the graph or session whose digest is `subject`.

    The scope contains no call number, so it stays the same after a rewind.
    """
    with caller.execution.lock:
        count = caller.execution.replay.count(Request(Kind.VALUE, "framework", subject, caller.scope, 0))
    return f"{caller.scope}f{subject[:12]}.{count}/"


def mark(
    tx: Transaction, execution: Execution, name: str, subject: str, scope: str, finishes: list[str], **details: Any
) -> int:
    """Records a mark, and returns its call number.

    That number is above those of the calls that the write depends on, so a rewind which sets them aside sets the mark
    aside too.
    """
    request = Request(Kind.VALUE, name, subject, scope, 0)
    call = execution.new_call(request, State.DONE)
    call.args = blobs.pack([finishes, details])
    calls.insert(tx, execution.run_id, call)
    return call.number


def _mark_of(call: Call) -> Mark:
    finishes, details = blobs.unpack(call.args or b"")
    return Mark(call.number, call.scope, finishes, details)


def marks(tx: Transaction, run_id: str, subject: str, *, set_aside: bool, after: int = 0) -> list[Mark]:
    """The marks for `subject` in order: either the current ones, or those that a rewind has set aside."""
    return [_mark_of(call) for call in calls.values_of(tx, run_id, subject, set_aside=set_aside, after=after)]


def unmark(tx: Transaction, run_id: str, taken_back: Iterable[Mark]) -> None:
    """Deletes marks. The same transaction must add a new one, or the highest deleted number could be used again."""
    for each in taken_back:
        tx.execute("DELETE FROM waypost_calls WHERE run = ? AND number = ?", (run_id, each.number))


def recorded(execution: Execution, scope: str) -> tuple[list[Mark], Call | None]:
    """The unclaimed marks directly in `scope`, and the step that records the scope's end, if it has ended."""
    with execution.lock:
        own = [call for call in execution.replay.inside(scope) if call.scope == scope]
    found = [_mark_of(call) for call in own if call.kind is Kind.VALUE and call.args]
    return found, next((call for call in own if call.kind is Kind.STEP and call.args), None)


async def admit(driver: Driver, caller: Caller, scope: str) -> None:
    """Admits a use of the framework in `scope`, as if it were a call. Raises `Sealed` if the run is stopping."""
    await claims.admit(driver, caller, Request(Kind.VALUE, "", "", scope, 0), claims.NO_ARGUMENTS)


def keep_premises(execution: Execution, began: Mark) -> None:
    """The decisions in a framework's checkpoints may rest on any earlier read, even on one that the code has lost."""
    with execution.lock:
        execution.replay.relied_before = max(execution.replay.relied_before, began.number)


async def resume(driver: Driver, caller: Caller, standing: Iterable[Mark], dry_run_stops_at: str) -> None:
    """Claims the marks and the scopes that they finish, so that the framework can go on from its last write.

    A dry run stops here, because a framework's tasks are not recorded calls and may call a model.
    """
    execution = caller.execution
    for each in standing:
        with execution.lock:
            execution.replay.claim_number(each.number)
        for scope in each.finishes:
            await skip(driver, caller, scope, each.number)
    if execution.environment.is_dry_run:
        await suspend.end_of_record(driver, execution, dry_run_stops_at)


async def end(
    driver: Driver,
    caller: Caller,
    name: str,
    scopes_used: list[str],
    outcome: Outcome,
    stored: Callable[[], Awaitable[bytes]],
    also: Work[object],
) -> Outcome:
    """Records how a use of the framework ended, as a step in the first of `scopes_used`, and hands that over.

    `stored` gives the outcome as it is recorded, and `also` commits with it.
    """
    execution = caller.execution
    for scope in scopes_used:
        await account(driver, execution, scope, f"ended {name}")
    encoded = await stored()
    call = execution.new_call(
        Request(Kind.STEP, name, "", scopes_used[0], 0), State.FAILED if outcome.error else State.DONE
    )
    call.args, call.outcome, call.position = (
        blobs.pack({"scopes": scopes_used}),
        encoded,
        execution.lease.next_position(),
    )
    await execution.save(driver, call, f"the end of {name}", new=True, also=also)
    await claims.keep_order(driver, execution, call, replayed=False)
    return claims.hand_over(caller, call, outcome)


async def replay_end(
    driver: Driver, caller: Caller, codec: Codec, call: Call, decode: Callable[[], Awaitable[Any]]
) -> Outcome:
    """Hands over the outcome that `end` recorded. `decode` gives its value, unless it was an error."""
    for scope in blobs.unpack(call.args or b"")["scopes"]:
        await skip(driver, caller, scope, call.number + 1)
    if call.state is State.FAILED:
        return await claims.replayed(driver, caller, codec, call)
    value = await decode()
    await claims.keep_order(driver, caller.execution, call, replayed=True)
    return claims.hand_over(caller, call, Outcome(value))


async def finish_task(driver: Driver, execution: Execution, task: Task) -> None:
    """Call this before marking a task as finished. It undoes its open sagas and waits for its effects to be claimed."""
    await scopes.account(driver, execution, task.scope, f"ended {task.name}")


async def skip(driver: Driver, caller: Caller, scope: str, before: int) -> None:
    """Claims the calls in a finished `scope` with numbers below `before`, except effects that a rewind left adrift."""
    if caller.regions:
        with caller.execution.lock:
            effects = [call.number for call in caller.execution.replay.inside(scope) if call.entry]
        for region, number in itertools.product(caller.regions, effects):
            region.note(number)
    await scopes.skip(driver, caller, scope, LAST_NUMBER, lambda call: call.number < before and not _is_rewound(call))


def _is_rewound(call: Call) -> bool:
    return bool(call.entry and call.entry.adrift and not call.entry.bars_namesakes)


async def account(driver: Driver, execution: Execution, scope: str, what_happened: str) -> None:
    """Like `scopes.account`, for a scope whose tasks may run again.

    Effects that a rewind left adrift need not be claimed yet, because those tasks may still claim them.
    """
    with execution.lock:
        owes = any(execution.replay.owes(call) and not _is_rewound(call) for call in execution.replay.inside(scope))
    if owes:
        await scopes.account(driver, execution, scope, what_happened)


def reopen(execution: Execution, task: Task, finished: Collection[str]) -> None:
    """Makes a task's calls unclaimed again, so that its next try replays them.

    Calls in the `finished` scopes stay claimed, and steps that failed or were cancelled run again.
    """
    if execution.unsaved:
        BLOCKING.run(execution.write(BLOCKING, bool, f"the calls of {task.name}"))
    skipped = tuple(scope for scope in finished if scope.startswith(task.scope) and scope != task.scope)
    made = execution.read(lambda tx: calls.under(tx, execution.run_id, task.scope))
    if sending := [call for call in made if call.state is State.SENDING]:
        raise UsageError(
            f"{task.name} cannot be tried again while {sending[0].name} (call {sending[0].number}) is being sent; "
            "give the effect a timeout= below that of the task."
        )
    with execution.lock:
        execution.replay.forget(task.scope)
        execution.replay.put_back(
            call
            for call in made
            if not call.scope.startswith(skipped)
            and not (call.kind is Kind.STEP and call.state in (State.FAILED, State.CANCELLED))
        )
