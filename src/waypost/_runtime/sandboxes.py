"""What the engine asks of a unit test's sandbox, which `waypost.testing` provides."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from waypost._runtime.declarations.base import Definition
from waypost._runtime.drivers import Driver, Outcome
from waypost._runtime.environment import Environment
from waypost._runtime.execution.lobby import Wait
from waypost._store.addresses import Address
from waypost._store.store import Store


class Sandbox(Protocol):
    @property
    def clock(self) -> Environment: ...

    def adopt(self, home: Any) -> None:
        """Called before an app opens its store."""

    def address_for(self, address: Address) -> Address:
        """The scratch store that stands in for this one."""

    def store_for(self, address: Address) -> Store:
        """That scratch store, open until the sandbox closes."""

    async def finish(self, driver: Driver, store: Store, run_id: str, drive: Callable[[], Awaitable[Any]]) -> Any:
        """Drives a run again each time that a script or the clock ends its wait."""

    async def call(self, driver: Driver, called: Definition, body: Callable[[], Any]) -> Outcome:
        """Makes a call from outside any run, in a run of its own."""

    def can_end(self, store: Store, run_id: str, waits: Sequence[Wait]) -> bool:
        """Whether a script or the clock will end one of these waits."""

    def skip(self, store: Store, run_id: str, until: float) -> bool:
        """Moves the clock to an idle run's next deadline, unless something else must happen first."""


current: Sandbox | None = None


def around(environment: Environment) -> Sandbox | None:
    """The sandbox of a run. A dry run or a simulation has an environment of its own, and so none."""
    return current if current and current.clock is environment else None


def resolved(address: Address) -> Address:
    return current.address_for(address) if current else address
