"""What the records say about a run: its verdict, and the commands that move it on."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from waypost._errors import Undecodable
from waypost._journal.records import Call, Run
from waypost._journal.states import ERRORS, UNSETTLED, Reason, State, Status, Verdict
from waypost._values import blobs, display, failures

RESULT_PLACEHOLDER = "<result as JSON>"


@dataclass(frozen=True)
class Situation:
    """A run's records, and the little that must be known of the world to read them."""

    run: Run
    calls: Sequence[Call]
    live: bool
    now: float
    store_option: Sequence[str]

    def state_of(self, call: Call) -> State:
        return State.IN_DOUBT if call.state is State.SENDING and not self.live else call.state

    @property
    def doubts(self) -> list[Call]:
        return [call for call in self.calls if self.state_of(call) is State.IN_DOUBT]

    def can_resend(self, call: Call) -> bool:
        entry = call.ledger
        return self.now < entry.attempts[0].sent_at + entry.idempotent_seconds and not entry.attempts[-1].rejected

    @property
    def questions(self) -> list[Call]:
        """The doubts that only a person can settle."""
        open_doubts = [call for call in self.doubts if not call.ledger.send_again]
        if self.run.reason is Reason.IN_DOUBT:
            stuck = self.run.detail.get("calls", ())
            return [c for c in open_doubts if c.number in stuck or not (c.ledger.has_lookup or self.can_resend(c))]
        return [call for call in open_doubts if not (call.ledger.has_lookup or self.can_resend(call))]

    @property
    def verdict(self) -> Verdict:
        status = self.run.status
        if status is Status.FAILED and self.run.detail.get("retry"):
            return Verdict.SAFE_TO_RESUME
        if status in (Status.COMPLETED, Status.FAILED, Status.CANCELLED):
            return Verdict.FINISHED
        if status is Status.RUNNING and self.live:
            return Verdict.RUNNING
        if status is Status.BLOCKED or self.questions:
            return Verdict.NEEDS_DECISION
        return Verdict.WAITING if status is Status.WAITING else Verdict.SAFE_TO_RESUME

    def command(self, verb: str, *options: str, run_id: str | None = None) -> str:
        run_id = run_id or self.run.id
        if run_id.startswith("-"):
            return shlex.join(["waypost", verb, *options, *self.store_option, "--", run_id])
        return shlex.join(["waypost", verb, run_id, *options, *self.store_option])

    @property
    def resume_command(self) -> str:
        return shlex.join(["waypost", "run", self.run.location, "--id", self.run.id, *self.store_option])

    def resolve_commands(self, number: int, run_id: str | None = None) -> list[str]:
        choices = (["--happened", RESULT_PLACEHOLDER], ["--send-again"], ["--abandon"])
        return [self.command("resolve", "--call", str(number), *choice, run_id=run_id) for choice in choices]

    @property
    def lacking_result(self) -> Call | None:
        """The effect that happened but blocks the run for want of a readable result."""
        named = self.run.detail.get("calls", ()) if self.run.reason is Reason.UNDECODABLE else ()
        return next((c for c in self.calls if c.number in named and c.entry and c.state is State.DONE), None)

    @property
    def next(self) -> list[str]:
        if self.verdict in (Verdict.FINISHED, Verdict.RUNNING, Verdict.MUST_RESTART):
            return []
        commands = [command for call in self.questions for command in self.resolve_commands(call.number)]
        if holder := self.run.detail.get("holder"):
            commands += self.resolve_commands(holder[1], holder[0])
        if call := self.lacking_result:
            commands += self.resolve_commands(call.number)[:1]
        return [*commands, self.resume_command]

    def to_json(self) -> dict[str, Any]:
        run = self.run
        return {
            **summary(run),
            "verdict": str(self.verdict),
            "next": self.next,
            "why": run.detail.get("why"),
            "differences": run.detail.get("differences"),
            "result": _read(run.outcome) if run.status is Status.COMPLETED else None,
            "error": error_text(run.outcome) if run.status is Status.FAILED else None,
            "owner": run.owner.partition(" ")[2] if run.owner and self.live else None,
            "source_digest": run.source_digest,
            "calls": [_call_json(replace(call, state=self.state_of(call))) for call in self.calls],
        }


def summary(run: Run) -> dict[str, Any]:
    return {
        "run": run.id,
        "app": run.app,
        "workflow": run.workflow,
        "status": str(run.status),
        "reason": run.reason and str(run.reason),
        "created_at": timestamp(run.created_at),
        "updated_at": timestamp(run.updated_at),
        "wake_at": timestamp(run.wake_at),
    }


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def tree_of(blob: bytes | None) -> blobs.Tree:
    """Reports must work on a damaged record too."""
    try:
        return blobs.unpack(blob) if blob else None
    except Undecodable:
        return None


def _read(blob: bytes | None) -> Any:
    return display.plain(tree_of(blob))


def error_text(blob: bytes | None) -> str:
    record = tree_of(blob)
    return failures.describe_record(record) if record else "(an error that cannot be read)"


def previews(call: Call) -> dict[str, str]:
    if call.entry:
        return {name: display.preview(tree) for name, tree in (tree_of(call.args) or {}).items()}
    return {name: preview for name, (_, preview) in (tree_of(call.compared) or {}).items()}


def _call_json(call: Call) -> dict[str, Any]:
    found: dict[str, Any] = {
        "call": call.number,
        "name": call.name,
        "kind": str(call.kind),
        "state": str(call.state),
        "at": timestamp(call.at),
        "error": error_text(call.outcome) if call.state in ERRORS else None,
    }
    if not (entry := call.entry):
        return found | {"previews": previews(call)}
    return found | {
        "args": {name: display.plain(tree) for name, tree in (tree_of(call.args) or {}).items()},
        "result": None if call.state in ERRORS | UNSETTLED else _read(call.outcome),
        "key": entry.key,
        "once_per": entry.once_per,
        "taken_from": entry.taken_from and {"run": entry.taken_from[0], "call": entry.taken_from[1]},
        "attempts": [
            {"sent_at": timestamp(attempt.sent_at), "ended_at": timestamp(attempt.ended_at), "error": attempt.error}
            for attempt in entry.attempts
        ],
        "decisions": [asdict(decision) | {"at": timestamp(decision.at)} for decision in entry.decisions],
    }
