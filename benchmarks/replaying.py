"""Times `waypost replay` over 160 recorded GPT-4o runs from tau-bench's airline domain (Sierra, MIT licence).

Usage: replaying.py [TRANSCRIPTS]. Each recorded message is a step's result, and each write of a tool is an effect.
"""

import functools
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import waypost

DEFAULT = Path(__file__).resolve().parents[2] / "shared/data/airline-transcripts.jsonl.gz"
WRITES = ("book_", "cancel_", "send_", "update_")
ROUNDS = 3

app = waypost.App("airline")
recorded: dict[str, list[dict]] = {}
"""Empty in the process that replays, so any step or effect that ran there would fail."""


def message(place: int) -> dict | None:
    return next(iter(recorded[waypost.run_id()][place:]), None)


@app.step(ignore=["place"])
def next_turn(chat: waypost.Conversation, place: int) -> dict | None:
    return message(place)


@app.step(ignore=["place"])
def read(tool: str, arguments: str, place: int) -> str:
    return message(place)["content"]


@app.effect(ignore=["place"])
def write(tool: str, arguments: str, place: int) -> str:
    return message(place)["content"]


@app.workflow
def converse() -> int:
    chat, place = waypost.Conversation("openai-chat"), 0
    while said := next_turn(chat, place):
        chat.append(said)
        place += 1
        for call in said.get("tool_calls") or []:
            tool = call["function"]["name"]
            content = (write if tool.startswith(WRITES) else read)(tool, call["function"]["arguments"], place)
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": content})
            place += 1
    return place


def main() -> None:
    data = Path(sys.argv[1]) if sys.argv[1:] else DEFAULT
    if not data.exists():
        print(f"Skipped: it needs {data.name} in ../shared/data, or its path as an argument.")
        return
    with gzip.open(data, "rt") as lines:
        recorded.update((run["id"], run["messages"]) for run in map(json.loads, lines))
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WAYPOST_STORE"] = f"{directory}/state.db"
        messages = sum(converse.run(run_id) for run_id in recorded)
        app.close()
        command = [sys.executable, "-m", "waypost", "replay", __file__, "--json"]
        replay, times = functools.partial(subprocess.run, command, capture_output=True, check=True), []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            verdicts = [each["verdict"] for each in json.loads(replay().stdout)]
            times.append(time.perf_counter() - began)
            assert verdicts == ["same"] * len(recorded), verdicts
    print(f"{len(recorded)} runs with {messages} messages replay in {statistics.median(times):.2f} s.")


if __name__ == "__main__":
    main()
