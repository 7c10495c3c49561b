"""`@app.step(recheck=True)`: the step's result is a premise, which is checked by running the step again."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

from waypost._errors import Undecodable, Unstorable
from waypost._journal import ledger
from waypost._journal.premises import Read
from waypost._journal.records import Call
from waypost._policy import entity_names
from waypost._policy.classes import ErrorClass
from waypost._runtime import drivers
from waypost._runtime.declarations.signatures import Arguments
from waypost._runtime.declarations.step import StepDefinition
from waypost._runtime.drivers import Driver, Outcome, Signal
from waypost._runtime.execution.execution import Execution
from waypost._runtime.premises import premises
from waypost._runtime.premises.premises import Unavailable, Unreadable
from waypost._store.interface import Transaction
from waypost._values import added_fields, blobs, display
from waypost._values.encoding import Purpose, to_tree

_PAUSE_SECONDS, _ROUNDS, _RETRY_SECONDS = 0.5, 3, 30


def _plain(step: StepDefinition, value: Any) -> Any:
    return display.plain(to_tree(value, step.home.codec.catalog, "result", Purpose.COMPARISON))


class RecheckedCall:
    """One call of a step with `recheck=True`, which turns the step's result into a `Read`."""

    def __init__(self, step: StepDefinition, execution: Execution, args: tuple[Any, ...], kwargs: dict[str, Any]):
        arguments, state = step.signature.bind(args, kwargs), premises.known(execution.lease)
        fingerprint, source = step.fingerprint(arguments, execution.lease.salt), f"step {step.name}"
        subject, stored = ledger.digest_of(source, fingerprint.digest), None
        if not (fingerprint.sensitive or step.uncompared or step.match_on):
            with contextlib.suppress(Unstorable):
                stored = blobs.unpack(blob := step.store_arguments(arguments))
                stored = None if step.restore_arguments(blob, {})[1] else stored
        if stored is None:  # the arguments may hold a credential, so keep them only in memory
            state.arguments[subject] = arguments
        state.sources.setdefault(source, _Step(step, execution))
        compared = {
            name: value for name, value in arguments.items() if name not in (*step.uncompared, *fingerprint.sensitive)
        }
        key = entity_names.key_among(
            compared if step.match_on else {name: _plain(step, v) for name, v in compared.items()}
        )
        shown = ", ".join(f"{name}={text}" for name, (_, text) in fingerprint.arguments.items())
        words = sorted(entity_names.words(key[0])) if key else []
        self._step = step
        self._read = Read(source, [stored, f"{step.name}({shown})"], subject, [key[1]] if key else [], words, None)

    def read(self, value: Any) -> Read:
        return self._read._replace(value=_plain(self._step, value))

    def answered(self, value: Any) -> None:
        with contextlib.suppress(Unstorable):  # storing the result will report this error
            premises.note([self.read(value)])


async def ask_again(step: StepDefinition, driver: Driver, arguments: Arguments) -> Outcome:
    """Runs the step, or its fallbacks, without recording it. A result that fails `check=` is an error, not a change."""
    for each in step.cascade:
        args, kwargs = each.signature.unbind(arguments)
        body = functools.partial(each.function, *args, **kwargs)
        fresh = await drivers.invoke(driver, body, is_async=each.is_async, timeout=each.timeout_seconds)
        fresh.error = fresh.error or each.verify(arguments, fresh.value)
        if fresh.error is None:
            break
    return fresh


class _Step:
    """A step as a `premises.Source`."""

    def __init__(self, step: StepDefinition, execution: Execution) -> None:
        self._step = step
        self._live = premises.known(execution.lease).arguments

    async def again(self, driver: Driver, reads: Sequence[Read], barriers: dict[str, int]) -> list[Any]:
        return [await self._again(driver, read) for read in reads]

    async def _again(self, driver: Driver, read: Read) -> Any:
        step, stored = self._step, read.query[0]
        if stored is None and read.subject not in self._live:
            return Unreadable("it cannot be asked again, as its arguments are not stored and no call is at hand")
        try:
            arguments = (
                self._live[read.subject] if stored is None else step.restore_arguments(blobs.pack(stored), {})[0]
            )
            fresh = await ask_again(step, driver, arguments)
            if fresh.error is None:
                return added_fields.as_before(
                    fresh.value, _plain(step, fresh.value), read.value, step.home.codec.catalog
                )
        except (Undecodable, Unstorable) as error:
            return Unreadable(f"it cannot be asked again: {error}")
        why = f"asking again raised {step.home.codec.describe(fresh.error)}"
        if step.classify(fresh.error) not in (ErrorClass.TRANSIENT, ErrorClass.RATE_LIMITED):
            return Unreadable(why)
        await driver.wait(Signal(), 0, _PAUSE_SECONDS)
        raise Unavailable(
            f"{self.shown(read)} has to be checked, and {why}", rounds=_ROUNDS, retry_seconds=_RETRY_SECONDS
        )

    def same_keys(self, tx: Transaction, tokens: Collection[str]) -> set[str]:
        return set()

    def differences(self, old: Any, new: Any) -> list[str]:
        return self._step.home.codec.differences(old, new)

    def shown(self, read: Read) -> str:
        return str(read.query[1])

    def opt_out(self, old: Any, new: Any) -> str:
        return f"a result of {self._step.name} that leaves this out"


class _Steps:
    def source(self, execution: Execution, name: str) -> premises.Source | None:
        declared = execution.home.definitions
        renamed = (each for each in list(declared.values()) if each.kind == "step" and name in each.former_names)
        step = declared.get(("step", name, "")) or next(renamed, None)
        return _Step(step, execution) if isinstance(step, StepDefinition) else None

    def reads_in(self, execution: Execution, call: Call) -> list[Read]:
        return []


def declare() -> None:
    """Registers steps as a kind of source, so that effects start looking for premises."""
    premises.sorts["step"] = _Steps()
