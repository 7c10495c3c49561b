"""The fence between the official client and a server, each in a process of its own. The bank's book is the judge."""

import asyncio
import contextlib
import json
import shlex
import sys
from pathlib import Path

import pytest
from mcp import MCPError

from waypost._errors import UsageError
from waypost.integrations.mcp._fence import survey
from waypost.integrations.mcp._process import Process
from waypost.integrations.mcp._rules import Rules

from support.mcp_client import client_of
from support.project import ROOT, ended
from support.scenarios import paid
from support.world import note, notes, until_sync

BANK = [sys.executable, "-S", str(ROOT / "tests/support/mcp_bank.py")]
FENCE = ["-m", "waypost", "mcp", "fence", "--config", "fence.toml", "--", *BANK]
KEYED = 'key = ["order"]\nignore = ["reference"]\n'
IDEMPOTENT = 'idempotent = { seconds = 3600, argument = "token" }\n'

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def project(sync_project):
    return sync_project


def configure(rule="", *troubles, top='name = "bank"'):
    Path("fence.toml").write_text(f"{top}\n[tools.pay]\n{rule}")
    for trouble in troubles:
        note("trouble", trouble)


def connect(project, *more):
    return client_of(project, *FENCE, *more)


class Reply:
    def __init__(self, result):
        self.text, self.is_error = " ".join(block.text for block in result.content), result.is_error
        self.run, self.state = (result.meta["waypost/call"][name] for name in ("run", "state"))


async def pay(client, order="W1", cents=50, *, id=None, **more):
    arguments = {"order": order, "cents": cents, **more}
    return Reply(await client.call_tool("pay", arguments, meta=id and {"waypost/call-id": id}))


async def killed_in_a_payment(project):
    async with connect(project) as client:
        with pytest.raises(MCPError):
            await pay(client)


async def eventually(condition):
    await asyncio.to_thread(until_sync, condition)


def statuses(project):
    with project.client() as client:
        return [run.status for run in client.list()]


@pytest.mark.parametrize("rule", [IDEMPOTENT, KEYED + 'idempotent = { seconds = 3600, meta = "bank/key" }'])
async def test_a_kill_inside_a_tool_with_keys_pays_once(project, rule):
    configure(rule, "kill")
    await killed_in_a_payment(project)
    async with connect(project) as client:
        assert (await pay(client)).text == "paid 50 for W1"
    assert (paid(), len(notes("asked"))) == ([("W1", 50)], 2)


@pytest.mark.parametrize("rule", ["", KEYED], ids=["no business key", "a business key"])
async def test_a_kill_inside_a_tool_without_keys_waits_for_a_person(project, rule):
    configure(rule, "kill")
    await killed_in_a_payment(project)
    async with connect(project) as client:
        replies = [await pay(client), await pay(client, cents=50.0, currency="EUR"), await pay(client, id="new")]
        assert {(reply.is_error, reply.state, reply.run) for reply in replies} == {(True, "in_doubt", replies[0].run)}
        assert "may or may not have happened" in replies[0].text
        commands = project.explain(replies[0].run)["next"]
        assert [shlex.split(command)[1] for command in commands] == ["resolve"] * 3
        typed = project.type(commands[0].replace("<result as JSON>", '"paid, says the bank"'))
        assert "makes the same call again" in typed.err
        assert "waypost run" not in typed.err
        assert (await pay(client)).text.startswith("paid, says the bank")
    assert (paid(), statuses(project)) == ([("W1", 50)], ["completed"])


async def test_an_approval_across_a_restart(project):
    configure(KEYED + 'approval = { argument = "cents", above = 10 }')
    async with connect(project) as client:
        first, second = await pay(client, reference="a"), await pay(client, reference="b")
        assert (first.state, first.is_error, second.run, paid()) == ("awaiting_approval", True, first.run, [])
        assert (await pay(client, "W2", 10)).text == "paid 10 for W2"
        assert (await pay(client, "W3", -900)).state == "awaiting_approval"
    with project.client() as person:
        report = str(person.explain(first.run))
        assert "makes the same call again" in report
        assert "waypost run" not in report
        person.approve(first.run, 1, args={"cents": 40})
    async with connect(project) as client:
        reply = await pay(client, reference="c")
        assert reply.text.startswith("paid 40 for W1 The approver changed")
        assert (await pay(client, cents=40)).text == "paid 40 for W1"
    assert paid() == [("W1", 40), ("W2", 10)]


