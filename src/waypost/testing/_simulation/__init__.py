"""A deterministic simulator: the real engine and SQL on virtual time, with workflows and faults drawn from a seed."""

import logging
from collections import Counter

from waypost.testing._simulation.scenario import Scenario


def simulate(seed: int, *, deploys: bool = False) -> Counter[str]:
    """Simulates one seed, and returns counts of what happened.

    With `deploys`, the workflows also hold conversations with a model, and their code is edited between drives.
    Raises AssertionError, with the seed, if a guarantee was broken.
    """
    __tracebackhide__ = True
    log, scenario = logging.getLogger("waypost"), Scenario(seed, deploys=deploys)
    was_disabled, log.disabled = log.disabled, True
    try:
        scenario.play()
    except Exception as error:
        raise AssertionError(f"Seed {seed}: {error}\n{scenario.describe()}") from error
    finally:
        scenario.close()
        log.disabled = was_disabled
    return scenario.world.counts
