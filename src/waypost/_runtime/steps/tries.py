"""The tries of one call of a step. Each failure is committed, so retry counts and due times survive a crash."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any

from waypost._errors import BreakerOpen, UsageError
from waypost._journal.premises import Read
from waypost._journal.records import Call, Failure
from waypost._journal.report import clock
from waypost._policy import budgets, classes
from waypost._policy.classes import ErrorClass
from waypost._policy.retries import Strategy, whole_number
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import Driver
from waypost._runtime.execution import context
from waypost._runtime.execution.execution import Execution
from waypost._store.interface import Transaction
from waypost._store.tables import breakers, runs
from waypost._values import blobs


@dataclass(frozen=True)
class Try:
    """The number of a step's current try, counting from 1, and the error of the try before it."""

    number: int
    last_error: Exception | None


@dataclass
class Tries:
    """The state of one step call across its tries: failures, spending, reads and the circuit breaker."""

    execution: Execution
    step: StepDefinition
    has_fallback: bool
    label: str = ""
    """What traces and metrics call the step, if not its name."""
    failures: list[Failure] = field(default_factory=list)
    last_error: Exception | None = None
    tokens: int = 0
    """What the current try has reported with `waypost.spend`, as is `cost`."""
    cost: Decimal = Decimal(0)
    model: dict[str, Any] = field(default_factory=dict)
    """What the current try has told `report_model`."""
    numbered: list[Callable[[Transaction, int], None]] = field(default_factory=list)
    """Work to commit with the record of each try, given its call number."""
    reads: list[Read] = field(default_factory=list)
    """What the current try has read, which will become premises."""
    keep_reads: Callable[[Transaction, int], None] | None = None
    _probe: bool = False
    _reached_service: bool = True
    _error_class: ErrorClass | None = None

    async def pass_breaker(self, driver: Driver) -> BreakerOpen | None:
        """Returns an error if the step's breaker is open. After its cooldown, one try is let through as a probe."""
        breaker, app, execution = self.step.breaker, self.step.home.name, self.execution
        self._probe, self._reached_service, self._error_class = False, True, None
        if breaker is None or execution.fork:
            return None

        def claim_probe(tx: Transaction) -> tuple[bool, float | None]:
            circuit = breakers.get_to_change(tx, app, breaker.name)
            if circuit.open_until and (probing := breaker._probing(circuit, tx.now, self.step.timeout_seconds)):
                breakers.put(tx, app, breaker.name, probing)
                return True, None
            return False, circuit.open_until

        until = execution.read(lambda tx: breakers.get(tx, app, breaker.name)).open_until
        if until and execution.environment.now() >= until:
            self._probe, until = await execution.write(driver, claim_probe, f"the probe of {breaker.name}")
        self._reached_service = until is None
        return BreakerOpen(f"The breaker {breaker.name} is open until {clock(until)}.") if until else None

    def overdue(self, now: float) -> Exception | None:
        """The last error, if the retry deadline has passed before this try could start."""
        if not (self.failures and self.step.retry._is_late(now - self.failures[0].started)):
            return None
        self._reached_service = False
        return self.last_error

    def failed(self, error: BaseException, started: float, *, final: bool = False) -> bool:
        """Notes a failure, and returns whether another try will follow. `final` rules one out."""
        environment = self.execution.environment
        now, self._error_class = environment.now(), self.step.classify(error)
        again = (
            self._reached_service
            and not final
            and self.step.retry._pause(
                self._error_class,
                failures=len(self.failures) + 1,
                elapsed_seconds=now - (self.failures[0].started if self.failures else started),
                told_seconds=classes.retry_after_seconds(error, now),
                chance=environment.random(),
            )
        )
        strategy, pause = again or (Strategy.FALL_BACK if self.has_fallback and not final else Strategy.RAISE, None)
        described, due = self.step.home.codec.describe(error), None if pause is None else now + pause
        self.failures.append(Failure(started, described, str(self._error_class), str(strategy), due))
        if due is not None:
            self.reads.clear()
        if due is not None and self.execution.watcher:
            self.execution.watcher.retried(self.label or self.step.name, str(self._error_class))
        return due is not None

    def write_into(self, call: Call) -> None:
        call.args = blobs.pack({"failures": [*map(asdict, self.failures)]}) if self.failures else None

    def has_news(self) -> bool:
        """Whether `save` has anything to write, so that the commit cannot take the fast path."""
        return bool(self.step.breaker or self.tokens or self.cost or self.numbered or self.reads)

    def save(self, tx: Transaction, number: int) -> None:
        """Saves the try's reads, its spending and its effect on the breaker, in the commit of its outcome."""
        if self.keep_reads:
            self.keep_reads(tx, number)
        if (breaker := self.step.breaker) and self._reached_service and not self.execution.fork:
            after = functools.partial(breaker._after, error_class=self._error_class, now=tx.now, probe=self._probe)
            where = tx, self.step.home.name, breaker.name
            if after(seen := breakers.get(*where)) != seen:  # lock the row only if it has to change
                breakers.put(*where, after(breakers.get_to_change(*where)))
        if self.tokens or self.cost:
            _add_spending(self.execution, self.tokens, self.cost, tx)


def _add_spending(execution: Execution, tokens: int, cost: Decimal, tx: Transaction) -> None:
    execution.lease.spent = runs.add_spending(tx, execution.run_id, tokens, cost)


def _present(what: str) -> Tries:
    here = context.place.get()
    if not isinstance(here, context.Inside) or not isinstance(here.tries, Tries):
        raise UsageError(f"{what} works only inside a step.")
    return here.tries


def current_try() -> Try:
    """Inside a step: the number of this try and the last error, which the step can use to change its prompt."""
    here = context.place.get()
    if isinstance(here, context.Inside) and here.tries is None:  # a step that a hook or an effect has called
        return Try(1, None)
    tries = _present("waypost.current_try()")
    return Try(len(tries.failures) + 1, tries.last_error)


def spend(*, tokens: int = 0, cost: float | Decimal = 0) -> None:
    """Inside a step: reports what it has used, against the run's budget. It counts whether or not the try succeeds."""
    tokens, cost = whole_number(tokens, "tokens=", least=0), budgets.amount(cost, "cost=")
    here = context.place.get()
    if isinstance(here, context.Inside) and here.tries is None:
        execution = here.execution
        execution.write_later(functools.partial(_add_spending, execution, tokens, cost))
        return
    tries = _present("waypost.spend()")
    tries.tokens, tries.cost = tries.tokens + tokens, tries.cost + cost


def report_model(
    *,
    provider: str | None = None,
    model: str | None = None,
    url: str | None = None,
    response_model: str | None = None,
    response_id: str | None = None,
    finish_reason: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    cache_read_tokens: int | None = None,
    cache_write_tokens: int | None = None,
) -> None:
    """Inside a step: describes its request to a model, for the step's span. It charges no budget, as `spend` does.

    Give the provider, model and URL before sending, so that a failed try has them too, and the rest from the response.
    Counts add up over the calls of one try. `input_tokens` includes those read from a cache or written to one.
    """
    here = context.place.get()
    if not isinstance(here, context.Inside) or not isinstance(here.tries, Tries):
        return
    known = here.tries.model
    words = {"provider": provider, "model": model, "url": url, "finish_reason": finish_reason}
    words |= {"response_model": response_model, "response_id": response_id}
    known.update({name: word for name, word in words.items() if word and isinstance(word, str)})
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    counts |= {"cache_read_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
    known.update({name: known.get(name, 0) + count for name, count in counts.items() if isinstance(count, int)})
