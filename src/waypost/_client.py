"""Client: what an operator asks and decides. It needs the store, and none of the app's code."""

import getpass
import os
from dataclasses import asdict, dataclass
from typing import Any, Self

from waypost._app import App
from waypost._errors import Rejected, UsageError
from waypost._journal import explanation, report
from waypost._journal.explanation import Situation
from waypost._journal.records import Call, Decision, check_id
from waypost._journal.states import State, Status
from waypost._runtime.environment import Environment
from waypost._store import calls, runs, situations, urls
from waypost._store.store import Store
from waypost._store.transaction import Transaction
from waypost._values import codec

_NOT_GIVEN: Any = object()


@dataclass(frozen=True)
class RunSummary:
    """One line of `waypost list`."""

    run: str
    app: str
    workflow: str
    status: str
    reason: str | None
    created_at: str
    """In ISO 8601 and UTC, like the two below."""
    updated_at: str
    wake_at: str | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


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
        return self._situation.to_json()

    def to_text(self, *, everything: bool = False) -> str:
        return report.report(self._situation, everything=everything)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Explanation of {self.run!r}: {self.status}, {self.verdict}>"


class Client:
    """Reads and steers the runs in a store. It never creates one.

    `store` is a path, a URL, or an App whose store to share (the only way to reach a `memory:` store). Without it,
    `$WAYPOST_STORE` is used, and else `.waypost/state.db`.
    """

    def __init__(self, store: urls.StoreURL | App | None = None) -> None:
        self._own = not isinstance(store, App)
        if isinstance(store, App):
            self._store = store._home.engine().store
        else:
            self._store = Store(urls.parse(store), Environment().now, create=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._own:
            self._store.close()

    def explain(self, run_id: str) -> Explanation:
        check_id(run_id)
        return Explanation(self._store.read(lambda tx: situations.load(tx, self._store, run_id)))

    def resolve(
        self,
        run_id: str,
        call: int,
        *,
        happened: Any = _NOT_GIVEN,
        send_again: bool = False,
        abandon: bool = False,
        by: str | None = None,
    ) -> None:
        """Settles a doubt, in exactly one of three ways. It takes effect when the run is next driven.

        `happened` is the effect's result, which is kept as JSON and converted by the effect's return annotation.
        `send_again` allows one more attempt. `abandon` makes the effect `rejected`, so the workflow gets `Rejected`.
        """
        chosen = {"happened": happened is not _NOT_GIVEN, "send_again": send_again, "abandon": abandon}
        if sum(map(bool, chosen.values())) != 1:
            raise UsageError("Resolving takes exactly one of: happened (with the result), send again, abandon.")
        check_id(run_id)
        action, who = next(name for name, given in chosen.items() if given), by or _user()
        result = codec.supplied(happened) if action == "happened" else None

        def decide(tx: Transaction) -> None:
            situation = situations.load(tx, self._store, run_id)
            effect = _resolvable(situation, call, action)
            runs.hold(tx, run_id, situation.run.epoch)
            runs.release(tx, run_id)  # an owner that was only paused must not wake up and write
            calls.doubt_sending(tx, run_id)
            _apply(effect, Decision(action, who, tx.now), result, calls.last_used(tx, run_id)[1] + 1)
            calls.update(tx, run_id, effect)
            if effect is situation.lacking_result:
                runs.set_status(tx, run_id, Status.QUEUED)
            for blocked in runs.newest(tx, Status.BLOCKED, None):
                if blocked.id == run_id or blocked.detail.get("holder") == [run_id, call]:
                    situations.requeue_if_answered(tx, self._store, blocked.id)

        self._store.write(decide)

    def list(self, status: str | None = None, *, limit: int | None = None) -> list[RunSummary]:
        """The runs, newest first."""
        if status is not None and status not in set(Status):
            raise UsageError(f"There is no status {status!r}; the statuses are {', '.join(Status)}.")
        if limit is not None and limit < 1:
            raise UsageError(f"A limit is 1 or more, not {limit}.")
        found = self._store.read(lambda tx: runs.newest(tx, Status(status) if status else None, limit))
        return [RunSummary(**explanation.summary(run)) for run in found]


def _resolvable(situation: Situation, number: int, action: str) -> Call:
    run = situation.run
    call = next((call for call in situation.calls if call.number == number), None)
    if call and call is situation.lacking_result and action == "happened":
        return call
    if call is None or situation.state_of(call) is not State.IN_DOUBT:
        found = f"is {call.name}, which is {situation.state_of(call)} and not in doubt" if call else "does not exist"
        doubts = ", ".join(str(doubt.number) for doubt in situation.doubts) or "none"
        raise UsageError(f"Call {number} of run {run.id} {found} (calls in doubt: {doubts}).")
    if situation.live:
        raise UsageError(f"Run {run.id} is being driven and may settle call {number} itself; stop it or wait for it.")
    return call


def _apply(effect: Call, decision: Decision, result: bytes | None, position: int) -> None:
    entry = effect.ledger
    entry.decisions.append(decision)
    entry.send_again = decision.action == "send_again"
    if entry.send_again:
        effect.state = State.IN_DOUBT
        return
    effect.position = effect.position or position
    if result:
        effect.state, effect.outcome, entry.problem = State.DONE, result, None
    else:
        abandoned = Rejected(f"{effect.name} (call {effect.number}) was abandoned by {decision.by}")
        effect.state, effect.outcome = State.REJECTED, codec.Codec().store_error(abandoned)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"user {os.getuid()}"
