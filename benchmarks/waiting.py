"""Measures what waiting runs cost, and how long one takes to wake among few and among many."""

import asyncio
import contextlib
import gc
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import waypost

FEW, MANY = 100, int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
BATCH, SAMPLES = 500, 200


def declare(store):
    app = waypost.App("benchmark", store=store)

    @app.workflow
    async def wait(n: int) -> int:
        return await waypost.receive("go", timeout=86_400)

    return app, wait


async def park(wait, names):
    async def one(name):
        with contextlib.suppress(waypost.RunWaiting):
            await wait.run(name, 0)

    for start in range(0, len(names), BATCH):
        await asyncio.gather(*map(one, names[start : start + BATCH]))


def at_rest():
    time.sleep(6)  # the commit and lease threads end when they have been idle
    gc.collect()
    status = Path("/proc/self/status").read_text().splitlines()
    megabytes = next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024
    return f"{threading.active_count()} thread, {megabytes:.0f} MB resident, {len(gc.get_objects()):,} Python objects"


async def wake(client, wait, name):
    start = time.perf_counter()
    client.send(name, "go", 1)
    assert await wait.resume(name) == 1
    elapsed = time.perf_counter() - start
    await park(wait, [f"{name}+"])  # keeps the number of waiting runs as it was
    return elapsed * 1000


async def main(directory):
    (few_app, few), (many_app, many) = declare(directory / "few.db"), declare(directory / "many.db")
    await park(few, [f"r{n}" for n in range(FEW)])
    await park(many, [f"r{n}" for n in range(MANY // 100)])
    print(f"{MANY // 100:,} waiting: {at_rest()}")
    await park(many, [f"r{n}" for n in range(MANY // 100, MANY)])
    print(f"{MANY:,} waiting: {at_rest()}, {(directory / 'many.db').stat().st_size / MANY:.0f} bytes of store each")
    times = [
        (
            await wake(waypost.Client(few_app), few, f"r{n % FEW}" + "+" * (n // FEW)),
            await wake(waypost.Client(many_app), many, f"r{n * (MANY // SAMPLES)}"),
        )
        for n in range(SAMPLES)
    ]
    among_few, among_many = map(statistics.median, zip(*times, strict=True))
    print(f"send, wake and finish one: {among_few:.2f} ms among {FEW}, {among_many:.2f} ms among {MANY:,}")
    few_app.close()
    many_app.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        asyncio.run(main(Path(scratch)))
