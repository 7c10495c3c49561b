"""Notices when a view's function reads something that its fingerprint does not cover, such as a file.

Two processes with equal fingerprints do the same with the same rows, up to the first such read. So if the maintainer
has computed every entity and seen none, a run can trust the maintainer's index. Files, connections and subprocesses
raise audit events, also inside libraries. Environment variables raise none, so `clocks.Watch` reports those.
"""

import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any

from waypost._views.model.fingerprints import OwnCode

_OF_PATHS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_EVENTS = _OF_PATHS | {"socket.connect", "subprocess.Popen", "os.system"}
_HARMLESS = frozenset({"importlib", "logging", "linecache", "zoneinfo", "dateutil"})
"""Packages that read only code or time zones, or whose reads cannot reach the value."""
_READERS = frozenset({"open", "read_text", "read_bytes", "environ", "getenv"})
_CACHE = type(functools.cache(len))

_noting: ContextVar[Callable[[str], None] | None] = ContextVar("waypost.outside_reads", default=None)


class OutsideReads:
    """What one view's code has been seen to read in this process."""

    def __init__(self, function: Callable[..., Any], more: Any) -> None:
        code = OwnCode(function)
        caches = [value.__wrapped__ for value, _ in code.reached(more) if isinstance(value, _CACHE)]
        self.variables = code.variables
        """The environment variables that the fingerprint covers. None if the code does not mention the environment."""
        # A cache may have been filled before anyone watched.
        self.first = next((f"what {each.__name__}() has cached" for each in caches if _may_read(each, code)), None)
        """A description of the first read that the fingerprint does not cover."""

    def note(self, what: str) -> None:
        self.first = self.first or what

    def note_variable(self, name: str) -> None:
        if name not in (self.variables or ()):
            self.note(f"the environment variable {name}")

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        _add_hook()
        token = _noting.set(self.note)
        try:
            yield
        finally:
            _noting.reset(token)


def _may_read(function: Callable[..., Any], code: OwnCode) -> bool:
    return code.has(function.__module__, getattr(sys.modules.get(function.__module__), "__file__", None)) and any(
        isinstance(value, CodeType) and not _READERS.isdisjoint(value.co_names)
        for value, _ in OwnCode(function).reached(())
    )


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so only a process that maintains an index gets one."""
    sys.addaudithook(_see)


def _see(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (note := _noting.get()) is None:
        return
    if event == "open" and (arguments[2] & os.O_WRONLY or re.search("(site|dist)-packages", str(arguments[0]))):
        return  # the version of a library stands for its files
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    if _HARMLESS.isdisjoint(name.partition(".")[0] for name in callers):
        note(f"the file {arguments[0]}" if event in _OF_PATHS else f"through {event}")
