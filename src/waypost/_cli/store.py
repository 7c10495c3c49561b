"""The commands that look after a store."""

import re
import sys
from typing import Annotated

import typer

from waypost import _loading
from waypost._cli import terminal
from waypost._cli.reports import print_table
from waypost._cli.runs import show_log
from waypost._cli.terminal import AsJson, By, Reason, StoreOption, print_json, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._operations.retention import Pruned
from waypost._policy.retention import Retention
from waypost._store.addresses import StoreURL

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_Age = Annotated[str | None, typer.Option(metavar="AGE", help="Keep it this long after a run has ended: 12h, 30d.")]


def workers(store: StoreOption = None, as_json: AsJson = False) -> None:
    """List live workers, and the runs that none can serve."""
    with Client(store) as client:
        found = client.workers()
    if as_json:
        print_json(found.to_json())
        return
    if found.workers:
        rows = [
            (
                w["process"],
                w["app"],
                ", ".join(w["queues"]),
                f"{w['running']}/{w['concurrency']}",
                w["started_at"][:19].replace("T", " "),
            )
            for w in found.workers
        ]
        print_table(("WORKER", "APP", "QUEUES", "RUNNING", "STARTED (UTC)"), rows)
    else:
        print("No worker is live.")
    if found.unserved:
        print("\nNo live worker can serve these runs:")
        fields = ("app", "workflow", "version", "queue", "runs", "example")
        print_table(
            [name.upper() for name in fields], [[str(group[name]) for name in fields] for group in found.unserved]
        )


def seconds_in(age: str | None, option: str) -> float | None:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", "0s" if age == "0" else age or "")
    if age is not None and not found:
        raise UsageError(f"{option} is a number and one of s, m, h, d and w, such as 30d; got {age!r}.")
    return float(found[1]) * _UNITS[found[2]] if found else None


def prune(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Use the retention of its apps.")] = None,
    journal: _Age = None,
    ledger: _Age = None,
    checkpoints: Annotated[int | None, typer.Option(metavar="N", min=1, help="Keep this many for each loop.")] = None,
    app: Annotated[str | None, typer.Option(metavar="NAME", help="Only this app's runs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Remove old journals, ledgers and loop passes.

    With FILE, it follows the retention of that file's apps. Otherwise it removes only what the options name.
    """
    if (file is None) == ((journal, ledger, checkpoints) == (None, None, None)):
        raise UsageError("Give either FILE, or one or more of --journal AGE, --ledger AGE and --checkpoints N.")
    stdout, total = terminal.reserve_stdout(), Pruned(dry_run)
    jobs: list[tuple[StoreURL | None, Retention | None, str | None]]
    if file:
        apps = [each for each in _loading.apps(file, store) if app in (None, each.name)]
        if not apps:
            raise UsageError(f"{file} has no app named {app!r}.")
        jobs = [(_loading.store_of(each), each._home.retention, each.name) for each in apps]
    else:
        ages = {"ledger": seconds_in(ledger, "--ledger"), "journal": seconds_in(journal or ledger, "--journal")}
        jobs = [(store, Retention(**ages, checkpoints=checkpoints), app)]
    for url, retention, name in jobs:
        with Client(url) as client:
            total += client.prune(retention, app=name, dry_run=dry_run) if retention else Pruned()
    with stdout:
        print_json(total.to_json(), stdout) if as_json else print(total, file=stdout)


def backup(to: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")], store: StoreOption = None) -> None:
    """Copy a SQLite store, even while it is in use."""
    with Client(store) as client:
        client.backup(to)
    say(f"Backed up to {to}.")


def export(
    to: Annotated[str, typer.Argument(metavar="FILE", help="A new file, or - for stdout.")],
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="Only this run, for a test.")] = None,
    store: StoreOption = None,
) -> None:
    """Write the whole store, or one run, as JSON Lines."""
    with Client(store) as client:
        count = client.export(sys.stdout.buffer if to == "-" else to, run=run)
    say(f"Runs exported: {count}.")


def import_(
    source: Annotated[str, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
    hold: Annotated[bool, typer.Option("--hold", help="Hold its unfinished runs, as `waypost hold` does.")] = False,
    by: By = None,
    store: StoreOption = None,
) -> None:
    """Fill a new or empty store from an export."""
    show_log()
    say(f"Runs imported: {Client.import_(sys.stdin.buffer if source == '-' else source, store, hold=hold, by=by)}.")
    say("If the original store has sent nothing since the export, confirm that with `waypost hold --release`.")


def hold(
    release: Annotated[bool, typer.Option("--release", help="Let held runs go on, and confirm a restore.")] = False,
    new: Annotated[bool, typer.Option("--new", help="With --release: only for runs begun after the restore.")] = False,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Pause every unfinished run until a person has checked it.

    Use it when the store may lack effects that were sent, such as after restoring a disk image.
    """
    if new and not release:
        raise UsageError("--new goes with --release.")
    with Client(store) as client:
        found = client.release(new=new, by=by, reason=reason) if release else client.hold(by=by, reason=reason)
    if as_json:
        print_json(found)
    advice = " Check each against its receivers, then `waypost resume RUN` or `waypost cancel RUN --no-undo`."
    say(f"Runs released: {len(found)}." if release else f"Runs held: {len(found)}.{advice * bool(found)}")
