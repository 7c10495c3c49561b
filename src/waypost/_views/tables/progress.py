"""The SQL for how far each source and view has come, for barriers, and for the maintainer's lease.

A barrier is a reader's request that the maintainer catch up with a source. A build is one complete computation of a
view. Builds, mirrors and links are identified by numbers from one sequence.
"""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from waypost._store.interface import Columns, Transaction, escape, unescape
from waypost._store.store import Store
from waypost._views.sources.protocol import Table
from waypost._views.tables import entities, leases, mirrors, reviews

_SOURCE = Columns("waypost_sources", "name app state")


class Progress(msgspec.Struct):
    position: str | None = None
    as_of: float | None = None
    """Everything that the source had committed before this time, by the store's clock, has been applied."""
    answered: int = 0
    """The last barrier that was asked for before `as_of`."""
    complete: bool = False
    """Whether the first snapshot is complete."""


class Shape(msgspec.Struct):
    """What a reader has to know of a captured table."""

    table: Table
    excluded: list[str]


def shapes_of(tables: Mapping[str, Table], excluded: Mapping[str, Collection[str]]) -> str:
    shapes = {name: Shape(table, sorted(excluded.get(name, ()))) for name, table in tables.items()}
    return msgspec.json.encode(shapes, enc_hook=dict).decode()


shapes_in = msgspec.json.Decoder(dict[str, Shape]).decode


class SourceState(msgspec.Struct):
    capture: str
    places: list[str] = []
    """Every location of the source at which the capture may have created something, such as a slot or triggers."""
    specification: str = ""
    shapes: str = ""
    """The shapes of its mirrored tables as JSON. They are seldom needed, so they are not decoded with the rest."""
    numbers: dict[str, int] = {}
    """The numbers of its mirrors and their links, by name."""
    linking: dict[str, str] = {}
    """The links that are still being filled, each with the last key that is done."""
    progress: Progress = msgspec.field(default_factory=Progress)
    whole: bool = False
    """Its mirrors hold a consistent state of the source, and a capture can resume from the position."""
    copied: int = 0
    expected: int | None = None
    retained_bytes: int | None = None
    trouble: str | None = None

    @property
    def copied_text(self) -> str:
        return f"{self.copied:,}{f' of about {self.expected:,}' if self.expected else ''} rows"


class ViewState(msgspec.Struct):
    app: str
    birth: str
    """A random id that tells this view's feed cursors from those of a dropped view with the same name."""
    serving: int | None = None
    sources: dict[str, Progress] = {}
    """Each source's progress when the serving build was last up to date."""
    key_kinds: list[str] = []
    index: list[str] = []
    aliased: bool = False
    """Its entities come from an identity, so they can also be found by ids that were merged into them."""
    key_collations: list[str | None] = []
    """Unless it is empty, an entity is also found by other spellings of its key."""
    collated: list[str] = []
    """The links with collations that the newest build was made through."""
    torn: bool = False
    """Only some of the entities that a change has touched have been recomputed so far."""
    horizon: int = 0
    """The feed has forgotten the removals up to this version."""

    fingerprint: str = ""
    """The fingerprint of the newest build's code. If it is empty, a new build is needed."""
    building: int | None = None
    built_to: str | None = None
    """The last root key that the new build has computed."""
    carried_to: int | None = None
    """Once the root keys are done: the last version of the serving build that the new one has been compared with."""
    backlog: bool = False
    overrun: bool = False
    """The backlog has grown again before it was finished.

    With one hot row, it would never finish unless input pauses.
    """
    refreshed_to: str | None = None
    """While a new maintainer computes the serving build again, in place: the last root key that it has done."""
    refusal: str | None = None
    """The error if the view's function has asked for the time, in which case its index cannot be complete."""
    outside_read: tuple[str, str] | None = None
    """A fingerprint, and something that the code with that fingerprint has read and the fingerprint does not cover."""


class IdentityState(msgspec.Struct):
    fingerprint: str = ""
    """If it is empty, a new build is needed."""
    numbers: dict[str, int] = {}
    """The numbers of its entities, records and blocks, and of the records that have failed or await work."""
    building: bool = False
    unread: list[str] = []
    """The tables that the build has yet to read."""
    read_to: str | None = None
    unmatched: bool = False
    unclustered: bool = False
    code: str = ""
    """The digest of the declaration that it is built from."""
    refreshed_to: str | None = None
    """While a new maintainer reads the records' fields again: the last record that it has done."""

    @property
    def is_built(self) -> bool:
        return bool(self.fingerprint) and not self.building

    @property
    def is_current(self) -> bool:
        return self.is_built and not (self.unmatched or self.unclustered)


view_state = msgspec.json.Decoder(ViewState).decode
_source_state = msgspec.json.Decoder(SourceState).decode


def sources_of(tx: Transaction, app: str) -> dict[str, SourceState]:
    rows = tx.select(_SOURCE, "FROM waypost_sources WHERE app = ? ORDER BY name", (escape(app),))
    return {name: _source_state(state) for name, _, state in rows}


def views_of(tx: Transaction, app: str) -> dict[str, ViewState]:
    rows = tx.execute("SELECT name, state FROM waypost_views WHERE app = ? ORDER BY name", (escape(app),))
    return {name: view_state(state) for name, state in rows}


