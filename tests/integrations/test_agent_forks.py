"""Forks and replays of each kind of agent. Its model pays the bundle's `cents`, and then repeats the result."""

import json

import pytest
from agents import Agent as OpenAIAgent
from agents import function_tool
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import waypost
import waypost.testing
from waypost._app.forks import recording_of
from waypost._journal.records import is_named
from waypost._policy import fork_rules
from waypost._store.queries import deletion
from waypost.integrations.langgraph import WaypostGraph, WaypostSaver, WaypostStore
from waypost.integrations.openai_agents import WaypostSession
from waypost.integrations.pydantic_ai import WaypostDurability

from support import canned_models, graphs, openai_agents
from support.graphs import THREAD, State
from support.programs import program
from support.project import finish
from support.world import note, notes


@program
def paying(app):
    app._home.bundle = {"cents": 500}

    @app.effect
    async def pay(cents: int) -> str:
        """Pays."""
        note("bank", cents)
        return f"paid {cents}"

    @pay.fake
    def _(cents):
        return f"would pay {cents}"

    def wanted():
        note("model")
        return {"cents": waypost.bundle()["cents"]}


@program
def tool_loop(app, pay, wanted):
    def answer(request):
        last, given = request["messages"][-1], wanted()
        said = {"text": last["content"]} if last["role"] == "tool" else {"calls": [("pay", given)]}
        return canned_models.body("openai-chat", **said)

    agent = app.tool_loop(canned_models.client("openai-chat", answer, is_async=True), model="m", tools=[pay])

    @app.workflow
    async def main():
        chat = await waypost.Conversation.open("ann", "openai-chat")
        chat.append({"role": "user", "content": "Refund me."})
        return await agent(chat)


@program
def pydantic_agent(app, pay, wanted):
    async def answer(messages, _):
        last, given = messages[-1].parts[-1], wanted()
        return ModelResponse([TextPart(last.content) if len(messages) > 1 else ToolCallPart("pay", given)])

    agent = Agent(FunctionModel(answer), name="clerk", tools=[pay], capabilities=[WaypostDurability(app)])

    @app.workflow
    async def main():
        return (await agent.run("Refund me.")).output


@program
def openai_agent(app, pay, wanted, scripted, ask):
    def turn(items):
        given = wanted()
        return items[-1].get("output") or [("pay", given)]

    clerk = OpenAIAgent("clerk", tools=[function_tool(pay)], model=scripted(turn))

    @app.workflow
    async def main():
        return await ask(clerk, session=WaypostSession("ann"))


@program
def graph_agent(app, pay, wanted):
    async def model(state):
        return {"log": [json.dumps(wanted())]}

    async def tools(state):
        return {"log": [await pay(**json.loads(state["log"][-1]))]}

    builder = StateGraph(State).add_node(model).add_node(tools).add_edge(START, "model").add_edge("model", "tools")
    graph = WaypostGraph(builder.compile(checkpointer=WaypostSaver(app)))

    @app.workflow
    async def main():
        await graph.ainvoke({"log": []}, THREAD)
        return (await graph.aget_state(THREAD)).values["log"][-1]


AGENTS = {
    "tool loop": [tool_loop],
    "pydantic": [pydantic_agent],
    "openai": [*openai_agents._runner(False), openai_agent],
    "openai, streamed": [*openai_agents._runner(True), openai_agent],
    "langgraph": [graphs.untraced, graph_agent],
}
SHARED = "SELECT count(*) FROM waypost_entries", "SELECT count(*) FROM waypost_graph_checkpoints"


def counts(client):
    return [client._store.read(lambda tx, sql=sql: tx.execute(sql).fetchone()[0]) for sql in SHARED]


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_is_replayed_and_forked_with_another_bundle(async_project, agent):
    module = async_project.load(paying, *AGENTS[agent])
    app, client = module.app, waypost.Client(module.app)
    assert finish(module.main.run("r")) == finish(module.main.run("later")) == "paid 500"
    asked, before = len(notes("model")), counts(client)
    client.export("r.jsonl", run="r")
    assert waypost.testing.replay("r.jsonl", module.main).result == "paid 500"
    assert [each.verdict for each in client.replay(app)] == ["same", "same"]
    assert len(notes("model")) == asked
    assert [each.verdict for each in client.replay(app, live="model")] == ["same", "same"]
    cheaper = client.replay(app, live="model", bundle={"cents": 30})
    assert [(each.result, each.effects) for each in cheaper] == [
        ("would pay 30", ["- pay(cents=500)", "+ pay(cents=30)"])
    ] * 2
    assert len(notes("model")) == asked * 3

    calls = client.explain("r").to_json()["calls"]
    first = next(call["call"] for call in calls if is_named(call["name"], "model"))
    client.fork(app, "r", id="f", before=first, bundle={"cents": 7})
    assert finish(module.main.resume("f")) == "would pay 7"
    client.fork(app, "f", id="g", before="pay")
    assert finish(module.main.resume("g")) == "would pay 7"
    assert notes("bank") == [500, 500]
    for fork in "fg":
        client._store.write(lambda tx, fork=fork: deletion.erase_run(tx, fork))
    assert counts(client) == before
    assert [each.verdict for each in client.replay(app)] == ["same", "same"]
    assert finish(module.main.run("last")) == "paid 500"


