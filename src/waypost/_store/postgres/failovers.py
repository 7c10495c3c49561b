"""Detects that a store on PostgreSQL has moved to a server that may lack some of its commits.

The store records its lineage: which cluster, database and timeline it was last written on. Every write compares that
with the server that it has reached.
"""

import functools
from typing import NamedTuple

from waypost._store.interface import Transaction
from waypost._store.tables import restores

_TABLE = (
    "(SELECT CAST(tableoid AS TEXT) FROM waypost_store) || '/' || "
    "(SELECT CAST(oid AS TEXT) FROM pg_database WHERE datname = current_database())"
)
_TIMELINE = "CASE WHEN NOT pg_is_in_recovery() THEN substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8) END"
_IS_SYNCHRONOUS = (
    "CAST(current_setting('synchronous_standby_names') != '' "
    "AND current_setting('synchronous_commit') != 'local' AS INTEGER)"
)
HAS_CAUGHT_UP = (
    "SELECT pg_last_wal_receive_lsn() IS NOT NULL AND NOT EXISTS "
    "(SELECT FROM pg_settings WHERE name ~ '^recovery_target(_lsn|_name|_time|_xid|)$' AND setting != '')"
)
"""True if the server was a streaming standby that was not told to stop before the end of the log.

Some managed servers do not reveal this.
"""
CLUSTER = "SELECT CAST(system_identifier AS TEXT) FROM pg_control_system()"
UNKNOWN = "unknown"
"""Stands for the cluster's id where the server does not reveal it."""
TIMELINE = f"SELECT {_TIMELINE}"
CHANGED = "22012"
"""The SQLSTATE with which `watch` fails."""


class Lineage(NamedTuple):
    cluster: str
    table: str
    """The OIDs of one of the store's tables and of its database. They differ in a loaded dump or a copy."""
    timeline: str
    synchronous: str


def _state(has_timelines: bool) -> str:
    timeline = _TIMELINE if has_timelines else "'none'"
    return f"{_TABLE} || ' ' || {timeline} || ' ' || CAST({_IS_SYNCHRONOUS} AS TEXT)"


@functools.cache
def watch(has_timelines: bool) -> str:
    """Returns a statement that fails its transaction unless the server's lineage equals its parameter.

    Each transaction begins with it, since a connection to a pooler outlasts a failover. It costs no round trip. On a
    standby it passes, and the first write fails.
    """
    return f"SELECT 1 / CAST({_state(has_timelines)} = ? AS INTEGER)"


def expected(stored: str | None, cluster: str) -> str:
    """The parameter of `watch`."""
    its_cluster, _, state = (stored or "").partition(" ")
    return state if its_cluster == cluster else ""


def notice(tx: Transaction, cluster: str, has_timelines: bool, shows_recovery: bool) -> str:
    """Records the server as it is now, and a restore if commits may have been lost. Returns the new lineage."""
    stored = restores.lineage(tx)
    (state,) = tx.execute(f"SELECT {_state(has_timelines)}").fetchone()
    new = Lineage(cluster, *state.split())
    old = Lineage(*stored.split()) if stored else new
    if (old.cluster, old.table) != (new.cluster, new.table):
        restores.mark(tx, "dump", with_tables=False)
    # A server that was recovered to an earlier point has a new timeline too, and has lost commits even if it was
    # synchronous.
    elif old.timeline != new.timeline and not (
        old.synchronous == "1" and shows_recovery and tx.execute(HAS_CAUGHT_UP).fetchone()[0]
    ):
        restores.mark(tx, "failover")
    restores.set_lineage(tx, " ".join(new))
    return " ".join(new)
