"""Forks and replays. What was sent is judged by the books that the programs keep outside Waypost."""

import asyncio
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

import waypost
import waypost.testing
from waypost._runtime.effects import fakes
from waypost._store.tables import calls

from support.programs import awaited, program
from support.project import KILLED, finish
from support.world import die_once, note, notes

USER = ("users", "ann")


@program
def refunding(note, NEEDS_APPROVAL=False, EXTRA=0, BEFORE_PAYING=None, AFTER_PAYING=None):
    app = waypost.App("test", bundle={"cents": 500}, patience=1)
    facts = app.memory("facts")

    @app.step
    async def look(order: str) -> str:
        note("looked")
        return f"{order} is late"

    @app.step
    async def decide(text: str) -> int:
        note("decided")
        waypost.spend(tokens=waypost.bundle()["cents"], cost=0.5)
        return waypost.bundle()["cents"]

    @app.effect(once_per="{order}", needs_approval=NEEDS_APPROVAL)
    async def pay(order: str, cents: int) -> str:
        note("bank", cents)
        return f"paid {cents}"

    @pay.guard
    def _():
        note("guarded")

    @pay.undo
    async def _(cents):
        note("bank", -cents)

    @app.effect
    async def mail(reference: str) -> None:
        note("mails", reference)

    @app.workflow(on="paid")
    async def listener(value):
        note("heard")

    @app.workflow
    async def settle(order: str) -> str:
        cents = await decide(await look(order)) + EXTRA
        BEFORE_PAYING()
        return await pay(order, cents)

    @app.workflow(serial_by="{order}")
    async def main(order: str = "A1") -> str:
        paid = await settle(order)
        await mail(f"{waypost.run_id()} {waypost.uuid()}")
        AFTER_PAYING()
        return paid

    return facts


@program
def faking(pay):
    @pay.fake
    def _(cents):
        return f"would pay {cents}"


def fork(project, id="f", run="r", **options):
    """Makes a fork and drives it."""
    module = project.load()
    waypost.Client(module.app).fork(module.app, run, id=id, **options)
    return finish(module.main.resume(id))


def replay(project, **options):
    module = project.load()
    return waypost.Client(module.app).replay(module.app, **options)


def sent():
    return notes("bank"), len(notes("mails")), len(notes("guarded"))


def test_a_fork_runs_steps_again_from_its_cut_and_takes_the_results_of_equal_effects(project):
    project.write(refunding)
    project.call()
    before = project.explain()
    assert fork(project, before="decide") == "paid 500"
    assert (len(notes("looked")), len(notes("decided")), sent()) == (1, 2, ([500], 1, 1))
    assert project.explain() == before
    with project.client() as client:
        assert client.diff("r", "f").same
        assert "Run f (main), a fork of r, completed" in str(client.explain("f"))
        assert {run.run: run.fork_of for run in client.list() if not run.parent} == {"r": None, "f": "r"}
    assert fork(project, "g", "f", before="look") == "paid 500"
    assert sent() == ([500], 1, 1)


def test_another_effect_stops_a_fork_until_it_has_a_fake(project):
    project.write(refunding)
    project.call()
    with pytest.raises(waypost.RunBlocked, match=r'would have sent pay\(order="A1", cents=300\)') as stop:
        fork(project, before="decide", bundle={"cents": 300})
    assert stop.value.reason == "would_send"
    with project.client() as client:
        assert client.list(needs_person=True) == client.inbox().items == []
        assert '+ pay(order="A1", cents=300)' in str(client.diff("r", "f"))
        project.write(refunding, faking)
        assert finish(project.load().main.resume("f")) == "would pay 300"
        changes = [call["change"] for call in client.diff("r", "f").to_json()["calls"]]
    assert changes == ["outcome", "same", "outcome", "arguments", "same"]
    assert sent() == ([500], 1, 1)


