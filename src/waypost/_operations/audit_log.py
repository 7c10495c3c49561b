"""The audit log: who did what, written in the transaction that did it."""

import functools
import getpass
import json
import logging
import os
import socket
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from waypost._errors import StoreError, UsageError
from waypost._journal.documents import timestamp
from waypost._journal.records import MAX_ID_CHARACTERS
from waypost._operations.pages import check_limit
from waypost._policy import fork_rules
from waypost._policy.retries import whole_number
from waypost._store.interface import Transaction, Work, unescape
from waypost._store.queries import reports
from waypost._store.store import Store
from waypost._store.tables import audit, history, runs
from waypost._values.credentials import masked_text
from waypost._values.secrets import mask_urls

T = TypeVar("T")

_MAX_REASON_CHARACTERS = 10_000
_MAX_PAGE_ENTRIES = 10_000


class Actor(NamedTuple):
    via: str
    """`python`, `cli`, `api` or `console`."""
    name: str | None = None
    token: str | None = None
    """The id of the token that `name` comes from."""


PROGRAM = Actor("python")
acting: ContextVar[Actor] = ContextVar("acting", default=PROGRAM)


def is_by_hand() -> bool:
    """Whether a person is acting, through a command, the API or the console.

    Routine actions, such as sending a message or making a backup, are audited only then, because programs do them all
    day.
    """
    return acting.get() != PROGRAM


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"user {os.getuid()}"


def person(by: str | None) -> str:
    """The name to record for a decision: `by`, or else the token's name, or else the user of this process."""
    if by is not None and not (isinstance(by, str) and 0 < len(by) <= MAX_ID_CHARACTERS):
        raise UsageError(f"Who decided is a name of 1 to {MAX_ID_CHARACTERS} characters, not {by!r:.60}.")
    name = by or acting.get().name or user()
    return f"{name} (a person)" if name == history.AUTOMATIC else name  # that name marks automatic rewinds


def check_reason(reason: str | None) -> str | None:
    if reason is not None and not (isinstance(reason, str) and len(reason) <= _MAX_REASON_CHARACTERS):
        raise UsageError(f"A reason is text of at most {_MAX_REASON_CHARACTERS} characters.")
    return reason and mask_urls(reason)


class Deed:
    """An audit entry that is yet to be written.

    Create it in the caller's thread. It reads `acting`, and the transaction may run in another thread.
    """

    def __init__(self, action: str, subject: str = "", by: str | None = None, **detail: Any) -> None:
        if fork_id := fork_rules.current_fork.get():
            raise UsageError(f"Run {fork_id} is a fork, so its code cannot {action} anything; do that in an effect.")
        fork_rules.refuse_stray(f"{action} anything")
        actor = acting.get()
        account = f"token {actor.token}" if actor.token else f"{user()}@{socket.gethostname()}"
        self._by, self._action, self._subject = by or actor.name or user(), action, subject
        self._detail = {"via": actor.via, "account": account} | detail

    def record(self, tx: Transaction, subject: str = "", /, **more: Any) -> None:
        """Writes the entry. `subject` and `more` add what is known only once the work is done."""
        detail = {name: value for name, value in (self._detail | more).items() if value is not None}
        subject = subject or self._subject
        if (
            "#" in subject
            and subject.isprintable()
            and runs.get(tx, subject) is None
            and (child := reports.child_named(tx, subject))
        ):
            subject, detail = child[0].id, detail | {"child": subject}
        audit.add(tx, self._by, self._action, subject, detail)

    def commit_with(self, store: Store, work: Work[T]) -> T:
        """Does `work` and records this entry in one transaction."""

        def both(tx: Transaction) -> T:
            result = work(tx)
            self.record(tx)
            return result

        return store.write(both)

    def record_copy(self, store: Store) -> None:
        """Records that a person copied data out of the store.

        A failure is only logged, because a store that cannot be written is the one that most needs copying.
        """
        if not is_by_hand():
            return
        logger = logging.getLogger("waypost")
        if store.is_older:
            logger.warning("The copy is not in the audit log, as that would migrate the store.")
            return
        try:
            store.write(self.record)
        except StoreError as error:
            logger.warning("The copy is not in the audit log. %s", error)


def veiled(*names: str) -> str:
    """A digest to log in place of erased names. Someone who knows the names can still find the entry."""
    return sha256("\n".join(names).encode("utf-8", "surrogatepass")).hexdigest()[:16]


@dataclass(frozen=True)
class AuditEntry:
    """One entry of the audit log."""

    __module__ = "waypost"

    number: int
    at: str
    by: str
    """The token's name, or else the name that the person gave."""
    account: str
    """The token's id, or else the user and the host of the process."""
    via: str
    action: str
    subject: str
    """The run, review, token, memory or app that it was done to."""
    reason: str | None
    detail: dict[str, Any]
    digest: str
    """A hash of the log up to and including this entry."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def newest(
    store: Store, by: str | None, action: str | None, subject: str | None, before: int | None, limit: int
) -> list[AuditEntry]:
    wanted, most = {"actor": by, "action": action, "subject": subject}, check_limit(limit, _MAX_PAGE_ENTRIES)
    first = None if before is None else whole_number(before, "before=", least=1)
    return [*map(_entry_of, store.read(lambda tx: audit.newest(tx, wanted, first, most)))]


def _entry_of(row: audit.Row) -> AuditEntry:
    try:
        detail = json.loads(row.detail)
        account, via, reason = detail.pop("account"), detail.pop("via"), detail.pop("reason", None)
        head = row.number, str(timestamp(row.at)), unescape(row.actor), account, via, row.action
        return AuditEntry(*head, unescape(row.subject), reason and masked_text(reason), detail, row.digest)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise StoreError(f"Entry {row.number} of the audit log is damaged.") from None


def first_break(store: Store, anchor: str | None) -> str | None:
    """Describes the first break in the log's hash chain, if any. The chain must include the digest `anchor`."""
    number, digest, anchored = 0, "", anchor is None
    while page := store.read(functools.partial(audit.after, number=number)):
        for row in page:
            if row.number != number + 1:
                return f"Entry {number + 1} of the audit log is missing."
            if row.digest != row.digest_after(digest):
                return f"Entry {row.number} of the audit log is not as it was written."
            number, digest, anchored = row.number, row.digest, anchored or row.digest == anchor
    return None if anchored else f"The audit log has no entry with the digest {anchor}: it was cut short or rewritten."
