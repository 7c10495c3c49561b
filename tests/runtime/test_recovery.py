import pytest

import waypost

from support.project import KILLED, ended, finish, move_clock
from support.world import note, notes, until_sync

AGENT = """
    FAST = waypost.Retry(3, first=0.01)

    @app.step(retries=0)
    async def small(prompt):
        assert not notes("small is down")
        return "small"

    @app.step($OPTIONS)
    async def ask(prompt):
        this = waypost.current_try()
        note("tries", [this.number, this.last_error and str(this.last_error)])
        $BODY
        return "large"

    @app.workflow($BUDGET)
    async def main():
        return $CALL
"""


def write(project, options="retries=FAST", body="", call="await ask('hi')", budget="", more=""):
    project.write(AGENT + more, OPTIONS=options, BODY=body, CALL=call, BUDGET=budget)


def recovery(project, index=0):
    return [(failure["class"], failure["strategy"]) for failure in project.explain()["calls"][index]["failures"]]


def test_a_transient_error_is_retried_by_default_and_explain_shows_class_and_strategy(project):
    write(project, "", "if this.number < 3: raise ConnectionError(f'down {this.number}')")
    assert project.call() == "large"
    assert notes("tries") == [[1, None], [2, "down 1"], [3, "down 2"]]
    assert (project.states(), recovery(project)) == ([("ask", "done")], [("transient", "back_off")] * 2)
    assert "[transient: back off x2]" in project.waypost("explain", "r").out


def test_the_count_survives_a_crash(project):
    write(project, body="if this.number == 3: die_once()\n    raise TimeoutError(this.number)")
    project.run(exits=KILLED)
    project.run(exits=1)
    assert notes("tries") == [[1, None], [2, "1"], [3, "2"], [3, "2"], [4, "3"]]


def test_a_long_retry_after_holds_no_process_and_keeps_its_time(project):
    limited = "\n    class Limited(Exception): status_code, retry_after = 429, 3600"
    write(project, body="if this.number == 1: raise Limited", more=limited)
    project.run(exits=3)
    due = project.explain()["wake_at"]
    project.waits()
    assert (project.explain()["wake_at"], recovery(project)) == (due, [("rate_limited", "wait_as_told")])
    agent = project.load()
    move_clock(agent.app, 3601)
    assert (finish(agent.main.run("r")), len(notes("tries"))) == ("large", 2)


def test_a_permanent_error_is_not_retried_unless_a_hook_says_otherwise(project):
    write(project, body="if this.number == 1: raise KeyError")
    with pytest.raises(waypost.RunFailed):
        project.call()
    assert recovery(project) == [("permanent", "raise")]
    project.edit("retries=FAST", "classify=lambda error: 'transient' if isinstance(error, KeyError) else None")
    assert project.call() == "large"


@pytest.mark.parametrize(
    ("check", "feedback"),
    [
        ("lambda answer: answer > 0.8", "the result of ask did not pass its check"),
        (
            "lambda answer, prompt: None if answer > 0.8 else f'{answer} is too unsure of {prompt}'",
            "0.5 is too unsure of hi",
        ),
        ("lambda answer: [] if answer > 0.8 else ['low', 'vague']", "low; vague"),
        ("lambda answer: 1 / (answer > 0.8)", "the check of ask raised ZeroDivisionError('division by zero')"),
    ],
)
def test_a_failed_check_is_fed_to_the_next_try(project, check, feedback):
    write(project, f"check={check}", "return this.last_error.result * 2 if this.last_error else 0.5")
    assert (project.call(), notes("tries")[1]) == (1.0, [2, feedback])
    assert recovery(project) == [("invalid_output", "retry_with_feedback")]


def test_a_fallback_follows_the_retries_and_replays(project):
    write(project, "retries=FAST, fallback=small", "raise ConnectionError", "[await ask('hi'), die_once()][0]")
    project.run(exits=KILLED)
    assert (project.call(), len(notes("tries"))) == ("small", 4)
    assert (project.states(), recovery(project)[-1]) == (
        [("ask", "failed"), ("small", "done")],
        ("transient", "fall_back"),
    )


def test_when_a_whole_cascade_fails_the_run_is_retried_from_its_first_choice(project):
    note("small is down")
    write(project, "fallback=[small]", "assert notes('mended')")
    project.run(exits=1)
    note("mended")
    assert (project.call(), project.states()) == ("large", [("ask", "done")])


