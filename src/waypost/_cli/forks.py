"""The commands that try other code, prompts or results on past runs."""

import contextlib
import re
import sys
from decimal import Decimal
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from waypost import _loading
from waypost._app import forks, replays
from waypost._cli import runs, terminal
from waypost._cli.terminal import AsJson, By, File, Reason, RunId, StoreOption, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._policy import fork_rules

_Bundle = Annotated[str | None, typer.Option(metavar="JSON", help="New values for entries of the bundle, or @FILE.")]


def _bundle(given: str | None) -> dict[str, Any] | None:
    entries = None if given is None else terminal.json_from(given, "--bundle")
    if given is not None and not isinstance(entries, dict):
        raise UsageError('--bundle is a JSON object, such as {"model": "small"}.')
    return entries


def _replacements(given: list[str]) -> dict[int, Any]:
    found = {}
    for text in given:
        if not (parts := re.fullmatch(r"(\d{1,10})=(.*)", text, re.DOTALL)):
            raise UsageError(f"--replace is a call's number, =, and JSON, such as 3=500; got {text!r:.60}.")
        if int(parts[1]) in found:
            raise UsageError(f"--replace names call {parts[1]} twice.")
        found[int(parts[1])] = terminal.json_from(parts[2], f"--replace {parts[1]}")
    return found


def fork(
    file: File,
    run_id: RunId,
    new_id: Annotated[str, typer.Option("--id", metavar="NEW", help="The fork's id, which you choose.")],
    before: Annotated[
        str | None, typer.Option(metavar="NAME|N", help="Run steps again from this call. A name means its last call.")
    ] = None,
    bundle: _Bundle = None,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="N=JSON", help="Give call N this result. Repeatable.")
    ] = None,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    _: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Make a new run from an old one's records, and drive it. It sends nothing.

    An effect gets its recorded result, or that of its fake, or stops the fork. Output and exit codes are as for `run`.
    """
    entries, replacements = _bundle(bundle), _replacements(replace or [])
    stdout = terminal.reserve_stdout()
    runs.show_log()
    apps = _loading.apps(file, store)
    with Client(_loading.store_of(apps[0])) as client:
        name = client.outline(run_id)["app"]
        home = next((app for app in apps if app.name == name), apps[0])._home
        options: dict[str, Any] = {"bundle": entries, "replacements": replacements, "by": by, "reason": reason}
        workflow = forks.fork(client._store, home, run_id, new_id, before, **options)
    runs.drive(_loading.Target(workflow, home), new_id, None, None, stdout)


def diff(
    first: RunId,
    second: RunId,
    everything: Annotated[bool, typer.Option("--all", help="List the equal calls too.")] = False,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Show two runs side by side, such as a run and its fork."""
    with Client(store) as client:
        found = client.diff(first, second)
    terminal.print_json(found.to_json()) if as_json else print(found.to_text(everything=everything))


def _progress_bar() -> Progress:
    """What the user's code prints passes through the bar's console, which must not take it for markup."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = "Replaying", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty())


def replay(
    file: File,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest N runs.")] = None,
    status: Annotated[
        str | None, typer.Option(metavar="S", help="completed, failed or cancelled.  [default: the first two]")
    ] = None,
    workflow: Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this workflow.")] = None,
    live: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Run this step again. `model` is any agent's. Repeatable.")
    ] = None,
    bundle: _Bundle = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Replay finished runs against FILE, and report which would have acted differently.

    It works on copies and sends nothing. With no --live, it runs no step either. Exits 1 if any run differs or cannot
    be verified.
    """
    entries, stdout = _bundle(bundle), terminal.reserve_stdout()
    apps = _loading.apps(file, store)
    apps = [app for app in apps if any(name == workflow for _, name, _ in app._home.definitions)] or apps
    with contextlib.ExitStack() as stack:
        sources = [
            replays.Source(stack.enter_context(Client(_loading.store_of(app)))._store, app._home) for app in apps
        ]
        bar = stack.enter_context(_progress_bar())
        task = bar.add_task("", total=None)
        with fork_rules.only_forks():
            found = replays.replay(
                sources,
                last=last,
                status=status,
                workflow=workflow,
                live=live or (),
                bundle=entries,
                progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
    odd = [each for each in found if each.verdict != "same"]
    with stdout:
        if as_json:
            terminal.print_json([each.to_json() for each in found], stdout)
        for each in () if as_json else odd:
            print(each, file=stdout)
    different = sum(each.verdict == "different" for each in found)
    counts = f"Same: {len(found) - len(odd)}. Different: {different}. Unverified: {len(odd) - different}."
    say(f"Runs replayed: {len(found)}. {counts}")
    tokens, cost = sum(each.tokens for each in found), sum((each.cost for each in found), Decimal(0))
    were = sum(each.original_tokens for each in found), sum((each.original_cost for each in found), Decimal(0))
    say(f"Tokens: {tokens}, against {were[0]} in the originals. Cost: {cost}, against {were[1]}.")
    raise typer.Exit(terminal.FAILED if odd else 0)
