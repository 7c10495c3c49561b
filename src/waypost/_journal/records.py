"""The records that the store keeps about runs and their calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from waypost._errors import Undecodable, UsageError
from waypost._journal.states import STANDING, Interrupt, Kind, Reason, State, Status
from waypost._values import blobs

MAX_ID_CHARACTERS = 256
MAX_CRASHES = 5
_LAST_MOMENT = 253_402_214_399.0
"""The end of 30 December 9999, a day short of the limit of `datetime`."""
LAST_NUMBER = 2**31 - 1
DEFAULT_QUEUE = "default"
FENCE = "<fence>"
"""Replaces the file in the `location` of a run of the MCP fence, which only a client's call can drive."""


def check_id(run_id: object, *, child: bool = False) -> str:
    """Validates a run id. With `child`, the id may have a child's suffix, such as `#12`, beyond the usual length."""
    if not isinstance(run_id, str):
        raise UsageError(f"A run id is a string and comes first, before the workflow's arguments; got {run_id!r:.60}.")
    if len(re.sub(r"#\d{1,10}$", "", run_id) if child else run_id) > MAX_ID_CHARACTERS:
        raise UsageError(f"A run id has at most {MAX_ID_CHARACTERS} characters, and this one has {len(run_id)}.")
    if not run_id.strip() or not run_id.isprintable():
        raise UsageError(f"A run id is printable text and not blank; got {run_id!r}.")
    return run_id


def check_topic(topic: object) -> str:
    if not isinstance(topic, str) or not 0 < len(topic) <= MAX_ID_CHARACTERS:
        raise UsageError(f"A topic is a string of 1 to {MAX_ID_CHARACTERS} characters, not {topic!r:.80}.")
    return topic


class Fork(NamedTuple):
    """What makes a run a fork. Its origin's calls from the cut on are in its own journal, but set aside."""

    origin: str
    alias: str
    """The id that its code sees, which is its origin's. Recorded arguments and keys may derive from that."""
    before: int
    """A step of the origin from this call on runs again."""
    copied: int
    """The highest call number that it has from its origin."""
    skipped: int = 0
    """How many of those calls lie after the cut, and so do not count against a budget."""
    live: Sequence[str] = ()
    """The steps that run again wherever they are."""
    replaced: Sequence[int] = ()
    """The calls whose results a person has replaced."""
    is_origin_in_store: bool = False
    """For a replay: whether the app's store has the origin, and so the runs and the messages that came from it."""


FORK_BRANCH = 2


def is_named(name: str, given: str) -> bool:
    """Whether a person who says `given` means the call with this recorded name.

    A graph's node needs no prefix. `model` means the model requests of any agent, and `AGENT.model` those of one.
    """
    found = re.fullmatch(r"(.*)(?:\.model|__model\.request.*)|(openai_agents)\.stream", name)
    return name in (given, f"node:{given}") or bool(found and given in ("model", f"{found[1] or found[2]}.model"))


@dataclass(slots=True)
class Run:
    id: str
    app: str
    workflow: str
    input_digest: str
    status: Status
    created_at: float
    updated_at: float
    location: str
    """The FILE:WORKFLOW that last drove it, for the commands that reports print."""
    source_digest: str
    version: str = ""
    interrupt: Interrupt | None = None
    reason: Reason | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    """Details of the status: `why`, the `calls` concerned, and the `differences` of a divergence."""
    outcome: bytes | None = None
    wake_at: float | None = None
    owner: str | None = None
    epoch: int = 0
    """Rises each time the run is acquired. A write from an earlier epoch is refused."""
    lease_until: float = 0.0
    crashes: int = 0
    """How many owners have died since the run last recorded an outcome."""
    tokens: int = 0
    cost: str = "0"
    """A decimal. Like `tokens`, it sums all that the run's steps have reported, on every branch of its history."""
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    line: str | None = None
    """A digest of its `serial_by` key. Of the unfinished runs with one key, only the first can run."""
    ticket: int | None = None
    """Its place in that line, until it ends."""
    behind: int = 0
    """1 while another run is ahead of it in that line."""
    pruned_to: int = 0
    """No rewind can go back to this call or before it."""
    format: int = 2
    """The stored format in which it was created."""
    fork: Fork | None = None
    parent: str | None = None
    """Set only when a report shows a child as a run."""


