"""What the tests share: a scratch project, and a world outside Waypost that keeps its own ledger."""
