"""Live sources, which yield the latest frame and reconnect after errors."""

import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack
from fractions import Fraction
from typing import NamedTuple

from edgeseg.errors import EdgesegError
from edgeseg.runtime.streaming.frame import Frame, format_frame_name
from edgeseg.runtime.streaming.latest_queue import LatestItemQueue
from edgeseg.runtime.streaming.sources.base import Source

OPEN_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 5.0
MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.05, 2.0

log = logging.getLogger(__name__)


class Capture(NamedTuple):
    """A received frame. Color conversion is deferred, so that dropped frames skip it."""

    arrival_time: float  # seconds, from `time.monotonic`
    build_frame: Callable[[str], Frame]  # takes the frame's name


class Connection(NamedTuple):
    """An open connection to a live source.

    `captures` yields None for a damaged frame. It raises EdgesegError after a timeout or a
    disconnection, and ends only if the source is finite.
    """

    frame_rate: Fraction
    captures: Iterable[Capture | None]


# If it cannot connect, it raises an EdgesegError that holds no password.
Connector = Callable[[], AbstractContextManager[Connection]]


class LiveSource(Source):
    """Reads on a background thread, and reconnects with exponential backoff until it is closed.

    Args:
        connect: opens a connection. An error in the first call is raised.
        name: identifies the source in messages. It holds no password.
        stem: the base of the default output name.
    """

    is_live = True

    def __init__(self, connect: Connector, name: str, stem: str) -> None:
        self._connect, self._name, self.stem = connect, name, stem
        self._queue: LatestItemQueue[tuple[int, Capture]] = LatestItemQueue()
        self._stop_event = threading.Event()
        self._fatal_error: BaseException | None = None
        self._frame_indices = itertools.count()
        self._stack = ExitStack()
        connection = self._stack.enter_context(connect())
        self.frame_rate = connection.frame_rate
        self._reader_thread = threading.Thread(
            target=self._read_connections, args=[connection], name="edgeseg-camera", daemon=True
        )
        self._reader_thread.start()

    def __iter__(self) -> Generator[Frame, None, None]:
        yielded_count, is_skipping = 0, False
        while not self._stop_event.is_set() and (item := self._queue.get_item()):
            frame_index, capture = item
            try:
                frame = capture.build_frame(format_frame_name(frame_index))
            except EdgesegError as error:
                if not yielded_count:  # An InputRangeError, for example, would affect every frame.
                    raise
                if not is_skipping:
                    log.warning("Skipped a frame of %s: %s", self._name, error)
                is_skipping = True
                continue
            yield frame._replace(
                arrival_time=capture.arrival_time, dropped_count=frame_index - yielded_count
            )
            yielded_count, is_skipping = yielded_count + 1, False
        if self._fatal_error:
            raise self._fatal_error

    def close(self) -> None:
        self._stop_event.set()
        self._queue.close()
        # The garbage collector can call this on any thread, including the reader.
        if self._reader_thread is not threading.current_thread():
            self._reader_thread.join(OPEN_TIMEOUT_SECONDS + READ_TIMEOUT_SECONDS)

    def _read_connections(self, connection: Connection | None) -> None:
        self._retry_delay, self._last_error_message = MIN_RETRY_DELAY_SECONDS, ""
        try:
            while True:
                try:
                    with self._stack:
                        self._enqueue_captures(
                            connection or self._stack.enter_context(self._connect())
                        )
                    return
                except EdgesegError as error:
                    if str(error) != self._last_error_message and not self._stop_event.is_set():
                        log.warning("%s Reconnecting.", error)
                    connection, self._last_error_message = None, str(error)
                if self._stop_event.wait(self._retry_delay):
                    return
                self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_DELAY_SECONDS)
        except BaseException as error:
            self._fatal_error = error
        finally:
            self._queue.close()

    def _enqueue_captures(self, connection: Connection) -> None:
        was_previous_valid = True
        for capture in connection.captures:
            if self._stop_event.is_set():
                return
            frame_index = next(self._frame_indices)
            if capture:
                self._queue.put_item((frame_index, capture))
                if self._last_error_message:
                    log.warning("%s is back.", self._name)
                    self._retry_delay, self._last_error_message = MIN_RETRY_DELAY_SECONDS, ""
            elif was_previous_valid:
                log.warning("Skipped a damaged frame of %s.", self._name)
            was_previous_valid = bool(capture)
