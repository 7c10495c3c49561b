"""Converts records to the JSON that commands print. Nothing here raises for a damaged value."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from waypost._errors import Undecodable
from waypost._journal.checkpoints import Checkpoint
from waypost._journal.explanation import Situation
from waypost._journal.records import Call, Run, Send, child_id, failures_of, showable
from waypost._journal.states import ERRORS, Kind, State, Status
from waypost._values import blobs, credentials, display, failures, secrets

_RECENT_CALLS = 20


def timestamp(seconds: float | None) -> str | None:
    return (
        None if seconds is None else datetime.fromtimestamp(showable(seconds), UTC).isoformat(timespec="milliseconds")
    )


def tree_of(blob: bytes | None) -> blobs.Tree:
    try:
        return blobs.unpack(blob) if blob else None
    except Undecodable:
        return None


def result_of(call: Call) -> blobs.Tree:
    """A call's result, for a preview. For a read of a view, it is the value that was read.

    Such a read is recorded as `[time, sources, entities]`, which `_views.model.answers.seen_in` decodes in full.
    """
    tree = tree_of(call.outcome)
    view, _, action = call.name.rpartition(".")
    if call.kind is Kind.STEP and view and action in ("read", "read_many", "find"):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # a user's own step may have such a name
            _, sources, entities = tree
            if isinstance(sources, dict):
                values = [_value_of(entity) for entity in entities]
                return {"$": "json", "v": json.dumps(values[0] if action == "read" else values, ensure_ascii=False)}
    return tree


def _value_of(entity: list[Any]) -> Any:
    _, _, error, _, text, typed, _ = entity
    if error or not (typed or text):
        return None
    return display.shown(json.loads(typed)) if typed else credentials.masked_json(json.loads(text))


def by_name(trees: dict[str, blobs.Tree] | None) -> dict[str, Any]:
    return {name: display.shown(tree, name) for name, tree in (trees or {}).items()}


def veiled(text: str | None, *calls: Call) -> str:
    """Masks credentials in a stored message about these calls. In stored format 1, any message may contain them."""
    if not text:
        return ""
    known = [each for call in calls for each in _credentials(call) if len(each) >= secrets.SHORTEST]
    return credentials.masked_text(secrets.without(text, known))


def _credentials(call: Call) -> Iterable[str]:
    if call.entry:
        return credentials.in_arguments(tree_of(call.args) or {})
    compared = tree_of(call.compared) or {}
    return (each for name, (_, preview) in compared.items() for each in credentials.in_preview(name, preview))


def error_text(blob: bytes | None, *calls: Call) -> str:
    record = tree_of(blob)
    return veiled(failures.describe_record(record), *calls) if record else "(an error that cannot be read)"


def error_of(situation: Situation) -> str:
    """The error of a run that has failed."""
    return error_text(situation.run.outcome, *situation.calls[-_RECENT_CALLS:])


def detail_of(situation: Situation) -> dict[str, Any]:
    """The details of the run's status, without credentials."""
    detail = situation.run.detail.copy()
    calls = situation.named if situation.run.status is Status.BLOCKED else []
    detail |= {part: veiled(detail[part], *calls) for part in ("why", "note") if detail.get(part)}
    if rows := detail.get("differences"):
        sides = "recorded", "requested"
        detail["differences"] = [
            row | {side: veiled(credentials.masked_preview(row["argument"], row[side]), *calls) for side in sides}
            for row in rows
        ]
    return detail


def previews_of(trees: dict[str, blobs.Tree] | None, width: int = 60) -> dict[str, str]:
    return {name: display.preview(tree, width, name) for name, tree in (trees or {}).items()}


def previews(call: Call, width: int = 60) -> dict[str, str]:
    if call.entry:
        return previews_of(tree_of(call.args), width)
    compared = tree_of(call.compared) or {}
    return {name: credentials.masked_preview(name, preview) for name, (_, preview) in compared.items()}


def partial_streams(call: Call) -> list[blobs.Tree]:
    """The chunks of each try of a streaming step that was cut off."""
    particulars = (tree_of(call.args) if call.kind is Kind.STEP else None) or {}
    return [*particulars.get("interrupted", ()), *filter(None, [particulars.get("chunks")])]


