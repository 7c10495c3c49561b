"""Gives a run what it waits for: an approval, a refusal, a message, or the answer to a doubt."""

from collections.abc import Mapping
from typing import Any

from waypost._errors import Unstorable, UsageError, WrongState
from waypost._journal import ledger
from waypost._journal.explanation import Situation
from waypost._journal.records import (
    LAST_NUMBER,
    MAX_ID_CHARACTERS,
    Approval,
    Call,
    Decision,
    Run,
    check_id,
    check_topic,
)
from waypost._journal.report import clock
from waypost._journal.states import FINAL, Interrupt, Kind, Reason, State, Status
from waypost._operations.audit_log import Deed, acting, check_reason, is_by_hand, person
from waypost._policy.retries import whole_number
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.store import Store
from waypost._store.tables import calls, history, messages, runs
from waypost._values import blobs, codec, conversion, credentials, display, schemas
from waypost._values.blobs import Tree

NOT_GIVEN: Any = object()
"""The default of `happened`, for which None is a valid result."""


def approve(
    store: Store,
    run_id: str,
    call: int,
    args: Mapping[str, Any] | None,
    seen: int | None,
    by: str | None,
    reason: str | None,
) -> None:
    who, why = decider(run_id, by), check_reason(reason)
    _check_seen(seen)
    changes = {name: codec.supplied(value, name) for name, value in (args or {}).items()}
    deed = Deed("approve", run_id, who, call=call, corrected=list(changes) or None, reason=why)
    deed.commit_with(
        store, lambda tx: _approve(tx, store, run_id, call, Decision("approve", who, tx.now, why), changes, seen)
    )


def deny(store: Store, run_id: str, call: int, seen: int | None, by: str | None, reason: str | None) -> None:
    who, why = decider(run_id, by), check_reason(reason)
    _check_seen(seen)
    deed = Deed("deny", run_id, who, call=call, reason=why)
    deed.commit_with(store, lambda tx: _deny(tx, store, run_id, call, Decision("deny", who, tx.now, why), seen))


def send(store: Store, run_id: str, topic: str, value: Any, id: str | None, call: int | None) -> bool:
    check_id(run_id, child=True)
    check_topic(topic)
    if id is not None and not (isinstance(id, str) and 0 < len(id) <= MAX_ID_CHARACTERS):
        raise UsageError(f"The id of a message is a string of 1 to {MAX_ID_CHARACTERS} characters, not {id!r:.60}.")
    try:
        tree = blobs.unpack(codec.Codec().store(value, "the message")[0])
    except Unstorable:  # the value has classes that only the app can store
        tree = codec.supplied(value, "the message")
    deed = Deed("send", run_id, topic=topic, call=call) if is_by_hand() else None

    def work(tx: Transaction) -> bool:
        if (is_new := _send(tx, store, run_id, topic, tree, id, call)) and deed:
            deed.record(tx)
        return is_new

    return store.write(work)


def was_sent(store: Store, run_id: str, topic: str, id: str | None) -> bool:
    """Whether a top-level run has had the message with this id."""
    return id is not None and store.read(lambda tx: messages.was_sent(tx, run_id, topic, "", id))


def resolve(
    store: Store,
    run_id: str,
    call: int,
    *,
    happened: Any,
    send_again: bool,
    abandon: bool,
    seen: int | None,
    by: str | None,
    reason: str | None,
) -> None:
    chosen = {"happened": happened is not NOT_GIVEN, "send_again": send_again, "abandon": abandon}
    if sum(map(bool, chosen.values())) != 1:
        raise UsageError("Resolving takes exactly one of: happened (with the result), send again, abandon.")
    action, who = next(name for name, given in chosen.items() if given), decider(run_id, by)
    result = blobs.pack(codec.supplied(happened, "the result")) if action == "happened" else None
    _check_seen(seen)
    why, is_local = check_reason(reason), acting.get().token is None
    deed = Deed("resolve", run_id, who, answer=action, reason=why)

    def work(tx: Transaction) -> None:
        decision = Decision(action, who, tx.now, why)
        settled = resolve_in(tx, store, run_id, call, decision, result, seen, is_local=is_local)
        deed.record(tx, call=settled)

    store.write(work)


