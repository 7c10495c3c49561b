"""Counts a store's commits from its write-ahead log, without asking Waypost."""

import contextlib
import sqlite3
import struct
from pathlib import Path


@contextlib.contextmanager
def counting_commits(store):
    """Yields a function that gives the commits so far. An open snapshot keeps the log from being reused."""
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM sqlite_master").fetchall()
        before = _commits(store)
        yield lambda: _commits(store) - before


def _commits(store):
    log = Path(f"{store}-wal").read_bytes()
    if not log:
        return 0
    frame_bytes = 24 + struct.unpack_from(">I", log, 8)[0]
    frames = [log[start : start + 24] for start in range(32, len(log), frame_bytes)]
    return sum(frame[4:8] != bytes(4) and frame[8:16] == log[16:24] for frame in frames)
