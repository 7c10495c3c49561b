"""`waypost.emit`: starts the workflows that listen to a topic, in the commit that records it."""

from typing import Any

from waypost._errors import Unstorable
from waypost._journal import ledger
from waypost._journal.records import Call, check_topic
from waypost._journal.states import Kind, State, Status
from waypost._runtime.declarations.base import RunOptions, newest_workflows, stored_bundle
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome, Sealed
from waypost._runtime.effects import fakes, intents
from waypost._runtime.execution import claims, context
from waypost._store.interface import Transaction
from waypost._store.tables import calls, queues, restores, runs
from waypost._values import blobs


async def _emit(driver: Driver, topic: str, value: Any) -> list[str]:
    caller = context.in_workflow("waypost.emit")
    caller.check_may_act("waypost.emit")
    execution, home = caller.execution, caller.execution.home
    try:
        fingerprint = home.codec.fingerprint({"value": value}, execution.lease.salt)
        args = home.codec.store_arguments({"value": value})
        home.codec.store(value, "value")
    except Unstorable as error:
        raise Unstorable(f"What was emitted on {topic} cannot be stored: {error}") from None
    request = caller.request(Kind.EMIT, check_topic(topic), fingerprint.digest)
    if call := await claims.admit(driver, caller, request, fingerprint):
        started: list[str] = (await claims.replayed(driver.firm(), caller, home.codec, call)).value
        return started

    bundle, given = stored_bundle(home), [w for w in newest_workflows(home) if topic in w.topics]
    inputs = [{listener.signature.names[0]: value} for listener in given]
    listeners = [
        (w, w.fingerprint(each, execution.lease.salt).digest, w.store_arguments(each), w.placement(each, RunOptions()))
        for w, each in zip(given, inputs, strict=True)
    ]
    draft = ledger.draft(request.call(0, State.APPROVED, 0), home.name, None, handling=(), seen_before=0)
    draft.compared, draft.args = blobs.pack(fingerprint.arguments), args

    if execution.fork:
        call = await fakes.answer(driver, caller, draft, fingerprint)
        return list((await claims.replayed(driver.firm(), caller, home.codec, call)).value)

    def record(tx: Transaction) -> Call | None:
        """Records the emit and creates the listeners' runs.

        Their ids derive from the emit's key. So after a restore they get the same ids, and their effects the same keys.
        """
        lease = execution.lease
        if lease.interrupt or ((lost := intents.lost_attempt(tx, execution, draft)) and lost.untraceable):
            return None
        key = intents.next_key(tx, lease, ledger.series_of(draft, topic), None, take=True)
        started = [f"{listener.id_prefix}-{ledger.digest_of(key, listener.name)}" for listener in given]
        call = lease.place(ledger.emitted(draft, key, started, [saga.id for saga in caller.sagas]))
        call.number, call.at = lease.next_number(), tx.now
        calls.insert(tx, lease.run_id, call)
        for run_id, (listener, digest, stored, placement) in zip(started, listeners, strict=True):
            queues.take_ticket(tx, run := listener.new_run(run_id, digest, tx.now, placement))
            runs.create(tx, run, stored, bundle)
            restores.inherit(tx, run_id, intents.origin(tx, lease))
        return call

    await execution.stop_if_asked(driver)
    with execution.unfinished, execution.in_flight:
        if execution.closing:
            raise Sealed
        call = await execution.write(driver, record, f"the emit on {topic}", progress=True)
    if call is None and execution.lease.interrupt:
        await execution.halt(driver, Status.QUEUED)
    call = call or await intents.block_for_restore(driver, execution, f"the emit on {topic}")
    for saga in caller.sagas:
        saga.calls[call.number] = call
    await claims.keep_order(driver.firm(), execution, call, replayed=False)
    claims.hand_over(caller, call, Outcome())
    return list(call.ledger.started)


async def emit(topic: str, value: Any = None) -> list[str]:
    """Queues one run of each of the app's workflows declared with `on=topic`, exactly once. Returns their ids."""
    return await _emit(ASYNC, topic, value)


def emit_sync(topic: str, value: Any = None) -> list[str]:
    """`emit` for a plain `def`."""
    return BLOCKING.run(_emit(BLOCKING, topic, value))
