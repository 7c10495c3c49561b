import asyncio
import contextlib
import os

import pytest

import waypost

from support.programs import awaited, program
from support.project import KILLED, finish
from support.world import die_once, first_time, note, notes, together, until, until_sync


@program
def tools(app, LIMIT=10**9):
    class TooLong(Exception):
        status_code, body = 400, "prompt is too long"

    @app.step
    async def model(chat):
        if len(str(note("windows", chat.window()))) > LIMIT:
            raise TooLong
        return {"role": "assistant", "content": f"reply {len(notes('windows'))} " + os.urandom(150).hex()}

    @app.step
    async def summarise(text):
        note("summaries", text)
        return f"summary {len(notes('summaries')) + 1}"

    @app.step
    async def fail_once():
        return 1 / (not first_time("failed"))

    @app.effect
    async def pay(order):
        return note("bank", order)

    async def exchange(chat, text):
        chat.append({"role": "user", "content": text})
        chat.append(await chat.ask(model, summarise=summarise))


@program
def workflow(app, BODY):
    @app.workflow
    async def main(text=""):
        BODY()


def write(project, body, *more, **blanks):
    """Writes the tools, the parts in `more`, and a `main` that has this body."""
    project.write(tools, *more, workflow, BODY=body, **blanks)


def starts(messages):
    return [message["content"][:7] for message in messages]


def test_a_full_window_is_compacted_and_keeps_the_notes_the_ledger_and_the_originals(project):
    async def refund(exchange, pay):
        chat = waypost.Conversation("openai-chat", budget=900)
        chat.append({"role": "system", "content": "Be kind."})
        waypost.notes.set_goal("Refund W1")
        waypost.notes.decide("Refund in full", because="it never came")
        await pay("W1")
        for n in range(20):
            await exchange(chat, f"ask {n}")
            if n == 12:
                die_once()
        return chat.messages()

    write(project, refund)
    project.run(exits=KILLED)
    originals = project.call()
    assert (len(originals), len(notes("windows")), notes("bank")) == (41, 20, ["W1"])
    system, summary, *rest = notes("windows")[-1]
    assert (system, rest) == (originals[0], originals[-1 - len(rest) : -1])
    for kept in ("Refund W1", "Refund in full Because: it never came", 'pay(order="W1")'):
        assert kept in summary["content"]
    assert summary["content"].endswith(f"summary {len(notes('summaries')) + 1}")
    assert all(message["content"] in str([notes("summaries"), rest]) for message in originals[1:-1])


def test_an_overflow_that_the_provider_reports_is_compacted_and_asked_again(project):
    async def overflow(exchange):
        chat = waypost.Conversation("anthropic")
        for n in range(8):
            await exchange(chat, f"ask {n}")
        die_once()
        return len(chat.messages())

    write(project, overflow, LIMIT=2000)
    project.run(exits=KILLED)
    asked = len(notes("windows"))
    assert (project.call(), len(notes("windows")), asked > 8, bool(notes("summaries"))) == (16, asked, True, True)


def test_a_budget_smaller_than_the_notes_is_refused(project):
    async def note_too_much(exchange):
        chat = waypost.Conversation("anthropic", budget=300)
        waypost.notes.assume("x" * 1000)
        for n in range(8):
            await exchange(chat, f"ask {n}")

    write(project, note_too_much)
    with pytest.raises(waypost.RunFailed, match="A budget of 300 tokens is smaller than the"):
        project.call()


async def continue_with_ann(text, exchange, fail_once, pay, OPTIONS=lambda: {"budget": 700}):
    chat = await waypost.Conversation.open("ann", "openai-chat", **OPTIONS())
    if chat.is_empty:
        chat.append({"role": "system", "content": "Be kind."})
    await exchange(chat, text)
    if text == "wait":
        await waypost.receive("go")
    if text == "fail":
        await fail_once()
    if text in ("pay", "fail"):
        await pay("W1")


def test_a_conversation_goes_on_across_runs_and_can_be_erased(project):
    write(project, continue_with_ann)
    main = project.load().main
    for n, text in enumerate(["pay", *["more"] * 9]):
        finish(main.run(f"r{n}", text))
    system, summary, *_ = notes("windows")[-1]
    assert (system["content"], 'pay(order="W1")' in summary["content"]) == ("Be kind.", True)
    assert starts(project.waypost("conversations", "show", "ann").json)[:5] == [
        "Be kind",
        "pay",
        "reply 1",
        "more",
        "reply 2",
    ]
    assert [(c["id"], c["messages"]) for c in project.waypost("conversations", "list", "--json").json] == [("ann", 21)]
    project.waypost("conversations", "forget", "ann")
    finish(main.run("later", "again"))
    assert starts(notes("windows")[-1]) == ["Be kind", "again"]


