"""Which calls count as reading the clock. This relies on how Python reports calls to a profile function."""

import datetime
import time
import time as aliased
from time import strftime as format_time

import pytest

from waypost._views.model import clocks

EPOCH = time.gmtime(0)


def refusal_of(function):
    """Calls the function often enough for Python to specialise its bytecode, before and while it is watched."""
    for _ in range(100):
        function()
    refusals = set()
    with clocks.Watch(function if clocks.are_named(function, ()) else None) as watch:
        for _ in range(100):
            watch.refusal = None
            function()
            refusals.add(watch.refusal and str(watch.refusal))
    [refusal] = refusals
    return refusal


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda: time.time(), "time.time"),
        (lambda: datetime.datetime.now(datetime.UTC), "datetime.now"),
        (lambda: time.localtime(), "time.localtime"),
        (lambda: time.gmtime(), "time.gmtime"),
        (lambda: time.ctime(), "time.ctime"),
        (lambda: time.asctime(), "time.asctime"),
        (lambda: time.strftime("%Y"), "time.strftime"),
        (lambda: time.strftime("%Y", time.gmtime()), "time.gmtime"),
        (lambda: format_time("%Y"), "time.strftime"),
        (lambda: aliased.gmtime(), "time.gmtime"),
        (lambda: time.localtime(None), "time.localtime"),
        (lambda: time.gmtime({"paid_at": None}["paid_at"]), "time.gmtime"),
        (lambda: time.ctime(None), "time.ctime"),
        (lambda: time.strftime(*["%Y"]), "time.strftime"),
        (lambda: time.clock_gettime(time.CLOCK_REALTIME), "time.clock_gettime"),
    ],
)
def test_a_call_that_reads_the_clock_is_refused(function, name):
    assert f"it calls {name}()" in refusal_of(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda: (datetime.datetime.fromtimestamp(0, datetime.UTC).timetuple(), time.asctime(EPOCH)),
        lambda: time.strftime("%Y", EPOCH),
        lambda: list(map(time.ctime, [0])),
        lambda: (time.asctime(EPOCH), datetime.date(2020, 1, 1).strftime("%Y"), datetime.date(2020, 1, 1).ctime()),
    ],
)
def test_a_call_that_is_given_a_time_is_allowed(function):
    assert refusal_of(function) is None


def test_a_view_that_only_formats_a_date_is_not_slowed_by_profiling():
    assert not clocks.are_named(lambda row: row["at"].strftime("%Y"), ())
