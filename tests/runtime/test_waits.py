import time
from datetime import datetime

import pytest

import waypost

from support.project import KILLED, ended, finish, move_clock
from support.world import note, notes, until_sync

TOOLS = """
    import datetime, decimal, pydantic

    @dataclass
    class Reply:
        amount: decimal.Decimal

    class Review(pydantic.BaseModel):
        reply: Reply
        stars: int = pydantic.Field(le=5)

    @app.effect
    async def mail(text="hi"): note("mail", text)

    @app.step
    async def think(name, seconds=0):
        await nap(seconds)
        return note("thoughts", name)

    @app.workflow
    async def main():
"""


def write(project, *lines, more=""):
    project.write(TOOLS + "".join(f"        {line}\n" for line in lines) + more)


def test_a_short_sleep_is_waited_through(project):
    write(
        project, "start = waypost.now()", "await waypost.sleep(0.2)", "return (waypost.now() - start).total_seconds()"
    )
    assert project.call() >= 0.2


def test_a_long_sleep_holds_no_process_and_keeps_its_time(project):
    write(project, "await mail()", "await waypost.sleep(datetime.timedelta(days=2))", "await mail('later')")
    project.run(exits=3)
    first = project.explain()
    project.waits()
    assert (first["reason"], project.explain()["wake_at"]) == ("timer", first["wake_at"])
    assert datetime.fromisoformat(first["wake_at"]).timestamp() > time.time() + 86_400
    agent = project.load()
    move_clock(agent.app, 3 * 86_400)
    finish(agent.main.run("r"))
    assert notes("mail") == ["hi", "later"]


def test_early_messages_are_delivered_once_and_in_order(project):
    write(
        project,
        "got = [await waypost.receive('a'), await waypost.receive('a')]",
        "die_once()",
        "return [*got, await waypost.receive('a')]",
    )
    finish(project.load().main.start("r"))
    for arguments in (["a", "1", "--id", "x"], ["b", "9"], ["a", "1", "--id", "x"], ["a", "-2"]):
        project.waypost("send", "r", *arguments)
    project.run(exits=KILLED)
    project.run(exits=3)
    assert project.explain()["reason"] == "message"
    project.type(project.explain()["next"][0].replace("<message as JSON>", "3"))
    assert project.run().json == [1, -2, 3]
    assert "already" in project.waypost("send", "r", "a", "1", "--id", "x").err
    assert "has ended" in project.waypost("send", "r", "a", "4", exits=2).err


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ('"hello"', "not of type 'object'"),
        ('{"reply": {"amount": 1}, "stars": 6}', "maximum of 5"),
        ('{"reply": {}, "stars": 1}', "'amount'"),
    ],
)
def test_a_message_of_the_wrong_type_is_refused_and_changes_nothing(project, wrong, complaint):
    write(project, "return repr(await waypost.receive('review', Review))")
    project.waits()
    before = project.explain()
    assert complaint in project.waypost("send", "r", "review", wrong, exits=2).err
    assert project.explain() == before
    project.waypost("send", "r", "review", '{"reply": {"amount": "1.50"}, "stars": 5}')
    assert project.call() == "Review(reply=Reply(amount=Decimal('1.50')), stars=5)"


def test_an_early_message_of_the_wrong_type_is_kept_and_reported_but_not_delivered(project):
    write(project, "return (await waypost.receive('reply', Reply)).amount")
    agent = project.load()
    finish(agent.main.start("r"))
    with project.client() as client:
        client.send("r", "reply", {"amuont": 1})
        project.waits()
        assert "refused" in str(client.explain("r"))
        client.send("r", "reply", agent.Reply(7))
    assert project.call() == 7


def test_a_receive_that_timed_out_does_so_on_replay_and_a_late_message_is_kept(project):
    write(
        project,
        "try: return await waypost.receive('a', timeout=0.1)",
        "except TimeoutError: await mail()",
        "return ['late', await waypost.receive('a')]",
    )
    project.waits()
    project.waypost("send", "r", "a", "1")
    assert (project.call(), notes("mail")) == (["late", 1], ["hi"])


def test_a_message_reaches_a_run_that_is_waiting_in_its_process(project):
    write(project, "await mail()", "return await waypost.receive('a', timeout=50)")
    process = project.begin()
    until_sync("mail")
    project.waypost("send", "r", "a", "1")
    assert ended(process).json == 1


def test_a_message_that_comes_as_the_run_suspends_is_not_missed(sync_project):
    write(sync_project, "return await waypost.receive('a')")
    agent = sync_project.load()

    def send_at_the_last_moment(event, subject, key=None):
        if (event, subject) == ("before commit", "the status waiting"):
            waypost.Client(agent.app).send("r", "a", 1)

    agent.app._home.environment.point = send_at_the_last_moment
    assert agent.main.run("r") == 1


@pytest.mark.parametrize("catching", ["except BaseException: await mail()", "finally: await mail()"])
def test_workflow_code_cannot_catch_a_wait(project, catching):
    write(project, "try: await waypost.receive('a')", catching)
    project.waits()
    assert notes("mail") == []


