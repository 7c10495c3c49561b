"""The MySQL and MariaDB source, against real servers. MySQL gets the tests of what it does differently."""

import contextlib
import random
import secrets
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pymysql
import pytest

from waypost._errors import SourceError
from waypost._views.sources.mysql import services, source
from waypost._views.sources.mysql.binlog import Event
from waypost._views.sources.mysql.source import MySQLSource
from waypost._views.sources.mysql.transactions import Transactions, truncated_table
from waypost._views.sources.protocol import Change, Commit, Gap, Reached, Snapshot, Truncate
from waypost.testing._source_contract import Follower, SourceContract

from support import servers
from support.mysql_servers import MariaDB, MySQL
from support.relay import Relay

pytestmark = pytest.mark.slow
on_both = pytest.mark.parametrize("db", ["mariadb", "mysql"], indirect=True)
on_mysql = pytest.mark.parametrize("db", ["mysql"], indirect=True)


class Database:
    def __init__(self, server):
        self.server = server
        self.name = server.new_database().rpartition("/")[2]
        self.cleanup = contextlib.ExitStack()
        self.sql("CREATE TABLE items (id INT PRIMARY KEY, text LONGTEXT)")

    def sql(self, statements):
        return self.server.sql(statements, self.name)

    def source(self, options="", **how):
        """Without TLS, for which each connection would load the system's certificates."""
        return MySQLSource(f"{self.server.url(self.name, **how)}?ssl_disabled=true{options}")

    def follow(self, *tables, source=None, name=None):
        follower = Follower(source or self.source(), tables or ["items"], name)
        self.cleanup.callback(follower.close)
        follower.catch_up()
        follower.events.clear()
        return follower

    def reset_log(self):
        self.sql("RESET MASTER" if isinstance(self.server, MariaDB) else "RESET BINARY LOGS AND GTIDS")


@pytest.fixture(scope="module")
def mariadb():
    servers.need("mariadb")
    with MariaDB({"default_time_zone": "-07:00", "max_allowed_packet": "64M"}) as server:
        yield server


@pytest.fixture(scope="module")
def mysql():
    servers.need("mysql")
    with MySQL({"default_time_zone": "-07:00"}) as server:
        yield server


@pytest.fixture
def db(request):
    database = Database(request.getfixturevalue(getattr(request, "param", "mariadb")))
    with database.cleanup:
        yield database


@pytest.fixture(autouse=True)
def _no_rechecks(monkeypatch):
    """Or one could find an altered table before the log does, and give another reason."""
    monkeypatch.setattr(source, "_RECHECK_SECONDS", 1000)


@pytest.fixture
def own_db():
    """On a server that the test may stop."""
    servers.need("mariadb")
    with MariaDB() as server:
        database = Database(server)
        with database.cleanup:
            yield database


def assert_equals_source(follower):
    follower.catch_up()
    for name, table in follower.tables.items():
        scanned = sorted(map(repr, follower.source.scan(name, table)))
        assert sorted(map(repr, follower.rows[name].values())) == scanned, name


def assert_gap(follower, why):
    """And that a new snapshot mends it."""
    with pytest.raises(Gap, match=why):
        follower.catch_up()
    follower.resume(None)
    assert_equals_source(follower)


def changes(follower):
    follower.catch_up()
    found = [event for event in follower.events if isinstance(event, Change | Truncate | Snapshot)]
    follower.events.clear()
    return found


@on_both
class TestContract(SourceContract):
    @pytest.fixture(autouse=True)
    def _database(self, db):
        self.db = db

    def source(self):
        return self.db.source()

    def write(self, texts):
        with self.db.server.connect(self.db.name) as connection, connection.cursor() as cursor:
            connection.begin()
            kept = [item for item in texts.items() if item[1] is not None]
            cursor.executemany("REPLACE INTO items VALUES (%s, %s)", kept)
            cursor.executemany("DELETE FROM items WHERE id = %s", [[key] for key in texts if texts[key] is None])
            connection.commit()


