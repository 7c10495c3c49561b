"""The commands that drive runs."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, TextIO

import typer

from waypost import _loading
from waypost._app.services import Worker
from waypost._cli import terminal
from waypost._cli.terminal import File, Input, StoreOption, Target, say
from waypost._errors import RunBlocked, RunStopped, RunWaiting
from waypost._journal.records import check_id
from waypost._store.queries import reports
from waypost._values import blobs, display

_EXIT_CODES: dict[type, int] = {RunWaiting: terminal.WAITING, RunBlocked: terminal.BLOCKED}

Concurrency = Annotated[int, typer.Option(metavar="N", min=1, help="The most runs at one time.")]
Queues = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Serve only this queue. Repeatable.")]
Grace = Annotated[float, typer.Option(metavar="SECONDS", help="How long steps may go on after SIGTERM.")]


def run(
    target: Target,
    run_id: Annotated[str, typer.Option("--id", metavar="RUN", help="The run's id, which you choose.")],
    given: Input = None,
    store: StoreOption = None,
    _: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Start a run, resume it, or print its recorded result.

    The result goes to stdout as JSON, and all else to stderr. Exits 0 if the run completed, 1 if it failed or was
    cancelled, 2 on bad usage or input, 3 if it is waiting and 4 if it is blocked.
    """
    check_id(run_id)
    parsed = {} if given is None else terminal.json_from(given, "--input")
    stdout = terminal.reserve_stdout()
    show_log()
    loaded = _loading.target(target, store)
    if given is None and loaded.has_run(run_id):
        arguments = None
    else:
        arguments = loaded.arguments(parsed, f"Run {run_id} is new, and --input" if given is None else "--input")
    drive(loaded, run_id, arguments, parsed, stdout)


def drive(loaded: _loading.Target, run_id: str, arguments: dict[str, Any] | None, parsed: Any, stdout: TextIO) -> None:
    """Drives a run, and prints its result or exits with the code for its status."""
    signals = catch_signals()
    try:
        loaded.run(run_id, arguments, parsed)
    except RunStopped as stopped:
        say(str(stopped))
        raise typer.Exit(_EXIT_CODES.get(type(stopped), terminal.FAILED)) from None
    except (KeyboardInterrupt, asyncio.CancelledError):
        say(f"Run {run_id} was interrupted. The same command resumes it.")
        raise typer.Exit(128 + (signals[0] if signals else signal.SIGINT)) from None
    except SystemExit as leaving:  # the workflow's exit code could be mistaken for one of ours
        say(f"Run {run_id} was interrupted, as its code called sys.exit({leaving.code!r}). It can be resumed.")
        raise typer.Exit(terminal.FAILED) from None
    opened = loaded.home.engine().store
    outcome = opened.read(lambda tx: reports.require(tx, opened, run_id)).outcome
    with stdout:
        terminal.print_json(display.plain(blobs.unpack(outcome or b"")), stdout)


def worker(
    file: File,
    drain: Annotated[bool, typer.Option("--drain", help="Exit once no run is ready.")] = False,
    concurrency: Concurrency = 100,
    queue: Queues = None,
    grace: Grace = 25,
    store: StoreOption = None,
) -> None:
    """Drive the runs of the apps in FILE until stopped.

    It takes runs that are queued or due, and runs whose process has died.
    """
    show_log()
    working = Worker(*_loading.apps(file, store), queues=queue or None, concurrency=concurrency, grace=grace)

    async def work() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(working.run(drain=drain))
        responses: list[Callable[[], object]] = [working.stop, task.cancel]

        def on_signal(*_: object) -> None:
            """The first signal starts the grace period, the second waits only for effects, the third exits."""
            if not responses:
                os._exit(terminal.INTERRUPTED)
            loop.call_soon_threadsafe(responses.pop(0))

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        await task

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(work())


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Escapes control characters and indents continuation lines, so user text cannot forge a log record."""
        return "\n  ".join(map(display.printable, super().format(record).split("\n")))


def show_log() -> None:
    log, handler = logging.getLogger("waypost"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def catch_signals() -> list[int]:
    """Makes SIGTERM stop the run as cleanly as Ctrl-C. Each SIGTERM is appended to the returned list."""
    received: list[int] = []

    def on_sigterm(number: int, _: object) -> None:
        received.append(number)
        signal.raise_signal(signal.SIGINT)

    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as a shell leaves it for a job in the background
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_sigterm)
    return received
