"""Credentials that nobody declared: known by name, never shown, and stored only where something needs them."""

import contextlib
import json
import os
import runpy
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pydantic
import pytest

import waypost
from waypost._values import credentials, display
from waypost._values.codec import Codec
from waypost._values.encoding import Purpose, to_tree

from support.programs import NO_OPTIONS, program
from support.project import KILLED, finish
from support.world import die_once, first_time, note, notes

FORMAT_1 = Path(__file__).parent / "format-1"


def everything_shown(client):
    runs = [run.run for run in client.list()]
    views = [client.inbox(), client.list(), client.audit()]
    for run in runs:
        explanation = client.explain(run)
        views += [explanation.to_text(everything=True), explanation.to_json(), client.brief(run), client.outline(run)]
        views += [client.calls(run), client.events(run), *(client.call(run, c["call"]) for c in explanation.calls)]
    return repr(views)


def shown(project):
    with project.client() as client:
        return everything_shown(client)


@pytest.mark.parametrize(
    "name",
    [
        *("api_key", "apiKey", "API-KEY", "X-Api-Key", "stripe_api_key", "password", "dbPassword", "passwd", "token"),
        *("Authorization", "Proxy-Authorization", "Cookie", "client_secret", "aws_secret_access_key", "private.key"),
        *("access_token", "refreshToken", "X-Auth-Token", "github_token", "credentials", "auth"),
    ],
)
def test_a_well_known_name_is_a_credential_in_any_spelling(name):
    assert Codec().fingerprint({name: "hunter-two"}).arguments[name][1] == '"***"'


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "plain-value") for name in ("page_token", "nextToken", "max_tokens", "tokens", "key", "author")),
        *((name, "plain-value") for name in ("idempotency_key", "payment_authorization", "secretary", "sell_token")),
        *(("token", "USDC"), ("token", "0x" + "a" * 40), ("pwd", "/home/ann"), ("api_key", None), ("has_secret", True)),
    ],
)
def test_what_only_resembles_one_is_shown_and_its_digest_is_not_salted(name, value):
    fingerprint = Codec().fingerprint({name: value}, "salt")
    assert fingerprint == Codec().fingerprint({name: value})
    assert "***" not in fingerprint.arguments[name][1]


@dataclass
class Login:
    user: str
    password: str


class Account(pydantic.BaseModel):
    api_key: str


class Header(NamedTuple):
    name: str
    value: str


NESTED = [
    lambda text: {"a": [{"Authorization": text}]},
    lambda text: OrderedDict(password=text),
    lambda text: {1: 2, "password": text},
    lambda text: [("Accept", "json"), ("Authorization", text)],
    lambda text: [[b"x-api-key", text.encode()]],
    lambda text: [{"name": "Cookie", "value": text}],
    lambda text: Header("Authorization", text),
    lambda text: {"api_key": text} | {f"id{number}": number for number in range(50)},
    lambda text: Login("ann", text),
    lambda text: (Account(api_key=text),),
    lambda text: {"auth": ("ann", text)},
]


@pytest.mark.parametrize("make", NESTED)
def test_a_nested_one_is_masked_and_told_apart_by_a_digest_that_depends_on_the_salt(make):
    codec, value = Codec(), make("hunter-two")
    tree = to_tree(value, codec.catalog, "value", Purpose.COMPARISON)
    found = [codec.fingerprint({"x": make(text)}, salt) for text in ("hunter-two", "hunter-2") for salt in "ab"]
    assert len({each.digest for each in found}) == len({each.arguments["x"][0] for each in found}) == 4
    assert found[0].digest == codec.digest({"x": value}, "a")
    for text in (found[0].arguments["x"][1], display.preview(tree, 200), json.dumps(display.shown(tree))):
        assert "***" in text
        assert "hunter" not in text
    assert codec.describe(OSError("hunter-two was refused")) == "OSError: *** was refused"
    assert "hunter" not in "".join(codec.differences(value, make("hunter-2"))) != ""


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('pay(api_key="sk-1", cents=5)', 'pay(api_key="***", cents=5)'),
        ('pay(api_key="sk-cut…, cents=5)', 'pay(api_key="***", cents=5)'),
        ('{"Authorization": "a \\" b", "page_token": "p"}', '{"Authorization": "***", "page_token": "p"}'),
        ('[["Cookie", "a=b"], ["Accept", "x"]]', '[["Cookie", "***"], ["Accept", "x"]]'),
        ('f(auth=["ann", "p]w"], n=1)', "f(auth=***, n=1)"),
        ("GET /v1?api_key=abc&page=2", "GET /v1?api_key=***&page=2"),
        ("Authorization: Bearer abc failed", "Authorization: *** failed"),
        ('result.password was "a" and is now "b"', 'result.password was "***" and is now "***"'),
        ('password: too short, token="USDC", api_key=None', 'password: too short, token="USDC", api_key=None'),
    ],
)
def test_a_stored_message_is_masked_by_the_names_in_it(text, masked):
    assert credentials.masked_text(text) == masked


