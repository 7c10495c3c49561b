"""The `waypost` command, a thin layer over App and Client."""

import errno
import gc
import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from waypost._cli.terminal import INTERRUPTED, REFUSED, say
from waypost._errors import UsageError, WaypostError
from waypost._operations.audit_log import Actor, acting

_TASKS = {
    "Try it": {
        "demo": "trials.demo",
        "crashtest": "trials.crashtest",
    },
    "Run workflows": {
        "run": "runs.run",
        "worker": "runs.worker",
        "serve": "server.serve",
    },
    "Inspect runs": {
        "list": "reports.list_runs",
        "explain": "reports.explain",
        "history": "reports.history",
        "brief": "reports.brief",
    },
    "Answer a run": {
        "approve": "decisions.approve",
        "deny": "decisions.deny",
        "resolve": "decisions.resolve",
        "accept": "decisions.accept",
        "send": "decisions.send",
    },
    "Control a run": {
        "pause": "decisions.pause",
        "resume": "decisions.resume",
        "retry": "decisions.retry",
        "cancel": "decisions.cancel",
        "rewind": "decisions.rewind",
    },
    "Deploy new code": {
        "check": "deploys.check",
        "upgrade": "deploys.upgrade",
    },
    "Try changes on past runs": {
        "fork": "forks.fork",
        "diff": "forks.diff",
        "replay": "forks.replay",
    },
    "Views, memory and MCP": {
        "views": "views.views.commands",
        "identity": "views.identity.commands",
        "review": "views.review.commands",
        "memory": "memory.commands",
        "conversations": "conversations.commands",
        "mcp": "mcp.commands",
    },
    "Look after the store": {
        "doctor": "reports.doctor",
        "workers": "store.workers",
        "prune": "store.prune",
        "backup": "store.backup",
        "export": "store.export",
        "import": "store.import_",
        "hold": "store.hold",
    },
    "Security": {
        "token": "access.commands",
        "audit": "access.audit",
        "keys": "keys.commands",
    },
}
"""The headings of `waypost --help`, and under each the `module.attribute` of its commands."""

COMMANDS = {name: place for commands in _TASKS.values() for name, place in commands.items()}
"""Only the command that was typed is imported, so that it starts sooner."""


class _Group(TyperGroup):
    """Lists the top-level commands by task, and wraps a long summary where Typer would cut it off."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: Mapping[str, Iterable[str]] = {"Commands": self.commands} if ctx.parent else _TASKS
        width = max(map(len, self.commands))
        for heading, names in sections.items():
            commands = {name: self.commands[name] for name in names if name in self.commands}
            rows = [(name.ljust(width), each.get_short_help_str(sys.maxsize)) for name, each in commands.items()]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"waypost {version('waypost')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Keeps the state that an AI agent cannot keep itself. To see it work, try `waypost demo`."""
    gc.freeze()  # the loaded modules live as long as the process, so the collector can skip them
    gc.enable()


def build(names: Iterable[str] = COMMANDS) -> typer.Typer:
    cli = typer.Typer(
        cls=_Group,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module, _, attribute = COMMANDS[name].rpartition(".")
        command = getattr(importlib.import_module(f"waypost._cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name, cls=_Group)
        else:  # `send` must take a negative number, such as -5, as its message
            cli.command(name, context_settings={"ignore_unknown_options": name == "send"})(command)
    return cli


def main() -> None:
    gc.disable()  # importing makes no garbage; `_options` turns the collector back on
    acting.set(Actor("cli"))
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        try:
            first = sys.argv[1] if sys.argv[1:] else ""
            if (option := first.partition("=")[0]) in ("--store", "--json"):
                raise UsageError(f"{option} goes after the command, as in `waypost list {option} ...`.")
            build([first] if first in COMMANDS else COMMANDS)(prog_name="waypost")
        finally:
            sys.stdout.flush()
    except WaypostError as error:
        say(str(error))
        sys.exit(REFUSED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries to flush it again at exit
        if error.errno == errno.ENOSPC:
            say(f"The output could not be written: {error.strerror}.")
        sys.exit(REFUSED)
