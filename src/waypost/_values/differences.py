"""Compares two trees, and gives their differences either in words or as a patch that can be stored and applied.

A patch is a list whose first item names its form:

    ["=", tree]                       the new tree, whole
    ["+", text]                       the old string, and then this
    ["{", {key: patch}, [key, ...]]   the old object with these keys changed or added, and those removed
    ["[", piece, ...]                 a list made of pieces: [start, stop] of the old, [index, patch], or [tree]
"""

import math
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any, TypeAlias

from waypost._values import credentials
from waypost._values.blobs import Tree, serialise
from waypost._values.display import excerpt
from waypost._values.secrets import MASK

Patch: TypeAlias = list[Any]

_ABSENT: Any = object()
_LOOKAHEAD_ITEMS = 256
_MOST_OUTLINED = 64
_LEAD_CHARACTERS = 20


def in_words(old: Tree, new: Tree) -> Iterator[str]:
    """Yields a sentence for each difference, such as `result.total was 3 and is now 4`, with credentials masked."""
    for path, was, now, is_hidden in _between(old, new, credentials.masked(old), credentials.masked(new), "result"):
        yield f"{path} has changed" if is_hidden else f"{path} was {_shown(was)} and is now {_shown(now)}"


def in_cells(old: Tree, new: Tree, name: str, scrub: Callable[[str], str]) -> Iterator[tuple[str, str, str]]:
    """Yields the path and both sides of each difference in the argument `name`, with credentials masked."""
    for path, was, now, _ in _between(old, new, credentials.masked(old, name), credentials.masked(new, name), name):
        if type(was) is str and type(now) is str:
            was, now = scrub(was), scrub(now)
            unequal = (at for at, (one, other) in enumerate(zip(was, now, strict=False)) if one != other)
            start = next(unequal, min(len(was), len(now))) - _LEAD_CHARACTERS
            if start > _LEAD_CHARACTERS and not was.startswith("{"):  # JSON is masked only when it is whole
                was, now = f"…{was[start:]}", f"…{now[start:]}"
        cells = _cell(was, scrub), _cell(now, scrub)
        yield path, cells[0], cells[1] if cells[0] != cells[1] or now == MASK else _unseen(now)


def outline(tree: Tree, name: str) -> dict[str, str]:
    """A short digest for each part of an argument, by path. A large argument is divided less finely."""
    return {path: _short(part) for path, part in _divided(credentials.masked(tree, name), name).items()}


def against_outline(
    old: dict[str, str], new: Tree, name: str, scrub: Callable[[str], str]
) -> Iterator[tuple[str, str, str]]:
    """Like `in_cells`, for an old argument of which only the outline is known."""
    parts = _divided(credentials.masked(new, name), name)
    for path in old | parts:
        if path not in parts:
            yield path, "(a value)", "absent"
        elif old.get(path) != _short(parts[path]):
            yield path, "(another value)" if path in old else "absent", _cell(parts[path], scrub)


def _divided(tree: Tree, name: str) -> dict[str, Tree]:
    level = {name: tree}
    while True:
        finer = {path + at: part for path, each in level.items() for at, part in (_parts(each) or {"": each}).items()}
        if len(finer) > _MOST_OUTLINED or finer.keys() == level.keys():
            return level
        level = finer


def _short(tree: Tree) -> str:
    return blake2b(serialise(tree), digest_size=4).hexdigest()


def _is_conversation(tree: Tree) -> bool:
    return _shape(tree) == ("custom", "Conversation") and type(tree["v"]) is dict and "head" in tree["v"]


def _cell(tree: Tree, scrub: Callable[[str], str]) -> str:
    if _is_conversation(tree):  # its tree is only a position in a log
        return f"a conversation up to message {tree['v']['length']}"
    return "absent" if tree is _ABSENT else excerpt(tree, scrub=scrub)


def _unseen(tree: Tree) -> str:
    return "(its messages or settings differ)" if _is_conversation(tree) else "(differs in a part that is not shown)"


