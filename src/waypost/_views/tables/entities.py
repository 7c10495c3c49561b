"""The SQL for entities. A view serves those of one build. A removed entity keeps its row for a while, for the feed."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from waypost._store.interface import Columns, Transaction
from waypost._views.tables import bulk_sql

COLUMNS = Columns("waypost_entities", "key version error provenance value typed notes")
"""The fields of `Entity`."""
_ROW = Columns("waypost_entities", "build at") + COLUMNS
_KEY = Columns("waypost_entities", "key")
_FAILURE = Columns("waypost_entities", "key error")


class Entity(NamedTuple):
    key: str
    version: int
    error: str | None
    provenance: str | None
    value: str | None
    """Plain JSON. If there is an error, this is the last good value, under which the entity is still indexed."""
    typed: str | None
    """The value with its Python types, if plain JSON would lose them."""
    notes: str | None = None
    """JSON with its identities, conflicts and broken rules.

    An entity that is filtered out keeps them if it is in doubt, or has former ids that must lead to it.
    """


def nothing(key: str) -> Entity:
    return Entity(key, 0, None, None, None, None)


def at(tx: Transaction, build: int, keys: Collection[str]) -> dict[str, Entity]:
    # `+ 0` makes the database use the primary key, and not the index by version.
    sql = "FROM waypost_entities WHERE key IN ({}) AND build + 0 = ?"
    return {row[0]: Entity._make(row) for row in bulk_sql.select(tx, COLUMNS, sql, keys, build)}


def since(tx: Transaction, build: int, version: int, most: int) -> list[Entity]:
    sql = "FROM waypost_entities WHERE build = ? AND version > ? ORDER BY version LIMIT ?"
    return [*map(Entity._make, tx.select(COLUMNS, sql, (build, version, most)).fetchall())]


def put(tx: Transaction, build: int, changed: Sequence[Entity]) -> None:
    updates = ", ".join(f"{name} = excluded.{name}" for name in ("at", *Entity._fields[1:]))
    sql = f"INSERT INTO waypost_entities ({_ROW.sql}) VALUES {{}} "
    sql += f"ON CONFLICT (key, build) DO UPDATE SET {updates}"
    bulk_sql.insert(tx, sql, [tx.encrypt(_ROW, (build, tx.now, *entity)) for entity in changed])


def touched_since(tx: Transaction, build: int, keys: Collection[str], time: float) -> set[str]:
    sql = "FROM waypost_entities WHERE key IN ({}) AND build + 0 = ? AND at >= ?"
    return {key for (key,) in bulk_sql.select(tx, _KEY, sql, keys, build, time)}


def count(tx: Transaction, build: int) -> tuple[int, int]:
    """Returns how many entities exist, and how many of those have failed."""
    sql = "SELECT count(coalesce(error, value)), count(error) FROM waypost_entities WHERE build = ?"
    existing, failed = tx.execute(sql, (build,)).fetchone()
    return existing, failed


def failures(tx: Transaction, build: int, most: int) -> list[tuple[str, str]]:
    sql = "FROM waypost_entities WHERE build = ? AND error IS NOT NULL ORDER BY version LIMIT ?"
    return tx.select(_FAILURE, sql, (build, most)).fetchall()


def drop_gone(tx: Transaction, build: int, before: float, most: int) -> int:
    """Deletes the rows of entities that were removed before this time. Returns their highest version, or 0."""
    sql = "SELECT key, version FROM waypost_entities WHERE build = ? AND at < ? AND value IS NULL AND error IS NULL"
    gone = dict(tx.execute(f"{sql} AND notes IS NULL ORDER BY at LIMIT ?", (build, before, most)).fetchall())
    bulk_sql.delete(tx, "DELETE FROM waypost_entities WHERE key IN ({}) AND build + 0 = ?", gone, build)
    return max(gone.values(), default=0)


def sweep(tx: Transaction, build: int, most: int) -> bool:
    sql = "SELECT version FROM waypost_entities WHERE build = ? ORDER BY version LIMIT ?"
    if found := tx.execute(sql, (build, most)).fetchall():
        tx.execute("DELETE FROM waypost_entities WHERE build = ? AND version <= ?", (build, *found[-1]))
    return bool(found)


def expose(tx: Transaction, name: str) -> None:
    """Creates the SQL view for dashboards. The caller has checked that the name is safe to put in SQL."""
    if tx.encrypted:  # it could show only ciphertexts
        return
    value = tx.dialect.as_json.format("value")
    tx.execute(
        f"CREATE VIEW waypost_view_{name} AS "
        f"SELECT key, version, error, CASE WHEN error IS NULL THEN {value} END AS value "
        f"FROM waypost_entities WHERE build = (SELECT serving FROM waypost_views WHERE name = '{name}') "
        "AND coalesce(error, value) IS NOT NULL"
    )


def unexpose(tx: Transaction, name: str) -> None:
    tx.execute(f"DROP VIEW IF EXISTS waypost_view_{name}")
