"""A value that is small in memory and huge as JSON is refused before it is written out."""

import contextlib
import enum
import tracemalloc
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pydantic
import pytest

import waypost
from waypost._values import blobs, encoding
from waypost._values.codec import Codec
from waypost._values.encoding import Encoder, Purpose

LONG = "x" * 2**18
Wordy = enum.Enum("Wordy", {"ONE": LONG})
LongField = make_dataclass("LongField", [(LONG, int)])
LongName = make_dataclass(LONG, [])


@dataclass
class Box:
    inside: object


class Links(pydantic.BaseModel):
    links: list[pydantic.AnyUrl]


CLASSES = (Wordy, LongField, LongName, Box, Links)


def doubled(value, wrap):
    for _ in range(60):
        value = wrap(value)
    return value


def links(count):
    return Links.model_construct(links=[pydantic.AnyUrl(f"https://example.com/{LONG}")] * count)


HUGE = {
    "decimals": lambda: [Decimal("1" * 2**18)] * 20_000,
    "long ints": lambda: [1 << 2**20] * 20_000,
    "ints that are JSON numbers": lambda: [[10**500] * 3000] * 3000,
    "floats": lambda: [[0.1234567890123456] * 4000] * 4000,
    "fractions": lambda: [[Fraction(10**4000 + 1, 7)] * 1000] * 1000,
    "ranges": lambda: [[range(10**4000)] * 1000] * 1000,
    "paths": lambda: [Path(LONG)] * 20_000,
    "dates": lambda: [[date(2020, 1, 1)] * 4000] * 4000,
    "names of zones": lambda: [datetime(2020, 1, 1, tzinfo=timezone(timedelta(0), LONG))] * 20_000,
    "escapes": lambda: ["\0" * 2**18] * 250,
    "wide characters": lambda: ["😀" * 2**18] * 250,
    "keys": lambda: [{LONG: 1}] * 20_000,
    "one huge key": lambda: {(LONG,) * 20_000: 1},
    "enums": lambda: [Wordy.ONE] * 20_000,
    "names of fields": lambda: [LongField(1)] * 20_000,
    "names of classes": lambda: [LongName()] * 20_000,
    "a field that only Pydantic can write": lambda: links(20_000),
    "many such fields": lambda: [links(1)] * 20_000,
    "empty lists": lambda: [[[]] * 10_000] * 10_000,
    "shared tuples": lambda: doubled((), lambda inner: (inner, inner)),
    "shared objects": lambda: doubled(None, lambda inner: Box({1: inner, 2: inner})),
}


@contextmanager
def little_memory(mebibytes=100):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def app():
    app = waypost.App("test", store="memory:")
    for cls in CLASSES:
        app.register(cls)
    yield app
    app.close()


@pytest.fixture
def low_limit(monkeypatch):
    """An eighth of the real limit, which is slow to reach while every allocation is traced."""
    monkeypatch.setattr(encoding, "MAX_BYTES", blobs.MAX_BYTES // 8)
    monkeypatch.setattr(encoding, "_EXACT_BELOW", blobs.MAX_BYTES // 8 - encoding._ROUGH_BYTES)


@pytest.mark.parametrize("kind", HUGE)
def test_every_kind_of_value_is_counted(app, kind, low_limit):
    value = HUGE[kind]()
    with little_memory(25), pytest.raises(waypost.Unstorable, match="larger than the limit"):
        app._home.codec.store(value, "result")


@pytest.mark.parametrize("use", ["result", "step", "effect", "input", "emit", "message"])
def test_it_is_refused_wherever_it_goes(app, use):
    value, ran = HUGE["decimals"](), []
    uses = {
        "result": app.step(name="load")(lambda: value),
        "step": lambda: app.step(name="read")(lambda given: ran.append(1))(value),
        "effect": lambda: app.effect(name="pay")(lambda given: ran.append(1))(value),
        "emit": lambda: waypost.emit_sync("topic", value),
    }
    main = app.workflow(name="main")(lambda given=None: uses[use]())
    main.start("queued")
    with little_memory(), pytest.raises((waypost.Unstorable, waypost.RunFailed), match="larger than the limit"):
        if use == "message":
            waypost.Client(app).send("queued", "topic", value)
        main.run("r", value if use == "input" else None)
    assert not ran


def test_the_arguments_of_a_call_share_the_limit():
    with little_memory(), pytest.raises(waypost.Unstorable, match="larger than the limit"):
        Codec().store_arguments({f"part{number}": LONG for number in range(20_000)})


def with_attributes(**attributes):
    error = ValueError("refused")
    vars(error).update(attributes)
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("refused", HUGE["decimals"]()),
        lambda: ValueError([object(), *HUGE["decimals"]()]),
        lambda: ValueError(*[LONG] * 20_000),
        lambda: ValueError(KeyError(HUGE["shared tuples"]())),
        lambda: with_attributes(rows=HUGE["decimals"](), code=7),
    ],
)
def test_an_error_is_stored_without_its_huge_parts(make, low_limit):
    codec, error = Codec(), make()
    with little_memory():
        again = codec.load_error(codec.store_error(error))
        assert codec.describe(error).startswith("ValueError")
    assert type(again) is ValueError
    assert getattr(again, "code", None) == getattr(error, "code", None)


def test_a_group_that_holds_itself_many_times_over_is_cut_short():
    codec, group = Codec(), doubled(ValueError("refused"), lambda inner: ExceptionGroup("both", [inner, inner]))
    assert codec.load_error(codec.store_error(group)).subgroup(ValueError)


@pytest.mark.parametrize("purpose", [Purpose.STORE, Purpose.DIGEST])
@pytest.mark.parametrize(
    "part",
    [
        *("", "é\n", 0, -(2**17), 10**500, 1 << 3000, 0.1, float("nan"), b"a", Decimal(1), Fraction(1, 3), 1j),
        *([], {}, (), {1}, deque([1]), {1: 2}, {"a": None}, range(3), timedelta(1), Box(1), Wordy.ONE, links(1)),
    ],
    ids=lambda part: type(part).__name__,
)
def test_the_count_never_exceeds_the_size_so_nothing_within_the_limit_is_refused(app, part, purpose):
    encoder = Encoder(app._home.codec.catalog, purpose)
    for room_bytes in (blobs.MAX_BYTES, blobs.MAX_BYTES // 2):
        encoder.room_bytes = room_bytes
        size_bytes = len(blobs.serialise(encoder.whole([part] * 5, "value")))
        assert room_bytes - encoder.room_bytes <= size_bytes


def test_shared_parts_of_a_large_value_come_back_apart():
    tree, value = Codec().tree_of(["x" * 2**21, *[[1]] * 2], "state")
    assert value[1:] == [[1], [1]]
    assert tree[1] is not tree[2]


def test_a_call_that_was_not_awaited_is_named_as_such():
    async def forgotten(): ...

    with contextlib.closing(forgotten()) as call, pytest.raises(waypost.Unstorable, match="await it"):
        Codec().store([call], "result")
