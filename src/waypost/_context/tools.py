"""Functions as a model's tools: their schemas, their arguments from JSON, and their results as text."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from waypost._context import media
from waypost._context.providers import Result, Tool
from waypost._errors import Conflict, Denied, Rejected, Stale, Unmet, UsageError
from waypost._runtime.extension import Definition, Signature, is_async
from waypost._values import annotations, conversion, display, schemas
from waypost._values.codec import Codec
from waypost._values.encoding import Purpose, to_tree

REFUSALS = (Stale, Denied, Rejected, Conflict, Unmet)
"""Errors which mean that a call did nothing. The model is told of these, and may choose another action."""


def is_one_call(definition: Definition | None) -> bool:
    """Whether the tool is a single step or effect, and not a workflow, which can make several calls."""
    return definition is not None and definition.kind != "workflow"


def refusal_text(error: BaseException, *, whole: bool) -> str:
    """What the model is told. `whole` means that the refused call was the entire tool, so nothing came before it."""
    if whole:
        return f"It was not done. {type(error).__name__}: {error}"
    return (
        "It stopped at an action that was not done. What it did before that may stand, and calling it again may "
        f"repeat that. {type(error).__name__}: {error}"
    )


class Callee:
    """A function that a model can call as a tool."""

    def __init__(
        self, function: Callable[..., Any], codec: Codec, *, is_own: bool = False, definition: Definition | None = None
    ) -> None:
        """`is_own` marks Waypost's built-in tools.

        They are not steps or effects, and their UsageError goes to the model. `definition` is given with a function
        that is not decorated.
        """
        definition = definition or getattr(function, "_waypost", None)
        if not is_own and (definition is None or getattr(definition, "streams", False)):
            raise UsageError(f"A tool is a step, an effect or a workflow, and does not stream; got {function!r:.80}.")
        self.function, self.name = function, definition.name if definition else function.__name__
        self.former_names: list[str] = definition.names[1:] if definition else []
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(f"The name of a tool is 1 to 64 letters, digits, _ and -, not {self.name!r}.")
        self._signature, self._codec = Signature(function, self.name), codec
        hidden: frozenset[str] = getattr(definition, "unrecorded", frozenset())
        if needed := hidden.intersection(self._signature.required):
            raise UsageError(f"The tool {self.name} needs the unrecorded {min(needed)}, which no model can give.")
        self._names = [name for name in self._signature.names if name not in hidden and name != self._signature.spread]
        self.is_one_call = is_own or is_one_call(definition)
        self.blocks = not (is_own or is_async(function))
        self.refusals = (*REFUSALS, *getattr(definition, "rejections", ()), *[UsageError] * is_own)

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        hints = annotations.of_function(self.function)
        return {name: hints.get(name, Any) for name in self._names}

    @functools.cached_property
    def described(self) -> Tool:
        return Tool(
            self.name, inspect.getdoc(self.function) or "", schemas.of_arguments(self._hints, self._signature.required)
        )

    def bound(self, arguments: str) -> "functools.partial[Any]":
        """Binds the model's JSON arguments. Raises ValueError, with a message for the model, if they do not fit."""
        given = conversion.read_json(arguments or "{}", "The text of the arguments")
        if not isinstance(given, dict):
            raise ValueError("The arguments must be a JSON object.")
        if odd := (given.keys() - self._hints.keys()) or (set(self._signature.required) - given.keys()):
            problem = "takes no" if min(odd) in given else "needs"
            raise ValueError(
                f"{self.name} {problem} {min(odd)!r}; its arguments are: {', '.join(self._hints) or 'none'}."
            )
        converted = {}
        for name, value in given.items():
            try:
                converted[name] = conversion.convert(
                    conversion.write_json(value), self._hints[name], self._codec.catalog
                )
                self._codec.store_arguments({name: converted[name]})
            except (ValueError, TypeError) as error:
                raise ValueError(f"The argument {name} does not fit: {error}.") from None
        args, kwargs = self._signature.unbind(converted)
        return functools.partial(self.function, *args, **kwargs)

    def with_media(self, result: Any) -> Result:
        """The result as text, and apart from that any images and PDFs in it."""
        rest, urls = media.split(given := result if isinstance(result, str) else self._plain(result))
        if rest == given:
            return Result(self.text_of(result))
        return Result(rest if isinstance(rest, str) else json.dumps(rest, ensure_ascii=False), media=tuple(urls))

    def text_of(self, result: Any) -> str:
        return result if isinstance(result, str) else json.dumps(self._plain(result), ensure_ascii=False)

    def _plain(self, result: Any) -> Any:
        return display.plain(to_tree(result, self._codec.catalog, "result", Purpose.JSON))
