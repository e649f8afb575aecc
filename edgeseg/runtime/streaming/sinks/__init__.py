"""Sinks, which write results to files, bags or a window."""

from collections.abc import Callable

from edgeseg.imaging.preprocess import Image
from edgeseg.runtime.streaming.results import StreamResult

# Writes one result. Each `open_*_sink` context manager yields one.
Sink = Callable[[StreamResult], None]
# Draws a result as uint8 BGR, (height, width, 3).
Renderer = Callable[[StreamResult], Image]
