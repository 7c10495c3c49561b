"""Measures replay and checkpoints, and prints the figures of docs/benchmarks.md."""

import asyncio
import base64
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import waypost

STEPS, ROUNDS = 10_000, 15

app = waypost.App("benchmark")
arrivals: list[float] = []


class Arrived(KeyboardInterrupt):
    """Leaves the run as Ctrl-C would, so that it can be resumed again."""


def arrive():
    arrivals.append(time.perf_counter())
    raise Arrived


@app.step
def plain_step(n: int) -> str:
    return "x" * 100


@app.step
async def async_step(n: int) -> str:
    return "x" * 100


@app.step
def speak(n: int) -> str:
    return base64.b64encode(random.randbytes(768)).decode()


@app.workflow
def plain_run() -> None:
    for n in range(STEPS):
        plain_step(n)
    arrive()


@app.workflow
async def async_run() -> None:
    for n in range(STEPS):
        await async_step(n)
    arrive()


@app.workflow
def long_loop(passes: int) -> None:
    def turn(state):
        if state["n"] == passes:
            arrive()
        return {"n": state["n"] + 1, "recent": [*state["recent"][-19:], f"{state['n']:6} {plain_step(state['n'])}"]}

    waypost.loop_sync(turn, {"n": 0, "recent": []})


@app.workflow
def growing_loop(passes: int) -> None:
    waypost.loop_sync(lambda said: [*said, speak(len(said))] if len(said) < passes else waypost.Done(), [])


def resuming(contenders):
    """Prints the time from the call of `run` until the workflow is back where it stopped."""
    samples = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):  # interleaved; the first round does the work that the others replay
        for name, contender in contenders.items():
            start = time.perf_counter()
            with contextlib.suppress(Arrived):
                contender()
            samples[name].append((arrivals.pop() - start) * 1000)
    for name, taken in samples.items():
        print(f"{name}: {statistics.median(taken[1:]):.2f} ms")


def main():
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as directory:
        app.use_store(Path(directory, "replay.db"))
        resuming(
            {
                f"replay of {STEPS:,} steps, def": lambda: plain_run.run("def"),
                f"replay of {STEPS:,} steps, async def": lambda: asyncio.run(async_run.run("async")),
            }
        )
        resuming({f"a loop after {n:,} passes": lambda n=n: long_loop.run(f"loop-{n}", n) for n in (1000, 100_000)})
        app.use_store(store := Path(directory, "growing.db"))
        start = time.perf_counter()
        growing_loop.run("growing", 3000)
        seconds = time.perf_counter() - start
        app.close()
        print(f"3,000 passes that each add 1 KB: {store.stat().st_size / 1e6:.1f} MB, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
