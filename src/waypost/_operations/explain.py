"""Reports on one run: its explanation, outline, brief and notes."""

from typing import Any

from waypost._journal import briefs, documents, report
from waypost._journal.explanation import Situation
from waypost._journal.records import check_id
from waypost._operations import inbox, pages
from waypost._policy.retries import whole_number
from waypost._store.interface import Transaction
from waypost._store.queries import reports
from waypost._store.store import Store


class Explanation:
    """What finished, what did not, what is in doubt, and what to do next. `str()` gives the report for people."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        run = situation.run
        self.run: str = run.id
        self.workflow: str = run.workflow
        self.status: str = str(run.status)
        self.reason: str | None = run.reason and str(run.reason)
        self.verdict: str = str(situation.verdict)
        self.next: list[str] = situation.next

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The calls that are not set aside, as in `waypost explain --json`."""
        found: list[dict[str, Any]] = self.to_json()["calls"]
        return found

    def to_json(self) -> dict[str, Any]:
        return documents.of_situation(self._situation)

    def to_text(self, *, everything: bool = False) -> str:
        return report.report(self._situation, everything=everything)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Explanation of {self.run!r}: {self.status}, {self.verdict}>"


def explain(store: Store, run_id: str) -> Explanation:
    check_id(run_id, child=True)
    return Explanation(store.read(lambda tx: reports.load(tx, store, run_id, whole=True)))


def outline(store: Store, run_id: str, shown: pages.Shown) -> dict[str, Any]:
    check_id(run_id, child=True)

    def look(tx: Transaction) -> dict[str, Any]:
        situation = reports.outline(tx, store, run_id)
        found = documents.of_situation(situation) | pages.input_of(tx, situation.root_id)
        del found["next"], found["warnings"]
        return found | {
            "interrupt": situation.run.interrupt and str(situation.run.interrupt),
            "events": pages.events_of(tx, situation.root_id),
            "questions": inbox.of_run(tx, situation, shown),
        }

    return store.read(look)


def brief(store: Store, run_id: str, budget: int) -> str:
    check_id(run_id, child=True)
    most = briefs.most_listed(whole_number(budget, "The budget", least=1))
    return briefs.brief(store.read(lambda tx: reports.for_brief(tx, store, run_id, most)), budget)


def notes(store: Store, run_id: str) -> dict[str, list[str]]:
    check_id(run_id, child=True)
    return briefs.notes_in(store.read(lambda tx: reports.notes(tx, reports.find(tx, store, run_id)[0].id)))
