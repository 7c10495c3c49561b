"""How a fork takes its origin's outcomes after the cut, and how it stops instead of sending.

The origin's later calls are set aside in the fork's own journal. A new call that is equal to one of them gets its
outcome, under a new number. Steps do so only if they are not meant to run again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn
from weakref import WeakKeyDictionary

from waypost._journal.records import FORK_BRANCH, Call, Fork, is_named
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind, Reason, State
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import older_records
from waypost._runtime.execution.execution import Execution
from waypost._store.interface import Transaction
from waypost._store.queries.forks import OPENS_CONVERSATION
from waypost._store.tables import calls
from waypost._values.codec import Fingerprint

_scripts: WeakKeyDictionary[Execution, Replay] = WeakKeyDictionary()


def _may_take(fork: Fork, call: Call, branch: int) -> bool:
    """`branch` has set the call aside. A later rewind or retry of the fork asks for its steps to run again."""
    if call.entry:
        return call.state is not State.DAMAGED
    if branch != FORK_BRANCH or call.state not in (State.DONE, State.FAILED):
        return False
    if call.kind is not Kind.STEP or call.number in fork.replaced or call.name == OPENS_CONVERSATION:
        return True
    return call.number < fork.before and not any(is_named(call.name, given) for given in fork.live)


def _load(tx: Transaction, run_id: str, fork: Fork) -> Replay:
    """The origin's calls that are left to take. Their places are blanked, as the fork numbers its scopes anew."""
    found = [call for call, branch in calls.set_aside_up_to(tx, run_id, fork.copied) if _may_take(fork, call, branch)]
    script = Replay([replace(call, scope="", after=0, twin=None, excused=False) for call in found])
    for call in calls.load(tx, run_id, large_results=False, without=[(1, fork.copied)]):
        script.claim(Request(call.kind, call.name, call.digest, "", 0))  # an earlier execution has taken it
    return script


def next_equal(execution: Execution, wanted: Request | Call, fingerprint: Fingerprint) -> Call | None:
    """The origin's earliest call that is equal to this new one, and that the fork has not taken yet."""
    if (fork := execution.fork) is None:
        return None
    with execution.lock:
        if execution not in _scripts:
            _scripts[execution] = execution.read(lambda tx: _load(tx, execution.run_id, fork))
        request = Request(wanted.kind, wanted.name, wanted.digest, "", 0)
        return older_records.claim(_scripts[execution], request, fingerprint, execution.lease.salt)


async def take(driver: Driver, execution: Execution, request: Request, fingerprint: Fingerprint) -> Call | None:
    """Records a step, a timer or a message with the outcome of the origin's equal one, if there is one."""
    if (recorded := next_equal(execution, request, fingerprint)) is None:
        return None
    call = execution.new_call(replace(request, name=recorded.name, digest=recorded.digest), recorded.state)
    call.compared, call.args, call.outcome = recorded.compared, recorded.args, recorded.outcome
    call.position = execution.lease.next_position()
    await execution.save(driver, call, f"the outcome of {call.name}", new=True)
    return call


def set_unmade_aside(execution: Execution, *, steps: bool) -> None:
    """Sets aside the origin's effects, and its `steps`, that the fork has not made. Its reports then show its own."""
    with execution.lock:
        left = execution.replay.unclaimed.values()
        numbers = [call.number for call in left if call.entry or (steps and call.kind is Kind.STEP and call.digest)]
    execution.write_later(lambda tx: calls.set_aside(tx, execution.run_id, numbers, FORK_BRANCH))


async def stop(driver: Driver, execution: Execution, what: str, note: str, numbers: Sequence[int] = ()) -> NoReturn:
    """Blocks a fork that has come to send something. `what` goes on from "it would have"."""
    set_unmade_aside(execution, steps=False)
    detail = {"why": f"it would have {what}", "note": note, "calls": list(numbers)}
    await execution.block(driver, Reason.WOULD_SEND, detail)
