"""Segmenting frames with pre- and post-processing on the CPU, around any back end's network."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import Image, get_size, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import Metadata
from edgeseg.runtime.backends.interface import Backend
from edgeseg.runtime.cuda.arrays import is_on_gpu
from edgeseg.runtime.postprocess import compute_confidence, compute_mask
from edgeseg.runtime.result import Result
from edgeseg.runtime.stopwatch import Stopwatch

# Returns the network's output for a uint8 BGR image, joined from overlapping windows.
WindowRunner = Callable[[Image], NDArray[Any]]


def segment_on_host(
    backend: Backend,
    metadata: Metadata,
    frames: Sequence[Any],
    pixel_format: PixelFormat,
    stopwatch: Stopwatch,
    window_runners: Sequence[WindowRunner | None] | None = None,
) -> list[Result]:
    """Preprocess `frames`, run the network, and return a result for each frame.

    Args:
        backend: Runs the network, and copies frames from the GPU and their results to it.
        metadata: The model file's metadata.
        frames: Up to one batch of uint8 frames, on the host or on the GPU.
        pixel_format: The pixel format of the frames.
        stopwatch: Accumulates the time of each stage.
        window_runners: For each frame, the function that runs it in windows, or None to stretch
            it to the model's size. By default every frame is stretched.
    """
    with stopwatch("preprocess"):
        images = [_read_bgr(backend, frame, pixel_format) for frame in frames]
        items = list(zip(images, window_runners or [None] * len(images), strict=True))
        inputs = [preprocess_frame(image, metadata.size) for image, runner in items if not runner]
    with stopwatch("network"):
        stretched = iter(backend.infer(inputs) if inputs else ())
        outputs = [runner(image) if runner else next(stretched) for image, runner in items]
    with stopwatch("postprocess"):
        results = []
        for frame, image, output in zip(frames, images, outputs, strict=True):
            transfer = backend.upload_array if is_on_gpu(frame) else np.asarray
            results.append(_build_result(output, get_size(image), transfer, metadata, pixel_format))
    return results


def _read_bgr(backend: Backend, frame: Any, pixel_format: PixelFormat) -> Image:
    if is_on_gpu(frame):
        return backend.download_frame(frame, pixel_format)
    return pixel_format.to_bgr(frame)


def _build_result(
    output: NDArray[Any],
    size: Size,
    transfer: Callable[..., Any],
    metadata: Metadata,
    pixel_format: PixelFormat,
) -> Result:
    def load_confidence() -> Any:
        return transfer(compute_confidence(output, size))

    mask = transfer(compute_mask(output, size))
    return Result(mask, load_confidence if output.ndim == 3 else None, metadata, pixel_format)
