"""A graph in one run: resumes, retries, subgraphs and streams."""

import os

import pytest
from langchain_core.messages import AIMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

import waypost
from waypost.integrations.langgraph import WaypostGraph, wrap_tool_call

from support.graphs import AT_ONCE, THREAD, State, bank, send, thread, write
from support.programs import program
from support.project import KILLED
from support.world import die_once, first_time, note, notes


def test_a_kill_neither_applies_the_input_again_nor_runs_a_finished_node(project):
    @program
    def dying(app, invoke, line, pay, refund, think):
        async def second(state):
            receipt = await pay(50)
            die_once()
            return {"log": [receipt]}

        @app.workflow
        async def main():
            return await invoke(line(think, refund, second), {"log": ["input"]})

    write(project, dying)
    project.run(exits=KILLED)
    assert project.call() == {"log": ["input", "thought", "paid 50", "paid 50"]}
    assert (bank(), len(notes("thought"))) == ([50, 50], 1)


def test_sent_tasks_with_equal_payments_are_each_finished_once(project):
    @program
    def fanning_out(app, invoke, pay, saver):
        async def worker(cents):
            note("started", cents)
            return {"log": [await pay(cents)]}

        builder = StateGraph(State).add_node(worker)
        builder.add_conditional_edges(START, lambda _: [Send("worker", cents) for cents in (50, 500, 50)])

        @app.workflow
        async def main():
            return await invoke(builder.compile(checkpointer=saver))

    write(project, fanning_out)
    project.approve(*project.waits())
    assert project.call() == {"log": ["paid 50", "paid 500", "paid 50"]}
    assert (bank(), sorted(notes("started"))) == ([50, 50, 500], [50, 50, 500, 500])


@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_subgraph_is_resumed_and_its_caller_has_its_own_calls_after_it(project, checkpointer):
    @program
    def nesting(app, invoke, large, line, method, pay, refund, think):
        inner = line(think, refund, checkpointer=checkpointer)

        async def outer(state):
            log = (await method(inner, "invoke")({"log": []}))["log"]
            return {"log": [*log, await pay(50), await pay(500)]}

        @app.workflow
        async def main():
            return await invoke(line(outer, line(large, checkpointer=None)))

    write(project, nesting)
    project.approve(*project.waits())
    project.approve(*project.waits())
    assert project.call()["log"][:4] == ["thought", "paid 50", "paid 50", "paid 500"]
    assert (bank(), len(notes("thought"))) == ([50, 50, 500, 500], 1)


def test_a_node_that_is_tried_again_replays_its_effect_and_runs_its_failed_step_anew(project):
    @program
    def retrying(app, invoke, line, pay):
        @app.step(retries=0)
        async def flaky():
            if first_time("failed"):
                raise ConnectionError

        async def node(state):
            receipt = await pay(50, str(waypost.uuid()))
            await flaky()
            return {"log": [receipt, await pay(500)]}

        @app.workflow
        async def main():
            return await invoke(line(node, retry_policy=AT_ONCE))

    write(project, retrying)
    project.approve(*project.waits())
    assert (project.call(), bank()) == ({"log": ["paid 50", "paid 500"]}, [50, 500])


def test_a_node_that_forgets_its_payment_on_a_resume_blocks_the_run(project):
    @program
    def forgetting(app, invoke, line, pay, refund):
        async def fickle(state):
            if first_time("once"):
                await pay(50)
                await waypost.receive("go")

        @app.workflow
        async def main():
            return await invoke(line(fickle, refund))

    write(project, forgetting)
    project.waits()
    project.blocks("diverged")
    project.blocks("diverged")
    assert bank() == [50]


def test_a_failed_run_goes_on_from_the_node_that_failed(project):
    @program
    def failing(app, invoke, line, owed, pay, think):
        async def fragile(state):
            receipt = await pay(60)
            return {"log": [receipt, await owed()]}

        @app.workflow
        async def main():
            return await invoke(line(think, fragile))

    write(project, failing)
    with pytest.raises(waypost.RunFailed, match="IndexError"):
        project.call()
    note("owed", 7)
    assert (project.call(), bank(), notes("thought")) == ({"log": ["thought", "paid 60", 7]}, [60], [True])


