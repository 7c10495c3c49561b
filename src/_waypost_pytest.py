"""Waypost's pytest plugin. It is outside the package, so that only a test that uses its fixture imports Waypost."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from waypost.testing import Sandbox

_OPEN: "pytest.StashKey[Sandbox]" = pytest.StashKey()


def pytest_addoption(pluginmanager: Any) -> None:
    # pytest recompiles every package of a distribution that has a plugin, to rewrite its assertions, which would add
    # seconds to `import waypost`. It has no public way to decline, and no hook that is called earlier than this one.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("waypost")


@pytest.fixture
def waypost_sandbox(request: pytest.FixtureRequest) -> "Sandbox":
    """Scratch stores, a clock that skips waits, scripted approvals and messages, and replaced steps and effects."""
    return _sandbox_of(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> None:
    """Opens the sandbox before the test's other fixtures, which could otherwise write to the real store."""
    if fixturedef.scope == "function" and "waypost_sandbox" in request.fixturenames:
        _sandbox_of(request.node)


def _sandbox_of(test: pytest.Item) -> "Sandbox":
    from waypost.testing import Sandbox

    if _OPEN not in test.stash:
        test.stash[_OPEN] = sandbox = Sandbox().__enter__()
        test.addfinalizer(sandbox.__exit__)
        test.addfinalizer(lambda: test.stash.__delitem__(_OPEN))
    return test.stash[_OPEN]