def test_one_run_at_a_time_has_a_conversation(project):
    write(project, continue_with_ann)
    with pytest.raises(waypost.RunWaiting):
        project.call("wait")
    with pytest.raises(waypost.RunFailed, match="Run r has the conversation 'ann' and is waiting"):
        project.call("next", run="second")
    project.waypost("check", "agent.py", "--strict")
    with project.client() as client:
        with pytest.raises(waypost.UsageError, match="cancel it"):
            client.forget_conversation("ann")
        client.send("r", "go", 1)
    project.call("wait")
    project.call("next", run="second")
    assert starts(notes("windows")[-1]) == ["Be kind", "wait", "reply 1", "next"]


def test_a_rewind_takes_back_the_tail(project):
    write(project, continue_with_ann)
    project.call("hi")
    with project.client() as client:
        client.rewind("r", "model")
        assert starts(client.conversation("ann")) == ["Be kind", "hi"]
        project.call("hi")
        assert starts(client.conversation("ann")) == ["Be kind", "hi", "reply 2"]


async def talk_in_a_loop(exchange, CHAT=lambda state: state[0], SYSTEM=None, EACH_TURN=None):
    async def turn(state):
        chat, n = CHAT(), state[1]
        await exchange(chat, f"ask {n}")
        EACH_TURN()
        if n == 9:
            die_once()
        return (chat, n + 1) if n < 11 else waypost.Done(chat)

    outer = waypost.Conversation("openai-chat", budget=700)
    if SYSTEM:
        outer.append({"role": "system", "content": SYSTEM})
    return (await waypost.loop(turn, (outer, 0))).messages()


def test_a_conversation_lives_in_the_state_of_a_loop(project):
    write(project, talk_in_a_loop)
    project.run(exits=KILLED)
    assert starts(project.call())[::2] == [f"ask {n}" for n in range(12)]
    assert len(notes("windows")) == 12


def test_one_that_a_loop_changes_outside_its_state_is_refused(project):
    write(project, talk_in_a_loop, CHAT=lambda outer: outer)
    with pytest.raises(waypost.RunFailed, match="Keep it in the loop's state"):
        project.call()


def test_a_message_that_repeats_a_result_is_not_stored_again(sync_project):
    async def greet(exchange):
        chat = waypost.Conversation("anthropic")
        for _ in range(5):
            await exchange(chat, "hi")

    write(sync_project, greet)
    sync_project.call()
    rows = sync_project.dump()
    assert max(len(row["value"]) for row in rows if "head" in row) < 50
    assert len({len(row["compared"]) for row in rows if row.get("name") == "model"}) <= 2


def test_a_rewind_takes_back_notes_too(project):
    write(project, lambda summarise: waypost.notes.assume(awaited(summarise("x"))))
    project.call()
    with project.client() as client:
        client.rewind("r", "summarise")
        note("summaries")
        project.call()
        assert client.brief("r").endswith("Assumptions:\n- summary 4")


def test_a_conversation_outlives_its_runs_journals_until_it_expires(sync_project):
    write(sync_project, continue_with_ann, OPTIONS=lambda text: {"ttl": 0.001 if text == "last" else None})
    sync_project.call("hi")
    with sync_project.client() as client:
        before = client.conversation("ann")
        client.prune(waypost.Retention(journal=0, ledger=0))
        assert (client.list(), client.conversation("ann")) == ([], before)
        sync_project.call("last", run="later")
        assert notes("windows")[-1][:3] == before
        until_sync(lambda: (client.prune(waypost.Retention()), not client.conversations())[1])


def test_a_pruned_loop_keeps_its_conversation_and_its_notes(sync_project):
    write(sync_project, talk_in_a_loop, EACH_TURN=lambda n: waypost.notes.assume(f"turn {n}"))
    sync_project.run(exits=KILLED)
    sync_project.waypost("prune", "--checkpoints", "1")
    assert starts(sync_project.call())[1::2][:9] == [f"reply {n}" for n in range(1, 10)]
    with sync_project.client() as client:
        assert "- turn 0\n" in client.brief("r")


