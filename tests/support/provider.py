"""A strict model server on loopback, for the real SDKs. It speaks all three formats, and follows a script."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support.pairing import CHECKS

_FORMATS = {"completions": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}


def _reply(format, text, calls):
    """Every turn uses the same ids, as recorded models do."""
    calls = [(f"call_{n}", name, arguments) for n, (name, arguments) in enumerate(calls)]
    usage = {"input_tokens": 7, "output_tokens": 3}
    if format == "anthropic":
        usage |= {"input_tokens": 1, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
        uses = [{"type": "tool_use", "id": i, "name": name, "input": given} for i, name, given in calls]
        thought = {"type": "thinking", "thinking": "hm", "signature": "sealed"}
        content, reason = [thought, *(uses or [{"type": "text", "text": text}])], "tool_use" if uses else "end_turn"
        return {"role": "assistant", "content": content, "stop_reason": reason, "usage": usage}
    made = [(i, {"name": name, "arguments": json.dumps(given)}) for i, name, given in calls]
    if format == "openai-chat":
        uses = [{"id": i, "type": "function", "function": function} for i, function in made]
        message = {"role": "assistant", "content": text, "tool_calls": uses or None}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": {"total_tokens": 10}}
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    uses = [{"type": "function_call", "call_id": i, **function} for i, function in made]
    output = [{"type": "reasoning", "id": "r", "summary": []}, *(uses or [said])]
    return {"output": output, "status": "completed", "usage": usage | {"total_tokens": 10}}


class Cut(NamedTuple):
    """A turn that stops early. `why` replaces the format's usual word for running out of tokens."""

    turn: str | list
    written: int
    read: int = 10_000
    why: str | None = None

    def applied(self, format, reply):
        usage = {"input_tokens": self.read, "output_tokens": self.written}
        if format == "anthropic":
            return reply | {"stop_reason": self.why or "max_tokens", "usage": usage}
        total = {"total_tokens": self.read + self.written}
        if format == "openai-responses":
            details = {"reason": self.why or "max_output_tokens"}
            return reply | {"status": "incomplete", "incomplete_details": details, "usage": usage | total}
        reply["choices"][0]["finish_reason"] = self.why or "length"
        return reply | {"usage": {"prompt_tokens": self.read, "completion_tokens": self.written} | total}


_EVENTS = {
    "openai-chat": [
        {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "Hel"}}]},
        {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ],
    "openai-responses": [{"type": "response.created"}, {"type": "response.completed"}],
    "anthropic": [{"type": "message_start"}, {"type": "message_stop"}],
}


class Provider:
    """Each item of `script` is a turn: text, tools with their arguments, or a Cut. For a stream, a count of events."""

    def __init__(self):
        self.script, self.requests, self.faults = [], [], []
        self.most_characters, self.overflows, self.summaries = 10**9, 0, 0
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, body = provider._answer(_FORMATS[self.path.rpartition("/")[2]], request)
                self.send_response(status)
                self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
                self.end_headers()
                self.wfile.write((body if request.get("stream") else json.dumps(body)).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def _answer(self, format, request):
        messages = request.get("messages") or request["input"]
        try:
            CHECKS[format](messages)
        except (AssertionError, ValueError) as fault:
            self.faults.append((fault, messages))
            return 400, {"error": {"message": "the calls and results do not pair"}}
        if request.get("stream"):
            events = _EVENTS[format][: self.script.pop(0)]
            return 200, "".join(f"event: {e.get('type', 'message')}\ndata: {json.dumps(e)}\n\n" for e in events)
        if len(json.dumps(messages)) > self.most_characters:
            self.overflows += 1
            return 400, {"error": {"message": "prompt is too long", "code": "context_length_exceeded"}}
        if "tools" not in request:
            self.summaries += 1
            return 200, _reply(format, "So far, so good.", [])
        self.requests.append(request)
        item = self.script.pop(0)
        turn = item.turn if isinstance(item, Cut) else item
        reply = _reply(format, turn, []) if isinstance(turn, str) else _reply(format, None, turn)
        return 200, item.applied(format, reply) if isinstance(item, Cut) else reply

    def close(self):
        self._server.shutdown()
        self._server.server_close()
