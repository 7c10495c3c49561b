"""A run's situation as text for the person on call."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from waypost._journal.checkpoints import Checkpoint
from waypost._journal.documents import (
    detail_of,
    error_of,
    error_text,
    partial_streams,
    previews,
    previews_of,
    result_of,
    tree_of,
    veiled,
)
from waypost._journal.explanation import CALL_AGAIN, Situation
from waypost._journal.records import Call, Send, failures_of, showable
from waypost._journal.states import ERRORS, UNSENT, Interrupt, Kind, Reason, State, Status, Verdict
from waypost._values.display import preview, printable

ADVICE = "Waypost: "
"""The prefix of those notes on an error that the report of the failed run should show."""
RESTORED = "The store has been restored, so this may have been answered and sent already; ask the receiver first"
UNTRACEABLE = "Ask the receiver what it has had from this run. The key and the arguments may have been different."

_ROWS_PER_SECTION = 8
_COMMANDS_SHOWN = 9
_APPROVAL_WIDTH = 2000
_VERDICTS = {
    Verdict.FINISHED: "finished. There is nothing to resume.",
    Verdict.RUNNING: "running. A live process owns it; leave it be.",
    Verdict.SAFE_TO_RESUME: "safe to resume. Nothing that finished will be done again.",
    Verdict.WAITING: "waiting. It holds no process.",
    Verdict.NEEDS_DECISION: "needs a decision from you.",
    Verdict.MUST_RESTART: "must restart. Its saga was undone or its records are lost: check it, and use a new id.",
}
_REMEDIES: dict[Reason | None, str] = {
    Reason.DIVERGED: "Nothing new was sent. If the code has changed, restore it. If not, something outside a step "
    "varies (such as the answer of a model that is not recorded), or a task or thread pauses without "
    "waypost.sleep.",
    Reason.UNDECODABLE: "Nothing is lost. Fix the cause, then resume.",
    Reason.CRASH_LOOP: "Find what kills the process (memory, a fatal signal, os._exit). Resuming tries once more.",
    Reason.VERSION_MISSING: "Declare that version beside the new one, or move the run with `waypost upgrade`.",
    Reason.OVER_BUDGET: "Raise the workflow's budget= and resume, or cancel the run.",
    Reason.LAGGING: "A worker tries again by itself, and any approval stays valid.",
    Reason.RENAMED: "Nothing new was sent. Change the declaration, then resume.",
    Reason.WOULD_SEND: "A fork sends nothing, whoever drives it.",
    Reason.DAMAGED: "Restore the store from a backup, or ask the receivers what this run did.",
    Reason.UNDO_FAILED: "--happened says that you undid it by hand, and --abandon lets the effect stand.",
}
_OVERTAKEN = (
    "Nothing new was sent. It cannot be resumed, as it would act on a history that has gone on without it. Cancel it: "
    "its effects stand, unless an open saga undoes them."
)
_PRETENDED = {
    "record": "not sent; its origin's result",
    "fake": "not sent; its fake's result",
    "replacement": "not sent; a replaced result",
    "nowhere": "not sent",
}
_PAST = {
    "happened": "happened, says",
    "approve": "approved by",
    "send_again": "sent again by",
    "abandon": "abandoned by",
}


def report(situation: Situation, *, everything: bool = False) -> str:
    """One screen: what finished, what did not, what is in doubt, and what to type."""
    most = len(situation.calls) + len(situation.messages) if everything else _ROWS_PER_SECTION
    sections = {
        "Finished": rows(situation.in_state(State.DONE), most, marks=everything),
        "Undone": rows(situation.in_state(State.UNDONE), most),
        "Did not finish": rows(situation.in_state(*ERRORS, State.CANCELLED, State.RUNNING), most),
        "Damaged": rows(situation.in_state(State.DAMAGED), most),
        "Being sent": rows(situation.in_state(State.SENDING), most),
        "Waiting": _stories(situation, situation.in_state(*UNSENT, State.WAITING, State.RETRYING), most, _about_wait),
        "Messages not taken": _messages(situation, most),
        "In doubt": _stories(situation, situation.in_state(State.IN_DOUBT), most, _about_doubt),
        "Cause": _cause(situation),
        "Next": _next(situation),
    }
    lines = [_headline(situation), f"Verdict: {_VERDICTS[situation.verdict]}"]
    for title, section in sections.items():
        if found := indented(section):
            lines += ["", title, *found]
    return text(lines)


def alert(situation: Situation) -> str:
    """The part of the report that belongs in an exception."""
    parts = [
        *_stories(situation, situation.questions, _ROWS_PER_SECTION, _about_doubt),
        *_stories(situation, situation.in_state(State.AWAITING_APPROVAL), _ROWS_PER_SECTION, _about_wait),
        *rows(
            [call for call in situation.calls if call is situation.failed_undo or _was_kept(call)], _ROWS_PER_SECTION
        ),
    ]
    return text([_headline(situation), *indented([*parts, *_cause(situation), *_next(situation)])])


def cause(situation: Situation) -> str:
    """Why the run stopped, without the commands."""
    return text([_headline(situation), *indented(_cause(situation))])


def advice(situation: Situation) -> str:
    """The explanation of why the run stopped, without the table of differences."""
    return text(list(_cause(situation))[len(list(_table(situation))) :])


def differences(situation: Situation) -> str:
    why = detail_of(situation)["why"]
    note = detail_of(situation).get("note") if situation.run.reason is Reason.DIVERGED else None
    return text([f"{why[0].upper()}{why[1:]}.", *_table(situation), *filter(None, [note])])


def clock(seconds: float) -> str:
    return datetime.fromtimestamp(showable(seconds), UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def text(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _headline(situation: Situation) -> str:
    run = situation.run
    subject = f"Run {run.id} ({run.workflow}{f', version {run.version}' if run.version and not run.parent else ''})"
    subject += f", a fork of {run.fork.origin}," if run.fork else ""
    owner = (run.owner or "").partition(" ")[2]
    match run.status:
        case Status.COMPLETED:
            return f"{subject} completed at {clock(run.updated_at)} with {preview(tree_of(run.outcome))}."
        case Status.FAILED:
            return f"{subject} failed: {error_of(situation)}"
        case Status.CANCELLED:
            return f"{subject} was cancelled."
        case Status.BLOCKED | Status.WAITING:
            return f"{subject} is {run.status} ({run.reason}): {detail_of(situation)['why']}."
        case Status.RUNNING if situation.live:
            return f"{subject} is running in {owner}."
        case Status.RUNNING if run.owner:
            return f"{subject} crashed: {owner} died or stopped answering before the run finished."
        case Status.RUNNING:
            return f"{subject} was interrupted at {clock(run.updated_at)}, and no process has it."
    return f"{subject} is {run.status}{f' behind run {situation.ahead}, which has its key' if situation.ahead else ''}."


def rows(calls: Sequence[Call], most: int, *, marks: bool = True) -> Iterator[str]:
    """A line for each of at most `most` calls. `marks` includes a framework's many records of its own writes."""
    listed = [call for call in calls if marks or not (call.kind is Kind.VALUE and call.args)]
    # Where there is no room for all, effects matter more than steps, and recent calls more than old ones.
    shown = sorted(sorted(listed, key=lambda call: (call.entry is not None, call.number))[-most:], key=_number)
    if hidden := len(calls) - len(shown):
        effects = sum(call.entry is not None for call in calls) - sum(call.entry is not None for call in shown)
        yield f"({hidden} more, {effects} of them effects; --all lists them)"
    for call in shown:
        yield row(call) + _outcome(call) + _recovery(call) + _partial(call)


