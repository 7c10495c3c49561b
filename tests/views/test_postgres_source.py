"""PostgreSQL as a view's source, against real servers."""

import contextlib
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone
from datetime import time as clock
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest

from waypost._errors import SourceError, UsageError
from waypost._store import addresses
from waypost._views.sources.postgres import connection, source
from waypost._views.sources.postgres.source import PostgresSource
from waypost._views.sources.protocol import Change, Commit, Gap, Reached, Snapshot, Truncate
from waypost._views.sources.urls import source_at
from waypost.testing._source_contract import Follower, SourceContract

from support import servers
from support.proxy import PLAIN, Proxy
from support.relay import Relay

BUILD = "postgres"
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3200) n)"
PARTS = """
CREATE TABLE parts (id int PRIMARY KEY, text text) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10);
CREATE TABLE high (text text, id int NOT NULL);
ALTER TABLE parts ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
INSERT INTO parts VALUES (1, 'one'), (11, 'eleven');
"""


@pytest.fixture(scope="module")
def server():
    servers.need(BUILD)
    with servers.Postgres(settings={"wal_level": "logical", "autovacuum": "off"}, build=BUILD) as server:
        yield server


class Database:
    def __init__(self, server, cleanup):
        self.server = server
        self.url = server.new_database()
        self.name = self.url.rpartition("/")[2]
        self._cleanup = cleanup
        self.reconnect()
        self.sql("CREATE TABLE items (id int PRIMARY KEY, text text)")

    def reconnect(self):
        self.connection = self.connect(autocommit=True)

    def connect(self, **options):
        return self._cleanup.enter_context(contextlib.closing(psycopg.connect(self.url, **options)))

    def sql(self, statement):
        cursor = self.connection.execute(statement)
        return cursor.fetchall() if cursor.description else []

    def role(self, options=""):
        self.sql(f"CREATE ROLE {self.name} LOGIN PASSWORD 'its-password' {options}")
        return self.server.url(self.name, self.name, "its-password")

    def follower(self, *tables, url=None, name=None):
        follower = Follower(source_at(url or self.url), tables or ["items"], name)
        self._cleanup.callback(PostgresSource(self.url).drop, follower.name)
        self._cleanup.callback(follower.stop)
        return follower

    def follow(self, *tables, **options):
        follower = self.follower(*tables, **options)
        follower.catch_up()
        follower.events.clear()
        return follower

    def created(self):
        return self.sql(
            "SELECT pubname FROM pg_publication UNION ALL "
            "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
        )

    def until(self, query):
        deadline = time.monotonic() + 60
        while self.sql(query) != [(True,)]:
            assert time.monotonic() < deadline, query
            time.sleep(0.01)


@pytest.fixture
def db(server):
    with contextlib.ExitStack() as cleanup:
        yield Database(server, cleanup)


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


def changes(follower):
    follower.events.clear()
    follower.catch_up()
    return [event for event in follower.events if isinstance(event, Change | Truncate)]


def changes_after(follower, position):
    follower.events.clear()
    follower.resume(position)
    follower.catch_up()
    return [event for event in follower.events if isinstance(event, Change | Truncate)]


def assert_equal_to_source(follower):
    follower.catch_up()
    for name, table in follower.tables.items():
        assert sorted(map(repr, follower.rows[name].values())) == sorted(map(repr, follower.source.scan(name, table)))


def assert_gap(follower, match=None):
    with pytest.raises(Gap, match=match):
        follower.catch_up()
    follower.resume(None)
    assert_equal_to_source(follower)


def assert_gap_on_resuming(follower, position, match):
    with pytest.raises(Gap, match=match):
        follower.resume(position)
    follower.resume(None)
    assert_equal_to_source(follower)


class TestContract(SourceContract):
    @pytest.fixture(autouse=True)
    def _database(self, db):
        self.db, self.lock = db, threading.Lock()

    def source(self):
        return PostgresSource(self.db.url)

    def write(self, texts):
        with self.lock:
            self.db.connection.execute(
                "WITH given (id, text) AS (SELECT * FROM unnest(%s::int[], %s::text[])), "
                "gone AS (DELETE FROM items WHERE id IN (SELECT id FROM given WHERE text IS NULL)) "
                "INSERT INTO items SELECT * FROM given WHERE text IS NOT NULL "
                "ON CONFLICT (id) DO UPDATE SET text = excluded.text",
                [list(texts), list(texts.values())],
            )


