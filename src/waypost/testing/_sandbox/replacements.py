"""Stands in for the function of a step, an effect or a workflow, and for the model of a tool loop."""

import contextlib
import functools
import inspect
import itertools
import json
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from unittest import mock

from waypost._errors import UsageError
from waypost._runtime.declarations.base import Definition
from waypost._runtime.declarations.signatures import Hook, Signature, is_async

Reply: TypeAlias = str | Mapping[str, Mapping[str, Any]] | Sequence[Mapping[str, Mapping[str, Any]]] | Exception


def replace(
    holder: Definition | Hook, name: str, replacement: Callable[..., Any], undo: contextlib.ExitStack
) -> list[dict[str, Any]]:
    """Replaces `holder.function` until `undo` closes. Returns a list that gets the arguments of each call."""
    original, made = holder.function, list[dict[str, Any]]()
    signature = Signature(original, name)
    _check(replacement, signature, may_be_async=holder.is_async)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        made.append(dict(signature.bind(args, kwargs)))
        return replacement(*args, **kwargs)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        result = blocking(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from blocking(*args, **kwargs)

    async def async_stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if isinstance(chunks := await asynchronous(*args, **kwargs), AsyncIterable):
            async for chunk in chunks:
                yield chunk
        else:
            for chunk in chunks:
                yield chunk

    streams = isinstance(holder, Definition) and holder.streams
    kinds: list[Callable[..., Any]] = [stream, async_stream] if streams else [blocking, asynchronous]
    undo.enter_context(mock.patch.object(holder, "function", functools.wraps(original)(kinds[holder.is_async])))
    return made


def _check(replacement: Callable[..., Any], original: Signature, *, may_be_async: bool) -> None:
    if not callable(replacement):
        raise UsageError(f"The replacement of {original.name} is a function, not {replacement!r:.60}; or use returns=.")
    if not may_be_async and (is_async(replacement) or inspect.isasyncgenfunction(replacement)):
        raise UsageError(f"{original.name} is a plain `def`, so its replacement cannot be `async def`.")
    try:
        own = inspect.signature(replacement)
    except ValueError:  # some built-in functions have none
        return
    for names in (original.required, original.names):
        for args, kwargs in ((names, {}), ((), dict.fromkeys(names))):
            with contextlib.suppress(TypeError):
                own.bind(*args, **kwargs)
                return
    if not (original.rest or original.spread):
        raise UsageError(
            f"The replacement of {original.name} takes {own}, but must take ({', '.join(original.names)})."
        )


def replace_model(loop: Any, replies: Sequence[Reply], undo: contextlib.ExitStack) -> list[list[dict[str, Any]]]:
    """Has a tool loop get these replies in place of responses. Returns a list that gets each request's messages."""
    left, requests, ids = deque(map(_checked, replies)), list[list[dict[str, Any]]](), itertools.count(1)

    async def send(_: object, format: str, __: object, messages: list[Any], tools: list[Any], ___: object) -> Any:
        if not tools:  # only the request for a summary has none
            return _response(format, "The earlier messages are left out in this test.", [])
        requests.append(list(messages))
        if not left:
            raise UsageError(f"{loop._name} has asked its model again, but the test gave only {len(replies)} replies.")
        if isinstance(reply := left.popleft(), Exception):
            raise reply
        if isinstance(reply, str):
            return _response(format, reply, [])
        return _response(format, None, [(f"call_{next(ids)}", name, arguments) for name, arguments in reply])

    undo.enter_context(mock.patch.object(loop, "_send", send))
    return requests


def _checked(reply: Reply) -> str | Exception | list[tuple[str, str]]:
    if isinstance(reply, str | Exception):
        return reply
    parts: Sequence[Any] = reply if isinstance(reply, Sequence) else [reply]
    if parts and all(isinstance(part, Mapping) and part for part in parts):
        calls = [call for part in parts for call in part.items()]
        with contextlib.suppress(TypeError):
            if all(isinstance(name, str) and isinstance(arguments, Mapping) for name, arguments in calls):
                return [(name, json.dumps(dict(arguments))) for name, arguments in calls]
    raise UsageError(
        f'A reply is a text, {{"tool": {{its arguments as JSON}}}}, a list of those, or an error; not {reply!r:.80}.'
    )


def _response(format: str, text: str | None, calls: list[tuple[str, str, str]]) -> dict[str, Any]:
    """The body that a provider would send. Each of `calls` is an id, a tool's name and JSON."""
    if format == "anthropic":
        uses = [{"type": "tool_use", "id": id, "name": name, "input": json.loads(given)} for id, name, given in calls]
        content = uses or [{"type": "text", "text": text}]
        return {"role": "assistant", "content": content, "stop_reason": "tool_use" if calls else "end_turn"}
    if "responses" in format:
        items = [
            {"type": "function_call", "call_id": id, "name": name, "arguments": given} for id, name, given in calls
        ]
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        return {"status": "completed", "output": items or [said]}
    asked = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": given}} for id, name, given in calls
    ]
    message = {"role": "assistant", "content": text} | ({"tool_calls": asked} if calls else {})
    return {"choices": [{"message": message, "finish_reason": "tool_calls" if calls else "stop"}]}
