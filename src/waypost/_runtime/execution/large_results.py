"""Stores a large outcome apart from its call's record, and fetches it when the call is replayed."""

import functools
import logging
from dataclasses import replace

from waypost._errors import StoreError
from waypost._journal.records import Call
from waypost._journal.states import Reason, State, Status
from waypost._runtime.drivers import Driver
from waypost._runtime.execution.execution import Execution
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls, history, large_values, runs


async def spill(driver: Driver, execution: Execution, call: Call) -> Work[None] | None:
    """Replaces a large outcome with a reference to it. Returns work that must be committed with the call, if any."""
    value = call.outcome
    if value is None or len(value) < large_values.FROM_BYTES or call.state is not State.DONE:
        return None
    reference = call.outcome = large_values.reference_to(value)
    location, key, filed = None, None, False
    is_scratch = execution.fork and execution.store.address.in_memory  # a replay, whose files no prune would find
    if (directory := execution.home.blobs) and not is_scratch:
        try:
            filed = await _is_filed(driver, execution, reference)
            if not filed:
                location, key = await _file(
                    driver, execution, f"{directory}/{large_values.digest_in(reference)}", value
                )
        except StoreError as error:  # the step has been paid for, so its result must not be lost
            logging.getLogger("waypost").warning("%s The value stays in the store.", error)
    return lambda tx: large_values.put(tx, reference, value, location, filed=filed, key=key)


async def _is_filed(driver: Driver, execution: Execution, reference: bytes) -> bool:
    """Whether the value already has an intact file. The file is read, so that a lost or altered one gets replaced."""
    file = execution.read(lambda tx: large_values.file_of(tx, reference))
    return file is not None and large_values.matches(
        reference, await driver.offload(lambda: large_values.read_file(*file))
    )


async def _file(driver: Driver, execution: Execution, stem: str, value: bytes) -> tuple[str, bytes | None]:
    """Writes the value to a file, and returns its location and its encryption key.

    The name has a random suffix, so that a prune of an older copy cannot delete the file that was just written. The
    name is committed first, so that a prune can find a file which a crash has orphaned.
    """
    location = f"{stem}-{execution.environment.token()[:8]}"
    await execution.write(driver, lambda tx: large_values.add_litter(tx, location, tx.now), "the name of a file")
    encrypted = execution.store.encrypted is not None
    return location, await driver.offload(lambda: large_values.write_file(location, value, encrypted=encrypted))


async def fetch(driver: Driver, execution: Execution, call: Call) -> bytes | None:
    """The outcome itself, or None if it is damaged."""
    reference = call.outcome or b""
    if not large_values.digest_in(reference):
        return reference
    value, location = execution.read(lambda tx: large_values.get(tx, reference))
    if location:
        with execution.in_flight:
            value = await execution.offload(driver, functools.partial(large_values.read_file, location, value))
    if large_values.matches(reference, value):
        return value
    if location and value is None:  # the directory may only be unmounted, so do not treat it as damaged
        why = f"the outcome of {call.name} (call {call.number}) is missing at {location}"
        await execution.block(driver, Reason.UNDECODABLE, {"why": why, "calls": [call.number]})
    return None


async def outcome_of(driver: Driver, execution: Execution, call: Call) -> bytes:
    """The outcome of a step. If it is damaged, the run is rewound and queued, so that the step runs again."""
    if (value := await fetch(driver, execution, call)) is not None:
        return value

    def recover(tx: Transaction) -> None:
        recorded = calls.load(tx, execution.run_id)
        marked = [replace(other, state=State.DAMAGED) if other.number == call.number else other for other in recorded]
        history.recover(tx, execution.run_id, marked)
        runs.set_status(tx, execution.run_id, Status.QUEUED)

    logging.getLogger("waypost").warning(
        "Run %s cannot use the record of call %s, which is damaged.", execution.run_id, call.number
    )
    await execution.end(driver, recover, Status.QUEUED)
