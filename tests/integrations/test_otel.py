import contextlib
import logging
import sys

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, InMemoryMetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import waypost
from waypost.integrations.otel import instrument

from support import shop
from support.programs import program
from support.project import KILLED, ended, finish
from support.world import die_once, first_time, note, notes, together


@program
def global_tracer():
    class Book(SpanProcessor):
        def on_end(self, span):
            ids = span.context.trace_id, span.context.span_id, span.parent and span.parent.span_id
            note("spans", [span.name, *ids, dict(span.attributes)])

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(Book())


@program
def refund(app, PAYING=None):
    @app.step
    async def decide(order, token=None):
        waypost.spend(tokens=12)
        return "the plan"

    @app.effect(idempotent=True, unrecorded=["token"])
    async def pay(order, token=None):
        PAYING()
        return "the receipt"

    @pay.guard
    async def _(): ...

    @app.workflow
    async def main():
        await decide("order-7", waypost.Secret("hunter2-hunter2"))
        return await pay("order-7", "hunter3-hunter3")


def trace_a_request():
    trace.get_tracer("http").start_span("POST").end()


class Watched:
    def __init__(self, **options):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False, **options)
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))

    def watch(self, agent, **options):
        instrument(agent.app, tracer_provider=self.tracers, meter_provider=self.meters, **options)
        return agent

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def points(self, name, *by):
        metrics = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        found = [point for metric in metrics if metric.name == name for point in metric.data.data_points]
        return {
            " ".join(str(point.attributes.get(f"waypost.{key}")) for key in by): getattr(point, "count", None)
            or point.value
            for point in found
        }


@pytest.fixture
def watched():
    return Watched()


def test_a_run_is_one_trace_across_a_kill_and_no_replayed_call_is_in_it_twice(project):
    project.write(global_tracer, refund, PAYING=[trace_a_request, lambda: die_once()])
    project.run(exits=KILLED)
    project.run()
    project.run("another")
    spans = [span for span in notes("spans") if span[1] == notes("spans")[0][1]]
    assert [span[0] for span in spans] == [
        *("run main", "chat decide", "guard pay", "POST"),
        *("guard pay", "POST", "execute_tool pay", "invoke_workflow main"),
    ]
    root, *_, post, effect, execution = spans
    assert (root[3], execution[3], effect[3], post[3]) == (None, root[2], execution[2], effect[2])
    assert (execution[4]["waypost.status"], spans[1][4]["waypost.tokens"]) == ("completed", 12)
    assert len({span[1] for span in notes("spans")}) == 2
    assert not any(text in str(notes("spans")) for text in ("order-7", "the plan", "the receipt", "hunter"))


def test_a_program_without_opentelemetry_does_not_import_it(sync_project):
    @program
    def running(main):
        main.run("r")
        assert "opentelemetry" not in sys.modules

    sync_project.write(refund, running)
    ended(sync_project.spawn("agent.py", fresh=True))


def test_payloads_are_shown_when_asked_for_and_secrets_never(project, watched):
    agent = watched.watch(project.load(refund), payloads=True)
    finish(agent.main.run("r"))
    (effect,) = [span.attributes for span in watched.spans if span.name == "execute_tool pay"]
    assert "order-7" in effect["gen_ai.tool.call.arguments"]
    assert "the receipt" in effect["gen_ai.tool.call.result"]
    assert "hunter" not in str([dict(span.attributes) for span in watched.spans])


def test_a_sampler_keeps_or_drops_whole_runs(sync_project):
    watched = Watched(sampler=sampling.ParentBasedTraceIdRatio(0.5))
    agent = watched.watch(sync_project.load(refund))
    for number in range(40):
        agent.main.run(f"r{number}")
    kept = [span.attributes["waypost.run.id"] for span in watched.spans]
    assert 0 < len(set(kept)) < 40
    assert {kept.count(run) for run in kept} == {5}


