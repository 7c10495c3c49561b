"""The commands for views."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Annotated, Any

import typer

from waypost import _loading
from waypost._app.app import App
from waypost._cli import terminal
from waypost._cli.reports import print_table
from waypost._cli.runs import show_log
from waypost._cli.terminal import AsJson, File, StoreOption, print_json, say
from waypost._client import Client
from waypost._errors import EntityFailed, Lagging, UsageError
from waypost._values.display import printable

_View = Annotated[str, typer.Argument(metavar="[FILE:]VIEW", help="Without FILE, no code is loaded.")]


def publish(
    target: _View,
    url: Annotated[str, typer.Argument(metavar="URL", help="kafka://HOST:PORT/TOPIC")],
    once: Annotated[bool, typer.Option("--once", help="Stop when the topic has caught up.")] = False,
    anew: Annotated[bool, typer.Option("--anew", help="Send every entity again.")] = False,
    store: StoreOption = None,
) -> None:
    """Send a view's changes to a Kafka topic, until stopped."""
    show_log()
    (store_url, name, app), stop = _loading.view(target, store), threading.Event()

    def on_signal(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(terminal.INTERRUPTED))
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with (
        Client(store_url) as client,
        ThreadPoolExecutor(1) as pool,
    ):  # the Kafka client would delay signals in this thread
        sent = pool.submit(client.publish_view, name, url, app=app, once=once, anew=anew, stop=stop).result()
    say(f"Messages sent: {sent:,}.")
    if once and stop.is_set():
        raise typer.Exit(terminal.INTERRUPTED)


def export(
    target: _View,
    to: Annotated[str, typer.Argument(metavar="FILE.parquet", help="An earlier export is replaced.")],
    max_lag: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="0 waits for every committed change.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for --max-lag.")] = 5,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Write a snapshot of a view to a Parquet file."""
    stdout, (url, name, app) = terminal.reserve_stdout(), _loading.view(target, store)
    with Client(url) as client, stdout:
        try:
            summary = client.export_view(name, to, app=app, max_lag=max_lag, timeout=timeout)
        except Lagging as error:
            say(str(error))
            raise typer.Exit(terminal.WAITING) from None
        if as_json:
            print_json(summary, stdout)
            return
    lines = [f"Entities written to {to}: {summary['entities']:,}, of which {summary['failed']:,} have failed."]
    lines += [f"{path} is JSON text, as no one type holds its values." for path in summary["json"]]
    lines += [f"The field {field} is the column {column}." for field, column in summary["renamed"].items()]
    lines += [
        f"The source {source} has not finished its snapshot, so its part is out of date."
        for source, each in summary["freshness"].items()
        if not each["complete"]
    ]
    say("\n".join(lines))


commands = typer.Typer(no_args_is_help=True, help="Maintain, read, check and remove views.")

_MOST_ORIGINS = 20
OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""A batch allocates many objects and frees them all, so collecting at Python's default of 700 only wastes time."""


def _apps(file: str, store: str | None) -> list[App]:
    return with_views(_loading.apps(file, store), file)


def with_views(apps: list[App], file: str) -> list[App]:
    declared = [(app, app._home.declared()) for app in apps]
    if not (found := [app for app, own in declared if own.views or own.systems]):
        raise UsageError(f"{file} declares no view.")
    return found


@commands.command()
def run(file: File, store: StoreOption = None) -> None:
    """Capture the sources in FILE and keep its views current, until stopped."""
    from waypost._app.services import Maintainer  # slow to import

    show_log()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    maintainers = [Maintainer(app) for app in _apps(file, store)]

    def stop(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(terminal.INTERRUPTED))
        for maintainer in maintainers:
            maintainer.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(maintainers)) as pool:
        outcomes = [pool.submit(maintainer.run_sync) for maintainer in maintainers]
        wait(outcomes, return_when=FIRST_COMPLETED)
        stop()
    for outcome in outcomes:
        outcome.result()