class Send(NamedTuple):
    """One start of an effect's body. `Entry.attempts` lists them."""

    sent_at: float
    sender: str
    ended_at: float | None = None
    """When it became known that nothing of this send was still running."""
    error: str | None = None
    error_class: str | None = None
    raised_at: str | None = None
    rejected: bool = False
    """It certainly had no effect."""
    withheld: bool = False
    """The guard failed, so the body was not started. It also counts as rejected."""
    ordered: bool = False
    """A person asked for it, with `--send-again`."""
    failed_at: float | None = None
    """When its body raised or ran out of time."""
    presumed: bool = False
    """It was not observed, and stands for whatever the run may have sent in the time that a restore has lost."""
    untraceable: bool = False
    """It is presumed, and may have had another key or other arguments, so no key or lookup would find it."""


class Decision(NamedTuple):
    """What a person has decided about an effect, such as `approve` or `abandon`."""

    action: str
    by: str
    at: float
    reason: str | None = None


class Approval(NamedTuple):
    schemas: dict[str, Any]
    """The JSON Schema of each argument that an approver may correct."""
    lasts_seconds: float | None = None
    expires_at: float | None = None
    requested: dict[str, Any] | None = None
    """The arguments as the workflow gave them. Set only once an approver has corrected them."""
    note: str | None = None
    defaults: str = ""
    """A digest of the default values of the arguments that the call leaves out."""
    left_out: Mapping[str, str | None] = {}
    """The names of those arguments. Only a number or the like has its value, as any other might be a credential."""
    shapes: str = ""
    """A digest of the types that a correction was written for."""


class Entry(NamedTuple):
    """What the ledger holds about an effect besides its arguments and outcome. `ledger.py` explains the flags."""

    key: str
    app: str = ""
    digest: str = ""
    """The digest of the arguments that are sent. After a correction it differs from `Call.digest`."""
    key_pending: bool = False
    """The effect has not been sent, so `key` is only the one that it would get if it were sent next."""
    idempotent_seconds: float = 0.0
    has_lookup: bool = False
    attempts: Sequence[Send] = ()
    decisions: Sequence[Decision] = ()
    send_again: bool = False
    once_per: str | None = None
    taken_from: Sequence[Any] | None = None
    """The run and call whose result this one took through `once_per`."""
    problem: str | None = None
    """Why an effect that is done has no result."""
    started: Sequence[str] = ()
    """The runs that an emit started."""

    approval: Approval | None = None
    withdrawn: bool = False
    seen_before: int = 0
    """Its guard and its recheck compare with the reads whose call numbers are below this."""
    guard_failed: bool = False
    rolled_back: bool = False

    has_undo: bool = False
    sagas: Sequence[str] = ()
    saga_ended: int | None = None
    """The last call number at the time when its outermost saga ended well."""
    given_back: int | None = None
    """The last call number at the time when a saga gave up the result that this call had taken."""
    kept: bool = False
    undo: int | None = None
    undoes: int | None = None
    undo_although_taken: bool = False

    handling: Sequence[int] = ()
    """The calls whose errors the workflow was handling when it made this one."""
    adrift: bool = False
    bars_namesakes: bool = False
    rejoined: int = 0
    """The last call number at the time when it was claimed after a rewind."""
    doomed: int | None = None
    """The history branch of the rewind that asked for it to be undone."""

    pretended: str | None = None
    """In a fork, where its outcome came from instead of a send: `record`, `fake`, `replacement` or `nowhere`."""

    @property
    def abandoned(self) -> bool:
        return bool(self.decisions) and self.decisions[-1].action == "abandon"

    @property
    def possible_attempts(self) -> list[Send]:
        """Its sends, without the presumed ones that a person has ruled out."""
        return [attempt for attempt in self.attempts if not (attempt.presumed and attempt.rejected)]

    @property
    def is_untraceable(self) -> bool:
        return any(attempt.untraceable for attempt in self.possible_attempts)

    @property
    def is_cleared(self) -> bool:
        """Whether none of its sends can have arrived."""
        return all(attempt.rejected for attempt in self.attempts)


