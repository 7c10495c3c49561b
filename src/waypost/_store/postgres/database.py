"""The PostgreSQL database behind a store, and its connections.

Work runs at READ COMMITTED, and first locks the row of the run that it changes. A transaction that is not safe to
repeat also inserts a receipt: a row with a random token. If the reply to COMMIT is lost, that row shows whether the
commit happened.
"""

import asyncio
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, TypeVar

import psycopg

from waypost._errors import StoreError
from waypost._store import schema
from waypost._store.addresses import Address, Server
from waypost._store.interface import POSTGRES, Absent, Busy, Indigestible, Transaction, Work
from waypost._store.postgres import failovers, risks, user_connection
from waypost._store.postgres.pipeline import Link, Rows, quoted
from waypost._store.tables import restores

T = TypeVar("T")

_READERS, _LENDERS = 4, 8
_REPLY_SECONDS = 60
_ON_LOOP_SECONDS = 3
"""The longest that an unreachable server may block an event loop."""
_IDLE_SECONDS = 5
"""The server ends a transaction that is silent for this long, so that a frozen process holds no lock."""
_LENT_SECONDS = 60
"""The same limit while the user's function has the connection."""
_LOCK_SECONDS = 30
_MOST_CONFLICTS = 12
_SAME_OUTAGE_SECONDS = 10
_CLOCK_SECONDS = 1

_CONFLICTS = ("40001", "40P01", "23505")
"""SQLSTATEs after which the work is run again: a serialization failure, a deadlock and a duplicate key."""
_LOSSES = ("08", "57P", "25P03", "25006", "53300")
"""Prefixes of the SQLSTATEs after which we reconnect: the server is gone, read-only or full, or has ended our session.
"""
_UNSUPPORTED = ("0A000", "42501", "42883", "55000", "58P01", "XX000")
_OPENING = (
    "SELECT CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE PRECISION), "
    "set_config('idle_in_transaction_session_timeout', ?, true), set_config('lock_timeout', ?, true), "
    "CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
)


_INHERITED: list[Link] = []
"""The parent's connections after a fork. They are kept here so that garbage collection never closes them."""


class Pool:
    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        self._connect = connect
        self._size = size
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._idle: list[Link] = []
        self._places = threading.Lock() if self._size == 1 else threading.Semaphore(self._size)
        self._closed = False

    def take(self, *, wait: bool = True) -> Link:
        """Returns a connection. With `wait=False`, raises Busy unless one is open and free."""
        if self._pid != os.getpid():  # after a fork, closing the parent's connections here would close them there too
            _INHERITED.extend(self._idle)
            self._reset()
        if not self._places.acquire(wait):
            raise Busy
        try:
            try:
                return self._idle.pop()
            except IndexError:
                if not wait:
                    raise Busy from None
            return self._connect()
        except BaseException:
            self._places.release()
            raise

    def give_back(self, link: Link) -> None:
        try:
            link.roll_back()
            if self._closed:
                link.close()
            elif not link.connection.closed:
                self._idle.append(link)
        finally:
            self._places.release()

    def drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle if self._pid == os.getpid() else ():
            link.close()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()


class _Reading(Transaction):
    __slots__ = ()

    dialect = POSTGRES


class _Transaction(_Reading):
    __slots__ = ("_link", "_schema", "wakes")

    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, link: Link, now: float, schema: str) -> None:
        self.execute, self.now, self._link, self._schema, self.wakes = link.execute, now, link, schema, False

    def lock(self, name: str) -> None:
        digest = blake2b(f"waypost {self._schema} {name}".encode(), digest_size=8).digest()
        self.execute("SELECT pg_advisory_xact_lock(?)", (int.from_bytes(digest, signed=True),))

    def wake(self) -> None:
        self.wakes = True

    def lend(self, body: Callable[[Any], Any], *, is_async: bool) -> Exception | None:
        # The function may have to wait for a frozen owner's locks, and our timeout would be recorded as its error.
        self.execute("SET LOCAL lock_timeout TO DEFAULT")
        if error := user_connection.lend(self._link, body, is_async=is_async):
            return error
        self.execute(_OPENING, _limits(_IDLE_SECONDS))  # the run's row is about to be locked
        return None