@program
def payer(app, BODY, OPTIONS=NO_OPTIONS, THEN=None):
    @app.step(retries=0)
    async def read(api_key):
        raise PermissionError(f"{api_key} was refused")

    @app.effect(**OPTIONS)
    async def pay(cents, api_key, headers):
        note("bank", [cents, api_key, headers])
        THEN()
        return "receipt"

    async def paying():
        return await pay(5, os.environ["KEY"], {"Authorization": "Bearer hunter-header", "Region": "eu"})

    @app.workflow
    async def main():
        with contextlib.suppress(PermissionError):
            await read(os.environ["KEY"])
        BODY()


SENT = [5, "hunter-key", {"Authorization": "Bearer hunter-header", "Region": "eu"}]


def lose_the_line(api_key):
    if first_time("lost"):
        raise OSError(f"lost the line to {api_key}")


async def plainly(paying):
    return await paying()


@program
def undo(pay):
    @pay.undo
    async def _(api_key="the default"):
        note("bank", ["undo", api_key])


@program
def lookup(pay):
    @pay.lookup
    async def _(api_key="the default"):
        note("asked", api_key)
        return waypost.Happened("found")


@pytest.fixture
def payment(project, monkeypatch):
    monkeypatch.setenv("KEY", "hunter-key")

    def write(*hooks, then=None, body=plainly, **options):
        project.write(payer, *hooks, OPTIONS=options, THEN=then, BODY=body)
        return project

    return write


def holds(project, text):
    return text in repr(project.dump())


def test_an_approval_and_a_re_send_take_the_credentials_from_the_replay_so_none_is_stored(payment):
    project = payment(needs_approval=True, once_per="{api_key}", then=lose_the_line)
    project.approve(*project.waits())
    assert "lost the line to ***" in project.blocks("in_doubt")
    with project.client() as client:
        client.resolve("r", 2, send_again=True)
    assert project.call() == "receipt"
    assert notes("bank") == [SENT, SENT]
    assert b"hunter" not in project.stored_bytes()
    assert "hunter" not in shown(project)
    assert project.explain()["calls"][1]["args"]["headers"] == {"Authorization": "***", "Region": "eu"}


def test_another_tenants_call_does_not_get_the_recorded_result(payment, monkeypatch):
    project = payment(needs_approval=True)
    project.waits()
    monkeypatch.setenv("KEY", "hunter-other")
    project.waits()
    assert [name for name, _ in project.states()] == ["read", "pay", "read", "pay"]
    assert "hunter" not in shown(project)


def test_another_tenants_key_after_a_payment_blocks_the_run_and_is_not_shown(payment, monkeypatch):
    async def and_wait(paying):
        await paying()
        await waypost.receive("go")

    project = payment(body=and_wait)
    project.waits()
    monkeypatch.setenv("KEY", "hunter-other")
    assert "hunter" not in project.blocks("diverged") + shown(project)
    assert {"argument": "api_key", "recorded": '"***"', "requested": '"***"', "same": False} in project.explain()[
        "differences"
    ]
    assert notes("bank") == [SENT]


def test_once_per_tells_tenants_apart_and_names_neither(payment, monkeypatch):
    project = payment(once_per="{cents}")
    assert project.call() == project.call(run="same") == "receipt"
    monkeypatch.setenv("KEY", "hunter-other")
    with pytest.raises(waypost.RunFailed, match="Conflict") as failed:
        project.call(run="other")
    assert notes("bank") == [SENT]
    assert "hunter" not in str(failed.value) + repr(project.dump())


