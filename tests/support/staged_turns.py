"""A provider in the test's own process, behind its real client, that ends each turn as it is told to."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx2
import pytest

import waypost

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
AT_ONCE = waypost.Retry(1, first=0)
CLOSED = "the stream closes here"
FINISHED = {"chat": "stop", "responses": "completed", "anthropic": "end_turn"}
UNFINISHED = [
    ("chat", "length", "cut_off"),
    ("chat", "content_filter", "refused"),
    ("chat", "brand_new", "unknown"),
    ("responses", "max_output_tokens", "cut_off"),
    ("responses", "content_filter", "refused"),
    ("responses", "cancelled", "failed"),
    ("anthropic", "max_tokens", "cut_off"),
    ("anthropic", "refusal", "refused"),
]


@dataclass
class Turn:
    text: str = ""
    tool: str = ""
    reason: str = ""
    """The provider's word for how the turn ends, if it does not finish."""
    arguments: dict = field(default_factory=dict)


def _chat(turn, reason, streams):
    function = {"name": turn.tool, "arguments": json.dumps(turn.arguments)}
    calls = {"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]} if turn.tool else {}
    message = {"role": "assistant", "content": turn.text, **calls}
    head = {"id": "reply-1", "created": 1, "model": "small-1", "object": "chat.completion" + ".chunk" * streams}
    usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 30}}
    if not streams:
        return head | usage | {"choices": [{"index": 0, "message": message, "finish_reason": reason}]}
    last = head | usage | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    return [head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]}, last]


def split_turn(reason, streams):
    """A chat completion with its text in one choice, and its call of `pay` in the next."""
    text, call = _chat(Turn("I will"), reason, streams), _chat(Turn(tool="pay"), "tool_calls", streams)
    if streams:
        return [text[0], call[0] | {"choices": [call[0]["choices"][0] | {"index": 1}]}, text[1]]
    return text | {"choices": [*text["choices"], call["choices"][0] | {"index": 1}]}


def _responses(turn, reason, streams):
    part = {"type": "output_text", "text": turn.text, "annotations": []}
    said = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [part]}
    call = {"type": "function_call", "id": "f1", "call_id": "c1", "name": turn.tool}
    output = [said] * bool(turn.text) + [call | {"arguments": json.dumps(turn.arguments)}] * bool(turn.tool)
    head = {"id": "reply-1", "object": "response", "created_at": 1, "model": "small-1", "output": [], "tools": []}
    usage = {"input_tokens": 10, "output_tokens": 20, "total_tokens": 30}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = head | {"output": output, "usage": usage, "status": reason}
    if reason in ("max_output_tokens", "content_filter"):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    elif reason in ("server_error", "rate_limit_exceeded"):
        whole |= {"status": "failed", "error": {"code": reason, "message": "It didn't work, try again"}}
    if not streams:
        return whole
    events = [{"type": "response.created", "response": head | {"status": "in_progress"}}]
    for index, item in enumerate(output):
        at, is_text = {"output_index": index, "item_id": item["id"], "content_index": 0}, item is said
        empty = item | ({"content": []} if is_text else {"arguments": ""})
        kind, delta = ("output_text", turn.text) if is_text else ("function_call_arguments", item["arguments"])
        events.append({"type": "response.output_item.added", "item": empty, **at})
        events.append({"type": f"response.{kind}.delta", "delta": delta, "logprobs": [], **at})
        events.append({"type": "response.output_item.done", "item": item, **at})
    ending = whole["status"] if whole["status"] in ("failed", "incomplete") else "completed"
    return [*events, {"type": f"response.{ending}", "response": whole}]


def _anthropic(turn, reason, streams):
    call = {"type": "tool_use", "id": "c1", "name": turn.tool, "input": turn.arguments}
    content = [{"type": "text", "text": turn.text}] * bool(turn.text) + [call] * bool(turn.tool)
    usage = {"input_tokens": 10, "output_tokens": 20}
    head = {"id": "reply-1", "type": "message", "role": "assistant", "model": "small-1", "usage": usage}
    if not streams:
        return head | {"content": content, "stop_reason": reason}
    events = [{"type": "message_start", "message": head | {"content": []}}]
    for index, block in enumerate(content):
        empty, delta = {"text": ""}, {"type": "text_delta", "text": turn.text}
        if block is call:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(turn.arguments)}
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    ending = [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}]
    return events + (ending[:1] if reason == CLOSED else ending)


class Stage:
    """An app with the effect `pay`, and a provider that plays these turns. A dict is sent as it is."""

    def __init__(self, format, *turns):
        self.format, self.turns, self.requests, self.paid = format, list(turns), [], []
        self.app = waypost.App("staged", store="memory:")
        self.http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._answer))

        @self.app.effect
        async def pay() -> str:
            """Pays."""
            self.paid.append(1)
            return "paid"

        self.pay = pay

    def client(self):
        name, kind = ("anthropic", "AsyncAnthropic") if self.format == "anthropic" else ("openai", "AsyncOpenAI")
        client = getattr(pytest.importorskip(name), kind)
        return client(api_key="none", base_url="http://models.invalid:8000", http_client=self.http)

    def _answer(self, request):
        self.requests.append(body := json.loads(request.content))
        turn, streams = self.turns.pop(0), bool(body.get("stream"))
        write = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[self.format]
        reply = write(turn, turn.reason or FINISHED[self.format], streams) if isinstance(turn, Turn) else turn
        if not streams:
            return httpx2.Response(200, json=reply)
        events = reply[:-1] if getattr(turn, "reason", "") == CLOSED else reply
        lines = [f"event: {each['type']}\n" if "type" in each else "" for each in events]
        text = "".join(f"{line}data: {json.dumps(each)}\n\n" for line, each in zip(lines, events, strict=True))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=text)

    def workflow(self, ask):
        """Makes `ask` the body of the run."""

        @self.app.workflow
        async def main():
            return await ask()

        self._main = main
        return self

    def run(self):
        return asyncio.run(self._main.run("r"))

    def failure(self):
        """The error that ends the run."""
        with pytest.raises(waypost.RunFailed) as raised:
            self.run()
        return raised.value.error
