"""The SDK's Session on one of the app's conversations."""

from typing import Any, NoReturn, cast

from agents import SessionSettings, TResponseInputItem
from agents.memory import SessionABC

from waypost._context import conversation, logs
from waypost._context.conversation import Conversation
from waypost._errors import Conflict, UsageError
from waypost._policy.durations import Duration, seconds
from waypost._runtime.extension import ASYNC, Driver, PlaceSwitch, framework_scopes, has_unclaimed_effects, in_workflow
from waypost._store.tables import conversations
from waypost.integrations.openai_agents import _agent_runs, _notices


class WaypostSession(SessionABC):
    """The history in the app's conversation `session_id`, which expires `ttl` after it was last opened.

    It works in a workflow. A replay sees the history that the run first saw and adds nothing twice, and a rewind takes
    its tail back. One unfinished run has it at a time, and another gets Conflict. If a turn was cut off after
    an effect, the next run finds a message that says so.
    """

    def __init__(
        self, session_id: str, *, ttl: Duration | None = None, session_settings: SessionSettings | None = None
    ) -> None:
        self.session_id, self.session_settings = session_id, session_settings
        self._ttl = None if ttl is None else seconds(ttl, "ttl=")

    async def _open(self, agent_run: _agent_runs.AgentRun) -> Conversation:
        if self.session_id not in agent_run.conversations:
            agent_run.conversations[self.session_id] = await self._take()
        agent_run.note()
        return agent_run.conversations[self.session_id]

    async def _take(self) -> Conversation:
        execution = in_workflow("WaypostSession").execution
        key = logs.stored_key(execution, conversations.key_of(execution.home.name, self.session_id))
        telling = framework_scopes.JointCommitDriver(ASYNC, before=lambda tx: _notices.add(tx, key, execution.run_id))
        try:
            fields = await conversation._open(cast(Driver, telling), self.session_id, _notices.FORMAT, None, self._ttl)
        except Conflict as conflict:
            # A run cannot fail while it has unclaimed effects. It would block as diverged, so block with the real
            # cause.
            if has_unclaimed_effects(execution) and "cannot go back" in str(conflict):
                why = "it" + str(conflict).removeprefix(f"Run {execution.run_id}").removesuffix(".")
                await framework_scopes.block_as_overtaken(ASYNC, execution, why)
            raise
        return Conversation._restore(fields)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        items: list[Any] = (await self._open(_agent_runs.current())).messages()
        return items if limit is None or limit < 0 else items[max(0, len(items) - limit) :]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        chat = await self._open(agent_run := _agent_runs.current())
        with PlaceSwitch(in_workflow("WaypostSession")._replace(after=agent_run.reached)):
            chat.append(*items)

    async def pop_item(self) -> NoReturn:
        raise UsageError("A WaypostSession only grows, so it has no pop_item; `waypost rewind` takes back its tail.")

    async def clear_session(self) -> NoReturn:
        raise UsageError(
            "A WaypostSession only grows, so it has no clear_session; use another id, or erase it with "
            f"`waypost conversations forget {self.session_id}`."
        )
