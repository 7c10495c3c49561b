"""Drives an app's runs that are queued, due or orphaned."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import TypeAlias

from waypost._errors import RunStopped, StoreError, WaypostError
from waypost._journal.records import Run
from waypost._journal.states import Status
from waypost._runtime.definitions import Home, WorkflowDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING
from waypost._runtime.outcomes import Outcome
from waypost._runtime.running import Runner
from waypost._store import runs
from waypost._store.transaction import Transaction

_POLL_SECONDS = 0.1
_REST_SECONDS = 1
_ISOLATION_SECONDS = 30
_Key: TypeAlias = tuple[int, str]

_log = logging.getLogger("waypost")


def drivable(home: Home) -> dict[tuple[str, str], WorkflowDefinition]:
    """By name and version, with the one-call workflows of standalone effects."""
    declared = [getattr(definition, "alone", definition) for definition in list(home.definitions.values())]
    return {(found.name, found.version): found for found in declared if isinstance(found, WorkflowDefinition)}


class Worker:
    def __init__(self, homes: Sequence[Home], concurrency: int) -> None:
        self._homes = homes
        self._concurrency = concurrency
        self._driving: dict[_Key, asyncio.Task[None]] = {}
        self._suspected_since: dict[_Key, float] = {}

    async def work(self, *, drain: bool) -> None:
        """Works until it is cancelled, or with `drain` until nothing is ready. Its runs are left resumable."""
        try:
            while self._start_due() or self._driving or not drain:
                idle = asyncio.create_task(asyncio.sleep(_POLL_SECONDS))
                await asyncio.wait([idle, *self._driving.values()], return_when=asyncio.FIRST_COMPLETED)
                idle.cancel()
        finally:
            for task in self._driving.values():
                task.cancel()
            if self._driving:
                await asyncio.wait(list(self._driving.values()))

    def _start_due(self) -> bool:
        """A run whose last owner died may be what killed it, so until it makes progress it gets no company."""
        found = [entry for home in self._homes for entry in self._due(home)]
        now = time.monotonic()
        suspects = [key for key, run, _ in found if run.crashes and run.status is Status.RUNNING]
        self._suspected_since = {key: self._suspected_since.get(key, now) for key in suspects}
        started = False
        for key, run, workflow in sorted(
            found, key=lambda entry: (entry[0] not in self._driving, entry[0] not in suspects)
        ):
            isolated = key in suspects and now < self._suspected_since[key] + _ISOLATION_SECONDS
            if key not in self._driving and len(self._driving) < (1 if isolated else self._concurrency):
                self._driving[key] = asyncio.create_task(self._drive(key, run, workflow))
                self._suspected_since[key], started = now, True
            if isolated:
                break
        return started

    def _due(self, home: Home) -> list[tuple[_Key, Run, WorkflowDefinition]]:
        """With those that this worker is driving."""
        engine = home.engine()
        known = {key: w for key, w in drivable(home).items() if not w.unrecorded.intersection(w.signature.required)}

        def is_mine_or_free(run: Run, now: float) -> bool:
            return (id(home), run.id) in self._driving or not (engine.is_taken(run, now) or engine.is_reserved(run.id))

        def find(tx: Transaction) -> list[Run]:
            found = runs.due(tx, home.name, list(known), 2 * self._concurrency) if known else []
            return [run for run in found if is_mine_or_free(run, tx.now)]

        try:
            by_name = {name: workflow for (name, _), workflow in known.items()}  # the run picks its own version
            return [((id(home), run.id), run, by_name[run.workflow]) for run in engine.store.read(find)]
        except StoreError as error:
            _log.warning("%s", error)
            return []

    async def _drive(self, key: _Key, run: Run, workflow: WorkflowDefinition) -> None:
        try:
            outcome: object
            if workflow.is_async:
                outcome = await Runner(ASYNC, workflow, run.id, None).drive_once(run)
            else:
                outcome = await _in_thread(Runner(BLOCKING, workflow, run.id, None), run)
            if outcome:
                _log.info("Run %s (%s) completed.", run.id, run.workflow)
        except RunStopped as stopped:
            _log.info("%s", str(stopped).partition("\n")[0])
        except (WaypostError, SystemExit) as error:
            _log.warning("Run %s was interrupted: %r", run.id, error)
            await asyncio.sleep(_REST_SECONDS)
        finally:
            del self._driving[key]


async def _in_thread(runner: Runner, run: Run) -> object:
    """Cancelling this stops the run at its next call, and waits only for an effect that is being sent."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Outcome] = loop.create_future()

    def drive() -> None:
        try:
            outcome = Outcome(BLOCKING.run(runner.drive_once(run)))
        except BaseException as error:
            outcome = Outcome(error=error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set_result, outcome)

    threading.Thread(target=drive, name=f"waypost-{run.id}", daemon=True).start()
    try:
        return (await asyncio.shield(ended)).unwrap()
    except asyncio.CancelledError:
        if execution := runner.interrupt():
            await execution.leave(ASYNC.firm())
        raise
