"""Briefs: a run's records as text from which a new model or a person can carry on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from waypost._errors import UsageError
from waypost._journal import tokens
from waypost._journal.documents import detail_of, error_of, error_text, previews, result_of, tree_of
from waypost._journal.explanation import Situation
from waypost._journal.records import Call, failures_of
from waypost._journal.states import ERRORS, UNSENT, UNSETTLED, Kind, State, Status
from waypost._values.display import preview, printable

BUDGET = 2000

_PINNED_WIDTH = 200
_DETAILS = ((2000, 400, 10), (200, 120, 10), (80, 60, 5), (40, 0, 3), (0, 0, 1))
"""Levels of detail, from most to least: the width of an argument, that of an outcome, and the number of failures."""


@dataclass
class _Notes:
    goal: list[str] = field(default_factory=list)
    plan: list[str] = field(default_factory=list)
    decide: dict[str, str] = field(default_factory=dict)
    assume: dict[str, str] = field(default_factory=dict)
    wonder: dict[str, str] = field(default_factory=dict)


def notes_in(calls: Sequence[Call]) -> dict[str, list[str]]:
    found = _Notes()
    for call in calls:
        if call.kind is not Kind.NOTE or not (texts := tree_of(call.outcome)):
            continue
        if call.name == "settle":
            for kept in (found.decide, found.assume, found.wonder):
                kept.pop(texts[0], None)
        elif call.name.startswith("set_"):
            setattr(found, call.name.removeprefix("set_"), texts)
        else:
            getattr(found, call.name)[texts[0]] = " Because: ".join(texts)
    return {
        "Goal": found.goal,
        "Plan": found.plan,
        "Decisions": list(found.decide.values()),
        "Assumptions": list(found.assume.values()),
        "Open questions": list(found.wonder.values()),
    }


def _lines(calls: Sequence[Call], width: int, outcome_width: int) -> list[str]:
    """A line for each call. If `width` is 0, calls with the same name share a line."""
    if not width:
        return [name + f" ({count} times)" * (count > 1) for name, count in Counter(c.name for c in calls).items()]
    lines = []
    for call in calls:
        arguments = ", ".join(f"{name}={shown}" for name, shown in previews(call, width).items())
        line = f"{call.name}({arguments})"
        if call.state in (*ERRORS, State.RETRYING):
            line += f": {error_text(call.outcome, call)[: max(outcome_width, 80)]}"
            line += f" ({len(failures)} tries)" if len(failures := failures_of(call)) > 1 else ""
        elif call.state is State.DONE and outcome_width and call.outcome:
            line += f" -> {preview(result_of(call), outcome_width)}"
        elif call.state in UNSENT:
            line += ": approved, and not sent yet" if call.state is State.APPROVED else ": awaits approval"
        lines.append(printable(line))
    return lines


def _ledger(calls: Sequence[Call], width: int, outcome_width: int) -> dict[str, list[str]]:
    def of(*states: State, undos: bool = False) -> list[str]:
        effects = [call for call in calls if call.entry and call.state in states]
        return _lines([call for call in effects if undos or call.kind is not Kind.UNDO], width, outcome_width)

    return {
        "Done; do not repeat": of(State.DONE),
        "Done, and undone since": of(State.UNDONE),
        "In doubt; may or may not have happened, so do not repeat": of(*UNSETTLED, State.DAMAGED, undos=True),
    }


def _text(sections: dict[str, list[str]]) -> str:
    def item(line: str) -> str:  # indent further lines, so that a note cannot look like a heading
        return "- " + line.replace("\n", "\n  ")

    return "\n\n".join("\n".join([f"{title}:", *map(item, lines)]) for title, lines in sections.items() if lines)


def pinned(calls: Sequence[Call]) -> str:
    """The run's notes and effects, which every compaction of a conversation keeps word for word."""
    return _text(notes_in(calls) | _ledger(calls, _PINNED_WIDTH, _PINNED_WIDTH // 2))


def most_listed(budget: int) -> int:
    """The most effects that can each have their own line within a budget of this many tokens."""
    return budget // 2


def brief(situation: Situation, budget: int) -> str:
    """A brief within `budget` tokens. Details are cut to fit, but every note stays whole and every effect is named."""
    run, calls = situation.run, situation.calls
    why = error_of(situation)[:300] if run.status is Status.FAILED else detail_of(situation).get("why", "")[:300]
    status = "was interrupted" if run.status is Status.RUNNING and not situation.live else f"is {run.status}"
    headline = printable(f"Run {run.id} ({run.workflow}) {status}{f': {why}' if why else ''}.")
    waits = [call for call in calls if call.state in (*UNSENT, State.WAITING, State.RETRYING)]
    failures = [call for call in calls if call.state in ERRORS and call.kind not in (Kind.CHILD, Kind.LOOP)]
    can_list = sum(call.stands and call.kind is not Kind.UNDO for call in calls) <= most_listed(budget)
    for width, outcome_width, most in _DETAILS if can_list else _DETAILS[-1:]:
        failed = _lines(failures[-most:], width or 20, outcome_width)
        sections = notes_in(calls) | _ledger(calls, width, outcome_width)
        sections["Waiting"] = _lines(waits, width, outcome_width)
        sections["Failed, and did not happen"] = [f"({len(failures) - most} earlier)"] * (len(failures) > most) + failed
        if tokens.in_text(text := f"{headline}\n\n{_text(sections)}".rstrip()) <= budget:
            return text
    raise UsageError(
        f"A budget of {budget} tokens is too small: the notes and the names of the effects take {tokens.in_text(text)}."
    )