VALUES = [
    ("bool", "false", False),
    ("int2", "-3", -3),
    ("int8", "9223372036854775807", 2**63 - 1),
    ("float4", "0.1", 0.1),
    ("float8", "0.30000000000000004", 0.1 + 0.2),
    ("float8", "-Infinity", float("-inf")),
    ("numeric(30, 4)", "12345678901234567890.1", Decimal("12345678901234567890.1000")),
    ("numeric", "NaN", Decimal("NaN")),
    ("text", "\\N", "\\N"),
    ("text", "\b\f\n\r\t\v\\ é\N{SNOWMAN}", "\b\f\n\r\t\v\\ é\N{SNOWMAN}"),
    ("text", None, None),
    ("char(3)", "a", "a"),
    ("bytea", "\\x00ff5c", b"\0\xff\\"),
    ("uuid", str(UUID(int=7)), UUID(int=7)),
    ("json", '{"b": [1.5, null], "a": "\\n"}', {"b": [1.5, None], "a": "\n"}),
    ("json", '"\\ud800"', '"\\ud800"'),
    ("jsonb", "[123456789012345678901234567890]", [123456789012345678901234567890]),
    ("jsonb", "[12345678901234567.89, 0.10]", [Decimal("12345678901234567.89"), 0.1]),
    ("json", "[1e999]", [Decimal("1e999")]),
    ("date", "2024-02-29", date(2024, 2, 29)),
    ("date", "infinity", "infinity"),
    ("date", "0044-03-15 BC", "0044-03-15 BC"),
    ("timestamp", "2024-01-02 03:04:05.06", datetime(2024, 1, 2, 3, 4, 5, 60000)),
    ("timestamp", "0044-03-15 01:02:03.123456 BC", "0044-03-15 01:02:03.123456 BC"),
    ("timestamp", "12024-01-02 03:04:05", "12024-01-02 03:04:05"),
    ("timestamptz", "2024-01-02 09:00+09", datetime(2024, 1, 2, tzinfo=UTC)),
    ("timestamptz", "-infinity", "-infinity"),
    ("time", "24:00", "24:00:00"),
    ("timetz", "01:02:03+05:30", clock(1, 2, 3, tzinfo=timezone(timedelta(hours=5.5)))),
    ("interval", "1 year 2 mons -3 days 100:00:00.5", timedelta(422, 360000.5)),
    ("interval", "-00:00:01.25", timedelta(seconds=-1.25)),
    ("interval", "170000000 years", "170000000 years"),
    ("mood", "glad", "glad"),
    ("mood[]", "{glad,NULL}", ["glad", None]),
    ("cents", "5", Decimal("5.00")),
    ("cents[]", "{5}", [Decimal("5.00")]),
    ("int[]", "[0:1][1:2]={{1,2},{3,NULL}}", [[1, 2], [3, None]]),
    ("int[]", "{}", []),
    ("text[]", r'{"NULL","","a,b","{","\"\\",é}', ["NULL", "", "a,b", "{", '"\\', "é"]),
    ("bytea[]", r'{"\\x01"}', [b"\1"]),
    ("box[]", "{(1,1),(0,0);(2,2),(0,0)}", ["(1,1),(0,0)", "(2,2),(0,0)"]),
    ("int4range", "[1,3]", "[1,4)"),
    ("tstzrange", "[2024-01-02 09:00+09,)", '["2024-01-02 00:00:00+00",)'),
    ("inet", "10.0.0.1", "10.0.0.1"),
    ("pair", "(1,x)", "(1,x)"),
]


def test_scan_snapshot_and_stream_give_the_same_values_whatever_the_settings(db):
    db.sql("CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN cents numeric(9, 2); CREATE TYPE pair AS (a int, b text)")
    db.sql(f"CREATE TABLE typed (id int PRIMARY KEY, {', '.join(f'c{n} {v[0]}' for n, v in enumerate(VALUES))})")
    db.connection.execute(f"INSERT INTO typed VALUES (1{', %s' * len(VALUES)})", [text for _, text, _ in VALUES])
    for setting in (
        "TimeZone = 'Asia/Tokyo'",
        "DateStyle = 'German'",
        "IntervalStyle = 'sql_standard'",
        "extra_float_digits = -3",
        "bytea_output = 'escape'",
        "client_encoding = 'LATIN1'",
        "standard_conforming_strings = off",
    ):
        db.sql(f"ALTER DATABASE {db.name} SET {setting}")
    follower = db.follow("typed")
    rows = [follower.rows["typed"][1,], *follower.source.scan("typed", follower.tables["typed"])]
    db.sql("UPDATE typed SET id = id")
    rows += [change.row for change in changes(follower)]
    assert [list(map(repr, row.values())) for row in rows] == [["1", *(repr(value) for *_, value in VALUES)]] * 3
    kinds = dict(zip(["id", *(name for name, *_ in VALUES)], follower.tables["typed"].columns.values(), strict=True))
    some = ["cents", "mood", "uuid", "char(3)", "bytea", "bool", "date", "int[]"]
    assert [kinds[name] for name in some] == ["number", "text", "text", "text", "bytes", "boolean", "date", "other"]


