"""A connection to a PostgreSQL source that never waits for ever, and raises SourceError for every failure."""

import selectors
from collections.abc import Generator, Iterator
from typing import Any, Self

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from waypost._errors import SourceError
from waypost._store.addresses import Server
from waypost._store.postgres import connections

SILENCE_SECONDS = 10.0
_TICK_SECONDS = 0.1
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "fallback_application_name": "waypost",
}
_SESSION = {
    # Values travel as text, whose format depends on these settings.
    "TimeZone": "UTC",
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "row_security": "off",  # a policy then fails the query instead of hiding rows
    "synchronous_commit": "on",  # logical decoding sees only what has been flushed
    "default_transaction_isolation": "read committed",
    "jit": "off",
    "lock_timeout": "0",
    # The consumer may pause at any point.
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "wal_sender_timeout": "2min",  # not 0, or a frozen maintainer would hold up the server's shutdown for ever
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "3",
    "tcp_keepalives_count": "3",
}
_COPYING = (pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH)


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class Refused(SourceError):
    """The server answered with an error."""

    sqlstate = ""


class Link:
    """One connection. Its generators yield None while they wait, and wait as long as the server is working."""

    def __init__(self, server: Server, **options: str) -> None:
        self._server = server
        try:
            given: dict[str, Any] = connections.parameters(server.conninfo, _DEFAULTS) | options
            self._connection = psycopg.connect(**given, autocommit=True)
        except (psycopg.Error, UnicodeError) as error:
            raise SourceError(self._says("cannot be reached", error) + " Check the URL, and that it is up.") from None
        self._raw = self._connection.pgconn
        self._silent_seconds = 0.0
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._raw.socket, selectors.EVENT_READ)
        self.version = self._raw.server_version
        try:
            self.pid: int = self.rows("SELECT pg_backend_pid()")[0][0]
            self._settle(given)
        except BaseException:
            self.close()
            raise

    def _settle(self, opened_with: dict[str, Any]) -> None:
        try:
            is_pooled = connections.is_pooled(self._connection, self.pid, opened_with)
        except psycopg.Error as error:
            raise self._lost(error) from None
        if is_pooled:
            raise SourceError(
                f"{self._server.shown} is a connection pooler. Give the URL of PostgreSQL itself, which a managed "
                "service may call its direct connection."
            )
        pairs = ", ".join(f"('{name}', '{value}')" for name, value in _SESSION.items())
        self.rows(
            f"SELECT set_config(name, value, false) FROM (VALUES {pairs}) AS wanted (name, value) "
            "WHERE current_setting(name, true) IS NOT NULL"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def rows(self, sql: str) -> list[Any]:
        """Runs SQL that should finish at once, and returns the rows of its last statement."""
        rows: list[Any] = []
        for _ in self._ask(sql, rows, is_patient=False):
            pass
        return rows

    def await_rows(self, sql: str) -> Generator[None, None, list[Any]]:
        """Like `rows`, for SQL that may take long. It yields None while it waits."""
        rows: list[Any] = []
        yield from self._ask(sql, rows, is_patient=True)
        return rows

    def messages(self) -> Iterator[bytes | None]:
        """Yields the messages of the COPY in progress, and None while it waits."""
        take = self._raw.get_copy_data
        try:
            while True:
                size, data = take(1)
                if size > 0:
                    yield bytes(data)
                elif size < 0:
                    break
                elif not self._hears(is_patient=True):
                    yield None
            yield from self._results([], is_patient=False)
        except psycopg.Error as error:
            raise self._lost(error) from None

    def tell(self, message: bytes) -> None:
        """Sends a message during COPY BOTH. Whatever the socket cannot take now is sent during the next wait."""
        try:
            self._raw.put_copy_data(message)
            self._raw.flush()
        except psycopg.Error as error:
            raise self._lost(error) from None

    def _ask(self, sql: str, rows: list[Any], is_patient: bool) -> Iterator[None]:
        try:
            self._raw.send_query(sql.encode())
            yield from self._results(rows, is_patient)
        except psycopg.Error as error:
            raise self._lost(error) from None

    def _results(self, rows: list[Any], is_patient: bool) -> Iterator[None]:
        while True:
            while self._raw.is_busy():
                if not self._hears(is_patient):
                    yield None
            if (result := self._raw.get_result()) is None or result.status in _COPYING:
                return
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                refusal = Refused(self._says("failed", error))
                refusal.sqlstate = error.sqlstate or ""
                self.close()  # it may be inside a transaction that has failed
                raise refusal
            loader = Transformer()
            loader.set_pgresult(result)
            rows[:] = loader.load_rows(0, result.ntuples, tuple)

    def _hears(self, is_patient: bool) -> bool:
        """Waits one tick for input and returns whether any came. Raises if the server has been silent for too long.

        Silence is counted in ticks rather than by the clock, so a pause of this process is not blamed on the server.
        """
        self._raw.flush()
        if self._selector.select(_TICK_SECONDS):
            self._raw.consume_input()
            self._silent_seconds = 0
            return True
        self._silent_seconds += _TICK_SECONDS
        if self._silent_seconds >= SILENCE_SECONDS:
            if not (is_patient and self._is_at_work()):
                raise self._lost(f"it has not answered for {SILENCE_SECONDS:g} seconds")
            self._silent_seconds = 0
        return False

    def _is_at_work(self) -> bool:
        """Asks on another connection whether the server is busy for this one.

        It is silent while it waits for a lock, or decodes a large transaction on other tables.
        """
        with Link(self._server) as other:
            waits = other.rows(f"SELECT wait_event_type FROM pg_stat_activity WHERE pid = {self.pid}")
        return waits not in ([], [("Client",)], [("Activity",)]) or bool(self._selector.select(0))

    def _lost(self, cause: object) -> SourceError:
        self.close()
        return SourceError(self._says("was lost", cause))

    def _says(self, what: str, cause: object) -> str:
        text = self._server.without_password(str(cause))
        return f"The source {self._server.shown} {what}: {' '.join(text.split()).rstrip('.')}."
