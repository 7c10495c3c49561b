"""`Codec`, through which the engine stores, reads and compares all values."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias

from waypost._errors import Undecodable, Unstorable, UsageError
from waypost._values import blobs, conversion, credentials, differences, display, failures, secrets
from waypost._values.added_fields import Defaults
from waypost._values.blobs import Tree
from waypost._values.catalog import Catalog
from waypost._values.decoding import from_tree
from waypost._values.encoding import TOO_LARGE, Encoder, Purpose, Select, is_own_tree, to_tree

_MOST_DIFFERENCES = 10
_CONTAINERS = (dict, list)
_DIGEST = Purpose.DIGEST
_ORDINARY = credentials.ordinary
_new_digest = blake2b(digest_size=16).copy

Origin: TypeAlias = "tuple[Codec, Mapping[str, Any], Any]"
"""The codec and the values that a fingerprint was made from, and the definition that was called, if any."""


class Fingerprint(NamedTuple):
    """What identifies a call's arguments, so that a replay can tell whether it is making the same call."""

    digest: str
    arguments: dict[str, list[str]]
    """For each compared argument, a short digest and a preview."""
    sensitive: tuple[str, ...] = ()
    """The names of the arguments that hold credentials."""
    origin: "Origin | None" = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self[:3] == other[:3]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:  # without the values, which may hold credentials
        return f"Fingerprint({self.digest!r}, {self.arguments!r})"

    def concealed(self, salt: str, *, previews: bool) -> "Fingerprint":
        """Returns a salted copy, for arguments that may be derived from credentials. This one must be unsalted."""
        parts = {
            name: [credentials.salted(short, salt)[:8], f'"{secrets.MASK}"' if previews else preview]
            for name, (short, preview) in self.arguments.items()
        }
        return Fingerprint(credentials.salted(self.digest, salt), parts, tuple(parts), self.origin)


@dataclass(frozen=True, repr=False)
class Offer:
    """A copy of a live argument with credentials, which can replace the same argument stored without them."""

    digest: str
    tree: Tree
    is_kept: bool = False
    """Whether the credential may be needed after the effect has happened, so that it must be stored after all."""
    once_had: Callable[[Callable[[str], bool]], bool] = field(default=lambda _: False, compare=False)
    """Tells whether the argument had a digest that passes a test, before its classes gained fields."""

    def is_like(self, other: "Offer | None") -> bool:
        return other is not None and other.digest == self.digest


def withheld(name: str, tree: Tree, offer: Offer | None = None) -> Tree:
    """Returns an argument's tree with any credentials masked. Only an argument equal to `offer` can restore them."""
    hidden, found = credentials.split(tree, name)
    if not found:
        return tree
    salt = os.urandom(16).hex()
    proof = {"salt": salt, "digest": credentials.salted(offer.digest, salt)} if offer else {}
    return {"$": credentials.WITHHELD, "v": hidden, **proof}


def _restored(tree: Tree, name: str, live: Any) -> Tree:
    """Puts back the credentials that were withheld from a stored argument, or that a correction left masked.

    If `live` is not the matching Offer, the result is still tagged as withheld.
    """
    if (tag := _tag(tree)) == credentials.WITHHELD:
        if not (isinstance(live, Offer) and "salt" in tree):
            return tree

        def is_proven(digest: str) -> bool:
            return bool(credentials.salted(digest, tree["salt"]) == tree["digest"])

        return live.tree if is_proven(live.digest) or live.once_had(is_proven) else tree
    if tag != "json" or "over" not in tree:
        return tree
    if _tag(real := _restored(tree["over"], name, live)) == credentials.WITHHELD:
        return real
    given, shown = conversion.read_json(tree["v"], name), display.shown(tree["over"], name)
    whole = conversion.unmasked(given, _as_read(shown), _as_read(display.plain(real)), name)
    return {"$": "json", "v": conversion.write_json(whole)}


def _as_read(plain: Any) -> Any:
    return conversion.read_json(json.dumps(plain), "The argument")


def corrected(name: str, requested: Tree, correction: Tree) -> Tree:
    """Returns the tree to store for an approver's correction. Parts left masked keep their requested values."""
    given = conversion.read_json(correction["v"], name)
    if not conversion.has_mask(given):
        return correction
    if given == (shown := _as_read(display.shown(requested, name))):
        return requested
    try:
        conversion.unmasked(given, shown, shown, name)
    except conversion.StrayMask as error:
        raise UsageError(f"The correction cannot be applied: {error}.") from None
    return correction | {"over": requested}


def _tag(tree: Tree) -> str | None:
    return tree.get("$") if type(tree) is dict else None


