"""Errors as HTTP statuses."""

import json
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from waypost._errors import (
    EntityFailed,
    NotFound,
    StoreError,
    Undecodable,
    UnknownRun,
    Unmet,
    Unstorable,
    UsageError,
    WaypostError,
    WrongState,
)

MCP = "/mcp"

_STATUSES: dict[type[Exception], int] = {
    NotFound: 404,
    WrongState: 409,
    UsageError: 422,
    Unstorable: 422,
    Unmet: 412,
    EntityFailed: 409,
    Undecodable: 409,
    StoreError: 503,
    WaypostError: 409,
}
_ROUTING = {404: "There is nothing at this address.", 405: "This address does not take that method."}
_MOST_CHARACTERS = 2000


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Escapes all but ASCII, because user text may hold lone surrogates or terminal control characters."""
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class Refusal(Exception):
    def __init__(self, status: int, text: str, **fields: Any) -> None:
        self.status, self.text, self.fields = status, text[:_MOST_CHARACTERS], fields
        self.headers = {"www-authenticate": "Bearer"} if status == 401 else {}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, RequestValidationError):
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5]]
            return cls(422, f"The request does not fit: {'; '.join(problems)}.")
        if isinstance(error, HTTPException):
            refusal = cls(error.status_code, _ROUTING.get(error.status_code, error.detail))
            refusal.headers |= error.headers or {}
            return refusal
        if isinstance(error, UnknownRun):  # its message is for a terminal, and reveals the store's address
            return cls(404, "There is no such run.")
        if status := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None):
            return cls(status, str(error), **({"clause": error.clause} if isinstance(error, Unmet) else {}))
        return cls(500, "The server has failed; see its log.")

    def as_json(self) -> Json:
        return Json({"error": self.text, **self.fields}, self.status, self.headers)


def is_for_programs(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/api/") or path in ("/metrics", MCP)