async def test_parallel_tools_are_answered_in_any_order(project):
    configure("approval = true")
    async with connect(project) as client:
        a, b, c, d = await asyncio.gather(*(pay(client, order) for order in "ABCD"))
        with project.client() as person:
            person.approve(c.run, 1)
            assert ((await pay(client, "C")).text, paid()) == ("paid 50 for C", [("C", 50)])
            person.approve(a.run, 1)
            person.deny(b.run, 1, reason="not hers")
            person.cancel(d.run)
        a, b, d = await asyncio.gather(*(pay(client, order) for order in "ABD"))
        assert (a.text, b.is_error, paid()) == ("paid 50 for A", True, [("A", 50), ("C", 50)])
        assert ("Denied" in b.text, "not hers" in b.text, "cancelled" in d.text) == (True, True, True)
        assert (await pay(client, "C")).state == "awaiting_approval"


@pytest.mark.parametrize("at_once", [False, True])
async def test_two_equal_payments_are_two_across_a_kill(project, at_once):
    async def both(client):
        if at_once:
            return await asyncio.gather(pay(client, id="a"), pay(client, id="b"), return_exceptions=True)
        return [await pay(client, id="a"), await pay(client, id="b")]

    configure(IDEMPOTENT, "", "kill")
    async with connect(project) as client:
        with contextlib.suppress(MCPError):
            await both(client)
    async with connect(project) as client:
        assert [reply.text for reply in await both(client)] == ["paid 50 for W1"] * 2
        assert "Conflict" in (await pay(client, cents=900, id="a")).text
    assert paid() == [("W1", 50)] * 2


async def test_with_no_key_and_no_id_an_answered_call_can_be_made_again(project):
    configure()
    async with connect(project) as client:
        await pay(client)
        await asyncio.gather(pay(client), pay(client))
    assert paid() == [("W1", 50)] * 3


async def test_a_fresh_reference_pays_no_more(project):
    configure(KEYED)
    async with connect(project) as client:
        await pay(client, reference="a")
    async with connect(project) as client:
        again = Reply(await client.call_tool("pay", {"reference": "b", "cents": 50.0, "order": "W1"}))
        assert (again.text, again.is_error) == ("paid 50 for W1", False)
        other = await pay(client, cents=900, reference="c")
        assert other.is_error
        assert all(words in other.text for words in ("Conflict", "cents=50,", again.run))
        for arguments in ({"cents": 50}, {"cents": 50, "order": None}, {"cents": "50", "order": "W9"}):
            assert Reply(await client.call_tool("pay", arguments)).state == "not_sent"
    assert len(notes("asked")) == 1


async def test_keys_and_calls_belong_to_their_server(project):
    for name in ("one", "other"):
        configure(KEYED, top=f'name = "{name}"')
        async with connect(project) as client:
            await pay(client)
        configure(top="")
        async with connect(project, name) as client:
            await pay(client, id="a")
    assert paid() == [("W1", 50)] * 4


async def test_two_fences_at_once_pay_once(project):
    configure(KEYED, "hang")
    async with connect(project) as one, connect(project) as other:
        calls = asyncio.gather(
            *(pay(client, f"W{n}", reference=str(id(client))) for n in range(4) for client in (one, other))
        )
        await eventually(lambda: len(paid()) == 4)
        note("release")
        assert [reply.text for reply in await calls] == [f"paid 50 for W{n // 2}" for n in range(8)]
    assert len(notes("asked")) == 4


@pytest.mark.parametrize("rule", ["", IDEMPOTENT])
async def test_a_server_that_dies_leaves_a_doubt(project, rule):
    configure(rule, "die")
    async with connect(project) as client:
        reply = await pay(client)
    assert (reply.state, "exited" in reply.text) == ("in_doubt", True)
    assert project.explain(reply.run)["verdict"] == ("safe_to_resume" if rule else "needs_decision")
    async with connect(project) as client:
        assert (await pay(client)).state == ("done" if rule else "in_doubt")
    assert paid() == [("W1", 50)]


