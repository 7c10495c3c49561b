"""Waypost keeps the state that an AI agent cannot keep itself."""

from waypost._app import App
from waypost._client import Client, Explanation
from waypost._errors import (
    Conflict,
    Denied,
    Rejected,
    RunBlocked,
    RunCancelled,
    RunFailed,
    RunStopped,
    RunWaiting,
    Stale,
    StoreError,
    Undecodable,
    UnknownRun,
    Unstorable,
    UsageError,
    WaypostError,
)
from waypost._protocols import Effect, Step, Workflow
from waypost._runtime.chance import now, random, uuid
from waypost._runtime.context import bundle, idempotency_key, run_id
from waypost._runtime.delivery import Happened
from waypost._runtime.emitting import emit, emit_sync
from waypost._runtime.races import first, first_sync
from waypost._runtime.rehearsal import Finding
from waypost._runtime.sagas import saga
from waypost._runtime.waits import receive, receive_sync, sleep, sleep_sync
from waypost._steering.listing import RunSummary
from waypost._steering.rewinds import History, Rewind
from waypost._values.secrets import Secret

__all__ = [
    "App",
    "Client",
    "Conflict",
    "Denied",
    "Effect",
    "Explanation",
    "Finding",
    "Happened",
    "History",
    "Rejected",
    "Rewind",
    "RunBlocked",
    "RunCancelled",
    "RunFailed",
    "RunStopped",
    "RunSummary",
    "RunWaiting",
    "Secret",
    "Stale",
    "Step",
    "StoreError",
    "Undecodable",
    "UnknownRun",
    "Unstorable",
    "UsageError",
    "WaypostError",
    "Workflow",
    "bundle",
    "emit",
    "emit_sync",
    "first",
    "first_sync",
    "idempotency_key",
    "now",
    "random",
    "receive",
    "receive_sync",
    "run_id",
    "saga",
    "sleep",
    "sleep_sync",
    "uuid",
]