@pytest.mark.parametrize(
    ("options", "result", "decided"),
    [
        ({"replace": {3: 70}}, "would pay 70", 1),
        ({"replace": {3: 70}, "before": "mail"}, "would pay 70", 1),
        ({"replace": {3: 70}, "before": "look"}, "would pay 70", 1),
        ({"replace": {2: "lost"}}, "paid 500", 2),
        ({"replace": {4: "refused"}}, "refused", 1),
    ],
)
def test_a_replaced_result_is_given_wherever_the_cut_is(sync_project, options, result, decided):
    sync_project.write(refunding, faking)
    sync_project.call()
    assert fork(sync_project, **options) == result
    assert (len(notes("decided")), sent()) == (decided, ([500], 1, 1))


def test_a_waiting_run_is_forked_without_an_approval_its_key_or_its_place_in_line(project):
    project.write(refunding, faking, NEEDS_APPROVAL=True)
    (call,) = project.waits()
    with pytest.raises(waypost.RunBlocked, match="would have sent mail"):
        fork(project, before="pay")
    assert sent() == ([], 0, 0)
    project.approve(call)
    assert project.call() == "paid 500"
    assert sent() == ([500], 1, 1)


@program
def in_a_saga(app, decide, pay):
    @app.workflow
    async def main():
        async with waypost.saga():
            await pay("A1", await decide("late"))
            if await waypost.receive("go") == "fail":
                raise ValueError("no")


@pytest.mark.parametrize("how", ["cancel", "rewind", "fail"])
def test_a_fork_sends_no_undo(project, how):
    project.write(refunding)
    project.edit(in_a_saga)
    project.waits()
    with pytest.raises(waypost.RunWaiting):
        fork(project, before="go")
    with project.client() as client:
        if how == "fail":
            client.send("f", "go", "fail")
        else:
            client.cancel("f") if how == "cancel" else client.rewind("f", before="decide", undo=True)
        with pytest.raises(waypost.RunStopped):
            finish(project.load().main.resume("f"))
        undos = [call for branch in client.history("f").to_json()["branches"] for call in branch["calls"]]
    assert [call["state"] for call in undos if call["kind"] == "undo"] == ["done"]
    assert notes("bank") == [500]
    assert project.states()[1] == ("pay", "done")


@program
def transacting(app):
    @app.transaction
    def book(connection, cents):
        note("bank", cents)

    @app.effect(standalone=True)
    def alone():
        note("bank", 1)


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda book: book(7), r"sent book\(cents=7\)"),
        (lambda alone: alone(), r"sent alone\(\)"),
        (lambda: awaited(waypost.emit("paid", 7)), r"emitted paid\(value=7\)"),
        (lambda listener: awaited(listener.start("l", 7)), "started run l of listener"),
        (lambda app: waypost.Client(app).send("r", "go"), "sent run r a message on go"),
    ],
)
def test_no_other_kind_of_send_leaves_a_fork(project, act, said):
    project.write(refunding, transacting)
    project.call()
    project.edit(BEFORE_PAYING=act)
    with pytest.raises(waypost.RunBlocked, match=f"would have {said}"):
        fork(project, before="decide")
    with project.client() as client:
        assert {run.run for run in client.list() if not run.parent} == {"r", "f"}
    assert notes("bank") == [500]


def test_a_fork_decides_nothing_for_another_run(sync_project):
    sync_project.write(refunding, NEEDS_APPROVAL=True)
    sync_project.waits()
    sync_project.edit(BEFORE_PAYING=lambda app: waypost.Client(app).approve("r", 4))
    with pytest.raises(waypost.RunFailed, match="is a fork, so its code cannot approve"):
        fork(sync_project, before="decide")
    assert ("pay", "awaiting_approval") in sync_project.states()


def test_a_recorded_emit_starts_nothing_and_a_worker_sends_nothing(async_project):
    project = async_project
    project.write(refunding, faking, AFTER_PAYING=lambda: awaited(waypost.emit("paid", 7)))
    project.call()
    app = project.load().app
    waypost.Client(app).fork(app, "r", id="f", before="decide", bundle={"cents": 1})
    project.waypost("worker", "agent.py", "--drain")
    assert project.explain("f")["result"] == "would pay 1"
    assert (sent(), len(notes("heard"))) == (([500], 1, 1), 1)