def decider(run_id: str, by: str | None) -> str:
    """Checks the id of the run that is being decided on, and returns the name of the person who decides."""
    check_id(run_id, child=True)
    return person(by)


def _check_seen(seen: int | None) -> None:
    if seen is not None:
        whole_number(seen, "seen=", least=0)


def _describe(call: Call | None) -> str:
    """Describes a call that is not awaiting approval, to complete the sentence "Call N of run R ..."."""
    if call is None:
        return "does not exist, or was set aside"
    if call.entry and call.entry.withdrawn:
        return f"is {call.name}, which the run no longer asks for"
    if call.entry and call.entry.decisions:
        last = call.entry.decisions[-1]
        return (
            f"is {call.name}, which is {call.state} after the decision of {last.by} ({last.action.replace('_', ' ')})"
        )
    has_expired = call.state is State.NOT_SENT and call.entry and call.entry.approval
    return f"is {call.name}, which is {call.state}{', as its request has expired' if has_expired else ''}"


def _pending(tx: Transaction, store: Store, run_id: str, number: int, seen: int | None) -> tuple[Run, Call, Approval]:
    """Finds a request that can still be answered, and wakes its run. Raises WrongState if there is none."""
    run, child = reports.find(tx, store, run_id)
    call = calls.get(tx, run.id, number)
    if call and child and not call.scope.startswith(child.inner_scope):
        raise WrongState(f"Call {number} is not in run {run_id}, but elsewhere in run {run.id}.")
    if call is None or call.state is not State.AWAITING_APPROVAL or call.ledger.approval is None:
        pending = [str(other.number) for other in calls.open_in(tx, run.id) if other.state is State.AWAITING_APPROVAL]
        raise WrongState(
            f"Call {number} of run {run.id} {_describe(call)} (awaiting approval: {', '.join(pending) or 'none'})."
        )
    if seen not in (None, len(decisions := call.ledger.decisions)):
        since = f"since {decisions[-1].by} answered it" if decisions else "only once"
        raise WrongState(
            f"Call {number} of run {run.id} has been asked {'anew ' * bool(decisions)}{since}. Look at it again; "
            f"an answer now goes with seen={len(decisions)}."
        )
    approval = call.ledger.approval
    if approval.expires_at is not None and approval.expires_at <= tx.now:
        raise WrongState(
            f"The request to approve call {number} of run {run.id} expired at {clock(approval.expires_at)}."
        )
    if run.interrupt is Interrupt.CANCEL:
        raise WrongState(f"Run {run.id} is being cancelled, so call {number} will not be sent.")
    runs.hold(tx, run.id, run.epoch)
    runs.nudge(tx, run)
    return run, call, approval


def _approve(
    tx: Transaction,
    store: Store,
    run_id: str,
    number: int,
    decision: Decision,
    changes: dict[str, Tree],
    seen: int | None,
) -> None:
    run, call, approval = _pending(tx, store, run_id, number, seen)
    requested = blobs.unpack(call.args or b"")
    for name, tree in changes.items():
        if name not in approval.schemas and name not in requested:
            names = ", ".join(approval.schemas | requested) or "none"
            raise UsageError(f"{call.name} has no argument {name!r} that can be corrected; it has: {names}.")
        if isinstance(requested.get(name), dict) and requested[name].get("$") == "secret":
            raise UsageError(f"{name} is a secret, which is never stored, so it cannot be corrected.")
        schema, shown = approval.schemas.get(name, {}), display.shown(requested.get(name), name)
        # A mask is a string, but may hide a value of another type. Such a correction is checked after unmasking.
        is_checkable = not (conversion.has_mask(shown) and schemas.mismatch(schema, shown))
        if is_checkable and (problem := schemas.mismatch(schema, display.plain(tree))):
            raise UsageError(f"The correction of {name} does not fit {call.name}: {problem}.")
        if lacking := _omitted_field(requested.get(name), display.plain(tree), name):
            raise UsageError(
                f"The correction lacks {lacking}, which would go back to its default; give the whole value."
            )
    changes = {name: codec.corrected(name, requested.get(name), tree) for name, tree in changes.items()}
    calls.update(tx, run.id, ledger.approve(call, decision, changes))


