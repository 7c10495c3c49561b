"""No checkpoint can meet a commit that starts the log again, which loses commits before SQLite 3.51.3."""

import contextlib
import fcntl
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import waypost
from waypost._store.sqlite import database, wal
from waypost._views.sources.sqlite.source import SQLiteSource

from support.programs import program, script
from support.project import ended

STORE = ".waypost/state.db"


@program
def watching_locks():
    """Another process's view of the locks in the -shm file, whose bytes sqlite.org/walformat.html gives."""

    def is_held(file, byte):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return True
        fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
        return False

    for _ in sys.stdin:
        with open(".waypost/state.db-shm", "r+b") as file:
            print(json.dumps(any(is_held(file, byte) for byte in range(123, 128))), flush=True)


@program
def writing():
    wal.LIMIT_BYTES, database._LOG_CHECK_SECONDS = 2**18, 0
    facts, longest = waypost.App("test").memory("facts"), 0
    for n in range(150):
        facts.put_sync((sys.argv[1],), str(n), os.urandom(4000))
        longest = max(longest, os.stat(".waypost/state.db-wal").st_size)
    print(longest)


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(wal, "LIMIT_BYTES", 2**18)
    monkeypatch.setattr(database, "_LOG_CHECK_SECONDS", 0)
    made = waypost.App("test")
    yield made
    made.close()


def write(app, count):
    for n in range(count):
        app.memory("facts").put_sync(("a",), str(n), os.urandom(4000))


def test_another_process_sees_a_transaction_open_at_every_checkpoint(app, monkeypatch):
    seen, automatic, connect = [], set(), database._connect

    def ask(sql):
        if "wal_checkpoint" in sql:
            print(file=onlooker.stdin, flush=True)
            seen.append((sql, json.loads(onlooker.stdout.readline())))

    def watched(*arguments):
        connection = connect(*arguments)
        automatic.update(connection.execute("PRAGMA wal_autocheckpoint").fetchone())
        connection.set_trace_callback(ask)
        return connection

    monkeypatch.setattr(database, "_connect", watched)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script(watching_locks)], **pipes) as onlooker:
        write(app, 30)
        waypost.Client(app).backup("copy.db")
        app.memory("facts").forget_sync(("a",))
        ask("no wal_checkpoint")
    assert automatic == {0}
    assert set(seen) == {
        ("PRAGMA wal_checkpoint(PASSIVE)", True),
        ("PRAGMA wal_checkpoint(TRUNCATE)", True),
        ("no wal_checkpoint", False),
    }


def test_the_log_stays_short_and_nothing_is_lost_while_processes_write_at_once(app, sync_project):
    write(app, 1)
    sync_project.write(writing)
    writers = [sync_project.spawn("agent.py", str(n)) for n in range(3)]
    assert max(int(ended(writer).out) for writer in writers) < 2**22  # they write over 15 MB
    app.close()
    with waypost.Client() as client:
        assert [each["count"] for each in client.memories()] == [150, 150, 150, 1]
        assert client.doctor() == []


def test_a_long_read_holds_up_no_commit_and_the_log_shrinks_after_it(app):
    write(app, 1)
    with contextlib.closing(sqlite3.connect(STORE)) as reader:
        reader.executescript("BEGIN; SELECT * FROM waypost_memories")
        write(app, 60)
        assert wal.size(Path(STORE)) > 2**20
    write(app, 1)
    assert wal.size(Path(STORE)) == wal.LIMIT_BYTES


def test_a_source_leaves_checkpoints_to_its_application():
    sqlite3.connect("shop.db").close()
    with SQLiteSource("sqlite:///shop.db")._connected(1) as connection:
        assert connection.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]


@pytest.mark.parametrize(("version", "warnings"), [((3, 40, 1), 1), ((3, 51, 2), 1), ((3, 50, 7), 0), ((3, 51, 3), 0)])
def test_the_doctor_warns_only_of_a_file_that_others_write_to(app, monkeypatch, version, warnings):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    assert waypost.Client(app).doctor() == []
    with contextlib.closing(sqlite3.connect(STORE)) as mine:
        mine.execute("CREATE TABLE orders (id)")
    assert len(waypost.Client(app).doctor()) == warnings