def test_runs_doubts_retries_and_breakers_are_measured(either_store, project, watched):
    @program
    def failing(app):
        @app.step(retries=1, breaker=waypost.Breaker("bank", failures=2))
        async def ask():
            raise ConnectionError("card hunter2")

        @app.effect
        async def pay():
            raise OSError("no reply")

        @app.workflow
        async def main():
            try:
                await ask()
            except ConnectionError:
                await pay()

    agent = watched.watch(project.load(failing))
    for _ in range(2):
        with pytest.raises(waypost.RunBlocked):
            finish(agent.main.run("r"))
    assert watched.points("waypost.runs", "status", "reason") == {"blocked in_doubt": 2}
    assert watched.points("waypost.retries", "name", "error.class") == {"ask transient": 1}
    assert watched.points("waypost.call.duration", "kind") == {"step": 2, "effect": 1}
    assert watched.points("waypost.doubts") == {"": 1}
    assert watched.points("waypost.breaker.open", "breaker") == {"bank": 1}
    assert watched.points("waypost.runs.unfinished", "status") == {
        "queued": 0,
        "running": 0,
        "waiting": 0,
        "blocked": 1,
    }
    tries = [span for span in watched.spans if span.name == "execute_tool ask"]
    assert [(span.attributes["waypost.try"], span.attributes["error.type"]) for span in tries] == [
        (1, "ConnectionError"),
        (2, "ConnectionError"),
    ]
    assert (tries[0].attributes["gen_ai.tool.name"], tries[0].attributes["gen_ai.tool.type"]) == ("ask", "function")
    assert watched.spans[-1].attributes["error.type"] == "in_doubt"
    assert "hunter2" not in "".join(span.to_json() for span in watched.spans)


def test_streams_children_transactions_and_undos_have_spans(project, watched):
    @program
    def nesting(app):
        @app.step
        async def words():
            yield "a"
            yield "b"

        @app.transaction
        def book(connection): ...

        @book.undo
        def _(connection): ...

        @app.workflow
        async def child():
            return [word async for word in words()]

        @app.workflow
        async def main():
            await child()
            async with waypost.saga():
                book()
                raise KeyError

    agent = watched.watch(project.load(nesting))
    with pytest.raises(waypost.RunFailed):
        finish(agent.main.run("r"))
    spans = {span.name: span for span in watched.spans}
    assert [span.name for span in watched.spans][1:] == [
        *("execute_tool words", "invoke_workflow child", "execute_tool book", "execute_tool book.undo"),
        "invoke_workflow main",
    ]
    assert spans["execute_tool words"].parent.span_id == spans["invoke_workflow child"].context.span_id
    assert not spans["invoke_workflow main"].status.is_ok


def test_the_lag_of_views_is_measured(sync_project, watched):
    shop.create()
    agent = watched.watch(sync_project.load(shop.sources, shop.orders_view))
    with waypost.Maintainer(agent.app):
        agent.orders.read_sync("W1", max_lag=0, timeout=60)
    first = watched.points("waypost.view.lag", "view", "source")
    assert first.keys() == {"orders shop", "orders billing"}
    assert watched.points("waypost.view.lag", "view", "source")["orders shop"] > first["orders shop"]
    assert watched.points("waypost.reviews", "subject") == {"orders": 0}


def test_a_wrong_provider_is_refused():
    with pytest.raises(waypost.UsageError, match="needs a TracerProvider"):
        instrument(waypost.App("a"), tracer_provider=InMemorySpanExporter())


def test_the_filter_drops_replayed_lines_and_no_others(project):
    @program
    def logging_lines(app):
        say = logging.getLogger("filtered").error

        @app.step
        async def work(name):
            say(f"in {name}")

        async def branch(name):
            say(f"before {name}")
            await work(name)

        @app.workflow
        async def main():
            say("start")
            await together(lambda: branch("a"), lambda: branch("b"))
            await waypost.receive("first")
            say("between")
            await waypost.receive("second")
            say("end")

    lines, handler, log = [], logging.Handler(), logging.getLogger("filtered")
    handler.emit = lambda record: lines.append((record.run_id, record.getMessage()))
    handler.addFilter(waypost.ReplayFilter())
    project.write(logging_lines)
    log.addHandler(handler)
    try:
        for topic in ("first", "second", None):
            with contextlib.suppress(waypost.RunWaiting):
                project.call()
            with project.client() as client:
                topic and client.send("r", topic)
        log.error("outside")
    finally:
        log.removeHandler(handler)
    assert lines.pop() == (None, "outside")
    assert sorted(lines) == [
        ("r", each) for each in ("before a", "before b", "between", "end", "in a", "in b", "start")
    ]


