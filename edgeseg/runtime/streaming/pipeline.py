"""The `run` function, which overlaps decoding, inference and encoding for a whole source."""

import logging
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.preprocess import Image
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.stopwatch import Stopwatch, compute_percentiles
from edgeseg.runtime.streaming.results import FrameSegmenter, StreamResult, stream_results
from edgeseg.runtime.streaming.sinks.outputs import OutputOptions, OutputPaths, open_outputs
from edgeseg.runtime.streaming.sinks.window import open_window_sink
from edgeseg.runtime.streaming.sinks.writer import SinkWriter
from edgeseg.runtime.streaming.sources import SourceName, open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions

MAX_AGE_SAMPLES = 10_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunReport:
    """The frame counts, timings and output paths of one call to `run`."""

    frames: int
    seconds: float
    fps: float
    stage_ms: dict[str, float]  # mean per frame; stages overlap, so the sum exceeds 1000 / fps
    dropped: int
    age_ms: dict[str, float] | None  # p50 and p99 over a live source's last MAX_AGE_SAMPLES frames
    output: Path | None
    masks: Path | None
    jsonl: Path | None
    bag: Path | None


def run(
    segmenter: FrameSegmenter,
    source: SourceName,
    output: PathLike | None = None,
    masks: PathLike | None = None,
    show: bool = False,
    progress: ProgressCallback = ignore_progress,
    *,
    jsonl: PathLike | None = None,
    bag: PathLike | None = None,
    topic: str | None = None,
    frames: int | None = None,
    legend: bool = True,
    side_by_side: bool = False,
    ca_file: PathLike | None = None,
    insecure: bool = False,
    overwrite: bool = False,
) -> RunReport:
    """Segment the frames of a source and write the results.

    Without any output argument, an overlay is written to the current directory. The outputs keep
    the completed frames after an error or an interrupt. For a live source, KeyboardInterrupt ends
    the run normally.

    Args:
        segmenter: the `Segmenter` to run.
        source: a video, images, a bag, a camera, a URL or a GStreamer pipeline.
        output: the overlay's path: a video, an image or a directory.
        masks: a directory for one PNG of class indices per frame.
        show: whether to show the overlay in a window.
        progress: called with the task, the frame count and the total.
        jsonl: a file for one JSON line per frame.
        bag: a ROS 1 bag if it ends in .bag, and otherwise a ROS 2 bag directory.
        topic: the image topic, in a bag that has several.
        frames: the number of frames after which to stop.
        legend: whether the overlay names its classes.
        side_by_side: whether the overlay has the frame beside it.
        ca_file: PEM certificates to trust for https:// and rtsps://.
        insecure: whether to skip certificate verification.
        overwrite: whether existing outputs may be replaced.
    """
    if frames is not None and frames < 1:
        raise EdgesegError(f"{format_parameter('frames')} must be at least 1; got {frames}.")
    paths = OutputPaths.parse_arguments(output, masks, jsonl, bag)
    source_options = SourceOptions(topic, segmenter.metadata.input_range, ca_file, insecure)
    render = partial(_render_overlay, legend=legend, side_by_side=side_by_side)
    stopwatch, ages_ms = Stopwatch(), deque[float](maxlen=MAX_AGE_SAMPLES)
    start_time, frame_count, dropped_count = time.perf_counter(), 0, 0
    writer = SinkWriter(stopwatch)
    try:
        with ExitStack() as stack:
            frame_source = stack.enter_context(closing(open_source(source, source_options)))
            # The writer closes first, since closing an unresponsive camera can take seconds.
            stack.enter_context(closing(writer))
            total_frame_count = min(filter(None, (frame_source.frame_count, frames)), default=None)
            output_options = OutputOptions(
                frame_source,
                total_frame_count,
                render,
                segmenter.metadata.classes,
                overwrite,
                [segmenter.path, *frame_source.files],
            )
            paths = open_outputs(paths, output_options, writer, use_default=not show)
            show_result = stack.enter_context(open_window_sink(render)) if show else None
            results = stack.enter_context(
                closing(stream_results(frame_source, segmenter, stopwatch, frames))
            )
            try:
                for result in results:
                    writer.submit_result(result)
                    frame_count, dropped_count = frame_count + 1, result.dropped
                    if result.age is not None:
                        ages_ms.append(1000 * result.age)
                    if show_result:
                        show_result(result)
                    progress("Segmenting", frame_count, total_frame_count)
            except KeyboardInterrupt:
                if not (frame_source.is_live and frame_count):
                    raise
            # A source raises its decode errors at its end, which an early stop does not reach.
            frame_source.raise_errors(frame_count)
    except EdgesegError as error:
        raise error.with_cause(
            error.cause + _describe_written_frames(writer.frame_count)
        ) from error
    except OSError as error:
        if not writer.frame_count:
            raise
        file_name = error.filename or "The output"
        raise EdgesegError(
            f"{file_name}: {error.strerror}. The data written so far is kept."
        ) from error
    except KeyboardInterrupt:
        log.info("Stopped.%s", _describe_written_frames(writer.frame_count))
        raise
    seconds = time.perf_counter() - start_time
    stage_ms = {
        stage: 1000 * stage_seconds / max(1, frame_count)
        for stage, stage_seconds in stopwatch.seconds.items()
    }
    age_ms = compute_percentiles(ages_ms) if ages_ms else None
    outputs = paths.overlay, paths.masks, paths.jsonl, paths.bag
    return RunReport(
        frame_count, seconds, frame_count / seconds, stage_ms, dropped_count, age_ms, *outputs
    )


def _describe_written_frames(frame_count: int) -> str:
    return f" The output holds {frame_count} frames." if frame_count else ""


def _render_overlay(result: StreamResult, legend: bool, side_by_side: bool) -> Image:
    overlay = result.overlay(legend=legend)
    return np.hstack([result.image, overlay]) if side_by_side else overlay
