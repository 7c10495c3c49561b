"""Times each page of the console on a large store: python benchmarks/browsing.py [--postgres] [--encrypted]

Each kind of run is made by the engine, and so is the long run. The many runs are copies of the rows of finished and
waiting ones, without their calls. Pages are asked for over loopback, of a real `waypost serve`.
"""

import argparse
import contextlib
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

import waypost

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import servers

TARGET_MS, ROUNDS = 200, 15

AGENT = """
import asyncio
import waypost

app = waypost.App("benchmark", retention=None)
facts, shop = app.memory("facts"), app.source("shop", "sqlite:///shop.db")

@app.view(shop["orders"])
def orders(order):
    return dict(order)

@app.step
async def think(n: int) -> dict:
    return {"role": "assistant", "content": f"thought {n} " + "x" * 100}

@app.effect(needs_approval=lambda n: n < 0)
async def act(n: int) -> str:
    if n == 1:
        raise TimeoutError("no answer")
    return "done"

@app.workflow
async def short(n: int):
    await facts.put(("users", waypost.run_id()), "last", "an order arrived broken")
    return [await think(n), await act(n)]

@app.workflow
async def listen():
    return await waypost.receive("word")

@app.workflow
async def long(calls: int):
    chat = waypost.Conversation("openai-chat")
    waypost.notes.set_goal("Go on for a long time")
    for first in range(0, calls, 100):
        said = await asyncio.gather(*(think(n) if n % 10 else act(n) for n in range(first, first + 100)))
        chat.append(said[1])
    await act(-1)
"""


def copy_row(client, original, count, first):
    def work(tx):
        names = [column[0] for column in tx.execute("SELECT * FROM waypost_runs LIMIT 0").description]
        own = {"id": "'copy-' || n", "created_at": "created_at - n / 10.0", "outcome": "NULL", "detail": "NULL"}
        rest = f"SELECT n + 1 FROM numbers WHERE n < {first + count - 1}"
        numbers = f"WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL {rest})"
        copied = ", ".join(own.get(name, name) for name in names)
        tx.execute(
            f"INSERT INTO waypost_runs {numbers} SELECT {copied} FROM waypost_runs, numbers WHERE id = '{original}'"
        )

    client._store.bare.write_apart(work)


def fill(runs, calls):
    Path("agent.py").write_text(AGENT)
    with contextlib.closing(sqlite3.connect("shop.db")) as shop, shop:
        shop.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT)")
        shop.executemany("INSERT INTO orders VALUES (?, 'shipped')", [(n,) for n in range(10_000)])
    program = f"""
import asyncio, agent
async def main():
    kinds = [("done", 2, 1), ("asks", -1, 200), ("doubt", 1, 50)]
    others = [agent.short.run(f"{{name}}-{{n}}", given) for name, given, count in kinds for n in range(count)]
    await asyncio.gather(agent.listen.run("waits"), *others, return_exceptions=True)
    await asyncio.gather(agent.long.run("long", {calls}), return_exceptions=True)
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    with waypost.Client() as client:
        assert client.outline("long")["calls"][-1]["call"] > calls
        for first in range(runs - runs // 10, 0, -(runs // 10)):
            copy_row(client, "done-0", runs // 10, first)
        copy_row(client, "waits", runs // 10, 0)
        client._store.bare.write_apart(lambda tx: tx.execute("ANALYZE waypost_runs") if tx.for_update else None)
        return client.create_token("benchmark", "admin")


def pages(http, calls):
    middle = http.get("/api/v1/runs", params={"search": "no such run"}).json()["next"] or ""
    return {
        "inbox": "/",
        "runs": "/runs",
        "runs, further back": f"/runs?cursor={middle}",
        "runs by status": "/runs?status=completed",
        "a search that finds nothing": "/runs?q=nothing",
        "the same, by status": "/runs?q=nothing&status=completed",
        "a short run": "/runs/asks-0",
        "the long run": "/runs/long",
        "  its middle": f"/runs/long?cursor={calls // 2}",
        "  its effects": "/runs/long?effects=1",
        "  one call": f"/runs/long/calls/{calls // 2}",
        "  its branches": "/runs/long/branches",
        "  its conversation": "/runs/long/conversation",
        "  its notes and brief": "/runs/long/brief",
        "  a rewind of 1,000 calls": f"/runs/long/rewind?before={calls - 1000}",
        "  a rewind of all": "/runs/long/rewind?before=1",
        "views": "/views",
        "a view": "/views/orders",
        "an entity": "/views/orders/entity?key=5",
        "memory": "/memory",
        "a scope": "/memory/facts?scope=users&scope=asks-0&q=broken",
        "workers": "/workers",
        "audit": "/audit",
        "tokens": "/tokens",
        "metrics": "/metrics",
    }


def measure(token, calls):
    with open("serve.log", "w") as log:
        command = [sys.executable, "-m", "waypost", "serve", "agent.py", "--views", "--port", "0"]
        server = subprocess.Popen(command, stderr=log)
    try:
        while "is built" not in (said := Path("serve.log").read_text()):
            assert server.poll() is None, said
            time.sleep(0.1)
        url, headers = re.search(r"at (http\S+)", said)[1], {"authorization": f"Bearer {token}"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
            print(f"{'':30}{'first':>9}{'median':>9}{'slowest':>9}")
            for name, path in pages(http, calls).items():
                first, *times = (
                    http.get(path).raise_for_status().elapsed.total_seconds() * 1000 for _ in range(ROUNDS + 1)
                )
                verdict = "  over the target" * (max(first, *times) >= TARGET_MS)
                print(
                    f"{name:30}{first:6.0f} ms{statistics.median(times):6.0f} ms{max(times):6.0f} ms{verdict}",
                    flush=True,
                )
    finally:
        server.terminate()
        server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--encrypted", action="store_true")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        os.environ["WAYPOST_STORE"] = (
            stack.enter_context(servers.Postgres(directory="/var/tmp")).url() if options.postgres else "state.db"
        )
        if options.encrypted:
            os.environ["WAYPOST_KEYS"] = waypost.Client.new_key()
        measure(fill(options.runs, options.calls), options.calls)


if __name__ == "__main__":
    main()
