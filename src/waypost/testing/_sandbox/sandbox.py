"""`Sandbox`: what a unit test gets from the fixture `waypost_sandbox`."""

import contextlib
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

from waypost._app import handles
from waypost._app.app import App
from waypost._errors import UsageError
from waypost._journal.records import Call, check_topic
from waypost._journal.states import Kind, State
from waypost._operations import decisions
from waypost._policy.durations import Duration, seconds
from waypost._policy.retries import whole_number
from waypost._runtime import sandboxes
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Hook
from waypost._runtime.drivers import ASYNC, BLOCKING
from waypost._store.store import Store
from waypost.testing._sandbox import replacements
from waypost.testing._sandbox.replacements import Reply
from waypost.testing._sandbox.schedule import Schedule
from waypost.testing._sandbox.scripts import Script

_NOT_GIVEN: Any = object()
_PERSON = "the test"


class Sandbox:
    """While it is open, every app and client of the process uses a scratch store and a clock that skips waits.

    Steps and effects can then be called directly. Leaving the `with` block puts everything back. A run that has waited
    `max_waits` times is taken to be endless, unless `advance` sets the end.
    """

    def __init__(self, *, max_waits: int = 1000) -> None:
        self.max_waits = whole_number(max_waits, "max_waits=", least=1)
        self._undo = contextlib.ExitStack()
        self._opened: Schedule | None = None

    def __enter__(self) -> Self:
        if sandboxes.current:
            raise UsageError("A sandbox is open already, and a process can have only one at a time.")
        try:
            sandboxes.current = self._opened = Schedule(lambda: self.max_waits, self._undo)
        except BaseException:
            self._undo.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._undo.close()
        finally:
            sandboxes.current = self._opened = None

    @property
    def _schedule(self) -> Schedule:
        if self._opened is None:
            raise UsageError("This sandbox is not open; use it in a `with` block, or as the fixture waypost_sandbox.")
        return self._opened

    def store(self, app: App) -> str:
        """The path of the app's scratch SQLite file, in which to make the tables that its transactions use."""
        self._schedule.adopt(app._home)
        return str(app._home.engine().store.address.path or "memory:")

    # The clock

    def now(self) -> datetime:
        """The time on the sandbox's clock, in UTC."""
        return datetime.fromtimestamp(self._schedule.clock.now(), UTC)

    async def advance(self, by: Duration | datetime) -> None:
        """Moves the clock by a duration or to a time, and drives every run as far as it gets by then."""
        await self._schedule.play(ASYNC, self._moment(by, "advance"))

    def advance_sync(self, by: Duration | datetime) -> None:
        """`advance` for a plain `def`."""
        BLOCKING.run(self._schedule.play(BLOCKING, self._moment(by, "advance")))

    async def drain(self) -> None:
        """Drives every run, such as those that an emit has started, until it ends or waits for something unscripted."""
        await self._schedule.play(ASYNC)

    def drain_sync(self) -> None:
        """`drain` for a plain `def`."""
        BLOCKING.run(self._schedule.play(BLOCKING))

    def _moment(self, given: Duration | datetime, what: str) -> float:
        now = self._schedule.clock.now()
        if not isinstance(given, datetime):
            return now + seconds(given, what, zero=True)
        if given.utcoffset() is None or given.timestamp() < now:
            raise UsageError(f"{what} takes a time with a time zone that is after {self.now()}, not {given}.")
        return given.timestamp()

    # People and messages

    def approve(
        self,
        effect: Callable[..., Any],
        *,
        args: Mapping[str, Any] | None = None,
        when: Callable[..., object] | None = None,
        after: Duration | datetime = 0,
        times: int | None = 1,
    ) -> list[dict[str, Any]]:
        """Approves the effect's next `times` requests, or all with None, and corrects the arguments in `args`.

        `when` takes any of the effect's arguments by name, and picks the requests. No answer comes until `after` has
        passed. Returns a list that gets the arguments of each request that is answered.
        """
        if args is not None and not isinstance(args, Mapping):
            raise UsageError(f"args= is a mapping of the arguments to correct, not {args!r:.60}.")
        _effect(effect).signature.check_names(list(args or ()), "args=")

        def decide(store: Store, run_id: str, number: int) -> None:
            decisions.approve(store, run_id, number, args, None, _PERSON, None)

        return self._script_decision(_effect(effect), decide, when, after, times)

    def deny(
        self,
        effect: Callable[..., Any],
        reason: str | None = None,
        *,
        when: Callable[..., object] | None = None,
        after: Duration | datetime = 0,
        times: int | None = 1,
    ) -> list[dict[str, Any]]:
        """Denies requests, as `approve` approves them. The workflow gets `Denied`, with the reason."""

        def decide(store: Store, run_id: str, number: int) -> None:
            decisions.deny(store, run_id, number, None, _PERSON, reason)

        return self._script_decision(_effect(effect), decide, when, after, times)

    def _script_decision(
        self,
        effect: EffectDefinition,
        decide: Callable[[Store, str, int], None],
        when: Callable[..., object] | None,
        after: Duration | datetime,
        times: int | None,
    ) -> list[dict[str, Any]]:
        picks = None if when is None else Hook(when, effect.signature, "when=")

        def arguments(call: Call) -> dict[str, Any]:
            return effect.restore_arguments(call.args or b"", {})[0]

        def fits(_: str, call: Call) -> bool:
            if call.state is not State.AWAITING_APPROVAL or call.name not in (effect.name, *effect.former_names):
                return False
            return call.ledger.app == effect.home.name and (picks is None or bool(picks(arguments(call))))

        def give(store: Store, run_id: str, call: Call) -> dict[str, Any]:
            decide(store, run_id, call.number)
            return arguments(call)

        most = None if times is None else whole_number(times, "times=", least=1)
        self._schedule.scripts.append(script := Script(fits, give, self._moment(after, "after="), most))
        return script.answered

    def send(self, topic: str, value: Any = None, *, run: str | None = None, after: Duration | datetime = 0) -> None:
        """Sends one message, once `after` has passed, to the first run that waits on `topic` or only to `run`."""
        check_topic(topic)

        def fits(run_id: str, call: Call) -> bool:
            return call.kind is Kind.MESSAGE and call.name == topic and run in (None, run_id)

        def give(store: Store, run_id: str, call: Call) -> None:
            decisions.send(store, run_id, topic, value, None, call.number)

        self._schedule.scripts.append(Script(fits, give, self._moment(after, "after="), 1))

    # Replacements

    def replace(
        self,
        declared: Callable[..., Any],
        function: Callable[..., Any] | None = None,
        *,
        returns: Any = _NOT_GIVEN,
        raises: Exception | None = None,
        undo: Callable[..., Any] | None = None,
        lookup: Callable[..., Any] | None = None,
    ) -> list[dict[str, Any]]:
        """Replaces the body of a step, an effect or a workflow. Returns a list that gets the arguments of each call.

        Its options still apply. An effect's real undo and lookups are never called for a send that was not real: unless
        you give `undo` and `lookup`, the undo does nothing and the lookup finds nothing.
        """
        _ = self._schedule
        if (definition := handles.definition_of(declared)) is None:
            raise UsageError(f"replace takes a step, an effect or a workflow (reply, a tool loop), not {declared!r}.")
        if (function is not None) + (returns is not _NOT_GIVEN) + (raises is not None) > 1:
            raise UsageError(f"Replace {definition.name} with only one of a function, returns= and raises=.")
        if raises is not None and not isinstance(raises, Exception):
            raise UsageError(f"raises= is an error, such as TimeoutError(), not {raises!r:.60}.")
        effect = definition if isinstance(definition, EffectDefinition) else None
        own_undo, own_lookup = effect.undo if effect else None, effect.lookup if effect else None
        if (undo and not own_undo) or (lookup and not own_lookup):
            raise UsageError(f"{definition.name} has no {'undo' if undo and not own_undo else 'lookup'} to replace.")

        def fixed(*_: Any, **__: Any) -> Any:
            if raises is not None:
                raise raises
            return None if returns is _NOT_GIVEN else returns

        hooks = [(own_lookup, "lookup", lookup)]
        hooks += [(own_undo.hook, "undo", undo), (own_undo.lookup, "undo.lookup", None)] if own_undo else []
        with contextlib.ExitStack() as stack:
            made = replacements.replace(definition, definition.name, fixed if function is None else function, stack)
            for hook, role, given in hooks:
                if hook:
                    replacements.replace(hook, f"{definition.name}.{role}", given or _nothing, stack)
            self._undo.enter_context(stack.pop_all())
        return made

    def reply(self, tool_loop: Callable[..., Any], *replies: Reply) -> list[list[dict[str, Any]]]:
        """Replaces a tool loop's model. Returns a list that gets the messages of each request.

        Each reply is the final text, `{"tool": {arguments}}` or a list of those for tool calls, or an error to raise.
        """
        _ = self._schedule
        if (loop := getattr(tool_loop, "_waypost_loop", None)) is None:
            raise UsageError(f"reply takes what app.tool_loop returns, not {tool_loop!r:.80}.")
        return replacements.replace_model(loop, replies, self._undo)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _effect(effect: object) -> EffectDefinition:
    if not isinstance(definition := handles.definition_of(effect), EffectDefinition):
        raise UsageError(f"Only an effect can be approved or denied, and {effect!r:.80} is none.")
    return definition