TYPES = {
    "TINYINT": {"-128": -128, "127": 127},
    "TINYINT UNSIGNED": {"255": 255},
    "BOOLEAN": {"TRUE": 1},
    "SMALLINT": {"-32768": -32768},
    "MEDIUMINT": {"-8388608": -8388608},
    "MEDIUMINT UNSIGNED": {"16777215": 16777215},
    "INT(6) ZEROFILL": {"42": 42, "4294967295": 4294967295},
    "BIGINT": {str(-(2**63)): -(2**63)},
    "BIGINT UNSIGNED": {str(2**64 - 1): 2**64 - 1},
    "DECIMAL(10, 2)": {text: Decimal(text) for text in ("0.00", "-0.01", "19.90", "-99999999.99")},
    "DECIMAL(9, 0) ZEROFILL": {"100": Decimal(100)},
    "DECIMAL(65, 30)": {text: Decimal(text) for text in (f"-{'1234567' * 5}.{'987' * 10}", f"0.{'0' * 29}1")},
    "FLOAT": {"0.1": 0.1, "16777216": 16777216.0, "1.2345678": 1.2345678, "-3.4028234e38": -3.4028235e38},
    "FLOAT(7, 2)": {"19.99": 19.99},
    "DOUBLE": {"0.1e0 + 0.2e0": 0.1 + 0.2, "-0e0": 0.0, "-1.2345678901234567e-300": -1.2345678901234567e-300},
    "BIT(1)": {"1": 1, "0": 0},
    "BIT(13)": {"4097": 4097},
    "BIT(64)": {str(2**64 - 1): 2**64 - 1},
    "YEAR": {"0": 0, "1901": 1901, "2155": 2155},
    "DATE": {"'2024-02-29'": date(2024, 2, 29), "'0000-00-00'": "0000-00-00", "'2024-00-00'": "2024-00-00"},
    "DATETIME": {"'9999-12-31 23:59:59'": datetime(9999, 12, 31, 23, 59, 59), "0": "0000-00-00 00:00:00"},
    "DATETIME(3)": {
        "'2024-03-10 02:30:00.12'": datetime(2024, 3, 10, 2, 30, 0, 120000),
        "'2024-02-31 01:02:03.5'": "2024-02-31 01:02:03.500000",
        "0": "0000-00-00 00:00:00",
    },
    "TIMESTAMP NULL": {"'2024-06-01 05:30:00'": datetime(2024, 6, 1, tzinfo=UTC), "0": "0000-00-00 00:00:00"},
    "TIMESTAMP(6) NULL": {"'2038-01-19 08:44:07.999999'": datetime(2038, 1, 19, 3, 14, 7, 999999, UTC)},
    "TIME": {"'-838:59:59'": -timedelta(hours=839, seconds=-1), "0": timedelta()},
    "TIME(1)": {"'-00:00:00.1'": timedelta(seconds=-0.1), "'25:00:00.9'": timedelta(hours=25, seconds=0.9)},
    "TIME(4)": {"'-00:00:01.0001'": timedelta(seconds=-1.0001)},
    "TIME(6)": {"'-12:00:00.000001'": -timedelta(hours=12, microseconds=1)},
    "CHAR(5)": {"'é  '": "é", "''": ""},
    "CHAR(255)": {"REPEAT('😀', 255)": "😀" * 255},
    "CHAR(5) CHARSET utf16": {"'a😀 '": "a😀"},
    "VARCHAR(5)": {"'a\\0 '": "a\0 "},
    "VARCHAR(300) CHARSET latin1": {"'é€'": "é€", "x'81'": "\x81"},
    "VARCHAR(9) CHARSET cp1251": {"'да'": "да"},
    "VARCHAR(9) COLLATE utf8mb4_bin": {"'É'": "É"},
    "TINYTEXT": {"'😀'": "😀"},
    "MEDIUMTEXT": {"REPEAT('é', 70000)": "é" * 70000},
    "BINARY(4)": {"'a '": b"a \0\0", "''": bytes(4)},
    "VARBINARY(4)": {"x'ff00'": b"\xff\0"},
    "BLOB": {"x'00ff'": b"\0\xff"},
    "ENUM('a', 'it''s', '😀')": {"2": "it's", "3": "😀", "'none of them'": ""},
    "ENUM('é') CHARSET latin1": {"'é'": "é"},
    "ENUM('é', 'b') CHARSET utf16": {"'é'": "é"},
    "SET('z', 'é', 'a') CHARSET latin1": {"'a,z,é'": ["z", "é", "a"], "''": []},
    "POINT": {"POINT(0, 0)": bytes(4) + b"\1\1" + bytes(19)},
    "JSON": {
        """'{"a": [1, -70000, 1.0, 18446744073709551615, true, null], "é": {"": "😀"}}'""": {
            "a": [1, -70000, 1.0, 2**64 - 1, True, None],
            "é": {"": "😀"},
        },
        "JSON_ARRAY(REPEAT('x', 70000), 70000, JSON_OBJECT())": ["x" * 70000, 70000, {}],
        "JSON_ARRAY(19.90, CAST(7 AS DECIMAL), DATE '2024-02-29')": [19.9, 7, "2024-02-29"],
        "'\"text\"'": "text",
        "JSON_ARRAY(12345678901234567.890, 0.1e0 + 0.2e0)": [Decimal("12345678901234567.890"), 0.1 + 0.2],
        "'null'": None,
    },
}
UUIDS = ("123e4567-e89b-12d3-a456-426655440000", "f47ac10b-58cc-4372-a567-0e02b2c3d479", str(UUID(int=0)))
OWN_TYPES = {
    MariaDB: {
        "UUID": {f"'{text}'": UUID(text) for text in UUIDS},
        "INET4": {"'192.0.2.0'": "192.0.2.0"},
        "INET6": {"'2001:db8::'": "2001:db8::"},
    },
    MySQL: {
        "JSON NULL": {
            "JSON_ARRAY(TIME '-01:02:03.5', TIMESTAMP '2024-01-02 03:04:05', x'cafe')": [
                "-01:02:03.500000",
                "2024-01-02 03:04:05.000000",
                "base64:type15:yv4=",
            ]
        }
    },
}


@pytest.fixture
def host_in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@on_both
def test_each_type_has_one_value_from_scan_snapshot_and_stream(db, host_in_tokyo):
    types = TYPES | OWN_TYPES[type(db.server)]
    names = {declared: f"c{number}" for number, declared in enumerate(types)}
    db.sql(f"CREATE TABLE t (id INT PRIMARY KEY, {', '.join(f'{names[declared]} {declared}' for declared in types)})")
    streamed = db.follow("t")
    expected = []
    for number in range(7):
        pairs = [[*values.items(), *[("NULL", None)] * 7][number] for values in types.values()]
        expected.append([value for _, value in pairs])
        db.sql(
            "SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+05:30';"
            f"INSERT INTO t VALUES ({number}, {', '.join(literal for literal, _ in pairs)})"
        )
    streamed.catch_up()
    scanned = streamed.source.scan("t", streamed.tables["t"])
    for rows in streamed.rows["t"].values(), db.follow("t").rows["t"].values(), scanned:
        for row, values in zip(rows, expected, strict=True):
            for declared, value in zip(types, values, strict=True):
                assert repr(row[names[declared]]) == repr(value), declared


@on_both
def test_odd_names_composite_keys_and_a_key_that_changes_only_its_case(db):
    table, quoted = "a.b `%s'é", "`a.b ``%s'é`"
    db.sql(f"CREATE TABLE {quoted} (`x%``` INT, `select` VARCHAR(9), `é` INT, PRIMARY KEY (`select`, `x%```))")
    db.sql(f"INSERT INTO {quoted} VALUES (1, 'abc', 2)")
    follower = db.follow(table)
    assert follower.tables[table].key == ("select", "x%`")
    assert follower.tables[table].columns == {"x%`": "number", "select": "text", "é": "number"}
    db.sql(f"UPDATE {quoted} SET `select` = 'ABC'; TRUNCATE {quoted}")
    moved = Change(table, {"x%`": 1, "select": "ABC", "é": 2}, {"select": "abc", "x%`": 1})
    assert changes(follower) == [moved, Truncate(table)]


