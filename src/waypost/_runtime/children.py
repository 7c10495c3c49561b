"""Child runs. A child is a scope in its top-level run's records, so they share one owner, ledger and numbering."""

from typing import Any

from waypost._errors import Unstorable
from waypost._journal import divergence
from waypost._journal.records import Call
from waypost._journal.states import UNSETTLED, Kind, Reason, State
from waypost._runtime import claims, context, sagas, undoing
from waypost._runtime.context import Branch
from waypost._runtime.definitions import WorkflowDefinition
from waypost._runtime.drivers import Driver
from waypost._runtime.outcomes import Outcome
from waypost._values import blobs


async def perform(
    workflow: WorkflowDefinition, driver: Driver, branch: Branch, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outcome:
    execution, codec = branch.execution, workflow.home.codec
    fingerprint = workflow.fingerprint(workflow.signature.bind(args, kwargs))
    request = branch.request(Kind.CHILD, workflow.name, fingerprint.digest)
    call = await claims.admit(driver, branch, request, fingerprint)
    if call and call.state is State.DONE:
        await _skip(driver, branch, call)
        return await claims.replayed(driver, branch, codec, call)
    if call is None:
        call = request.call(execution.lease.next_number(), State.RUNNING, execution.environment.now())
        call.compared, call.args = blobs.pack(fingerprint.arguments), blobs.pack({"version": workflow.version})
        await execution.save(driver, call, f"the start of {workflow.name}", new=True)
    version = blobs.unpack(call.args or b"")["version"]
    pinned = workflow.at_version(version)
    if pinned is None:
        why = f"its child {call.name} (call {call.number}) needs version {version!r}, which is not loaded"
        await execution.block(driver, Reason.VERSION_MISSING, {"why": why})

    with context.Entering(
        branch._replace(trunk=context.lane(), scope=call.inner_scope, after=call.number, child=call.number)
    ):
        outcome = await driver.invoke(lambda: pinned.function(*args, **kwargs))
    execution.check()
    if outcome.error is None:
        # Once it has finished, no replay would come to its sagas.
        await sagas.undo_abandoned(driver, execution, None, call.inner_scope)
        try:
            call.outcome, outcome.value = pinned.store_result(outcome.value, call.number)
        except Unstorable as unstorable:
            outcome.error = unstorable
        else:
            await _account(driver, branch, call)
    # A failure is recorded for reports alone. The child is replayed, so that a retry can reach the step that failed.
    call.state = State.DONE if outcome.error is None else State.FAILED
    call.outcome = call.outcome if outcome.error is None else codec.store_error(outcome.error)
    call.position = execution.lease.next_position()
    await execution.save(driver, call, f"the end of {workflow.name}", new=False)
    await claims.keep_order(driver, execution, call, replayed=False)
    branch.passed(call.number)
    return outcome


async def _account(driver: Driver, branch: Branch, child: Call) -> None:
    """A finished child is not replayed, so it cannot finish with an effect of its own unclaimed."""
    execution = branch.execution

    def owed() -> list[Call]:
        inside = [call for call in execution.replay.owed_effects() if call.scope.startswith(child.inner_scope)]
        return [call for call in inside if call.kind is not Kind.UNDO]  # a saga around the child may have made those

    with execution.lock:
        if not owed():
            return
    await claims.clear(driver, execution, owed, lambda left: divergence.unclaimed_at(f"of {child.name} returned", left))


async def _skip(driver: Driver, branch: Branch, child: Call) -> None:
    execution = branch.execution
    with execution.lock:
        effects = [call for call in execution.replay.claim_scope(child.inner_scope) if call.entry]
        execution.undone.update(call.number for call in effects if call.state is State.UNDONE)
        for saga in branch.sagas:
            saga.calls |= {call.number: call for call in effects if call.kind is not Kind.UNDO}
    execution.changed.notify()
    for call in effects:
        if call.state in UNSETTLED:  # sent by a task that the child left behind
            await undoing.settle_unclaimed(driver.firm(), execution, call)
