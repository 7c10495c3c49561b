"""The outcome of a turn whose framework gives the provider's stop reason, a word of its own for it, or both."""

from waypost._policy.stop_reasons import TABLE, Stop, chat_reason

GOES_ON = (Stop.FINISHED, Stop.PAUSED)
LACKS_CALLS = "It asks for tools, but its first choice has no tool call"

_BY_PROVIDER = {reason: stop for reasons in TABLE.values() for reason, stop in reasons.items()}
_BY_FRAMEWORK = {
    "stop": Stop.FINISHED,
    "tool_call": Stop.FINISHED,
    "length": Stop.CUT_OFF,
    "content_filter": Stop.REFUSED,
    "refusal": Stop.REFUSED,
    "error": Stop.INTERRUPTED,
}
"""The words into which Pydantic AI and LangChain translate the reasons of every provider."""


def outcome(reason: str | None, translated: str | None) -> Stop:
    """A failure by either word is one. A model that gives neither, as a fake does, has finished.

    The provider's word is read without regard to case, as Gemini's are `STOP` and `MAX_TOKENS`.
    """
    words = _BY_PROVIDER.get((chat_reason(reason, None) or "").lower()), _BY_FRAMEWORK.get(translated or "")
    known = [stop for stop in words if stop]
    if not known:
        return Stop.UNKNOWN if reason or translated else Stop.FINISHED
    return next((stop for stop in known if stop not in GOES_ON), known[0])


def lacks_calls(reason: str | None, *, has_calls: bool, others_have_calls: bool = False) -> bool:
    """Whether a chat completion's first choice is half a turn. The frameworks read no other choice.

    Some gateways give the text in one choice, and the tool calls in others.
    """
    return not has_calls and (others_have_calls or reason == "tool_calls")
