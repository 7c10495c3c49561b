"""Measures a long conversation, and prints the figures of docs/benchmarks.md."""

import base64
import random
import statistics
import tempfile
import time
from pathlib import Path

import waypost

TURNS, ROUNDS = 1000, 7

app = waypost.App("benchmark")


@app.step
def model(chat: waypost.Conversation) -> dict[str, str]:
    return {"role": "assistant", "content": base64.b64encode(random.randbytes(768)).decode()}


@app.workflow
def talk() -> list[float]:
    chat, times = waypost.Conversation("openai-chat"), []
    for _ in range(TURNS):
        start = time.perf_counter()
        chat.append(model(chat))
        times.append(time.perf_counter() - start)
    return [statistics.median(times[:100]), statistics.median(times[-100:])]


def main():
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as directory:
        app.use_store(store := Path(directory, "state.db"))
        talk.run("warm")
        app.close()
        before = store.stat().st_size
        rounds = [talk.run(f"talk-{n}") for n in range(ROUNDS)]
        app.close()
        first, last = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
        growth = (store.stat().st_size - before) / (ROUNDS * TURNS * 1024)
        print(
            f"{TURNS:,} turns of 1 KB: {growth:.2f}x their text; {first:.3f} ms a turn at first, {last:.3f} ms at last"
        )


if __name__ == "__main__":
    main()
