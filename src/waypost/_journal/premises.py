"""Premises: what a run has read of the world, and assumes to be still true when it acts.

Before an effect is sent, two groups of premises are read again, and a difference raises `Stale`. The first is those
about an entity that the effect's arguments name, as `refund(order_id=7)` names order 7, wherever in the run they were
read. The second is those from a view in which it names no entity, if it is the first effect since the read or needed an
approval.

A change in a named entity while the effect is being sent is attributed to the effect, and becomes part of the premise.
A later read replaces a premise only if it comes from the same reader, or if the run has been told of the change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from waypost._journal.records import LAST_NUMBER

QUIET, UNCHECKED, CHECKED = -1, 0, 1
"""The stages of a premise. A quiet one is used only by `unchanged`, and never stops an effect by itself.

If the approved effect with call number N has checked the premise, its stage is N + 1.
"""


class Alias(NamedTuple):
    """Another name of an entity that was read."""

    parts: list[str]
    """Its tokens."""
    words: list[str]
    """For the key of one of the entity's records, the words of that record's table."""
    subject: str | None
    """The subject of a read by this name. None if the source cannot be read by it."""


class Read(NamedTuple):
    """One thing that was read."""

    source: str
    """Such as "view orders" or "step get_order"."""
    query: Any
    """What its source needs to read it again."""
    subject: str
    """A digest that is equal for reads of one thing."""
    parts: list[str]
    """The tokens of its key. An effect names the entity if its arguments contain them all."""
    words: list[str]
    """The words by which a parameter's name shows that it holds such a key, as `order` does in `order_id`."""
    value: Any
    """As plain JSON."""
    is_quiet: bool = False
    was_met: bool = False
    """Whether it was only among the results of a `find`, and the run did not ask for it by its key."""
    names_entity: bool = True
    """False for a `find` that had matches, because an effect that names the query's key has not named those matches."""
    aliases: Sequence[Alias] = ()

    @property
    def other_subjects(self) -> dict[str, list[str]]:
        """The subject and the parts of a read of the same entity by each of its other keys."""
        return {each.subject: each.parts for each in self.aliases if each.subject}


@dataclass(slots=True)
class Premise:
    read: Read
    call: int
    slot: int
    """Its index among the reads of that call."""
    reader: str
    """A digest of the step that read it, if any, and of the child workflow, agent, node and tool around that."""
    replaced: int = LAST_NUMBER
    """The number of the call whose read replaced it."""
    stage: int = UNCHECKED
    told: str | None = None
    """The name of the effect that was stopped because this premise is stale."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What has been learnt since the read:

    - `own`: its value with the changes that the run's effects have made, and `own_order`: see `after_effect`.
    - Once it is stale: the value that was `found`, or why it was `unreadable`, and the `opt_out` for the report.
    - `told_at`: the earliest call that can hold the `Stale`. `told_agent`: whether it went to a tool or a node.
    - `inserted`: new code read it on the way to calls that were recorded already, so these effects check it too.
    - `waived`: the reason for being unreadable that a person has accepted.
    """
    checked_by: int | None = None
    """The number of the first effect that was sent after the read."""

    @property
    def is_held_over(self) -> bool:
        """Whether other effects have been sent since it stopped one, and have left it unchecked for that one."""
        return self.stage == UNCHECKED and self.checked_by is not None

    @property
    def expected(self) -> Any:
        return self.notes.get("own", self.read.value)


def replaces(read: Read, reader: str, earlier: Premise) -> bool:
    """Whether a new read replaces the `earlier` premise about the same subject."""
    is_weaker = read.was_met and not earlier.read.was_met
    return earlier.told is not None or (earlier.reader == reader and not is_weaker)


def accepted(premise: Premise) -> Premise:
    """The premise once a person has accepted the change that stopped the run. A further change stops it again."""
    notes = premise.notes
    if "found" in notes:
        return replace(premise, read=premise.read._replace(value=notes["found"]), told=None, notes={})
    return replace(premise, told=None, notes={"own": premise.expected, "waived": notes.get("unreadable")})


def is_still_due(premise: Premise, effect: str, *, has_read_since: bool) -> bool:
    """Whether a premise can stop an effect that does not name it, given what the run has been told about it.

    A workflow that catches `Stale` and then sends something else, without reading again, is stopped again. That ends
    once it has sent an effect in its handler, such as an apology. A model has no handler, so once it has been told,
    only the effect that was stopped is stopped again.

    After an apology, that effect is stopped until the run `has_read_since` from the same source, as for the next order.
    """
    if premise.is_held_over:
        return premise.told == effect and not has_read_since
    if premise.told in (None, effect):
        return True
    return premise.stage == UNCHECKED and not premise.notes.get("told_agent")


def after_effect(premise: Premise, before: Any, after: Any, order: list[int], *, was_true: bool) -> Premise:
    """The premise after an effect that names it, during which its entity went from `before` to `after`.

    If the premise `was_true` at the effect's check, its value becomes `after`, even if parallel effects have also
    updated it. Their reads may end in any order, so the one that started last wins. `order` says when this one started.
    """
    if not was_true:
        return replace(premise, notes=premise.notes | {"own": with_own_changes(premise.expected, before, after)})
    if premise.notes.get("own_order", []) > order:
        return premise
    return replace(premise, notes=premise.notes | {"own": after, "own_order": order})


def with_own_changes(expected: Any, before: Any, after: Any) -> Any:
    """Applies the change from `before` to `after` to `expected`, except in fields where it differed from `before`."""
    if before == after:
        return expected
    if expected == before:
        return after
    if not all(isinstance(value, dict) for value in (expected, before, after)):
        return expected
    absent = object()
    merged = {
        name: with_own_changes(*(value.get(name, absent) for value in (expected, before, after)))
        for name in expected | after
    }
    return {name: value for name, value in merged.items() if value is not absent}
