"""What a blocked run's report says, and what comes of following it."""

import contextlib
import itertools
import shlex

import pytest

import waypost
from waypost._journal.states import FINAL, Reason, Status
from waypost._store.tables import runs

from support.deploys import order_class

LONG = "Dear customer, " * 10


def mailing(deploys, make, *, kind="effect", undo=False, version="", first=lambda app: None):
    app = deploys.new()
    mail = getattr(app, kind)(lambda letter: deploys.done.append("mail"), name="mail")
    if undo:
        mail.undo(lambda: deploys.done.append("undo"))
    step = first(app)
    return app.workflow(
        lambda: [mail(make(step) if step else make()), waypost.receive_sync("go")], name="main", version=version
    )


@pytest.mark.parametrize(("kind", "recorded"), [("effect", "5"), ("workflow", "(another value)")])
def test_a_divergence_names_a_field_that_the_preview_does_not_show(deploys, kind, recorded):
    def program(cents):
        letter = {"body": LONG, "orders": [order(cents=cents)], "token": "abcdefgh12345678"[: 16 * (kind == "effect")]}
        return mailing(deploys, lambda: letter, kind=kind, first=lambda app: app.register(order) and None)

    order = order_class()
    deploys.waits(program(5))
    assert "abcdefgh" not in deploys.blocks(program(6))
    with deploys.client() as client:
        [row] = client.explain("r").to_json()["differences"]
    assert row == {"argument": "letter['orders'][0].cents", "recorded": recorded, "requested": "6", "same": False}


def test_a_divergence_shows_where_a_long_text_differs(deploys):
    deploys.waits(mailing(deploys, lambda: LONG + "Monday"))
    report = deploys.blocks(mailing(deploys, lambda: LONG + "Friday"))
    assert ('customer, Monday"' in report, 'customer, Friday"' in report) == (True, True)


def test_a_divergence_describes_a_conversation_and_not_its_digest(deploys):
    def chat(count):
        made = waypost.Conversation("openai-chat")
        made.append(*[{"role": "user", "content": "Hi"}] * count)
        return made

    deploys.waits(mailing(deploys, lambda: chat(1)))
    report = deploys.blocks(mailing(deploys, lambda: chat(2)))
    assert ("up to message 1" in report, "up to message 2" in report, "head" in report) == (True, True, False)


def test_a_divergence_names_the_step_that_ran_again(deploys):
    def program(tone):
        return mailing(deploys, lambda draft: draft(tone), first=lambda app: app.step(lambda tone: tone, name="draft"))

    deploys.waits(program("kind"))
    for _ in range(2):
        assert "draft (call 1) ran again as call 4, because its arguments have changed (tone)" in deploys.blocks(
            program("firm")
        )


def test_an_error_that_causes_a_divergence_ends_the_sentence(deploys):
    def fail():
        raise ValueError("No stock. Try later.")

    deploys.waits(mailing(deploys, lambda: "Hi"))
    headline = deploys.blocks(mailing(deploys, fail)).partition("\n")[0]
    assert headline.endswith("call 1 (mail), which stands, because it raised ValueError: No stock. Try later.")


class Shop:
    """An app whose workflow has mailed, and has then stopped in one of the ways that a report explains."""

    def __init__(self, deploys):
        self.deploys, self.app, self.once = deploys, deploys.new(), itertools.count()
        self.mail = self.app.effect(lambda text="Hi": deploys.done.append("mail"), name="mail")
        self.mail.undo(lambda: None)

    def workflow(self, body, **options):
        return self.app.workflow(lambda: body(), name="main", **options)

    def stopped(self, then=lambda: waypost.receive_sync("go"), **options):
        return drive(self.workflow(lambda: [self.mail(), then()], **options))

    def fail_once(self, error=ConnectionError):
        if not next(self.once):
            raise error

    def unsure(self, **options):
        return self.app.effect(lambda: [self.deploys.done.append("pay"), self.fail_once()], name="pay", **options)

    def steered(self, steer):
        main = self.stopped()
        steer(waypost.Client(self.app))
        return main

    def redeployed(self):
        self.stopped()
        return Shop(self.deploys)


def drive(main, run="r"):
    with contextlib.suppress(waypost.RunStopped, KeyboardInterrupt):
        main.run(run)
    return main


def diverged(shop):
    shop = shop.redeployed()
    return drive(shop.workflow(lambda: shop.mail("Hello")))


def in_doubt_elsewhere(shop):
    pay = shop.unsure(once_per=lambda: "A")
    drive(shop.app.workflow(lambda: pay(), name="other"), "other")
    return shop.stopped(pay)


def restored(shop):
    def program(shop):
        return drive(shop.workflow(lambda: [waypost.receive_sync("go"), shop.mail()]))

    deploys, main = shop.deploys, program(shop)
    waypost.Client(shop.app).export(copy := f"{deploys.store}.export")
    deploys.finish(main)
    deploys.store += ".restored"
    waypost.Client.import_(copy, deploys.store, hold=False)
    deploys.go()
    return program(Shop(deploys))


def undecodable(shop):
    def program(shop, cents):
        shop.app.register(cls := order_class(cents=cents))
        pay = shop.app.effect(lambda: shop.deploys.done.append("pay") or cls(1.5), name="pay")
        return shop.stopped(lambda: [pay(), waypost.receive_sync("go")])

    program(shop, float)
    return program(Shop(shop.deploys), int)


def stale(shop):
    stock = [1]
    read = shop.app.step(lambda order_id: stock[0], name="read", recheck=True)
    pay = shop.app.effect(lambda order_id: shop.deploys.done.append("pay"), name="pay")
    main = drive(shop.workflow(lambda: [shop.mail(read("A")), waypost.receive_sync("go"), pay("A")]))
    stock[0] = 2
    shop.deploys.go()
    return drive(main)


