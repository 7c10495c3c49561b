"""Views: one current picture across systems of record, captured from their logs."""
