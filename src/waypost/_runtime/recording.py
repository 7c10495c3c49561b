"""A call of Waypost's own on the store. It commits with its record, and replays as a step does."""

from collections.abc import Mapping
from typing import Any

from waypost._errors import Conflict
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._runtime import claims, parking
from waypost._runtime.context import Branch
from waypost._runtime.drivers import Driver
from waypost._store import calls
from waypost._store.transaction import Transaction, Work
from waypost._values import blobs


async def recorded(driver: Driver, branch: Branch, name: str, arguments: Mapping[str, Any], work: Work[Any]) -> Any:
    """The result of `work`. It may raise Conflict, before it has changed anything, and that is recorded too."""
    execution, codec = branch.execution, branch.execution.workflow.home.codec
    fingerprint = codec.fingerprint(arguments)
    request = branch.request(Kind.STEP, name, fingerprint.digest)
    if call := await claims.admit(driver, branch, request, fingerprint):
        return (await claims.replayed(driver, branch, codec, call)).unwrap()
    if execution.environment.rehearsing:
        await parking.end_of_record(driver, execution, name)

    def record(tx: Transaction) -> Call:
        try:
            state, outcome = State.DONE, codec.store(work(tx), "result")[0]
        except Conflict as conflict:
            state, outcome = State.FAILED, codec.store_error(conflict)
        call = request.call(execution.lease.next_number(), state, tx.now)
        call.compared, call.outcome = blobs.pack_compared(fingerprint.arguments), outcome
        call.position = execution.lease.next_position()
        calls.insert(tx, execution.run_id, call)
        return call

    with execution.in_flight:
        call = await execution.write(driver, record, name, progress=True)
    await claims.keep_order(driver, execution, call, replayed=False)
    return claims.hand_over(branch, call, await claims.read(driver, execution, codec, call)).unwrap()
