"""The tool loop against a real model, through the `openai` client and llama.cpp's server. It is opt-in.

Put `llama-server` on the PATH (conda-forge's `llama.cpp` has it). Make the model's file in a scratch environment:

    pip install huggingface_hub gguf safetensors ml_dtypes
    hf download HuggingFaceTB/SmolLM2-360M-Instruct config.json tokenizer.json model.safetensors --local-dir smollm2
    python tests/support/llama.py smollm2 smollm2.gguf

Then run:

    WAYPOST_TEST_MODEL=smollm2.gguf pytest tests/acceptance/test_real_model.py

The prompts and the chat template suit that model.
"""

import json

import pytest

import waypost

from support import llama
from support.programs import program
from support.project import KILLED
from support.world import die_once, note, notes

pytestmark = [pytest.mark.skipif(bool(llama.missing()), reason=llama.missing() or ""), pytest.mark.timeout(900)]


@program
def refunder(app, URL, DEADLY, IS_ASYNC):
    import openai

    async def sending(request):
        if DEADLY and notes("bank"):
            die_once("died asking")

    async def answered(response):
        await (response.aread() if IS_ASYNC else response.read())
        note("wire", {"sent": json.loads(response.request.content), "got": response.json()})

    hooks = {"request": [sending], "response": [answered]}
    http_class = openai.DefaultAsyncHttpxClient if IS_ASYNC else openai.DefaultHttpxClient
    http = http_class(event_hooks=hooks, headers={"Connection": "close"})
    client = (openai.AsyncOpenAI if IS_ASYNC else openai.OpenAI)(base_url=URL, api_key="key", http_client=http)

    @app.effect
    async def refund(order: str, cents: int) -> str:
        """Refund an order."""
        note("bank", {"key": waypost.idempotency_key(), "order": order, "cents": cents})
        if DEADLY:
            die_once("died paying")
        return "Refunded. The receipt is R-77."

    @refund.lookup
    async def _():
        paid = any(entry["key"] == waypost.idempotency_key() for entry in notes("bank"))
        return waypost.Happened("Refunded. The receipt is R-77.") if paid else None

    # An answer that reaches the limit fails the run, so leave the model room to finish.
    agent = app.tool_loop(client, model="local", tools=[refund], temperature=0, max_tokens=400, max_turns=4)

    @app.workflow
    async def main(texts: list[str], earlier: list[dict] | None = None):
        chat, answers = waypost.Conversation("openai-chat"), []
        chat.append(*earlier or [])
        for text in texts:
            chat.append({"role": "user", "content": text})
            answers.append(await agent(chat))
        return answers


REFUND = "Call refund with order W1 and 500 cents."


@pytest.fixture
def write(project, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with llama.serving(context_tokens=768) as url:
        yield lambda deadly: project.write(refunder, URL=url, DEADLY=deadly)


def payments():
    return [(entry["order"], entry["cents"]) for entry in notes("bank")]


def test_kills_after_a_payment_repeat_neither_it_nor_a_turn_of_the_model(project, write):
    write(deadly=True)
    for death in ("died paying", "died asking"):  # before the payment is on record, and after
        project.run(texts=[REFUND], exits=KILLED)
        assert notes(death) and (payments(), len(notes("wire"))) == ([("W1", 500)], 1)
    [answer] = project.run().json
    first, second = notes("wire")
    assert payments() == [("W1", 500)] and "R-77" in answer
    [call] = first["got"]["choices"][0]["message"]["tool_calls"]
    assert second["sent"]["messages"][-1]["tool_call_id"] == call["id"]  # the server makes a new id for each answer
    assert project.explain()["spent"]["tokens"] == sum(each["got"]["usage"]["total_tokens"] for each in (first, second))


def test_an_overflow_that_the_server_reports_is_compacted_and_the_run_completes(project, write):
    write(deadly=False)
    story = "The parcel went to the depot, and from there to a van, and then it came back to the depot again. " * 4
    texts = [REFUND, *(f"On {day}: {story}Which day was that?" for day in ("Monday", "Tuesday", "Friday", "Sunday"))]
    answers = project.call(texts=texts)
    wire = notes("wire")
    assert len(answers) == len(texts) and all(answers) and payments() == [("W1", 500)]
    assert {each["got"]["error"]["type"] for each in wire if "error" in each["got"]} == {"exceed_context_size_error"}
    assert any("tools" not in each["sent"] for each in wire)
    opening = wire[-1]["sent"]["messages"][0]["content"]
    assert "Summary of the earlier conversation" in opening and "R-77" in opening.partition("Summary of")[0]
    assert REFUND not in json.dumps(wire[-1]["sent"]["messages"][1:])


def test_a_window_that_fills_in_the_middle_of_a_tool_call_is_compacted_and_pays_once(project, write):
    write(deadly=False)
    padding = "Hello." + " la" * 452  # leaves room for 30 tokens, and the call takes 39
    project.call(
        texts=[REFUND], earlier=[{"role": "user", "content": padding}, {"role": "assistant", "content": "Hello."}]
    )
    cut = notes("wire")[0]["got"]["choices"][0]
    assert cut["finish_reason"] == "length" and cut["message"]["tool_calls"]
    assert payments() == [("W1", 500)]
