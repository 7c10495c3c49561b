"""A connection to a MySQL or MariaDB server that returns raw values and raises SourceError for every failure.

PyMySQL has no public way to request the binary log, or to abandon a streamed result without reading the rest of it.
So this module, and no other, uses its private `_execute_command`, `_sock` and `_result`. The tests of the MySQL
source go through each of them, and fail if they change.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any, Self, TypeAlias
from urllib.parse import parse_qsl, unquote, unquote_to_bytes, urlsplit

import pymysql
from pymysql.constants import COMMAND
from pymysql.cursors import SSCursor

from waypost._errors import SourceError
from waypost._views.sources.mysql import services

Place: TypeAlias = tuple[int, int]
"""The number of a binary log file, and an offset in it."""

_TIMEOUT_SECONDS = 20
# How long a consumer may pause, and so also how long a frozen one can keep a snapshot open.
_PAUSE_SECONDS = 600
_SESSION = (
    "SET character_set_results = binary, time_zone = '+00:00', sql_mode = '', sql_quote_show_create = 1, "
    f"sql_select_limit = {2**64 - 1}, net_write_timeout = {_PAUSE_SECONDS}, wait_timeout = {_PAUSE_SECONDS}"
)
_DENIED = (1044, 1045, 1142, 1143, 1227)


class Failure(SourceError):
    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code


def quoted(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def _options(url: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # the error's text may hold part of the password
        parts = urlsplit(url)
        given = dict(parse_qsl(parts.query, keep_blank_values=True))
        timeout = float(given.pop("timeout", _TIMEOUT_SECONDS))
        tls = given.keys() <= {"ssl_ca", "ssl_cert", "ssl_key"} or given == {"ssl_disabled": "true"}
        if parts.hostname and parts.path[1:] and "@" not in parts.path + parts.fragment and 0 < timeout < 1e6 and tls:
            return {
                "host": parts.hostname,
                "port": parts.port or 3306,
                "user": unquote(parts.username or ""),
                "password": unquote_to_bytes(parts.password or ""),
                "database": unquote(parts.path[1:]),
                **dict.fromkeys(("ssl_verify_cert", "ssl_verify_identity"), "ssl_ca" in given),
                **dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout),
                **given,
            }
    raise SourceError(
        "A MySQL source needs a URL like mysql://USER:PASSWORD@HOST:3306/DATABASE, with special characters "
        "percent-encoded. Its options are timeout=SECONDS, ssl_ca, ssl_cert, ssl_key and ssl_disabled=true."
    )


class Connection:
    def __init__(self, url: str) -> None:
        options = _options(url)
        self.database: str = options["database"]
        self.timeout_seconds: float = options["read_timeout"]
        self.address = f"{options['host']}:{options['port']}"
        try:
            self._driver: Any = pymysql.connect(**options, autocommit=True, use_unicode=False, init_command=_SESSION)
        except Exception as error:  # PyMySQL raises other types too, for a missing file or a peer that is not MySQL
            raise Failure(
                f"Cannot connect to the database {self.database} at {self.address}: {error}. "
                "Check the URL, that the server is running, and that the user may SELECT from that database."
            ) from None
        self._driver.decoders = {}
        self.is_mariadb = "MariaDB" in self._driver.get_server_info()
        self._status = "SHOW MASTER STATUS" if self.is_mariadb else "SHOW BINARY LOG STATUS"
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.ask(f"SET {'max_statement_time' if self.is_mariadb else 'max_execution_time'} = 0")
            ((account, folds_case, basedir, version),) = self.ask(
                "SELECT CURRENT_USER(), @@lower_case_table_names, @@basedir, @@version"
            )
            undo.pop_all()
        self.account = "@".join(map(quoted, account.rsplit("@", 1)))
        self._folds_case = folds_case != "0"
        self.service = services.recognised(basedir, version)
        self.how_to_log = self.service.logging if self.service else "Restart it with --log-bin."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._driver._result:
            self._driver._result.unbuffered_active = False  # otherwise the driver reads the remaining rows
        with contextlib.suppress(pymysql.Error):
            self._driver.close()

    def folded(self, name: str) -> str:
        """Returns the name of a table or database in the case in which this server compares it."""
        return name.lower() if self._folds_case else name

    def failure(self, code: object, text: object, right: str = "") -> Failure:
        fix = f" Run: GRANT {right} TO {self.account};" if right and code in _DENIED else ""
        return Failure(f"The server at {self.address} failed: {str(text).rstrip('.')}.{fix}", code)

    @contextlib.contextmanager
    def _translating(self, right: str = "") -> Iterator[None]:
        try:
            yield
        except (pymysql.Error, OSError) as error:
            code, text = error.args if len(error.args) == 2 else (None, error)
            raise self.failure(code, text or "the connection is closed", right) from None

    def ask(self, statement: str, *arguments: str, right: str = "") -> list[list[str]]:
        """Runs a statement, and returns every value as text and NULL as "".

        `right` is the privilege that the error should suggest granting if the server denies the statement.
        """
        with self._translating(right), self._driver.cursor() as cursor:
            cursor.execute(statement, arguments or None)
            return [[(value or b"").decode(errors="replace") for value in row] for row in cursor.fetchall()]

    def stream(self, statement: str) -> Iterator[tuple[bytes | None, ...]]:
        """Yields rows of raw bytes. Text is in its column's own character set, as it is in the log."""
        with self._translating():
            cursor = self._driver.cursor(SSCursor)
            try:
                cursor.execute(statement)
                yield from iter(cursor.read_next, None)
            finally:
                cursor.connection = None  # otherwise the cursor reads the remaining rows when it is collected

    def status(self) -> list[str]:
        """Returns the current log file, its length, and the databases that are included in and excluded from the
        log.
        """
        try:
            rows = self.ask(self._status, right="REPLICATION CLIENT ON *.*")
        except Failure as failure:
            if failure.code != 1064 or self._status == "SHOW MASTER STATUS":
                raise
            self._status = "SHOW MASTER STATUS"  # the statement's name before MySQL 8.2
            return self.status()
        if not rows:
            raise SourceError(f"The server at {self.address} keeps no binary log. {self.how_to_log}")
        return rows[0]

    def end_of_log(self) -> Place:
        file, offset, *_ = self.status()
        return int(file.rpartition(".")[2]), int(offset)

    def dump(self, file: str, offset: int, server_id: int) -> socket.socket:
        """Requests the log and returns the socket on which it arrives.

        The connection can run no statement afterwards.
        """
        with self._translating():
            request = struct.pack("<IHI", offset, 0, server_id) + file.encode()
            self._driver._execute_command(COMMAND.COM_BINLOG_DUMP, request)
        stream: socket.socket = self._driver._sock
        return stream
