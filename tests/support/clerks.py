"""Gives a test's program an agent of Pydantic AI, with a scripted model."""

import json

import pytest
from pydantic_ai import (
    Agent,
    ModelResponse,
    RequestUsage,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import waypost
from waypost.integrations.pydantic_ai import WaypostDurability

from support.programs import program
from support.world import note, notes


@program
def clerks(app, agent, PROMPT="Go."):
    def scripted(*turns, before=lambda info: None):
        """Makes these lists of calls one after the other, and then repeats all the results."""

        async def answer(messages, info):
            note("model", str(messages))
            before(info)
            turn, usage = sum(m.kind == "response" for m in messages), RequestUsage(input_tokens=7, output_tokens=3)
            if turn < len(turns):
                return ModelResponse([ToolCallPart(*call) for call in turns[turn]], usage=usage)
            results = [p.content for m in messages for p in m.parts if p.part_kind in ("tool-return", "retry-prompt")]
            return ModelResponse([TextPart(" | ".join(map(str, results)) or "hello")], usage=usage)

        async def stream(messages, info):
            for index, part in enumerate((await answer(messages, info)).parts):
                if isinstance(part, TextPart):
                    yield part.content[:2]
                    yield part.content[2:]
                else:
                    yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args))}

        return FunctionModel(answer, stream_function=stream)

    def clerk(model, *, durable=None, capabilities=(), name="clerk", **options):
        return Agent(
            model, name=name, capabilities=[*capabilities, WaypostDurability(app, **(durable or {}))], **options
        )

    def paying(cents=50, order="W1", tool="pay"):
        return tool, {"order": order, "cents": cents}

    def send(order, cents):
        note("bank", [order, cents, waypost.idempotency_key()])
        return f"paid {cents}"

    @app.effect(needs_approval=lambda cents: cents > 100)
    async def pay(order: str, cents: int) -> str:
        return send(order, cents)

    @app.workflow
    async def main():
        said = await talk()
        await waypost.receive("end")
        return said

    async def talk():
        return (await agent.run(PROMPT)).output


def writer(project):
    def write(*parts, **blanks):
        project.write(clerks, *parts, **blanks)
        return project

    return write


def replayed(project):
    """The result of a replay of the whole agent, which must not ask the model."""
    assert project.waits() == []
    asked = len(notes("model"))
    with project.client() as client:
        client.send("r", "end")
    said = project.call()
    assert len(notes("model")) == asked
    return said


def failure(project):
    with pytest.raises(waypost.RunFailed) as failed:
        project.call()
    return failed.value.error
