"""A real MongoDB server for tests and benchmarks, on a loopback port of its own."""

import os
import secrets
import signal
from urllib.parse import quote

import pymongo

from support.servers import _Server, find


class MongoDB(_Server):
    """A replica set of one member that asks for passwords, or with `replica_set=False` a standalone server."""

    _STOP, _ABORT = signal.SIGTERM, signal.SIGKILL

    def __init__(self, replica_set=True, oplog_megabytes=1000, options=(), directory=None):
        super().__init__(secrets.token_hex(12), directory)
        self._program = find("mongodb")
        self._replica_set = replica_set
        self._oplog_megabytes = oplog_megabytes
        self._options = options
        self._is_new = True

    def url(self, database="admin", user="root", password=None, port=None):
        """A URL for the superuser, unless told otherwise. Give a relay's `port` to go through it."""
        password = self.password if password is None else password
        user, password, database = (quote(part, safe="") for part in (user, password, database))
        options = "authSource=admin&directConnection=true"
        return f"mongodb://{user}:{password}@127.0.0.1:{port or self.port}/{database}?{options}"

    def new_database(self):
        """The URL of an empty database, which MongoDB creates with its first collection."""
        return self.url(f"test_{secrets.token_hex(6)}")

    def start(self):
        """Returns once the server accepts writes."""
        super().start()
        with pymongo.MongoClient("127.0.0.1", self.port, directConnection=True) as client:
            if self._is_new and self._replica_set:
                members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
                client.admin.command("replSetInitiate", {"_id": "test", "members": members})
            self._await(lambda: client.admin.command("hello")["isWritablePrimary"], "become the primary")
            if self._is_new:
                client.admin.command("createUser", "root", pwd=self.password, roles=["root"])
        self._is_new = False

    def _prepare(self):
        owner = self.directory.stat()
        (self.directory / "data").mkdir()
        (self.directory / "key").write_text(secrets.token_hex(16))
        for name in "data", "key":
            (self.directory / name).chmod(0o700)
            os.chown(self.directory / name, owner.st_uid, owner.st_gid)

    def _command(self):
        self._logged = len(self.log()) if (self.directory / "log").exists() else 0
        replicating = ["--replSet=test", "--keyFile=key", f"--oplogSize={self._oplog_megabytes}"]
        parameters = [
            "diagnosticDataCollectionEnabled=false",
            "scramSHA256IterationCount=5000",
            "shutdownTimeoutMillisForSignaledShutdown=0",
        ]
        return (
            self._program,
            *("--dbpath=data", "--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket", "--quiet"),
            "--wiredTigerCacheSizeGB=0.5",
            *(replicating if self._replica_set else ["--auth"]),
            *(f"--setParameter={parameter}" for parameter in parameters),
            *self._options,
        )

    def _ready(self):
        return "Waiting for connections" in self.log()[self._logged :]
