"""Which recorded reply an agent's request gets after a deploy. tests/released/test_edits.py has the ordinary edits."""

import asyncio
import contextlib
import dataclasses

import pytest
from agents import Agent as OpenAIAgent
from agents import RunConfig, Runner
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import waypost
from waypost.integrations.langgraph import WaypostGraph, WaypostSaver, _inputs
from waypost.integrations.openai_agents import WaypostSession, enable
from waypost.integrations.pydantic_ai import WaypostDurability

from support.world import note, notes


def replayed(make, *codes):
    """What the workflow that `make(app, code)` returns has found, under each code in turn."""
    found, bodies = [], []
    for code in codes:
        with contextlib.closing(waypost.App("desk", store="state.db", patience=0.2)) as app:

            @app.workflow
            async def main():
                found.append(await bodies[-1]())
                await waypost.receive("go")

            bodies.append(make(app, code))
            with pytest.raises(waypost.RunWaiting):
                asyncio.run(main.run("r"))
    return found


def clerk(app, suffix, *, same_ids=False):
    """An agent that answers with what its tool has read about the customer in its `deps`."""

    def model(messages, _):
        last = messages[-1].parts[-1]
        note("asked")
        if last.part_kind == "tool-return":
            return ModelResponse([TextPart(last.content)])
        return ModelResponse([ToolCallPart("look", tool_call_id="a") if same_ids else ToolCallPart("look")])

    read = app.step(name="read")(lambda customer: customer)

    async def look(ctx: RunContext[str]) -> str:
        return read(ctx.deps) + suffix

    durability = WaypostDurability(app, plain_tools="workflow")
    return Agent(FunctionModel(model), name="clerk", tools=[look], capabilities=[durability], deps_type=str)


def test_agents_that_run_at_once_never_get_each_others_replies():
    def make(app, suffix):
        agent = clerk(app, suffix)

        async def body():
            runs = await asyncio.gather(*(agent.run("Who is it?", deps=name) for name in ("ann", "bob")))
            return [run.output for run in runs]

        return body

    found = replayed(make, "", "!", "")
    assert [reply.rstrip("!") for reply in found[1]] == found[0] == found[2] == ["ann", "bob"]


def test_runs_of_an_agent_that_differ_only_in_results_keep_their_own_replies():
    def make(app, suffix):
        agent = clerk(app, suffix, same_ids=True)

        async def body():
            return [(await agent.run("Who is it?", deps=name)).output for name in ("ann", "bob")]

        return body

    assert replayed(make, "", "!", "!") == [["ann", "bob"]] * 3


def test_a_run_of_an_agent_with_no_record_does_not_get_its_siblings():
    def make(app, suffix):
        agent = clerk(app, suffix, same_ids=True)

        async def ask(name):
            async with agent.iter("Who is it?", deps=name) as run:
                async for node in run:
                    if name == "ann" and not suffix and Agent.is_call_tools_node(node):
                        return None  # as if the process had died here
            return run.result.output

        return lambda: asyncio.gather(ask("ann"), ask("bob"))

    before, after = replayed(make, "", "!")
    assert (before, after[0], after[1].rstrip("!")) == ([None, "bob"], "ann!", "bob")


def test_a_model_that_is_added_beside_another_does_not_keep_its_reply():
    def make(app, names):
        models = {name: FunctionModel(lambda *_, n=name: ModelResponse([TextPart(note("asked", n))])) for name in "ax"}
        agent = Agent(models["a"], name="clerk", capabilities=[WaypostDurability(app, models=models)])

        async def body():
            return [(await agent.run("Is it good?", model=name)).output for name in names]

        return body

    assert replayed(make, "a", "x", "xa", "xa") == [["a"], ["a"], ["x", "a"], ["x", "a"]]
    assert notes("asked") == ["a", "x"]