def _number(call: Call) -> int:
    return call.number


def row(call: Call, width: int = 60) -> str:
    arguments = ", ".join(f"{name}={shown}" for name, shown in previews(call, width).items())
    if not call.entry and len(arguments) > 50:
        arguments = f"{arguments[:49]}…"
    if call.kind is Kind.CHECKPOINT and call.state is State.DONE:
        saved = Checkpoint.of(call)
        return f"{call.number:>3}  checkpoint after pass {saved.passes} of {call.name}" + "".join(
            f" [{tag}]" for tag in saved.tags
        )
    inside = "  " * sum("." not in part for part in call.scope.split("/")[:-1])  # a framework's scope has no row
    what = f"{call.name} (of call {call.ledger.undoes})" if call.kind is Kind.UNDO else f"{call.name}({arguments})"
    return f"{call.number:>3}  {call.kind:<6}  {inside}{what}"


def described(call: Call, width: int = 60) -> str:
    """A call's name and arguments, without its number and kind."""
    return row(call, width).split(None, 2)[2]


def _was_kept(call: Call) -> bool:
    return call.stands and call.ledger.kept


def _outcome(call: Call) -> str:
    if call.state in ERRORS:
        return f"  {call.state.replace('_', ' ')}: {error_text(call.outcome, call)[:200]}"
    if call.state in (State.CANCELLED, State.RUNNING):
        return f"  {call.state}"
    if call.kind is Kind.CHECKPOINT:
        return ""
    shown = f" -> {preview(result_of(call), 48)}" if call.outcome and call.state is State.DONE else ""
    if not (entry := call.entry):
        return shown
    notes = [f"{_PAST[decision.action]} {decision.by}" for decision in entry.decisions if decision.action in _PAST]
    notes += ["sent by run {}, call {}".format(*entry.taken_from)] if entry.taken_from else []
    notes += [_PRETENDED[entry.pretended]] if entry.pretended else []
    notes += ["it stands, as it has no undo"] * _was_kept(call)
    notes += ["to be undone" if entry.doomed else "not claimed since going back"] * (entry.adrift and call.stands)
    return shown + (f" ({'; '.join(notes)})" if notes else "")


