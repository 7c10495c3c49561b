"""Each store that a release made opens whole, and its runs go on with nothing done twice."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from pathlib import Path

import psycopg
import pytest

import waypost
import waypost.testing
from waypost._operations import tokens
from waypost._store import older_formats
from waypost._store.schema import CHANGES

from support.project import finish

HERE = Path(__file__).parent
FORMATS = sorted(folder.name for folder in HERE.glob("format-*"))
STATUSES = {
    "completed": ["echo-1", "finished", "talk-1", "talk-2"],
    "waiting": ["approval", "loop", "message", "saga", "varied"],
    "running": ["crashed"],
    "failed": ["failed"],
    "cancelled": ["cancelled"],
    "blocked": ["doubt"],
    "queued": ["approved", "queued", "rewound"],
}


@pytest.fixture(params=FORMATS)
def restore(request, monkeypatch):
    """Puts a saved store in place, and returns its program. From "export", it is imported into a new store."""

    def restore(kind):
        with zipfile.ZipFile(HERE / request.param / f"{'sqlite' if kind == 'export' else kind}.zip") as archive:
            archive.extractall()
        store = "imported.db" if kind == "export" else "state.db"
        if kind == "postgres":
            store = request.getfixturevalue("postgres").new_database()
            with psycopg.connect(store, autocommit=True) as connection:  # without what only psql or one version knows
                connection.execute(re.sub(r"(?m)^(\\|SET transaction_timeout).*", "", Path("dump.sql").read_text()))
        monkeypatch.setenv("WAYPOST_STORE", store)
        monkeypatch.delenv("WAYPOST_KEYS", raising=False)
        if key := Path("key.txt").read_text():
            monkeypatch.setenv("WAYPOST_KEYS", key)
        if kind == "export":
            waypost.Client.import_("export.jsonl")
            with waypost.Client() as client:
                client.release()  # the original has sent nothing since
        Path("books.txt").write_text("")
        spec = importlib.util.spec_from_file_location("agent", shutil.copy(HERE / request.param / "agent.py", "."))
        monkeypatch.setitem(sys.modules, "agent", agent := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(agent)
        request.addfinalizer(agent.app.close)
        return agent

    return restore


@pytest.fixture(params=["sqlite", "sqlite-encrypted", "postgres", "export"])
def agent(request, restore):
    return restore(request.param)


@pytest.fixture
def client(agent):
    with waypost.Client(agent.app) as client:
        yield client


def books():
    return Path("books.txt").read_text().splitlines()


def test_only_the_format_of_the_next_release_has_no_saved_stores():
    assert {f"format-{number}" for number in range(1, len(CHANGES))} <= set(FORMATS)


def test_every_run_is_as_it_was_left_and_fits_its_code(agent, client):
    named = [run for run in client.list() if not run.parent and run.workflow != "listening"]
    assert {status: sorted(run.run for run in named if run.status == status) for status in STATUSES} == STATUSES
    assert [finding.to_json() for finding in client.check(agent.app) if not finding.ok] == []
    assert "Collect three items" in client.brief("loop")
    assert [(entry.action, entry.subject) for entry in client.audit(by="operator")][-1] == ("rewind", "rewound")
    assert client.verify_audit() is None


def test_a_finished_run_gives_its_result_and_keeps_its_key(agent):
    assert agent.refund.run("finished", "W1", 500) == (agent.quote_of("W1"), "receipt of W1")
    assert agent.refund.run("another", "W1", 500)[1] == "receipt of W1"
    assert books() == ["quote W1"]


def test_unfinished_runs_go_on_from_where_they_were(agent, client):
    client.approve("approval", 2)
    assert agent.refund.resume("approval") == (agent.quote_of("W2"), "receipt of W2")
    with pytest.raises(waypost.RunBlocked):
        agent.refund.resume("doubt")
    client.resolve("doubt", 2, happened="found")
    assert agent.refund.resume("doubt")[1] == "found"
    client.send("message", "shipped", "by sea")
    assert agent.shipping.resume("message") == "receipt of W4, by sea, by m-1"
    client.cancel("saga")
    with pytest.raises(waypost.RunCancelled):
        agent.shipping.resume("saga")
    client.send("loop", "item", "c")
    assert agent.collecting.resume("loop") == ["a", "b", "c"]
    assert agent.refund.resume("rewound")[1] == "receipt of W7"
    assert agent.refund.resume("queued")[1] == "receipt of W6"
    assert agent.refund.resume("approved")[1] == "receipt of W11"
    with pytest.raises(waypost.RunBlocked, match="may or may not"):
        agent.refund.resume("crashed")
    assert books() == ["pay W2 50000", "undo W5", "quote W6", "pay W6 800", "pay W11 55000"]


def test_unfinished_runs_go_on_after_renames_and_new_fields(restore):
    old = restore("sqlite")
    source = Path("agent.py").read_text()
    for before, after in {
        "    last_four: str\n": "    last_four: str\n    brand: str = ''\n",
        "    scan: str\n": "    scan: str\n    rush: bool = False\n",
        '"m-1"}': '"m-1", "tone": "kind"}',
        "@app.step\ndef quote": "@app.step(name='price', formerly='quote')\ndef quote",
        '@app.step(ignore=["nonce"])': "@app.step(name='repeat', formerly='echo', ignore=['nonce'])",
        "@app.step(retries=0)": "@app.step(retries=0, ignore=['order'])",
        "@app.effect(rejected_on": "@app.effect(name='tell', formerly='notify', rejected_on",
        "@app.workflow\ndef refund": "@app.workflow(name='repay', formerly='refund')\ndef refund",
        'look_up("W8")': 'look_up("another")',
    }.items():
        assert before in source
        source = source.replace(before, after)
    old.app.close()
    exec(compile(source, "agent.py", "exec"), vars(agent := old))
    with contextlib.closing(agent.app), waypost.Client(agent.app) as client:
        client.approve("approval", 2)
        client.send("message", "shipped", "by sea")
        client.send("varied", "last", 1)
        assert agent.refund.run("approval", "W2", 50000)[1] == "receipt of W2"
        assert agent.shipping.resume("message") == "receipt of W4, by sea, by m-1"
        assert agent.varied.run("varied", agent.EVERY_VALUE)["last"] == 1
    assert books() == ["pay W2 50000"]


def test_every_kind_of_value_and_call_replays(agent, client):
    client.send("varied", "last", 1)
    found = agent.varied.run("varied", agent.EVERY_VALUE)
    for values in (found.pop("given"), found.pop("echoed")):
        assert [(type(each), each) for each in values] == [(type(each), each) for each in agent.EVERY_VALUE]
    assert found == {"error": ("W8", 404), "refusal": "unsubscribed", "won": "first", "last": 1}
    assert [run.workflow for run in client.list()].count("listening") == 1
    assert books() == []


def test_a_saved_store_once_opened_has_the_schema_of_a_new_one(restore):
    """So no migration has been edited since."""

    def schema(path):
        with contextlib.closing(sqlite3.connect(path)) as store:
            return set(store.execute("SELECT name, sql FROM sqlite_master"))

    restore("sqlite")
    for path in ("state.db", "new.db"):
        with contextlib.closing(waypost.App("saved", store=path)) as app, waypost.Client(app) as client:
            client.list()
    assert schema("new.db") - schema("state.db") == set()


def test_memories_conversations_and_threads_go_on(agent):
    ann = ("users", "ann")
    assert [fact.value for fact in agent.facts.history_sync(ann, "said")] == ["I like trains", "I prefer ferries"]
    assert [fact.value for fact in agent.facts.search_sync(ann, "ferry")] == ["I prefer ferries"]
    assert agent.talking.run("talk-3", "Or buses") == ["I like trains", "I prefer ferries", "Or buses"]
    assert agent.echoing.run("echo-2", "two") == ["one", "ONE", "two", "TWO"]


def test_identities_keep_their_ids_and_what_people_said(agent):
    with waypost.Maintainer(agent.app):
        ann, bo = agent.customers.read_many_sync([1, 2], max_lag=0, timeout=60)
    assert (ann.value["owed"], ann.identity.id, bo.value["owed"]) == (10, Path("entity.txt").read_text(), 0)


@pytest.mark.parametrize("kind", ["sqlite", "sqlite-encrypted", "postgres"])
def test_views_serve_at_once_and_follow_on_from_their_position_and_tokens_are_kept(restore, kind):
    agent = restore(kind)
    assert [seen.value for seen in agent.customers.find_sync({"name": "Ann"})] == [{"name": "Ann", "owed": 10}]
    agent.sql("billing", "UPDATE accounts SET owed = 11 WHERE id = 'A1'")
    with waypost.Maintainer(agent.app):
        assert agent.customers.read_sync(1, max_lag=0, timeout=60).value["owed"] == 11
    assert [update.key for update in agent.customers.changes_sync(Path("cursor.txt").read_text()).updates] == [1]
    with waypost.Client(agent.app) as client:
        assert client._store.read(lambda tx: tokens.bearing(tx, Path("token.txt").read_text())).name == "dashboard"


KINDS = ["sqlite", "sqlite-encrypted", "postgres"]


def stored(sql, store=None):
    store = store or os.environ["WAYPOST_STORE"]
    with contextlib.closing(psycopg.connect(store) if "://" in store else sqlite3.connect(store)) as connection:
        rows = connection.execute(sql).fetchall()
        connection.commit()
        return rows


def stored_format(store=None):
    return stored("SELECT version FROM waypost_schema", store)[0][0]


def command(words):
    done = subprocess.run([sys.executable, "-m", "waypost", *words.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_command_that_changes_something_migrates_and_it_says_so(restore, kind):
    restore(kind)
    before = stored_format(), stored("SELECT * FROM waypost_audit")
    assert "strand none" in command("check agent.py")
    assert "approval of" in command("list")
    assert "Would prune" in command("prune --journal 0s --dry-run")
    assert "error" not in command("doctor")
    assert "does not know that it is a copy" in command("export out.jsonl")
    assert (stored_format(), stored("SELECT * FROM waypost_audit")) == before
    assert "Migrated the store" in command("approve approval --call 2")
    assert stored_format() == len(CHANGES)


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_reads_the_same_before_and_after_another_has_migrated(restore, kind):
    agent = restore(kind)

    def answers():
        runs = [(run.to_json(), client.explain(run.run).calls) for run in client.list()]
        return runs, client.audit(), client.verify_audit(), client.memories(), client.conversations()

    with waypost.Client() as client:
        before = answers()
        assert stored_format() < len(CHANGES)
        with waypost.Client(agent.app) as other:
            assert answers() == before
            other.pause("queued")
            assert client.audit()[0].action == "pause"
            assert client._store.id == other._store.id


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_that_stays_open_sees_what_old_workers_do(restore, kind, monkeypatch):
    restore(kind)
    monkeypatch.setattr(older_formats, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(older_formats, "_FRESH_FACTOR", 0)
    monkeypatch.setattr(older_formats, "_PAGE_ROWS", 3)
    with waypost.Client() as client:
        assert "queued" in [run.run for run in client.list("queued")]
        stored("UPDATE waypost_runs SET status = 'running' WHERE id = 'queued' RETURNING id")
        assert "queued" not in [run.run for run in client.list("queued")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_an_older_store_has_its_format(restore, kind, caplog):
    restore(kind)
    version = stored_format()
    with waypost.Client() as client:
        count = client.export("out.jsonl")
        if kind != "postgres":
            client.backup("backup.db")
            assert stored_format("backup.db") == version
            assert "run `waypost hold`" in caplog.text
    assert json.loads(Path("out.jsonl").read_text().partition("\n")[0])["format"] == stored_format() == version
    assert waypost.Client.import_("out.jsonl", "new.db") == count


def test_its_runs_are_replayed_and_forked_with_nothing_sent(restore):
    agent = restore("sqlite-encrypted")
    client = waypost.Client(agent.app)
    verdicts = {each.run: (each.verdict, each.why) for each in client.replay(agent.app)}
    assert verdicts == dict.fromkeys([*STATUSES["completed"], "failed"], ("same", ""))
    assert Path("books.txt").read_text() == ""
    client.export("talk.jsonl", run="talk-1")
    assert "waypost_encryption" in Path("talk.jsonl").read_text()
    assert waypost.testing.replay("talk.jsonl", agent.talking).verdict == "same"
    client.fork(agent.app, "talk-1", id="fork", before=1)
    finish(agent.talking.resume("fork"))
    assert client.diff("talk-1", "fork").same_ending
