"""What becomes of an effect that may or may not have happened. The bank's book is the judge."""

import time

import pytest

import waypost

from support.project import KILLED, ended
from support.world import note, notes, until_sync

PAY = """
    @app.effect($OPTIONS)
    async def pay(cents: int, reference: str = "") -> int:
        key = waypost.idempotency_key()
        note("sends", [key, reference, time.time()])
        $BEFORE
        if $KEYLESS or key not in notes("bank"):
            note("bank", key)
        $AFTER
        return cents

    $LOOKUP

    @app.workflow
    async def main():
        try:
            return await pay(500, reference=os.urandom(4).hex())
        except Exception as error:
            return note("caught", type(error).__name__)
"""
LOOKUP = """
    @pay.lookup
    async def _(cents):
        return waypost.Happened(cents) if waypost.idempotency_key() in notes("bank") else None
"""


def write(project, options="", before="", after="", lookup="", keyless=True):
    options = f"ignore=['reference'], {options}"
    project.write(PAY, OPTIONS=options, BEFORE=before, AFTER=after, LOOKUP=lookup, KEYLESS=keyless)


def test_a_kill_after_a_keyless_bank_commits_blocks_with_one_payment(project):
    write(project, after="die_once()")
    project.run(exits=KILLED)
    crashed = project.explain()
    assert (crashed["status"], crashed["verdict"]) == ("running", "needs_decision")
    assert project.states() == [("pay", "in_doubt")]

    for _ in range(2):
        assert "may or may not have happened" in project.run(exits=4).err
    assert project.explain()["reason"] == "in_doubt"
    project.waypost("resolve", "r", "--call", 1, "--happened", 499)
    assert project.explain()["verdict"] == "safe_to_resume"
    assert project.run().json == 499
    assert len(notes("bank")) == 1
    assert notes("caught") == []


def test_a_lookup_settles_a_kill_after_the_bank_commits(project):
    write(project, after="die_once()", lookup=LOOKUP)
    project.run(exits=KILLED)
    assert project.explain()["verdict"] == "safe_to_resume"
    assert project.run().json == 500
    assert len(notes("sends")) == 1


def test_an_idempotent_effect_is_sent_again_with_its_recorded_key_and_arguments(project):
    write(project, "idempotent=True", after="die_once()", keyless=False)
    project.run(exits=KILLED)
    assert project.explain()["verdict"] == "safe_to_resume"
    assert project.run().json == 500
    first, second = notes("sends")
    assert first[:2] == second[:2]
    assert len(notes("bank")) == 1


def test_a_key_that_the_receiver_may_have_forgotten_is_not_sent_again(project):
    write(project, "idempotent=0.05", after="die_once()")
    project.run(exits=KILLED)
    time.sleep(0.05)
    assert project.explain()["verdict"] == "needs_decision"
    assert "forgotten" in project.blocks("in_doubt")
    assert len(notes("sends")) == 1


def test_calling_an_effect_idempotent_afterwards_does_not_cover_an_earlier_send(project):
    write(project, after="die_once()")
    project.run(exits=KILLED)
    write(project, "idempotent=True")
    project.blocks("in_doubt")
    assert len(notes("sends")) == 1


def test_a_lookup_added_afterwards_unblocks_the_run(project):
    write(project, after="raise OSError")
    project.blocks("in_doubt")
    write(project, lookup=LOOKUP)
    assert project.call() == 500
    assert len(notes("sends")) == 1


def test_an_empty_lookup_is_trusted_only_once_the_attempt_can_no_longer_arrive(project):
    write(project, "arrives_within=0.5", before="die_once()", lookup=LOOKUP)
    project.run(exits=KILLED)
    died_by = time.time()
    assert project.call() == 500
    assert notes("sends")[1][2] >= died_by + 0.5
    assert len(notes("bank")) == 1


def test_a_payment_that_arrives_late_is_found_by_the_second_look(project):
    late = LOOKUP.replace(
        "return", "if first_time('looked'): note('bank', waypost.idempotency_key()); return\n        return"
    )
    write(project, "arrives_within=0.2", before="raise OSError", lookup=late)
    assert project.call() == 500
    assert len(notes("sends")) == 1


def test_a_long_wait_for_an_attempt_to_arrive_holds_no_process(project):
    write(project, "arrives_within=3600", before="raise OSError", lookup=LOOKUP)
    project.run(exits=3)
    waiting = project.explain()
    assert (waiting["status"], waiting["reason"], waiting["verdict"]) == ("waiting", "timer", "waiting")
    note("bank", notes("sends")[0][0])
    assert project.call() == 500


@pytest.mark.parametrize("answer", ["return False", "return {'found': True}", "raise OSError"])
def test_any_other_answer_from_a_lookup_settles_nothing(project, answer):
    write(project, "arrives_within=0", after="raise OSError", lookup=f"@pay.lookup\nasync def _(): {answer}")
    assert "its lookup" in project.blocks("in_doubt")
    assert len(notes("sends")) == 1


def test_an_unexpected_error_is_a_doubt_and_the_report_says_how_to_declare_it(project):
    write(project, before="raise ConnectionRefusedError")
    assert "rejected_on=[ConnectionRefusedError]" in project.blocks("in_doubt")
    assert notes("caught") == []


