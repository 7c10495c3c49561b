"""`waypost.loop`: a loop that saves its state after each pass, so that a replay can skip to the latest.

Each pass is a scope that ends with a checkpoint. `_Loop` runs the passes and their health checks. `Chain` stores the
checkpoints, mostly as patches against the one before, with a full copy of the state now and then.
"""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypedDict, TypeVar, Unpack

from waypost._errors import Undecodable, Unhealthy, Unstorable, UsageError
from waypost._journal import checkpoints, rewinding
from waypost._journal.checkpoints import Checkpoint
from waypost._journal.records import Call, Event
from waypost._journal.replay import Request
from waypost._journal.states import Kind, Reason, State, Status
from waypost._policy.retries import whole_number
from waypost._runtime.declarations.signatures import is_async
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome, holds_up_a_loop
from waypost._runtime.execution import claims, context, large_results, suspend
from waypost._runtime.execution.context import Caller, Pass
from waypost._runtime.execution.execution import Execution, IdleTimer
from waypost._runtime.execution.lifecycle import make_call
from waypost._runtime.flow import scopes
from waypost._store.interface import Transaction
from waypost._store.tables import calls, history, messages, runs
from waypost._store.tables import checkpoints as stored
from waypost._values import blobs, differences
from waypost._values.blobs import Tree

S = TypeVar("S")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_JOIN_SECONDS = 0.01
_MOST_TAGS = 32
_MAX_CHARACTERS = 256
_PATCHES_PER_COPY = 8
"""A full copy is written once the patches since the last one add up to this many times its size."""
_ROW_BYTES = 256
_DEFLATE_FROM_BYTES = 256


@dataclass(frozen=True)
class Done(Generic[R_co]):
    """What a loop's turn returns to end the loop with `result`."""

    result: R_co = None  # type: ignore[assignment]


class _Given(TypedDict, total=False):
    name: str
    tags: Callable[[Any], str | Iterable[str] | None]
    healthy: Callable[[Any], Any]
    check_every: int
    setbacks: int


async def loop(turn: Callable[[S], Awaitable[S | Done[R]] | S | Done[R]], state: S, **options: Unpack[_Given]) -> R:
    """Calls `turn(state)` with each state that it returns, until it returns `Done(result)`.

    Each state is saved in a checkpoint, and a resumed run starts from the latest. `tags(state)` labels it. If
    `healthy(state)`, asked every `check_every` passes, returns False or a complaint, the loop goes back to the last
    healthy checkpoint, `setbacks` times in a row at most, and then raises Unhealthy.
    """
    result: R = (await _loop(ASYNC, turn, state, options)).unwrap()
    return result


def loop_sync(turn: Callable[[S], S | Done[R]], state: S, **options: Unpack[_Given]) -> R:
    """`loop` for a plain `def`."""
    result: R = BLOCKING.run(_loop(BLOCKING, turn, state, options)).unwrap()
    return result


async def _loop(driver: Driver, turn: Callable[[Any], Any], state: Any, given: _Given) -> Outcome:
    caller = context.in_workflow("waypost.loop")
    execution, codec = caller.execution, caller.execution.home.codec
    options = _Options.checked(driver, turn, given)
    codec.catalog.watch(getattr(turn, "func", turn))
    codec.catalog.admit(type(state))
    try:
        tree, state = codec.tree_of(state, "state")
    except Unstorable as error:
        raise Unstorable(f"The first state of the loop {options.name} cannot be stored: {error}") from None
    fingerprint = codec.fingerprint({"state": state}, execution.lease.salt)
    request = caller.request(Kind.LOOP, options.name, _recorded_digest(caller, options.name, state, fingerprint.digest))
    call = await claims.admit(driver, caller, request, fingerprint)
    if call and call.state is State.DONE:
        await scopes.skip(driver, caller, call.inner_scope, call.position)
        return await claims.replayed(driver, caller, codec, call)
    if call is None:
        call = execution.new_call(request, State.RUNNING)
        call.compared, call.args = blobs.pack(fingerprint.arguments), blobs.pack(tree)
        await execution.save(driver, call, f"the start of {options.name}", new=True)
    outcome = await _Loop(driver, caller, call, options, tree).play(state)

    def store(result: Any, number: int) -> tuple[bytes, Any]:
        try:
            return codec.store(result, "result")
        except Unstorable as error:
            raise Unstorable(f"The result of {options.name} (call {number}) cannot be stored: {error}") from None

    return await scopes.conclude(driver, caller, call, outcome, codec, store)


