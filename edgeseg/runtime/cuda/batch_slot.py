"""The buffers and the stream for one batch of frames in flight."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg.imaging.size import Size
from edgeseg.runtime.cuda.arrays import DeviceArray
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline
from edgeseg.runtime.cuda.memory import HostDeviceBuffer


class FrameBuffers:
    """The buffers for one frame of a batch of `pipeline`. Its copies run on `stream`."""

    def __init__(self, pipeline: DevicePipeline, stream: int) -> None:
        gpu = pipeline.gpu
        self.frame, self.mask = HostDeviceBuffer(gpu, stream), HostDeviceBuffer(gpu, stream)
        self.logits = gpu.allocate(4 * math.prod(pipeline.frame_output_shape))
        self.argmax_indices = gpu.allocate(4 * math.prod(pipeline.output_size))


@dataclass(eq=False)
class FrameOutput:
    """The output for one frame. Its logits stay on the GPU until their buffers are reused."""

    size: Size
    logits: FrameBuffers | NDArray[np.float32]
    device_mask: DeviceArray | None  # set if the frame was on the GPU
    mask: Any = None


@dataclass(eq=False)
class Batch:
    """The outputs of an enqueued batch. The argmax kernel reports NaN by writing `batch_id`."""

    outputs: list[FrameOutput]
    batch_id: int
    is_finite: bool | None = None  # None until the batch is complete
    # These keep the frames allocated until the kernels have read them.
    frame_owners: list[object] = field(default_factory=list)


class BatchSlot:
    """The buffers for one batch of `pipeline`.

    Each slot copies on its own stream, so that its copies overlap the computation of other slots.
    """

    def __init__(self, pipeline: DevicePipeline) -> None:
        self._pipeline, self.stream = pipeline, pipeline.gpu.create_stream()
        self.frame_buffers = [
            FrameBuffers(pipeline, self.stream) for _ in range(pipeline.model.metadata.batch)
        ]
        self.nonfinite_flag = HostDeviceBuffer(pipeline.gpu, self.stream).resize_buffer(
            (1,), np.int32
        )
        self.nonfinite_flag.array.fill(0)
        self.nonfinite_flag.upload()
        self.batch: Batch | None = None
        self._live_outputs: weakref.WeakSet[FrameOutput] = weakref.WeakSet()

    def wait_for_batch(self) -> None:
        """Wait for the batch in flight, and copy its masks out of the slot's buffers."""
        self._pipeline.gpu.synchronize(self.stream)
        if batch := self.batch:
            for output, buffers in zip(batch.outputs, self.frame_buffers, strict=False):
                output.mask = output.device_mask or buffers.mask.array.copy()
            batch.is_finite = self.nonfinite_flag.array[0] != batch.batch_id
            batch.frame_owners.clear()
            self._live_outputs.update(batch.outputs)
            self.batch = None

    def evict_logits(self) -> None:
        """Finish the batch, and move to the host the logits of results that are still alive."""
        self.wait_for_batch()
        pipeline = self._pipeline
        for output in list(self._live_outputs):
            if (
                isinstance(buffers := output.logits, FrameBuffers)
                and pipeline.model.metadata.output == "logits"
            ):
                logits = np.empty(pipeline.frame_output_shape, np.float32)
                pipeline.gpu.download(
                    logits.reshape(-1).view(np.uint8), buffers.logits, self.stream
                )
                pipeline.gpu.synchronize(self.stream)
                output.logits = logits
        self._live_outputs.clear()
