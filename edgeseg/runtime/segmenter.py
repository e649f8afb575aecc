"""`Segmenter`, the public interface for running a model file or a TensorRT engine on frames."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from edgeseg import starter
from edgeseg.arguments import require_nonempty
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import InputRangeLike, parse_input_range
from edgeseg.imaging.pixel_formats import PixelFormat, get_pixel_format
from edgeseg.imaging.preprocess import Image, Mask
from edgeseg.imaging.tiler import Tiler
from edgeseg.imaging.windows import FrameFit, Windows
from edgeseg.model_file.metadata import Metadata
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.host_pipeline import segment_on_host
from edgeseg.runtime.backends.interface import PendingResults
from edgeseg.runtime.backends.registry import open_backend
from edgeseg.runtime.cuda.arrays import get_shape, is_on_gpu
from edgeseg.runtime.latency import format_latency_comparison
from edgeseg.runtime.postprocess import warm_up_kernel
from edgeseg.runtime.result import Result
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.streaming.results import StreamResult, stream_results
from edgeseg.runtime.streaming.sources import SourceName, open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from edgeseg.runtime.verification import format_fp16_parameter

MAX_PIXEL_ASPECT = 16
MIN_SLOWDOWN_RATIO = 1.05  # A smaller ratio of two latencies may be measurement noise.

log = logging.getLogger(__name__)


class Segmenter:
    """Segments frames with a model file or a TensorRT engine. Any thread may call it.

    Args:
        model: The path of a model file or an engine, or an opened model file. The default is the
            starter model.
        backend: "auto" selects the first usable back end. Any other name selects only that back
            end, and raises an error if it is unavailable.
        windows: False stretches each frame to the model's input size. True or a `Windows` slides
            windows of that size over the frame. None follows the model's training, and uses windows
            for a frame whose aspect ratio is far from that of the training frames.
        colour: The pixel format of the frames, such as "bgr", "rgb" or "nv12".
        input_range: The (low, high) values of 16-bit and float frames, or "auto". The default is
            the range that the model was trained with.
        progress: Called with the task, the completed amount and the total while an engine is built.

    Attributes:
        classes: The class names, in index order.
        metadata: The model file's metadata.
        backend: The name of the back end in use.
        device: "CPU", or the name of the GPU.
        precision: The precision that the back end computes in, such as "int8+bf16".
    """

    def __init__(
        self,
        model: PathLike | ModelFile = starter.ARCHITECTURE,
        backend: str = "auto",
        *,
        windows: Windows | bool | None = None,
        colour: str = "bgr",
        input_range: InputRangeLike | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        require_nonempty(model=model)
        model_file = model if isinstance(model, ModelFile) else ModelFile.open(model)
        self.input_range = parse_input_range(input_range) or model_file.metadata.input_range
        model_file = replace(
            model_file, metadata=replace(model_file.metadata, input_range=self.input_range)
        )
        self.path, self.metadata = model_file.engine or model_file.path, model_file.metadata
        self.classes, self.colour = model_file.metadata.classes, get_pixel_format(colour).name
        self._frame_fit = FrameFit.resolve(windows, model_file.metadata)
        self.windows = self._frame_fit.windows
        _ = self._frame_fit.strides  # Validates the window stride before an engine is built.
        # Loading the Numba kernel and opening the back end each take about half a second.
        with ThreadPoolExecutor(1) as executor:
            if model_file.metadata.output == "logits":
                executor.submit(warm_up_kernel, len(self.classes))
            self.backend, self._backend = open_backend(model_file, backend, progress)
        self.device, self.precision = self._backend.device, self._backend.precision
        _warn_if_int8_is_slower(model_file.metadata, self.backend)
        infer = self._backend.infer  # A reference to `self` would delay garbage collection.
        self._tiler = Tiler(lambda image: infer([image])[0], self._frame_fit)

    def __call__(
        self,
        frame: Any,
        stopwatch: Stopwatch | None = None,
        *,
        colour: str | None = None,
        pixel_aspect: SupportsFloat = 1,
    ) -> Result:
        """Segment one frame of any size.

        Args:
            frame: A uint8, uint16 or float NumPy array, by default BGR (height, width, 3). A GPU
                back end also accepts a uint8 array on the GPU.
            stopwatch: Accumulates the time of each stage.
            colour: The pixel format of this frame, if it differs from the Segmenter's.
            pixel_aspect: A pixel's width divided by its height, for anamorphic video.
        """
        pixel_format = get_pixel_format(colour or self.colour)
        return self._start_batch([frame], pixel_format, stopwatch or Stopwatch(), pixel_aspect)()[0]

    def predict_mask(self, frame: Image) -> Mask:
        """Return the class indices, (height, width), of a uint8 BGR frame in host memory."""
        return self(frame, colour="bgr").mask

    def _start_batch(
        self,
        frames: Sequence[Any],
        pixel_format: PixelFormat,
        stopwatch: Stopwatch,
        pixel_aspect: SupportsFloat,
    ) -> PendingResults:
        if not 1 / MAX_PIXEL_ASPECT <= (aspect := float(pixel_aspect)) <= MAX_PIXEL_ASPECT:
            raise EdgesegError(
                f"pixel_aspect must be from 1/{MAX_PIXEL_ASPECT} to {MAX_PIXEL_ASPECT}; got "
                f"{pixel_aspect}.",
                "Give a pixel's width divided by its height.",
            )
        frames = [
            frame if is_on_gpu(frame) else pixel_format.to_uint8(frame, self.input_range)
            for frame in frames
        ]
        extents = [
            self._frame_fit.get_extent(pixel_format.get_frame_size(get_shape(frame)), aspect)
            for frame in frames
        ]
        if not any(extents):
            return self._backend.start_batch(frames, pixel_format, stopwatch)
        runners = [partial(self._tiler, extent=extent) if extent else None for extent in extents]
        results = segment_on_host(
            self._backend, self.metadata, frames, pixel_format, stopwatch, runners
        )
        return lambda: results

    def batch(self, frames: Sequence[Any]) -> list[Result]:
        """Segment several frames, such as one from each camera, and return the results in order.

        Args:
            frames: Frames of any sizes, each as for a single call. They run in batches of the size
                that the model was exported with.
        """
        return list(self.map(frames))

    def map(
        self,
        frames: Iterable[Any],
        stopwatch: Stopwatch | None = None,
        *,
        colour: str | None = None,
        pixel_aspect: SupportsFloat = 1,
    ) -> Iterator[Result]:
        """Yield a result for each frame, in order.

        A GPU back end uploads the next batch while it computes the current one. If `frames` raises
        an error or a frame is invalid, the results of the earlier batches are yielded first.

        Args:
            frames: Frames of any sizes, each as for a single call. An iterator may reuse one
                buffer.
            stopwatch: Accumulates the time of each stage.
            colour: The pixel format of these frames, if it differs from the Segmenter's.
            pixel_aspect: A pixel's width divided by its height, for anamorphic video.
        """
        stopwatch, pixel_format = stopwatch or Stopwatch(), get_pixel_format(colour or self.colour)
        prefetches = self._backend.is_asynchronous and not self.windows
        batches = _split_into_batches(frames, self.metadata.batch)
        previous: PendingResults = list
        while True:
            try:
                batch = next(batches, None)
                pending = (
                    self._start_batch(batch, pixel_format, stopwatch, pixel_aspect)
                    if batch
                    else None
                )
            except Exception:
                yield from previous()
                raise
            yield from previous()
            if pending is None:
                return
            if prefetches:
                previous = pending
            else:
                yield from pending()

    def stream(
        self,
        source: SourceName,
        topic: str | None = None,
        *,
        ca_file: PathLike | None = None,
        insecure: bool = False,
    ) -> Generator[StreamResult, None, None]:
        """Yield the results for a source. Closing the generator releases the source.

        A recording yields every frame. A live source yields its newest frame each time, and does
        not end.

        Args:
            source: A video, images, a bag, a camera, a URL or a GStreamer pipeline.
            topic: The image topic, if `source` is a bag.
            ca_file: A PEM file against which the certificate of an https:// or rtsps:// server is
                verified.
            insecure: Whether to skip the verification of that certificate.
        """
        options = SourceOptions(topic, self.input_range, ca_file, insecure)
        with closing(open_source(source, options)) as opened_source:
            yield from stream_results(opened_source, self, Stopwatch())

    def close(self) -> None:
        """Release the model and its GPU memory. Masks that were returned stay valid."""
        self._backend.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        is_starter = self.path == starter.MODEL_FILE
        name = f"{self.path.name} (the starter)" if is_starter else self.path
        geometry = f"{'in windows of' if self.windows else 'at'} {self.metadata.size}"
        return f"{name} {geometry}, on {self.backend} ({self.device}) in {self.precision}"


def _warn_if_int8_is_slower(metadata: Metadata, backend: str) -> None:
    if metadata.precision != "int8" or metadata.latency_ms is None:
        return
    if (latency := metadata.latency_ms.get(backend)) is None:
        if backend.startswith("onnxruntime"):
            log.warning(
                "INT8 is usually slower than FP16 on %s. Try an export with %s.",
                backend,
                format_fp16_parameter(),
            )
    elif latency["int8"] > MIN_SLOWDOWN_RATIO * latency["fp16"]:
        log.warning("Timed at export: %s", format_latency_comparison(backend, latency))


def _split_into_batches(frames: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    """Yield lists of up to `batch_size` frames. A partial batch precedes an error in `frames`."""
    batch: list[Any] = []
    try:
        for frame in frames:
            # An iterator may overwrite its buffer before the batch is full. A host frame is
            # therefore copied, and a GPU frame ends the batch.
            may_reuse_buffer = not isinstance(frames, Sequence)
            is_last = len(batch) + 1 == batch_size or (
                may_reuse_buffer and not isinstance(frame, np.ndarray)
            )
            batch.append(frame.copy() if may_reuse_buffer and not is_last else frame)
            if is_last:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