@commands.command(context_settings={"ignore_unknown_options": True})  # so that -5 can be a key
def get(
    target: Annotated[str, typer.Argument(metavar="FILE:VIEW", help="Or only VIEW, to load no code.")],
    key: Annotated[str, typer.Argument(metavar="KEY", help="A JSON array for a key of several columns.")],
    max_lag: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="0 waits for every committed change.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS")] = 5,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Print one entity, with its freshness and the rows behind it."""
    stdout, (url, name, app) = terminal.reserve_stdout(), _loading.view(target, store)
    with Client(url) as client, stdout, contextlib.redirect_stdout(stdout):
        try:
            seen = client.view(name, app=app)._read_typed(key, max_lag, timeout).to_json()
        except (Lagging, EntityFailed) as error:
            say(str(error))
            raise typer.Exit(terminal.WAITING if isinstance(error, Lagging) else terminal.FAILED) from None
        print_json({field: value for field, value in seen.items() if field != "key"}) if as_json else _show(seen)


def _json(value: Any, indent: int | None = None) -> str:
    return "\n".join(map(printable, json.dumps(value, indent=indent, ensure_ascii=False).split("\n")))


def _lag(freshness: dict[str, Any]) -> str:
    return "-" if freshness["lag"] is None else f"{freshness['lag']:.1f} s"


def _show(seen: dict[str, Any]) -> None:
    print(
        "There is no such entity." if seen["value"] is None else f"{_json(seen['value'], 2)}\nVersion {seen['version']}"
    )
    print()
    rows = [
        (source, _lag(each), each["position"] or "", "complete" if each["complete"] else "owed")
        for source, each in seen["freshness"].items()
    ]
    print_table(("SOURCE", "LAG", "POSITION", "SNAPSHOT"), rows)
    if origins := seen["provenance"]:
        print()
        shown = [(f"{each['source']}.{each['table']}", _json(each["key"]), each["position"]) for each in origins]
        print_table(
            ("TABLE", "ROW", "POSITION"), shown[:_MOST_ORIGINS] + [("…", "", "")] * (len(shown) > _MOST_ORIGINS)
        )
    if notes := _notes(seen):
        print("", *map(printable, notes), sep="\n")


def _notes(seen: dict[str, Any]) -> list[str]:
    notes = []
    for each in [seen["identity"], *seen["identity"]["others"]] if seen["identity"] else ():
        members = ", ".join(f"{member['source']}.{member['table']}:{member['key']}" for member in each["members"])
        notes.append(f"In {each['name']} it is {each['id']}, with confidence {each['confidence']:.6g}: {members}.")
        notes += [f"  {each['problem']}"] * bool(each["problem"])
        notes += [f"  It has a doubt; see `waypost review show {doubt['review']}`." for doubt in each["doubts"]]
    for name, each in seen["conflicts"].items():
        if winner := each["winner"]:
            notes.append(
                f"The candidates for {name} differ; by {each['by']}, {winner['source']}.{winner['table']} wins."
            )
        else:
            notes.append(f"The conflict on {name} is open; see `waypost review show {each['review']}`.")
    for name, each in seen.get("incomplete", {}).items():
        lagging = f" in {', '.join(each['lagging'])}" * bool(each["lagging"])
        notes.append(f"It breaks the rule {name}, due {each['due']}: {each['state']}{lagging}.")
    return notes


@commands.command()
def status(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Also ask its sources how much log they retain.")
    ] = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Show each source's lag and retained log, and each view's size and failures."""
    stdout, found = terminal.reserve_stdout(), []
    for app in _apps(file, store) if file else [None]:
        with Client(_loading.store_of(app) if app else store) as client:
            found += client.views(app)
    with stdout, contextlib.redirect_stdout(stdout):
        if as_json:
            print_json(found)
        elif not found:
            say("No view has been maintained in this store.")
        for each in () if as_json else found:
            _show_status(each)


