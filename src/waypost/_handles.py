"""What the decorators return, and the types that users see for it.

Each is a real function with attributes, so agent frameworks that inspect a tool find nothing unusual in it.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from waypost._errors import RunFailed, UsageError
from waypost._runtime import context, effects, steps
from waypost._runtime.definitions import Definition, EffectDefinition, StepDefinition, WorkflowDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver
from waypost._runtime.outcomes import Outcome
from waypost._runtime.running import Runner

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Started_co = TypeVar("Started_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class _Function(Protocol[P, R_co]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[..., R_co]: ...


class Step(_Function[P, R_co], Protocol[P, R_co]):
    """A function that reads or thinks. Its outcome is recorded, and a replay gets that without running it."""


class Effect(_Function[P, R_co], Protocol[P, R_co]):
    """A function that changes the world. It is written down before it runs, and never repeated by accident."""

    def lookup(self, function: F, /) -> F:
        """Declares how to ask the receiver whether the effect happened: return `Happened(result)` or None."""


class Workflow(_Function[P, R_co], Protocol[P, R_co, Started_co]):
    """Plain control flow over steps and effects, replayed from the journal after a failure."""

    def run(self, run_id: str, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Starts the run, resumes it, or returns its recorded result.

        Raises RunWaiting, RunBlocked, RunFailed or RunCancelled when there is no result.
        """

    def resume(self, run_id: str, /) -> R_co:
        """Like `run`, for a run that exists, with the input it was started with."""

    def start(self, run_id: str, /, *args: P.args, **kwargs: P.kwargs) -> Started_co:
        """Queues the run without driving it, and returns its id. Doing so twice is harmless."""


def _coloured(definition: Definition, perform: Callable[..., Coroutine[Any, Any, Outcome]]) -> Any:
    """A function in the colour of `definition` that runs `perform(driver, args, kwargs)`."""

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return (await perform(ASYNC, args, kwargs)).unwrap()

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return BLOCKING.run(perform(BLOCKING, args, kwargs)).unwrap()

    return asynchronous if definition.is_async else blocking


def _wrapped(definition: Definition, perform: Callable[..., Coroutine[Any, Any, Outcome]]) -> Any:
    handle: Any = functools.wraps(definition.function)(_coloured(definition, perform))
    handle._waypost = definition
    return handle


def definition_of(handle: object) -> Definition | None:
    definition = vars(handle).get("_waypost") if inspect.isfunction(handle) else None
    return definition if isinstance(definition, Definition) else None


def step(definition: StepDefinition) -> Any:
    return _wrapped(definition, functools.partial(steps.perform, definition))


def effect(definition: EffectDefinition) -> Any:
    async def perform(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        here = context.place.get()
        if isinstance(here, context.Inside):
            raise UsageError(
                f"The effect {definition.name} was called from {here.what}, which may run twice. "
                "Return what it needs from there, and call it from the workflow."
            )
        arguments = definition.signature.bind(args, kwargs)
        if here is not None:
            return await effects.perform(driver, definition, here, arguments)
        if definition.alone is None:
            raise context.outside_any_run(definition)
        await driver.give_way()
        run_id = f"{definition.alone.id_prefix}-{definition.home.engine().environment.token()}"
        try:
            return Outcome(await driver.shield(Runner(driver, definition.alone, run_id, arguments).run()))
        except RunFailed as failed:
            return Outcome(error=failed.error or failed)

    def lookup(function: F, /) -> F:
        definition.set_lookup(function)
        return function

    handle = _wrapped(definition, perform)
    handle.lookup = lookup
    if definition.standalone:
        definition.alone = WorkflowDefinition(
            definition.home, handle, name=definition.name, unrecorded=definition.unrecorded
        )
    return handle


def workflow(definition: WorkflowDefinition) -> Any:
    def runner(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner:
        if not args:
            raise UsageError(f"The run id comes first: {definition.name}.run(id, ...).")
        # A workflow that needs input and is given none can only mean the input that its run already has.
        resuming = len(args) == 1 and not kwargs and set(definition.signature.required) - definition.unrecorded
        return Runner(driver, definition, args[0], None if resuming else definition.signature.bind(args[1:], kwargs))

    async def run(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        return Outcome(await runner(driver, args, kwargs).run())

    async def resume(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        if len(args) != 1 or kwargs:
            raise UsageError(f"{definition.name}.resume takes the run id alone.")
        return Outcome(await Runner(driver, definition, args[0], None).run())

    async def start(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        await runner(driver, args, kwargs).start()
        return Outcome(args[0])

    async def call(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        raise UsageError(f"The workflow {definition.name} needs a run id: call {definition.name}.run(id, ...).")

    handle = _wrapped(definition, call)
    for method in (run, resume, start):
        bound = _coloured(definition, method)
        bound.__name__, bound.__doc__ = method.__name__, getattr(Workflow, method.__name__).__doc__
        bound.__qualname__ = f"{definition.name}.{method.__name__}"
        setattr(handle, method.__name__, bound)
    return handle
