"""Edits of classes and declarations while a run waits. Each deploy is a new App on the same store."""

import asyncio
import dataclasses
import enum
import itertools
import sys
from dataclasses import field, replace
from decimal import Decimal

import pytest

import waypost
from waypost._values import blobs
from waypost._values.codec import Codec

from support.deploys import order_class


def changed(order, **fields):
    return replace(order, **fields) if dataclasses.is_dataclass(order) else order.model_copy(update=fields)


def ordering(deploys, cls, **extra):
    app = deploys.new()
    app.register(cls)

    @app.step
    def price(order):
        deploys.done.append("price")
        return order

    @app.effect
    def pay(orders, headers):
        deploys.done.append("pay")

    @app.workflow
    def ship(order):
        deploys.done.append("ship")

    @app.workflow
    def main(given):
        priced = price(cls(cents=5))
        pay([changed(priced, cents=6, **extra), given], {"Authorization": "Bearer abcdefgh12345678"})
        ship(cls(cents=7))
        waypost.emit_sync("sold", cls(cents=8))
        waypost.receive_sync("go")
        return priced.currency

    return main


@pytest.mark.parametrize("style", ["dataclass", "pydantic"])
def test_calls_match_while_added_fields_have_their_defaults(deploys, style):
    old, new = order_class(style=style), order_class(("currency", str, "EUR"), ("rush", bool, False), style=style)
    deploys.waits(ordering(deploys, old), old(cents=1))
    with pytest.raises(waypost.WrongState, match="other input"):
        ordering(deploys, new).run("r", new(cents=1, rush=True))
    assert "pay" in deploys.blocks(ordering(deploys, new, currency="USD"))
    assert deploys.finish(ordering(deploys, new), new(cents=1)) == "EUR"
    assert deploys.done == ["price", "pay", "ship"]


def paying(deploys, make, *classes, **options):
    app = deploys.new()
    for cls in classes:
        app.register(cls)

    @app.effect(**options)
    def pay(order, memo=""):
        deploys.done.append(order)

    @app.workflow
    def main():
        make(pay)
        waypost.receive_sync("go")

    return main


def test_an_effect_matches_however_many_fields_are_added(deploys):
    kept = [(f"old{n}", int, 0) for n in range(12)]
    old, new = order_class(*kept), order_class(*[(f"new{n}", int, 0) for n in range(12)], *kept)
    deploys.waits(paying(deploys, lambda pay: pay(old()), old))
    deploys.finish(paying(deploys, lambda pay: pay(new()), new))
    assert len(deploys.done) == 1


@dataclasses.dataclass
class Wrapping:
    tags: list = field(default_factory=list)


@pytest.mark.parametrize(
    ("new", "tags_of"),
    [
        (order_class(("tags", list, field(default_factory=list)), cents=list), lambda order: order.tags),
        (order_class(("by", dict, field(default_factory=lambda: {"a": []})), cents=list), lambda order: order.by["a"]),
        (order_class(("box", Wrapping, field(default_factory=Wrapping)), cents=list), lambda order: order.box.tags),
        (order_class(cents=list[Decimal]), lambda order: order.cents),
    ],
)
def test_an_added_or_converted_field_that_is_changed_in_place_is_another_input(deploys, new, tags_of):
    def program(cls, change):
        app = deploys.new()
        app.register(cls)
        get, pay = app.step(lambda: cls([1]), name="get"), app.effect(lambda order: None, name="pay")
        return app.workflow(lambda: [order := get(), change(order), pay(order), waypost.receive_sync("go")], name="m")

    deploys.waits(program(order_class(cents=list), id))
    assert "diverged" in deploys.blocks(program(new, lambda order: tags_of(order).append(Decimal(2))))
    deploys.waits(program(new, id))


def test_the_extra_fields_of_a_model_that_has_gained_a_field_are_still_compared():
    pydantic = pytest.importorskip("pydantic")
    codecs, config = (Codec(), Codec()), {"extra": "allow"}
    old, new = (pydantic.create_model("Order", __config__=config, **added) for added in ({}, {"rush": (bool, False)}))
    for codec, cls in zip(codecs, (old, new), strict=True):
        codec.catalog.admit(cls)
    for order in (old(to="Ann"), old(to="Bo")):
        read = codecs[1].load(codecs[0].store(order, "order")[0])
        assert codecs[1].digest({"order": read}) == codecs[0].digest({"order": order})


def made_by(factory, style):
    if style == "attrs":
        attrs = pytest.importorskip("attrs")
        return attrs.make_class("Order", {"id": attrs.field(factory=factory)} if factory else {})
    make = pytest.importorskip("pydantic").Field if style == "pydantic" else field
    return order_class(*[("id", object, make(default_factory=factory))] * bool(factory), style=style)


