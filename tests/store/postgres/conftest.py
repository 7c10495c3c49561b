import secrets

import pytest

from support import servers
from support.on_postgres import PASSWORD
from support.relay import Relay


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
