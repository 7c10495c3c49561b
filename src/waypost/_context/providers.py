"""How the tool loop calls the `openai` and `anthropic` clients, in each format. Neither package is imported."""

import json
import re
from typing import Any, NamedTuple

from waypost._context.formats import Message
from waypost._context.media import is_document
from waypost._context.replies import ToolCall, Usage

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_USUAL_LIMIT_TOKENS = 4096
_NOT_FOR_SUMMARIES = re.compile(
    r".*tool.*|function.*|mcp_servers|web_search_options|container|context_management"  # what the model may do
    r"|.*format|guided_.*|structured_outputs|json_schema|grammar|stop|stop_sequences|logit_bias"  # the answer's form
    r"|prediction|n|modalities|audio|system|instructions|prompt|conversation|previous_response_id"
)
_NESTED_OPTIONS = ("extra_body", "text", "output_config")
_MISTRAL_MODELS = re.compile(r"[sx]tral", re.IGNORECASE)
_SDK_TIMEOUT_SECONDS = 600
_SLOWEST_TOKENS_PER_SECOND = 35


class Tool(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]


class Result(NamedTuple):
    """What a tool call gave, for the model. `media` are the URLs of images and PDFs."""

    text: str
    failed: bool = False
    media: tuple[str, ...] = ()


