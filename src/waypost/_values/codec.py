"""The one door through which the engine stores, reads and compares values."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from waypost._errors import Undecodable, Unstorable
from waypost._values import blobs, conversion, display, failures
from waypost._values.blobs import Tree
from waypost._values.catalog import Catalog
from waypost._values.decoding import from_tree
from waypost._values.encoding import TOO_LARGE, to_tree


class Fingerprint(NamedTuple):
    digest: str
    arguments: dict[str, list[str]]
    """For each compared argument, a short digest and a preview."""


class Codec:
    def __init__(self) -> None:
        self.catalog = Catalog()

    def store(self, value: Any, root: str) -> tuple[bytes, Any]:
        """The blob for `value`, and the value that reading it gives. Errors call the value `root`."""
        tree = to_tree(value, self.catalog, root)
        return self._pack(tree, root), self._read_back(tree, root)

    def store_arguments(self, arguments: Mapping[str, Any]) -> bytes:
        trees = {name: to_tree(value, self.catalog, name) for name, value in arguments.items()}
        for name, tree in trees.items():
            self._read_back(tree, name)
        return self._pack(trees, " with ".join(trees))

    def _pack(self, tree: Tree, root: str) -> bytes:
        text = blobs.serialise(tree)
        if len(text) > blobs.MAX_BYTES:
            raise Unstorable(f"{root} {TOO_LARGE}")
        return blobs.wrap(text)

    def _read_back(self, tree: Tree, root: str) -> Any:
        try:
            return from_tree(tree, self.catalog)
        except Undecodable as error:
            raise Unstorable(f"{root} would not come back: {error}") from None

    def load(self, blob: bytes, annotation: Any = Any) -> Any:
        """The stored value. `annotation` gives the type of one that a person supplied as JSON."""
        tree = blobs.unpack(blob)
        if type(tree) is not dict or tree.get("$") != "json":
            return from_tree(tree, self.catalog)
        try:
            return conversion.convert(tree["v"], annotation, self.catalog)
        except ValueError as error:
            name = annotation.__qualname__ if isinstance(annotation, type) else annotation
            raise Undecodable(f"the JSON given for it is no {name}: {error}") from None

    def load_arguments(self, blob: bytes) -> dict[str, Any]:
        return {name: from_tree(tree, self.catalog) for name, tree in blobs.unpack(blob).items()}

    def store_error(self, error: BaseException) -> bytes:
        record = failures.to_record(error, self.catalog)
        text = blobs.serialise(record)
        if len(text) > blobs.MAX_BYTES:
            text = blobs.serialise(record | {"args": [record["message"]], "attributes": {}})
        return blobs.wrap(text)

    def load_error(self, blob: bytes) -> Exception:
        return failures.from_record(blobs.unpack(blob), self.catalog)

    def fingerprint(self, arguments: Mapping[str, Any]) -> Fingerprint:
        whole = blake2b(digest_size=16)
        parts = {}
        for name in sorted(arguments):
            tree = to_tree(arguments[name], self.catalog, name, canonical=True)
            digest = blake2b(blobs.serialise(tree), digest_size=16)
            whole.update(b"%a%b" % (name, digest.digest()))
            parts[name] = [digest.hexdigest()[:8], display.preview(tree)]
        return Fingerprint(whole.hexdigest(), {name: parts[name] for name in arguments})


@dataclass(frozen=True)
class Text:
    """JSON as a person typed it, with every digit."""

    json: str


def supplied(value: Any) -> bytes:
    """The blob for a value from a person, who has no code loaded. It is kept as JSON, and typed when it is read."""
    if not isinstance(value, Text):
        value = Text(json.dumps(display.plain(to_tree(value, Catalog(), "the value", canonical=True, keep_order=True))))
    return blobs.pack({"$": "json", "v": value.json})
