"""Which arguments of a model's step only say how to ask, and not what is asked about."""

from collections.abc import Mapping, Sequence

from waypost._policy import entity_names

_WORDS = entity_names.words(
    "prompt system instructions persona preamble guidelines template model provider tools temperature effort "
    "reasoning thinking tokens settings today date"
)
_NEUTRAL = entity_names.words("id name version text message list max specs schemas definitions choice current")


def is_prompt(name: str) -> bool:
    """Whether a parameter is called `model`, `system_prompt`, `max_tokens` or the like, and not `delivery_date`."""
    words = entity_names.words(name)
    return bool(words & _WORDS) and words <= _WORDS | _NEUTRAL


def differ_only_in_prompt(recorded: Mapping[str, Sequence[str]], requested: Mapping[str, Sequence[str]]) -> bool:
    """Each has the digest and the preview of a call's arguments, by name."""
    return all(
        is_prompt(name) or (name in recorded and name in requested and recorded[name][0] == requested[name][0])
        for name in {*recorded, *requested}
    )
