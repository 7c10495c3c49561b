import asyncio
import signal
import sys

import pytest

import waypost

from support.programs import program
from support.project import KILLED, ended, finish
from support.workers import statuses
from support.world import die, nap, note, notes, until, until_sync


@program
def paying(app, IS_POISON=lambda n: n == "poison", SECONDS=0, THEN=None):
    @app.step
    async def work(n):
        if IS_POISON():
            await nap(0.1)
            die()
        await nap(SECONDS)

    @app.effect
    async def pay(n):
        note("sending")
        await until("go")
        note("bank", n)

    @app.workflow
    async def main(n):
        await work(n)
        await pay(n)
        THEN()


def test_a_run_that_kills_its_worker_every_time_is_blocked_and_the_others_finish(project):
    main = project.load(paying, SECONDS=0.3).main
    note("go")
    for n in ("a", "poison", "b"):
        finish(main.start(n, n))
    exits = []
    while not exits or exits[-1] == KILLED:
        exits.append(project.spawn("-m", "waypost", "worker", "agent.py", "--drain").wait())
    assert exits == [KILLED] * 5 + [0]
    assert statuses(project) == {"a": "completed", "poison": "crash_loop", "b": "completed"}
    assert sorted(notes("bank")) == ["a", "b"]


def test_a_worker_wakes_a_run_for_its_message_and_its_expired_approval(project):
    @program
    def asking(app):
        @app.effect(needs_approval=True, approval_expires=0.3)
        async def asked(): ...

    async def then(asked):
        await waypost.receive("x")
        await asked()

    main = project.load(paying, asking, THEN=then).main
    note("go")
    finish(main.start("r", 1))
    worker = project.spawn("-m", "waypost", "worker", "agent.py")
    until_sync(lambda: statuses(project) == {"r": "message"})
    with project.client() as client:
        client.send("r", "x", 1)
    until_sync(lambda: statuses(project) == {"r": "failed"})
    worker.terminate()
    assert "has expired" in ended(worker).err


def test_a_worker_that_is_stopped_lets_its_effect_finish(project):
    async def then(work, pay):
        await work(2)
        await pay(2)

    finish(project.load(paying, THEN=then, SECONDS=0.3).main.start("r", 1))
    worker = project.spawn("-m", "waypost", "worker", "agent.py")
    until_sync("sending")
    worker.send_signal(signal.SIGTERM)
    note("go")
    ended(worker)
    assert (project.states()[1], project.explain()["verdict"], notes("bank")) == (
        ("pay", "done"),
        "safe_to_resume",
        [1],
    )


def test_a_suspect_run_keeps_others_out_only_until_it_makes_progress(project):
    main = project.load(paying, IS_POISON=lambda n: n == "suspect" and len(notes("tries")) < 2 and note("tries")).main
    for _ in range(2):
        project.run("suspect", n="suspect", exits=KILLED)
    finish(main.start("other", "other"))
    worker = project.spawn("-m", "waypost", "worker", "agent.py", "--drain")
    until_sync(lambda: len(notes("sending")) == 2, seconds=25)
    note("go")
    ended(worker)


def test_a_run_that_calls_exit_every_time_does_not_keep_a_worker_for_ever(sync_project):
    note("go")
    sync_project.load(paying, THEN=lambda: sys.exit(1)).main.start("r", 1)
    sync_project.waypost("worker", "agent.py", "--drain")
    assert (statuses(sync_project), notes("bank")) == ({"r": "crash_loop"}, [1])


def call_exit():
    sys.exit(2)


def raise_base_exception():
    raise BaseException


@pytest.mark.slow
@pytest.mark.parametrize("ending", [call_exit, raise_base_exception])
def test_a_step_that_tries_to_end_the_worker_is_counted_as_a_crash(async_project, ending):
    @program
    def ending_the_worker(app, ENDING):
        @app.step
        async def work(bad):
            if bad:
                ENDING()

        @app.workflow
        async def main(bad):
            await asyncio.gather(work(bad), work(False))

    agent = async_project.load(
        ending_the_worker,
        ENDING=ending,
    )
    finish(agent.main.start("bad", True)), finish(agent.main.start("good", False))
    async_project.waypost("worker", "agent.py", "--drain")
    assert statuses(async_project) == {"bad": "crash_loop", "good": "completed"}


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        ("UPDATE waypost_runs SET detail = '{' WHERE id = 'bad'", "damaged"),
        ("DELETE FROM waypost_inputs WHERE run = 'bad'", "undecodable"),
    ],
)
def test_a_damaged_run_holds_up_no_other(sync_project, harm, reason):
    note("go")
    agent = sync_project.load(paying)
    agent.main.start("bad", 1), agent.main.start("good", 2)
    agent.app._home.engine().store.write(lambda tx: tx.execute(harm))
    sync_project.waypost("worker", "agent.py", "--drain")
    assert statuses(sync_project) == {"bad": reason, "good": "completed"}