@on_both
def test_generated_invisible_and_hidden_columns(db):
    index = (
        "UNIQUE (text)" if isinstance(db.server, MariaDB) else "INDEX ((id + 1)), INDEX ((CAST(j AS UNSIGNED ARRAY)))"
    )
    db.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, text TEXT, j JSON, v INT AS (id * 2) VIRTUAL, s INT AS (id * 3) STORED,"
        f"i INT DEFAULT 7 INVISIBLE, {index})"
    )
    follower = db.follow("t")
    db.sql("INSERT INTO t (id, text, j) VALUES (1, 'a', '[1]'), (2, 'b', '[2]'), (3, 'c', '[]')")
    db.sql("UPDATE t SET text = 'z' WHERE id = 1; DELETE FROM t WHERE id = 2")
    assert_equals_source(follower)
    assert follower.rows["t"][1,] == {"id": 1, "text": "z", "j": [1], "s": 3, "i": 7}
    assert "v" not in follower.tables["t"].columns


def test_a_large_value_is_kept_when_another_column_changes(db):
    db.sql("ALTER TABLE items ADD status INT")
    follower = db.follow()
    db.sql("INSERT INTO items VALUES (1, REPEAT('x', 17000000), 0); UPDATE items SET status = 1")
    assert [(len(change.row["text"]), change.row["status"]) for change in changes(follower)] == [
        (17_000_000, 0),
        (17_000_000, 1),
    ]


def test_columns_that_are_left_out_are_not_given(db):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, item INT REFERENCES items (id) ON DELETE SET NULL, secret TEXT, n INT)")
    db.sql("INSERT INTO items VALUES (1, ''); INSERT INTO t VALUES (1, 1, 'secret', 1)")
    source = db.source()
    table = replace(source.describe(["t"])["t"], columns={"id": "number", "n": "number"})
    source.describe = lambda _: {"t": table}
    follower = db.follow("t", source=source)
    assert [*follower.rows["t"].values()] == [*source.scan("t", table)] == [{"id": 1, "n": 1}]
    db.sql("UPDATE t SET n = 2; DELETE FROM items")
    assert changes(follower) == [Change("t", {"id": 1, "n": 2})]


def test_memory_stays_bounded_through_a_large_transaction_and_snapshot(db):
    follower = db.follow()
    db.sql("INSERT INTO items SELECT seq, REPEAT('x', 2000) FROM seq_1_to_10000; ANALYZE TABLE items")
    for position in follower.position, None:
        with contextlib.closing(follower.source.capture("large", follower.tables, position)) as capture:
            tracemalloc.start()
            db.cleanup.callback(tracemalloc.stop)
            count = 0
            while not isinstance(event := next(capture), Commit) or not count:
                count += isinstance(event, Change)
                assert not isinstance(event, Snapshot) or event.expected_rows > 1000
            assert count == 10_000
            assert tracemalloc.get_traced_memory()[1] < 2_000_000
            tracemalloc.stop()


def test_a_capture_that_ends_inside_a_snapshot_or_a_statement_loses_and_doubles_nothing(db):
    follower = db.follow()
    db.sql("INSERT INTO items SELECT seq, REPEAT('x', 100) FROM seq_1_to_1000")
    follower.until(lambda event: isinstance(event, Change) and event.row["id"] == 500)
    follower.events.clear()
    follower.resume(follower.position)
    assert [change.row["id"] for change in changes(follower)] == list(range(1, 1001))
    follower.resume(None)
    follower.until(lambda event: isinstance(event, Change))
    follower.resume(None)
    assert_equals_source(follower)


def test_the_position_advances_while_only_other_tables_change(db):
    follower, other = db.follow(), Database(db.server)
    before = follower.position
    other.sql("INSERT INTO items VALUES (1, 'elsewhere')")
    follower.until(lambda _: follower.position != before)
    assert changes(follower) == []


@on_both
def test_a_capture_resumes_from_every_position_across_log_files(db):
    follower = db.follow()
    positions = [follower.position]
    follower.on_commit = lambda: positions.append(follower.position)
    db.sql("FLUSH BINARY LOGS; SET GLOBAL binlog_checksum = NONE; INSERT INTO items VALUES (1, '')")
    db.sql("SET GLOBAL binlog_checksum = CRC32")
    follower.catch_up()
    db.sql("UPDATE items SET text = 'last'")
    follower.on_commit = bool
    for position in positions:
        follower.resume(position)
        assert changes(follower)[-1] == Change("items", {"id": 1, "text": "last"})


def test_a_second_capture_takes_over_from_a_frozen_one(db):
    frozen = db.follow()
    heir = db.follow(name=frozen.name)
    heir.resume(frozen.position)
    db.sql("INSERT INTO items VALUES (1, '')")
    assert changes(heir) == changes(frozen) == [Change("items", {"id": 1, "text": ""})]


def test_a_barrier_wakes_an_idle_capture(db, monkeypatch):
    monkeypatch.setattr(source, "_TICK_SECONDS", 1000)
    follower = db.follow()
    with ThreadPoolExecutor(1) as pool:
        reached = pool.submit(follower.until, lambda event: event == Reached("c"))
        for token in "abc":
            follower.source.barrier(token)
        reached.result()
    assert [event.token for event in follower.events if isinstance(event, Reached)] == ["a", "b", "c"]


def test_a_consumer_may_pause_for_longer_than_the_server_would_wait(db):
    db.sql("SET GLOBAL net_write_timeout = 1")
    db.cleanup.callback(db.sql, "SET GLOBAL net_write_timeout = DEFAULT")
    streaming = db.follow()
    db.sql("INSERT INTO items SELECT seq, REPEAT('x', 100000) FROM seq_1_to_200")
    loading = db.cleanup.enter_context(contextlib.closing(Follower(db.source(), ["items"])))
    loading.until(lambda event: isinstance(event, Change))
    time.sleep(1.5)
    for follower in streaming, loading:
        follower.catch_up()
        assert len(follower.rows["items"]) == 200


@on_mysql
def test_a_snapshot_waits_for_no_writer_and_misses_none(db):
    with db.server.connect(db.name) as writer:
        writer.query("BEGIN")
        writer.query("INSERT INTO items VALUES (1, 'open')")
        follower = db.follow()
        writer.commit()
    assert changes(follower) == [Change("items", {"id": 1, "text": "open"})]


