"""Catches a guard that calls `unchanged` and forgets to await it, which would else let every effect through."""

import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import Any

_unfinished: ContextVar[list[Coroutine[Any, Any, Any]] | None] = ContextVar("waypost.checks", default=None)


class _Watched(functools.partial[Any]):
    """A partial, so that it still counts as an `async def`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check = self.func(*args, **kwargs)
        if (checks := _unfinished.get()) is not None:
            checks.append(check)
        return check


def watched(function: Callable[..., Any]) -> Any:
    return functools.update_wrapper(_Watched(function), function)


@contextlib.contextmanager
def watching() -> Iterator[list[Coroutine[Any, Any, Any]]]:
    """Afterwards the list has the checks that were called in the block and have not ended."""
    checks: list[Coroutine[Any, Any, Any]] = []
    token = _unfinished.set(checks)
    try:
        yield checks
    finally:
        with contextlib.suppress(ValueError):  # a coroutine that is dropped with its loop ends in another context
            _unfinished.reset(token)
        checks[:] = [check for check in checks if getattr(check, "cr_frame", None)]
