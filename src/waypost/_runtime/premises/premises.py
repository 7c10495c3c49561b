"""Records what a run reads as premises, and makes the run wait while a source cannot be read."""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from waypost._journal import ledger
from waypost._journal.premises import Premise, Read
from waypost._journal.records import LAST_NUMBER, Call
from waypost._journal.states import Kind, Reason, Status
from waypost._runtime.drivers import Driver, holds_up_a_loop
from waypost._runtime.execution import context
from waypost._runtime.execution.context import Caller, Inside, Region
from waypost._runtime.execution.execution import Execution
from waypost._runtime.leases import Lease
from waypost._runtime.steps.tries import Tries
from waypost._store.interface import Transaction
from waypost._store.tables import calls, premises, runs

T = TypeVar("T")

_MOST_ROUNDS = 60
_RECOVERED = Read("recovered", None, "", [], [], None, is_quiet=True)
"""A dummy read, which marks a run of stored format 1 whose reads have been converted to premises."""


class Unreadable(NamedTuple):
    """Stands for a value that can no longer be read or used, which makes its premise stale."""

    why: str


class Unavailable(Exception):
    """A source cannot be read now, and may be soon."""

    def __init__(self, why: str, *, rounds: int, retry_seconds: float) -> None:
        super().__init__(why)
        self.rounds = rounds
        """How many times to try in this process before the run is suspended."""
        self.retry_seconds = retry_seconds


class Source(Protocol):
    """A view or a step from which premises can be read again."""

    async def again(self, driver: Driver, reads: Sequence[Read], barriers: dict[str, int]) -> list[Any]:
        """The current value of each read. Views that share one `barriers` dict wait only once to catch up."""

    def same_keys(self, tx: Transaction, tokens: Collection[str]) -> set[str]:
        """The tokens of the other keys that the entities with these keys have by now, as after a merge."""

    def differences(self, old: Any, new: Any) -> list[str]: ...
    def shown(self, read: Read) -> str: ...
    def opt_out(self, old: Any, new: Any) -> str:
        """The declaration that would have kept this difference from stopping the run, for the report."""


class Sort(Protocol):
    """A kind of source: views, or steps."""

    def source(self, execution: Execution, name: str) -> Source | None: ...
    def reads_in(self, execution: Execution, call: Call) -> list[Read]:
        """The reads in a call's record, for a run of stored format 1, which had no table of premises."""


sorts: dict[str, Sort] = {}
"""The kinds of source that this process has declared. If there are none, effects skip looking for premises."""


@dataclass
class PremiseState:
    """What the holder of a lease keeps in memory about the run's premises."""

    words: dict[str, set[str]] = field(default_factory=dict)
    """For each source with premises, the words by which a parameter's name can refer to it."""
    is_loaded: bool = False
    sources: dict[str, Source] = field(default_factory=dict)
    """The sources that this execution has read from, by name."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """By subject, the arguments of the rechecked step calls whose arguments are not stored."""
    sending: Counter[str] = field(default_factory=Counter)
    """For each subject, how many effects in flight name it."""
    changes: int = 0
    """Rises whenever an effect that names a subject ends."""
    rereads: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the reads that follow effects, in the order in which they start."""
    lagging: int = 0
    """How many callers are retrying a source that is unavailable."""
    lock: threading.Lock = field(default_factory=threading.Lock)


_known: "WeakKeyDictionary[Lease, PremiseState]" = WeakKeyDictionary()


def known(lease: Lease) -> PremiseState:
    return _known.get(lease) or _known.setdefault(lease, PremiseState(is_loaded=lease.is_first and lease.format > 1))


def may_have_any(lease: Lease) -> bool:
    state = _known.get(lease)
    return bool(state.words or not state.is_loaded) if state else bool(sorts) and not lease.is_first


