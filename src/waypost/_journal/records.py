"""The records of runs and calls."""

from dataclasses import dataclass, field
from typing import Any

from waypost._errors import UsageError
from waypost._journal.states import STANDING, Kind, Reason, State, Status

MAX_ID_CHARACTERS = 256
MAX_CRASHES = 5


def check_id(run_id: object) -> str:
    if not isinstance(run_id, str):
        raise UsageError(f"A run id is a string and comes first, before the workflow's arguments; got {run_id!r:.60}.")
    if len(run_id) > MAX_ID_CHARACTERS:
        raise UsageError(f"A run id has at most {MAX_ID_CHARACTERS} characters, and this one has {len(run_id)}.")
    if not run_id.strip() or not run_id.isprintable():
        raise UsageError(f"A run id is printable text and not blank; got {run_id!r}.")
    return run_id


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
    reason: Reason | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    """What the status needs said: `why`, the `calls` concerned, and the `differences` of a divergence."""
    outcome: bytes | None = None
    wake_at: float | None = None
    owner: str | None = None
    epoch: int = 0
    lease_until: float = 0.0
    crashes: int = 0
    """Owners that died since the last new outcome."""


@dataclass(slots=True)
class Attempt:
    """One time that an effect's body was started."""

    sent_at: float
    sender: str
    ended_at: float | None = None
    """When it was known that this attempt had returned or that its process was dead."""
    error: str | None = None
    error_class: str | None = None
    rejected: bool = False
    ordered: bool = False
    """A person asked for it."""


@dataclass(slots=True)
class Decision:
    action: str
    by: str
    at: float


@dataclass(slots=True)
class Entry:
    """What the ledger holds about an effect besides its arguments and outcome."""

    key: str
    idempotent_seconds: float = 0.0
    has_lookup: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    send_again: bool = False
    once_per: str | None = None
    taken_from: list[Any] | None = None
    """The run and call whose result this one took through `once_per`."""
    problem: str | None = None
    """Why an effect that is done has no result."""


@dataclass(slots=True)
class Call:
    number: int
    kind: Kind
    name: str
    digest: str
    scope: str
    after: int
    """The call before it on its branch, or 0."""
    twin: int | None
    """Its count among equal calls with the same `after`; None on the trunk, the workflow's own task or thread."""
    state: State
    at: float
    compared: bytes | None = None
    """A digest and a preview of each argument that is part of its identity."""
    args: bytes | None = None
    """An effect's arguments, whole."""
    outcome: bytes | None = None
    position: int | None = None
    """Where its outcome came among those of the run."""
    excused: bool = False
    """A replay may make this call again, but need not."""
    once_key: str | None = None
    """Set for as long as the effect holds its `once_per` key."""
    entry: Entry | None = None

    @property
    def stands(self) -> bool:
        return self.entry is not None and self.state in STANDING

    @property
    def ledger(self) -> Entry:
        if self.entry is None:
            raise RuntimeError(f"Call {self.number} is no effect. This is a fault in Waypost.")
        return self.entry
