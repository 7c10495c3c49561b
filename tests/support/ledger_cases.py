"""Tables of what the ledger's rules do, for their own tests and for those that plant faults in them."""

import copy

from hypothesis import strategies as st

from waypost._journal import ledger
from waypost._journal.records import Approval, Call, Decision, Entry, Restore, Send
from waypost._journal.states import Kind, State
from waypost._policy import doubt
from waypost._policy.doubt import Action, RetryAt, Stuck
from waypost._values import blobs
from waypost._values.codec import Codec

ASKING, APPROVED, SENDING, IN_DOUBT = State.AWAITING_APPROVAL, State.APPROVED, State.SENDING, State.IN_DOUBT
DONE, REJECTED, NOT_SENT, UNDONE = State.DONE, State.REJECTED, State.NOT_SENT, State.UNDONE

OPEN, ENDED = Send(10, "one"), Send(10, "one", 12)
DECLINED = Send(20, "two", 21, "no", rejected=True)
WITHHELD = Send(20, "two", 20, "no", rejected=True, withheld=True)
RESTORE = Restore("backup", 30, 31, used_since=40)
PRESUMED = Send(30, "", 40, presumed=True)
UNTRACEABLE, RULED_OUT = PRESUMED._replace(untraceable=True), PRESUMED._replace(rejected=True)
APPROVAL = Approval({}, 60, 70)
FIVE, SEVEN = blobs.pack({"cents": 5}), blobs.pack({"cents": 7})
CORRECTED = APPROVAL._replace(requested={"cents": 5})

ATTEMPTS = st.builds(
    lambda sent_at, takes, rejected, presumed, lost: Send(
        sent_at, "one", takes and sent_at + takes, rejected=rejected, presumed=presumed, untraceable=presumed and lost
    ),
    st.integers(1, 100),
    st.none() | st.integers(1, 20),
    *[st.booleans()] * 3,
)


def effect(state, *attempts, kind=Kind.EFFECT, number=3, **fields):
    """`fields` are those of the call and of its entry."""
    call = Call(
        number, kind, "pay", "digest", "", 0, None, state, 0.0, args=FIVE, entry=Entry("key", attempts=attempts)
    )
    return changed(call, fields)


def changed(call, fields):
    call = call.copy()
    for name in fields.keys() & set(Call.__slots__):
        setattr(call, name, fields[name])
    flags = {name: value for name, value in fields.items() if name not in Call.__slots__}
    call.entry = call.entry._replace(**flags)
    return call


def other(kind, state=DONE, outcome=None):
    return Call(1, kind, "think", "", "", 0, None, state, 0.0, outcome=outcome)


def said(action, at=50):
    return Decision(action, "ann", at)


class Error:
    """Is equal to a stored error with these words."""

    def __init__(self, words):
        self.words = words

    def __eq__(self, stored):
        return stored is not None and self.words in str(Codec().load_error(stored))


def event(rule, call, *args, **options):
    """The case of a rule that is given `call`. Calling it says which fields change; no other may."""
    return lambda **fields: (rule, (call, *args), options, changed(call, fields))


def answer(expected, rule, *args, **options):
    return rule, args, options, expected


def plain(value):
    """The store does not tell a tuple from a list."""
    if isinstance(value, Call):
        return {name: plain(getattr(value, name)) for name in Call.__slots__}
    if isinstance(value, Entry):
        return {name: list(part) if type(part) is tuple else part for name, part in value._asdict().items()}
    return value


def check_rule(rule, args, options, expected):
    before = copy.deepcopy(args)
    assert plain(getattr(ledger, rule)(*args, **options)) == plain(expected)
    assert args == before


