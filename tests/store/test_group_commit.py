import asyncio
import contextlib
import sqlite3

from support.project import finish
from support.wal import counting_commits

STORE = ".waypost/state.db"
STEPS = """
    @app.step
    async def step(n): return n

    @app.effect
    async def effect(n): return n

    @app.workflow
    async def main(steps, effects=0):
        return sum([await step(n) for n in range(steps)] + [await effect(n) for n in range(effects)])

    async def crowd(runs):
        return await together(*[lambda n=n: main.run(f"r{n}", 20) for n in range(runs)])
"""


def warm(project):
    agent = project.load(STEPS.replace("@app.step", "app = waypost.App('test', lease=3600)\n    @app.step"))
    finish(agent.main.run("warm", 1))
    return agent


def test_a_lone_run_takes_one_commit_for_a_step_and_two_for_an_effect(project):
    agent = warm(project)
    with counting_commits(STORE) as commits:
        finish(agent.main.run("r", 50, 10))
        assert commits() == 1 + 50 + 2 * 10 + 1
        finish(agent.main.run("r", 50, 10))
        assert commits() == 72


def test_concurrent_runs_share_commits(project):
    agent = warm(project)
    with counting_commits(STORE) as commits:
        assert finish(agent.crowd(200)) == [190] * 200
        assert commits() <= 0.15 * 200 * 20


def test_a_refused_write_does_not_spoil_the_commit_that_it_shared(async_project):
    agent = warm(async_project)

    async def mixed():
        starts = [agent.main.start(run, 2) for run in ("a", "warm", "b")]
        return await asyncio.gather(*starts, return_exceptions=True)

    first, refused, last = asyncio.run(mixed())
    assert (first, last, "other input" in str(refused)) == ("a", "b", True)
    assert async_project.explain("a")["status"] == async_project.explain("b")["status"] == "queued"


def test_the_event_loop_keeps_turning_while_another_process_holds_the_store(async_project):
    agent = warm(async_project)

    async def contended(other):
        other.execute("BEGIN IMMEDIATE")
        run = asyncio.create_task(agent.main.run("r", 3))
        await asyncio.sleep(0.05)
        assert not run.done()
        other.execute("ROLLBACK")
        return await run

    with contextlib.closing(sqlite3.connect(STORE, isolation_level=None)) as other:
        assert asyncio.run(contended(other)) == 3
