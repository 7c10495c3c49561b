import pytest

import waypost


@pytest.fixture
def app(either_store):
    made = waypost.App("test")
    yield made
    made.close()


@pytest.fixture
def facts(app):
    return app.memory("facts")
