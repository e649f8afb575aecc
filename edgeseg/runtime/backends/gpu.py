"""The back end for libraries that run the network on a GPU, between edgeseg's CUDA kernels."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError, NotFiniteError
from edgeseg.imaging.pixel_formats import BGR, PixelFormat
from edgeseg.imaging.preprocess import Image, get_mask_dtype, get_size
from edgeseg.imaging.size import Size
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.interface import CLOSED_ERROR, PendingResults
from edgeseg.runtime.cuda import open_device
from edgeseg.runtime.cuda.arrays import (
    DeviceArray,
    DeviceArrayView,
    create_device_view,
    is_on_gpu,
)
from edgeseg.runtime.cuda.batch_slot import Batch, BatchSlot, FrameBuffers, FrameOutput
from edgeseg.runtime.cuda.device import Device
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline, Enqueue
from edgeseg.runtime.cuda.memory import ArrayPool, HostDeviceBuffer
from edgeseg.runtime.postprocess import compute_confidence, compute_mask
from edgeseg.runtime.result import Result
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.verification import VerificationError, decode_probe_image

# Two slots hold batches in flight, one holds the result that a caller's loop still refers to, and
# one is spare.
SLOT_COUNT = 4
MIN_KERNEL_AGREEMENT = 0.99


class GpuSession(NamedTuple):
    """A model that a GPU library has loaded and verified against its probe.

    Attributes:
        enqueue: Enqueues one run of the network on the stream of its `DevicePipeline`.
        precision: The precision that the library computes in.
    """

    enqueue: Enqueue
    precision: str


# A loader passes the release of everything that it creates to `Device.register_cleanup`.
GpuLoader = Callable[[DevicePipeline, ProgressCallback], GpuSession]


class GpuBackend:
    """Implements `Backend` for a GPU library.

    Args:
        load_session: Loads the model with the library, and verifies it.
        model: The model file.
        progress: Called with the task, the completed amount and the total while an engine is built.
    """

    is_asynchronous = True

    def __init__(
        self, load_session: GpuLoader, model: ModelFile, progress: ProgressCallback
    ) -> None:
        self._gpu = gpu = open_device()
        self.device, self._lock = gpu.name, threading.RLock()
        self._batch_counter = itertools.count()
        self._pool: ArrayPool | None = None
        self._metadata = model.metadata
        self._has_logits = model.metadata.output == "logits"
        self._mask_dtype = get_mask_dtype(len(model.metadata.classes))
        streams: list[int] = []
        self._finalizer = weakref.finalize(self, _release_device, gpu, streams, self._lock)
        try:
            with gpu.activate_context():
                self._pipeline = DevicePipeline(model, gpu)
                streams.append(self._pipeline.stream)
                self._enqueue_network, self.precision = load_session(self._pipeline, progress)
                self._slots = [BatchSlot(self._pipeline) for _ in range(SLOT_COUNT)]
                streams += (slot.stream for slot in self._slots)
            self._scratch = HostDeviceBuffer(gpu, self._pipeline.stream)
            self._verify_kernels(decode_probe_image(model.metadata))
        except BaseException:
            self._finalizer()
            raise

    def _verify_kernels(self, image: Image) -> None:
        # Halving a doubled image is exact, so the GPU and CPU paths give the network the same
        # input.
        frame = image.repeat(2, 0).repeat(2, 1)
        (actual,) = self.start_batch([frame], BGR, Stopwatch())()
        expected = compute_mask(self.infer([image])[0], BGR.get_frame_size(frame.shape))
        if (agreement := np.mean(actual.mask == expected)) < MIN_KERNEL_AGREEMENT:
            raise VerificationError(
                f"Pre- and post-processing on {self.device} match the CPU's on only "
                f"{agreement:.1%} of pixels.",
                f"Update the driver and NVRTC, or choose a CPU {format_parameter('backend')}.",
            )

    @contextmanager
    def _lock_device(self) -> Iterator[None]:
        with self._lock:
            if not self._finalizer.alive:
                raise EdgesegError(*CLOSED_ERROR)
            with self._gpu.activate_context():
                yield

    def infer(self, images: Sequence[Image]) -> NDArray[Any]:
        with self._lock_device():
            return self._pipeline.infer(self._enqueue_network, images)

    def download_frame(self, frame: Any, pixel_format: PixelFormat) -> Image:
        with self._lock_device():
            source = self._create_view(frame, self._pipeline.stream)
            size = pixel_format.get_frame_size(source.shape)
            staged = self._scratch.resize_buffer((size.height, size.width, 3), np.uint8)
            self._pipeline.launch_resize_frame(source, size, pixel_format, staged.pointer, size)
            staged.download()
            self._gpu.synchronize(self._pipeline.stream)
            return staged.array.copy()

    def upload_array(self, array: NDArray[Any]) -> DeviceArray:
        with self._lock_device():
            target = self._allocate_output(get_size(array), array.dtype)
            self._gpu.upload(
                target.pointer, array.reshape(-1).view(np.uint8), self._pipeline.stream
            )
            self._gpu.synchronize(self._pipeline.stream)
            return target

    def start_batch(
        self, frames: Sequence[Any], pixel_format: PixelFormat, stopwatch: Stopwatch
    ) -> PendingResults:
        with self._lock_device(), stopwatch("queue"):
            batch_index = next(self._batch_counter)
            slot = self._slots[batch_index % SLOT_COUNT]
            slot.evict_logits()
            try:
                slot.batch = batch = self._enqueue_batch(
                    slot, frames, pixel_format, 1 + batch_index % (2**31 - 1)
                )
            except BaseException:
                # Enqueued kernels must finish before the batch's frames and masks are released.
                self._gpu.synchronize(self._pipeline.stream)
                raise
        return partial(self._collect_results, slot, batch, pixel_format, stopwatch)

    def _enqueue_batch(
        self, slot: BatchSlot, frames: Sequence[Any], pixel_format: PixelFormat, batch_id: int
    ) -> Batch:
        gpu, pipeline, batch = self._gpu, self._pipeline, Batch([], batch_id)
        frame_buffers = slot.frame_buffers[: len(frames)]
        for index, (frame, buffers) in enumerate(zip(frames, frame_buffers, strict=True)):
            source, output = self._stage_input(frame, pixel_format, buffers, slot.stream)
            batch.outputs.append(output)
            batch.frame_owners.append(source.owner)
            gpu.wait_stream(pipeline.stream, slot.stream)
            pipeline.launch_preprocess(index, source, output.size, pixel_format)
        reads_caller_memory = any(output.device_mask for output in batch.outputs)
        if reads_caller_memory:
            gpu.wait_stream(slot.stream, pipeline.stream)
        self._enqueue_network()
        for index, (output, buffers) in enumerate(zip(batch.outputs, frame_buffers, strict=True)):
            mask = (output.device_mask or buffers.mask).pointer
            if self._has_logits:
                pipeline.launch_argmax(
                    index,
                    buffers.logits,
                    buffers.argmax_indices,
                    slot.nonfinite_flag.pointer,
                    batch_id,
                )
                pipeline.launch_upsample_argmax(
                    buffers.logits, output.size, buffers.argmax_indices, mask
                )
            else:
                pipeline.launch_resize_nearest(index, mask, output.size)
        if reads_caller_memory:
            gpu.synchronize(slot.stream)  # Waits for the resize kernels only.
        gpu.wait_stream(slot.stream, pipeline.stream)
        for output, buffers in zip(batch.outputs, frame_buffers, strict=True):
            if not output.device_mask:
                buffers.mask.download()
        slot.nonfinite_flag.download()
        return batch

    def _stage_input(
        self, frame: Any, pixel_format: PixelFormat, buffers: FrameBuffers, stream: int
    ) -> tuple[DeviceArrayView, FrameOutput]:
        """Order `stream` after the frame's arrival on the GPU, and reserve memory for its mask."""
        if is_on_gpu(frame):
            source = self._create_view(frame, stream)
            size = pixel_format.get_frame_size(source.shape)
            return source, FrameOutput(size, buffers, self._allocate_output(size, self._mask_dtype))
        size = pixel_format.get_frame_size(frame.shape)
        staged = buffers.frame.resize_buffer(frame.shape, np.uint8)
        np.copyto(staged.array, frame)
        staged.upload()
        buffers.mask.resize_buffer((size.height, size.width), self._mask_dtype)
        source = DeviceArrayView(staged.pointer, frame.shape, staged.array.strides, None)
        return source, FrameOutput(size, buffers, None)

    def _create_view(self, frame: Any, stream: int) -> DeviceArrayView:
        if self._pool:
            self._pool.recycle()
        return create_device_view(frame, self._gpu, stream)

    def _allocate_output(self, size: Size, dtype: Any) -> DeviceArray:
        if self._pool is None:
            self._pool = ArrayPool()
            self._gpu.register_cleanup(self._pool.close)
        return self._pool.allocate_array((size.height, size.width), dtype)

    def _collect_results(
        self, slot: BatchSlot, batch: Batch, pixel_format: PixelFormat, stopwatch: Stopwatch
    ) -> list[Result]:
        if batch.is_finite is None:
            with self._lock_device(), stopwatch("wait"):
                if slot.batch is batch:
                    slot.wait_for_batch()
        if not batch.is_finite:
            raise NotFiniteError
        return [
            Result(
                output.mask,
                partial(self._compute_confidence, output) if self._has_logits else None,
                self._metadata,
                pixel_format,
            )
            for output in batch.outputs
        ]

    def _compute_confidence(self, output: FrameOutput) -> Any:
        gpu, pipeline, size = self._gpu, self._pipeline, output.size
        with self._lock:
            if not output.device_mask and not isinstance(output.logits, FrameBuffers):
                return compute_confidence(output.logits, size)
            if not self._finalizer.alive:
                raise EdgesegError(
                    "A GPU result has no confidence once its Segmenter is closed.",
                    "Read the confidence before closing the Segmenter.",
                )
            with gpu.activate_context():
                if isinstance(output.logits, FrameBuffers):
                    logits = output.logits.logits
                else:  # The network's output buffer is unused between batches.
                    logits = pipeline.output.pointer
                    gpu.upload(logits, output.logits.reshape(-1).view(np.uint8), pipeline.stream)
                if output.device_mask:
                    target = self._allocate_output(size, np.float32)
                    pipeline.launch_upsample_argmax(logits, size, confidence=target.pointer)
                    gpu.synchronize(pipeline.stream)
                    return target
                staged = self._scratch.resize_buffer((size.height, size.width), np.float32)
                pipeline.launch_upsample_argmax(logits, size, confidence=staged.pointer)
                staged.download()
                gpu.synchronize(pipeline.stream)
                return staged.array.copy()

    def close(self) -> None:
        with self._lock:
            if not self._finalizer.alive:
                return
            try:
                with self._gpu.activate_context():
                    for slot in self._slots:
                        slot.evict_logits()
            finally:
                self._finalizer()


def _release_device(gpu: Device, streams: list[int], lock: AbstractContextManager[Any]) -> None:
    """Wait for `streams` and close `gpu`.

    This also runs at interpreter exit, when another thread may hold `lock` to segment a frame.
    """
    # After a kernel fails, every CUDA call fails. The caller has already received that error.
    with lock, suppress(EdgesegError), gpu.activate_context():
        for stream in streams:
            gpu.synchronize(stream)
    with lock, suppress(EdgesegError):
        gpu.close()
