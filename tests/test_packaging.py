import subprocess
import sys
import zipfile
from pathlib import Path

from support.project import ROOT


def test_the_wheel_holds_the_whole_package_and_the_command():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    [wheel] = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        [entry_points] = [archive.read(name) for name in names if name.endswith("entry_points.txt")]
    files = [path for kind in ("py", "typed", "html", "css", "js") for path in ROOT.glob(f"src/**/*.{kind}")]
    assert {str(path.relative_to(ROOT / "src")) for path in files} <= names
    assert b"waypost = waypost._cli:main" in entry_points
    assert b"waypost = _waypost_pytest" in entry_points