def test_several_invocations_replay_their_own_results_and_errors(project):
    @program
    def invoking_often(app, invoke, line, method, pay, refund):
        async def fragile(state):
            receipt = await pay(60)
            if first_time("failed"):
                raise ValueError("not now")
            return {"log": [receipt]}

        @app.workflow
        async def main():
            graph, results = line(refund, fragile), []
            try:
                await invoke(graph)
            except ValueError as error:
                results.append(error.args[0])
            results += [len((await invoke(graph, given))["log"]) for given in (None, {"log": []})]
            await method(WaypostGraph(graph), "update_state")(THREAD, {"log": ["noted"]})
            state = await method(WaypostGraph(graph), "get_state")(THREAD)
            await waypost.receive("go")
            return [*results, len(state.values["log"]), state.next]

    write(project, invoking_often)
    project.waits()
    send(project)
    assert (project.call(), bank()) == (["not now", 2, 4, 5, ()], [50, 60, 50, 60])
    assert thread(project).count("noted") == 1


def test_a_growing_history_is_not_stored_again_with_each_invocation(sync_project):
    @program
    def growing(app, invoke, line, think):
        @app.workflow
        async def main():
            for _ in range(30):
                invoke(line(think), {"log": [os.urandom(2000).hex()]})

    write(sync_project, growing)
    sync_project.call()
    assert len(repr([row for row in sync_project.dump() if "twin" in row])) < 30 * 4000


def test_a_stream_resumes_and_one_that_ended_gives_its_last_chunk(project):
    @program
    def streaming(app, large, line, method, pay, think):
        @app.workflow
        async def main():
            graph = WaypostGraph(line(think, large))
            async for state in method(graph, "stream")({"log": []}, THREAD, stream_mode="values"):
                last = state
            await pay(50)
            await waypost.receive("go")
            return last

    write(project, streaming)
    project.approve(*project.waits())
    project.waits()
    send(project)
    assert (project.call(), bank(), notes("thought")) == ({"log": ["thought", "paid 500"]}, [500, 50], [True])


def test_the_functional_interface_has_a_scope_for_each_task(project):
    @program
    def functional(app, invoke, pay, saver, IS_ASYNC):
        @task
        async def paying(cents):
            note("started", cents)
            return await pay(cents)

        async def result(future):
            return await future if IS_ASYNC else future.result()

        @entrypoint(checkpointer=saver)
        async def flow(_):
            return [await pay(50), await result(paying(50)), await result(paying(500))]

        @app.workflow
        async def main():
            result = await invoke(flow)
            await waypost.receive("go")
            return result

    write(project, functional)
    project.approve(*project.waits())
    project.waits()
    send(project)
    assert project.call() == ["paid 50", "paid 50", "paid 500"]
    assert (bank(), notes("started")) == ([50, 50, 500], [50, 500, 500])


def test_a_saga_around_a_graph_undoes_the_effects_of_nodes_that_were_skipped(project):
    @program
    def undoing(app, invoke, large, line, pay, refund):
        @pay.undo
        async def _(cents):
            note("bank", -cents)

        @app.workflow
        async def main():
            async with waypost.saga():
                await invoke(line(refund, large))
                raise ValueError

    write(project, undoing)
    project.approve(*project.waits())
    with pytest.raises(waypost.RunFailed):
        project.call()
    assert bank() == [50, 500, -500, -50]


