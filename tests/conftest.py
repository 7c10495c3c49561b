import compileall
import gc
import os
import secrets
import signal
import sys

import pytest
from hypothesis import settings

from support import servers
from support.deploys import Deploys
from support.project import ROOT, Project

pytest.register_assert_rewrite("support.scenarios", "support.unguarded")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Give every project a store on PostgreSQL.")
    parser.addoption(
        "--encrypted", action="store_true", help="Give every test a key, so that its stores are encrypted."
    )


def pytest_configure():
    # Every commit to SQLite waits for the disk. No test cuts the power, so memory will do where there is enough of it.
    if memory := servers.in_memory():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", memory)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports millions of objects that live to the end, which the garbage collector need never walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collectstart():
    sys.dont_write_bytecode = False  # Lets pytest keep the test modules whose assertions it has rewritten.


def pytest_collection_finish():
    sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)


def pytest_sessionstart():
    # A shell's background job ignores SIGINT, and so would every process that a test sends it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # The tests start thousands of processes, which should not each compile the package.
    for source in (ROOT / "src", ROOT / "tests" / "support"):
        compileall.compile_dir(source, quiet=1)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WAYPOST_", "OPENAI_"))]:
        monkeypatch.delenv(name)
    if pytestconfig.getoption("--encrypted"):
        monkeypatch.setenv("WAYPOST_KEYS", secrets.token_hex(32))


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share, and so must not stop."""
    servers.need("postgres")
    with servers.Postgres(settings={"max_connections": 300, "autovacuum": "off"}) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """That of a store which does not exist yet."""
    return f"{postgres.url()}?schema=test_{secrets.token_hex(6)}"


@pytest.fixture(params=["sqlite", "postgres"])
def either_store(request, monkeypatch):
    """Runs the test once on each store, through $WAYPOST_STORE."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else ".waypost/state.db"
    monkeypatch.setenv("WAYPOST_STORE", url)
    return url


def _project(request, keyword):
    if request.config.getoption("--postgres") and "either_store" not in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("WAYPOST_STORE", request.getfixturevalue("postgres_url"))
    project = Project(keyword)
    yield project
    project.close()


@pytest.fixture(params=["def", "async def"])
def project(request):
    """Runs the test twice: with `def` and with `async def`."""
    yield from _project(request, request.param)


@pytest.fixture
def async_project(request):
    yield from _project(request, "async def")


@pytest.fixture
def sync_project(request):
    yield from _project(request, "def")


@pytest.fixture
def deploys(tmp_path):
    deploys = Deploys(tmp_path)
    yield deploys
    deploys.close()
