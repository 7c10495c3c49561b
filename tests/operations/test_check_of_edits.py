"""What `check` and `run` say after an app is renamed, or a read is removed."""

import contextlib
import gc

import pytest

import waypost


def declare(app):
    return app.workflow(lambda: waypost.receive_sync("go"), name="main")


def findings(deploys, app):
    with deploys.client() as client:
        return [(finding.verdict, finding.why) for finding in client.check(app)]


def test_a_run_under_another_apps_name_is_reported_unless_that_app_is_loaded(deploys):
    with contextlib.closing(waypost.App("former", store=deploys.store)) as former:
        deploys.waits(declare(former))
        main = declare(app := deploys.new())
        assert findings(deploys, app) == []
    del former
    gc.collect()
    [(verdict, why)] = findings(deploys, app)
    assert (verdict, "the app former" in why) == ("unverified", True)
    with pytest.raises(waypost.UsageError, match="give it the name former again, and keep this id"):
        main.run("r")
    (unrelated := deploys.new()).workflow(lambda: None, name="other")
    assert findings(deploys, unrelated) == []


def desk(deploys, *, reads=True, step="risk", level="low", **options):
    app = deploys.new()
    risk = app.step(lambda order: level, name=step, recheck=True, **options)
    think = app.step(lambda chat: "Pay.", name="think")
    mail = app.effect(lambda: None, name="mail", recheck=False)
    pay = app.effect(lambda order: deploys.done.append(order), name="pay", needs_approval=True)

    @app.workflow
    def main():
        prompt, chat = f"The risk is {risk('W1') if reads else 'unknown'}.", waypost.Conversation("openai-chat")
        chat.append({"role": "system", "content": prompt}, {"role": "user", "content": "Refund W1."})
        think(chat)
        mail()
        pay("W1")

    return main


@pytest.mark.parametrize("is_approved", [False, True])
def test_a_removed_read_passes_while_its_step_is_declared(deploys, is_approved):
    deploys.waits(desk(deploys))
    if is_approved:
        with deploys.client() as client:
            client.approve("r", 4)
    for kept in {}, {"step": "other", "formerly": "risk"}:
        desk(deploys, reads=False, **kept)
        assert findings(deploys, deploys.app) == [("ok", "")]
    main = desk(deploys, reads=False, step="other")
    [(verdict, why)] = findings(deploys, deploys.app)
    assert (verdict, 'formerly="risk"' in why) == ("step_missing", True)
    if is_approved:
        assert ('formerly="risk"' in deploys.blocks(main), deploys.done) == (True, [])


@pytest.mark.parametrize("risk", ["low", "high"])
def test_a_step_that_is_declared_again_is_checked_after_accept(deploys, risk):
    deploys.waits(desk(deploys))
    with deploys.client() as client:
        client.approve("r", 4)
        deploys.blocks(desk(deploys, reads=False, step="other"))
        client.accept("r")
        main = desk(deploys, reads=False, level=risk)
        deploys.waits(main)  # the effect is asked for anew
        client.approve("r", client.explain("r").to_json()["calls"][-1]["call"])
        if risk == "low":
            main.run("r")
        else:
            assert '"high"' in deploys.blocks(main).replace("'", '"')
    assert deploys.done == ["W1"] * (risk == "low")
