"""The commands by which a person steers a run."""

from typing import Annotated, Any

import typer

from waypost._cli.terminal import AsJson, By, CallNumber, RunId, StoreOption, json_from, print_json, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._journal.explanation import RESULT_PLACEHOLDER
from waypost._values import codec, conversion


def resolve(
    run_id: RunId,
    call: CallNumber,
    happened: Annotated[str | None, typer.Option(metavar="JSON", help="It happened, with this result.")] = None,
    send_again: Annotated[bool, typer.Option("--send-again", help="It did not happen: send it once more.")] = False,
    abandon: Annotated[bool, typer.Option("--abandon", help="It did not happen: make it rejected.")] = False,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Settle an effect that may or may not have happened."""
    if (happened is not None) + send_again + abandon != 1:
        raise UsageError("Give exactly one of --happened JSON, --send-again and --abandon.")
    if happened == RESULT_PLACEHOLDER:
        raise UsageError(f"Replace {RESULT_PLACEHOLDER} with what the effect would have returned, or with null.")
    result = {} if happened is None else {"happened": _typed(happened, "--happened")}
    with Client(store) as client:
        client.resolve(run_id, call, send_again=send_again, abandon=abandon, by=by, **result)
        meaning = "is recorded as done" if result else "will be sent again" if send_again else "is abandoned"
        _confirm(client, run_id, f"Call {call} of run {run_id} {meaning}.", as_json)


def _typed(value: str, what: str) -> Any:
    return codec.Text(conversion.write_json(json_from(value, what)))


def _confirm(client: Client, run_id: str, done: str, as_json: bool) -> None:
    explanation = client.explain(run_id)
    if as_json:
        print_json(explanation.to_json())
    say("\n  ".join([f"{done} Next:" if explanation.next else done, *explanation.next]))