@pytest.mark.parametrize("meanwhile", ["continued", "erased"])
def test_a_failed_run_does_not_act_on_a_conversation_that_has_moved_on(project, meanwhile):
    write(project, continue_with_ann)
    with pytest.raises(waypost.RunFailed):
        project.call("fail")
    if meanwhile == "continued":
        project.call("hi", run="next")
    else:
        with project.client() as client:
            client.forget_conversation("ann")
    with pytest.raises(waypost.RunFailed, match="cannot go back to the conversation"):
        project.call("fail")
    assert notes("bank") == []


def test_a_rewind_leaves_what_an_earlier_run_of_the_same_id_said(sync_project):
    write(sync_project, continue_with_ann)
    sync_project.call("first")
    with sync_project.client() as client:
        client.prune(waypost.Retention(journal=0, ledger=0))
        sync_project.call("second")
        client.rewind("r", 1)
        assert starts(client.conversation("ann")) == ["Be kind", "first", "reply 1"]


@program
def child(app, exchange, AFTER_TALKING=None):
    @app.workflow
    async def talk(chat):
        await exchange(chat, "inner")
        AFTER_TALKING()
        return chat


USES = {
    "argument": lambda chat, model: awaited(model(chat)),
    "window": lambda chat: chat.window(),
    "messages": lambda chat: chat.messages(),
    "is_empty": lambda chat: chat.is_empty,
}


@pytest.mark.parametrize("use", USES)
def test_one_that_a_child_has_added_to_is_refused_wherever_it_is_used(project, use):
    async def use_the_outdated_copy(talk, USE):
        chat = waypost.Conversation("anthropic")
        await talk(chat)
        USE()

    write(project, use_the_outdated_copy, child, USE=USES[use])
    with pytest.raises(waypost.RunFailed, match="return it from the child"):
        project.call()
    assert len(notes("windows")) == 1


def test_a_child_that_is_retried_still_returns_its_conversation(project):
    async def count_messages(talk):
        chat = await talk(waypost.Conversation("anthropic"))
        return len(chat.messages())

    write(project, count_messages, child, AFTER_TALKING=lambda fail_once: awaited(fail_once()))
    with pytest.raises(waypost.RunFailed, match="ZeroDivisionError"):
        project.call()
    assert project.call() == 2


def test_a_replay_does_not_let_an_outdated_copy_replace_what_a_child_said(project):
    async def append_to_the_outdated_copy(talk):
        chat = await waypost.Conversation.open("ann", "openai-chat", budget=700)
        await talk(chat)
        await waypost.receive("go")
        chat.append({"role": "user", "content": "outer"})

    write(project, append_to_the_outdated_copy, child)
    project.waits()
    with project.client() as client:
        client.send("r", "go", 1)
        assert "return it from the child" in project.blocks("diverged")
        assert starts(client.conversation("ann")) == ["inner", "reply 1"]


def test_a_new_prompt_costs_a_loop_none_of_its_messages(project):
    write(project, talk_in_a_loop, SYSTEM="Be kind.")
    project.run(exits=KILLED)
    project.edit(SYSTEM="Be terse.")
    assert starts(project.call())[1::2] == [f"ask {n}" for n in range(12)]


def test_a_rewind_replaces_what_was_appended_after_a_child_from_other_branches(project):
    async def append_from_a_branch(talk, model):
        chat = await talk(waypost.Conversation("anthropic"))
        chat.append(*await together(lambda: model(chat)))
        return chat.messages()

    write(project, append_from_a_branch, child)
    project.call()
    with project.client() as client:
        client.rewind("r", "model")
    assert starts(project.call()) == ["inner", "reply 1", "reply 3"]


def test_a_retried_run_whose_child_had_opened_the_conversation_leaves_later_messages_alone(project):
    @program
    def opening_in_a_child(app, exchange, fail_once):
        @app.workflow
        async def opened():
            return await waypost.Conversation.open("ann", "openai-chat", budget=700)

        @app.workflow
        async def main(text):
            chat = await opened()
            if text == "fail":
                await fail_once()
            await exchange(chat, text)

    project.write(tools, opening_in_a_child)
    with pytest.raises(waypost.RunFailed):
        project.call("fail")
    project.call("hi", run="next")
    with pytest.raises(waypost.RunFailed, match="run next has it"):
        project.call("fail")
    with project.client() as client:
        assert starts(client.conversation("ann")) == ["hi", "reply 1"]


