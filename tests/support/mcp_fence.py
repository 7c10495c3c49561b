"""The fence on a thread of this process, between two pipes."""

import itertools
import json
import os
import threading
from pathlib import Path

from waypost.integrations.mcp._fence import Fence
from waypost.integrations.mcp._rules import Rules


class Fenced:
    """It has what `mcp_client.client_of` needs of a project and of a process, and `ask` for tests with no SDK."""

    def __init__(self, server, rule="", top=""):
        Path("fence.toml").write_text(f'name = "bank"\n{top}\n[tools.pay]\n{rule}')
        (self._from_client, self.stdin), (self.stdout, self._to_client) = _pipe(), _pipe()
        self._fence = Fence(Rules("fence.toml"), server, os.path.abspath(".waypost/state.db"), self._to_client)
        self._ids = itertools.count(1)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        with self._to_client, self._from_client:
            self._fence.run(self._from_client)

    def spawn(self, *_, **__):
        return self

    def wait(self, seconds):
        self._thread.join(seconds)
        assert not self._thread.is_alive()

    def ask(self, method, **params):
        self.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}).encode() + b"\n"
        )
        self.stdin.flush()
        return json.loads(self.stdout.readline())

    def pay(self, **params):
        return self.ask("tools/call", name="pay", arguments={"order": "W1"}, **params)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.wait(60)
        self.stdout.close()
        self._fence._app.close()


def _pipe():
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def state_of(result):
    return result["_meta"]["waypost/call"]["state"]
