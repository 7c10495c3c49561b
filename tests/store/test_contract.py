import secrets

import pytest

from waypost.testing import StoreContract

from support import servers


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    servers.need("pgbouncer")
    with servers.PgBouncer(postgres) as pooler:
        yield pooler


class TestSQLite(StoreContract):
    @pytest.fixture
    def store_url(self):
        return "state.db"


class TestPostgres(StoreContract):
    @pytest.fixture
    def store_url(self, postgres_url):
        return postgres_url


class TestPgBouncer(StoreContract):
    @pytest.fixture
    def store_url(self, pgbouncer):
        return f"{pgbouncer.url()}?schema=test_{secrets.token_hex(6)}"
