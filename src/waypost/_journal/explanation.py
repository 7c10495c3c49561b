"""What the records say about a run: its verdict, and the commands that move it on."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from waypost._journal.records import FENCE, LAST_NUMBER, Call, Message, Run, child_id
from waypost._journal.states import FINAL, Interrupt, Kind, Reason, State, Status, Verdict

RESULT_PLACEHOLDER = "<result as JSON>"
MESSAGE_PLACEHOLDER = "<message as JSON>"
CALL_AGAIN = "It goes on when the MCP client makes the same call again through the fence."

_MOST_NAMED = 5
_KEY_FREED = "This frees its once_per key, so the next call with that key repeats {}, if that did happen."
_CHILD_ENDS = {State.DONE: Status.COMPLETED, State.FAILED: Status.FAILED, State.CANCELLED: Status.CANCELLED}


def child_run(root: Run, child: Call) -> Run:
    """A child as a run. Until it ends, it shares the state of its top-level run."""
    run = replace(root, id=child_id(root.id, child.number), workflow=child.name, created_at=child.at, parent=root.id)
    if child.state not in _CHILD_ENDS:
        return run
    return replace(run, status=_CHILD_ENDS[child.state], reason=None, detail={}, outcome=child.outcome, wake_at=None)


def resend_warning(call: Call) -> str:
    return f"This repeats {call.name} (call {call.number}), if that did happen."


def rewind_warning(effects: Sequence[tuple[str, int]], *, undo: bool, unlisted: int = 0) -> str:
    """What a rewind with `undo`, or else with `allow_new`, may repeat. Each effect is a name and a call's number."""
    names = ", ".join(f"{name} (call {number})" for name, number in effects[:_MOST_NAMED])
    if more := len(effects[_MOST_NAMED:]) + unlisted:
        names += f" and {more} more (a dry run lists them)"
    if undo:
        return f"This undoes {names}, which the run may then send again."
    return f"This may repeat {names}: a call with other arguments is sent as well."


