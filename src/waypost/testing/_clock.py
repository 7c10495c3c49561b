"""The clock of crash tests and unit tests."""

import time

from waypost._runtime.environment import Environment


class SkippingClock(Environment):
    """Runs as the real clock does, and can also jump ahead."""

    _skipped_seconds = 0.0

    def now(self) -> float:
        return time.time() + self._skipped_seconds

    def skip_to(self, moment: float) -> None:
        self._skipped_seconds += max(0.0, moment - self.now())