async def test_a_doubt_holds_when_the_server_gains_an_option(project):
    configure("", "die")
    async with connect(project) as client:
        first = await pay(client)
    note("new options", "express")
    async with connect(project) as client:
        again = await pay(client)
    assert (again.state, again.run, paid()) == ("in_doubt", first.run, [("W1", 50)])


@pytest.mark.parametrize(("trouble", "state"), [("hang", "done"), ("hang, refuse", "rejected")])
async def test_a_late_reply_settles_the_doubt_that_a_timeout_left(project, trouble, state):
    configure("timeout = 0.2\nerror_means_nothing_happened = true", trouble)
    async with connect(project) as client:
        assert [(await pay(client)).state for _ in range(2)] == ["in_doubt"] * 2
        note("release")
        await eventually(lambda: statuses(project) == ["completed"])
        held = await pay(client, id="another") if state == "done" else await pay(client)
        assert ("paid 50 for W1" in held.text, held.is_error) == (state == "done", True)
    assert (project.states(held.run), len(notes("asked"))) == ([("pay", state)], 1)


async def test_a_cancelled_call_is_settled_and_not_repeated(project):
    configure("", "hang")
    async with connect(project) as client:
        call = asyncio.create_task(pay(client))
        await eventually("bank")
        call.cancel()
        await asyncio.wait([call])
        await client.call_tool("balance")
        note("release")
        reply = await pay(client)
    assert reply.text.startswith("paid 50 for W1 This is the outcome of an identical earlier call")
    assert (paid(), "notifications/cancelled" in notes("heard")) == ([("W1", 50)], False)


async def test_an_error_is_a_doubt_unless_the_file_says_otherwise(project):
    configure(KEYED, "error", "", "refuse")
    async with connect(project) as client:
        reply = await pay(client)
        assert (reply.state, "over the limit" in reply.text, (await pay(client)).state) == (
            "in_doubt",
            True,
            "in_doubt",
        )
        with project.client() as person:
            assert "rejected_on" not in str(person.explain(reply.run))
            person.resolve(reply.run, 1, send_again=True)
        assert (await pay(client)).state == "done"
    configure(KEYED + "error_means_nothing_happened = true")
    async with connect(project) as client:
        reply = await pay(client, "W2")
        assert (reply.text, reply.is_error, reply.state) == ("over the limit", True, "rejected")
        assert (await pay(client, "W2")).text == "paid 50 for W2"


async def test_a_protocol_error_after_the_payment_does_not_free_the_key(project):
    configure('key = ["order"]')
    async with client_of(project, *FENCE[: -len(BANK)], sys.executable, "-m", "support.mcp_asking_bank") as client:
        assert [(await pay(client)).state for _ in range(2)] == ["in_doubt"] * 2
    assert notes("bank") == ["W1"]


@pytest.mark.parametrize(("top", "runs"), [("", 0), ("trust_hints = false", 1)])
async def test_a_hint_is_trusted_unless_the_file_says_not_to(project, top, runs):
    configure(top=top)
    async with connect(project) as client:
        assert (await client.call_tool("balance")).content[0].text == "0"
    assert len(statuses(project)) == runs


def talk(process, message):
    process.stdin.write(message if isinstance(message, bytes) else json.dumps(message).encode() + b"\n")
    process.stdin.flush()
    return process.stdout.readline()


def request(number, **params):
    params = {"name": "pay", "arguments": {"order": "W1", "cents": 50}, **params}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


def test_all_else_passes_unchanged_and_no_call_goes_round_the_ledger(project):
    configure()
    fence = project.spawn(*FENCE)
    for line in ('{ "id": 1.0, "method":"echo", "params": {"é": 1.10}}\n', '{"id":"s1","result":{}}\r\n'):
        assert talk(fence, line.encode()) == line.encode()
    assert json.loads(talk(fence, b"{not json\n"))["error"]["code"] == -32700
    assert "batch" in json.loads(talk(fence, [request(1)]))[0]["error"]["message"]
    assert json.loads(talk(fence, request(3, name="Pay")))["result"]["isError"]
    assert "object" in json.loads(talk(fence, request(4, arguments=[])))["error"]["message"]
    over = ended(fence, stdin=json.dumps(request(None)).encode())
    assert (over.out, "The bank is open." in over.err, notes("asked")) == ("", True, [])


