"""Every event in an effect's life, as a pure function from its record to its next record.

Nothing else sets an effect's state or flags. The runtime and the operator's commands decide *that* an event has come,
call the function here, and commit what it returns. No function changes its arguments, reads a clock or does I/O.

The life of an effect
---------------------

    draft -> awaiting_approval -> approved -> sending -> done -> undone
                     |               |         |   ^
                     +-> not_sent <--+         v   |
                                  rejected <- in_doubt -> done

`states.MOVES` lists every legal move. `sending` is committed before the body starts, so a crash leaves `in_doubt` and
never an action that nobody knows of. While it is `sending`, `in_doubt` or `done`, an effect *stands*: it has changed
the world, or may have. Each start of the body adds one to `attempts`, and `_policy/doubt.py` reads those to say whether
another is safe. An undo is an effect of its own, with `undoes` pointing to its target and the target's `undo` back.

May it be sent?
---------------

- `key` is derived (see `key_of`), so a store that has lost a commit comes to the same key again. Until the effect is
  sent, `key_pending` says that an equal call may take that key first.
- `send_again` is a person's order for one more attempt. That attempt uses it up.
- `once_key` is held only while the effect stands. A later call with that key is not sent: it gets the holder's result,
  with `taken_from` naming the holder, or a Conflict.
- After a restore, a new effect starts `in_doubt` with one `presumed` attempt, which stands for whatever the lost
  commits may have recorded. A person's confirmation marks that attempt as rejected.
- `withdrawn` is a request for approval that the run stopped waiting for. No replay claims it.
- `guard_failed` and `rolled_back` mark the two failures after which a retry of the run may try the effect anew, since
  nothing happened and nobody said no.

Must a replay make it again?
----------------------------

A run may do nothing new until its replay has claimed every effect that stands. A rewind or a retry takes the run
back to before some effects that still stand. Those are `adrift`: they have happened, but the run has not reached them
again. An effect that is `excused` need not be claimed, and one that is `doomed` is to be undone. These combinations
occur:

| excused | adrift | other flag     | after                  | a new effect is held back                       |
|---------|--------|----------------|------------------------|-------------------------------------------------|
| no      | no     |                | normal running         | until this one is claimed                       |
| no      | yes    |                | a rewind               | until this one is claimed                       |
| no      | yes    | doomed         | a rewind with undo     | until this one is undone, before any replay     |
| yes     | yes    |                | a rewind, allowing new | never                                           |
| yes     | yes    | bars_namesakes | a retry                | if it has the same name, as it may be this one  |
| yes     | no     |                | a retry                | never: this one only reported the error         |

A replay that claims an effect which is adrift makes it `rejoin`, which returns it to the first row.

Must it be undone?
------------------

- `sagas` lists the sagas that were open around the call. Until `saga_ended` is set, a failure of one of them or a
  cancel undoes the effect. If it has no undo, it is marked as `kept` and goes on standing.
- A call that only took a result has nothing to undo. Its saga sets `given_back` instead. While any call has taken the
  result and not given it back, the holder's undo is refused, unless a person has set `undo_although_taken`.
- `saga_ended`, `given_back` and `rejoined` hold call numbers, so that a rewind can tell whether it goes back past them.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from waypost._errors import Denied, Rejected
from waypost._journal.records import Approval, Call, Decision, Entry, Restore, Send
from waypost._journal.states import STANDING, UNSENT, UNSETTLED, Kind, State, check_move
from waypost._values import blobs
from waypost._values.codec import Codec

_UNWANTED = "the run no longer asks for it"
_PLACES = {name: place for place, name in enumerate(Entry._fields)}


def _flagged(call: Call, **flags: Any) -> Call:
    changed, fields = call.copy(), list(call.ledger)
    for name, value in flags.items():  # `_replace` would look at every field
        fields[_PLACES[name]] = value
    changed.entry = Entry._make(fields)
    return changed


def _moved(call: Call, state: State, outcome: bytes | None = None, **flags: Any) -> Call:
    check_move(call.state, state)
    changed = _flagged(call, **flags)
    changed.state, changed.outcome = state, outcome
    if state not in STANDING or changed.ledger.taken_from:
        changed.once_key = None
    return changed


def _with_last_attempt(call: Call, **fields: Any) -> list[Send]:
    *earlier, last = call.ledger.attempts
    return [*earlier, last._replace(**fields)]


def _with_decision(call: Call, decision: Decision) -> Call:
    return _flagged(call, decisions=[*call.ledger.decisions, decision])


def _stored(error: Exception) -> bytes:
    return Codec().store_error(error)


# Keys.


def digest_of(*parts: object) -> str:
    return blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def series_of(call: Call, name: str) -> str:
    """What the effects of a run that share one counter of keys have in common. `name` is the effect's first name."""
    return digest_of(call.kind, call.ledger.app, name, call.digest)