def _partial(call: Call) -> str:
    return "".join(f" [interrupted after {preview(chunks, 48)}]" for chunks in partial_streams(call)[-1:])


def _recovery(call: Call) -> str:
    kinds = Counter(f"{failure.error_class}: {failure.strategy}".replace("_", " ") for failure in failures_of(call))
    return f" [{'; '.join(kind + f' x{count}' * (count > 1) for kind, count in kinds.items())}]" if kinds else ""


def _stories(
    situation: Situation, calls: Sequence[Call], most: int, about: Callable[[Situation, Call], Iterable[str]]
) -> Iterator[str]:
    for call in calls[:most]:
        yield row(call, _APPROVAL_WIDTH if call.state in UNSENT else 60)
        yield from (f"     {line}" for line in about(situation, call))
    if len(calls) > most:
        yield f"({len(calls) - most} more; --all lists them)"


def _about_wait(situation: Situation, call: Call) -> Iterator[str]:
    if failures := failures_of(call):
        yield f"Try {len(failures)} raised {veiled(failures[-1].error, call)[:200]}{_recovery(call)}"
        yield f"The next is due at {clock(failures[-1].due or call.at)}."
        return
    if not (call.entry and (approval := call.entry.approval)):
        until = (tree_of(call.args) or {}).get("until")
        yield f"Since {clock(call.at)}{f', until {clock(until)}' if until else ''}."
        return
    expiry = (
        f"; it {'expired' if situation.has_expired(call) else 'expires'} at {clock(approval.expires_at)}"
        if approval.expires_at
        else ""
    )
    if call.state is State.APPROVED:
        decision = call.entry.decisions[-1]
        yield f"Approved by {decision.by} at {clock(decision.at)}, and not sent yet{expiry}."
    else:
        yield f"It has awaited approval since {clock(call.at)}{expiry}."
    if approval.requested:
        yield f"Corrected from {', '.join(f'{name}={text}' for name, text in previews_of(approval.requested).items())}."
    given = tree_of(call.args) or {}
    if unseen := [
        f"{name}={value or '(not stored)'}" for name, value in approval.left_out.items() if name not in given
    ]:
        yield f"It leaves to the code's defaults: {', '.join(unseen)}."
    if approval.note:
        yield f"{approval.note}."
    if situation.is_restored:
        yield f"{RESTORED}."


def _about_doubt(situation: Situation, call: Call) -> Iterator[str]:
    entry = call.ledger
    sent = [attempt for attempt in entry.possible_attempts if not (attempt.withheld or attempt.presumed)]
    presumed = [attempt for attempt in entry.possible_attempts if attempt.presumed]
    if presumed:
        yield f"The store has been restored, and lacks whatever the run sent after {clock(presumed[0].sent_at)}."
    if sent:
        yield from _about_sends(situation, call, sent)
    if entry.attempts[-1].withheld:
        yield f"It was not sent again, as {veiled(entry.attempts[-1].error, call)}."
    if entry.send_again:
        yield f"On resume it is sent again, as {entry.decisions[-1].by} decided."
    elif entry.is_cleared:
        yield f"It has not been sent, as {entry.decisions[-1].by} has confirmed. It goes on when the run is resumed."
    elif entry.is_untraceable:
        yield UNTRACEABLE
    elif call in situation.questions:
        keyless = situation.is_fenced and not entry.idempotent_seconds
        yield "Ask the receiver whether it happened." if keyless else f"Ask the receiver about key {entry.key}."
    else:
        ways = ["asks its lookup"] * entry.has_lookup
        ways += ["may send it again under the same key"] * situation.can_resend(call)
        yield f"Waypost settles this itself: it {', then '.join(ways)} (key {entry.key})."


