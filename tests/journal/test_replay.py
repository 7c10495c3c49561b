"""The rules of a replay, with no engine and no store."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from waypost._journal.records import Call, Entry
from waypost._journal.replay import Replay, Request
from waypost._journal.states import Kind, State

STEP, EFFECT, UNDO, VALUE = Kind.STEP, Kind.EFFECT, Kind.UNDO, Kind.VALUE


def record(number, kind=STEP, name="a", digest="", scope="", after=0, twin=None, state=State.DONE, **flags):
    excused = flags.pop("excused", False)
    entry = Entry("key", **flags) if kind in (EFFECT, UNDO) else None
    return Call(number, kind, name, digest, scope, after, twin, state, 0.0, excused=excused, entry=entry)


def ask(kind=STEP, name="a", digest="", scope="", after=0, twin=None):
    return Request(kind, name, digest, scope, after, twin)


def claims(replay, requests):
    return [(call := replay.claim(request)) and call.number for request in requests]


def numbers(calls):
    return [call.number for call in calls]


def identity(call):
    return call.scope, call.kind, call.name, call.digest


CLAIMS = {
    "equal calls go in order, and once": ([record(1), record(2)], [ask()] * 3, [1, 2, None]),
    "position does not matter": ([record(1), record(2, name="b")], [ask(name="b"), ask()], [2, 1]),
    "each part of the identity does": (
        [record(1)],
        [ask(EFFECT), ask(name="b"), ask(digest="x"), ask(scope="9/")],
        [None] * 4,
    ),
    "twins go by their count": ([record(1, twin=1), record(2, twin=0)], [ask(twin=0), ask(twin=1)], [2, 1]),
    "a branch's call is kept for it": (
        [record(1, name="b"), record(2, after=1, twin=0)],
        [ask(), ask(twin=0), ask(after=1, twin=0)],
        [None, None, 2],
    ),
    "unless its predecessor was set aside": ([record(2, after=1, twin=0)], [ask()], [2]),
    "an excused value is kept for its place": (
        [record(1, name="b"), record(2, VALUE, after=1, excused=True), record(3, VALUE, after=2)],
        [ask(VALUE), ask(VALUE), ask(VALUE, after=1)],
        [3, None, 2],
    ),
    "a withdrawn request is gone": ([record(1, EFFECT, state=State.NOT_SENT, withdrawn=True)], [ask(EFFECT)], [None]),
}


@pytest.mark.parametrize(("recorded", "requests", "expected"), CLAIMS.values(), ids=CLAIMS)
def test_which_record_a_request_gets(recorded, requests, expected):
    assert claims(Replay(recorded), requests) == expected


@pytest.mark.parametrize(
    ("call", "new", "holds_back"),
    [
        (record(1, EFFECT), ask(EFFECT, "b", scope="9/"), True),
        (record(1, EFFECT, state=State.IN_DOUBT), ask(Kind.EMIT, "b"), True),
        (record(1, EFFECT), ask(STEP, "b"), False),
        (record(1, EFFECT, state=State.REJECTED), ask(EFFECT, "b"), False),
        (record(1, EFFECT, excused=True), ask(EFFECT, digest="x"), False),
        (record(1, UNDO, excused=True), ask(EFFECT, "b"), True),
        (record(1, EFFECT, excused=True, bars_namesakes=True), ask(EFFECT, digest="x", scope="9/"), True),
        (record(1, EFFECT, excused=True, bars_namesakes=True), ask(EFFECT, "b"), False),
        (record(1), ask(digest="x"), False),
        (record(1), replace(ask(digest="x"), writes=True), True),
        (record(1, Kind.TIMER), ask(Kind.TIMER, digest="x"), True),
        (record(1), ask(digest="x", scope="9/"), False),
        (record(1), ask(name="b"), False),
        (record(1, excused=True), ask(digest="x"), False),
        (record(1, twin=0), ask(twin=1), True),
    ],
)
def test_what_holds_a_new_call_back_until_it_is_claimed(call, new, holds_back):
    replay = Replay([call])
    assert numbers(replay.obstacles(new)) == [1] * holds_back
    replay.claim_number(1)
    assert not replay.obstacles(new)
    assert replay.cleared() or not holds_back


def test_a_claim_that_nobody_waits_for_is_no_news():
    replay = Replay([record(1), record(2, name="b"), record(3, name="b")])
    assert replay.obstacles(replace(ask(name="b", digest="x"), writes=True))
    assert [replay.claim_number(number) and replay.cleared() for number in (1, 2, 3)] == [False, False, True]
    assert not replay.cleared()


def test_loosening_gives_a_branchs_call_to_whoever_asks():
    replay = Replay([record(1, twin=0)])
    assert (replay.claim(ask()), replay.loosen(), replay.loosen()) == (None, True, False)
    assert claims(replay, [ask()]) == [1]


def test_a_scope_is_claimed_with_those_in_it_and_can_be_put_back():
    replay = Replay([record(n, scope=scope) for n, scope in enumerate(["", "1/", "1/2/", "11/"], 1)])
    claimed = replay.claim_scope("1/")
    assert (numbers(claimed), list(replay.unclaimed), replay.inside("1/")) == ([2, 3], [1, 4], [])
    replay.put_back(claimed)
    assert numbers(replay.inside("1/")) == [2, 3]


def test_forgetting_a_scope_drops_its_counts_and_no_others():
    replay, scopes = Replay([]), ["", "1/", "1/p1/", "1/p1/4/", "1/p11/"]
    assert [replay.count(ask(scope=scope)) for scope in scopes] == [0] * 5
    replay.forget("1/p1/")
    assert [replay.count(ask(scope=scope)) for scope in scopes] == [1, 1, 0, 0, 1]


def test_effects_after_an_escaped_error_are_excused_but_undos_are_not():
    replay = Replay([record(1, EFFECT), record(3, EFFECT), record(4, UNDO)])
    replay.excuse_after(2)
    assert numbers(replay.owed_effects()) == [1, 4]


def test_the_members_of_a_saga_and_their_undos():
    members = [record(1, EFFECT, sagas=["0.0"]), record(2, EFFECT, sagas=["0.0", "1.0"])]
    replay = Replay([*members, record(3, UNDO, undoes=2), record(4)])
    assert (numbers(replay.members_of("0.0")), numbers(replay.undos_of(2)), replay.undos_of(1)) == ([1, 2], [3], [])
    replay.claim_number(2)
    assert (numbers(replay.members_of("0.0")), replay.members_of("1.0")) == ([1], [])


@st.composite
def replays(draw, twins=(None, None, 0, 1)):
    """Records, and requests of which most are equal to one of them."""
    identities = st.tuples(
        st.sampled_from([STEP, EFFECT, VALUE]), st.sampled_from("ab"), st.just(""), st.sampled_from(["", "1/"])
    )
    common = st.sampled_from(draw(st.lists(identities, min_size=1, max_size=3)))
    places = st.tuples(st.integers(0, 4), st.sampled_from(twins))
    states = st.sampled_from([State.DONE, State.IN_DOUBT, State.REJECTED])
    recorded = [
        record(number, *draw(common), *draw(places), draw(states), excused=draw(st.booleans()))
        for number in sorted(draw(st.sets(st.integers(1, 12))))
    ]
    return recorded, [ask(*draw(common | identities), *draw(places)) for _ in range(draw(st.integers(0, 15)))]


@given(replays(), st.integers(0, 15))
def test_a_record_is_claimed_at_most_once_and_only_by_its_equal(drawn, loosen_at):
    recorded, requests = drawn
    replay, claimed = Replay(recorded), []
    for at, request in enumerate(requests):
        if at == loosen_at:
            replay.loosen()
        if call := replay.claim(request):
            assert identity(call) == identity(request)
            claimed.append(call.number)
    assert sorted([*claimed, *replay.unclaimed]) == numbers(recorded)


@given(replays())
def test_no_new_effect_has_a_clear_way_while_one_that_stands_is_unclaimed(drawn):
    recorded, requests = drawn
    replay, new = Replay(recorded), ask(EFFECT, "new", scope="7/")
    for request in requests:
        replay.claim(request)
        owed = [call.number for call in replay.unclaimed.values() if call.stands and not call.excused]
        assert numbers(replay.obstacles(new)) == numbers(replay.owed_effects()) == owed
        assert replay.owes_before(6) == any(number < 6 for number in owed)


@given(replays(twins=[None]))
def test_the_line_and_the_index_agree(drawn):
    recorded, requests = drawn
    in_line, indexed = Replay(recorded), Replay(recorded)
    indexed.is_concurrent = True
    assert claims(in_line, requests) == claims(indexed, requests)


@given(replays())
def test_the_index_knows_what_a_scan_of_the_unclaimed_calls_would(drawn):
    recorded, requests = drawn
    replay = Replay(recorded)
    replay.is_concurrent = True
    for request in requests:
        later = [call for call in replay.unclaimed.values() if call.after == request.after]
        assert replay.is_followed(request.after) == bool(later)
        passed = any(call.scope == request.scope and not call.excused for call in later)
        assert replay.has_passed(request.scope, request.after) == passed
        replay.claim(request)
