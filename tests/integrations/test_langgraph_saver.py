import asyncio
import base64
import contextlib
import copy
import io
import operator
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

import waypost
from waypost._runtime.drivers import Sealed
from waypost._runtime.execution import context
from waypost._store.interface import Columns
from waypost.integrations.langgraph._saver import WaypostSaver
from waypost.integrations.langgraph._storage import _access, _threads
from waypost.integrations.langgraph._storage._pieces import Piece, cut

from support.programs import program
from support.project import KILLED, finish
from support.world import die_once, note, notes, until_sync

TABLES = ("checkpoints", "writes", "pieces")


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def app(either_store):
    with contextlib.closing(waypost.App("test")) as app:
        yield app


@pytest.fixture
def local():
    with contextlib.closing(waypost.App("test", store="local.db")) as app:
        yield app


def thread(name="t", **more):
    return {"configurable": {"thread_id": name, "checkpoint_ns": ""}, **more}


def text(seed, size=1024):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


def sql(app, statement):
    return app._home.engine().store.read(lambda tx: tx.execute(statement).fetchall())


def rows(app):
    return [sql(app, f"SELECT count(*) FROM waypost_graph_{table}")[0][0] for table in TABLES]


def pieces(app):
    values = Columns("waypost_graph_pieces", "value")
    rows = app._home.engine().store.read(lambda tx: tx.select(values, "FROM waypost_graph_pieces").fetchall())
    return b"".join(value or b"" for (value,) in rows)


def single(saver, node, state=MessagesState):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(saver)


def reply(state):
    return {"messages": [AIMessage(text(len(state["messages"])))]}


def put(saver, config, **values):
    return saver.put(config, empty_checkpoint() | {"channel_values": values}, {}, {})


def test_all_of_langgraphs_conformance_tests_pass(app):
    @checkpointer_test(name="WaypostSaver")
    async def saver():
        yield WaypostSaver(app)

    results = asyncio.run(validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures or ()] == []
    assert sum(result.tests_passed for result in results) == 81


def test_each_turn_of_a_kilobyte_adds_under_five_kilobytes_to_a_long_thread(local, tmp_path):
    turns = 400

    def more(state):
        return "node" if len(state["messages"]) < turns else END

    builder = StateGraph(MessagesState).add_node("node", reply).add_edge(START, "node")
    graph = builder.add_conditional_edges("node", more).compile(WaypostSaver(local))
    graph.invoke({"messages": []}, thread(recursion_limit=turns + 10), durability="sync")
    saved = WaypostSaver(local).get(thread())["channel_values"]["messages"]
    assert [message.content for message in saved] == [text(turn) for turn in range(turns)]
    local.close()
    assert (tmp_path / "local.db").stat().st_size < turns * 5000


def test_a_message_is_stored_once_though_it_is_input_written_and_sent_to_tasks(local):
    builder = StateGraph(MessagesState).add_node("node", reply)
    builder.add_conditional_edges(START, lambda state: [Send("node", state)])
    for turn in range(20):
        graph = builder.compile(WaypostSaver(local))
        graph.invoke({"messages": [HumanMessage(text(-turn - 100), id=str(turn))]}, thread())
    assert pieces(local).count(text(-105).encode()) == 1  # a history below 4 KB is not looked into
    assert pieces(local).count(text(11).encode()) <= 2  # once more if it was written before it had an id


@pytest.mark.parametrize("seed", range(2))
def test_edits_removals_forks_and_changes_in_place_come_back_exactly(app, seed):
    chance, given_to_it = random.Random(seed), {}

    class Watched(WaypostSaver):
        def put(self, config, checkpoint, metadata, new_versions):
            given_to_it[checkpoint["id"]] = copy.deepcopy(checkpoint)
            return super().put(config, checkpoint, metadata, new_versions)

    def meddle(state):
        victim = chance.choice(state["messages"])
        match chance.randrange(5):
            case 0:
                return {"messages": [AIMessage(text(chance.random(), 6000), id=victim.id)]}
            case 1:
                return {"messages": [RemoveMessage(victim.id)]}
            case 2:
                victim.additional_kwargs.setdefault("notes", []).append(chance.random())
                return {}
        return {"messages": [AIMessage(text(chance.random(), 100)) for _ in range(12)]}

    graph = single(Watched(app), meddle)
    for _ in range(25):
        config = thread()
        if given_to_it and chance.random() < 0.2:
            config["configurable"]["checkpoint_id"] = chance.choice(list(given_to_it))
        graph.invoke({"messages": [("user", "Go on")]}, config, durability="sync")
    for saver in (graph.checkpointer, WaypostSaver(app)):
        assert {saved.checkpoint["id"]: saved.checkpoint for saved in saver.list(thread())} == given_to_it


