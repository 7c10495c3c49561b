"""The commands that only read."""

from collections.abc import Sequence
from typing import Annotated

import typer

from waypost._cli.terminal import FAILED, AsJson, RunId, StoreOption, print_json, say
from waypost._client import Client
from waypost._journal import briefs
from waypost._journal.states import Status
from waypost._operations.pages import RunSummary
from waypost._values.display import printable


def list_runs(
    status: Annotated[str | None, typer.Option(metavar="S", help=f"One of: {', '.join(Status)}.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="At most this many.")] = None,
    needs_person: Annotated[bool, typer.Option("--needs-person", help="Only those that await a person.")] = False,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    with Client(store) as client:
        runs = client.list(status, limit=limit, needs_person=needs_person)
    if as_json:
        print_json([run.to_json() for run in runs])
    elif not runs:
        say("There are no such runs." if status or needs_person else "There are no runs.")
    else:
        rows = [
            (r.run, _what(r), r.status, r.reason or "", r.updated_at[:19].replace("T", " "), _need(r)) for r in runs
        ]
        print_table(("RUN", "WORKFLOW", "STATUS", "REASON", "UPDATED (UTC)", "NEEDS"), rows)


def _what(run: RunSummary) -> str:
    return f"{run.workflow} (fork of {run.fork_of})" if run.fork_of else run.workflow


def _need(run: RunSummary) -> str:
    if run.approvals:
        return "approval of " + ", ".join(f"{call['name']} (call {call['call']})" for call in run.approvals)
    return "a decision" if run.needs_person else ""


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [[printable(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def explain(
    run_id: RunId,
    everything: Annotated[bool, typer.Option("--all", help="List every call, not one screen of them.")] = False,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the state of a run, and what to type next.

    It lists what finished, what did not, and what is in doubt.
    """
    with Client(store) as client:
        explanation = client.explain(run_id)
    if as_json:
        print_json(explanation.to_json())
    else:
        print(explanation.to_text(everything=everything))


def history(
    run_id: RunId,
    everything: Annotated[bool, typer.Option("--all", help="List every call of each branch.")] = False,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the branches of a run, and who made each and why."""
    with Client(store) as client:
        found = client.history(run_id)
    if as_json:
        print_json(found.to_json())
    else:
        print(found.to_text(everything=everything))


def brief(
    run_id: RunId,
    budget: Annotated[int, typer.Option(metavar="TOKENS", help="The longest that the summary may be.")] = briefs.BUDGET,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Summarise a run so that a model or person can continue it."""
    with Client(store) as client:
        text = client.brief(run_id, budget=budget)
    if as_json:
        print_json({"run": run_id, "brief": text})
    else:
        print("\n".join(map(printable, text.split("\n"))))


def doctor(store: StoreOption = None, as_json: AsJson = False) -> None:
    """Check for damaged records, stuck runs and bad settings.

    Exits 1 if anything is damaged.
    """
    with Client(store) as client:
        symptoms = client.doctor()
    if as_json:
        print_json([symptom.to_json() for symptom in symptoms])
    else:
        print("\n".join(printable(f"{s.severity}: {s.text}") for s in symptoms) or "Nothing is wrong.")
    raise typer.Exit(FAILED if any(symptom.severity == "error" for symptom in symptoms) else 0)
