"""Which run a worker takes next: queues, limits, priorities and `serial_by`."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost

from support.programs import awaited, program
from support.project import KILLED, ended, finish, move_clock
from support.workers import drain, spawn_worker, start, statuses, workforce
from support.world import die_once, first_time, nap, note, notes, until, until_sync


@program
def three_queues(BEFORE_PLAIN=None):
    app = waypost.App("test", patience=1, queues={"narrow": 3, "wide": None})

    @app.step
    async def work(n):
        note("log", [n, 1, os.getpid()])
        await until("go")
        await nap(0.01)
        note("log", [n, -1, os.getpid()])

    @app.workflow(queue="narrow")
    async def main(n):
        await work(n)

    @app.workflow(priority=5)
    async def urgent(n):
        await work(n)

    @app.workflow
    async def plain(n):
        BEFORE_PLAIN()
        await work(n)


def begun():
    return [n for n, change, _ in notes("log") if change == 1]


def test_a_limit_holds_across_workers_and_keeps_no_other_queue_back(async_project):
    agent = async_project.load(three_queues)
    start(agent.main, *(f"n{n}" for n in range(20)))
    workers = [spawn_worker(async_project, "--concurrency", "2") for _ in range(2)]
    until_sync(lambda: len(begun()) == 3)
    start(agent.plain, "other")
    until_sync(lambda: "other" in begun())
    assert sorted(each["running"] for each in workforce(async_project).workers) == [2, 2]
    note("go")
    until_sync(lambda: set(statuses(async_project).values()) == {"completed"})
    for worker in workers:
        worker.terminate()
        ended(worker)
    assert max(itertools.accumulate(change for n, change, _ in notes("log") if n != "other")) == 3
    assert len(begun()) == len(set(begun())) == 21


def test_runs_go_by_priority_and_then_by_age(async_project):
    agent = async_project.load(three_queues)
    note("go")
    start(agent.urgent.options(priority=-1), "last")
    start(agent.plain, "z")
    start(agent.main, "y")
    start(agent.urgent, "second")
    start(agent.plain.options(priority=9).options(queue="wide"), "first")
    drain(agent, concurrency=1)
    assert begun() == ["first", "second", "z", "y", "last"]


def test_a_worker_serves_only_its_queues_and_the_rest_are_reported(sync_project):
    agent = sync_project.load(three_queues)
    note("go")
    start(agent.main, "a", "b")
    start(agent.main.options(queue="wide"), "moved")
    start(agent.plain, "plain")
    worker = spawn_worker(sync_project, "--queue", "wide", "--queue", "default")
    until_sync(lambda: list(statuses(sync_project).values()).count("completed") == 2)
    until_sync(lambda: workforce(sync_project).workers)
    found = sync_project.waypost("workers", "--json").json
    assert [each["queues"] for each in found["workers"]] == [["default", "wide"]]
    assert [(each["workflow"], each["queue"], each["runs"]) for each in found["unserved"]] == [("main", "narrow", 2)]
    assert "No live worker can serve" in sync_project.waypost("workers").out
    worker.kill()
    worker.wait()
    assert (workforce(sync_project).workers, sorted(begun())) == ([], ["moved", "plain"])


def test_the_runs_of_a_killed_worker_are_taken_over_at_once_though_they_fill_their_queue(sync_project):
    sync_project.environment["WAYPOST_LEASE"] = "600"
    start(sync_project.load(three_queues).main, "a", "b", "c", "d")
    first = spawn_worker(sync_project)
    until_sync(lambda: len(begun()) == 3)
    spawn_worker(sync_project)
    until_sync(lambda: len(workforce(sync_project).workers) == 2)
    first.kill()
    first.wait()
    until_sync(lambda: len(begun()) == 6)
    note("go")
    until_sync(lambda: set(statuses(sync_project).values()) == {"completed"})
    assert sorted(begun()) == list("aabbccd")


def test_the_run_of_a_frozen_worker_is_taken_over_when_its_lease_ends(async_project):
    async_project.environment["WAYPOST_LEASE"] = "600"
    agent = async_project.load(three_queues)
    start(agent.main, "r")
    worker = spawn_worker(async_project)
    until_sync(lambda: begun() and workforce(async_project).workers)
    worker.send_signal(signal.SIGSTOP)
    note("go")
    drain(agent)
    assert statuses(async_project) == {"r": "running"}
    move_clock(agent.app, 601)
    drain(agent)
    assert (statuses(async_project), begun()) == ({"r": "completed"}, ["r", "r"])


def test_a_worker_wakes_a_timer_when_it_is_due(async_project):
    agent = async_project.load(three_queues, BEFORE_PLAIN=lambda: awaited(waypost.sleep(3600)))
    note("go")
    start(agent.plain, "r")
    for seconds, status in [(0, "timer"), (3500, "timer"), (3601, "completed")]:
        move_clock(agent.app, seconds)
        drain(agent)
        assert statuses(async_project) == {"r": status}
    assert begun() == ["r"]


@program
def serial(app, PATIENCE=1, WORK=None):
    app = waypost.App("test", patience=PATIENCE)

    @app.step
    async def work(n):
        note("log", n)
        WORK()
        if notes(f"kill-{n}"):
            die_once(n)
        if notes(f"fail-{n}") and first_time(n):
            raise ValueError
        if notes(f"slow-{n}"):
            await until("go")

    @app.effect
    async def pay(n): ...

    @pay.undo
    async def _(n):
        note("log", f"undo {n}")

    @app.workflow(serial_by="{n[0]}")
    async def main(n):
        await work(n)
        if notes(f"wait-{n}"):
            async with waypost.saga():
                await pay(n)
                await waypost.receive("on")
        return n

    @app.workflow(serial_by=lambda n: n[0], on="topic", priority=9, queue="apart")
    async def other(n):
        await work(n)

    @app.workflow
    async def emits(n):
        for each in ("a2", "a3"):
            await waypost.emit("topic", each)


def test_runs_with_one_key_go_in_order_across_workflows_and_waits(project):
    agent = project.load(serial)
    note("wait-a1")
    start(agent.main, "a1")
    finish(agent.emits.run("e", 0))
    start(agent.main, "a4", "b1")
    start(agent.other, "a5")
    drain(agent)
    assert sorted(notes("log")) == ["a1", "b1"]
    with project.client() as client:
        assert "a1" in str(client.explain("a4"))
        client.send("a1", "on")
    drain(agent)
    assert notes("log")[2:] == ["a2", "a3", "a4", "a5"]


def test_runs_that_start_while_others_end_keep_their_order_on_two_workers(async_project):
    async def linger(n):
        await nap(0.002)
        note("log", n)

    agent = async_project.load(serial, WORK=linger)
    agent.app._home.engine()
    for _ in range(2):
        spawn_worker(async_project)
    until_sync(lambda: len(workforce(async_project).workers) == 2)
    ids = {key: [f"{key}{n}" for n in range(15)] for key in "abc"}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda line: start(agent.main, *line), ids.values()))
    until_sync(lambda: len(notes("log")) == 90)
    for key, line in ids.items():
        assert [n for n in notes("log") if n[0] == key] == [n for n in line for _ in range(2)]


def test_a_crashed_run_keeps_its_turn(sync_project):
    agent = sync_project.load(serial)
    note("kill-a1")
    start(agent.main, "a1", "a2")
    sync_project.waypost("worker", "agent.py", exits=KILLED)
    drain(agent)
    assert notes("log") == ["a1", "a1", "a2"]


def test_a_crashed_run_that_was_paused_and_resumed_waits_for_no_lease(sync_project):
    agent = sync_project.load(serial)
    note("kill-a1")
    sync_project.run("a1", n="a1", exits=KILLED)
    with sync_project.client() as client:
        client.pause("a1")
        client.resume("a1")
    drain(agent)
    assert statuses(sync_project) == {"a1": "completed"}


def test_a_cancel_passes_the_turn_on_only_from_the_front_and_after_its_undos(async_project):
    agent = async_project.load(serial)
    note("wait-a1")
    start(agent.main, "a1", "a2", "a3", "b1", "b2")
    with async_project.client() as client:
        client.cancel("a2")
        client.cancel("b1")
        drain(agent)
        assert sorted(notes("log")) == ["a1", "b2"]
        client.cancel("a1")
    drain(agent)
    assert notes("log")[2:] == ["undo a1", "a3"]


@pytest.mark.parametrize("how", ["retry", "rewind"])
def test_a_run_that_ended_and_goes_on_again_starts_from_the_back(async_project, how):
    agent = async_project.load(serial, PATIENCE=0.1)
    note("fail-a1"), note("wait-a2")
    start(agent.main, "a1", "a2", "a3")
    drain(agent)
    assert statuses(async_project) == {"a1": "failed", "a2": "message", "a3": "queued"}
    with async_project.client() as client:
        if how == "rewind":
            client.rewind("a1", "work")
        with pytest.raises(waypost.RunWaiting, match="behind run a2"):
            finish(agent.main.run("a1"))
        drain(agent)
        client.send("a2", "on")
    drain(agent)
    assert (notes("log"), statuses(async_project)["a1"]) == (["a1", "a2", "a3", "a1"], "completed")


def test_run_waits_for_as_long_as_the_run_ahead_is_driven(project):
    agent = project.load(serial, PATIENCE=0.1)
    note("slow-a1")
    ahead = project.begin("a1", n="a1")
    until_sync("log")
    with ThreadPoolExecutor() as pool:
        behind = pool.submit(lambda: finish(agent.main.run("a2", "a2")))
        time.sleep(0.4)  # longer than its patience
        seen = notes("log")
        note("go")
        assert (seen, behind.result()) == (["a1"], "a2")
    ended(ahead)


def test_run_behind_a_run_that_nobody_drives_exits_as_waiting_and_stays_queued(sync_project):
    agent = sync_project.load(serial)
    start(agent.main, "a1")
    assert "behind run a1" in sync_project.run("a2", n="a2", exits=3).err
    drain(agent)
    assert notes("log") == ["a1", "a2"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda app, main: waypost.App("x", queues=["a"]), "mapping"),
        (lambda app, main: waypost.App("x", queues={"a": 0}), "limit of the queue a"),
        (lambda app, main: waypost.App("x", queues={"a b": 1}), "name of a queue"),
        (lambda app, main: app.workflow(lambda: 0, name="w", priority=1.5), "priority="),
        (lambda app, main: app.workflow(lambda n: 0, name="w", serial_by="n"), "one key for every call"),
        (lambda app, main: app.workflow(lambda n: 0, name="w", serial_by="{m}"), "serial_by="),
        (lambda app, main: app.workflow(lambda n: 0, name="w", serial_by=lambda n: None).start("r", 1), "None"),
        (lambda app, main: main.options(queue="typo"), "No worker would serve"),
        (lambda app, main: main.options(priority="high"), "priority="),
        (lambda app, main: waypost.Worker(), "one or more"),
        (lambda app, main: waypost.Worker(app, queues="wide"), "list"),
        (lambda app, main: waypost.Worker(app, concurrency=0), "concurrency="),
        (lambda app, main: waypost.Worker(app, grace=-1), "grace="),
    ],
)
def test_a_bad_option_is_refused(sync_project, mistake, message):
    agent = sync_project.load(three_queues)
    with pytest.raises(waypost.UsageError, match=message):
        mistake(agent.app, agent.main)


def test_the_worker_command_names_the_queues_when_given_another(sync_project):
    sync_project.write(three_queues)
    assert "default, narrow, wide" in sync_project.waypost("worker", "agent.py", "--queue", "typo", exits=2).err