def test_odd_names_and_a_composite_key(db):
    table, name = '''"My Schema"."a.b'; {x} %s\\ ""é"""''', '''My Schema.a.b'; {x} %s\\ "é"'''
    db.sql(f'CREATE SCHEMA "My Schema"; CREATE TABLE {table} ("1" int, "x""; y" text, PRIMARY KEY ("x""; y", "1"))')
    db.sql(f"INSERT INTO {table} VALUES (1, 'a')")
    follower = db.follow(name, name="1_odd")
    assert follower.tables[name].key == ('x"; y', "1")
    db.sql(f'UPDATE {table} SET "1" = 2; DELETE FROM {table}')
    first, second = {"1": 1, 'x"; y': "a"}, {"1": 2, 'x"; y': "a"}
    assert changes(follower) == [Change(name, second, first), Change(name, None, second)]


def test_a_table_can_be_watched_under_two_names(db):
    follower = db.follow("items", "public.items")
    db.sql("INSERT INTO items VALUES (1, 'one')")
    assert [change.table for change in changes(follower)] == ["items", "public.items"]


def test_unwanted_and_generated_columns_are_left_out(db):
    db.sql("ALTER TABLE items ADD twice int GENERATED ALWAYS AS (id * 2) STORED, ADD n int")
    db.sql(f"INSERT INTO items VALUES (1, {LARGE})")
    follower = db.follower()
    assert list(follower.tables["items"].columns) == ["id", "text", "n"]
    follower.tables["items"] = replace(follower.tables["items"], columns={"id": "number", "n": "number"})
    assert changes(follower) == [Change("items", {"id": 1, "n": None})]
    db.sql("UPDATE items SET n = 5")
    assert changes(follower) == [Change("items", {"id": 1, "n": 5})]
    assert_equal_to_source(follower)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL", "USING INDEX items_pkey"])
def test_a_large_value_outlives_updates_of_other_columns_and_of_the_key(db, identity):
    db.sql(f"ALTER TABLE items ADD status text, REPLICA IDENTITY {identity}; INSERT INTO items VALUES (1, {LARGE})")
    follower = db.follow()
    db.sql("UPDATE items SET status = 'paid'; UPDATE items SET id = 2")
    is_partial = identity != "FULL"
    assert [(change.old, change.partial) for change in changes(follower)] == [
        (None, is_partial),
        ({"id": 1}, is_partial),
    ]
    assert len(follower.rows["items"][2,]["text"]) == 102_400
    assert_equal_to_source(follower)


def test_a_key_that_is_stored_out_of_line_is_in_every_update(db):
    db.sql("CREATE TABLE long (id text PRIMARY KEY, n int); ALTER TABLE long ALTER id SET STORAGE EXTERNAL")
    db.sql(f"INSERT INTO long VALUES (left({LARGE}, 2500), 1)")
    follower = db.follow("long")
    db.sql("UPDATE long SET n = 2")
    assert_equal_to_source(follower)


def test_truncation_cascades_and_upkeep_need_no_snapshot(db):
    db.sql("CREATE TABLE lines (id int PRIMARY KEY, item int REFERENCES items ON DELETE CASCADE)")
    db.sql("INSERT INTO items VALUES (1), (2); INSERT INTO lines VALUES (1, 1), (2, 2)")
    follower = db.follow("items", "lines")
    for upkeep in "VACUUM FULL items", "VACUUM FREEZE", "ANALYZE items", "CREATE INDEX ON items (text)":
        db.sql(upkeep)
    db.sql("DELETE FROM items WHERE id = 1; TRUNCATE items CASCADE")
    deletes = [Change("items", None, {"id": 1}), Change("lines", None, {"id": 1})]
    assert changes(follower) == [*deletes, Truncate("items"), Truncate("lines")]