NOW, FIRST = {"now": 50, "sender": "two"}, Send(50, "two")
LATE = NOW | {"now": 70}
HELD = {"once_key": "order"}
BORROWER = effect(DONE, taken_from=["a", 1], sagas=["1.0"])
TAKERS = [("b", BORROWER), ("c", changed(BORROWER, {"given_back": 4}))]
PENDING = effect(APPROVED, key_pending=True)
UNDO_IN_DOUBT = effect(IN_DOUBT, OPEN, kind=Kind.UNDO)
ORDERED = effect(IN_DOUBT, ENDED, send_again=True, decisions=[said("send_again", 20)])
IN_SAGA = effect(DONE, has_undo=True, sagas=["1.0"])
ADRIFT = effect(DONE, excused=True, adrift=True, bars_namesakes=True, saga_ended=2)

RULES = {
    "a pending key may change": event("keyed", PENDING, "new")(key="new"),
    "an attempt fixes the key": event("keyed", effect(SENDING, OPEN, key_pending=True), "new")(
        key="new", key_pending=False
    ),
    "a draft that needs no approval": event("draft", effect(DONE), "app", None, handling=[2], seen_before=3)(
        state=APPROVED, entry=Entry("", "app", "digest", True, handling=[2], seen_before=3)
    ),
    "a draft that needs one": event("draft", effect(DONE), "app", APPROVAL, handling=[], seen_before=0)(
        state=ASKING, entry=Entry("", "app", "digest", True, approval=APPROVAL)
    ),
    "declarations": event("declared", PENDING, idempotent_seconds=9, has_lookup=True, has_undo=True, sagas=["1.0"])(
        idempotent_seconds=9, has_lookup=True, has_undo=True, sagas=["1.0"]
    ),
    "a once_per key": event("identified", PENDING, "order", "A")(once_key="order", once_per="A"),
    "an intent": event("intend", effect(APPROVED, **HELD), **NOW)(state=SENDING, attempts=[FIRST]),
    "a request starts its clock and holds no key": event("intend", effect(ASKING, approval=APPROVAL, **HELD), **NOW)(
        approval=APPROVAL._replace(expires_at=110), once_key=None
    ),
    "a guard's refusal": event("intend", effect(APPROVED, **HELD), **NOW, refusal=b"no")(
        state=NOT_SENT, outcome=b"no", guard_failed=True, once_key=None
    ),
    "an expired approval": event("intend", effect(APPROVED, approval=APPROVAL), **LATE, refusal=b"no")(
        state=NOT_SENT, outcome=Error("approval of pay (call 3) has expired")
    ),
    "a lost attempt comes before a guard": event("intend", PENDING, **NOW, refusal=b"no", lost=PRESUMED)(
        state=IN_DOUBT, attempts=[PRESUMED]
    ),
    "and before an expiry": event("intend", effect(APPROVED, approval=APPROVAL), **LATE, lost=PRESUMED)(
        state=IN_DOUBT, attempts=[UNTRACEABLE]
    ),
    "the same decisions, the same key": answer(PRESUMED, "presume", PENDING, RESTORE, decided_anew=False),
    "new decisions, another key": answer(UNTRACEABLE, "presume", PENDING, RESTORE, decided_anew=True),
    "unless it has once_per": answer(PRESUMED, "presume", changed(PENDING, HELD), RESTORE, decided_anew=True),
    "or its key is on record": answer(PRESUMED, "presume", effect(IN_DOUBT), RESTORE, decided_anew=True),
    "a store with other keys": answer(
        UNTRACEABLE, "presume", changed(PENDING, HELD), RESTORE._replace(same_keys=False), decided_anew=False
    ),
    **{f"a {kind} is news": answer(True, "is_news", other(kind), 31) for kind in (Kind.STEP, Kind.VALUE, Kind.RACE)},
    "a timer is no news": answer(False, "is_news", other(Kind.TIMER), 31),
    "a message with a value is": answer(True, "is_news", other(Kind.MESSAGE, DONE, blobs.pack(1)), 31),
    "one without is not": answer(False, "is_news", other(Kind.MESSAGE, DONE, blobs.pack(None)), 31),
    "nor is a wait for one": answer(False, "is_news", other(Kind.MESSAGE, State.WAITING), 31),
    "a rejection is news": answer(True, "is_news", effect(REJECTED), 31),
    "so is a person's result": answer(True, "is_news", effect(DONE, decisions=[said("happened")]), 31),
    "unless the store had it": answer(False, "is_news", effect(DONE, decisions=[said("happened", 20)]), 31),
    "a settled holder is not awaited": answer(None, "awaited_by", effect(DONE), None, same_arguments=True),
    "one in doubt is": answer(effect(IN_DOUBT), "awaited_by", effect(IN_DOUBT), None, same_arguments=True),
    "a conflict does not wait": answer(None, "awaited_by", effect(IN_DOUBT), None, same_arguments=False),
    "an undo may free the key": answer(UNDO_IN_DOUBT, "awaited_by", effect(DONE), UNDO_IN_DOUBT, same_arguments=False),
    "a damaged holder": answer(effect(State.DAMAGED), "awaited_by", effect(State.DAMAGED), None, same_arguments=False),
    "a taken result": event(
        "answer_from_holder", effect(ASKING, key_pending=True, **HELD), "a", effect(DONE, key="its", outcome=b"1"), None
    )(state=DONE, outcome=b"1", key="its", key_pending=False, taken_from=["a", 3], once_key=None),
    "a conflict": event("answer_from_holder", effect(APPROVED, **HELD), "a", effect(DONE), b"no")(
        state=NOT_SENT, outcome=b"no", once_key=None
    ),
    "an emit": event("emitted", PENDING, "new", ["b"], ["1.0"])(
        state=DONE, outcome=blobs.pack(["b"]), key="new", key_pending=False, started=["b"], sagas=["1.0"]
    ),
    "an approval": event("approve", effect(ASKING, approval=APPROVAL), said("approve"), {})(
        state=APPROVED, approval=APPROVAL._replace(expires_at=110), decisions=[said("approve")]
    ),
    "with a correction": event("approve", effect(ASKING, approval=APPROVAL), said("approve", 10), {"cents": 7})(
        state=APPROVED, approval=CORRECTED, args=SEVEN, decisions=[said("approve", 10)]
    ),
    "a correction's types": event("corrected", PENDING, SEVEN, "seven")(
        args=SEVEN, entry=PENDING.entry._replace(digest="seven")
    ),
    "new types are shown": event("retyped", effect(ASKING, approval=APPROVAL), {"cents": {}}, "new")(
        approval=APPROVAL._replace(schemas={"cents": {}}, shapes="new")
    ),
    "but not after a correction": event("retyped", effect(APPROVED, approval=CORRECTED), {}, "new")(),
    "asking again": event("ask_again", effect(APPROVED, approval=CORRECTED, args=SEVEN), "why", "new", {"fee": "1"})(
        state=ASKING, args=FIVE, approval=APPROVAL._replace(note="why", defaults="new", left_out={"fee": "1"})
    ),
    "a denial": event("deny", effect(ASKING), said("deny"))(
        state=NOT_SENT, outcome=Error("pay was denied by ann."), decisions=[said("deny")]
    ),
    "no expiry before its time": answer(None, "expiry", effect(APPROVED, approval=APPROVAL), 69.9),
    "a request expires": event("expire", effect(ASKING, approval=APPROVAL), 70)(
        state=NOT_SENT, outcome=Error("request to approve pay")
    ),
    "what was sent does not": event("expire", effect(SENDING, OPEN, approval=APPROVAL), 70)(),
    "a withdrawal": event("withdraw", effect(APPROVED))(state=NOT_SENT, outcome=Error("no longer"), withdrawn=True),
    "what was sent cannot be withdrawn": event("withdraw", effect(IN_DOUBT, OPEN))(),
    "a body returns": event("sent", effect(SENDING, OPEN), 12, b"1")(state=DONE, outcome=b"1", attempts=[ENDED]),
    "with no result": event("happened", ORDERED, None, "why")(state=DONE, problem="why", send_again=False),
    "nobody reads an undo's result": event("happened", UNDO_IN_DOUBT, None, "why")(state=DONE),
    "a result does not bring back what is undone": event("happened", effect(UNDONE), b"1")(outcome=b"1"),
    "an error ends no attempt": event("raised", effect(SENDING, OPEN, **HELD), 11, "no", "OSError", "here")(
        state=IN_DOUBT, attempts=[OPEN._replace(failed_at=11, error="no", error_class="OSError", raised_at="here")]
    ),
    "a rejection": event("rejected", effect(SENDING, Send(20, "two"), **HELD), 21, "no", b"no", rolled_back=True)(
        state=REJECTED, outcome=b"no", attempts=[DECLINED], rolled_back=True, once_key=None
    ),
    "a rejected re-send": event("rejected", effect(SENDING, OPEN, Send(20, "two"), **HELD), 21, "no", b"no")(
        state=IN_DOUBT, outcome=b"no", attempts=[OPEN, DECLINED]
    ),
    "a redaction": event("redacted", effect(DONE, approval=CORRECTED), SEVEN, {})(
        args=SEVEN, approval=APPROVAL._replace(requested={})
    ),
    "a fork's outcome": event("pretended", effect(ASKING, approval=APPROVAL, once_key="k"), DONE, SEVEN, "fake")(
        state=DONE, outcome=SEVEN, key="", approval=None, once_key=None, pretended="fake"
    ),
    "what a fork would have sent": event("held_back", effect(APPROVED))(
        state=NOT_SENT, outcome=Error("a fork sends nothing"), key="", withdrawn=True, pretended="nowhere"
    ),
    "a fork's copy": event("forked", effect(DONE, once_key="k", once_per="A", adrift=True, started=["b"]))(
        once_key=None, once_per=None, adrift=False, started=(), excused=True, pretended="record"
    ),
    "an orphan": event("orphaned", effect(SENDING, OPEN))(state=IN_DOUBT),
    "a settled effect is none": event("orphaned", effect(DONE, ENDED))(),
    "one attempt ends": event("ended", effect(IN_DOUBT, OPEN, OPEN), 0, 12)(attempts=[ENDED, OPEN]),
    "a re-send uses up an order": event("resend", ORDERED, 50, "two", has_lookup=True)(
        state=SENDING, attempts=[ENDED, FIRST._replace(ordered=True)], send_again=False, has_lookup=True
    ),
    "an order from before a restore": event("resend_lost", ORDERED, RESTORE)(
        send_again=False, attempts=[ENDED, PRESUMED]
    ),
    "an order from after it": event("resend_lost", changed(ORDERED, {"decisions": [said("send_again")]}), RESTORE)(),
    "a lookup's doubt from before it": event("resend_lost", effect(IN_DOUBT, ENDED, has_lookup=True), RESTORE)(
        attempts=[ENDED, PRESUMED]
    ),
    "is presumed only once": event("resend_lost", effect(IN_DOUBT, ENDED, PRESUMED, has_lookup=True), RESTORE)(),
    "a withheld re-send": event("withheld", effect(IN_DOUBT, OPEN), 20, "two", "no", b"no")(
        outcome=b"no", attempts=[OPEN, WITHHELD]
    ),
    "giving up the unwanted": event("give_up", effect(IN_DOUBT, ENDED, **HELD))(
        state=NOT_SENT, outcome=Error("no longer"), once_key=None
    ),
    "giving up the rejected": event("give_up", effect(IN_DOUBT, ENDED, DECLINED, outcome=b"no"))(state=REJECTED),
    "giving up the withheld": event("give_up", effect(IN_DOUBT, ENDED, WITHHELD, outcome=b"no"))(
        state=NOT_SENT, guard_failed=True
    ),
    "it happened": event("resolve", effect(IN_DOUBT, OPEN), said("happened"), b"1")(
        state=DONE, outcome=b"1", decisions=[said("happened")]
    ),
    "send it again": event("resolve", effect(IN_DOUBT, OPEN, PRESUMED), said("send_again"), None)(
        send_again=True, attempts=[OPEN, RULED_OUT], decisions=[said("send_again")]
    ),
    "abandon it": event("resolve", changed(ORDERED, HELD | {"decisions": []}), said("abandon"), None)(
        state=REJECTED, outcome=Error("abandoned by ann"), send_again=False, once_key=None, decisions=[said("abandon")]
    ),
    "a failed undo stays so": event("resolve", effect(NOT_SENT, kind=Kind.UNDO), said("abandon"), None)(
        decisions=[said("abandon")]
    ),
    "a confirmation": event("confirm", effect(IN_DOUBT, OPEN, PRESUMED), said("confirm"))(
        attempts=[OPEN, RULED_OUT], decisions=[said("confirm")]
    ),
    "says nothing of a real attempt": event("confirm", effect(IN_DOUBT, OPEN), said("confirm"))(),
    "a saga ends": event("saga_ended", IN_SAGA, 4)(saga_ended=4),
    "with no undo it is kept": event("keep", effect(DONE))(kept=True),
    "a result is given back": event("give_back", BORROWER, 4)(given_back=4),
    "only one that was taken": event("give_back", IN_SAGA, 4)(),
    "letting it stand": event("let_stand", changed(IN_SAGA, {"doomed": 2}))(sagas=(), doomed=None),
    "a cancel undoes an open saga": answer(True, "is_to_be_undone", IN_SAGA, cancelling=True),
    "and what it took": answer(True, "is_to_be_undone", BORROWER, cancelling=True),
    "not an ended one": answer(False, "is_to_be_undone", changed(IN_SAGA, {"saga_ended": 4}), cancelling=True),
    "a rewind undoes the doomed": answer(True, "is_to_be_undone", effect(DONE, doomed=2), cancelling=False),
    "and no other": answer(False, "is_to_be_undone", IN_SAGA, cancelling=False),
    "takers hold up an undo": answer(TAKERS[:1], "relying_on", IN_SAGA, TAKERS),
    "until a person overrules them": answer([], "relying_on", effect(DONE, undo_although_taken=True), TAKERS),
    "an undo's draft": event("draft_undo", effect(DONE, app="app", **HELD), "refund", SEVEN)(
        number=0,
        kind=Kind.UNDO,
        name="refund",
        digest="",
        after=3,
        state=APPROVED,
        args=SEVEN,
        once_key=None,
        entry=Entry("", "app", key_pending=True, undoes=3),
    ),
    "a refused undo": event("refuse_undo", PENDING, "why")(state=NOT_SENT, outcome=Error("why")),
    "a target points to its undo": event("undoing", IN_SAGA, effect(SENDING, number=5))(undo=5),
    "an undo anew": event("undo_anew", effect(DONE, undo=5))(undo=None, undo_although_taken=True),
    "an undo frees the key": event("undone", effect(DONE, outcome=b"1", **HELD))(state=UNDONE, once_key=None),
    "a plain rewind replaces other options": event(
        "rewind", changed(ADRIFT, {"doomed": 2}), 3, undo=False, allow_new=False
    )(excused=False, bars_namesakes=False, doomed=None),
    "a rewind with undo": event("rewind", IN_SAGA, 2, undo=True, allow_new=True)(adrift=True, doomed=2),
    "one that allows new effects": event("rewind", effect(DONE, sagas=["1.0"]), 2, undo=True, allow_new=True)(
        adrift=True, excused=True, sagas=()
    ),
    "a rewind into a saga": event("reopen", effect(DONE, saga_ended=4, given_back=4), 4)(
        saga_ended=None, given_back=None
    ),
    "opens it for what is adrift": event("reopen", ADRIFT, 2)(saga_ended=None),
    "a rewind to after a saga": event("reopen", effect(DONE, saga_ended=4), 5)(),
    "wound back": event("wound_back", effect(DONE, doomed=2))(doomed=None),
    "a retry from before work": event("retry", IN_SAGA, is_work=True)(excused=True, adrift=True, bars_namesakes=True),
    "and from before an alert": event("retry", IN_SAGA, is_work=False)(excused=True),
    "a claim": event("rejoin", ADRIFT, 6, ["5.0"])(
        excused=False, adrift=False, bars_namesakes=False, rejoined=6, seen_before=7, sagas=["5.0"], saga_ended=None
    ),
    "an anchor": event("anchor", ADRIFT)(excused=False, adrift=False, bars_namesakes=False),
}


