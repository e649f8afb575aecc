"""A sink that shows overlays in a window."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from edgeseg.errors import EdgesegError
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.results import StreamResult
from edgeseg.runtime.streaming.sinks import Renderer, Sink


@contextmanager
def open_window_sink(render: Renderer) -> Iterator[Sink]:
    """Open a window, on the main thread. The keys Q and Escape raise KeyboardInterrupt.

    Args:
        render: draws a result as uint8 BGR, (height, width, 3).
    """
    show_parameter = format_parameter("show", True)
    # Checked first, because OpenCV's Qt aborts the process when there is no display.
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        raise EdgesegError(
            f"{show_parameter} needs a display, but DISPLAY and WAYLAND_DISPLAY are not set.",
            f"Use {format_parameter('output', 'out.mp4', flag='-o out.mp4')} instead.",
        )
    try:
        cv2.namedWindow("edgeseg", cv2.WINDOW_NORMAL)
    except cv2.error as error:
        raise EdgesegError(
            f"{show_parameter} needs an OpenCV build with GUI support.",
            "Replace opencv-python-headless with opencv-python.",
        ) from error

    def show_result(result: StreamResult) -> None:
        cv2.imshow("edgeseg", render(result))
        if cv2.waitKey(1) in (ord("q"), 27):
            raise KeyboardInterrupt

    try:
        yield show_result
    finally:
        cv2.destroyAllWindows()
