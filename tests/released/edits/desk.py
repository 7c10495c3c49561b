"""One refund agent in five styles. It reads an order, mails the customer, and awaits the approval of a payment.

Run with the code of release 0.1.0, and tests/ on the path, this file saves saved.zip: a store with one waiting run of
each style, and what those runs asked and sent.
"""

import asyncio
import contextlib
import dataclasses
import getpass
import json
import socket
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import waypost

from support.canned_models import body, client

STYLES = ("by hand", "tool loop", "pydantic ai", "openai agents", "langgraph")


@dataclass(frozen=True)
class Code:
    """What a deploy can change."""

    prompt: str = "Be kind."
    has_date: bool = False
    prompt_is_a_message: bool = False
    """Whether a framework gets the prompt among its input, and not as the agent's instructions."""
    model: str = "large"
    question: str = "Refund W1."
    more_tools: bool = False
    reads: tuple = ("customer", "policy")
    """The reads that come just before the conversation."""
    inner_reads: tuple = ("stock", "rates")
    """The reads that come just before the payment, in the same tool or node."""
    read_options: dict = field(default_factory=dict)
    has_currency: bool = False
    """Whether the step that reads the order has another parameter, and is passed it."""
    reads_again: bool = False
    """Whether that step is matched by something else, so that it runs again."""
    more_fields: tuple = ()
    """The classes that have another field."""
    module: str = "desk"
    bundle: dict = field(default_factory=lambda: {"team": "refunds"})
    names: dict = field(default_factory=dict)
    """The new names of tools."""


@dataclass
class Books:
    """The world outside Waypost."""

    status: str = "late"
    asked: list = field(default_factory=list)
    mails: list = field(default_factory=list)
    payments: list = field(default_factory=list)
    bundles: list = field(default_factory=list)


