"""State that one run of an agent shares across the SDK's tasks, each of which has its own copy of the Caller."""

import asyncio
from collections import defaultdict
from contextvars import ContextVar

from waypost._context.conversation import Conversation
from waypost._runtime.extension import Watch, in_workflow


class AgentRun:
    def __init__(self, outer: "AgentRun | None") -> None:
        self.reached = 0
        """The latest call whose outcome any task has received. A rewind of that call removes what was added after it.
        """
        self.answered_at: int | None = None
        """What `reached` was at the model's latest answer."""
        self.last_reply = 0
        """The number of the call that recorded that answer."""
        self.ran: set[str] = set()
        """The ids of the tool calls that have run since then."""
        self.conversations: dict[str, Conversation] = {}
        self.start_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """One lock per sync tool, held from when a call is sent to its thread until the call has been counted."""
        self.watch: Watch | None = None
        """Watches the effects of the whole agent run."""
        self.tools: dict[str, Watch] = {}
        """The watch of each tool call, by its id."""
        self.handles_unknown_tools = self.handles_invalid_output = False
        """Whether the run's options tell the SDK what to do with such a reply, so that it is no error."""
        self.refusal: Exception | None = None
        """The error of the step whose turn was refused."""
        self.where = _where()
        self._outer = outer

    def note(self, number: int = 0) -> None:
        """Advances `reached` to that call, and to the latest call of the current task."""
        self.reached = max(self.reached, number, in_workflow("An agent").after)
        if self._outer:
            self._outer.note(self.reached)

    def note_answer(self) -> None:
        self.note()
        self.answered_at, self.last_reply = self.reached, in_workflow("An agent").after
        self.ran.clear()

    def join(self) -> None:
        """Orders the current task's next call after every call of the agent run."""
        self.note()
        in_workflow("An agent").passed(self.reached)


_current: ContextVar[AgentRun | None] = ContextVar("waypost.openai_agents.agent_run", default=None)


def current() -> AgentRun:
    """The current agent run. Code outside one, such as a child workflow that is used as a tool, gets a blank one."""
    agent_run = _current.get()
    return agent_run if agent_run and agent_run.where == _where() else AgentRun(None)


def _where() -> tuple[object, str]:
    caller = in_workflow("An agent's model, tool or session")
    return caller.execution, caller.scope


class NewAgentRun:
    """Makes a new AgentRun the current one for the block, and for the tasks that the block starts."""

    def __enter__(self) -> AgentRun:
        self._token = _current.set(agent_run := AgentRun(current()))
        return agent_run

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not GeneratorExit:  # a dropped coroutine is closed from some other context
            _current.reset(self._token)