async def load(driver: Driver, execution: Execution, lease: Lease) -> PremiseState:
    if not (state := known(lease)).is_loaded:
        if lease.format == 1:
            writer = execution if lease is execution.lease else lease
            await writer.write(driver, lambda tx: _recover(tx, execution, lease), "the premises of earlier reads")
        for each in execution.read(lambda tx: premises.one_of_each_source(tx, lease.run_id)):
            if each.read.source != _RECOVERED.source:
                state.words.setdefault(each.read.source, set()).update(each.read.words)
        state.is_loaded = True
    return state


def note_source(execution: Execution, name: str, source: Source) -> None:
    """Notes that the run is reading from this source, so that its rechecks use this same declaration."""
    known(execution.lease).sources[name] = source


async def earlier_reads(driver: Driver, here: Inside, asked: Read) -> list[Premise]:
    """For `unchanged`: the premises about the same subject that the run had when it made the current call."""
    execution, lease = here.execution, here.lease
    await load(driver, execution, lease)
    at = here.effect.call.ledger.seen_before if here.effect else here.lowest_number
    return informing(execution, lease, execution.read(lambda tx: premises.about(tx, lease.run_id, asked, at)))


def tell_from_guard(here: Inside, stale: Sequence[Premise]) -> None:
    to_agent = here.effect.is_for_agent if here.effect else bool(here.caller and here.caller.readers)
    tell(here.execution, here.lease, stale, here.effect.call if here.effect else None, to_agent=to_agent)


def source_of(execution: Execution, lease: Lease, source: str) -> Source | None:
    sort, _, name = source.partition(" ")
    return known(lease).sources.get(source) or (sorts[sort].source(execution, name) if sort in sorts else None)


def record(tx: Transaction, caller: Caller, step: str, call: int, reads: Sequence[Read]) -> None:
    """Saves reads as premises, in the transaction that records the call which made them.

    Their reader is identified by the `step`, if any, and the child, agents, nodes and tools around it.
    """
    if not reads:
        return
    execution, lease = caller.execution, caller.execution.lease
    if lease.format == 1:
        _recover(tx, execution, lease)
    around = calls.get(tx, lease.run_id, caller.child) if caller.child else None
    reader = ledger.digest_of(around and around.name, step, *caller.readers)
    premises.add(tx, lease.run_id, call, reader, reads, is_inserted=execution.replay.is_catching_up)
    for read in reads:
        known(lease).words.setdefault(read.source, set()).update(read.words)


def note(reads: Sequence[Read]) -> None:
    """Notes reads made inside a step, which are saved as premises with its record. Elsewhere it does nothing."""
    here = context.place.get()
    if isinstance(here, Inside) and isinstance(tries := here.tries, Tries) and (caller := here.caller):
        if tries.keep_reads is None:
            tries.keep_reads = lambda tx, call: record(tx, caller, tries.step.name, call, tries.reads)
        tries.reads += reads


def _recover(tx: Transaction, execution: Execution, lease: Lease) -> None:
    """Creates the premises of a run of stored format 1, which has its reads only in the journal.

    A read from before the run's last effect is made quiet, because that effect may have changed the value.
    """
    if premises.about(tx, lease.run_id, _RECOVERED, 1):
        return
    premises.add(tx, lease.run_id, 0, "", [_RECOVERED])
    recorded = calls.load(tx, lease.run_id)
    children = {call.inner_scope: call.name for call in recorded if call.kind is Kind.CHILD}
    last_effect = max((call.number for call in recorded if call.is_own_act), default=0)
    for call in recorded:
        if reads := [read for sort in sorts.values() for read in sort.reads_in(execution, call)]:
            scopes = [call.scope[: end + 1] for end, character in enumerate(call.scope) if character == "/"]
            child = next((children[scope] for scope in reversed(scopes) if scope in children), None)
            reads = [read._replace(is_quiet=read.is_quiet or call.number < last_effect) for read in reads]
            premises.add(tx, lease.run_id, call.number, ledger.digest_of(child, call.name if call.args else ""), reads)


