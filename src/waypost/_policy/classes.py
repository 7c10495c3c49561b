"""Sorts errors into the classes that choose a retry strategy. Errors of libraries are matched by name, not imported.

A class says whether another try may succeed. It never says whether the request arrived, so effects must not use it.
"""

import contextlib
import errno
import math
import re
from collections.abc import Iterator
from datetime import UTC
from enum import StrEnum
from typing import Any


class ErrorClass(StrEnum):
    TRANSIENT = "transient"
    RATE_LIMITED = "rate_limited"
    INVALID_OUTPUT = "invalid_output"
    CONTEXT_OVERFLOW = "context_overflow"
    PERMANENT = "permanent"


_HTTPX = "TimeoutException NetworkError RemoteProtocolError ProxyError"
_NAMES = {
    ErrorClass.TRANSIENT: {
        "builtins": "ConnectionError TimeoutError",
        "http": "IncompleteRead BadStatusLine",
        "ssl": "SSLEOFError",
        "httpx": _HTTPX,
        "httpx2": _HTTPX,
        "urllib3": "TimeoutError ProtocolError ProxyError ResponseError",
        "requests": "ConnectionError Timeout ChunkedEncodingError RetryError",
        "aiohttp": "ClientConnectionError ClientPayloadError",
        "botocore": "ConnectionError HTTPClientError IncompleteReadError",
        "stripe": "APIConnectionError",
        "google": "APIConnectionError",
        "openai": "APIConnectionError WebSocketConnectionClosedError",
        "anthropic": "APIConnectionError RetryableError",
        "mcp": "RequestTimeoutError ConnectionClosedError SessionNotFoundError",
    },
    ErrorClass.RATE_LIMITED: {"stripe": "RateLimitError"},  # which can have status 400
    ErrorClass.INVALID_OUTPUT: {
        "json": "JSONDecodeError",
        "requests": "JSONDecodeError",
        "pydantic_core": "ValidationError",
        "openai": "APIResponseValidationError LengthFinishReasonError",
        "anthropic": "APIResponseValidationError",
        "google": "APIResponseValidationError UnknownApiResponseError",
        "waypost": "InvalidOutput",
    },
    ErrorClass.CONTEXT_OVERFLOW: {"litellm": "ContextWindowExceededError"},
    ErrorClass.PERMANENT: {
        "aiohttp": "ServerFingerprintMismatch",
        "litellm": "BudgetExceededError",
        "stripe": "QuotaExceededError",
    },
}
_BY_NAME = {
    (package, name): error_class
    for error_class, table in _NAMES.items()
    for package, names in table.items()
    for name in names.split()
}
_TRANSIENT_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAGAIN}
_TRY_DNS_AGAIN = -3
# A group has the first of these that any member has, so one bug among timeouts stops the retries.
_GRAVEST_FIRST = (
    ErrorClass.PERMANENT,
    ErrorClass.CONTEXT_OVERFLOW,
    ErrorClass.RATE_LIMITED,
    ErrorClass.TRANSIENT,
    ErrorClass.INVALID_OUTPUT,
)