def test_a_line_that_a_server_may_read_otherwise_does_not_reach_it(project):
    configure('approval = { argument = "cents", above = 100 }')
    fence, call = project.spawn(*FENCE), json.dumps(request(1))
    assert b"\r" not in talk(fence, f'{{"method":"echo","params":\r{call}\r}}\n'.encode())
    for line in (
        call[:-1] + ', "method": "echo"}',
        call.replace("method", "Method"),
        call.replace('"tools/call"', '["tools/call"]'),
        call.replace('"name": "pay"', '"name": "balance", "Name": "pay"'),
        f"[[{call}]]",
    ):
        assert json.loads(talk(fence, f"{line}\n".encode()))["error"]["code"] == -32700
    assert b"mind the case" in talk(fence, request(2, arguments={"cents": 1, "Cents": 900}))
    ended(fence)
    assert set(notes("heard")) == {"echo", "tools/list"}


def test_questions_of_the_server_and_a_cancellation_that_crosses_the_reply_make_no_second_call(project):
    configure("", "question")
    fence = project.spawn(*FENCE)
    assert json.loads(talk(fence, request(1)))["result"]["requestState"] == "sure?"
    assert b"paid 50" in talk(fence, request(2, requestState="sure?"))
    fence.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":2}}\n')
    assert b"identical earlier call" in talk(fence, request(3))
    ended(fence)
    assert (paid(), notes("asked")[1]["requestState"], statuses(project)) == ([("W1", 50)], "sure?", ["completed"])


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("key = [order]", "line 3"),
        ('kye = ["order"]', "tools.pay.kye: there is no such setting; did you mean key?"),
        ('key = "order"', "tools.pay.key: expected `array`, got `str`"),
        ("timeout = nan", "tools.pay.timeout"),
        ('approval = { argument = "cents", abve = 5 }', "tools.pay.approval.abve: there is no such setting; did you"),
        ('approval = { argument = "cents" }', "tools.pay.approval: it lacks the required field `above`"),
        ("idempotent = { seconds = 5 }", "tools.pay.idempotent: give either"),
        ('key = ["order"]\nignore = ["order"]', "tools.pay.key: 'order' cannot also be ignored"),
        ("read_only = true\napproval = true", "tools.pay.read_only"),
        ('ignore = ["refrence"]', "tools.pay.ignore: pay has no argument 'refrence'; did you mean reference?"),
        ("[tools.payy]", "tools.payy: the server has no such tool; did you mean pay?"),
    ],
)
def test_a_mistake_in_the_file_is_named(rule, words):
    configure(rule)
    with pytest.raises(UsageError) as refused:
        survey(Rules("fence.toml"), Process(BANK))
    assert words in str(refused.value)


def test_an_empty_file_does_not_pass_for_one_with_no_approvals():
    Path("fence.toml").touch()
    with pytest.raises(UsageError, match="is empty"):
        Rules("fence.toml")


def test_a_file_that_does_not_fit_the_server_ends_the_fence_before_any_call(project):
    configure("[tools.payy]\napproval = true")
    over = ended(project.spawn(*FENCE), exits=2, stdin=json.dumps(request(1)).encode())
    assert ("tools.payy" in over.err, "tools.payy" in over.json["error"]["message"], paid()) == (True, True, [])


def test_the_example(project):
    out = ended(project.spawn(str(ROOT / "examples/mcp_fence/client.py"))).out
    assert "W1, 5000, ref-3: paid 5000 for W1 as ref-1" in out
    assert "W1, 7000, ref-4: It was not done. Conflict" in out
    assert Path("bank.txt").read_text().splitlines() == ["paid 5000 for W1 as ref-1", "paid 90000 for W2 as ref-2"]
