"""Real PostgreSQL and PgBouncer servers for tests and benchmarks, each on a loopback port of its own."""

import atexit
import base64
import contextlib
import functools
import hashlib
import hmac
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import psycopg

INSTALLED = Path(__file__).resolve().parents[2] / ".venv/servers"
_APART = {"pgvector": "postgres", "mongodb": "mongod", "mysql": "mysqld", "mariadb": "mariadbd"}
"""What `make NAME` installs in a prefix of its own, and its program."""

_HOW_TO_GET = {
    "postgres": "Install Debian's postgresql package, or install micromamba and run `make servers`.",
    "pgbouncer": "Install Debian's pgbouncer package, or run `make pgbouncer` as root, which starts no service.",
}

# Reads arguments for `kill` until its input closes, which happens however the process that owns the server ends.
_JANITOR = """
while read line; do last=$line; done
[ -z "$last" ] || { kill $last 2> /dev/null; sleep 1; }
rm -rf "$0"
"""


def in_memory():
    """A folder whose files cost no disk, or None if there is none with room to spare."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * 2**30 else None


class Missing(Exception):
    """A program is not installed. The text says how to get it."""


def need(*programs):
    """Skips the test unless these programs are installed. With CI=true it fails instead."""
    import pytest  # Benchmarks run without it.

    try:
        for program in programs:
            find(program)
    except Missing as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))


def find(program):
    """The path of a program, at which the servers' user can run it."""
    if program in _APART:
        if not (prefix := INSTALLED.with_name(program)).joinpath("bin", _APART[program]).exists():
            needs = "root on Debian" if program == "mariadb" else "micromamba"
            raise Missing(f"{program} is not installed. Run `make {program}`, which needs {needs}.")
        return _within_reach(prefix) / "bin" / _APART[program]
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    places = [INSTALLED / "bin", *debian, "/usr/sbin", *os.get_exec_path()]
    if not (found := shutil.which(program, path=os.pathsep.join(map(str, places)))):
        raise Missing(f"{program} is not installed. {_HOW_TO_GET.get(program, _HOW_TO_GET['postgres'])}")
    if Path(found).is_relative_to(INSTALLED):
        return _within_reach(INSTALLED) / "bin" / program
    return Path(found).resolve()


@functools.cache
def _within_reach(prefix):
    """The prefix, or a copy that lasts as long as this process if the prefix is somewhere like /root."""
    if subprocess.run(["test", "-x", prefix / "bin"], **_unprivileged()).returncode == 0:
        return prefix
    copy = Path(tempfile.mkdtemp(prefix="wp-", dir="/tmp"))  # No longer than any prefix.
    atexit.register(_Janitor(copy).finish)
    old = bytes(prefix)
    new = bytes(copy).ljust(len(old), b"/")

    def relocate(source, target):
        """Conda writes the prefix into its binaries, where only a path of the same length can replace it."""
        Path(target).write_bytes(Path(source).read_bytes().replace(old, new))
        shutil.copymode(source, target)

    unused = shutil.ignore_patterns("include", "man", "doc", "terminfo", "*.a")
    shutil.copytree(prefix, copy, symlinks=True, ignore=unused, copy_function=relocate, dirs_exist_ok=True)
    copy.chmod(0o755)
    return copy


