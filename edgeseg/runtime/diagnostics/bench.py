"""`edgeseg bench`: the speed of a model on each back end of this machine."""

import time
from dataclasses import dataclass
from pathlib import Path

from edgeseg.arguments import require_nonempty
from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.preprocess import check_size
from edgeseg.imaging.size import Size
from edgeseg.model_file.onnx_file import ModelFile, find_default_model
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.registry import BACKENDS, require_backend_name
from edgeseg.runtime.diagnostics.isolation import SubprocessError, call_in_subprocess
from edgeseg.runtime.diagnostics.measurement import load_frames, measure_backend

DEFAULT_FRAME_SIZE = Size(1280, 720)
DEFAULT_SECONDS = 3.0
MAX_SECONDS = 3600.0


@dataclass(frozen=True)
class Timing:
    """The speed and memory use of one back end.

    Attributes:
        device: the name of the CPU or GPU.
        precision: the precision in which the back end runs the model.
        rounds: the number of batches that were timed for `stage_ms`.
        stage_ms: the "p50" and "p99" latency of one batch in milliseconds, for each stage and for
            "total".
        fps: the throughput of `Segmenter.map`, in frames per second.
        start_seconds: the time from the start of Python to the first mask, with a warm cache.
        first_start_seconds: the same time for the first start, which may have filled the cache.
        peak_mb: the peak host memory of the process in megabytes, or None if it is unknown.
    """

    device: str
    precision: str
    rounds: int
    stage_ms: dict[str, dict[str, float]]
    fps: float
    start_seconds: float
    first_start_seconds: float
    peak_mb: float | None


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`.

    Attributes:
        model: the model file or engine that was timed.
        frame: the size of the frames.
        backends: the measurements of each usable back end, by name.
        unusable: the error message of each other back end, by name.
    """

    model: Path
    frame: Size
    backends: dict[str, Timing]
    unusable: dict[str, str]


def bench(
    model: PathLike | None = None,
    backend: str | None = None,
    *,
    frame: Size | str = DEFAULT_FRAME_SIZE,
    source: PathLike | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: ProgressCallback = ignore_progress,
) -> Benchmark:
    """Measure a model's latency, throughput, start-up time and memory, from frame to mask.

    Each back end runs in a new process, so that its start-up time and memory are its own.

    Args:
        model: a model file or an engine. The default is the newest model file in ./exports, or else
            the starter.
        backend: the name of one back end. By default each usable one is timed.
        frame: the size of the frames, as a `Size` or as "WIDTHxHEIGHT".
        source: an input as for `run`, whose first 8 frames are resized to `frame` and timed. The
            default is a synthetic image from the model file.
        seconds: the measurement time for each back end, up to 3600.
        progress: called with the task, the completed amount and the total.

    Returns:
        The measurements of each usable back end, and the reason why each other one is not.

    Raises:
        EdgesegError: an argument is invalid, or no back end is usable.
    """
    require_nonempty(model=model, backend=backend, source=source)
    size = check_size(Size.parse(frame) if isinstance(frame, str) else Size(*frame))
    if min(size) <= 0:
        raise EdgesegError(
            f"The width and height of {format_parameter('frame')} must be positive; got {size}."
        )
    if not 0 < seconds <= MAX_SECONDS:
        raise EdgesegError(
            f"{format_parameter('seconds')} must be above 0 and at most {MAX_SECONDS:g}; "
            f"got {seconds:g}."
        )
    file = ModelFile.open(model or find_default_model())
    load_frames(file, source, size)  # Report an invalid source once, not for each back end.
    path = file.engine or file.path
    names = [require_backend_name(backend)] if backend else list(BACKENDS)
    source_name = None if source is None else str(source)
    timings, unusable = {}, {}
    for index, name in enumerate(names):
        progress("Timing the back ends", index, len(names))
        arguments = str(path), name, size, source_name
        try:
            first_start = call_in_subprocess(measure_backend, *arguments, 0, time.time())
            measured = call_in_subprocess(measure_backend, *arguments, seconds, time.time())
        except SubprocessError as error:
            unusable[name] = f"{name} failed: {error}."
        except EdgesegError as error:
            unusable[name] = str(error)
        else:
            timings[name] = Timing(**measured, first_start_seconds=first_start["start_seconds"])
    if not timings:
        raise BackendUnavailableError(" ".join(unusable.values()))
    return Benchmark(path, size, timings, unusable)
