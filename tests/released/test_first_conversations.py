"""A run that release 0.1.0 began replays, and goes on to send the very requests that the release would have."""

import json
import runpy
import zipfile
from pathlib import Path

HERE = Path(__file__).parent / "conversations"


def test_windows_summaries_and_digests_stay_as_the_release_made_them(monkeypatch):
    monkeypatch.delenv("WAYPOST_KEYS", raising=False)
    with zipfile.ZipFile(HERE / "saved.zip") as archive:
        archive.extractall()
    expected = json.loads(Path("expected.json").read_text())
    assert len(expected["results"]) == 3 and len(expected["requests"]) > 40
    assert runpy.run_path(str(HERE / "talks.py"))["resume"]() == expected
