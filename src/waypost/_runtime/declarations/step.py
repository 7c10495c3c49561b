"""What a step declares: how its result is checked, and how it is retried or replaced when it fails."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

from waypost._errors import InvalidOutput, UsageError
from waypost._policy import classes, verdicts
from waypost._policy.breakers import Breaker
from waypost._policy.classes import ErrorClass
from waypost._policy.durations import Duration, seconds
from waypost._policy.retries import Retry
from waypost._runtime.declarations.base import DeclaringApp, Definition, check_flag
from waypost._runtime.declarations.signatures import Arguments, Hook, Signature


class StepDefinition(Definition):
    kind = "step"

    def __init__(
        self,
        home: DeclaringApp,
        function: Callable[..., Any],
        *,
        timeout: Duration | None = None,
        retries: int | Retry = 3,
        check: Callable[..., Any] | None = None,
        fallback: Any = (),
        breaker: Breaker | None = None,
        classify: Callable[[Exception], ErrorClass | str | None] | None = None,
        recheck: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(home, function, **options)
        self.outline: Callable[[Arguments], Any] | None = None
        """An integration sets this for its model's step. It gives the `Outline` of a request."""
        self.recheck = check_flag(recheck, f"recheck= of {self.name}")
        if recheck and self.streams:
            raise UsageError(f"{self.name} streams, so it has no one result that recheck= could compare.")
        self.timeout_seconds = None if timeout is None else seconds(timeout, f"timeout= of {self.name}")
        self.retry = retries if isinstance(retries, Retry) else Retry(retries)
        if breaker is not None and not isinstance(breaker, Breaker):
            raise UsageError(f"breaker= of {self.name} is a waypost.Breaker, not {breaker!r}.")
        if classify is not None and not callable(classify):
            raise UsageError(f"classify= of {self.name} is a function of the error, not {classify!r}.")
        self.breaker = breaker
        self.fallbacks = [self._fallback(step) for step in (fallback if isinstance(fallback, Sequence) else [fallback])]
        self.cascade: list[StepDefinition] = [self, *(each for step in self.fallbacks for each in step.cascade)]
        """This step and all its fallbacks, in the order in which they are tried."""
        self.watched_calls = 0
        self._classify = classify
        self._check = None if check is None else self._checker(check)

    def _fallback(self, handle: object) -> "StepDefinition":
        step = vars(handle).get("_waypost") if inspect.isfunction(handle) else None
        if not isinstance(step, StepDefinition):
            raise UsageError(f"fallback= of {self.name} is a step or a list of steps, and {handle!r} is no step.")
        mine, theirs = self.signature, step.signature
        if (mine.names, mine.rest is None) != (theirs.names, theirs.rest is None) or set(theirs.required) - set(
            mine.required
        ):
            raise UsageError(
                f"The fallback {step.name}({', '.join(theirs.names)}) must take the same arguments as "
                f"{self.name}({', '.join(mine.names)})."
            )
        if step.streams != self.streams or (self.streams and step.is_async != self.is_async):
            raise UsageError(
                f"{self.name} and its fallback {step.name} must both be `def` generators, both be `async def` "
                "generators, or both be functions that do not stream."
            )
        if step.is_async and not self.is_async:
            raise UsageError(f"The fallback {step.name} is `async def`, and {self.name} is not.")
        return step

    def _checker(self, check: Callable[..., Any]) -> Callable[[Arguments, Any], Any]:
        """Adapts `check=`. Its first parameter gets the result, and any others get the step's arguments by name."""
        if not callable(check) or not Signature(check, "check=").names:
            raise UsageError(f"check= of {self.name} is a function of the result, not {check!r}.")
        hook = Hook(functools.partial(check, None), self.signature, "check=")
        return lambda arguments, result: hook(arguments, functools.partial(check, result))

    def verify(self, arguments: Arguments, result: Any) -> Exception | None:
        """Runs `check=` on a result. Returns the error if it fails, and otherwise None."""
        if self._check is None:
            return None
        try:
            verdict = self._check(arguments, result)
        except Exception as error:
            said = str(error) if isinstance(error, AssertionError | ValueError) else ""
            invalid = InvalidOutput(said or f"the check of {self.name} raised {error!r}", result)
            return invalid.with_traceback(error.__traceback__)
        try:
            complaint = verdicts.complaint_in(verdict, f"check= of {self.name}")
        except Exception as unclear:  # a generator may raise while it is read
            return unclear
        if complaint is None:
            return None
        return InvalidOutput(complaint or f"the result of {self.name} did not pass its check", result)

    def classify(self, error: BaseException) -> ErrorClass:
        """The class of an error, from the step's hook, the app's hook or the built-in rules.

        A hook that raises is skipped. Its error is not recorded, so the workflow would see it now but not on replay.
        """
        for hook in (self._classify, self.home.classify):
            try:
                if hook and isinstance(error, Exception) and (found := hook(error)) is not None:
                    return ErrorClass(found)
            except Exception as failure:
                logging.getLogger("waypost").warning(
                    "classify= gave no class (%s) for an error of %s: %s",
                    *(", ".join(ErrorClass), self.name, self.home.codec.describe(failure)),
                )
        return classes.classify(error)
