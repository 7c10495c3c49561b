"""What an effect declares: its options, its hooks and its undo."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, TypeAlias

from waypost._errors import Rejected, Unstorable, UsageError
from waypost._policy.durations import Duration, seconds
from waypost._runtime.declarations.base import DeclaringApp, Definition, WorkflowDefinition, check_flag
from waypost._runtime.declarations.keys import BusinessKey
from waypost._runtime.declarations.signatures import Arguments, Hook, is_async
from waypost._runtime.drivers import NeverRan
from waypost._store.tables.once_names import Name
from waypost._values import annotations, display, schemas, secrets
from waypost._values.encoding import Purpose, to_tree

Names: TypeAlias = str | Sequence[str]

_DAY_SECONDS = 86_400.0

lent: ContextVar[Any] = ContextVar("waypost.connection", default=None)
"""The store's connection, inside the function of a transaction."""


def _is_secret_type(hint: object) -> bool:
    return isinstance(hint, type) and secrets.is_secret_type(hint)


class Sendable(Definition):
    """What an effect and an undo have in common: how they are sent, and how a doubt about them is settled."""

    guard: Hook | None = None
    lookup: Hook | None = None
    is_transaction = False

    def __init__(
        self,
        home: DeclaringApp,
        function: Callable[..., Any],
        *,
        timeout: Duration | None = None,
        idempotent: bool | Duration = False,
        arrives_within: Duration = 30,
        rejected_on: Collection[type[Exception]] = (),
        **options: Any,
    ) -> None:
        super().__init__(home, function, **options)
        self.timeout_seconds = None if timeout is None else seconds(timeout, f"timeout= of {self.name}")
        self.arrives_within_seconds = seconds(arrives_within, f"arrives_within= of {self.name}", zero=True)
        self.idempotent_seconds = (
            _DAY_SECONDS * idempotent
            if isinstance(idempotent, bool)
            else seconds(idempotent, f"idempotent= of {self.name}")
        )
        if not isinstance(rejected_on, Collection) or not all(
            isinstance(cls, type) and issubclass(cls, Exception) for cls in rejected_on
        ):
            raise UsageError(f"rejected_on= of {self.name} is a list of exception classes, not {rejected_on!r}.")
        self._rejected_on: tuple[type[Exception], ...] = (Rejected, NeverRan, *rejected_on)

    @property
    def rejections(self) -> tuple[type[Exception], ...]:
        return (*self._rejected_on, *self.home.rejected_on)

    def body(self, arguments: Arguments) -> Any:
        args, kwargs = self.signature.unbind(arguments)
        return self.function(*args, **kwargs)

    def set_lookup(self, function: Callable[..., Any]) -> None:
        if self.is_transaction:
            raise UsageError(f"{self.name} is a transaction and is never in doubt, so it takes no lookup.")
        self.lookup = self._hook(self.lookup, function, "lookup")
        self.home.codec.catalog.watch(function)

    def _hook(self, earlier: Hook | None, function: Callable[..., Any], role: str) -> Hook:
        self._refuse_second(earlier and earlier.function, function, role)
        return Hook(function, self.signature, f"The {role}", may_be_async=True)

    def _refuse_second(self, earlier: object, function: object, role: str) -> None:
        codes = [
            getattr(inspect.unwrap(hook), "__code__", None) if callable(hook) else None for hook in (earlier, function)
        ]
        # Running a notebook cell again redeclares the hook under another file name, which is allowed.
        if codes[0] and codes[1] and codes[0] != codes[1] and codes[0].co_filename == codes[1].co_filename:
            raise UsageError(f"{self.name} already has its {role}, and a second would replace it; make them one.")


