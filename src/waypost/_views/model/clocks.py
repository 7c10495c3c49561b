"""Stops a view's function from reading the clock.

A view is recomputed only when one of its rows changes, so a value that depends on the time would silently freeze.

The standard library's clocks are caught with `sys.setprofile`, because nothing else reports a call to them. They
raise no audit event, `datetime` is a C type that cannot be patched, and patching `time` would affect every thread
and miss `from time import time`. A profile function affects only the current thread. tests/views/test_clocks.py
fails if a new version of Python reports these calls differently.
"""

import dis
import os
import sys
import time
from collections.abc import Callable
from datetime import date
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, Self

from waypost._errors import UsageError
from waypost._runtime.extension import PlaceSwitch, impure_call_error
from waypost._views.model.fingerprints import OwnCode

_OF_DATES = frozenset({"now", "utcnow", "today"})
_NAMES = _OF_DATES | {"time", "time_ns", "clock_gettime", "clock_gettime_ns"}
_NOW_FOR_NONE = frozenset({"localtime", "gmtime", "ctime"})
"""These read the clock when given None, as for a null column. Arguments cannot be seen, so every call is refused."""
_ARGUMENTS_WITH_A_TIME = {"asctime": 1, "strftime": 2}
"""Functions of `time` that read the clock unless they are called with this many arguments."""
_WATCHED = _NAMES | _NOW_FOR_NONE | {*_ARGUMENTS_WITH_A_TIME}
_GET_VARIABLE, _LIST_VARIABLES = type(os.environ).__getitem__.__code__, type(os.environ).__iter__.__code__


def _name_of(function: object) -> str | None:
    """Returns a name such as `time.time()` for a standard function that can read the clock, and otherwise None."""
    if not isinstance(function, BuiltinFunctionType) or function.__name__ not in _WATCHED:
        return None
    if (owner := function.__self__) is time:
        return f"time.{function.__name__}()"
    return f"{owner.__name__}.{function.__name__}()" if isinstance(owner, type) and issubclass(owner, date) else None


def _argument_count(frame: FrameType) -> int | None:
    """Returns how many arguments the call that `frame` is making has, or None for a call such as `f(*args)`.

    A profile function is not given the arguments of a C function, but the calling instruction holds their number.
    """
    opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return count if dis.opname[opcode] == "CALL" else None


def are_named(function: Callable[..., Any], more: Any) -> bool:
    """Returns whether the code mentions a clock. Profiling is slow, so code that mentions none is not profiled."""
    return any(
        not _NAMES.isdisjoint(value.co_names) if isinstance(value, CodeType) else value is time or _name_of(value)
        for value, _ in OwnCode(function).reached(more)
    )


class Watch:
    """A block in which the user's functions may depend only on their arguments.

    Inside it there is no current run, and calls such as `waypost.now()` are refused.
    """

    def __init__(
        self, closely: Callable[..., Any] | None = None, note_variable: Callable[[str], None] | None = None
    ) -> None:
        """If `closely` is given, Python's own clocks are refused too, in the user's code around that function.

        `note_variable` is then called with the name of each environment variable that is read, or "*" for all.
        """
        self._note_variable = note_variable
        self.refusal: UsageError | None = None
        """The error for the latest refused call. It is set even if the function catches the error."""
        # Never replace a running profiler.
        self._code = OwnCode(closely) if closely and sys.getprofile() is None else None

    def __enter__(self) -> Self:
        self._outside_the_run, self._token = PlaceSwitch(None), impure_call_error.set(self._refuse)
        if self._code:
            sys.setprofile(self._see)
        return self

    def __exit__(self, *_: object) -> None:
        if self._code:
            sys.setprofile(None)
        self._outside_the_run.__exit__(None)
        impure_call_error.reset(self._token)

    def _refuse(self, what: str, *, is_now_for_none: bool = False) -> UsageError:
        self.refusal = UsageError(
            f"it calls {what}, but must depend on its rows alone, because it runs again only when one of them changes. "
            "Put what the rows say into the value, such as a deadline, and compare that in the workflow."
            + " To convert a timestamp, use datetime.fromtimestamp(), which does not take None for now."
            * is_now_for_none
        )
        return self.refusal

    def _see(self, frame: FrameType, event: str, called: Any) -> None:
        """Refuses a clock that the user's code or a library's `now()` calls, but not one that `logging` calls."""
        if event == "c_call" and called.__name__ in _WATCHED and self._code and (name := _name_of(called)):
            with_a_time = _ARGUMENTS_WITH_A_TIME.get(called.__name__)
            if with_a_time is not None and _argument_count(frame) == with_a_time:
                return
            code = frame.f_code
            if code.co_name in _OF_DATES or self._code.has(frame.f_globals.get("__name__"), code.co_filename):
                self._refuse(name, is_now_for_none=called.__name__ in _NOW_FOR_NONE)
        elif event == "call" and self._note_variable and frame.f_code in (_GET_VARIABLE, _LIST_VARIABLES):
            self._note_variable(str(frame.f_locals["key"]) if frame.f_code is _GET_VARIABLE else "*")
