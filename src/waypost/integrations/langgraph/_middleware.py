"""Middleware for LangChain's `create_agent`: `wrap_tool_call`, and a check of each of the model's turns."""

import asyncio
import functools
import itertools
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from waypost._errors import TurnFailed
from waypost._policy import classes, stop_reasons
from waypost._policy.classes import ErrorClass
from waypost._policy.retries import Retry
from waypost._runtime.extension import ASYNC, BLOCKING, Driver
from waypost.integrations.langgraph import _model_turns, _tools
from waypost.integrations.langgraph._tools import Result

_MOST_PAUSES = 20


class WaypostMiddleware(AgentMiddleware[Any, Any]):
    """Tells the model of a call that was refused, and raises TurnFailed for a turn that the model did not finish.

    Put it last, so that no middleware retries such a call, and a fallback sees such a turn as an error. `retries` is
    for the passing failures that the model's client does not retry, because they come with the status 200.
    """

    def __init__(self, *, retries: int | Retry = 3) -> None:
        super().__init__()
        self._retry = retries if isinstance(retries, Retry) else Retry(retries)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Result]) -> Result:
        return _tools.wrap_tool_call(request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Result]]
    ) -> Result:
        return await _tools.awrap_tool_call(request, handler)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return BLOCKING.run(self._turn(BLOCKING, request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await self._turn(ASYNC, request, handler)

    async def _turn(self, driver: Driver, request: ModelRequest[Any], handler: Any) -> ModelResponse[Any]:
        """Asks until the turn has finished. A paused one goes on when the model is sent what it has said so far."""
        said: list[Any] = []
        for _ in range(_MOST_PAUSES):
            asking = request.override(messages=[*request.messages, *said]) if said else request
            response = await self._reply(driver, functools.partial(handler, asking))
            said += response.result
            if not any(map(_model_turns.is_paused, _replies(response.result))):
                return ModelResponse(said, response.structured_response)
        raise stop_reasons.failure(stop_reasons.Stop.FAILED, "pause_turn", f"It paused {_MOST_PAUSES} times")

    async def _reply(self, driver: Driver, ask: Callable[[], Any]) -> ModelResponse[Any]:
        started, failures = time.monotonic(), itertools.count(1)
        while True:
            before = _model_turns.is_checked_by_caller.set(True)
            try:
                outcome = await driver.invoke(ask)
            finally:
                _model_turns.is_checked_by_caller.reset(before)
            error = _as_turn_failure(outcome.error) if outcome.error else _failure_in(outcome.value)
            if error is None:
                response: ModelResponse[Any] = outcome.value
                return response
            again = self._retry._pause(
                _classify(error),
                failures=next(failures),
                elapsed_seconds=time.monotonic() - started,
                told_seconds=None,
                chance=random.random(),
            )
            if again is None:
                raise error
            await driver.invoke(functools.partial(time.sleep if driver is BLOCKING else asyncio.sleep, again[1]))


def _replies(messages: list[BaseMessage]) -> list[AIMessage]:
    return [message for message in messages if isinstance(message, AIMessage)]


def _failure_in(response: ModelResponse[Any]) -> TurnFailed | None:
    unpaused = (message for message in _replies(response.result) if not _model_turns.is_paused(message))
    return next(filter(None, map(_model_turns.failure_of, unpaused)), None)


def _as_turn_failure(error: BaseException) -> BaseException:
    """`ChatOpenAI` raises the error inside a reply as a plain ValueError, with its fields or only their text."""
    if type(error) is not ValueError or len(error.args) != 1:
        return error
    found = re.match(r"ResponseError\(code='(\w+)'|(rate_limit_exceeded): ", str(error))
    body = {"code": found[1] or found[2], "message": str(error)} if found else error.args[0]
    if not (isinstance(body, dict) and "message" in body):
        return error
    failure = stop_reasons.reported(body)
    failure.__cause__ = error
    return failure


def _classify(error: BaseException) -> ErrorClass:
    if not isinstance(error, TurnFailed) and getattr(error, "status_code", None) not in (None, 200):
        return ErrorClass.PERMANENT  # the model's client has retried it already
    return ErrorClass.TRANSIENT if getattr(error, "is_retryable", False) else classes.classify(error)
