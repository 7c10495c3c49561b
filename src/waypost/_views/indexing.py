"""The entries under which `find` has an entity."""

from collections.abc import Sequence
from typing import Any

from waypost._values import display
from waypost._values.blobs import Tree
from waypost._views import keys, rows
from waypost._views.entities import Entity


class _Key(str):
    """The text of a value that has many spellings."""


def _compared(tree: Tree) -> Tree:
    if type(tree) is list:
        return [_compared(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if tree.get("$") in ("decimal", "datetime"):
        return _Key(keys.of_value(rows.value_of(tree)))
    return {name: _compared(item) for name, item in tree.items()}


def _entry(field: str, value: Any) -> str:
    return f"{keys.of_value(field)}\t{value if type(value) is _Key else keys.of_value(value)}"  # no key has a tab


def of_query(field: str, tree: Tree) -> str | None:
    """None for what is no plain value."""
    value = display.plain(_compared(tree))
    return None if isinstance(value, dict | list) else _entry(field, value)


def of_entity(fields: Sequence[str], entity: Entity | None) -> set[str]:
    """A Decimal or a time is there by its value and, for readers that have only JSON, by its text."""
    if entity is None or entity.value is None:
        return set()
    tree = rows.from_json(entity.typed or entity.value)
    forms = [display.plain(tree), display.plain(_compared(tree))] if entity.typed else [tree]
    values = [(field, rows.field(form, field)) for form in forms for field in fields]
    items = [(field, item) for field, value in values for item in (value if type(value) is list else [value])]
    return {_entry(field, item) for field, item in items if type(item) not in (dict, list)}