def _snapshot(source: dict[str, Any]) -> str:
    expected = f" of about {source['expected_rows']:,}" if source["expected_rows"] else ""
    return "complete" if source["complete"] else f"{source['copied_rows']:,}{expected} rows"


def _show_status(app: dict[str, Any]) -> None:
    print(printable(f"The views of {app['app']} are maintained by {app['maintainer'] or 'nobody'}."), end="\n\n")
    rows = [
        (
            each["source"],
            _lag(each),
            _snapshot(each),
            "-" if (size := each["retained_bytes"]) is None else f"{size / 1e6:.1f} MB",
            each["position"] or "",
        )
        for each in app["sources"]
    ]
    print_table(("SOURCE", "LAG", "SNAPSHOT", "RETAINED", "POSITION"), rows)
    print()
    views = [
        (
            each["view"],
            f"{each['entities']:,}",
            f"{each['failed']:,}",
            "building" if each["building"] else "catching up" if each["backlog"] else "built",
        )
        for each in app["views"]
    ]
    print_table(("VIEW", "ENTITIES", "FAILED", "STATE"), views)
    if identities := app["identities"]:
        print()
        counts = [
            (
                each["identity"],
                f"{each['records']:,}",
                f"{each['entities']:,}",
                "building" if each["building"] else "built",
            )
            for each in identities
        ]
        print_table(("IDENTITY", "RECORDS", "ENTITIES", "STATE"), counts)
    troubles = [f"{each['source']}: {each['error']}" for each in app["sources"] if each["error"]]
    troubles += [
        f"{view['view']} {_json(each['key'])}: {each['error']}" for view in app["views"] for each in view["failures"]
    ]
    troubles += [
        f"{view['view']}: it is built from other code than this file's."
        for view in app["views"]
        if view["as_declared"] is False
    ]
    troubles += [
        f"{identity['identity']} cannot match {each['source']}.{each['table']} {_json(each['key'])}: {each['error']}"
        for identity in identities
        for each in identity["failures"]
    ]
    if waiting := sum(each["reviews"] for each in [*app["views"], *identities]):
        troubles.append(f"Waiting for a person: {waiting:,}; see `waypost review`.")
    print("".join(f"\n{printable(text)}" for text in troubles), end="\n" * bool(troubles))


@commands.command()
def verify(file: File, store: StoreOption = None, as_json: AsJson = False) -> None:
    """Compare every entity with a fresh read of the sources. Exits 1 on a difference."""
    stdout, found = terminal.reserve_stdout(), []
    for app in _apps(file, store):
        with Client(_loading.store_of(app)) as client:
            found += client.verify_views(app)
    with stdout, contextlib.redirect_stdout(stdout):
        if as_json:
            print_json([each.to_json() for each in found])
        for each in () if as_json else found:
            changing = f", {each.changing:,} were changing" * bool(each.changing)
            print(f"{each.view}: {each.compared:,} entities compared, {each.different:,} differ{changing}.")
            for example in each.examples:
                view, sources = (_json(example[side])[:300] for side in ("view", "sources"))
                print(f"  {_json(example['key'])}\n    view:    {view}\n    sources: {sources}")
    sys.exit(0 if all(each.ok for each in found) else terminal.FAILED)


@commands.command()
def drop(
    file: File,
    unused: Annotated[bool, typer.Option("--unused", help="Only what the views in FILE no longer need.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Skip a source that cannot be reached.")] = False,
    store: StoreOption = None,
) -> None:
    """Remove the views, and their slots, publications and triggers in the sources."""
    for app in _apps(file, store):
        with Client(_loading.store_of(app)) as client:
            dropped = client.drop_views(app, unused=unused, force=force)
        views, sources = (", ".join(dropped[kind]) or "none" for kind in ("views", "sources"))
        kept = [
            f"The identity {name} is dropped, except for its ids and people's answers."
            for name in dropped["identities"]
        ]
        say("\n".join([f"Views dropped: {views}. Sources released: {sources}.", *kept, *dropped["left"]]))


commands.command()(publish)
commands.command()(export)
