"""What an App holds: its declarations, and its store."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from waypost._app import handles
from waypost._app.types import check_options
from waypost._context.conversation import Conversation
from waypost._errors import UsageError
from waypost._journal.records import DEFAULT_QUEUE
from waypost._policy.classes import ErrorClass
from waypost._policy.durations import seconds
from waypost._policy.retention import Retention
from waypost._runtime import sandboxes
from waypost._runtime.declarations.base import Definition, check_former_names
from waypost._runtime.declarations.observers import Shield
from waypost._runtime.effects import renames
from waypost._runtime.environment import Environment
from waypost._runtime.leases import Engine
from waypost._store import addresses, projects
from waypost._store.store import Store
from waypost._store.tables import large_values
from waypost._values.catalog import Custom
from waypost._values.codec import Codec

if TYPE_CHECKING:
    from waypost._app.telemetry import Telemetry
    from waypost._views.model.declarations import Declared

D = TypeVar("D", bound=Definition)

_DEFAULT_LEASE_SECONDS = 15.0


class AppState:
    """The private state of an App. The store is opened on first use, so importing an app touches nothing."""

    def __init__(
        self,
        name: str,
        address: addresses.Address | None,
        bundle: Mapping[str, Any],
        lease_seconds: float | None,
        patience_seconds: float,
    ) -> None:
        self.app: Any = None
        """The App that owns this state."""
        self.name = name
        self.address = address
        self.keys: tuple[bytes, ...] | None = None
        self.bundle = bundle
        self.blobs: str | None = None
        """The directory for large values, as an fsspec URL."""
        self.queues: dict[str, int | None] = {DEFAULT_QUEUE: None}
        """For each queue, the most runs that all workers together may drive at one time."""
        self.retention: Retention | None = None
        self.patience_seconds = patience_seconds
        self.classify: Callable[[Exception], ErrorClass | str | None] | None = None
        self.codec = Codec()
        self.codec.catalog.register(Conversation, Custom(Conversation._save, Conversation._restore))
        self.environment = Environment()
        self.definitions: dict[tuple[str, str, str], Definition] = {}
        self.chores: dict[str, Callable[[], object]] = {}
        self.views: dict[str, object] = {}
        self.rejected_on: set[type[Exception]] = set()
        self.telemetry: Telemetry | None = None
        self._program, self._started_in = projects.running_program(), projects.working_directory()
        self._shield = Shield()
        self._declared: Declared | None = None
        self._lease_seconds = lease_seconds
        self._engine: Engine | None = None
        self._lock = threading.Lock()
        renames.loaded.add(self)

    def whereabouts(self) -> addresses.Address:
        """The address and keys of the store, as it is open or would be opened now.

        A forked child keeps its parent's.
        """
        address = self.address or (engine.store.address if (engine := self._engine) else None)
        address = address or addresses.default(self._program or projects.running_program(), self._started_in)
        return sandboxes.resolved(replace(address, keys=self.keys))

    def engine(self) -> Engine:
        engine = self._engine
        if engine is not None and engine.pid == os.getpid():
            return engine
        with self._lock:
            if self._engine is engine:
                if sandboxes.current:
                    sandboxes.current.adopt(self)
                lease_seconds = self._lease_seconds or _lease_from_environment()
                if self.blobs is None and (given := os.environ.get("WAYPOST_BLOBS")):
                    self.blobs = addresses.directory(given)
                if self.blobs:
                    # A missing package is reported now, and not after a step has been paid for.
                    large_values.file_system(self.blobs)
                address, self.environment.clock = self.whereabouts(), None
                store = Store(address, self.environment.now, create=True)
                if store.dialect.has_own_clock:
                    self.environment.clock = store.database.now
                self._engine = Engine(store, self.environment, lease_seconds, self.patience_seconds)
        return self.engine()

    def open_store(self) -> Store | None:
        engine = self._engine
        return engine.store if engine and engine.pid == os.getpid() else None

    def watcher(self) -> "Telemetry | None":
        """Returns the telemetry, if the program has set up OpenTelemetry.

        A program that has not imported it pays nothing.
        """
        if self.telemetry is None and ("opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules):
            with self._shield():
                from waypost._app import telemetry

                with self._lock:
                    if self.telemetry is None and telemetry.is_set_up():
                        self.telemetry = telemetry.Telemetry(self, self.open_store)
        return self.telemetry

    def close(self) -> None:
        with self._lock:
            engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def move(self, address: addresses.Address) -> None:
        self.close()
        self.address = address

    def declared(self) -> "Declared":
        from waypost._views.model.declarations import Declared  # slow to import

        self._declared = self._declared or Declared()
        return self._declared

    def declare(self, kind: type[D], function: Any, options: Mapping[str, Any], known: type) -> D:
        check_options(f"@app.{kind.decorator or kind.kind}", options, known)
        if inner := handles.definition_of(function):
            raise UsageError(f"{inner.name} is already declared as a {inner.kind}; a function can be only one thing.")
        definition = kind(self, function, **options)
        key = kind.kind, definition.name, definition.version
        earlier = self.definitions.get(key)
        # The same definition may come again: a cell of a notebook, or a closure made on each call.
        if earlier and _origin(earlier.function) != _origin(function):
            raise UsageError(
                f"The app {self.name} already has a {kind.kind} named {definition.name}, from "
                f"{_origin(earlier.function)}; records go by name, so give one of them name=."
            )
        versions = [other for at, other in self.definitions.items() if at[:2] == key[:2] and at != key]
        if any(other.is_async != definition.is_async for other in versions):
            raise UsageError(f"The versions of {definition.name} must all be `def` or all be `async def`.")
        check_former_names(definition, list(self.definitions.values()))
        self.definitions[key] = definition
        return definition


def _origin(function: Callable[..., Any]) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__qualname__)}"


def _lease_from_environment() -> float:
    text = os.environ.get("WAYPOST_LEASE")
    try:
        amount = float(text) if text else _DEFAULT_LEASE_SECONDS
    except ValueError:
        raise UsageError(f"$WAYPOST_LEASE is a number of seconds, not {text!r}.") from None
    return seconds(amount, "$WAYPOST_LEASE")