def test_whatever_changes_rows_with_no_events_is_a_gap(db):
    db.sql("CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN moods mood[]; CREATE TYPE pair AS (a int, b moods)")
    db.sql("""ALTER TABLE items ADD pair pair; INSERT INTO items VALUES (1, 'one', '(1,{glad})')""")
    follower = db.follow()
    name = follower.name
    for statement in (
        "ALTER TABLE items ADD n int DEFAULT 5",
        "ALTER TABLE items ALTER n TYPE int USING n * 100",
        "ALTER TABLE items ALTER n TYPE text",
        "ALTER TABLE items RENAME n TO m",
        "ALTER TABLE items DROP m",
        "ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'",
        "ALTER TYPE pair ADD ATTRIBUTE c int",
        "ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (text)",
        "ALTER TABLE items RENAME TO old; CREATE TABLE items (LIKE old INCLUDING ALL)",
        "DROP TABLE items; CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (2)",
        f"ALTER PUBLICATION {name} DROP TABLE items; DELETE FROM items; ALTER PUBLICATION {name} ADD TABLE items",
        f"ALTER PUBLICATION {name} SET (publish = 'delete'); INSERT INTO items VALUES (3)",
        f"DROP PUBLICATION {name}; INSERT INTO items VALUES (4)",
    ):
        db.sql(statement)
        assert_gap(follower)


def test_no_change_is_given_on_top_of_rows_that_were_rewritten(db):
    follower = db.follow()
    db.sql("ALTER TABLE items ALTER text TYPE text USING upper(text); INSERT INTO items VALUES (1)")
    with pytest.raises(Gap, match="items"):
        follower.until(lambda event: isinstance(event, Change))


def test_changes_made_while_away_are_noticed(db):
    follower = db.follow()
    follower.stop()
    db.sql(f"ALTER PUBLICATION {follower.name} DROP TABLE items; INSERT INTO items VALUES (1)")
    db.sql(f"ALTER PUBLICATION {follower.name} ADD TABLE items")
    assert_gap_on_resuming(follower, follower.position, "publication")
    follower.stop()
    db.sql("ALTER TABLE items ALTER id TYPE int USING id + 1")
    assert follower.source.describe(["items"]) != follower.tables


def test_a_table_that_loses_its_key_is_no_longer_published(db):
    follower = db.follow()
    db.sql("ALTER TABLE items DROP CONSTRAINT items_pkey")
    with pytest.raises(Gap):
        follower.catch_up()
    db.sql("UPDATE items SET text = ''")


def test_a_table_that_loses_its_key_after_it_was_described_is_never_published(db):
    follower = db.follower()
    db.sql("ALTER TABLE items DROP CONSTRAINT items_pkey")
    with pytest.raises(Gap, match="primary key"):
        follower.step()
    assert db.created() == []


@pytest.mark.parametrize("is_streaming", [False, True])
def test_a_renamed_table_leaves_no_slot(db, is_streaming):
    follower = db.follow() if is_streaming else db.follower()
    db.sql("ALTER TABLE items RENAME TO other")
    if not is_streaming:
        db.sql("CREATE TABLE items (id int PRIMARY KEY)")
    with pytest.raises(Gap):
        follower.catch_up()
    assert db.created() == []


def test_a_maintainer_deposed_as_it_withdraws_leaves_its_successor_alone(db, monkeypatch):
    first, successors = db.follow(), []
    withdraw = source.Capture._withdraw

    def deposed(capture):
        successors.append(db.follow(name=first.name))
        withdraw(capture)

    monkeypatch.setattr(source.Capture, "_withdraw", deposed)
    db.sql("ALTER TABLE items DROP text")
    with pytest.raises(Gap):
        first.catch_up()
    db.sql("INSERT INTO items VALUES (1)")
    assert changes(successors[0]) == [Change("items", {"id": 1})]


def test_a_key_that_was_dropped_while_away_is_refused_with_the_way_out(db):
    follower = db.follow()
    follower.stop()
    db.sql("ALTER TABLE items DROP CONSTRAINT items_pkey")
    with pytest.raises(SourceError, match="waypost views drop"):
        follower.source.describe(["items"])
    with pytest.raises(Gap, match="primary key"):
        next(follower.source.capture(follower.name, follower.tables, follower.position))
    assert db.created() == []


def test_partitions_are_one_table(db):
    db.sql(PARTS)
    follower = db.follow("parts", "high")
    db.sql(f"UPDATE parts SET text = {LARGE}; UPDATE parts SET id = 12 WHERE id = 1; INSERT INTO parts VALUES (2, '')")
    assert_equal_to_source(follower)
    db.sql("TRUNCATE parts")
    assert changes(follower) == [Truncate("parts"), Truncate("high")]