# Servers report a full window as an ordinary bad request, so only the text tells. All texts here are in lower case.
_OVERFLOW_WORDS = (
    "context_length_exceeded",  # OpenAI
    "exceeds the context window",
    "input tokens exceed the configured limit",
    "prompt is too long",  # Anthropic
    "exceed context limit",
    "maximum context length",  # DeepSeek, Mistral, OpenRouter, vLLM
    "prompt_too_long",  # Mistral
    "maximum model length",  # vLLM
    "context length is only",
    "longer than the model's context length",
    "exceeded max context length",  # Ollama
    "exceeds the context length",
    "exceed_context_size_error",  # llama.cpp
    "exceeds the available context size",
    "exceeds the maximum number of tokens allowed",  # Gemini
    "input is too long",  # Bedrock
    "too many input tokens",
    "reduce the length of the messages",  # Groq
    "maximum prompt length",  # xAI
    "exceeded model token limit",  # Moonshot
    "`inputs` tokens + `max_new_tokens` must be",  # TGI
    "`inputs` must have less than",
    "while limit is",  # Cerebras
    "model's maximum context limit",  # others that LiteLLM knows
    "maximum input length is",
    "input tokens, limit is",
    "prompt has too many tokens",
)
# One request is over the limit of tokens per minute. Waiting cannot help, but a shorter history can.
_OVER_ANY_MINUTE = "request too large for "
# These come with status 429, as a passing rate limit does.
_SPENT_WORDS = (
    "insufficient_quota",  # OpenAI
    "billing_hard_limit_reached",
    "credit_balance_exhausted",
    "spend_limit_exceeded",
    "usage_limit_exceeded",
    "usage_limit_reached",
    "spend_limit_reached",  # Anthropic
    "free-models-per-day",  # OpenRouter
    "too many tokens per day",  # Bedrock
    "exceeded_current_quota_error",  # Moonshot
    "insufficient balance",
    "budget has been exceeded",  # LiteLLM's proxy
)
_DAILY_QUOTA = r"quotaid\W{1,12}\w{0,100}perday"  # Gemini words all its limits alike, but names the one that was hit
_RETRY_DELAY = r"retrydelay\W{1,12}([\d.]{1,20})s"
# An error in mid-stream comes after status 200. These give the status that it would have had.
_STREAM_STATUSES = {
    **dict.fromkeys(_SPENT_WORDS, 429),
    **dict.fromkeys(_OVERFLOW_WORDS, 400),
    **dict.fromkeys(("rate_limit", "too_many_requests"), 429),
    **dict.fromkeys(("overloaded", "unavailable_error", "service_unavailable"), 503),
    **dict.fromkeys(("server_error", "'api_error'", "timeout_error"), 500),
}
# AWS throttles with status 400 or 503 as often as with 429, and gives no status in mid-stream.
_AWS_STATUSES = {
    code.lower(): status
    for status, codes in {
        429: "Throttling ThrottlingException ThrottledException RequestThrottled RequestThrottledException SlowDown "
        "TooManyRequestsException ProvisionedThroughputExceededException RequestLimitExceeded BandwidthLimitExceeded "
        "LimitExceededException EC2ThrottledException",
        503: "RequestTimeout RequestTimeoutException PriorRequestNotComplete TransactionInProgressException "
        "InternalServerException ServiceUnavailableException ModelStreamErrorException ModelTimeoutException",
        400: "ValidationException ServiceQuotaExceededException",
    }.items()
    for code in codes.split()
}
_LOCKS_WITH_409 = {"openai", "anthropic", "stripe"}
# A lost connection, a conflict, a deadlock, too many clients, a lock or statement timeout, a restart, an idle session.
_PASSING_SQLSTATES = ("08", "40001", "40P01", "53300", "55P03", "57014", "57P01", "57P02", "57P03", "57P05", "25P03")
# libpq gives no SQLSTATE for a failure to connect, or for a connection that broke.
_LOST_CONNECTION = r"connection|consuming input failed|failed to resolve host"
_REFUSED_LOGIN = (
    r"authentication failed|no password supplied|does not exist|pg_hba\.conf|not permitted|permission denied"
    r"|certificate|ssl was required|invalid \S+ value"
)
_BAD_CERTIFICATE = "certificate verify failed"  # OpenSSL's words, which are all that some clients keep of its error
_MCP_HTTP_ERROR = "Server returned an error response"  # all that the client keeps of a status such as 502
_MOST_CAUSES = 5
_TEXT_CHARACTERS = 10_000
_LONGEST_RETRY_AFTER_SECONDS = 86_400


def classify(error: BaseException) -> ErrorClass:
    """The class of an error. An unknown error is permanent, so that a bug is never silently retried."""
    found: set[ErrorClass] = set()
    waiting, opened = [error], set[int]()
    while waiting:
        if id(member := waiting.pop()) in opened:
            continue
        for cause in _causes(member):
            if error_class := _class_of(cause):
                found.add(error_class)
                break
            if members := _members_once(cause, opened):
                waiting += members
                break
        else:
            return ErrorClass.PERMANENT
    return min(found, key=_GRAVEST_FIRST.index, default=ErrorClass.PERMANENT)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and then the chain of errors that it wraps."""
    for _ in range(_MOST_CAUSES):
        yield error
        inner = _attribute(error, "reason")  # of urllib's URLError
        if (found := inner if isinstance(inner, BaseException) else error.__cause__) is None:
            return
        error = found


def _members_once(error: BaseException, opened: set[int]) -> list[BaseException]:
    """The members of a group that is not in `opened`, which gains it. A member can have its own group as its cause."""
    if not isinstance(error, BaseExceptionGroup) or id(error) in opened:
        return []
    opened.add(id(error))
    return list({id(member): member for member in error.exceptions}.values())


def _class_of(error: BaseException) -> ErrorClass | None:
    names = _names(error)
    packages = {package for package, _ in names}
    if "litellm" in packages and _hides_bad_certificate(error):
        return ErrorClass.PERMANENT
    if found := next(filter(None, map(_BY_NAME.get, names)), None):
        return _of_connection(error, packages) if found is ErrorClass.TRANSIENT else found
    if isinstance(error, OSError) and error.errno in (*_TRANSIENT_ERRNOS, _TRY_DNS_AGAIN):
        return ErrorClass.TRANSIENT
    if "psycopg" in packages:
        return _of_postgres(error, is_operational=("psycopg", "OperationalError") in names)
    if "mcp" in packages and _attribute(error, "message") == _MCP_HTTP_ERROR:
        return ErrorClass.TRANSIENT
    status = _status(error, packages)
    return None if status is None else _of_response(error, status, packages)


def _names(error: BaseException) -> list[tuple[str, str]]:
    return [(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__]


def _hides_bad_certificate(error: BaseException | None) -> bool:
    """LiteLLM reports one as status 500, and keeps the client's error only as the context of its own."""
    for _ in range(2 * _MOST_CAUSES):
        if error is None:
            break
        if isinstance(error, OSError) and _BAD_CERTIFICATE in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _of_connection(error: BaseException, packages: set[str]) -> ErrorClass:
    # LiteLLM reports whatever it does not recognise as a connection error.
    if "litellm" in packages and any(words in _text(error) for words in _OVERFLOW_WORDS):
        return ErrorClass.CONTEXT_OVERFLOW
    with contextlib.suppress(Exception):  # from a `__str__`
        if any(_BAD_CERTIFICATE in str(cause) for cause in _causes(error)):
            return ErrorClass.PERMANENT
    return ErrorClass.TRANSIENT


