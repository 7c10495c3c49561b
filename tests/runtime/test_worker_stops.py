"""How a worker starts and stops, as a command and inside a program."""

import asyncio
import os
import signal
import time

import pytest

import waypost

from support.programs import program
from support.project import ended
from support.workers import drain, spawn_worker, start, statuses, workforce
from support.world import note, notes, together, until, until_sync


def hear(process, text):
    assert any(text in line.decode() for line in process.stderr)


@program
def draining(app, KIND="step"):
    @getattr(app, KIND)
    async def work(n):
        note("log", [n, os.getpid()])
        await until(f"go-{n}")

    @app.workflow
    async def main(n):
        await work(1)
        await work(2)


def stopping_worker(project, *options):
    agent = project.load(draining)
    project.environment["WAYPOST_LEASE"] = "600"
    start(agent.main, "r")
    worker = spawn_worker(project, *options)
    until_sync("log")
    worker.terminate()
    hear(worker, "Stopping")
    return agent, worker


def test_sigterm_records_the_step_in_flight_and_hands_the_run_on(project):
    agent, worker = stopping_worker(project)
    start(agent.main, "late")
    note("go-1"), note("go-2")
    ended(worker)
    assert (notes("log"), statuses(project)) == ([[1, worker.pid]], {"r": "queued", "late": "queued"})
    drain(agent, concurrency=1)
    assert [n for n, _ in notes("log")] == [1, 2, 1, 2]


@pytest.mark.parametrize("how", ["grace", "second signal"])
def test_a_step_that_outlasts_the_stop_is_left_to_the_next_worker(project, how):
    agent, worker = stopping_worker(project, "--grace", "0.1" if how == "grace" else "600")
    if how == "second signal":
        worker.send_signal(signal.SIGINT)
    ended(worker)
    note("go-1"), note("go-2")
    drain(agent)
    assert ([n for n, _ in notes("log")], statuses(project)) == ([1, 1, 2], {"r": "completed"})


def test_only_a_third_signal_abandons_an_effect(async_project):
    start(async_project.load(draining, KIND="effect").main, "r")
    worker = spawn_worker(async_project, "--grace", "0")
    until_sync("log")
    for _ in range(2):
        worker.terminate()
        time.sleep(0.2)
    assert worker.poll() is None
    worker.terminate()
    ended(worker, 130)
    assert async_project.states() == [("work", "in_doubt")]


def test_a_stop_records_the_steps_in_flight_on_every_branch(project):
    @program
    def two_branches(app, work):
        async def chain():
            await work(1)
            await work(2)

        @app.workflow
        async def main(n):
            await together(lambda: work(0), chain)

    project.write(draining)
    project.edit(two_branches)
    agent = project.load()

    async def host():
        async with waypost.Worker(agent.app) as worker:
            await asyncio.to_thread(until_sync, lambda: len(notes("log")) == 2)
            worker.stop()
            for book in ("go-1", "go-0"):
                await asyncio.sleep(0.2)
                note(book)

    start(agent.main, "r")
    asyncio.run(host())
    assert (project.states(), len(notes("log"))) == ([("work", "done")] * 2, 2)


def test_a_worker_shares_an_asyncio_program(project):
    agent = project.load(draining)
    note("go-1"), note("go-2")

    async def host():
        worker = waypost.Worker(agent.app)
        for run_id in "ab":
            async with worker:
                with pytest.raises(waypost.UsageError, match="running already"):
                    await worker.run()
                await asyncio.to_thread(start, agent.main, run_id)
                await asyncio.to_thread(until_sync, lambda: set(statuses(project).values()) == {"completed"})
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(host())
    assert (len(notes("log")), workforce(project).workers) == (4, [])


def test_a_worker_serves_a_program_with_no_event_loop(project):
    agent = project.load(draining)
    note("go-1"), note("go-2")
    worker = waypost.Worker(agent.app)
    with worker:
        with pytest.raises(waypost.UsageError, match="running already"), worker:
            pass
        start(agent.main, "a")
        until_sync(lambda: statuses(project) == {"a": "completed"})
    start(agent.main, "b")

    async def on_a_loop():
        worker.run_sync()

    with pytest.raises(waypost.UsageError, match="await worker"):
        asyncio.run(on_a_loop())
    assert statuses(project)["b"] == "queued"
    worker.run_sync(drain=True)
    assert (statuses(project)["b"], len(notes("log")), workforce(project).workers) == ("completed", 4, [])


def run_a_worker(app):
    waypost.Worker(app).run_sync()


def leave_a_worker(app):
    with waypost.Worker(app):
        until_sync("log")


@pytest.mark.parametrize(
    ("kind", "ending", "signals", "states"),
    [
        ("step", run_a_worker, 1, ["done"]),
        ("step", run_a_worker, 2, []),
        ("effect", run_a_worker, 2, ["done"]),
        ("step", leave_a_worker, 1, []),
        ("effect", leave_a_worker, 1, ["done"]),
    ],
)
def test_ctrl_c_in_a_blocking_worker_fails_no_call(async_project, kind, ending, signals, states):
    @program
    def working_until_told(app, KIND, ENDING=None):
        @getattr(app, KIND)
        async def work():
            note("log")
            await until("go")
            await asyncio.to_thread(int)  # refused once Python has begun to exit

        @app.workflow
        async def main():
            await work()
            await waypost.sleep(0)

        asyncio.run(main.start("r"))
        ENDING()

    async_project.write(working_until_told, KIND=kind, ENDING=ending)
    process = async_project.spawn("agent.py")
    until_sync("log")
    for _ in range(signals):
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
    if states:
        time.sleep(0.5)
        note("go")
    assert b"KeyboardInterrupt" in process.communicate(timeout=20)[1]
    assert [state for _, state in async_project.states() if state != "cancelled"] == states
    assert async_project.explain()["verdict"] == "safe_to_resume"


def test_a_cancel_reaches_an_acquired_run_that_waits_for_a_busy_event_loop(async_project):
    @program
    def cancelling_the_second(app):
        @app.step
        async def think():
            note("log")

        @app.workflow
        async def main(name):
            if name == "first":
                waypost.Client(app).cancel("second")
                return time.sleep(0.01)
            await think()

    agent = async_project.load(cancelling_the_second)
    start(agent.main, "first"), start(agent.main, "second")
    waypost.Worker(agent.app).run_sync(drain=True)
    assert (statuses(async_project), notes("log")) == ({"first": "completed", "second": "cancelled"}, [])


def test_cancelling_a_worker_leaves_its_run_to_the_next(async_project):
    agent = async_project.load(draining)

    async def host():
        await agent.main.start("r", 0)
        worker = waypost.Worker(agent.app)
        task = asyncio.create_task(worker.run())
        await until("log")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        note("go-1"), note("go-2")
        await worker.run(drain=True)

    asyncio.run(host())
    assert ([n for n, _ in notes("log")], statuses(async_project)) == ([1, 1, 2], {"r": "completed"})


def test_a_stop_reaches_a_worker_whose_task_has_not_begun(async_project):
    worker = waypost.Worker(async_project.load(draining).app)

    async def host():
        task = asyncio.create_task(worker.run())
        worker.stop()
        await asyncio.wait_for(task, 5)

    asyncio.run(host())
