"""An ordinary deploy strands no run, whichever way its agent is written and whichever release began it."""

import copy
import functools
import json
import runpy
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import waypost

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent / "edits"
desk = runpy.run_path(str(HERE / "desk.py"))
Code, Books, STYLES, drive, run_id = (desk[name] for name in ("Code", "Books", "STYLES", "drive", "run_id"))

EDITS = {
    "the prompt": {"prompt": "Be brief."},
    "the prompt as a message": {"prompt": "Be brief.", "prompt_is_a_message": True},
    "the date": {"has_date": True},
    "the date in a message": {"has_date": True, "prompt_is_a_message": True},
    "the model": {"model": "small"},
    "a tool": {"more_tools": True},
    "a read added": {"reads": ("customer", "policy", "history"), "inner_reads": ("fraud", "stock", "rates")},
    "a read removed": {"reads": ("customer",), "inner_reads": ("rates",)},
    "a read renamed": {"reads": ("customer", "rules"), "inner_reads": ("stock", "prices")},
    "reads reordered": {"reads": ("policy", "customer"), "inner_reads": ("rates", "stock")},
    "a read's parameter": {"read_options": {"fresh": True}, "has_currency": True},
    "a tool's read runs again": {"reads_again": True, "prompt": "Be brief."},
    "an argument's field": {"more_fields": ("Letter",)},
    "a result's field": {"more_fields": ("Order",)},
    "a result's field and the model": {"more_fields": ("Order",), "model": "small", "prompt": "Be brief."},
    "the code moves": {"module": "support.desk"},
    "the bundle": {"bundle": {"team": "refunds", "tone": "warm"}},
    "tools renamed": {"names": {"read_order": "get_order", "mail": "send", "refund": "repay", "pay": "wire"}},
}


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """Gives the store and the books of a run that has mailed and awaits approval."""
    folder = tmp_path_factory.mktemp("edits")
    with zipfile.ZipFile(HERE / "saved.zip") as archive:
        archive.extractall(folder)

    @functools.cache
    def stored(origin, style, prompt_is_a_message):
        code = Code(prompt_is_a_message=prompt_is_a_message)
        if origin == "release":
            return folder / "state.db", Books(**json.loads((folder / "books.json").read_text())[run_id(style, code)])
        store = folder / f"{run_id(style, code)}.db"
        return store, desk["begin"](style, code, str(store))

    def copied(origin, style, code):
        store, books = stored(origin, style, code.prompt_is_a_message)
        shutil.copy(store, "state.db")
        return copy.deepcopy(books)

    return copied


@pytest.fixture(autouse=True)
def unencrypted(monkeypatch):
    monkeypatch.delenv("WAYPOST_KEYS", raising=False)


def approve(style, code):
    with waypost.Client("state.db") as client:
        calls = client.explain(run := run_id(style, code)).calls
        client.approve(run, *[each["call"] for each in calls if each["state"] == "awaiting_approval"])


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("origin", ["today", "release"])
@pytest.mark.parametrize("style", STYLES)
def test_the_run_resumes_repeats_nothing_and_asks_nothing_twice(waiting, style, origin, edit):
    books = waiting(origin, style, code := Code(**EDITS[edit]))
    if (style, origin) == ("openai agents", "release") and code.prompt_is_a_message:
        # The release stored one digest of the prompt and the user's message together, so either may have changed.
        with pytest.raises(waypost.RunBlocked, match="diverged"):
            drive(style, code, books)
        code, books.asked = Code(prompt_is_a_message=True), books.asked[:3]
    with pytest.raises(waypost.RunWaiting):
        drive(style, code, books)
    approve(style, code)
    assert drive(style, code, books) == "Done."
    assert (books.mails, books.payments, len(books.asked)) == (["answer 2"], ["answer 3"], 4)
    assert (books.asked[-1]["model"], books.bundles[-1]) == (code.model, code.bundle)
    if not (style == "langgraph" and code.prompt_is_a_message):  # the thread keeps the messages that it was given
        assert books.asked[-1]["messages"][0]["content"].startswith(code.prompt)


@pytest.mark.parametrize(
    "edit",
    [{"question": "Refund W2."}, {"reads_again": True}, {"reads_again": True, "more_fields": ("Order",)}],
    ids=["the user's message", "a step that ran again", "that step and a field"],
)
@pytest.mark.parametrize("origin", ["today", "release"])
@pytest.mark.parametrize("style", STYLES)
def test_another_input_never_gets_the_recorded_decision(waiting, style, origin, edit):
    books = waiting(origin, style, code := Code(prompt_is_a_message=True))
    books.status = "delivered"
    approve(style, code)
    if style == "langgraph" and "question" not in edit:  # the tool's node has finished, so its step does not run again
        assert drive(style, replace(code, **edit), books) == "Done."
        assert "delivered" not in json.dumps(books.asked)
        return
    with pytest.raises(waypost.RunBlocked, match="diverged"):
        drive(style, replace(code, **edit), books)
    assert (books.mails, books.payments) == (["answer 2"], [])
    assert style == "langgraph" or edit.get("question", "delivered") in json.dumps(books.asked[3])
    assert drive(style, code, books) == "Done."
    assert (books.mails, books.payments) == (["answer 2"], ["answer 3"])
