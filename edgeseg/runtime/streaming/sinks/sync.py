"""Flushing outputs to the storage device during a run."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

SYNC_INTERVAL_SECONDS = 1.0

SyncTask = Callable[[], None]


class BackgroundSync:
    """Runs one output's sync tasks on a thread, so that a slow fsync does not delay frames."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "edgeseg-sync")
        self._future: Future[None] | None = None
        self._due_time = time.monotonic() + SYNC_INTERVAL_SECONDS

    def is_due(self) -> bool:
        """Whether the interval has passed and the last task has ended. Raises that task's error."""
        if time.monotonic() < self._due_time or (self._future and not self._future.done()):
            return False
        self.wait_for_task()
        return True

    def start_task(self, task: SyncTask) -> None:
        """Run `task` in the background, and restart the interval."""
        self._due_time = time.monotonic() + SYNC_INTERVAL_SECONDS
        self._future = self._executor.submit(task)

    def wait_for_task(self) -> None:
        """Block until the last task has ended, and raise its error."""
        future, self._future = self._future, None
        if future:
            future.result()

    def close(self) -> None:
        """Wait for the last task, stop the thread, and raise the task's error."""
        self._executor.shutdown()
        self.wait_for_task()
