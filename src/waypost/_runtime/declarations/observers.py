"""The interface through which the engine reports its work to traces and logs. Replayed calls are not reported."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, Protocol

from waypost._journal.records import Failure
from waypost._journal.states import Reason, Status
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.drivers import Outcome
from waypost._values.codec import Codec, Fingerprint


class RunInfo(NamedTuple):
    """The run that an execution drives."""

    id: str
    workflow: str
    created_at: float
    epoch: int
    is_first: bool
    """Whether this is the run's first execution."""


class Observed(Protocol):
    """The parts of a declaration that a trace needs."""

    name: str
    unrecorded: frozenset[str]

    @property
    def codec(self) -> Codec: ...
    def fingerprint(self, arguments: Arguments, salt: str) -> Fingerprint: ...


class Progress(Protocol):
    """The state of a step's tries. A span reads it again when it ends."""

    label: str
    failures: list[Failure]
    tokens: int
    model: dict[str, Any]


class Span(Protocol):
    async def around(self, work: Awaitable[Outcome], *, is_last: bool = True) -> Outcome:
        """Awaits user code with this as the current span. With `is_last`, the span then ends."""

    def end(self, outcome: Outcome) -> None: ...


class Watcher(Protocol):
    def execution(
        self, run: RunInfo, ending: Callable[[], tuple[Status, Reason | None]]
    ) -> contextlib.AbstractContextManager[object]:
        """The span of one execution. `ending` gives the run's status once the block is over."""

    def call(self, run_id: str, role: str, of: Observed, arguments: Arguments, tries: Progress | None = None) -> Span:
        """`role` is `step`, `effect`, `undo`, `guard`, `lookup` or `child`."""

    def retried(self, name: str, error_class: str) -> None: ...


class Shield:
    """Keeps errors in telemetry, which runs the program's own samplers and processors, from reaching a run."""

    def __init__(self) -> None:
        self._has_warned = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("waypost").warning(
                    "OpenTelemetry failed, so spans or metrics may be missing. Runs go on. It raised %r", error
                )
