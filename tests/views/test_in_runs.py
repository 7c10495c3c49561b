import gc

import pytest

import waypost

from support import shop
from support.project import KILLED
from support.shop import sql
from support.world import note, notes

AGENT = """
    from support.shop import sql

    @app.step
    async def decide(seen):
        if first_time("decided"):
            $MEANWHILE
        return note("decisions", seen.value and not seen.value["disputed"])

    @app.step
    async def look(key): return await orders.read(key, max_lag=0, timeout=60)

    @app.effect
    async def refund(key): return note("bank", key)

    @refund.guard
    async def _(key): await orders.unchanged(key, timeout=float(os.environ.get("PATIENCE", 60)), $FIELDS)

    @app.workflow
    async def main():
        $MAIN
"""
READ = 'await orders.read("W1", max_lag=0, timeout=60)'
DISPUTE = 'sql("UPDATE charges SET disputed = 1", "billing")'


@pytest.fixture
def write(project):
    shop.create()

    def write_and_maintain(*main, meanwhile="pass", fields=""):
        project.write(shop.VIEWS + AGENT, MAIN="\n    ".join(main), MEANWHILE=meanwhile, FIELDS=fields)
        write_and_maintain.maintainer = waypost.Maintainer(project.load().app).__enter__()

    yield write_and_maintain
    write_and_maintain.maintainer.__exit__()


@pytest.mark.parametrize(
    "read",
    [
        READ,
        'await look("W1")',
        '(await orders.read_many(["W2", "W1"], timeout=60))[1]',
        '(await orders.find({"skus": "pot"}, timeout=60))[0]',
    ],
)
def test_a_change_in_any_source_between_decision_and_effect_stops_the_effect(project, write, read):
    write(f"if await decide({read}): await refund('W1')", meanwhile=DISPUTE)
    project.call()
    assert (notes("decisions"), notes("bank")) == ([True, False], [])
    with project.client() as client:
        assert "value['disputed'] was False and is now True" in str(client.history("r"))


@pytest.mark.parametrize(
    ("change", "decisions", "paid"),
    [("UPDATE products SET cents = 1", [True], ["W1"]), ("DELETE FROM orders", [True, None], [])],
)
def test_only_the_named_fields_count_unless_the_entity_is_gone(project, write, change, decisions, paid):
    fields = 'fields=["disputed", "customer.name"]'
    write(f"if await decide({READ}): await refund('W1')", meanwhile=f"sql({change!r})", fields=fields)
    project.call()
    assert (notes("decisions"), notes("bank")) == (decisions, paid)


def test_a_misspelt_field_or_an_entity_that_was_never_read_does_not_pass(project, write):
    write(
        READ,
        "try: await refund('W2')",
        "except waypost.Stale as stale: note('said', str(stale))",
        "await refund('W1')",
        fields='fields=["dispute"]',
    )
    with pytest.raises(waypost.RunFailed, match="fields= names dispute"):
        project.call()
    assert (notes("said"), notes("bank")) == (
        ["the run has not read orders['W2'], so there is nothing to compare with"],
        [],
    )


def test_a_replay_sees_what_was_read_and_the_guard_what_is_true(project, write):
    stale = "except waypost.Stale: return seen.value['disputed']"
    write(f"seen = {READ}", "die_once()", "try: await refund('W1')", stale)
    project.run(exits=KILLED)
    sql("UPDATE charges SET disputed = 1", "billing")
    assert (project.run().json, project.states(), notes("bank")) == (
        False,
        [("orders.read", "done"), ("refund", "not_sent")],
        [],
    )


def test_a_guard_that_cannot_know_sends_nothing_and_the_run_can_be_tried_again(project, write, monkeypatch):
    write(READ, "await waypost.receive('on')", "await refund('W1')")
    project.waits()
    write.maintainer.__exit__()
    project.waypost("send", "r", "on", "1")
    monkeypatch.setenv("PATIENCE", "0.1")
    with pytest.raises(waypost.RunFailed, match="Lagging"):
        project.call()
    monkeypatch.delenv("PATIENCE")
    with waypost.Maintainer(project.load().app):
        assert (notes("bank"), project.call(), notes("bank")) == ([], None, ["W1"])


def test_a_verdict_in_the_workflows_own_code_replays(project, write):
    check = (
        "try: await orders.unchanged('W1', timeout=60)",
        "except waypost.Stale as stale: note('said', stale.differences)",
    )
    lag = (
        "try: await orders.read('W1', max_lag=0, timeout=0)",
        "except waypost.Lagging as lag: note('said', lag.sources)",
    )
    write(f"await decide({READ})", *check, *lag, "await waypost.receive('on')", meanwhile=DISPUTE)
    project.waits()
    sql("UPDATE charges SET disputed = 0", "billing")
    note("said", "again")
    project.waits()
    verdicts = [["value['disputed'] was False and is now True"], ["billing", "shop"]]
    assert notes("said") == [*verdicts, "again", *verdicts]


def test_a_find_that_happens_to_meet_the_entity_does_not_replace_what_was_read(project, write):
    met = 'await orders.find({"status": "paid"}, max_lag=0, timeout=60)'
    write(f"wanted = await decide({READ})", met, "if wanted: await refund('W1')", meanwhile=DISPUTE)
    project.call()
    assert (notes("decisions"), notes("bank")) == ([True, False], [])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("await orders.unchanged(key", "getattr(orders, 'unchanged')(key", "did not await `unchanged`"),
        ("fields=None", "fields=iter(['disputed'])", "fields= is a list"),
    ],
)
def test_a_guard_that_would_check_nothing_lets_nothing_through(project, write, old, new, cause):
    write(READ, "await refund('W1')", fields="fields=None")
    project.edit(old.replace("fields=None", "fields=None"), new)
    with pytest.raises(waypost.RunFailed, match=cause):
        project.call()
    gc.collect()
    assert notes("bank") == []
