"""The commands for a deploy."""

import textwrap
from typing import Annotated, TextIO

import typer

from waypost import _loading
from waypost._app.deploys import passes
from waypost._cli import terminal
from waypost._cli.terminal import AsJson, By, File, Reason, StoreOption, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._journal.report import text
from waypost._runtime.runs.dry_runs import Finding

Strict = Annotated[bool, typer.Option("--strict/--no-strict", help="Whether a run that is unverified is a failure.")]


def check(
    file: File,
    strict: Strict = True,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Replay unfinished runs against new code before a deploy.

    The code is that in FILE. No call is executed and nothing is written. Exits 1 if any run would diverge, fail, no
    longer decode or lack its version, or if it cannot be verified.
    """
    stdout = terminal.reserve_stdout()
    findings = []
    for app in _loading.apps(file, store):
        with Client(_loading.store_of(app)) as client:
            findings += client.check(app)
    broken = sum(not passes(finding, strict=False) for finding in findings)
    _print(findings, stdout, as_json)
    unverified = sum(finding.verdict == "unverified" for finding in findings)
    caveat = f", and {unverified} could not be verified" if unverified else ""
    renamed = sum(finding.verdict == "renamed" for finding in findings)
    stranded = broken - renamed or "none"
    say(f"Unfinished runs: {len(findings) - renamed}. This code would strand {stranded} of them{caveat}.")
    if unverified and strict:
        say("To accept runs that cannot be verified, give --no-strict.")
    if renamed:
        say("It would also block new runs that have the once_per key of an effect which it no longer declares.")
    raise typer.Exit(terminal.FAILED if broken or (strict and unverified) else 0)


def upgrade(
    file: File,
    run_id: Annotated[str | None, typer.Argument(help="The run's id.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Move every unfinished run that can be moved.")] = False,
    strict: Strict = True,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Move runs to the newest version and bundle in FILE.

    A run is moved only if it replays against them. With --all, exits 1 if any run is left behind.
    """
    if (run_id is not None) == every:
        raise UsageError("Give either the id of a run or --all.")
    stdout = terminal.reserve_stdout()
    apps = _loading.apps(file, store)
    if run_id is None:
        findings = []
        for app in apps:
            with Client(_loading.store_of(app)) as client:
                findings += client.upgrade_all(app, strict=strict, by=by, reason=reason)
        _print(findings, stdout, as_json)
        left = sum(not passes(finding, strict) for finding in findings)
        say(f"Runs upgraded: {len(findings) - left}. Left as they were: {left}.")
        raise typer.Exit(terminal.FAILED if left else 0)
    with Client(_loading.store_of(apps[0])) as client:
        name = client.explain(run_id).to_json()["app"]
        app = next((app for app in apps if app.name == name), apps[0])
        finding = client.upgrade(app, run_id, strict=strict, by=by, reason=reason)
    with stdout:
        if as_json:
            terminal.print_json(finding.to_json(), stdout)
    say(f"Run {run_id} is upgraded." + (f" Its replay could not be verified. {finding.why}" if finding.why else ""))


def _print(findings: list[Finding], stdout: TextIO, as_json: bool) -> None:
    with stdout:
        if as_json:
            terminal.print_json([finding.to_json() for finding in findings], stdout)
        for finding in () if as_json else findings:
            if finding.verdict != "ok":
                lines = [
                    f"{finding.run} ({finding.workflow}): {finding.verdict}",
                    *textwrap.indent(finding.why, "  ").split("\n"),
                ]
                print(text(lines), file=stdout)
