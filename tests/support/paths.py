"""The checkout's directories, and a listing of a test's working directory."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"


def list_tree():
    """Return every path under the working directory, including hidden ones, sorted."""
    return sorted(map(str, Path().rglob("*")))