class Desk:
    def __init__(self, app, code, books):
        self.app, self.code, self.books = app, code, books
        Order, Letter = self._class("Order", "status"), self._class("Letter", "text")

        def named(name):
            return {"name": code.names[name], "formerly": name} if name in code.names else {"name": name}

        def declared(declare, function, **options):
            function.__module__, function.__qualname__ = code.module, function.__name__
            function.__name__ = code.names.get(name := function.__name__, name)
            return declare(function, **named(name), **options)

        def read_order(order: str) -> Order:
            """Reads an order."""
            return Order(books.status)

        if code.has_currency:

            def read_order(order: str, currency: str = "EUR") -> Order:
                """Reads an order."""
                return Order(books.status)

            def look_up(order: str) -> Order:
                """Looks an order up."""
                return read(order, currency="USD")
        else:

            def look_up(order: str) -> Order:
                """Looks an order up."""
                return read(order)

        def mail(letter: Letter) -> str:
            """Mails the customer."""
            books.mails.append(letter.text)
            return "sent"

        def pay(reason: str) -> str:
            """Pays."""
            books.payments.append(reason)
            return "paid"

        def refund(reason: str) -> str:
            """Refunds the order."""
            self._read(code.inner_reads)
            return approved(reason)

        def escalate(reason: str) -> str:
            """Hands over to a person."""
            return "done"

        self._reads = {
            name: app.step(name=name)(lambda **options: "fine")
            for name in {*code.reads, *code.inner_reads}
        }  # fmt: skip
        self.Letter = Letter
        read = declared(app.step, read_order, match_on=(lambda order: [order]) if code.reads_again else None)
        approved = declared(app.effect, pay, needs_approval=True)
        self.tools = [read, declared(app.workflow, look_up), declared(app.effect, mail), declared(app.workflow, refund)]
        self.tools += [declared(app.step, escalate)] if code.more_tools else []
        self.client = lambda is_async=False: client("openai-chat", self._answer, is_async=is_async)

    def _class(self, name, first):
        fields = [(first, str), *[("priority", int, 0)] * (name in self.code.more_fields)]
        made = dataclasses.make_dataclass(name, fields)
        made.__module__ = self.code.module
        return made

    def _read(self, names):
        for name in names:
            self._reads[name](**self.code.read_options)

    def _answer(self, request):
        """A model that never gives the same answer twice, so that a request which is repeated shows in the books."""
        self.books.asked.append({"model": request["model"], "messages": request["messages"]})
        turn, words = (
            sum(each["role"] == "assistant" for each in request["messages"]),
            f"answer {len(self.books.asked)}",
        )
        order = {"order": "W1"}
        plan = [[("read_order", order), ("look_up", order)], [("mail", {"letter": {"text": words}})]]
        calls = [*plan, [("refund", {"reason": words})], []][turn]
        reply = body("openai-chat", None if calls else "Done.", [(self.code.names.get(n, n), a) for n, a in calls])
        for call in reply["choices"][0]["message"]["tool_calls"] or ():
            call["id"] += f"_{turn}"
        reply["choices"][0]["index"] = 0
        return reply | {"id": words, "object": "chat.completion", "created": 1, "model": request["model"]}

    def opening(self):
        self._read(self.code.reads)
        self.books.bundles.append(dict(waypost.bundle()))
        prompt = self.code.prompt + (f" It is {waypost.now()}." if self.code.has_date else "")
        return [{"role": "system", "content": prompt}, {"role": "user", "content": self.code.question}]

    def by_hand(self):
        tools = {name: tool for tool in self.tools for name in getattr(tool._waypost, "names", [tool._waypost.name])}

        @self.app.step
        def think(chat, model, tools):
            return self._answer({"model": model, "messages": chat.window()})["choices"][0]["message"]

        def main():
            opening = self.opening()
            chat = waypost.Conversation("openai-chat")
            chat.append(*opening)
            while True:
                chat.append(reply := think(chat, self.code.model, [tool.__name__ for tool in self.tools]))
                if not reply["tool_calls"]:
                    return reply["content"]
                for call in reply["tool_calls"]:
                    given = json.loads(call["function"]["arguments"])
                    given |= {"letter": self.Letter(**given["letter"])} if "letter" in given else {}
                    result = tools[call["function"]["name"]](**given)
                    chat.append(
                        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result, default=vars)}
                    )

        return main

    def tool_loop(self):
        system = None if self.code.prompt_is_a_message else self.code.prompt
        loop = self.app.tool_loop(self.client(), model=self.code.model, tools=self.tools, name="clerk", system=system)

        def main():
            opening = self.opening()
            chat = waypost.Conversation("openai-chat")
            chat.append(*opening[not self.code.prompt_is_a_message :])
            return loop(chat)

        return main

    def pydantic_ai(self):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from waypost.integrations.pydantic_ai import WaypostDurability

        provider, code = OpenAIProvider(openai_client=self.client(is_async=True)), self.code
        models = {name: OpenAIChatModel(name, provider=provider) for name in ("default model", code.model)}
        durability = WaypostDurability(self.app, models={code.model: models[code.model]})
        agent = Agent(models["default model"], name="clerk", tools=self.tools, capabilities=[durability], deps_type=str)
        (agent.system_prompt if code.prompt_is_a_message else agent.instructions)(lambda ctx: ctx.deps)

        async def main():
            system, user = self.opening()
            return (await agent.run(user["content"], deps=system["content"], model=code.model)).output

        return main

    def openai_agents(self):
        from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner

        from waypost.integrations.openai_agents import enable

        enable(self.app)
        model = OpenAIChatCompletionsModel(self.code.model, self.client(is_async=True))

        async def main():
            system, user = self.opening()
            instructions, given = (
                (None, [system, user]) if self.code.prompt_is_a_message else (system["content"], [user])
            )
            agent = Agent("clerk", instructions=instructions, tools=self.tools, model=model)
            return (await Runner.run(agent, given, run_config=RunConfig(tracing_disabled=True))).final_output

        return main

    def langgraph(self):
        from langchain_core.messages import convert_to_messages, convert_to_openai_messages
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        from waypost.integrations.langgraph import WaypostGraph, WaypostSaver, wrap_tool_call

        def model(state, config):
            messages = convert_to_openai_messages([*config["configurable"]["system"], *state["messages"]])
            reply = self._answer({"model": self.code.model, "messages": messages})["choices"][0]["message"]
            return {"messages": convert_to_messages([reply | {"tool_calls": reply["tool_calls"] or []}])}

        def wrap(request, execute):
            def read_first(request):
                self._read(self.code.inner_reads)
                return execute(request)

            return wrap_tool_call(request, read_first)

        builder = StateGraph(MessagesState)
        builder.add_node(model).add_node("tools", ToolNode(self.tools, wrap_tool_call=wrap))
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        graph = WaypostGraph(builder.compile(checkpointer=WaypostSaver(self.app)))

        def main():
            opening, first = self.opening(), int(not self.code.prompt_is_a_message)
            config = {"configurable": {"thread_id": waypost.run_id(), "system": opening[:first]}}
            return graph.invoke({"messages": opening[first:]}, config)["messages"][-1].content

        return main


def run_id(style, code):
    return style.replace(" ", "-") + "-message" * code.prompt_is_a_message


def drive(style, code, books, store="state.db"):
    """Takes the run of this style as far as it goes."""
    with contextlib.closing(waypost.App("desk", store=store, patience=0.2, bundle=code.bundle)) as app:
        function = getattr(Desk(app, code, books), style.replace(" ", "_"))()
        function.__module__ = code.module
        result = app.workflow(function, name="main").run(run_id(style, code))
        return asyncio.run(result) if asyncio.iscoroutine(result) else result


def begin(style, code, store="state.db"):
    with contextlib.suppress(waypost.RunWaiting):
        drive(style, code, books := Books(), store)
    assert (books.mails, books.payments, len(books.asked)) == (["answer 2"], [], 3), books
    return books


if __name__ == "__main__":
    socket.gethostname, getpass.getuser = lambda: "host", lambda: "user"
    saved = zipfile.ZipFile(Path(__file__).resolve().with_name("saved.zip"), "w", zipfile.ZIP_LZMA)
    with saved, tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        codes = Code(), Code(prompt_is_a_message=True)
        books = {run_id(style, code): vars(begin(style, code)) for style in STYLES for code in codes}
        saved.write("state.db")
        saved.writestr("books.json", json.dumps(books))
