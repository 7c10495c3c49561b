"""What a blocked run's report says, and what comes of following it."""

import contextlib
import shlex

import pytest

import waypost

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


def diverged(deploys):
    deploys.waits(mailing(deploys, lambda: "Hi", undo=True))
    return mailing(deploys, lambda: "Hello", undo=True)


def in_doubt(deploys):
    app = deploys.new()

    @app.effect
    def mail():
        deploys.done.append("mail")
        if len(deploys.done) == 1:
            raise ConnectionError

    main = app.workflow(lambda: mail(), name="main")
    with pytest.raises(waypost.RunBlocked):
        main.run("r")
    return main


def follow(client, command):
    _, verb, run, *options = shlex.split(command)
    number = int(options[1]) if verb in ("rewind", "resolve") else None
    if verb == "rewind":
        client.rewind(run, before=number, undo="--undo" in options, allow_new="--allow-new" in options)
    elif verb == "resolve":
        choice = options[2].removeprefix("--").replace("-", "_")
        client.resolve(run, call=number, **{choice: True})
    elif verb != "run":
        getattr(client, verb)(run)


@pytest.mark.parametrize("choice", range(4))
@pytest.mark.parametrize("blocked", [diverged, in_doubt])
def test_a_printed_command_repeats_no_effect_or_says_so_first(deploys, blocked, choice):
    main = blocked(deploys)
    lines = [line.strip() for line in deploys.blocks(main).splitlines()]
    with deploys.client() as client:
        explained = client.explain("r").to_json()
        assert len(explained["next"]) == 4
        follow(client, command := explained["next"][choice])
    with contextlib.suppress(waypost.RunStopped):
        main.resume("r")
    before = lines[lines.index(command) - 1]
    is_warned = before.startswith("#") and "mail (call 1)" in before
    assert is_warned == (deploys.done.count("mail") > 1) == (command in explained["warnings"])


def test_a_cancelled_run_in_doubt_says_that_the_doubt_comes_first(deploys):
    main = in_doubt(deploys)
    with deploys.client() as client:
        client.cancel("r")
    assert "It is cancelled only after call 1 (mail) has been resolved" in deploys.blocks(main)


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
