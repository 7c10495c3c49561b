"""Plays recorded agent runs through a durable tool loop, against a receiver with a database of its own.

Usage: airline_agent.py TRANSCRIPTS keyed|keyless. Stdin gives the number of this life and the runs to play.
"""

import asyncio
import contextlib
import json
import random
import sqlite3
import sys
from pathlib import Path

import waypost

WRITES = ("book_", "cancel_", "send_", "update_")
KEYED = sys.argv[2] == "keyed"

app = waypost.App("airline")
world = sqlite3.connect("world.db", isolation_level=None)
world.execute("PRAGMA synchronous = OFF")


def recording():
    return json.loads(Path(sys.argv[1], f"{waypost.run_id()}.json").read_text())


async def latency():
    await asyncio.sleep(random.uniform(0, 0.004))


@app.step
async def next_turn(history: list[dict]) -> dict | None:
    """The model's or the user's next message."""
    world.execute("INSERT INTO asked VALUES (?, ?, ?)", (waypost.run_id(), len(history), LIFE))
    await latency()
    return next(iter(recording()[len(history) :]), None)


@app.step(ignore=["place"])
async def read(tool: str, arguments: str, place: int) -> str:
    await latency()
    return recording()[place]["content"]


@app.effect(idempotent=KEYED, ignore=["place"])
async def write(tool: str, arguments: str, place: int) -> str:
    """`place` only finds the recorded reply, so equal writes are told apart by their count alone."""
    reply = recording()[place]["content"]
    await latency()
    if reply.startswith("Error:"):  # the receiver refuses, and the model is told so
        return reply
    key = waypost.idempotency_key()
    world.execute("INSERT INTO received VALUES (?)", (key,))
    world.execute("INSERT OR IGNORE INTO landed VALUES (?, ?, ?)", (waypost.run_id(), place, key if KEYED else None))
    await latency()
    return reply


@app.workflow
async def converse() -> list[dict]:
    history = []
    while message := await next_turn(history):
        history.append(message)
        for call in message.get("tool_calls") or []:
            tool = call["function"]["name"]
            perform = write if tool.startswith(WRITES) else read
            content = await perform(tool, call["function"]["arguments"], len(history))
            history.append({"role": "tool", "tool_call_id": call["id"], "name": tool, "content": content})
    return history


async def main(runs):
    async def work():
        while runs:
            run = runs.pop(0)
            with contextlib.suppress(waypost.RunBlocked):
                Path(f"{run}.tmp").write_text(json.dumps(await converse.run(run)))
                Path(f"{run}.tmp").rename(f"{run}.out")

    await asyncio.gather(*[work() for _ in range(4)])


if __name__ == "__main__":
    LIFE, *RUNS = json.loads(input())
    asyncio.run(main(RUNS))
