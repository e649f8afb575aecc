"""The status that the ROS node publishes on /diagnostics."""

import threading
import time
from typing import NamedTuple

OK, WARN, ERROR = range(3)  # DiagnosticStatus's levels
FRAME_TIMEOUT_SECONDS = 5.0


class Status(NamedTuple):
    """The level, message and key-value pairs of a DiagnosticStatus."""

    level: int
    message: str
    values: dict[str, str]


class HealthMonitor:
    """Collects frame and error statistics from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frame_count = self._error_count = 0
        self._ages: list[float] = []
        self._error_message = ""
        self._last_frame_time = self._last_status_time = time.monotonic()

    def record_frame(self, age: float) -> None:
        """Count a mask that was published `age` seconds after its frame arrived."""
        with self._lock:
            self._frame_count, self._last_frame_time = self._frame_count + 1, time.monotonic()
            self._ages.append(age)

    def record_error(self, error_message: str) -> None:
        """Count a rejected frame, and keep `error_message` for the next status."""
        with self._lock:
            self._error_count, self._error_message = self._error_count + 1, error_message

    def get_status(self, dropped_count: int) -> Status:
        """Return the status. The frame rate, ages and error are those since the last call.

        Args:
            dropped_count: the total number of frames that the node has dropped.
        """
        with self._lock:
            ages, error_message, now = self._ages, self._error_message, time.monotonic()
            values = {
                "frames": str(self._frame_count),
                "dropped": str(dropped_count),
                "refused": str(self._error_count),
                "fps": f"{len(ages) / (now - self._last_status_time):.1f}",
                "worst_age_ms": f"{1000 * max(ages, default=0):.1f}",
            }
            self._ages, self._error_message, self._last_status_time = [], "", now
        if error_message:
            return Status(WARN if ages else ERROR, error_message, values)
        if (idle_seconds := now - self._last_frame_time) > FRAME_TIMEOUT_SECONDS:
            return Status(
                ERROR, f"No mask for {idle_seconds:.0f} s. Is the camera publishing?", values
            )
        return Status(OK, "Segmenting" if self._frame_count else "Waiting for an image", values)
