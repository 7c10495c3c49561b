"""Starts the threads of a framework's sync tools in the model's order.

Threads start in no fixed order, and a replay can tell identical calls apart only by the order in which they are made.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from waypost._runtime.extension import PlaceSwitch, StartingCaller


@contextlib.asynccontextmanager
async def in_start_order(turn: asyncio.Lock, caller: StartingCaller) -> AsyncIterator[None]:
    """Runs the block as `caller`, and holds `turn` until the block's thread has made a call or the block has ended."""
    loop = asyncio.get_running_loop()
    await turn.acquire()
    release = functools.cache(turn.release)  # so that it happens once

    def counted() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(release)

    caller.counted = counted
    try:
        with PlaceSwitch(caller):
            yield
    finally:
        release()
