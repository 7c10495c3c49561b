"""The windows and briefs of 160 recorded GPT-4o runs from tau-bench (Sierra, MIT licence)."""

import contextlib
import gzip
import itertools
import json

import pytest

import waypost
from waypost._journal import tokens

from support.pairing import CHECKS, translated
from support.project import ROOT

DATA = ROOT.parent / "shared/data/airline-transcripts.jsonl.gz"
WRITES = ("book_", "cancel_", "send_", "update_")

pytestmark = pytest.mark.skipif(not DATA.exists(), reason=f"needs {DATA.name} in ../shared/data")


@pytest.fixture(scope="module")
def transcripts():
    with gzip.open(DATA, "rt") as lines:
        return {str(line["id"]): line["messages"] for line in map(json.loads, lines)}


@pytest.fixture
def app():
    with contextlib.closing(waypost.App("airline", store="memory:")) as app:
        yield app


@pytest.mark.parametrize("format", CHECKS)
def test_every_window_pairs_its_calls_and_results(app, transcripts, format):
    @app.workflow
    def main(run):
        chat = waypost.Conversation(format)
        chat.append(*translated(transcripts[run], format))
        budget, windows = tokens.in_value(chat.window()), 0
        # From the whole conversation down, each budget is one token too small for the window before it.
        with pytest.raises(waypost.UsageError, match="too small"):
            while True:
                CHECKS[format](window := chat.window(budget))
                size = tokens.in_value(window)
                assert size <= budget
                budget, windows = size - 1, windows + 1
        return windows

    assert min(main.run(run, run) for run in transcripts) > 1


def test_every_brief_names_each_write_that_had_happened(app, transcripts):
    def declare(name):
        def write(arguments, reply):
            if reply.startswith("Error:"):
                raise waypost.Rejected(reply)

        return app.effect(name=name, ignore=["reply"])(write)

    @app.workflow
    def main(run):
        done, messages = [], transcripts[run]
        for message, following in itertools.pairwise(messages):
            for function in [call["function"] for call in message.get("tool_calls") or []][:1]:
                if function["name"].startswith(WRITES):
                    with contextlib.suppress(waypost.Rejected):
                        declare(function["name"])(json.loads(function["arguments"]), following["content"])
                        done.append(function["name"])
                    listed = waypost.brief_sync().partition("Done; do not repeat:\n")[2].partition("\n\n")[0]
                    assert [line[2:].partition("(")[0] for line in listed.splitlines()] == done
        return len(done)

    assert sum(main.run(run, run) for run in transcripts) == 141
