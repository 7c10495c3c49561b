"""A run's situation as text for the person on call."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from waypost._journal.explanation import Situation, error_text, previews, tree_of
from waypost._journal.records import Call
from waypost._journal.states import ERRORS, Reason, State, Status, Verdict
from waypost._values.display import preview, printable

_ROWS_PER_SECTION = 8
_COMMANDS_SHOWN = 10
_VERDICTS = {
    Verdict.FINISHED: "finished. There is nothing to resume.",
    Verdict.RUNNING: "running. A live process owns it; leave it be.",
    Verdict.SAFE_TO_RESUME: "safe to resume. Nothing that finished will be done again.",
    Verdict.WAITING: "waiting. It holds no process.",
    Verdict.NEEDS_DECISION: "needs a decision from you.",
    Verdict.MUST_RESTART: "must restart. Start it again under a new id.",
}
_REMEDIES: dict[Reason | None, str] = {
    Reason.DIVERGED: "Nothing new was sent. Restore the code that made those calls, move whatever varies into a step, "
    "or list the argument in ignore=[...]; then resume.",
    Reason.UNDECODABLE: "Nothing is lost. Mend the cause, then resume.",
    Reason.CRASH_LOOP: "Find what kills the process (memory, a fatal signal, os._exit). Resuming tries once more.",
}


def report(situation: Situation, *, everything: bool = False) -> str:
    """One screen: what finished, what did not, what is in doubt, and what to type."""
    calls = situation.calls
    most = len(calls) if everything else _ROWS_PER_SECTION
    sections = {
        "Finished": _rows([call for call in calls if call.state is State.DONE], most),
        "Did not finish": _rows([call for call in calls if call.state in ERRORS], most),
        "Being sent": _rows([call for call in calls if situation.state_of(call) is State.SENDING], most),
        "In doubt": _doubts(situation, situation.doubts, most),
        "Cause": _cause(situation),
        "Next": _next(situation),
    }
    lines = [_headline(situation), f"Verdict: {_VERDICTS[situation.verdict]}"]
    for title, section in sections.items():
        if rows := _indented(section):
            lines += ["", title, *rows]
    return "\n".join(map(printable, lines))


def alert(situation: Situation) -> str:
    """The part of the report that belongs in an exception."""
    doubts = _doubts(situation, situation.questions, _ROWS_PER_SECTION)
    lines = [_headline(situation), *_indented([*doubts, *_cause(situation), *_next(situation)])]
    return "\n".join(map(printable, lines))


def cause(situation: Situation) -> str:
    """Why the run stopped, without the commands."""
    return "\n".join(map(printable, [_headline(situation), *_indented(_cause(situation))]))


def clock(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _headline(situation: Situation) -> str:
    run = situation.run
    subject = f"Run {run.id} ({run.workflow})"
    owner = (run.owner or "").partition(" ")[2]
    match run.status:
        case Status.COMPLETED:
            return f"{subject} completed at {clock(run.updated_at)} with {preview(tree_of(run.outcome))}."
        case Status.FAILED:
            return f"{subject} failed: {error_text(run.outcome)}"
        case Status.BLOCKED | Status.WAITING:
            return f"{subject} is {run.status} ({run.reason}): {run.detail['why']}."
        case Status.RUNNING if situation.live:
            return f"{subject} is running in {owner}."
        case Status.RUNNING if run.owner:
            return f"{subject} crashed: {owner} died or stopped answering before the run finished."
        case Status.RUNNING:
            return f"{subject} was interrupted at {clock(run.updated_at)}, and no process has it."
    return f"{subject} is {run.status}."


def _rows(calls: Sequence[Call], most: int) -> Iterator[str]:
    # Where there is no room for all, effects matter more than steps, and recent calls more than old ones.
    shown = sorted(sorted(calls, key=lambda call: (call.entry is not None, call.number))[-most:], key=_number)
    if hidden := len(calls) - len(shown):
        effects = sum(call.entry is not None for call in calls) - sum(call.entry is not None for call in shown)
        yield f"({hidden} more, {effects} of them effects; --all lists them)"
    for call in shown:
        yield _row(call) + _outcome(call)


def _number(call: Call) -> int:
    return call.number


def _row(call: Call) -> str:
    arguments = ", ".join(f"{name}={text}" for name, text in previews(call).items())
    if not call.entry and len(arguments) > 50:
        arguments = f"{arguments[:49]}…"
    return f"{call.number:>3}  {call.kind:<6}  {call.name}({arguments})"


def _outcome(call: Call) -> str:
    if call.state in ERRORS:
        return f"  {call.state.replace('_', ' ')}: {error_text(call.outcome)[:200]}"
    if call.state is not State.DONE:
        return ""
    shown = f" -> {preview(tree_of(call.outcome), 48)}" if call.outcome else ""
    if call.entry and call.entry.taken_from:
        return "{} (sent by run {}, call {})".format(shown, *call.entry.taken_from)
    if call.entry and call.entry.decisions and call.entry.decisions[-1].action == "happened":
        return f"{shown} (says {call.entry.decisions[-1].by})"
    return shown


def _doubts(situation: Situation, calls: Sequence[Call], most: int) -> Iterator[str]:
    for call in calls[:most]:
        yield _row(call)
        yield from (f"     {line}" for line in _story(situation, call))
    if len(calls) > most:
        yield f"({len(calls) - most} more; --all lists them)"


def _story(situation: Situation, call: Call) -> Iterator[str]:
    entry = call.ledger
    last = entry.attempts[-1]
    times = f" {len(entry.attempts)} times, last" if len(entry.attempts) > 1 else ""
    ending = last.error or "its process died or lost the run before a reply"
    yield f"Sent{times} at {clock(last.sent_at)}; {ending[:300]}."
    if last.error_class:
        yield f"If that error means it did not happen, say so on the effect: rejected_on=[{last.error_class}]"
    if entry.send_again:
        yield f"On resume it is sent again, as {entry.decisions[-1].by} decided."
    elif call in situation.questions:
        yield f"Ask the receiver about key {entry.key}."
    else:
        ways = ["asks its lookup"] * entry.has_lookup
        ways += ["may send it again under the same key"] * situation.can_resend(call)
        yield f"Waypost settles this itself: it {', then '.join(ways)} (key {entry.key})."


def _cause(situation: Situation) -> Iterator[str]:
    run = situation.run
    if rows := run.detail.get("differences"):
        table = [("argument", "recorded", "requested", "")]
        table += [(r["argument"], r["recorded"], r["requested"], "" if r["same"] else "<- differs") for r in rows]
        widths = [max(len(row[column]) for row in table) for column in range(4)]
        for row in table:
            yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if note := run.detail.get("note"):
        yield note
    if run.reason in _REMEDIES:
        yield _REMEDIES[run.reason]
    if run.status is Status.FAILED and (retry := run.detail.get("retry")):
        names = dict.fromkeys(call.name for call in situation.calls if call.number in retry)
        yield f"Running it again retries {', '.join(names)}."


def _next(situation: Situation) -> Iterator[str]:
    if not situation.next:
        return
    *decisions, resume = situation.next
    if decisions:
        yield "Decide, with one line for each call:"
        yield from _indented(decisions[: _COMMANDS_SHOWN - 1])
    yield "Then resume:" if decisions else "Resume:"
    yield f"  {resume}"
