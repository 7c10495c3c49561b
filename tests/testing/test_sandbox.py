import asyncio
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import pytest

import waypost
from waypost.testing import Sandbox

DAY = 86400


@pytest.fixture
def box():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def app():
    return waypost.App("shop", store="real.db", bundle={"tone": "kind"})


def days_since(box, start):
    return round((box.now() - start) / timedelta(days=1), 2)


def test_the_real_store_is_untouched_and_everything_is_put_back(app, monkeypatch):
    monkeypatch.setenv("WAYPOST_STORE", "other.db")
    step = app.step(lambda: "real", name="step")
    flow = app.workflow(lambda: step(), name="flow")
    flow.run("before")
    early, by_path = waypost.Client(app), waypost.Client("real.db")
    for _ in range(2):
        with Sandbox() as box:
            box.replace(step, returns="fake")
            assert early.list() == []
            assert flow.run("inside") == "fake"
            for client in (early, by_path, waypost.Client("real.db")):
                assert [run.run for run in client.list()] == ["inside"]
            late = waypost.App("late", blobs="blobs")
            large = late.step(lambda: os.urandom(2**21), name="large")
            assert len(large()) == 2**21
            assert len(waypost.Client().list()) == 1
            box.advance_sync(DAY)
    assert flow.run("after") == "real"
    assert [run.run for run in by_path.list()] == ["after", "before"]
    assert os.environ["WAYPOST_STORE"] == "other.db"
    assert not Path("other.db").exists() and not Path("blobs").exists()
    with pytest.raises(waypost.UsageError, match="outside any run"):
        step()
    by_path.close()
    app.close()


def test_timers_retries_and_timeouts_are_skipped(box, app):
    @app.step(retries=3)
    def flaky():
        if waypost.current_try().number < 3:
            raise ConnectionError
        return waypost.now()

    @app.workflow
    def flow():
        waypost.sleep_sync(30 * DAY)
        with pytest.raises(TimeoutError):
            waypost.receive_sync("reply", timeout=DAY)
        waypost.sleep_sync(50)
        return flaky()

    start = box.now()
    assert (flow.run("r") - start).days == 31


def test_concurrent_waits_overlap_and_a_slow_step_beats_a_timer(box, app):
    @app.step
    async def slow():
        await asyncio.sleep(0.15)
        return "step"

    @app.workflow
    async def child(days):
        await waypost.sleep(days * DAY)
        return await waypost.receive("go", int)

    @app.workflow
    async def flow():
        async def timer():
            await waypost.sleep(10)
            order.append("timer")

        async def work():
            order.append(await slow())

        order = []
        await asyncio.gather(timer(), work())
        return order, await asyncio.gather(child(2), child(1))

    box.send("go", 1)
    box.send("go", 2)
    start = box.now()
    assert asyncio.run(flow.run("r")) == (["step", "timer"], [2, 1])
    assert days_since(box, start) == 2


def test_a_late_message_comes_after_the_reminders(box, app):
    remind = app.effect(lambda: 1 / 0, name="remind")

    @app.workflow
    def flow():
        while True:
            try:
                return waypost.receive_sync("reply", timeout=DAY)
            except TimeoutError:
                remind()

    reminders = box.replace(remind)
    box.send("reply", "yes", after=2.5 * DAY)
    assert (flow.run("r"), len(reminders)) == ("yes", 2)


def test_approvals_are_given_corrected_and_denied_and_a_saga_is_undone(box, app):
    @app.effect(needs_approval=True)
    def pay(cents: int):
        raise AssertionError

    @pay.undo
    def refund(cents):
        raise AssertionError

    @app.workflow
    def flow():
        try:
            with waypost.saga():
                pay(5)
                pay(900)
        except waypost.Denied as denied:
            return str(denied)

    undone = []
    paid = box.replace(pay, undo=lambda cents: undone.append(cents))
    box.deny(pay, "too much", when=lambda cents: cents > 100)
    asked = box.approve(pay, args={"cents": 4})
    assert "too much" in flow.run("r")
    assert (asked, paid, undone) == ([{"cents": 5}], [{"cents": 4}], [4])
    with pytest.raises(waypost.RunWaiting, match=r"(?s)pay.*scripted nothing"):
        flow.run("unscripted")
    box.approve(pay, times=None)
    assert flow.run("unscripted") is None


def test_the_test_moves_the_clock_through_an_endless_loop(box, app):
    ticks = []
    tick = app.step(lambda n: ticks.append(n), name="tick")

    def one(n):
        tick(n)
        waypost.sleep_sync(DAY)
        return n + 1

    flow = app.workflow(lambda: waypost.loop_sync(one, 0), name="flow")
    flow.start("r")
    box.advance_sync(2.5 * DAY)
    assert ticks == [0, 1, 2]
    box.max_waits = 2
    with pytest.raises(waypost.UsageError, match="may never end"):
        flow.run("r")


def test_listeners_and_concurrent_runs_share_the_clock(box, app):
    order = []
    note = app.step(lambda days: order.append(days), name="note")

    @app.workflow(on="done")
    def listener(days):
        waypost.sleep_sync(DAY / 2)
        note(days + 0.5)

    @app.workflow
    async def flow(days):
        await waypost.sleep(days * DAY)
        note(days)
        await waypost.emit("done", days)

    async def main():
        await asyncio.gather(flow.run("b", 2), flow.run("a", 1))
        assert order == [1, 1.5, 2]
        await box.drain()

    start = box.now()
    asyncio.run(main())
    assert (order, days_since(box, start)) == ([1, 1.5, 2, 2.5], 2.5)


