"""Waypost keeps the state that an AI agent cannot keep itself.

PYTEST_DONT_REWRITE (or pytest, which finds a plugin in this distribution, warns if Waypost was imported before it).
"""

import importlib as _importlib
import typing as _typing

from waypost._app.app import App
from waypost._app.types import Effect, Step, Workflow
from waypost._context.briefs import brief, brief_sync
from waypost._context.conversation import Conversation
from waypost._context.notes import notes
from waypost._errors import (
    BreakerOpen,
    Conflict,
    Denied,
    EntityFailed,
    Interrupted,
    InvalidOutput,
    Lagging,
    NotFound,
    OutOfTurns,
    Rejected,
    RunBlocked,
    RunCancelled,
    RunFailed,
    RunStopped,
    RunWaiting,
    SourceError,
    Stale,
    StoreError,
    TurnFailed,
    Undecodable,
    Unhealthy,
    UnknownRun,
    Unmet,
    Unstorable,
    UsageError,
    WaypostError,
    WrongState,
)
from waypost._policy.breakers import Breaker
from waypost._policy.budgets import Budget
from waypost._policy.classes import ErrorClass
from waypost._policy.retention import Retention
from waypost._policy.retries import Retry
from waypost._runtime.effects.delivery import Happened
from waypost._runtime.effects.sagas import Attempt, Standing, attempts, saga
from waypost._runtime.execution.context import ReplayFilter, bundle, idempotency_key, run_id
from waypost._runtime.flow.waits import receive, receive_sync, sleep, sleep_sync
from waypost._runtime.steps.builtin import now, random, uuid
from waypost._runtime.steps.tries import Try, current_try, spend
from waypost._values.secrets import Secret

# What not every program needs is loaded on first use.
if _typing.TYPE_CHECKING:
    from waypost._app.replays import Replayed
    from waypost._app.services import Maintainer, Worker
    from waypost._client import Client
    from waypost._memory.facts import Fact
    from waypost._memory.memory import Memory
    from waypost._operations.audit_log import AuditEntry
    from waypost._operations.diffs import Diff
    from waypost._operations.encryption import KeyStatus, Resealed
    from waypost._operations.events import Events
    from waypost._operations.explain import Explanation
    from waypost._operations.health import Symptom, Workforce
    from waypost._operations.pages import Page, RunSummary
    from waypost._operations.retention import Forgotten, Pruned
    from waypost._operations.rewinds import History, Rewind
    from waypost._operations.tokens import Token
    from waypost._runtime.flow.emits import emit, emit_sync
    from waypost._runtime.flow.loops import Done, loop, loop_sync
    from waypost._runtime.flow.races import first, first_sync
    from waypost._runtime.runs.dry_runs import Finding
    from waypost._views.admin.decisions import Review
    from waypost._views.admin.verify import Verification
    from waypost._views.model.answers import (
        Candidate,
        Contract,
        Disagreement,
        Evidence,
        Feed,
        Freshness,
        Identity,
        Member,
        Omission,
        Origin,
        Seen,
        Update,
    )
    from waypost._views.model.declarations import Join, Pick, Resolver, System, many, one, pick
    from waypost._views.read.view import View
