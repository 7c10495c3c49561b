"""The commands for identities."""

import contextlib
from typing import Annotated, Any

import typer

from waypost import _loading
from waypost._cli import terminal
from waypost._cli.reports import print_table
from waypost._cli.terminal import AsJson, By, Reason, StoreOption, print_json
from waypost._cli.views.review import confirm
from waypost._client import Client
from waypost._errors import UsageError
from waypost._values.display import printable

commands = typer.Typer(no_args_is_help=True, help="Train an identity's model, and merge or split records.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The identity's name.", show_default=False)]
Record = Annotated[str, typer.Argument(metavar="SOURCE.TABLE:KEY", show_default=False)]


@commands.command()
def train(
    target: Annotated[str, typer.Argument(metavar="FILE:NAME", show_default=False)],
    block: Annotated[
        list[str] | None, typer.Option(metavar="FIELD,...", help="Compare records that agree on these. Repeatable.")
    ] = None,
    sample: Annotated[int | None, typer.Option(metavar="N", help="The most records to train on (200,000).")] = None,
    as_json: AsJson = False,
) -> None:
    """Train an identity's model, and write it to its model= file."""
    stdout, (file, name) = terminal.reserve_stdout(), _loading.split(target, "NAME")
    apps = {each: app for app in _loading.apps(file, None) for each in app._home.declared().identities}
    if name not in apps:
        raise UsageError(f"{file} has no identity named {name}; it has {', '.join(apps) or 'none'}.")
    blocks = [tuple(field.strip() for field in each.split(",")) for each in block] if block else None
    learnt = Client.train_identity(apps[name], name, blocks=blocks, sample=sample)
    with stdout, contextlib.redirect_stdout(stdout):
        print_json(learnt) if as_json else _show(learnt)


def _show(learnt: dict[str, Any]) -> None:
    print(printable(f"Trained on {learnt['records']:,} records, and wrote {learnt['path']}."))
    print(
        f"A pair starts at {learnt['prior_weight']:.1f}, and each field adds its weight. 0 is even odds, 6.6 is 0.99."
    )
    rows = []
    for field, levels in learnt["weights"].items():
        equal, *between, different = (f"{weight:+.1f}" for weight in levels.values())
        rows.append([field, equal, " ".join(between), different])
    print_table(["FIELD", "EQUAL", "ALIKE", "DIFFERENT"], rows)
    print("Blocks:", " ".join(",".join(block) for block in learnt["blocks"]))
    for note in learnt["notes"]:
        print(printable(note))
    print("A maintainer uses the model from its next start.")


@commands.command()
def merge(
    name: Name,
    first: Record,
    second: Record,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Put two records in one entity, whatever the rules say."""
    with Client(store) as client:
        confirm(client.merge_records(name, first, second, by=by, reason=reason), as_json)


@commands.command()
def split(
    name: Name,
    first: Record,
    second: Record,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Keep two records from ever being in one entity."""
    with Client(store) as client:
        confirm(client.split_records(name, first, second, by=by, reason=reason), as_json)
