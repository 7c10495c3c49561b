"""The commands with which a person answers or controls a run."""

from typing import Annotated, Any

import typer

from waypost._cli.terminal import AsJson, By, CallNumber, Reason, RunId, StoreOption, json_from, print_json, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._journal.explanation import CALL_AGAIN, MESSAGE_PLACEHOLDER, RESULT_PLACEHOLDER
from waypost._journal.report import when_cancelled
from waypost._values import codec, conversion

Seen = Annotated[int | None, typer.Option(metavar="N", help="Refuse unless the call has had exactly N decisions.")]


def resolve(
    run_id: RunId,
    call: CallNumber,
    happened: Annotated[str | None, typer.Option(metavar="JSON", help="It happened, with this result.")] = None,
    send_again: Annotated[bool, typer.Option("--send-again", help="It did not happen: send it once more.")] = False,
    abandon: Annotated[bool, typer.Option("--abandon", help="It did not happen: make it rejected.")] = False,
    seen: Seen = None,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Settle an effect that is in doubt, or an undo that failed."""
    if (happened is not None) + send_again + abandon != 1:
        raise UsageError("Give exactly one of --happened JSON, --send-again and --abandon.")
    if happened == RESULT_PLACEHOLDER:
        raise UsageError(f"Replace {RESULT_PLACEHOLDER} with what the effect would have returned, or with null.")
    result: dict[str, Any] = {} if happened is None else {"happened": _typed(json_from(happened, "--happened"))}
    with Client(store) as client:
        client.resolve(run_id, call, send_again=send_again, abandon=abandon, seen=seen, by=by, reason=reason, **result)
        meaning = "is recorded as done" if result else "will be sent again" if send_again else "is abandoned"
        _confirm(client, run_id, f"Call {call} of run {run_id} {meaning}.", as_json)


def approve(
    run_id: RunId,
    call: CallNumber,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="An object of corrected arguments.")] = None,
    seen: Seen = None,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Approve one call, as it is or with corrected arguments."""
    changes = {} if args is None else json_from(args, "--args")
    if not isinstance(changes, dict):
        raise UsageError("--args must be a JSON object of arguments by name.")
    corrected = {name: _typed(value) for name, value in changes.items()}
    with Client(store) as client:
        client.approve(run_id, call, args=corrected, seen=seen, by=by, reason=reason)
        _confirm(client, run_id, f"Call {call} of run {run_id} is approved.", as_json)


def deny(
    run_id: RunId,
    call: CallNumber,
    seen: Seen = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Your reason, which the workflow sees.")] = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Refuse one call."""
    with Client(store) as client:
        client.deny(run_id, call, seen=seen, by=by, reason=reason)
        _confirm(client, run_id, f"Call {call} of run {run_id} is denied.", as_json)


def send(
    run_id: RunId,
    topic: Annotated[str, typer.Argument(metavar="TOPIC", show_default=False)],
    value: Annotated[str, typer.Argument(metavar="JSON", help="@FILE reads a file, and - stdin.", show_default=False)],
    sender_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A second message with this id is ignored.")
    ] = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Send a message to a run, for `waypost.receive`."""
    if value == MESSAGE_PLACEHOLDER:
        raise UsageError(f"Replace {MESSAGE_PLACEHOLDER} with the message.")
    message = _typed(json_from(value, "The message"))
    with Client(store) as client:
        new = client.send(run_id, topic, message, id=sender_id)
        _confirm(client, run_id, f"Run {run_id} {'has the message' if new else 'had that message already'}.", as_json)


def pause(
    run_id: RunId, reason: Reason = None, by: By = None, store: StoreOption = None, as_json: AsJson = False
) -> None:
    """Stop a run at its next call, until `waypost resume`."""
    with Client(store) as client:
        client.pause(run_id, by=by, reason=reason)
        _confirm(client, run_id, f"Run {run_id} makes no further call.", as_json)


def resume(
    run_id: RunId, reason: Reason = None, by: By = None, store: StoreOption = None, as_json: AsJson = False
) -> None:
    """End a pause or a hold.

    After a restore, this also confirms that the run sent nothing in the time that was lost.
    """
    with Client(store) as client:
        client.resume(run_id, by=by, reason=reason)
        _confirm(client, run_id, f"Run {run_id} may go on.", as_json)


def retry(
    run_id: RunId, reason: Reason = None, by: By = None, store: StoreOption = None, as_json: AsJson = False
) -> None:
    """Queue a failed or blocked run for another try."""
    with Client(store) as client:
        client.retry(run_id, by=by, reason=reason)
        _confirm(client, run_id, f"Run {run_id} is queued.", as_json)


def accept(
    run_id: RunId,
    call: Annotated[int | None, typer.Option(metavar="N", help="Only if this is the call that was stopped.")] = None,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Let a stale run go on despite the change that stopped it."""
    with Client(store) as client:
        change = client.accept(run_id, call=call, by=by, reason=reason)
        _confirm(client, run_id, f"Accepted: {change.rstrip('.')}.\nRun {run_id} may go on.", as_json)


def cancel(
    run_id: RunId,
    no_undo: Annotated[bool, typer.Option("--no-undo", help="Let its effects stand, and send nothing more.")] = False,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """End a run at its next call, and undo its open sagas."""
    with Client(store) as client:
        client.cancel(run_id, undo=not no_undo, by=by, reason=reason)
        now = client.explain(run_id)
        fate = "is cancelled" if now.status == "cancelled" else f"ends {when_cancelled(now._situation)}"
        _confirm(client, run_id, f"Run {run_id} {fate}.", as_json)


def rewind(
    run_id: RunId,
    before: Annotated[
        str | None, typer.Option(metavar="NAME|N", help="A call's number, or a name: the latest call with that name.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="TAG|N", help="Or a loop's checkpoint to continue from.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="First undo the effects from there on.")] = False,
    allow_new: Annotated[
        bool,
        typer.Option("--allow-new", help="Keep the effects that were sent, and let the run send different ones too."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Take a run back to an earlier call.

    The calls from there on are set aside and made again. Effects that were sent stand, unless you give --undo.
    """
    with Client(store) as client:
        done = client.rewind(
            run_id, before, checkpoint=checkpoint, undo=undo, allow_new=allow_new, dry_run=dry_run, by=by, reason=reason
        )
        if as_json:
            print_json(done.to_json())
        else:
            print(done, flush=True)
        if not dry_run:
            _confirm(client, run_id, f"Run {run_id} is rewound.", False)


def _typed(parsed: Any) -> codec.Text:
    return codec.Text(conversion.write_json(parsed))


def _confirm(client: Client, run_id: str, done: str, as_json: bool) -> None:
    explanation = client.explain(run_id)
    if as_json:
        print_json(explanation.to_json())
    commands = [] if explanation.verdict == "running" else explanation._situation.with_warnings(explanation.next)
    say("\n  ".join([f"{done} Next:" if commands else done, *commands]))
    if explanation._situation.is_fenced and explanation._situation.can_resume:
        say(CALL_AGAIN)
