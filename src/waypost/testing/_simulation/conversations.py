"""Conversations with a simulated model, and a checker that no step is handed a result that was made for other input.

The model notes what it was shown for each answer. The workflow keeps its own list of what it has said, and compares the
two whenever it gets an answer. Neither uses Waypost's digests or journal.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from waypost._app.app import App
from waypost._context.conversation import Conversation
from waypost._runtime.flow.loops import Done, loop
from waypost.testing._simulation.deploys import Code
from waypost.testing._simulation.machine import Process
from waypost.testing._simulation.world import Asked, World

_LAYOUT_ENDS = ": "


class Talker:
    """One process's code for conversations."""

    def __init__(self, app: App, process: Process, world: World, code: Code) -> None:
        self._chance = process.machine.chance
        self._world = world
        self._code = code
        self._ask = app.step(name="ask", retries=20)(self._ask_body)
        self._tool_name = f"fetch_{code.read_name}"
        self._reads = {name: self._declare_read(app, name) for name in (self._tool_name, "glance")}

    async def _ask_body(
        self, chat: Conversation, topic: str, model: int, tools: int | None = None, region: int | None = None
    ) -> dict[str, int]:
        system, *rest = [message["content"] for message in chat.window()]
        said = [content.rpartition(_LAYOUT_ENDS)[2] for content in rest]
        await asyncio.sleep(self._chance.uniform(0, 0.1))
        if not self._world.reliable and self._chance.random() < 0.05:
            raise ConnectionError
        self._world.asked.append(Asked(self._code, [system, model, tools], [topic, region, *said]))
        return {"number": len(self._world.asked) - 1, "amount": self._chance.choice([1, 2, 3])}

    def _declare_read(self, app: App, name: str) -> Callable[..., Awaitable[Any]]:
        async def read(item: str, fields: int | None = None) -> dict[str, Any]:
            await asyncio.sleep(self._chance.uniform(0, 0.02))
            return {"for": [name, item, fields], "value": self._chance.choice(["open", "open", "shut"])}

        return app.step(name=name)(read)

    async def _read(self, name: str, item: str, fields: int | None = None) -> str:
        found = await self._reads[name](item, **({"fields": fields} if fields else {}))
        if found["for"] != (wanted := [name, item, fields or None]):
            self._world.faults.append(f"the read {wanted} was handed the result of {found['for']}")
        return f"{item} is {found['value']}"

    async def _glance(self, place: str, spot: int) -> None:
        """Makes a read that only some versions of the code have."""
        if self._code.side_reads >> spot & 1:
            await self._read("glance", f"{place} {spot}")

    def _system(self, traits: dict[str, Any]) -> str:
        return f"You are agent {traits['persona']}, in wording {self._code.prompt}."

    async def talk(self, place: str, traits: dict[str, Any]) -> int:
        """Holds a conversation, and returns the amount that the model decided on."""
        await self._glance(place, 0)
        if traits["hesitates"]:  # no replay skips this, so tasks come here in another order than they first did
            await asyncio.sleep(traits["hesitates"])
        chat = Conversation("openai-chat")
        chat.append({"role": "system", "content": self._system(traits)})
        question = f"Question {traits['question'] or place} in version {self._code.question * traits['is_edited']}"
        chat.append({"role": "user", "content": question})

        async def turn(state: dict[str, Any]) -> dict[str, Any] | Done[int]:
            chat, said, turns = state["chat"], state["said"], state["turns"]
            if turns == traits["turns"]:
                # A panel of models is asked at one point of one conversation.
                panel = [traits | {"model": traits["model"] + 100 * seat} for seat in range(traits["panel"])]
                asks = [self._decide(chat, said, member) for member in panel]
                answers = await asyncio.gather(*asks) if len(asks) > 1 else [await asks[0]]
                return Done(answers[-1]["amount"])
            answer = await self._decide(chat, said, traits)
            said = [*said, *await self._use_tools(chat, answer["number"], f"{place} turn {turns}")]
            if traits["follows_up"]:
                said.append(f"Follow-up in version {self._code.follow_up}")
                chat.append({"role": "user", "content": said[-1]})
            return state | {"chat": chat, "said": said, "turns": turns + 1}

        state: dict[str, Any] = {"place": place, "chat": chat, "said": [question], "turns": 0}
        if traits["in_passes"]:
            return await loop(turn, state)
        while not isinstance(reached := await turn(state), Done):
            state = reached
        return reached.result

    async def _decide(self, chat: Conversation, said: list[str], traits: dict[str, Any]) -> dict[str, int]:
        code, world = self._code, self._world
        model, topic = code.model + traits["model"], traits["topic"]
        added = {"tools": code.tools or None, "region": code.region * traits["is_edited"] or None}
        answer = await self._ask(chat, topic, model, **{name: value for name, value in added.items() if value})
        made = world.asked[answer["number"]]
        wanted = Asked(code, [self._system(traits), model, added["tools"]], [topic, added["region"], *said])
        if made.matter != wanted.matter:
            world.faults.append(f"a step that asked about {wanted.matter} was handed the answer to {made.matter}")
        elif made.prompt != wanted.prompt:
            world.counts["decisions kept"] += 1
            if made.code == code:
                world.faults.append(f"the same code asked with {wanted.prompt} and got the answer for {made.prompt}")
        return answer

    async def _use_tools(self, chat: Conversation, answer: int, place: str) -> list[str]:
        code, items = self._code, [f"{place} a", f"{place} b"]
        function = {"name": "fetch", "arguments": "{}"}
        calls = [{"id": f"call_{answer}_{at}", "type": "function", "function": function} for at in range(len(items))]
        chat.append({"role": "assistant", "content": f"Answer {answer}", "tool_calls": calls})
        await self._glance(place, 1)
        order = reversed(items) if code.read_order % 2 else items
        found = {item: await self._read(self._tool_name, item, code.read_fields) for item in order}
        await self._glance(place, 2)
        for call, item in zip(calls, items, strict=True):
            content = f"Layout {code.layout}{_LAYOUT_ENDS}{found[item]}"
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        return [f"Answer {answer}", *(found[item] for item in items)]
