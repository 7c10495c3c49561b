"""The private names of the Agents SDK that this integration needs, each with the reason why no public API will do.

tests/integrations/test_internals.py fails when a release of the SDK changes one of them.
"""

import copy
from collections.abc import Callable
from typing import Any

from agents import Handoff, Model, ModelBehaviorError, ModelSettings


def agent_of_tool(tool: object) -> Any:
    """The agent behind a tool from `Agent.as_tool`, or None. The public `ToolOrigin` has only its name."""
    return getattr(tool, "_agent_instance", None)


def agent_of_handoff(handoff: Handoff[Any, Any]) -> Any:
    """The target of a handoff, or None if the Handoff was built by hand. Its public fields have only the name."""
    return handoff._agent_ref and handoff._agent_ref()


def usage_of(error: ModelBehaviorError) -> Any:
    """The usage of a response that the SDK turned into this error, or None. A model reports it in no other way."""
    return error._terminal_usage


class ModelWrapper(Model):
    """Forwards the private hooks that the SDK's runner calls on a model. The SDK has no base class for wrappers."""

    _inner: Model

    def _get_request_settings(self, *given: Any, **named: Any) -> ModelSettings:
        return self._inner._get_request_settings(*given, **named)

    def _supports_default_prompt_cache_key(self) -> bool:
        return bool(getattr(self._inner, "_supports_default_prompt_cache_key", bool)())

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)


def url_of(model: Any) -> str:
    """Where one of the SDK's OpenAI models sends its requests. It has no public client."""
    return str(getattr(model._client, "base_url", ""))


def with_raw_reply(model: Any, check: Callable[[Any], Any]) -> Model:
    """A copy of the model that passes the provider's reply, or its stream, through `check`.

    The public response and events show neither a `finish_reason` nor a `status`.
    """
    fetch = model._fetch_response

    async def fetch_checked(*given: Any, **named: Any) -> Any:
        return check(await fetch(*given, **named))

    copied = copy.copy(model)
    copied._fetch_response = fetch_checked
    return copied  # type: ignore[no-any-return]
