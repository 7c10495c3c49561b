"""Starts real Python processes quickly, by forking them from a server that has already done their imports.

Imports take a new interpreter 0.3 to 3 seconds, which is far more than most tests' commands take. A forked process has
its own id, directory, environment, streams, signals and exit code. It differs from a new interpreter in three ways: it
has more modules loaded, it shares its hash seed with its siblings, and the test is not its parent. A test that depends
on one of those passes `fresh=True`.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from support.world import until_sync

TESTS = Path(__file__).parents[1]

_ALWAYS = (
    *("waypost._cli.*", "waypost._client", "waypost._app.services", "waypost._context.*", "waypost._operations.*"),
    *("waypost._store.sqlite.*", "waypost._store.postgres.*", "waypost._memory.facts", "support.world"),
    "waypost._cli.views.*",
    *("waypost._views.admin", "waypost._views.maintain.*", "waypost._views.model.*", "waypost._views.read.*"),
    *("jsonschema", "rich.console", "rich.table"),
)
_BY_WORD = {
    "langgraph": ("langgraph.graph", "langgraph.prebuilt", "waypost.integrations.langgraph"),
    "pydantic_ai": ("pydantic_ai", "pydantic_ai.models.function", "waypost.integrations.pydantic_ai"),
    "openai_agents": ("agents", "waypost.integrations.openai_agents"),
    "import openai": ("openai", "openai.resources.chat", "openai.resources.responses"),
    "import anthropic": ("anthropic", "anthropic.resources"),
    "waypost serve": ("fastapi", "uvicorn", "waypost._server.*"),
    "waypost mcp": ("mcp",),
}
"""What else to import beforehand, if the command or the program has this text in it."""

_READ_AT_START = re.compile(r"PYTHON|LANG$|LC_|OTEL_")
"""Matches the environment variables that Python or an imported library reads too early for a fork to change."""

_requesting = threading.Lock()


def start(arguments, *, env, program="", fresh=False, **options):
    """Like `Popen([sys.executable, *arguments])`. `program` is the source that the process will load, if known.

    `-m waypost` and scripts are forked. `-c`, interpreter options and the like always get a new interpreter.
    """
    arguments = list(map(str, arguments))
    can_fork = (
        (arguments[:2] == ["-m", "waypost"] or arguments[0].endswith(".py"))
        and options.keys() <= {"stdin", "stdout", "stderr", "cwd", "start_new_session"}
        and subprocess.STDOUT not in options.values()
        and _early(env) == _early(_SERVER_ENVIRONMENT)
    )
    if fresh or not can_fork:
        return subprocess.Popen([sys.executable, *arguments], env=env, **options)
    return Forked(imports_for(" ".join([*arguments, program])), arguments, env, **options)


def imports_for(text):
    """The modules that are worth importing beforehand for a command or a program with this text."""
    return tuple(module for word, modules in _BY_WORD.items() if word in text for module in modules)


def wait_until_stopped(process):
    """Returns once SIGSTOP has frozen the process. `os.waitpid` cannot tell, since a forked one is not our child."""
    until_sync(lambda: subprocess.check_output(["ps", "-o", "stat=", "-p", str(process.pid)]).strip().startswith(b"T"))


def _early(environment):
    return {name: value for name, value in environment.items() if _READ_AT_START.match(name)}


_SERVER_ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("WAYPOST_", "OPENAI_"))},
    "PYTHONPATH": str(TESTS),
}


@functools.cache
def _server(extras):
    """A socket to a server, which ends when the socket closes, however this process ends."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, TESTS / "support/fork_server.py", str(theirs.fileno()), *_ALWAYS, *extras]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        server = subprocess.Popen(command, cwd=TESTS, env=_SERVER_ENVIRONMENT, pass_fds=[theirs.fileno()], **quiet)

    @atexit.register
    def stop():
        ours.close()
        server.kill()
        server.wait()

    return ours


