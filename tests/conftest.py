import os

import pytest
from hypothesis import settings

from support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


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
