"""What the decorators declare. Whatever makes no sense is refused here, before anything runs."""

import contextlib
import functools
import inspect
import os
import re
import string
from collections.abc import Callable, Collection
from hashlib import blake2b
from typing import Any, Protocol

from waypost._errors import Rejected, Unstorable, UsageError
from waypost._policy.durations import Duration, seconds
from waypost._runtime.engine import Engine
from waypost._runtime.signatures import Arguments, Hook, Signature, is_async
from waypost._values import annotations, blobs
from waypost._values.codec import Codec, Fingerprint

_DAY_SECONDS = 86_400.0


class Home(Protocol):
    """The app that a definition belongs to."""

    name: str
    codec: Codec

    def engine(self) -> Engine: ...


class Definition:
    kind = "function"

    def __init__(
        self,
        home: Home,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        unrecorded: Collection[str] = (),
        match_on: Callable[..., Any] | None = None,
    ) -> None:
        self.home = home
        self.function = function
        self.name = _name_of(function, name, self.kind)
        self.is_async = is_async(function)
        self.signature = Signature(function, self.name)
        self.unrecorded = self.signature.check_names(unrecorded, "unrecorded=")
        self._uncompared = self.unrecorded | self.signature.check_names(ignore, "ignore=")
        self._match_on = None if match_on is None else Hook(match_on, self.signature, "match_on=")
        home.codec.catalog.watch(function)

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        return annotations.of_function(self.function)

    def fingerprint(self, arguments: Arguments) -> Fingerprint:
        if self._match_on:
            arguments = {"match_on": self._match_on(arguments)}
        elif self._uncompared:
            arguments = {name: value for name, value in arguments.items() if name not in self._uncompared}
        try:
            return self.home.codec.fingerprint(arguments)
        except Unstorable as error:
            raise self._unstorable_argument(error) from None

    def store_arguments(self, arguments: Arguments) -> bytes:
        try:
            return self.home.codec.store_arguments({k: v for k, v in arguments.items() if k not in self.unrecorded})
        except Unstorable as error:
            raise self._unstorable_argument(error) from None

    def restore_arguments(self, stored: bytes, live: Arguments) -> Arguments:
        """The recorded arguments, with the unrecorded ones of the present call."""
        return self.home.codec.load_arguments(stored) | {k: v for k, v in live.items() if k in self.unrecorded}

    def _unstorable_argument(self, error: Unstorable) -> Unstorable:
        return Unstorable(
            f"An argument of the {self.kind} {self.name} cannot be recorded: {error}. "
            "One that need not be (a client, a token, self) belongs in unrecorded=[...]."
        )

    def store_result(self, value: Any, number: int | None = None) -> tuple[bytes, Any]:
        try:
            return self.home.codec.store(value, "result")
        except Unstorable as error:
            call = f"{self.name} (call {number})" if number else self.name
            raise Unstorable(f"The result of {call} cannot be stored: {error}") from None


def _name_of(function: object, name: object, kind: str) -> str:
    if not callable(function) or isinstance(function, type | staticmethod):
        raise UsageError(f"@app.{kind} decorates a function and takes its options by keyword; got {function!r}.")
    if name is None:
        name = getattr(function, "__name__", "<lambda>")
        if name == "<lambda>":
            raise UsageError(f"This {kind} has no name of its own, so it needs name=.")
    if not isinstance(name, str) or not 0 < len(name) <= 256:
        raise UsageError(f"The name of a {kind} is a string of 1 to 256 characters, not {name!r:.80}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The {kind} {name} is a generator, and must return its result instead.")
    return name


class WorkflowDefinition(Definition):
    kind = "workflow"

    def __init__(self, home: Home, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(home, function, **options)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.location = f"{os.path.abspath(code.co_filename) if code else 'FILE'}:{self.name}"
        self.id_prefix = re.sub(r"[^\w.-]", "_", self.name)[:60]

    @functools.cached_property
    def source_digest(self) -> str:
        source = ""
        with contextlib.suppress(Exception):  # typed at a prompt, or its file has changed since
            source = inspect.getsource(self.function)
        return blake2b(blobs.serialise(source), digest_size=6).hexdigest() if source else "unknown"


class StepDefinition(Definition):
    kind = "step"

    def __init__(self, home: Home, function: Callable[..., Any], *, timeout: Duration | None = None, **options: Any):
        super().__init__(home, function, **options)
        self.timeout_seconds = None if timeout is None else seconds(timeout, f"timeout= of {self.name}")


class EffectDefinition(Definition):
    kind = "effect"

    def __init__(
        self,
        home: Home,
        function: Callable[..., Any],
        *,
        timeout: Duration | None = None,
        once_per: str | Callable[..., Any] | None = None,
        idempotent: bool | Duration = False,
        arrives_within: Duration = 30,
        rejected_on: Collection[type[Exception]] = (),
        standalone: bool = False,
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
        self.rejections: tuple[type[Exception], ...] = (Rejected, *self._error_classes(rejected_on))
        self.standalone = standalone
        self.alone: WorkflowDefinition | None = None
        """The workflow of the one-call runs that a standalone effect makes."""
        self.lookup: Hook | None = None
        self._once_per = None if once_per is None else self._key_maker(once_per)

    def _error_classes(self, classes: Any) -> Collection[type[Exception]]:
        if not isinstance(classes, Collection) or not all(
            isinstance(cls, type) and issubclass(cls, Exception) for cls in classes
        ):
            raise UsageError(f"rejected_on= of {self.name} is a list of exception classes, not {classes!r}.")
        return classes

    def _key_maker(self, once_per: str | Callable[..., Any]) -> Callable[[Arguments], Any]:
        maker: Callable[[Arguments], Any]
        if isinstance(once_per, str):
            try:
                fields = [field for _, field, _, _ in string.Formatter().parse(once_per) if field is not None]
            except ValueError as error:
                raise UsageError(f"once_per= of {self.name} is no valid format string: {error}.") from None
            if once_per in self.signature.names:
                raise UsageError(f'once_per= of {self.name} would be one key for every call; write "{{{once_per}}}".')
            used = self.signature.check_names([re.split(r"[.\[]", field)[0] for field in fields], "once_per=")
            maker = functools.partial(_format, once_per, self.signature.defaults)
        else:
            maker = Hook(once_per, self.signature, "once_per=")
            used = maker.wants
        if secret := used & self.unrecorded:
            raise UsageError(f"once_per= of {self.name} is stored, so it cannot use the unrecorded {min(secret)}.")
        return maker

    def business_key(self, arguments: Arguments) -> tuple[str, str] | None:
        """The call's `once_per` key: its digest for the whole store, and its text for people."""
        if self._once_per is None:
            return None
        key = self._once_per(arguments)
        if key is None:
            raise UsageError(f"once_per= of {self.name} returned None, which identifies nothing.")
        key = str(key) if type(key) is int else key
        whole = self.home.codec.fingerprint({"app": self.home.name, "effect": self.name, "once_per": key})
        return whole.digest, key[:256] if type(key) is str else whole.arguments["once_per"][1]

    def set_lookup(self, function: Callable[..., Any]) -> None:
        self.lookup = Hook(function, self.signature, "The lookup", may_be_async=self.is_async)
        self.home.codec.catalog.watch(function)


def _format(template: str, defaults: Arguments, arguments: Arguments) -> str:
    return template.format_map(defaults | arguments)
