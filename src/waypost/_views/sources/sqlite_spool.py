"""Holds what has been read from a SQLite file, so that no read stays open for a slow consumer."""

import marshal
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence

from waypost._views.sources.protocol import Change

_MEMORY_BYTES = 1 << 22
_CHUNK_BYTES = 1 << 18


class Spool:
    """Changes that have been read and not yet given. They move from memory to a temporary file as they grow."""

    def __init__(self) -> None:
        self.rows = 0
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115

    def add(self, table: str, columns: Sequence[str], cursor: sqlite3.Cursor, deleted: bool = False) -> None:
        count = 8
        while rows := cursor.fetchmany(count):
            chunk = marshal.dumps((table, tuple(columns), deleted, rows))
            self._file.write(len(chunk).to_bytes(8))
            self._file.write(chunk)
            self.rows += len(rows)
            count = max(1, min(64, count * _CHUNK_BYTES // len(chunk)))

    def __iter__(self) -> Iterator[Change]:
        self._file.seek(0)
        while size := self._file.read(8):
            table, columns, deleted, rows = marshal.loads(self._file.read(int.from_bytes(size)))
            for values in rows:
                row = dict(zip(columns, values, strict=False))
                yield Change(table, None, row) if deleted else Change(table, row)

    def close(self) -> None:
        self._file.close()