def _of_postgres(error: BaseException, *, is_operational: bool) -> ErrorClass:
    if state := _attribute(error, "sqlstate"):
        passes = str(state).startswith(_PASSING_SQLSTATES)
    else:
        said = str(error).lower()
        passes = bool(is_operational and re.search(_LOST_CONNECTION, said) and not re.search(_REFUSED_LOGIN, said))
    return ErrorClass.TRANSIENT if passes else ErrorClass.PERMANENT


def _status(error: BaseException, packages: set[str]) -> int | None:
    """The HTTP status of an error, or the one that it stands for."""
    paths = ["status_code", "http_status", "response.status_code", "status"]
    if "botocore" in packages:
        code = str(_attribute(error, "response.Error.Code")).lower()
        if code in _AWS_STATUSES:
            return _AWS_STATUSES[code]
        paths = ["response.ResponseMetadata.HTTPStatusCode"]
    elif packages & {"google", "openai"}:  # gateways put the status in the body of an error in mid-stream
        paths += ["code", "body.code"]
    for path in paths:
        if isinstance(status := _attribute(error, path), int | str) and re.fullmatch("[45][0-9][0-9]", str(status)):
            return int(status)
    if packages & {"openai", "anthropic"}:
        said = _text(error)
        return next((status for words, status in _STREAM_STATUSES.items() if words in said), None)
    return None


def _of_response(error: BaseException, status: int, packages: set[str]) -> ErrorClass:
    said, advice = _text(error), _header(error, "x-should-retry")
    if status in (413, 429) and _OVER_ANY_MINUTE in said:
        return ErrorClass.CONTEXT_OVERFLOW
    if status == 429:
        is_spent = advice == "false" or any(words in said for words in _SPENT_WORDS) or re.search(_DAILY_QUOTA, said)
        return ErrorClass.PERMANENT if is_spent else ErrorClass.RATE_LIMITED
    if any(words in said for words in _OVERFLOW_WORDS):
        return ErrorClass.CONTEXT_OVERFLOW
    if (advice := advice or _header(error, "stripe-should-retry")) in ("true", "false"):
        passes = advice == "true"
    else:
        passes = status == 408 or (status >= 500 and status != 501) or (status == 409 and packages & _LOCKS_WITH_409)
    return ErrorClass.TRANSIENT if passes else ErrorClass.PERMANENT


def _text(error: BaseException) -> str:
    """What the server said, in lower case, from wherever the error's library keeps it."""
    paths = ("body", "http_body", "details", "message", "response.Error", "response.text")
    parts = [_attribute(error, path) for path in paths]
    return " ".join(str(part)[:_TEXT_CHARACTERS] for part in parts if isinstance(part, str | dict | list)).lower()


def _header(error: BaseException, name: str) -> Any:
    for path in ("litellm_response_headers", "response.headers", "headers", "response.ResponseMetadata.HTTPHeaders"):
        with contextlib.suppress(Exception):
            for key, value in _attribute(error, path).items():
                if key.lower() == name:
                    return value
    return None


def _attribute(value: Any, path: str) -> Any:
    """Follows a dotted path through attributes and the keys of dicts. Returns None if it leads nowhere."""
    try:
        for name in path.split("."):
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    except Exception:  # httpx raises its own errors from properties
        return None
    return value


def retry_after_seconds(error: BaseException, now: float) -> float | None:
    """How long the server asked us to wait. For a group, it is the longest wait that any member asks for."""
    waits, waiting, opened = [], [error], set[int]()
    while waiting:
        for cause in _causes(waiting.pop()):
            if (seconds := _asked_seconds(cause, now)) is not None:
                waits.append(min(max(seconds, 0), _LONGEST_RETRY_AFTER_SECONDS))
                break
            waiting += _members_once(cause, opened)
    return max(waits, default=None)


def _asked_seconds(error: BaseException, now: float) -> float | None:
    in_body = re.search(_RETRY_DELAY, _text(error))  # Gemini sends no header
    asked = [
        (_attribute(error, "retry_after"), 1),
        (_header(error, "retry-after-ms"), 1000),
        (_header(error, "retry-after"), 1),
        (_header(error, "x-amz-retry-after"), 1000),
        (in_body and in_body[1], 1),
    ]
    found = (_seconds(value, per_second, now) for value, per_second in asked if value is not None)
    return next((seconds for seconds in found if seconds is not None), None)


def _seconds(value: Any, per_second: int, now: float) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) / per_second if math.isfinite(float(value)) else None
    from email.utils import parsedate_to_datetime  # slow to import

    with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError):
        moment = parsedate_to_datetime(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now
    return None
