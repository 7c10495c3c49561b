"""Loads the user's code from FILE:NAME, and converts JSON input by its annotations."""

import asyncio
import contextlib
import difflib
import importlib
import os
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from waypost._app.app import App
from waypost._app.handles import definition_of
from waypost._app.state import AppState
from waypost._errors import UsageError
from waypost._journal.states import FINAL
from waypost._operations.audit_log import PROGRAM, Deed, acting, is_by_hand
from waypost._policy.fork_rules import only_forks
from waypost._runtime.declarations.base import WorkflowDefinition
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import ASYNC, BLOCKING
from waypost._runtime.runs.runner import Runner
from waypost._store import addresses, projects
from waypost._store.interface import Absent, Transaction
from waypost._store.store import Store
from waypost._store.tables import runs
from waypost._values import conversion, failures, secrets


def split(target: str, what: str = "WORKFLOW") -> tuple[str, str]:
    file, _, name = target.partition(".py:")
    if name:
        return f"{file}.py", name
    file, _, name = target.rpartition(":")
    if not file or not name:
        raise UsageError(f"Expected FILE:{what}, such as agent.py:refund, and got {target!r}.")
    return file, name


def module_at(file: str) -> ModuleType:
    """Imports a file as Python would run it: with its own directory, or its package's, first on the path."""
    if not os.path.isfile(file):
        raise UsageError(f"There is no file {file}.")
    path = Path(os.path.abspath(file))
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    name = ".".join(parts)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    token = projects.loading.set(projects.Program.at(file))
    try:
        return importlib.import_module(name) if root != path.parent else _execute(path, name)
    except (Exception, SystemExit) as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"Loading {file} failed{where}: {failures.describe(error)}") from None
    finally:
        projects.loading.reset(token)


def _execute(path: Path, name: str) -> ModuleType:
    name = f"{name}_" if name in sys.modules else name  # a user's `random.py` must not replace the real one
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Compiled here, since cached bytecode misses an edit that keeps the file's size and second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def homes_in(module: ModuleType) -> list[AppState]:
    values = list(vars(module).values())
    homes = [value._home for value in values if isinstance(value, App)]
    homes += [found.home for value in values if (found := definition_of(value)) and isinstance(found.home, AppState)]
    return list(dict.fromkeys(homes))


