"""The types that users see for decorated functions and their options."""

from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from waypost._errors import UsageError
from waypost._policy.breakers import Breaker
from waypost._policy.budgets import Budget
from waypost._policy.classes import ErrorClass
from waypost._policy.durations import Duration
from waypost._policy.retries import Retry

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Aside_co = TypeVar("Aside_co", covariant=True)
"""The return type of `unchanged` or `start`, which is awaitable if the decorated function is `async`."""
F = TypeVar("F", bound=Callable[..., Any])


class _Named(TypedDict, total=False):
    name: str


class _Matching(_Named, total=False):
    ignore: Collection[str]
    unrecorded: Collection[str]
    match_on: Callable[..., Any]
    formerly: str | Sequence[str]


class WorkflowOptions(_Matching, total=False):
    version: str
    on: str | Collection[str]
    budget: Budget | None
    queue: str
    priority: int
    serial_by: str | Callable[..., Any] | None


class StepOptions(_Matching, total=False):
    timeout: Duration | None
    retries: int | Retry
    check: Callable[..., Any] | None
    fallback: Callable[..., Any] | Sequence[Callable[..., Any]]
    breaker: Breaker | None
    classify: Callable[[Exception], ErrorClass | str | None] | None
    recheck: bool


class SendOptions(_Named, total=False):
    timeout: Duration | None
    idempotent: bool | Duration
    arrives_within: Duration
    rejected_on: Collection[type[Exception]]


class TransactionOptions(_Matching, total=False):
    once_per: str | Callable[..., Any] | None
    needs_approval: bool | Callable[..., Any]
    approval_expires: Duration | None
    standalone: bool
    about: str | Callable[..., Any] | Sequence[str]
    recheck: bool
    distinct_from: str | Sequence[str]


class EffectOptions(TransactionOptions, SendOptions, total=False):
    pass


def check_options(decorator: str, options: Mapping[str, Any], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise UsageError(f"{decorator} has no option {min(unknown)}=; it has {', '.join(known.__annotations__)}.")


class _Function(Protocol[P, R_co]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[..., R_co]: ...


class Step(_Function[P, R_co], Protocol[P, R_co, Aside_co]):
    """A function that reads or thinks. Its outcome is recorded, and a replay gets that without running it."""

    def unchanged(self, *args: P.args, **kwargs: P.kwargs) -> Aside_co:
        """Reads again, and raises Stale unless the result is what the run last saw for these arguments."""


class _Undo(Protocol):
    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(self, /, **options: Unpack[SendOptions]) -> Callable[[F], F]: ...
    def lookup(self, function: F, /) -> F: ...


class Effect(_Function[P, R_co], Protocol[P, R_co]):
    """A function that changes the world. It is written down before it runs, and never repeated by accident."""

    def lookup(self, function: F, /) -> F:
        """Declares how to ask the receiver whether the effect happened: return `Happened(result)` or None."""

    def guard(self, function: F, /) -> F:
        """Declares a check that runs last before the effect is sent, and stops it by raising."""

    def fake(self, function: F, /) -> F:
        """Declares what a fork or a replay gets in place of sending the effect, if no equal call is on record."""

    @property
    def undo(self) -> _Undo:
        """Declares the function that undoes the effect. It may also take a parameter `result`."""


class Workflow(_Function[P, R_co], Protocol[P, R_co, Aside_co]):
    """Plain control flow over steps and effects. Called from another workflow, it is a child run."""

    def run(self, run_id: str, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Starts the run, resumes it, or returns its recorded result.

        Raises RunWaiting, RunBlocked, RunFailed or RunCancelled when there is no result.
        """

    def resume(self, run_id: str, /) -> R_co:
        """Like `run`, for a run that exists, with the input it was started with."""

    def start(self, run_id: str, /, *args: P.args, **kwargs: P.kwargs) -> Aside_co:
        """Queues the run without driving it, and returns its id. Doing so twice is harmless."""

    def options(
        self, *, bundle: Mapping[str, Any] | None = None, queue: str | None = None, priority: int | None = None
    ) -> Self:
        """A copy whose new runs get this queue and priority, and these entries on top of the app's bundle."""


class StepDecorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Step[P, Coroutine[Any, Any, R], Coroutine[Any, Any, None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Step[P, R, None]: ...


class WorkflowDecorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Workflow[P, Coroutine[Any, Any, R], Coroutine[Any, Any, str]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Workflow[P, R, str]: ...