def broken(*_, **__):
    raise OSError("the disk is full")


@pytest.mark.parametrize("part", ["on_start", "on_end", "should_sample", "consume_measurement"])
def test_telemetry_that_fails_changes_no_run(project, watched, caplog, part):
    @program
    def paying(app):
        @app.step(retries=waypost.Retry(1, first=0))
        async def words():
            if first_time("asked"):
                raise ConnectionError
            yield "a"

        @app.effect
        async def pay():
            note("bank")

        @pay.guard
        async def _(): ...

        @app.transaction
        def book(connection): ...

        @app.workflow
        async def main():
            await pay()
            book()
            return [word async for word in words()]

    watched.tracers.add_span_processor(processor := SpanProcessor())
    watched.tracers.sampler = sampler = sampling.ParentBasedTraceIdRatio(1)
    owners = {"should_sample": sampler, "consume_measurement": watched.meters._measurement_consumer}
    setattr(owners.get(part, processor), part, broken)
    agent = watched.watch(project.load(paying))
    assert (finish(agent.main.run("r")), len(notes("bank"))) == (["a"], 1)
    assert "the disk is full" in caplog.text  # from Waypost, or from an SDK that catches it first
    assert caplog.text.count("OpenTelemetry failed") <= 1


def test_a_provider_that_cannot_be_loaded_stops_no_run(sync_project):
    @program
    def importing():
        import opentelemetry.trace  # noqa: F401

    sync_project.write(importing, refund)
    sync_project.environment["OTEL_PYTHON_TRACER_PROVIDER"] = "mistyped"
    out, err = (process := sync_project.begin()).communicate(timeout=120)
    assert (process.returncode, b"the receipt" in out, err.count(b"OpenTelemetry failed")) == (0, True, 1)


def test_a_worker_adds_to_the_trace_and_exports_it_as_it_exits(project):
    @program
    def batching():
        class Book(SpanExporter):
            def export(self, spans):
                for span in spans:
                    note("spans", [span.name, span.context.span_id, span.parent and span.parent.span_id])

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(Book()))

    project.write(refund)
    finish(project.load().main.start("r"))
    project.write(batching, refund, PAYING=trace_a_request)
    project.waypost("worker", "agent.py", "--drain")
    names = {number: name for name, number, _ in notes("spans")}
    assert {name: names.get(parent) for name, _, parent in notes("spans")} == {
        "run main": None,
        "invoke_workflow main": "run main",
        **dict.fromkeys(["chat decide", "guard pay", "execute_tool pay"], "invoke_workflow main"),
        "POST": "execute_tool pay",
    }


def test_a_worker_with_nothing_to_do_reports_the_gauges(sync_project):
    @program
    def exporting_metrics():
        class Book(ConsoleMetricExporter):
            def export(self, data, **_):
                note("metrics", [metric.name for metric in data.resource_metrics[0].scope_metrics[0].metrics])

        metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(Book())]))

    sync_project.write(exporting_metrics, refund)
    sync_project.waypost("worker", "agent.py", "--drain")
    assert any("waypost.doubts" in names for names in notes("metrics"))


def test_an_argument_that_match_on_keeps_out_of_the_store_is_not_shown(project, watched):
    @program
    def matching(app):
        @app.step(match_on=lambda order: order)
        async def find(order, card): ...

        @app.workflow
        async def main():
            await find("order-7", "card-4242")

    finish(watched.watch(project.load(matching), payloads=True).main.run("r"))
    shown = str([dict(span.attributes) for span in watched.spans])
    assert ("order-7" in shown, "card-4242" in shown, "card-4242" in str(project.explain())) == (True, False, False)
