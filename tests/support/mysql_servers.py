"""Real MariaDB and MySQL servers for tests and benchmarks, with the binary log that a capture needs."""

import secrets
import signal
from urllib.parse import quote

import pymysql
from pymysql.constants import CLIENT

from support.servers import _Server, find


class _Mysqld(_Server):
    """A new server. `settings` are options of its command line, and a change to them holds from the next `start`."""

    _STOP, _ABORT = signal.SIGTERM, signal.SIGKILL

    def __init__(self, settings=None, directory=None):
        super().__init__(secrets.token_hex(12), directory)
        self._program = find(type(self).__name__.lower())
        self.settings = {
            "bind_address": "127.0.0.1",
            "socket": "socket",
            "server_id": 1,
            "log_bin": "binlog",
            "binlog_format": "ROW",
            "binlog_row_metadata": "FULL",
            "sync_binlog": 0,
            "innodb_flush_log_at_trx_commit": 2,
            "character_set_server": "utf8mb4",
            "performance_schema": "OFF",
            **dict(self._SETTINGS),
            **(settings or {}),
        }

    def url(self, database="mysql", user="root", password=None, port=None):
        """A URL for the superuser, unless told otherwise. Give a relay's `port` to go through it."""
        password = self.password if password is None else password
        user, password, database = (quote(part, safe="") for part in (user, password, database))
        return f"mysql://{user}:{password}@127.0.0.1:{port or self.port}/{database}"

    def connect(self, database="mysql"):
        """A session of the superuser, which commits each statement and takes several at once."""
        return pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user="root",
            password=self.password,
            database=database,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            ssl_disabled=True,
        )

    def sql(self, statements, database="mysql"):
        """Runs statements as the superuser in a session of their own, and returns the rows of the last."""
        with self.connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(statements)
            while cursor.nextset():
                pass
            return list(cursor.fetchall())

    def new_database(self):
        """Creates an empty database and returns its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def _options(self):
        places = {"basedir": self._program.parents[1], "datadir": self.directory / "data", "tmpdir": self.directory}
        settings = places | self.settings
        return self._program, "--no-defaults", *(f"--{name}={value}" for name, value in settings.items())

    def _initialize(self, how, script):
        self._write("setup.sql", script)
        if self._spawn("sh", "-c", 'exec "$@" < setup.sql', "sh", *self._options(), "--skip-log-bin", *how).wait() != 0:
            raise self._failure("make its data directory")

    def _command(self):
        return *self._options(), f"--port={self.port}"

    def _ready(self):
        try:
            return bool(self.sql("SELECT 1"))
        except pymysql.OperationalError:
            return False


class MariaDB(_Mysqld):
    _SETTINGS = (("innodb_log_file_size", "16M"), ("innodb_use_native_aio", "OFF"))

    def _prepare(self):
        self._spawn("mkdir", "data").wait()
        tables = (self._program.parents[1] / "share/mysql/mysql_system_tables.sql").read_text()
        self._initialize(
            ["--bootstrap"],
            f"CREATE DATABASE mysql;\nUSE mysql;\n{tables}\nFLUSH PRIVILEGES;\n"
            f"GRANT ALL ON *.* TO root@'%' IDENTIFIED BY '{self.password}' WITH GRANT OPTION;\n",
        )


class MySQL(_Mysqld):
    _SETTINGS = (("loose_mysqlx", "OFF"), ("innodb_redo_log_capacity", "16M"), ("innodb_doublewrite", "OFF"))

    def _prepare(self):
        self._initialize(
            ["--initialize-insecure", f"--init-file={self.directory}/setup.sql"],
            f"RENAME USER root@localhost TO root@'%';\nALTER USER root@'%' IDENTIFIED BY '{self.password}';\n",
        )
