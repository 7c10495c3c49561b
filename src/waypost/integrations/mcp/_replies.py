"""The fence's replies to the model. None names a command, since an agent with a shell could approve its own call."""

from typing import Any

from waypost.integrations.mcp import _wire
from waypost.integrations.mcp._tools import Tool, schema_error
from waypost.integrations.mcp._wire import Message, part

AWAITING = (
    "It was not done yet: it awaits a person's approval, as run {run}. Make the same call again later to have it "
    "carried out, or to learn that it was denied."
)
IN_DOUBT = (
    "It may or may not have happened: {why}. Do not try to do it another way. {settling}; make the same call again "
    "{when}to get the outcome."
)
HELD = "It has no outcome yet, as run {run} is held up: {why}. Make the same call again later."
PRESUMED = (
    "This is the outcome of an identical earlier call (run {run}), and nothing new was sent. Only if you mean to do "
    "it a second time, call again."
)
BEHIND = (
    "It was not done: an identical call (run {run}) was sent before, and its outcome had not been reported. That "
    "outcome follows. Only if you mean another call besides that one, call again."
)
RUNNING = (
    "Nothing new was sent: an identical call (run {run}) is still running, as the task {task}. Only if you mean "
    "another call besides that one, call again once you have its result."
)
UNPROCESSED = "waypost/unprocessed"
"""In `_meta`, it marks the result of a call that was turned away before its tool began, and may be made again."""


def _block(text: str) -> Message:
    return {"type": "text", "text": text}


def error(text: str) -> Message:
    return {"content": [_block(text)], "isError": True}


def unprocessed(why: str) -> Message:
    return error(f"It was not done: {why.rstrip('.')}. It is safe to call again.") | {"_meta": {UNPROCESSED: True}}


def with_note(result: Message, note: str) -> Message:
    return result | {"content": [*result["content"], _block(note)]}


def words(result: Message) -> str:
    blocks = result.get("content")
    return " ".join(str(b["text"]) for b in blocks if isinstance(b, dict) and "text" in b) if blocks else ""


def of_outcome(tool: Tool, outcome: Any) -> Message:
    """The server's reply unchanged, or a reply built from the JSON that a person gave to `resolve --happened`."""
    if isinstance(outcome, dict) and isinstance(outcome.get("content"), list):
        return outcome
    text = "It happened." if outcome is None else outcome if isinstance(outcome, str) else _wire.text(outcome)
    if not (schema := part(tool.listed, "outputSchema")):
        return {"content": [_block(text)]}
    for structured in (outcome, {"result": outcome}, {"result": text}):
        if schema_error(schema, structured) is None:
            return {"content": [_block(text)], "structuredContent": structured}
    # A client throws away any other reply that does not fit the schema.
    return error(f"It happened, so do not call it again. Its usual result is lost, and a person reports: {text}")


def response(
    result: Message, run_id: str | None, state: str, *, sent: bool = False, reply: Message | None = None
) -> Message:
    """`reply` is the server's response, if that is not the call's result."""
    about: Message = {"run": run_id, "state": state, "sent": sent}
    failure, other = part(reply, "error"), part(reply, "result")
    if failure.get("code") in _wire.FOR_THE_CLIENT:
        return {"error": failure if state == "rejected" else failure | {"message": words(result)}}
    if other.get("resultType", "complete") != "complete":  # of an extension, which only the client knows
        result = other
    elif reply:
        about["reply"] = {"error": failure} if failure else {"result": other}
    return {"result": {"resultType": "complete", **result, "_meta": part(result, "_meta") | {"waypost/call": about}}}
