"""Prepares a LangGraph thread for an invocation, in one transaction.

It removes the checkpoints that a rewind has set aside, refuses an invocation that could repeat an effect, and records
the invocation as the thread's next turn.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from waypost._errors import UsageError
from waypost._journal.states import FINAL
from waypost._runtime.extension import Execution, Mark, framework_scopes
from waypost._store.interface import Transaction, escape, unescape
from waypost._store.queries import forks
from waypost._store.tables import history, runs
from waypost.integrations.langgraph import _marks
from waypost.integrations.langgraph._storage import _threads, _turns
from waypost.integrations.langgraph._storage._turns import Effect, Turn


class Purpose(enum.Enum):
    """Why the graph is called: with new input, to resume, for `update_state`, or for `get_state`."""

    INPUT = enum.auto()
    RESUME = enum.auto()
    UPDATE = enum.auto()
    LOOK = enum.auto()


class ThreadChanged(Exception):
    """Something else has written to the thread since this run did."""


@dataclass
class Start:
    """Where an invocation starts, and how much of it the thread already has."""

    travels: bool = False
    """Whether it starts from an older checkpoint than the latest, which LangGraph calls time travel."""
    adopted: tuple[int, str] | None = None
    finished: set[str] = field(default_factory=set)
    has_input: bool = False
    """Whether the thread already has the invocation's input."""
    has_answer: bool = False
    """Whether a finished task has consumed the value of the invocation's `Command(resume=)`."""
    checkpoint: str | None = None
    """The checkpoint that it starts from."""
    notice: str = ""
    """Tells the model of effects that stand although the new input drops their results."""