def _recorded_digest(caller: Caller, name: str, state: Any, digest: str) -> str:
    """The digest to match this loop by: that of a recorded loop with an equal first state, or else `digest`.

    The two digests can differ for equal states when the state's class has changed, as by gaining a field.
    """
    execution, codec = caller.execution, caller.execution.home.codec
    with execution.lock:
        namesakes = execution.replay.unclaimed_named(caller.scope, Kind.LOOP, name, unless=digest)
    for call in namesakes:
        with contextlib.suppress(Undecodable):
            if not codec.differences(codec.load(call.args or b""), state):
                return call.digest
    return digest


@dataclass
class _Options:
    turn: Callable[[Any], Any]
    name: str = ""
    tags: Callable[[Any], Any] | None = None
    healthy: Callable[[Any], Any] | None = None
    check_every: int = 1
    setbacks: int = 3

    @classmethod
    def checked(cls, driver: Driver, turn: Callable[[Any], Any], given: _Given) -> "_Options":
        if unknown := given.keys() - _Given.__annotations__.keys():
            raise UsageError(f"waypost.loop has no option {min(unknown)}=; it has {', '.join(_Given.__annotations__)}.")
        options = cls(turn, **given)
        for role, function in {"The turn": turn, "tags=": options.tags, "healthy=": options.healthy}.items():
            if not callable(function) and (function is not None or function is turn):
                raise UsageError(f"{role} of waypost.loop is a function of the state, not {function!r:.60}.")
            if function and is_async(function) and driver is BLOCKING:
                raise UsageError(f"{role} is `async def`, so it needs `await waypost.loop` and not loop_sync.")
        if options.healthy is None and given.keys() & {"check_every", "setbacks"}:
            raise UsageError("check_every= and setbacks= of waypost.loop need healthy=.")
        whole_number(options.check_every, "check_every=", least=1)
        whole_number(options.setbacks, "setbacks=", least=0)
        own_name = getattr(getattr(turn, "func", turn), "__name__", "").replace("<lambda>", "")
        options.name = given.get("name", own_name or "loop")
        if not _is_label(options.name):
            raise UsageError(f"name= is a string of 1 to {_MAX_CHARACTERS} characters, not {options.name!r:.60}.")
        return options