class UndoDefinition(Sendable):
    kind = "undo"

    def __init__(self, effect: "EffectDefinition", function: Callable[..., Any], **options: Any) -> None:
        super().__init__(effect.home, function, **{"name": f"{effect.name[:251]}.undo", **options})
        if "result" in effect.signature.names:
            raise UsageError(f"The undo of {effect.name} gets its result as `result`, so no argument may be named so.")
        if unrecorded := effect.unrecorded.intersection(self.signature.names):
            raise UsageError(f"The undo of {effect.name} may run days later, without the unrecorded {min(unrecorded)}.")
        self.signature = effect.signature.for_undo(effect.name, effect.unrecorded)
        self.hook = Hook(function, self.signature, "The undo", may_be_async=True)

    def body(self, arguments: Arguments) -> Any:
        return self.hook(arguments)

    def wants(self, name: str) -> bool:
        return any(name in hook.wants or hook.wants_all for hook in (self.hook, self.lookup) if hook)


class EffectDefinition(Sendable):
    kind = "effect"

    def __init__(
        self,
        home: DeclaringApp,
        function: Callable[..., Any],
        *,
        once_per: str | Callable[..., Any] | None = None,
        needs_approval: bool | Callable[..., Any] = False,
        approval_expires: Duration | None = None,
        standalone: bool = False,
        about: str | Callable[..., Any] | Sequence[str] | None = None,
        recheck: bool = True,
        formerly: Names = (),
        distinct_from: Names = (),
        **options: Any,
    ) -> None:
        super().__init__(home, function, **options)
        self.business_key = None if once_per is None else BusinessKey(self, once_per, "once_per=")
        self.recheck = check_flag(recheck, f"recheck= of {self.name}")
        each = about if isinstance(about, list | tuple) else [about]
        self._about = None if about is None else [self._subject(given) for given in each]
        self.formerly = self._names(formerly, "formerly=")
        self.former_names = [name.effect for name in self.formerly if name.effect != self.name]
        self.first_name = self.formerly[0] if self.formerly else Name(home.name, self.name)
        self.distinct_from = self._names(distinct_from, "distinct_from=")
        if both := set(self.formerly) & set(self.distinct_from):
            raise UsageError(f"{self.name} names {min(both).effect} in both formerly= and distinct_from=.")
        self._needs_approval = (
            needs_approval
            if isinstance(needs_approval, bool)
            else Hook(needs_approval, self.signature, "needs_approval=")
        )
        if approval_expires is not None and not needs_approval:
            raise UsageError(f"{self.name} has approval_expires=, but no needs_approval=.")
        self.approval_seconds = None if approval_expires is None else seconds(approval_expires, "approval_expires=")
        self.standalone = standalone
        self.alone: WorkflowDefinition | None = None
        """For a standalone effect, the workflow of the one-call run that wraps it when it is called outside any run."""
        self.undo: UndoDefinition | None = None
        self.fake: Hook | None = None

    def _subject(self, given: Any) -> Callable[[Arguments], Any]:
        if isinstance(given, str) and "{" in given:
            return BusinessKey(self, given, "about=").text
        if isinstance(given, str):
            self.signature.check_names([given], "about=")
            return lambda arguments: (self.signature.defaults | arguments).get(given)
        return Hook(given, self.signature, "about=")

    def about(self, arguments: Arguments) -> list[Any] | None:
        """The keys that `about=` gives, as plain JSON."""
        if self._about is None:
            return None
        keys = [subject(arguments) for subject in self._about]
        return list(display.plain(to_tree(keys, self.home.codec.catalog, "about=", Purpose.COMPARISON)))

    def _names(self, given: Names, option: str) -> list[Name]:
        each = given if isinstance(given, list | tuple) else [given]
        texts = [text for text in each if isinstance(text, str) and 0 < len(text) <= 513]
        if len(texts) != len(each):
            raise UsageError(f'{option} of {self.name} is a name, "app:name", or a list of them; got {given!r:.80}.')
        return [self._name_in(text) for text in texts]

    def _name_in(self, text: str) -> Name:
        if text.startswith(own := f"{self.home.name}:"):  # so that the effect's own name may have a colon
            return Name(self.home.name, text.removeprefix(own))
        app, _, name = text.rpartition(":")
        return Name(app or self.home.name, name)

    def needs_approval(self, arguments: Arguments) -> bool:
        needed = self._needs_approval if isinstance(self._needs_approval, bool) else self._needs_approval(arguments)
        if needed is None:  # a forgotten `return` must not skip the approval
            raise UsageError(f"needs_approval= of {self.name} returned None, and must say True or False.")
        return bool(needed)

    @functools.cached_property
    def schemas(self) -> dict[str, Any]:
        """The JSON Schema of each argument that an approver may correct."""
        names = [name for name in self.signature.names if name not in self.unrecorded and name != self.signature.spread]
        hints = {name: self.annotations.get(name, Any) for name in names}
        secret = {name for name, hint in hints.items() if any(map(_is_secret_type, (hint, *typing.get_args(hint))))}
        return {name: schemas.of(hint) for name, hint in hints.items() if name not in secret}

    @property
    def shapes_digest(self) -> str:
        """A digest of the argument types, which shows whether they have changed since an approver's correction."""
        versions = {
            cls.__qualname__: migration.version for cls, migration in self.home.codec.catalog.migrations.items()
        }
        return self.home.codec.fingerprint({"schemas": self.schemas, "versions": versions}).digest

    def left_out(self, passed: Collection[str]) -> dict[str, str | None]:
        """The defaults that the call relies on, for approvers.

        Only numbers, booleans and None are shown with a value.
        """
        defaults = {
            name: v for name, v in self.signature.defaults.items() if name not in passed and name not in self.unrecorded
        }
        plain = {name: v for name, v in defaults.items() if not self.home.codec.credentials_in(name, v)}
        return {
            name: str(v) if name in plain and isinstance(v, int | float | Decimal | None) else None
            for name, v in defaults.items()
        }

    def defaults_digest(self, passed: Collection[str], salt: str) -> str:
        """A digest of the defaults that the call relies on, to show whether they have changed since its approval."""
        digests = []
        for name, value in self.signature.defaults.items():
            with contextlib.suppress(Unstorable):
                digests += (
                    []
                    if name in passed or name in self.uncompared
                    else [self.home.codec.fingerprint({name: value}, salt).digest]
                )
        return self.home.codec.fingerprint({"defaults": digests}).digest

    def set_guard(self, function: Callable[..., Any]) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"The guard of {self.name} is a generator; have it return a list of its complaints.")
        self.guard = self._hook(self.guard, function, "guard")

    def set_fake(self, function: Callable[..., Any]) -> None:
        self.fake = self._hook(self.fake, function, "fake")
        self.home.codec.catalog.watch(function)

    def set_undo(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._refuse_second(self.undo and self.undo.function, function, "undo")
        self.undo = UndoDefinition(self, function, **options)


def effects_of(home: DeclaringApp) -> list[EffectDefinition]:
    return [each for each in list(home.definitions.values()) if isinstance(each, EffectDefinition)]


def effect_named(home: DeclaringApp, name: Name) -> EffectDefinition | None:
    """The app's effect that has this name, or lists it in `formerly=`."""
    declared = home.definitions.get(("effect", name.effect, "")) if name.app == home.name else None
    if isinstance(declared, EffectDefinition):
        return declared
    return next((effect for effect in effects_of(home) if name in effect.formerly), None)


class TransactionDefinition(EffectDefinition):
    decorator = "transaction"
    is_transaction = True

    def __init__(self, home: DeclaringApp, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(home, _with_connection(function), **options)

    def set_undo(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if options.keys() - {"name"}:
            raise UsageError(f"The undo of {self.name} is a transaction too, and takes no option but name=.")
        super().set_undo(_with_connection(function), options)
        if self.undo:
            self.undo.is_transaction = True


def _with_connection(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a transaction's function so that its first parameter is hidden, and gets the store's connection."""
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"@app.transaction decorates a function and takes its options by keyword; got {function!r}.")
    signature = annotations.signature(function)
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise UsageError(
            f"The first parameter of {getattr(function, '__name__', function)} is for the store's connection."
        )

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return function(lent.get(), *args, **kwargs)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return await function(lent.get(), *args, **kwargs)

    outer: Any = functools.wraps(function)(asynchronous if is_async(function) else blocking)
    outer.__signature__ = signature.replace(parameters=parameters[1:])
    written = annotations.as_written(outer)
    outer.__annotations__ = {name: hint for name, hint in written.items() if name != parameters[0].name}
    return outer  # type: ignore[no-any-return]