def informing(execution: Execution, lease: Lease, found: list[Premise], effect: int = 0) -> list[Premise]:
    """The premises that have informed this execution, or the recorded `effect` and whoever approved it.

    A recorded read that the replay has not made cannot have done so, unless through a decision that was kept. The
    premise that it replaced counts instead.
    """
    kept = {}
    while found:
        each = found.pop()
        if lease is not execution.lease or execution.replay.has_informed(each.call, effect):
            kept[each.call, each.slot] = each
        else:
            found += execution.read(functools.partial(premises.replaced_by, run_id=lease.run_id, premise=each))
    return [kept[place] for place in sorted(kept)]


def unseen(tx: Transaction, run_id: str, found: Sequence[Premise], regions: Sequence[Region]) -> list[Premise]:
    """The earlier premises that a model was relying on when it asked for the effect.

    If another tool of the same turn read a changed value, the model had not seen that yet. So the premise which that
    read replaced must still be checked.
    """
    earlier = []
    for each in found if any(region.reader for region in regions) else ():
        changed = [other for other in premises.replaced_by(tx, run_id, each) if other.expected != each.read.value]
        if changed and (call := calls.get(tx, run_id, each.call)) and any(region.is_beside(call) for region in regions):
            earlier += changed
    return earlier


def tell(execution: Execution, lease: Lease, stale: Sequence[Premise], effect: Call | None, *, to_agent: bool) -> None:
    """Records that the run has been told of these stale premises, so that a new read by any reader replaces them.

    The write is queued, and commits with the record of the `Stale` error.
    """
    name, earliest = effect.name if effect else "", (effect and effect.number) or lease.last_number + 1
    at = (effect and effect.ledger.seen_before) or LAST_NUMBER

    def save(tx: Transaction) -> None:
        for each in stale:
            for other in premises.about(tx, lease.run_id, each.read, LAST_NUMBER):
                if (other.call, other.slot) == (each.call, each.slot):
                    other.notes = each.notes
                elif other.call >= at or other.expected == each.notes.get("found", ...):
                    continue  # a later read, which this Stale is not about
                other.notes["told_at"] = earliest if other.told != name else other.notes.get("told_at", earliest)
                other.told, other.notes["told_agent"] = name, to_agent
                premises.save(tx, lease.run_id, [other])

    if lease is execution.lease:
        execution.write_later(save)


def may_suspend(here: Caller | Inside | None) -> bool:
    """Whether the running code can be stopped here and run again later. An effect's body and a transaction cannot."""
    return isinstance(here, Caller) or (here is not None and not here.may_run_workflows and here.loan is None)


async def patiently(driver: Driver, execution: Execution, read: Callable[[], Awaitable[T]]) -> T:
    """Retries `read` while it raises `Unavailable`. If that lasts, suspends the run to try again later."""
    state, rounds = known(execution.lease), 0
    with contextlib.ExitStack() as stack:
        while True:
            try:
                return await read()
            except Unavailable as error:
                unavailable, rounds = error, rounds + 1
            if rounds == 1:
                stack.enter_context(_lagging(state))
                most_rounds = unavailable.rounds
            await execution.stop_if_asked(driver)
            execution.check()
            others_run = execution.in_flight.count > state.lagging and not holds_up_a_loop(driver)
            if rounds >= max(most_rounds, _MOST_ROUNDS if others_run else 0):
                break

    def suspend(tx: Transaction) -> None:
        detail, wake_at = {"why": str(unavailable).rstrip(".")}, tx.now + unavailable.retry_seconds
        runs.set_status(tx, execution.run_id, Status.WAITING, Reason.LAGGING, detail, wake_at=wake_at)

    await execution.end(driver, suspend, Status.WAITING)


@contextlib.contextmanager
def _lagging(state: PremiseState) -> Iterator[None]:
    with state.lock:
        state.lagging += 1
    try:
        yield
    finally:
        with state.lock:
            state.lagging -= 1
