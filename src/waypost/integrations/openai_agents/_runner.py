"""Replaces the SDK's default `AgentRunner`. Every agent passes through it, including those in guardrails and tools."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any
from weakref import WeakValueDictionary

from agents import Agent, ModelBehaviorError, ModelRefusalError, RunConfig, RunResult, RunResultStreaming
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from waypost._app.app import App
from waypost._errors import UsageError
from waypost._policy.breakers import Breaker
from waypost._policy.durations import Duration
from waypost._policy.retries import Retry
from waypost._runtime.extension import ASYNC, Caller, FailOnError, Watch, blame_result, current_place, in_workflow
from waypost.integrations.openai_agents import _agent_runs, _checks
from waypost.integrations.openai_agents._agents import Preparer
from waypost.integrations.openai_agents._models import Steps

_enabled: "WeakValueDictionary[int, Steps]" = WeakValueDictionary()
"""The steps of each enabled app, by the id of its state. The app's definitions keep them alive."""


def enable(
    app: App, *, retries: int | Retry = 3, timeout: Duration | None = None, breaker: Breaker | None = None
) -> None:
    """Has the SDK's `Runner` record its agents whenever a workflow of `app` calls it.

    Outside a workflow, and inside a step, it works as before. The options are those of the step that asks a model.
    """
    if not isinstance(app, App):
        raise UsageError(f"enable takes a waypost.App, not {app!r:.60}.")
    _enabled[id(app._home)] = Steps(app, {"retries": retries, "timeout": timeout, "breaker": breaker})
    install()


def install() -> None:
    """Installs our runner. Importing the package does this too, so that a missing `enable(app)` gives an error."""
    if not isinstance(earlier := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(earlier))


def _in_workflow() -> bool:
    return isinstance(current_place(), Caller)


def _prepared(agent: Agent[Any], input: Any, options: dict[str, Any]) -> tuple[Agent[Any], dict[str, Any]]:
    home = in_workflow("Runner").execution.home
    if (steps := _enabled.get(id(home))) is None:
        raise UsageError(f"A workflow of the app {home.name} runs the agent {agent.name}; call enable(app) first.")
    given = options.get("run_config") or {}
    config, preparer = RunConfig(**given) if isinstance(given, dict) else given, Preparer(steps)
    _checks.check_run(input, options, config)
    return preparer.agent(agent), options | {"run_config": preparer.config(config)}


async def _close_provider(given: dict[str, Any], prepared: dict[str, Any]) -> None:
    """Closes the default model provider. The SDK would do so itself, but takes our wrapper for the user's provider."""
    if isinstance(config := given.get("run_config") or {}, dict) and "model_provider" not in config:
        await prepared["run_config"].model_provider.aclose()


def _watch(agent_run: _agent_runs.AgentRun, agent: Agent[Any], input: Any, options: dict[str, Any]) -> Watch:
    """Watches the effects of a whole agent run.

    An agent run that fails returns no items. The next one could then be given the same task without knowing what the
    first has already paid.
    """
    request = input, getattr(options.get("session"), "session_id", None)
    agent_run.watch = Watch(in_workflow("Runner"), f"the agent {agent.name}", request)
    return agent_run.watch


def _note_handlers(agent_run: _agent_runs.AgentRun, prepared: dict[str, Any]) -> None:
    agent_run.handles_unknown_tools = prepared["run_config"].tool_not_found_behavior != "raise_error"
    agent_run.handles_invalid_output = "invalid_final_output" in (prepared.get("error_handlers") or {})


@contextlib.contextmanager
def _tracing_bad_reply(agent_run: _agent_runs.AgentRun) -> Iterator[None]:
    """Ties a refusal or an unusable reply to its step, so that running the workflow again asks the model again.

    A reply stays once a tool has run from it. The tool may have acted without a record, as `workflow.start` does.
    """
    try:
        yield
    except ModelRefusalError as error:
        error.__cause__ = error.__cause__ or agent_run.refusal
        raise
    except ModelBehaviorError as error:
        if agent_run.last_reply and agent_run.watch and not agent_run.ran:
            blame_result(agent_run.watch.execution, agent_run.last_reply, error)
        raise


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if not _in_workflow():
            return await self._inner.run(starting_agent, input, **options)
        agent, prepared = _prepared(starting_agent, input, options)
        with _agent_runs.NewAgentRun() as agent_run:
            _note_handlers(agent_run, prepared)
            try:
                async with FailOnError(_watch(agent_run, agent, input, options)) as watch:
                    with _tracing_bad_reply(agent_run):
                        result = await self._inner.run(agent, input, **prepared)
                watch.reported()
            finally:
                await _close_provider(options, prepared)
                agent_run.join()
        in_workflow("Runner").execution.check()
        return result

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if not _in_workflow():
            return self._inner.run_sync(starting_agent, input, **options)
        with _agent_runs.NewAgentRun() as agent_run:
            try:
                return super().run_sync(starting_agent, input, **options)
            finally:
                agent_run.join()

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if not _in_workflow():
            return self._inner.run_streamed(starting_agent, input, **options)
        agent, prepared = _prepared(starting_agent, input, options)
        with _agent_runs.NewAgentRun() as agent_run:
            _note_handlers(agent_run, prepared)
            watch = _watch(agent_run, agent, input, options)
            result = self._inner.run_streamed(agent, input, **prepared)
        execution, events_of = in_workflow("Runner").execution, result.stream_events

        async def stream_events() -> AsyncIterator[Any]:
            """Raises if the execution is sealed. The SDK's stream would end silently, as if the agent had finished."""
            events: Any = events_of()
            try:
                async with FailOnError(watch), contextlib.aclosing(events):
                    with _tracing_bad_reply(agent_run):
                        async for event in events:
                            execution.check()
                            yield event
            finally:
                await _close_provider(options, prepared)
            execution.check()
            if result.final_output is None:  # the stream was cancelled
                await watch.fail(ASYNC)
            else:
                watch.reported()
            if _in_workflow():
                agent_run.join()

        result.stream_events = stream_events  # type: ignore[method-assign]
        return result