def _unprivileged():
    """Options for a subprocess. Neither server agrees to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _free_port():
    """A port below those given to outgoing connections, so that none takes it while its server is down."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def _scram_verifier(password):
    """With one iteration, where PostgreSQL's own 4,096 would cost each connection more than most tests' queries do."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    client_key, server_key = (hmac.digest(salted, name, "sha256") for name in (b"Client Key", b"Server Key"))
    parts = (base64.b64encode(part).decode() for part in (salt, hashlib.sha256(client_key).digest(), server_key))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)


def _living():
    """The parent of every process that has not ended, by id."""
    rows = map(str.split, subprocess.check_output(["ps", "-Ao", "pid=,ppid=,stat="], text=True).splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


class _Janitor:
    """Ends a server and removes its directory, even if this process is killed."""

    def __init__(self, directory):
        self._process = subprocess.Popen(
            ["sh", "-c", _JANITOR, directory], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def watch(self, pid, how):
        self._process.stdin.write(f"-{how:d} {pid}\n".encode())

    def forget(self):
        self._process.stdin.write(b"\n")

    def finish(self):
        self._process.stdin.close()
        self._process.wait()


class _Server:
    """Runs from the start of a `with` block to its end, and keeps its port across restarts."""

    def __init__(self, password, directory=None):
        self.port = _free_port()
        self.password = password
        self._disk = directory
        self._process = self._cleanup = None

    def __enter__(self):
        if self._cleanup:  # A standby is running already.
            return self
        with contextlib.ExitStack() as cleanup:
            self.directory = Path(tempfile.mkdtemp(prefix="waypost-server-", dir=self._disk)).resolve()
            self._janitor = _Janitor(self.directory)
            cleanup.callback(self._janitor.finish)
            cleanup.callback(self._end, self._ABORT)
            if owner := _unprivileged():
                os.chown(self.directory, owner["user"], owner["group"])
            self._prepare()
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def url(self, database="postgres", user="postgres", password=None, port=None):
        """A URL for the superuser, unless told otherwise. Give a relay's `port` to go through it."""
        password = self.password if password is None else password
        user, password, database = (quote(part, safe="") for part in (user, password, database))
        return f"postgresql://{user}:{password}@127.0.0.1:{port or self.port}/{database}"

    def sql(self, statement, database="postgres"):
        """Runs a statement as the superuser, outside any transaction, and returns its rows."""
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def start(self):
        """Returns once the server accepts connections. Does nothing if it is running."""
        if self._process:
            return
        self._process = self._spawn(*self._command())
        self._janitor.watch(self._process.pid, self._ABORT)
        self._await(lambda: self._process.poll() is not None or self._ready(), "start")
        if self._process.returncode is not None:
            self._end(self._ABORT)
            raise self._failure("start")

    def stop(self):
        """Shuts down without waiting for clients to leave."""
        self._end(self._STOP)

    def save_image(self):
        """Copies the data directory, between a stop and a start."""
        self.stop()
        subprocess.run(["cp", "-a", "data", "image"], cwd=self.directory, check=True)
        self.start()

    def restore_image(self):
        self.stop()
        shutil.rmtree(self.directory / "data")
        (self.directory / "image").rename(self.directory / "data")
        self.start()

    def kill(self):
        """Sends SIGKILL to the server and its children, and returns once all are dead."""
        if not self._process:
            return
        self._process.send_signal(signal.SIGSTOP)  # So that it has no more children, and cannot react to their deaths.
        children = {pid for pid, parent in _living().items() if parent == self._process.pid}
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        self._end(signal.SIGKILL)
        self._await(lambda: children.isdisjoint(_living()), "die")

    def _end(self, how):
        if self._process:
            self._process.send_signal(how)
            self._process.wait(60)
            self._process = None
            self._janitor.forget()

    def _spawn(self, *command):
        environment = {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"}
        with open(self.directory / "log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.directory, env=environment, **streams, **_unprivileged())

    def _write(self, name, text):
        (self.directory / name).write_text(text)
        (self.directory / name).chmod(0o644)  # The directory keeps other users out.

    def _await(self, condition, verb):
        deadline = time.monotonic() + 60
        while not condition():
            if time.monotonic() > deadline:
                raise self._failure(verb)
            time.sleep(0.01)

    def _failure(self, verb):
        return RuntimeError(f"{type(self).__name__} in {self.directory} did not {verb}:\n{self.log()[-3000:]}")


class Postgres(_Server):
    """A new cluster. `directory` chooses the disk; under root, the user `nobody` must be able to enter it."""

    _STOP, _ABORT = signal.SIGINT, signal.SIGQUIT

    def __init__(self, fsync=False, settings=None, directory=None, build="postgres"):
        super().__init__(secrets.token_hex(12), directory or (None if fsync else in_memory()))
        self._programs = find(build).parent
        self._primary = None
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "fsync": fsync,
            "wal_init_zero": fsync,
            "wal_keep_size": "256MB",  # Lets a standby that was down catch up.
            **(settings or {}),
        }

    def new_database(self):
        """Creates an empty database and returns its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def standby(self, synchronous=True):
        """A running server that streams from this one, and lasts until this one's `with` block ends."""
        standby = Postgres(settings=self._settings, directory=self._disk)
        standby._primary, standby.password = self, self.password
        name = standby._settings["cluster_name"] = f"standby_{standby.port}"
        self._cleanup.enter_context(standby)
        if synchronous:
            self._commit_with(name)
        state = f"SELECT state, sync_state FROM pg_stat_replication WHERE application_name = '{name}'"
        self._await(lambda: self.sql(state) == [("streaming", "sync" if synchronous else "async")], "replicate")
        return standby

    def promote(self):
        """Makes this standby a primary that commits with no standby of its own."""
        if self.sql("SELECT pg_promote()") != [(True,)]:
            raise self._failure("become a primary")
        self._commit_with("")

    def kill(self):
        if self._process:
            segment = self._lock_file()[6].split()[1]
            super().kill()
            subprocess.run(["ipcrm", "-m", segment], check=True)  # Its shared memory would stay until a reboot.

    def _commit_with(self, name):
        self.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        self.sql("SELECT pg_reload_conf()")
        self._await(lambda: self.sql("SHOW synchronous_standby_names") == [(name,)], "reload")
        self.sql("CHECKPOINT")  # Commits heed the setting only once the checkpointer has read it.

    def _prepare(self):
        if self._primary:
            self._run("pg_basebackup", "--dbname", self._primary.url(), "--write-recovery-conf", "--checkpoint=fast")
        else:
            self._write("password", _scram_verifier(self.password))
            self._run("initdb", "--username=postgres", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8")
        with open(self.directory / "data/postgresql.conf", "a") as file:
            for name, value in self._settings.items():
                file.write("{} = '{}'\n".format(name, str(value).replace("'", "''")))

    def _run(self, program, *arguments):
        if self._spawn(self._programs / program, "--pgdata=data", "--no-sync", *arguments).wait() != 0:
            raise self._failure(f"get through {program}")

    def _command(self):
        return self._programs / "postgres", "-D", "data", "-p", str(self.port)

    def _lock_file(self):
        return (self.directory / "data/postmaster.pid").read_text().splitlines()

    def _ready(self):
        with contextlib.suppress(FileNotFoundError, IndexError):
            lines = self._lock_file()
            return lines[0] == str(self._process.pid) and lines[7].strip() == "ready"
        return False


class PgBouncer(_Server):
    """A pool in transaction mode, for every database and role of a server.

    Before 1.21 it cannot carry prepared statements. In later versions `max_prepared_statements=0` turns them off.
    """

    _STOP = _ABORT = signal.SIGKILL  # It keeps no state, and its other signals changed meaning in 1.23.

    def __init__(self, postgres, settings=None):
        super().__init__(postgres.password)
        self._program = find("pgbouncer")
        self._target = f"host=127.0.0.1 port={postgres.port}"
        self._settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            "auth_user": "postgres",
            "pool_mode": "transaction",
            "default_pool_size": 4,
            "max_client_conn": 500,
            "server_login_retry": 1,
            **(settings or {}),
        }

    def _prepare(self):
        settings = "".join(f"{name} = {value}\n" for name, value in self._settings.items())
        self._write("users", f'"postgres" "{self.password}"\n')
        self._write("pgbouncer.ini", f"[databases]\n* = {self._target}\n[pgbouncer]\n{settings}")

    def _command(self):
        return self._program, "pgbouncer.ini"

    def _ready(self):
        return f"[{self._process.pid}] LOG process up" in self.log()
