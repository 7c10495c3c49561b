"""Each test fails when a framework changes a private name that an integration's `_internals.py` relies on."""

import asyncio
import inspect
from typing import TypedDict

import agents
import pydantic_ai
import pytest
from langgraph._internal import _constants
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from openai import AsyncOpenAI
from pydantic_ai.models.test import TestModel
from pydantic_ai.usage import RunUsage

from waypost.integrations.langgraph import _internals as langgraph_internals
from waypost.integrations.openai_agents import _internals as agents_internals
from waypost.integrations.pydantic_ai import _internals as pydantic_ai_internals

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    n: int


def graph_of(node, checkpointer):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(checkpointer=checkpointer)


def test_langgraph_spells_its_reserved_names_as_we_do():
    for name in ("ERROR_SOURCE_NODE", "NULL_TASK_ID"):
        assert getattr(langgraph_internals, name) == getattr(_constants, name)


def test_langgraph_tells_a_saver_that_a_graph_is_starting_and_passes_our_key_on_without_storing_it():
    starts, carried = [], []

    class Saver(InMemorySaver):
        def get_tuple(self, config):
            starts.append(langgraph_internals.is_of_running_graph(config))
            config["configurable"][langgraph_internals.EXECUTION_KEY] = "ours"
            return super().get_tuple(config)

        def put_writes(self, config, *args, **kwargs):
            carried.append(config["configurable"].get(langgraph_internals.EXECUTION_KEY))
            super().put_writes(config, *args, **kwargs)

    graph = graph_of(lambda state: {"n": 1}, Saver())
    graph.invoke({"n": 0}, THREAD)
    assert "ours" not in repr(graph.get_state(THREAD).metadata)
    assert (starts, set(carried)) == ([True, False], {"ours"})


def test_a_langgraph_node_has_its_checkpointer_in_a_config_that_can_be_hidden():
    saver = InMemorySaver()

    def node(state):
        with langgraph_internals.outside_any_node(), pytest.raises(RuntimeError):
            get_config()
        return {"n": int(langgraph_internals.checkpointer_of(get_config()) is saver)}

    assert graph_of(node, saver).invoke({"n": 0}, THREAD) == {"n": 1}


def test_langgraph_still_crashes_on_a_subgraph_with_no_checkpointer_under_sync_durability():
    graph = graph_of(graph_of(lambda state: state, False), InMemorySaver())
    with pytest.raises(AttributeError) as raised:
        graph.invoke({"n": 0}, THREAD, durability="sync")
    assert langgraph_internals.is_missing_checkpoint_future(raised.value)


@pytest.mark.parametrize("child", ["task", "subgraph"])
def test_resetting_langgraphs_counters_resumes_a_child_in_place_of_running_another(child):
    namespaces = []

    def note(state):
        namespaces.append(get_config()["configurable"]["checkpoint_ns"])
        return state

    subgraph, noted = graph_of(note, None), task(note)

    @entrypoint(InMemorySaver())
    def main(state):
        counters = langgraph_internals.ChildCounters(get_config()["configurable"]["checkpoint_ns"])
        counters.find_in_config(get_config())
        for _ in range(2):
            noted(state).result() if child == "task" else subgraph.invoke(None if namespaces else state)
            counters.reset()

    main.invoke({"n": 0}, THREAD, durability="sync")
    assert len(set(namespaces)) == 1


def test_the_traceback_of_a_langgraph_node_leads_to_its_counters():
    def node(state):
        raise KeyError(get_config()["configurable"])

    with pytest.raises(KeyError) as raised:
        graph_of(node, InMemorySaver()).invoke({"n": 0}, THREAD)
    [configurable] = raised.value.args
    count = configurable["__pregel_scratchpad"].call_counter
    first, counters = count(), langgraph_internals.ChildCounters(configurable["checkpoint_ns"])
    counters.find_in_traceback(raised.value)
    counters.reset()
    assert count() == first


def test_the_agents_sdk_keeps_the_agent_behind_a_tool_and_a_handoff_and_the_usage_of_an_error():
    agent = agents.Agent("clerk")
    assert agents_internals.agent_of_tool(agent.as_tool("ask", "Asks.")) is agent
    assert agents_internals.agent_of_handoff(agents.handoff(agent)) is agent
    assert agents_internals.usage_of(agents.ModelBehaviorError("cut short")) is None


def test_a_model_wrapper_forwards_every_private_hook_of_the_agents_sdk():
    def hooks(cls):
        return {name for name, value in vars(cls).items() if inspect.isfunction(value) and name.startswith("_")}

    optional = "_supports_default_prompt_cache_key"
    assert hooks(agents_internals.ModelWrapper) == hooks(agents.Model) | {optional}
    assert optional in hooks(agents.OpenAIResponsesModel)


def test_the_agents_sdk_reads_chat_completions_from_the_stream_that_we_wrap(monkeypatch):
    client, stream = AsyncOpenAI(api_key="unused", base_url="http://unused.invalid"), object()

    async def create(**_):
        return stream

    def wrap(given):
        raise KeyError(given)

    monkeypatch.setattr(client.chat.completions, "create", create)
    model = agents_internals.with_raw_reply(agents.OpenAIChatCompletionsModel("m", client), wrap)

    async def read():
        await anext(
            model.stream_response(None, "hi", agents.ModelSettings(), [], None, [], agents.ModelTracing.DISABLED)
        )

    with pytest.raises(KeyError) as raised:
        asyncio.run(read())
    assert raised.value.args[0][1] is stream
    assert agents_internals.url_of(model).startswith("http://unused.invalid")


def test_a_pydantic_ai_tool_leads_to_its_function_after_it_is_renamed_and_combined():
    def pay(amount: int) -> None: ...

    toolset = pydantic_ai.CombinedToolset([pydantic_ai.FunctionToolset([pay]).prefixed("bank")])
    context = pydantic_ai.RunContext(deps=None, model=TestModel(), usage=RunUsage())
    schema = pydantic_ai_internals.function_schema(asyncio.run(toolset.get_tools(context))["bank_pay"])
    assert (schema.function, schema.takes_ctx, schema.is_async) == (pay, False, False)
