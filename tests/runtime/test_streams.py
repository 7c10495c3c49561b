import pytest

import waypost

from support.project import KILLED
from support.world import note, notes

AGENT = """
    @app.step(retries=0)
    async def spare(prompt):
        yield "spare"

    @app.step($OPTIONS)
    async def speak(prompt):
        life = len(notes("streams")) if note("streams") else 0
        try:
            for n in range(3):
                $EACH
                yield note("made", f"{life}.{n}")
        finally:
            note("closed")

    @app.effect
    async def show(text): note("shown", text)

    @app.workflow
    async def main():
        heard = []
        try:
            async for chunk in speak("hi"):
                heard.append(note("heard", [chunk, len(notes("made"))])[0])
                $HEARD
        except Exception as error:
            heard.append(type(error).__name__)
        $THEN
        return heard
"""


def write(project, options="", each="", heard="", then=""):
    project.write(AGENT, OPTIONS=options, EACH=each, HEARD=heard, THEN=then)


def test_chunks_arrive_as_they_come_and_a_replay_yields_them_again(project):
    write(project, then="die_once()")
    project.run(exits=KILLED)
    assert notes("heard") == [["1.0", 1], ["1.1", 2], ["1.2", 3]]
    assert (project.run().json, notes("streams"), project.states()) == (
        ["1.0", "1.1", "1.2"],
        [True],
        [("speak", "done")],
    )


def test_a_stream_that_a_crash_cut_short_is_kept_and_marked_and_starts_again(project):
    write(project, each="(n, life) == (1, 1) and time.sleep(1.1); n == 2 and die_once()")
    project.run(exits=KILLED)
    [call] = project.explain()["calls"]
    assert (call["state"], call["partial"]) == ("cancelled", [["1.0", "1.1"]])
    assert 'interrupted after ["1.0", "1.1"]' in project.waypost("explain", "r").out
    assert (project.run().json, project.explain()["calls"][0]["partial"]) == (["2.0", "2.1", "2.2"], [["1.0", "1.1"]])


def test_one_that_the_workflow_had_acted_on_is_not_asked_again(project):
    write(project, each="n == 2 and die_once()", heard="await show(chunk)", then="die_once('again')")
    project.run(exits=KILLED)
    project.run(exits=KILLED)
    assert (project.run().json, notes("shown"), notes("streams")) == (
        ["1.0", "1.1", "Interrupted"],
        ["1.0", "1.1"],
        [True],
    )


def test_a_stream_that_the_workflow_leaves_replays_as_far(project):
    write(project, heard="if len(heard) == 2: break", then="await show(heard); die_once()")
    project.run(exits=KILLED)
    assert (project.run().json, notes("shown"), notes("streams")) == (["1.0", "1.1"], [["1.0", "1.1"]], [True])
    assert project.states()[0] == ("speak", "cancelled")


@pytest.mark.parametrize(
    ("options", "each", "heard"),
    [
        ("retries=waypost.Retry(first=0)", "if life == 1: raise ConnectionError", ["2.0", "2.1", "2.2"]),
        ("fallback=spare", "if n == 1: raise ConnectionError", ["1.0", "ConnectionError"]),
        ("fallback=spare", "raise KeyError", ["spare"]),
        ("timeout=0.3", "if n == 1: await nap(2)", ["1.0", "TimeoutError"]),
        ("check=lambda chunks: len(chunks) > 3", "", ["1.0", "1.1", "1.2", "InvalidOutput"]),
        ("", "if n == 1: yield open", ["1.0", "Unstorable"]),
    ],
)
def test_it_is_retried_or_falls_back_only_before_its_first_chunk(project, options, each, heard):
    write(project, options, each, then="note('ends', heard); await waypost.receive('on')")
    project.waits()
    asked = notes("streams")
    project.waits()
    assert (notes("ends"), notes("streams")) == ([heard, heard], asked)


@pytest.mark.parametrize("busy", ["", "; notes('ends') or await nap(60)"], ids=["at a chunk", "between chunks"])
def test_a_cancelled_stream_is_marked_and_a_replay_is_cancelled_too(async_project, busy):
    soon = "limit.reschedule(asyncio.get_running_loop().time() + 0.2)" + busy
    write(async_project, "", "if n == 1: await nap(60)", soon, "note('ends', heard); await waypost.receive('on')")
    async_project.edit(
        "try:\n        async for", "try:\n      async with asyncio.timeout(None) as limit:\n        async for"
    )
    async_project.waits()
    async_project.waits()
    assert (notes("ends"), notes("closed")) == ([["1.0", "TimeoutError"]] * 2, [True])
    assert async_project.explain()["calls"][0]["partial"] == [["1.0"]]


def test_a_failed_run_streams_again(project):
    write(project, each="if (life, n) == (1, 1): raise ConnectionError")
    project.edit("except Exception", "except KeyError")
    with pytest.raises(waypost.RunFailed):
        project.call()
    note("retry")
    assert project.call() == ["2.0", "2.1", "2.2"]


def test_a_cancellation_that_comes_while_chunks_are_committed_ends_the_stream(async_project):
    async_project.write("""
        @app.step
        async def linger(): await until("over")

        @app.step
        async def speak():
            yield 0
            app._home.environment.now = lambda: time.time() + 2  # so a commit is due
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            for n in range(1, 4): yield n

        async def listen():
            async for chunk in speak(): note("heard", chunk)

        @app.workflow
        async def main():
            other = asyncio.create_task(linger())  # with a second call in flight, a commit lets the loop turn
            await asyncio.wait([listening := asyncio.create_task(listen())])
            note("over"), await other
            return listening.cancelled()
    """)
    assert (async_project.call(), notes("heard")) == (True, [0, 1])