@dataclass
class ThreadSetup:
    execution: Execution
    name: str
    thread: str
    subject: str
    scope: str
    caller_scope: str
    load: Callable[[bytes], Any]

    def begin(self, purpose: Purpose, checkpoint: str | None, digests: dict[str, str], tx: Transaction) -> Start:
        if self.execution.fork:
            self._copy_for_fork(tx)
        self._rewind(tx)
        if purpose is Purpose.LOOK:
            return Start()
        last, head = _turns.last(tx, self.thread), _turns.head(tx, self.thread)
        if last and last.run != self.execution.run_id and _turns.is_busy(tx, last):
            raise UsageError(
                f"The thread {self._id} is in use by run {last.run}. Finish or cancel that, and run this again; "
                "serial_by= on the workflow makes runs take turns."
            )
        if head is None:  # the thread has been deleted, or is new
            _turns.remove_from(tx, self.thread, 0)
        target = escape(checkpoint) if checkpoint else head
        if checkpoint and not _marks.has_checkpoint(tx, self.thread, escape(checkpoint)):
            raise UsageError(f"The thread {self._id} has no checkpoint {checkpoint}.")
        start = Start(travels=target != head, checkpoint=target and unescape(target))
        if last and head and (start.travels or purpose is not Purpose.UPDATE):
            self._check_repeats(tx, purpose, target, last, start)
        if purpose is Purpose.INPUT and (effects := _turns.cut_off(tx, self.thread, target, self.load)):
            start.notice = framework_scopes.notice([effect.call for effect in effects])
        adopted = start.adopted and start.adopted[1]
        _turns.add(tx, self.thread, Turn(last.number + 1 if last else 1, self.execution.run_id, self.scope, 1, adopted))
        began = {**digests, "checkpoint": start.checkpoint, "notice": start.notice, "travels": start.travels}
        self._mark(tx, self.name, head=head, adopted=start.adopted and [*start.adopted], **began)
        return start

    def resume(self, marks: list[Mark], tx: Transaction) -> Start:
        self._rewind(tx)
        run_id, began, made = self.execution.run_id, marks[0].details, _marks.root_checkpoints(marks)
        last = _turns.last(tx, self.thread)
        if last and last[1:3] != (run_id, self.scope):
            raise ThreadChanged(
                f"run {last.run} has gone on with the thread {self._id} since this run stopped in {self.name}"
            )
        if _turns.head(tx, self.thread) != (made[-1] if made else began["head"]):
            raise ThreadChanged(f"the thread {self._id} was changed from outside the run in the middle of {self.name}")
        _turns.set_open(tx, self.thread, run_id, self.scope, to=True)
        start = Start(began["travels"], began["adopted"] and tuple(began["adopted"]))
        start.checkpoint, start.notice = began.get("checkpoint"), began.get("notice", "")
        start.finished = _turns.finished_scopes(tx, run_id, self.subject)
        self._take_back(tx, _marks.not_gone_past(marks))
        self._take_back(tx, _marks.left_over(tx, self.thread, marks))
        start.has_input = _turns.head(tx, self.thread) != began["head"]
        start.has_answer = any(mark.finishes and mark.details.get("answered") for mark in marks)
        if start.has_answer:
            _marks.drop_answer(tx, self.thread)
        return start

    @property
    def _id(self) -> str:
        return repr(_threads.id_of(self.thread))

    def _mark(self, tx: Transaction, name: str, **details: Any) -> None:
        framework_scopes.mark(tx, self.execution, name, self.subject, self.scope, [], **details)

    def _copy_for_fork(self, tx: Transaction) -> None:
        """Copies the real thread as it is now, if neither the fork nor its origin has written to it."""
        run_id = self.execution.run_id
        if not any(framework_scopes.marks(tx, run_id, self.subject, set_aside=aside) for aside in (False, True)):
            _threads.copy(tx, forks.shared_thread(self.thread), self.thread)

    def _rewind(self, tx: Transaction) -> None:
        tx.lock(f"graph {self.thread}")
        if any(event.branch for event in history.load(tx, self.execution.run_id)):
            gone = framework_scopes.marks(tx, self.execution.run_id, self.subject, set_aside=True)
            self._give_up_turns(tx, gone)
            self._take_back(tx, gone)

    def _take_back(self, tx: Transaction, marks: list[Mark]) -> None:
        if marks:
            _marks.take_back(tx, self.thread, marks)
            framework_scopes.unmark(tx, self.execution.run_id, marks)
            self._mark(tx, "graph:taken back")

    def _give_up_turns(self, tx: Transaction, gone: list[Mark]) -> None:
        made = _marks.root_checkpoints(gone)
        for began in reversed([mark for mark in gone if "head" in mark.details]):
            if (last := _turns.last(tx, self.thread)) and last[1:3] != (self.execution.run_id, began.scope):
                raise ThreadChanged(f"it cannot take the thread {self._id} back, as run {last.run} has gone on with it")
            _turns.remove_from(tx, self.thread, last.number if last else 0)
        if made and _turns.head(tx, self.thread) not in (made[-1], None):
            raise ThreadChanged(f"it cannot take the thread {self._id} back, as something else has written to it since")

    def _check_repeats(self, tx: Transaction, purpose: Purpose, target: str | None, last: Turn, start: Start) -> None:
        run_id, origin = self.execution.run_id, _turns.origin(tx, self.thread, target, self.load)
        in_place = origin.id == target and not start.travels
        if in_place and purpose is Purpose.INPUT:  # new input drops the unfinished tasks, so none runs again
            return
        # Effects that a rewind of this run left standing need no check: the ledger blocks repeats until they are
        # claimed.
        since = _turns.effects_since(tx, self.thread, origin)
        effects = [effect for effect in since if not (effect.run == run_id and effect.call.ledger.adrift)]
        if in_place:
            effects = _turns.unfinished(tx, self.subject, effects)
        elif purpose is Purpose.INPUT and not start.travels:
            dropped = _turns.unfinished(tx, self.subject, [effect for effect in effects if effect.is_pending])
            effects = [effect for effect in effects if effect not in dropped]
        begun = last.adopted if last.adopted and last.number > origin.turn else last.scope
        # A replay that skips the caller's scope would not skip one outside it, so adopt such a scope only if an effect
        # requires that.
        if in_place and last.run == run_id and (effects or begun.startswith(self.caller_scope)):
            start.adopted, start.finished = (origin.step + 1, begun), _turns.finished_scopes(tx, run_id, self.subject)
            effects = [each for each in effects if not (each.run == run_id and each.call.scope.startswith(begun))]
        if effects:
            raise UsageError(self._refusal(tx, effects[0], in_place=in_place))

    def _refusal(self, tx: Transaction, effect: Effect, *, in_place: bool) -> str:
        if in_place:
            run = runs.get(tx, effect.run)
            advice = (
                f"Run {run.id} is {run.status}, so give the thread new input. To answer an interrupt after an effect, "
                "wait for the answer in the same run, with waypost.receive."
                if run and run.status in FINAL
                else "Resume it in that run, or give the thread new input."
            )
            return (
                f"The thread {self._id} stopped in a node that had made {effect}, and resuming it here would make that "
                f"again. {advice}"
            )
        return (
            f"The thread {self._id} cannot go on from a checkpoint that was made before {effect}, which stands and "
            "could be made again. Use `waypost rewind` on that run, or another thread."
        )