class Codec:
    """Stores and reads one app's values, using its catalog of classes and masking the secrets that it has seen."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.scrubber = secrets.Scrubber()

    def store(self, value: Any, root: str) -> tuple[bytes, Any]:
        """Returns the blob for `value`, and the value that reading it back gives. Errors call the value `root`."""
        tree = to_tree(value, self.catalog, root)
        blob = blobs.wrap(self.serialise(tree, root))
        return blob, self._read_back(tree, root) if isinstance(tree, _CONTAINERS) else tree

    def store_arguments(self, arguments: Mapping[str, Any]) -> bytes:
        """Returns the blob for a call's arguments. A secret is stored as a placeholder, which the live call fills."""
        trees, encoder = {}, Encoder(self.catalog)
        for name, value in arguments.items():
            if secrets.is_secret(value):
                trees[name] = {"$": "secret", "v": secrets.masked(value)}
            else:
                trees[name] = encoder.whole(value, name)
                self._read_back(trees[name], name)
        return self._pack(trees, " with ".join(trees))

    def tree_of(self, value: Any, root: str) -> tuple[Tree, Any]:
        """Like `store`, but returns a tree, for a value that is saved as patches."""
        tree = to_tree(value, self.catalog, root)
        return tree, self._read_back(tree, root)

    def value_of(self, tree: Tree) -> Any:
        return from_tree(tree, self.catalog)

    def serialise(self, tree: Tree, root: str) -> bytes:
        text = blobs.serialise(tree)
        if len(text) > blobs.MAX_BYTES:
            raise Unstorable(f"{root} {TOO_LARGE}")
        return text

    def _pack(self, tree: Tree, root: str) -> bytes:
        return blobs.wrap(self.serialise(tree, root))

    def _read_back(self, tree: Tree, root: str) -> Any:
        try:
            return from_tree(tree, self.catalog)
        except Undecodable as error:
            raise Unstorable(f"{root} would not come back: {error}") from None

    def load(self, blob: bytes, annotation: Any = Any) -> Any:
        """Decodes a blob. If a person supplied the value as JSON, it is converted to the type `annotation`."""
        tree = blobs.unpack(blob)
        return self._value(tree, annotation) if isinstance(tree, _CONTAINERS) else tree

    def _value(self, tree: Tree, annotation: Any) -> Any:
        if _tag(tree) != "json":
            return from_tree(tree, self.catalog)
        try:
            self.catalog.admit(annotation)
            return conversion.convert(tree["v"], annotation, self.catalog)
        except ValueError as error:
            name = annotation.__qualname__ if isinstance(annotation, type) else annotation
            raise Undecodable(self.scrubber.text(f"the JSON given for it is no {name}: {error}")) from None

    def load_arguments(
        self, blob: bytes, annotations: Mapping[str, Any], live: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """Returns the stored arguments, and the names of those whose secrets or credentials `live` cannot supply."""
        found, lacking = {}, []
        for name, stored in blobs.unpack(blob).items():
            tree = _restored(stored, name, live.get(name)) if type(stored) is dict else stored
            if (tag := _tag(tree)) == credentials.WITHHELD:
                if name in live:
                    raise Undecodable(f"the credential in {name} is not stored, and the present call has another")
                found[name] = credentials.ABSENT
                lacking.append(name)
            elif tag != "secret":
                found[name] = self._value(tree, annotations.get(name, Any))
            elif name in live and secrets.masked(live[name]) == tree["v"]:
                found[name] = live[name]
            else:
                lacking.append(name)
        return found, lacking

    def store_error(self, error: BaseException) -> bytes:
        record = failures.to_record(error, self.catalog, self.scrubber)
        text = blobs.serialise(record)
        if len(text) > blobs.MAX_BYTES:
            text = blobs.serialise(record | {"args": [record["message"]], "attributes": {}})
        return blobs.wrap(text)

    def load_error(self, blob: bytes) -> Exception:
        return failures.from_record(blobs.unpack(blob), self.catalog)

    def describe(self, error: BaseException) -> str:
        return self.scrubber.text(failures.describe(error))[:500]

    def digest(self, arguments: Mapping[str, Any], salt: str = "") -> str:
        """Returns the same digest as `fingerprint`, without computing the previews."""
        whole, is_sensitive = _new_digest(), False
        for name in sorted(arguments) if len(arguments) > 1 else arguments:
            tree, part = arguments[name], _new_digest()
            if not (name in _ORDINARY and is_own_tree(tree)):
                tree, hidden = self._compared(name, tree)
                is_sensitive = is_sensitive or hidden is not None
            part.update(blobs.serialise(tree))
            whole.update(b"%a%b" % (name, part.digest()))
        return credentials.salted(whole.hexdigest(), salt) if is_sensitive else whole.hexdigest()

    def present_digest(self, arguments: Mapping[str, Any]) -> bytes:
        """Digests values in the shapes that their classes have now, whatever shapes they were stored in."""
        return blake2b(blobs.serialise(to_tree(dict(arguments), self.catalog, "input", Purpose.COMPARISON))).digest()

    def reshaped(self, fingerprint: Fingerprint, salt: str, select: Select) -> Fingerprint:
        """The fingerprint that the same call would have if its objects had only the fields that `select` picks."""
        _, values, owner = fingerprint.origin or (self, {}, None)
        if owner and owner.match_on:
            return self.fingerprint(values, "", owner, select).concealed(salt, previews=True)
        return self.fingerprint(values, salt, owner, select)

    def fingerprint(
        self, arguments: Mapping[str, Any], salt: str = "", owner: Any = None, select: Select | None = None
    ) -> Fingerprint:
        """Digests and previews a call's arguments. `salt` goes only into the digests that cover a credential."""
        whole, parts = _new_digest(), {}
        sensitive: tuple[str, ...] = ()
        for name in sorted(arguments):
            tree, hidden, part = arguments[name], None, _new_digest()
            if not (name in _ORDINARY and is_own_tree(tree)):
                tree, hidden = self._compared(name, tree, select)
            part.update(blobs.serialise(tree))
            whole.update(b"%a%b" % (name, part.digest()))
            short = part.hexdigest()[:8]
            if hidden is not None:
                tree, short, sensitive = hidden, credentials.salted(short, salt)[:8], (*sensitive, name)
            parts[name] = [short, display.excerpt(tree, scrub=self.scrubber.text)]
        digest = credentials.salted(whole.hexdigest(), salt) if sensitive else whole.hexdigest()
        parts = {name: parts[name] for name in arguments} if len(parts) > 1 else parts
        return Fingerprint(digest, parts, sensitive, (self, arguments, owner))

    def _compared(self, name: str, value: Any, select: Select | None = None) -> tuple[Tree, Tree | None]:
        """Returns the tree by which an argument is compared, and a masked copy if it holds credentials."""
        encoder = Encoder(self.catalog, _DIGEST)
        encoder.select = select
        tree = encoder.whole(value, name)
        if encoder.suspects or (name not in _ORDINARY and credentials.is_telling(name)):
            hidden, found = credentials.split(tree, name)
            if found:
                self.scrubber.remember_texts(credentials.texts(found))
                return tree, hidden
        return tree, None

    def credentials_in(self, name: str, value: Any, most_bytes: int = blobs.MAX_BYTES) -> list[Tree]:
        """Returns the credentials in a value, and masks them in later errors.

        It finds none in a value that is larger than `most_bytes` or cannot be stored.
        """
        if name in _ORDINARY and is_own_tree(value):
            return []
        encoder = Encoder(self.catalog, Purpose.COMPARISON)
        encoder.room_bytes = most_bytes
        try:
            tree = encoder.whole(value, name)
        except Unstorable:
            return []
        found = credentials.split(tree, name)[1] if encoder.suspects or credentials.is_telling(name) else []
        self.scrubber.remember_texts(credentials.texts(found))
        return found

    def note_stored(self, blob: bytes) -> None:
        """Remembers the credentials in these stored arguments, to mask them in later errors."""
        with contextlib.suppress(Undecodable):
            self.scrubber.remember_texts(credentials.in_arguments(blobs.unpack(blob)))

    def offer(self, name: str, value: Any) -> Offer | None:
        """Returns an Offer for the argument, or None if it holds no credential."""
        if secrets.is_secret(value) or not self.credentials_in(name, value):
            return None
        try:
            digest, tree = self.digest({name: value}), to_tree(value, self.catalog, name)
        except Unstorable:  # storing the arguments will report this error
            return None
        return Offer(digest, tree, once_had=functools.partial(self._once_had, name, tree))

    def _once_had(self, name: str, tree: Tree, is_wanted: Callable[[str], bool]) -> bool:
        defaults = Defaults(values := {name: from_tree(tree, self.catalog)}, self.catalog)
        return bool(defaults.search(lambda select: is_wanted(self.fingerprint(values, select=select).digest)))

    def differences(self, old: Any, new: Any) -> list[str]:
        trees = [to_tree(value, self.catalog, "result", Purpose.COMPARISON) for value in (old, new)]
        return list(itertools.islice(differences.in_words(*trees), _MOST_DIFFERENCES))


@dataclass(frozen=True)
class Text:
    """JSON text exactly as a person typed it, so that numbers keep every digit."""

    json: str


def supplied(value: Any, root: str) -> Tree:
    """Returns the tree for a value from a person, who may not have the app's classes loaded.

    The value is stored as JSON, and converted to its annotated type when a run reads it.
    """
    if isinstance(value, Text):
        if len(value.json) > blobs.MAX_BYTES:
            raise Unstorable(f"{root} {TOO_LARGE}")
        to_tree(json.loads(value.json), Catalog(), root)  # refuses what may not be stored
        text = value.json
    else:
        text = json.dumps(display.plain(to_tree(value, Catalog(), root, Purpose.JSON)))
    if len(text) > blobs.MAX_BYTES:
        raise Unstorable(f"{root} {TOO_LARGE}")
    return {"$": "json", "v": text}
