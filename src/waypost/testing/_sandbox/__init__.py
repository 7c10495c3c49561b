"""The sandbox of a unit test."""