@pytest.mark.parametrize("style", ["dataclass", "pydantic", "attrs"])
def test_a_search_for_an_older_record_takes_no_number_from_a_factory(deploys, style):
    def program(day):
        app, cls = deploys.new(), made_by(itertools.count().__next__, style)
        app.register(cls)
        read, pay = app.step(lambda order, day: None, name="read"), app.effect(lambda order: order.id, name="pay")
        return app.workflow(lambda: [read(cls(), day), pay(cls()), waypost.receive_sync("go")][1], name="main")

    deploys.waits(program(1))
    assert deploys.finish(program(2)) == 1


@pytest.mark.parametrize("style", ["dataclass", "pydantic", "attrs"])
def test_an_added_field_with_a_factory_matches_only_with_the_value_that_it_makes(deploys, style):
    def program(factory, **given):
        cls = made_by(factory, style)
        return paying(deploys, lambda pay: pay(cls(**given)), cls, match_on=lambda order: order)

    deploys.waits(program(None))
    assert "diverged" in deploys.blocks(program(lambda: ["a"], id=["b"]))
    assert "diverged" in deploys.blocks(program(itertools.count().__next__))
    deploys.finish(program(lambda: ["a"]))
    assert len(deploys.done) == 1


def test_ignore_applies_to_old_records_and_the_rest_must_still_match(deploys):
    deploys.waits(paying(deploys, lambda pay: pay(5, "monday")))
    assert "diverged" in deploys.blocks(paying(deploys, lambda pay: pay(6, "tuesday"), ignore=["memo"]))
    deploys.finish(paying(deploys, lambda pay: pay(5, "tuesday"), ignore=["memo"]))
    assert deploys.done == [5]


def counting(deploys, suffix, times, day, **options):
    app = deploys.new()

    def named(name):
        return {"name": name + suffix, "formerly": [name] * bool(suffix)}

    def count(what, day):
        deploys.done.append(what)
        return len(deploys.done)

    def chunks():
        yield count("stream", 0)

    read = app.step(count, **named("read"), **options)
    send = app.effect(count, **named("send"), **options)
    stream = app.step(chunks, **named("stream"))
    child = app.workflow(lambda day: send("child", 0), **named("child"), **options)

    @app.workflow(**named("main"))
    def main():
        seen = [*stream(), child(day), *(call("same", day) for _ in range(times) for call in (read, send))]
        waypost.receive_sync("go")
        return seen

    return main


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize(("suffix", "day", "ignore"), [("2", 1, []), ("", 2, ["day"]), ("2", 2, ["day"])])
def test_equal_calls_from_before_and_after_a_deploy_keep_their_own_results(deploys, suffix, day, ignore):
    deploys.store = None
    deploys.waits(counting(deploys, "", 1, 1))
    deploys.waits(counting(deploys, suffix, 2, day, ignore=ignore))
    assert deploys.finish(counting(deploys, suffix, 2, day, ignore=ignore)) == [1, 2, 3, 4, 5, 6]
    assert len(deploys.done) == 6


def test_a_worker_and_check_take_the_runs_of_a_renamed_workflow(deploys):
    deploys.waits(counting(deploys, "", 1, 1))
    counting(deploys, "2", 1, 1)
    deploys.go()
    with deploys.client() as client:
        assert [finding.verdict for finding in client.check(deploys.app)] == ["ok"]
        asyncio.run(waypost.Worker(deploys.app).run(drain=True))
        assert client.explain("r").to_json()["result"] == [1, 2, 3, 4]


def test_concurrent_calls_of_a_renamed_effect_keep_their_own_results(deploys):
    def program(day, **options):
        app = deploys.new()

        @app.effect(**options)
        async def pay(cents, day):
            deploys.done.append(cents)
            return len(deploys.done)

        @app.workflow
        async def main():
            paid = await asyncio.gather(pay(1, day), pay(1, day + 1), pay(1, day), pay(2, day))
            seen.append(paid)
            await waypost.receive("go")

        return main

    seen = []
    with pytest.raises(waypost.RunWaiting):
        asyncio.run(program(1).run("r"))
    deploys.go()
    asyncio.run(program(5, name="charge", formerly="pay", ignore=["day"]).run("r"))
    assert (seen[1], len(deploys.done)) == (seen[0], 4)


def test_a_guard_finds_the_read_of_a_renamed_step(deploys):
    def program(day, **options):
        app = deploys.new()
        read = app.step(lambda day: 5, **options)
        pay = app.effect(lambda: "paid", name="pay")
        pay.guard(lambda: read.unchanged(day))
        return app.workflow(lambda: [read(day), waypost.receive_sync("go"), pay()], name="main")

    deploys.waits(program(1, name="old"))
    assert deploys.finish(program(2, name="new", formerly="old", ignore=["day"])) == [5, None, "paid"]


def test_two_steps_cannot_answer_to_one_name(deploys):
    app = deploys.new()
    app.step(lambda: 1, name="new", formerly="old")
    with pytest.raises(waypost.UsageError, match="both get the records of old"):
        app.step(lambda: 2, name="old")
    with pytest.raises(waypost.UsageError, match="formerly= of flow"):
        app.workflow(lambda: 2, name="flow", formerly=3)


