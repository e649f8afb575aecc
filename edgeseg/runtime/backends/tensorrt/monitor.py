"""Reporting the progress of an engine build, and cancelling the build on a signal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsInt

from edgeseg.interrupts import STOP_SIGNALS, is_main_thread
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.tensorrt.library import trt

BUILD_TASK = "Building the TensorRT engine"


def make_monitor(
    progress: ProgressCallback, exceptions: list[BaseException]
) -> "trt.IProgressMonitor":
    """Return a progress monitor, which cancels the build once `exceptions` is not empty.

    Args:
        progress: Called with the task, the completed fraction and 1.
        exceptions: Receives any exception from `progress`, which TensorRT would otherwise discard.
    """
    phases: dict[str, list[int]] = {}  # [completed steps, total steps], outermost phase first
    lock = threading.Lock()

    class Monitor(trt.IProgressMonitor):
        def phase_start(
            self, phase_name: str, parent_phase: str | None, num_steps: SupportsInt
        ) -> None:
            with lock:
                phases[phase_name] = [0, max(1, int(num_steps))]

        def phase_finish(self, phase_name: str) -> None:
            with lock:
                phases.pop(phase_name, None)

        def step_complete(self, phase_name: str, step: SupportsInt) -> bool:
            try:
                with lock:
                    if phase_name in phases:
                        phases[phase_name][0] = int(step) + 1
                    fraction = 0.0
                    for completed, total in reversed(phases.values()):
                        fraction = min(1, (completed + fraction) / total)
                    progress(BUILD_TASK, fraction, 1)
            except BaseException as error:
                exceptions.append(error)
            return not exceptions

    return Monitor()


@contextmanager
def capture_signal_exceptions(exceptions: list[BaseException]) -> Iterator[None]:
    """Append a stop signal's exception to `exceptions` instead of raising it.

    Python may run a signal handler as TensorRT enters a callback, where no code can catch the
    exception.
    """

    def call_handler(handler: Callable[..., Any], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            exceptions.append(error)

    with ExitStack() as stack:
        for signal_number in STOP_SIGNALS if is_main_thread() else ():
            if callable(handler := signal.getsignal(signal_number)):
                signal.signal(signal_number, partial(call_handler, handler))
                stack.callback(signal.signal, signal_number, handler)
        yield
