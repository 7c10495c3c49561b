"""Every sequence of events up to a bound keeps the promises of docs/guarantees.md, and a fault in a rule breaks one.

To allow one more disturbance in each sequence and see the counts of states, which takes about ten minutes:

    EXPLORE_DEEPER=1 pytest tests/journal/test_exploration.py -k keeps -s --timeout=0
"""

import inspect
import itertools
import os
from functools import cache

import pytest

from waypost._journal import ledger
from waypost._policy import doubt

from support import ledger_world as promise
from support.ledger_cases import DOUBTS, RULES, check_doubt, check_rule
from support.ledger_model import DISTURBANCES, RECEIVERS, RULE_NAMES, TRAITS, Setup
from support.ledger_search import explore
from support.ledger_world import Broken

DEEPER = int(os.environ.get("EXPLORE_DEEPER", "0"))
EVERYTHING = " ".join(DISTURBANCES)

# Wide ones, which between them have every pair of features.
WIDE = [
    Setup("think pay", "keys", f"{EVERYTHING} guard", 2),
    Setup("think pay", "lookup", f"{EVERYTHING} guard", 2),
    Setup("think pay", "neither", f"{EVERYTHING} guard", 2),
    Setup("pay pay", "both", "error crash freeze reject time cancel", 2),
    Setup("think [ book pay ] mail", "both", f"{EVERYTHING} approval guard deploy", 1),
    Setup("[ book pay fail ]", "neither", EVERYTHING, 1),
    Setup("[ book pay ]", "lookup", "error crash freeze reject rewind cancel pause", 2),
    Setup("pay", "lookup", f"{EVERYTHING} once approval guard", 1),
    Setup("think pay", "keys", f"{EVERYTHING} once", 1),
    Setup("pay", "neither", f"{EVERYTHING} once", 1),
    Setup("pay", "both", "once crash freeze cancel prune", 2),
]
# Narrow ones, some of which go deeper, and in which a planted fault is soon found.
TWICE = Setup("pay pay", "keys", "crash reject time prune", 2)
LOOKUP = Setup("pay", "lookup", "error crash freeze reject cancel guard", 3)
KEYS = Setup("pay", "keys", "error crash reject time guard", 2)
BLIND = Setup("pay", "neither", "crash guard", 3)
APPROVAL = Setup("pay", "neither", "approval deploy time cancel rewind", 2)
ONCE = Setup("think pay", "lookup", "once crash", 1)
ONCE_UNDONE = Setup("pay", "keys", "once rewind", 2)
ONCE_IN_SAGA = Setup("[ pay fail ]", "lookup", "once crash reject cancel", 1)
SAGA = Setup("[ book mail pay ] mail", "lookup", "crash reject cancel", 2)
UNDO = Setup("[ book pay fail ]", "keys", "crash freeze reject cancel", 2)
REWIND = Setup("think [ book pay ]", "keys", "rewind cancel", 2)
RETRY = Setup("think pay", "keys", "retry crash", 2)
RESTORE = Setup("think pay", "keys", "restore", 1)
RESTORE_BLIND = Setup("pay", "neither", "restore crash cancel", 2)
RESTORE_LOOKUP = Setup("pay", "lookup", "restore crash", 3)
RESTORE_APPROVAL = Setup("pay", "keys", "restore approval time guard", 2)
RESTORE_UNDO = Setup("[ book pay fail ]", "lookup", "restore", 1)
NARROW = [TWICE, LOOKUP, KEYS, BLIND, APPROVAL, ONCE, ONCE_UNDONE, ONCE_IN_SAGA, SAGA, UNDO, REWIND, RETRY]
NARROW += [RESTORE, RESTORE_BLIND, RESTORE_LOOKUP, RESTORE_APPROVAL, RESTORE_UNDO]


@cache
def explored(setup):
    """The number of states, and the rules that have changed a record or have given an answer."""
    reached = set()

    def watched(name, rule):
        def watcher(first, *args, **options):
            if (result := rule(first, *args, **options)) and result is not first:
                reached.add(name)
                setattr(ledger, name, rule)
            return result

        return watcher

    with pytest.MonkeyPatch.context() as patch:
        for name in RULE_NAMES:
            patch.setattr(ledger, name, watched(name, getattr(ledger, name)))
        return explore(setup, DEEPER), reached


