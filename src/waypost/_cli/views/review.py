"""The commands for reviews: questions from views and identities that a person must answer."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost._cli.reports import print_table
from waypost._cli.terminal import AsJson, By, Reason, StoreOption, print_json, say
from waypost._client import Client
from waypost._errors import UsageError
from waypost._values.display import printable

if TYPE_CHECKING:
    from waypost._views.admin.decisions import Review

commands = typer.Typer(invoke_without_command=True)

ReviewId = Annotated[str, typer.Argument(metavar="ID", help="As `waypost review` lists it.", show_default=False)]
Of = Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this view or identity.")]
Settled = Annotated[bool, typer.Option("--settled", help="List settled reviews instead, newest first.")]
Limit = Annotated[int, typer.Option(metavar="N")]


@commands.callback()
def _bare(
    context: typer.Context,
    of: Of = None,
    settled: Settled = False,
    limit: Limit = 100,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """List and answer the questions that views have for people.

    These are doubtful pairs of records, problems of identities, open conflicts and broken rules.
    """
    if context.invoked_subcommand is None:
        list_reviews(of, settled, limit, store, as_json)
    elif of or settled or store or as_json:
        raise UsageError(f"Put the options after `{context.invoked_subcommand}`.")


@commands.command("list")
def list_reviews(
    of: Of = None, settled: Settled = False, limit: Limit = 100, store: StoreOption = None, as_json: AsJson = False
) -> None:
    """List the open reviews, oldest first."""
    with Client(store) as client:
        found = client.reviews(of, settled=settled, limit=limit)
    if as_json:
        print_json([review.to_json() for review in found])
    elif not found:
        say("Nothing has been settled." if settled else "Nothing waits for a person.")
    else:
        rows = [(each.id, each.kind, each.summary[:200], f"{each.answer}, by {each.by}") for each in found]
        print_table(("ID", "KIND", "QUESTION", "ANSWER")[: 3 + settled], [row[: 3 + settled] for row in rows])
        if len(found) == limit:
            say("There may be more; raise --limit.")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:300]


def _show_pair(detail: dict[str, Any]) -> None:
    first, second = (record["fields"] for record in detail["records"])
    if detail["why"]:
        print(f"Linked by {detail['rule']} (probability {detail['probability']:.4g}), and not merged: {detail['why']}.")
        weights = {field: f"{weight:+}" for field, weight in detail["weights"].items()}
        rows = [(at, first.get(at, ""), second.get(at, ""), weights.get(at, "")) for at in first | second]
        print()
        names = [f"{each['source']}.{each['table']}:{_json(each['key'])}" for each in detail["records"]]
        print_table(("FIELD, AS COMPARED", *names, "WEIGHT" if weights else ""), rows)


def _show_problem(review: "Review") -> None:
    if why := review.detail["why"]:
        print(printable(f"Runs cannot read the entities that it touches: {why}."))
    if "accept" in review.answers:
        print("Fix the row or the code, or first add its missing links with `waypost identity merge`.")
        return
    names = [f"{each['source']}.{each['table']}:{_json(each['key'])}" for each in review.detail["records"]]
    print(printable(f"Among its records are {', '.join(names)}."))
    print("With `same` it links them all. " * ("same" in review.answers) + "With `different` it links none.")


def _show(review: "Review") -> None:
    print(printable(review.summary))
    if review.kind == "identity":
        _show_pair(review.detail)
    elif review.kind == "problem":
        _show_problem(review)
    elif review.kind == "conflict":
        rows = [
            (answer, _json(each["value"]), f"{each['source']}.{each['table']}", _json(each["key"]), each["at"] or "")
            for answer, each in zip(review.answers, review.detail["candidates"], strict=True)
        ]
        print()
        print_table(("ANSWER", "VALUE", "TABLE", "ROW", "SINCE"), rows)
    else:
        print(f"It is due by {review.detail['due']}. This review closes once the sources show that the rule holds.")
        if run := review.detail["repair"]:
            print(f"Its repair is not started twice; see `waypost explain {run}`.")
    print()
    if review.answer:
        why = f": {review.reason}" if review.reason else "."
        print(printable(f"{review.by} answered {review.answer}{why}"))
    else:
        print("\n".join(f"  waypost review settle {review.id} {answer}" for answer in review.answers[:20]))


@commands.command()
def show(id: ReviewId, store: StoreOption = None, as_json: AsJson = False) -> None:
    """Show a review, its evidence and its possible answers."""
    with Client(store) as client:
        review = client.review(id)
    print_json(review.to_json()) if as_json else _show(review)


def confirm(review: "Review", as_json: bool) -> None:
    print_json(review.to_json()) if as_json else say(f"The review {review.id} is settled with {review.answer}.")


@commands.command()
def settle(
    id: ReviewId,
    answer: Annotated[str, typer.Argument(metavar="ANSWER", help="same, different, a candidate's number, or accept.")],
    reason: Reason = None,
    by: By = None,
    store: StoreOption = None,
    as_json: AsJson = False,
) -> None:
    """Answer a review. The next read with max_lag=0 sees the answer."""
    with Client(store) as client:
        confirm(client.settle_review(id, answer, by=by, reason=reason), as_json)


@commands.command()
def reopen(id: ReviewId, reason: Reason = None, by: By = None, store: StoreOption = None) -> None:
    """Take back the answer to a review."""
    with Client(store) as client:
        client.reopen_review(id, by=by, reason=reason)
    say(f"The answer to the review {id} is taken back.")
