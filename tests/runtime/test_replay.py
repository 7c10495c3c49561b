import asyncio
import os
import time

import pytest

import waypost

from support.programs import awaited, program
from support.project import KILLED, finish
from support.world import die_once, first_time, nap, note, notes, together, until


@program
def tools(app, NOTES_READS=True):
    @app.step
    async def read(what=None):
        if NOTES_READS:
            note("reads", str(what))
        return os.urandom(4).hex()

    @app.step
    async def other():
        note("others")

    @app.effect
    async def pay(cents, to="ann"):
        return note("bank", cents)

    @app.effect
    async def mail(text):
        note("mail", text)

    def interrupt():
        if first_time("interrupted"):
            raise SystemExit


def interrupted(project, workflow, **blanks):
    """Runs a workflow as far as its `interrupt()`."""
    project.write(tools, workflow, **blanks)
    with pytest.raises(SystemExit):
        project.call()


def test_recorded_calls_do_not_run_again_and_equal_calls_keep_their_order(project):
    @program
    def repeating(app, pay, read):
        @app.workflow
        async def main():
            seen = note("seen", [await read("a"), await read("a"), await pay(1), await pay(1), await read(what="a")])
            die_once()
            return seen

    project.write(tools, repeating)
    project.run(exits=KILLED)
    assert project.run().json == project.call() == notes("seen")[0]
    assert (len(set(notes("seen")[0])), notes("reads"), notes("bank")) == (4, ["a"] * 3, [1, 1])


def test_calls_are_known_by_name_and_arguments_and_not_by_position_or_spelling(project):
    @program
    def spelled(app, interrupt, other, pay, read):
        @app.workflow
        async def main():
            await other()
            await read({"a": 1, "b": {2, 3}})
            await pay(1, "bo")
            interrupt()

    interrupted(
        project,
        spelled,
    )

    @program
    def respelled(app, pay, read, interrupt):
        @app.workflow
        async def main():
            await pay(to="bo", cents=1)
            await read(what={"b": {3, 2}, "a": 1})
            interrupt()

    project.edit(respelled)
    project.call()
    assert (len(notes("reads")), notes("bank")) == (1, [1])


def test_an_added_step_of_another_name_is_tolerated(project):
    @program
    def reading_and_paying(app, interrupt, pay, read, FIRST=None):
        @app.workflow
        async def main():
            FIRST()
            await read()
            await pay(1)
            interrupt()

    interrupted(
        project,
        reading_and_paying,
    )
    project.edit(FIRST=lambda other: awaited(other()))
    project.call()
    assert (len(notes("others")), len(notes("reads")), notes("bank")) == (1, 1, [1])


def test_an_effect_with_other_arguments_blocks_and_the_report_compares_them(project):
    @program
    def paying(app, CENTS, interrupt, pay):
        @app.workflow
        async def main():
            await pay(CENTS, to="ann")
            interrupt()

    interrupted(project, paying, CENTS=100)
    project.edit(CENTS=900)
    report = project.blocks("diverged")
    assert ["cents", "100", "900", "<-", "differs"] in [line.split() for line in report.splitlines()]
    assert [row["same"] for row in project.explain()["differences"]] == [False, True]
    project.edit(CENTS=100)
    project.call()
    assert notes("bank") == [100]


async def send_a_mail(mail):
    await mail("hi")


def end_well():
    return


def end_badly():
    raise KeyError


@pytest.mark.parametrize("instead", [send_a_mail, end_well, end_badly])
def test_nothing_new_happens_and_the_run_cannot_end_while_an_effect_is_unclaimed(project, instead):
    @program
    def paying(app, interrupt, FIRST=None):
        @app.workflow
        async def main():
            FIRST()
            interrupt()

    interrupted(project, paying, FIRST=lambda pay: awaited(pay(100)))
    project.edit(FIRST=instead)
    assert "without making call 1 (pay)" in project.blocks("diverged")
    assert notes("mail") == []


