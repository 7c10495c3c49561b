"""Which columns are encrypted, and the triggers by which the database refuses a plain value in one.

A process learns that a store is encrypted when it opens the store. The triggers stop a process that had it open before
that, a process that has missed a key rotation, and a statement that does not declare its encrypted parameters. They
guard against mistakes, and not against an attacker. A store that is not encrypted has no triggers.
"""

from waypost._store.encryption.cipher import HEADER_LENGTH
from waypost._store.interface import SQLITE, Transaction


class Table:
    """A table that has encrypted columns. A test checks these descriptions against the migrations."""

    def __init__(self, name: str, *, key: str, texts: str = "", blobs: str = "") -> None:
        self.name = name
        self.key = key.split()
        """The primary key, in its order. Each ciphertext is bound to it."""
        self.texts = texts.split()
        self.encrypted = [*self.texts, *blobs.split()]


ENCRYPTED = {
    table.name: table
    for table in (
        Table("waypost_runs", key="id", texts="detail", blobs="outcome"),
        Table("waypost_inputs", key="run", blobs="args"),
        Table("waypost_bundles", key="digest", blobs="value"),
        Table("waypost_calls", key="run number", texts="entry", blobs="checksum compared args outcome"),
        Table("waypost_premises", key="run call slot", blobs="value"),
        Table("waypost_blobs", key="digest", blobs="value"),
        Table("waypost_messages", key="run number", texts="refusal", blobs="value"),
        Table("waypost_entries", key="conversation position", blobs="value"),
        Table("waypost_history", key="run number", texts="event"),
        Table("waypost_shelves", key="id", texts="scope"),
        Table("waypost_memories", key="shelf serial", blobs="words value"),
        Table("waypost_vectors", key="shelf serial", blobs="vector"),
        Table("waypost_sources", key="name", texts="state"),
        Table("waypost_rows", key="slot", blobs="value"),
        Table("waypost_entities", key="key build", texts="error value typed provenance notes"),
        Table("waypost_reviews", key="id", texts="question"),
        Table("waypost_decisions", key="id", texts="question answer decider reason"),
        Table("waypost_graph_checkpoints", key="thread namespace id", blobs="channels metadata recipe"),
        Table("waypost_graph_writes", key="thread namespace checkpoint task position", blobs="recipe"),
        Table("waypost_graph_pieces", key="thread digest", blobs="recipe value"),
        Table("waypost_tokens", key="digest", texts="about"),
        Table("waypost_sessions", key="digest", texts="token"),
        Table("waypost_audit", key="number", texts="detail"),
    )
}

READABLE = {
    "waypost_schema": "version",
    "waypost_encryption": "store mark",
    "waypost_keys": "header state",
    "waypost_runs": "id app workflow input_digest status created_at updated_at location source_digest version "
    "interrupt nudged reason wake_at owner epoch lease_until crashes tokens cost queue priority line ticket behind "
    "pruned_to format confirmed restored_call restored_position awaits fork generation",
    "waypost_premises": "run call slot source name reader replaced stage checked_by told",
    "waypost_counts": "run series count taker",
    "waypost_once": "app name first_app first_name format",
    "waypost_store": "id lineage restores confirmed confirmed_new restore pruned_count",
    "waypost_inputs": "run bundle",
    "waypost_bundles": "digest",
    "waypost_calls": "run number kind name digest scope after twin state at position excused set_aside once_key "
    "taken_from blob_digest",
    "waypost_blobs": "digest size location",
    "waypost_litter": "location since",
    "waypost_messages": "run number topic scope sender_id sent_at read_by",
    "waypost_breakers": "app name failures open_until",
    "waypost_workers": "id live_until about",
    "waypost_receipts": "token committed at",
    "waypost_conversations": "id app name format run opened_at expires_at",
    "waypost_entries": "conversation position kind head run after source",
    "waypost_history": "run number",
    "waypost_collections": "id app name dimensions erasures scrubbed",
    "waypost_shelves": "id path token serial memories length removals",
    "waypost_memories": "shelf serial key version state run call at expires_at",
    "waypost_retired": "memory bucket version",
    "waypost_postings": "word serial count length",
    "waypost_words": "word memories",
    "waypost_vectors": "shelf serial arrival tries due",
    "waypost_uses": "path key run",
    "waypost_maintainers": "app owner epoch lease_until deploy",
    "waypost_sources": "name app",
    "waypost_views": "name app serving state",
    "waypost_identities": "name app state",
    "waypost_barriers": "source asked",
    "waypost_sequence": "last id",
    "waypost_scraps": "number",
    "waypost_rows": "slot position",
    "waypost_links": "slot key",
    "waypost_dirty": "slot",
    "waypost_entities": "key build version at",
    "waypost_cursors": "name target topic_id position owner lease_until",
    "waypost_members": "slot entity ids digest",
    "waypost_reviews": "id subject slot build since due asked_at run",
    "waypost_decisions": "id subject key other at",
    "waypost_repairs": "id at",
    "waypost_nudges": "id subject key",
    "waypost_graph_checkpoints": "thread namespace id parent graph_run",
    "waypost_graph_writes": "thread namespace checkpoint task position path channel format",
    "waypost_graph_pieces": "thread digest",
    "waypost_graph_turns": "thread number run scope is_open adopted",
    "waypost_fenced": "run slot number call_id told",
    "waypost_tokens": "digest created_at expires_at revoked_at",
    "waypost_sessions": "digest kind ends_at",
    "waypost_audit": "number at actor action subject digest",
}

