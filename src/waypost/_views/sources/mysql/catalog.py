"""Checks a server's settings, and describes the captured tables and the tables that cascade into them."""

import hashlib
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from waypost._errors import SourceError
from waypost._views.sources.mysql import services
from waypost._views.sources.mysql.connection import Connection, Failure, quoted
from waypost._views.sources.mysql.values import CODECS, Column, from_text, selected
from waypost._views.sources.protocol import Row, Table

Name: TypeAlias = tuple[str, str]
"""A database and a table."""

_NEEDED = {
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_metadata": "FULL",
    "binlog_row_value_options": "",
    "binlog_transaction_compression": "OFF",
    "log_bin_compress": "OFF",
}
_QUOTED = r"`(?:[^`]|``)+`"
_LIST = rf"\(((?:{_QUOTED}(?:, ?)?)+)\)"
_ACTION = "(CASCADE|SET NULL|SET DEFAULT|NO ACTION|RESTRICT)"
_FOREIGN_KEY = re.compile(
    rf"^  CONSTRAINT {_QUOTED} FOREIGN KEY {_LIST} REFERENCES ((?:{_QUOTED}\.)?{_QUOTED}) {_LIST}"
    rf"(?: ON DELETE {_ACTION})?(?: ON UPDATE {_ACTION})?",
    re.MULTILINE,
)
_ACTIVE = ("CASCADE", "SET NULL")


class Link(NamedTuple):
    """A foreign key with a CASCADE or SET NULL action, through which a change to the parent changes the child."""

    columns: tuple[str, ...]
    parent: Name
    referenced: tuple[str, ...]
    on_delete: str | None
    on_update: str | None


class Shape(NamedTuple):
    name: Name
    columns: dict[str, Column]
    key: tuple[str, ...]
    links: tuple[Link, ...]

    def wanted(self, table: Table) -> list[str]:
        stored = [name for name, column in self.columns.items() if not column.is_virtual]
        return [name for name in stored if table.columns is None or name in table.columns or name in self.key]


