"""Tries every sequence of events on `ledger_model`, up to a bound on the disturbances."""

from collections import deque

from waypost._journal.records import Call

from support.ledger_model import Flight, KnownLimit, System


def explore(setup, deeper=0):
    """Goes breadth first, by the number of disturbances, and returns how many different states there are.

    If a promise is broken, the error has a note of the events that lead there, with no more disturbances than needed.
    """
    start = System.start(setup)
    seen, level = {start.identity()}, deque([(start, None)])
    for left in range(setup.bound + deeper, -1, -1):
        put_off = []
        while level:
            system, path = level.popleft()
            for cost, *event in system.events():
                if not cost:
                    level += _follow(system, event, path, seen)
                elif left:
                    put_off.append((system, event, path))
        for system, event, path in put_off:
            level += _follow(system, event, path, seen)
    return len(seen)


def _follow(system, event, path, seen):
    """The state after an event, if it is new."""
    (method, *arguments), after, path = event, system.copy(), (event, path)
    try:
        method(after, *arguments)
        count = len(seen)
        seen.add(after.identity())
        if len(seen) == count:
            return []
        after.judge()
    except KnownLimit:
        return []
    except Exception as error:
        error.add_note(f"In `{system.setup}`, after:\n  " + "\n  ".join(_told(path)))
        raise
    return [(after, path)]


def _told(path):
    lines = []
    while path:
        (method, *arguments), path = path
        lines.append(" ".join([method.__name__, *map(_shown, arguments)]))
    return reversed(lines)


def _shown(argument):
    if isinstance(argument, Flight):
        return f"{argument.letter.name}({argument.letter.amount}) of run {argument.letter.run}, {argument.phase}"
    return f"call {argument.number}" if isinstance(argument, Call) else str(argument)
