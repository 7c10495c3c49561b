"""The bodies of the API's requests, which are checked, and of its answers, which are only described."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from waypost._journal.records import LAST_NUMBER, MAX_ID_CHARACTERS
from waypost._journal.states import Kind, Reason, State, Status, Verdict

Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARACTERS)]
Number = Annotated[int, Field(ge=1, le=LAST_NUMBER)]
Role = Literal["viewer", "approver", "operator", "admin"]


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_Asked):
    run: Name = Field(description="The run's id. The same id, workflow and input start nothing a second time.")
    workflow: Name
    input: dict[str, Any] = Field(default={}, description="The workflow's arguments, by name.")
    app: Name | None = Field(default=None, description="Needed only if several apps have a workflow of this name.")


class Message(_Asked):
    topic: Name
    value: Any = None
    id: Name | None = Field(default=None, description="A second message with this id is ignored.")
    call: Number | None = Field(default=None, description="Refused unless this call still waits for it.")


class Reasoned(_Asked):
    reason: Annotated[str, Field(max_length=10_000)] | None = None


class Acceptance(Reasoned):
    call: Number


class Denial(Reasoned):
    call: Number
    seen: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="The question's `seen`. Without it, only a first answer is taken."
    )


class Approval(Denial):
    args: dict[str, Any] = Field(default={}, description="Corrected arguments, by name.")


class Resolution(Denial):
    answer: Literal["happened", "send_again", "abandon"]
    result: Any = Field(
        default=None, description="What the effect would have returned. It is required with `happened`."
    )


class Cancellation(Reasoned):
    undo: bool = Field(default=True, description="If false, effects stand and nothing more is sent.")


class Rewinding(Reasoned):
    before: Number | Name | None = Field(default=None, description="A call's number, or a name for its latest call.")
    checkpoint: Number | Name | None = None
    undo: bool = False
    allow_new: bool = False
    dry_run: bool = False
    previewed: Name | None = Field(
        default=None, description="A dry run's `digest`. Refused unless it does what that said."
    )


class Settlement(Reasoned):
    answer: Name


class Forgetting(_Asked):
    scope: Annotated[list[Name], Field(min_length=1, max_length=16)]
    key: Name | None = None
    erase_runs: bool = False
    app: Name | None = None


class NewToken(_Asked):
    name: Name
    role: Role
    views: list[Name] | None = None
    memories: list[list[Name]] | None = Field(
        default=None, description="Each is a memory's name and the parts of a scope."
    )
    expires_in: Annotated[int, Field(ge=1)] | None = Field(default=None, description="Seconds.")


class Refusal(BaseModel):
    error: str = Field(description="What is wrong, and what to do.")
    clause: str | None = Field(default=None, description="The clause of a view's contract that is not met.")


class Run(BaseModel):
    run: str
    app: str
    workflow: str
    parent: str | None
    fork_of: str | None
    status: Status
    reason: Reason | None
    created_at: str
    updated_at: str
    wake_at: str | None


class Call(BaseModel):
    """With the further fields that `waypost explain --json` has for its kind."""

    call: int
    name: str
    kind: Kind
    state: State
    at: str
    error: str | None
    args: dict[str, Any] | None = Field(default=None, description="The full arguments of an effect.")
    previews: dict[str, str] | None = Field(default=None, description="The start of each argument of any other call.")


class _Situation(Run):
    verdict: Verdict
    why: str | None
    result: Any
    error: str | None
    calls: list[Call]


class Explanation(_Situation):
    """As `waypost explain --json`."""

    next: list[str]


class Question(BaseModel):
    kind: Literal["approval", "doubt", "failed_undo", "lost_result", "divergence", "blocked", "paused"]
    run: str
    workflow: str
    call: Call | None
    since: str
    reads: list[Call] | None = Field(default=None, description="The steps before an approval, each with its `result`.")
    seen: int | None = Field(default=None, description="Send this back with the answer.")
    differences: list[dict[str, Any]] | None = None


class Outline(_Situation):
    """A run with only its open calls, those that stop it, and its last call."""

    input: dict[str, Any]
    questions: list[Question]
    events: list[dict[str, Any]]


class _Page(BaseModel):
    next: str | None = Field(description="The cursor of the next page, or null after the last.")


class Runs(_Page):
    items: list[Run]


class Calls(_Page):
    items: list[Call]


class Inbox(_Page):
    items: list[Question]


class Delivery(BaseModel):
    new: bool = Field(description="False if a message with this id had been sent before.")


class Rewind(BaseModel):
    run: str
    dry_run: bool
    before: int
    digest: str
    set_aside: list[Call]
    standing: list[Call]


class Seen(BaseModel):
    """As `waypost views get --json`, with the key."""

    key: Any
    value: Any = Field(description="Null if there is no such entity.")
    version: int
    freshness: dict[str, dict[str, Any]]
    provenance: list[dict[str, Any]]
    conflicts: dict[str, dict[str, Any]]
    identity: dict[str, Any] | None
    stale: bool = Field(default=False, description="Given with the status 203: the value may be out of date.")


class Update(BaseModel):
    key: Any
    value: Any
    version: int
    error: str | None


class Feed(BaseModel):
    updates: list[Update]
    cursor: str
    stale: bool = Field(description="The view is over 2 seconds behind, so these may be old and others missing.")


class Review(BaseModel):
    id: str
    kind: Literal["identity", "conflict", "missing", "problem"]
    subject: str
    summary: str
    detail: dict[str, Any]
    answers: list[str]
    at: str | None
    answer: str | None
    by: str | None
    reason: str | None


class Shelf(BaseModel):
    app: str
    memory: str
    scope: list[str]
    count: int


class Fact(BaseModel):
    scope: list[str]
    key: str
    value: Any
    version: int
    run: str | None
    written_at: str
    expires_at: str | None
    score: float


class Token(BaseModel):
    id: str
    name: str
    role: Role
    views: list[str]
    memories: list[list[str]]
    state: Literal["live", "expired", "revoked"]
    created_by: str
    created_at: str
    expires_at: str | None


class Secret(BaseModel):
    token: str = Field(description="It cannot be shown again.")


class AuditEntry(BaseModel):
    number: int
    at: str
    by: str
    account: str
    via: Literal["python", "cli", "api", "console"]
    action: str
    subject: str
    reason: str | None
    detail: dict[str, Any]
    digest: str