def undo_failed(shop):
    book = shop.app.effect(lambda: shop.deploys.done.append("book"), name="book")
    book.undo(lambda: shop.fail_once(waypost.Rejected("closed")))

    def then():
        with waypost.saga():
            book()
            raise ValueError

    return shop.stopped(then)


def renamed(shop):
    old = shop.app.effect(lambda: shop.deploys.done.append("pay"), name="pay", once_per=lambda: "A")
    drive(shop.workflow(old), "other")
    shop = Shop(shop.deploys)
    return shop.stopped(shop.app.effect(lambda: shop.deploys.done.append("pay"), name="charge", once_per=lambda: "A"))


def would_send(shop):
    text = shop.app.step(lambda: "Hi", name="text")
    main = drive(shop.workflow(lambda: shop.mail(text())), "other")
    waypost.Client(shop.app).fork(shop.app, "other", id="r", before="mail", replace={1: "Hello"})
    return drive(main)


def marked(status, reason):
    """For the stops that take a stream of changes, dying processes or a broken disk."""

    def mark(tx):
        runs.set_status(tx, "r", status, reason, {"why": "of a fault"})

    return lambda shop: shop.steered(lambda client: client._store.write(mark))


STOPS = {
    "queued": lambda shop: shop.steered(lambda client: client.send("r", "go")),
    "running": lambda shop: shop.stopped(lambda: shop.fail_once(KeyboardInterrupt)),
    "failed": lambda shop: shop.stopped(shop.app.step(lambda: shop.fail_once(ValueError), name="read")),
    "approval": lambda shop: shop.stopped(shop.app.effect(lambda: None, name="pay", needs_approval=True)),
    "message": Shop.stopped,
    "timer": lambda shop: shop.stopped(lambda: waypost.sleep_sync(86400)),
    "lagging": marked(Status.WAITING, Reason.LAGGING),
    "paused": lambda shop: shop.steered(lambda client: client.pause("r")),
    "in_doubt": lambda shop: shop.stopped(shop.unsure()),
    "in_doubt elsewhere": in_doubt_elsewhere,
    "in_doubt restored": restored,
    "diverged": diverged,
    "undecodable": undecodable,
    "crash_loop": marked(Status.BLOCKED, Reason.CRASH_LOOP),
    "version_missing": lambda shop: shop.redeployed().stopped(version="2"),
    "stale": stale,
    "undo_failed": undo_failed,
    "over_budget": lambda shop: shop.stopped(budget=waypost.Budget(calls=1)),
    "damaged": marked(Status.BLOCKED, Reason.DAMAGED),
    "renamed": renamed,
    "would_send": would_send,
}


def test_every_status_and_reason_that_has_commands_is_tried():
    assert {name.split()[0] for name in STOPS} == {*Reason, *Status} - {*FINAL, Status.WAITING, Status.BLOCKED}


def follow(client, app, command):
    _, verb, run, *options = shlex.split(command)
    if verb == "rewind":
        client.rewind(run, before=int(options[1]), undo="--undo" in options, allow_new="--allow-new" in options)
    elif verb == "resolve":
        client.resolve(run, call=int(options[1]), **{options[2].removeprefix("--").replace("-", "_"): True})
    elif verb in ("approve", "deny", "accept"):
        getattr(client, verb)(run, call=int(options[1]))
    elif verb == "send":
        client.send(run, options[0])
    elif verb == "upgrade":
        client.upgrade(app, options[0])
    elif verb != "run":
        getattr(client, verb)(run)


@pytest.mark.parametrize("stop", STOPS)
def test_a_printed_command_repeats_no_effect_or_says_so_first(deploys, tmp_path, stop):
    for choice in itertools.count():
        deploys.store, deploys.done = str(tmp_path / f"{choice}.db"), []
        main = STOPS[stop](Shop(deploys))
        explanation = (client := waypost.Client(deploys.app)).explain("r")
        assert (explanation.reason or explanation.status) == stop.split()[0], str(explanation)
        follow(client, deploys.app, command := explanation.next[choice])
        drive(main)
        repeated = {name for name in deploys.done if deploys.done.count(name) > 1}
        lines = [line.strip() for line in str(explanation).splitlines()]
        warning = explanation.to_json()["warnings"].get(command)
        assert bool(repeated) == bool(warning), (command, warning)
        if warning:
            assert lines[lines.index(command) - 1] == f"# {warning}"
            assert all(f"{name} (call" in warning for name in repeated) or "of run other" in warning
        if choice == len(explanation.next) - 1:
            break


def test_a_cancelled_run_in_doubt_says_that_the_doubt_comes_first(deploys):
    main = STOPS["in_doubt"](Shop(deploys))
    with deploys.client() as client:
        client.cancel("r")
    assert "It is cancelled only after call 2 (pay) has been resolved" in deploys.blocks(main)


def test_an_unverified_run_fails_the_check_and_is_upgraded_only_on_request(deploys):
    deploys.waits(mailing(deploys, lambda: "Hi"))
    mailing(deploys, lambda read: read(), version="2", first=lambda app: app.step(lambda: "Hi", name="read"))
    with deploys.client() as client:
        with pytest.raises(waypost.UsageError, match=r"unverified.*--no-strict"):
            client.upgrade(deploys.app, "r")
        [finding] = client.upgrade_all(deploys.app)
        assert (finding.verdict, finding.ok, client.explain("r").to_json()["version"]) == ("unverified", False, "")
        client.upgrade_all(deploys.app, strict=False)
        assert (client.explain("r").to_json()["version"], client.upgrade_all(deploys.app)) == ("2", [])
