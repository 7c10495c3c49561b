"""Where a store is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from waypost._errors import UsageError
from waypost._values.secrets import mask_urls

StoreURL: TypeAlias = str | os.PathLike[str]

DEFAULT = ".waypost/state.db"
VARIABLE = "WAYPOST_STORE"


@dataclass(frozen=True)
class Address:
    path: Path | None
    """None for a store in memory."""

    def __str__(self) -> str:
        return nearby(self.path) if self.path else "memory:"

    @property
    def option(self) -> list[str]:
        """What a printed command needs in order to reach this store from any shell in this directory."""
        by_default = self.path == Path(DEFAULT).resolve() and not os.environ.get(VARIABLE)
        return [] if by_default else ["--store", str(self)]


def nearby(path: Path) -> str:
    """The shorter way to write an absolute path from the current directory."""
    try:
        text = str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
    return f"./{text}" if text.startswith(("-", "~", "memory:")) else text


def directory(url: StoreURL) -> str:
    """The place for large values, in a form that means the same to every process."""
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else ""
    if not text.strip() or not text.isprintable():
        raise UsageError(f"blobs= is a directory or an fsspec URL, not {url!r:.60}.")
    if mask_urls(text) != text:
        raise UsageError("blobs= is stored with each value, so give its password through fsspec's configuration.")
    text = text.removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def parse(url: StoreURL | None) -> Address:
    if url is None:
        url = os.environ.get(VARIABLE) or DEFAULT
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"A store is a URL or a path, not {url!r}.")
    text = os.fspath(url)
    if text in ("memory:", "memory://", ":memory:", "sqlite:///:memory:"):
        return Address(None)
    scheme, separator, _ = text.partition("://")
    if text.startswith("sqlite:///"):
        text = text.removeprefix("sqlite:///")
    elif separator or text.startswith(("sqlite:", "memory:")):
        # Only the scheme is repeated, as the rest may hold a password.
        raise UsageError(
            f"A store URL that starts {scheme.partition(':')[0]}: in this way is not supported; "
            "use a path, sqlite:///relative/path, sqlite:////absolute/path or memory:."
        )
    if not text.strip() or "\0" in text:
        raise UsageError(f"A store needs a path, and {text!r} is none.")
    return Address(Path(os.path.realpath(os.path.expanduser(text))))
