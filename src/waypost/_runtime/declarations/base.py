"""What all the decorators declare, and the declaration of a workflow. Bad options raise here, before anything runs."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

from waypost._errors import Undecodable, Unstorable, UsageError
from waypost._journal.records import DEFAULT_QUEUE, Run, check_topic
from waypost._journal.states import Status
from waypost._policy.budgets import Budget
from waypost._policy.classes import ErrorClass
from waypost._policy.retention import Retention
from waypost._runtime.declarations.keys import BusinessKey
from waypost._runtime.declarations.observers import Watcher
from waypost._runtime.declarations.signatures import Arguments, Hook, Signature, is_async
from waypost._runtime.leases import Engine
from waypost._store.addresses import Address
from waypost._store.tables import queues
from waypost._values import annotations, blobs, credentials, secrets
from waypost._values.added_fields import Defaults
from waypost._values.codec import Codec, Fingerprint, Offer
from waypost._values.encoding import Select

_GLANCE_BYTES = 2048  # `match_on` often exists to avoid walking a large argument, so search only its start


class DeclaringApp(Protocol):
    """The app that a definition belongs to, which the engine calls its `home`."""

    name: str
    codec: Codec
    bundle: Mapping[str, Any]
    keys: tuple[bytes, ...] | None
    blobs: str | None
    queues: dict[str, int | None]
    retention: Retention | None
    patience_seconds: float
    classify: Callable[[Exception], ErrorClass | str | None] | None
    definitions: "dict[tuple[str, str, str], Definition]"
    """By kind, name and version, in the order of declaration."""
    chores: dict[str, Callable[[], object]]
    """Jobs that a worker does for the app about once a minute, by name."""
    rejected_on: set[type[Exception]]
    """Errors that count as a rejection for every effect of the app.

    Integrations add the classes with which their framework has a tool tell the model to try something else.
    """

    views: dict[str, object]
    """By the name of each view, the object that reads it again for a recheck."""

    def whereabouts(self) -> Address: ...
    def engine(self) -> Engine: ...
    def watcher(self) -> Watcher | None: ...


class Definition:
    """A decorated function, and how its arguments and its result are compared, stored and restored."""

    kind = "function"
    decorator = ""
    """The name of the decorator, if it is not the same as `kind`."""
    version = ""

    def __init__(
        self,
        home: DeclaringApp,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        unrecorded: Collection[str] = (),
        match_on: Callable[..., Any] | None = None,
        formerly: str | Sequence[str] = (),
    ) -> None:
        self.home = home
        self.function = function
        self.name = _name_of(function, name, self.kind)
        self.former_names: list[Any] = list(formerly) if isinstance(formerly, list | tuple) else [formerly]
        if not all(isinstance(former, str) and 0 < len(former) <= 256 for former in self.former_names):
            raise UsageError(f"formerly= of {self.name} is a name or a list of names; got {formerly!r:.80}.")
        self.streams = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        self.is_async = is_async(function) or inspect.isasyncgenfunction(function)
        self.signature = Signature(function, self.name)
        self.unrecorded = self.signature.check_names(unrecorded, "unrecorded=")
        self.ignored = self.signature.check_names(ignore, "ignore=")
        self.uncompared = self.unrecorded | self.ignored
        self.match_on = None if match_on is None else Hook(match_on, self.signature, "match_on=")
        home.codec.catalog.watch(function)

    @property
    def names(self) -> list[str]:
        """The name, and then the former names."""
        return [self.name, *self.former_names]

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        return annotations.of_function(self.function)

    def note_secrets(self, arguments: Arguments) -> None:
        """Has the credentials among the arguments masked in the error that is about to be stored.

        They are noted again now because the scrubber may have forgotten them during a long call.
        """
        codec = self.home.codec
        self._note_declared(arguments)
        for name, value in arguments.items():
            if isinstance(value, Offer):
                codec.scrubber.remember_texts(credentials.in_arguments({name: value.tree}))
            elif name not in self.unrecorded:
                codec.credentials_in(name, value)

    def _note_declared(self, arguments: Arguments) -> None:
        for name, value in arguments.items():
            if name in self.unrecorded or secrets.is_secret(value):
                self.home.codec.scrubber.remember(value)

    def compared(self, arguments: Arguments) -> Arguments:
        """The values that identify a call, which a replay must repeat."""
        self._note_declared(arguments)
        if self.match_on:
            return {"match_on": self.match_on(arguments)}
        if self.uncompared:
            return {name: value for name, value in arguments.items() if name not in self.uncompared}
        return arguments

    def digest(self, arguments: Arguments, salt: str) -> str:
        """The digest that `fingerprint` would give, without the cost of making previews."""
        if self.match_on:
            return credentials.salted(self.home.codec.digest(self.compared(arguments)), salt)
        return self.home.codec.digest(self.compared(arguments), salt)

    @property
    def codec(self) -> Codec:
        return self.home.codec

    def fingerprint(self, arguments: Arguments, salt: str) -> Fingerprint:
        compared, codec = self.compared(arguments), self.home.codec
        try:
            if not self.match_on:
                return codec.fingerprint(compared, salt, self)
            # The value of `match_on` has no argument names, and any part of it may derive from a credential.
            given = [(name, value) for name, value in arguments.items() if self.match_on.asks_for(name)]
            has_one = any(codec.credentials_in(name, value, _GLANCE_BYTES) for name, value in given)
            return codec.fingerprint(compared, "", self).concealed(salt, previews=has_one)
        except Unstorable as error:
            raise self._unstorable_argument(error) from None

    def without_credentials(self, text: str, arguments: Arguments, names: Collection[str] | None) -> str:
        """Removes credentials from a text that was made from the arguments in `names`, or from any if that is None."""
        given = self.signature.defaults | arguments
        found = [
            each
            for name in (given if names is None else names)
            for each in self.home.codec.credentials_in(name, given.get(name))
        ]
        return secrets.mask_urls(secrets.without(text, credentials.texts(found)) if found else text)

    def wants(self, name: str) -> bool:
        """Whether the function or its hooks use the argument with this name."""
        return True

    def store_arguments(self, arguments: Arguments) -> bytes:
        recorded = {}
        for name, value in arguments.items():
            if value is credentials.ABSENT:
                if self.wants(name):
                    raise Unstorable(credentials.not_stored(name))
            elif name not in self.unrecorded:
                recorded[name] = value
        try:
            return self.home.codec.store_arguments(recorded)
        except Unstorable as error:
            raise self._unstorable_argument(error) from None

    def restore_arguments(self, stored: bytes, live: Arguments) -> tuple[Arguments, list[str]]:
        """Decodes stored arguments, and adds the unrecorded ones from `live`. Also returns the names still missing."""
        arguments, lacking = self.home.codec.load_arguments(stored, self.annotations, live)
        arguments |= {name: value for name, value in live.items() if name in self.unrecorded}
        return arguments, lacking + sorted(self.unrecorded.intersection(self.signature.required) - arguments.keys())

    def _unstorable_argument(self, error: Unstorable) -> Unstorable:
        return Unstorable(
            f"An argument of the {self.kind} {self.name} cannot be recorded: {error}. "
            "One that need not be (a client, a token, self) belongs in unrecorded=[...]."
        )

    def store_result(self, value: Any, number: int | None = None) -> tuple[bytes, Any]:
        """Returns the encoded result, and the value that decoding it gives."""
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
    if kind != "step" and (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
        raise UsageError(f"The {kind} {name} is a generator, and only a step can stream.")
    return name


def check_flag(flag: object, option: str) -> bool:
    if not isinstance(flag, bool):
        raise UsageError(f"{option} is True or False, not {flag!r:.60}.")
    return flag


def check_queue(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.:-]{0,63}", name, re.ASCII)):
        raise UsageError(f"The name of a queue is 1 to 64 letters, digits and _ . : -, not {name!r:.80}.")
    return name


def check_priority(priority: object) -> int:
    if type(priority) is not int or abs(priority) > 10**9:
        raise UsageError(f"priority= is a whole number within a billion of 0, not {priority!r:.60}.")
    return priority


class RunOptions(NamedTuple):
    """What `workflow.options` sets for new runs."""

    bundle: Mapping[str, Any] | None = None
    queue: str | None = None
    priority: int | None = None


class WorkflowDefinition(Definition):
    kind = "workflow"

    def __init__(
        self,
        home: DeclaringApp,
        function: Callable[..., Any],
        *,
        version: str = "",
        on: str | Collection[str] = (),
        budget: Budget | None = None,
        queue: str = DEFAULT_QUEUE,
        priority: int = 0,
        serial_by: str | Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(home, function, **options)
        if not isinstance(version, str) or len(version) > 256:
            raise UsageError(f"version= of {self.name} is a string of at most 256 characters, not {version!r:.80}.")
        if budget is not None and not isinstance(budget, Budget):
            raise UsageError(f"budget= of {self.name} is a waypost.Budget, not {budget!r}.")
        self.version, self.budget = version, budget
        self.queue, self.priority = check_queue(queue), check_priority(priority)
        self._key = None if serial_by is None else BusinessKey(self, serial_by, "serial_by=")
        home.queues.setdefault(queue, None)
        self.topics = [check_topic(topic) for topic in (on if isinstance(on, list | tuple | set) else [on])]
        if self.topics and not (self.signature.names and self.signature.required in ([], self.signature.names[:1])):
            raise UsageError(f"{self.name} has on=, so it must take the emitted value and need no other argument.")
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.location = f"{os.path.abspath(code.co_filename) if code else 'FILE'}:{self.name}"
        self.id_prefix = re.sub(r"[^\w.-]", "_", self.name)[:60]

    def placement(self, arguments: Arguments, options: RunOptions) -> dict[str, Any]:
        """The fields of a new run that decide when a worker takes it."""
        return {
            "queue": options.queue or self.queue,
            "priority": self.priority if options.priority is None else options.priority,
            "line": self._key and queues.line_named(self.home.name, self._key.text(arguments)),
        }

    def new_run(self, run_id: str, input_digest: str, now: float, placement: dict[str, Any]) -> Run:
        identity = run_id, self.home.name, self.name, input_digest, Status.QUEUED, now, now
        return Run(*identity, self.location, self.source_digest, self.version, **placement)

    def at_version(self, version: str) -> "WorkflowDefinition | None":
        found = self if version == self.version else self.home.definitions.get((self.kind, self.name, version))
        return found if isinstance(found, WorkflowDefinition) else None

    @property
    def names(self) -> list[str]:
        """The name, and then the former names that any version declares."""
        versions = [each for key, each in list(self.home.definitions.items()) if key[:2] == (self.kind, self.name)]
        return list(dict.fromkeys([self.name, *(name for each in (self, *versions) for name in each.former_names)]))

    def was_given(self, arguments: Arguments, stored: bytes, digests: Collection[str], salt: str) -> bool:
        """Whether a run that older code started has this input. A pruned run has only the `digests` of its own."""
        codec, fingerprint = self.home.codec, self.fingerprint(arguments, "")
        with contextlib.suppress(Undecodable, Unstorable):
            theirs, lacking = self.restore_arguments(stored, arguments)
            if not (lacking or self.match_on):
                return codec.present_digest(self.compared(theirs)) == codec.present_digest(self.compared(arguments))

        def is_stored(select: Select) -> bool:
            digest = codec.reshaped(fingerprint, "", select).digest
            return digest in digests or credentials.salted(digest, salt) in digests

        return bool(Defaults(self.compared(arguments), codec.catalog).search(is_stored))

    @functools.cached_property
    def source_digest(self) -> str:
        source = ""
        with contextlib.suppress(Exception):  # the function was typed at a prompt, or its file has changed since
            source = inspect.getsource(self.function)
        return blake2b(blobs.serialise(source), digest_size=6).hexdigest() if source else "unknown"


def newest_workflows(home: DeclaringApp) -> list[WorkflowDefinition]:
    """The version of each workflow that was declared last."""
    return list({d.name: d for d in list(home.definitions.values()) if isinstance(d, WorkflowDefinition)}.values())


def stored_bundle(home: DeclaringApp, overrides: Mapping[str, Any] | None = None) -> bytes:
    try:
        return home.codec.store({**home.bundle, **(overrides or {})}, "bundle")[0]
    except Unstorable as error:
        raise Unstorable(f"The bundle cannot be stored: {error}.") from None


def extended_bundle(home: DeclaringApp, stored: bytes) -> bytes | None:
    """A run's bundle with the entries that the app has gained since, or None if it lacks none."""
    with contextlib.suppress(Undecodable, Unstorable):  # reported where the bundle is read, or a new run is started
        tree = blobs.unpack(stored) if home.bundle else {}
        entries = dict(zip(tree["v"][::2], tree["v"][1::2], strict=True)) if "$" in tree else tree
        if gained := [name for name in home.bundle if name not in entries]:
            entries |= {name: home.codec.tree_of(home.bundle[name], name)[0] for name in gained}
            pairs = [part for pair in entries.items() for part in pair]
            return blobs.pack({"$": "dict", "v": pairs} if "$" in entries else entries)
    return None


def check_former_names(new: Definition, others: Collection[Definition]) -> None:
    """Refuses a former name that another of the same kind also answers to, as records go by name."""
    names = {new.name, *new.former_names}
    for other in others if new.former_names else [each for each in others if each.former_names]:
        if other.kind == new.kind and other.name != new.name and (shared := names & {other.name, *other.former_names}):
            raise UsageError(
                f"The {new.kind}s {other.name} and {new.name} would both get the records of {min(shared)}; "
                "remove that name from formerly=."
            )
