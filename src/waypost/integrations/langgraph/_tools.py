"""Steps and effects as the tools of a ToolNode."""

import dataclasses
import functools
import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import Any
from zlib import crc32

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from waypost._context.tools import REFUSALS, is_one_call, refusal_text
from waypost._errors import UsageError
from waypost._journal import report
from waypost._runtime.extension import (
    ASYNC,
    BLOCKING,
    Caller,
    Driver,
    PlaceSwitch,
    current_place,
    framework_scopes,
    has_unclaimed_effects,
)
from waypost.integrations.langgraph._model_turns import failure_of
from waypost.integrations.langgraph._tasks import node_at

Result = ToolMessage | Command[Any]


def wrap_tool_call(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Result]) -> Result:
    """For `ToolNode(wrap_tool_call=)`. If a call is refused, the model gets the reason as the tool's result."""
    return BLOCKING.run(_call(BLOCKING, request, execute))


async def awrap_tool_call(request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Result]]) -> Result:
    """For `ToolNode(awrap_tool_call=)`."""
    return await _call(ASYNC, request, execute)


async def _call(driver: Driver, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Result:
    here, call = current_place(), request.tool_call
    if request.tool is None and (renamed := _renamed_tool(request)):
        request = dataclasses.replace(request, tool=renamed)
    definition = _definition(request.tool)
    if isinstance(here, Caller):
        here = _caller_for(request, here)
        if request.tool and definition is None:
            _warn(call["name"])
    turn = _turn_of(request)
    failure = failure_of(turn) if isinstance(turn, AIMessage) and turn.tool_calls else None
    # Release 0.1.0 ran such tools. If this one has acted, it is replayed, so that the model hears what stands.
    if failure and not (isinstance(here, Caller) and has_unclaimed_effects(here.execution, here.scope)):
        # The turn is in a checkpoint by now, so an error would come again on every resume.
        text = refusal_text(failure, whole=True)
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
    with PlaceSwitch(here):
        outcome = await driver.invoke(functools.partial(execute, request))
    if outcome.error and isinstance(outcome.error, (*REFUSALS, ToolException, *getattr(definition, "rejections", ()))):
        text = refusal_text(outcome.error, whole=is_one_call(definition))
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")
    result: Result = outcome.unwrap()
    return result


def _definition(tool: object) -> Any:
    return getattr(getattr(tool, "coroutine", None) or getattr(tool, "func", None), "_waypost", None)


def _renamed_tool(request: ToolCallRequest) -> Any:
    """The tool that has the called name in its `formerly=`, if any."""
    name, tools = request.tool_call["name"], getattr(request.runtime, "tools", ())
    return next((tool for tool in tools if name in getattr(_definition(tool), "names", ())), None)


def advise(error: BaseException) -> None:
    """Adds advice to a refusal that came out of a ToolNode, which happens only if the node lacks our wrapper."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, REFUSALS) and ToolCallRequest.__module__ in modules:
        error.add_note(
            f"{report.ADVICE}The model would have been told of this by WaypostMiddleware() in create_agent, or by "
            "wrap_tool_call= and awrap_tool_call= of a ToolNode."
        )


def _caller_for(request: ToolCallRequest, caller: Caller) -> Caller:
    call, node = request.tool_call, node_at(caller)
    if node is None:
        raise UsageError(f"The tool {call['name']} was called by a bare graph; call WaypostGraph(graph) instead.")
    # A retry is recognised by its config object. Middleware may copy the request, the call and the runtime for each
    # try, but the copies share that object.
    config = request.runtime.config
    scope = f"{caller.scope}t{crc32(call['name'].encode(errors='replace')):x}.{_index_among_same_tool(request)}/"
    if any(config is earlier and scope == its_scope for earlier, its_scope in node.tool_calls):
        framework_scopes.reopen(caller.execution, framework_scopes.Task(f"the tool {call['name']}", scope), ())
    node.tool_calls.append((config, scope))
    return caller._replace(scope=scope)


def _turn_of(request: ToolCallRequest) -> Any:
    """The model's latest message, or None if the state has none."""
    state = request.state
    held = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
    messages = held if isinstance(held, list) else []
    return next((each for each in reversed(messages) if hasattr(each, "tool_calls")), None)


def _index_among_same_tool(request: ToolCallRequest) -> int:
    """How many calls of the same tool come before this one in the model's message.

    The order in which their threads start is not repeatable, so it cannot be used to number them.
    """
    call = request.tool_call
    asked: list[Any] = getattr(_turn_of(request), "tool_calls", [])
    same_tool = [each for each in asked if each["name"] == call["name"]]
    found = [at for at, each in enumerate(same_tool) if each is call]
    return next(iter(found), same_tool.index(call) if call in same_tool else 0)


@functools.cache
def _warn(name: str) -> None:
    logging.getLogger("waypost").warning(
        "The tool %s is neither a step nor an effect, so a resume may run it again. That is safe only if all that it "
        "does to the world is done by effects that it calls.",
        name,
    )
