"""What a SQL database must provide to be a store, and what a unit of work sees of it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import Event
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from waypost._errors import StoreError

T = TypeVar("T")

REPEATABLE = "/* repeatable */ "
"""The prefix of a statement that is safe to send again if its reply is lost."""
NOT_YOURS = "A transaction's function must not commit, roll back or close: return to commit, and raise to roll back."


class Dialect(NamedTuple):
    """The differences between SQLite and PostgreSQL that shared code has to know about."""

    name: str
    has_one_writer: bool
    """A write transaction locks the whole database, so it needs no other locks and keeps other writers waiting."""
    pipelined: bool
    """Statements are sent only when a result is read, so several can share one round trip."""
    has_own_clock: bool
    """Times come from the server, and not from the clock of this process."""
    keeps_deleted_rows: bool
    """Deleted rows stay in files and logs that Waypost cannot erase."""
    is_one_file: bool
    """The whole database can be copied to a file by `Store.copy_to`. A server has its own tools for that."""

    among: str
    """Follows a column, and tests whether its value is in a parameter that holds a JSON array of integers."""
    among_texts: str
    """The same as `among`, for a JSON array of strings."""
    numbers: str
    """A parameter that holds a JSON array of integers, as a table with the column `value`."""
    key_lines: str
    """Aggregates the column `key` into one text, with a line for each row."""
    bytewise: str
    """Follows a text column, so that it is compared byte by byte whatever the database's locale."""
    as_json: str
    """A template that gives a text column the database's type for JSON."""
    bytes_as_text: str
    """A template that converts ASCII bytes to text."""
    schema_words: Mapping[str, str]
    """Migrations are written for SQLite. These are their words that this database spells differently."""


SQLITE = Dialect(
    name="sqlite",
    has_one_writer=True,
    pipelined=False,
    has_own_clock=False,
    keeps_deleted_rows=False,
    is_one_file=True,
    among="IN (SELECT value FROM json_each(?))",
    among_texts="IN (SELECT value FROM json_each(?))",
    numbers="json_each(?)",
    key_lines="group_concat(key, char(10))",
    bytewise="COLLATE BINARY",
    as_json="{}",
    bytes_as_text="CAST({} AS TEXT)",
    schema_words={},
)
POSTGRES = Dialect(
    name="postgres",
    has_one_writer=False,
    pipelined=True,
    has_own_clock=True,
    keeps_deleted_rows=True,
    is_one_file=False,
    among="= ANY(CAST(translate(?, '[]', '{}') AS BIGINT[]))",
    among_texts="IN (SELECT json_array_elements_text(CAST(? AS JSON)))",
    numbers="unnest(CAST(translate(?, '[]', '{}') AS BIGINT[])) AS numbers (value)",
    key_lines="string_agg(key, chr(10))",
    bytewise='COLLATE "C"',
    as_json="CAST({} AS JSON)",
    bytes_as_text="encode({}, 'escape')",
    schema_words={" BLOB": " BYTEA", " COLLATE BINARY": ' COLLATE "C"', " WITHOUT ROWID": ""},
)


class Column(NamedTuple):
    table: str
    name: str
    alias: str | None
    unless: str | None

    @property
    def sql(self) -> str:
        name = f"{self.alias}.{self.name}" if self.alias else self.name
        return f"CASE WHEN {self.unless} THEN NULL ELSE {name} END" if self.unless else name


class Columns:
    """Declares which columns a statement's results or parameters are, in order.

    A statement that reads or writes an encrypted column needs one, because that is how a store with keys knows what to
    decrypt and encrypt. Make it once, as a constant:

        _EVENT = Columns("waypost_history", "run number event")

        tx.select(_EVENT, "FROM waypost_history WHERE run = ?", (run_id,))
        tx.insert(_EVENT, (run_id, number, event))

    A ciphertext is bound to the primary key of its row, so the columns of a write must include that key. For a join,
    add the columns of the two tables with `+`.
    """

    def __init__(self, table: str, names: str, *, alias: str | None = None, unless: Mapping[str, str] = {}) -> None:
        """`names` are separated by spaces. A SELECT can also have `NULL` among them, or `*` alone.

        `alias` is the table's name in the FROM clause, for when a column's name alone would be ambiguous. `unless` maps
        a column to a SQL condition under which a SELECT gives NULL in its place.
        """
        self.table = table
        self._hold(tuple(Column(table, name, alias, unless.get(name)) for name in names.split()))

    def _hold(self, each: tuple[Column, ...]) -> None:
        self.each = each
        self.names = [column.name for column in each]
        self.sql = ", ".join(column.sql for column in each)
        self.insert_sql = f"INSERT INTO {self.table} ({self.sql}) VALUES ({', '.join('?' * len(each))})"

    def __add__(self, other: "Columns") -> "Columns":
        both = Columns(self.table, "")
        both._hold(self.each + other.each)
        return both