def check_server(connection: Connection) -> None:
    others = ("log_bin", "log_slave_updates", "log_replica_updates", "gtid_slave_pos")
    rows = connection.ask(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN {(*_NEEDED, *others)}")
    found = {row[0]: row[1] for row in rows}
    if "binlog_row_metadata" not in found:
        raise SourceError(f"The server at {connection.address} is too old. Upgrade to MySQL 8.0 or MariaDB 10.5.")
    service = connection.service
    fixes = [
        f"On {service.name}, set {name} to '{value}' (it is {found[name]}) in {service.settings}."
        if service
        else f"Run SET GLOBAL {name} = '{value}'; (it is {found[name]}), and put that in its configuration file too."
        for name, value in _NEEDED.items()
        if found.get(name, value) != value
    ]
    if found["log_bin"] != "ON":
        fixes.append(connection.how_to_log)
    elif any(connection.status()[2:4]):  # these filters use a session's current database, so they can hide any TRUNCATE
        fixes.append("Restart it without --binlog-do-db and --binlog-ignore-db.")
    may_be_replica = found.get("gtid_slave_pos", True)
    if may_be_replica and found["log_bin"] == "ON" and "ON" not in map(found.get, others[1:3]):
        how = f"Turn on log_replica_updates in {service.settings}" if service else "Restart it with --log-slave-updates"
        fixes.append(f"{how}, so that it logs what it gets from a primary.")
    if fixes:
        raise SourceError(
            "\n  ".join([f"The server at {connection.address} does not log everything that a capture needs.", *fixes])
        )
    if service in (services.RDS, services.AURORA) and _keeps_no_log(connection):
        logging.getLogger("waypost").warning(
            "The server at %s deletes its binary log as soon as it can, so a long snapshot or a pause of the "
            "maintainer causes a new snapshot. %s",
            connection.address,
            services.RDS.retention,
        )


def _keeps_no_log(connection: Connection) -> bool:
    try:
        hours = connection.ask("SELECT value FROM mysql.rds_configuration WHERE name = 'binlog retention hours'")
    except Failure as failure:
        if failure.code not in (1142, 1146):  # a capture needs no right to that table
            raise
        return False
    return hours == [[""]]


class Catalog:
    def __init__(self, connection: Connection, tables: Collection[str]) -> None:
        self.watched = {table: (connection.folded(connection.database), connection.folded(table)) for table in tables}
        self.shapes: dict[Name, Shape] = {}
        self.is_mariadb, self.charsets = connection.is_mariadb, _charsets(connection)
        for name in self.watched.values():
            self._add(connection, name, must_have_key=True)
        if len(set(self.watched.values())) < len(self.watched):
            raise SourceError(f"Two of {sorted(tables)} are one table on this server. Use one spelling.")

    def _add(self, connection: Connection, name: Name, must_have_key: bool = False) -> None:
        is_new = name not in self.shapes
        shape = self.shapes[name] = _shape(connection, name) if is_new else self.shapes[name]
        if not shape.key and (must_have_key or shape.links):
            table = quoted(*name)
            raise SourceError(f"The table {table} has no primary key. Run: ALTER TABLE {table} ADD PRIMARY KEY (...);")
        for link in shape.links if is_new else ():
            self._add(connection, link.parent)

    def table(self, table: str) -> Table:
        lineage = [self.shapes[self.watched[table]]]
        for shape in lineage:
            lineage += [parent for link in shape.links if (parent := self.shapes[link.parent]) not in lineage]
        plain = [(s.name, [*map(tuple, s.columns.values())], s.key, [*map(tuple, s.links)]) for s in lineage]
        kinds = {name: column.kind for name, column in lineage[0].columns.items() if not column.is_virtual}
        collations = {
            name: f"mysql:{column.collation}"
            for name, column in lineage[0].columns.items()
            if kinds.get(name) == "text" and column.collation
        }
        return Table(lineage[0].key, kinds, hashlib.sha256(ascii(plain).encode()).hexdigest()[:16], collations)


def _charsets(connection: Connection) -> dict[int, str]:
    """Returns the character set of each collation, by the number that the log uses for the collation."""
    query = "SELECT id, character_set_name FROM information_schema."
    try:  # from MariaDB 10.10 on, only this table lists every collation
        rows = connection.ask(f"{query}collation_character_set_applicability")
    except Failure as failure:
        if failure.code != 1054:
            raise
        rows = connection.ask(f"{query}collations")
    return {int(number): charset for number, charset in rows}


def _names(text: str) -> tuple[str, ...]:
    return tuple(name[1:-1].replace("``", "`") for name in re.findall(_QUOTED, text))


def _shape(connection: Connection, name: Name) -> Shape:
    table = quoted(*name)
    try:
        connection.ask(f"SELECT * FROM {table} LIMIT 0", right=f"SELECT ON {table}")
    except Failure as failure:
        if failure.code in (1103, 1146):
            raise SourceError(f"There is no table {table} at {connection.address}. Check its name.") from None
        raise
    # Unlike information_schema, SHOW CREATE TABLE shows foreign keys to a user who may only SELECT.
    definition = connection.ask(f"SHOW CREATE TABLE {table}", right=f"SELECT ON {table}")[0][1]
    options = definition.rpartition("\n) ENGINE=")[2]
    if not definition.startswith("CREATE TABLE"):
        raise SourceError(f"{table} is a view, which has no log. Watch the tables that it reads.")
    if not options.startswith("InnoDB"):
        raise SourceError(f"The table {table} is not an InnoDB table. Run: ALTER TABLE {table} ENGINE = InnoDB;")
    if "WITH SYSTEM VERSIONING" in options:
        raise SourceError(
            f"The table {table} logs its history as rows. Run: ALTER TABLE {table} DROP SYSTEM VERSIONING;"
        )
    columns = {row[0]: _column(table, definition, row) for row in connection.ask(f"SHOW FULL COLUMNS FROM {table}")}
    key = tuple(row[4] for row in connection.ask(f"SHOW INDEX FROM {table}") if row[2] == "PRIMARY")
    links = []
    for own, parent, referenced, *actions in _FOREIGN_KEY.findall(definition):
        on_delete, on_update = (action if action in _ACTIVE else None for action in actions)
        if on_delete or on_update:
            database, parent = map(connection.folded, (name[0], *_names(parent))[-2:])
            links.append(Link(_names(own), (database, parent), _names(referenced), on_delete, on_update))
    return Shape(name, columns, key, tuple(links))


def _column(table: str, definition: str, shown: list[str]) -> Column:
    name, declared, collation, _, _, _, extra, *_ = shown
    base = re.split(r"[( ]", declared)[0]
    if base == "longtext" and collation.startswith("utf8") and f" CHECK (json_valid({quoted(name)}))" in definition:
        base = "json"  # this is how MariaDB stores a JSON column
    is_virtual = "VIRTUAL GENERATED" in extra
    column = Column(name, base, declared, collation, is_virtual or "STORED GENERATED" in extra, is_virtual)
    if column.charset not in CODECS:
        problem, fix = f"is in {column.charset}", "CONVERT TO CHARACTER SET utf8mb4"
    elif declared.endswith("COMPRESSED*/"):
        problem, fix = "is compressed", f"MODIFY {quoted(name)} {declared.partition(' /*')[0]} ..."
    elif declared.endswith("*/"):
        problem, fix = "has an old format", "FORCE"
    else:
        return column
    raise SourceError(f"The column {name} of {table} {problem}, which cannot be read. Run: ALTER TABLE {table} {fix};")


def read_rows(connection: Connection, shape: Shape, names: Sequence[str]) -> Iterator[Row]:
    columns = [shape.columns[name] for name in names]
    converters = [from_text(column) for column in columns]
    wanted = ", ".join(selected(column, quoted(column.name)) for column in columns)
    for values in connection.stream(f"SELECT {wanted} FROM {quoted(*shape.name)}"):
        yield {
            name: None if value is None else convert(value)
            for name, convert, value in zip(names, converters, values, strict=True)
        }


def estimate_rows(connection: Connection, name: Name) -> int:
    query = "SELECT table_rows FROM information_schema.tables WHERE table_schema = %s AND table_name = %s"
    return sum(int(count or 0) for (count,) in connection.ask(query, *name))