@on_mysql
def test_a_snapshot_starts_again_if_a_cascade_may_or_may_not_be_in_it(db, monkeypatch):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES items (id) ON DELETE CASCADE)")
    db.sql("INSERT INTO items VALUES (1, ''), (2, ''); INSERT INTO t VALUES (1), (2)")
    meanwhile = ["INSERT INTO items VALUES (3, ''); INSERT INTO t VALUES (3)", "DELETE FROM items WHERE id = 1"]
    begin = source.consistent_read

    def slowly(connection):
        start, _ = begin(connection)
        db.sql(meanwhile.pop())
        return start, connection.end_of_log()

    monkeypatch.setattr(source, "consistent_read", slowly)
    follower = db.cleanup.enter_context(contextlib.closing(Follower(db.source(), ["t"])))
    follower.until(lambda event: isinstance(event, Commit))
    assert [*follower.rows["t"]] == [(2,), (3,)]


FAMILY = """
CREATE TABLE a (id INT PRIMARY KEY, code VARCHAR(9) UNIQUE);
CREATE TABLE b (id INT PRIMARY KEY, a INT, up INT,
    FOREIGN KEY (a) REFERENCES a (ID) ON DELETE CASCADE ON UPDATE CASCADE,
    FOREIGN KEY (up) REFERENCES b (id) ON DELETE CASCADE);
CREATE TABLE c (b INT, n INT, code VARCHAR(9), PRIMARY KEY (b, n),
    FOREIGN KEY (b) REFERENCES b (id) ON DELETE CASCADE ON UPDATE CASCADE,
    FOREIGN KEY (code) REFERENCES a (code) ON DELETE SET NULL ON UPDATE CASCADE);
CREATE TABLE d (id INT PRIMARY KEY, b INT, n INT,
    FOREIGN KEY (b, n) REFERENCES c (b, n) ON DELETE SET NULL ON UPDATE CASCADE)
"""


@on_both
@pytest.mark.parametrize("watched", ["abcd", "d"])
def test_random_cascades_are_followed_without_a_snapshot(db, watched):
    db.sql(FAMILY)
    follower, dice = db.follow(*watched), random.Random(7)
    writes = [
        "INSERT IGNORE INTO a VALUES ({0}, 'k{0}')",
        "INSERT IGNORE INTO b VALUES ({0}, {1}, NULL), ({1}, {2}, {0})",
        "INSERT IGNORE INTO c SELECT id, {0} % 2, (SELECT code FROM a WHERE id = {1}) FROM b",
        "REPLACE INTO d SELECT b * 2 + n, b, n FROM c",
    ] * 2 + [
        "DELETE FROM a WHERE id = {0}",
        "DELETE FROM b WHERE id IN ({0}, {1})",
        "REPLACE INTO a VALUES ({0}, 'k{1}')",
        "UPDATE IGNORE a SET id = {0} WHERE id = {1}",
        "UPDATE IGNORE a SET code = ELT({0}, UPPER(code), LOWER(code), 'x', 'y') WHERE id = {1}",
        "UPDATE IGNORE b SET id = {0} WHERE id = {1}",
        "UPDATE IGNORE c SET n = n + 2 WHERE b = {0}",
    ]
    for number in range(12):
        with db.server.connect(db.name) as session:
            for _ in range(30):
                with contextlib.suppress(pymysql.OperationalError):  # A cascade may collide with a key.
                    session.query(dice.choice(writes).format(*dice.choices(range(1, 7), k=3)))
        assert_equals_source(follower)
        if number % 4 == 0:
            follower.resume(follower.position)
    assert any(change.partial for change in changes(follower))


@pytest.fixture
def family(db):
    db.sql(FAMILY)
    db.sql("INSERT INTO a VALUES (1, 'one'), (2, 'two'); INSERT INTO b VALUES (1, 1, NULL)")
    db.sql("INSERT INTO c VALUES (1, 1, 'two')")
    return db.follow("c")


def test_a_cascade_is_part_of_its_parents_transaction(db, family):
    follower, sizes = db.follow("a", "c"), set()
    follower.on_commit = lambda: sizes.add((len(follower.rows["a"]), len(follower.rows["c"])))
    db.sql("DELETE FROM a WHERE id = 1")
    assert changes(follower) == [Change("c", None, {"b": 1, "n": 1}), Change("a", None, {"id": 1})]
    assert sizes - {(2, 1)} == {(1, 0)}


@on_both
def test_nothing_cascades_without_foreign_key_checks(db, family):
    db.sql("SET foreign_key_checks = 0; DELETE FROM a; TRUNCATE b")
    assert changes(family) == []
    assert_equals_source(family)


def test_a_cascade_from_another_database_is_followed(db):
    other = Database(db.server)
    db.sql(f"ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES {other.name}.items (id) ON DELETE CASCADE")
    db.sql(f"INSERT INTO {other.name}.items VALUES (1, ''); INSERT INTO items VALUES (1, '')")
    follower = db.follow()
    other.sql("DELETE FROM items")
    assert changes(follower) == [Change("items", None, {"id": 1})]


@pytest.mark.parametrize("spelling", ["TWO", "twó", "two "])
def test_a_cascade_that_depends_on_a_collation_is_a_gap(db, family, spelling):
    db.sql(f"UPDATE c SET code = '{spelling}'; DELETE FROM a WHERE id = 2")
    assert_gap(family, "only the server")


def test_a_cascade_while_no_capture_ran_is_a_gap(db, family):
    family.stop()
    db.sql("DELETE FROM a WHERE id = 1")
    with pytest.raises(Gap, match="may have cascaded"):
        family.resume(family.position)
        family.catch_up()


def test_a_change_of_an_unwatched_parents_shape_is_a_gap(db, family):
    db.sql("ALTER TABLE a ADD x INT FIRST")
    assert_gap(family, "`a` may have been changed by ALTER")


@on_both
def test_truncate_in_any_spelling(db):
    follower = db.follow()
    spellings = ["TRUNCATE items", "/* why */ truncate\n table `items` -- so", f"USE mysql; TRUNCATE {db.name}.items"]
    db.sql("\n;".join(spellings))
    assert changes(follower) == [Truncate("items")] * 3


