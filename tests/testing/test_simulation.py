"""A quick fixed set of seeds, and proof that the simulator notices when a safeguard is taken out."""

import copy
import re

import pytest

from waypost._context.conversation import Conversation
from waypost._journal import premises as premise_rules
from waypost._journal.records import LAST_NUMBER
from waypost._journal.replay import Replay
from waypost._journal.states import Kind, State
from waypost._policy import prompts
from waypost._runtime.effects import effects, undos
from waypost._runtime.premises import rechecks
from waypost._store.tables import calls, premises, runs
from waypost.testing import simulate


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_promise_holds_under_faults(first):
    counts = [simulate(seed) for seed in range(first, first + 50)]
    faults = ("kills", "pauses", "reply lost", "changes", "stale")
    for event in (*faults, "rewinds", "undos", "approvals", "doubts resolved", "completed"):
        assert any(count[event] for count in counts), f"no seed had any {event}"


@pytest.mark.slow
def test_deploys_repeat_no_effect_and_give_no_step_the_result_of_another():
    counts = [simulate(seed, deploys=True) for seed in range(8)]
    for event in ("deploys", "rollbacks", "decisions kept", "divergences", "kills", "completed"):
        assert any(count[event] for count in counts), f"no seed had any {event}"


def test_a_seed_repeats():
    assert simulate(1, deploys=True) == simulate(1, deploys=True)
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


@pytest.mark.parametrize("seed", [251, 1236])
def test_the_checker_allows_for_what_parallel_branches_have_read_and_been_told(seed):
    simulate(seed)


@pytest.mark.parametrize(
    "seed",
    [1022, 9027, 1036],
    ids=["a renamed read taken back", "reads inserted before an older one", "a moved conversation in a loop"],
)
def test_what_deploys_have_broken_stays_mended(seed):
    simulate(seed, deploys=True)


def no_fence(patch):
    patch.setattr(runs, "hold", lambda tx, run_id, epoch, progress=False: runs.interrupt_of(tx, run_id))
    patch.setattr(runs, "renew", lambda tx, epochs, _: [True for _ in epochs])


def no_intent(patch):
    insert, update = calls.insert, calls.update
    patch.setattr(calls, "check_move", lambda *_: None)
    patch.setattr(calls, "insert", lambda tx, run_id, call: call.state is State.SENDING or insert(tx, run_id, call))
    patch.setattr(
        calls, "update", lambda tx, run, call: (update if calls.get(tx, run, call.number) else insert)(tx, run, call)
    )


def no_rule_2(patch):
    patch.setattr(Replay, "obstacles", lambda *_: ())
    patch.setattr(Replay, "owed_effects", lambda *_: ())


def reusable_approval(patch):
    draft = effects._draft

    def reuse(branch, effect, *rest):
        call = draft(branch, effect, *rest)
        earlier = branch.execution.read(lambda tx: calls.load_with_set_aside(tx, branch.execution.run_id))
        if any(other.name == call.name and other.entry and other.entry.decisions for other, _ in earlier):
            call.state, call.entry = State.APPROVED, call.entry._replace(approval=None)
        return call

    patch.setattr(effects, "_draft", reuse)


def repeated_undo(patch):
    get = calls.get

    def forgetful(tx, run_id, number):
        call = copy.deepcopy(get(tx, run_id, number))
        if call and call.kind is Kind.EFFECT and call.state is State.DONE:
            call.entry = call.entry._replace(undo=None)
        return call

    patch.setattr(calls, "get", forgetful)
    patch.setattr(undos.claims, "account_for_effects", lambda driver, *_: driver.give_way())


def no_check(patch):
    patch.setattr(rechecks.Recheck, "_choose", lambda *_: ([], []))


def earlier_change_taken_in(patch):
    patch.setattr(premise_rules, "with_own_changes", lambda expected, before, after: after)


def replaced_for_good(patch):
    take_back = premises.take_back

    def forgetful(tx, run_id):
        tx.execute("DELETE FROM waypost_premises WHERE run = ? AND replaced < ?", (run_id, LAST_NUMBER))
        take_back(tx, run_id)

    patch.setattr(premises, "take_back", forgetful)


@pytest.mark.parametrize(
    ("breakage", "first_seed", "symptom"),
    [
        (no_fence, 4, "landed twice|repeats|UNIQUE|NOT NULL|cannot go from"),
        (no_intent, 0, "with no record"),
        (no_rule_2, 8, "repeats"),
        (reusable_approval, 2, "without an approval"),
        (repeated_undo, 1, "undid what did not stand"),
        (no_check, 0, "on a stale premise"),
        (earlier_change_taken_in, 65, "on a stale premise"),
        (replaced_for_good, 192, "on a stale premise"),
    ],
)
def test_a_deliberate_breakage_is_caught_and_names_its_seed(monkeypatch, breakage, first_seed, symptom):
    """`first_seed` only saves time: it is the first that noticed when the simulator was last changed."""
    breakage(monkeypatch)
    expect_failure(first_seed, symptom)


def every_argument_is_a_prompt(patch):
    patch.setattr(prompts, "is_prompt", lambda _: True)


def every_tool_result_stands(patch):
    patch.setattr(Replay, "has_departed_at", lambda *_, **__: False)


def every_follow_up_stands(patch):
    stands_for = Conversation._stands_for
    patch.setattr(
        Conversation, "_stands_for", lambda chat, *given: b"Follow-up" in given[1] or stands_for(chat, *given)
    )


@pytest.mark.parametrize(
    ("breakage", "first_seed", "symptom"),
    [
        (every_argument_is_a_prompt, 6, "was handed the answer to"),
        (every_tool_result_stands, 3, "was handed the answer to"),
        (every_follow_up_stands, 56, "was handed the answer to"),
        (no_rule_2, 0, "repeats"),
    ],
)
def test_a_deliberate_breakage_is_caught_after_a_deploy(monkeypatch, breakage, first_seed, symptom):
    breakage(monkeypatch)
    expect_failure(first_seed, symptom, deploys=True)


def expect_failure(first_seed, symptom, **options):
    for seed in range(first_seed, first_seed + 500):
        try:
            simulate(seed, **options)
        except AssertionError as failure:
            if re.match(rf"Seed {seed}: .*({symptom})", str(failure)):
                return
    pytest.fail("no seed noticed")