@pytest.mark.parametrize(("options", "error"), [("", "waypost.Rejected"), ("rejected_on=[LookupError]", "KeyError")])
def test_a_rejection_reaches_the_caller_and_is_recorded(project, options, error):
    write(project, options, before=f"raise {error}('closed')")
    assert project.call() == error.split(".")[-1]
    assert project.states() == [("pay", "rejected")]


def test_a_rejected_resend_leaves_the_first_attempt_in_doubt(project):
    write(
        project,
        "idempotent=True",
        before="if notes('bank'): raise waypost.Rejected('duplicate')",
        after="raise OSError",
    )
    for _ in range(2):
        assert "says nothing about the attempt before it" in project.blocks("in_doubt")
    assert (len(notes("bank")), notes("caught")) == (1, [])


def test_a_rejected_resend_counts_once_a_lookup_shows_that_nothing_arrived(project):
    before = "raise OSError if first_time('lost') else waypost.Rejected('closed')"
    write(project, "idempotent=True, arrives_within=0.1", before=before, lookup=LOOKUP)
    assert project.call() == "Rejected"
    assert notes("bank") == []


def test_five_resends_in_doubt_block_the_run_for_good(project):
    write(project, "idempotent=True", after="raise OSError", keyless=False)
    for _ in range(2):
        assert "5 re-sends" in project.blocks("in_doubt")
    assert len(notes("sends")) == 6


def test_a_timeout_is_a_doubt_even_if_timeouts_are_declared_rejections(project):
    write(project, "timeout=0.05, rejected_on=[TimeoutError]", after="await nap(1)")
    assert "timed out" in project.blocks("in_doubt")


def test_an_empty_lookup_is_not_trusted_while_a_timed_out_body_still_runs(sync_project):
    write(sync_project, "timeout=0.05, arrives_within=0", before="nap_sync(30)", lookup=LOOKUP)
    assert "has not ended" in sync_project.run(exits=4).err
    assert len(notes("sends")) == 1


def test_a_person_can_have_it_sent_once_more(project):
    write(project, before="if len(notes('sends')) < 3: raise OSError")
    for _ in range(2):
        project.blocks("in_doubt")
        with project.client() as client:
            client.resolve("r", 1, send_again=True, by="on call")
    assert project.call() == 500
    assert len({key for key, *_ in notes("sends")}) == len(notes("bank")) == 1
    assert [decision["by"] for decision in project.explain()["calls"][0]["decisions"]] == ["on call"] * 2


def test_a_person_can_abandon_it(project):
    write(project, before="raise OSError")
    project.blocks("in_doubt")
    project.waypost("resolve", "r", "--call", 1, "--abandon")
    assert project.call() == "Rejected"
    assert len(notes("sends")) == 1


def test_a_result_of_the_wrong_type_from_a_person_can_be_corrected(project):
    write(project, after="raise OSError")
    project.blocks("in_doubt")
    project.waypost("resolve", "r", "--call", 1, "--happened", '"five"')
    assert "is no int" in project.run(exits=4).err
    project.type(project.explain()["next"][0].replace("<result as JSON>", "500"))
    assert project.call() == 500


def test_the_intent_is_durable_before_the_body_runs(project):
    write(project, before="with waypost.Client() as other: note('seen', other.explain('r').calls)")
    project.call()
    [[call]] = notes("seen")
    assert (call["state"], call["args"]["cents"], call["key"]) == ("sending", 500, notes("bank")[0])


def test_an_empty_lookup_is_not_trusted_while_the_thread_of_a_timed_out_async_body_runs(async_project):
    sdk = "await asyncio.to_thread(lambda: (until_sync('go'), note('bank', key)))"
    write(async_project, "timeout=0.05, arrives_within=0", before=sdk, lookup=LOOKUP)
    process = async_project.begin()
    until_sync(lambda: notes("sends") and async_project.explain()["status"] == "blocked")
    note("go")
    ended(process, exits=4)
    assert async_project.call() == 500
    assert len(notes("sends")) == len(notes("bank")) == 1


def test_closing_the_app_does_not_make_a_running_attempt_look_dead(sync_project):
    write(sync_project, "timeout=0.05, arrives_within=0", before="until_sync('go')", lookup=LOOKUP)
    agent = sync_project.load()
    for _ in range(2):
        with pytest.raises(waypost.RunBlocked):
            agent.main.run("r")
        agent.app.close()
    note("go")
    until_sync("bank")
    assert (agent.main.run("r"), len(notes("sends"))) == (500, 1)


def test_a_result_from_a_person_is_typed_once_so_that_its_defaults_replay(project):
    project.write("""
        import dataclasses

        @dataclass
        class Receipt:
            id: str = dataclasses.field(default_factory=lambda: os.urandom(4).hex())

        @app.effect
        async def pay() -> Receipt: raise OSError

        @app.effect
        async def mail(id): note("mail", id)

        @app.workflow
        async def main():
            await mail((await pay()).id)
            die_once()
    """)
    project.blocks("in_doubt")
    project.waypost("resolve", "r", "--call", 1, "--happened", "{}")
    project.run(exits=KILLED)
    project.call()
    assert len(notes("mail")) == 1
