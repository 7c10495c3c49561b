"""Waypost keeps the state that an AI agent cannot keep itself."""

from waypost._app import App
from waypost._client import Client, Explanation, RunSummary
from waypost._errors import (
    Conflict,
    Rejected,
    RunBlocked,
    RunCancelled,
    RunFailed,
    RunStopped,
    RunWaiting,
    StoreError,
    Undecodable,
    UnknownRun,
    Unstorable,
    UsageError,
    WaypostError,
)
from waypost._handles import Effect, Step, Workflow
from waypost._runtime.chance import now, random, uuid
from waypost._runtime.context import idempotency_key, run_id
from waypost._runtime.delivery import Happened

__all__ = [
    "App",
    "Client",
    "Conflict",
    "Effect",
    "Explanation",
    "Happened",
    "Rejected",
    "RunBlocked",
    "RunCancelled",
    "RunFailed",
    "RunStopped",
    "RunSummary",
    "RunWaiting",
    "Step",
    "StoreError",
    "Undecodable",
    "UnknownRun",
    "Unstorable",
    "UsageError",
    "WaypostError",
    "Workflow",
    "idempotency_key",
    "now",
    "random",
    "run_id",
    "uuid",
]
