"""What only a server can do to a store: be far away, go away, and be set up in its own way."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import waypost
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._store import calls, runs, urls
from waypost._store import postgres as database
from waypost._store.appends import Append
from waypost._store.store import Store

from support import servers
from support.project import ended, finish
from support.relay import Relay
from support.world import note, notes, until_sync

AGENT = """
    @app.step
    async def think(text):
        note("thinking")
        if text == "slow":
            await until("go")
        return "the thought"

    @app.effect
    async def pay(what):
        if notes("doubt"):
            raise OSError
        note("bank", waypost.run_id())
        return "the receipt"

    @app.workflow
    async def main(text="quick"):
        await think(text)
        return await pay("the bill")

    @app.workflow
    async def listen():
        return await waypost.receive("topic")
"""
BOOKS = """
    @app.transaction
    async def enter(db):
        await db.execute("UPDATE $SCHEMA.account SET entries = entries + 1")
        $THEN
        return "the entry"

    @app.workflow
    async def main():
        return await enter()
"""
PASSWORD = "s3cret/p@ss"


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture
def use(monkeypatch, schema):
    def use(url, options=""):
        monkeypatch.setenv("WAYPOST_STORE", url := f"{url}?schema={schema}{options}")
        return url

    return use


@pytest.fixture
def relay(postgres, use):
    with Relay(postgres.port) as relay:
        use(postgres.url(port=relay.port))
        yield relay


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    servers.need("pgbouncer")
    with servers.PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(params=["direct", "pooled"])
def front(request):
    return request.getfixturevalue("postgres" if request.param == "direct" else "pgbouncer")


@pytest.fixture
def role(postgres, schema):
    """A user with no rights but to connect."""
    postgres.sql(f"CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'")
    return schema


@pytest.fixture
def account(postgres, schema):
    postgres.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.account AS SELECT 0 AS entries")
    return lambda: postgres.sql(f"SELECT entries FROM {schema}.account")[0][0]


def opened():
    return contextlib.closing(Store(urls.parse(None), time.time, create=True))


def status(run="r"):
    with waypost.Client() as client:
        return client.explain(run).status


def start_worker(project, module):
    with Path("worker.log").open("wb") as log:
        worker = project.spawn("-m", "waypost", "worker", "agent.py", stderr=log)
    until_sync(lambda: waypost.Client(module.app).workers().workers)
    return worker


def logged(text):
    return text in Path("worker.log").read_text()


# Setting up


def test_ten_processes_set_up_an_empty_database_together(sync_project, postgres, monkeypatch):
    monkeypatch.setenv("WAYPOST_STORE", postgres.new_database())
    sync_project.write(AGENT + '    import psycopg; note("ready"); until_sync(lambda: len(notes("ready")) == 10)')
    results = [ended(process) for process in [sync_project.begin(str(n)) for n in range(10)]]
    assert sum("Created the store" in result.err for result in results) == 1
    assert sorted(notes("bank")) == list("0123456789")


def test_stores_in_other_schemas_keep_apart_and_out_of_public(sync_project, postgres, monkeypatch):
    url = postgres.new_database()
    for schema in ("select", "My-Schema", "waypost_runs"):
        monkeypatch.setenv("WAYPOST_STORE", f"{url}?schema={schema}")
        sync_project.load(AGENT).main.run("r")
    assert notes("bank") == ["r"] * 3
    assert not postgres.sql("SELECT 1 FROM pg_tables WHERE schemaname = 'public'", url.rpartition("/")[2])


@pytest.mark.parametrize("command", ["list", "explain r", "doctor", "workers", "export -"])
def test_a_reporting_command_never_creates_the_store(sync_project, postgres, use, schema, command):
    use(postgres.url())
    assert "There is no store at postgresql://" in sync_project.waypost(*command.split(), exits=2).err
    assert not postgres.sql(f"SELECT 1 FROM pg_namespace WHERE nspname = '{schema}'")


def test_a_transaction_works_through_pgbouncer(project, pgbouncer, use, schema, account):
    use(pgbouncer.url())
    assert finish(project.load(BOOKS, SCHEMA=schema, THEN="").main.run("r")) == "the entry"
    assert account() == 1


def test_commits_are_durable_and_read_committed_whatever_the_defaults(sync_project, postgres, front, use, schema):
    name = postgres.new_database().rpartition("/")[2]
    postgres.sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
    postgres.sql(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    use(front.url(name))
    main = sync_project.load(AGENT).main
    main.start("r")
    seen = spy_on_settings(postgres, schema, name)
    main.run("r")
    assert seen() == [("on", "read committed")]


def test_commits_stay_durable_when_the_defaults_change_under_an_open_connection(sync_project, use, schema):
    servers.need("postgres")
    with servers.Postgres() as server:
        use(server.url())
        main = sync_project.load(AGENT).main
        main.start("r")
        seen = spy_on_settings(server, schema)
        server.sql("ALTER SYSTEM SET synchronous_commit = off")
        server.sql("ALTER SYSTEM SET default_transaction_isolation = serializable")
        server.sql("SELECT pg_reload_conf()")
        until_sync(lambda: server.sql("SHOW synchronous_commit") == [("off",)])
        main.run("r")
        assert seen() == [("on", "read committed")]


def spy_on_settings(server, schema, name="postgres"):
    """Returns a function that gives the settings under which calls have been written."""
    server.sql(
        f"""CREATE TABLE seen (commits TEXT, isolation TEXT);
        CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
            RETURN NULL;
        END $$;
        CREATE TRIGGER spy AFTER INSERT OR UPDATE ON {schema}.waypost_calls EXECUTE FUNCTION spy()""",
        name,
    )
    return lambda: server.sql("SELECT DISTINCT * FROM seen", name)


# Lost connections


@pytest.fixture(params=["request", "reply"])
def lose(request, relay):
    yield getattr(relay, f"lose_{request.param}")
    assert relay.lost == 1


def test_the_server_drops_the_connection_during_a_long_step(project, postgres, use, schema):
    use(postgres.url(), f"&application_name={schema}")
    main = project.load(AGENT).main
    with ThreadPoolExecutor() as pool:
        result = pool.submit(lambda: finish(main.run("r", "slow")))
        until_sync("thinking")
        sql = f"SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = '{schema}'"
        dropped = postgres.sql(sql)
        note("go")
    assert dropped and result.result() == "the receipt"
    assert (len(notes("thinking")), project.states()) == (1, [("think", "done"), ("pay", "done")])


@pytest.mark.parametrize(
    "commit",
    [b"running", b"the thought", b"the bill", b"the receipt", b"completed"],
    ids=["claim", "step", "intent", "outcome", "end"],
)
def test_a_lost_commit_of_a_run_is_recorded_once(project, lose, commit):
    module = project.load(AGENT)
    waypost.Client(module.app)
    lose(commit)
    assert finish(module.main.run("r")) == "the receipt"
    assert (len(notes("thinking")), notes("bank")) == (1, ["r"])
    assert project.states() == [("think", "done"), ("pay", "done")]
    assert len(project.explain()["calls"][1]["attempts"]) == 1


@pytest.mark.parametrize("message_id", [None, "m1"])
def test_a_lost_send_leaves_one_message(sync_project, lose, message_id):
    sync_project.load(AGENT).listen.start("r")
    lose(b"the message")
    with sync_project.client() as client:
        assert client.send("r", "topic", "the message", id=message_id) is True
    assert len(sync_project.explain()["messages"]) == 1


def test_a_lost_start_leaves_one_run(project, lose):
    module = project.load(AGENT)
    client = waypost.Client(module.app)
    lose(b"the input")
    finish(module.main.start("r", "the input"))
    assert [(run.run, run.status) for run in client.list()] == [("r", "queued")]


@pytest.mark.parametrize("packet", [b"entries + 1", b"the entry"], ids=["statement", "commit"])
def test_a_lost_transaction_happens_once(project, lose, schema, account, packet):
    lose(packet)
    assert finish(project.load(BOOKS, SCHEMA=schema, THEN="").main.run("r")) == "the entry"
    assert (account(), project.states()) == (1, [("enter", "done")])


@pytest.mark.parametrize("epoch", [0, 7], ids=["owner", "superseded"])
def test_a_step_learns_its_fate_from_a_shared_commit_that_was_lost(sync_project, lose, epoch):
    sync_project.load(AGENT).main.start("r")
    append = Append("r", epoch, Call(1, Kind.STEP, "the step", "", "", 0, None, State.DONE, 0.0))
    lose(b"the step")
    with opened() as store:
        store.write(lambda tx: (runs.set_location(tx, "r", "elsewhere"), append(tx)))
        with pytest.raises(runs.Superseded) if epoch else contextlib.nullcontext():
            assert append.interrupt() is None
        assert len(store.read(lambda tx: calls.load(tx, "r"))) == (not epoch)


def test_a_commit_whose_fate_cannot_be_learnt_says_so(sync_project, postgres, relay, use):
    use(postgres.url(port=relay.port), "&reconnect=0.2")
    sync_project.load(AGENT).main.start("r")

    def work(tx):
        runs.set_location(tx, "r", "elsewhere")
        relay.refuse()

    with opened() as store, pytest.raises(waypost.StoreError, match="may or may not have been committed"):
        store.write(work)


# Workers


@pytest.mark.parametrize(
    ("project", "fault"), [("def", "refuse"), ("async def", "refuse"), ("async def", "stall")], indirect=["project"]
)
def test_a_worker_outlives_an_outage_and_a_black_hole(project, postgres, relay, use, fault):
    project.write(AGENT + "    import waypost._store.postgres; waypost._store.postgres._REPLY_SECONDS = 0.3")
    with Path("worker.log").open("wb") as log:
        use(postgres.url(port=relay.port), "&connect_timeout=2&reconnect=0.1")
        worker = project.spawn("-m", "waypost", "worker", "agent.py", stderr=log)
    use(postgres.url())
    until_sync(lambda: logged("Created"))
    main = project.load(AGENT).main
    finish(main.start("before", "slow"))
    until_sync("thinking")
    getattr(relay, fault)()
    note("go")
    finish(main.start("during"))
    until_sync(lambda: logged("The worker keeps trying"))
    getattr(relay, fault)(False)
    until_sync(lambda: status("before") == status("during") == "completed")
    assert sorted(notes("bank")) == ["before", "during"]
    assert worker.poll() is None and logged("The store is back") and not logged("Traceback")
    assert not logged(postgres.password)


def test_a_run_sits_out_a_restart_of_the_server(sync_project, use):
    servers.need("postgres")
    with servers.Postgres() as server, ThreadPoolExecutor() as pool:
        use(server.url())
        result = pool.submit(sync_project.load(AGENT).main.run, "r", "slow")
        until_sync("thinking")
        server.kill()
        note("go")
        server.start()
        assert result.result() == "the receipt"
    assert (len(notes("thinking")), notes("bank")) == (1, ["r"])


def test_an_outage_long_ago_does_not_use_up_the_patience_for_the_next(postgres, relay, use, monkeypatch):
    use(postgres.url(port=relay.port), "&reconnect=0.3")
    with opened() as store:
        relay.refuse()
        with pytest.raises(waypost.StoreError):
            store.read(lambda tx: runs.get(tx, "r"))
        monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 3600)
        began = time.monotonic()
        with pytest.raises(waypost.StoreError):
            store.read(lambda tx: runs.get(tx, "r"))
        assert time.monotonic() - began >= 0.3


@pytest.mark.parametrize("late", ["run", "message"])
def test_what_commits_late_is_still_picked_up(sync_project, postgres, use, schema, late):
    use(postgres.url())
    module, other = sync_project.load(AGENT), sync_project.load(AGENT)
    start_worker(sync_project, module)
    for run in ("late", "prompt") if late == "message" else ():
        module.listen.start(run)
        until_sync(lambda run=run: status(run) == "waiting")
    postgres.sql(
        f"""CREATE FUNCTION {schema}.stall() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON {schema}.waypost_{"inputs" if late == "run" else "messages"}
            INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.run = 'late') EXECUTE FUNCTION {schema}.stall()"""
    )

    def write(module, run):
        module.main.start(run) if late == "run" else waypost.Client(module.app).send(run, "topic")

    if late == "run":  # or the two would meet at the row of their bundle
        module.main.start("first")
    with ThreadPoolExecutor() as pool, psycopg.connect(postgres.url()) as obstacle:
        obstacle.execute("SELECT pg_advisory_xact_lock(17)")
        pool.submit(write, other, "late")
        until_sync(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE objid = 17 AND NOT granted"))
        write(module, "prompt")
        until_sync(lambda: status("prompt") == "completed")
    until_sync(lambda: status("late") == "completed")


def test_a_notice_wakes_a_worker_also_after_its_connection_was_cut(sync_project, relay, monkeypatch):
    monkeypatch.setattr("waypost._runtime.worker._POLL_SECONDS", 3600)
    module, other = sync_project.load(AGENT), sync_project.load(AGENT)

    def start_three():
        for run in ("a", "b", "c"):
            other.main.start(run)
            until_sync(lambda run=run: status(run) == "completed", seconds=20)
            if run == "a":
                relay.cut()

    async def work():
        async with waypost.Worker(module.app):
            await asyncio.to_thread(start_three)

    asyncio.run(work())


def test_a_worker_behind_pgbouncer_polls_and_does_not_listen(sync_project, postgres, pgbouncer, use):
    use(pgbouncer.url(postgres.new_database().rpartition("/")[2]))
    module = sync_project.load(AGENT)
    start_worker(sync_project, module)
    for run in ("a", "b"):
        module.main.start(run)
        until_sync(lambda run=run: status(run) == "completed")
    with opened() as store:
        store.database.watch(pytest.fail, threading.Event())


# Frozen owners

FREEZE = """
    import signal
    from waypost._store import runs

    def freeze():
        if first_time("frozen"):
            signal.raise_signal(signal.SIGSTOP)