def test_a_step_with_other_arguments_runs_again(project):
    @program
    def reading_the_time(app, interrupt, read):
        @app.workflow
        async def main():
            await read(time.time())
            interrupt()

    interrupted(
        project,
        reading_the_time,
    )
    project.call()
    assert len(notes("reads")) == 2


def test_two_chains_that_finish_in_the_opposite_order_each_get_their_own_results(project):
    @program
    def two_chains(app, pay, read):
        @app.step
        async def begin(name):
            if name == "slow":
                await until("fast")

        async def chain(name):
            await begin(name)
            mine = note(name, await read())
            await pay(mine, to=name)
            return mine

        @app.workflow
        async def main():
            results = await together(lambda: chain("slow"), lambda: chain("fast"))
            die_once()
            return results

    project.write(tools, two_chains)
    project.run(exits=KILLED)
    assert project.call() == [notes("slow")[0], notes("fast")[0]]
    assert len(notes("reads")) == len(notes("bank")) == 2


def test_a_chain_that_was_cut_short_does_not_take_the_result_of_its_twin(project):
    @program
    def twins(app, read):
        @app.step
        async def begin(name): ...

        async def chain(name):
            await begin(name)
            if name == "slow" and not notes("died"):
                await until("fast")
                die_once()
            elif name == "fast" and notes("died"):
                await nap(0.3)
            return note(name, await read())

        @app.workflow
        async def main():
            return await together(lambda: chain("slow"), lambda: chain("fast"))

    project.write(tools, twins)
    project.run(exits=KILLED)
    slow, fast = project.call()
    assert fast == notes("fast")[0] != slow


def test_equal_first_calls_of_gathered_chains_go_by_the_order_of_starting(async_project):
    @program
    def rolling(app, interrupt):
        @app.step
        async def roll():
            if first_time("slow"):
                await until("fast")
                await nap(0.05)
                return "first"
            note("fast")
            return "second"

        @app.workflow
        async def main():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(roll()) for _ in range(2)]
            interrupt()
            return [task.result() for task in tasks]

    interrupted(
        async_project,
        rolling,
    )
    assert async_project.call() == ["first", "second"]


def test_outcomes_that_wait_together_are_released_in_their_recorded_order(async_project):
    @program
    def five_chains(app, interrupt, mail):
        @app.step
        async def wait(n):
            await nap(0.03 * n)

        @app.effect
        async def slow_pay(n):
            await nap(0.03 * n)

        @app.workflow
        async def main():
            order = []

            async def chain(call, n):
                await call(n)
                order.append(n)

            await asyncio.gather(chain(slow_pay, 5), chain(wait, 3), chain(slow_pay, 1), chain(wait, 4), chain(wait, 2))
            await mail(order)
            interrupt()
            return order

    interrupted(
        async_project,
        five_chains,
    )
    assert [async_project.call()] == notes("mail")


def test_a_step_added_inside_a_branch_does_not_orphan_its_effects(project):
    @program
    def two_chains(app, interrupt, pay, read, BETWEEN=None):
        async def chain(n):
            await read(n)
            BETWEEN()
            await pay(n)

        @app.workflow
        async def main():
            await together(lambda: chain(1), lambda: chain(2))
            interrupt()

    interrupted(
        project,
        two_chains,
    )
    project.edit(BETWEEN=lambda other: awaited(other()))
    project.call()
    assert sorted(notes("bank")) == [1, 2]


def test_time_and_randomness_replay(project):
    @program
    def drawing(app, pay):
        async def draw():
            return [str(waypost.now()), str(waypost.uuid()), waypost.random(), waypost.random()]

        @app.workflow
        async def main():
            drawn = [await draw(), *await together(draw)]
            await pay(drawn)
            die_once()
            return drawn

    project.write(tools, drawing)
    project.run(exits=KILLED)
    assert [project.call()] == notes("bank")
    assert len({value for drawn in notes("bank")[0] for value in drawn}) == 8


def test_time_and_randomness_are_real_outside_a_run():
    assert waypost.uuid() != waypost.uuid()
    assert 0 <= waypost.random() < 1
    assert waypost.now().utcoffset().total_seconds() == 0


