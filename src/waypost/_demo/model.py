"""The demo's model: a script, or any endpoint that speaks OpenAI's chat API."""

import json
import os
import re
import secrets
import urllib.request
from typing import Any

MODEL_VARIABLE = "WAYPOST_DEMO_MODEL"

_PROMPT = 'You handle refunds. Given an order, answer with JSON alone, such as {"cents": 1200}: the amount to refund.'


def plan(order: dict[str, Any]) -> dict[str, Any]:
    """How much to refund. The reference is new each time, as one that a model makes up would be."""
    model = os.environ.get(MODEL_VARIABLE)
    cents = _ask(model, order) if model else order["cents"]
    return {"cents": cents, "reference": f"RF-{secrets.token_hex(3)}"}


def _ask(model: str, order: dict[str, Any]) -> int:
    url = f"{os.environ.get('OPENAI_BASE_URL', 'https://api.openai.com/v1').rstrip('/')}/chat/completions"
    messages = [{"role": "system", "content": _PROMPT}, {"role": "user", "content": json.dumps(order)}]
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps({"model": model, "messages": messages}).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as reply:
            answer = str(json.load(reply)["choices"][0]["message"]["content"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RuntimeError(f"the model {model} gave no answer ({error}); check $OPENAI_BASE_URL and the key") from None
    found = re.search(r'"cents"\s*:\s*"?(\d{1,9})', answer)
    if not found or not 0 < int(found[1]) <= order["cents"]:
        raise RuntimeError(f"the model {model} named no refund within the order's price: {answer[:200]!r}")
    return int(found[1])