def case(expected, *attempts, recorded=None, keys=0, absent_at=None, now=50, wanted=True):
    """`keys` is how long the receiver remembers one, and `recorded` what the code said of that at the first send."""
    entry = Entry("key", idempotent_seconds=keys if recorded is None else recorded, attempts=attempts)
    return entry, {"absent_at": absent_at, "now": now, "idempotent_seconds": keys, "wanted": wanted}, expected


def check_doubt(entry, situation, expected):
    """An `expected` text is part of why it is stuck."""
    move = doubt.decide(entry, **situation, arrives_within_seconds=10)
    assert (isinstance(move, Stuck) and expected in move.why) if isinstance(expected, str) else move == expected


SEND, REJECT = Action.SEND, Action.REJECT
DOUBTS = {
    "neither key nor lookup": case("not sent as idempotent", ENDED),
    "a remembered key": case(SEND, OPEN, keys=100),
    "the last moment at which a re-send arrives in time": case(SEND, OPEN, keys=100, now=99.9),
    "a forgotten key": case("forgotten", OPEN, keys=100, now=100),
    "a short memory loses only its last quarter": case(SEND, OPEN, keys=20, now=24.9),
    "memory counts from the first send": case("forgotten", OPEN, Send(90, "two"), keys=100, now=105),
    "today's code cannot vouch for the first send": case("not sent as", OPEN, keys=100, recorded=0),
    "nor the first send's for today": case("not sent as", OPEN, recorded=100),
    "re-sends back off": case(RetryAt(50.1), OPEN, Send(49, "one", failed_at=50), keys=100),
    "and then go on": case(SEND, OPEN, Send(49, "one", failed_at=49.5), keys=100),
    "five in a row are enough": case("5 re-sends", *[OPEN] * 6, keys=100),
    "an order starts the count anew": case(SEND, *[OPEN] * 5, OPEN._replace(ordered=True), keys=100),
    "absent for long enough": case(SEND, ENDED, absent_at=22),
    "absent too early": case(RetryAt(22), ENDED, absent_at=21.9),
    "absent while its sender may be running": case("has not ended", OPEN, ENDED, absent_at=50),
    "a rejected re-send": case("re-send was rejected", OPEN, DECLINED, keys=100),
    "a withheld re-send": case("guard fails", OPEN, WITHHELD, keys=100),
    "rejected, and the first is absent": case(REJECT, ENDED, DECLINED, keys=100, absent_at=22),
    "unwanted and absent": case(REJECT, ENDED, keys=100, absent_at=22, wanted=False),
    "unwanted and absent too early": case(RetryAt(22), ENDED, keys=100, absent_at=21, wanted=False),
    "unwanted, and only a key can tell": case(SEND, ENDED, keys=100, wanted=False),
    "presumed under the same key": case(SEND, PRESUMED, keys=100),
    "presumed under another": case("another key", UNTRACEABLE, keys=100, absent_at=50),
    "ruled out": case(SEND, RULED_OUT),
    "ruled out and unwanted": case(REJECT, RULED_OUT, wanted=False),
    "ruled out and rejected since": case(REJECT, RULED_OUT, DECLINED),
}
