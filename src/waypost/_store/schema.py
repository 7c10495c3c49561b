"""The schema, as the migrations that lead to it. A store's format is the number of migrations it has had.

A migration that has been released is never edited. To change the schema, add to a newer one.
"""

from waypost._errors import StoreError
from waypost._store.interface import SQLITE, Dialect, Transaction

_RUNS = (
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
        version TEXT NOT NULL,
        interrupt TEXT,
        nudged BIGINT NOT NULL,
        reason TEXT,
        detail TEXT,
        wake_at DOUBLE PRECISION,
        owner TEXT,
        epoch BIGINT NOT NULL,
        lease_until DOUBLE PRECISION NOT NULL,
        crashes INTEGER NOT NULL,
        tokens BIGINT NOT NULL DEFAULT 0,
        cost TEXT NOT NULL DEFAULT '0',
        queue TEXT NOT NULL,
        priority INTEGER NOT NULL,
        line TEXT,
        ticket BIGINT,
        behind INTEGER NOT NULL DEFAULT 0,
        pruned_to INTEGER NOT NULL DEFAULT 0,
        outcome BLOB
    )""",
    "CREATE INDEX waypost_runs_by_status ON waypost_runs (status, created_at)",
    "CREATE INDEX waypost_runs_by_age ON waypost_runs (created_at)",
    "CREATE INDEX waypost_runs_waiting ON waypost_runs (status, app, workflow, version, queue, id) "
    "WHERE status = 'waiting'",
    "CREATE INDEX waypost_runs_paused ON waypost_runs (created_at) WHERE reason = 'paused'",
    "CREATE INDEX waypost_runs_by_wake_at ON waypost_runs (app, wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX waypost_runs_ready ON waypost_runs (app, queue, priority DESC, created_at) "
    "WHERE status = 'queued' AND behind = 0",
    "CREATE INDEX waypost_runs_lines ON waypost_runs (line, ticket) WHERE ticket IS NOT NULL",
    "CREATE INDEX waypost_runs_ended ON waypost_runs (pruned_to, updated_at) "
    "WHERE status IN ('completed', 'failed', 'cancelled')",
    # Apart from the run's row, which every write has to touch.
    "CREATE TABLE waypost_inputs (run TEXT NOT NULL PRIMARY KEY, bundle TEXT NOT NULL, args BLOB NOT NULL)",
    "CREATE TABLE waypost_bundles (digest TEXT NOT NULL PRIMARY KEY, value BLOB NOT NULL)",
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
        taken_from TEXT,
        blob_digest TEXT,
        checksum BLOB NOT NULL,
        entry TEXT,
        compared BLOB,
        args BLOB,
        outcome BLOB,
        PRIMARY KEY (run, number)
    )""",
    "CREATE UNIQUE INDEX waypost_calls_by_once_key ON waypost_calls (once_key) WHERE once_key IS NOT NULL",
    "CREATE INDEX waypost_calls_by_taken_from ON waypost_calls (taken_from) WHERE taken_from IS NOT NULL",
    "CREATE INDEX waypost_calls_awaiting ON waypost_calls (run) WHERE state = 'awaiting_approval'",
    "CREATE INDEX waypost_calls_doubtful ON waypost_calls (run) WHERE state = 'in_doubt'",
    "CREATE INDEX waypost_calls_open ON waypost_calls (run, state) "
    "WHERE state IN ('sending', 'awaiting_approval', 'approved', 'waiting', 'running', 'retrying')",
    "CREATE INDEX waypost_calls_checkpoints ON waypost_calls (run, number) WHERE kind = 'checkpoint'",
    "CREATE INDEX waypost_calls_by_blob ON waypost_calls (blob_digest) WHERE blob_digest IS NOT NULL",
    "CREATE INDEX waypost_calls_notes ON waypost_calls (run, number) WHERE kind = 'note'",
    "CREATE INDEX waypost_calls_children ON waypost_calls (run) WHERE kind = 'child'",
    "CREATE TABLE waypost_blobs (digest TEXT NOT NULL PRIMARY KEY, size BIGINT NOT NULL, location TEXT, value BLOB)",
    "CREATE TABLE waypost_litter (location TEXT NOT NULL PRIMARY KEY, since DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE waypost_messages (
        run TEXT NOT NULL,
        number INTEGER NOT NULL,
        topic TEXT NOT NULL,
        scope TEXT NOT NULL,
        sender_id TEXT,
        sent_at DOUBLE PRECISION NOT NULL,
        read_by INTEGER,
        refusal TEXT,
        value BLOB NOT NULL,
        PRIMARY KEY (run, number)
    )""",
    "CREATE INDEX waypost_messages_unread ON waypost_messages (run, number) WHERE read_by IS NULL",
    "CREATE UNIQUE INDEX waypost_messages_sent ON waypost_messages (run, sender_id) WHERE sender_id IS NOT NULL",
    """CREATE TABLE waypost_breakers (
        app TEXT NOT NULL,
        name TEXT NOT NULL,
        failures INTEGER NOT NULL,
        open_until DOUBLE PRECISION,
        PRIMARY KEY (app, name)
    )""",
    """CREATE TABLE waypost_workers (
        id TEXT NOT NULL PRIMARY KEY,
        live_until DOUBLE PRECISION NOT NULL,
        about TEXT NOT NULL
    )""",
    """CREATE TABLE waypost_receipts (
        token TEXT NOT NULL PRIMARY KEY,
        committed INTEGER NOT NULL,
        at DOUBLE PRECISION NOT NULL
    )""",
    """CREATE TABLE waypost_conversations (
        id TEXT NOT NULL PRIMARY KEY,
        app TEXT NOT NULL,
        name TEXT,
        format TEXT NOT NULL,
        run TEXT NOT NULL,
        opened_at INTEGER NOT NULL,
        expires_at DOUBLE PRECISION
    )""",
    "CREATE INDEX waypost_conversations_by_run ON waypost_conversations (run)",
    "CREATE INDEX waypost_conversations_by_expiry ON waypost_conversations (expires_at) WHERE expires_at IS NOT NULL",
    """CREATE TABLE waypost_entries (
        conversation TEXT NOT NULL,
        position INTEGER NOT NULL,
        kind TEXT NOT NULL,
        head TEXT NOT NULL,
        run TEXT NOT NULL,
        after INTEGER NOT NULL,
        source INTEGER,
        value BLOB NOT NULL,
        PRIMARY KEY (conversation, position)
    )""",
    "CREATE INDEX waypost_entries_leaning ON waypost_entries (run) WHERE source IS NOT NULL",
    """CREATE TABLE waypost_history (
        run TEXT NOT NULL,
        number INTEGER NOT NULL,
        event TEXT NOT NULL,
        PRIMARY KEY (run, number)
    )""",
)

_MEMORY = (
    """CREATE TABLE waypost_collections (
        id TEXT NOT NULL PRIMARY KEY,
        app TEXT NOT NULL,
        name TEXT NOT NULL,
        dimensions INTEGER,
        erasures BIGINT NOT NULL DEFAULT 0,
        scrubbed BIGINT NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE waypost_shelves (
        id TEXT NOT NULL PRIMARY KEY,
        path TEXT COLLATE BINARY NOT NULL,
        scope TEXT NOT NULL,
        token TEXT NOT NULL,
        serial BIGINT NOT NULL,
        memories BIGINT NOT NULL,
        length BIGINT NOT NULL,
        removals BIGINT NOT NULL
    )""",
    "CREATE INDEX waypost_shelves_by_path ON waypost_shelves (path)",
    """CREATE TABLE waypost_memories (
        shelf TEXT NOT NULL,
        serial BIGINT NOT NULL,
        key TEXT NOT NULL,
        version BIGINT NOT NULL,
        state TEXT NOT NULL,
        run TEXT,
        call INTEGER,
        at DOUBLE PRECISION NOT NULL,
        expires_at DOUBLE PRECISION,
        words BLOB NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (shelf, serial)
    )""",
    "CREATE UNIQUE INDEX waypost_memories_by_key ON waypost_memories (shelf, key, version)",
    "CREATE UNIQUE INDEX waypost_memories_current ON waypost_memories (shelf, key) WHERE state = 'current'",
    "CREATE INDEX waypost_memories_by_run ON waypost_memories (run, call) WHERE run IS NOT NULL",
    "CREATE INDEX waypost_memories_by_expiry ON waypost_memories (shelf, expires_at) WHERE expires_at IS NOT NULL",
    """CREATE TABLE waypost_postings (
        word BIGINT NOT NULL,
        serial BIGINT NOT NULL,
        count INTEGER NOT NULL,
        length INTEGER NOT NULL,
        PRIMARY KEY (word, serial, count, length)
    ) WITHOUT ROWID""",
    "CREATE TABLE waypost_words (word BIGINT NOT NULL PRIMARY KEY, memories BIGINT NOT NULL) WITHOUT ROWID",
    """CREATE TABLE waypost_vectors (
        shelf TEXT NOT NULL,
        serial BIGINT NOT NULL,
        arrival BIGINT,
        tries INTEGER NOT NULL,
        due DOUBLE PRECISION,
        vector BLOB,
        PRIMARY KEY (shelf, serial)
    )""",
    "CREATE INDEX waypost_vectors_by_arrival ON waypost_vectors (shelf, arrival) WHERE arrival IS NOT NULL",
    "CREATE INDEX waypost_vectors_wanted ON waypost_vectors (shelf, serial, due) WHERE due IS NOT NULL",
    """CREATE TABLE waypost_uses (
        path TEXT COLLATE BINARY NOT NULL,
        key TEXT NOT NULL,
        run TEXT NOT NULL,
        PRIMARY KEY (path, key, run)
    ) WITHOUT ROWID""",
    "CREATE INDEX waypost_uses_by_run ON waypost_uses (run)",
)

_VIEWS = (
    """CREATE TABLE waypost_maintainers (
        app TEXT NOT NULL PRIMARY KEY,
        owner TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        lease_until DOUBLE PRECISION NOT NULL
    )""",
    "CREATE TABLE waypost_sources (name TEXT NOT NULL PRIMARY KEY, app TEXT NOT NULL, state TEXT NOT NULL)",
    """CREATE TABLE waypost_views (
        name TEXT NOT NULL PRIMARY KEY,
        app TEXT NOT NULL,
        serving BIGINT,
        state TEXT NOT NULL
    )""",
    "CREATE TABLE waypost_identities (name TEXT NOT NULL PRIMARY KEY, app TEXT NOT NULL, state TEXT NOT NULL)",
    "CREATE TABLE waypost_barriers (source TEXT NOT NULL PRIMARY KEY, asked BIGINT NOT NULL)",
    "CREATE TABLE waypost_sequence (last BIGINT NOT NULL, id INTEGER NOT NULL PRIMARY KEY)",
    "INSERT INTO waypost_sequence VALUES (0, 1)",
    "CREATE TABLE waypost_scraps (number BIGINT NOT NULL PRIMARY KEY)",
    """CREATE TABLE waypost_rows (
        slot TEXT COLLATE BINARY NOT NULL PRIMARY KEY,
        position TEXT NOT NULL,
        value BLOB NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE waypost_links (
        slot TEXT COLLATE BINARY NOT NULL,
        key TEXT COLLATE BINARY NOT NULL,
        PRIMARY KEY (slot, key)
    ) WITHOUT ROWID""",
    "CREATE TABLE waypost_dirty (slot TEXT COLLATE BINARY NOT NULL PRIMARY KEY) WITHOUT ROWID",
    """CREATE TABLE waypost_entities (
        key TEXT COLLATE BINARY NOT NULL,
        build BIGINT NOT NULL,
        version BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        error TEXT,
        value TEXT,
        typed TEXT,
        provenance TEXT,
        notes TEXT,
        PRIMARY KEY (key, build)
    )""",
    "CREATE INDEX waypost_entities_by_version ON waypost_entities (build, version)",
    "CREATE INDEX waypost_entities_gone ON waypost_entities (build, at) WHERE value IS NULL AND error IS NULL",
    """CREATE TABLE waypost_cursors (
        name TEXT NOT NULL,
        target TEXT NOT NULL,
        topic_id TEXT NOT NULL,
        position TEXT NOT NULL,
        owner TEXT NOT NULL,
        lease_until DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (name, target)
    )""",
)

_REVIEW = (
    """CREATE TABLE waypost_members (
        slot TEXT COLLATE BINARY NOT NULL PRIMARY KEY,
        entity TEXT COLLATE BINARY NOT NULL,
        ids TEXT NOT NULL,
        digest TEXT NOT NULL
    ) WITHOUT ROWID""",
    "CREATE INDEX waypost_members_by_entity ON waypost_members (entity)",
    """CREATE TABLE waypost_reviews (
        id TEXT NOT NULL PRIMARY KEY,
        subject TEXT NOT NULL,
        slot TEXT COLLATE BINARY NOT NULL,
        build BIGINT NOT NULL,
        since DOUBLE PRECISION,
        due DOUBLE PRECISION,
        asked_at DOUBLE PRECISION,
        run TEXT,
        question TEXT NOT NULL
    )""",
    "CREATE INDEX waypost_reviews_by_slot ON waypost_reviews (slot)",
    "CREATE INDEX waypost_reviews_ripening ON waypost_reviews (subject, due) WHERE asked_at IS NULL",
    "CREATE INDEX waypost_reviews_asked ON waypost_reviews (asked_at, id) WHERE asked_at IS NOT NULL",
    """CREATE TABLE waypost_decisions (
        id TEXT NOT NULL PRIMARY KEY,
        subject TEXT NOT NULL,
        key TEXT COLLATE BINARY NOT NULL,
        other TEXT COLLATE BINARY NOT NULL,
        question TEXT NOT NULL,
        answer TEXT NOT NULL,
        decider TEXT NOT NULL,
        reason TEXT,
        at DOUBLE PRECISION NOT NULL
    )""",
    "CREATE INDEX waypost_decisions_by_subject ON waypost_decisions (subject, at)",
    "CREATE INDEX waypost_decisions_by_key ON waypost_decisions (key)",
    "CREATE INDEX waypost_decisions_by_other ON waypost_decisions (other)",
    "CREATE TABLE waypost_repairs (id TEXT NOT NULL PRIMARY KEY, at DOUBLE PRECISION NOT NULL)",
    "CREATE TABLE waypost_nudges (id TEXT NOT NULL PRIMARY KEY, subject TEXT NOT NULL, key TEXT NOT NULL)",
)

_GRAPHS = (
    """CREATE TABLE waypost_graph_checkpoints (
        thread TEXT COLLATE BINARY NOT NULL,
        namespace TEXT COLLATE BINARY NOT NULL,
        id TEXT COLLATE BINARY NOT NULL,
        parent TEXT,
        graph_run TEXT,
        channels BLOB NOT NULL,
        metadata BLOB NOT NULL,
        recipe BLOB NOT NULL,
        PRIMARY KEY (thread, namespace, id)
    )""",
    "CREATE INDEX waypost_graph_checkpoints_by_run ON waypost_graph_checkpoints (graph_run) "
    "WHERE graph_run IS NOT NULL",
    """CREATE TABLE waypost_graph_writes (
        thread TEXT COLLATE BINARY NOT NULL,
        namespace TEXT COLLATE BINARY NOT NULL,
        checkpoint TEXT COLLATE BINARY NOT NULL,
        task TEXT NOT NULL,
        position INTEGER NOT NULL,
        path TEXT NOT NULL,
        channel TEXT NOT NULL,
        format TEXT NOT NULL,
        recipe BLOB NOT NULL,
        PRIMARY KEY (thread, namespace, checkpoint, task, position)
    ) WITHOUT ROWID""",
    """CREATE TABLE waypost_graph_pieces (
        thread TEXT COLLATE BINARY NOT NULL,
        digest TEXT COLLATE BINARY NOT NULL,
        recipe BLOB,
        value BLOB,
        PRIMARY KEY (thread, digest)
    )""",
    """CREATE TABLE waypost_graph_turns (
        thread TEXT COLLATE BINARY NOT NULL,
        number INTEGER NOT NULL,
        run TEXT NOT NULL,
        scope TEXT NOT NULL,
        is_open INTEGER NOT NULL,
        adopted TEXT,
        PRIMARY KEY (thread, number)
    )""",
)

_FENCE = (
    """CREATE TABLE waypost_fenced (
        run TEXT NOT NULL PRIMARY KEY,
        slot TEXT NOT NULL,
        number INTEGER NOT NULL,
        call_id TEXT,
        told INTEGER NOT NULL
    )""",
    "CREATE UNIQUE INDEX waypost_fenced_by_slot ON waypost_fenced (slot, number)",
    "CREATE UNIQUE INDEX waypost_fenced_by_call_id ON waypost_fenced (call_id) WHERE call_id IS NOT NULL",
    "CREATE INDEX waypost_fenced_owed ON waypost_fenced (slot, number) WHERE told = 0",
)

_ON_SQLITE, _ON_POSTGRES = "/* sqlite */ ", "/* postgres */ "
_APPEND_ONLY = "'The audit log can only be added to.'"
_NEVER_SEALED = "number, at, actor, action, subject, digest"
_IS_PLAIN = "NOT EXISTS (SELECT 1 FROM waypost_encryption)"

_ACCESS = (
    """CREATE TABLE waypost_tokens (
        digest TEXT NOT NULL PRIMARY KEY,
        about TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        expires_at DOUBLE PRECISION,
        revoked_at DOUBLE PRECISION
    )""",
    """CREATE TABLE waypost_sessions (
        digest TEXT NOT NULL PRIMARY KEY,
        kind TEXT NOT NULL,
        token TEXT NOT NULL,
        ends_at DOUBLE PRECISION NOT NULL
    )""",
    """CREATE TABLE waypost_audit (
        number BIGINT NOT NULL PRIMARY KEY,
        at DOUBLE PRECISION NOT NULL,
        actor TEXT NOT NULL,
        action TEXT NOT NULL,
        subject TEXT NOT NULL,
        detail TEXT NOT NULL,
        digest TEXT NOT NULL
    )""",
    "CREATE INDEX waypost_audit_by_subject ON waypost_audit (subject, number)",
    # In an encrypted store, a rotation has to seal each entry's detail anew.
    *(
        f"{_ON_SQLITE}CREATE TRIGGER waypost_audit_{name} BEFORE {event} ON waypost_audit WHEN {condition} "
        f"BEGIN SELECT RAISE(ABORT, {_APPEND_ONLY}); END"
        for name, event, condition in [
            ("delete", "DELETE", "1"),
            ("update", f"UPDATE OF {_NEVER_SEALED}", "1"),
            ("detail", "UPDATE OF detail", _IS_PLAIN),
        ]
    ),
    f"{_ON_POSTGRES}CREATE OR REPLACE FUNCTION waypost_refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
    f"IF TG_NARGS = 0 OR {_IS_PLAIN} THEN RAISE EXCEPTION {_APPEND_ONLY}; END IF; RETURN NULL; END $$",
    f"{_ON_POSTGRES}CREATE TRIGGER append_only BEFORE UPDATE OF {_NEVER_SEALED} OR DELETE OR TRUNCATE "
    "ON waypost_audit EXECUTE FUNCTION waypost_refuse()",
    f"{_ON_POSTGRES}CREATE TRIGGER seal_only BEFORE UPDATE OF detail ON waypost_audit "
    "EXECUTE FUNCTION waypost_refuse('unless it is encrypted')",
)

_ENCRYPTION = (
    "CREATE TABLE waypost_encryption (store TEXT NOT NULL PRIMARY KEY, mark TEXT NOT NULL)",
    "CREATE TABLE waypost_keys (header TEXT NOT NULL PRIMARY KEY, state TEXT NOT NULL)",
)

_FORMAT_1 = _RUNS + _MEMORY + _VIEWS + _REVIEW + _GRAPHS + _FENCE + _ENCRYPTION + _ACCESS

_FORMAT_2 = (
    """CREATE TABLE waypost_store (
        id TEXT NOT NULL PRIMARY KEY,
        lineage TEXT,
        restores INTEGER NOT NULL DEFAULT 0,
        confirmed INTEGER NOT NULL DEFAULT 0,
        confirmed_new INTEGER NOT NULL DEFAULT 0,
        restore TEXT,
        pruned_count BIGINT NOT NULL DEFAULT 0
    )""",
    f"{_ON_SQLITE}INSERT INTO waypost_store (id) VALUES (lower(hex(randomblob(16))))",
    f"{_ON_POSTGRES}INSERT INTO waypost_store (id) VALUES (md5(CAST(gen_random_uuid() AS TEXT)))",
    "ALTER TABLE waypost_runs ADD COLUMN format INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE waypost_runs ADD COLUMN confirmed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE waypost_runs ADD COLUMN restored_call INTEGER",
    "ALTER TABLE waypost_runs ADD COLUMN restored_position INTEGER",
    "ALTER TABLE waypost_runs ADD COLUMN awaits TEXT",
    "ALTER TABLE waypost_runs ADD COLUMN fork TEXT",
    "CREATE INDEX waypost_runs_awaiting ON waypost_runs (awaits) WHERE awaits IS NOT NULL",
    # Which run each of these waits for is in its detail, which may be encrypted. The empty id stands for any.
    "UPDATE waypost_runs SET awaits = '' WHERE status = 'blocked' AND reason = 'in_doubt'",
    # A cancel that came just before a block.
    "UPDATE waypost_runs SET status = 'queued', reason = NULL, detail = NULL, crashes = 0 WHERE status = 'blocked' "
    "AND interrupt = 'cancel' AND reason NOT IN ('in_doubt', 'undo_failed', 'damaged')",
    """CREATE TABLE waypost_counts (
        run TEXT NOT NULL,
        series TEXT NOT NULL,
        count BIGINT NOT NULL,
        taker TEXT,
        PRIMARY KEY (run, series)
    ) WITHOUT ROWID""",
    "CREATE INDEX waypost_counts_by_taker ON waypost_counts (taker) WHERE taker IS NOT NULL",
    "ALTER TABLE waypost_runs ADD COLUMN generation BIGINT NOT NULL DEFAULT 0",
    """CREATE TABLE waypost_once (
        app TEXT NOT NULL,
        name TEXT NOT NULL,
        first_app TEXT NOT NULL,
        first_name TEXT NOT NULL,
        format INTEGER NOT NULL,
        PRIMARY KEY (app, name)
    )""",
    "INSERT INTO waypost_once SELECT DISTINCT app, name, app, name, 1 "
    "FROM waypost_calls JOIN waypost_runs ON id = run WHERE once_key IS NOT NULL",
    """CREATE TABLE waypost_premises (
        run TEXT NOT NULL,
        call INTEGER NOT NULL,
        slot INTEGER NOT NULL,
        source TEXT COLLATE BINARY NOT NULL,
        name TEXT NOT NULL,
        reader TEXT NOT NULL,
        replaced INTEGER NOT NULL,
        stage INTEGER NOT NULL,
        checked_by INTEGER,
        told TEXT,
        value BLOB NOT NULL,
        PRIMARY KEY (run, call, slot)
    )""",
    "CREATE INDEX waypost_premises_by_name ON waypost_premises (run, name, replaced)",
    "CREATE INDEX waypost_premises_by_stage ON waypost_premises (run, source, stage)",
    """CREATE TABLE waypost_retired (
        memory TEXT NOT NULL,
        bucket INTEGER NOT NULL,
        version BIGINT NOT NULL,
        PRIMARY KEY (memory, bucket)
    ) WITHOUT ROWID""",
    "CREATE INDEX waypost_messages_by_topic ON waypost_messages (run, topic, scope, number) "
    "WHERE read_by IS NULL AND refusal IS NULL",
    "CREATE INDEX waypost_calls_receiving ON waypost_calls (run, name, scope COLLATE BINARY) "
    "WHERE kind = 'message' AND state = 'waiting'",
    "CREATE INDEX waypost_calls_waits ON waypost_calls (run, scope COLLATE BINARY) WHERE kind IN ('message', 'timer')",
    "ALTER TABLE waypost_maintainers ADD COLUMN deploy TEXT",
    "CREATE INDEX waypost_messages_by_reader ON waypost_messages (run, read_by) WHERE read_by IS NOT NULL",
)

CHANGES: list[tuple[str, ...]] = [_FORMAT_1, _FORMAT_2]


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


def migrate(tx: Transaction, version: int, to: int | None = None) -> None:
    for_other_database = _ON_POSTGRES if tx.dialect is SQLITE else _ON_SQLITE
    for change in CHANGES[version:to]:
        for statement in change:
            if not statement.startswith(for_other_database):
                tx.execute(_respelled(statement, tx.dialect))
    tx.execute("UPDATE waypost_schema SET version = ?", (to or len(CHANGES),))


def _respelled(statement: str, dialect: Dialect) -> str:
    """A released migration is never edited, and those have one text for both databases, in SQLite's words."""
    for word, replacement in dialect.schema_words.items():
        statement = statement.replace(word, replacement)
    return statement