columns_of = functools.lru_cache(256)(Columns)
"""`Columns` for names that are known only at run time."""


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    @property
    def description(self) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Execute(Protocol):
    def __call__(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows: ...


class Transaction:
    """A transaction on SQLite, without encryption. Subclasses add PostgreSQL's locks, and encryption."""

    __slots__ = ("execute", "now")

    dialect = SQLITE
    for_update = ""
    """Ends a SELECT whose rows nobody else may change before this transaction ends. It is empty in a read."""
    skip_locked = ""
    """The same as `for_update`, but skips the rows that another transaction has locked."""
    encrypted = False
    """Whether `select` decrypts values, and `insert` and `encrypt` encrypt them."""

    def __init__(self, execute: Execute, now: float) -> None:
        self.execute = execute
        self.now = now
        """The time by the database's clock."""

    def select(self, columns: Columns, rest: str, parameters: Sequence[Any] = ()) -> Rows:
        """Runs `SELECT columns rest`, and gives plain values. `rest` starts with FROM.

        SQL sees only ciphertexts, so `rest` can test an encrypted column for NULL or emptiness, but not compare it.
        """
        return self.execute(f"SELECT {columns.sql} {rest}", parameters)

    def insert(self, columns: Columns, row: Sequence[Any], on_conflict: str = "") -> Rows:
        """Inserts one row of plain values."""
        sql = f"{columns.insert_sql} {on_conflict}" if on_conflict else columns.insert_sql
        return self.execute(sql, self.encrypt(columns, row))

    def encrypt(self, columns: Columns, values: Sequence[Any]) -> Sequence[Any]:
        """Returns the values of one row as they must be stored, to pass to `execute` as parameters."""
        return values

    @property
    def bare(self) -> "Transaction":
        """The same transaction without encryption, which sees values as they are stored."""
        return self

    def lock(self, name: str) -> None:
        """Waits for other transactions that have locked this name. Use it where there is no row to lock."""

    def wake(self) -> None:
        """Tells workers, on commit, that a run may be ready."""

    def lend(self, body: Callable[[Any], Any], *, is_async: bool) -> Exception | None:
        """Calls `body` with the driver's connection, and returns what it raised. The work must then raise too."""
        raise NotImplementedError


Work: TypeAlias = Callable[[Transaction], T]


def escape(text: str) -> str:
    """Makes any string fit a text column: databases differ on U+0000 and on lone surrogates."""
    return text if text.isprintable() and "\\" not in text else text.encode("unicode_escape").decode()


def unescape(text: str) -> str:
    return text.encode().decode("unicode_escape") if "\\" in text else text


class Busy(Exception):
    """The work would have to wait, and the caller asked not to."""


class Absent(StoreError):
    """There is no store at that address, and the caller did not ask to create one."""


class Indigestible(StoreError):
    """The database is healthy, but has refused the data of one unit of work, as when it breaks a constraint."""


class Database(Protocol):
    created: bool

    def now(self) -> float:
        """The time by the database's clock."""

    def read(self, work: Work[T], *, snapshot: bool = True) -> T:
        """Runs `work`. Without `snapshot`, each statement may see a later state than the one before."""

    def write(self, work: Work[T], *, wait: bool = True) -> T:
        """Runs `work` and commits it durably, once, or leaves no trace of it."""

    def write_apart(self, work: Work[T]) -> T:
        """`write` for work that may take long, or that lends the connection to the user's code."""

    def watch(self, wake: Callable[[], None], stop: Event) -> None:
        """Calls `wake` when a run may have become ready, until `stop`. It can miss one, so callers also poll."""

    def scrub(self) -> None:
        """Removes the remains of deleted rows from the database's files, where that is possible."""

    def examine(self) -> list[tuple[str, str]]:
        """Returns the severity and the text of each problem with the database or its settings."""

    def is_own(self, error: Exception) -> bool:
        """Whether the database raised this error, rather than the work."""

    def close(self) -> None: ...
