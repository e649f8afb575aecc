"""Console output: progress on stderr, and reports on stdout."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from edgeseg.cli.streams import escape_text
from edgeseg.distributed import get_launch_rank
from edgeseg.interrupts import raise_if_interrupted
from edgeseg.progress import ProgressCallback, ignore_progress

LOG_INTERVAL_SECONDS = 10


def format_names(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` with commas, and add "..." if there are more."""
    return ", ".join([*names[:max_count], "..."] if len(names) > max_count else names)


def print_status(text: str, as_json: bool) -> None:
    """Print a line that is not part of the report.

    Args:
        text: the line.
        as_json: whether --json is set. The line then goes to stderr, so that stdout is valid JSON.
    """
    print(text, file=sys.stderr if as_json else sys.stdout, flush=True)


def print_report(report_fields: Mapping[str, Any], lines: list[str], as_json: bool) -> None:
    """Print a command's result on stdout. Under torchrun, only rank 0 prints.

    Args:
        report_fields: the JSON object. Values that JSON cannot encode, such as paths, become text.
        lines: the report as text. Empty lines are omitted.
        as_json: whether to print `report_fields` instead of `lines`.
    """
    if get_launch_rank():
        return
    print(json.dumps(report_fields, default=str) if as_json else "\n".join(filter(None, lines)))


@contextmanager
def show_progress(allow_bar: bool = True) -> Iterator[ProgressCallback]:
    """Yield a callback that shows a progress bar on a terminal, and otherwise logs lines.

    Args:
        allow_bar: False to log lines even on a terminal.
    """
    if get_launch_rank() or not (allow_bar and sys.stderr.isatty()):
        yield ignore_progress if get_launch_rank() else _ProgressLogger()
        return
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=Console(file=getattr(sys.stderr, "unescaped", sys.stderr)),
        transient=True,
        redirect_stdout=False,  # Rich's redirection would bypass EscapingStream.
        redirect_stderr=False,
    ) as bar:
        tasks: dict[str, rich.TaskID] = {}

        def update_bar(task: str, completed: float, total: float | None) -> None:
            raise_if_interrupted()
            if task not in tasks:
                if tasks:
                    bar.remove_task(tasks.popitem()[1])
                tasks[task] = bar.add_task(escape_text(task), total=total, completed=int(completed))
            bar.update(tasks[task], completed=completed)

        yield update_bar


class _ProgressLogger:
    """Prints a line for each new task, and then at most one in every LOG_INTERVAL_SECONDS."""

    def __init__(self) -> None:
        self._task, self._last_print_time = "", 0.0

    def __call__(self, task: str, completed: float, total: float | None) -> None:
        raise_if_interrupted()
        if task != self._task or time.monotonic() - self._last_print_time > LOG_INTERVAL_SECONDS:
            self._task, self._last_print_time = task, time.monotonic()
            amount = (
                f" {completed / total:.0%}" if total else f" {completed:.0f}" if completed else ""
            )
            print(task + amount, file=sys.stderr, flush=True)