@dataclass
class Target:
    """A workflow named by a command or an API request."""

    workflow: WorkflowDefinition
    home: AppState

    def arguments(self, given: Any, what: str) -> Arguments:
        """Converts the parsed JSON `given` to the workflow's arguments. `what` names the input in errors."""
        signature, name = self.workflow.signature, self.workflow.name
        takes = f"{name} takes {', '.join(signature.names) or 'no arguments'}"
        if not isinstance(given, dict):
            raise UsageError(f"{what} must be a JSON object of arguments by name; {takes}.")
        for key in given:
            if key not in signature.names and not signature.rest:
                raise UsageError(f"{what} has {key!r}, but {takes}.")
        if missing := [needed for needed in signature.required if needed not in given]:
            raise UsageError(f"{what} lacks {', '.join(missing)}; {takes}.")
        return {key: self._converted(key, value, what) for key, value in given.items()}

    def _converted(self, name: str, value: Any, what: str) -> Any:
        signature = self.workflow.signature
        annotation = self.workflow.annotations.get(name if name in signature.names else signature.rest or "", Any)
        if name == signature.spread:
            annotation = tuple[annotation, ...]  # type: ignore[valid-type]
        try:
            return conversion.convert(conversion.write_json(value), annotation, self.home.codec.catalog)
        except ValueError as error:
            raise UsageError(f"{what} has a wrong value for {name}: {error}.") from None
        except Exception as error:  # from a class's own check
            raise UsageError(f"{what} has a wrong value for {name}: {failures.describe(error)}") from None

    def has_run(self, run_id: str) -> bool:
        try:
            Store(self.home.whereabouts(), time.time, create=False, unlock=False).close()
        except Absent:
            return False
        return self.home.engine().store.read(lambda tx: runs.get(tx, run_id)) is not None

    def run(self, run_id: str, arguments: Arguments | None, given: Any = None) -> Any:
        """`given` is the parsed JSON that the arguments were made from."""
        typed = None if given is None or arguments is None else self._digest_of(given, arguments)
        runner = Runner(ASYNC if self.workflow.is_async else BLOCKING, self.workflow, run_id, arguments, typed=typed)
        store = self.home.engine().store
        run = store.read(runner.find)
        if is_by_hand() and not (run and run.status in FINAL):
            store.write(Deed("run", run_id, workflow=self.workflow.name, status=run and str(run.status)).record)
        acting.set(PROGRAM)  # the run's own actions are not audited as a person's
        with only_forks() if run and run.fork else contextlib.nullcontext():
            return asyncio.run(runner.run()) if self.workflow.is_async else BLOCKING.run(runner.run())

    def start(self, run_id: str, given: Any, what: str) -> bool:
        """Queues a run with parsed JSON as its input, unless that has been done. Returns whether it is new."""
        arguments, deed = self.arguments(given, what), Deed("start", run_id, workflow=self.workflow.name)
        runner = Runner(BLOCKING, self.workflow, run_id, arguments, typed=self._digest_of(given, arguments))

        def work(tx: Transaction) -> bool:
            if is_new := runner.find_or_create(tx):
                deed.record(tx)
            return is_new

        return self.home.engine().store.write(work)

    def _digest_of(self, given: dict[str, Any], arguments: Arguments) -> str:
        secret = self.workflow.unrecorded | {name for name, value in arguments.items() if secrets.is_secret(value)}
        return self.home.codec.fingerprint({"json": {k: v for k, v in given.items() if k not in secret}}).digest


def load(file: str, store: str | None) -> ModuleType:
    """Imports `file`. If `store` is given, it replaces the store of each of the file's apps."""
    address = None if store is None else addresses.parse(store)
    if address:
        os.environ[addresses.VARIABLE] = address.url
    module = module_at(file)
    for home in homes_in(module):
        if address:
            home.move(address)
    return module


def apps(file: str, store: str | None) -> list[App]:
    module = load(file, store)
    found = [home.app for home in homes_in(module)]
    if not found:
        raise UsageError(f"{file} has no waypost.App.")
    return found


def store_of(app: App) -> addresses.Address:
    return app._home.whereabouts()


def target(text: str, store: str | None) -> Target:
    file, name = split(text)
    module = load(file, store)
    declared = [definition for home in homes_in(module) for definition in home.definitions.values()]
    runnable = {each: found for found in filter(None, map(_runnable, declared)) for each in found.names}
    workflow = _runnable(definition_of(vars(module).get(name))) or runnable.get(name)
    if workflow is None or not isinstance(workflow.home, AppState):
        close = difflib.get_close_matches(name, runnable, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(runnable) or 'none'}."
        raise UsageError(f"{file} has no workflow named {name}; {hint}")
    workflow.location = f"{os.path.abspath(file)}:{name}"
    return Target(workflow, workflow.home)


def view(text: str, store: str | None) -> tuple[addresses.StoreURL | None, str, str | None]:
    """The store, the name and the app for FILE:VIEW, or for a bare VIEW."""
    if ":" not in text:
        return store, text, None
    file, name = split(text, "VIEW")
    module = load(file, store)
    views = {view: home for home in homes_in(module) for view in home.declared().views}
    name = name if name in views else getattr(vars(module).get(name), "name", name)
    if name not in views:
        raise UsageError(f"{file} has no view named {name}; it has {', '.join(views) or 'none'}.")
    return store_of(views[name].app), name, views[name].name


def _runnable(definition: object) -> WorkflowDefinition | None:
    if isinstance(definition, EffectDefinition):
        return definition.alone
    return definition if isinstance(definition, WorkflowDefinition) else None