@dataclass(frozen=True)
class Situation:
    """A run's records, with the few outside facts needed to interpret them, such as the time."""

    run: Run
    root_id: str
    calls: Sequence[Call]
    messages: Sequence[Message]
    """The messages that no call has received."""
    live: bool
    """Whether a live process owns the run."""
    now: float
    store_option: Sequence[str]
    ahead: str | None = None
    """The id of the run with the same `serial_by` key that this one is waiting behind."""
    is_restored: bool = False
    """Whether the store has been restored, and may lack some of what the run has done."""

    @property
    def is_pruned(self) -> bool:
        return self.run.pruned_to == LAST_NUMBER

    @property
    def is_fenced(self) -> bool:
        """Whether the run belongs to the MCP fence, so that only a client's call can drive it."""
        return self.run.location.startswith(f"{FENCE}:")

    @property
    def is_overtaken(self) -> bool:
        """Whether a later run has continued this one's framework thread or session, so it can only be cancelled."""
        return self.run.reason is Reason.DIVERGED and bool(self.run.detail.get("overtaken"))

    def state_of(self, call: Call) -> State:
        return self._as_seen(call.state)

    def _as_seen(self, state: State) -> State:
        return State.IN_DOUBT if state is State.SENDING and not self.live else state

    def in_state(self, *states: State) -> list[Call]:
        stored = {state for state in State if self._as_seen(state) in states}
        return [call for call in self.calls if call.state in stored]

    @property
    def named(self) -> list[Call]:
        """The calls that the run's status is about."""
        return [call for call in self.calls if call.number in self.run.detail.get("calls", ())]

    def can_resend(self, call: Call) -> bool:
        attempts = call.ledger.possible_attempts
        return not attempts or (
            self.now < attempts[0].sent_at + call.ledger.idempotent_seconds and not attempts[-1].rejected
        )

    @property
    def questions(self) -> list[Call]:
        """The effects in doubt that only a person can settle."""
        stuck = self.run.detail.get("calls", ()) if self.run.reason in (Reason.IN_DOUBT, Reason.UNDO_FAILED) else ()

        def is_question(call: Call) -> bool:
            entry = call.ledger
            if entry.send_again or entry.is_cleared:
                return False
            return call.number in stuck or entry.is_untraceable or not (entry.has_lookup or self.can_resend(call))

        return [call for call in self.in_state(State.IN_DOUBT) if is_question(call)]

    @property
    def _presumed(self) -> list[Call]:
        return [
            call for call in self.in_state(State.IN_DOUBT) if any(a.presumed for a in call.ledger.possible_attempts)
        ]

    @property
    def awaits_confirmation(self) -> bool:
        """Whether the run has reached something that it may already have sent in the commits that a restore lost."""
        return bool(self._presumed or self.run.detail.get("restored"))

    @property
    def failed_undo(self) -> Call | None:
        """The undo that certainly did not happen, and blocks the run."""
        named = self.named if self.run.reason is Reason.UNDO_FAILED else []
        return next((call for call in named if call.state in (State.REJECTED, State.NOT_SENT)), None)

    @property
    def lacking_result(self) -> Call | None:
        """The effect that happened, but blocks the run because it has no readable result."""
        named = self.named if self.run.reason is Reason.UNDECODABLE else []
        return next((call for call in named if call.entry and call.state in (State.DONE, State.UNDONE)), None)

    def has_expired(self, call: Call) -> bool:
        approval = call.ledger.approval
        return approval is not None and approval.expires_at is not None and approval.expires_at <= self.now

    @property
    def verdict(self) -> Verdict:
        status = self.run.status
        if status not in FINAL and any(call.entry for call in self.in_state(State.DAMAGED)):
            return Verdict.MUST_RESTART
        if status is Status.FAILED and (self.run.detail.get("undone") or self.is_pruned):
            return Verdict.MUST_RESTART
        if status is Status.FAILED and self.run.detail.get("retry"):
            return Verdict.SAFE_TO_RESUME
        if status in FINAL or status is Status.FAILED:
            return Verdict.FINISHED
        if status is Status.RUNNING and self.live:
            return Verdict.RUNNING
        if status is Status.BLOCKED or self.questions:
            return Verdict.NEEDS_DECISION
        return Verdict.WAITING if status is Status.WAITING or self.ahead else Verdict.SAFE_TO_RESUME

    def command(self, verb: str, *options: str, run_id: str | None = None, words: Sequence[str] = ()) -> str:
        words = [run_id or self.root_id, *words]
        if any(word.startswith("-") for word in words):
            return shlex.join(["waypost", verb, *options, *self.store_option, "--", *words])
        return shlex.join(["waypost", verb, *words, *options, *self.store_option])

    @property
    def resume_command(self) -> str:
        given = ["--input", "<input as JSON>"] if self.run.detail.get("lacks") else []
        return shlex.join(["waypost", "run", self.run.location, "--id", self.root_id, *given, *self.store_option])

    def _resolve_commands(self, number: int, run_id: str | None = None) -> list[str]:
        choices = (["--happened", RESULT_PLACEHOLDER], ["--send-again"], ["--abandon"])
        return [self.command("resolve", "--call", str(number), *choice, run_id=run_id) for choice in choices]

    def _answers(self) -> list[str]:
        if self.run.interrupt is Interrupt.CANCEL:
            return []
        requests = [call for call in self.in_state(State.AWAITING_APPROVAL) if not self.has_expired(call)]
        commands = [self.command(verb, "--call", str(call.number)) for call in requests for verb in ("approve", "deny")]
        waits = self.named if self.run.status is Status.WAITING else self.calls if self.live else []
        topics = [call.name for call in waits if call.kind is Kind.MESSAGE and call.state is State.WAITING]
        sends = [self.command("send", run_id=self.run.id, words=[topic, MESSAGE_PLACEHOLDER]) for topic in topics]
        return commands + list(dict.fromkeys(sends)) + [self.command("resume")] * (self.run.reason is Reason.PAUSED)

    @property
    def way_back(self) -> int | None:
        """The call to rewind to, with `--before`, in order to unblock a stale or diverged run."""
        if self.run.reason is Reason.DIVERGED and (named := self.named):
            # Every rewind includes the effects that are adrift, so going back a single call is enough.
            return self.calls[-1].number if named[0].entry and named[0].entry.adrift else named[0].number
        return self.run.detail.get("read") if self.run.reason is Reason.STALE else None

    @property
    def acceptable(self) -> int | None:
        """The call that was stopped by a change which a person can accept."""
        detail = self.run.detail
        return min(detail["retry"]) if self.run.reason is Reason.STALE and "opt_out" in detail else None

    def _effects_since(self, before: int | None) -> list[Call]:
        """The effects that stand, and that a rewind to before this call would go back past."""
        if not before:
            return []
        acts = [call for call in self.calls if call.is_own_act]
        is_stale = self.run.reason is Reason.STALE
        return [call for call in acts if call.number >= before or (call.ledger.adrift and not is_stale)]

    def _ways_back(self) -> list[str]:
        before = self.way_back
        if not (before or self.run.reason is Reason.STALE):
            return []
        effects = self._effects_since(before)
        ways = [["--undo"]] * all(call.ledger.has_undo for call in effects) + [["--allow-new"]] if effects else [[]]
        rewinds = [self.command("rewind", "--before", str(before), *way) for way in ways] if before else []
        return [*rewinds, self.command("cancel")]

    @property
    def decisions(self) -> list[str]:
        """The commands by which a person can move the run on."""
        if self.run.status in FINAL or self.run.status is Status.FAILED:
            return []
        if self.is_overtaken:
            return [self.command("cancel")]
        if self.verdict is Verdict.RUNNING:
            return self._answers()
        to_resolve = self.questions + ([self.failed_undo] if self.failed_undo else [])
        commands = [command for call in to_resolve for command in self._resolve_commands(call.number)]
        if self.awaits_confirmation and self.run.interrupt is not Interrupt.PAUSE:
            commands.append(self.command("resume"))
        if holder := self.run.detail.get("holder"):
            commands += self._resolve_commands(holder[1], holder[0])
        if call := self.lacking_result:
            commands += self._resolve_commands(call.number)[:1]
        if self.run.reason is Reason.VERSION_MISSING:
            commands.append(self.command("upgrade", run_id=self.run.location.rpartition(":")[0], words=[self.root_id]))
        accept = [self.command("accept", "--call", str(self.acceptable))] if self.acceptable else []
        return commands + self._answers() + accept + self._ways_back()

    @property
    def warnings(self) -> dict[str, str]:
        """For each of the `decisions` that may repeat an effect, a sentence that says which."""
        found, decisions = {}, self.decisions
        for call in self.questions:
            _, again, abandon = self._resolve_commands(call.number)
            found[again] = resend_warning(call)
            if call.ledger.once_per and call.kind is Kind.EFFECT:
                found[abandon] = _KEY_FREED.format(f"{call.name} (call {call.number})")
        if self.awaits_confirmation:
            lost = ", ".join(f"{call.name} (call {call.number})" for call in self._presumed[:_MOST_NAMED])
            found[self.command("resume")] = (
                f"This repeats {f'{lost} and any other' if lost else 'any'} effect that the run sent in the lost time."
            )
        if holder := self.run.detail.get("holder"):
            _, again, abandon = self._resolve_commands(holder[1], holder[0])
            found[again] = f"This repeats call {holder[1]} of run {holder[0]}, if that did happen."
            found[abandon] = _KEY_FREED.format(f"call {holder[1]} of run {holder[0]}")
        if effects := [(call.name, call.number) for call in self._effects_since(self.way_back)]:
            rewind = functools.partial(self.command, "rewind", "--before", str(self.way_back))
            found[rewind("--undo")] = rewind_warning(effects, undo=True)
            found[rewind("--allow-new")] = rewind_warning(effects, undo=False)
        return {command: text for command, text in found.items() if command in decisions}

    def with_warnings(self, commands: Sequence[str]) -> list[str]:
        """The commands as lines for a shell, each after a comment with its warning if it has one."""
        warnings = self.warnings
        return [line for each in commands for line in ([f"# {warnings[each]}", each] if each in warnings else [each])]

    @property
    def can_resume(self) -> bool:
        return not self.is_overtaken and self.verdict not in (Verdict.FINISHED, Verdict.RUNNING, Verdict.MUST_RESTART)

    @property
    def next(self) -> list[str]:
        ahead = [self.command("explain", run_id=self.ahead)] if self.ahead else []
        return ahead + self.decisions + [self.resume_command] * (self.can_resume and not self.is_fenced)