def test_a_partition_that_comes_goes_or_is_truncated_is_a_gap(db):
    db.sql(PARTS)
    follower = db.follow("parts")
    for statement in (
        "TRUNCATE low",
        "ALTER TABLE parts DETACH PARTITION high",
        "ALTER TABLE parts ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
        "CREATE TABLE rest PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (99)",
        "DROP TABLE low, high, rest",
    ):
        db.sql(statement)
        assert_gap(follower, "parts")


def test_a_truncation_as_the_snapshot_begins_is_a_gap(db, monkeypatch):
    await_rows = connection.Link.await_rows

    def truncating(link, sql):
        if sql.startswith("LOCK"):
            db.sql("TRUNCATE items")
        return await_rows(link, sql)

    monkeypatch.setattr(connection.Link, "await_rows", truncating)
    with pytest.raises(Gap, match="truncated"):
        db.follow()


def test_tables_that_cannot_be_captured_are_refused_with_the_fix_and_unharmed(db):
    db.sql(PARTS + "ALTER TABLE low REPLICA IDENTITY NOTHING")
    db.sql("""
        CREATE TABLE keyless (id int);
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
        CREATE TABLE nameless (id int PRIMARY KEY); ALTER TABLE nameless REPLICA IDENTITY NOTHING;
        CREATE TABLE other (id int PRIMARY KEY, n int NOT NULL UNIQUE);
        ALTER TABLE other REPLICA IDENTITY USING INDEX other_n_key;
        CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY);
        CREATE TABLE derived (n int, id int GENERATED ALWAYS AS (n) STORED PRIMARY KEY);
        CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent);
        CREATE VIEW seen AS SELECT * FROM items""")
    for table, fix in {
        "keyless": "ALTER TABLE public.keyless ADD PRIMARY KEY",
        "deferred": "NOT DEFERRABLE",
        "nameless": "ALTER TABLE public.nameless REPLICA IDENTITY DEFAULT;",
        "other": "ALTER TABLE public.other REPLICA IDENTITY DEFAULT;",
        "parts": "ALTER TABLE public.low REPLICA IDENTITY DEFAULT;",
        "fleeting": "ALTER TABLE public.fleeting SET LOGGED;",
        "derived": "generated column",
        "parent": "inherit",
        "seen": "view",
        "pg_class": "not logged",
        "ITEMS": "no table",
        "items\0": "no table",
    }.items():
        with pytest.raises(SourceError, match=fix) as caught:
            PostgresSource(db.url).describe(["items", table])
        assert table.rstrip("\0") in str(caught.value)
    assert db.created() == []


def test_a_full_identity_with_a_generated_column_never_breaks_updates(db):
    db.sql("ALTER TABLE items ADD twice int GENERATED ALWAYS AS (id * 2) STORED, REPLICA IDENTITY FULL")
    if db.connection.info.server_version >= 180000:
        with pytest.raises(SourceError, match="REPLICA IDENTITY DEFAULT"):
            db.follow()
    else:
        follower = db.follow()
        db.sql("INSERT INTO items VALUES (1); UPDATE items SET id = 2")
        assert_equal_to_source(follower)


def test_a_plain_role_needs_only_what_the_refusals_say(db):
    url, role = db.role(), db.name
    db.sql("CREATE SCHEMA shop; ALTER TABLE items SET SCHEMA shop; INSERT INTO shop.items VALUES (1, 'hidden')")
    db.sql("ALTER TABLE shop.items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    for fix in (
        f"ALTER ROLE {role} REPLICATION;",
        f"GRANT CREATE ON DATABASE {db.name} TO {role};",
        f'GRANT USAGE ON SCHEMA "shop" TO {role};',
        f"GRANT SELECT ON shop.items TO {role};",
        f"ALTER ROLE {role} BYPASSRLS;",
        f"ALTER TABLE shop.items OWNER TO {role};",
    ):
        with pytest.raises(SourceError, match=fix):
            PostgresSource(url).describe(["shop.items"])
        db.sql(fix)
    first = db.follow("shop.items", url=url)
    second = db.follow("shop.items", url=url, name=first.name)
    assert len(second.rows["shop.items"]) == 1
    assert second.source.retained_bytes(second.name) >= 0
    second.close()
    assert db.created() == []


def test_a_server_without_logical_decoding_is_refused(postgres):
    with pytest.raises(SourceError, match="ALTER SYSTEM SET wal_level = logical;"):
        PostgresSource(postgres.url()).describe([])


