"""The states of runs and calls, and every move that an effect may make between them.

An effect is recorded before it is sent, so the worst that a crash can leave is `in_doubt`, and never an action that
nobody knows about. The only ways out of doubt are a lookup, a re-send that cannot duplicate it, or a person's decision.
"""

from enum import StrEnum


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Reason(StrEnum):
    """Why a run is waiting (the first five) or blocked."""

    APPROVAL = "approval"
    MESSAGE = "message"
    TIMER = "timer"
    LAGGING = "lagging"
    PAUSED = "paused"
    IN_DOUBT = "in_doubt"
    DIVERGED = "diverged"
    UNDECODABLE = "undecodable"
    CRASH_LOOP = "crash_loop"
    VERSION_MISSING = "version_missing"
    STALE = "stale"
    UNDO_FAILED = "undo_failed"
    OVER_BUDGET = "over_budget"
    DAMAGED = "damaged"
    RENAMED = "renamed"
    WOULD_SEND = "would_send"


class Interrupt(StrEnum):
    """What a person has asked of a run, which its owner sees at the next call."""

    PAUSE = "pause"
    CANCEL = "cancel"


class Verdict(StrEnum):
    FINISHED = "finished"
    RUNNING = "running"
    SAFE_TO_RESUME = "safe_to_resume"
    WAITING = "waiting"
    NEEDS_DECISION = "needs_decision"
    MUST_RESTART = "must_restart"


class Kind(StrEnum):
    STEP = "step"
    EFFECT = "effect"
    UNDO = "undo"
    EMIT = "emit"
    VALUE = "value"
    TIMER = "timer"
    MESSAGE = "message"
    CHILD = "child"
    RACE = "race"
    LOOP = "loop"
    CHECKPOINT = "checkpoint"
    NOTE = "note"


class State(StrEnum):
    AWAITING_APPROVAL = "awaiting_approval"
    APPROVED = "approved"
    SENDING = "sending"
    IN_DOUBT = "in_doubt"
    DONE = "done"
    REJECTED = "rejected"
    NOT_SENT = "not_sent"
    UNDONE = "undone"
    DAMAGED = "damaged"
    """Never stored. A record is read in this state if it fails its checksum."""
    # Only for calls other than effects:
    FAILED = "failed"
    RETRYING = "retrying"
    WAITING = "waiting"
    RUNNING = "running"
    CANCELLED = "cancelled"


FINAL = frozenset({Status.COMPLETED, Status.CANCELLED})
ENDED = FINAL | {Status.FAILED}
UNSENT = frozenset({State.AWAITING_APPROVAL, State.APPROVED})
STANDING = frozenset({State.SENDING, State.IN_DOUBT, State.DONE, State.DAMAGED})
UNSETTLED = frozenset({State.SENDING, State.IN_DOUBT})
ERRORS = frozenset({State.REJECTED, State.NOT_SENT, State.FAILED})

MOVES: dict[tuple[State | None, State], str] = {
    (None, State.AWAITING_APPROVAL): "it needs approval",
    (None, State.SENDING): "the intent is committed",
    (None, State.IN_DOUBT): "the run may have sent it in the time that a restore has lost",
    (State.APPROVED, State.IN_DOUBT): "the run may have sent it in the time that a restore has lost",
    (None, State.DONE): "its once_per key has a result, or it is an emit",
    (None, State.NOT_SENT): "its guard fails, or its once_per key has other arguments",
    (State.AWAITING_APPROVAL, State.APPROVED): "a person approves it",
    (State.AWAITING_APPROVAL, State.NOT_SENT): "it is denied, expires or is no longer wanted",
    (State.APPROVED, State.AWAITING_APPROVAL): "the approver's correction does not fit",
    (State.APPROVED, State.SENDING): "the intent is committed",
    (State.APPROVED, State.DONE): "its once_per key has a result",
    (State.APPROVED, State.NOT_SENT): "it is stale, in conflict, expired or no longer wanted",
    (State.SENDING, State.DONE): "the body returns",
    (State.SENDING, State.REJECTED): "the body rejects it",
    (State.SENDING, State.IN_DOUBT): "any other error, a timeout or a crash",
    (State.IN_DOUBT, State.SENDING): "a safe re-send",
    (State.IN_DOUBT, State.DONE): "lookup or a person says it happened",
    (State.IN_DOUBT, State.REJECTED): "it is abandoned, or shown not to have happened and rejected since",
    (State.IN_DOUBT, State.NOT_SENT): "it is shown not to have happened, and may not be sent now",
    (State.DONE, State.UNDONE): "its undo is done",
    (State.REJECTED, State.DONE): "a person has carried out an undo that failed",
    (State.NOT_SENT, State.DONE): "a person has carried out an undo that could not be sent",
}


def check_move(old: State | None, new: State) -> None:
    if old != new and (old, new) not in MOVES:
        raise RuntimeError(f"An effect cannot go from {old} to {new}. This is a fault in Waypost.")