def key_of(store: str, run: str, series: str, count: int) -> str:
    """The idempotency key of the `count`th effect to be sent in a series. It depends on neither chance nor timing.

    `run` is the run's id with its generation, which changes after a prune. It is empty for a `once_per` key, which is a
    series across all runs. Counts never decrease, so no key is reused after a rejection, an undo or a prune.
    """
    return digest_of(store, run, series, count)


def keyed(call: Call, key: str) -> Call:
    """Gives a call with a pending key the next key in its series. The key is final once the call has been sent."""
    return _flagged(call, key=key, key_pending=not call.ledger.attempts)


# From the workflow's call to the intent.


def draft(call: Call, app: str, approval: Approval | None, *, handling: Sequence[int], seen_before: int) -> Call:
    """An effect that is not recorded yet. Here `approved` means only that it needs no approval."""
    drafted = call.copy()
    drafted.state = State.AWAITING_APPROVAL if approval else State.APPROVED
    drafted.entry = Entry(
        "", app, call.digest, True, approval=approval, handling=handling or (), seen_before=seen_before
    )
    return drafted


def declared(call: Call, *, idempotent_seconds: float, has_lookup: bool, has_undo: bool, sagas: Sequence[str]) -> Call:
    """Records the effect's declared options and its open sagas, so that reports can do without the code."""
    return _flagged(
        call, idempotent_seconds=idempotent_seconds, has_lookup=has_lookup, has_undo=has_undo, sagas=sagas or ()
    )


def identified(call: Call, once_key: str, text: str) -> Call:
    """Records the `once_per` key that the call asks for."""
    changed = _flagged(call, once_per=text)
    changed.once_key = once_key
    return changed


def intend(call: Call, *, now: float, sender: str, refusal: bytes | None = None, lost: Send | None = None) -> Call:
    """The next state of an unsent effect whose `once_per` key, if it has one, is free.

    `refusal` is its guard's error. `lost` is the send from `presume`, if a restore may have lost one.
    """
    approval = call.ledger.approval
    if call.state is State.AWAITING_APPROVAL and approval:
        return _moved(call, call.state, approval=_running_from(approval, now))
    expired = expiry(call, now)
    if lost:  # this comes first, as the lost send may be why the guard fails, and was before any expiry
        return _moved(call, State.IN_DOUBT, attempts=[lost._replace(untraceable=lost.untraceable or bool(expired))])
    if expired:
        return expire(call, now)
    if refusal:
        return _moved(call, State.NOT_SENT, refusal, guard_failed=True)
    return _moved(call, State.SENDING, attempts=[Send(now, sender)])


def presume(call: Call, restore: Restore, *, decided_anew: bool) -> Send:
    """A stand-in for the send that the commits lost in a restore may have recorded.

    That send had this call's key if the key comes from `once_per` or was already recorded. Otherwise it had the same
    key only if the run has decided nothing since, because a model that is asked again may name another amount.
    """
    same_key = not call.ledger.key_pending or (restore.same_keys and bool(call.once_key or not decided_anew))
    return Send(restore.whole_until, "", restore.used_since, presumed=True, untraceable=not same_key)


