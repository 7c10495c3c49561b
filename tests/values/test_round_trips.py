"""A value comes back equal and of the same type, or is refused when it is written."""

import collections
import dataclasses
import enum
import json
import math
import typing
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waypost
from waypost._values import blobs, display
from waypost._values.codec import Codec


class Colour(enum.Enum):
    RED = 1
    BLUE = (2, 3)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: typing.Any
    colour: Colour = Colour.RED


class Pair(typing.NamedTuple):
    left: typing.Any
    right: typing.Any


class Ticket(pydantic.BaseModel, extra="allow"):
    class Level(enum.StrEnum):
        LOW = "low"
        HIGH = "high"

    level: Level = Level.LOW
    note: typing.Any = pydantic.Field(None, alias="Note")
    link: pydantic.HttpUrl | None = None
    _seen: int = pydantic.PrivateAttr(0)


def annotated() -> Box | list[Pair] | dict[Access, Ticket]: ...


@pytest.fixture(scope="module")
def codec():
    codec = Codec()
    codec.catalog.watch(annotated)
    return codec


def again(codec, value):
    return codec.load(codec.store(value, "value")[0])


text = st.text(st.characters() | st.sampled_from("\0$\ud83d\ude00"))
zones = st.none() | st.timezones() | st.just(UTC) | st.just(timezone(timedelta(minutes=-90), "odd"))
keys = st.one_of(
    *(text, st.integers(), st.booleans(), st.none(), st.binary(), st.uuids(), st.dates()),
    st.sampled_from([*Colour, Access.READ | Access.WRITE, Access(0)]),
)
leaves = st.one_of(
    *(keys, st.floats(), st.complex_numbers(), st.decimals(), st.fractions(), st.timedeltas()),
    *(st.datetimes(timezones=zones), st.times(timezones=zones), st.binary().map(bytearray)),
    st.sampled_from([2**64, -(10**700), 1e22, -0.0, range(1, 9, 2), Path("a/b")]),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        *(st.lists(inner), st.lists(inner).map(tuple), st.lists(inner).map(collections.deque)),
        *(st.dictionaries(keys | st.tuples(keys), inner), st.dictionaries(text, inner).map(collections.OrderedDict)),
        *(st.sets(keys, max_size=1), st.builds(Box, inner), st.builds(Pair, inner, inner)),
        st.builds(Ticket, Note=inner, level=st.sampled_from(Ticket.Level), more=inner),
    ),
    max_leaves=12,
)


@given(values)
def test_a_value_comes_back_with_the_same_types_and_order(codec, value):
    assert repr(again(codec, value)) == repr(value)


@given(st.sets(keys) | st.frozensets(st.frozensets(keys)))
def test_sets_come_back(codec, value):
    assert (again(codec, value), type(again(codec, value))) == (value, type(value))


@given(values)
def test_a_value_and_its_stored_copy_have_one_digest(codec, value):
    assert codec.fingerprint({"a": value}) == codec.fingerprint({"a": again(codec, value)})


@given(st.lists(st.tuples(keys, leaves), unique_by=lambda pair: pair[0]))
def test_a_digest_does_not_depend_on_the_order_of_a_mapping(codec, pairs):
    assert codec.fingerprint({"a": dict(pairs)}).digest == codec.fingerprint({"a": dict(pairs[::-1])}).digest


@given(values)
def test_any_stored_value_can_be_shown_as_valid_json_and_as_a_short_line(codec, value):
    tree = blobs.unpack(codec.store(value, "value")[0])
    assert json.dumps(display.plain(tree), allow_nan=False)
    assert len(display.preview(tree)) <= 60


def test_values_that_merely_look_alike_have_different_digests(codec):
    alike = [1, 1.0, True, "1", b"1", Decimal(1), [1], (1,), {1}, {"$": "tuple", "v": [1]}, Access.READ, Box(1), None]
    assert len({codec.fingerprint({"a": value}).digest for value in alike}) == len(alike)


