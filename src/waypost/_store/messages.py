"""The SQL for messages. Each belongs to a top-level run, and may be addressed to the scope of one of its children."""

import json
from hashlib import blake2b

from waypost._journal.records import Message
from waypost._store.transaction import Transaction, escape, unescape


def _sender(topic: str, scope: str, sender_id: str) -> str:
    """A digest, as the three together could be too long for an index."""
    return blake2b(json.dumps([topic, scope, sender_id]).encode(), digest_size=16).hexdigest()


def was_sent(tx: Transaction, run_id: str, topic: str, scope: str, sender_id: str) -> bool:
    sql = "SELECT 1 FROM waypost_messages WHERE run = ? AND sender_id = ?"
    return tx.execute(sql, (run_id, _sender(topic, scope, sender_id))).fetchone() is not None


def add(tx: Transaction, run_id: str, topic: str, scope: str, sender_id: str | None, value: bytes) -> None:
    (last,) = tx.execute("SELECT max(number) FROM waypost_messages WHERE run = ?", (run_id,)).fetchone()
    tx.execute(
        "INSERT INTO waypost_messages (run, number, topic, scope, sender_id, sent_at, value) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        (run_id, (last or 0) + 1, escape(topic), scope, sender_id and _sender(topic, scope, sender_id), tx.now, value),
    )


def first_unread(tx: Transaction, run_id: str, topic: str, scope: str) -> Message | None:
    row = tx.execute(
        "SELECT number, value, sent_at FROM waypost_messages WHERE run = ? AND topic = ? AND read_by IS NULL "
        "AND refusal IS NULL AND scope = substr(?, 1, length(scope)) ORDER BY number LIMIT 1",
        (run_id, escape(topic), scope),
    ).fetchone()
    return Message(row[0], topic, row[1], row[2], None) if row else None


def unread(tx: Transaction, run_id: str) -> list[Message]:
    """With those that were refused."""
    sql = "SELECT number, topic, value, sent_at, refusal FROM waypost_messages WHERE run = ? AND read_by IS NULL"
    return [
        Message(number, unescape(topic), value, sent_at, refusal and unescape(refusal))
        for number, topic, value, sent_at, refusal in tx.execute(f"{sql} ORDER BY number", (run_id,)).fetchall()
    ]


def mark_read(tx: Transaction, run_id: str, number: int, call: int) -> bool:
    """False if another call came first."""
    sql = "UPDATE waypost_messages SET read_by = ? WHERE run = ? AND number = ? AND read_by IS NULL"
    return bool(tx.execute(sql, (call, run_id, number)).rowcount)


def put_back(tx: Transaction, run_id: str, call: int) -> None:
    tx.execute("UPDATE waypost_messages SET read_by = NULL WHERE run = ? AND read_by = ?", (run_id, call))


def refuse(tx: Transaction, run_id: str, number: int, why: str) -> None:
    """Its sender's id is freed, so that it can be sent again in a better form."""
    sql = "UPDATE waypost_messages SET refusal = ?, sender_id = NULL WHERE run = ? AND number = ?"
    tx.execute(sql, (escape(why), run_id, number))