def test_a_pooler_is_refused(server):
    servers.need("pgbouncer")
    with servers.PgBouncer(server) as pooler, pytest.raises(SourceError, match="pooler"):
        PostgresSource(pooler.url()).describe([])


def test_a_proxy_that_makes_up_process_ids_is_accepted(db):
    db.sql("INSERT INTO items VALUES (1)")
    with Proxy(db.server.port) as proxy:
        follower = db.follow(url=(url := f"{db.server.url(db.name, port=proxy.port)}?{PLAIN}"))
        db.sql("INSERT INTO items VALUES (2)")
        assert changes(follower) == [Change("items", {"id": 2, "text": None})]
        follower.stop()
        with connection.Link(addresses.parse(url).server) as link:  # a snapshot looks for whom this id blocks
            assert db.sql(f"SELECT datname FROM pg_stat_activity WHERE pid = {link.pid}") == [(db.name,)]


def test_no_error_shows_a_password(server, relay):
    relay.refuse()
    for url in server.url(password="hunter2x"), server.url(password="hunter2x", port=relay.port):
        with pytest.raises(SourceError, match="cannot be reached") as caught:
            PostgresSource(url).describe(["items"])
        assert "hunter2x" not in str(caught.value)
    with pytest.raises(UsageError) as caught:
        PostgresSource(f"postgresql://me:hunter2x@%@127.0.0.1:{relay.port}/db")
    assert "hunter2x" not in str(caught.value)


def test_a_barrier_waits_for_asynchronous_commits(db):
    db.sql(f"SET synchronous_commit = off; ALTER DATABASE {db.name} SET synchronous_commit = off")
    follower = db.follow()
    for count in range(20):
        db.sql(f"INSERT INTO items VALUES ({count})")
        assert len(changes(follower)) == 1


def test_barriers_of_many_threads_are_all_reached_and_those_of_others_never(db):
    follower, other = db.follow(), db.follow()
    other.source.barrier("theirs")
    db.sql(r"SELECT pg_logical_emit_message(false, 'app', '\xff'::bytea)")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(follower.source.barrier, tokens := [f"t{count}" for count in range(50)]))
    follower.catch_up()
    assert sorted([event.token for event in follower.events if isinstance(event, Reached)][:-1]) == sorted(tokens)


def test_the_slot_advances_while_only_other_tables_are_busy(db, monkeypatch):
    monkeypatch.setattr(source, "_IDLE_COMMIT_SECONDS", 0)
    follower = db.follow()
    db.sql("CREATE TABLE busy AS SELECT generate_series(1, 20000)")
    assert follower.source.retained_bytes(follower.name) > 1_000_000

    def is_released(event):
        if isinstance(event, Commit):
            follower.source.acknowledge(event.position)
        elif event is None:
            db.sql("CHECKPOINT")
            follower.source.barrier("heartbeat")
        return follower.source.retained_bytes(follower.name) < 500_000

    follower.until(is_released)
    assert all(isinstance(event, Commit | Reached) for event in follower.events)
    follower.close()
    assert follower.source.retained_bytes(follower.name) is None
    assert db.created() == []


def test_saving_positions_in_the_same_database_does_not_feed_itself(db, monkeypatch):
    monkeypatch.setattr(source, "_IDLE_COMMIT_SECONDS", 3600)
    follower = db.follow(url=f"{db.url}?schema=store")
    db.sql("CREATE TABLE positions (position text)")
    for _ in range(3):
        db.sql(f"INSERT INTO positions VALUES ('{follower.position}')")
        assert follower.step() is None


def test_a_position_that_the_slot_cannot_serve_is_a_gap(db):
    follower = db.follow()
    older = follower.position
    db.sql("INSERT INTO items VALUES (1)")
    follower.catch_up()
    follower.source.acknowledge(follower.position)
    lsn = int(follower.position.partition("-")[0], 16)
    db.until(f"SELECT confirmed_flush_lsn - '0/0' = {lsn} FROM pg_replication_slots WHERE database = '{db.name}'")
    assert_gap_on_resuming(follower, older, "moved past")
    assert_gap_on_resuming(follower, "FFFF" + follower.position, "ends before")
    assert_gap_on_resuming(follower, older, "another server")
    assert_gap_on_resuming(follower, "binlog.1:4", "another server")
    follower.stop()
    db.until(f"SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{follower.name}'")
    db.sql(f"SELECT pg_drop_replication_slot('{follower.name}')")
    assert_gap_on_resuming(follower, follower.position, "slot .* dropped")


