"""Segmenting the frames of a source."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Protocol, SupportsFloat

from edgeseg.errors import NotFiniteError
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import Metadata
from edgeseg.runtime.result import Result
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.streaming.frame import Frame
from edgeseg.runtime.streaming.sources.base import Source

READ_AHEAD_FRAME_COUNT = 2  # bounds the memory for decoded frames

log = logging.getLogger(__name__)


class FrameSegmenter(Protocol):
    """The members of `edgeseg.Segmenter` that streaming uses. That class documents them."""

    @property
    def path(self) -> Path: ...

    @property
    def metadata(self) -> Metadata: ...

    def __call__(
        self, frame: Image, stopwatch: Stopwatch, /, *, colour: str, pixel_aspect: SupportsFloat
    ) -> Result: ...

    def map(
        self,
        frames: Iterable[Image],
        stopwatch: Stopwatch,
        /,
        *,
        colour: str,
        pixel_aspect: SupportsFloat,
    ) -> Iterator[Result]: ...


class StreamResult(Result):
    """A `Result` together with its source frame.

    Args:
        result: the result for `frame.image`.
        frame: the frame that was segmented.
        metadata: the metadata of the model that produced `result`.
    """

    image: Image
    """The upright frame, uint8 BGR, (height, width, 3)."""
    name: str
    """The image file's name, or the frame's index with leading zeros."""
    time: float
    """The frame's timestamp in seconds, on the source's clock."""
    age: float | None
    """For a live source, the seconds from the frame's arrival to its mask."""
    dropped: int
    """The number of frames of a live source that have been dropped so far."""

    def __init__(self, result: Result, frame: Frame, metadata: Metadata) -> None:
        load_confidence = partial(getattr, result, "confidence")  # It is computed on first use.
        super().__init__(result.mask, load_confidence, metadata, PIXEL_FORMATS["bgr"])
        self.frame, self.image, self.name = frame, frame.image, frame.name
        self.time, self.dropped = float(frame.time), frame.dropped_count
        self.age = None if frame.arrival_time is None else time.monotonic() - frame.arrival_time

    def overlay(self, frame: Image | None = None, legend: bool = False) -> Image:
        """Return a new uint8 BGR image, (height, width, 3), with class colors blended in.

        Args:
            frame: the background, uint8 BGR with the mask's size. The default is `image`.
            legend: whether to draw the names of the classes that are present.
        """
        return super().overlay(self.image if frame is None else frame, legend)


def stream_results(
    source: Source,
    segmenter: FrameSegmenter,
    stopwatch: Stopwatch,
    max_result_count: int | None = None,
) -> Generator[StreamResult, None, None]:
    """Yield a result for every frame of a recording, or for the latest of a live source.

    Args:
        source: an open source. The caller closes it.
        segmenter: the model to run.
        stopwatch: accumulates the time of each stage.
        max_result_count: the number of results after which to stop, or None for no limit.
    """
    with closing(iter(source)) as frames:
        if source.is_live:
            results = _segment_live_frames(frames, segmenter, stopwatch)
            yield from itertools.islice(results, max_result_count)
            return
        with ThreadPoolExecutor(1, "edgeseg-decode") as executor:
            try:
                # Limiting the frames, not the results, avoids waiting for one that is not needed.
                limited_frames = itertools.islice(frames, max_result_count)
                decoded_frames = _read_ahead(limited_frames, executor, stopwatch)
                yield from _segment_recorded_frames(decoded_frames, segmenter, stopwatch)
            finally:
                source.cancel_read()  # The executor's shutdown waits for its pending reads.


def _segment_live_frames(
    frames: Iterator[Frame], segmenter: FrameSegmenter, stopwatch: Stopwatch
) -> Iterator[StreamResult]:
    """Segment without reading ahead, which would increase the age of each mask."""
    skipped_count, was_previous_valid = 0, True
    for frame in frames:
        try:
            result = segmenter(
                frame.image, stopwatch, colour="bgr", pixel_aspect=frame.pixel_aspect
            )
        except NotFiniteError as error:
            if was_previous_valid:
                log.warning("Skipped a frame. %s", error)
            skipped_count, was_previous_valid = skipped_count + 1, False
            continue
        was_previous_valid = True
        frame = frame._replace(dropped_count=frame.dropped_count + skipped_count)
        yield StreamResult(result, frame, segmenter.metadata)


def _segment_recorded_frames(
    frames: Iterator[Frame], segmenter: FrameSegmenter, stopwatch: Stopwatch
) -> Iterator[StreamResult]:
    pending_frames: deque[Frame] = deque()

    def extract_images(group: Iterator[Frame]) -> Iterator[Image]:
        for frame in group:
            pending_frames.append(frame)
            yield frame.image

    for pixel_aspect, group in itertools.groupby(frames, lambda frame: frame.pixel_aspect):
        images = extract_images(group)
        for result in segmenter.map(images, stopwatch, colour="bgr", pixel_aspect=pixel_aspect):
            yield StreamResult(result, pending_frames.popleft(), segmenter.metadata)


def _read_ahead(
    frames: Iterator[Frame], executor: ThreadPoolExecutor, stopwatch: Stopwatch
) -> Iterator[Frame]:
    def read_frame() -> Frame | None:
        with stopwatch("decode"):
            return next(frames, None)

    pending_reads = deque(executor.submit(read_frame) for _ in range(READ_AHEAD_FRAME_COUNT))
    while (frame := pending_reads.popleft().result()) is not None:
        pending_reads.append(executor.submit(read_frame))
        yield frame
