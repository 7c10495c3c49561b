"""Where two trees differ, in words."""

from collections.abc import Iterator
from typing import Any

from waypost._values.blobs import Tree, serialise
from waypost._values.display import preview

_ABSENT: Any = object()


def between(old: Tree, new: Tree, path: str = "result") -> Iterator[str]:
    if old is not _ABSENT and new is not _ABSENT and serialise(old) == serialise(new):
        return
    old_parts, new_parts = _parts(old), _parts(new)
    if old_parts is None or new_parts is None or _shape(old) != _shape(new):
        yield f"{path} was {_shown(old)} and is now {_shown(new)}"
        return
    for label in old_parts | new_parts:
        yield from between(old_parts.get(label, _ABSENT), new_parts.get(label, _ABSENT), path + label)


def _shown(tree: Tree) -> str:
    return "absent" if tree is _ABSENT else preview(tree)


def _shape(tree: Tree) -> object:
    return (tree.get("$"), tree.get("class")) if type(tree) is dict and "$" in tree else type(tree)


def _parts(tree: Tree) -> dict[str, Tree] | None:
    if type(tree) is list:
        return {f"[{index}]": item for index, item in enumerate(tree)}
    if type(tree) is not dict:
        return None
    if "$" not in tree:
        return {f"[{key!r}]": item for key, item in tree.items()}
    if tree["$"] == "object":
        return {f".{name}": item for name, item in (tree["v"] | tree.get("others", {})).items()}
    return None
