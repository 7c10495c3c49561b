"""A model has called a tool that has been renamed since. The call goes on, and only the new name is offered."""

import asyncio
import contextlib
import ssl

import openai
import pytest

import waypost

from support.provider import Provider


def tool_loop(app, client, tool):
    loop = app.tool_loop(client, tools=[tool], model="m")

    async def ask():
        chat = waypost.Conversation("openai-chat")
        chat.append({"role": "user", "content": "Pay"})
        return await loop(chat)

    return ask


def pydantic_ai(app, client, tool):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from waypost.integrations.pydantic_ai import WaypostDurability

    async def model(messages, info):
        tools = [{"type": "function", "function": {"name": each.name}} for each in info.function_tools]
        message = await asked(client, tools)
        calls = [
            ToolCallPart(call.function.name, call.function.arguments, call.id) for call in message.tool_calls or ()
        ]
        return ModelResponse(calls or [TextPart(message.content)])

    agent = Agent(FunctionModel(model), name="clerk", tools=[tool], capabilities=[WaypostDurability(app)])

    async def ask():
        return (await agent.run("Pay")).output

    return ask


async def asked(client, tools):
    reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Pay"}], tools=tools)
    return reply.choices[0].message


def openai_agents(app, client, tool):
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner

    from waypost.integrations.openai_agents import enable

    enable(app)
    agent = Agent("clerk", tools=[tool], model=OpenAIChatCompletionsModel("m", client))

    async def ask():
        return (await Runner.run(agent, "Pay", run_config=RunConfig(tracing_disabled=True))).final_output

    return ask


def langgraph(app, client, tool):
    import json

    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from waypost.integrations.langgraph import WaypostGraph, WaypostSaver, awrap_tool_call

    async def model(state):
        message = await asked(client, [{"type": "function", "function": {"name": tool.__name__}}])
        made = message.tool_calls or ()
        calls = [{"name": c.function.name, "args": json.loads(c.function.arguments), "id": c.id} for c in made]
        return {"messages": [AIMessage(message.content or "", tool_calls=calls)]}

    builder = StateGraph(MessagesState).add_node(model)
    builder.add_node("tools", ToolNode([tool], awrap_tool_call=awrap_tool_call))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    graph = WaypostGraph(builder.compile(checkpointer=WaypostSaver(app)))

    async def ask():
        state = await graph.ainvoke({"messages": [("user", "Pay")]}, {"configurable": {"thread_id": "t"}})
        return state["messages"][-1].content

    return ask


@pytest.mark.parametrize("framework", [tool_loop, pydantic_ai, openai_agents, langgraph])
def test_a_recorded_call_by_the_old_name_reaches_the_renamed_tool(deploys, framework):
    async def pay(cents: int) -> str:
        """Pays."""
        deploys.done.append(cents)
        return "paid"

    async def run(name, **options):
        app, pay.__name__ = deploys.new(), name
        http = openai.DefaultAsyncHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="key", http_client=http) as client:
            ask = framework(app, client, app.effect(pay, needs_approval=True, **options))
            return await app.workflow(ask, name="main").run("r")

    with contextlib.closing(Provider()) as provider:
        provider.script = [[("pay", {"cents": 5})], "Done."]
        with pytest.raises(waypost.RunWaiting):
            asyncio.run(run("pay"))
        with deploys.client() as client:
            [call] = [call for call in client.explain("r").to_json()["calls"] if call["kind"] == "effect"]
            client.approve("r", call=call["call"])
        assert asyncio.run(run("refund", formerly="pay")) == "Done."
    offered = [[tool["function"]["name"] for tool in request["tools"]] for request in provider.requests]
    assert ([set(names) - {"fetch_message"} for names in offered], deploys.done) == ([{"pay"}, {"refund"}], [5])
