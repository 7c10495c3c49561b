"""Turns the binary log's events into changes, and tracks where transactions begin and end.

Some events hold SQL statements instead of rows. `truncated_table` decides what such a statement means for the
captured tables.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from waypost._views.sources.mysql.binlog import DELETES, FORMAT, INSERTS, UPDATES, Event, Layout, mapped_table
from waypost._views.sources.mysql.cascades import Cascades
from waypost._views.sources.mysql.catalog import Catalog, Name
from waypost._views.sources.mysql.connection import quoted
from waypost._views.sources.mysql.services import housekeeping_table
from waypost._views.sources.protocol import Change, Gap, Row, Truncate

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE
_SPACE = r"(?: \s | /\*M?!\d* | \*/ | /\*(?!M?!).*?\*/ | (?:--\s|\#)[^\n]* )"
"""Whitespace and comments. The contents of a `/*! ... */` comment are executed, so only its delimiters count."""
_WORD = re.compile(rf"{_SPACE}*+ ( `(?:[^`]|``)*+` | [\w$]+ | . )", _FLAGS)
_INERT = re.compile(rf"""{_SPACE} | '[^']*' | "[^"]*" | `[^`]*`""", _FLAGS)
_HARMLESS = re.compile(
    r"""(GRANT | REVOKE | FLUSH | OPTIMIZE | SET\ PASSWORD | SET\ DEFAULT\ ROLE | DROP\ TEMPORARY\ TABLES?
    | ANALYZE\ (NO_WRITE_TO_BINLOG\ |LOCAL\ )?TABLES?
    | ALTER\ (DATABASE|SCHEMA) | CREATE\ (DATABASE|SCHEMA|INDEX|UNIQUE\ INDEX)
    | (CREATE|CREATE\ OR\ REPLACE|ALTER|DROP|RENAME)
      \ (ALGORITHM|DEFINER|EVENT|FUNCTION|PROCEDURE|ROLE|TRIGGER|USER|VIEW))\ """,
    _FLAGS,
)
_TIMEOUT = r"\s*+ (?:max_statement_time | (?:innodb_)?lock_wait_timeout) \s*+ = \s*+ [\d.]++ \s*+"
_TIME_LIMITS = re.compile(rf"(?: \s*+ SET \s++ STATEMENT \s {_TIMEOUT} (?: , {_TIMEOUT} )*+ FOR \s )++", _FLAGS)
"""RDS for MariaDB puts this before its own statements. Other settings could change what a statement means."""
_DEFINITIONS = ("ALTER", "CREATE", "DROP", "RENAME", "REPAIR", "TRUNCATE")

_QUERY, _XID, _TABLE_MAP, _XA_PREPARE, _PARTIAL_UPDATE, _MARIADB_GTID = 2, 16, 19, 38, 39, 162
_BEGINNINGS = (_MARIADB_GTID, 33, 34, 42, FORMAT)
"""The events that begin a transaction on MariaDB, a transaction on MySQL, or a file."""
_ROWS = frozenset((*INSERTS, *UPDATES, *DELETES, _PARTIAL_UPDATE))
_WITHOUT_EFFECT = frozenset((3, 5, 9, 13, 14, 17, 28, 29, 35, 36, 37, 160, 161, 163, 164))
"""Events that change no rows: annotations, checkpoints, and the context for a following statement."""
_UNREADABLE = {
    18: "LOAD DATA as a statement",
    26: "an incident in place of some changes",
    **dict.fromkeys((40, *range(165, 172)), "compressed changes"),
}
_USES_TEMPORARY_TABLE, _IGNORABLE = 0x4, 0x80
_STANDALONE, _PREPARED_XA = 0x1, 0x40
_NO_FOREIGN_KEY_CHECKS = 0x2
_MOST_MAPS = 1000
_MOST_HELD_BYTES = 16 << 20


@dataclass
class _XaTransaction:
    """An XA transaction, whose rows are logged when it is prepared but take effect only when it is committed."""

    xid: str = ""
    rows: list[tuple[Layout, Event]] | None = field(default_factory=list)
    size: int = 0