@on_both
def test_statements_that_leave_the_rows_alone_cause_no_gap(db):
    follower = db.follow()
    Database(db.server).sql("ALTER TABLE items ADD x INT; TRUNCATE items; DROP TABLE items")
    db.sql(
        """CREATE TABLE IF NOT EXISTS items (id INT); CREATE TABLE line_items (id INT REFERENCES items (id));
        ALTER TABLE line_items ADD x INT; CREATE TABLE copy SELECT * FROM items; TRUNCATE copy; DROP TABLE copy;
        CREATE INDEX i ON items (text(5)); DROP INDEX i ON items; ANALYZE TABLE items; OPTIMIZE TABLE items;
        CREATE VIEW v AS SELECT * FROM items; CREATE TRIGGER t BEFORE INSERT ON items FOR EACH ROW SET NEW.text = 't';
        CREATE TEMPORARY TABLE items (id INT); TRUNCATE items; DROP TEMPORARY TABLE items;
        INSERT INTO items VALUES (1, '')"""
    )
    assert changes(follower) == [Change("items", {"id": 1, "text": "t"})]


@pytest.mark.parametrize(
    ("db", "statements", "why"),
    [
        ("mariadb", "ALTER TABLE items ADD x INT DEFAULT 7", "ALTER"),
        ("mariadb", "/*!40000 ALTER TABLE items DROP text */", "ALTER"),
        ("mariadb", "ALTER TABLE items MODIFY id BIGINT UNSIGNED", "ALTER"),
        ("mariadb", "CREATE TABLE t LIKE items; RENAME TABLE items TO old, t TO items", "RENAME"),
        ("mariadb", "CREATE OR REPLACE TABLE items (id INT PRIMARY KEY, text LONGTEXT)", "CREATE"),
        ("mariadb", "DROP DATABASE {0}; CREATE DATABASE {0}; CREATE TABLE {0}.items (id INT PRIMARY KEY)", "DROP"),
        ("mariadb", 'SET sql_mode = ANSI_QUOTES; TRUNCATE "items"', "TRUNCATE"),
        ("mariadb", "SET STATEMENT lock_wait_timeout = 9 FOR TRUNCATE items", "as a statement"),
        ("mariadb", "CREATE VIEW v AS SELECT * FROM items; SET binlog_format = STATEMENT; DELETE FROM v", "DELETE"),
        ("mariadb", "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE items (n INT); TRUNCATE items", "CREATE"),
        ("mariadb", "SET binlog_row_image = MINIMAL; UPDATE items SET text = 'new'", "binlog_row_image"),
        (
            "mariadb",
            "SET sql_log_bin = 0; ALTER TABLE items ADD x INT; SET sql_log_bin = 1; DELETE FROM items",
            "columns",
        ),
        (
            "mariadb",
            "SET GLOBAL binlog_row_metadata = MINIMAL; DELETE FROM items; SET GLOBAL binlog_row_metadata = FULL",
            "binlog_row_metadata",
        ),
        (
            "mariadb",
            "SET GLOBAL log_bin_compress = 1; UPDATE items SET text = SPACE(999); SET GLOBAL log_bin_compress = 0",
            "compressed",
        ),
        ("mysql", "SET binlog_transaction_compression = 1; UPDATE items SET text = SPACE(999)", "compressed"),
        ("mysql", "SET binlog_format = STATEMENT; DELETE FROM items", "DELETE"),
        ("mysql", "DROP TABLE items; CREATE TABLE items (id INT PRIMARY KEY, text LONGTEXT)", "DROP"),
    ],
    indirect=["db"],
)
def test_what_the_log_does_not_tell_is_a_gap(db, statements, why):
    db.sql("INSERT INTO items VALUES (1, 'old')")
    follower = db.follow()
    db.sql(statements.format(db.name))
    assert_gap(follower, why)


@pytest.mark.parametrize(
    ("statement", "is_gap"),
    [
        ("ANALYZE DELETE FROM t", True),
        ("ANALYZE FORMAT=JSON UPDATE t SET v = 1", True),
        ("analyze local tables t", False),
        ("ANALYZE NO_WRITE_TO_BINLOG TABLE t", False),
        ("CREATE TABLE x AS/*!50000select f()*/", True),
        ("CREATE TABLE x AS/*M!100000values*/(f())", True),
        ("CREATE TABLE x COMMENT 'a'select f()", True),
        ("CREATE TABLE x /* it's */ SELECT f(), 'a'", True),
        ("CREATE TABLE x (`it's` INT) SELECT f(), 'a'", True),
        (r"CREATE TABLE x COMMENT 'it\'s' SELECT f(), 'a'", True),
        (r"CREATE TABLE x COMMENT 'a\' SELECT f(), 'a'", True),
        ("CREATE TABLE x (`select` INT COMMENT 'it''s rows we select') -- or select", False),
    ],
)
def test_only_a_statement_that_can_write_rows_is_a_gap(statement, is_gap):
    with pytest.raises(Gap, match="as a statement") if is_gap else contextlib.nullcontext():
        assert truncated_table(statement, "shop", [("shop", "t")], False) is None


BEAT = "INSERT INTO mysql.rds_heartbeat2(id, value) values (1,1483041015005) ON DUPLICATE KEY UPDATE value = 7"
LIMITED = "SET STATEMENT max_statement_time=60 FOR "


@pytest.mark.parametrize("prefix", ["", LIMITED])
@pytest.mark.parametrize(
    "statement",
    [
        BEAT,
        "INSERT INTO mysql.rds_sysinfo(name, value) values ('innodb_txn_key','Thu Sep 19 19:38:23 UTC 2019')",
        "DELETE FROM mysql.rds_sysinfo where name = 'innodb_txn_key'",
        "DELETE FROM mysql.rds_monitor",
        "UPDATE `mysql`.`rds_configuration` SET value = 24 WHERE name = 'it''s' AND value <> 1.5",
        "INSERT INTO mysql.heartbeat(id, master_time) VALUE(1, UTC_TIMESTAMP(6)) ON DUPLICATE KEY UPDATE n = n + 1",
        "/* rds internal mark */ insert into mysql.ha_health_check set id = 1",
        "flush table",
        "DROP /*!40005 TEMPORARY */ TABLE IF EXISTS `t`",
        "ALTER TABLE other ADD x INT",
        "# Dummy event",
    ],
)
def test_a_services_housekeeping_is_no_gap(prefix, statement):
    assert truncated_table(prefix + statement, "shop", [("shop", "t")], False) is None


