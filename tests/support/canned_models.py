"""The real SDKs over a transport that opens no socket and gives prepared bodies."""

import json

import anthropic
import httpx2
import openai

FORMATS = ("openai-chat", "openai-responses", "anthropic")


def client(format, answer, *, is_async=False):
    """`answer` gets the JSON of each request, and returns a body or an HTTP response."""

    def handle(request):
        body = answer(json.loads(request.content or "{}") | {"timeout": request.extensions["timeout"]})
        return body if isinstance(body, httpx2.Response) else httpx2.Response(200, json=body)

    prefix = "Async" * is_async
    kind = getattr(anthropic, f"{prefix}Anthropic") if format == "anthropic" else getattr(openai, f"{prefix}OpenAI")
    http = getattr(httpx2, f"{prefix}Client")(transport=httpx2.MockTransport(handle))
    return kind(api_key="key", base_url="http://127.0.0.1", http_client=http)


def body(format, text=None, calls=(), *, reason=None, read=10, written=20):
    """A response with this text and these calls, each a name and its arguments."""
    usage = {"input_tokens": read, "output_tokens": written}
    calls = [(f"call_{n}", name, given) for n, (name, given) in enumerate(calls)]
    if format == "anthropic":
        uses = [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
        content = [{"type": "text", "text": text}] * (text is not None) + uses
        reason = reason or ("tool_use" if calls else "end_turn")
        return {"role": "assistant", "content": content, "stop_reason": reason, "usage": usage}
    made = [(id, {"name": name, "arguments": json.dumps(given)}) for id, name, given in calls]
    if format == "openai-chat":
        uses = [{"id": id, "type": "function", "function": function} for id, function in made]
        message = {"role": "assistant", "content": text, "tool_calls": uses or None}
        choice = {"message": message, "finish_reason": reason or ("tool_calls" if calls else "stop")}
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {"choices": [choice], "usage": usage}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    uses = [{"type": "function_call", "call_id": id, **function} for id, function in made]
    ending = {"status": reason or "completed"}
    if reason in ("max_output_tokens", "max_messages", "content_filter", "steered", "reasoning_deadline_exceeded"):
        ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    elif reason not in (None, "completed", "failed", "in_progress", "cancelled", "queued", "incomplete"):
        ending = {"status": "failed", "error": {"code": reason, "message": "No."}}
    return {"id": "r", "output": [said] * (text is not None) + uses, "usage": usage, **ending}


def messages_of(request):
    return request.get("messages") or request["input"]


def is_summary(request):
    return "Summarise this conversation" in json.dumps(request)
