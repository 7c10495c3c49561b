"""Which tools may run in a workflow, how they start, and what the model hears of a refusal."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from pydantic_ai import FunctionToolset, ModelRetry, RunContext, ToolFailed, ToolsetTool, WrapperToolset

from waypost._context.tools import REFUSALS, is_one_call, refusal_text
from waypost._errors import UsageError
from waypost._runtime.extension import Definition, StartingCaller, in_workflow
from waypost.integrations._start_order import in_start_order
from waypost.integrations.pydantic_ai import _losses
from waypost.integrations.pydantic_ai._internals import function_schema, source_tool

Role: TypeAlias = Literal["step", "workflow"]

ALIAS = "waypost.alias"
"""In the metadata of a tool under a former name, which is not offered to the model."""


def _timeout(tool: ToolsetTool[Any]) -> float | None:
    """The tool's timeout, or else its toolset's. That toolset may be behind a wrapper that renames the tool."""
    found = [tool.tool_def.timeout]
    source_tool(tool).toolset.apply(lambda leaf: found.append(getattr(leaf, "timeout", None)))
    return next((each for each in found if each is not None), None)


def _definition(schema: Any) -> Definition | None:
    definition = getattr(getattr(schema, "function", None), "_waypost", None)
    return definition if isinstance(definition, Definition) else None


class Rules:
    """Decides whether a tool runs as a step or as workflow code, and refuses one that is safe as neither."""

    def __init__(self, plain_tools: Mapping[str, Role] | Role) -> None:
        self._named = dict(plain_tools) if isinstance(plain_tools, Mapping) else {"*": plain_tools}
        if odd := [role for role in self._named.values() if role not in ("step", "workflow")]:
            raise UsageError(f'plain_tools= gives "step" or "workflow", for all or by name, and not {odd[0]!r:.60}.')

    def declared(self, name: str) -> Role | None:
        return self._named.get(name, self._named.get("*"))

    def role(self, name: str, tool: ToolsetTool[Any]) -> Role:
        return self._checked(name, function_schema(tool), tool.tool_def.durable, _timeout(tool))

    def check(self, toolset: object) -> None:
        """Checks the tools that are known before the agent runs."""
        if isinstance(toolset, FunctionToolset):
            for name, tool in toolset.tools.items():
                self._checked(name, tool.function_schema, tool.durable, tool.timeout or toolset.timeout)

    def _checked(self, name: str, schema: Any, durable: bool | None, timeout: float | None) -> Role:
        definition = _definition(schema)
        role = "workflow" if definition or durable is False else self.declared(name)
        if role is None:
            raise UsageError(
                f"The tool {name} is neither a step nor an effect, so every resume would run it again. Declare it with "
                f"@app.effect or @app.step. Or give WaypostDurability plain_tools={{{name!r}: 'step'}} if it is safe "
                f"to run twice, or {{{name!r}: 'workflow'}} if it only calls steps, effects and agents."
            )
        if timeout is not None and role != "step":
            raise UsageError(
                f"The tool {name} has a timeout= or tool_timeout= of Pydantic AI's, which would tell the model to try "
                "again while a call is being sent or awaits approval. Give timeout= to @app.effect or @app.step."
            )
        if definition and definition.streams:
            raise UsageError(f"The step {definition.name} streams, and a tool has one result.")
        if definition and schema.takes_ctx and (first := definition.signature.names[0]) not in definition.unrecorded:
            raise UsageError(f"The tool {name} takes a RunContext, which cannot be stored: add unrecorded=[{first!r}].")
        return role


@dataclass
class Tools(WrapperToolset[Any]):
    """Wraps each leaf toolset, so it sees a tool's error before any wrapper or hook can handle it."""

    rules: Rules
    can_record: bool
    turn: asyncio.Lock

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        for name, tool in tools.items():
            if tool.tool_def.kind != "external" and self.rules.role(name, tool) == "step" and not self.can_record:
                raise UsageError(
                    f"plain_tools= can make a step of {name} only in a FunctionToolset or MCPToolset that the agent "
                    "was built with. Move it to one, or declare it with @app.step."
                )
        aliases = {}
        for tool in tools.values():  # for the calls that a model made before the tool was renamed
            for former in getattr(_definition(function_schema(tool)), "names", ())[1:]:
                metadata = {**(tool.tool_def.metadata or {}), ALIAS: True}
                aliases[former] = replace(tool, tool_def=replace(tool.tool_def, name=former, metadata=metadata))
        return tools | {former: alias for former, alias in aliases.items() if former not in tools}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        schema, role = function_schema(tool), self.rules.role(name, tool)  # a wrapper may have added a timeout since
        in_thread = schema and not schema.is_async and role == "workflow"
        refusals: tuple[type[Exception], ...] = (*REFUSALS, *getattr(_definition(schema), "rejections", ()))

        async def call() -> Any:
            if not in_thread:
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)
            async with in_start_order(self.turn, StartingCaller(*in_workflow("A tool"))):
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        try:
            return await _losses.call_tool(ctx, name, tool_args, call)
        except (ModelRetry, ToolFailed):
            raise
        except refusals as refusal:
            text = refusal_text(refusal, whole=is_one_call(_definition(schema)))
            raise ToolFailed(text) from refusal  # ModelRetry would end the agent run at the second refusal
