"""`App`, on which an author declares workflows, steps, effects, memories and views."""

import os
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, Unpack, overload

from waypost._app import handles
from waypost._app.state import AppState
from waypost._app.types import (
    Effect,
    EffectOptions,
    Step,
    StepDecorator,
    StepOptions,
    TransactionOptions,
    Workflow,
    WorkflowDecorator,
    WorkflowOptions,
)
from waypost._context.conversation import Conversation
from waypost._errors import UsageError
from waypost._policy.classes import ErrorClass
from waypost._policy.durations import Duration, seconds
from waypost._policy.retention import Retention
from waypost._policy.retries import whole_number
from waypost._runtime.declarations.base import WorkflowDefinition, check_queue
from waypost._runtime.declarations.effect import EffectDefinition, TransactionDefinition
from waypost._runtime.declarations.step import StepDefinition
from waypost._store import addresses
from waypost._values.catalog import Custom, Migration, has_fields

if TYPE_CHECKING:
    from waypost._memory.embeddings import Embed
    from waypost._memory.memory import Memory
    from waypost._views.identity.declarations import Crosswalks, Reader, Veto
    from waypost._views.model.declarations import Join, Pick, Resolver, System, TableOf
    from waypost._views.read.view import View
    from waypost._views.sources.protocol import Source

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class App:
    """A set of workflows, steps and effects, and the store that keeps their runs.

    - `store`: a path or URL. The default is `$WAYPOST_STORE`, or else the project's `.waypost/state.db`.
    - `keys`: encrypt the store, and new values use the first. The default is `$WAYPOST_KEYS` or `$WAYPOST_KEYS_FILE`.
      With none, the store is not encrypted.
    - `blobs`: a directory or fsspec URL for large values. The default is `$WAYPOST_BLOBS`, or else the store itself.
    - `bundle`: values that are stored with each new run, which sees them unchanged for its whole life.
    - `lease`: how long a process may be silent before another takes over its runs. The default is `$WAYPOST_LEASE`, or
      else 15 seconds.
    - `patience`: how long a replay may make no progress, while recorded calls are unclaimed, before its run is blocked
      as diverged.
    - `classify`: returns the class of a step's error, or None to let Waypost decide.
    - `queues`: for each queue, the most runs that workers drive at one time, or None for no limit.
    - `retention`: what workers keep when they prune. With None, they do not prune.
    """

    def __init__(
        self,
        name: str,
        *,
        store: addresses.StoreURL | None = None,
        keys: addresses.Keys | None = None,
        blobs: addresses.StoreURL | None = None,
        bundle: Mapping[str, Any] | None = None,
        lease: Duration | None = None,
        patience: Duration = 3,
        classify: Callable[[Exception], ErrorClass | str | None] | None = None,
        queues: Mapping[str, int | None] | None = None,
        retention: Retention | None = Retention(),
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 256:
            raise UsageError(f"The name of an app is a string of 1 to 256 characters, not {name!r:.80}.")
        if bundle is not None and not (isinstance(bundle, Mapping) and all(isinstance(key, str) for key in bundle)):
            raise UsageError(f"bundle= is a mapping of names to values, not a {type(bundle).__name__} like this one.")
        if classify is not None and not callable(classify):
            raise UsageError(f"classify= is a function of the error, not {classify!r}.")
        if queues is not None and not isinstance(queues, Mapping):
            raise UsageError(f"queues= is a mapping of names to limits or None, not {queues!r:.60}.")
        if retention is not None and not isinstance(retention, Retention):
            raise UsageError(f"retention= is a waypost.Retention or None, not {retention!r:.60}.")
        address = None if store is None else addresses.parse(store)
        lease_seconds = None if lease is None else seconds(lease, "lease=")
        self._home = AppState(name, address, dict(bundle or {}), lease_seconds, seconds(patience, "patience="))
        self._home.app, self._home.classify = self, classify
        self._home.blobs = None if blobs is None else addresses.directory(blobs)
        self._home.keys = None if keys is None else addresses.parse_keys(keys)
        self._home.retention = retention
        for queue, limit in (queues or {}).items():
            checked = None if limit is None else whole_number(limit, f"The limit of the queue {queue}", least=1)
            self._home.queues[check_queue(queue)] = checked
        for value in self._home.bundle.values():
            self._home.codec.catalog.admit(type(value))

    @property
    def name(self) -> str:
        return self._home.name

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    def use_store(self, store: addresses.StoreURL) -> None:
        """Points the app at another store. In a unit test, `"memory:"` gives an empty one each time."""
        self._home.move(addresses.parse(store))

    def close(self) -> None:
        """Closes the store, which is opened again on next use. Call it only when no run is being driven."""
        self._home.close()

    @overload
    def step(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[StepOptions]
    ) -> Step[P, Coroutine[Any, Any, R], Coroutine[Any, Any, None]]: ...
    @overload
    def step(self, function: Callable[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R, None]: ...
    @overload
    def step(self, /, **options: Unpack[StepOptions]) -> StepDecorator: ...
    def step(self, function: Any = None, /, **options: Unpack[StepOptions]) -> Any:
        """Declares a function that reads or thinks. It must be safe to run twice, as a crash may cut it short."""

        def decorate(function: Any) -> Any:
            return handles.step(self._home.declare(StepDefinition, function, options, StepOptions))

        return decorate if function is None else decorate(function)

    @overload
    def effect(self, function: Callable[P, R], /, **options: Unpack[EffectOptions]) -> Effect[P, R]: ...
    @overload
    def effect(self, /, **options: Unpack[EffectOptions]) -> Callable[[Callable[P, R]], Effect[P, R]]: ...
    def effect(self, function: Any = None, /, **options: Unpack[EffectOptions]) -> Any:
        """Declares a function that changes the world. It is sent again only when that cannot double it."""

        def decorate(function: Any) -> Any:
            return handles.effect(self._home.declare(EffectDefinition, function, options, EffectOptions))

        return decorate if function is None else decorate(function)

    @overload
    def transaction(
        self, function: Callable[Concatenate[Any, P], R], /, **options: Unpack[TransactionOptions]
    ) -> Effect[P, R]: ...
    @overload
    def transaction(
        self, /, **options: Unpack[TransactionOptions]
    ) -> Callable[[Callable[Concatenate[Any, P], R]], Effect[P, R]]: ...
    def transaction(self, function: Any = None, /, **options: Unpack[TransactionOptions]) -> Any:
        """Declares an effect on the store's own database. Its writes commit with its record, so exactly once.

        The function's first parameter gets the connection, and so does that of its undo. Callers leave it out.
        """

        def decorate(function: Any) -> Any:
            return handles.effect(self._home.declare(TransactionDefinition, function, options, TransactionOptions))

        return decorate if function is None else decorate(function)

    @overload
    def workflow(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[WorkflowOptions]
    ) -> Workflow[P, Coroutine[Any, Any, R], Coroutine[Any, Any, str]]: ...
    @overload
    def workflow(self, function: Callable[P, R], /, **options: Unpack[WorkflowOptions]) -> Workflow[P, R, str]: ...
    @overload
    def workflow(self, /, **options: Unpack[WorkflowOptions]) -> WorkflowDecorator: ...
    def workflow(self, function: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
        """Declares control flow over steps and effects. Given their recorded outcomes, it must make the same calls."""

        def decorate(function: Any) -> Any:
            return handles.workflow(self._home.declare(WorkflowDefinition, function, options, WorkflowOptions))

        return decorate if function is None else decorate(function)

    def tool_loop(
        self,
        client: Any,
        *,
        tools: Sequence[Callable[..., Any]] = (),
        system: str | Callable[[], str] | None = None,
        name: str = "agent",
        max_turns: int = 50,
        **request: Any,
    ) -> Callable[[Conversation], Any]:
        """Returns a function for workflows that lets a model use `tools`.

        The function is sync or async, like the `openai` or `anthropic` `client`. It takes a Conversation, adds to it
        until the model calls no tool, and returns the model's text. `request` goes to the client with each call, and
        must have `model`.
        """
        from waypost._context.tool_loops import ToolLoop  # slow to import

        loop = ToolLoop(
            self.step, self._home.codec, client, tools, name=name, system=system, max_turns=max_turns, request=request
        )
        return loop.handle()

    def memory(self, name: str, *, ttl: Duration | None = None, embed: "Embed | None" = None) -> "Memory":
        """The app's long-term memory of this name. A value expires `ttl` after it was written.

        It is searched by words and, with `embed`, also by meaning. That is a function from a list of texts to their
        vectors (or from one text to its vector), `"local"` for a small model, or the Path of a folder with an ONNX one.
        """
        from waypost._memory.memory import Memory  # slow to import

        return Memory(self._home, name, ttl, embed)

    def source(
        self, name: str, source: "str | Source", *, exclude: Mapping[str, Collection[str]] | None = None
    ) -> "System":
        """Declares a system of record for views, by its URL. Only a maintainer connects to it.

        `exclude` gives for a table the columns that must never reach the store.
        """
        from waypost._views.model.declarations import System

        return self._home.declared().add_system(System(name, source, exclude))

    def identity(
        self,
        name: str,
        tables: "Mapping[TableOf, Reader]",
        *,
        fields: Mapping[str, str] | None = None,
        match: Sequence[str | Sequence[str]] = (),
        crosswalk: "Crosswalks | None" = None,
        veto: "Sequence[Veto] | None" = None,
        model: str | os.PathLike[str] | None = None,
        merge_at: float = 0.99,
        review_at: float | None = 0.5,
        region: str | None = None,
        placeholders: Collection[Any] = (),
        most_shared: int = 10,
        version: str = "",
    ) -> "Resolver":
        """Declares which rows of `tables` are the same person or thing, for views to join on or start from.

        Each table maps `fields` to its columns, or has a function that returns them. Two records are merged if they
        agree on all the fields of a rule in `match`, if a row of a `crosswalk` names both, or if the `model` gives them
        a probability of at least `merge_at`. They are never merged if they differ in all the fields of a `veto`. A pair
        with a probability between `review_at` and `merge_at` waits for a person.
        """
        from waypost._views.identity.declarations import IdentityDefinition

        definition = IdentityDefinition(
            name,
            tables,
            fields=fields,
            match=match,
            crosswalk=crosswalk,
            veto=veto,
            model=model,
            merge_at=merge_at,
            review_at=review_at,
            region=region,
            placeholders=placeholders,
            most_shared=most_shared,
            version=version,
        )
        return self._home.declared().add_identity(definition)

    def view(
        self,
        table: "TableOf | Resolver",
        /,
        *,
        name: str | None = None,
        index: Collection[str] = (),
        version: str = "",
        volatile: Collection[str] = (),
        **joins: "Join | Pick",
    ) -> Callable[[Callable[..., Any]], "View"]:
        """Declares a view with one entity for each row of `table`, or for each entity if `table` is an identity.

        The decorated function must be pure. It computes the entity's value from the row and its joins, or returns None
        to leave the entity out. `index` names the fields of the value that `find` can use. `volatile` names the fields
        whose changes do not stop an effect. A standby maintainer with a lower `version` does not take over.
        """
        from waypost._views.model import answers
        from waypost._views.model.declarations import Resolver, ViewDefinition, check_table
        from waypost._views.read.view import View

        home, table = self._home, table if isinstance(table, Resolver) else check_table(table)

        def decorate(function: Callable[..., Any]) -> View:
            home.declared().add_view(view := ViewDefinition(function, table, joins, name, index, version, volatile))
            home.codec.catalog.watch(function)
            for answer in (answers.Seen, answers.Feed):
                home.codec.catalog.register(answer, None)
            served = View(view.name, lambda: home.engine().store, home.codec, home.name, view)
            home.views[view.name] = served._premises
            return served

        return decorate

    def register(
        self,
        cls: type[T],
        *,
        encode: Callable[[T], Any] | None = None,
        decode: Callable[[Any], T] | None = None,
        formerly: str | Collection[str] = (),
        migrate: Callable[..., Mapping[str, Any]] | None = None,
        version: int = 1,
    ) -> type[T]:
        """Lets a class be stored although no annotation names it. Works as a decorator too.

        A dataclass, attrs class, enum, named tuple, Pydantic model or Stripe object needs nothing more. Any other class
        needs `encode`, to a storable value, and `decode`.
        `formerly` gives the names that the class had when older records were written. `migrate(fields)` or
        `migrate(fields, stored_version)` returns today's fields for a record with other fields or a lower `version`.
        """
        if (encode is None) != (decode is None):
            raise UsageError("register() needs both encode= and decode=, or neither.")
        if type(version) is not int or version < 1 or (version > 1 and migrate is None):
            raise UsageError("version= of a class is a whole number from 1 up, and above 1 it needs migrate=.")
        if migrate is not None and (encode or not (isinstance(cls, type) and has_fields(cls) and callable(migrate))):
            raise UsageError(
                "migrate= is a function, for a dataclass, attrs class, named tuple or Pydantic model without decode=."
            )
        catalog = self._home.codec.catalog
        names = (formerly,) if isinstance(formerly, str) else tuple(formerly)
        catalog.register(cls, Custom(encode, decode) if encode and decode else None, names)
        if migrate:
            catalog.migrations[cls] = Migration(migrate, version)
        return cls