def test_a_model_keeps_its_inner_enum_its_url_and_what_was_set(codec):
    ticket = Ticket(level="high", link="https://example.com/a", other=(1,))
    ticket._seen = 4
    back = again(codec, ticket)
    assert back == ticket
    assert back.level is Ticket.Level.HIGH
    assert (back.model_fields_set, back._seen, type(back.link)) == ({"level", "link", "other"}, 4, pydantic.HttpUrl)


def test_constructors_and_validators_do_not_run_a_second_time():
    @dataclasses.dataclass
    class Price:
        cents: int

        def __post_init__(self):
            self.cents *= 100
            self.label = f"{self.cents}c"

    class Doubled(pydantic.BaseModel):
        n: typing.Annotated[int, pydantic.AfterValidator(lambda n: n * 2)]

    def make() -> "tuple[Price, Doubled]":
        return Price(5), Doubled(n=1)

    codec = Codec()
    codec.catalog.watch(make)
    price, doubled = again(codec, make())
    assert (price.cents, price.label, doubled.n) == (500, "500c", 2)


def test_a_subclass_of_an_annotated_class_keeps_its_type(codec):
    @dataclasses.dataclass(frozen=True)
    class Crate(Box):
        weight: int = 0

    assert again(codec, Crate(1, weight=9)) == Crate(1, weight=9)


def test_dicts_of_the_collections_module_keep_their_behaviour(codec):
    groups, counts = again(codec, [collections.defaultdict(list, a=[1]), collections.Counter("aab")])
    assert (groups["new"], groups["a"], counts.most_common(1)) == ([], [1], [("a", 2)])


def test_an_integer_too_long_for_decimal_text_comes_back(codec):
    assert again(codec, 7**20_000) == 7**20_000
    assert math.isnan(again(codec, math.nan))


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {1: v}, lambda v: (v,), Box])
def test_nesting_is_limited_to_200(codec, wrap):
    deepest = 199 if wrap is Box else 200  # a Box holds an enum, which is one level more
    blob = codec.store(nested(deepest, wrap), "value")[0]
    assert codec.store(codec.load(blob), "value")[0] == blob
    assert display.plain(blobs.unpack(blob))
    with pytest.raises(waypost.Unstorable, match="deeper than the limit of 200"):
        codec.store(nested(201, wrap), "value")


class Shifting(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(0)


@dataclasses.dataclass
class Stranger: ...


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"a": [0, Box(object())]}, r"value\['a'\]\[1\]\.content is of type object"),
        ([Stranger()], r"value\[0\] is of type Stranger.*app\.register\(Stranger\)"),
        (type("Text", (str,), {})("a"), "is of type Text"),
        (datetime(2026, 1, 1, tzinfo=Shifting()), "its time zone is a Shifting"),
        (collections.defaultdict(lambda: 1), "factory"),
        (nested(100, lambda v: ["x" * 10_000, v, v]), "larger than the limit of 64 MiB"),
        ("é" * 2**25 + "a", "larger than the limit of 64 MiB"),
    ],
    ids=range(7),
)
def test_what_would_not_come_back_is_refused_with_its_path_and_type(codec, value, complaint):
    with pytest.raises(waypost.Unstorable, match=complaint):
        codec.store(value, "value")


def test_a_list_that_contains_itself_is_refused(codec):
    loop = []
    loop.append(loop)
    with pytest.raises(waypost.Unstorable, match="contains itself"):
        codec.store(loop, "value")


@given(st.binary(max_size=30), st.sampled_from([b"", b"j1:", b"z1:", b'j1:{"$":"object","v":']))
def test_damaged_bytes_are_undecodable(codec, noise, start):
    with pytest.raises(waypost.Undecodable):
        codec.load(start + b"\xff" + noise)


def test_a_dataclass_that_is_also_a_list_is_refused():
    codec, cls = Codec(), dataclasses.dataclass(type("Items", (list,), {}))
    codec.catalog.admit(cls)
    with pytest.raises(waypost.Unstorable, match="extends a built-in type"):
        codec.store(cls(), "value")
