"""The table of stop reasons, against the SDKs' own lists and against the docs."""

import re
import typing
from pathlib import Path

import pytest

import waypost
from waypost._policy import stop_reasons
from waypost._policy.classes import classify
from waypost._policy.stop_reasons import TABLE, Stop


def words(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {word for part in typing.get_args(annotation) for word in words(part)}


def test_every_reason_that_the_sdks_declare_has_an_outcome():
    from anthropic.types import StopReason
    from anthropic.types.beta import BetaStopReason
    from openai.types.chat.chat_completion import Choice
    from openai.types.responses import ResponseStatus
    from openai.types.responses.response import IncompleteDetails

    assert words(StopReason) | words(BetaStopReason) == TABLE["anthropic"].keys()
    assert set() < words(Choice.model_fields["finish_reason"].annotation) <= TABLE["openai-chat"].keys()
    declared = words(ResponseStatus) | words(IncompleteDetails.model_fields["reason"].annotation)
    assert {"steered", "queued"} <= declared <= TABLE["openai-responses"].keys()


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[2] / "docs/how-to/conversations.md").read_text()
    shown = {format: {} for format in TABLE}
    for stop in Stop:
        cells = re.search(rf"^\| `{stop}` \|.*", page, re.M)[0].split("|")[3:6]
        for format, cell in zip(TABLE, cells, strict=True):
            shown[format] |= dict.fromkeys(re.findall(r"`(\w+)`", cell), stop)
    assert shown == TABLE


@pytest.mark.parametrize(
    ("format", "reason", "outcome", "error_class"),
    [
        ("anthropic", "refusal", "refused", "permanent"),
        ("anthropic", "max_tokens", "cut_off", "permanent"),
        ("anthropic", None, "unknown", "permanent"),
        ("anthropic", "schema_enforcement_failed", "invalid", "invalid_output"),
        ("anthropic", "model_context_window_exceeded", "window_full", "context_overflow"),
        ("openai-chat", "insufficient_system_resource", "interrupted", "transient"),
        ("openai-chat", "bored", "unknown", "permanent"),
        ("openai-responses", "rate_limit_exceeded", "interrupted", "rate_limited"),
        ("openai-responses", "cancelled", "failed", "permanent"),
    ],
)
def test_an_unfinished_turn_raises_an_error_of_the_right_class(format, reason, outcome, error_class):
    with pytest.raises(waypost.TurnFailed, match=reason or "no reason") as raised:
        stop_reasons.check(format, reason)
    assert (raised.value.reason, raised.value.outcome, classify(raised.value)) == (reason, outcome, error_class)


@pytest.mark.parametrize(
    ("body", "outcome", "error_class"),
    [
        ({"code": 502, "message": "Provider returned error"}, "interrupted", "transient"),
        ({"code": "429", "message": "Slow down"}, "interrupted", "rate_limited"),
        ({"type": "overloaded_error"}, "interrupted", "transient"),
        ({"type": "unavailable_error", "message": "Loading model"}, "interrupted", "transient"),
        ({"code": "insufficient_quota"}, "failed", "permanent"),
        ({"code": 402, "message": "Insufficient credits"}, "failed", "permanent"),
        ({"code": 400, "metadata": {"raw": "prompt is too long: 9 > 8"}}, "window_full", "context_overflow"),
        ({"code": "bio_policy"}, "refused", "permanent"),
        ("model not loaded", "failed", "permanent"),
    ],
)
def test_an_error_in_a_200_is_judged_as_an_http_error_is(body, outcome, error_class):
    error = stop_reasons.reported(body)
    assert (error.outcome, classify(error)) == (outcome, error_class)