def _omitted_field(requested: Tree, given: Any, path: str) -> str | None:
    """The path of a field that a correction leaves out, if any.

    A correction with keys that are not field names is assumed to use aliases, and is not checked.
    """
    if isinstance(requested, dict) and requested.get("$") == credentials.WITHHELD:
        return _omitted_field(requested["v"], given, path)
    if isinstance(requested, list) and requested and isinstance(given, list):
        return next(
            filter(None, (_omitted_field(requested[0], item, f"{path}[{at}]") for at, item in enumerate(given))), None
        )
    if not (isinstance(requested, dict) and isinstance(given, dict) and requested.get("$", "object") == "object"):
        return None
    fields = requested["v"] if "$" in requested else requested
    if "$" in requested and given.keys() < fields.keys():
        return f"{path}.{next(name for name in fields if name not in given)}"
    return next(
        filter(None, (_omitted_field(fields.get(name), part, f"{path}.{name}") for name, part in given.items())), None
    )


def _deny(tx: Transaction, store: Store, run_id: str, number: int, decision: Decision, seen: int | None) -> None:
    run, call, _ = _pending(tx, store, run_id, number, seen)
    call.position = calls.last_used(tx, run.id)[1] + 1
    calls.update(tx, run.id, ledger.deny(call, decision))


def _send(
    tx: Transaction,
    store: Store,
    run_id: str,
    topic: str,
    value: Tree,
    sender_id: str | None,
    number: int | None,
) -> bool:
    run, child = reports.find(tx, store, run_id)
    scope = child.inner_scope if child else ""
    wait = None if number is None else calls.get(tx, run.id, number)
    if wait and wait.scope.startswith(scope):
        scope = wait.scope  # or another child's wait could take it
    if sender_id is not None and messages.was_sent(tx, run.id, topic, scope, sender_id):
        return False
    if run.status in FINAL or (child and child.state in (State.DONE, State.CANCELLED)):
        raise WrongState(f"Run {run_id} has ended, so nothing would read the message.")
    if number is None:
        problem = _refusal(tx, run.id, topic, scope, value)
    elif wait and wait.scope == scope and _awaits(tx, run.id, wait, topic) and not _is_over(wait, tx.now):
        problem = _mismatch(wait, value)
    else:
        raise WrongState(f"Call {number} of run {run.id} does not wait on {topic}; it may have had its answer.")
    if problem:
        raise UsageError(f"The message does not fit what run {run_id} expects on {topic}: {problem}.")
    runs.hold(tx, run.id, run.epoch)
    messages.add(tx, run.id, topic, scope, sender_id, blobs.pack(value))
    runs.nudge(tx, run)
    return True


def _awaits(tx: Transaction, run_id: str, call: Call, topic: str) -> bool:
    """Whether this `receive` would get a new message. If unread ones are queued, a later `receive` gets it instead."""
    is_receive = (call.kind, call.state, call.name) == (Kind.MESSAGE, State.WAITING, topic)
    return is_receive and not messages.first_unread(tx, run_id, topic, call.scope)


def _refusal(tx: Transaction, run_id: str, topic: str, scope: str, value: Tree) -> str | None:
    """Why a message is refused, if calls in `scope` await one and it fits none of their types."""
    if messages.first_unread(tx, run_id, topic, scope):
        return None
    problems: list[str | None] = []
    for limit in (1, LAST_NUMBER):  # thousands may wait, and the first nearly always fits
        receives = messages.receives(tx, run_id, topic, scope, limit)
        problems = [_mismatch(call, value) for call in receives if _awaits(tx, run_id, call, topic)]
        if not receives or not all(problems):
            return None
    return problems[0] if problems else None


def _is_over(receive: Call, now: float) -> bool:
    until = blobs.unpack(receive.args).get("until") if receive.args else None
    return until is not None and until <= now


def _mismatch(receive: Call, value: Tree) -> str | None:
    schema: dict[str, Any] = blobs.unpack(receive.args)["schema"] if receive.args else {}
    return schemas.mismatch(schema, display.plain(value))


def take_from_owner(tx: Transaction, situation: Situation) -> None:
    """Takes the run from its owner before its records are changed.

    The owner may only have been suspended. If it wakes, it fails the epoch check and can write nothing.
    """
    runs.hold(tx, situation.root_id, situation.run.epoch)
    if situation.run.owner:
        history.note_crash(tx, situation.run)
    runs.release(tx, situation.root_id)
    calls.doubt_sending(tx, situation.root_id)


