"""The functions that the decorators return.

Each is a real function with attributes, so that frameworks which inspect their tools find nothing unusual.
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeAlias

from waypost._app.types import SendOptions, Workflow, check_options
from waypost._errors import RunFailed, UsageError
from waypost._policy import fork_rules
from waypost._runtime import sandboxes
from waypost._runtime.declarations.base import Definition, RunOptions, WorkflowDefinition, check_priority, check_queue
from waypost._runtime.declarations.effect import EffectDefinition, lent
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import ASYNC, BLOCKING, Driver, Outcome
from waypost._runtime.effects import effects
from waypost._runtime.execution import context
from waypost._runtime.flow import scopes
from waypost._runtime.premises import step_premises
from waypost._runtime.runs.runner import Runner
from waypost._runtime.steps import steps, streams
from waypost._runtime.steps.unchanged import unchanged, watched

_Perform: TypeAlias = Callable[[Driver, tuple[Any, ...], dict[str, Any]], Coroutine[Any, Any, Outcome]]


def _sync_or_async(definition: Definition, perform: _Perform) -> Any:
    """A function that runs `perform(driver, args, kwargs)`. It is `async def` if the declared function is."""

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return (await perform(ASYNC, args, kwargs)).unwrap()

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return BLOCKING.run(perform(BLOCKING, args, kwargs)).unwrap()

    return asynchronous if definition.is_async else blocking


def _wrapped(definition: Definition, perform: _Perform) -> Any:
    handle: Any = functools.wraps(definition.function)(_sync_or_async(definition, perform))
    handle._waypost = definition
    return handle


def _decorator_for(setter: Callable[[Any], None]) -> Callable[[Any], Any]:
    def decorate(function: Any, /) -> Any:
        setter(function)
        return function

    return decorate


def definition_of(handle: object) -> Definition | None:
    definition = vars(handle).get("_waypost") if inspect.isfunction(handle) else None
    return definition if isinstance(definition, Definition) else None


def _stream_handle(definition: StepDefinition) -> Any:
    async def asynchronous(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if sandboxes.current and context.place.get() is None:
            for chunk in (await sandboxes.current.call(ASYNC, definition, lambda: handle(*args, **kwargs))).unwrap():
                yield chunk
            return
        async with contextlib.aclosing(streams.asynchronous(definition, args, kwargs)) as chunks:
            async for chunk in chunks:
                yield chunk

    def blocking(*args: Any, **kwargs: Any) -> Iterator[Any]:
        if sandboxes.current and context.place.get() is None:
            call = sandboxes.current.call(BLOCKING, definition, lambda: handle(*args, **kwargs))
            yield from BLOCKING.run(call).unwrap()
            return
        yield from streams.blocking(definition, args, kwargs)

    handle: Any = functools.wraps(definition.function)(asynchronous if definition.is_async else blocking)
    handle._waypost = definition
    return handle


def step(definition: StepDefinition) -> Any:
    if definition.recheck:
        step_premises.declare()
    handle = (
        _stream_handle(definition)
        if definition.streams
        else _wrapped(definition, functools.partial(steps.perform, definition))
    )
    check = _sync_or_async(definition, functools.partial(unchanged, definition))
    handle.unchanged = watched(check) if definition.is_async else check
    return handle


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
            if sandboxes.current:
                return await sandboxes.current.call(driver, definition, lambda: handle(*args, **kwargs))
            raise context.outside_any_run(definition)
        fork_rules.refuse_possible_stray(definition.name)
        await driver.give_way()
        run_id = f"{definition.alone.id_prefix}-{definition.home.engine().environment.token()}"
        try:
            return Outcome(await driver.shield(Runner(driver, definition.alone, run_id, arguments).run()))
        except RunFailed as failed:
            return Outcome(error=failed.error or failed)

    def undo(function: Any = None, /, **options: Any) -> Any:
        check_options(f"@{definition.name}.undo", options, SendOptions)
        decorate = _decorator_for(lambda function: definition.set_undo(function, options))
        return decorate if function is None else decorate(function)

    def set_undo_lookup(function: Any) -> None:
        if definition.undo is None:
            raise UsageError(f"Declare @{definition.name}.undo before its lookup.")
        definition.undo.set_lookup(function)

    handle = _wrapped(definition, perform)
    handle.lookup, handle.guard, handle.undo = (
        _decorator_for(definition.set_lookup),
        _decorator_for(definition.set_guard),
        undo,
    )
    handle.fake = _decorator_for(definition.set_fake)
    handle.undo.lookup = _decorator_for(set_undo_lookup)
    if definition.standalone:
        definition.alone = WorkflowDefinition(
            definition.home, handle, name=definition.name, unrecorded=definition.unrecorded
        )
    return handle


def workflow(definition: WorkflowDefinition, given: RunOptions = RunOptions()) -> Any:
    name = definition.name

    def runner(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any], *, resuming: bool = False) -> Runner:
        if not args:
            raise UsageError(f"The run id comes first: {name}.run(id, ...).")
        fork_rules.refuse_stray(f"run {name}")
        # If a workflow needs input and is given none, the caller must mean the input that its run already has.
        resuming = resuming or (len(args) == 1 and not kwargs and bool(definition.signature.required))
        arguments = None if resuming else definition.signature.bind(args[1:], kwargs)
        return Runner(driver, definition, args[0], arguments, options=given)

    async def run(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        _refuse_nested_run(name)
        return Outcome(await runner(driver, args, kwargs).run())

    async def resume(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        _refuse_nested_run(name)
        if len(args) != 1 or kwargs:
            raise UsageError(f"{name}.resume takes the run id alone.")
        return Outcome(await runner(driver, args, kwargs, resuming=True).run())

    async def start(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        here = context.place.get()
        if lent.get():
            raise UsageError(f"{name}.start would not be part of this transaction; use waypost.emit after it.")
        fork = here and here.execution.fork
        if not (here and here.execution.environment.is_dry_run) or (fork and fork.is_origin_in_store):
            await runner(driver, args, kwargs).start()
        return Outcome(args[0])

    async def call(driver: Driver, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        here = context.place.get()
        if here is None:
            raise UsageError(f"The workflow {name} needs a run id: call {name}.run(id, ...).")
        if given != RunOptions():
            raise UsageError(
                f"A child shares the bundle and the queue of its top-level run, so call {name} without options."
            )
        return await scopes.run_child(definition, driver, context.in_workflow(f"The workflow {name}"), args, kwargs)

    def options(
        *, bundle: Mapping[str, Any] | None = None, queue: str | None = None, priority: int | None = None
    ) -> Any:
        if bundle is not None and not isinstance(bundle, Mapping):
            raise UsageError(f"bundle= is a mapping of names to values, not {bundle!r:.60}.")
        if queue is not None and check_queue(queue) not in definition.home.queues:
            raise UsageError(f"No worker would serve the queue {queue}; declare it in App(queues=...).")
        bundle = given.bundle if bundle is None else dict(bundle)
        priority = given.priority if priority is None else check_priority(priority)
        return workflow(definition, RunOptions(bundle, queue or given.queue, priority))

    handle = _wrapped(definition, call)
    handle.options = options
    for method in (run, resume, start):
        bound = _sync_or_async(definition, method)
        bound.__name__, bound.__doc__ = method.__name__, getattr(Workflow, method.__name__).__doc__
        bound.__qualname__ = f"{name}.{method.__name__}"
        setattr(handle, method.__name__, bound)
    return handle


def _refuse_nested_run(name: str) -> None:
    """Refuses `run` inside a run, which could catch the inner run's doubt as an ordinary error and pay another way."""
    here = context.place.get()
    if here is not None and not (isinstance(here, context.Inside) and here.may_run_workflows):
        raise UsageError(f"{name}.run was called inside a run. Call {name}(...) from the workflow, as a child run.")
