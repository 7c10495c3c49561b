"""libpq's variables, proxies, and servers that are made to look like those of managed services."""

import contextlib

import psycopg
import pytest

import waypost
from waypost._store import addresses
from waypost._store.postgres import connections
from waypost._store.postgres.database import Postgres
from waypost._store.postgres.pipeline import Link
from waypost._store.tables import restores
from waypost._views.sources.postgres.source import PostgresSource

from support import servers
from support.on_postgres import PASSWORD
from support.proxy import PLAIN, Proxy


def linked(url):
    return contextlib.closing(Link(url, "public"))


def opened(url):
    address = addresses.parse(url)
    return contextlib.closing(Postgres(address, address.server, create=True))


@pytest.fixture
def service_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PGSERVICEFILE", str(path := tmp_path / "services"))
    return lambda **options: path.write_text("[shop]\n" + "".join(f"{k}={v}\n" for k, v in options.items()))


def test_the_url_comes_before_a_service_the_environment_and_our_defaults(service_file, monkeypatch):
    def timeout(options=""):
        return connections.parameters(f"postgresql://127.0.0.1/d{options}", {"connect_timeout": "5"})["connect_timeout"]

    service_file(connect_timeout=11)
    assert timeout() == "5"
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "9")
    assert timeout() == "9"
    assert timeout("?service=shop") == "11"
    monkeypatch.setenv("PGSERVICE", "shop")
    assert timeout() == "11"
    assert timeout("?connect_timeout=13") == "13"


@pytest.mark.parametrize("connect", [linked, lambda url: PostgresSource(url).describe([])], ids=["store", "source"])
def test_the_environment_sets_the_timeout_and_the_ssl_mode(connect, postgres, monkeypatch):
    timeouts, real = [], psycopg.connect
    monkeypatch.setattr(psycopg, "connect", lambda **given: timeouts.append(given["connect_timeout"]) or real(**given))
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "9")
    monkeypatch.setenv("PGSSLMODE", "require")
    with pytest.raises((psycopg.OperationalError, waypost.SourceError), match="SSL was required"):
        connect(postgres.url())
    assert timeouts == ["9"]


def test_a_service_file_and_the_environment_reach_the_server(postgres, service_file, monkeypatch):
    service_file(host="127.0.0.1", port=postgres.port, user="postgres", dbname="postgres", keepalives_idle=77)
    variables = {"PORT": "none", "PASSWORD": postgres.password, "APPNAME": "desk", "OPTIONS": "-c work_mem=7MB"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PG{name}", value)
    with linked(addresses.parse("postgresql://?service=shop").server.conninfo) as link:
        shown = link.execute("SELECT current_setting('application_name'), current_setting('work_mem')").fetchone()
        assert shown == ("desk", "7MB")
        assert link.connection.info.get_parameters()["keepalives_idle"] == "77"
    with pytest.raises(waypost.StoreError, match='service "other" not found'):
        opened("postgresql://?service=other")


def test_a_proxy_gives_a_session_that_keeps_its_settings(postgres):
    with Proxy(postgres.port) as proxy, linked(f"{postgres.url(port=proxy.port)}?{PLAIN}") as link:
        assert link.connection.info.backend_pid == 123456789
        assert link.is_pinned
        assert not link.pooled


def test_a_pooler_is_recognised_behind_a_proxy(pgbouncer, postgres):
    with Proxy(pgbouncer.port) as proxy, linked(f"{postgres.url(port=proxy.port)}?{PLAIN}") as link:
        assert link.pooled


def test_a_pooler_that_starts_its_sessions_under_our_name_is_recognised(postgres):
    servers.need("pgbouncer")
    pooler = servers.PgBouncer(postgres)
    pooler._target += " application_name=waypost"
    with pooler, linked(pooler.url()) as link:
        assert link.pooled


@pytest.fixture(scope="module")
def own():
    """A server whose roles and settings the tests may change."""
    servers.need("postgres")
    settings = {"fsync": "off", "synchronous_standby_names": "walproposer", "synchronous_commit": "local"}
    with servers.Postgres(settings=settings) as server:
        yield server


@pytest.mark.parametrize(
    ("admin", "setting", "grant"),
    [
        ("rds_superuser", "set rds.logical_replication to 1", "GRANT rds_replication TO clerk;"),
        ("cloudsqlsuperuser", "set cloudsql.logical_decoding to on", "ALTER ROLE clerk REPLICATION;"),
        ("azure_pg_admin", "set wal_level to logical in the server parameters", "ALTER ROLE clerk REPLICATION;"),
        ("neon_superuser", "enable logical replication", "ALTER ROLE clerk REPLICATION;"),
    ],
)
def test_a_source_is_told_what_its_service_lets_it_change(own, admin, setting, grant):
    own.sql(f"CREATE ROLE {admin}; CREATE ROLE clerk LOGIN PASSWORD '{PASSWORD}'")
    with pytest.raises(waypost.SourceError) as refusal:
        PostgresSource(own.url(user="clerk", password=PASSWORD)).describe([])
    own.sql(f"DROP ROLE {admin}, clerk")
    assert all(part in str(refusal.value) for part in (admin, setting, grant))
    assert "ALTER SYSTEM" not in str(refusal.value)


@pytest.mark.parametrize(
    ("imitation", "has_own_storage"),
    [
        ("SELECT", False),
        ("CREATE FUNCTION pg_catalog.aurora_version() RETURNS text RETURN '16'", True),
        ("ALTER DATABASE {} SET synchronous_commit = on", True),
    ],
    ids=["plain", "aurora", "neon"],
)
def test_the_doctor_knows_which_servers_do_not_depend_on_their_disk(own, imitation, has_own_storage):
    name = (url := own.new_database()).rpartition("/")[2]
    with opened(url):
        own.sql(imitation.format(name), name)
    with opened(url) as database:
        said = " ".join(text for _, text in database.examine())
    assert ("fsync off" not in said) == ("`waypost hold`" in said) == has_own_storage


def test_the_doctor_does_not_ask_for_a_synchronous_read_replica(own):
    own.sql("CREATE ROLE rds_superuser")
    # A sender with no database is what a standby looks like.
    with psycopg.connect(own.url(), replication="true", autocommit=True), opened(own.new_database()) as database:
        said = " ".join(text for _, text in database.examine())
    own.sql("DROP ROLE rds_superuser")
    assert "rely on its Multi-AZ" in said


def test_a_failover_counts_as_a_restore_if_the_server_hides_how_far_it_recovered(own):
    name = own.new_database().rpartition("/")[2]
    own.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'; ALTER DATABASE {name} OWNER TO {name}")
    own.sql("REVOKE EXECUTE ON FUNCTION pg_last_wal_receive_lsn FROM PUBLIC", name)
    with opened(url := own.url(name, name, PASSWORD)) as database:
        cluster, table, *_ = database.read(restores.lineage).split()
        database.write(lambda tx: restores.set_lineage(tx, f"{cluster} {table} 00000000 1"))
    with opened(url) as database:
        database.write(lambda tx: tx.execute("SELECT 1").fetchone())
        assert database.read(restores.pending)