else:
    _LAZY = {
        "Client": "waypost._client",
        "Explanation": "waypost._operations.explain",
        "AuditEntry": "waypost._operations.audit_log",
        "Events": "waypost._operations.events",
        "Page": "waypost._operations.pages",
        "Token": "waypost._operations.tokens",
        "Fact": "waypost._memory.facts",
        "Memory": "waypost._memory.memory",
        "Forgotten": "waypost._operations.retention",
        "emit": "waypost._runtime.flow.emits",
        "emit_sync": "waypost._runtime.flow.emits",
        "Done": "waypost._runtime.flow.loops",
        "loop": "waypost._runtime.flow.loops",
        "loop_sync": "waypost._runtime.flow.loops",
        "first": "waypost._runtime.flow.races",
        "first_sync": "waypost._runtime.flow.races",
        "Diff": "waypost._operations.diffs",
        "Replayed": "waypost._app.replays",
        "Finding": "waypost._runtime.runs.dry_runs",
        "Symptom": "waypost._operations.health",
        "RunSummary": "waypost._operations.pages",
        "Pruned": "waypost._operations.retention",
        "KeyStatus": "waypost._operations.encryption",
        "Resealed": "waypost._operations.encryption",
        "History": "waypost._operations.rewinds",
        "Rewind": "waypost._operations.rewinds",
        "Workforce": "waypost._operations.health",
        "Worker": "waypost._app.services",
        "Maintainer": "waypost._app.services",
        "one": "waypost._views.model.declarations",
        "many": "waypost._views.model.declarations",
        "Join": "waypost._views.model.declarations",
        "System": "waypost._views.model.declarations",
        "View": "waypost._views.read.view",
        "Seen": "waypost._views.model.answers",
        "Freshness": "waypost._views.model.answers",
        "Origin": "waypost._views.model.answers",
        "Feed": "waypost._views.model.answers",
        "Update": "waypost._views.model.answers",
        "Verification": "waypost._views.admin.verify",
        "Contract": "waypost._views.model.answers",
        "Pick": "waypost._views.model.declarations",
        "Resolver": "waypost._views.model.declarations",
        "pick": "waypost._views.model.declarations",
        "Review": "waypost._views.admin.decisions",
        "Candidate": "waypost._views.model.answers",
        "Disagreement": "waypost._views.model.answers",
        "Omission": "waypost._views.model.answers",
        "Member": "waypost._views.model.answers",
        "Evidence": "waypost._views.model.answers",
        "Identity": "waypost._views.model.answers",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'waypost' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_importlib.import_module(_LAZY[name]), name))

    def __dir__():
        return [*globals() | _LAZY]


__all__ = [
    "App",
    "Attempt",
    "AuditEntry",
    "Breaker",
    "BreakerOpen",
    "Budget",
    "Candidate",
    "Client",
    "Conflict",
    "Contract",
    "Conversation",
    "Denied",
    "Diff",
    "Disagreement",
    "Done",
    "Effect",
    "EntityFailed",
    "ErrorClass",
    "Events",
    "Evidence",
    "Explanation",
    "Fact",
    "Feed",
    "Finding",
    "Forgotten",
    "Freshness",
    "Happened",
    "History",
    "Identity",
    "Interrupted",
    "InvalidOutput",
    "Join",
    "KeyStatus",
    "Lagging",
    "Maintainer",
    "Member",
    "Memory",
    "NotFound",
    "Omission",
    "Origin",
    "OutOfTurns",
    "Page",
    "Pick",
    "Pruned",
    "Rejected",
    "ReplayFilter",
    "Replayed",
    "Resealed",
    "Resolver",
    "Retention",
    "Retry",
    "Review",
    "Rewind",
    "RunBlocked",
    "RunCancelled",
    "RunFailed",
    "RunStopped",
    "RunSummary",
    "RunWaiting",
    "Secret",
    "Seen",
    "SourceError",
    "Stale",
    "Standing",
    "Step",
    "StoreError",
    "Symptom",
    "System",
    "Token",
    "Try",
    "TurnFailed",
    "Undecodable",
    "Unhealthy",
    "UnknownRun",
    "Unmet",
    "Unstorable",
    "Update",
    "UsageError",
    "Verification",
    "View",
    "WaypostError",
    "Worker",
    "Workflow",
    "Workforce",
    "WrongState",
    "attempts",
    "brief",
    "brief_sync",
    "bundle",
    "current_try",
    "emit",
    "emit_sync",
    "first",
    "first_sync",
    "idempotency_key",
    "loop",
    "loop_sync",
    "many",
    "notes",
    "now",
    "one",
    "pick",
    "random",
    "receive",
    "receive_sync",
    "run_id",
    "saga",
    "sleep",
    "sleep_sync",
    "spend",
    "uuid",
]
