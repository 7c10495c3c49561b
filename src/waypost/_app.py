"""App: what an agent's author declares."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Coroutine
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from waypost import _handles
from waypost._errors import UsageError
from waypost._handles import Effect, Step, Workflow
from waypost._policy.durations import Duration, seconds
from waypost._runtime.definitions import Definition, EffectDefinition, StepDefinition, WorkflowDefinition
from waypost._runtime.engine import Engine
from waypost._runtime.environment import Environment
from waypost._store import urls
from waypost._store.store import Store
from waypost._values.catalog import Custom
from waypost._values.codec import Codec

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
D = TypeVar("D", bound=Definition)

_DEFAULT_LEASE_SECONDS = 15.0


class _Options(TypedDict, total=False):
    name: str
    ignore: Collection[str]
    unrecorded: Collection[str]
    match_on: Callable[..., Any]


class _StepOptions(_Options, total=False):
    timeout: Duration | None


class _EffectOptions(_StepOptions, total=False):
    once_per: str | Callable[..., Any] | None
    idempotent: bool | Duration
    arrives_within: Duration
    rejected_on: Collection[type[Exception]]
    standalone: bool


class _WorkflowDecorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Workflow[P, Coroutine[Any, Any, R], Coroutine[Any, Any, str]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Workflow[P, R, str]: ...


class Home:
    """An app's store and declarations. The store is opened on first use, so importing an app touches nothing."""

    def __init__(self, name: str, address: urls.Address | None, lease_seconds: float | None) -> None:
        self.name = name
        self.codec = Codec()
        self.environment = Environment()
        self.definitions: dict[tuple[str, str], Definition] = {}
        self.address = address
        self._lease_seconds = lease_seconds
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    def engine(self) -> Engine:
        engine = self._engine
        if engine is not None and engine.pid == os.getpid():
            return engine
        with self._lock:
            if self._engine is engine:
                lease_seconds = self._lease_seconds or _lease_from_environment()
                store = Store(self.address or urls.parse(None), self.environment.now, create=True)
                if store.created and store.address.path:
                    logging.getLogger("waypost").info("Created the store %s.", store.address)
                self._engine = Engine(store, self.environment, lease_seconds)
        return self.engine()

    def close(self) -> None:
        with self._lock:
            engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def move(self, address: urls.Address) -> None:
        self.close()
        self.address = address

    def declare(self, kind: type[D], function: Any, options: Any, known: type) -> D:
        if unknown := options.keys() - known.__annotations__.keys():
            raise UsageError(
                f"@app.{kind.kind} has no option {min(unknown)}=; it has {', '.join(known.__annotations__)}."
            )
        if inner := _handles.definition_of(function):
            raise UsageError(f"{inner.name} is already declared as a {inner.kind}; a function can be only one thing.")
        definition = kind(self, function, **options)
        earlier = self.definitions.get((kind.kind, definition.name))
        # The same definition may come again: a cell of a notebook, or a closure made on each call.
        if earlier and _origin(earlier.function) != _origin(function):
            raise UsageError(
                f"The app {self.name} already has a {kind.kind} named {definition.name}, from "
                f"{_origin(earlier.function)}; records go by name, so give one of them name=."
            )
        self.definitions[kind.kind, definition.name] = definition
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


class App:
    """A set of workflows, steps and effects, and the store that keeps their runs.

    `store` is a path or URL; without it, `$WAYPOST_STORE` is used, and else `.waypost/state.db`. `lease` is how long
    an owner may be silent before another takes its runs; without it, `$WAYPOST_LEASE` is used, and else 15 seconds.
    """

    def __init__(self, name: str, *, store: urls.StoreURL | None = None, lease: Duration | None = None) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 256:
            raise UsageError(f"The name of an app is a string of 1 to 256 characters, not {name!r:.80}.")
        address = None if store is None else urls.parse(store)
        self._home = Home(name, address, None if lease is None else seconds(lease, "lease="))

    @property
    def name(self) -> str:
        return self._home.name

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    def use_store(self, store: urls.StoreURL) -> None:
        """Points the app at another store. In a unit test, `"memory:"` gives an empty one each time."""
        self._home.move(urls.parse(store))

    def close(self) -> None:
        """Closes the store, which is opened again on next use. Call it only when no run is being driven."""
        self._home.close()

    @overload
    def step(self, function: Callable[P, R], /, **options: Unpack[_StepOptions]) -> Step[P, R]: ...
    @overload
    def step(self, /, **options: Unpack[_StepOptions]) -> Callable[[Callable[P, R]], Step[P, R]]: ...
    def step(self, function: Any = None, /, **options: Unpack[_StepOptions]) -> Any:
        """Declares a function that reads or thinks. It must be safe to run twice, as a crash may cut it short."""

        def decorate(function: Any) -> Any:
            return _handles.step(self._home.declare(StepDefinition, function, options, _StepOptions))

        return decorate if function is None else decorate(function)

    @overload
    def effect(self, function: Callable[P, R], /, **options: Unpack[_EffectOptions]) -> Effect[P, R]: ...
    @overload
    def effect(self, /, **options: Unpack[_EffectOptions]) -> Callable[[Callable[P, R]], Effect[P, R]]: ...
    def effect(self, function: Any = None, /, **options: Unpack[_EffectOptions]) -> Any:
        """Declares a function that changes the world. It is sent again only when that cannot double it."""

        def decorate(function: Any) -> Any:
            return _handles.effect(self._home.declare(EffectDefinition, function, options, _EffectOptions))

        return decorate if function is None else decorate(function)

    @overload
    def workflow(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[_Options]
    ) -> Workflow[P, Coroutine[Any, Any, R], Coroutine[Any, Any, str]]: ...
    @overload
    def workflow(self, function: Callable[P, R], /, **options: Unpack[_Options]) -> Workflow[P, R, str]: ...
    @overload
    def workflow(self, /, **options: Unpack[_Options]) -> _WorkflowDecorator: ...
    def workflow(self, function: Any = None, /, **options: Unpack[_Options]) -> Any:
        """Declares control flow over steps and effects. Given their recorded outcomes, it must make the same calls."""

        def decorate(function: Any) -> Any:
            return _handles.workflow(self._home.declare(WorkflowDefinition, function, options, _Options))

        return decorate if function is None else decorate(function)

    def register(
        self,
        cls: type[T],
        *,
        encode: Callable[[T], Any] | None = None,
        decode: Callable[[Any], T] | None = None,
        formerly: str | Collection[str] = (),
    ) -> type[T]:
        """Lets a class be stored although no annotation names it. Works as a decorator too.

        Anything but a dataclass, enum, named tuple or Pydantic model needs `encode`, to a storable value, and `decode`.
        `formerly` gives the names that the class had when older records were written.
        """
        if (encode is None) != (decode is None):
            raise UsageError("register() needs both encode= and decode=, or neither.")
        names = (formerly,) if isinstance(formerly, str) else tuple(formerly)
        self._home.codec.catalog.register(cls, Custom(encode, decode) if encode and decode else None, names)
        return cls