def test_threads_that_race_to_make_conversations_are_refused(sync_project):
    def make():
        return waypost.Conversation("anthropic")

    write(sync_project, lambda: (make(), awaited(together(lambda: (make(), make())))))
    sync_project.call(run="alone")
    write(sync_project, lambda: awaited(together(make, make)))
    with pytest.raises(waypost.RunFailed, match="before the threads start"):
        sync_project.call()


@pytest.mark.parametrize("position", [0, 19], ids=["read by open", "read by append"])
def test_a_damaged_entry_blocks_the_run_until_it_is_mended(project, position):
    def shift(by):
        with project.client() as client:
            sql = "UPDATE waypost_entries SET head = " + by + " WHERE position = ?"
            client._store.write(lambda tx: tx.execute(sql, (position,)))

    async def greet(exchange):
        chat = await waypost.Conversation.open("ann", "anthropic")
        for _ in range(12):
            await exchange(chat, "hi")

    write(project, greet)
    project.call(run="first")
    shift("'x' || head")
    assert f"entry {position} of the conversation is damaged" in project.blocks("undecodable")
    shift("substr(head, 2)")
    project.call()


def test_messages_that_come_during_a_compaction_push_none_out_unsummarised(async_project):
    async def append_while_fitting(summarise):
        chat = waypost.Conversation("anthropic", budget=900)
        chat.append(*({"role": "user", "content": f"<{n}>" + " word" * 20} for n in range(30)))
        fitting = asyncio.create_task(chat.fit(summarise))
        await asyncio.sleep(0)
        chat.append({"role": "user", "content": "<30>"})
        await fitting
        return chat.window()

    write(async_project, append_while_fitting)
    seen = str([async_project.call(), notes("summaries")])
    assert [n for n in range(31) if f"<{n}>" not in seen] == []


def test_a_long_message_is_summarised_to_its_end_and_inline_data_is_not(sync_project):
    async def send_a_long_message(exchange):
        chat = waypost.Conversation("openai-chat", budget=900)
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 9000}}
        chat.append({"role": "user", "content": [image, {"type": "text", "text": "é wörd " * 250 + "order W7"}]})
        await exchange(chat, "well?")

    write(sync_project, send_a_long_message)
    sync_project.call()
    asked = "".join(request.partition("Messages:\n")[2] for request in notes("summaries"))
    assert (asked.count("é wörd "), "order W7" in asked, "QUJD" in asked) == (250, True, False)


def test_what_is_noted_or_appended_while_a_waiting_run_unwinds_is_refused(project):
    async def write_while_unwinding():
        chat = waypost.Conversation("anthropic")
        try:
            await waypost.receive("go")
        except BaseException:
            for late in (lambda: waypost.notes.assume("x"), lambda: chat.append({"role": "user", "content": "x"})):
                with contextlib.suppress(BaseException):
                    note("late", late())

    write(project, write_while_unwinding)
    project.waits()
    assert notes("late") == []


def test_a_rewind_takes_back_what_followed_an_open_on_another_branch(project):
    async def open_on_a_branch(exchange):
        async def opened():
            return await waypost.Conversation.open("ann", "anthropic")

        [chat] = await together(opened)
        await exchange(chat, "hi")
        return chat.messages()

    write(project, open_on_a_branch)
    project.call()
    with project.client() as client:
        client.rewind("r", 1)
    assert starts(project.call()) == ["hi", "reply 2"]


def test_a_retry_leaves_the_conversation_of_a_child_that_finished_beside_the_failure(async_project):
    @program
    def failing_beside_a_child(app, exchange, fail_once):
        @app.step
        async def flaky():
            await until("failed")
            raise KeyError

        @app.workflow
        async def side():
            chat = waypost.Conversation("anthropic")
            try:
                await flaky()
            except KeyError:
                await exchange(chat, "hi")
            return chat

        @app.workflow
        async def main():
            found, chat = await asyncio.gather(fail_once(), side(), return_exceptions=True)
            if found != 1:
                raise found
            return len(chat.messages())

    async_project.write(tools, failing_beside_a_child)
    with pytest.raises(waypost.RunFailed):
        async_project.call()
    assert async_project.call() == 2