def joined(parts):
    return b"".join(
        part if not isinstance(part, Piece) else joined(inner) if (inner := part.parts()) else part.data
        for part in parts
    )


@given(
    st.recursive(
        st.integers(0, 2**40) | st.integers(0, 5000).map("x".__mul__),
        lambda inner: (
            st.builds(operator.mul, st.lists(inner, max_size=3), st.sampled_from([1, 8, 70]))
            | st.builds(dict.fromkeys, st.sampled_from([range(3), range(20), range(40)]), inner)
            | inner.map(lambda value: msgspec.msgpack.Ext(5, msgspec.msgpack.encode(value)))
        ),
        max_leaves=3,
    ).filter(lambda value: len(msgspec.msgpack.encode(value)) < 10**6),
    st.binary(max_size=6),
)
def test_parts_join_up_to_the_bytes_that_were_cut(value, junk):
    for data in (packed := msgspec.msgpack.encode(value)), junk + packed, packed + junk, packed[:-1]:
        assert joined(cut(data)) == data


def test_odd_names_and_values_come_back(app):
    saver, odd = WaypostSaver(app), "a\0\n\\'?é"
    config = put(saver, {"configurable": {"thread_id": odd, "checkpoint_ns": odd}}, **{odd: text(0)})
    values = [None, b"", b"\xdd" * 5000, b"\xdf" * 5000, bytearray(300), list(range(5000))]
    saver.put_writes(config, [(odd, value) for value in values], odd, odd)
    [saved] = saver.list(None)
    assert (saved.config, saved.checkpoint["channel_values"]) == (config, {odd: text(0)})
    assert saved.pending_writes == [(odd, odd, value) for value in values]


def test_a_listing_goes_through_many_pages_and_keeps_to_its_app(app):
    saver, config, ids = WaypostSaver(app), thread(), []
    for _ in range(210):
        ids.append((config := put(saver, config))["configurable"]["checkpoint_id"])
    saver.copy_thread("t", "u")
    assert [saved.checkpoint["id"] for saved in saver.list(thread())] == ids[::-1]
    assert len(list(saver.list(None))) == 420
    with contextlib.closing(waypost.App("tes")) as other:
        assert list(WaypostSaver(other).list(None)) == []
        assert WaypostSaver(other).get_tuple(thread()) is None


def test_interrupts_and_subgraphs_resume_on_a_new_saver(app):
    def ask(state):
        return {"messages": [AIMessage(f"{interrupt('Which?')} {interrupt('Sure?')}")]}

    async def answer(given):
        return await single(WaypostSaver(app), single(None, ask)).ainvoke(given, thread())

    for each in {"messages": []}, Command(resume="this"), Command(resume="yes"):
        result = asyncio.run(answer(each))
    assert result["messages"][-1].content == "this yes"


