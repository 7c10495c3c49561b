"""The parts of a compaction: asking for a summary, and the message that replaces what was summarised."""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from waypost._context import formats, windows
from waypost._context.formats import Message
from waypost._context.windows import Exchange
from waypost._journal import briefs, tokens
from waypost._runtime.extension import Driver, Execution, StepDefinition, perform
from waypost._store.interface import Transaction
from waypost._store.tables import calls, conversations

_INLINE_DATA = re.compile(r"[A-Za-z0-9+/=_-]{1000,}")
"""Images, files, signatures and encrypted reasoning, which no model can read as text."""


def message(text: str, pinned: str) -> Message:
    pinned = pinned and f"As things stood when this summary was written:\n\n{pinned}"
    return {"role": "user", "content": f"{pinned}\n\nSummary of the earlier conversation:\n{text}".strip()}


def readable(said: Message) -> str:
    return _INLINE_DATA.sub("…", json.dumps(said, ensure_ascii=False))


def transcripts(exchanges: list[Exchange], dialect: formats.Format, room: int) -> list[str]:
    """The exchanges as text, split into parts of at most `room` tokens."""
    lines = []
    for exchange in exchanges:
        for said in windows.rendered(exchange, dialect, short=windows.size(exchange, dialect, short=False) > room):
            lines += tokens.split(readable(said) + "\n", room)
    parts, size = [""], 0
    for line in lines:
        if size and size + tokens.in_text(line) > room:
            parts.append("")
            size = 0
        parts[-1] += line
        size += tokens.in_text(line)
    return parts


def request(earlier: str, transcript: str, most_tokens: int) -> str:
    """The prompt for a summary. It is an argument of a recorded step, so changing it makes old runs diverge."""
    return (
        f"Summarise this conversation in at most {max(1, most_tokens // 3)} words, for an assistant who must carry on "
        "with it. Keep names, numbers, ids and whatever was asked for and is still open.\n\n"
        + (f"Summary of what came before:\n{earlier}\n\n" if earlier else "")
        + f"Messages:\n{transcript}"
    )


async def ask(driver: Driver, summarise: Any, request: str) -> str:
    """Calls the step `summarise`. An empty or unfinished summary fails its try, so that no replay is stuck with it.

    Any text on record is accepted, since format 1 let a run go on with an empty summary.
    """
    from waypost._context.replies import summary_in  # slow to import

    result = (await perform(_checking(summarise._waypost, summary_in), driver, (request,), {})).unwrap()
    return result if isinstance(result, str) else summary_in(result)


def _checking(step: StepDefinition, check: Callable[[Any], Any]) -> StepDefinition:
    """A copy of the step and its fallbacks, in which `check` sees each result before it is recorded."""

    def checked(result: Any) -> Any:
        check(result)
        return result

    async def awaited(request: str) -> Any:
        return checked(await step.function(request))

    copied = copy.copy(step)
    copied.function = awaited if step.is_async else lambda request: checked(step.function(request))
    copied.fallbacks = [_checking(fallback, check) for fallback in step.fallbacks]
    return copied


def pinned_by(execution: Execution, key: str, tx: Transaction) -> str:
    """The notes and effects of every run that has used the conversation. They are kept verbatim beside a summary."""
    run_ids = dict.fromkeys([*conversations.runs_in(tx, key), execution.run_id])
    return briefs.pinned([call for run_id in run_ids for call in calls.notes_and_ledger(tx, run_id)])
