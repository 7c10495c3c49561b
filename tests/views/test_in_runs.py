import contextlib
import gc
import os

import pytest

import waypost

from support import refunds, shop
from support.programs import NO_OPTIONS, awaited, program
from support.project import KILLED
from support.shop import sql
from support.world import die_once, first_time, note, notes

FRESH = {"max_lag": 0, "timeout": 60}


@program
def refunding(app, orders, MAIN, MEANWHILE=None):
    @app.step
    async def decide(seen):
        if first_time("decided"):
            MEANWHILE()
        return note("decisions", seen.value and not seen.value["disputed"])

    @app.step
    async def look(key):
        return await orders.read(key, **FRESH)

    @app.effect
    async def refund(key):
        return note("bank", key)

    @app.workflow
    async def main():
        MAIN()


@program
def checks_the_order(refund, orders, GUARD_OPTIONS=NO_OPTIONS):
    @refund.guard
    async def _(key):
        await orders.unchanged(key, timeout=float(os.environ.get("PATIENCE", 60)), **GUARD_OPTIONS)


async def decide_and_refund(decide, refund, READ=lambda orders: awaited(orders.read("W1", **FRESH))):
    if await decide(READ()):
        await refund("W1")


def dispute():
    sql("UPDATE charges SET disputed = 1", "billing")


@pytest.fixture
def write(project):
    shop.create()

    def write_and_maintain(main, guard=checks_the_order, **blanks):
        project.write(shop.sources, shop.orders_view, refunding, guard, MAIN=main, **blanks)
        write_and_maintain.maintainer = waypost.Maintainer(project.load().app).__enter__()

    yield write_and_maintain
    write_and_maintain.maintainer.__exit__()


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda orders: awaited(orders.read("W1", **FRESH)), id="read"),
        pytest.param(lambda look: awaited(look("W1")), id="step"),
        pytest.param(lambda orders: awaited(orders.read_many(["W2", "W1"], timeout=60))[1], id="read_many"),
        pytest.param(lambda orders: awaited(orders.find({"skus": "pot"}, timeout=60))[0], id="find"),
    ],
)
def test_a_change_in_any_source_between_decision_and_effect_stops_the_effect(project, write, read):
    write(decide_and_refund, READ=read, MEANWHILE=dispute)
    project.call()
    assert (notes("decisions"), notes("bank")) == ([True, False], [])
    with project.client() as client:
        assert "value['disputed'] was False and is now True" in str(client.history("r"))


@pytest.mark.parametrize(
    ("change", "decisions", "paid"),
    [("UPDATE products SET cents = 1", [True], ["W1"]), ("DELETE FROM orders", [True, None], [])],
)
def test_only_the_named_fields_count_unless_the_entity_is_gone(project, write, change, decisions, paid):
    write(decide_and_refund, MEANWHILE=lambda: sql(change), GUARD_OPTIONS={"fields": ["disputed", "customer.name"]})
    project.call()
    assert (notes("decisions"), notes("bank")) == (decisions, paid)


def test_a_misspelt_field_or_an_entity_that_was_never_read_does_not_pass(project, write):
    async def main(orders, refund):
        await orders.read("W1", **FRESH)
        try:
            await refund("W2")
        except waypost.Stale as stale:
            note("said", str(stale))
        await refund("W1")

    write(main, GUARD_OPTIONS={"fields": ["dispute"]})
    with pytest.raises(waypost.RunFailed, match="fields= names dispute"):
        project.call()
    assert (notes("said"), notes("bank")) == (
        ["the run has not read orders['W2'], so there is nothing to compare with"],
        [],
    )


def test_a_replay_sees_what_was_read_and_the_guard_what_is_true(project, write):
    async def main(orders, refund):
        seen = await orders.read("W1", **FRESH)
        die_once()
        try:
            await refund("W1")
        except waypost.Stale:
            return seen.value["disputed"]

    write(main)
    project.run(exits=KILLED)
    dispute()
    assert (project.call(), project.states(), notes("bank")) == (
        False,
        [("orders.read", "done"), ("refund", "not_sent")],
        [],
    )


def test_a_guard_that_cannot_know_sends_nothing_and_the_run_can_be_tried_again(project, write, monkeypatch):
    async def main(orders, refund):
        await orders.read("W1", **FRESH)
        await waypost.receive("on")
        await refund("W1")

    write(main)
    project.waits()
    write.maintainer.__exit__()
    with project.client() as client:
        client.send("r", "on", 1)
    monkeypatch.setenv("PATIENCE", "0.1")
    with pytest.raises(waypost.RunFailed, match="Lagging"):
        project.call()
    monkeypatch.delenv("PATIENCE")
    with waypost.Maintainer(project.load().app):
        assert (notes("bank"), project.call(), notes("bank")) == ([], None, ["W1"])


def test_a_verdict_in_the_workflows_own_code_replays(project, write):
    async def main(orders, decide):
        await decide(await orders.read("W1", **FRESH))
        try:
            await orders.unchanged("W1", timeout=60)
        except waypost.Stale as stale:
            note("said", stale.differences)
        try:
            await orders.read("W1", max_lag=0, timeout=0)
        except waypost.Lagging as lag:
            note("said", lag.sources)
        await waypost.receive("on")

    write(main, MEANWHILE=dispute)
    project.waits()
    sql("UPDATE charges SET disputed = 0", "billing")
    note("said", "again")
    project.waits()
    verdicts = [["value['disputed'] was False and is now True"], ["billing", "shop"]]
    assert notes("said") == [*verdicts, "again", *verdicts]


def test_a_find_that_happens_to_meet_the_entity_does_not_replace_what_was_read(project, write):
    async def main(orders, decide, refund):
        wanted = await decide(await orders.read("W1", **FRESH))
        await orders.find({"status": "paid"}, **FRESH)
        if wanted:
            await refund("W1")

    write(main, MEANWHILE=dispute)
    project.call()
    assert (notes("decisions"), notes("bank")) == ([True, False], [])


@program
def forgets_to_await(refund, orders):
    @refund.guard
    async def _(key):
        check = orders.unchanged  # Under another name, so that the sync variant has the mistake too.
        check(key, timeout=60)


@program
def names_the_fields_in_an_iterator(refund, orders):
    @refund.guard
    async def _(key):
        await orders.unchanged(key, timeout=60, fields=iter(["disputed"]))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("guard", "cause"),
    [(forgets_to_await, "did not await `unchanged`"), (names_the_fields_in_an_iterator, "fields= is a list")],
)
def test_a_guard_that_would_check_nothing_lets_nothing_through(project, write, guard, cause):
    async def main(orders, refund):
        await orders.read("W1", **FRESH)
        await refund("W1")

    write(main, guard)
    with pytest.raises(waypost.RunFailed, match=cause):
        project.call()
    gc.collect()
    assert notes("bank") == []


def test_no_report_shows_a_read_in_its_stored_form(sync_project):
    async def read_and_pay(is_clear, pay):
        await is_clear()
        await pay(1)

    with contextlib.ExitStack() as stack:
        stack.callback((made := refunds.Shop(sync_project)).stop)
        made.write(read_and_pay)
        sync_project.call()
    with sync_project.client() as client:
        assert 'orders.read(key=1) -> {"id": 1, "disputed": 0,' in client.explain("r").to_text()
        assert client.brief("r") == "Run r (main) is completed.\n\nDone; do not repeat:\n- pay(order_id=1) -> 1"
