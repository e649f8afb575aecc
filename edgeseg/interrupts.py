"""Signal handling for the command line: SIGINT, SIGTERM and SIGHUP raise one KeyboardInterrupt."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# systemd and Docker send SIGTERM. A closed terminal or a dropped SSH connection sends SIGHUP.
STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
EXIT_STATUS = 130
CLEANUP_TIMEOUT_SECONDS = 10.0
RETRY_SECONDS = 0.05


class _SignalHandler:
    """Raises KeyboardInterrupt once, then ignores signals until CLEANUP_TIMEOUT_SECONDS pass."""

    def __init__(self) -> None:
        self.is_raised = False
        self._deadline: float | None = None

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self._deadline = self._deadline or time.monotonic() + CLEANUP_TIMEOUT_SECONDS
        if time.monotonic() < self._deadline:
            if self.is_raised:  # A hang-up sends two signals. The second must not abort cleanup.
                return
            if _is_importing(frame):  # An extension module may abort if its import is interrupted.
                timer = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), signal_number))
                timer.daemon = True
                timer.start()
                return
        self.is_raised = True
        raise KeyboardInterrupt


_active_handler: _SignalHandler | None = None


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Handle STOP_SIGNALS, and exit with EXIT_STATUS on any exception that follows one.

    Libraries such as PyTorch's exporter replace a KeyboardInterrupt with errors of their own.
    The block must be the last work of the process: the handler stays, to protect the shutdown.
    """
    global _active_handler
    _active_handler = handler = _SignalHandler()
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not handler.is_raised:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = report_unraisable
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
                signal.signal(signal_number, handler)
        yield
    except (KeyboardInterrupt, Exception):
        if not handler.is_raised:
            raise
        sys.exit(EXIT_STATUS)
    finally:
        handler.is_raised = True
        _active_handler, sys.unraisablehook = None, previous_hook


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt again if a library has caught and discarded the first one."""
    if _active_handler and _active_handler.is_raised and is_main_thread():
        raise KeyboardInterrupt


def is_main_thread() -> bool:
    """Return whether this is the main thread, which alone runs and installs signal handlers."""
    return threading.current_thread() is threading.main_thread()


def _is_importing(frame: FrameType | None) -> bool:
    file_names = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return "<frozen importlib._bootstrap>" in file_names
