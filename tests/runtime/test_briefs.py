import contextlib

import pytest

import waypost

from support.programs import program
from support.world import note, notes


@program
def briefed(app):
    @app.step
    async def look(order):
        raise LookupError("no such order")

    @app.effect
    async def pay(order):
        if order == "lost":
            raise ConnectionError
        return "receipt"

    @pay.undo
    async def _(): ...

    @app.workflow
    async def main():
        waypost.notes.set_goal("Refund the orders")
        waypost.notes.set_plan(["pay", "mail"])
        waypost.notes.set_plan(["mail"])
        waypost.notes.wonder("Which card?")
        waypost.notes.wonder("Which address?")
        waypost.notes.settle("Which card?")
        for n in range(30):
            await pay(f"W{n}")
        with contextlib.suppress(LookupError):
            async with waypost.saga():
                await pay("wrong")
                await look("W99")
        note("briefs", await waypost.brief())
        await pay("lost")


def test_a_brief_says_what_is_needed_to_carry_on_within_its_budget(project):
    project.write(briefed)
    for _ in range(2):
        project.blocks("in_doubt")
    first, replayed = notes("briefs")
    assert first == replayed and 'pay(order="W29") -> "receipt"' in first
    brief = project.waypost("brief", "r").out
    for part in (
        "Goal:\n- Refund the orders\n\nPlan:\n- mail\n\nOpen questions:\n- Which address?\n\nDone;",
        'Done, and undone since:\n- pay(order="wrong")',
        'so do not repeat:\n- pay(order="lost")',
        'look(order="W99"): LookupError: no such order',
    ):
        assert part in brief
    short = project.waypost("brief", "r", "--budget", "150", "--json").json["brief"]
    assert len(short) <= 450 and "pay (30 times)" in short and "Which address?" in short
    with project.client() as client, pytest.raises(waypost.UsageError, match="too small"):
        client.brief("r", budget=20)