def _is_label(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= _MAX_CHARACTERS


class _Loop:
    """Runs the passes of one call of `waypost.loop`."""

    def __init__(self, driver: Driver, caller: Caller, call: Call, options: _Options, first_state: Tree) -> None:
        self._driver = driver
        self._caller = caller
        self._execution = caller.execution
        self._call = call
        self._options = options
        self._chain = Chain(driver, caller.execution, call, first_state)

    async def play(self, state: Any) -> Outcome:
        driver, execution, chain = self._driver, self._execution, self._chain
        state = await self._resume(state)
        while True:
            region, caller = Pass(f"pass {chain.passes + 1} of {self._options.name}"), self._caller
            scope = checkpoints.scope_of_pass(self._call, chain.passes + 1)
            here = caller._replace(
                trunk=region.trunk, scope=scope, after=self._call.number, regions=(*caller.regions, region)
            )
            with context.PlaceSwitch(here):
                outcome = await driver.invoke(functools.partial(self._options.turn, state))
                execution.check()
                if outcome.error:
                    return outcome
                await self._join(region)
                if isinstance(outcome.value, Done):
                    region.shut = True
                    return Outcome(outcome.value.result)
                try:
                    state = await self._end_pass(here.scope, region, state, outcome.value)
                except Exception as error:
                    return Outcome(error=error)

    async def _join(self, region: Pass) -> None:
        """Waits for the tasks and threads of a pass, for as long as they make calls or are in recorded waits."""
        driver, execution = self._driver, self._execution
        await driver.give_way()  # let a task that has just been created reach its first call
        idle = IdleTimer(execution)
        while region.has_running_callers() and not holds_up_a_loop(driver):
            if idle.seconds > execution.engine.patience_seconds and not (execution.parked or execution.held_back.count):
                return
            await idle.tick(driver, execution.changed.version, _JOIN_SECONDS)

    async def _resume(self, first_state: Any) -> Any:
        """Skips the passes that have checkpoints, and returns the state to go on from."""
        execution, inner = self._execution, self._call.inner_scope
        with execution.lock:
            own = [call for call in execution.replay.inside(inner) if call.scope == inner]
        if not own:
            return first_state
        latest = max(own, key=lambda call: (checkpoints.pass_of(call, inner), call.number))
        state, passes = await self._chain.restore(latest), self._chain.passes
        await scopes.skip(
            self._driver, self._caller, inner, latest.position, lambda call: checkpoints.pass_of(call, inner) <= passes
        )
        await claims.keep_order(self._driver, execution, latest, replayed=True)
        return state

    async def _end_pass(self, scope: str, region: Pass, old: Any, new: Any) -> Any:
        """Checks and saves the new state, and returns it as a later process would restore it."""
        driver, execution, options = self._driver, self._execution, self._options
        codec, number = execution.home.codec, self._chain.passes + 1
        if new is None and old is not None:  # otherwise a forgotten `return` would loop for ever
            raise UsageError(f"{options.name} returned None; a turn returns the next state or waypost.Done(result).")
        try:
            tree, state = codec.tree_of(new, "state")
        except Unstorable as error:
            raise Unstorable(f"The state after pass {number} of {options.name} cannot be stored: {error}") from None
        due = options.healthy is None or number % options.check_every == 0
        if due and options.healthy and (complaint := await self._complaint(options.healthy, codec.value_of(tree))):
            await self._set_back(f"pass {number} of {options.name} is unhealthy: {complaint}")
        tags = await self._tags(options.tags, codec.value_of(tree)) if options.tags else []
        region.shut = True
        await scopes.account(driver, execution, scope, f"ended pass {number} of {options.name}")
        self._caller.check_open()
        await execution.stop_if_asked(driver)
        await claims.keep_to_budget(driver, execution, new_call=True)
        if execution.environment.is_dry_run and not execution.fork:  # a fork has no checkpoints of its origin's
            await suspend.end_of_record(driver, execution, f"the end of pass {number} of {options.name}")
        await self._chain.extend(tree, tags, checked=due)
        with execution.lock:
            execution.replay.forget(scope)
        execution.check()
        return state

    async def _complaint(self, healthy: Callable[[Any], Any], state: Any) -> str | None:
        verdict = (await self._driver.invoke(functools.partial(healthy, state))).unwrap()
        verdict = "; ".join(map(str, verdict)) if isinstance(verdict, list) else verdict
        if isinstance(verdict, str):
            return self._execution.home.codec.scrubber.text(verdict)[:1000]
        if isinstance(verdict, tuple | dict | set):
            raise UsageError(f"healthy= returned a {type(verdict).__name__}, which is neither yes nor no.")
        return None if verdict is None or verdict else "its state did not pass the check"

    async def _tags(self, tags: Callable[[Any], Any], state: Any) -> list[str]:
        found = (await self._driver.invoke(functools.partial(tags, state))).unwrap() or []
        found = sorted(found, key=str) if isinstance(found, list | tuple | set) else [found]
        if len(found) > _MOST_TAGS or not all(map(_is_label, found)):
            raise UsageError(
                f"tags= returns a string of 1 to {_MAX_CHARACTERS} characters, a list of at most {_MOST_TAGS}, "
                f"or None; got {found!r:.80}."
            )
        if numeral := next((tag for tag in found if tag.isdigit()), None):
            raise UsageError(f"The tag {numeral!r} could be taken for the number of a checkpoint; add a word to it.")
        return [self._execution.home.codec.scrubber.text(tag) for tag in found]

    async def _set_back(self, why: str) -> None:
        """Rewinds to the last healthy checkpoint, or raises `Unhealthy`, which is recorded like a step's error."""
        caller, name, codec = context.in_workflow("waypost.loop"), self._options.name, self._execution.home.codec
        request, place = caller.request(Kind.STEP, f"{name}.healthy"), f"the health check of {name}"
        perform = functools.partial(self._go_back_or_give_up, request, why)
        verdict = make_call(self._driver, caller, codec, request, claims.NO_ARGUMENTS, perform, dry_run_stops_at=place)
        (await verdict).unwrap()

    async def _go_back_or_give_up(self, request: Request, why: str, _: Call | None) -> tuple[Call, None]:
        driver, execution, codec = self._driver, self._execution, self._execution.home.codec
        setbacks = 0
        for event in execution.read(lambda tx: history.load(tx, execution.run_id)):
            anew = event.action == "retry" or (event.action == "rewind" and event.by != history.AUTOMATIC)
            counts = event.loop == self._call.number and (event.first_call or 0) > self._chain.healthy
            setbacks = 0 if anew else setbacks + counts
        run_id = execution.run_id
        inside, run = execution.read(lambda tx: (calls.inside(tx, run_id, self._call), runs.get(tx, run_id)))
        if rewinding.has_gaps(inside, self._chain.healthy, run.pruned_to if run else 0):
            why += "; it cannot go back, as a loop inside it has been pruned"
        elif setbacks < self._options.setbacks:
            await execution.land(driver)
            await execution.end(driver, functools.partial(self._go_back, why), Status.QUEUED)
        call = execution.new_call(request, State.FAILED)
        call.outcome = codec.store_error(Unhealthy(f"After {setbacks} setbacks, {why}"))
        call.position = execution.lease.next_position()
        await execution.save(driver, call, f"the health of {self._options.name}", new=True)
        return call, None

    def _go_back(self, why: str, tx: Transaction) -> None:
        run_id, inner = self._execution.run_id, self._call.inner_scope
        plan = rewinding.setback(calls.inside(tx, run_id, self._call), self._chain.healthy, inner)
        for call in plan.messages:  # the messages were not at fault, so they can be received again
            messages.put_back(tx, run_id, call.number)
        event = Event("setback", history.AUTOMATIC, tx.now, why, loop=self._call.number)
        history.rewind(tx, run_id, plan, event, undo=False, allow_new=False, scope=inner)


class Chain:
    """Writes and restores the checkpoints of one loop."""

    def __init__(self, driver: Driver, execution: Execution, loop: Call, first_state: Tree) -> None:
        self.passes = 0
        self.healthy = loop.number
        """The number of the latest checkpoint that passed the health check. At first, that of the loop's own call."""
        self._driver = driver
        self._execution = execution
        self._loop = loop
        self._tree = first_state
        self._latest = loop.number
        self._base = 0
        self._room_bytes = 0
        """How many more bytes of patches may be written before the next full copy."""
        self._folded_to = loop.number
        self._has_witness = False

    async def restore(self, latest: Call) -> Any:
        """Moves to a recorded checkpoint, and returns its state."""
        execution, particulars = self._execution, Checkpoint.of(latest)
        self.passes, self.healthy = particulars.passes, particulars.healthy or latest.number
        self._latest, self._base = latest.number, particulars.base or latest.number
        found = execution.read(lambda tx: calls.checkpoints_between(tx, execution.run_id, self._base, latest.number))
        chain = [latest]
        while chain[-1].number != self._base:
            number = Checkpoint.of(chain[-1]).parent
            if number not in found or found[number].state is State.DAMAGED:
                await self._fall_back(number, chain)
            chain.append(found[number])
        try:
            while chain:
                if (blob := await large_results.fetch(self._driver, execution, chain[-1])) is None:
                    await self._fall_back(chain[-1].number, chain)
                text = blobs.unwrap(blob)
                self._weigh(text, full=chain.pop().number == self._base)
                self._tree = differences.apply_patch(self._tree, blobs.parse(text))
            return execution.home.codec.value_of(self._tree)
        except Undecodable as error:
            why = f"the state of the loop {latest.name} (call {latest.number}) cannot be read: {error}"
        await execution.block(self._driver, Reason.UNDECODABLE, {"why": why, "calls": [latest.number]})

    def _weigh(self, text: bytes, *, full: bool) -> None:
        size_bytes = len(text) + _ROW_BYTES
        self._room_bytes = size_bytes * _PATCHES_PER_COPY if full else self._room_bytes - size_bytes

    async def _fall_back(self, damaged: int, dependants: list[Call]) -> NoReturn:
        """Sets a damaged checkpoint aside with those that build on it, and queues the run.

        Other records stay, so the passes after the last intact checkpoint are replayed and not repeated.
        """
        run_id = self._execution.run_id

        def set_aside(tx: Transaction) -> None:
            event = Event("recovery", history.AUTOMATIC, tx.now, f"the record of call {damaged} was damaged")
            history.branch(tx, run_id, event, damaged, {damaged, *(call.number for call in dependants)})
            runs.set_status(tx, run_id, Status.QUEUED)

        logging.getLogger("waypost").warning("Run %s cannot use checkpoint %s, which is damaged.", run_id, damaged)
        await self._execution.end(self._driver, set_aside, Status.QUEUED)

    async def extend(self, tree: Tree, tags: list[str], *, checked: bool) -> None:
        """Commits the checkpoint that ends the current pass. `checked` says that its state passed the health check."""
        execution, lease, loop = self._execution, self._execution.lease, self._loop
        text = blobs.serialise(differences.patch_between(self._tree, tree))
        if full := len(text) + _ROW_BYTES > self._room_bytes:
            text = execution.home.codec.serialise(["=", tree], f"The state of the loop {loop.name}")
        particulars = Checkpoint(self.passes + 1, self._latest, 0 if full else self._base, 0, tags)
        particulars.healthy = 0 if checked else self.healthy
        call = Call(0, Kind.CHECKPOINT, loop.name, "", loop.inner_scope, loop.number, None, State.DONE, 0)
        call.outcome = blobs.wrap(text, _DEFLATE_FROM_BYTES)

        def record(tx: Transaction) -> bool:
            has_witness = self._has_witness

            def finished(other: Call) -> bool:
                nonlocal has_witness
                if not 0 < checkpoints.pass_of(other, loop.inner_scope) <= particulars.passes:
                    return False
                if checkpoints.is_needed(other):
                    return False
                # Keep one effect unfolded. It is then always loaded, and holds back a replay that never reaches this
                # loop.
                witness = other.stands and not (has_witness or other.excused)
                has_witness |= witness
                return not witness

            particulars.folded = stored.fold(
                tx,
                lease.run_id,
                loop.inner_scope,
                self._folded_to,
                finished,
                first_own=lease.first_number,
                dropped=lease.dropped,
            )
            call.number, call.position, call.at = lease.next_number(), lease.next_position(), tx.now
            call.args = particulars.pack()
            calls.insert(tx, lease.run_id, call)
            if keep_value:
                keep_value(tx)
            return has_witness

        with execution.in_flight:
            keep_value = await large_results.spill(self._driver, execution, call)
            self._has_witness = await execution.write(
                self._driver, record, f"a checkpoint of {loop.name}", progress=True
            )
        self._weigh(text, full=full)
        self.passes, self._tree = particulars.passes, tree
        self._latest = self._folded_to = call.number
        self._base, self.healthy = particulars.base or call.number, particulars.healthy or call.number