def test_pruning_and_deleting_free_what_only_they_needed(app):
    graph = single(saver := WaypostSaver(app), reply)
    for turn in range(10):
        graph.invoke({"messages": [HumanMessage(text(-turn - 100), id=str(turn))]}, thread())
    graph.update_state(thread(), {"messages": [RemoveMessage("0")]})
    before = graph.get_state(thread()).values
    saver.copy_thread("t", "u")
    saver.delete_thread("t")
    assert text(-100).encode() in pieces(app)
    saver.prune(["u"])
    assert text(-100).encode() not in pieces(app)
    assert single(WaypostSaver(app), reply).get_state(thread("u")).values == before
    saver.delete_thread("u")
    assert rows(app) == [0, 0, 0]
    graph.invoke(before, thread("u", metadata={"run_id": "again"}))
    assert single(WaypostSaver(app), reply).get_state(thread("u")).values["messages"][:-1] == before["messages"]
    saver.delete_for_runs(["again"])
    assert rows(app) == [0, 0, 0]


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Deltas(TypedDict):
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]
    seldom: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_delta_channel_outlasts_copying_and_pruning(app, durability):
    def node(state):
        return {"often": [len(state["often"])], "seldom": [len(state["seldom"])]}

    graph, model = single(saver := WaypostSaver(app), node, Deltas), single(InMemorySaver(), node, Deltas)
    for turn in range(9):
        config, channels = thread(metadata={"run_id": f"run-{turn}"}), ["often", "seldom"]
        expected = model.invoke({"often": ["in"]}, config)
        assert graph.invoke({"often": ["in"]}, config, durability=durability) == expected
        assert saver.get_delta_channel_history(config=config, channels=channels) == (
            BaseCheckpointSaver.get_delta_channel_history(saver, config=config, channels=channels)
        )
        saver.copy_thread("t", f"copy-{turn}")
        saver.prune([f"copy-{turn}"])
        assert asyncio.run(graph.aget_state(thread(f"copy-{turn}"))).values == expected
    assert len(list(saver.list(thread("copy-8")))) < len(list(saver.list(thread()))) / 2
    before = rows(app)
    with pytest.raises(waypost.UsageError, match="rebuilds a DeltaChannel"):
        saver.delete_for_runs(["run-7"])
    assert rows(app) == before


def test_threads_are_exported(app):
    expected = single(WaypostSaver(app), reply).invoke({"messages": [("user", text(7))]}, thread())
    with waypost.Client() as client:
        client.export(file := io.BytesIO())
    waypost.Client.import_(io.BytesIO(file.getvalue()), "moved.db")
    with contextlib.closing(waypost.App("test", store="moved.db")) as moved:
        assert single(WaypostSaver(moved), reply).get_state(thread()).values == expected
        assert rows(moved) == rows(app)
    with pytest.raises(waypost.UsageError, match="no LangGraph threads"):
        waypost.Client.import_(io.BytesIO(file.getvalue()), "moved.db")


def test_a_lost_piece_is_reported(local):
    put(WaypostSaver(local), thread(), words=text(0, 2000))
    local._home.engine().store.write(lambda tx: tx.execute("DELETE FROM waypost_graph_pieces"))
    with pytest.raises(waypost.StoreError, match="thread t is damaged"):
        WaypostSaver(local).get_tuple(thread())


