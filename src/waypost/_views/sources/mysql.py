"""MySQL and MariaDB as a source, through the binary log. Nothing is created on the server."""

import re
import sqlite3
import struct
import threading
from collections.abc import Collection, Generator, Iterator, Mapping

from waypost._errors import SourceError
from waypost._views.sources.mysql_binlog import FIRST_OFFSET, Binlog, Position
from waypost._views.sources.mysql_capture import Barriers, Capture
from waypost._views.sources.mysql_catalog import Catalog, check_server, read_rows
from waypost._views.sources.mysql_connection import Connection, Failure
from waypost._views.sources.protocol import Event, Gap, Row, Source, Table

_TABLE_CHANGED = 1412


class MySQLSource(Source):
    def __init__(self, url: str) -> None:
        self._url = url
        self._barriers = Barriers()
        self._lock = threading.Lock()
        self._kept: Connection | None = None

    def describe(self, tables: Collection[str]) -> dict[str, Table]:
        with Connection(self._url) as connection:
            check_server(connection)
            catalog = Catalog(connection, tables)
            if not connection.is_mariadb:
                _check_reload(connection)
            try:  # The one sure test of the right to read the log.
                Binlog(connection, Position(connection.end_of_log()[0], FIRST_OFFSET)).verify()
            except Gap as gap:
                raise SourceError(str(gap)) from None
        return {table: catalog.table(table) for table in tables}

    def scan(self, table: str, described: Table) -> Iterator[Row]:
        with Connection(self._url) as connection:
            connection.ask("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            catalog = Catalog(connection, [table])
            shape = catalog.shapes[catalog.watched[table]]
            yield from read_rows(connection, shape, shape.wanted(described))

    def capture(
        self, name: str, tables: Mapping[str, Table], position: str | None
    ) -> Generator[Event | None, None, None]:
        try:
            yield from Capture(self._url, tables, self._barriers).events(position)
        except Failure as failure:
            if failure.code == _TABLE_CHANGED:
                raise Gap("A table was altered as its snapshot began.") from None
            raise
        except (sqlite3.Error, OSError) as error:
            raise SourceError(f"The capture failed on this machine: {error}. Check the space in $TMPDIR.") from error
        except (LookupError, ValueError, struct.error) as error:
            raise Gap(f"The log holds an event that cannot be read ({type(error).__name__}).") from error

    def barrier(self, token: str) -> None:
        with self._lock:
            connection, self._kept = self._kept or Connection(self._url), None
            try:
                self._barriers.add(token, connection)
            except BaseException:
                connection.close()
                raise
            self._kept = connection

    def close(self) -> None:
        with self._lock:
            if self._kept:
                self._kept.close()
            self._kept = None


def _check_reload(connection: Connection) -> None:
    """Trying it would start a new log file."""
    if not any(
        re.match(r"GRANT [^`]*\b(RELOAD|ALL)\b[^`]* ON \*\.\* ", row[0]) for row in connection.ask("SHOW GRANTS")
    ):
        raise SourceError(
            f"A snapshot of the server at {connection.address} needs FLUSH BINARY LOGS. "
            f"Run: GRANT RELOAD ON *.* TO {connection.account};"
        )