@program
def remembering(app, facts, decide):
    @app.step
    async def ask(chat: waypost.Conversation) -> str:
        note("asked", [message["content"] for message in chat.window()])
        return "hello"

    @app.workflow
    async def main(said: str = "hi"):
        chat, own = await waypost.Conversation.open("ann", "openai-chat"), waypost.Conversation("openai-chat")
        own.append({"role": "user", "content": "aside"})
        await ask(own)
        chat.append({"role": "user", "content": said})
        chat.append({"role": "assistant", "content": await ask(chat)})
        cents = await decide(said)
        chat.append({"role": "user", "content": f"{cents} it is"})
        await facts.put(USER, "owed", {"text": f"owed {cents}"})
        found = await facts.search(USER, f"{cents}")
        return len(chat.messages()), await facts.get(USER, "owed"), [fact.key for fact in found]


def test_a_fork_has_its_own_conversations_and_memory_and_outlives_its_origin(project):
    project.write(refunding)
    project.edit(remembering)
    project.call(run="earlier", said="first")
    project.call()
    project.call(run="later", said="last")
    facts = project.load().facts
    with project.client() as client:
        kept = client.conversation("ann"), facts.history_sync(USER, "owed")
        assert [each.verdict for each in replay(project)] == ["same"] * 3
        assert len(notes("asked")) == 6
        assert fork(project, before="decide", bundle={"cents": 3}) == (6, {"text": "owed 3"}, ["owed"])
        assert len(notes("asked")) == 6
        app = project.load().app
        client.fork(app, "r", id="g", before="ask")
        client.prune(waypost.Retention(journal=0, ledger=0))
        assert finish(project.load().main.resume("g"))[0] == 6
        assert notes("asked")[6:] == [["first", "hello", "500 it is", "hi"]]
        assert (client.conversation("ann"), facts.history_sync(USER, "owed")) == kept


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"run": "nope", "before": 1}, "no run"),
        ({"before": 99}, "has no call 99; it has 1 .settle., 2 .look., 3 .decide., 4 .pay."),
        ({"replace": {99: 1}}, "has no call 99; it has 1 .settle., 2 .look."),
        ({"before": 1, "bundle": {"cent": 1}}, "has no entry 'cent'; it has cents"),
        ({"before": "think"}, "has no call 'think'; it has settle, look, decide, pay, mail"),
        ({}, "needs the call to start before"),
        ({"before": 1, "id": "r"}, "exists already"),
        ({"replace": {3: "many"}}, r"does not fit the result of decide \(call 3\)"),
        ({"replace": {1: "paid"}}, "cannot be replaced"),
        ({"before": 1, "bundle": [1]}, "A bundle is a mapping"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(sync_project, options, cause):
    sync_project.write(refunding)
    sync_project.call()
    before = sync_project.dump()
    with pytest.raises(waypost.WaypostError, match=cause):
        fork(sync_project, **options)
    assert sync_project.dump() == before


def test_a_pruned_journal_and_an_unknown_step_are_refused(sync_project):
    sync_project.write(refunding)
    sync_project.call()
    with pytest.raises(waypost.UsageError, match=r"there is no such step\. The steps are decide, look"):
        replay(sync_project, live="think")
    with pytest.raises(waypost.UsageError, match="it is an effect"):
        replay(sync_project, live="pay")
    with sync_project.client() as client:
        client.prune(waypost.Retention(journal=0))
        for refused in (lambda: fork(sync_project, before=1), lambda: client.export("r.jsonl", run="r")):
            with pytest.raises(waypost.WrongState, match="has been pruned"):
                refused()
    assert not Path("r.jsonl").exists()


def test_a_replay_calls_only_what_is_live_and_writes_nothing(project):
    project.write(refunding)
    project.call()
    project.call(run="s", order="B2")
    before = project.dump()
    assert [(each.run, each.verdict) for each in replay(project)] == [("s", "same"), ("r", "same")]
    assert [each.verdict for each in replay(project, live="look", last=1)] == ["same"]
    assert (len(notes("looked")), len(notes("decided"))) == (3, 2)
    (cheap,) = replay(project, live=["decide"], bundle={"cents": 30}, last=1)
    assert (cheap.verdict, cheap.tokens, cheap.original_tokens, cheap.cost) == ("different", 30, 500, Decimal("0.5"))
    assert {'- pay(order="B2", cents=500)', '+ pay(order="B2", cents=30)'} <= set(cheap.effects)
    project.edit(EXTRA=1)  # in a child that had completed
    assert [each.verdict for each in replay(project)] == ["different"] * 2
    project.edit(EXTRA=0, AFTER_PAYING=lambda decide: awaited(decide("more")))
    assert "comes to the step decide" in replay(project, last=1)[0].why
    assert (project.dump(), sent(), len(notes("decided"))) == (before, ([500, 500], 2, 2), 3)


@program
def looping(app, decide, pay, EXTRA=0):
    async def turn(count):
        await pay(f"A{count}", await decide(f"{count}") + EXTRA * count)
        await waypost.sleep(0)
        return count + 1 if count < 2 else waypost.Done(await waypost.receive("go"))

    @app.workflow
    async def main():
        return await waypost.loop(turn, 0)


def test_the_passes_of_a_loop_run_again_with_their_timers_and_messages(project):
    project.write(refunding)
    project.edit(looping)
    project.waits()
    with project.client() as client:
        client.send("r", "go", "bye")
    project.call()
    assert replay(project)[0].verdict == replay(project, live="decide")[0].verdict == "same"
    assert fork(project, before=2) == "bye"
    project.edit(EXTRA=1)
    assert '+ pay(order="A1", cents=501)' in replay(project)[0].effects
    assert notes("bank") == [500] * 3


def test_an_exported_run_is_a_regression_test(project):
    project.write(refunding, AFTER_PAYING=lambda: {}["status"])
    with pytest.raises(waypost.RunFailed):
        project.call()
    with project.client() as client:
        assert client.export("r.jsonl", run="r") == 1
    with pytest.raises(AssertionError, match="KeyError") as failure:
        waypost.testing.replay("r.jsonl", project.load().main)
    assert isinstance(failure.value.__cause__, KeyError)
    project.edit(AFTER_PAYING=None)
    assert waypost.testing.replay("r.jsonl", project.load().main).result == "paid 500"
    with pytest.raises(waypost.UsageError, match="holds a run of main, not of settle"):
        waypost.testing.replay("r.jsonl", project.load().settle)
    project.edit(EXTRA=1)
    with pytest.raises(AssertionError, match=r'\+ pay\(order="A1", cents=501\)'):
        waypost.testing.replay("r.jsonl", project.load().main)
    assert (sent(), len(notes("decided"))) == (([500], 1, 1), 1)


def test_the_commands(sync_project):
    project = sync_project
    project.write(refunding, faking)
    project.call()
    assert project.waypost("fork", "agent.py", "r", "--id", "f", "--replace", "3=70").json == "would pay 70"
    assert project.waypost("diff", "r", "f", "--json").json["same_effects"] is False
    cheaper = ["--live", "decide", "--bundle", json.dumps({"cents": 30}), "--json"]
    assert [each["verdict"] for each in project.waypost("replay", "agent.py", *cheaper, exits=1).json] == ["different"]


@program
def prompting(app):
    @app.step
    async def ask(chat: waypost.Conversation) -> str:
        return note("asked", chat.window()[0]["content"])

    @app.workflow
    async def main():
        chat = waypost.Conversation("openai-chat")
        chat.append({"role": "system", "content": f"Pay {waypost.bundle()['cents']}."})
        for _ in range(2):
            chat.append({"role": "user", "content": "Well?"})
            await ask(chat)
            chat.append({"role": "assistant", "content": "Yes."})


def test_a_new_prompt_reaches_only_the_steps_that_run_again(sync_project):
    sync_project.write(refunding)
    sync_project.edit(prompting)
    sync_project.call()
    assert replay(sync_project, bundle={"cents": 1})[0].verdict == "same"
    fork(sync_project, before="ask", bundle={"cents": 2})
    replay(sync_project, live="ask", bundle={"cents": 3})
    assert notes("asked") == ["Pay 500.", "Pay 500.", "Pay 2.", "Pay 3.", "Pay 3."]


def test_calls_after_the_cut_are_found_under_their_former_names(sync_project):
    sync_project.write(refunding)
    sync_project.call()
    source = Path("agent.py").read_text()
    for old, new in {
        "@app.step\ndef decide": "@app.step(formerly='decide')\ndef judge",
        "decide(look": "judge(look",
        "@app.effect\ndef mail": "@app.effect(formerly='mail')\ndef post",
        " mail(f": " post(f",
    }.items():
        assert old in source
        source = source.replace(old, new)
    Path("agent.py").write_text(source)
    assert replay(sync_project, live="look")[0].verdict == "same"
    assert len(notes("decided")) == 1
    assert replay(sync_project, live="judge")[0].verdict == "same"
    assert len(notes("decided")) == 2


def test_a_fork_that_crashes_takes_each_recorded_effect_once(sync_project):
    sync_project.write(refunding, AFTER_PAYING=lambda mail: [mail("again"), mail("again")])
    sync_project.call()
    sync_project.edit(AFTER_PAYING=lambda mail: [mail("again"), die_once(), mail("again"), mail("again")])
    sync_project.waypost("fork", "agent.py", "r", "--id", "f", "--before", "look", exits=KILLED)
    with pytest.raises(waypost.RunBlocked, match="would have sent mail"):
        sync_project.call(run="f")
    assert [state for name, state in sync_project.states("f") if name == "mail"] == ["done"] * 3 + ["not_sent"]
    assert sent() == ([500], 3, 1)


@pytest.mark.parametrize("act", [lambda mail: mail("new"), lambda book: book(7)])
def test_a_path_that_forgets_about_forks_still_sends_nothing(sync_project, monkeypatch, act):
    async def unanswered(driver, caller, call, *_):
        return call

    sync_project.write(refunding, transacting)
    sync_project.call()
    sync_project.edit(BEFORE_PAYING=act)
    monkeypatch.setattr(fakes, "answer", unanswered)
    with pytest.raises(waypost.RunBlocked, match="would have run the"):
        fork(sync_project, before="decide")
    for doubt in (call for call in sync_project.explain("f")["calls"] if call["state"] == "in_doubt"):
        with sync_project.client() as client:
            client.resolve("f", doubt["call"], send_again=True)
    with pytest.raises(waypost.RunBlocked, match="would have run the"):
        sync_project.call(run="f")
    assert sent() == ([500], 1, 1)


@program
def streaming(app, look, decide):
    @app.step
    async def tell(text: str):
        note("told")
        yield text

    @app.workflow
    async def main():
        return [chunk async for chunk in tell(await look("A1"))], await decide("late")


def test_a_stream_that_is_not_live_gets_its_recorded_chunks(project):
    project.write(refunding)
    project.edit(streaming)
    project.call()
    assert replay(project, live="look")[0].verdict == "same"
    assert fork(project, replace={1: "A1 is late"}, before="decide") == (["A1 is late"], 500)
    assert len(notes("told")) == 1
    assert fork(project, "g", replace={1: "lost"}, before="decide") == (["lost"], 500)


@program
def using_tools(app, look):
    @app.step
    async def ask(chat: waypost.Conversation) -> str:
        return chat.window()[-1]["content"]

    @app.workflow
    async def main():
        chat = waypost.Conversation("openai-chat")
        chat.append({"role": "user", "content": "Well?"})
        await ask(chat)
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        chat.append({"role": "assistant", "tool_calls": [call]})
        (found,) = await asyncio.gather(look("A1"))
        chat.append({"role": "tool", "tool_call_id": "1", "content": found})
        return await ask(chat), await look("B2")


def test_no_decision_is_kept_on_a_replaced_result(async_project):
    async_project.write(refunding)
    async_project.edit(using_tools)
    async_project.call()
    assert fork(async_project, replace={2: "lost"}, before=4)[0] == "lost"


@pytest.mark.parametrize(
    "act",
    [
        lambda listener, order: listener.start(order, 7),
        lambda app, order: waypost.Client(app).send("w", "go", id=order),
    ],
)
def test_a_replay_notices_a_start_or_a_message_that_its_origin_did_not_make(sync_project, act):
    project = sync_project
    project.write(refunding)
    project.load().listener.start("w", 1)
    project.call()
    project.edit(BEFORE_PAYING=act)
    project.call(run="s", order="B2")
    before = project.dump()
    for live in ((), "decide"):
        found = {each.run: each for each in replay(project, live=live)}
        assert (found["r"].verdict, found["s"].verdict) == ("unverified", "same")
        assert "It would have" in found["r"].why
    assert project.dump() == before


@program
def straying(app, facts, alone, listener):
    @app.step
    def decide(text: str) -> int:
        client = waypost.Client(app)
        acts = [
            alone,
            lambda: listener.start("l", 7),
            lambda: client.send("r", "go"),
            lambda: client.cancel("r"),
            lambda: listener.resume("l"),
            lambda: facts.put_sync(USER, "owed", 1),
        ]
        with ThreadPoolExecutor(1) as pool:
            for act in acts:
                note("refused", "A fork sends nothing" in str(pool.submit(act).exception()))
        return 500


def test_a_thread_without_the_context_of_its_fork_sends_nothing(sync_project):
    project = sync_project
    project.write(refunding, transacting)
    project.call()
    project.edit(straying)
    with project.client() as client:
        client.export("r.jsonl", run="r")
    project.waypost("fork", "agent.py", "r", "--id", "f", "--before", "decide")
    project.waypost("replay", "agent.py", "--live", "decide")
    waypost.testing.replay("r.jsonl", project.load().main, live="decide")
    assert (notes("refused"), notes("bank")) == ([True] * 18, [500])
    project.load().alone()
    assert notes("bank") == [500, 1]


def test_no_thread_sends_a_standalone_effect_while_its_process_drives_a_fork(sync_project):
    @program
    def sending_from_a_pool(app, alone):
        @app.step
        def decide(text: str) -> int:
            with ThreadPoolExecutor(1) as pool:
                note("refused", "A fork sends nothing" in str(pool.submit(alone).exception()))
            return 500

    project = sync_project
    project.write(refunding, transacting)
    project.call()
    project.edit(sending_from_a_pool)
    with project.client() as client:
        client.fork(project.load().app, "r", id="f", before="decide")
    project.call(run="f")
    assert (notes("refused"), notes("bank")) == ([True], [500])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(project.load().alone).result()
    assert notes("bank") == [500, 1]


def test_an_upgraded_fork_keeps_its_bundle_and_sends_nothing(sync_project):
    project = sync_project
    project.write(refunding)
    project.call()
    app = project.load().app
    with project.client() as client:
        client.fork(app, "r", id="f", before="decide", bundle={"cents": 300})
        assert client.upgrade(app, "f").ok
        with pytest.raises(waypost.RunBlocked, match="cents=300"):
            project.call(run="f")
        assert client.upgrade(app, "f").ok
    project.write(refunding, faking)
    assert (project.call(run="f"), sent()) == ("would pay 300", ([500], 1, 1))


@program
def failing_in_a_saga(app, pay, mail, IN_STEP=None, IN_WORKFLOW=None, PAYS=True):
    @app.step
    async def judge() -> int:
        IN_STEP()
        return 1

    @app.workflow
    async def main():
        try:
            async with waypost.saga():
                if PAYS:
                    await pay("A1", 5)
                await judge()
                IN_WORKFLOW()
        except KeyError:
            await mail("sorry")
            raise
        return "done"


@pytest.mark.parametrize(
    ("bug", "live"),
    [({"IN_STEP": lambda: {}["status"]}, ["judge"]), ({"IN_WORKFLOW": lambda: [][0]}, [])],
    ids=["step", "workflow"],
)
def test_a_fixed_run_need_not_repeat_what_it_did_because_it_failed(sync_project, bug, live):
    project = sync_project
    project.write(refunding)
    project.edit(failing_in_a_saga, **bug)
    with pytest.raises(waypost.RunFailed):
        project.call()
    with project.client() as client:
        client.export("r.jsonl", run="r")
    for given in ([], live):
        with pytest.raises(AssertionError, match=r"^The replay of r \(main\) failed with") as failure:
            waypost.testing.replay("r.jsonl", project.load().main, live=given)
        assert ('live=["judge"]' in str(failure.value)) == (given != live)
    project.edit(**dict.fromkeys(bug))
    assert waypost.testing.replay("r.jsonl", project.load().main, live=live).result == "done"
    project.edit(PAYS=False)
    with pytest.raises(AssertionError, match="pay"):
        waypost.testing.replay("r.jsonl", project.load().main, live=live)
    assert notes("bank") == [5, -5]


def test_a_run_whose_conversation_is_erased_is_unverified(sync_project):
    project = sync_project
    project.write(refunding)
    project.edit(remembering)
    project.call(run="earlier", said="first")
    project.call()
    with project.client() as client:
        client.forget_conversation("ann")
    assert [(each.verdict, "has been erased" in each.why) for each in replay(project)] == [("unverified", True)] * 2
    project.call(run="anew", said="other")
    assert [each.verdict for each in replay(project, last=2)] == ["same", "unverified"]
    with pytest.raises(waypost.WrongState, match="has been erased"):
        fork(project, before="decide")


@program
def faking_badly(pay):
    @pay.fake
    def _(cents):
        return cents


def test_a_fake_must_fit_its_effect_and_a_replay_takes_no_misspelt_entry(sync_project):
    sync_project.write(refunding, faking_badly)
    sync_project.call()
    with pytest.raises(waypost.RunBlocked, match="type int, which does not fit the effect's annotation, str"):
        fork(sync_project, replace={3: 70})
    with pytest.raises(waypost.UsageError, match="has no entry 'cent'"):
        replay(sync_project, bundle={"cent": 1})


@program
def hoarding(app, facts, look):
    @app.workflow
    def main():
        facts.put_sync(USER, "real", look("A1"))
        for count in range(20):
            facts.put_sync(USER, f"{count % 2}", count)
            assert facts.get_sync(USER, f"{count % 2}") == count
        facts.forget_sync(USER, "0")
        found = [fact.key for fact in facts.search_sync(USER)], len(facts.history_sync(USER, "1"))
        facts.forget_sync(USER[:1])
        return found, facts.get_sync(USER, "1")


def test_a_fork_reads_each_of_its_changes_to_a_memory_once(sync_project, monkeypatch):
    def counted(*args, **options):
        read.extend(found := values_of(*args, **options))
        return found

    sync_project.write(refunding)
    sync_project.edit(hoarding)
    real, read, values_of = sync_project.call(), [], calls.values_of
    monkeypatch.setattr(calls, "values_of", counted)
    assert fork(sync_project, before="look") == real == ((["1", "real"], 10), None)
    assert len(read) == 23


@program
def second_app():
    other = waypost.App("other")

    @other.workflow
    def greet():
        return "hello"


def test_the_apps_of_one_file_are_replayed_as_one(sync_project):
    project = sync_project
    project.write(refunding, second_app)
    project.load().greet.run("first")
    project.call()
    project.load().greet.run("last")
    options = ["--last", "2", "--live", "decide", "--bundle", '{"cents": 500}', "--json"]
    assert [each["run"] for each in project.waypost("replay", "agent.py", *options).json] == ["last", "r"]
    assert len(notes("decided")) == 2


def test_the_progress_bar_leaves_what_steps_print_as_it_is(monkeypatch):
    pytest.importorskip("typer")
    from waypost._cli.forks import _progress_bar

    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    with _progress_bar():
        print("[/INST] :smile:", end="", file=sys.stderr, flush=True)
    assert "[/INST] :smile:" in screen.getvalue()