@program
def shelving(app):
    store = WaypostStore(app.memory("facts"))

    @app.step
    def is_changed() -> bool:
        return False

    @app.workflow
    def main():
        if is_changed():
            store.put(("users", "cy"), "drink", {"text": "green tea"})
            store.put(("users", "ann"), "drink", {"text": "coffee"})
            store.delete(("users", "bob"), "drink")
        searches = [{}, {"query": "tea"}, {"filter": {"text": "coffee"}}, {"offset": 2}]
        found = [[item.value["text"] for item in store.search(("users",), **each)] for each in searches]
        return found, [namespace[1] for namespace in store.list_namespaces()]


def test_a_langgraph_store_shows_a_fork_its_own_writes(sync_project):
    module = sync_project.load(shelving)
    for user in ("ann", "bob", "di"):
        module.store.put(("users", user), "drink", {"text": "tea"})
    real = module.main.run("r")
    waypost.Client(module.app).fork(module.app, "r", id="f", replace={1: True})
    found = [["coffee", "green tea", "tea"], ["green tea", "tea"], ["coffee"], ["tea"]]
    assert module.main.resume("f") == (found, ["ann", "cy", "di"])
    assert module.main.run("later") == real


@program
def listing(app):
    saver = WaypostSaver(app)
    builder = StateGraph(State)
    builder.add_node("idle", lambda state: {})
    builder.add_edge(START, "idle")
    plain = builder.compile(checkpointer=saver)

    @app.step
    def threads() -> list[str]:
        plain.invoke({}, {"configurable": {"thread_id": "own"}})
        return sorted({saved.config["configurable"]["thread_id"] for saved in saver.list(None)})

    @app.workflow
    def main():
        return threads()


def test_a_fork_lists_its_own_threads_and_a_stray_python_thread_changes_none(sync_project):
    module = sync_project.load(listing)
    module.plain.invoke({}, {"configurable": {"thread_id": "other"}})
    assert module.main.run("r") == ["other", "own"]
    waypost.Client(module.app).fork(module.app, "r", id="f", before="threads")
    assert module.main.resume("f") == ["own"]
    with fork_rules.only_forks(), pytest.raises(waypost.UsageError, match="A fork sends nothing"):
        module.saver.delete_thread("own")


@program
def asking(app):
    def ask(state):
        return {"log": [interrupt("Well?")]}

    builder = StateGraph(State).add_node(ask).add_edge(START, "ask")
    graph = WaypostGraph(builder.compile(checkpointer=WaypostSaver(app)))

    @app.workflow
    def main(answer: str = ""):
        found = graph.invoke(Command(resume=answer) if answer else {"log": ["hello " * 50]}, THREAD)
        return found["log"][1:], "__interrupt__" in found


def test_a_copied_thread_has_nothing_of_a_later_run_that_answered_it(sync_project):
    module = sync_project.load(asking)
    client, answer = waypost.Client(module.app), "private " * 50
    assert module.main.run("r") == ([], True)
    assert module.main.run("later", answer) == ([answer], False)
    rows = recording_of(client._store, "r").rows
    stored = [
        bytes(row.get(column) or b"") for table in rows.values() for row in table for column in ("recipe", "value")
    ]
    assert [any(word in value for value in stored) for word in (b"hello", b"private")] == [True, False]
    last = [call["call"] for call in client.explain("r").to_json()["calls"]][-1]
    client.fork(module.app, "r", id="f", before=last)
    assert module.main.resume("f") == ([], True)
    assert [each.verdict for each in client.replay(module.app)] == ["same", "same"]
    client.fork(module.app, "later", id="g", before="ask")
    assert module.main.resume("g") == ([answer], False)


def test_a_run_whose_thread_is_deleted_is_not_called_different(async_project):
    module = async_project.load(paying, *AGENTS["langgraph"])
    finish(module.main.run("r"))
    WaypostSaver(module.app).delete_thread(THREAD["configurable"]["thread_id"])
    client = waypost.Client(module.app)
    for live in ((), "tools", "model"):
        (found,) = client.replay(module.app, live=live)
        assert (found.verdict, "pruned" in found.why, found.effects) == ("unverified", True, [])