def _between(
    old: Tree, new: Tree, old_shown: Tree, new_shown: Tree, path: str
) -> Iterator[tuple[str, Tree, Tree, bool]]:
    """Yields each difference's path, its two masked sides, and whether only their masked parts differ."""
    if old is not _ABSENT and new is not _ABSENT and serialise(old) == serialise(new):
        return
    old_parts, new_parts = _parts(old_shown), _parts(new_shown)
    if old_parts is None or new_parts is None or _shape(old) != _shape(new):
        is_hidden = old_shown == new_shown and (old_shown, new_shown) != (old, new)
        yield path, old_shown, new_shown, is_hidden
        return
    every = _parts(old) or {}, _parts(new) or {}, old_parts, new_parts
    for label in old_parts | new_parts:
        old_part, new_part, old_shown, new_shown = (parts.get(label, _ABSENT) for parts in every)
        yield from _between(old_part, new_part, old_shown, new_shown, path + label)


def _shown(tree: Tree) -> str:
    return "absent" if tree is _ABSENT else excerpt(tree)


def _shape(tree: Tree) -> object:
    return (tree.get("$"), tree.get("class")) if type(tree) is dict and "$" in tree else type(tree)


def _parts(tree: Tree) -> dict[str, Tree] | None:
    if type(tree) is list:
        return {f"[{index}]": item for index, item in enumerate(tree)}
    if type(tree) is not dict:
        return None
    if "$" not in tree:
        return {f"[{key!r}]": item for key, item in tree.items()}
    if tree["$"] == "tuple":
        return _parts(tree["v"])
    if tree["$"] == "object":
        return {f".{name}": item for name, item in (tree["v"] | tree.get("others", {})).items()}
    return None


def same(old: Tree, new: Tree) -> bool:
    """Compares more strictly than `==`: 1, 1.0 and True all differ, and the order of keys matters."""
    if old is new:
        return True
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is list:
        return len(old) == len(new) and all(map(same, old, new))
    if kind is dict:
        return list(old) == list(new) and all(map(same, old.values(), new.values()))
    return bool(old == new) and (kind is not float or math.copysign(1, old) == math.copysign(1, new))


def patch_between(old: Tree, new: Tree) -> Patch:
    kind = type(old) if type(old) is type(new) else None
    if kind is str and old and new.startswith(old):
        return ["+", new[len(old) :]]
    if kind is list:
        return ["[", *_pieces(old, new)]
    if kind is dict and (kept := [key for key in old if key in new]) == list(new)[: len(kept)]:
        changed = [key for key in new if key not in old or not same(old[key], new[key])]
        return [
            "{",
            {key: patch_between(old.get(key), new[key]) for key in changed},
            [key for key in old if key not in new],
        ]
    return ["=", new]


def _pieces(old: list[Tree], new: list[Tree]) -> list[Patch]:
    """Diffs two lists in one pass, using each old item at most once. It handles a history whose start was removed."""
    pieces: list[Patch] = []
    at, searches = 0, 4 + (len(old) + len(new)) // 32
    for index, item in enumerate(new):
        found = at if at < len(old) and same(old[at], item) else None
        if found is None and searches and at < len(old):
            searches -= 1
            # Searches for the first few items have no limit, because a summary may have replaced most of the list.
            end = len(old) if index < 4 else min(at + _LOOKAHEAD_ITEMS, len(old))
            found = next((ahead for ahead in range(at + 1, end) if same(old[ahead], item)), None)
        if found is not None:
            if pieces and pieces[-1][1:] == [found]:
                pieces[-1][1] += 1
            else:
                pieces.append([found, found + 1])
            at = found + 1
        elif at < len(old) and not (index + 1 < len(new) and same(old[at], new[index + 1])):
            pieces.append([at, patch_between(old[at], item)])
            at += 1
        else:
            pieces.append([item])
    return pieces


def apply_patch(old: Tree, patch: Patch) -> Tree:
    """Returns the patched tree. It reuses and modifies `old`, which the caller must not use afterwards."""
    form, *parts = patch
    if form == "=":
        return parts[0]
    if form == "+":
        return old + parts[0]
    if form == "{":
        for key in parts[1]:
            del old[key]
        old.update({key: apply_patch(old.get(key), change) for key, change in parts[0].items()})
        return old
    new = []
    for piece in parts:
        if len(piece) == 1:
            new.append(piece[0])
        elif type(piece[1]) is int:
            new += old[piece[0] : piece[1]]
        else:
            new.append(apply_patch(old[piece[0]], piece[1]))
    return new