def test_an_invalidated_slot_is_a_gap(db):
    follower = db.follow()
    follower.stop()
    try:
        for setting in "max_slot_wal_keep_size", "wal_keep_size":
            db.sql(f"ALTER SYSTEM SET {setting} = 0")
        db.sql("SELECT pg_reload_conf()")
        while db.sql(f"SELECT wal_status FROM pg_replication_slots WHERE database = '{db.name}'") != [("lost",)]:
            db.sql("INSERT INTO items SELECT count(*) FROM items; SELECT pg_switch_wal(); CHECKPOINT")
    finally:
        db.sql("ALTER SYSTEM RESET ALL")
        db.sql("SELECT pg_reload_conf()")
    assert follower.source.retained_bytes(follower.name) == 0
    assert_gap_on_resuming(follower, follower.position, "invalidated")


@pytest.mark.parametrize("inside", ["snapshot", "transaction"])
def test_a_frozen_maintainer_with_a_full_socket_is_replaced(db, inside):
    first = db.follower() if inside == "snapshot" else db.follow()
    db.sql("INSERT INTO items SELECT n, repeat('x', 40000) FROM generate_series(1, 1000) n")
    first.until(lambda event: isinstance(event, Change))
    db.until("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event ~* 'ClientWrite|WalSenderWriteData'")
    second = db.follower(name=first.name)
    second.resume(first.position)
    assert len(changes(second)) >= 999
    assert len(second.rows["items"]) == 1000
    with pytest.raises(SourceError):
        first.until(lambda event: isinstance(event, Commit))


def test_the_servers_timeouts_do_not_end_a_paused_capture(db):
    db.sql("INSERT INTO items SELECT n, repeat('x', 40000) FROM generate_series(1, 500) n")
    follower = db.follower()
    for name in "wal_sender", "statement", "idle_session", "idle_in_transaction_session":
        db.sql(f"ALTER DATABASE {db.name} SET {name}_timeout = '1s'")
    follower.until(lambda event: isinstance(event, Change))
    streaming = db.follow()
    time.sleep(1.3)
    for each in follower, streaming:
        each.catch_up()
        assert len(each.rows["items"]) == 500


def test_a_snapshot_gives_way_to_a_migration(db, monkeypatch):
    monkeypatch.setattr(source, "_BLOCKING_CHECK_SECONDS", 0)
    follower = db.follower()
    follower.until(lambda event: isinstance(event, Snapshot))
    with ThreadPoolExecutor(1) as pool, contextlib.closing(follower._capture):
        migration = pool.submit(db.connect(autocommit=True).execute, "ALTER TABLE items ADD n int")
        db.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        with pytest.raises(Gap, match="gave way"):
            follower.step()
        migration.result(60)


@pytest.mark.parametrize("rows", [0, 1000] if sys.platform == "linux" else [0])
def test_the_server_ends_the_snapshot_of_a_frozen_maintainer(db, monkeypatch, rows):
    monkeypatch.setattr(source, "_READER_PATIENCE", "2s")
    db.sql(f"INSERT INTO items SELECT n, repeat('x', 40000) FROM generate_series(1, {rows}) n")
    db.follower().until(lambda event: isinstance(event, Change if rows else Snapshot))
    db.sql("SET lock_timeout = '30s'; ALTER TABLE items ADD n int")


def test_a_snapshot_waits_for_an_open_transaction_however_long(db, monkeypatch):
    writer = db.connect()
    writer.execute("INSERT INTO items VALUES (1, 'late')")
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 2)
    follower = db.follower()
    assert [follower.step() for _ in range(22)] == [None] * 22
    writer.commit()
    assert changes(follower) == [Change("items", {"id": 1, "text": "late"})]


def test_a_lost_connection_is_an_error_and_nothing_is_lost_or_doubled(db, relay):
    follower = db.follow(url=db.server.url(db.name, port=relay.port))
    db.sql("INSERT INTO items SELECT generate_series(1, 1000)")
    follower.until(lambda event: isinstance(event, Change))
    position = follower.position
    relay.cut()
    with pytest.raises(SourceError):
        follower.source.barrier("lost")
    with pytest.raises(SourceError):
        follower.until(lambda _: False)
    follower.events.clear()
    follower.resume(position)
    follower.catch_up()
    assert [event.row["id"] for event in follower.events if isinstance(event, Change)] == list(range(1, 1001))