@dataclass(slots=True)
class Call:
    """The record of one call in a run's journal. A replay matches it by `scope`, `kind`, `name` and `digest`."""

    number: int
    kind: Kind
    name: str
    digest: str
    """A digest of the arguments that are compared."""
    scope: str
    """The child, pass or contender that it was made in, as a path such as `3/p2/`. Empty at the top level."""
    after: int
    """The number of the previous call in its task or thread, or 0."""
    twin: int | None
    """Tells apart equal calls that parallel tasks made after the same call: 0 for the first, and so on.

    It is None on the trunk, which is the workflow's own task or thread.
    """
    state: State
    at: float
    compared: bytes | None = None
    """A digest and a preview of each argument that is part of its identity."""
    args: bytes | None = None
    """An effect's full arguments. Other kinds of call keep their details here, such as a timer's deadline."""
    outcome: bytes | None = None
    position: int | None = None
    """The rank of its outcome among those of the run. A replay hands outcomes over in this order."""
    excused: bool = False
    """A replay may make this call again, but need not."""
    once_key: str | None = None
    """Set for as long as the effect holds its `once_per` key."""
    entry: Entry | None = None
    """What the ledger holds about it. Only effects, undos and emits have one."""

    def copy(self) -> "Call":
        return Call(*_fields_of_call(self))

    def become(self, changed: "Call") -> None:
        """Copies `changed`, which comes from `ledger.py`, into this object, so that everyone who holds it sees that."""
        Call.__init__(self, *_fields_of_call(changed))

    @property
    def stands(self) -> bool:
        """Whether this is an effect that has changed the world, or may have, and has not been undone."""
        return self.entry is not None and self.state in STANDING

    @property
    def ledger(self) -> Entry:
        if self.entry is None:
            raise RuntimeError(f"Call {self.number} is not an effect. This is a fault in Waypost.")
        return self.entry

    @property
    def is_own_act(self) -> bool:
        """Whether this call changed the world, or may have, and is not itself an undo."""
        return self.stands and self.kind is not Kind.UNDO and not self.ledger.taken_from

    @property
    def in_open_saga(self) -> bool:
        return self.is_own_act and bool(self.ledger.sagas) and self.ledger.saga_ended is None

    @property
    def is_borrowed(self) -> bool:
        """Whether it took another call's result through `once_per`, and its run still relies on that."""
        return bool(self.entry and self.entry.taken_from and self.entry.given_back is None)

    @property
    def is_saga_member(self) -> bool:
        """Whether an open saga would have to undo it, or to give back the result that it took."""
        return self.in_open_saga or (self.is_borrowed and bool(self.ledger.sagas) and self.ledger.saga_ended is None)

    @property
    def inner_scope(self) -> str:
        """What the scopes of the calls inside a child, a race or a loop start with."""
        return f"{self.scope}{self.number}/"


_fields_of_call = attrgetter(*Call.__slots__)


class Restore(NamedTuple):
    """How a store came to lack its latest commits, as far as it knows."""

    how: str
    """`backup`, `export`, `dump` or `failover`."""
    whole_until: float
    """The store has everything that was committed up to this time."""
    marked_at: float
    """No record that the store had when it was restored is newer than this."""
    same_keys: bool = True
    """Whether the lost commits derived their idempotency keys as this store does."""
    with_tables: bool = True
    """Whether the user's tables in the same database were restored to the same moment."""
    used_since: float | None = None
    """When the restored store was first used for an effect. By then the lost commits' writers had been cut off."""


@dataclass(slots=True)
class Failure:
    """A try of a step that failed, and what was done about it."""

    started: float
    error: str
    error_class: str
    strategy: str
    due: float | None
    """When the next try may start, if there is to be one."""


def failures_of(call: Call) -> list[Failure]:
    try:
        particulars = blobs.unpack(call.args) if call.kind is Kind.STEP and call.args else {}
    except Undecodable:
        return []
    return [Failure(**failure) for failure in particulars.get("failures", ())]


def child_id(run_id: str, number: int) -> str:
    return f"{run_id}#{number}"


@dataclass(slots=True)
class Message:
    number: int
    topic: str
    value: bytes
    sent_at: float
    refusal: str | None
    scope: str = ""
    """The scope of the child that it was sent to, if only that child may receive it."""


@dataclass(slots=True)
class Event:
    """An event in a run's history, such as a rewind or a crash. One with a `branch` set calls aside and began it."""

    action: str
    by: str
    at: float
    reason: str | None = None
    branch: int | None = None
    before: int | None = None
    """The first call that was set aside, or the first that can follow a crash."""
    first_call: int | None = None
    """The first number that the new branch can use."""
    loop: int | None = None
    """The call of the loop that had a setback."""


def scopes_around(scope: str) -> list[str]:
    """A scope and those that enclose it, except the top level: `3/c0/` gives `3/c0/` and `3/`."""
    found = []
    while scope:
        found.append(scope)
        scope = scope[: scope.rfind("/", 0, -1) + 1]
    return found


def showable(moment: float) -> float:
    """The nearest time that a `datetime` can hold in any time zone. `datetime.max` itself rounds to the year 10000."""
    return min(max(moment, 0.0), _LAST_MOMENT)
