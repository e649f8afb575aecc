"""Writing results on a background thread, concurrently with inference."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.streaming.results import StreamResult
from edgeseg.runtime.streaming.sinks import Sink

MAX_QUEUED_RESULTS = 2  # bounds the memory for results that wait to be written


class SinkWriter:
    """Opens, calls and closes sinks on one thread, and stops writing after the first error.

    SQLite requires a single thread, and a KeyboardInterrupt cannot interrupt a write on it.
    `frame_count` is the number of results that every sink has written.

    Args:
        stopwatch: accumulates the time in the sinks as the stage "encode".
    """

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.frame_count, self._has_failed, self._stopwatch = 0, False, stopwatch
        self._sinks: list[Sink] = []
        self._stack = ExitStack()
        self._executor = ThreadPoolExecutor(1, "edgeseg-encode")
        self._futures: deque[Future[None]] = deque()

    def open_sink(self, sink: AbstractContextManager[Sink]) -> None:
        """Enter the context manager `sink`, and raise its error if that fails."""
        self._sinks.append(self._executor.submit(lambda: self._stack.enter_context(sink)).result())

    def submit_result(self, result: StreamResult) -> None:
        """Queue `result`, blocking while the queue is full. Raise an earlier write's error."""
        if self._sinks:
            self._futures.append(self._executor.submit(self._write_result, result))
        while self._futures and (
            len(self._futures) > MAX_QUEUED_RESULTS or self._futures[0].done()
        ):
            self._futures.popleft().result()

    def close(self) -> None:
        """Write the queued results, close the sinks, and raise the first error."""
        self._futures.append(self._executor.submit(self._stack.close))
        self._executor.shutdown()
        for future in self._futures:
            future.result()

    def _write_result(self, result: StreamResult) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        with self._stopwatch("encode"):
            for sink in self._sinks:
                sink(result)
        self.frame_count, self._has_failed = self.frame_count + 1, False
