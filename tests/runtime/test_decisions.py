"""A model's recorded decision stands when only its prompt has changed, and never goes to another input."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import pytest

import waypost
from waypost._policy.prompts import is_prompt
from waypost._runtime.premises import premises

from support import refunds
from support.programs import awaited, program
from support.world import note, notes


@dataclass
class Code:
    """What a deploy can change."""

    system: str = "Be kind."
    question: str = "Refund W1."
    options: dict = field(default_factory=lambda: {"model": "large"})
    before: tuple = ("customer", "policy")
    read_options: dict = field(default_factory=dict)
    more_fields: dict = field(default_factory=dict)
    budget: int | None = None
    reads: int = 1


class Desk:
    """A hand-written loop that reads an order, mails, and awaits the approval of a payment."""

    def __init__(self, store):
        self.store, self.status = store, "late"

    @contextlib.contextmanager
    def app(self):
        with contextlib.closing(waypost.App("desk", store=self.store, patience=0.2)) as app:
            yield app

    def run(self, code):
        with self.app() as app:

            @app.step
            def read_order(order, **options):
                return {"status": self.status, "terms": "long " * 30}

            @app.step
            def think(chat, **options):
                note("windows", chat.window())
                turn = len([message for message in chat.messages() if message["role"] == "assistant"])
                name = ["read"] * code.reads + ["mail", "pay"]
                if turn == len(name):
                    return {"role": "assistant", "content": "Done."}
                call = {"name": name[turn], "arguments": f"answer {len(notes('windows'))}"}
                return {"role": "assistant", "tool_calls": [{"id": f"c{turn}", "type": "function", "function": call}]}

            tools = {
                "read": lambda _: read_order("W1", **code.read_options) | code.more_fields,
                "mail": app.effect(name="mail")(lambda text: note("mails", text)),
                "pay": app.effect(name="pay", needs_approval=True)(lambda text: note("bank", text)),
            }
            summarise = app.step(name="summarise")(lambda request: note("summaries", "So far, so good."))

            @app.workflow
            def main():
                for name in code.before:
                    waypost.now() if name == "now" else app.step(name=name)(lambda: None)()
                chat = waypost.Conversation("openai-chat", budget=code.budget)
                chat.append({"role": "system", "content": code.system}, {"role": "user", "content": code.question})
                while True:
                    chat.append(reply := chat.ask_sync(think, summarise=summarise, **code.options))
                    if "tool_calls" not in reply:
                        return reply["content"]
                    [call] = reply["tool_calls"]
                    result = tools[call["function"]["name"]](call["function"]["arguments"])
                    chat.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})

            return main.run("r")

    def waits(self, code):
        with pytest.raises(waypost.RunWaiting):
            self.run(code)

    def approve(self):
        with waypost.Client(self.store) as client:
            [call] = [each["call"] for each in client.explain("r").calls if each["state"] == "awaiting_approval"]
            client.approve("r", call)


@pytest.fixture
def desk(request):
    return Desk(request.getfixturevalue("postgres_url") if request.config.getoption("--postgres") else "state.db")


EDITS = {
    "the prompt": {"system": "Be brief. Today is Tuesday."},
    "the model": {"options": {"model": "small"}},
    "a tool": {"options": {"model": "large", "tools": ["read", "mail", "pay", "escalate"]}},
    "a read added": {"before": ("customer", "policy", "history")},
    "a read removed": {"before": ("customer",)},
    "every read removed": {"before": ()},
    "a read renamed": {"before": ("customer", "rules")},
    "reads reordered": {"before": ("policy", "customer")},
    "a read's parameter": {"read_options": {"currency": "EUR"}},
    "a result's field": {"more_fields": {"priority": 0}},
    "the date": {"before": ("customer", "policy", "now"), "system": "Be kind. Today is Tuesday."},
    "all at once": {"system": "Be brief.", "options": {"model": "small"}, "before": ("rules",)},
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_ordinary_edit_repeats_nothing_and_asks_nothing_twice(desk, edit):
    desk.waits(Code())
    desk.waits(code := Code(**EDITS[edit]))
    desk.approve()
    assert desk.run(code) == "Done."
    assert (notes("mails"), notes("bank"), len(notes("windows"))) == (["answer 2"], ["answer 3"], 4)
    system, _, _, result, *_ = notes("windows")[-1]
    assert system["content"] == code.system
    assert json.loads(result["content"]).items() >= code.more_fields.items()


def test_a_deploy_can_follow_a_deploy_and_be_taken_back(desk):
    for edit in ({}, EDITS["all at once"], EDITS["a tool"], {}):
        desk.waits(Code(**edit))
    assert len(notes("windows")) == 3


def test_a_longer_prompt_moves_no_summary(desk):
    desk.waits(Code(budget=450, reads=8))
    asked = len(notes("windows")), len(notes("summaries"))
    desk.waits(Code(budget=450, reads=8, system="Be kind. " * 20))
    assert asked[1] and (len(notes("windows")), len(notes("summaries"))) == asked


@pytest.mark.parametrize(
    ("edit", "report"),
    [
        ({"question": "Refund W2."}, r'Message 1 of a conversation differs: .*"Refund W1." and is now "Refund W2."'),
        ({"options": {"model": "large", "order": "W2"}}, r"think .* ran again .*\(order\)"),
        (EDITS["a read's parameter"], "Message 3 of a conversation differs: .*late.*delivered"),
    ],
    ids=["the user's message", "an argument that is no prompt", "a result of a step that ran again"],
)
def test_another_input_is_asked_about_again_and_its_other_mail_is_not_sent(desk, edit, report):
    desk.waits(Code())
    desk.status = "delivered"
    with pytest.raises(waypost.RunBlocked, match=report):
        desk.run(Code(**edit))
    assert len(notes("windows")) > 3
    assert notes("mails") == ["answer 2"]
    desk.waits(Code())  # the old code still has its records


def replayed(desk, old, new):
    """What the workflow `new` returns on the records of `old`. Each is given a step that answers with its input."""
    results = []
    for body in (old, new, new):
        with desk.app() as app:

            @app.step
            async def judge(chat, prompt=""):
                return note("asked", chat.window()[0]["content"] + prompt)

            @app.workflow
            async def main(body=body, judge=judge):
                found = await body(judge)
                results.append(found)
                await waypost.receive("go")

            with pytest.raises(waypost.RunWaiting):
                asyncio.run(main.run("r"))
    assert results[-1] == results[-2]
    return results[-1]


def opened(system=""):
    chat = waypost.Conversation("openai-chat")
    chat.append({"role": "system", "content": system}, {"role": "user", "content": "Is this plan good?"})
    return chat


def personas(*systems):
    async def body(judge):
        chats = [opened(system) for system in systems]
        return [await judge(chat) for chat in chats]

    return body


def questions(*prompts):
    async def body(judge):
        chat = opened()
        return [await judge(chat, prompt) for prompt in prompts]

    return body


def questions_at_once(*prompts):
    async def body(judge):
        chat = opened()
        return await asyncio.gather(*(judge(chat, prompt) for prompt in prompts))

    return body


@pytest.mark.parametrize("shape", [personas, questions, questions_at_once])
@pytest.mark.parametrize(
    ("old", "new", "answers", "asked"),
    [
        ("a", "x", "a", ""),
        ("ab", "ba", "ba", ""),
        ("a", "xa", "xa", "x"),
        ("a", "ax", "ax", "x"),
        ("ab", "xy", "xy", "xy"),
    ],
)
def test_only_a_single_record_that_no_other_request_equals_is_kept(desk, shape, old, new, answers, asked):
    assert replayed(desk, shape(*old), shape(*new)) == list(answers)
    assert notes("asked") == list(old + asked)


def test_a_reworded_conversation_does_not_take_the_log_of_a_later_one_that_opens_like_it(desk):
    def in_turn(*systems):
        async def body(judge):
            return [await judge(opened(system)) for system in systems]

        return body

    assert replayed(desk, in_turn("a"), in_turn("x", "x")) == ["a", "x"]
    assert notes("asked") == ["a", "x"]
    with desk.app() as app:
        assert len(waypost.Client(app)._conversations_of("r")) == 2


@pytest.mark.parametrize("shared", [False, True], ids=["a conversation each", "one conversation"])
def test_unchanged_code_does_not_act_on_the_answer_of_a_sibling_that_is_slow_to_replay(desk, shared):
    with desk.app() as app:

        @app.effect
        async def post(text):
            note("posts", text)

        @app.step
        async def judge(chat, prompt):
            return chat.window()[0]["content"] + prompt

        @app.workflow
        async def main():
            chat, posted = opened() if shared else None, asyncio.Event()

            async def review(who):
                return await (judge(chat, who) if shared else judge(opened(who), ""))

            async def first():
                await waypost.receive("go")
                await post(await review("first"))
                posted.set()

            async def second():
                if is_replay:
                    await posted.wait()
                await review("second")

            await asyncio.gather(first(), second())

        is_replay = False
        with pytest.raises(waypost.RunWaiting):
            asyncio.run(main.run("r"))
        waypost.Client(app).send("r", "go", None)
        is_replay = True
        asyncio.run(main.run("r"))
    assert notes("posts") == ["first"]


def test_a_stream_is_kept_too(desk):
    for model in ("large", "small"):
        with desk.app() as app:

            @app.step
            def speak(chat, model):
                yield from note("asked", model)

            @app.workflow
            def main(model=model, speak=speak):
                note("heard", "".join(speak(opened(), model)))
                waypost.receive_sync("go")

            with pytest.raises(waypost.RunWaiting):
                main.run("r")
    assert (notes("asked"), notes("heard")) == (["large"], ["large", "large"])


def test_a_memory_is_read_again_with_other_arguments_but_not_written_again(desk):
    def run(read, written):
        with desk.app() as app:
            facts = app.memory("facts")

            @app.workflow
            def main():
                facts.get_sync(("ann",), read)
                facts.put_sync(("ann",), "plan", written)
                waypost.receive_sync("go")

            with pytest.raises(waypost.RunStopped) as stopped:
                main.run("r")
            return stopped.type

    assert [run("a", 1), run("b", 1), run("b", 2)] == [waypost.RunWaiting, waypost.RunWaiting, waypost.RunBlocked]


@program
def deciding(app, orders, pay, mail, READS, WAIT):
    @app.step
    async def think(chat):
        return note("asked", 500)

    async def refund():
        chat = waypost.Conversation("openai-chat")
        chat.append({"role": "system", "content": f"The order: {READS()}"}, {"role": "user", "content": "Refund it."})
        cents = await think(chat)
        await mail()
        WAIT()
        await pay(1, cents)


@pytest.mark.parametrize("waits_for", ["approval", "message"])
@pytest.mark.parametrize(
    "reads",
    [
        lambda orders: awaited(orders.read_many([1], max_lag=0))[0].value,
        lambda orders: [awaited(orders.read(1, max_lag=0)).value, awaited(orders.read_many([1], max_lag=0))][0],
        lambda: "unknown",
    ],
    ids=["changed", "added", "removed"],
)
def test_a_kept_decision_keeps_the_premises_that_it_was_made_on(sync_project, reads, waits_for):
    shop = refunds.Shop(project := sync_project)
    with contextlib.closing(shop._stack):
        shop.write(
            lambda refund: awaited(refund()),
            deciding,
            READS=lambda orders: awaited(orders.read(1, max_lag=0)).value,
            WAIT=(lambda: awaited(waypost.receive("go"))) if waits_for == "message" else None,
            PAY_OPTIONS={"needs_approval": waits_for == "approval"},
        )
        awaiting = project.waits()
        refunds.sql("UPDATE orders SET disputed = 1 WHERE id = 1")
        project.edit(READS=reads)
        with project.client() as client:
            client.approve("r", *awaiting) if awaiting else client.send("r", "go")
        assert "disputed" in shop.is_stale()
    assert (notes("asked"), notes("bank")) == ([500], [])


def test_an_effect_that_awaits_approval_checks_a_read_that_was_added_before_it(sync_project):
    shop = refunds.Shop(project := sync_project)
    with contextlib.closing(shop._stack):
        shop.write(lambda mail, pay: [awaited(mail()), awaited(pay(1))], PAY_OPTIONS={"needs_approval": True})
        project.waits()
        project.edit(MAIN=lambda is_clear, mail, pay: [awaited(is_clear()), awaited(mail()), awaited(pay(1))])
        project.approve(*project.waits())
        refunds.sql("UPDATE orders SET disputed = 1 WHERE id = 1")
        assert "disputed" in shop.is_stale()
    assert notes("bank") == []


def test_an_approved_effect_checks_a_read_that_was_removed_before_it(sync_project):
    shop = refunds.Shop(project := sync_project)
    with contextlib.closing(shop._stack):
        shop.write(
            lambda is_clear, mail, pay: [awaited(is_clear()), awaited(mail()), awaited(pay(1))],
            PAY_OPTIONS={"needs_approval": True},
        )
        project.approve(*project.waits())
        project.edit(MAIN=lambda mail, pay: [awaited(mail()), awaited(pay(1))])
        refunds.sql("UPDATE orders SET disputed = 1 WHERE id = 1")
        assert "disputed" in shop.is_stale()
    assert notes("bank") == []


@program
def with_a_class(app, shop, pay, mail, READ):
    @dataclass
    class Order:
        disputed: int

    @app.view(shop["orders"])
    def typed_orders(row) -> Order:
        return Order(row["disputed"])

    @app.step(recheck=True)
    async def get_order(order_id) -> list[Order]:
        return [Order(len(notes("disputes")))]

    async def refund():
        READ()
        await mail()
        await pay(1)


@program
def with_another_field():
    @dataclass
    class Order:
        disputed: int
        remark: str = ""

    return Order


@pytest.mark.parametrize("is_disputed", [False, True])
@pytest.mark.parametrize(
    "read",
    [lambda get_order: awaited(get_order(1)), lambda typed_orders: typed_orders.read_sync(1, max_lag=0)],
    ids=["step", "view"],
)
def test_a_field_that_a_premises_class_has_gained_is_no_change(sync_project, read, is_disputed):
    shop = refunds.Shop(project := sync_project)
    with contextlib.closing(shop._stack):
        shop.write(lambda refund: awaited(refund()), with_a_class, READ=read, PAY_OPTIONS={"needs_approval": True})
        project.approve(*project.waits())
        project.edit(with_another_field)
        if is_disputed:
            refunds.sql(f"UPDATE orders SET disputed = {note('disputes', 1)} WHERE id = 1")
            assert "disputed" in (report := shop.is_stale()) and "remark" not in report
        else:
            project.call()
    assert notes("bank") == [1] * (not is_disputed)


def test_a_deleted_step_that_no_decision_rests_on_stops_no_approved_effect(desk):
    for name in ("get_order", "fetch_order"):
        with desk.app() as app:
            read = app.step(name=name, recheck=True)(lambda order_id: note("reads", "clear"))
            pay = app.effect(name="pay", needs_approval=True)(lambda order_id: note("bank", order_id))
            main = app.workflow(name="main")(lambda read=read, pay=pay: [read("A"), pay("A")])
            with contextlib.suppress(waypost.RunWaiting):
                main.run("r")
            if name == "get_order":
                desk.approve()
    assert (notes("bank"), len(notes("reads"))) == (["A"], 4)  # the new read is checked before and after the payment


def test_a_decision_that_rests_on_the_only_rechecked_step_is_stale_once_that_is_deleted(desk, monkeypatch):
    def run(has_read):
        with desk.app() as app:
            read = has_read and app.step(name="get_order", recheck=True)(lambda order_id: "clear")
            think = app.step(name="think")(lambda chat: "A")
            pay = app.effect(name="pay", needs_approval=True)(lambda order_id: note("bank", order_id))
            app.workflow(name="main")(lambda: pay(think(opened(read("A") if read else "")))).run("r")

    with pytest.raises(waypost.RunWaiting):
        run(has_read=True)
    desk.approve()
    monkeypatch.setattr(premises, "sorts", {})  # as in a new process
    with pytest.raises(waypost.RunWaiting, match="needs approval"):  # it has gone back, and decided afresh
        run(has_read=False)
    assert notes("bank") == []


def test_a_conversation_that_a_run_opens_twice_stays_whole_when_its_first_message_changes(desk):
    for greeting in ("Hello", "Good day", "Good day"):
        with desk.app() as app:

            @app.workflow
            def main(greeting=greeting):
                for text in (greeting, "Any news?"):
                    waypost.Conversation.open_sync("ann", "openai-chat").append({"role": "user", "content": text})
                waypost.receive_sync("go")

            with pytest.raises(waypost.RunWaiting):
                main.run("r")
            assert [each["content"] for each in waypost.Client(app).conversation("ann")] == [greeting, "Any news?"]


def test_a_run_that_paid_and_cannot_go_back_to_its_conversation_fails_and_does_not_block(desk):
    with desk.app() as app:
        pay = app.effect(name="pay")(lambda: note("bank"))
        answer = app.step(name="answer", retries=0)(lambda count: 1 / count)

        @app.workflow
        def main(count):
            waypost.Conversation.open_sync("ann", "openai-chat").append({"role": "user", "content": "Hello"})
            pay()
            return answer(count)

        with pytest.raises(waypost.RunFailed, match="ZeroDivisionError"):
            main.run("first", 0)
        main.run("second", 1)
        for _ in range(2):
            with pytest.raises(waypost.RunFailed, match="cannot go back"):
                main.run("first", 0)
    assert len(notes("bank")) == 2


def test_which_parameters_are_a_prompt():
    assert all(map(is_prompt, ["model", "model_name", "system_prompt", "tools", "max_tokens", "today", "instructions"]))
    assert not any(map(is_prompt, ["order", "name", "id", "text", "delivery_date", "car_model", "tool_result"]))
