"""An app's traces and metrics, through OpenTelemetry's API."""

import contextlib
import copy
import functools
import json
import re
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from hashlib import blake2b
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, metrics, trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from waypost._app import gauges
from waypost._app.gauges import Gauge, Measure
from waypost._errors import WaypostError
from waypost._journal.states import Reason, Status
from waypost._runtime.declarations.base import DeclaringApp
from waypost._runtime.declarations.observers import Observed, Progress, RunInfo, Shield
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Outcome
from waypost._store.store import Store
from waypost._values.codec import Fingerprint
from waypost._values.credentials import ABSENT

_OPERATION = "gen_ai.operation.name"
_BUCKETS_SECONDS = [0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 25, 100]
_MODEL_ATTRIBUTES = {
    "provider": "gen_ai.provider.name",
    "model": "gen_ai.request.model",
    "response_model": "gen_ai.response.model",
    "response_id": "gen_ai.response.id",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    **dict.fromkeys(["bedrock", "bedrock-mantle"], "aws.bedrock"),
    **dict.fromkeys(["google", "gemini"], "gcp.gemini"),
    **dict.fromkeys(["google-cloud", "vertex_ai"], "gcp.vertex_ai"),
    "mistral": "mistral_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
"""The conventions' names for the providers that libraries call something else."""
_MODEL_STEP = re.compile(r".+\.model|.+\.summary\.(openai-.+|anthropic)|openai_agents\.stream")
"""The names of the steps in which a tool loop or an integration asks a model."""


def is_set_up() -> bool:
    """Whether the program has configured an OpenTelemetry provider."""
    providers = trace.get_tracer_provider(), metrics.get_meter_provider()
    return any(not type(each).__name__.lstrip("_").startswith(("Proxy", "NoOp")) for each in providers)


def _model_attributes(reported: dict[str, Any]) -> dict[str, Any]:
    """What a step has told `report_model`, in the terms of the GenAI conventions. They require a provider."""
    provider = reported.get("provider", "unknown")
    reported = reported | {"provider": _PROVIDERS.get(provider, provider)}
    attributes = {name: reported[key] for key, name in _MODEL_ATTRIBUTES.items() if key in reported}
    if "finish_reason" in reported:
        attributes["gen_ai.response.finish_reasons"] = [reported["finish_reason"]]
    with contextlib.suppress(ValueError):
        if (url := urlsplit(reported.get("url", ""))).hostname:
            port = url.port or (80 if url.scheme in ("http", "ws") else 443)
            attributes |= {"server.address": url.hostname, "server.port": port}
    return attributes


class _Instruments:
    """The metrics of one provider. Apps share them, because a provider keeps only the first callback of a gauge."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter("waypost")
        self.watchers: weakref.WeakSet[Telemetry] = weakref.WeakSet()
        self.runs = meter.create_counter("waypost.runs", "{run}", "Times that a run came to a status.")
        self.retries = meter.create_counter(
            "waypost.retries", "{try}", "Failures of steps that were to be tried again."
        )
        self.duration = meter.create_histogram(
            "waypost.call.duration",
            "s",
            "How long a call's code ran.",
            explicit_bucket_boundaries_advisory=_BUCKETS_SECONDS,
        )
        for gauge in gauges.GAUGES:
            meter.create_observable_gauge(gauge.name, [functools.partial(self._observe, gauge)], gauge.unit, gauge.says)

    def _observe(self, gauge: Gauge, _: object) -> Iterator[metrics.Observation]:
        for watcher in list(self.watchers):
            for value, labels in watcher.read(gauge):
                named = {f"waypost.{name}": text for name, text in labels.items()}
                yield metrics.Observation(value, {"waypost.app": watcher.app, **named})


_instruments: "weakref.WeakKeyDictionary[metrics.MeterProvider, _Instruments]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@contextlib.contextmanager
def _current(span: trace.Span) -> Iterator[None]:
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    except GeneratorExit:  # a coroutine that is dropped with its loop is closed from some other context
        raise
    except BaseException:
        context.detach(token)
        raise
    else:
        context.detach(token)


class Telemetry:
    def __init__(
        self,
        home: DeclaringApp,
        open_store: Callable[[], Store | None],
        tracers: trace.TracerProvider | None = None,
        meters: metrics.MeterProvider | None = None,
        *,
        payloads: bool = False,
    ) -> None:
        self.app = home.name
        self.payloads = payloads
        self.shield = Shield()
        self._open_store = open_store
        self._tracers = tracers
        meters = meters or metrics.get_meter_provider()
        with _lock:
            self.instruments = _instruments[meters] = _instruments.get(meters) or _Instruments(meters)
            self.instruments.watchers.add(self)

    @property
    def tracer(self) -> trace.Tracer:
        return trace.get_tracer("waypost", tracer_provider=self._tracers)

    def read(self, gauge: Gauge) -> list[Measure]:
        with contextlib.suppress(WaypostError):  # a store's failure is reported by the runs that use it
            if store := self._open_store():
                return store.read(lambda tx: list(gauge.read(tx, self.app)))
        return []

    def _root(self, run: RunInfo, attributes: dict[str, Any]) -> context.Context:
        """The parent of a run's spans. Its ids are derived from the run, so all processes add to the same trace."""
        name = f"run {run.workflow}"
        digest = blake2b(json.dumps([self.app, run.id, f"{run.created_at:.3f}"]).encode(), digest_size=24).digest()
        trace_id, span_id, tracer = int.from_bytes(digest[:16]), int.from_bytes(digest[16:]), self.tracer
        sampler = getattr(tracer, "sampler", None)
        is_sampled = not sampler or sampler.should_sample(context.Context(), trace_id, name).decision.is_sampled()
        if run.is_first and hasattr(tracer, "id_generator"):  # end the root span now, or a crash would lose it
            marker: Any = copy.copy(tracer)
            marker.id_generator = SimpleNamespace(
                generate_trace_id=lambda: trace_id, generate_span_id=lambda: span_id, is_trace_id_random=bool
            )
            marker.start_span(name, context.Context(), attributes=attributes).end()
        flags = TraceFlags(TraceFlags.SAMPLED if is_sampled else TraceFlags.DEFAULT)
        return trace.set_span_in_context(NonRecordingSpan(SpanContext(trace_id, span_id, True, flags)))

    @contextlib.contextmanager
    def execution(self, run: RunInfo, ending: Callable[[], tuple[Status, Reason | None]]) -> Iterator[None]:
        workflow, caller = run.workflow, trace.get_current_span().get_span_context()
        attributes = {"waypost.app": self.app, "waypost.run.id": run.id, "gen_ai.workflow.name": workflow}
        span: trace.Span = trace.INVALID_SPAN
        with self.shield():
            span = self.tracer.start_span(
                f"invoke_workflow {workflow}",
                self._root(run, attributes),
                attributes=attributes | {_OPERATION: "invoke_workflow", "waypost.run.epoch": run.epoch},
                links=[trace.Link(caller)] if caller.is_valid else [],
            )
        try:
            with _current(span):
                yield
        finally:
            with self.shield():
                self._ended(span, workflow, *ending())

    def _ended(self, span: trace.Span, workflow: str, status: Status, reason: Reason | None) -> None:
        labels = {"waypost.status": status.value} | ({"waypost.reason": reason.value} if reason else {})
        span.set_attributes(labels)
        if status in (Status.FAILED, Status.BLOCKED):
            span.set_attribute("error.type", (reason or status).value)
            span.set_status(StatusCode.ERROR)
        span.end()
        if status not in (Status.RUNNING, Status.QUEUED):
            self.instruments.runs.add(1, labels | {"waypost.app": self.app, "waypost.workflow": workflow})

    def call(
        self, run_id: str, role: str, of: Observed, arguments: Arguments, tries: Progress | None = None
    ) -> "_Call":
        return _Call(self, run_id, role, of, arguments, tries)

    def retried(self, name: str, error_class: str) -> None:
        labels = {"waypost.app": self.app, "waypost.name": name, "waypost.error.class": error_class}
        with self.shield():
            self.instruments.retries.add(1, labels)


class _Call:
    def __init__(
        self,
        telemetry: Telemetry,
        run_id: str,
        role: str,
        of: Observed,
        arguments: Arguments,
        tries: Progress | None,
    ) -> None:
        self._telemetry, self._of, self._tries, self._began = telemetry, of, tries, time.monotonic()
        self._name = (tries and tries.label) or of.name
        self._labels = {"waypost.app": telemetry.app, "waypost.kind": role, "waypost.name": self._name}
        self._span: trace.Span = trace.INVALID_SPAN
        self._is_over = False
        self._asks_model = role == "step" and bool(_MODEL_STEP.fullmatch(self._name))
        with telemetry.shield():
            attributes = self._labels | {"waypost.run.id": run_id}
            kind = SpanKind.CLIENT if self._asks_model else SpanKind.INTERNAL  # a kind cannot be changed later
            self._span = telemetry.tracer.start_span(role, kind=kind, attributes=attributes)
            if tries:
                self._span.set_attribute("waypost.try", len(tries.failures) + 1)
            if role in ("step", "child"):  # show only the arguments that the journal stores
                self._show("arguments", lambda: of.fingerprint(arguments, ""))
            else:
                recorded = {k: v for k, v in arguments.items() if k not in of.unrecorded and v is not ABSENT}
                self._show("arguments", lambda: of.codec.fingerprint(recorded))

    def _show(self, what: str, fingerprint: Callable[[], Fingerprint]) -> None:
        """Adds arguments or a result to the span, shortened and masked as in `waypost explain`."""
        if self._telemetry.payloads and self._span.is_recording():
            with contextlib.suppress(Exception):
                shown = {name: text for name, (_, text) in fingerprint().arguments.items()}
                self._span.set_attribute(f"gen_ai.tool.call.{what}", shown.get("") or json.dumps(shown))

    async def around(self, work: Awaitable[Outcome], *, is_last: bool = True) -> Outcome:
        try:
            with _current(self._span):
                outcome = await work
        except BaseException as interruption:
            self.end(Outcome(error=interruption))
            raise
        if is_last:
            self.end(outcome)
        return outcome

    def end(self, outcome: Outcome) -> None:
        if not self._is_over:
            self._is_over = True
            with self._telemetry.shield():
                self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        span, name, role = self._span, self._name, self._labels["waypost.kind"]
        tokens, model = (self._tries.tokens, self._tries.model) if self._tries else (0, {})
        if role in ("guard", "lookup"):
            span.update_name(f"{role} {name}")
        elif role == "child":
            span.update_name(f"invoke_workflow {name}")
            span.set_attributes({_OPERATION: "invoke_workflow", "gen_ai.workflow.name": name})
        elif self._asks_model or (role == "step" and (tokens or model)):
            span.update_name(f"chat {model.get('model', name)}")
            span.set_attributes({_OPERATION: "chat", **_model_attributes(model)})
        else:
            span.update_name(f"execute_tool {name}")
            span.set_attributes({_OPERATION: "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.type": "function"})
        if tokens:
            span.set_attribute("waypost.tokens", tokens)
        if isinstance(outcome.error, Exception):  # record only the type, as the message may quote a payload
            self._labels["error.type"] = type(outcome.error).__qualname__
            span.set_attribute("error.type", self._labels["error.type"])
            span.set_status(StatusCode.ERROR)
        elif outcome.error is None:
            self._show("result", lambda: self._of.codec.fingerprint({"": outcome.value}))
        span.end()
        self._telemetry.instruments.duration.record(time.monotonic() - self._began, self._labels)