def test_a_run_in_line_waits_for_the_one_ahead_and_a_race_ends_in_time(box, app):
    @app.workflow(serial_by="{key}")
    async def flow(key):
        await waypost.first(waypost.sleep(DAY), waypost.receive("stop"))
        return await asyncio.gather(waypost.receive("n"), waypost.receive("n"))

    async def main():
        await flow.start("ahead", "k")
        return await flow.run("behind", "k")

    box.send("stop", run="behind", after=1.25 * DAY)
    for n in range(4):
        box.send("n", n)
    start = box.now()
    assert (sorted(asyncio.run(main())), days_since(box, start)) == ([2, 3], 1.25)


def test_an_approval_expires_and_a_replaced_effect_has_no_real_lookup(box, app):
    @app.effect(needs_approval=lambda cents: cents > 9, approval_expires=DAY)
    def pay(cents):
        raise AssertionError

    @pay.lookup
    def find(cents):
        return waypost.Happened("real")

    sends = box.replace(pay, mock.Mock(side_effect=[TimeoutError(), "fake"]))
    assert (pay(1), len(sends)) == ("fake", 2)
    asked = box.approve(pay, after=2 * DAY)
    with pytest.raises(waypost.Denied):
        pay(10)
    assert asked == []


def test_steps_and_effects_are_called_directly(box, app):
    class Odd(Exception):
        pass

    @app.step
    def tone(fail=False):
        if fail:
            raise Odd
        return waypost.bundle()["tone"]

    @app.effect
    async def key():
        return waypost.idempotency_key()

    @app.step
    def words():
        yield waypost.bundle()["tone"]

    @app.step
    async def async_words():
        yield "real"

    @app.transaction
    def save(db, n):
        db.execute("INSERT INTO t VALUES (?)", (n,))

    async def main():
        return await key() != await key(), [word async for word in async_words()]

    box.replace(async_words, returns=["a", "b"])
    assert (tone(), list(words()), asyncio.run(main())) == ("kind", ["kind"], (True, ["a", "b"]))
    with pytest.raises(Odd):
        tone(fail=True)
    with closing(sqlite3.connect(box.store(app))) as db:
        db.execute("CREATE TABLE t (n)")
        save(7)
        assert db.execute("SELECT n FROM t").fetchall() == [(7,)]


def test_a_thread_that_has_lost_its_run_still_fails(box, app):
    step = app.step(lambda: 1, name="step")

    @app.workflow
    def flow():
        with ThreadPoolExecutor() as pool:
            return pool.submit(step).result()

    with pytest.raises(waypost.RunFailed, match="outside any run"):
        flow.run("r")


@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic"])
def test_a_tool_loop_gets_scripted_replies(box, app, format):
    sdk = pytest.importorskip(format.partition("-")[0])

    @app.step
    def double(n: int) -> int:
        return 2 * n

    with (sdk.Anthropic if format == "anthropic" else sdk.OpenAI)(api_key="none") as client:
        agent = app.tool_loop(client, tools=[double], model="m")

        @app.workflow
        def flow():
            chat = waypost.Conversation(format=format)
            chat.append({"role": "user", "content": "Go"})
            return agent(chat)

        requests = box.reply(agent, ConnectionError(), [{"double": {"n": 21}}, {"double": {"n": 4}}], "Done.")
        assert flow.run("r") == "Done."
        assert len(requests) == 3 and "42" in str(requests[-1])
        with pytest.raises(waypost.RunFailed, match="only 3 replies"):
            flow.run("more")


def test_bad_input_is_refused(box, app):
    step, effect = app.step(lambda n: n, name="step"), app.effect(lambda n: n, name="effect")

    async def awaited(n):
        return n

    for call, cause in [
        (lambda: box.replace(len), "takes a step"),
        (lambda: box.replace(step, 3), "is a function"),
        (lambda: box.replace(step, lambda: 3), r"must take \(n\)"),
        (lambda: box.replace(step, awaited), "plain `def`"),
        (lambda: box.replace(effect, undo=print), "no undo"),
        (lambda: box.approve(step), "Only an effect"),
        (lambda: box.approve(effect, args={"m": 1}), "names 'm'"),
        (lambda: box.advance_sync(box.now() - timedelta(1)), "after"),
        (lambda: Sandbox().__enter__(), "open already"),
        (lambda: Sandbox().now(), "not open"),
    ]:
        with pytest.raises(waypost.UsageError, match=cause):
            call()
    assert step(1) == 1


PROJECT = """
import sys, pytest

@pytest.fixture
def seeded():
    import waypost
    app = waypost.App("a", store="real.db")
    return app.workflow(lambda: 1, name="flow").run("r")

@pytest.fixture
def waypost_sandbox(waypost_sandbox, seeded):
    return waypost_sandbox

def test_nothing_is_loaded():
    assert "waypost" not in sys.modules

def test_the_sandbox_opens_first(seeded, waypost_sandbox):
    import waypost
    assert len(waypost.Client("real.db").list()) == 1
    assert "@pytest_ar" not in vars(sys.modules["waypost._app.app"])

def test_it_has_closed():
    assert sys.modules["waypost._runtime.sandboxes"].current is None
"""


def test_pytest_finds_the_plugin_which_loads_and_rewrites_nothing():
    Path("test_it.py").write_text(PROJECT)
    (info := Path("waypost-0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: waypost\nVersion: 0\n")
    (info / "RECORD").write_text("waypost/__init__.py,,\n")
    (info / "entry_points.txt").write_text("[pytest11]\nwaypost = _waypost_pytest\n")
    others = [f"-pno:{name}" for name in entry_points(group="pytest11").names - {"waypost"}]
    ran = subprocess.run([sys.executable, "-m", "pytest", "-q", *others], capture_output=True, text=True)
    assert "3 passed" in ran.stdout, ran.stdout + ran.stderr
    assert not Path("real.db").exists()
