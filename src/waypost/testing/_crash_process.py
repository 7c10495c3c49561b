"""The process that a crash test kills. It reads its plan from stdin, and traces what it does to a file."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from typing import Any

from waypost import _loading
from waypost._client import Client
from waypost._errors import RunStopped, WaypostError
from waypost._runtime.drivers import BLOCKING
from waypost._runtime.runs.runner import Runner
from waypost._runtime.runs.worker import Worker
from waypost._values import codec
from waypost.testing._clock import SkippingClock


class CrashingEnvironment(SkippingClock):
    """Traces each crash point, and kills this process at point number `kill_at`."""

    def __init__(self, trace: str, kill_at: int | None) -> None:
        self._trace = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._kill_at = kill_at
        self._points = 0
        self._lock = threading.Lock()

    def timer_set(self, until: float) -> None:
        # Skip the wait. Kills come between calls, so no request is still in transit and waiting would change nothing.
        self.skip_to(until)

    def point(self, event: str, subject: str, key: str | None = None) -> None:
        with self._lock:
            self._points += event != "step"
            fatal = self._points == self._kill_at
            os.write(self._trace, json.dumps([event, subject, key, fatal]).encode() + b"\n")
            if fatal:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def _play(target: _loading.Target, plan: dict[str, Any]) -> None:
    """Drives the run and any that it starts, sending the planned messages and giving every approval."""
    home, client = target.home, Client(target.home.app)
    arguments = home.codec.load_arguments(bytes.fromhex(plan["input"]), {}, {})[0]
    if plan["messages"]:
        BLOCKING.run(Runner(BLOCKING, target.workflow, plan["run"], arguments).start())
        for index, (topic, text) in enumerate(plan["messages"]):
            client.send(plan["run"], topic, codec.Text(text), id=str(index))
    if not any(run.run == plan["run"] and run.status == "failed" for run in client.list()):  # that would be a retry
        with contextlib.suppress(RunStopped):
            target.run(plan["run"], arguments)
    while True:
        asyncio.run(Worker([home], 1).work(drain=True))
        requests = [(run.run, call["call"]) for run in client.list() for call in run.approvals]
        if not requests:
            return
        for run_id, call in requests:
            client.approve(run_id, call, by="crashtest")


def main() -> None:
    plan = json.load(sys.stdin)
    sys.path[:] = plan["path"]
    try:
        target = _loading.target(plan["target"], plan["store"])
        target.home.close()
        target.home.environment = CrashingEnvironment(plan["trace"], plan["kill_at"])
        _play(target, plan)
    except WaypostError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
