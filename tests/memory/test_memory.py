import asyncio
import enum
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import waypost

from support.project import move_clock

ALICE, BOB = ("users", "alice"), ("users", "bob")


def keys(hits):
    return [hit.key for hit in hits]


def test_a_new_value_supersedes_the_old_and_the_history_shows_both(facts):
    assert [facts.put_sync(ALICE, "plan", f"plan is {plan}") for plan in ("basic", "pro")] == [1, 2]
    assert (facts.get_sync(ALICE, "plan"), facts.get_sync(BOB, "plan", "none")) == ("plan is pro", "none")
    assert [hit.value for hit in facts.search_sync(ALICE, "plan basic")] == ["plan is pro"]
    assert facts.search_sync(ALICE, "basic") == []
    history = [(fact.value, fact.version, fact.state, fact.run) for fact in facts.history_sync(ALICE, "plan")]
    assert history == [("plan is basic", 1, "superseded", None), ("plan is pro", 2, "current", None)]


def test_every_method_can_be_awaited(facts):
    async def use():
        await facts.put(ALICE, "plan", "pro")
        found = [await facts.latest(ALICE, "plan"), *await facts.history(ALICE, "plan"), *await facts.search(ALICE)]
        return await facts.get(ALICE, "plan"), keys(found), (await facts.forget(ALICE)).count

    assert asyncio.run(use()) == ("pro", ["plan"] * 3, 1)


def test_agents_that_race_with_an_expected_version_lose_no_update(app):
    def add_five(_):
        own = waypost.App("test")
        facts, added = own.memory("facts"), 0
        while added < 5:
            seen = facts.latest_sync(ALICE, "count")
            try:
                facts.put_sync(ALICE, "count", seen.value + 1 if seen else 1, expected=seen.version if seen else 0)
                added += 1
            except waypost.Conflict:
                pass
        own.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_five, range(4)))
    assert [fact.value for fact in app.memory("facts").history_sync(ALICE, "count")] == list(range(1, 21))
    with pytest.raises(waypost.Conflict, match="is at version 20, and version 3 was expected"):
        app.memory("facts").put_sync(ALICE, "count", 0, expected=3)


class Tier(enum.Enum):
    GOLD = "gold"


@dataclass
class Customer:
    tier: Tier
    notes: list
    since: date


def test_any_storable_value_comes_back_and_its_strings_are_searched(app, facts):
    app.register(Customer)
    value = Customer(Tier.GOLD, [{1: ("likes kayaks", Decimal("2.50"))}, b"bytes", 2**70], date(2020, 1, 2))
    facts.put_sync(ALICE, "who", value)
    assert [hit.value for hit in facts.search_sync(ALICE, "kayak")] == [value]
    assert [keys(facts.search_sync(ALICE, word)) for word in ("gold", "notes", "tuple")] == [["who"], [], []]
    assert keys(facts.search_sync(ALICE, where={"tier": Tier.GOLD, "since": date(2020, 1, 2)})) == ["who"]
    with pytest.raises(waypost.Undecodable, match="class Customer"):
        (other := waypost.App("test")).memory("facts").get_sync(ALICE, "who")
    other.close()


@pytest.mark.parametrize("odd", ["a\0b", "\ud800", "50%_", "\\u0041", "'; DROP TABLE x; --", "a/b"])
def test_odd_text_is_kept_as_a_name_a_scope_a_key_and_a_value(app, odd):
    facts = app.memory(odd)
    facts.put_sync((odd,), odd, f"{odd} marker")
    [hit] = facts.search_sync((odd,), f"{odd} marker")
    assert (hit.scope, hit.key, hit.value) == ((odd,), odd, f"{odd} marker")
    assert waypost.Client(app).memories() == [{"app": "test", "memory": odd, "scope": [odd], "count": 1}]


def test_scopes_memories_and_apps_share_nothing(app, facts):
    scopes = [("a",), ("a", "b"), ("ab",), ("a.b",), ("A",), ("a", "b", "c")]
    for scope in scopes:
        facts.put_sync(scope, "k", f"word {scopes.index(scope)}")
    assert [[hit.value for hit in facts.search_sync(s, "word")] for s in scopes] == [[f"word {n}"] for n in range(6)]
    other = waypost.App("other")
    assert (app.memory("more").get_sync(("a",), "k"), other.memory("facts").get_sync(("a",), "k")) == (None, None)
    other.close()


def test_what_has_expired_is_not_recalled_and_a_prune_removes_it(app):
    facts = app.memory("facts", ttl=100)
    facts.put_sync(ALICE, "lasting", "a tea among other things", ttl=1000)
    for n in range(150):
        facts.put_sync(ALICE, f"brief {n}", "tea")
    move_clock(app, 200)
    assert (facts.get_sync(ALICE, "brief 0"), facts.history_sync(ALICE, "brief 0")) == (None, [])
    assert keys(facts.search_sync(ALICE, "tea")) == keys(facts.search_sync(ALICE)) == ["lasting"]
    facts.put_sync(ALICE, "brief 1", "coffee", expected=0)
    (client := waypost.Client(app)).prune(waypost.Retention())
    assert [fact.key for fact in client.export_memory("facts")] == ["lasting", "brief 1"]
    move_clock(app, 2000)
    client.prune(waypost.Retention())
    tables = ("shelves", "memories", "postings", "words", "vectors")
    left = client._store.read(lambda tx: [tx.execute(f"SELECT * FROM waypost_{t}").fetchall() for t in tables])
    assert left == [[]] * 5


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda facts: facts.forget_sync(()), "scope is empty"),
        (lambda facts: facts.forget_sync(("users", "")), "Each part of a scope"),
        (lambda facts: facts.forget_sync(ALICE, ""), "A key is"),
        (lambda facts: facts.put_sync("alice", "k", 1), "tuple of strings"),
        (lambda facts: facts.put_sync(("users", 7), "k", 1), "Each part of a scope"),
        (lambda facts: facts.put_sync(ALICE, "k", {"a": open}), r"value\['a'\] is of type"),
        (lambda facts: facts.put_sync(ALICE, "k", "x" * 2**20), "at most 1 MiB"),
        (lambda facts: facts.put_sync(ALICE, "k", 1, expected=-1), "expected="),
        (lambda facts: facts.search_sync(ALICE, ["words"]), "A query is text"),
        (lambda facts: facts.search_sync(ALICE, "a", limit=0), "limit="),
        (lambda facts: facts.search_sync(ALICE, "a", where={"n": {"$gt": 1}}), "one plain value"),
        (lambda facts: facts.search_sync(ALICE, "a", where=len), "where= is a mapping"),
        (lambda facts: facts.index_sync(), "with embed="),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_nothing_is_lost(mistake, cause):
    facts = waypost.App("test", store="memory:").memory("facts")
    facts.put_sync(ALICE, "k", "kept")
    with pytest.raises(waypost.WaypostError, match=cause):
        mistake(facts)
    assert [fact.value for fact in facts.history_sync(ALICE, "k")] == ["kept"]