def _about_sends(situation: Situation, call: Call, sent: Sequence[Send]) -> Iterator[str]:
    last, times = sent[-1], f" {len(sent)} times, last" if len(sent) > 1 else ""
    ending = veiled(last.error, call) or "its process died or lost the run before a reply"
    yield f"Sent{times} at {clock(last.sent_at)}; {ending[:300].rstrip('.')}."
    if last.raised_at:
        yield f"That was {last.raised_at}."
    if last.error_class and not situation.is_fenced:
        yield f"If that error can only mean that nothing happened, declare rejected_on=[{last.error_class}]"
    if last.failed_at and last.ended_at is None:
        yield f"Other threads or tasks of {last.sender.partition(' ')[2]} may still be sending it, until that ends."


def _messages(situation: Situation, most: int) -> Iterator[str]:
    for message in situation.messages[:most]:
        refusal = f"; refused: {veiled(message.refusal)}" if message.refusal else ""
        yield f"{message.topic}: {preview(tree_of(message.value))}, sent at {clock(message.sent_at)}{refusal}"


def _table(situation: Situation) -> Iterator[str]:
    if found := detail_of(situation).get("differences"):
        table = [("argument", "recorded", "requested", "")]
        table += [(r["argument"], r["recorded"], r["requested"], "" if r["same"] else "<- differs") for r in found]
        widths = [max(len(cells[column]) for cells in table) for column in range(4)]
        for cells in table:
            yield "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _cause(situation: Situation) -> Iterator[str]:
    run = situation.run
    yield from _table(situation)
    if note := detail_of(situation).get("note"):
        yield note
    if situation.acceptable:
        yield "If the change does not matter, `waypost accept` lets the run go on with what it had decided."
        yield f"If such a change never matters, you can opt out with {run.detail['opt_out']}."
    if situation.awaits_confirmation:
        everyone = shlex.join(["waypost", "hold", "--release", *situation.store_option])
        yield "If the run sent nothing in the time that was lost, `waypost resume` confirms that."
        yield f"To confirm it for all runs at once: {everyone}"
    if run.status is Status.FAILED:
        yield from _advice_on(run.outcome)
    if situation.is_overtaken:
        yield _OVERTAKEN
    elif run.reason is Reason.DIVERGED and any(call.entry and call.entry.adrift for call in situation.named):
        yield "Nothing new was sent. That effect was made before the run went back, and this one might repeat it."
    elif run.reason in _REMEDIES:
        yield _REMEDIES[run.reason]
    if situation.is_pruned:
        yield "Its journal has been pruned, so only its effects are listed, and it cannot be retried or rewound."
    elif run.status is Status.FAILED and (retry := run.detail.get("retry")):
        names = dict.fromkeys(call.name for call in situation.calls if call.number in retry)
        yield f"Running it again retries {', '.join(names)}."
        if later := [call.name for call in situation.calls if call.is_own_act and call.number > min(retry)]:
            yield f"What it did after the error stands, and is not done again: {', '.join(dict.fromkeys(later))}."
    if run.interrupt and situation.can_resume and run.reason is not Reason.PAUSED:
        is_cancel = run.interrupt is Interrupt.CANCEL
        yield f"It is cancelled {when_cancelled(situation)}." if is_cancel else "It is paused when it is next driven."


def when_cancelled(situation: Situation) -> str:
    if held := situation.questions + ([situation.failed_undo] if situation.failed_undo else []):
        return f"only after call {held[0].number} ({held[0].name}) has been resolved and the run is driven again"
    return "when it is next driven"


def _advice_on(error: bytes | None) -> list[str]:
    """Waypost's own notes on an error. Those that frameworks add are left out."""
    notes = (tree_of(error) or {}).get("attributes", {}).get("__notes__")
    ours = [note for note in notes if str(note).startswith(ADVICE)] if isinstance(notes, list) else []
    return [note.removeprefix(ADVICE) for note in ours]


def _next(situation: Situation) -> Iterator[str]:
    if situation.is_overtaken:
        yield from ("Cancel:", *indented(situation.decisions))
        return
    if decisions := situation.decisions:
        yield "Choose:"
        yield from indented(situation.with_warnings(decisions[:_COMMANDS_SHOWN]))
    if situation.can_resume and situation.is_fenced:
        yield CALL_AGAIN
    elif situation.can_resume:
        yield "Then resume:" if decisions else "Resume:"
        yield f"  {situation.resume_command}"
