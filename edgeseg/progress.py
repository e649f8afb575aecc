"""The callback through which long-running functions report their progress."""

from collections.abc import Callable

# Called with the task's name, the completed amount, and the total amount or None if it is unknown.
ProgressCallback = Callable[[str, float, float | None], None]


def ignore_progress(task: str, completed: float, total: float | None) -> None:
    """Do nothing. This is the default ProgressCallback."""