def identities_of(tx: Transaction, app: str) -> dict[str, IdentityState]:
    """The app's identities by subject, which is `@` and the name."""
    rows = tx.execute("SELECT name, state FROM waypost_identities WHERE app = ? ORDER BY name", (escape(app),))
    return {f"@{name}": msgspec.json.decode(state, type=IdentityState) for name, state in rows}


def view(tx: Transaction, name: str) -> ViewState | None:
    row = tx.execute("SELECT state FROM waypost_views WHERE name = ?", (name,)).fetchone()
    return view_state(row[0]) if row else None


def app_with(tx: Transaction, table: str, name: str) -> str | None:
    """`table` is `sources`, `identities` or `views`."""
    row = tx.execute(f"SELECT app FROM waypost_{table} WHERE name = ?", (name,)).fetchone()
    return unescape(row[0]) if row else None


def apps(tx: Transaction) -> list[str]:
    return sorted(unescape(app) for (app,) in tx.execute("SELECT DISTINCT app FROM waypost_sources"))


def save_source(tx: Transaction, app: str, name: str, state: SourceState) -> None:
    row = name, escape(app), msgspec.json.encode(state).decode()
    tx.insert(_SOURCE, row, "ON CONFLICT (name) DO UPDATE SET state = excluded.state")


def save_view(tx: Transaction, app: str, name: str, state: ViewState) -> None:
    sql = "INSERT INTO waypost_views VALUES (?, ?, ?, ?) ON CONFLICT (name) "
    sql += "DO UPDATE SET serving = excluded.serving, state = excluded.state"
    tx.execute(sql, (name, escape(app), state.serving, msgspec.json.encode(state).decode()))


def save_identity(tx: Transaction, app: str, subject: str, state: IdentityState) -> None:
    sql = "INSERT INTO waypost_identities VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET state = excluded.state"
    tx.execute(sql, (subject[1:], escape(app), msgspec.json.encode(state).decode()))


def drop_identity(tx: Transaction, subject: str, state: IdentityState) -> None:
    scrap(tx, state.numbers.values())
    reviews.drop(tx, subject)
    tx.execute("DELETE FROM waypost_identities WHERE name = ?", (subject[1:],))


def drop_source(tx: Transaction, name: str, state: SourceState) -> None:
    scrap(tx, state.numbers.values())
    tx.execute("DELETE FROM waypost_sources WHERE name = ?", (name,))


def drop_view(tx: Transaction, name: str, state: ViewState) -> None:
    scrap(tx, (state.serving, state.building))
    entities.unexpose(tx, name)
    reviews.drop(tx, name)
    tx.execute("DELETE FROM waypost_views WHERE name = ?", (name,))


def take_numbers(tx: Transaction, count: int) -> int:
    """Takes `count` numbers from the store's sequence, and returns the first.

    The sequence stays locked until the commit.
    """
    tx.execute("UPDATE waypost_sequence SET last = last + ? WHERE id = 1", (count,))
    return last_number(tx) - count + 1


def last_number(tx: Transaction) -> int:
    return int(tx.execute("SELECT last FROM waypost_sequence WHERE id = 1").fetchone()[0])


def scrap(tx: Transaction, numbers: Iterable[int | None]) -> None:
    """Marks mirrors, links or builds for `sweep` to remove, a little at a time."""
    for number in filter(None, numbers):
        tx.execute("INSERT INTO waypost_scraps VALUES (?) ON CONFLICT DO NOTHING", (number,))


def sweep(tx: Transaction, most: int) -> bool:
    """Removes some rows of what has been scrapped. Returns False once there is nothing left."""
    row = tx.execute(f"SELECT number FROM waypost_scraps ORDER BY number LIMIT 1{tx.skip_locked}").fetchone()
    if row and not (mirrors.sweep(tx, row[0], most) or entities.sweep(tx, row[0], most)):
        tx.execute("DELETE FROM waypost_scraps WHERE number = ?", row)
    return bool(row)


def ask_barriers(tx: Transaction, names: Iterable[str]) -> dict[str, int]:
    for name in sorted(names):
        sql = (
            "INSERT INTO waypost_barriers AS old VALUES (?, 1) ON CONFLICT (source) DO UPDATE SET asked = old.asked + 1"
        )
        tx.execute(sql, (name,))
    return {name: asked for name, asked in barriers(tx).items() if name in names}


def barriers(tx: Transaction) -> dict[str, int]:
    return dict(tx.execute("SELECT source, asked FROM waypost_barriers ORDER BY source").fetchall())


def maintainer(tx: Transaction, store: Store, app: str) -> str | None:
    """The process that maintains the app's views now, if there is one."""
    return leases.holder(tx, store, _lease_row(app))


def maintainer_lease(store: Store, app: str, owner: str, seconds: float) -> leases.Lease:
    """The lease on an app's views, not yet acquired. It has an epoch, as maintainers can share an owner's name."""
    return leases.Lease(store, _lease_row(app), owner, seconds, epoch=0)


def _lease_row(app: str) -> leases.Row:
    return leases.Row("waypost_maintainers", {"app": escape(app)}, {"epoch": 0})