ALWAYS_READABLE = {name for names in READABLE.values() for name in names.split()} - {
    name for table in ENCRYPTED.values() for name in table.encrypted
}
"""The names of columns that are not encrypted in any table."""

# A value that cannot be decrypted raises an error. The exceptions are tables whose readers already detect damage, and
# keep one damaged run from holding up the others.
FLAGGED_BY = {"waypost_runs": "status", "waypost_calls": "state"}
"""A damaged row is returned with an invalid word in this column, so that its reader reports it."""
EMPTIED = {f"waypost_{name}" for name in ("inputs", "bundles", "calls", "blobs", "messages", "entries")}
"""A damaged value is returned empty, so that it cannot be decoded and matches no digest."""
REQUIRED = "waypost_calls.checksum"
"""NULL in this column counts as damage too, because a call without its checksum would not be verified."""


REFUSAL = "it is encrypted, and takes only values under its current keys; start this process again with those"

_ACCEPTED = "SELECT header FROM waypost_keys WHERE state = 'writing'"


def header(tx: Transaction, table: Table, column: str, row: str = "") -> str:
    """The SQL for the start of a stored value, as text."""
    start = f"substr({row}{column}, 1, {HEADER_LENGTH})"
    return f"CAST({start} AS TEXT)" if column in table.texts else tx.dialect.bytes_as_text.format(start)


def install_triggers(tx: Transaction) -> None:
    for table in ENCRYPTED.values():
        (_on_sqlite if tx.dialect is SQLITE else _on_postgres)(tx, table)


def _is_foreign(tx: Transaction, table: Table, column: str) -> str:
    return f"length(NEW.{column}) > 0 AND {header(tx, table, column, 'NEW.')} NOT IN ({_ACCEPTED})"


def _on_sqlite(tx: Transaction, table: Table) -> None:
    events = {"insert": ("INSERT", table.encrypted)} | {name: (f"UPDATE OF {name}", [name]) for name in table.encrypted}
    for name, (event, columns) in events.items():
        tx.execute(
            f"CREATE TRIGGER IF NOT EXISTS {table.name}_guard_{name} BEFORE {event} ON {table.name} "
            f"WHEN {' OR '.join(_is_foreign(tx, table, column) for column in columns)} "
            f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
        )


def _on_postgres(tx: Transaction, table: Table) -> None:
    tests = (f"NEW.{name} IS DISTINCT FROM OLD.{name} AND {_is_foreign(tx, table, name)}" for name in table.encrypted)
    tx.execute(
        f"CREATE OR REPLACE FUNCTION {table.name}_guard() RETURNS trigger LANGUAGE plpgsql AS $guard$ BEGIN "
        f"IF {' OR '.join(tests)} THEN RAISE check_violation USING MESSAGE = '{REFUSAL}'; END IF; RETURN NEW; "
        "END $guard$"
    )
    tx.execute(f"DROP TRIGGER IF EXISTS guard ON {table.name}")
    tx.execute(
        f"CREATE TRIGGER guard BEFORE INSERT OR UPDATE OF {', '.join(table.encrypted)} ON {table.name} "
        f"FOR EACH ROW EXECUTE FUNCTION {table.name}_guard()"
    )
