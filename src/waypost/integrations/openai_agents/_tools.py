"""Steps, effects and workflows as the SDK's tools. The SDK's error handling must not swallow `Sealed`."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from agents import FunctionTool, ModelBehaviorError, RunContextWrapper, default_tool_error_function, function_tool
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.tool_guardrails import ToolGuardrailFunctionOutput, ToolOutputGuardrail, ToolOutputGuardrailData

from waypost._app.handles import definition_of
from waypost._context.tools import REFUSALS, Callee, is_one_call, refusal_text
from waypost._errors import Unstorable, UsageError
from waypost._runtime.extension import (
    ASYNC,
    Definition,
    FailOnError,
    StartingCaller,
    Watch,
    began_in_format_1,
    in_workflow,
    is_async,
    move_to,
)
from waypost.integrations._start_order import in_start_order
from waypost.integrations.openai_agents import _agent_runs, _media
from waypost.integrations.openai_agents._internals import agent_of_tool

_REPLAYABLE = "_waypost_replayable"
ALIAS = "_waypost_alias"
"""Marks a tool under a former name, which is not offered to the model."""
_ESCAPED = "_waypost_escaped"
"""Marks an error that came out of an inner tool, so the outer tool does not mistake it for bad arguments."""


def replayable(tool: FunctionTool | Callable[..., Any]) -> FunctionTool:
    """Declares that a tool is workflow code: it runs again on each replay, and acts only through steps and effects."""
    marked = copy.copy(tool) if isinstance(tool, FunctionTool) else function_tool(tool)
    setattr(marked, _REPLAYABLE, True)
    return marked


def definition_behind(tool: object) -> Definition | None:
    return definition_of(getattr(tool, "__wrapped__", None) if isinstance(tool, FunctionTool) else tool)


def can_replay(tool: FunctionTool) -> bool:
    return bool(is_prepared(tool) or definition_behind(tool) or agent_of_tool(tool) or hasattr(tool, _REPLAYABLE))


def is_prepared(tool: FunctionTool) -> bool:
    return isinstance(tool.on_invoke_tool, _Invoker)


def prepared(tool: Any) -> Any:
    """Returns a copy of the tool that is safe to run in a workflow.

    The SDK passes even a cancellation, and therefore `Sealed`, to a tool's `failure_error_function`. So the copy has no
    such function, and `_text_for` decides which errors reach the user's.
    """
    definition = definition_behind(tool)
    if definition and not isinstance(tool, FunctionTool):
        callee = Callee(tool, definition.home.codec)
        tool, blocks = _tool_of(callee, definition), callee.blocks
    elif isinstance(tool, FunctionTool) and not is_prepared(tool):
        blocks = hasattr(tool, "__wrapped__") and not is_async(tool.__wrapped__)
    else:
        return tool
    on_failure: Any = functools.partial(_text_for, tool, definition)
    inner = set_function_tool_failure_error_function(copy.copy(tool), on_failure)
    outer = set_function_tool_failure_error_function(copy.copy(tool), None)
    outer.on_invoke_tool = _Invoker(inner, definition, blocks)
    if guardrails := tool.tool_output_guardrails:
        outer.tool_output_guardrails = [_with_notice_on_rejection(guardrail) for guardrail in guardrails]
    return outer


def with_aliases(tools: list[Any]) -> list[Any]:
    """Adds a copy of each renamed tool under each former name, for the calls that a model made before the rename."""
    by_name = {tool.name: tool for tool in tools}
    aliases = []
    for tool in tools:
        invoker = getattr(tool, "on_invoke_tool", None)
        definition = invoker._definition if isinstance(invoker, _Invoker) else None
        for name in definition.names[1:] if definition else ():
            if by_name.setdefault(name, alias := copy.copy(tool)) is alias:
                alias.name = name
                setattr(alias, ALIAS, True)
                aliases.append(alias)
    return tools + aliases


def _is_model(step: str) -> bool:
    return step.startswith("openai_agents.")


def _with_notice(told: Any, watch: Watch) -> Any:
    """Appends the notice of lost effects to a text that the model gets in place of a tool's result."""
    notice = watch.notice(_is_model)
    return f"{told}\n\n{notice}" if notice and isinstance(told, str) else told