@pytest.mark.parametrize("setup", WIDE + NARROW, ids=str)
def test_every_sequence_keeps_the_promises(setup):
    states, _ = explored(setup)
    print(f"{states} states in {setup}")
    assert states > 20


def test_every_event_is_reached():
    reached = set().union(*(explored(setup)[1] for setup in NARROW))
    # None of these leads to a send, so the model has no such thing.
    assert RULE_NAMES - reached == {"emitted", "redacted", "pretended", "held_back", "forked"}


def test_every_pair_of_features_is_tried():
    def together(setup, *features):
        costs = sum(feature in DISTURBANCES for feature in features)
        return {*features} <= {*setup.features, setup.receiver} and costs <= setup.bound

    features = TRAITS + DISTURBANCES
    pairs = [*itertools.combinations(features, 2), *itertools.product(RECEIVERS, features)]
    assert [pair for pair in pairs if not any(together(setup, *pair) for setup in WIDE + NARROW)] == []


# Planted faults. Each is a rule, a piece of its source, and what replaces that piece.

NOTHING = None
"""In place of both pieces: the rule returns its first argument as it is."""

BREAKING = [
    ("digest_of", "json.dumps(parts)", "json.dumps(parts[:-1])", TWICE, promise.FRESH_KEY),
    ("series_of", "call.digest)", "call.digest, __import__('time').time_ns())", RESTORE, promise.NOT_REPEATED),
    ("key_of", "series, count)", "series)", TWICE, promise.FRESH_KEY),
    ("key_of", "digest_of(store, run,", "digest_of(store,", TWICE, promise.FRESH_KEY),
    ("keyed", NOTHING, NOTHING, TWICE, promise.RECORDED),
    ("draft", "State.AWAITING_APPROVAL if approval else ", "", APPROVAL, promise.APPROVED),
    ("declared", "sagas or ()", "()", SAGA, promise.UNDONE),
    ("declared", "has_undo=has_undo", "has_undo=False", SAGA, promise.UNDONE),
    ("declared", "=idempotent_seconds", "=0", TWICE, promise.SETTLED),
    ("identified", NOTHING, NOTHING, ONCE, promise.ONCE_PER),
    ("intend", "if refusal:", "if False:", BLIND, promise.GUARDED),
    ("intend", "if expired:", "if False:", APPROVAL, promise.APPROVED),
    ("intend", "if lost:", "if False:", RESTORE_BLIND, promise.NOT_REPEATED),
    ("intend", "Send(now, sender)", "Send(now, sender, now)", LOOKUP, promise.NOT_REPEATED),
    ("presume", "untraceable=not same_key", "untraceable=False", RESTORE, promise.ACCOUNTED),
    ("presume", "restore.used_since", "restore.whole_until - 99", RESTORE_LOOKUP, promise.NOT_REPEATED),
    ("presume", "untraceable=not same_key", "untraceable=True", RESTORE_LOOKUP, promise.SETTLED),
    ("is_news", "Kind.STEP, ", "", RESTORE, promise.ACCOUNTED),
    ("awaited_by", "holder.state in UNSETTLED", "False", ONCE, promise.TRUE_RESULT),
    ("awaited_by", "its_undo.state in UNSETTLED", "False", ONCE_UNDONE, promise.TRUE_RESULT),
    ("answer_from_holder", "taken_from=[holder_run, holder.number], ", "", ONCE_IN_SAGA, promise.UNDONE),
    ("approve", "if changes else call.args", "if False else call.args", APPROVAL, promise.APPROVED),
    ("approve", "decision.at)", "decision.at + 999)", APPROVAL, promise.APPROVED),
    (
        "corrected",
        "changed.args = args",
        "changed.args = blobs.pack(call.ledger.approval.requested)",
        APPROVAL,
        promise.APPROVED,
    ),
    ("ask_again", "State.AWAITING_APPROVAL", "State.APPROVED", APPROVAL, promise.APPROVED),
    ("deny", "State.NOT_SENT", "State.APPROVED", APPROVAL, promise.APPROVED),
    ("expiry", "now < approval.expires_at", "True", APPROVAL, promise.APPROVED),
    (
        "expire",
        "State.NOT_SENT",
        "State.DONE if call.state is State.APPROVED else State.NOT_SENT",
        APPROVAL,
        promise.TRUE_RESULT,
    ),
    ("withdraw", "in UNSENT", "in (*UNSENT, State.IN_DOUBT)", LOOKUP, promise.REMEMBERED),
    ("sent", "result, problem)", "None, problem)", TWICE, promise.TRUE_RESULT),
    ("happened", "else State.DONE", "else State.REJECTED", TWICE, promise.REMEMBERED),
    ("raised", "failed_at=now", "ended_at=now", LOOKUP, promise.NOT_REPEATED),
    ("raised", "State.IN_DOUBT", "State.REJECTED", LOOKUP, promise.REMEMBERED),
    ("rejected", "changed.ledger.is_cleared", "True", KEYS, promise.REMEMBERED),
    ("orphaned", NOTHING, NOTHING, BLIND, promise.ONE_OWNER),
    ("ended", NOTHING, NOTHING, LOOKUP, promise.SETTLED),
    ("ended", "ended_at=now", "ended_at=now - 99", LOOKUP, promise.NOT_REPEATED),
    ("resend", "send_again=False", "send_again=call.ledger.send_again", BLIND, promise.NOT_REPEATED),
    ("resend", "State.SENDING", "State.IN_DOUBT", KEYS, promise.RECORDED),
    ("resend_lost", "entry.decisions[-1].at <= restore.marked_at", "False", RESTORE_BLIND, promise.NOT_REPEATED),
    ("resend_lost", "entry.has_lookup and", "False and", RESTORE_LOOKUP, promise.NOT_REPEATED),
    ("withheld", "State.IN_DOUBT", "State.NOT_SENT", KEYS, promise.REMEMBERED),
    ("give_up", "State.NOT_SENT if last.withheld else State.REJECTED", "State.DONE", LOOKUP, promise.TRUE_RESULT),
    ("resolve", 'decision.action == "happened"', "False", BLIND, promise.REMEMBERED),
    (
        "confirm",
        "_ruled_out(_with_decision(call, decision))",
        "_flagged(call, send_again=True, decisions=[decision])",
        RESTORE_APPROVAL,
        promise.APPROVED,
    ),
    ("saga_ended", NOTHING, NOTHING, SAGA, promise.UNDONE),
    ("is_to_be_undone", "cancelling and", "False and", SAGA, promise.UNDONE),
    ("is_to_be_undone", "call.entry.doomed or", "", REWIND, promise.UNDONE),
    ("relying_on", "if call.is_borrowed", "if False", ONCE_UNDONE, promise.TRUE_RESULT),
    ("draft_undo", "key_pending=True", "key_pending=False", UNDO, promise.RECORDED),
    ("refuse_undo", "State.NOT_SENT", "State.DONE", ONCE_UNDONE, promise.REMEMBERED),
    ("undoing", NOTHING, NOTHING, UNDO, promise.UNDONE),
    ("undone", NOTHING, NOTHING, REWIND, promise.TRUE_RESULT),
    ("rewind", "allow_new and not doomed", "not doomed", REWIND, promise.ACCOUNTED),
    ("rewind", "if undo and", "if False and", REWIND, promise.UNDONE),
    ("rewind", "() if excused else", "() if False else", REWIND, promise.UNDONE),
    ("reopen", NOTHING, NOTHING, REWIND, promise.UNDONE),
    ("reopen", "if past else", "if past and not entry.adrift else", REWIND, promise.UNDONE),
    ("retry", "bars_namesakes=True", "bars_namesakes=False", RETRY, promise.ACCOUNTED),
    ("rejoin", '"sagas": sagas, ', "", REWIND, promise.UNDONE),
    ("decide", "if entry.is_cleared:", "if entry.is_cleared or len(attempts) == 1:", BLIND, promise.REMEMBERED),
    ("decide", "wanted and not attempts", "not attempts", RESTORE_BLIND, promise.STOPPED),
    ("decide", "attempt.untraceable for", "False for", RESTORE, promise.ACCOUNTED),
    ("decide", "if not wanted and", "if False and", LOOKUP, promise.STOPPED),
    ("decide", "if absent_at < clear_at else", "if False else", LOOKUP, promise.REMEMBERED),
    ("decide", "resends >= MAX_RESENDS", "resends >= 1", KEYS, promise.SETTLED),
    ("decide", " - min(arrives_within_seconds, window / 4)", "", KEYS, promise.NOT_REPEATED),
    ("decide", "now < remembered_until", "window", KEYS, promise.NOT_REPEATED),
    ("decide", "now < remembered_until", "False", KEYS, promise.SETTLED),
    ("decide", "if absent_at < clear_at:", "if False:", LOOKUP, promise.NOT_REPEATED),
    ("decide", "Action.REJECT if last.rejected else Action.SEND", "Action.SEND", LOOKUP, promise.SETTLED),
    (
        "decide",
        "if absent_at is not None:\n        return",
        "if absent_at is not None:\n        return Action.SEND or",
        LOOKUP,
        promise.NOT_REPEATED,
    ),
    ("decide", 'Stuck("its check', 'Action.REJECT or ("', KEYS, promise.REMEMBERED),
    ("decide", 'Stuck("the re-send', 'Action.REJECT or ("', KEYS, promise.REMEMBERED),
    ("decide", 'Stuck("the receiver', 'Action.SEND or ("', KEYS, promise.NOT_REPEATED),
    ("decide", 'Stuck("it was not', 'Action.SEND or ("', BLIND, promise.NOT_REPEATED),
]

