import compileall
import os
import py_compile

import pytest
from hypothesis import settings

from support.project import ROOT, Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_sessionstart():
    """The tests start thousands of processes, which should not each compile the package."""
    compileall.compile_dir(ROOT / "src", quiet=1, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WAYPOST_", "OPENAI_"))]:
        monkeypatch.delenv(name)


def _project(colour):
    project = Project(colour)
    yield project
    project.close()


@pytest.fixture(params=["def", "async def"])
def project(request):
    """Runs the test once in each colour."""
    yield from _project(request.param)


@pytest.fixture
def async_project():
    yield from _project("async def")


@pytest.fixture
def sync_project():
    yield from _project("def")