def _with_notice_on_rejection(guardrail: ToolOutputGuardrail[Any]) -> ToolOutputGuardrail[Any]:
    """Wraps an output guardrail. Rejecting a tool's result does not undo its effects, so the model is told of them."""

    async def run(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
        verdict, watch = await guardrail.run(data), _agent_runs.current().tools.get(data.context.tool_call_id)
        if watch and not watch.failed and verdict.behavior["type"] == "allow":
            watch.reported()
        if watch is None or verdict.behavior["type"] != "reject_content":
            return verdict
        message = _with_notice(verdict.behavior["message"], watch)
        return dataclasses.replace(verdict, behavior={"type": "reject_content", "message": message})

    return ToolOutputGuardrail(run, guardrail.get_name())


def _refusals(definition: Definition | None) -> tuple[type[Exception], ...]:
    return (*REFUSALS, *getattr(definition, "rejections", ()))


def _tool_of(callee: Callee, definition: Definition) -> FunctionTool:
    async def invoke(ctx: ToolContext[Any], arguments: str) -> Any:
        try:
            function = callee.bound(arguments)
        except ValueError as misfit:
            return str(misfit)
        try:
            result = await (asyncio.to_thread(function) if callee.blocks else function())
            # Format 1 recorded the model's input with images as JSON, and a replay compares that input.
            is_media = _media.has_media(result) and not began_in_format_1(in_workflow(name).execution)
            return result if is_media else callee.text_of(result)
        except Exception as error:  # handle it as `function_tool` does
            if (told := await _text_for(tool, definition, ctx, error)) is None:
                raise
            return told

    name, description, schema = callee.described
    tool = FunctionTool(name, description, schema, invoke, strict_json_schema=False)
    return tool


def _is_misfit(tool: FunctionTool, error: Exception) -> bool:
    """Whether the SDK refused this tool's arguments, so that the tool has not run."""
    is_own = isinstance(error, ModelBehaviorError) and not hasattr(error, _ESCAPED)
    return is_own and str(error).startswith(f"Invalid JSON input for tool {tool.name}")


async def _text_for(
    tool: FunctionTool, definition: Definition | None, ctx: RunContextWrapper[Any], error: Exception
) -> str | None:
    """The text that the tool's `failure_error_function` gives the model, or None if the error must be raised."""
    in_workflow(tool.name).execution.check()
    if isinstance(error, (*_refusals(definition), UsageError, Unstorable)):
        return None
    changed_nothing = _is_misfit(tool, error) or (definition and definition.kind == "step")
    if not changed_nothing and resolve_function_tool_failure_error_function(tool) is default_tool_error_function:
        return None  # the tool may have paid before it failed, and a model that hears "an error occurred" tries again
    if watch := _agent_runs.current().tools.get(getattr(ctx, "tool_call_id", "")):
        watch.failed = True
    return await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=ctx, error=error)


class _ThreadCaller(StartingCaller):
    """The Caller of a sync tool's thread.

    It reports the thread's calls to the task that awaits it, which cannot see the thread's context variables.
    """

    reached = 0

    def passed(self, number: int, here: object = None) -> None:
        super().passed(number, here)
        self.reached = number
        successor = _ThreadCaller(*in_workflow("A tool"))
        successor.__dict__ = self.__dict__  # shared, so that its later calls are seen too
        move_to(successor)


class _Invoker:
    def __init__(self, tool: FunctionTool, definition: Definition | None, blocks: bool) -> None:
        self._tool, self._refusals, self._blocks = tool, _refusals(definition), blocks
        self._definition = definition

    async def __call__(self, ctx: ToolContext[Any], arguments: str) -> Any:
        agent_run = _agent_runs.current()
        agent_run.ran.add(ctx.tool_call_id)
        try:
            return await self._watched(agent_run, ctx, arguments)
        except self._refusals as refusal:
            return refusal_text(refusal, whole=is_one_call(self._definition))
        except ModelBehaviorError as error:
            if _is_misfit(self._tool, error):
                agent_run.ran.discard(ctx.tool_call_id)
            setattr(error, _ESCAPED, True)
            raise
        finally:
            agent_run.note()
            in_workflow(self._tool.name).execution.check()  # the tool may have caught Sealed

    async def _watched(self, agent_run: _agent_runs.AgentRun, ctx: ToolContext[Any], arguments: str) -> Any:
        name = self._tool.name
        watch = agent_run.tools[ctx.tool_call_id] = Watch(in_workflow(name), f"the tool {name}", arguments)
        watch.asked_at = agent_run.answered_at
        if agent_run.watch and ctx.agent:  # a handoff may have changed the agent since the run started
            agent_run.watch.reader = f"the agent {ctx.agent.name}"
        async with FailOnError(watch):
            with agent_run.watch or contextlib.nullcontext(), watch:
                if self._blocks:
                    result = await self._in_order(agent_run, ctx, arguments)
                else:
                    result = await self._tool.on_invoke_tool(ctx, arguments)
        if watch.failed:  # its `failure_error_function` has supplied the result
            await watch.fail(ASYNC)
            return _with_notice(result, watch)
        if not self._tool.tool_output_guardrails:
            watch.reported()
        return result

    async def _in_order(self, agent_run: _agent_runs.AgentRun, ctx: ToolContext[Any], arguments: str) -> Any:
        """Runs a sync tool, after the previous call of the same tool has been counted."""
        caller = _ThreadCaller(*in_workflow(self._tool.name))
        try:
            async with in_start_order(agent_run.start_locks[self._tool.name], caller):
                return await self._tool.on_invoke_tool(ctx, arguments)
        finally:
            agent_run.note(caller.reached)