@pytest.mark.parametrize("has_session", [False, True])
@pytest.mark.parametrize("streams", [False, True])
def test_a_stream_and_a_session_keep_their_replies(streams, has_session):
    def make(app, fields):
        enable(app)
        Order = dataclasses.make_dataclass("Order", [(name, int, 0) for name in fields])

        @app.step
        async def read() -> Order:
            return Order()

        turns = [[function_call("read", {}, call_id="a")], [assistant_message(fields)], [assistant_message(fields * 2)]]
        agent = OpenAIAgent("clerk", tools=[read], model=ScriptedModel(turns))

        async def ask(text):
            given = [{"role": "developer", "content": f"Mind {fields}."}, {"role": "user", "content": text}]
            options = {"run_config": RunConfig(tracing_disabled=True)}
            options |= {"session": WaypostSession("ann")} if has_session else {}
            if not streams:
                return (await Runner.run(agent, given, **options)).final_output
            async for _ in (result := Runner.run_streamed(agent, given, **options)).stream_events():
                pass
            return result.final_output

        async def body():
            return [await ask("Look."), await ask("And now?")]

        return body

    assert replayed(make, "a", "ab", "ab") == [["a", "aa"]] * 3


def test_the_input_of_a_graph_may_gain_a_field(monkeypatch):
    def make(app, fields):
        State = dataclasses.make_dataclass("State", [(name, int, 0) for name in fields])
        State.__module__ = __name__
        monkeypatch.setitem(globals(), "State", State)
        builder = StateGraph(State).add_node("count", lambda state: {"a": len(note("asked", fields))})
        graph = WaypostGraph(builder.add_edge(START, "count").compile(checkpointer=WaypostSaver(app)))

        async def body():
            return (await graph.ainvoke(State(), {"configurable": {"thread_id": "t"}}))["a"]

        return body

    assert replayed(make, "a", "ab") == [1, 1]
    assert notes("asked") == ["a"]


@pytest.mark.parametrize("framework", ["pydantic ai", "langgraph"])
def test_a_decision_keeps_the_premise_of_a_read_that_was_removed(framework):
    def run(status, reads):
        with contextlib.closing(waypost.App("desk", store="state.db", patience=0.2)) as app:
            read = app.step(name="read", recheck=True)(lambda order_id: status)
            pay = app.effect(name="pay")(lambda order_id: note("bank"))
            mail = app.effect(name="mail")(lambda: note("mails"))
            model = FunctionModel(lambda *_: ModelResponse([TextPart(note("asked", "Pay."))]))
            agent = Agent(model, name="clerk", capabilities=[WaypostDurability(app)])
            builder = StateGraph(MessagesState).add_node("model", lambda _: {"messages": note("asked", "Pay.")})
            graph = WaypostGraph(builder.add_edge(START, "model").compile(checkpointer=WaypostSaver(app)))

            @app.workflow
            async def main():
                prompt = f"The order is {read('W1') if reads else 'unknown'}."
                if framework == "langgraph":
                    await graph.ainvoke({"messages": [("system", prompt)]}, {"configurable": {"thread_id": "t"}})
                else:
                    await agent.run("Refund it.", instructions=prompt)
                mail()
                await waypost.receive("go")
                pay("W1")

            asyncio.run(main.run("r"))

    with pytest.raises(waypost.RunWaiting):
        run("late", reads=True)
    with waypost.Client("state.db") as client:
        client.send("r", "go")
    with pytest.raises(waypost.RunBlocked, match="stale"):
        run("disputed", reads=False)
    assert (notes("asked"), notes("bank")) == (["Pay."], [])


def test_only_system_messages_are_left_out_of_an_input():
    def said(given):
        return _inputs.digest(given, with_prompt=False)

    user = "user", "Hello"
    for system in ("system", "Be kind."), SystemMessage("Be kind."), {"role": "developer", "content": "Be kind."}:
        assert said({"messages": [system, user]}) == said({"messages": [user]}) != said({"messages": [system]})
    assert said({"alerts": [("system", "down")]}) != said({"alerts": [("system", "up")]})