def is_news(call: Call, since: float) -> bool:
    """Whether this call's outcome after a restore may differ from the one that it had in the lost commits."""
    if call.entry:
        by_hand = any(made.at > since and made.action in ("happened", "abandon") for made in call.entry.decisions)
        return by_hand or call.state in (State.REJECTED, State.NOT_SENT)
    if call.kind is Kind.MESSAGE:  # a message with no value only lets the run go on
        return call.state is not State.WAITING and call.outcome != blobs.pack(None)
    return call.kind in (Kind.STEP, Kind.VALUE, Kind.RACE)


def awaited_by(holder: Call, its_undo: Call | None, *, same_arguments: bool) -> Call | None:
    """The unsettled call, if any, that a call with the holder's `once_per` key must wait for."""
    if holder.state is State.DAMAGED:
        return holder
    if its_undo and its_undo.state in UNSETTLED:
        return its_undo
    return holder if holder.state in UNSETTLED and same_arguments else None


def answer_from_holder(call: Call, holder_run: str, holder: Call, conflict: bytes | None) -> Call:
    """Gives `call` the result of the effect that holds its key, or the `conflict` if their arguments differ."""
    answered = call.copy()
    answered.state = State.APPROVED  # it is not sent, so it needs nobody's approval
    if conflict:
        return _moved(answered, State.NOT_SENT, conflict)
    taken = {"key": holder.ledger.key, "key_pending": False, "problem": holder.ledger.problem}
    return _moved(answered, State.DONE, holder.outcome, taken_from=[holder_run, holder.number], **taken)


def emitted(call: Call, key: str, started: Sequence[str], sagas: Sequence[str]) -> Call:
    """An emit is done as soon as it is recorded, because the same commit creates its listeners' runs."""
    return _moved(call, State.DONE, blobs.pack(list(started)), key=key, key_pending=False, started=started, sagas=sagas)


# Approvals.


def _running_from(approval: Approval, now: float) -> Approval:
    return approval._replace(expires_at=approval.lasts_seconds and now + approval.lasts_seconds)


def approve(call: Call, decision: Decision, changes: Mapping[str, blobs.Tree]) -> Call:
    """Approves a request. The approval lasts as long from now as the request did."""
    approval, requested = _running_from(_approval_of(call), decision.at), blobs.unpack(call.args or b"")
    approval = approval._replace(note=None, requested=requested if changes else approval.requested)
    approved = _moved(_with_decision(call, decision), State.APPROVED, approval=approval)
    approved.args = blobs.pack(requested | dict(changes)) if changes else call.args
    return approved


def corrected(call: Call, args: bytes, digest: str) -> Call:
    """Stores an approver's corrections, converted to the types of the arguments."""
    changed = _flagged(call, digest=digest)
    changed.args = args
    return changed


def retyped(call: Call, schemas: dict[str, Any], shapes: str) -> Call:
    """Updates the types that approvers see to those of the current code, unless one has already made a correction."""
    approval = _approval_of(call)
    return call if approval.requested else _flagged(call, approval=approval._replace(schemas=schemas, shapes=shapes))


def ask_again(call: Call, why: str, defaults: str, left_out: Mapping[str, str | None]) -> Call:
    """Voids an approval, and any correction, because what would be sent is not what the approver saw."""
    approval = _approval_of(call)
    renewed = approval._replace(requested=None, note=why, defaults=defaults, left_out=left_out)
    asking = _moved(call, State.AWAITING_APPROVAL, approval=renewed)
    asking.args = call.args if approval.requested is None else blobs.pack(approval.requested)
    return asking


def deny(call: Call, decision: Decision) -> Call:
    message = f"{call.name} was denied by {decision.by}{f': {decision.reason}' if decision.reason else '.'}"
    return _moved(
        _with_decision(call, decision), State.NOT_SENT, _stored(Denied(message, decision.reason, decision.by))
    )