class Transactions:
    def __init__(
        self, catalog: Catalog, wanted: Mapping[str, Sequence[str]], cascades: Cascades, fold: Callable[[str], str]
    ) -> None:
        self._catalog, self._shapes, self._cascades, self._fold = catalog, catalog.shapes, cascades, fold
        self._watched = {catalog.watched[table]: (table, columns) for table, columns in wanted.items()}
        self._maps: dict[bytes, tuple[bytes, Layout | None]] = {}
        self._xa: _XaTransaction | None = None
        self._prepared: dict[str, _XaTransaction] = {}
        self._held_bytes = 0
        self._is_begun = self._has_rows = False
        self.is_between = True
        """Whether the last event ended a transaction, so that none is open."""
        self.is_index_current = False

    def read(self, event: Event) -> Iterator[Change | Truncate]:
        kind, flags, body = event
        if kind in _ROWS:
            if layout := self._maps[body[:6]][1]:
                self._has_rows = True
                if self._xa:
                    self._hold(self._xa, layout, event)
                else:
                    yield from self._changes(layout, event)
        elif kind == _TABLE_MAP:
            self._map(body)
        elif kind == _XID:
            self._end()
        elif kind == _QUERY:
            yield from self._statement(event)
        elif kind in _BEGINNINGS:
            if not self.is_between:
                raise Gap("The log holds a transaction with no end.")
            self.is_between = kind == FORMAT
            if kind == _MARIADB_GTID:
                self._is_begun = not body[12] & _STANDALONE
                self._xa = _XaTransaction() if body[12] & _PREPARED_XA else None
        elif kind == _XA_PREPARE and self._xa:
            self._prepared[self._xa.xid] = self._xa
            if body[0]:  # XA COMMIT ... ONE PHASE
                yield from self._settle(self._xa.xid, commits=True)
            self._end()
        elif kind not in _WITHOUT_EFFECT and not flags & _IGNORABLE:
            raise Gap(f"The server logged {_UNREADABLE.get(kind, f'an event of the unknown type {kind}')}.")

    def _end(self) -> None:
        self.is_between, self._is_begun, self._has_rows, self._xa = True, False, False, None
        if len(self._maps) > _MOST_MAPS:
            self._maps.clear()

    def _map(self, body: bytes) -> None:
        if self._maps.get(body[:6], (b"",))[0] == body:
            return
        database, table = map(self._fold, mapped_table(body))
        layout = None
        if shape := self._shapes.get(name := (database, table)):
            wanted = self._watched[name][1] if name in self._watched else ()
            layout = Layout(body, shape, {*wanted, *self._cascades.columns[name]}, self._catalog)
        self._maps[body[:6]] = body, layout

    def _statement(self, event: Event) -> Iterator[Change | Truncate]:
        start = 13 + int.from_bytes(event.body[11:13], "little")
        end = start + event.body[8]
        text = event.body[end + 1 :].decode(errors="replace")
        if text == "BEGIN" or text.startswith("XA START "):
            self.is_between, self._is_begun = False, True
            self._xa = None if text == "BEGIN" else _XaTransaction()
        elif text.startswith("XA END ") and self._xa:
            self._xa.xid = text.split()[2]
        elif text.startswith(("XA COMMIT ", "XA ROLLBACK ")):
            yield from self._settle(text.split()[2], commits=text.startswith("XA COMMIT "))
            self._end()
        elif text.startswith("ROLLBACK"):
            if self._has_rows:
                raise Gap("Logged rows were rolled back, in a transaction that used a table with no transactions.")
            if text == "ROLLBACK":
                self._end()
        elif text == "COMMIT":
            self._end()
        elif not text.startswith("SAVEPOINT "):
            database = self._fold(event.body[start:end].decode(errors="replace"))
            if name := truncated_table(text, database, self._shapes, bool(event.flags & _USES_TEMPORARY_TABLE)):
                self._cascades.truncate(name)
                if name in self._watched:
                    yield Truncate(self._watched[name][0])
            if not self._is_begun:
                self._end()

    def _hold(self, xa: _XaTransaction, layout: Layout, event: Event) -> None:
        if xa.rows is None or self._held_bytes + len(event.body) > _MOST_HELD_BYTES:
            xa.rows = None
        else:
            xa.rows.append((layout, event))
            xa.size += len(event.body)
            self._held_bytes += len(event.body)

    def _settle(self, xid: str, commits: bool) -> Iterator[Change]:
        xa = self._prepared.pop(xid, None) or _XaTransaction(rows=None)
        self._held_bytes -= xa.size
        if commits:
            if xa.rows is None:
                raise Gap("An XA transaction was committed that is too large, or was prepared before this capture.")
            for layout, event in xa.rows:
                yield from self._changes(layout, event)

    def _changes(self, layout: Layout, event: Event) -> Iterator[Change]:
        if event.type == _PARTIAL_UPDATE:
            raise Gap("A session logged an update with binlog_row_value_options=PARTIAL_JSON.")
        name, cascades = layout.name, self._cascades
        table, columns = self._watched.get(name, (None, ()))
        key, is_linked = self._shapes[name].key, cascades.is_linked(name)
        for old, new in layout.changes(event.type, event.body):
            if is_linked:
                cascades.store(name, old, new)
                if old and not event.body[6] & _NO_FOREIGN_KEY_CHECKS:
                    for effect in cascades.effects(name, old, new, self.is_index_current):
                        yield from self._cascaded(*effect)
                new = new and {column: new[column] for column in columns}
            if table is not None:
                is_moved = old and (not new or any(old[column] != new[column] for column in key))
                yield Change(table, new, {column: old[column] for column in key} if old and is_moved else None)

    def _cascaded(self, name: Name, old: Row, changed: Row | None) -> Iterator[Change]:
        if name not in self._watched:
            return
        table, columns = self._watched[name]
        key = {column: old[column] for column in self._shapes[name].key}
        if changed is None:
            yield Change(table, None, key)
        elif shown := {column: value for column, value in changed.items() if column in columns}:
            yield Change(table, key | shown, None if key.keys().isdisjoint(shown) else key, partial=True)


