"""The states of runs and calls, and every move that an effect may make.

An effect is written down before it is sent, so the worst a crash can leave is `in_doubt`: never an action that
nobody knows about. The only ways out of doubt are evidence, a re-send that cannot double it, or a person's word.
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
    """Why a run is waiting (the first three) or blocked."""

    APPROVAL = "approval"
    MESSAGE = "message"
    TIMER = "timer"
    IN_DOUBT = "in_doubt"
    DIVERGED = "diverged"
    UNDECODABLE = "undecodable"
    CRASH_LOOP = "crash_loop"
    VERSION_MISSING = "version_missing"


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
    VALUE = "value"


class State(StrEnum):
    SENDING = "sending"
    IN_DOUBT = "in_doubt"
    DONE = "done"
    REJECTED = "rejected"
    NOT_SENT = "not_sent"
    FAILED = "failed"


STANDING = frozenset({State.SENDING, State.IN_DOUBT, State.DONE})
UNSETTLED = frozenset({State.SENDING, State.IN_DOUBT})
ERRORS = frozenset({State.REJECTED, State.NOT_SENT, State.FAILED})

MOVES: dict[tuple[State | None, State], str] = {
    (None, State.SENDING): "the intent is committed",
    (None, State.DONE): "its once_per key has a result",
    (None, State.NOT_SENT): "its once_per key has other arguments",
    (State.SENDING, State.DONE): "the body returns",
    (State.SENDING, State.REJECTED): "the body rejects it",
    (State.SENDING, State.IN_DOUBT): "any other error, a timeout or a crash",
    (State.IN_DOUBT, State.SENDING): "a safe re-send",
    (State.IN_DOUBT, State.DONE): "lookup or a person says it happened",
    (State.IN_DOUBT, State.REJECTED): "it is abandoned, or shown not to have happened",
}


def check_move(old: State | None, new: State) -> None:
    if old != new and (old, new) not in MOVES:
        raise RuntimeError(f"An effect cannot go from {old} to {new}. This is a fault in Waypost.")
