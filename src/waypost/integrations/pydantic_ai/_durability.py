"""The capability that ties an agent to the run that calls it."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
)
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, WrapModelRequestHandler, WrapRunHandler
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.tools import AgentDepsT

from waypost._app.app import App
from waypost._errors import UsageError
from waypost._policy.breakers import Breaker
from waypost._policy.durations import Duration
from waypost._policy.retries import Retry
from waypost._runtime.extension import Caller, Inside, Sealed, current_place, report_model, sleep, spend, uuid
from waypost.integrations.pydantic_ai import _losses, _turns
from waypost.integrations.pydantic_ai._steps import Steps, policy
from waypost.integrations.pydantic_ai._tools import ALIAS, Role, Rules, Tools


class WaypostDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """In a workflow, records an agent's model requests as steps, and lets it use steps and effects as tools.

    `retries`, `timeout` and `breaker` are those of a step, for model requests. Any other tool is refused unless
    `plain_tools` says, for all or by name, that it is a `"step"` (safe to run twice) or `"workflow"` code (it only
    calls steps, effects and agents). `models`, `event_stream_handler` and `name` are Pydantic AI's.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="Waypost",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=durable.JSON_CODEC,
        # Wrapping a dynamic toolset would hide which of its tools are effects.
        wrapped_toolset_kinds=frozenset({"function", "mcp"}),
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-in-durable-unit"},
        control_flow_error_types=(Sealed,),
    )

    def __init__(
        self,
        app: App,
        *,
        plain_tools: Mapping[str, Role] | Role | None = None,
        retries: int | Retry = 3,
        timeout: Duration | None = None,
        breaker: Breaker | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise UsageError(f"WaypostDurability takes a waypost.App, not {app!r:.60}.")
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._rules = Rules({} if plain_tools is None else plain_tools)
        self._policies = policy(app._home, retries=retries, timeout=timeout, breaker=breaker), policy(app._home)
        app._home.rejected_on.add(ModelRetry)
        for kind in (ModelRequest, ModelResponse):
            app.register(kind, encode=_encode, decode=_decode)

    @property
    def in_durable_context(self) -> bool:
        return isinstance(current_place(), Caller)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        for toolset in agent.toolsets:
            toolset.apply(self._rules.check)
        return super().for_agent(agent)

    def get_durable_operation_backend(self) -> Steps:
        return Steps(self.name, self.default_model_id, self._rules, *self._policies)

    def get_default_run_id(self) -> str | None:
        return str(uuid()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
        if not self.in_durable_context:
            return None
        recording, turn = super().get_wrapper_toolset, asyncio.Lock()

        def wrap(leaf: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
            wrapped = recording(leaf) or leaf
            return Tools(wrapped, self._rules, wrapped is not leaf, turn)

        return toolset.visit_and_replace(wrap)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        if ctx.deadline is not None:
            raise UsageError(
                f"The agent {self.name} was run with timeout=, which would hide the outcome of an effect that it cut "
                "short, and would not replay. Give timeout= to WaypostDurability, or a Budget to the workflow."
            )
        with durable.replay_scope():
            async with _losses.watching_run(ctx, self.name):
                return await super().wrap_run(ctx, handler=handler)

    def get_wrapper_model(self, model: Model) -> Model | None:
        """Wraps nothing. This is the only hook that is given the model inside the step that asks it."""
        if isinstance(current_place(), Inside):
            _turns.note_request(model)
        return super().get_wrapper_model(model)

    async def wrap_model_request(
        self, ctx: RunContext[AgentDepsT], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        response = await super().wrap_model_request(ctx, request_context=request_context, handler=handler)
        # The whole agent runs in one step. Its reader may leave a stream early, which is no failure.
        if isinstance(current_place(), Inside) and response.state == "complete":
            _turns.check(vars(response), request_context.model_settings)
        return response

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.in_durable_context:
            _losses.tell(ctx, request_context.messages)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if not self.in_durable_context:
            return request_context
        settings = request_context.model_settings or {}
        if settings.get("max_retries"):
            raise UsageError(
                f"The agent {self.name} sets max_retries, so its requests would be retried by Waypost and the client. "
                "Give retries= to WaypostDurability instead."
            )
        for tool in request_context.model_request_parameters.native_tools:
            if isinstance(tool, MCPServerTool) and self._rules.declared(tool.id) != "step":
                raise UsageError(
                    f"The provider calls the MCPServerTool {tool.id} within a request, which may be sent twice. "
                    f"If that is safe, give WaypostDurability plain_tools={{{tool.id!r}: 'step'}}."
                )
        parameters = request_context.model_request_parameters
        offered = [tool for tool in parameters.function_tools if ALIAS not in (tool.metadata or ())]
        if len(offered) < len(parameters.function_tools):
            request_context.model_request_parameters = replace(parameters, function_tools=offered)
        if _has_max_retries(request_context.model):
            request_context.model_settings = {**settings, "max_retries": 0}
        return await super().prepare_model_request(ctx, request_context)

    async def after_model_request(
        self, ctx: RunContext[AgentDepsT], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if isinstance(current_place(), Inside):  # the whole agent runs in one step, and so is not replayed
            spend(tokens=response.usage.total_tokens)
            report_model(input_tokens=response.usage.input_tokens, output_tokens=response.usage.output_tokens)
        return response

    async def durable_sleep(self, seconds: float) -> None:
        await sleep(max(seconds, 0))


def _has_max_retries(model: Model) -> bool:
    """Whether the model supports `max_retries`. One that does not would warn about the setting on every request."""
    if isinstance(model, WrapperModel):
        return _has_max_retries(model.wrapped)
    if isinstance(model, FallbackModel):
        return all(map(_has_max_retries, model.models))
    return "max_retries" not in model.unsupported_settings


def _encode(message: Any) -> Any:
    return ModelMessagesTypeAdapter.dump_python([message], mode="json")[0]


def _decode(stored: Any) -> Any:
    return ModelMessagesTypeAdapter.validate_python([stored])[0]
