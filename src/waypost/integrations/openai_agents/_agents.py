"""Makes copies of a user's agents and RunConfig whose model requests and tools are recorded."""

import copy
import dataclasses
import inspect
from typing import Any

from agents import Agent, Handoff, InputGuardrail, Model, ModelRetrySettings, ModelSettings, RunConfig
from agents.run import CallModelData, ModelInputData

from waypost.integrations.openai_agents import _checks, _models, _tools

_NO_RETRIES = ModelSettings(retry=ModelRetrySettings(max_retries=0))  # this also turns off the OpenAI client's retries


class Preparer:
    """Copies each agent once per agent run, so that a cycle of handoffs comes back to the same copies."""

    def __init__(self, steps: _models.Steps) -> None:
        self._steps = steps
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        """The original and its copy, by the original's id. Holding the original keeps that id from being reused."""

    def config(self, given: RunConfig) -> RunConfig:
        """`given` may be a copy already, because an agent that is used as a tool inherits its caller's config."""
        config = copy.copy(given)
        config.model = self._model(given.model)
        config.model_provider = _models.RecordedProvider(given.model_provider, self._steps)
        config.model_settings = (given.model_settings or ModelSettings()).resolve(_NO_RETRIES)
        config.input_guardrails = _run_first(given.input_guardrails or [])
        config.call_model_input_filter = _with_agent_name(given.call_model_input_filter)
        return config

    def agent(self, given: Agent[Any]) -> Agent[Any]:
        given = _original(given)
        if id(given) not in self._copies:
            _checks.check(given)
            self._copy(given)
        return self._copies[id(given)][1]

    def _copy(self, given: Agent[Any]) -> None:
        agent = copy.copy(given)  # `clone` would reset the default settings that go with a model's name
        self._copies[id(given)] = given, agent
        agent.model = self._model(given.model)
        agent.tools = _tools.with_aliases([_tools.prepared(tool) for tool in given.tools])
        agent.input_guardrails = _run_first(given.input_guardrails)
        agent.handoffs = [self._handoff(to) if isinstance(to, Handoff) else self.agent(to) for to in given.handoffs]
        vars(agent)["_waypost_original"] = given, _settings(agent)

    def _model(self, model: str | Model | None) -> str | Model | None:
        return _models.RecordedModel(model, self._steps) if isinstance(model, Model) else model

    def _handoff(self, given: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def hand_off(ctx: Any, arguments: str) -> Agent[Any]:
            return self.agent(await given.on_invoke_handoff(ctx, arguments))

        handoff = copy.copy(given)
        handoff.on_invoke_handoff = hand_off
        return handoff


def _settings(agent: Agent[Any]) -> list[object]:
    values = [getattr(agent, field.name, None) for field in dataclasses.fields(agent)]
    return [part for value in values for part in ((value, *value) if isinstance(value, list) else (value,))]


def _original(agent: Agent[Any]) -> Agent[Any]:
    """The original of one of our copies, unless the user has changed the copy since."""
    original, settings = vars(agent).get("_waypost_original", (agent, ()))
    return original if list(map(id, settings)) == list(map(id, _settings(agent))) else agent


def _run_first(guardrails: list[InputGuardrail[Any]]) -> list[InputGuardrail[Any]]:
    """Makes guardrails finish before the first turn.

    A parallel one could trip after a payment, and on a replay the race could end differently.
    """
    return [dataclasses.replace(guardrail, run_in_parallel=False) for guardrail in guardrails]


def _with_agent_name(own: Any) -> Any:
    """Wraps the user's input filter to note the agent's name.

    The SDK calls the filter before each model request, in the task that makes the request.
    """

    async def name_the_agent(data: CallModelData[Any]) -> ModelInputData:
        filtered = own(data) if own else data.model_data
        result: ModelInputData = await filtered if inspect.isawaitable(filtered) else filtered
        model = data.agent.model
        _checks.check_turn(data.agent, isinstance(model, _models.RecordedModel) or not isinstance(model, Model))
        _models.agent_name.set(data.agent.name)
        return result

    return name_the_agent