# These make a run stop where it need not, tell less than it should, or need what the model lacks.
HARMLESS = [
    ("emitted", "started=started, ", ""),
    ("retyped", NOTHING, NOTHING),
    ("redacted", NOTHING, NOTHING),
    ("pretended", NOTHING, NOTHING),
    ("held_back", "withdrawn=True", "withdrawn=False"),
    ("forked", NOTHING, NOTHING),
    ("keep", NOTHING, NOTHING),
    ("give_back", NOTHING, NOTHING),
    ("let_stand", NOTHING, NOTHING),
    ("undo_anew", NOTHING, NOTHING),
    ("wound_back", NOTHING, NOTHING),
    ("anchor", NOTHING, NOTHING),
    ("decide", "resends >= MAX_RESENDS", "False"),
    ("decide", "now >= due or not resends", "True"),
    ("decide", "min(idempotent_seconds, entry.idempotent_seconds)", "idempotent_seconds"),
]


def plant(monkeypatch, rule, old, new):
    module = doubt if rule == "decide" else ledger
    if old is NOTHING:
        return monkeypatch.setattr(module, rule, lambda first, *_, **__: first)
    source, made = inspect.getsource(getattr(module, rule)), {}
    assert source.count(old) == 1, f"{rule} has changed, so this fault has to be written anew"
    exec(source.replace(old, new), vars(module), made)
    return monkeypatch.setattr(module, rule, made[rule])


@pytest.mark.parametrize(
    ("rule", "old", "new", "setup", "broken"), BREAKING, ids=[f"{rule}: {old}" for rule, old, *_ in BREAKING]
)
def test_a_planted_fault_breaks_a_promise(monkeypatch, rule, old, new, setup, broken):
    assert setup in NARROW  # where the rule as it is breaks none
    plant(monkeypatch, rule, old, new)
    with pytest.raises(Broken) as caught:
        explore(setup)
    assert caught.value.promise == broken


@pytest.mark.parametrize(("rule", "old", "new"), HARMLESS)
def test_another_planted_fault_fails_the_table(monkeypatch, rule, old, new):
    check, cases = (check_doubt, DOUBTS) if rule == "decide" else (check_rule, RULES)
    plant(monkeypatch, rule, old, new)
    with pytest.raises(AssertionError):
        for case in cases.values():
            check(*case)


def test_every_rule_has_a_planted_fault():
    assert {rule for rule, *_ in BREAKING + HARMLESS} == {*RULE_NAMES, "decide"}
