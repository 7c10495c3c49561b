"""The process that a crash test kills. It reads its plan from stdin, and traces what it does to a file."""

import json
import os
import signal
import sys
import threading
import time

from waypost import _loading
from waypost._errors import RunStopped, WaypostError
from waypost._runtime.environment import Environment


class Doomed(Environment):
    def __init__(self, trace: str, kill_at: int | None) -> None:
        self._trace = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._kill_at = kill_at
        self._points = 0
        self._skipped_seconds = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.time() + self._skipped_seconds

    def timer_set(self, until: float) -> None:
        # A kill lands between calls, so no request is on its way, and there is nothing to be gained by waiting.
        self._skipped_seconds += max(0.0, until - self.now())

    def point(self, event: str, subject: str, key: str | None = None) -> None:
        with self._lock:
            self._points += event != "step"
            fatal = self._points == self._kill_at
            os.write(self._trace, json.dumps([event, subject, key, fatal]).encode() + b"\n")
            if fatal:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def main() -> None:
    plan = json.load(sys.stdin)
    sys.path[:] = plan["path"]
    try:
        target = _loading.target(plan["target"], plan["store"])
        target.home.close()
        target.home.environment = Doomed(plan["trace"], plan["kill_at"])
        target.run(plan["run"], target.home.codec.load_arguments(bytes.fromhex(plan["input"])))
    except RunStopped:
        pass
    except WaypostError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