def test_a_busy_store_holds_up_no_loop_and_waiting_writes_share_a_commit(local, monkeypatch):
    saver, database, commits = WaypostSaver(local), local._home.engine().store.database, []
    write = database.write
    monkeypatch.setattr(database, "write", lambda work, **options: commits.append(write(work, **options)))

    async def main():
        with contextlib.closing(sqlite3.connect("local.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            puts = asyncio.gather(*(saver.aput(thread(str(n)), empty_checkpoint(), {}, {}) for n in range(20)))
            assert await saver.aget_tuple(thread("0")) is None
            assert not puts.done()
        await puts

    asyncio.run(main())
    assert (rows(local)[0], len(commits)) == (20, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_writes_that_go_with_a_checkpoint_are_stored_even_if_it_is_not(local, monkeypatch, fails):
    config = put(saver := WaypostSaver(local), thread())
    monkeypatch.setattr(_access, "_LINGER_SECONDS", 600)
    if fails:
        monkeypatch.setattr(_threads, "put", lambda *_: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(saver.put_writes, config, [("log", 1)], "task")
        until_sync(lambda: saver._batcher._waiting)
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            put(saver, config)
        writing.result(60)
    assert rows(local) == [2 - fails, 1, 0]


def test_what_was_saved_outlasts_a_kill(sync_project):
    @program
    def dying(app):
        def first(state):
            note("first")
            return {"messages": [("ai", "x" * 2000)]}

        def second(state):
            die_once()
            return {"messages": [("ai", "done")]}

        graph = StateGraph(MessagesState).add_sequence([first, second]).add_edge(START, "first")
        graph, config = graph.compile(WaypostSaver(app)), {"configurable": {"thread_id": "t"}}

        @app.workflow
        def main():
            given = None if graph.get_state(config).next else {"messages": []}
            return [len(each.content) for each in graph.invoke(given, config, durability="sync")["messages"]]

    sync_project.write(dying)
    sync_project.run(exits=KILLED)
    assert sync_project.call() == [2000, 4]
    assert len(notes("first")) == 1


class Log(TypedDict):
    log: Annotated[list, operator.add]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("ending", ["sealed", "superseded"])
def test_parallel_tasks_write_nothing_once_their_execution_is_over(app, is_async, ending):
    together, ended, before = threading.Barrier(2), threading.Event(), []

    def one(state):
        together.wait(60)
        until_sync(lambda: rows(app)[:2] == [2, 3])  # the input's, which are written in the background
        before.extend(rows(app))
        if ending == "sealed":
            context.place.get().execution.stop(waypost.StoreError("It is over."))
        else:
            app._home.engine().store.write(lambda tx: tx.execute("UPDATE waypost_runs SET epoch = epoch + 1"))
        ended.set()
        return {"log": ["one"]}

    def other(state):
        together.wait(60)
        ended.wait(60)
        raise ValueError("The tool failed.")

    builder = StateGraph(Log).add_node(one).add_node(other).add_edge(START, "one").add_edge(START, "other")
    graph = builder.compile(WaypostSaver(app))

    def blocking():
        return "again" if ended.is_set() else graph.invoke({"log": []}, thread())

    async def awaiting():
        return "again" if ended.is_set() else await graph.ainvoke({"log": []}, thread())

    with contextlib.suppress(waypost.StoreError):
        assert finish(app.workflow(awaiting if is_async else blocking).run("r")) == "again"
    assert rows(app) == before


def test_a_write_that_waits_for_its_commit_while_the_run_is_sealed_is_dropped(local):
    saver = WaypostSaver(local)

    @local.workflow
    async def main():
        with contextlib.closing(sqlite3.connect("local.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            late = asyncio.ensure_future(saver.aput(thread(), empty_checkpoint(), {}, {}))
            await asyncio.sleep(0)
            context.place.get().execution.seal(waypost.StoreError("It is over."))
        with pytest.raises(Sealed):
            await late

    with pytest.raises(waypost.StoreError, match="It is over"):
        asyncio.run(main.run("r"))
    assert rows(local) == [0, 0, 0]


def test_a_thread_goes_on_outside_the_run_that_began_it(local):
    graph, config, events = single(WaypostSaver(local), reply), thread(), []

    @local.workflow
    def main():
        events.extend(graph.stream({"messages": []}, config, stream_mode="debug"))
        events.append(graph.get_state(config))

    main.run("r")
    assert "waypost" not in repr([config, events])
    assert len(graph.invoke({"messages": []}, config)["messages"]) == 2


def test_bad_input_is_named(local):
    saver = WaypostSaver(local)
    for named, mistake in {
        "waypost.App": lambda: WaypostSaver("state.db"),
        "pickle_fallback": lambda: WaypostSaver(local, serde=JsonPlusSerializer(pickle_fallback=True)),
        "EncryptedSerializer": lambda: WaypostSaver(local, serde=EncryptedSerializer(None)),
        "thread_id": lambda: saver.get_tuple({"configurable": {}}),
        "strategy": lambda: saver.prune(["t"], strategy="oldest"),
        "thread_ids": lambda: saver.prune("tu", strategy="delete"),
    }.items():
        with pytest.raises(waypost.UsageError, match=named):
            mistake()


def test_a_saver_on_another_store_than_its_run_is_refused(local):
    with contextlib.closing(waypost.App("other", store="other.db")) as other:

        @local.workflow
        def main():
            put(WaypostSaver(other), thread())

        with pytest.raises(waypost.RunFailed, match="has another store"):
            main.run("r")
