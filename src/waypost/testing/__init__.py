"""Tools for testing workflows."""

from waypost.testing._contract import StoreContract
from waypost.testing._crashtest import assert_survives_crashes, crashtest
from waypost.testing._findings import CrashReport, Trial
from waypost.testing._simulation import simulate

__all__ = ["CrashReport", "StoreContract", "Trial", "assert_survives_crashes", "crashtest", "simulate"]
