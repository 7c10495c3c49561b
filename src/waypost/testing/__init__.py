"""Tools for testing workflows."""

from waypost.testing._contract import StoreContract
from waypost.testing._crash_report import CrashReport, Trial
from waypost.testing._crashtest import assert_survives_crashes, crashtest
from waypost.testing._replay import replay
from waypost.testing._sandbox.sandbox import Sandbox
from waypost.testing._simulation import simulate
from waypost.testing._source_contract import SourceContract

__all__ = [
    "CrashReport",
    "Sandbox",
    "SourceContract",
    "StoreContract",
    "Trial",
    "assert_survives_crashes",
    "crashtest",
    "replay",
    "simulate",
]
