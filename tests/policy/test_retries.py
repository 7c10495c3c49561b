import pytest

import waypost
from waypost import Breaker, Budget, ErrorClass, Retry


def pauses(retry, error_class=ErrorClass.TRANSIENT, told=None, chance=0, elapsed=0):
    found = [
        retry._pause(error_class, failures=n, elapsed_seconds=elapsed, told_seconds=told, chance=chance)
        for n in range(1, 6)
    ]
    return [pause and pause[1] for pause in found]


def test_the_pause_grows_up_to_its_limit_and_jitter_shortens_it():
    retry = Retry(4, first=1, factor=3, longest=10, jitter=0.5)
    assert pauses(retry) == [1, 3, 9, 10, None]
    assert pauses(retry, chance=1) == [0.5, 1.5, 4.5, 5, None]


def test_the_class_picks_the_pause_and_the_deadline_bounds_it():
    retry = Retry(1, deadline=100)
    assert [pauses(retry, error_class)[0] for error_class in ErrorClass] == [0.2, 0.2, 0, None, None]
    assert [pauses(retry, told=told, elapsed=10)[0] for told in (90, 91)] == [90, None]


def test_a_policy_that_makes_no_sense_is_refused_where_it_is_declared():
    app = waypost.App("test")
    other = app.step(name="other")(lambda question: 1)

    def step(**options):
        return app.step(name="step", **options)(lambda prompt: 1)

    for declare, complaint in [
        (lambda: step(retries=-1), "from 0 up"),
        (lambda: step(retries=True), "from 0 up"),
        (lambda: step(fallback=other), r"other\(question\) must take the same arguments as step\(prompt\)"),
        (lambda: step(fallback=[print]), "is no step"),
        (lambda: step(check=lambda: True), "a function of the result"),
        (lambda: step(check=lambda result, promt: True), "names 'promt'"),
        (lambda: step(breaker="model"), "is a waypost.Breaker"),
        (lambda: Retry(on=["flaky"]), "a list of error classes"),
        (lambda: Retry(jitter=2), "from 0 to 1"),
        (lambda: Breaker("model", failures=0), "from 1 up"),
        (lambda: Budget(cost=-1), "zero or more"),
    ]:
        with pytest.raises(waypost.UsageError, match=complaint):
            declare()