def test_sync_tools_keep_the_run_and_equal_calls_keep_their_own_results(sync_project, caplog):
    @program
    def giving(app, invoke, pay, saver):
        @app.effect(ignore=["reference"])
        def gift(reference: str) -> str:
            """Gives."""
            return note("bank", reference)

        def plain() -> str:
            """Is not recorded."""
            return "plain"

        calls = [("gift", {"reference": name}) for name in "abcd"] + [("pay", {"cents": 500}), ("plain", {})]
        asked = AIMessage("", tool_calls=[{"name": name, "args": args, "id": "same"} for name, args in calls])
        builder = StateGraph(MessagesState).add_edge(START, "tools")
        builder.add_node("tools", ToolNode([gift, pay, plain], wrap_tool_call=wrap_tool_call, handle_tool_errors=True))

        @app.workflow
        def main():
            state = invoke(builder.compile(checkpointer=saver), {"messages": [asked]})
            return [message.content for message in state["messages"][1:]]

    write(sync_project, giving)
    sync_project.approve(*sync_project.waits())
    assert sync_project.call() == [*"abcd", "paid 500", "plain"]
    assert sorted(map(str, bank())) == ["500", *"abcd"]
    assert "The tool plain is neither a step nor an effect" in caplog.text


@pytest.mark.parametrize("bare", [False, True])
def test_a_tool_that_a_wrapper_tries_again_replays_its_effect_and_a_bare_graph_is_refused(sync_project, bare):
    @program
    def retrying_a_tool(app, pay, saver):
        def settle() -> str:
            """Pays, and fails once afterwards."""
            receipt = pay(50)
            if first_time("failed"):
                raise ConnectionError
            return receipt

        def twice(request, execute):
            try:
                return wrap_tool_call(request, execute)
            except ConnectionError:
                copy = request.override(tool_call={**request.tool_call}, state={**request.state})
                return wrap_tool_call(copy, execute)

        asked = {"messages": [AIMessage("", tool_calls=[{"name": "settle", "args": {}, "id": "1"}])]}
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([settle], wrap_tool_call=twice))
        graph = builder.add_edge(START, "tools").compile(checkpointer=saver)

        @app.workflow
        def main():
            return (graph if bare else WaypostGraph(graph)).invoke(asked, THREAD)["messages"][-1].content

    write(sync_project, retrying_a_tool)
    if bare:
        with pytest.raises(waypost.RunFailed, match="called by a bare graph"):
            sync_project.call()
    else:
        assert sync_project.call() == "paid 50"
    assert bank() == [50] * (not bare)


def test_a_check_runs_no_node_and_writes_nothing(sync_project):
    @program
    def invoking_twice(app, invoke, large, line, refund, think):
        @app.workflow
        def main():
            assert invoke(line(think, refund)) == {"log": ["thought", "paid 50"]}
            invoke(line(think, large))

    write(sync_project, invoking_twice)
    sync_project.waits()
    before = sync_project.dump()
    (finding,) = sync_project.waypost("check", "agent.py", "--json", exits=1).json
    assert "the next node of graph:LangGraph" in finding["why"]
    assert (finding["verdict"], sync_project.dump(), len(notes("thought"))) == ("unverified", before, 2)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda line, think: WaypostGraph(line(think)).invoke({}, THREAD, durability="async"), "durability='async'"),
        (
            lambda line, think: list(WaypostGraph(line(think)).stream({}, THREAD, durability="exit")),
            "durability='exit'",
        ),
        (lambda line, think: WaypostGraph(line(think)).invoke({}, THREAD, stream_mode="updates"), "stream_mode="),
        (lambda line, think: WaypostGraph(line(think)).invoke({}), "thread_id"),
        (lambda line, think: WaypostGraph(line(think, checkpointer=None)), "checkpointer=WaypostSaver"),
        (lambda: WaypostGraph(StateGraph(State)), "a compiled graph"),
        (
            lambda line, saver, think: WaypostGraph(
                line(think).builder.compile(checkpointer=saver, cache=InMemoryCache())
            ),
            "cache=",
        ),
        (lambda invoke, line, think: invoke(line(line(think, checkpointer=False))), "checkpointer=False"),
        (lambda invoke, line, think: invoke(line(lambda state: invoke(line(think)))), "call the compiled subgraph"),
    ],
)
def test_what_would_break_the_guarantees_is_refused_by_name(sync_project, mistake, words):
    @program
    def mistaken(app, MISTAKE):
        @app.workflow
        def main():
            MISTAKE()

    write(sync_project, mistaken, MISTAKE=mistake)
    with pytest.raises(waypost.RunFailed, match=f"UsageError.*{words}"):
        sync_project.call()


