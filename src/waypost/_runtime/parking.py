"""Waits. A wait parks its branch, and the run suspends once no call is in flight and nothing moves."""

from waypost._journal.states import Reason, Status
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import Execution, Stillness

IN_PROCESS_SECONDS = 60
_STILL_SECONDS = 0.2


async def sleep_until(driver: Driver, execution: Execution, until: float, why: str) -> None:
    environment = execution.environment
    environment.timer_set(until)
    stillness, me = Stillness(execution), object()
    execution.parked[me] = Reason.TIMER, why, until
    try:
        while (left := until - environment.now()) > 0:
            seen = execution.changed.version
            if left <= IN_PROCESS_SECONDS:
                with execution.in_flight:
                    await stillness.tick(driver, seen, at_most=left)
                continue
            if stillness.seconds >= _STILL_SECONDS and not execution.held_back.count:
                reason, why, wake_at = min(execution.parked.copy().values(), key=lambda wait: wait[2] or 0)
                await execution.halt(driver, Status.WAITING, reason, {"why": why}, wake_at=wake_at)
            await stillness.tick(driver, seen)
    finally:
        del execution.parked[me]