BREAKER = "retries=0, fallback=small, breaker=waypost.Breaker('model', failures=2, cooldown=3600)"


def later(project, run, hours):
    agent = project.load()
    move_clock(agent.app, hours * 3601)
    return finish(agent.main.run(run))


def test_a_breaker_opens_for_all_processes_and_a_probe_closes_or_reopens_it(project):
    write(project, BREAKER, "if not notes('mended'): raise ConnectionError")
    assert ([project.run(run).json for run in "abc"], len(notes("tries"))) == (["small"] * 3, 2)
    assert ([later(project, run, 1) for run in "de"], len(notes("tries"))) == (["small"] * 2, 3)
    note("mended")
    assert [later(project, "f", 2), project.call(run="g")] == ["large"] * 2


def test_only_one_probe_goes_through_a_half_open_breaker(project):
    body = "if len(notes('tries')) < 3: raise ConnectionError\n    await until('go')"
    write(project, BREAKER.replace("3600", "0.01") + ", timeout=60", body)
    for run in "ab":
        project.call(run=run)
    probe = project.begin("probe")
    until_sync(lambda: len(notes("tries")) == 3)
    assert project.call(run="meanwhile") == "small"
    note("go")
    assert (ended(probe).json, project.call(run="after")) == ("large", "large")


def test_an_answer_between_failures_keeps_a_breaker_closed(project):
    write(project, BREAKER, "raise KeyError if len(notes('tries')) % 2 else ConnectionError")
    for run in "abcde":
        project.call(run=run)
    assert len(notes("tries")) == 5


@pytest.mark.parametrize(
    ("limit", "why", "made"),
    [
        ("calls=3", "all the 3 calls", 3),
        ("tokens=250", "used 300 tokens", 3),
        ("cost=0.3", "has cost 0.4,", 4),
        ("time=0.2", "older", None),
    ],
)
def test_a_run_past_its_budget_blocks_until_that_is_raised(project, limit, why, made):
    body = "waypost.spend(tokens=100, cost=0.1); await nap(0.05)"
    write(project, body=body, call="len([await ask(n) for n in range(6)])", budget=f"budget=waypost.Budget({limit})")
    for _ in range(2):
        assert why in project.blocks("over_budget")
    assert len(notes("tries")) == (made or len(project.states()))
    project.edit(limit, "calls=6")
    assert (project.call(), project.explain()["spent"]) == (6, {"tokens": 600, "cost": "0.6"})


def test_failed_tries_and_rewound_calls_count_against_the_budget(project):
    write(project, body="waypost.spend(tokens=100); raise ConnectionError", budget="budget=waypost.Budget(tokens=150)")
    project.blocks("over_budget")
    project.waypost("rewind", "r", "--before", "ask")
    project.blocks("over_budget")
    assert len(notes("tries")) == 2


def test_gathered_calls_cannot_overrun_a_budget_of_calls(async_project):
    write(async_project, call="await asyncio.gather(*map(ask, range(50)))", budget="budget=waypost.Budget(calls=5)")
    async_project.blocks("over_budget")
    assert len(notes("tries")) == len(async_project.states()) == 5


def test_a_guard_compares_with_the_answer_of_a_fallback_and_reads_through_it_again(project):
    pay = """
    @app.effect
    async def pay(answer): return answer

    @pay.guard
    async def _(): await ask.unchanged("hi")
    """
    write(project, "retries=0, check=lambda answer: False, fallback=small", call="await pay(await ask('hi'))", more=pay)
    assert (project.call(), len(notes("tries"))) == ("small", 2)


def test_a_hook_that_cannot_classify_an_error_leaves_that_to_waypost(project):
    write(project, "classify=lambda error: error.status_code", "if this.number == 1: raise ConnectionError")
    assert (project.call(), recovery(project)) == ("large", [("transient", "back_off")])


def test_a_run_that_resumes_after_the_deadline_does_not_try_again(project):
    write(project, "retries=waypost.Retry(first=100, longest=100, jitter=0, deadline=200)", "raise ConnectionError")
    project.waits()
    agent = project.load()
    move_clock(agent.app, 3600)
    with pytest.raises(waypost.RunFailed, match="ConnectionError"):
        finish(agent.main.run("r"))
    assert len(notes("tries")) == 1