def expiry(call: Call, now: float) -> Denied | None:
    approval = call.ledger.approval
    if approval is None or approval.expires_at is None or now < approval.expires_at:
        return None
    what = "request to approve" if call.state is State.AWAITING_APPROVAL else "approval of"
    return Denied(f"The {what} {call.name} (call {call.number}) has expired.", "expired")


def expire(call: Call, now: float) -> Call:
    denied = expiry(call, now) if call.state in UNSENT else None
    return _moved(call, State.NOT_SENT, _stored(denied)) if denied else call


def withdraw(call: Call) -> Call:
    """Closes a request for approval that the run is no longer waiting for, even if it has been approved."""
    return _moved(call, State.NOT_SENT, _stored(Denied(_UNWANTED)), withdrawn=True) if call.state in UNSENT else call


def _approval_of(call: Call) -> Approval:
    if call.ledger.approval is None:
        raise RuntimeError(f"Call {call.number} needs no approval. This is a fault in Waypost.")
    return call.ledger.approval


# From the intent to the outcome.


def sent(call: Call, now: float, result: bytes | None, problem: str | None = None) -> Call:
    """The body has returned. `problem` says why its result could not be stored."""
    return happened(_flagged(call, attempts=_with_last_attempt(call, ended_at=now)), result, problem)


def happened(call: Call, result: bytes | None, problem: str | None = None) -> Call:
    """The body, a lookup or a person says that it happened."""
    state = State.UNDONE if call.state is State.UNDONE else State.DONE
    is_read = call.kind is not Kind.UNDO
    return _moved(call, state, result, problem=problem if is_read else None, send_again=False)


def raised(call: Call, now: float, error: str, error_class: str | None, raised_at: str | None) -> Call:
    """The body has raised or timed out. Work that it started may still be running, so the send has no end time yet."""
    attempts = _with_last_attempt(call, failed_at=now, error=error, error_class=error_class, raised_at=raised_at)
    return _moved(call, State.IN_DOUBT, attempts=attempts)


def rejected(call: Call, now: float, error: str | None, outcome: bytes, *, rolled_back: bool = False) -> Call:
    """The latest send certainly did nothing. If an earlier one may have, the effect stays in doubt."""
    changed = _flagged(call, attempts=_with_last_attempt(call, ended_at=now, error=error, rejected=True))
    state = State.REJECTED if changed.ledger.is_cleared else State.IN_DOUBT
    return _moved(changed, state, outcome, rolled_back=rolled_back)


def redacted(call: Call, args: bytes, requested: dict[str, Any] | None) -> Call:
    """Replaces a settled effect's arguments, as sent and as first requested, with copies that lack credentials."""
    approval = call.ledger.approval
    changed = _flagged(call, approval=approval and approval._replace(requested=requested))
    changed.args = args
    return changed


def orphaned(call: Call) -> Call:
    """The run has lost its owner, so an effect that was being sent is now in doubt."""
    return _moved(call, State.IN_DOUBT) if call.state is State.SENDING else call


def ended(call: Call, index: int, now: float) -> Call:
    """Nothing of the send at `index` is still running: its process is dead, or all that it started has finished."""
    attempts = list(call.ledger.attempts)
    attempts[index] = attempts[index]._replace(ended_at=now)
    return _flagged(call, attempts=attempts)


def resend(call: Call, now: float, sender: str, *, has_lookup: bool) -> Call:
    """The intent of another send, under the same idempotency key."""
    attempts = [*call.ledger.attempts, Send(now, sender, ordered=call.ledger.send_again)]
    return _moved(call, State.SENDING, attempts=attempts, send_again=False, has_lookup=has_lookup)


