"""Every exception that Waypost raises or lets users raise."""

from collections.abc import Sequence
from typing import Any


class WaypostError(Exception):
    """The base of all Waypost's errors."""


class UsageError(WaypostError, ValueError):
    """The caller asked for something that Waypost refuses. Nothing was changed."""


class NotFound(UsageError, LookupError):
    """The store has nothing of this name."""


class WrongState(UsageError):
    """The request is valid, but not in the current state. Often someone else has acted first."""


class UnknownRun(NotFound):
    """The store has no run with this id."""


class StoreError(WaypostError):
    """The store could not be opened, read or written. What it had committed is intact."""


class Unstorable(WaypostError, TypeError):
    """A value would not come back from the store as it went in, or is past a limit."""


class Undecodable(WaypostError):
    """A stored value does not fit the code that is loaded now."""


class Rejected(WaypostError):
    """Raise this from an effect to say that it certainly did not happen."""


class Conflict(WaypostError):
    """A `once_per` key was used with other arguments, or a conversation or a memory was changed by someone else."""


class Denied(WaypostError):
    """An effect was not sent, because its approval was refused or expired. `by` is None if it expired."""

    def __init__(self, message: str, reason: str | None = None, by: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.by = by


class Stale(WaypostError):
    """What the run read is no longer true. `read` is the number of the call that read it, if there was one."""

    def __init__(self, message: str, differences: Sequence[str] = (), read: int | None = None) -> None:
        super().__init__(message)
        self.differences = list(differences)
        self.read = read


class InvalidOutput(WaypostError, ValueError):
    """A step's result is invalid. A failed `check=` raises this, and so may the step. The next try can see it."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(WaypostError, ConnectionError):
    """A stream ended early. The chunks that it gave are kept, but are not the whole answer."""


class OutOfTurns(WaypostError):
    """A tool loop has used its `max_turns`. The conversation is valid, and the loop can be called again."""


class TurnFailed(WaypostError):
    """A model's turn did not finish, so none of its tools ran and its text is no answer.

    `reason` is the provider's own word for it. `outcome` is `refused`, `cut_off`, `failed`, `unknown`, `window_full`,
    `interrupted` or `invalid`. `status_code` and `body` are those of the equivalent HTTP error, if there is one.
    """

    def __init__(self, message: str, reason: str | None = None, outcome: str = "failed") -> None:
        super().__init__(message)
        self.reason = reason
        self.outcome = outcome
        self.status_code: int | None = None
        self.body: Any = None


class BreakerOpen(WaypostError):
    """A step was not tried, as its breaker is open."""


class Unhealthy(WaypostError):
    """A loop's state failed its health check, and going back to the last healthy checkpoint has not helped."""


class SourceError(WaypostError):
    """A view's source cannot be reached, or cannot be captured as it is. The text says what to change."""


class Unmet(WaypostError):
    """An entity does not meet a contract. `clause` is `freshness`, `identity`, `conflicts` or `complete`."""

    def __init__(self, message: str, clause: str = "freshness") -> None:
        super().__init__(message)
        self.clause = clause


class Lagging(Unmet, TimeoutError):
    """A view could not be read as fresh as was asked. `sources` are those that held it back."""

    def __init__(self, message: str, sources: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.sources = list(sources)


class EntityFailed(WaypostError):
    """A view's function has raised on this entity, which has no value until its rows or the function change."""


class RunStopped(WaypostError):
    """A run ended or paused without a result. `reason` is the word that `waypost explain` gives, if any."""

    def __init__(self, message: str, run: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.run = run
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        # Lets the error cross a process pool, which would otherwise call the constructor with the message alone.
        return type(self), (str(self), self.run, self.reason)


class RunWaiting(RunStopped):
    """The run waits for a timer, a message or an approval, and holds no process."""


class RunBlocked(RunStopped):
    """The run cannot continue safely until a person decides something or the cause is removed."""


class RunFailed(RunStopped):
    """An error escaped the workflow."""

    @property
    def error(self) -> BaseException | None:
        """The error that escaped, or None if its class no longer exists."""
        return self.__cause__


class RunCancelled(RunStopped):
    """The run was cancelled."""


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(f"{what} needs the extra {extra}: pip install 'waypost[{extra}]'.")
