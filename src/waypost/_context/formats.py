"""Each provider's rules for a valid list of messages. No I/O."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from waypost._errors import Unstorable, UsageError
from waypost._journal import tokens
from waypost._values import blobs

Message: TypeAlias = dict[str, Any]

NO_RESULT = "No result: this call did not finish, so it may or may not have taken effect."


@dataclass
class Shape:
    """The facts about a message that decide what may come before and after it."""

    side: str
    """`system`, `user`, `model`, `result` or `reasoning`. Reasoning is valid only if a model item follows it."""
    calls: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    resumes: bool = False
    """Whether it holds the result of a server-side tool call that began in the previous message."""
    is_split: bool = False
    """Whether it is sent as more than one message."""


class Format:
    name: str
    splits_turns = False
    """Whether one turn of the model is several items."""
    opens_with_system = True

    def __init__(self, *, is_first: bool = False) -> None:
        """`is_first` keeps the rules of stored format 1, for the runs that began under them."""
        self.is_first = is_first
        self.tokens_in = tokens.in_first_value if is_first else tokens.in_value

    def shape(self, message: Message) -> Shape:
        """Raises UsageError for a message that the provider would refuse."""
        raise NotImplementedError

    def no_result(self, call_id: str, turn: list[Message]) -> Message:
        """A placeholder result for a tool call that never got one."""
        raise NotImplementedError

    def shortened(self, message: Message, shorten: Callable[[Any], Any]) -> Message:
        """A result with `shorten` applied to its content."""
        raise NotImplementedError

    def arranged(self, results: list[Message]) -> list[Message]:
        """The tool results of one turn, in the form and order that the provider requires."""
        return results

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"That is not a valid {self.name} message: {problem}.")

    def _role(self, message: Message, *roles: str) -> str:
        if (role := message.get("role")) not in roles:
            raise self._refusal(f"its role is {role!r:.40}, and not one of {', '.join(roles)}")
        return str(role)

    def _content(self, message: Message, key: str = "content") -> list[Any]:
        """The content blocks of the message. Plain text has none."""
        content = message.get(key)
        if not isinstance(content, str | list):
            raise self._refusal(f"its {key} is text or a list, not {content!r:.40}")
        return [] if isinstance(content, str) else content

    def _ids(self, parts: Any, key: str) -> list[str]:
        if not isinstance(parts, list) or not all(
            isinstance(part, dict) and isinstance(part.get(key), str) for part in parts
        ):
            raise self._refusal(f"a tool call or result lacks its {key}")
        return [part[key] for part in parts]


class OpenAIChat(Format):
    name = "openai-chat"

    def shape(self, message: Message) -> Shape:
        role = self._role(message, "system", "developer", "user", "assistant", "tool")
        calls = self._ids(message.get("tool_calls") or [], "id") if role == "assistant" else []
        if not (calls or (role == "assistant" and (message.get("refusal") or message.get("audio")))):
            self._content(message)
        if role == "tool":
            return Shape("result", results=self._ids([message], "tool_call_id"), is_split=bool(self._media(message)))
        return Shape({"assistant": "model", "user": "user"}.get(role, "system"), calls)

    def no_result(self, call_id: str, turn: list[Message]) -> Message:
        return {"role": "tool", "tool_call_id": call_id, "content": NO_RESULT}

    def shortened(self, message: Message, shorten: Callable[[Any], Any]) -> Message:
        return message | {"content": shorten(message["content"])}

    def _media(self, result: Message) -> list[Any]:
        parts = [] if self.is_first else self._content(result)
        return [part for part in parts if isinstance(part, dict) and part.get("type") in ("image_url", "file")]

    def arranged(self, results: list[Message]) -> list[Message]:
        """A tool's message may hold only text, so images and files follow in a user's message."""
        texts, shown = [], []
        for result in results:
            if media := self._media(result):
                shown += [{"type": "text", "text": f"From the tool call {result['tool_call_id']}:"}, *media]
                rest = [part for part in result["content"] if part not in media]
                result = result | {"content": rest or "The attachments follow."}
            texts.append(result)
        return [*texts, {"role": "user", "content": shown}] if shown else texts


class OpenAIResponses(Format):
    name = "openai-responses"
    splits_turns = True

    _CALLS = ("function_call", "custom_tool_call")

    def shape(self, message: Message) -> Shape:
        kind = message.get("type", "message")
        if not isinstance(kind, str):
            raise self._refusal(f"its type is {kind!r:.40}")
        if kind == "message":
            role = self._role(message, "system", "developer", "user", "assistant")
            self._content(message)
            return Shape({"assistant": "model", "user": "user"}.get(role, "system"))
        if kind in self._CALLS:
            return Shape("model", self._ids([message], "call_id"))
        if kind.removesuffix("_output") in self._CALLS:
            self._content(message, "output")
            return Shape("result", results=self._ids([message], "call_id"))
        is_hosted = message.get("execution") == "server" or kind.startswith("clock_call")  # its result comes with it
        if "call_id" in message and not is_hosted:
            raise UsageError(f"A conversation pairs only function and custom tool calls, and not {kind!r:.40}.")
        return Shape("reasoning" if kind == "reasoning" else "model")

    def no_result(self, call_id: str, turn: list[Message]) -> Message:
        kind = next(item["type"] for item in turn if item.get("call_id") == call_id)
        return {"type": f"{kind}_output", "call_id": call_id, "output": NO_RESULT}

    def shortened(self, message: Message, shorten: Callable[[Any], Any]) -> Message:
        return message | {"output": shorten(message["output"])}


class Anthropic(Format):
    name = "anthropic"
    opens_with_system = False

    def shape(self, message: Message) -> Shape:
        role, blocks = self._role(message, "user", "assistant", "system"), self._content(message)
        if not message["content"] or not all(isinstance(block, dict) and "type" in block for block in blocks):
            raise self._refusal("its content is empty, or has a block with no type")
        calls = self._ids([block for block in blocks if block["type"] == "tool_use"], "id")
        results = self._ids([block for block in blocks if block["type"] == "tool_result"], "tool_use_id")
        if (calls and role != "assistant") or (results and role != "user"):
            raise self._refusal("only the assistant calls tools, and only the user gives their results")
        if role != "assistant":
            return Shape("result" if results else role, results=results)
        begun = [None, *(block.get("id") for block in blocks)]
        return Shape("model", calls, resumes=any(block.get("tool_use_id") not in begun for block in blocks))

    def no_result(self, call_id: str, turn: list[Message]) -> Message:
        block = {"type": "tool_result", "tool_use_id": call_id, "content": NO_RESULT, "is_error": True}
        return {"role": "user", "content": [block]}

    def shortened(self, message: Message, shorten: Callable[[Any], Any]) -> Message:
        blocks = [
            block | {"content": shorten(block["content"])}
            if block["type"] == "tool_result" and "content" in block
            else block
            for block in message["content"]
        ]
        return message | {"content": blocks}

    def arranged(self, results: list[Message]) -> list[Message]:
        blocks = [block for message in results for block in message["content"]]
        blocks.sort(key=lambda block: block["type"] != "tool_result")
        return [{"role": "user", "content": blocks}] if blocks else []


FORMATS = {each.name: each for each in (OpenAIChat(), OpenAIResponses(), Anthropic())}
_FIRST_FORMATS = {name: type(each)(is_first=True) for name, each in FORMATS.items()}


def named(name: object, *, is_first: bool = False) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise UsageError(f"The format of a conversation is one of {', '.join(FORMATS)}, not {name!r:.40}.")
    return (_FIRST_FORMATS if is_first else FORMATS)[name]


def text_of(message: Any) -> bytes:
    """The JSON of a message, which is a dict or an SDK's object."""

    def plain(part: Any) -> Any:
        if not hasattr(part, "model_dump"):
            raise TypeError(f"it holds a {type(part).__name__}")
        unsent = getattr(part, "__api_exclude__", None)  # serialise it as the SDKs do for a request
        return part.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=unsent)

    if not (isinstance(message, dict) or hasattr(message, "model_dump")):
        raise UsageError(f"A message is a dict or an SDK's object, not a {type(message).__name__}.")
    try:
        text = json.dumps(message, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"A message must be JSON, and this one is not: {error}.") from None
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # no SDK can send a lone surrogate
    if len(encoded := text.encode()) > blobs.MAX_BYTES:
        raise Unstorable(f"A message is at most {blobs.MAX_BYTES // 2**20} MiB.")
    return encoded
