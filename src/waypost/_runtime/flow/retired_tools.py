"""Gives a model's recorded call to a tool that is no longer offered its recorded outcome. Nothing is run or sent."""

from typing import Any

from waypost._journal.records import Call
from waypost._journal.states import UNSENT, UNSETTLED, Kind, State
from waypost._runtime.declarations.base import Definition
from waypost._runtime.declarations.effect import EffectDefinition
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import Driver, Outcome
from waypost._runtime.effects import effects
from waypost._runtime.execution import claims, older_records
from waypost._runtime.execution.context import in_workflow
from waypost._runtime.flow import scopes
from waypost._runtime.premises.step_premises import RecheckedCall


async def recorded_outcome(driver: Driver, tool: Definition, /, *args: Any, **kwargs: Any) -> Outcome | None:
    """The outcome of the call that was made with these arguments at this very point, or None if none has ended."""
    arguments, outcome = tool.signature.bind(args, kwargs), None
    if isinstance(tool, StepDefinition) and tool.recheck:  # the check of its premise may need the arguments
        RecheckedCall(tool, in_workflow(tool.name).execution, args, kwargs)
    for each in tool.cascade if isinstance(tool, StepDefinition) else [tool]:
        outcome = await _replay(driver, each, arguments) or outcome
        if outcome is None or outcome.error is None:
            break
    return outcome


async def _replay(driver: Driver, tool: Definition, arguments: Arguments) -> Outcome | None:
    caller = in_workflow(tool.name)
    execution, kind = caller.execution, Kind.CHILD if tool.kind == "workflow" else Kind(tool.kind)
    fingerprint = tool.fingerprint(arguments, execution.lease.salt)
    request = caller.request(kind, tool.name, fingerprint.digest)
    with execution.lock:
        execution.moves += 1
        if (call := older_records.claim(execution.replay, request, fingerprint, execution.lease.salt)) is None:
            return None
        if call.after != caller.after or not _has_ended(call):
            execution.replay.put_back([call])
            return None
    claims.note_claimed(caller, call)
    if isinstance(tool, EffectDefinition):
        return await effects.replay_settled(driver, tool, caller, call, arguments)
    if kind is Kind.CHILD:
        await scopes.skip(driver, caller, call.inner_scope, call.position)
    return await claims.replayed(driver, caller, tool.home.codec, call)


def _has_ended(call: Call) -> bool:
    if call.entry:
        return call.state not in UNSENT and call.state not in UNSETTLED
    return call.state in (State.DONE, State.FAILED)
