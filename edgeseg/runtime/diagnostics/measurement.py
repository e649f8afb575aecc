"""The measurements that `bench` takes of one back end, in a child process."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from edgeseg.files import PathLike
from edgeseg.imaging.preprocess import Image, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime import machine
from edgeseg.runtime.segmenter import Segmenter
from edgeseg.runtime.stopwatch import Stopwatch, compute_percentiles
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from edgeseg.runtime.verification import decode_probe_image

MAX_SOURCE_FRAMES = 8
MIN_ROUNDS = 5


def load_frames(file: ModelFile, source: PathLike | None, size: Size) -> list[Image]:
    """Return the frames to time, as uint8 BGR of shape (size.height, size.width, 3).

    Args:
        file: the model file, which gives the input range.
        source: an input for `edgeseg.run`, of which the first MAX_SOURCE_FRAMES frames are read;
            or None for the model file's probe image.
        size: the size that the frames are resized to.
    """
    if not source:
        return [preprocess_frame(decode_probe_image(file.metadata), size)]
    options = SourceOptions(input_range=file.metadata.input_range)
    with closing(open_source(source, options)) as frame_source:
        frames = itertools.islice(frame_source, MAX_SOURCE_FRAMES)
        return [preprocess_frame(frame.image, size) for frame in frames]


def measure_backend(
    model: str,
    backend: str,
    size: Sequence[int],
    source: str | None,
    seconds: float,
    launch_time: float,
) -> dict[str, Any]:
    """Return the fields of `Timing`, except `first_start_seconds`, as JSON values.

    Args:
        model: the path of the model file or engine.
        backend: the back end's name.
        size: the width and height of the frames.
        source: as for `load_frames`.
        seconds: the measurement time. With 0, the result has only `start_seconds`.
        launch_time: the value of `time.time()` when the parent started this process.
    """
    file, frame_size = ModelFile.open(model), Size(*size)
    with Segmenter(file, backend) as segmenter:
        segmenter(load_frames(file, None, frame_size)[0])
        start_seconds = time.time() - launch_time
        if not seconds:
            return {"start_seconds": start_seconds}
        frames = itertools.cycle(load_frames(file, source, frame_size))
        # Latency takes two thirds of the time. Throughput takes half as many rounds: the rest.
        round_count, stage_ms = _measure_latency(segmenter, frames, 2 * seconds / 3)
        fps = _measure_throughput(segmenter, frames, round_count // 2)
    return {
        "device": segmenter.device,
        "precision": segmenter.precision,
        "rounds": round_count,
        "stage_ms": stage_ms,
        "fps": fps,
        "start_seconds": start_seconds,
        "peak_mb": machine.get_peak_memory_mb(),
    }


def _measure_latency(
    segmenter: Segmenter, frames: Iterator[Image], seconds: float
) -> tuple[int, dict[str, dict[str, float]]]:
    """Run one batch at a time. Return the number of rounds, and each stage's percentiles in ms."""
    milliseconds_by_stage = defaultdict[str, list[float]](list)
    round_count, deadline = 0, time.perf_counter() + seconds
    while round_count < MIN_ROUNDS or time.perf_counter() < deadline:
        batch, stopwatch = list(itertools.islice(frames, segmenter.metadata.batch)), Stopwatch()
        with stopwatch("total"):
            list(segmenter.map(batch, stopwatch))
        for stage, stage_seconds in stopwatch.seconds.items():
            milliseconds_by_stage[stage].append(1000 * stage_seconds)
        round_count += 1
    return round_count, {
        stage: compute_percentiles(values) for stage, values in milliseconds_by_stage.items()
    }


def _measure_throughput(segmenter: Segmenter, frames: Iterator[Image], batch_count: int) -> float:
    """Return the frames per second of one `map` call, in which a GPU overlaps the batches."""
    inputs = list(itertools.islice(frames, batch_count * segmenter.metadata.batch))
    start = time.perf_counter()
    return sum(1 for _ in segmenter.map(inputs)) / (time.perf_counter() - start)
