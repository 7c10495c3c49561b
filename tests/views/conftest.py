import contextlib

import pytest

import waypost

from support import shop


@pytest.fixture
def maintain(sync_project):
    """Loads the shop's app, after these edits, and maintains its views in place of the one before."""
    shop.create()
    with contextlib.ExitStack() as running:

        def start(*edits, more=""):
            running.close()
            sync_project.write(shop.VIEWS + more)
            for old, new in edits:
                sync_project.edit(old, new)
            agent = sync_project.load()
            running.enter_context(waypost.Maintainer(agent.app))
            return agent

        start.stop = running.close
        yield start


@pytest.fixture
def orders(maintain, either_store):
    return maintain().orders