def resolve_in(
    tx: Transaction,
    store: Store,
    run_id: str,
    number: int,
    decision: Decision,
    result: bytes | None,
    seen: int | None,
    *,
    is_local: bool = False,
) -> int:
    """Resolves a call inside a transaction, and returns the number of the call that it settled.

    `seen` is the number of decisions on the call that the person knows of. `is_local` means that they act through
    Python or a command, not with a token. They may then amend their own decision, and name an undo by the number of its
    effect.
    """
    run_id = reports.find(tx, store, run_id)[0].id
    situation = reports.load(tx, store, run_id)
    call = _resolvable(situation, number, decision.action, by_effect=is_local and seen is None)
    _check_no_unseen_decision(situation, call, seen, decision.by if is_local else None)
    failed = call is situation.failed_undo
    unblocks = call is situation.lacking_result or (
        situation.run.reason is Reason.UNDO_FAILED and call in situation.named
    )
    take_from_owner(tx, situation)
    if failed and decision.action == "send_again":
        calls.amend(tx, run_id, call.ledger.undoes or 0, ledger.undo_anew)
    call = ledger.resolve(call, decision, result)
    if call.position is None and call.state not in (State.IN_DOUBT, State.NOT_SENT):
        call.position = calls.last_used(tx, run_id)[1] + 1
    calls.update(tx, run_id, call)
    if unblocks:
        runs.set_status(tx, run_id, Status.QUEUED)
    requeue_with_waiters(tx, store, run_id)
    return call.number


def requeue_with_waiters(tx: Transaction, store: Store, run_id: str) -> None:
    """Queues a run whose doubts are all answered, and the runs that wait for its `once_per` keys."""
    for blocked in [run_id, *(waiter.id for waiter in runs.awaiting(tx, run_id))]:
        reports.requeue_if_answered(tx, store, blocked)


def _check_no_unseen_decision(situation: Situation, call: Call, seen: int | None, own_name: str | None) -> None:
    """Refuses an answer from someone who has not seen an earlier decision on the call.

    An effect that is to be sent again stays in doubt, and may be in doubt again after that send. So its state alone
    does not show whether the question is the one that the person saw.
    """
    decisions = call.ledger.decisions
    if own_name is None:
        has_unseen = any(decision.action != "approve" for decision in decisions)
    else:
        has_unseen = call.ledger.send_again and decisions[-1].by != own_name
    if seen == len(decisions) or (seen is None and not has_unseen):
        return
    subject = f"Call {call.number} of run {situation.root_id}"
    if not decisions:
        raise WrongState(f"{subject} has had no decision yet, and not {seen}.")
    last = decisions[-1]
    raise WrongState(
        f"{subject} has had a decision from {last.by} ({last.action.replace('_', ' ')}) at {clock(last.at)}. "
        f"Look at it again; an answer now goes with {'seen=' if own_name is None else '--seen '}{len(decisions)}."
    )


def _resolvable(situation: Situation, number: int, action: str, *, by_effect: bool) -> Call:
    run, doubts = situation.run, situation.in_state(State.IN_DOUBT)
    open_ones = doubts + ([situation.failed_undo] if situation.failed_undo else [])
    if action == "happened" and situation.lacking_result:
        open_ones.append(situation.lacking_result)
    call = next(
        (
            c
            for c in open_ones
            if c.number == number or (by_effect and c.kind is Kind.UNDO and c.ledger.undoes == number)
        ),
        None,
    )
    if call is None:
        other = next((call for call in situation.calls if call.number == number), None)
        found = f"is {other.name}, which is {situation.state_of(other)} and not in doubt" if other else "does not exist"
        if other and other.entry and other.entry.decisions:
            found += f", after the decision of {other.entry.decisions[-1].by}"
        numbers = ", ".join(str(doubt.number) for doubt in doubts) or "none"
        raise WrongState(f"Call {number} of run {run.id} {found} (calls in doubt: {numbers}).")
    if situation.live:
        raise WrongState(f"Run {run.id} is being driven and may settle call {number} itself; stop it or wait for it.")
    return call
