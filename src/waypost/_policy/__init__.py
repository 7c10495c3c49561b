"""What to do about a failure. No I/O."""