@pytest.mark.parametrize("prefix", ["", LIMITED])
@pytest.mark.parametrize(
    "statement",
    [
        f"{BEAT} + shop.f()",
        f"{BEAT} /*! + f() */",
        f"{BEAT} + now ()",
        f"{BEAT} + shop.now()",
        f"{BEAT} + (SELECT n FROM v)",
        f"{BEAT}; DELETE FROM t",
        "INSERT INTO mysql.rds_heartbeat2 SELECT * FROM v",
        r"INSERT INTO mysql.rds_sysinfo VALUES ('a\', ', f(), ') -- ')",
        "UPDATE mysql.rds_heartbeat2, t SET v = 1",
        "UPDATE mysql.rds_heartbeat2 JOIN t SET v = 1",
        "DELETE FROM mysql.rds_monitor, t USING mysql.rds_monitor JOIN t",
        "/*!DELETE FROM t WHERE 1 IN (SELECT 1 */ DELETE FROM mysql.rds_monitor",
        "DELETE FROM rds_monitor",
        "DELETE FROM MYSQL.rds_monitor",
        "DELETE FROM mysql.rds_heartbeat",
        "DELETE FROM mysql.rds_anything",
        "DELETE FROM mysql.heartbeat",
        "DELETE FROM t WHERE v = 'mysql.rds_monitor'",
        "ALTER TABLE t ADD x INT",
        "SET STATEMENT sql_mode='' FOR DELETE FROM mysql.rds_monitor",
    ],
)
def test_what_only_looks_like_housekeeping_is_a_gap(prefix, statement):
    with pytest.raises(Gap):
        truncated_table(prefix + statement, "shop", [("shop", "t"), ("mysql", "heartbeat")], False)


@pytest.mark.parametrize("kind", [100, 101])
def test_auroras_own_events_are_skipped_because_they_are_flagged_as_ignorable(kind):
    transactions = Transactions(SimpleNamespace(shapes={}), {}, None, str)
    assert list(transactions.read(Event(kind, 0x80, b""))) == []
    with pytest.raises(Gap, match="unknown type"):
        list(transactions.read(Event(kind, 0, b"")))


@on_both
def test_the_heartbeat_of_rds_causes_no_snapshot(db):
    db.sql("CREATE TABLE mysql.rds_heartbeat2 (id INT PRIMARY KEY, value BIGINT)")
    db.cleanup.callback(db.sql, "DROP TABLE mysql.rds_heartbeat2")
    with pytest.raises(pymysql.Error, match="system tables"):
        db.sql("CREATE TRIGGER mysql.t AFTER INSERT ON mysql.rds_heartbeat2 FOR EACH ROW SET @n = 1")
    follower = db.follow()
    db.sql(f"SET binlog_format = STATEMENT; {BEAT}; USE mysql; DELETE FROM rds_heartbeat2")
    if isinstance(db.server, MariaDB):
        db.sql(f"SET binlog_format = STATEMENT; {LIMITED}{BEAT}; {LIMITED}flush table")
    db.sql("INSERT INTO items VALUES (1, '')")
    assert changes(follower) == [Change("items", {"id": 1, "text": ""})]
    db.sql("CREATE FUNCTION f() RETURNS INT DETERMINISTIC BEGIN DELETE FROM items; RETURN 1; END")
    db.sql("SET binlog_format = STATEMENT; INSERT INTO mysql.rds_heartbeat2 VALUES (2, f())")
    assert_gap(follower, "as a statement")


@pytest.mark.parametrize(
    ("basedir", "version", "name"),
    [
        ("/rdsdbbin/mysql-8.0.36.R2/", "8.0.36", "Amazon RDS"),
        ("/rdsdbbin/oscar-8.0.mysql_aurora.3.05.2/", "8.0.32", "Amazon Aurora"),
        ("/usr/", "8.0.31-google", "Cloud SQL"),
        ("/usr/", "8.0.42-azure", "Azure"),
        ("/usr/", "8.4.0", None),
    ],
)
def test_a_service_is_recognised(basedir, version, name):
    assert getattr(services.recognised(basedir, version), "name", None) == name


def test_advice_on_rds_names_what_its_users_can_change(db, monkeypatch, caplog):
    monkeypatch.setattr(services, "recognised", lambda *_: services.RDS)
    follower = db.follow()
    assert caplog.text == ""
    db.sql("CREATE TABLE mysql.rds_configuration SELECT 'binlog retention hours' AS name, NULLIF(1, 1) AS value")
    db.cleanup.callback(db.sql, "DROP TABLE mysql.rds_configuration; SET GLOBAL binlog_format = ROW")
    db.source().describe(["items"])
    assert "CALL mysql.rds_set_configuration" in caplog.text
    follower.stop()
    [(first, *_), *_] = db.sql("SHOW BINARY LOGS")
    with pytest.raises(Gap, match="rds_set_configuration"):
        follower.resume(f"{int(first.rpartition('.')[2]) - 1}:4:0:0")
        follower.catch_up()
    db.sql("SET GLOBAL binlog_format = MIXED")
    assert "set binlog_format to 'ROW' (it is MIXED) in the parameter group" in refusal(db.source())


@on_mysql
def test_rights_that_come_from_a_role_are_enough(db):
    """As those of the first user on RDS and Cloud SQL do. It has no SUPER."""
    user = f"u{secrets.token_hex(4)}"
    db.sql(
        f"""CREATE ROLE r{user}; GRANT SELECT, RELOAD, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO r{user};
        CREATE USER {user} IDENTIFIED BY 'password' DEFAULT ROLE r{user}; INSERT INTO items VALUES (1, '')"""
    )
    assert len(db.follow(source=MySQLSource(db.server.url(db.name, user, "password"))).rows["items"]) == 1


@on_mysql
def test_a_partial_json_update_is_a_gap(db):
    db.sql("ALTER TABLE items MODIFY text JSON; INSERT INTO items VALUES (1, JSON_ARRAY(1, SPACE(99)))")
    follower = db.follow()
    db.sql("SET binlog_row_value_options = PARTIAL_JSON; UPDATE items SET text = JSON_SET(text, '$[0]', 2)")
    assert_gap(follower, "PARTIAL_JSON")


