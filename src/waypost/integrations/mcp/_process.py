"""A tool server as a child process, which speaks over stdio."""

import contextlib
import os
import queue
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence

from waypost._errors import UsageError
from waypost._store import addresses
from waypost.integrations.mcp import _wire

_GRACE_SECONDS = 2


class Process:
    def __init__(self, command: Sequence[str]) -> None:
        self.identity = command
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def open(self) -> None:
        name, *arguments = self.identity
        try:
            program = shutil.which(name) or name  # Windows does not find npx.cmd by itself
            own = (addresses.KEYS_VARIABLE, addresses.KEYS_FILE_VARIABLE)
            environment = {name: value for name, value in os.environ.items() if name not in own}
            self._process = subprocess.Popen(
                [program, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
        except OSError as error:
            raise UsageError(f"The server {name} cannot be started: {error.strerror}.") from None
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, line: bytes) -> None:
        self._outbox.put(line)

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (line := self._outbox.get()) is not None:
                pipe.write(line)
                pipe.flush()

    def messages(self) -> Iterator[tuple[bytes, object]]:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for line in pipe:
                yield line, _wire.parse(line)

    def close(self) -> int:
        """Closes the server's input, and then terminates and kills it if needed. Returns its exit code."""
        self._outbox.put(None)
        for stop in (self._process.terminate, self._process.kill):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(_GRACE_SECONDS)
            stop()
        return self._process.wait()