def of_run(run: Run) -> dict[str, Any]:
    return {
        "run": run.id,
        "app": run.app,
        "workflow": run.workflow,
        "parent": run.parent,
        "fork_of": run.fork and run.fork.origin,
        "status": str(run.status),
        "reason": run.reason and str(run.reason),
        "created_at": timestamp(run.created_at),
        "updated_at": timestamp(run.updated_at),
        "wake_at": timestamp(run.wake_at),
    }


def of_situation(situation: Situation) -> dict[str, Any]:
    run, detail = situation.run, detail_of(situation)
    return {
        **of_run(run),
        "verdict": str(situation.verdict),
        "next": situation.next,
        "warnings": situation.warnings,
        "why": detail.get("why"),
        "differences": detail.get("differences"),
        "result": display.shown(tree_of(run.outcome)) if run.status is Status.COMPLETED else None,
        "error": error_of(situation) if run.status is Status.FAILED else None,
        "owner": run.owner.partition(" ")[2] if run.owner and situation.live else None,
        "spent": {"tokens": run.tokens, "cost": run.cost},
        "queue": run.queue,
        "priority": run.priority,
        "behind": situation.ahead,
        "pruned": situation.is_pruned,
        "version": run.version,
        "source_digest": run.source_digest,
        "calls": [
            of_call(replace(call, state=situation.state_of(call)), situation.root_id) for call in situation.calls
        ],
        "messages": [
            {
                "topic": message.topic,
                "sent_at": timestamp(message.sent_at),
                "refused": message.refusal and veiled(message.refusal),
            }
            for message in situation.messages
        ],
    }


def _ending(attempt: Send, call: Call) -> str | None:
    lost = "the store has been restored, and lacks whatever the run sent from this time on"
    return lost if attempt.presumed else attempt.error and veiled(attempt.error, call)


def of_call(call: Call, root_id: str) -> dict[str, Any]:
    found: dict[str, Any] = {
        "call": call.number,
        "name": call.name,
        "kind": str(call.kind),
        "state": str(call.state),
        "at": timestamp(call.at),
        "error": error_text(call.outcome, call) if call.state in ERRORS else None,
    }
    if call.kind is Kind.STEP:
        found["failures"] = [
            {"error": veiled(f.error, call), "class": f.error_class, "strategy": f.strategy, "due": timestamp(f.due)}
            for f in failures_of(call)
        ]
    if partial := partial_streams(call):
        found["partial"] = [display.shown(chunks) for chunks in partial]
    if call.kind is Kind.NOTE:
        found["texts"] = tree_of(call.outcome)
    if call.kind is Kind.CHECKPOINT and call.state is State.DONE:
        saved = Checkpoint.of(call)
        found |= {"loop": call.after, "pass": saved.passes, "parent": saved.parent, "tags": saved.tags}
        found |= {"full": not saved.base, "healthy": not saved.healthy}
    if call.kind is Kind.CHILD:
        found["run"] = child_id(root_id, call.number)
    if call.kind in (Kind.TIMER, Kind.MESSAGE):
        found["until"] = timestamp((tree_of(call.args) or {}).get("until"))
    if not (entry := call.entry):
        return found | {"previews": previews(call)}
    approval = entry.approval
    return found | {
        "args": by_name(tree_of(call.args)),
        "requested_args": by_name(approval.requested) if approval and approval.requested else None,
        "expires_at": timestamp(approval.expires_at if approval else None),
        "result": display.shown(tree_of(call.outcome)) if call.state in (State.DONE, State.UNDONE) else None,
        "key": entry.key,
        "once_per": entry.once_per and veiled(entry.once_per, call),
        "taken_from": entry.taken_from and {"run": entry.taken_from[0], "call": entry.taken_from[1]},
        "has_undo": entry.has_undo,
        "undoes": entry.undoes,
        "attempts": [
            {
                "sent_at": timestamp(attempt.sent_at),
                "ended_at": timestamp(attempt.ended_at),
                "error": _ending(attempt, call),
            }
            for attempt in entry.possible_attempts
        ],
        "decisions": [
            decision._asdict()
            | {"at": timestamp(decision.at), "reason": decision.reason and veiled(decision.reason, call)}
            for decision in entry.decisions
        ],
    }
