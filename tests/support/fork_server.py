"""Imports modules once, and then forks a process for each command that it is sent. support.processes starts it.

    python fork_server.py SOCKET_DESCRIPTOR MODULE...

A request is a line of JSON with four descriptors: stdin, stdout, stderr, and a socket that is told the new process's
id and later its exit code. A MODULE that ends in `.*` stands for a package and the modules directly in it.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
import threading
import time
from types import ModuleType
from typing import Annotated

import pydantic


def main():
    control = socket.socket(fileno=int(sys.argv[1]))
    preloaded = {}
    atexit.register(spare, preloaded)  # Registered first, so that it runs last.
    preload(sys.argv[2:])
    preloaded.update(sys.modules)
    if request := serve(control):
        run(request["arguments"])  # The interpreter then shuts down as usual, with its threads and atexit hooks.


def preload(names):
    gc.disable()
    for name in names:
        module = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for found in pkgutil.iter_modules(module.__path__, f"{module.__name__}."):
                importlib.import_module(found.name)
    # Typer makes such an adapter for each option, and the first one loads most of Pydantic.
    pydantic.TypeAdapter(Annotated[int, pydantic.Field(ge=0), pydantic.AfterValidator(int)])
    assert threading.active_count() == 1, "A fork would leave the other threads behind, and keep their locks."
    gc.freeze()  # A collection in a child would otherwise copy every page.
    gc.set_threshold(20_000)
    gc.enable()


def spare(modules):
    """Keeps the interpreter from taking these modules apart at exit, which would cost more than most commands do.

    The program's own modules are still taken apart, so its files and connections close as they otherwise would.
    """
    for name in modules.keys() - {"__main__", "builtins", "sys"}:
        sys.modules.pop(name, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def serve(control):
    """Returns a request in each process that is to run one, and None in the server once the tests have ended."""
    reports = {}

    def report_exits(*_):
        with sigchld_held():
            while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with contextlib.suppress(ConnectionError), open(reports.pop(ended[0]), "wb") as report:
                    report.write(b"%11d" % os.waitstatus_to_exitcode(ended[1]))

    signal.signal(signal.SIGCHLD, report_exits)
    while True:
        first, descriptors, _, _ = socket.recv_fds(control, 1, 4)
        if not first:
            return None
        with control.makefile("rb") as rest:
            request = json.loads(first + rest.readline())
        *streams, report = descriptors
        with sigchld_held():
            if (pid := os.fork()) == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                control.close()
                if request["new_session"]:
                    os.setsid()
                os.write(report, b"%11d" % os.getpid())
                for descriptor in (report, *reports.values()):
                    os.close(descriptor)
                adopt(request, streams)
                return request
            reports[pid] = report
        for descriptor in streams:
            os.close(descriptor)


@contextlib.contextmanager
def sigchld_held():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def adopt(request, streams):
    """Takes on the directory, the environment and the standard streams that a new interpreter would have had."""
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    time.tzset()
    for number, (name, descriptor) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(descriptor, number)
        os.close(descriptor)
        old = getattr(sys, name)  # It remembers what kind of file it was opened on, so it cannot be kept.
        buffering = 0 if number and old.write_through else -1
        file = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        by_line = name == "stderr" or file.isatty()
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(arguments):
    """Does what `python -m MODULE ...` or `python SCRIPT ...` does."""
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        script = sys.modules["__main__"] = ModuleType("__main__")
        script.__file__ = os.path.join(os.getcwd(), arguments[0])
        with open(script.__file__, "rb") as file:
            code = compile(file.read(), script.__file__, "exec")
        exec(code, vars(script))


if __name__ == "__main__":
    main()
