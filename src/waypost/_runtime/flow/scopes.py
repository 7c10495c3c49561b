"""Scopes, and the child runs that are built on them.

A child, a loop's pass and a framework's task each put their calls in a scope. Replay skips a finished scope (`skip`),
so the scope must not finish with an open saga or an unclaimed effect (`account`). `conclude` records the end of a child
or a loop, and `run_child` uses all three.
"""

import functools
from collections.abc import Callable
from typing import Any

from waypost._errors import Unstorable
from waypost._journal import divergence, ledger
from waypost._journal.records import Call, child_id
from waypost._journal.states import UNSETTLED, Kind, Reason, State
from waypost._runtime.declarations.base import WorkflowDefinition
from waypost._runtime.drivers import Driver, Outcome
from waypost._runtime.effects import sagas, undos
from waypost._runtime.execution import claims, context
from waypost._runtime.execution.context import Caller
from waypost._runtime.execution.execution import Execution
from waypost._runtime.leases import Lease
from waypost._store.interface import Transaction
from waypost._store.tables import calls, runs
from waypost._values import blobs
from waypost._values.codec import Codec


async def skip(
    driver: Driver, caller: Caller, scope: str, ended: int | None, finished: Callable[[Call], bool] = bool
) -> None:
    """Claims the `finished` calls of a scope without replaying them, and adds its effects to the open sagas.

    `ended` is the position at which the scope ended.
    """
    execution = caller.execution

    def its_own(call: Call) -> bool:  # a later undo belongs to an enclosing saga, which claims it itself
        return finished(call) and (call.kind is not Kind.UNDO or (call.position or float("inf")) < (ended or 0))

    with execution.lock:
        effects = [call for call in execution.replay.claim_scope(scope, its_own) if call.entry]
        execution.sagas.undone.update(call.ledger.undoes or 0 for call in effects if call.state is State.DONE)
        for call in effects:
            if call.ledger.bars_namesakes:  # a retry left it adrift, and the replay has now reached its scope
                call.become(ledger.anchor(call))
                execution.amend_later(call.number, ledger.anchor)
        for saga in caller.sagas:  # leave out an effect that is still adrift, which a rewind chose to keep
            saga.calls |= {c.number: c for c in effects if c.kind is not Kind.UNDO and not c.ledger.adrift}
        cleared = execution.replay.cleared()
    if cleared:
        execution.changed.notify()
    for call in effects:
        if call.state in UNSETTLED:  # sent by a task that outlived the scope
            await undos.settle_unclaimed(driver.firm(), execution, call)


async def account(driver: Driver, execution: Execution, scope: str, what_happened: str) -> None:
    """Prepares a scope to finish: undoes the sagas left open in it, and waits until its effects are claimed."""
    await sagas.undo_abandoned(driver, execution, None, scope)

    def owed() -> list[Call]:
        inside = execution.replay.inside(scope)
        return [call for call in inside if execution.replay.owes(call) and call.kind is not Kind.UNDO]

    with execution.lock:
        if not owed():
            return
    await claims.clear(driver, execution, owed, lambda left: divergence.unclaimed_at(what_happened, left))


async def conclude(
    driver: Driver,
    caller: Caller,
    call: Call,
    outcome: Outcome,
    codec: Codec,
    store: Callable[[Any, int], tuple[bytes, Any]],
) -> Outcome:
    """Records how a child or a loop ended."""
    execution = caller.execution
    execution.check()
    if outcome.error is None:
        try:
            call.outcome, outcome.value = store(outcome.value, call.number)
        except Unstorable as unstorable:
            outcome.error = unstorable
        else:
            await account(driver, execution, call.inner_scope, f"of {call.name} returned")
    # A failure is recorded only for reports. The scope's code is replayed, so that a retry can reach the failed step.
    call.state = State.DONE if outcome.error is None else State.FAILED
    call.outcome = call.outcome if outcome.error is None else codec.store_error(outcome.error)
    call.position = execution.lease.next_position()
    await execution.save(driver, call, f"the end of {call.name}", new=False)
    await claims.keep_order(driver, execution, call, replayed=False)
    caller.passed(call.number)
    return outcome


async def run_child(
    workflow: WorkflowDefinition, driver: Driver, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outcome:
    """Calls a workflow from another. The child shares its parent's execution and journal, in a scope of its own."""
    execution, codec = caller.execution, workflow.home.codec
    fingerprint = workflow.fingerprint(arguments := workflow.signature.bind(args, kwargs), execution.lease.salt)
    request = caller.request(Kind.CHILD, workflow.name, fingerprint.digest)
    call = await claims.admit(driver, caller, request, fingerprint)
    if call and call.state is State.DONE:
        await skip(driver, caller, call.inner_scope, call.position)
        return await claims.replayed(driver, caller, codec, call)
    if call is None:
        call = request.call(0, State.RUNNING, execution.environment.now())
        call.compared = blobs.pack(fingerprint.arguments)
        call.args = blobs.pack({"version": workflow.version} | divergence.particulars(fingerprint))
        with execution.in_flight:
            await execution.write(driver, functools.partial(_start, execution.lease, call), f"the start of {call.name}")
    version = blobs.unpack(call.args or b"")["version"]
    pinned = workflow.at_version(version)
    if pinned is None:
        why = f"its child {call.name} (call {call.number}) needs version {version!r}, which is not loaded"
        await execution.block(driver, Reason.VERSION_MISSING, {"why": why})

    with context.PlaceSwitch(
        caller._replace(trunk=context.lane(), scope=call.inner_scope, after=call.number, child=call.number)
    ):
        work, watcher = driver.invoke(lambda: pinned.function(*args, **kwargs)), execution.watcher
        outcome = await (watcher.call(execution.run_id, "child", pinned, arguments).around(work) if watcher else work)
    return await conclude(driver, caller, call, outcome, codec, pinned.store_result)


def _start(lease: Lease, child: Call, tx: Transaction) -> None:
    """Inserts a child's record, skipping any number that would give it the id of an existing top-level run."""
    child.number = child.number or lease.next_number()
    while runs.exists(tx, child_id(lease.run_id, child.number)):
        child.number = lease.next_number()
    calls.insert(tx, lease.run_id, child)
