"""The world that test programs act on. It is files in the current directory, so it outlives any process."""

import asyncio
import contextvars
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def note(book, entry=True):
    descriptor = os.open(f"{book}.book", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, json.dumps(entry).encode() + b"\n")
    os.close(descriptor)
    return entry


def note_here():
    """`note`, tied to this directory: a thread that outlives its timeout must not write into the next test's books."""
    directory = os.getcwd()
    return lambda book, entry=True: note(os.path.join(directory, book), entry)


def notes(book):
    path = Path(f"{book}.book")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def first_time(name):
    return not notes(name) and note(name)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(name="died"):
    if first_time(name):
        die()


def until_sync(condition, seconds=60):
    """Waits for a condition, or for a book of that name to have an entry."""
    deadline = time.monotonic() + seconds
    while not (notes(condition) if isinstance(condition, str) else condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.005)


async def until(book):
    while not notes(book):
        await asyncio.sleep(0.005)


async def together(*branches):
    return await asyncio.gather(*(branch() for branch in branches))


def together_sync(*branches):
    with ThreadPoolExecutor(len(branches)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, branch) for branch in branches]
        return [future.result() for future in futures]


nap, nap_sync = asyncio.sleep, time.sleep