def resend_lost(call: Call, restore: Restore) -> Call:
    """Adds a presumed send to an effect that was already in doubt before a restore.

    The lost commits may have recorded a re-send. That would have used up a person's `send_again`, and an empty lookup
    cannot be trusted until it has had time to arrive.
    """
    entry = call.ledger
    if entry.send_again:
        is_old = entry.decisions[-1].at <= restore.marked_at
    else:
        is_old = entry.has_lookup and (entry.attempts[-1].ended_at or restore.marked_at) < restore.marked_at
    if not is_old:
        return call
    return _flagged(call, send_again=False, attempts=[*entry.attempts, presume(call, restore, decided_anew=False)])


def withheld(call: Call, now: float, sender: str, error: str, refusal: bytes) -> Call:
    """The guard has stopped a re-send. The earlier send may be what changed the world, so the doubt remains."""
    attempt = Send(now, sender, now, error, rejected=True, withheld=True)
    return _moved(call, State.IN_DOUBT, refusal, attempts=[*call.ledger.attempts, attempt])


def give_up(call: Call) -> Call:
    """The effect has been shown not to have happened, and is not to be sent again."""
    last = next(reversed(call.ledger.possible_attempts), None)
    if last is None or not last.rejected:
        return _moved(call, State.NOT_SENT, _stored(Denied(_UNWANTED)))
    return _moved(call, State.NOT_SENT if last.withheld else State.REJECTED, call.outcome, guard_failed=last.withheld)


# What a person says about a doubt.


def resolve(call: Call, decision: Decision, result: bytes | None) -> Call:
    """Applies `waypost resolve`. `result` goes with the action `happened`.

    An undo that certainly failed keeps its state, unless the action is `happened`.
    """
    decided = _with_decision(call, decision)
    if decision.action == "happened":
        return happened(decided, result)
    if call.state not in UNSETTLED:
        return decided
    if decision.action == "send_again":
        return _moved(_ruled_out(decided), State.IN_DOUBT, call.outcome, send_again=True)
    abandoned = Rejected(f"{call.name} (call {call.number}) was abandoned by {decision.by}")
    return _moved(decided, State.REJECTED, _stored(abandoned), send_again=False)


def confirm(call: Call, decision: Decision) -> Call:
    """A person confirms that the effect's run sent nothing in the time that a restore has lost."""
    is_presumed = any(attempt.presumed for attempt in call.ledger.possible_attempts)
    return _ruled_out(_with_decision(call, decision)) if is_presumed and call.state is State.IN_DOUBT else call


def _ruled_out(call: Call) -> Call:
    attempts = [attempt._replace(rejected=True) if attempt.presumed else attempt for attempt in call.ledger.attempts]
    return _flagged(call, attempts=attempts)


# Sagas and undos.


def saga_ended(call: Call, last_number: int) -> Call:
    """The effect's outermost saga has ended without an error, so a cancel no longer undoes it."""
    return _flagged(call, saga_ended=last_number)


def keep(call: Call) -> Call:
    """A saga would have undone the effect, but it has no undo."""
    return _flagged(call, kept=True)


def give_back(call: Call, last_number: int) -> Call:
    """The saga around a call that took a holder's result has failed, so the call no longer bars the holder's undo."""
    return _flagged(call, given_back=last_number) if call.is_borrowed else call


def let_stand(call: Call) -> Call:
    """A person has ended the effect's run, and wants no undo to be sent."""
    return _flagged(call, sagas=(), doomed=None)


def is_to_be_undone(call: Call, *, cancelling: bool) -> bool:
    """Whether a cancel or a rewind must undo this effect. They decide from the ledger alone, without a replay."""
    return bool(call.entry and (call.entry.doomed or (cancelling and call.is_saga_member)))


def relying_on(target: Call, takers: Sequence[tuple[str, Call]]) -> list[tuple[str, Call]]:
    """The calls that took the target's result and still rely on it, with their runs. Any of them bars its undo."""
    return [] if target.ledger.undo_although_taken else [(run, call) for run, call in takers if call.is_borrowed]