@pytest.mark.parametrize("options", [{}, {"match_on": lambda api_key: api_key}])
def test_digests_differ_between_stores_and_survive_an_export(payment, monkeypatch, options):
    project, digests = payment(needs_approval=True, **options), []
    for store in ("one.db", "two.db"):
        monkeypatch.setenv("WAYPOST_STORE", store)
        project.waits()
        digests.append({row["digest"] for row in project.dump() if "kind" in row and "digest" in row})
    assert len(digests[0] ^ digests[1]) == 4
    with project.client() as client:
        assert [finding.verdict for finding in client.check(project.load().app)] == ["ok"]
        client.export("export.jsonl")
    monkeypatch.setenv("WAYPOST_STORE", "three.db")
    waypost.Client.import_("export.jsonl")
    with waypost.Client() as client:
        client.release()
    assert project.waits() == [2]
    assert "hunter" not in shown(project)


@pytest.mark.parametrize(
    ("options", "hooks"), [({"idempotent": True}, []), ({}, [lookup]), ({"ignore": ["api_key"]}, [])]
)
def test_what_was_stored_to_settle_an_effect_goes_once_it_is_settled(payment, options, hooks):
    project = payment(*hooks, then=None if "ignore" in options else lose_the_line, **options)
    project.call()
    assert notes("bank")[-1] == SENT
    assert not holds(project, "hunter")


@pytest.mark.parametrize(("options", "hooks"), [({"idempotent": True}, [undo]), ({}, [undo, lookup])])
def test_a_cancel_settles_and_undoes_with_no_call_at_hand(payment, options, hooks):
    async def in_a_saga(paying):
        async with waypost.saga():
            await paying()

    project = payment(*hooks, then=lambda: die_once(), body=in_a_saga, **options)
    project.run(exits=KILLED)
    assert "hunter" not in shown(project)
    with project.client() as client:
        client.cancel("r")
    with pytest.raises(waypost.RunCancelled):
        project.call()
    assert notes("bank") == [*[SENT] * (2 if options else 1), ["undo", "hunter-key"]]
    assert notes("asked") == ([] if options else ["hunter-key"])
    assert "hunter" not in shown(project)


def test_an_undo_keeps_only_what_it_asks_for(payment):
    async def failing(paying):
        async with waypost.saga():
            await paying()
            raise ValueError

    project = payment(undo, body=failing)
    with pytest.raises(waypost.RunFailed):
        project.call()
    assert notes("bank") == [SENT, ["undo", "hunter-key"]]
    assert b"hunter-header" not in project.stored_bytes()


def test_a_repair_gets_the_arguments_whole(payment):
    async def repaired(paying):
        async with waypost.saga(repair=lambda error, standing: note("seen", list(standing[0].args.values()))):
            await paying()
            raise ValueError

    payment(body=repaired).call()
    assert notes("seen") == [SENT]


def test_an_undo_that_was_declared_later_does_not_run_with_another_credential(payment):
    async def waiting(paying):
        async with waypost.saga():
            await paying()
            await waypost.receive("go")

    payment(body=waiting).waits()
    project = payment(undo, body=waiting)
    with project.client() as client:
        client.cancel("r")
    assert "the credential in api_key was not stored" in project.blocks("undo_failed")
    assert notes("bank") == [SENT]


@pytest.mark.parametrize("options", [{}, {"idempotent": True}])
@pytest.mark.parametrize(
    ("correction", "sent"),
    [
        ({"cents": 4}, [4, *SENT[1:]]),
        ({"cents": 4, "api_key": "***", "headers": {"Authorization": "***", "Region": "eu"}}, [4, *SENT[1:]]),
        ({"headers": {"Authorization": "***", "Region": "us"}}, [*SENT[:2], SENT[2] | {"Region": "us"}]),
        ({"api_key": "hunter-typed"}, [5, "hunter-typed", SENT[2]]),
    ],
)
def test_a_correction_keeps_what_it_leaves_masked(payment, options, correction, sent):
    project = payment(needs_approval=True, **options)
    project.approve(*project.waits(), args=correction)
    assert "hunter" not in shown(project)
    project.call()
    assert notes("bank") == [sent]
    assert not holds(project, "hunter")


ANN, BOB = ({"user": user, "password": "***"} for user in ("ann", "bob"))