@on_both
@pytest.mark.parametrize(
    ("declared", "change", "value"),
    [
        ("INT", "MODIFY v INT UNSIGNED", "3000000000"),
        ("VARCHAR(9) CHARSET latin1", "CONVERT TO CHARACTER SET utf8mb4", "'é'"),
        ("ENUM('é') CHARSET latin1", "MODIFY v ENUM('é') CHARSET utf8mb4", "'é'"),
    ],
)
def test_an_unlogged_change_of_sign_or_character_set_is_a_gap(db, declared, change, value):
    db.sql(f"ALTER TABLE items ADD y YEAR, ADD p POINT, ADD b BIT, ADD v {declared}")
    follower = db.follow()
    db.sql(f"SET sql_log_bin = 0; ALTER TABLE items {change}")
    db.sql(f"INSERT INTO items (id, v) VALUES (1, {value})")
    assert_gap(follower, "character set of the column v ")


@on_both
def test_an_unlogged_foreign_key_is_a_gap_and_a_locked_table_is_not(db, monkeypatch):
    monkeypatch.setattr(source, "_RECHECK_SECONDS", 0.01)
    db.sql("CREATE TABLE p (id INT PRIMARY KEY)")
    follower = db.follow()
    with db.server.connect(db.name) as session:
        session.query("LOCK TABLES items WRITE")
        source.Capture(db.source()._url, follower.tables, source.Barriers())._recheck()
        follower.catch_up()
    db.sql("SET sql_log_bin = 0; ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES p (id) ON DELETE CASCADE")
    with pytest.raises(Gap, match="altered"):
        follower.until(lambda _: False)


def test_a_table_that_changes_after_it_was_described_is_a_gap(db):
    follower = db.cleanup.enter_context(contextlib.closing(Follower(db.source(), ["items"])))
    db.sql("ALTER TABLE items ADD x INT")
    assert_gap(follower, "altered")


@on_both
def test_what_is_rolled_back_is_never_committed(db):
    db.sql("CREATE TABLE plain (n INT) ENGINE = MyISAM")
    follower = db.follow()
    undone = "BEGIN; INSERT INTO items VALUES ({}, ''); SAVEPOINT s; DELETE FROM items; {} ROLLBACK TO s; COMMIT"
    db.sql(f"BEGIN; INSERT INTO items VALUES (9, ''); INSERT INTO plain VALUES (1); ROLLBACK; {undone.format(1, '')}")
    assert changes(follower) == [Change("items", {"id": 1, "text": ""})]
    db.sql(undone.format(2, "INSERT INTO plain VALUES (1);"))
    if isinstance(db.server, MariaDB):  # It alone logs what was undone.
        assert_gap(follower, "rolled back")
    assert_equals_source(follower)


@on_both
def test_an_xa_transaction_counts_when_it_is_committed(db):
    follower = db.follow()
    with db.server.connect(db.name) as session:

        def run(key, *ends):
            for statement in "XA START 'x'", f"INSERT INTO items VALUES ({key}, '')", "XA END 'x'", *ends:
                session.query(statement)

        run(1, "XA PREPARE 'x'", "XA ROLLBACK 'x'")
        run(2, "XA COMMIT 'x' ONE PHASE")
        run(3, "XA PREPARE 'x'")
        assert [change.row["id"] for change in changes(follower)] == [2]
        late = db.follow()
        session.query("XA COMMIT 'x'")
    assert [change.row["id"] for change in changes(follower)] == [3]
    assert_gap(late, "prepared before")


def assert_cannot_resume(follower, position):
    with pytest.raises(Gap, match="binary log"):
        follower.resume(position)
        follower.catch_up()
    follower.resume(None)
    assert_equals_source(follower)


@on_both
def test_an_expired_log_is_a_gap(db):
    follower = db.follow()
    follower.stop()
    db.sql("INSERT INTO items VALUES (1, ''); FLUSH BINARY LOGS")
    while len(files := db.sql("SHOW BINARY LOGS")) > 1:  # A file stays for as long as a past reader's thread does.
        db.sql(f"DELETE FROM items; INSERT INTO items VALUES (1, ''); PURGE BINARY LOGS TO '{files[-1][0]}'")
    assert_cannot_resume(follower, follower.position)
    assert_cannot_resume(follower, "0/16B3748")


@on_both
def test_a_log_that_is_reset_under_a_capture_is_a_gap(db):
    follower = db.follow()
    db.reset_log()
    db.sql("INSERT INTO items VALUES (1, '')")
    assert_gap(follower, "binary log")


def test_another_log_with_the_same_offsets_is_a_gap(own_db):
    db = own_db
    db.reset_log()
    db.sql("INSERT INTO items VALUES (1, 'one')")
    end = db.sql("SHOW MASTER STATUS")
    db.sql("SET sql_log_bin = 0; DELETE FROM items")
    follower = db.follow()
    follower.stop()
    db.server.stop()
    db.server.settings["server_id"] = 2
    db.server.start()
    db.reset_log()
    db.sql("INSERT INTO items VALUES (2, 'two')")
    assert db.sql("SHOW MASTER STATUS") == end
    assert_cannot_resume(follower, follower.position)


def test_a_disk_image_is_a_gap_even_once_its_log_is_longer(own_db):
    db, follower = own_db, own_db.follow()
    follower.stop()
    db.server.save_image()
    db.sql("INSERT INTO items VALUES (1, 'lost')")
    follower.resume(follower.position)
    follower.catch_up()
    follower.stop()
    db.server.restore_image()
    db.sql("INSERT INTO items VALUES (2, 'other'); INSERT INTO items VALUES (3, 'rows')")
    assert_cannot_resume(follower, follower.position)


def test_a_restart_is_resumed_from_and_a_crash_only_if_the_log_is_durable(own_db):
    db = own_db
    follower = db.follow()

    def restart(end, key):
        end()
        with pytest.raises(SourceError):
            follower.until(lambda _: False)
        db.server.start()
        db.sql(f"INSERT INTO items VALUES ({key}, '')")
        follower.resume(follower.position)

    restart(db.server.stop, 1)
    assert changes(follower) == [Change("items", {"id": 1, "text": ""})]
    with pytest.raises(Gap, match="crashed"):
        restart(db.server.kill, 2)
        follower.catch_up()
    follower.resume(None)
    changes(follower)
    db.server.settings |= {"sync_binlog": 1, "innodb_flush_log_at_trx_commit": 1}
    restart(db.server.kill, 3)
    assert changes(follower) == [Change("items", {"id": 3, "text": ""})]


