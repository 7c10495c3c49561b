"""The interface for a system of record of your own. `waypost.testing.SourceContract` tests one."""

from waypost._views.sources.protocol import Change, Commit, Gap, Reached, Snapshot, Source, Table, Truncate

__all__ = ["Change", "Commit", "Gap", "Reached", "Snapshot", "Source", "Table", "Truncate"]