def truncated_table(text: str, database: str, tables: Collection[Name], is_temporary: bool) -> Name | None:
    """Returns which of `tables` the statement truncates, if any. Raises Gap if it may change one in another way."""
    limits = _TIME_LIMITS.match(text)
    if limits and not truncated_table(text[limits.end() :], database, tables, is_temporary):
        return None
    if (own := housekeeping_table(text, database)) and own not in tables:
        return None
    words = _first_words(text)
    head = " ".join(words).upper() + " "
    if not words or _HARMLESS.match(head) or (head.startswith("DROP INDEX ") and "PRIMARY" not in head):
        return None
    verb = head.partition(" ")[0]
    is_query = re.match(r"CREATE (OR REPLACE )?(TEMPORARY )?TABLE ", head) and _has_query(text)
    if verb not in _DEFINITIONS or is_query:  # it could change any table, through a trigger, a view or a function
        raise Gap(f"A session logged its {verb:.20} as a statement, and not with binlog_format=ROW.")
    if head.startswith("CREATE TABLE "):
        return None
    if verb == "TRUNCATE" and not is_temporary:
        parts = [word.removeprefix("`").removesuffix("`").replace("``", "`") for word in words[1:] if word != ";"]
        parts = parts[1:] if head.startswith("TRUNCATE TABLE ") else parts
        named = (parts[0], parts[2]) if len(parts) == 3 and parts[1] == "." else (database, *parts)
        for name in tables:
            if name == named:
                return name
    is_of_database = re.match(r"(DROP|CREATE OR REPLACE) (DATABASE|SCHEMA) ", head)
    for name in tables:
        is_named = (name[0].lower() == database.lower() or _mentions(text, name[0])) and _mentions(text, name[1])
        if _mentions(text, name[0]) if is_of_database else is_named:
            raise Gap(f"The table {quoted(*name)} may have been changed by {verb}.")
    return None


def _first_words(text: str) -> list[str]:
    words: list[str] = []
    at = 0
    while len(words) < 8 and (found := _WORD.match(text, at)):
        words.append(found[1])
        at = found.end()
    return words


def _has_query(text: str) -> bool:
    if "\\" in text or "\ufffd" in text:  # where a string ends now depends on the session's mode or character set
        return bool(re.search(r"(?<![a-z_])(SELECT|VALUES)\b", text, re.IGNORECASE))
    return bool(re.search(r"(?<![a-z_])(SELECT\b|VALUES\s*(ROW\b|\())", _INERT.sub(" ", text), re.IGNORECASE))


def _mentions(text: str, name: str) -> bool:
    if not re.fullmatch(r"[^`\"]*", name) or not (name.isascii() or text.isascii()):
        return True  # the name's spelling depends on the session's quoting or character set
    return bool(re.search(rf"(?<![a-z_]){re.escape(name)}(?![a-z_0-9])", text, re.IGNORECASE))
