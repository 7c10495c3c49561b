"""The schema, as the changes that lead to it. A store's version is the number of changes it has had."""

from waypost._errors import StoreError
from waypost._store.transaction import Transaction

_FIRST = (
    "CREATE TABLE waypost_schema (version INTEGER NOT NULL)",
    "INSERT INTO waypost_schema VALUES (0)",
    """CREATE TABLE waypost_runs (
        id TEXT NOT NULL PRIMARY KEY,
        app TEXT NOT NULL,
        workflow TEXT NOT NULL,
        input_digest TEXT NOT NULL,
        status TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        location TEXT NOT NULL,
        source_digest TEXT NOT NULL,
        reason TEXT,
        detail TEXT,
        wake_at DOUBLE PRECISION,
        owner TEXT,
        epoch BIGINT NOT NULL,
        lease_until DOUBLE PRECISION NOT NULL,
        crashes INTEGER NOT NULL,
        outcome BLOB
    )""",
    "CREATE INDEX waypost_runs_by_status ON waypost_runs (status, created_at)",
    # Apart from the run's row, which every write has to touch.
    "CREATE TABLE waypost_inputs (run TEXT NOT NULL PRIMARY KEY, args BLOB NOT NULL)",
    # Rows with an `entry` are the ledger, and the rest the journal.
    """CREATE TABLE waypost_calls (
        run TEXT NOT NULL,
        number INTEGER NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        digest TEXT NOT NULL,
        scope TEXT NOT NULL,
        after INTEGER NOT NULL,
        twin INTEGER,
        state TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        position INTEGER,
        excused INTEGER NOT NULL,
        set_aside INTEGER,
        once_key TEXT,
        entry TEXT,
        compared BLOB,
        args BLOB,
        outcome BLOB,
        PRIMARY KEY (run, number)
    )""",
    "CREATE UNIQUE INDEX waypost_calls_by_once_key ON waypost_calls (once_key) WHERE once_key IS NOT NULL",
)

CHANGES: list[tuple[str, ...]] = [_FIRST]


def stored_version(tx: Transaction, store: str) -> int:
    row = tx.execute("SELECT version FROM waypost_schema").fetchone()
    if row is None or not isinstance(row[0], int) or row[0] < 1:
        raise StoreError(f"The store {store} is damaged: it has no schema version.")
    if row[0] > len(CHANGES):
        raise StoreError(
            f"The store {store} has format {row[0]}, from a newer Waypost than this one, which knows formats up to "
            f"{len(CHANGES)}; upgrade Waypost."
        )
    return row[0]


def migrate(tx: Transaction, version: int) -> None:
    for change in CHANGES[version:]:
        for statement in change:
            tx.execute(statement)
    tx.execute("UPDATE waypost_schema SET version = ?", (len(CHANGES),))
