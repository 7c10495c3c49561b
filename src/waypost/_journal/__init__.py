"""What is recorded about a run, the rules for replaying it, and how to explain it. No I/O and no clock."""
