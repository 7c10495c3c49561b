"""The events in an effect's life, with no engine and no store."""

import ast
import copy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import waypost
from waypost._journal import ledger
from waypost._journal.records import Approval, Call, Entry, Send
from waypost._journal.states import MOVES, STANDING, UNSENT, Kind

from support.ledger_cases import APPROVAL, APPROVED, ASKING, DONE, RULES, SENDING, check_rule, effect, plain
from support.ledger_model import RULE_NAMES, stored


@pytest.mark.parametrize("case", RULES)
def test_an_event_changes_what_it_should_and_nothing_else(case):
    check_rule(*RULES[case])


def test_every_rule_has_a_case():
    assert RULE_NAMES - {rule for rule, *_ in RULES.values()} == {"digest_of", "series_of", "key_of"}


def test_an_illegal_move_is_refused():
    with pytest.raises(RuntimeError, match="cannot go from done to sending"):
        ledger.resend(effect(DONE), 1, "one", has_lookup=False)


def test_keys_are_the_same_in_every_release():
    series = ledger.series_of(effect(APPROVED, app="app"), "pay")
    assert ledger.key_of("store", "0 r", series, 1) == "337ab2ba8439688a8b3e1e1c602fd91d"


PARTS = st.tuples(*[st.text('a" ,1', max_size=2)] * 3, st.integers(1, 11))


@given(st.sets(PARTS))
def test_keys_differ_if_any_part_does(parts):
    assert len({ledger.key_of(*one) for one in parts}) == len(parts)


def test_a_series_is_of_one_kind_app_name_and_arguments():
    variants = [{}, {"kind": Kind.EMIT}, {"app": "other"}, {"digest": "other"}]
    found = {ledger.series_of(effect(APPROVED, **fields), name) for fields in variants for name in ("pay", "mail")}
    assert len(found) == 8
    assert ledger.series_of(effect(DONE, number=9, scope="2/", name="renamed"), "pay") in found


# Lives made of the table's events, in any order in which their states allow them.

EVENTS = [case[:3] for case in RULES.values() if getattr(ledger, case[0]).__annotations__["return"] is Call]
STARTS = [effect(APPROVED, key_pending=True), effect(ASKING, approval=APPROVAL), effect(SENDING, Send(1.5, "é"))]
CHOICES = st.tuples(st.sampled_from(STARTS), st.lists(st.integers(0, 1000), min_size=8, max_size=16))


def life(call, choices):
    """Each event as its rule, the record before, a copy of that from before, and the record after."""
    for choice in choices:
        if not (fitting := [event for event in EVENTS if fits(call, *event[:2])]):
            return
        rule, (_, *args), options = fitting[choice % len(fitting)]
        as_it_was, after = copy.deepcopy(call), getattr(ledger, rule)(call, *args, **options)
        yield rule, call, as_it_was, after
        call = after


def fits(call, rule, args):
    model = args[0]
    has_parts = (call.entry.approval or not model.entry.approval) and (call.entry.attempts or not model.entry.attempts)
    begins_a_life = rule in ("draft", "draft_undo", "identified", "pretended", "held_back", "forked")
    return model.state is call.state and not begins_a_life and has_parts


@settings(max_examples=100)
@given(CHOICES)
def test_no_event_changes_its_arguments(choices):
    assert all(before == as_it_was for _, before, as_it_was, _ in life(*choices))


@settings(max_examples=100)
@given(CHOICES)
def test_every_record_survives_the_store(choices):
    for *_, after in life(*choices):
        assert plain(stored(after)) == plain(after)


def test_the_records_of_the_table_survive_the_store():
    for rule, args, options in EVENTS:
        made = getattr(ledger, rule)(*args, **options)
        assert plain(stored(made)) == plain(made)


@settings(max_examples=100)
@given(CHOICES)
def test_moves_are_legal_attempts_are_kept_and_only_what_stands_holds_a_key(choices):
    start, picks = choices
    for rule, before, _, after in life(ledger.identified(start, "order", "A"), picks):
        is_taken = rule == "answer_from_holder"  # which needs no approval
        assert before.state is after.state or (APPROVED if is_taken else before.state, after.state) in MOVES
        assert [a[:2] for a in after.ledger.attempts][: len(before.ledger.attempts)] == [
            a[:2] for a in before.ledger.attempts
        ]
        assert not after.once_key or after.state in STANDING | UNSENT


# Nothing else sets a flag.

SOURCE = Path(waypost.__file__).parent
RECORDS = {kind.__name__: kind for kind in (Entry, Send, Approval)}
OWN_FIELDS = {"entry", "excused", "once_key"}
FLAGS = {field for kind in RECORDS.values() for field in kind._fields} - {"digest"}  # other records have one too
DECLARED = {"schemas", "lasts_seconds", "defaults", "left_out", "shapes", "note"}
"""What the code says of an approval. The rest of its fields are the ledger's."""
ALLOWED = {
    ("_store/tables/calls.py", "Entry('')"): "a damaged record",
    ("_store/queries/reports.py", "Entry('')"): "a placeholder that a report counts",
    ("_store/tables/calls.py", "Entry(**fields)"): "reading a record",
    ("_store/tables/calls.py", "Approval(**fields['approval'])"): "reading a record",
    ("_store/tables/history.py", "replace(excused=)"): "a child, a race or a loop, which is no effect",
    ("_runtime/execution/forks.py", "replace(excused=)"): "a copy that a fork searches and never saves",
    ("_views/maintain/compute.py", "entity._replace(error=)"): "a view's entity",
    ("_views/read/own_code.py", "found[meant.get(key, key)]._replace(key=)"): "a view's entity",
}


def offences(source):
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    from_records = [name for node in imports if node.module == "waypost._journal.records" for name in node.names]
    names = {name.asname or name.name: name.name for name in from_records} | {f"records.{n}": n for n in RECORDS}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in OWN_FIELDS:
            if ast.unparse(node.value) != "self":
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            function, given = ast.unparse(node.func), {keyword.arg for keyword in node.keywords}
            if names.get(function) in RECORDS:
                given |= set(RECORDS[names[function]]._fields[: len(node.args)])
                if names[function] != "Approval" or given - DECLARED:
                    yield ast.unparse(node)
            elif function.endswith("._replace") and given & FLAGS:
                yield f"{function}({min(given & FLAGS)}=)"
            elif function in ("replace", "dataclasses.replace") and given & OWN_FIELDS:
                yield f"replace({min(given & OWN_FIELDS)}=)"


def test_nothing_outside_the_journal_sets_a_flag():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    sources = {name: path.read_text("utf-8") for name, path in files.items() if not name.startswith("_journal/")}
    words = ("_replace(", *(f"{name}(" for name in RECORDS), ".entry", "entry=", "excused", "once_key")
    found = {(name, what) for name, text in sources.items() if any(w in text for w in words) for what in offences(text)}
    assert found == set(ALLOWED)


@pytest.mark.parametrize(
    "line",
    [
        "call.entry = None",
        "call.excused |= True",
        "self.call.once_key, other = None, 1",
        "call.ledger._replace(adrift=True)",
        "replace(call, once_key=None)",
        "Send(1, 'one')",
        "records.Entry('key')",
        "Approval({}, 1, 2)",
    ],
)
def test_setting_a_flag_would_be_noticed(line):
    assert list(offences(f"from waypost._journal.records import Approval, Send\n{line}"))
