"""LangGraph inside a workflow: a checkpointer, a graph that resumes, and steps and effects as tools."""

from typing import TYPE_CHECKING, Any

from waypost._errors import UsageError
from waypost.integrations._versions import require

require("langgraph", (1, 3), (2,), "langgraph")

from waypost.integrations.langgraph._graph import WaypostGraph  # noqa: E402
from waypost.integrations.langgraph._model_turns import check_turn  # noqa: E402
from waypost.integrations.langgraph._saver import WaypostSaver  # noqa: E402
from waypost.integrations.langgraph._store import WaypostStore  # noqa: E402
from waypost.integrations.langgraph._tools import awrap_tool_call, wrap_tool_call  # noqa: E402

if TYPE_CHECKING:
    from waypost.integrations.langgraph._middleware import WaypostMiddleware as WaypostMiddleware

__all__ = ["WaypostGraph", "WaypostSaver", "WaypostStore", "awrap_tool_call", "check_turn", "wrap_tool_call"]


def __getattr__(name: str) -> Any:
    """Imports WaypostMiddleware on first use, because it needs `langchain`, which LangGraph does not install."""
    if name != "WaypostMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from waypost.integrations.langgraph._middleware import WaypostMiddleware
    except ModuleNotFoundError as missing:
        raise UsageError("WaypostMiddleware is for langchain's create_agent: pip install 'langchain>=1'.") from missing
    return WaypostMiddleware
