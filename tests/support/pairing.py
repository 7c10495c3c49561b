"""What the providers demand of a list of messages, written apart from Waypost's own rules."""


def check_openai_chat(messages):
    owed = []
    for message in messages:
        if message["role"] == "tool":
            owed.remove(message["tool_call_id"])
        else:
            assert not owed, f"{owed} have no result"
            owed = [call["id"] for call in message.get("tool_calls") or []]
    assert not owed, f"{owed} have no result"


def check_openai_responses(items):
    owed = []
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
        kind = item.get("type", "message")
        if kind == "reasoning":
            assert following.get("role") != "user" and following.get("type") != "function_call_output"
        elif kind == "function_call":
            owed.append(item["call_id"])
        elif kind == "function_call_output":
            owed.remove(item["call_id"])
        elif item["role"] != "assistant":
            assert not owed, f"{owed} have no result"
    assert not owed, f"{owed} have no result"


def check_anthropic(messages):
    assert messages[0]["role"] == "user"
    owed = []
    for message in messages:
        blocks = [] if isinstance(message["content"], str) else message["content"]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        assert sorted(results) == sorted(owed)
        assert all(block["type"] == "tool_result" for block in blocks[: len(results)])
        owed = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert not owed, f"{owed} have no result"


CHECKS = {"openai-chat": check_openai_chat, "openai-responses": check_openai_responses, "anthropic": check_anthropic}


def translated(messages, format):
    """Messages of OpenAI's chat format in another."""
    for message in messages:
        role, text, calls = message["role"], message.get("content") or "", message.get("tool_calls") or []
        if format == "openai-chat":
            yield message
        elif format == "anthropic" and role == "tool":
            yield {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}],
            }
        elif format == "anthropic" and role != "system":
            uses = [
                {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}} for call in calls
            ]
            yield {"role": role, "content": [{"type": "text", "text": text or "-"}, *uses]}
        elif role == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
        elif format == "openai-responses":
            yield from [{"type": "reasoning", "summary": []}] * (role == "assistant")
            yield from [{"role": role, "content": text}] * bool(text or not calls)
            yield from ({"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls)