def for_summary(options: dict[str, Any], least_tokens: int = 0) -> dict[str, Any]:
    """The options without those that shape the loop's answers, and with limits of at least `least_tokens`."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name in _NESTED_OPTIONS and isinstance(value, dict):
            kept |= {name: inner} if (inner := for_summary(value, least_tokens)) else {}
        elif name in _LIMITS and type(value) is int:
            kept[name] = max(value, least_tokens)
        elif not _NOT_FOR_SUMMARIES.fullmatch(name):
            kept[name] = value
    return kept


def output_limit(options: dict[str, Any]) -> int | None:
    """The most tokens that the request lets the model write."""
    given = {**options, **(options.get("extra_body") or {})}
    return min((given[name] for name in _LIMITS if type(given.get(name)) is int), default=None)


def stopped_short_of_limit(usage: Usage, options: dict[str, Any]) -> bool:
    """Whether a reply that ran out of tokens must have filled the window, which a compaction would fix.

    Servers give the same stop reason for a full window and for the output limit. So we assume a full window only if
    the output is well below that limit. If the request sets none, we assume at least `_USUAL_LIMIT_TOKENS`.
    """
    limit = output_limit(options) or _USUAL_LIMIT_TOKENS
    return 0 <= usage.total - usage.read < min(limit * 0.9, usage.read)


def has_alternatives(options: dict[str, Any]) -> bool:
    """Whether the request asks for several choices, each of which is then a whole turn."""
    return {**options, **(options.get("extra_body") or {})}.get("n") not in (None, 1)


def _file(url: str) -> Message:
    return {"filename": "document.pdf", "file_data": url}


def _sendable(call: Message) -> Message:
    """vLLM, llama.cpp and gateways parse the arguments of earlier calls, and refuse a request with broken ones."""
    try:
        is_object = isinstance(json.loads(call.get("arguments", "")), dict)
    except (ValueError, TypeError, RecursionError):
        is_object = False
    return call if is_object else call | {"arguments": "{}"}


class Provider:
    defaults: tuple[tuple[str, Any], ...] = ()
    """The options that the API requires."""

    def send(
        self, client: Any, messages: list[Message], tools: list[Tool], system: str | None, options: dict[str, Any]
    ) -> Any:
        """The response, or an awaitable of it."""
        raise NotImplementedError

    def result(self, call: ToolCall, result: Result) -> Message:
        raise NotImplementedError


class OpenAIChat(Provider):
    def send(
        self, client: Any, messages: list[Message], tools: list[Tool], system: str | None, options: dict[str, Any]
    ) -> Any:
        described = [
            {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
            for name, text, schema in tools
        ]
        sent: list[Message] = [{"role": "system", "content": system}] if system else []
        is_mistral = bool(_MISTRAL_MODELS.search(str(options["model"])))
        thinks = any("reasoning_content" in message for message in messages)
        for message in map(dict, messages):
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    call | {"function": _sendable(call["function"])} if "function" in call else call for call in calls
                ]
                if thinks:  # DeepSeek then demands the field of every turn that calls tools
                    message["reasoning_content"] = message.get("reasoning_content") or ""
            if is_mistral:  # it refuses that field, and a user's message straight after a tool's
                message.pop("reasoning_content", None)
                if message["role"] == "user" and sent and sent[-1]["role"] == "tool":
                    sent.append({"role": "assistant", "content": "I have the results."})
            sent.append(message)
        return client.chat.completions.create(messages=sent, **options, **{"tools": described} if tools else {})

    def result(self, call: ToolCall, result: Result) -> Message:
        shown = [
            {"type": "file", "file": _file(url)}
            if is_document(url)
            else {"type": "image_url", "image_url": {"url": url}}
            for url in result.media
        ]
        content = [{"type": "text", "text": result.text}, *shown] if shown else result.text
        return {"role": "tool", "tool_call_id": call.id, "content": content}


class OpenAIResponses(Provider):
    def send(
        self, client: Any, messages: list[Message], tools: list[Tool], system: str | None, options: dict[str, Any]
    ) -> Any:
        described = [
            {"type": "function", "name": name, "description": text, "parameters": schema, "strict": False}
            for name, text, schema in tools
        ]
        given = {name: value for name, value in {"tools": described, "instructions": system}.items() if value}
        sent = [_sendable(item) if item.get("type") == "function_call" else item for item in messages]
        if options.get("store") is False:  # the server would look for reasoning that is only an id, and find none
            sent = [i for i in sent if i.get("type") != "reasoning" or i.get("encrypted_content") or i.get("content")]
        return client.responses.create(input=sent, **options, **given)

    def result(self, call: ToolCall, result: Result) -> Message:
        shown = [
            {"type": "input_file", **_file(url)} if is_document(url) else {"type": "input_image", "image_url": url}
            for url in result.media
        ]
        output = [{"type": "input_text", "text": result.text}, *shown] if shown else result.text
        return {"type": "function_call_output", "call_id": call.id, "output": output}


class Anthropic(Provider):
    defaults = (("max_tokens", _USUAL_LIMIT_TOKENS),)

    def send(
        self, client: Any, messages: list[Message], tools: list[Tool], system: str | None, options: dict[str, Any]
    ) -> Any:
        described = [{"name": name, "description": text, "input_schema": schema} for name, text, schema in tools]
        given: dict[str, Any] = {name: value for name, value in {"tools": described, "system": system}.items() if value}
        # Under its default timeout the SDK refuses a request that might take longer, so allow the time that it needs.
        if "timeout" not in options and getattr(client.timeout, "read", None) == _SDK_TIMEOUT_SECONDS:
            seconds = max(_SDK_TIMEOUT_SECONDS, options["max_tokens"] / _SLOWEST_TOKENS_PER_SECOND)
            given["timeout"] = type(client.timeout)(**client.timeout.as_dict() | {"read": seconds})
        return client.messages.create(messages=messages, **options, **given)

    def result(self, call: ToolCall, result: Result) -> Message:
        shown = [
            {"type": "document" if is_document(url) else "image", "source": self._source(url)} for url in result.media
        ]
        content = [{"type": "text", "text": result.text}, *shown] if shown else result.text
        block = {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result.failed}
        return {"role": "user", "content": [block]}

    def _source(self, url: str) -> Message:
        if not url.startswith("data:"):
            return {"type": "url", "url": url}
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        return {"type": "base64", "media_type": media_type, "data": data}


BY_FORMAT = {"openai-chat": OpenAIChat(), "openai-responses": OpenAIResponses(), "anthropic": Anthropic()}