def test_the_first_execution_sees_what_a_replay_would(project):
    @program
    def sharing(app):
        shared = [1]

        @app.step
        async def get():
            return shared

        @app.effect
        async def change(items):
            items.append(2)

        @app.workflow
        async def main(items):
            await change(items)
            return [await get() is shared, items]

    agent = project.load(sharing)
    assert finish(agent.main.run("r", [1])) == [False, [1]]


def test_unrecorded_arguments_never_reach_the_store_and_match_on_replaces_the_comparison(project):
    @program
    def posting(app, interrupt):
        class Shop:
            @app.effect(unrecorded=["self", "token"], match_on=lambda message: message["text"])
            async def post(self, message, token):
                note("posts", token)

        @app.workflow
        async def main():
            await Shop().post({"id": os.urandom(4).hex(), "text": "hi"}, "s3cret-token")
            interrupt()

    interrupted(
        project,
        posting,
    )
    project.call()
    assert notes("posts") == ["s3cret-token"]
    assert b"s3cret" not in project.stored_bytes()


def test_a_growing_history_costs_a_step_no_storage(sync_project):
    @program
    def growing(app, read):
        @app.workflow
        async def main():
            history = []
            for turn in range(300):
                history.append(f"{turn}" * 400)
                await read(history)

    sync_project.write(tools, growing, NOTES_READS=False)
    sync_project.call()
    assert len(repr(sync_project.dump())) < 300_000


def test_a_step_that_runs_out_of_time_records_a_timeout(project):
    @program
    def slow_step(app):
        @app.step(timeout=0.05, retries=0)
        async def slow():
            await nap(1)

        @app.workflow
        async def main():
            await slow()

    project.write(slow_step)
    with pytest.raises(waypost.RunFailed, match=r"TimeoutError: no answer within 0\.05 seconds"):
        project.call()


def test_plain_functions_work_inside_an_async_workflow(async_project):
    @program
    def charging(app, interrupt, read):
        @app.effect
        def charge(n):
            note("bank", n)

        async def chain(n):
            await read(n)
            charge(n)
            await asyncio.to_thread(charge, -n)

        @app.workflow
        async def main():
            await asyncio.gather(chain(1), chain(2))
            interrupt()

    interrupted(
        async_project,
        charging,
    )
    async_project.call()
    assert sorted(notes("bank")) == [-2, -1, 1, 2]


def test_a_replayed_error_does_not_cancel_a_branch_before_it_has_claimed_its_effect(async_project):
    @program
    def failing_beside_a_chain(app, interrupt, pay, read):
        @app.step
        async def fail():
            await until("bank")
            await nap(0.1)
            raise KeyError

        async def chain():
            await asyncio.gather(read(1), read(2))
            await nap(0.05)
            await pay(1)

        @app.workflow
        async def main():
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(chain())
                    group.create_task(fail())
            except* KeyError:
                pass
            interrupt()

    interrupted(
        async_project,
        failing_beside_a_chain,
    )
    async_project.call()
    assert notes("bank") == [1]


def test_a_step_that_wait_for_cut_off_is_cut_off_again_on_replay(async_project):
    @program
    def big_or_small(app, interrupt, pay):
        @app.step
        async def ask(model):
            await nap(9 if model == "big" and not notes("interrupted") else 0)
            return model

        @app.workflow
        async def main():
            try:
                answer = await asyncio.wait_for(ask("big"), 1.5)
            except TimeoutError:
                answer = await ask("small")
            await pay(answer)
            interrupt()

    interrupted(
        async_project,
        big_or_small,
    )
    async_project.call()
    assert notes("bank") == ["small"]


def test_a_step_that_changes_its_argument_is_warned_of(project):
    @program
    def replying(app):
        @app.step
        async def reply(history):
            history.append("reply")

        @app.workflow
        async def main():
            await reply([])

    project.write(replying)
    assert "The step reply changed one of its arguments" in project.run().err
