"""What a fork does in place of sending: it takes the origin's outcome, calls the effect's fake, or stops.

No guard, lookup, approval or `once_per` key takes part. Should any other path come to a send in a fork, `bar` stops it.
"""

import functools
from typing import Any

from waypost._errors import Unstorable
from waypost._journal import ledger, report
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._runtime import drivers
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Driver, Sealed
from waypost._runtime.effects import stored_credentials
from waypost._runtime.execution import context, forks
from waypost._runtime.execution.context import Caller
from waypost._runtime.execution.execution import Execution
from waypost._store.interface import Transaction
from waypost._store.tables import calls
from waypost._values import blobs
from waypost._values.codec import Fingerprint

_WIDTH = 400
_UNRECORDED = "Its origin has no result for an equal call."


async def bar(driver: Driver, execution: Execution, what: str) -> None:
    """Comes right before each body and hook of an effect, an undo or a transaction. In a fork it does not return."""
    if execution.fork:
        await forks.stop(driver, execution, f"run {what}", "")


async def answer(
    driver: Driver,
    caller: Caller,
    call: Call,
    fingerprint: Fingerprint,
    effect: EffectDefinition | None = None,
    live: Arguments | None = None,
) -> Call:
    """Records the outcome of a fork's new effect, or of an emit if there is no `effect`."""
    execution = caller.execution
    call = ledger.declared(
        call,
        idempotent_seconds=0,
        has_lookup=False,
        has_undo=bool(effect and effect.undo),
        sagas=[saga.id for saga in caller.sagas],
    )
    if execution.closing:
        raise Sealed
    if recorded := forks.next_equal(execution, call, fingerprint):
        call.name, call.digest = recorded.name, recorded.digest  # which differ if older code made the record
        state = State.DONE if recorded.state is State.UNDONE else recorded.state
        answered: Call | str = ledger.pretended(call, state, recorded.outcome, "record")
    else:
        answered = await _fake(driver, caller, call, effect, live or {}) if effect else _UNRECORDED
    call = ledger.held_back(call) if isinstance(answered, str) else answered
    call = await _record(driver, execution, stored_credentials.shed(effect, call, live or {}) if effect else call)
    if isinstance(answered, str):
        what = f"{'sent' if effect else 'emitted'} {report.described(call, _WIDTH)}"
        await forks.stop(driver, execution, what, answered, [call.number])
    return call


async def _fake(driver: Driver, caller: Caller, call: Call, effect: EffectDefinition, live: Arguments) -> Call | str:
    """The call with the outcome of the effect's fake, or else the reason why it has none."""
    if effect.fake is None:
        return f"{_UNRECORDED} To let the fork go on, declare @{effect.name}.fake and resume it."
    execution, codec = caller.execution, effect.home.codec
    fake = functools.partial(effect.fake, effect.restore_arguments(call.args or b"", live)[0])
    inside = context.Inside(f"the fake of {effect.name}", execution, execution.lease, caller.child)
    with execution.in_flight, context.PlaceSwitch(inside):
        outcome = await drivers.invoke(driver, fake, is_async=effect.fake.is_async, timeout=None)
    if (error := outcome.error) is None:
        if not _fits(outcome.value, annotation := effect.annotations.get("return", Any)):
            expected = annotation.__qualname__ if isinstance(annotation, type) else annotation
            found = type(outcome.value).__qualname__
            return f"Its fake returned a value of type {found}, which does not fit the effect's annotation, {expected}."
        try:
            return ledger.pretended(call, State.DONE, effect.store_result(outcome.value)[0], "fake")
        except Unstorable as unstorable:
            error = unstorable
    effect.note_secrets(live)
    if isinstance(error, effect.rejections):
        return ledger.pretended(call, State.REJECTED, codec.store_error(error), "fake")
    return f"Its fake raised {codec.describe(error)}"


def _fits(value: object, annotation: Any) -> bool:
    import pydantic

    try:  # pydantic takes no config for a model or a dataclass itself, but does for a list of them
        adapter = pydantic.TypeAdapter(list[annotation], config=pydantic.ConfigDict(arbitrary_types_allowed=True))
        adapter.validate_python([value], strict=True)
    except Exception as error:  # any other error says that the annotation cannot be checked, as for a Protocol
        return not isinstance(error, pydantic.ValidationError)
    return True


async def undo(driver: Driver, execution: Execution, call: Call) -> Call:
    """Records an undo as done. The workflow never sees its result, so it needs no fake."""
    return await _record(driver, execution, ledger.pretended(call, State.DONE, blobs.pack(None), "nowhere"))


async def _record(driver: Driver, execution: Execution, call: Call) -> Call:
    lease = execution.lease

    def insert(tx: Transaction) -> None:
        call.number, call.at = call.number or lease.next_number(), tx.now  # the store may retry this transaction
        tx.insert(calls.ROW, calls.row_of(lease.run_id, lease.place(call)))
        if call.kind is Kind.UNDO:
            target = call.ledger.undoes or 0
            calls.amend(tx, lease.run_id, target, lambda stored: ledger.undone(ledger.undoing(stored, call)))

    with execution.in_flight:
        await execution.write(driver.firm(), insert, f"the outcome of {call.name}", progress=True)
    return call


async def hold_back_unrecorded(driver: Driver, here: Caller | context.Inside, what: str, *, has_id: bool) -> None:
    """For a fork's start or message that is not in the store. Returns if the origin can be taken to have sent it too.

    That is so if the origin went on from this point, unless a replay would have found it in the store by its id.
    """
    fork = here.execution.fork
    with here.execution.lock:
        is_passed = isinstance(here, Caller) and here.execution.replay.has_passed(here.scope, here.after)
    if not is_passed or (has_id and fork and fork.is_origin_in_store):
        await forks.stop(driver, here.execution, what, "Put that in an effect, which can have a fake.")
