"""An effect's wait for a person. The approval belongs to that one call and its recorded arguments."""

import functools

from waypost._errors import Denied, Undecodable, Unstorable
from waypost._journal.records import Approval, Call
from waypost._journal.states import Reason, State
from waypost._runtime import parking
from waypost._runtime.context import Branch
from waypost._runtime.drivers import Driver
from waypost._runtime.effect_definitions import EffectDefinition
from waypost._runtime.execution import Wait
from waypost._runtime.signatures import Arguments
from waypost._store import calls
from waypost._store.transaction import Transaction
from waypost._values import blobs


def expiry(call: Call, now: float) -> Denied | None:
    approval = call.ledger.approval
    if approval is None or approval.expires_at is None or now < approval.expires_at:
        return None
    what = "approval of" if call.state is State.APPROVED else "request to approve"
    return Denied(f"The {what} {call.name} (call {call.number}) has expired.", "expired")


async def answered(driver: Driver, branch: Branch, effect: EffectDefinition, call: Call) -> Call:
    """The call once it no longer awaits approval."""
    execution = branch.execution
    reread = functools.partial(calls.get, run_id=execution.run_id, number=call.number)

    def ready() -> bool:
        branch.check_open()
        return (execution.read(reread) or call).state is not State.AWAITING_APPROVAL

    def expire(tx: Transaction) -> Call:
        current = reread(tx) or call
        if current.state is State.AWAITING_APPROVAL and (denied := expiry(current, tx.now)):
            current.state, current.outcome = State.NOT_SENT, effect.home.codec.store_error(denied)
            current.position = execution.lease.next_position()
            calls.update(tx, execution.run_id, current)
        return current

    until = call.ledger.approval.expires_at if call.ledger.approval else None
    wait = Wait(Reason.APPROVAL, f"{call.name} (call {call.number}) needs approval", call.number, until)
    await parking.park(driver, execution, wait, ready)
    if ready():
        return execution.read(reread) or call
    with execution.in_flight:
        return await execution.write(driver, expire, f"the expiry of {call.name}")


async def take_corrections(
    driver: Driver, branch: Branch, effect: EffectDefinition, call: Call, live: Arguments
) -> None:
    """Gives an approver's corrections their types. If they do not fit, the approval is asked for again."""
    execution, approval = branch.execution, call.ledger.approval
    if approval is None or approval.requested is None:
        return
    try:
        arguments = effect.restore_arguments(call.args or b"", live)[0]
        call.args, call.ledger.digest = effect.store_arguments(arguments), effect.fingerprint(arguments).digest
    except (Undecodable, Unstorable) as error:
        call.state, call.args = State.AWAITING_APPROVAL, blobs.pack(approval.requested)
        note = f"A correction was not taken: {error}"
        call.ledger.approval = Approval(approval.schemas, approval.lasts_seconds, approval.expires_at, None, note)
        await execution.save(driver, call, f"the renewed request for {call.name}", new=False)