class Postgres:
    def __init__(self, address: Address, server: Server, *, create: bool) -> None:
        self._address = address
        self._server = server
        self._offset_seconds = 0.0
        self._clock_read_at = 0.0
        self._clock_skew_seconds = _skew_seconds()
        self._outage: tuple[float, float] | None = None
        """When the current outage began, and when a connection last failed in it."""
        self._channel = f"waypost{blake2b(server.schema.encode(), digest_size=8).hexdigest()}"
        plain = functools.partial(Link, server.conninfo, server.schema)
        # A plan that is prepared while a table is small is still used when it is large, so it must use indexes.
        own = functools.partial(plain, enable_seqscan="off", jit="off")
        self._writer, self._readers, self._lenders = Pool(own, 1), Pool(own, _READERS), Pool(plain, _LENDERS)
        self._close = weakref.finalize(self, _close_all, self._writer, self._readers, self._lenders)
        self._cluster, self._has_timelines, self._shows_recovery = "", False, False
        self._expected: str | None = None
        """What `failovers.watch` must find, once the store is set up."""
        self._patience_seconds = 0.0  # a server that is not there at the start is reported at once
        try:
            self.created = self._set_up(create)
        except BaseException:
            self.close()
            raise
        self._patience_seconds = server.reconnect_seconds if create else min(server.reconnect_seconds, 10)

    def now(self) -> float:
        return time.time() + self._offset_seconds

    def _set_up(self, create: bool) -> bool:
        version = self.found_format = self._write_without_receipt(self._version)
        if not version and not create:
            raise Absent(f"There is no store at {self._address}; name one with --store or $WAYPOST_STORE.")
        self._cluster = self._answer_to(failovers.CLUSTER) or failovers.UNKNOWN
        self._has_timelines = self._answer_to(failovers.TIMELINE) != ""
        self._shows_recovery = self._answer_to(failovers.HAS_CAUGHT_UP) != ""
        if version < len(schema.CHANGES):
            if not create:  # it is only read, through `older_formats.Older`
                return False
            self.found_format = self._write_without_receipt(self._migrate)
        self._expected = failovers.expected(self.read(restores.lineage, snapshot=False), self._cluster)
        return not self.found_format

    def _answer_to(self, sql: str) -> str | None:
        """Returns the query's one value, or an empty string if the server does not support or allow it, as managed ones
        may not.
        """

        def ask(link: Link) -> str | None:
            try:
                answer: str | None = link.execute(sql).fetchone()[0]
            except psycopg.Error as error:
                if error.sqlstate not in _UNSUPPORTED:
                    raise
                return ""
            return answer

        return self._with_retries(self._writer, ask, self._patience_seconds)

    def _notice(self, tx: Transaction) -> str:
        if self._cluster != failovers.UNKNOWN:  # the address may lead to another cluster by now
            (self._cluster,) = tx.execute(failovers.CLUSTER).fetchone()
        lineage = failovers.notice(tx, self._cluster, self._has_timelines, self._shows_recovery)
        return failovers.expected(lineage, self._cluster)

    def _write_without_receipt(self, work: Work[T]) -> T:
        """For setting the store up, when the table of receipts may not exist yet."""
        return self._with_retries(self._writer, lambda link: self._commit(link, work, None, 60), self._patience_seconds)

    def _version(self, tx: Transaction) -> int:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'waypost_schema'"
        exists = tx.execute(sql, (self._server.schema,)).fetchone()
        return schema.stored_version(tx, str(self._address)) if exists else 0

    def _migrate(self, tx: Transaction) -> int:
        tx.lock("migration")
        version = self._version(tx)  # again, as another process may have migrated it meanwhile
        if (encoding := tx.execute("SELECT current_setting('server_encoding')").fetchone()[0]) != "UTF8":
            raise StoreError(f"The store {self._address} needs a database with the encoding UTF8, not {encoding}.")
        if not tx.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (self._server.schema,)).fetchone():
            tx.execute(f"CREATE SCHEMA {quoted(self._server.schema)}")
        schema.migrate(tx, version)
        self._notice(tx)
        return version

    def read(self, work: Work[T], *, snapshot: bool = True) -> T:
        on_loop = _is_on_event_loop()

        def attempt(link: Link) -> T:
            link.reply_seconds = _ON_LOOP_SECONDS if on_loop and not snapshot else _REPLY_SECONDS
            if snapshot:
                link.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return work(_Reading(link.execute, self.now()))

        patience = min(self._patience_seconds, _ON_LOOP_SECONDS) if on_loop else self._patience_seconds
        return self._with_retries(self._readers, attempt, patience)

    def write(self, work: Work[T], *, wait: bool = True) -> T:
        if wait:
            return self._write(self._writer, work, _IDLE_SECONDS)
        if not getattr(work, "repeatable", False):  # other work cannot be abandoned half-way and retried on a thread
            raise Busy
        link = self._writer.take(wait=False)
        try:
            link.reply_seconds = _ON_LOOP_SECONDS
            return self._commit(link, work, None, _IDLE_SECONDS)
        except psycopg.Error:
            raise Busy from None
        finally:
            self._writer.give_back(link)

    def write_apart(self, work: Work[T]) -> T:
        return self._write(self._lenders, work, _LENT_SECONDS)

    def _write(self, pool: Pool, work: Work[T], idle_seconds: float) -> T:
        doubts: list[tuple[str, T]] = []
        limit_seconds = idle_seconds

        def attempt(link: Link) -> T:
            nonlocal limit_seconds
            link.reply_seconds = _REPLY_SECONDS
            if doubts and self._was_committed(link, doubts[0][0]):
                return doubts[0][1]
            doubts.clear()
            began = time.monotonic()
            try:
                return self._commit(link, work, doubts, limit_seconds)
            except psycopg.Error:
                if not link.connection.closed:  # the server has answered with an error, so nothing was committed
                    doubts.clear()
                elif time.monotonic() - began >= limit_seconds:  # the work may be slow rather than frozen
                    limit_seconds = min(limit_seconds * 4, idle_seconds * 64)
                raise

        try:
            return self._with_retries(pool, attempt, self._patience_seconds)
        except StoreError as error:
            if doubts and not isinstance(error, Indigestible):
                raise StoreError(f"{error} The last change may or may not have been committed.") from None
            raise

    def _commit(self, link: Link, work: Work[T], doubts: list[tuple[str, T]] | None, idle_seconds: float) -> T:
        """Runs `work`. If the server is not the one on record, as after a failover, that is recorded first."""
        expected = self._expected
        try:
            return self._transact(link, work, doubts, idle_seconds, expected)
        except psycopg.Error as error:
            if error.sqlstate != failovers.CHANGED or expected is None:
                raise
        link.roll_back()
        self._expected = self._transact(link, self._notice, None, _LENT_SECONDS, None)
        if doubts:
            doubts.clear()
        return self._transact(link, work, doubts, idle_seconds, self._expected)

    def _transact(
        self, link: Link, work: Work[T], doubts: list[tuple[str, T]] | None, idle_seconds: float, expected: str | None
    ) -> T:
        link.first_trip, link.has_written, receipt = None, False, None
        link.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        opening = link.execute(_OPENING, _limits(idle_seconds))
        if expected is not None:
            link.execute(failovers.watch(self._has_timelines), (expected,))
        if abs((skew_seconds := _skew_seconds()) - self._clock_skew_seconds) > _CLOCK_SECONDS:
            link.flush()  # our clock has been set, or the machine has slept
            self._clock_read_at = 0.0
            self._set_clock(link, opening)
            self._clock_skew_seconds = skew_seconds
        tx = _Transaction(link, self.now(), self._server.schema)
        result = work(tx)
        if tx.wakes:
            link.execute("SELECT pg_notify(?, '')", (self._channel,))
        if doubts is not None and link.has_written:
            if link.owes_answers:  # a receipt cannot recover results that are lost with the commit's reply
                link.flush()
            receipt = os.urandom(12).hex()
            link.execute("DELETE FROM waypost_receipts WHERE token = ?", (link.receipt,))
            link.execute("INSERT INTO waypost_receipts VALUES (?, 1, ?)", (receipt, tx.now))
            doubts.append((receipt, result))
        if link.first_trip or link.has_written or not link.is_pinned or self._is_clock_old():
            link.execute("COMMIT")
        else:  # everything goes in one round trip, which is a transaction without BEGIN and COMMIT
            link.unsend(2 + (expected is not None))
        link.flush()
        link.receipt = receipt or link.receipt
        self._set_clock(link, opening)
        return result

    def _was_committed(self, link: Link, receipt: str) -> bool:
        """Whether the transaction with this receipt was committed.

        If it is still running, this waits for it. If it has yet to reach the server, the row inserted here makes it
        fail.
        """
        sql = (
            "INSERT INTO waypost_receipts AS old VALUES (?, 0, ?) "
            "ON CONFLICT (token) DO UPDATE SET committed = old.committed RETURNING committed"
        )
        return bool(
            self._commit(link, lambda tx: tx.execute(sql, (receipt, tx.now)).fetchone()[0], None, _IDLE_SECONDS)
        )

    def _is_clock_old(self) -> bool:
        return abs(time.time() - self._clock_read_at) > _CLOCK_SECONDS

    def _set_clock(self, link: Link, opening: Rows) -> None:
        """Adjusts our offset from the server's clock, by the least that puts the server's reading within that round
        trip.
        """
        if opening.result is not None and link.first_trip and self._is_clock_old():
            reading, (sent_at, answered_at) = opening.fetchone()[0], link.first_trip
            self._offset_seconds = min(max(self._offset_seconds, reading - answered_at), reading - sent_at)
            self._clock_read_at = answered_at

    def _with_retries(self, pool: Pool, attempt: Callable[[Link], T], patience_seconds: float) -> T:
        """Retries after a conflict, and after a lost connection for up to `patience_seconds`."""
        losses = conflicts = 0
        began = time.monotonic()
        while True:
            link = None
            try:
                result = attempt(link := pool.take())
                self._outage = None
                return result
            except psycopg.Error as error:
                state = error.sqlstate or ""
                if state in _CONFLICTS and (conflicts := conflicts + 1) < _MOST_CONFLICTS:
                    continue
                if not (state.startswith(_LOSSES) or (not state and isinstance(error, psycopg.OperationalError))):
                    raise self._explained(error) from None
                if link:
                    link.close()
                pool.drop_idle()
                losses += 1
                if losses > 1:
                    since, met_at = self._outage or (began, began)
                    began = min(began, since) if began - met_at < _SAME_OUTAGE_SECONDS else began
                    self._outage = began, time.monotonic()
                if time.monotonic() - began >= patience_seconds and (losses > 1 or not link):
                    raise self._explained(error) from None
            finally:
                if link:
                    pool.give_back(link)
            time.sleep(min(0.005 * (2 ** min(losses, 8) - 2), 0.5))

    def _explained(self, error: psycopg.Error) -> StoreError:
        cause = " ".join((error.diag.message_primary or str(error)).split("\n")[0].split()).rstrip(".")
        cause = self._server.without_password(cause)
        state = error.sqlstate or ""
        if state == "42501":
            return StoreError(
                f"The store {self._address} is closed to this user: {cause}. It needs CREATE on the schema "
                f"{self._server.schema} (or on the database, if that is new) to set the store up, "
                "and afterwards USAGE and all rights on its tables."
            )
        if state.startswith(("22", "23", "54")):
            return Indigestible(f"The store {self._address} refused a write: {cause}.")
        if isinstance(error, psycopg.ProgrammingError) and not state:
            return StoreError(f"The URL of the store {self._address} is not valid: {cause}.")
        return StoreError(f"The store {self._address} {'failed' if state else 'cannot be reached'}: {cause}.")

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        while not stop.is_set():
            with contextlib.suppress(psycopg.Error), self._listening() as link:
                if link.pooled:  # a notification would go to the pooler's next client of that server connection
                    return
                link.execute(f"LISTEN {self._channel}")
                link.flush()
                wake()
                while not stop.is_set():
                    if link.is_notified(0.2):
                        wake()
            stop.wait(0.5)

    def _listening(self) -> "contextlib.closing[Link]":
        return contextlib.closing(Link(self._server.conninfo, self._server.schema))

    def scrub(self) -> None:
        """The server's files and its log are out of our reach."""

    def examine(self) -> list[tuple[str, str]]:
        return self.read(lambda tx: [("warning", text) for text in risks.warnings(tx, self._has_timelines)])

    def is_own(self, error: Exception) -> bool:
        return isinstance(error, psycopg.Error)

    def close(self) -> None:
        self._close()


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _skew_seconds() -> float:
    return time.time() - time.monotonic()


def _limits(idle_seconds: float) -> tuple[int, int]:
    """The parameters of `_OPENING`."""
    return int(idle_seconds * 1000), int(_LOCK_SECONDS * 1000)


def _close_all(*pools: Pool) -> None:
    for pool in pools:
        pool.close()