@pytest.mark.parametrize("formerly", [(), "refund"])
def test_an_effect_cannot_take_the_name_that_another_had(deploys, formerly):
    app = deploys.new()
    app.effect(lambda cents: 1, name="refund", formerly="pay")
    with pytest.raises(waypost.UsageError, match="both get the records of pay"):
        app.effect(lambda cents: 2, name="pay", formerly=formerly)


def test_an_old_run_gets_a_new_entry_of_the_bundle_and_keeps_it(deploys):
    def program(**bundle):
        app = deploys.new(bundle=bundle)
        return app.workflow(lambda: [waypost.receive_sync("go"), dict(waypost.bundle())][1], name="main")

    deploys.waits(program(prompt="old"))
    deploys.waits(program(prompt="new", tone="first"))
    assert deploys.finish(program(prompt="new", tone="second")) == {"prompt": "old", "tone": "first"}


class Size(enum.Enum):
    BIG = "big"


def reading(deploys, kind, value=None, module=__name__):
    app, cls = deploys.new(), order_class(cents=kind)
    cls.__module__ = module
    app.register(cls)
    get, pay = app.step(lambda: cls(value), name="get"), app.effect(lambda order: deploys.done.append(1), name="pay")
    return app.workflow(lambda: [order := get(), pay(order), waypost.receive_sync("go"), order.cents][-1], name="main")


@pytest.mark.parametrize(
    ("old", "value", "new", "read"),
    [
        (int, 5, Decimal, Decimal(5)),
        (str, "big", Size, Size.BIG),
        (list[str], ["1.5"], tuple[Decimal, ...], (Decimal("1.5"),)),
        (int, 5, float | None, 5),
        (int, "never an int", int, "never an int"),
    ],
)
def test_a_field_of_another_type_is_converted(deploys, old, value, new, read):
    deploys.waits(reading(deploys, old, value))
    assert repr(deploys.finish(reading(deploys, new))) == repr(read)
    assert deploys.done == [1]


@pytest.mark.parametrize(
    ("old", "value", "new"),
    [(float, 1.5, int), (str, "abcd", bytes), (int | None, None, int), (list[int], [1], list[str]), (str, "x", Size)],
)
def test_a_field_that_cannot_be_converted_blocks(deploys, old, value, new):
    deploys.waits(reading(deploys, old, value))
    assert "whose field cents" in deploys.blocks(reading(deploys, new))


@pytest.mark.parametrize("style", ["dataclass", "pydantic"])
@pytest.mark.parametrize("cents", [None, 1.5, 2.0, "5"])
def test_a_field_that_the_release_stored_is_read_as_it_is(style, cents):
    codec, cls = Codec(), order_class(style=style)
    codec.catalog.admit(cls)
    stored = {"$": "object", "class": f"{cls.__module__}:Order", "v": {"cents": cents, "note": ""}}
    assert repr(codec.load(blobs.pack(stored)).cents) == repr(cents)


def test_a_field_that_a_migration_leaves_alone_is_checked_too(deploys):
    deploys.waits(reading(deploys, int, 5))
    app, cls = deploys.new(), order_class(cents=Decimal)
    app.register(cls, version=2, migrate=lambda fields: fields | {"note": "old"})
    get, pay = app.step(lambda: None, name="get"), app.effect(lambda order: None, name="pay")
    main = app.workflow(lambda: [order := get(), pay(order), order.cents][-1], name="main")
    assert repr(main.run("r")) == "Decimal('5')"


def test_a_class_may_move_out_of_a_module_that_is_still_loaded(deploys):
    deploys.waits(reading(deploys, int, 5))
    assert not hasattr(sys.modules[__name__], "Order")
    assert deploys.finish(reading(deploys, int, module="shop.models")) == 5


def test_a_renamed_step_keeps_its_decision_under_a_new_prompt(deploys):
    def program(prompt, **options):
        app = deploys.new()
        ask = app.step(lambda chat, system: deploys.done.append(system) or system, **options)

        @app.workflow
        def main():
            chat = waypost.Conversation("openai-chat")
            chat.append({"role": "user", "content": "Hi"})
            return [ask(chat, prompt), waypost.receive_sync("go")][0]

        return main

    deploys.waits(program("Be kind.", name="ask"))
    deploys.waits(program("Be brief.", name="decide", formerly="ask"))
    assert deploys.finish(program("Be brief.", name="decide", formerly="ask")) == "Be kind."
    assert deploys.done == ["Be kind."]


def test_an_approved_effect_gets_its_credential_after_the_class_that_holds_it_gains_a_field(deploys):
    def program(*added):
        cls = order_class(("api_key", str, ""), *added)
        return paying(deploys, lambda pay: pay(cls(api_key="abcdefgh12345678")), cls, needs_approval=True)

    deploys.waits(program())
    with deploys.client() as client:
        client.approve("r", call=1)
    deploys.finish(program(("rush", bool, False)))
    assert [(order.api_key, order.rush) for order in deploys.done] == [("abcdefgh12345678", False)]
