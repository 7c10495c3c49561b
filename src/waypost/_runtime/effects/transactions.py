"""`@app.transaction`: an effect on the store's own database. It commits with its record, so it is never in doubt."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from waypost._errors import UsageError
from waypost._journal import ledger
from waypost._journal.records import Call
from waypost._journal.states import Kind, State
from waypost._runtime.declarations.effect import Sendable, lent
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import BLOCKING, Driver, Outcome
from waypost._runtime.effects import fakes
from waypost._runtime.execution import context
from waypost._runtime.execution.execution import Execution
from waypost._store.interface import Transaction, Work
from waypost._store.tables import calls


class _RolledBack(Exception):
    """Rolls the transaction back. `error` is the function's, or None if the call turned out not to be sendable."""

    def __init__(self, error: Exception | None) -> None:
        self.error = error


class TransactionCall:
    """Runs a transaction's function and commits its writes with its record.

    `intend` records the call's next state, as for any effect, and the writes are kept only if that state is `sending`.
    If it is not, or if the function raises, they are rolled back and a second transaction records the outcome.
    """

    def __init__(
        self,
        execution: Execution,
        definition: Sendable,
        arguments: Callable[[], Arguments],
        intend: Work[Call | None],
        inside: context.Inside,
    ) -> None:
        self.error: Exception | None = None
        self._execution = execution
        self._definition = definition
        self._arguments = arguments
        self._intend = intend
        self._inside = inside

    async def commit(self, driver: Driver) -> Call | None:
        execution, subject = self._execution, f"the transaction {self._definition.name}"
        await fakes.bar(driver, execution, subject)
        if execution.unsaved:  # commit queued writes first, so that a rollback cannot lose them
            await execution.write(driver, bool, "the values before a transaction")
        work: Work[Call | None] = self._with_function
        while True:
            execution.environment.point("before commit", subject)
            try:
                call = await execution.offload(driver, functools.partial(execution.store.database.write_apart, work))
            except _RolledBack as undone:
                self.error = undone.error
                work = self._without_function if work == self._with_function else self._with_function
            else:
                execution.environment.point("after commit", subject)
                return call

    def _with_function(self, tx: Transaction) -> Call:
        """The epoch check comes after the function, because it locks the run's row and would block lease renewals."""
        stored: list[bytes | None] = []
        loan = context.Loan(tx)
        try:
            error = tx.lend(
                lambda connection: stored.append(self._call(connection, loan)), is_async=self._definition.is_async
            )
        finally:
            loan.tx = None
        if error:
            raise _RolledBack(error)
        call = self._checked_intent(tx)
        if call is None or call.state is not State.SENDING:
            raise _RolledBack(None)
        for finish in loan.numbered:
            finish(tx, call.number)
        return self._conclude(tx, ledger.sent(call, tx.now, stored[0]))

    def _without_function(self, tx: Transaction) -> Call | None:
        call = self._checked_intent(tx)
        if call is None or call.state is not State.SENDING:
            return call
        if self.error is None:  # whatever prevented the call has gone, so run the function again
            raise _RolledBack(None)
        outcome = self._definition.home.codec.store_error(self.error)
        return self._conclude(tx, ledger.rejected(call, tx.now, None, outcome, rolled_back=True))

    def _checked_intent(self, tx: Transaction) -> Call | None:
        self._execution.lease.check_epoch(tx, progress=True)
        return self._intend(tx)

    def _conclude(self, tx: Transaction, call: Call) -> Call:
        calls.update(tx, self._execution.run_id, self._execution.lease.place(call))
        return call

    def _call(self, connection: Any, loan: context.Loan) -> bytes | None:
        """Runs the function and returns its encoded result.

        A result that cannot be stored must roll the writes back.
        """
        definition = self._definition

        def call() -> Any:
            context.place.set(self._inside._replace(loan=loan))
            lent.set(connection)
            result = definition.body(self._arguments())
            if definition.is_async:  # use a new event loop, because the caller's may be waiting for the store
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(contextvars.copy_context().run, asyncio.run, result).result()
            if inspect.iscoroutine(result):
                result.close()
                raise UsageError(f"{definition.name} is a plain `def` that returned a coroutine; use `async def`.")
            return result

        async def watched() -> Outcome:
            return Outcome(contextvars.copy_context().run(call))

        watcher = self._execution.watcher
        span = watcher and watcher.call(self._execution.run_id, definition.kind, definition, self._arguments())
        result = BLOCKING.run(span.around(watched())).value if span else contextvars.copy_context().run(call)
        return None if definition.kind == Kind.UNDO else definition.store_result(result)[0]