def test_a_run_suspends_only_when_its_other_branches_have_done_what_they_can(project):
    write(
        project,
        "return await together(lambda: waypost.receive('a'), chain)",
        more="    async def chain(): await mail(await think('x', 0.4))",
    )
    project.waits()
    assert notes("mail") == ["x"]


def test_a_race_has_the_same_winner_on_replay(project):
    race = "await waypost.first(lambda: think('slow', 0 if notes('died') else 9), lambda: think('fast', 0.05))"
    project.write(
        TOOLS.replace("@app.step", "@app.step(ignore=['seconds'])") + f"        await mail({race})\n        die_once()"
    )
    project.run(exits=KILLED)
    project.run()
    assert notes("mail") == notes("thoughts") == ["fast"]


def test_a_race_of_waits_suspends_and_its_loser_takes_no_message(project):
    race = (
        "await waypost.first(lambda: waypost.receive('a'), lambda: waypost.receive('b'), lambda: waypost.sleep(3600))"
    )
    write(project, f"won = {race}", "return sorted([won, await waypost.receive('b' if won == 1 else 'a')])")
    project.waits()
    project.waypost("send", "r", "a", "1")
    project.waypost("send", "r", "b", "2")
    assert project.call() == [1, 2]


def test_a_race_takes_calls_as_they_are_and_refuses_effects(async_project):
    write(async_project, "assert await waypost.first(think('a'), think('b', 9)) == 'a'", "await waypost.first(mail())")
    with pytest.raises(waypost.RunFailed, match="races only steps and waits"):
        async_project.call()


BUSY = """
    @app.step
    async def work():
        note("working")
        await until("go")
"""


def test_a_cancel_just_as_a_step_finishes_records_it_and_starts_nothing_more(project):
    write(project, "await work()", "try: await think('next')", "finally: await mail()", more=BUSY)
    process = project.begin()
    until_sync("working")
    project.waypost("cancel", "r", "--reason", "changed my mind")
    note("go")
    ended(process, exits=1)
    assert (project.explain()["status"], project.states()) == ("cancelled", [("work", "done")])
    assert notes("thoughts") == notes("mail") == []
    assert "changed my mind" in project.waypost("history", "r").out


def test_a_paused_run_stays_so_until_it_is_resumed(project):
    write(project, "await work()", "await mail()", more=BUSY)
    process = project.begin()
    until_sync("working")
    project.waypost("pause", "r")
    note("go")
    ended(process, exits=3)
    project.waypost("send", "r", "anything", "1")
    project.waits()
    assert (project.explain()["reason"], notes("mail")) == ("paused", [])
    project.type(project.explain()["next"][0])
    project.call()
    assert notes("mail") == ["hi"]
    for verb in ("pause", "resume", "cancel"):
        project.waypost(verb, "r", exits=2)


def test_a_race_that_is_woken_late_is_won_by_the_wait_that_ended_first(project):
    contenders = "lambda: waypost.receive('a'), lambda: slept(7200), lambda: slept(3600)"
    write(
        project,
        f"return await waypost.first({contenders})",
        more="    async def slept(n): await waypost.sleep(n); return n",
    )
    project.waits()
    agent = project.load()
    move_clock(agent.app, 86_400)
    waypost.Client(agent.app).send("r", "a", "too late")
    assert finish(agent.main.run("r")) == 3600


def test_a_race_that_its_saga_stopped_has_no_winner(async_project):
    more = """
    @app.step
    async def flaky():
        await nap(0.2)
        assert notes("mended")
    """
    write(
        async_project,
        "try:",
        "    async with waypost.saga():",
        "        return await asyncio.gather(waypost.first(waypost.sleep(3600), waypost.receive('veto')), flaky())",
        "except AssertionError:",
        "    await think('log', 0.3)",
        "    raise",
        more=more,
    )
    async_project.run(exits=1)
    note("mended")
    async_project.waypost("send", "r", "veto", "1")
    assert async_project.call() == [1, None]


def test_a_receive_that_was_cut_off_does_not_take_a_later_ones_message(async_project):
    write(
        async_project,
        "try: return await asyncio.wait_for(waypost.receive('a', timeout=30), 0.2)",
        "except TimeoutError: return ['second', await waypost.receive('a')]",
    )
    async_project.waits()
    async_project.waypost("send", "r", "a", "1")
    assert async_project.call() == ["second", 1]


def test_a_time_that_cannot_be_read_is_refused_and_does_not_use_up_its_id(sync_project):
    write(sync_project, "return (await waypost.receive('when', datetime.datetime)).year")
    sync_project.waits()
    sync_project.waypost("send", "r", "when", '"tomorrow"', "--id", "x", exits=2)
    sync_project.waypost("send", "r", "when", '"2027-01-01T00:00:00"', "--id", "x")
    assert sync_project.call() == 2027


def test_a_cancel_that_comes_after_the_last_call_leaves_a_run_that_can_be_rewound(sync_project):
    write(sync_project, "await think('x')", "with waypost.Client() as client: client.cancel('r')")
    sync_project.call()
    sync_project.waypost("rewind", "r", "--before", 1)
    assert sync_project.explain()["status"] == "queued"
