"""Knows whether the running code is a fork's, where no run is at hand to ask, so that it can be kept from acting."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from waypost._errors import UsageError

current_fork: ContextVar[str | None] = ContextVar("waypost.fork", default=None)
_drivers: list[threading.Thread] = []
"""For each fork that this process is driving now, the thread that drives it."""


@contextlib.contextmanager
def hands_off(fork_id: str | None) -> Iterator[None]:
    """While a fork's code runs, refuses every operation that has an audit entry, such as an approval or a cancel."""
    token = current_fork.set(fork_id)
    if driver := fork_id and threading.current_thread():
        _drivers.append(driver)
    try:
        yield
    except GeneratorExit:  # a dropped coroutine is closed from another context, where the token is not valid
        raise
    except BaseException:
        current_fork.reset(token)
        raise
    else:
        current_fork.reset(token)
    finally:
        if driver:
            _drivers.remove(driver)


def refuse_possible_stray(effect: str) -> None:
    """For a standalone effect outside any run. Python cannot say whom a thread works for, so it may be a fork's."""
    if _drivers and threading.current_thread() not in (threading.main_thread(), *_drivers):
        raise UsageError(
            f"A fork sends nothing, and this process is driving one, for which this thread may be working. So {effect} "
            "was not sent. Call it again once the fork has stopped, or drive forks with `waypost fork`."
        )


_only_forks: list[None] = []
"""An item for each open `only_forks` block."""


@contextlib.contextmanager
def only_forks() -> Iterator[None]:
    """For a process that drives nothing but forks. Code outside any run is then a fork's, in a thread of its own."""
    _only_forks.append(None)
    try:
        yield
    finally:
        _only_forks.pop()


def refuse_stray(action: str) -> None:
    """Raises if a thread that has lost its fork's context is about to act on the real store."""
    if _only_forks and not current_fork.get():
        raise UsageError(
            f"A fork sends nothing, so a thread that it started cannot {action}. Thread pools lose the run: use "
            "asyncio.to_thread, or pool.submit(contextvars.copy_context().run, function, ...)."
        )
