"""What would break the guarantees is refused, at set-up or before the model is asked."""

import time

import pytest
from pydantic_ai import (
    FunctionToolset,
    MCPServerTool,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import NativeTool

import waypost
from waypost.integrations.pydantic_ai import WaypostDurability

from support.clerks import failure, writer
from support.programs import program
from support.scenarios import paid
from support.world import notes


@pytest.fixture
def write(async_project):
    return writer(async_project)


def with_context(ctx: RunContext[None]): ...


def pages():
    yield


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (
            lambda clerk, scripted, send: clerk(scripted(), tools=[send]),
            "The tool send is neither a step nor an effect",
        ),
        (
            lambda clerk, scripted, send: clerk(scripted(), toolsets=[FunctionToolset([send], id="bank")]),
            "The tool send is neither",
        ),
        (
            lambda clerk, pay, scripted: clerk(scripted(), tools=[pay], tool_timeout=5),
            "The tool pay has a timeout= or tool_timeout=",
        ),
        (lambda clerk, pay, scripted: clerk(scripted(), tools=[Tool(pay, timeout=5)]), "The tool pay has a timeout="),
        (lambda app, clerk, scripted: clerk(scripted(), tools=[app.step(with_context)]), r"add unrecorded=\['ctx'\]"),
        (lambda app, clerk, scripted: clerk(scripted(), tools=[app.step(pages)]), "The step pages streams"),
        (lambda app: WaypostDurability(app, plain_tools=["send"]), "plain_tools= gives"),
        (lambda app: WaypostDurability(app, plain_tools={"send": "effect"}), "not 'effect'"),
        (lambda app: WaypostDurability(app, retries=-1), "retries"),
        (lambda: WaypostDurability("test"), "takes a waypost.App"),
    ],
)
def test_what_would_break_the_guarantees_is_refused_at_set_up(write, mistake, words):
    @program
    def setting_up(MISTAKE):
        agent = MISTAKE()
        return agent

    with pytest.raises(waypost.UsageError, match=words):
        write(setting_up, MISTAKE=mistake).load()


@program
def adding_a_plain_tool(clerk, scripted, send):
    agent = clerk(scripted())
    agent.tool_plain(send)


@program
def adding_a_plain_toolset(clerk, scripted, send):
    agent = clerk(scripted())
    agent.toolset(lambda ctx: FunctionToolset([send]))


@program
def running_with_a_timeout(clerk, scripted):
    agent = clerk(scripted())

    async def talk():
        await agent.run("Go.", timeout=600)


@program
def setting_max_retries(clerk, scripted):
    agent = clerk(scripted(), model_settings={"max_retries": 2})
    return agent


@program
def using_a_native_mcp_server(clerk, scripted):
    agent = clerk(scripted(), capabilities=[NativeTool(MCPServerTool(id="bank", url="http://bank.invalid"))])
    return agent


@program
def running_with_a_plain_toolset(clerk, scripted, send):
    agent = clerk(scripted(), durable={"plain_tools": "step"})

    async def talk():
        await agent.run("Go.", toolsets=[FunctionToolset([send])])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (adding_a_plain_tool, "The tool send is neither"),
        (adding_a_plain_toolset, "The tool send is neither"),
        (running_with_a_timeout, "was run with timeout="),
        (setting_max_retries, "sets max_retries"),
        (using_a_native_mcp_server, "the MCPServerTool bank"),
        (running_with_a_plain_toolset, "can make a step of send only"),
    ],
)
def test_what_shows_only_in_a_run_is_refused_before_the_model_is_asked(write, mistake, words):
    error = failure(write(mistake))
    assert (isinstance(error, waypost.UsageError), words in str(error), notes("model")) == (True, True, [])


@pytest.mark.parametrize(
    "toolset",
    [
        lambda wire: FunctionToolset([wire], timeout=0.05).prefixed("my"),
        lambda wire: FunctionToolset([wire], timeout=0.05).renamed({"my_wire": "wire"}),
    ],
    ids=["prefixed", "renamed"],
)
def test_a_timeout_behind_a_wrapper_in_a_dynamic_toolset_is_refused(write, toolset):
    @program
    def with_a_timeout(app, clerk, paying, scripted, send, TOOLSET):
        @app.effect
        def wire(order: str, cents: int) -> str:
            time.sleep(0.3)
            return send(order, cents)

        agent = clerk(scripted([paying(tool="my_wire")], [paying(tool="my_wire")]), retries=3)
        agent.toolset(lambda ctx: TOOLSET())

    project = write(with_a_timeout, TOOLSET=toolset)
    with pytest.raises(waypost.RunStopped) as stopped:
        project.call()
    assert (paid(), "has a timeout=" in str(stopped.value)) == ([], True)
