"""The scratch stores of a sandbox. Each real store has one, so apps that share a store still share one."""

import contextlib
import os
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from waypost._app.state import AppState
from waypost._errors import UsageError
from waypost._runtime.effects import renames
from waypost._runtime.environment import Environment
from waypost._store import addresses
from waypost._store.addresses import Address
from waypost._store.store import Store

_BORROWED = ("_engine", "environment", "address", "blobs")


class ScratchStores:
    """Takes over every app of the process, and registers with `undo` what gives each one back."""

    def __init__(self, clock: Environment, undo: contextlib.ExitStack) -> None:
        self.homes: list[AppState] = []
        self._clock, self._undo = clock, undo
        self._directory = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="waypost-sandbox-"))).resolve()
        self._paths: dict[object, Path] = {}
        self._open: dict[object, Store] = {}
        self._lock = threading.RLock()
        default = self._directory / "default.db"
        with contextlib.suppress(UsageError):  # a test does not need a valid $WAYPOST_STORE
            self._paths[_identity(addresses.parse(None))] = default
        self._set_variable(addresses.VARIABLE, str(default))
        self._set_variable("WAYPOST_BLOBS", "")
        for home in list(renames.loaded):
            if isinstance(home, AppState):
                self.adopt(home)

    def _set_variable(self, name: str, value: str) -> None:
        if name in os.environ:
            self._undo.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self._undo.callback(os.environ.pop, name, None)
        os.environ[name] = value

    def adopt(self, home: AppState) -> None:
        with self._lock:
            if home not in self.homes:
                self.homes.append(home)
                self._undo.callback(vars(home).update, {name: getattr(home, name) for name in _BORROWED})
                self._undo.callback(home.close)
                home._engine, home.environment = None, self._clock
            if home.blobs or os.environ.get("WAYPOST_BLOBS"):
                home.blobs = str(self._directory / "blobs")

    def address_for(self, address: Address) -> Address:
        if address.in_memory:
            return address
        with self._lock:
            path = address.path
            if path is None or path.parent != self._directory:
                path = self._paths.setdefault(_identity(address), self._directory / f"{len(self._paths)}.db")
        return replace(addresses.parse(f"sqlite:///{path}?shared=true"), keys=address.keys)

    def store_for(self, address: Address) -> Store:
        scratch = self.address_for(address)
        with self._lock:
            if (key := (scratch.path, scratch.keys)) not in self._open:
                self._open[key] = Store(scratch, self._clock.now, create=True)
                self._undo.callback(self._open[key].close)
            return self._open[key]


def _identity(address: Address) -> object:
    return address.server.shown if address.server else address.path