class Forked:
    """The part of `subprocess.Popen` that tests use, for a process that a server has forked."""

    def __init__(self, extras, arguments, env, stdin=None, stdout=None, stderr=None, cwd=".", start_new_session=False):
        self.args = arguments
        self.returncode = None
        self._waiting = threading.Lock()
        self._unsent = b""
        self._output = {}
        request = {
            "arguments": arguments,
            "directory": os.path.abspath(cwd),
            "environment": dict(env),
            "new_session": start_new_session,
        }
        self._report, report = socket.socketpair()
        with report, contextlib.ExitStack() as theirs, _requesting:
            ends = [_stream(number, given, theirs) for number, given in enumerate((stdin, stdout, stderr))]
            (self.stdin, self.stdout, self.stderr), descriptors = zip(*ends, strict=True)
            line, server = json.dumps(request).encode() + b"\n", _server(extras)
            socket.send_fds(server, [line[:1]], [*descriptors, report.fileno()])
            server.sendall(line[1:])
            report.close()
            self.pid = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self.wait()

    def poll(self):
        with self._waiting:
            if self.returncode is None and _is_readable(self._report, 0):
                self.returncode = self._receive()
                self._report.close()
        return self.returncode

    def wait(self, timeout=None):
        deadline = _deadline(timeout)
        while self.poll() is None:
            self._check(deadline, timeout)
            with contextlib.suppress(ValueError):  # Another thread has seen the end, and closed the socket.
                _is_readable(self._report, 0.05)
        return self.returncode

    def communicate(self, input=None, timeout=None):
        deadline = _deadline(timeout)
        self._unsent += input or b""
        with selectors.DefaultSelector() as selector:
            for pipe in (self.stdin, self.stdout, self.stderr):
                if pipe and not pipe.closed:
                    selector.register(pipe, selectors.EVENT_WRITE if pipe is self.stdin else selectors.EVENT_READ)
            while selector.get_map():
                self._check(deadline, timeout)
                for key, _ in selector.select(0.05):
                    if not (self._feed() if key.fileobj is self.stdin else self._drain(key.fileobj)):
                        selector.unregister(key.fileobj)
                        with contextlib.suppress(BrokenPipeError):
                            key.fileobj.close()
        self.wait(timeout)
        return tuple(pipe and bytes(self._output.get(pipe, b"")) for pipe in (self.stdout, self.stderr))

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        if not (number := self._report.recv(11, socket.MSG_WAITALL)):
            raise RuntimeError(f"The fork server died while it ran {self.args}. Its traceback is on stderr.")
        return int(number)

    def _feed(self):
        """Writes as much input as cannot block, and returns whether there is more."""
        try:
            self.stdin.flush()
            self._unsent = self._unsent[os.write(self.stdin.fileno(), self._unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            self._unsent = b""
        return bool(self._unsent)

    def _drain(self, pipe):
        """Reads what output there is, and returns whether there may be more."""
        data = os.read(pipe.fileno(), 65536)
        self._output.setdefault(pipe, bytearray()).extend(data)
        return bool(data)

    def _check(self, deadline, timeout):
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(self.args, timeout)


def _stream(number, given, theirs):
    """Our end of a standard stream, if it is a pipe, and the descriptor for the child. `theirs` closes the latter."""
    if given == subprocess.PIPE:
        reading, writing = os.pipe()
        ours, descriptor = (reading, writing) if number else (writing, reading)
        theirs.callback(os.close, descriptor)
        return open(ours, "rb" if number else "wb"), descriptor
    if given == subprocess.DEVNULL:
        given = os.open(os.devnull, os.O_RDWR)
        theirs.callback(os.close, given)
    return None, number if given is None else given if isinstance(given, int) else given.fileno()


def _deadline(timeout):
    return time.monotonic() + (float("inf") if timeout is None else timeout)


def _is_readable(file, seconds):
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