"""
AT_THE_FENCE = """
    def hold(*args, real=runs.hold, **options):
        interrupt = real(*args, **options)
        freeze()
        return interrupt

    runs.hold = hold
"""
IN_MID_SEND = """
    from waypost._store import postgres, wire

    def send(self, pending, real=wire.Link._send):
        def halting():
            for each in pending:
                yield each
                if each.size_bytes > 50_000:
                    freeze()

        return real(self, halting())

    wire.Link._send, postgres._IDLE_SECONDS = send, 1
"""


@pytest.fixture
def quick_takeover(postgres, use, monkeypatch):
    use(postgres.url())
    monkeypatch.setenv("WAYPOST_LEASE", "0.5")


def frozen_owner(project):
    owner = project.begin()
    assert os.WIFSTOPPED(os.waitpid(owner.pid, os.WUNTRACED)[1])
    return owner


@pytest.mark.parametrize("program", [AGENT, BOOKS], ids=["effect", "transaction"])
def test_an_owner_frozen_with_its_run_locked_is_soon_taken_over(sync_project, quick_takeover, schema, account, program):
    sync_project.write(program + FREEZE + AT_THE_FENCE, SCHEMA=schema, THEN="")
    owner, began = frozen_owner(sync_project), time.monotonic()
    result = sync_project.run().json
    assert time.monotonic() - began < 15
    owner.send_signal(signal.SIGCONT)
    assert ended(owner).json == result
    assert len(notes("bank")) + account() == 1


def test_an_owner_frozen_half_way_through_a_large_commit_is_taken_over(sync_project, quick_takeover, front, use):
    use(front.url())
    sync_project.write(AGENT.replace('"the bill"', repr(secrets.token_hex(100_000))) + FREEZE + IN_MID_SEND)
    owner = frozen_owner(sync_project)
    sync_project.run()
    owner.send_signal(signal.SIGCONT)
    assert (ended(owner).json, notes("bank")) == ("the receipt", ["r"])


def test_an_owner_frozen_in_its_function_delays_the_next_and_does_not_fail_it(
    sync_project, quick_takeover, schema, account
):
    hurry = "    from waypost._store import postgres; postgres._LENT_SECONDS, postgres._LOCK_SECONDS = 2, 0.1"
    sync_project.write(BOOKS + FREEZE + hurry, SCHEMA=schema, THEN="freeze()")
    owner = frozen_owner(sync_project)
    assert sync_project.run().json == "the entry"
    owner.send_signal(signal.SIGCONT)
    assert (ended(owner).json, account()) == ("the entry", 1)


def test_an_outage_does_not_lengthen_the_time_that_a_frozen_owner_may_hold_a_lock(relay):
    def work(tx):
        limits.append(tx.execute("SELECT current_setting('idle_in_transaction_session_timeout')").fetchone()[0])
        if len(limits) < 3:
            relay.cut()

    limits = []
    with opened() as store:
        store.write(work)
    assert limits == ["5s"] * 3


def test_work_that_is_slow_rather_than_frozen_gets_longer(postgres, use, monkeypatch):
    use(postgres.url())
    monkeypatch.setattr(database, "_IDLE_SECONDS", 0.05)
    with opened() as store:
        assert store.write(lambda tx: (runs.get(tx, "r"), time.sleep(0.1), "done"))[2] == "done"


def test_the_server_is_told_to_give_up_on_a_machine_that_has_vanished(postgres, use):
    use(postgres.url())
    sql = "SELECT current_setting('tcp_keepalives_idle'), current_setting('tcp_user_timeout')"
    with opened() as store:
        assert store.write(lambda tx: tx.execute(sql).fetchone()) == ("10", "20000")


# Clocks and forks


@pytest.mark.parametrize("wrong_by", [3600, -3600])
@pytest.mark.parametrize("when", ["from the start", "suddenly"])
def test_a_client_whose_clock_is_wrong_goes_by_the_server(sync_project, postgres, use, monkeypatch, wrong_by, when):
    use(postgres.url())
    module, real = sync_project.load(AGENT), time.time
    owner = sync_project.begin(text="slow")
    until_sync("thinking")
    error = 0
    monkeypatch.setattr(time, "time", lambda: real() + error)
    if when == "suddenly":
        waypost.Client(module.app)
    error = wrong_by
    asyncio.run(waypost.Worker(module.app).run(drain=True) if wrong_by > 0 else asyncio.sleep(0))
    module.main.start("other")
    store = module.app._home.engine().store
    assert store.read(lambda tx: runs.get(tx, "other")).created_at == pytest.approx(real(), abs=30)
    note("go")
    ended(owner)
    assert len(notes("thinking")) == 1


def test_a_forked_child_and_its_parent_each_have_their_own_connections(sync_project, postgres, use):
    use(postgres.url())
    script = """
    import gc, signal
    main.run("before")
    listen.start("r")
    client = waypost.Client()
    client.send("r", "topic", "before")
    name = "parent" if (child := os.fork()) else "child"
    signal.alarm(20)
    for n in range(5):
        main.run(f"{name} {n}")
        client.send("r", "topic", name)
    if child:
        assert os.waitpid(child, 0)[1] == 0
        main.run("after")
    """
    sync_project.write(AGENT + script)
    ended(sync_project.spawn("agent.py"))
    assert len(notes("bank")) == len(set(notes("bank"))) == 12
    assert len(sync_project.explain()["messages"]) == 11


# Errors


def refusal(project, url, *command):
    project.write(AGENT)
    result = project.waypost(*command or ("run", "agent.py:main", "--id", "r"), "--store", url, exits=2)
    assert "s3cret" not in result.out + result.err
    assert len(result.err.splitlines()) == 1
    return result.err


@pytest.mark.parametrize("command", ["", "worker agent.py", "list"])
def test_an_unreachable_server(sync_project, command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}/db"
        error = refusal(sync_project, f"postgresql://me:s3cret@{place}", *command.split())
    assert f"postgresql://me@{place} cannot be reached" in error and "refused" in error


def test_a_wrong_password(sync_project, front):
    assert "authentication failed" in refusal(sync_project, front.url(password=PASSWORD))


def test_a_missing_database(sync_project, postgres, role):
    assert 'database "absent" does not exist' in refusal(sync_project, postgres.url("absent", role, PASSWORD))


def test_missing_rights_and_those_that_the_error_asks_for(sync_project, postgres, role, schema, use):
    url = f"{postgres.url(user=role, password=PASSWORD)}?schema={schema}"
    assert "It needs CREATE on the schema" in refusal(sync_project, url)
    use(postgres.url())
    sync_project.load().main.start("r")
    assert "closed to this user" in refusal(sync_project, url, "list")
    postgres.sql(f"GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {role}")
    assert sync_project.waypost("run", "agent.py:main", "--id", "r", "--store", url).json == "the receipt"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cret@$PLACE/db?nonsense=1",
        "postgresql://me:s3cret@$PLACE/db?connect_timeout=soon",
        "postgresql://me:s3cret%ff@$PLACE/db",
    ],
)
def test_a_url_that_the_driver_refuses(sync_project, postgres, url):
    assert "URL" in refusal(sync_project, url.replace("$PLACE", f"127.0.0.1:{postgres.port}"))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cret/x@host/db",
        "postgresql://me:x@s3cret@host/db",
        "postgresql://me:x@s3cret?y@host/db",
        "postgresql://me:s3cret%@host/db",
        "postgresql://me:s3cret/db",
        "postgresql://me:s3cret@host:port/db",
        "postgresql://me:s3cret@host/db?schema=a.b",
        "postgresql://me:s3cret@host/db?reconnect=never",
        "postgresql://host/db?schema=a?password=s3cret",
        "postgresql://host/db?sslmode=require;password=s3cret",
        "postgresql://host/db&password=s3cret",
        "postgresql://host?password=s3cret@x",
        "postgresql://host:5432?password=x@s3cret",
        "postgresql:/me:s3cret@host/db",
        "postgresql+asyncpg://me:s3cret@host/db",
        "me:s3cret@host/db",
        "host=host password=s3cret",
        "port=5432 password=s3cret",
    ],
)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(waypost.UsageError) as refused:
        waypost.App("test", store=url)
    assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize("query", ["password=s3cret", "%70assword=s3cret", "sslpassword=s3cret", "password=a?s3cret=b"])
def test_a_password_among_the_options_is_not_shown(query):
    assert str(urls.parse(f"postgresql://me@host/db?{query}&schema=a")) == "postgresql://me@host/db?schema=a"


def test_a_missing_extra(sync_project, postgres):
    Path("without").mkdir()
    Path("without/psycopg.py").write_text("raise ModuleNotFoundError(name='psycopg')")
    sync_project.environment["PYTHONPATH"] += os.pathsep + "without"
    assert "pip install 'waypost[postgres]'" in refusal(sync_project, postgres.url(password=PASSWORD))


def test_printed_commands_have_no_password_and_work_with_one_from_the_environment(
    sync_project, postgres, schema, monkeypatch
):
    monkeypatch.delenv("WAYPOST_STORE", raising=False)
    store = "--store", f"{postgres.url()}?schema={schema}"
    sync_project.write(AGENT)
    note("doubt")
    blocked = sync_project.waypost("run", "agent.py:main", "--id", "r", *store, exits=4)
    report = sync_project.waypost("explain", "r", "--json", *store)
    exported = sync_project.waypost("export", "-", *store)
    assert "waypost resolve" in blocked.err
    assert postgres.password not in blocked.err + report.out + exported.out
    monkeypatch.setenv("PGPASSWORD", postgres.password)
    sync_project.type(next(command for command in report.json["next"] if "--send-again" in command))


# Replication


@pytest.mark.parametrize("synchronous", [False, True])
def test_doctor_warns_of_asynchronous_replication_whoever_asks(sync_project, use, schema, synchronous):
    def warns(url):
        with waypost.Client(url) as client:
            return any("asynchronously" in symptom.text for symptom in client.doctor())

    servers.need("postgres")
    with servers.Postgres() as server:
        server.sql(f"CREATE ROLE app LOGIN PASSWORD 'app'; CREATE SCHEMA {schema} AUTHORIZATION app")
        both = use(server.url()), use(server.url(user="app", password="app"))
        sync_project.load(AGENT).main.run("r")
        assert not any(map(warns, both))
        server.standby(synchronous)
        assert [warns(url) for url in both] == [not synchronous] * 2
