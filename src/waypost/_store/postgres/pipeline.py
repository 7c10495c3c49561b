"""One connection to PostgreSQL, driven through libpq's pipeline mode.

A statement is sent only when a result is asked for or its transaction ends, so most share a round trip.
"""

import contextlib
import functools
import itertools
import selectors
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

from waypost._store.interface import REPEATABLE
from waypost._store.postgres import connections

_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
    "fallback_application_name": "waypost",
}
_SESSION = {
    "default_transaction_isolation": "read committed",
    # Without these, the locks of a machine that has vanished could be held for hours.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "3",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
_ENDINGS = (b"COMMIT", b"ROLLBACK")
"""These are never prepared under a name.

The server runs them even after an error, when we have stopped tracking which statements it has prepared.
"""
_MOST_PREPARED = 500
_MOST_PENDING = 2000
_PACKET_BYTES = 8000
"""libpq buffers this much before it sends without a sync message.

The server's timeout for an idle transaction runs only from a sync to the end of the next message. So we end each packet
with a sync. Otherwise a process that froze in the middle of a round trip would keep its locks for as long as it stayed
frozen. That can still happen in the instant between a larger statement and its sync, or while the socket is full.
"""
_FAILED, _SKIPPED, _SYNC = map(
    int, (pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_ABORTED, pq.ExecStatus.PIPELINE_SYNC)
)
_names = itertools.count()


class Statement(NamedTuple):
    text: bytes
    name: bytes
    writes: bool
    """Whether sending it twice could differ from sending it once."""


@functools.lru_cache(2 * _MOST_PREPARED)
def translate(sql: str, schema: str) -> Statement:
    """Fills in the two placeholders of the SQL that both databases share.

    Each `?` becomes `$1`, `$2` and so on, because no parameter marker works in both drivers. Each word that starts with
    `waypost_` is qualified with the store's schema, unless it names an index. A search path cannot do that job: a
    pooler would not keep it, the user's own transactions share our connections, and triggers run under the caller's.
    """
    first, *others = sql.split("?")
    words = (first + "".join(f"${number}{text}" for number, text in enumerate(others, 1))).split(" ")
    text = " ".join(
        f"{quoted(schema)}.{word}" if word.startswith("waypost_") and before != "INDEX" else word
        for before, word in itertools.pairwise(["", *words])
    )
    writes = not sql.startswith(("SELECT", "BEGIN", "COMMIT", REPEATABLE))
    return Statement(text.encode(), b"waypost%d" % next(_names), writes)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Rows:
    __slots__ = ("_link", "result")

    def __init__(self, link: "Link") -> None:
        self._link = link
        self.result: Any = None

    def _ready(self) -> Any:
        if self.result is None:
            self._link.flush()
        return self.result

    @property
    def rowcount(self) -> int:
        return self._ready().command_tuples or 0

    @property
    def description(self) -> list[tuple[str]]:
        result = self._ready()
        return [(result.fname(column).decode(),) for column in range(result.nfields)]

    def fetchall(self) -> list[Any]:
        result = self._ready()
        if not (count := result.ntuples):
            return []
        # What nearly every step's epoch check returns.
        if count == result.nfields == 1 and result.get_value(0, 0) is None:
            return [(None,)]
        loader = Transformer()  # a new one, as another thread may be using the link by now
        loader.set_pgresult(result)
        return loader.load_rows(0, count, tuple)

    def fetchone(self) -> Any:
        return next(iter(self.fetchall()), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())


class _Pending(NamedTuple):
    statement: Statement
    values: list[bytes | None]
    formats: list[bool]
    size_bytes: int
    rows: Rows


class Link:
    """A connection that queues statements, and sends them together when a result is needed."""

    def __init__(self, conninfo: str, schema: str, **settings: str) -> None:
        try:
            options = connections.parameters(conninfo, _DEFAULTS)
            self.connection = psycopg.connect(**options, autocommit=True, prepare_threshold=None)
        except UnicodeError:
            raise psycopg.ProgrammingError("its host is not a possible name") from None
        self.reply_seconds = 10.0
        """How long the server may be silent before the connection counts as lost."""
        self.receipt: str | None = None
        """The receipt of its last commit, which the next commit deletes."""
        self.first_trip: tuple[float, float] | None = None
        """The start and end times of the first flush since this was set to None."""
        self.has_written = False
        """Whether a statement that is not repeatable has been queued since this was set to False."""
        self._schema = schema
        self._raw = self.connection.pgconn
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self._raw.socket, selectors.EVENT_READ)
        self._socket = self._raw.socket
        self._pending: list[_Pending] = []
        self._pending_bytes = 0
        self._prepared: set[bytes] = set()
        self.pooled = True
        self.is_pinned = False
        """Whether the session's own settings ensure durable commits at READ COMMITTED, whatever the server's defaults.
        """
        try:
            pid, commit = self.execute("SELECT pg_backend_pid(), current_setting('synchronous_commit')").fetchone()
            self.pooled = connections.is_pooled(self.connection, pid, options)
            if not self.pooled:  # behind a pooler, no setting outlasts a transaction
                self._configure(_SESSION | settings, commit)
        except BaseException:
            self.close()
            raise

    def _configure(self, settings: dict[str, str], commit: str) -> None:
        self.is_pinned = commit != "local"  # an operator must be able to change `local` when adding a standby
        if self.is_pinned:
            settings["synchronous_commit"] = "on" if commit == "off" else commit
        for setting in settings.items():
            self.execute("SELECT set_config(?, ?, false)", setting)
        self.flush()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Rows:
        rows, statement = Rows(self), translate(sql, self._schema)
        values = [value if value is None or type(value) is bytes else str(value).encode() for value in parameters]
        size_bytes = 64 + 6 * len(values) + sum(map(len, filter(None, values)))
        if statement.name not in self._prepared:
            size_bytes += len(statement.text)
        # A round trip can be cut into packets only once its transaction is open. The first three statements open it.
        if self._pending_bytes + size_bytes > _PACKET_BYTES and len(self._pending) > 3 and not self.in_transaction:
            self.flush()
        self.has_written |= statement.writes
        formats = [type(value) is bytes for value in parameters]
        self._pending.append(_Pending(statement, values, formats, size_bytes, rows))
        self._pending_bytes += size_bytes
        if len(self._pending) >= _MOST_PENDING:
            self.flush()
        return rows

    @property
    def in_transaction(self) -> bool:
        return self._raw.transaction_status != pq.TransactionStatus.IDLE

    @property
    def owes_answers(self) -> bool:
        """Whether a repeatable statement is pending. Its result may be read after the commit."""
        return any(statement.text.startswith(REPEATABLE.encode()) for statement, *_ in self._pending)

    def unsend(self, count: int) -> None:
        """Removes the first `count` statements from the queue."""
        del self._pending[:count]

    def flush(self) -> None:
        """Sends what is pending, and raises the first error."""
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        try:
            sent_at = time.time()
            error = self._receive(*self._send(pending))
            self.first_trip = self.first_trip or (sent_at, time.time())
        except BaseException:
            self.close()  # the state of the protocol is unknown
            raise
        if error:
            raise error

    def _send(self, pending: list[_Pending]) -> tuple[list[Rows | bytes], int]:
        """Returns what to do with each result to come, and the number of syncs that were sent.

        Each item is the `Rows` that the result belongs to, or the name of a statement that it confirms as prepared.
        """
        raw, preparing, may_cut = self._raw, set(), self.in_transaction
        awaited: list[Rows | bytes] = []
        syncs, packet_bytes = 1, 0
        raw.enter_pipeline_mode()
        for (text, name, _), values, formats, size_bytes, rows in pending:
            if may_cut and packet_bytes and packet_bytes + size_bytes > _PACKET_BYTES:
                raw.pipeline_sync()
                syncs, packet_bytes = syncs + 1, 0
            packet_bytes += size_bytes
            is_large = may_cut and size_bytes > _PACKET_BYTES
            if name not in self._prepared and name not in preparing:
                if self.pooled or text in _ENDINGS or len(self._prepared) >= _MOST_PREPARED:
                    name = b""  # an unnamed statement lasts until the next unnamed one
                raw.send_prepare(name, text)
                preparing.add(name)
                awaited.append(name)
                if is_large:
                    raw.pipeline_sync()
                    syncs += 1
            raw.send_query_prepared(name, values, formats)
            if is_large:
                raw.pipeline_sync()
                syncs, packet_bytes = syncs + 1, 0
            awaited.append(rows)
        raw.pipeline_sync()
        while raw.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._await_server()
            self._selector.modify(self._socket, selectors.EVENT_READ)
        return awaited, syncs

    def _receive(self, awaited: list[Rows | bytes], syncs: int) -> psycopg.Error | None:
        raw, error, targets = self._raw, None, iter(awaited)
        while True:
            while raw.is_busy():
                self._await_server()
            if (result := raw.get_result()) is None:
                if raw.status == pq.ConnStatus.BAD:
                    raise error or psycopg.OperationalError("the connection is lost")
            elif (status := result.status) == _SYNC:
                if not (syncs := syncs - 1):
                    raw.exit_pipeline_mode()
                    return error
            elif status == _FAILED:
                error = error or psycopg.errors.error_from_result(result)
            elif error is None and status != _SKIPPED:
                if isinstance(target := next(targets), Rows):
                    target.result = result
                elif target:
                    self._prepared.add(target)

    def _await_server(self) -> None:
        if not self._selector.select(self.reply_seconds):
            raise psycopg.OperationalError(f"the server has not answered for {self.reply_seconds:g} seconds")
        self._raw.consume_input()

    def is_notified(self, seconds: float) -> bool:
        if self._selector.select(seconds):
            self._raw.consume_input()
        return bool(list(iter(self._raw.notifies, None)))

    def roll_back(self) -> None:
        self._pending, self._pending_bytes = [], 0
        with contextlib.suppress(psycopg.Error):
            if not self.connection.closed and self.in_transaction:
                self.execute("ROLLBACK")
                self.flush()

    def close(self) -> None:
        self.connection.close()
