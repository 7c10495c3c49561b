import re
from dataclasses import dataclass
from pathlib import Path

import pytest

import waypost

from support.programs import awaited, program
from support.project import finish
from support.world import note, notes


@dataclass
class Order:
    cents: int


@dataclass
class Purchase:
    cents: int


@program
def ordering(
    PROMPT="be kind",
    VERSION="1",
    ORDER=Order,
    BEFORE_DECIDING=None,
    PAY=lambda pay, order: awaited(pay(order.cents)),
    LABEL=lambda: "first",
):
    app = waypost.App("test", bundle={"prompt": PROMPT}, patience=1)

    @app.step
    async def get() -> ORDER:
        note("ran")
        return ORDER(500)

    @app.step
    async def decide(order: ORDER):
        return note("ran", waypost.bundle()["prompt"])

    @app.effect
    async def pay(cents):
        note("ran", cents)

    @app.workflow(version=VERSION)
    async def main():
        order = await get()
        BEFORE_DECIDING()
        await decide(order)
        PAY()
        await waypost.receive("go")
        return [LABEL(), waypost.bundle()["prompt"], await decide(ORDER(1))]


@program
def second_version(app):
    @app.workflow(version="2")
    async def main():
        return "second"


@pytest.fixture
def waiting(project):
    project.write(ordering)
    project.waits()
    return project


def send_go(project):
    with project.client() as client:
        client.send("r", "go", 1)


def go(project):
    send_go(project)
    return project.call()


def add_a_comment():
    """Changes the text of the workflow, and nothing else."""
    source, count = re.subn(r"(?m)receive.*$", r"\g<0>  # A comment.", Path("agent.py").read_text())
    assert count == 1
    Path("agent.py").write_text(source)


def test_a_run_resumes_on_the_prompt_it_started_with(waiting):
    waiting.edit(PROMPT="be firm")
    add_a_comment()
    assert go(waiting) == ["first", "be kind", "be kind"]
    with pytest.raises(waypost.RunWaiting):
        finish(waiting.load().main.options(bundle={"prompt": "be brief"}).run("special"))
    waiting.waits("new")
    assert notes("ran")[-5::3] == ["be brief", "be firm"]


def test_versions_run_side_by_side_and_a_missing_one_blocks(waiting):
    waiting.edit(VERSION="3")
    assert "version '1'" in waiting.blocks("version_missing")
    waiting.write(ordering, second_version)
    assert (waiting.call(run="new"), go(waiting)[0]) == ("second", "first")


def test_a_worker_leaves_a_run_of_another_version_to_others(waiting):
    send_go(waiting)
    waiting.edit(VERSION="3")
    waiting.waypost("worker", "agent.py", "--drain")
    assert waiting.explain()["status"] == "queued"


def return_early():
    return


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "verdict", "why"),
    [
        (None, "ok", ""),
        ({"PAY": lambda pay, order: awaited(pay(order.cents + 1))}, "diverged", "<- differs"),
        ({"PAY": return_early}, "diverged", "without making call 3"),
        ({"ORDER": Purchase}, "undecodable", "Order"),
        ({"VERSION": "2"}, "version_missing", "'1'"),
        ({"LABEL": lambda order: order.euros}, "failed", "AttributeError"),
        ({"BEFORE_DECIDING": lambda get: awaited(get())}, "unverified", "the step get"),
    ],
)
def test_check_says_what_new_code_would_do_and_runs_and_writes_nothing(waiting, change, verdict, why):
    send_go(waiting)
    waiting.edit(**change) if change else add_a_comment()
    before = waiting.dump(), notes("ran")
    [finding] = waiting.waypost("check", "agent.py", "--json", exits=0 if verdict == "ok" else 1).json
    assert (finding["run"], finding["verdict"]) == ("r", verdict)
    assert why in finding["why"]
    assert (waiting.dump(), notes("ran")) == before


def test_upgrade_moves_a_run_that_replays_and_records_it(waiting):
    waiting.write(ordering, second_version)
    before = waiting.dump()
    assert "diverged" in waiting.waypost("upgrade", "agent.py", "r", exits=2).err
    assert waiting.dump() == before
    waiting.write(ordering, VERSION="2", PROMPT="be firm", LABEL=lambda: "second")
    waiting.waypost("upgrade", "agent.py", "r", "--by", "ann", "--reason", "too soft")
    assert go(waiting) == ["second", "be firm", "be firm"]
    [event] = waiting.waypost("history", "r", "--json").json["events"]
    assert (event["by"], event["reason"]) == ("ann", "too soft (version 1 to 2; bundle changes: prompt)")


@program
def new_field():
    @dataclass
    class Order:
        cents: int
        currency: str = "EUR"


@program
def new_name(app):
    app.register(Purchase, formerly="Order")


@program
def other_field(app):
    @dataclass
    class Order:
        euros: int

    app.register(Order, migrate=lambda old: {"euros": old["cents"] // 100})


@program
def other_type(app):
    @dataclass
    class Order:
        cents: str

    app.register(Order, version=2, migrate=lambda old, _: {"cents": str(old["cents"])})


@pytest.mark.parametrize(
    ("change", "blanks"),
    [
        (new_field, {}),
        (new_name, {"ORDER": Purchase}),
        (other_field, {"PAY": lambda pay, order: awaited(pay(order.euros * 100))}),
        (other_type, {"PAY": lambda pay, order: awaited(pay(int(order.cents + "")))}),
    ],
)
def test_a_migrated_object_still_matches_the_calls_that_it_was_passed_to(waiting, change, blanks):
    waiting.edit(change, **blanks)
    assert go(waiting)[0] == "first"
    assert notes("ran") == [True, "be kind", 500, "be kind"]


def test_a_worker_finishes_the_cancel_of_a_run_whose_version_is_gone(sync_project):
    @program
    def booking(app, VERSION):
        @app.effect
        def book(): ...

        @book.undo
        def _():
            note("undone")

        @app.workflow(version=VERSION)
        def main():
            with waypost.saga():
                book()
                waypost.receive("x")

    sync_project.write(booking, VERSION="1")
    sync_project.waits()
    sync_project.edit(VERSION="2")
    with sync_project.client() as client:
        client.cancel("r")
    sync_project.waypost("worker", "agent.py", "--drain")
    assert (sync_project.explain()["status"], notes("undone")) == ("cancelled", [True])