@pytest.mark.parametrize(
    ("logins", "passwords"),
    [
        ([BOB], ["hunter-bob"]),
        ([BOB, ANN], ["hunter-bob", "hunter-ann"]),
        ([ANN, BOB | {"user": "rob"}], ["hunter-ann", "hunter-bob"]),
        ([BOB | {"user": "rob"}], None),
        ([ANN | {"api_key": "***"}, BOB], None),
    ],
)
def test_a_mask_in_a_list_follows_its_item_or_is_refused(sync_project, logins, passwords):
    @program
    def enrolling(app):
        @app.effect(needs_approval=True)
        def enrol(logins):
            note("bank", [login["password"] for login in logins])

        @app.workflow
        def main():
            enrol([{"user": user, "password": f"hunter-{user}"} for user in ("ann", "bob")])

    sync_project.write(enrolling)
    sync_project.waits()
    if passwords is None:
        with pytest.raises(waypost.UsageError, match="not clear which credential"):
            sync_project.approve(1, args={"logins": logins})
        return
    sync_project.approve(1, args={"logins": logins})
    sync_project.call()
    assert notes("bank") == [passwords]


def test_an_effect_is_sent_as_it_was_called_whatever_happens_to_the_workflows_dict():
    app, headers = waypost.App("test", store="memory:"), {"Authorization": "hunter-one"}

    @app.effect
    def pay(headers):
        note("bank", headers.pop("Authorization"))

    pay.guard(lambda: headers.update(Authorization="hunter-two"))
    app.workflow(name="main")(lambda: pay(headers)).run("r")
    app.close()
    assert (notes("bank"), headers) == (["hunter-one"], {"Authorization": "hunter-two"})


def test_a_workflow_resumes_with_its_input_which_is_not_shown(project):
    @program
    def over_quota(app):
        @app.workflow
        async def main(api_key: str):
            note("bank", api_key)
            raise ValueError(f"{api_key} is over its quota")

    agent = project.load(over_quota)
    finish(agent.main.start("r", "hunter-key"))
    with pytest.raises(waypost.WrongState, match="other input"):
        project.call("hunter-other")
    with pytest.raises(waypost.RunFailed, match=r"\*\*\* is over"):
        finish(project.load().main.resume("r"))
    assert notes("bank") == ["hunter-key"]
    assert "hunter" not in shown(project)


def test_no_span_has_one(payment):
    pytest.importorskip("opentelemetry.sdk")
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from waypost.integrations.otel import instrument

    agent, tracers, exporter = payment().load(), TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(agent.app, tracer_provider=tracers, payloads=True)
    finish(agent.main.run("r"))
    spans = repr([dict(span.attributes) for span in exporter.get_finished_spans()])
    assert "Region" in spans
    assert "hunter" not in spans


@pytest.fixture
def format_1(monkeypatch):
    monkeypatch.setenv("BANK_KEY", "hunter-new")
    waypost.Client.import_(FORMAT_1 / "export.jsonl")
    with waypost.Client() as client:
        client.release()
    agent = runpy.run_path(str(FORMAT_1 / "agent.py"))
    with waypost.Client(agent["app"]) as client:
        yield agent, client
    agent["app"].close()


def test_what_format_1_stored_is_not_shown(format_1):
    _, client = format_1
    assert "hunter" not in everything_shown(client)


@pytest.mark.slow
def test_nor_is_it_on_any_page(format_1, sync_project):
    sync_project.write()
    pytest.importorskip("fastapi")
    from support.served import Served

    with Served(sync_project) as server:
        browser, viewer = server.signed_in()[0], server.person("viewer")
        replies = [browser.get("/"), browser.get("/runs")]
        for run in ("waiting", "conflict", "doubt", "diverged"):
            replies += [browser.get(f"/runs/{run}{page}") for page in ("", "/calls/1", "/brief", "/rewind?before=1")]
            replies.append(viewer.get(f"/api/v1/runs/{run}"))
    assert all(reply.status_code < 500 and "hunter" not in reply.text for reply in replies)
    assert "Authorization" in replies[0].text


def test_a_run_of_format_1_goes_on_and_its_once_per_key_gives_its_result(format_1):
    agent, client = format_1
    assert agent["repeat"].run("new", "hunter-key") == "receipt A"
    client.approve("waiting", 4, args={"headers": {"Authorization": "***"}, "cents": 6})
    agent["refund"].run("waiting", "hunter-key")
    assert Path("books.txt").read_text().splitlines() == ["wire 6 Bearer hunter-header"]
