"""What must hold for an agent that reads a view and has no guard. It takes the glue that `scenarios` describes."""

import pytest

import waypost

from support import refunds
from support.programs import program
from support.project import move_clock
from support.scenarios import in_turns
from support.shop import sql
from support.world import nap, note, notes, until


@program
def _tools(app, agent, change, is_clear, mail, pay, script, CATCH_ALL=False):
    def answer(results):
        return script(note("model", [*map(str, results)]))

    @app.step
    async def look(order_id: int) -> str:
        """Says whether an order may be refunded."""
        return "clear" if await is_clear(order_id) else note("looked again", "disputed")

    @app.step
    async def log(order_id: int) -> str:
        """Writes an order to the log."""
        return note("log", await is_clear(order_id)) or "logged"

    @app.workflow
    async def review(order_id: int) -> str:
        """Has a colleague look."""
        return await look(order_id)

    @app.workflow
    async def refund(order_id: int) -> int:
        """Pays, though not before another tool of this turn has read the order."""
        await linger()
        return await pay(order_id)

    @app.step
    async def linger():
        await until("looked again")
        await nap(0.1)

    @app.workflow
    async def settle(order_id: int) -> str:
        """Pays if the order is clear."""
        return str(await is_clear(order_id) and await pay(order_id))

    mail.__doc__ = change.__doc__ = "Does as its name says."
    talk = agent([look, log, review, refund, settle, change, pay, mail], catch_all=CATCH_ALL)

    return talk


@program
def _guarded_by_a_step(app, pay):
    @app.step(recheck=True)
    async def may_pay():
        return not notes("closed")

    @pay.guard
    async def _():
        await may_pay.unchanged()


LOOK, LOG, REVIEW, PAY, MAIL = ((name, {"order_id": 1}) for name in ("look", "log", "review", "pay", "mail"))
DISPUTE = "UPDATE orders SET disputed = 1 WHERE id = 1"
CHARGEBACK, LIFT = (("change", {"statement": text}) for text in (DISPUTE, "UPDATE orders SET disputed = 0"))
STALE = "It was not done. Stale: orders[1] has changed"
NEEDS_APPROVAL = {"needs_approval": True}


async def _ask_for_a_refund(talk):
    return await talk("Refund order 1.")


class Unguarded:
    glue: tuple

    @pytest.fixture
    def shop(self, async_project):
        yield (made := refunds.Shop(async_project))
        made.stop()

    @pytest.fixture
    def script(self, shop):
        """The model makes these calls, one to a turn unless they are in a list."""

        def script(*turns, main=_ask_for_a_refund, **blanks):
            turns = [turn if isinstance(turn, list) else [turn] for turn in turns]
            shop.write(main, *self.glue, in_turns(*turns), _tools, **blanks)
            return shop.project

        return script

    @pytest.mark.parametrize("mails", [0, 1])
    def test_a_chargeback_during_an_approval_is_not_paid(self, script, mails):
        project = script(LOOK, *[MAIL] * mails, PAY, PAY_OPTIONS=NEEDS_APPROVAL)
        project.approve(*project.waits())
        sql(DISPUTE)
        assert STALE in project.call()
        assert (notes("bank"), notes("mails")) == ([], [1] * mails)

    @pytest.mark.parametrize(("first", "again"), [(LOOK, LOG), (LOOK, REVIEW), (REVIEW, LOOK)])
    def test_another_tool_that_reads_again_hides_no_chargeback(self, script, first, again):
        assert STALE in script(first, MAIL, CHARGEBACK, again, PAY).call()
        assert (notes("bank"), notes("mails")) == ([], [1])

    def test_a_read_in_the_turn_of_the_payment_hides_no_chargeback(self, script):
        said = script(LOOK, CHARGEBACK, [LOOK, ("refund", {"order_id": 1})], MAIL).call()
        assert (said.count("Stale: orders[1]"), notes("bank"), notes("mails")) == (1, [], [1])

    def test_a_tool_that_reads_and_pays_replaces_its_own_premise(self, script):
        settle = ("settle", {"order_id": 1})
        assert "Stale" not in script(CHARGEBACK, settle, LIFT, settle).call()
        assert notes("bank") == [1]

    def test_what_the_workflow_read_is_checked_for_the_models_payment(self, script):
        async def main(is_clear, talk):
            assert await is_clear()
            return await talk("Refund order 1.")

        project = script(CHARGEBACK, PAY, main=main)
        assert STALE in project.call()
        assert notes("bank") == []

    def test_what_the_model_read_is_checked_for_the_workflows_payment(self, script, shop):
        async def main(talk, pay):
            await talk("Is it clear?")
            await waypost.receive("go")
            await pay(1)

        project = script(LOOK, main=main)
        project.waits()
        sql(DISPUTE)
        with project.client() as client:
            client.send("r", "go")
        shop.is_stale()
        assert notes("bank") == []

    def test_a_mail_follows_a_payment_that_changed_the_order(self, script):
        others = [[(name, {"order_id": order}) for order in (2, 3, 4)] for name in ("look", "pay", "mail")]
        assert "Stale" not in script(LOOK, PAY, MAIL, *others).call()
        assert sorted(notes("bank")) == sorted(notes("mails")) == [1, 2, 3, 4]

    def test_a_model_that_polls_until_the_dispute_is_lifted_pays(self, script):
        assert "Stale" not in script(CHARGEBACK, LOOK, MAIL, LOOK, MAIL, LIFT, LOOK, PAY).call()
        assert (notes("bank"), notes("mails")) == ([1], [1, 1])

    def test_a_model_that_is_told_apologises_and_pays_once_it_has_read_again(self, script):
        said = script(LOOK, CHARGEBACK, PAY, ("mail", {"order_id": None}), PAY, LOOK, PAY).call()
        assert said.count(STALE) == 2
        assert (notes("bank"), notes("mails")) == ([1], [None])

    def test_a_model_that_a_guard_has_told_apologises(self, shop):
        async def main(may_pay, talk):
            assert await may_pay()
            note("closed", True)
            return await talk("Refund order 1.")

        shop.write(main, _guarded_by_a_step, *self.glue, in_turns([PAY], [MAIL], [PAY]), _tools, maintain=False)
        assert shop.project.call().count("Stale: may_pay() has changed") == 2
        assert (notes("bank"), notes("mails")) == ([], [1])

    @pytest.mark.slow
    def test_a_lagging_view_suspends_the_run_and_the_model_hears_nothing(self, script, shop, monkeypatch):
        project = script(LOOK, PAY, PAY_OPTIONS=NEEDS_APPROVAL, CATCH_ALL=True)
        for _ in ("the read", "the check"):
            shop.stop()
            with monkeypatch.context() as patch, pytest.raises(waypost.RunWaiting) as waiting:
                patch.setattr("waypost._views.read.in_run.ROUND_SECONDS", 0.05)
                project.call()
            assert waiting.value.reason == "lagging"
            shop.maintain()
            if len(notes("model")) == 1:
                project.approve(*project.waits())
        move_clock((agent := project.load()).app, 3)
        waypost.Worker(agent.app).run_sync(drain=True)
        assert (notes("bank"), notes("model")) == ([1], [[], ["clear"], ["clear", "1"]])
        assert project.explain()["status"] == "completed"