@pytest.mark.parametrize("checkpointer", [None, True])
@pytest.mark.parametrize("fails", ["inside", "after"])
def test_a_node_that_is_tried_again_resumes_its_subgraphs(project, checkpointer, fails):
    @program
    def retrying(app, invoke, line, method, pay, refund, think):
        def fail(where):
            if where == fails and first_time("failed"):
                raise ConnectionError

        async def fragile(state):
            await pay(60)
            fail("inside")

        inner = line(think, refund, fragile, checkpointer=checkpointer)

        async def outer(state):
            log = (await method(inner, "invoke")({"log": []}))["log"]
            fail("after")
            return {"log": [*log, await pay(500)]}

        @app.workflow
        async def main():
            return await invoke(line(outer, retry_policy=AT_ONCE))

    write(project, retrying)
    project.approve(*project.waits())
    assert project.call() == {"log": ["thought", "paid 50", "paid 500"]}
    assert (bank(), notes("thought")) == ([50, 60, 500], [True])


@pytest.mark.parametrize("fails", ["inside", "after"])
def test_an_entrypoint_that_is_tried_again_does_not_repeat_the_effects_of_its_tasks(project, fails):
    @program
    def retrying(app, invoke, pay, saver, IS_ASYNC):
        def fail(where):
            if where == fails and first_time("failed"):
                raise ConnectionError

        @task
        async def paying(cents):
            receipt = await pay(cents)
            fail("inside")
            return receipt

        @entrypoint(checkpointer=saver, retry_policy=AT_ONCE)
        async def flow(_):
            future = paying(50)
            receipt = await future if IS_ASYNC else future.result()
            fail("after")
            return [receipt, await pay(500)]

        @app.workflow
        async def main():
            return await invoke(flow)

    write(project, retrying)
    project.approve(*project.waits())
    assert (project.call(), bank()) == (["paid 50", "paid 500"], [50, 500])


@pytest.mark.parametrize("nested", [False, True])
def test_a_node_of_a_bare_graph_may_not_act_and_its_caller_may(project, nested):
    @program
    def calling_a_bare_graph(app, invoke, large, line, method, pay, refund, think):
        async def bare(state):
            try:
                await method(line(think, refund), "invoke")({"log": []}, {"configurable": {"thread_id": "own"}})
            except waypost.UsageError as refusal:
                return {"log": [str(refusal), await pay(60)]}

        @app.workflow
        async def main():
            state = await invoke(line(bare)) if nested else await bare({})
            await invoke(line(large))
            return state["log"][0]

    write(project, calling_a_bare_graph)
    project.approve(*project.waits())
    assert "call WaypostGraph(graph)" in project.call()
    assert bank() == [60, 500]


def test_a_run_that_the_node_of_another_graph_starts_keeps_its_own_thread(sync_project):
    @program
    def started_by_a_node(app, invoke, large, line, refund, think):
        @app.workflow
        def main():
            return invoke(line(think, refund, large))

        outer = line(lambda state: main.run("r"), checkpointer=InMemorySaver())

        return outer

    write(sync_project, started_by_a_node)
    with pytest.raises(waypost.RunWaiting):
        sync_project.load().outer.invoke({"log": []}, {"configurable": {"thread_id": "outer"}})
    sync_project.approve(*sync_project.waits())
    assert sync_project.call() == {"log": ["thought", "paid 50", "paid 500"]}
    assert (bank(), notes("thought")) == ([50, 500], [True])


def test_no_checkpoint_waits_for_the_nodes_of_a_graph_with_a_thread_of_its_own(project, monkeypatch):
    monkeypatch.setattr("waypost.integrations.langgraph._marks._MOST_TICKS", 10**9)

    @program
    def two_threads(app, invoke, line, method, refund, think):
        async def outer(state):
            return await method(line(think), "invoke")({"log": []}, {"configurable": {"thread_id": "own"}})

        @app.workflow
        async def main():
            return await invoke(line(outer, refund))

    write(project, two_threads)
    assert project.call() == {"log": ["thought", "paid 50"]}