def test_a_silent_server_is_an_error(db, relay, monkeypatch):
    follower = db.follow(url=db.server.url(db.name, port=relay.port))
    relay.stall()
    with monkeypatch.context() as patch:
        patch.setattr(connection, "SILENCE_SECONDS", 0.2)
        patch.setitem(connection._DEFAULTS, "connect_timeout", "2")
        with pytest.raises(SourceError, match="not answered"):
            follower.source.barrier("unheard")
        with pytest.raises(SourceError):
            follower.until(lambda _: False)
    relay.stall(False)
    db.sql("INSERT INTO items VALUES (1)")
    follower.resume(follower.position)
    assert_equal_to_source(follower)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_it_lets_the_server_go_and_resumes_after_a_restart(db, how):
    follower = db.follow()
    follower.source.acknowledge(follower.position)
    db.sql("INSERT INTO items VALUES (1)")
    follower.catch_up()
    with ThreadPoolExecutor(1) as pool:
        ending = pool.submit(getattr(db.server, how))
        with pytest.raises(SourceError):
            follower.until(lambda _: False)
        ending.result()
    db.server.start()
    db.reconnect()
    db.sql("INSERT INTO items VALUES (2)")
    follower.events.clear()
    follower.resume(follower.position)
    follower.catch_up()
    assert [event.row["id"] for event in follower.events if isinstance(event, Change)] == [2]


@pytest.fixture
def own_db():
    servers.need(BUILD)
    with servers.Postgres(settings={"wal_level": "logical"}, build=BUILD) as server, contextlib.ExitStack() as cleanup:
        yield Database(server, cleanup)


@pytest.mark.parametrize("writes", ["other rows", "the same rows", "other tables"])
def test_a_disk_image_with_its_slot_is_a_gap_even_once_its_log_is_longer(own_db, writes):
    db, follower = own_db, own_db.follow()
    follower.stop()
    db.server.save_image()
    db.reconnect()
    follower.resume(follower.position)
    db.sql("INSERT INTO items VALUES (1, 'lost')")
    follower.until(lambda event: isinstance(event, Commit) and follower.rows["items"])
    follower.stop()
    db.server.restore_image()
    db.reconnect()
    if writes != "other tables":
        db.sql(f"INSERT INTO items VALUES ({1 if writes == 'the same rows' else 2}, 'kept')")
    db.sql("CREATE TABLE busy AS SELECT generate_series(1, 20000)")
    with pytest.raises(Gap, match="restored from a backup"):
        follower.resume(follower.position)
        follower.catch_up()
    follower.resume(None)
    assert_equal_to_source(follower)


def test_a_promoted_standby_is_a_gap(own_db):
    follower, standby = own_db.follow(), own_db.server.standby(synchronous=False)
    standby.promote()
    own_db.sql("INSERT INTO items VALUES (1, 'lost')")
    follower.catch_up()
    standby.sql("CREATE TABLE busy AS SELECT generate_series(1, 20000)", own_db.name)
    successor = own_db.follower(url=standby.url(own_db.name), name=follower.name)
    assert_gap_on_resuming(successor, follower.position, "another server")


@pytest.mark.parametrize("write", ["INSERT INTO items VALUES (2)", "TRUNCATE items"])
def test_the_last_transaction_is_not_given_twice(db, write):
    follower = db.follow()
    db.sql(write)
    follower.until(lambda event: isinstance(event, Change | Truncate))
    follower.until(lambda event: isinstance(event, Commit))
    follower.source.acknowledge(follower.position)
    db.sql("INSERT INTO items VALUES (3)")
    assert changes_after(follower, follower.position) == [Change("items", {"id": 3, "text": None})]


def test_a_position_that_names_no_transaction_is_followed_on_from(db):
    follower = db.follow()
    follower.stop()
    [(end,)] = db.sql("SELECT (pg_current_wal_lsn() - '0/0')::bigint")
    db.sql("INSERT INTO items VALUES (1)")
    position = f"{end:X}-{follower.position.split('-')[1]}"
    assert changes_after(follower, position) == [Change("items", {"id": 1, "text": None})]


def test_a_large_snapshot_and_transaction_are_not_held_in_memory(db):
    db.sql("INSERT INTO items SELECT n, repeat('x', 1000) FROM generate_series(1, 10000) n; ANALYZE items")
    follower = db.follower()
    follower.until(lambda event: isinstance(event, Snapshot))
    assert follower.events[0].expected_rows == 10000
    db.sql("UPDATE items SET text = text || 'y'")
    tracemalloc.start()
    try:
        rows = (event for event in follower._capture if isinstance(event, Change))
        assert sum(len(next(rows).row["text"]) for _ in range(20000)) == 20_010_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
