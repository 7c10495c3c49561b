"""Opens a connection to PostgreSQL for a store or a source, and tells a pooler from a proxy."""

import contextlib
import secrets
import selectors
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import pq

_READ_BY_PSYCOPG = ("host", "hostaddr", "port", "connect_timeout", "target_session_attrs", "load_balance_hosts")
"""psycopg acts on these itself. It looks for them in the URL and the environment, but not in a service file."""
_STARTED_AS = b"SELECT reset_val FROM pg_settings WHERE name = 'application_name'"
_PROBE_SECONDS = 10


def parameters(conninfo: str, defaults: Mapping[str, str]) -> dict[str, Any]:
    """Returns what to connect with. The URL comes first, then a service file, the environment, and `defaults`."""
    given = psycopg.conninfo.conninfo_to_dict(conninfo)
    # libpq reads the URL's service only when asked to connect. An invalid mode stops it before it opens a socket.
    unopened = pq.PGconn.connect_start(psycopg.conninfo.make_conninfo(conninfo, sslmode="invalid").encode())
    found = {option.keyword.decode(): option.val for option in unopened.info}
    unopened.finish()
    configured = {name: value.decode() for name in (*defaults, *_READ_BY_PSYCOPG) if (value := found.get(name))}
    return {**defaults, **configured, **given, "client_encoding": "UTF8"}


def is_pooled(connection: psycopg.Connection[Any], server_pid: int, opened_with: Mapping[str, Any]) -> bool:
    """Whether the server's session may be shared with other clients. `server_pid` is its `pg_backend_pid()`.

    A pooler makes up the process id that it reports on connecting, but so does a proxy such as Neon's, which gives each
    client a session of its own. So a second connection is opened under a name that nobody else has. A proxy starts a
    session with that name. A pooler starts sessions for no client in particular, and renames them afterwards.
    """
    info = connection.info
    if server_pid == info.backend_pid:
        return False
    name = f"waypost probe {secrets.token_hex(8)}"
    same_place = {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
    # PgBouncer does start a session for a client that asks for replication.
    options: dict[str, Any] = {**opened_with, **same_place, "application_name": name, "replication": None}
    with contextlib.closing(psycopg.connect(**options)) as probe:
        return _started_as(probe.pgconn) != name.encode()


def _started_as(raw: pq.abc.PGconn) -> bytes | None:
    raw.send_query(_STARTED_AS)
    with selectors.DefaultSelector() as selector:
        selector.register(raw.socket, selectors.EVENT_READ)
        while raw.is_busy():
            if not selector.select(_PROBE_SECONDS):
                raise psycopg.OperationalError(f"the server has not answered for {_PROBE_SECONDS} seconds")
            raw.consume_input()
    result = raw.get_result()
    return result.get_value(0, 0) if result and result.ntuples else None