def draft_undo(target: Call, name: str, args: bytes | None) -> Call:
    """An undo that is not recorded yet. Like any effect, it goes through `declared` and `intend` next."""
    entry = Entry("", target.ledger.app, key_pending=True, undoes=target.number)
    return Call(0, Kind.UNDO, name, "", target.scope, target.number, None, State.APPROVED, 0, args=args, entry=entry)


def refuse_undo(undo: Call, why: str) -> Call:
    return _moved(undo, State.NOT_SENT, _stored(Rejected(why)))


def undoing(target: Call, undo: Call) -> Call:
    return _flagged(target, undo=undo.number)


def undo_anew(target: Call) -> Call:
    """A person wants a failed undo to be tried again, even if other calls have taken the effect's result."""
    return _flagged(target, undo=None, undo_although_taken=True)


def undone(target: Call) -> Call:
    """The effect's undo is done, which frees its `once_per` key."""
    return _moved(target, State.UNDONE, target.outcome)


# Going back.


def rewind(call: Call, branch: int, *, undo: bool, allow_new: bool) -> Call:
    """The run goes back to before an effect that stands."""
    doomed = branch if undo and call.ledger.has_undo else None
    excused = allow_new and not doomed
    sagas = () if excused else call.ledger.sagas
    changed = _flagged(call, adrift=True, doomed=doomed, bars_namesakes=False, sagas=sagas)
    changed.excused = excused
    return changed


def reopen(call: Call, before: int) -> Call:
    """Reopens the effect's saga, if the run is going back to before that ended.

    This applies to an effect that is adrift too. Otherwise a cancel would undo only a part of the saga.
    """
    entry = call.ledger
    past = {name: None for name in ("saga_ended", "given_back") if (getattr(entry, name) or 0) >= before}
    return _flagged(call, **past) if past else call


def wound_back(call: Call) -> Call:
    """The undo that a rewind asked for is done, or a person has let the effect stand."""
    return _flagged(call, doomed=None)


def retry(call: Call, *, is_work: bool) -> Call:
    """A failed run is retried from before this effect.

    `is_work` is False for an effect that only reported the error, such as an alert sent from its handler.
    """
    changed = _flagged(call, adrift=True, bars_namesakes=True) if is_work else call.copy()
    changed.excused = True
    return changed


def rejoin(call: Call, last_number: int, sagas: Sequence[str]) -> Call:
    """A replay has claimed an effect that was adrift. It now belongs to this point, and to the sagas open here."""
    here = {"rejoined": last_number, "seen_before": last_number + 1, "sagas": sagas, "saga_ended": None}
    return anchor(_flagged(call, **here))


def anchor(call: Call) -> Call:
    """A replay has reached the code that made this effect, so later replays must claim it again."""
    changed = _flagged(call, adrift=False, bars_namesakes=False)
    changed.excused = False
    return changed


# Forks, which send nothing.


def pretended(call: Call, state: State, outcome: bytes | None, source: str) -> Call:
    """Gives a fork's new effect or undo its outcome. It has no key, no attempt and no approval."""
    changed = _flagged(call, key="", key_pending=False, approval=None, problem=None, withdrawn=False, pretended=source)
    changed.state, changed.outcome, changed.once_key = state, outcome, None
    return changed


def held_back(call: Call) -> Call:
    """The record of what a fork would have sent. No replay claims it, so the fork can go on once there is a fake."""
    refusal = _stored(Rejected("a fork sends nothing"))
    return _flagged(pretended(call, State.NOT_SENT, refusal, "nowhere"), withdrawn=True)


def forked(call: Call) -> Call:
    """A fork's copy of a settled effect. It holds no key, refers to no other run, and holds back no new effect."""
    unbound = {"once_per": None, "taken_from": None, "started": (), "doomed": None, "rejoined": 0}
    changed = _flagged(call, adrift=False, bars_namesakes=False, pretended=call.ledger.pretended or "record", **unbound)
    changed.once_key, changed.excused = None, True
    return changed
