"""The other names by which an effect can mean an entity: its ids, its records' keys, and its key as it is stored."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from waypost._journal.premises import Alias
from waypost._policy import entity_names
from waypost._views.encoding import rows
from waypost._views.tables.entities import Entity


def of(entity: Entity, tokens: Callable[[str], list[str]], subject: Callable[[str], str]) -> list[Alias]:
    """The aliases of an entity that was read under `entity.key`. Both functions take a key in its stored encoding."""
    identities = rows.from_json(entity.notes).get("identities", []) if entity.notes else []
    own = next((each for each in identities[:1] if entity.key in _ids(each)), None)
    if own:
        same_keys, records = _ids(own), own["members"]
    elif entity.provenance and (behind := rows.from_json(entity.provenance)):
        source, table, (stored_key, *_) = behind[0]  # the root row comes first
        same_keys, root = [stored_key], f"{source}.{table}\t{stored_key}"
        records = [record for record in _beside(root, identities) if record != root]
    else:
        return []
    found = [Alias(tokens(key), [], subject(key)) for key in same_keys if key != entity.key]
    for label, _, key in (record.rpartition("\t") for record in records):
        found.append(Alias(tokens(key), sorted(entity_names.words(label.partition(".")[2])), None))
    return found


def _ids(identity: dict[str, Any]) -> list[str]:
    return [identity["id"], *identity["merged"]]


def _beside(root: str, identities: Sequence[dict[str, Any]]) -> Iterator[str]:
    """The records and ids of whoever the root row is. An order's buyer is not the order, so hers do not count."""
    for each in identities:
        if root in each["members"]:
            yield from each["members"] + _ids(each)
