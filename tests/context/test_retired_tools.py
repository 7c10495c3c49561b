"""A tool that a run has used is taken out of a tool loop. Its calls get their records, and nothing is sent."""

import asyncio
import contextlib
import inspect
import ssl

import openai
import pytest

import waypost

from support.provider import Provider

MAIL, PAY = ("mail", {"to": "ann"}), ("pay", {"cents": 5})
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@pytest.fixture
def provider():
    with contextlib.closing(Provider()) as provider:
        yield provider


@pytest.fixture(params=["def", "async def"])
def run(request, deploys, provider):
    def run(offered, *, kind="effect", deleted=False, max_turns=9):
        app, tools = deploys.new(), {}

        def mail(to: str) -> str:
            deploys.done.append(to)
            return "sent"

        def pay(cents: int) -> str:
            deploys.done.append(cents)
            return "paid"

        def mails(to: str) -> str:
            return send(to)

        if kind == "workflow":
            send, tools["mail"] = app.effect(mail, name="send"), app.workflow(mails, name="mail")
        elif not deleted:
            tools["mail"] = getattr(app, kind)(mail)
        tools["pay"] = app.effect(pay, needs_approval=True)
        if request.param == "def":
            client = openai.OpenAI(
                base_url=provider.url, api_key="k", http_client=openai.DefaultHttpxClient(verify=TLS)
            )
        else:
            http = openai.DefaultAsyncHttpxClient(verify=TLS)
            client = openai.AsyncOpenAI(base_url=provider.url, api_key="k", http_client=http)
        loop = app.tool_loop(client, tools=[tools[name] for name in offered], model="m", max_turns=max_turns)

        def opened():
            chat = waypost.Conversation("openai-chat")
            chat.append({"role": "user", "content": "Pay"})
            return chat

        def main():
            try:
                return loop(opened())
            except waypost.OutOfTurns:
                return tools["mail"]("ann"), tools["pay"](5)

        async def amain():
            try:
                return await loop(opened())
            except waypost.OutOfTurns:
                return tools["mail"]("ann"), tools["pay"](5)

        async def drive():
            async with client:
                return await app.workflow(amain).run("r")

        if inspect.iscoroutinefunction(loop):
            return asyncio.run(drive())
        with client:
            return app.workflow(main).run("r")

    return run


def wait_and_approve(deploys, run, offered, **options):
    with pytest.raises(waypost.RunWaiting):
        run(offered, **options)
    with deploys.client() as client:
        [call] = [call for call in client.explain("r").to_json()["calls"] if call["name"] == "pay"]
        client.approve("r", call=call["call"])


@pytest.mark.parametrize("kind", ["effect", "step", "workflow"])
@pytest.mark.parametrize("mails", [1, 2])
def test_a_recorded_call_gets_its_record_and_a_new_one_is_refused(deploys, provider, run, kind, mails):
    provider.script = [[MAIL] * mails, [PAY], [MAIL], "Done."]
    wait_and_approve(deploys, run, ["mail", "pay"], kind=kind)
    assert run(["pay"], kind=kind) == "Done."
    told = [message["content"] for message in provider.requests[-1]["messages"] if message["role"] == "tool"]
    assert (told[:-1], "There is no tool" in told[-1]) == (["sent"] * mails + ["paid"], True)
    assert (deploys.done, len(provider.requests)) == (["ann"] * mails + [5], 4)


def test_an_approved_call_of_a_retired_tool_is_not_sent(deploys, provider, run):
    provider.script = [[PAY], "Done."]
    wait_and_approve(deploys, run, ["pay"])
    assert (run([]), deploys.done) == ("Done.", [])


def test_a_deleted_effect_blocks_the_run_until_it_is_declared_again(deploys, provider, run):
    provider.script = [[MAIL], [PAY], [PAY], "Done."]
    wait_and_approve(deploys, run, ["mail", "pay"])
    with pytest.raises(waypost.RunBlocked, match="diverged"):
        run(["pay"], deleted=True)
    assert deploys.done == ["ann"]
    assert (run(["pay"]), deploys.done) == ("Done.", ["ann", 5])


def test_a_name_that_the_model_made_up_does_not_take_the_workflows_own_record(deploys, provider, run):
    provider.script = [[MAIL]]
    wait_and_approve(deploys, run, [], max_turns=1)
    assert (list(run([], max_turns=1)), deploys.done) == (["sent", "paid"], ["ann", 5])