def test_a_lost_connection_is_an_error_and_nothing_is_missed(db):
    relay = db.cleanup.enter_context(Relay(db.server.port))
    follower = db.follow(source=db.source(port=relay.port))
    relay.cut()
    db.sql("INSERT INTO items VALUES (1, '')")
    with pytest.raises(SourceError):
        follower.until(lambda _: False)
    with pytest.raises(SourceError):
        follower.source.barrier("lost")
    follower.source.barrier("again")
    follower.resume(follower.position)
    assert changes(follower) == [Change("items", {"id": 1, "text": ""})]


def test_a_connection_that_is_lost_inside_a_snapshot_is_an_error(db):
    db.sql("INSERT INTO items SELECT seq, REPEAT('x', 100000) FROM seq_1_to_200")
    relay = db.cleanup.enter_context(Relay(db.server.port))
    follower = db.cleanup.enter_context(contextlib.closing(Follower(db.source(port=relay.port), ["items"])))
    follower.until(lambda event: isinstance(event, Change))
    relay.cut()
    with pytest.raises(SourceError):
        follower.until(lambda event: isinstance(event, Commit))


def test_a_silent_server_is_an_error(db):
    relay = db.cleanup.enter_context(Relay(db.server.port))
    follower = db.follow(source=db.source("&timeout=2", port=relay.port))
    relay.stall()
    with ThreadPoolExecutor(2) as pool:
        calls = pool.submit(follower.source.barrier, "a"), pool.submit(follower.source.describe, ["items"])
        with pytest.raises(SourceError, match="silent for 2 seconds"):
            follower.until(lambda _: False)
        assert all(isinstance(call.exception(), SourceError) for call in calls)


@on_mysql
def test_tls_is_used_where_the_server_offers_it(db):
    follower = db.follow(source=MySQLSource(db.server.url(db.name)))
    db.sql("INSERT INTO items VALUES (1, REPEAT('x', 300000))")
    assert_equals_source(follower)
    with pytest.raises(SourceError, match="certificate"):  # The server's own does not name this address.
        MySQLSource(f"{db.server.url(db.name)}?ssl_ca={db.server.directory}/data/ca.pem").describe(["items"])


def refusal(source, table="items"):
    with pytest.raises(SourceError) as caught:
        source.describe([table])
    return str(caught.value)


@pytest.mark.parametrize(
    ("db", "setting", "wrong", "right"),
    [
        ("mariadb", "binlog_format", "MIXED", "ROW"),
        ("mariadb", "binlog_row_image", "NOBLOB", "FULL"),
        ("mariadb", "binlog_row_metadata", "NO_LOG", "FULL"),
        ("mariadb", "log_bin_compress", "ON", "OFF"),
        ("mysql", "binlog_transaction_compression", "ON", "OFF"),
        ("mysql", "binlog_row_value_options", "PARTIAL_JSON", ""),
    ],
    indirect=["db"],
)
def test_a_wrong_setting_is_refused_with_its_fix(db, setting, wrong, right):
    db.sql(f"SET GLOBAL {setting} = '{wrong}'")
    db.cleanup.callback(db.sql, fix := f"SET GLOBAL {setting} = '{right}';")
    assert fix in refusal(db.source())


def test_a_server_that_logs_nothing_or_only_a_part_is_refused(own_db):
    db = own_db
    db.sql("SET GLOBAL gtid_slave_pos = '7-7-7'")
    assert "--log-slave-updates" in refusal(db.source())
    for settings, fix in ({"binlog_ignore_db": "other"}, "without --binlog-do-db"), ({"skip_log_bin": 1}, "--log-bin"):
        db.server.stop()
        assert f"127.0.0.1:{db.server.port}" in refusal(db.source())
        db.server.settings |= settings
        db.server.start()
        assert fix in refusal(db.source())


@pytest.mark.parametrize(
    ("definition", "fix"),
    [
        ("TABLE t (id INT NOT NULL UNIQUE)", "`t` ADD PRIMARY KEY"),
        ("TABLE t (id INT PRIMARY KEY) ENGINE = MyISAM", "`t` ENGINE = InnoDB"),
        ("TABLE t (id INT PRIMARY KEY) WITH SYSTEM VERSIONING", "`t` DROP SYSTEM VERSIONING"),
        ("TABLE t (id INT PRIMARY KEY, x TEXT COMPRESSED)", "`t` MODIFY `x` text"),
        ("TABLE t (id INT PRIMARY KEY, x TEXT CHARSET swe7)", "`t` CONVERT TO CHARACTER SET utf8mb4"),
        ("VIEW t AS SELECT * FROM items", "`t` is a view"),
    ],
)
def test_a_table_that_cannot_be_captured_is_refused_and_unharmed(db, definition, fix):
    db.sql(f"CREATE {definition}")
    last = db.sql("SELECT @@gtid_binlog_pos")
    assert fix in refusal(db.source(), "t")
    assert db.sql("SELECT @@gtid_binlog_pos") == last


@on_both
def test_the_grants_that_it_asks_for_are_enough(db, family):
    user, password = f"u{secrets.token_hex(4)}", "p@ss/é:word"
    db.sql(f"CREATE USER {user} IDENTIFIED BY '{password}'; GRANT SELECT ON items TO {user}")
    source, asked = MySQLSource(db.server.url(db.name, user, password)), []
    for _ in range(5 if isinstance(db.server, MariaDB) else 6):
        asked.append(refusal(source, "c").partition("Run: ")[2])
        db.sql(asked[-1])
    assert sum("GRANT SELECT" in grant for grant in asked) == 3
    follower = db.follow("c", source=source)
    db.sql("DELETE FROM a")
    follower.catch_up()
    assert follower.rows == {"c": {}}


@pytest.mark.parametrize("url", ["{}/nowhere", "{}/", "{}/mysql?unknown=1", "{}/mysql?timeout=soon"])
@pytest.mark.parametrize("password", ["hunter2", "hunter2/x"])
def test_a_bad_url_is_refused_without_its_password(mariadb, url, password):
    text = refusal(MySQLSource(url.format(f"mysql://root:{password}@127.0.0.1:{mariadb.port}")))
    assert "URL" in text
    assert "hunter2" not in text
