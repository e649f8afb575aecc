"""The network's GPU buffers, and the pre- and post-processing kernels, all on one stream."""

import math
from collections.abc import Callable, Sequence
from ctypes import Structure
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import Image
from edgeseg.imaging.size import Size
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.cuda import kernels
from edgeseg.runtime.cuda.arrays import DeviceArray, DeviceArrayView
from edgeseg.runtime.cuda.device import THREADS_PER_BLOCK, Device
from edgeseg.runtime.cuda.memory import HostDeviceBuffer

Enqueue = Callable[[], None]


class DevicePipeline:
    """Owns the stream, the kernels, and the network's `input` and `output` buffers.

    The buffers never move, so one CUDA graph serves every frame. The context must be current in
    every method.

    Args:
        model: The model file, which gives the shapes of the buffers.
        gpu: The device.
    """

    def __init__(self, model: ModelFile, gpu: Device) -> None:
        self.model, self.gpu, self.size = model, gpu, model.metadata.size
        self.stream = gpu.create_stream()
        functions = gpu.load_kernels(
            kernels.SOURCE_PATH.read_text(), list(kernels.KERNEL_NAMES.values())
        )
        self._kernels = dict(zip(kernels.KERNEL_NAMES, functions, strict=True))
        self.input = HostDeviceBuffer(gpu, self.stream).resize_buffer(model.input_shape, np.uint8)
        self.output = HostDeviceBuffer(gpu, self.stream).resize_buffer(
            model.output_shape, model.output_dtype
        )
        self.input.array.fill(0)
        self.input.upload()
        gpu.synchronize(self.stream)
        self.frame_output_shape = model.output_shape[1:]
        self.output_size = Size(self.frame_output_shape[-1], self.frame_output_shape[-2])

    def get_io_arrays(self) -> list[DeviceArray]:
        """Return the network's input and output buffers, for a library to bind."""
        buffers = (self.input, self.output)
        return [
            DeviceArray(buffer.pointer, buffer.array.shape, buffer.array.dtype)
            for buffer in buffers
        ]

    def infer(self, enqueue_network: Enqueue, images: Sequence[Image]) -> NDArray[Any]:
        """Run only the network, and return its output for each image in host memory.

        Args:
            enqueue_network: Enqueues one run of the network on `stream`.
            images: Up to one batch of uint8 BGR images, (height, width, 3), at the model's size.
        """
        self.input.array[: len(images)] = images
        self.input.upload()
        enqueue_network()
        self.output.download()
        self.gpu.synchronize(self.stream)
        return self.output.array[: len(images)].copy()

    def launch_preprocess(
        self, batch_index: int, frame: DeviceArrayView, size: Size, pixel_format: PixelFormat
    ) -> None:
        """Resize `frame`, of this `size` and `pixel_format`, into the input at `batch_index`."""
        image = self.input.pointer + batch_index * self.input.array.strides[0]
        self.launch_resize_frame(frame, size, pixel_format, image, self.size)

    def launch_resize_frame(
        self,
        frame: DeviceArrayView,
        size: Size,
        pixel_format: PixelFormat,
        image: int,
        image_size: Size,
    ) -> None:
        """Convert a frame to contiguous uint8 BGR, and resize it.

        Args:
            frame: The uint8 frame on the GPU.
            size: The frame's size in pixels.
            pixel_format: The frame's pixel format.
            image: The device address of the output.
            image_size: The size of the output.
        """
        arguments = kernels.build_resize_arguments(
            frame.pointer, frame.strides, size, pixel_format, image, image_size
        )
        self._launch(arguments, image_size)

    def launch_argmax(
        self,
        batch_index: int,
        logits_copy: int,
        argmax_indices: int,
        nonfinite_flag: int,
        batch_id: int,
    ) -> None:
        """Copy one frame's logits, check that they are finite, and take their argmax.

        Args:
            batch_index: The frame's index in the batch.
            logits_copy: The device address for the float32 logits, (classes, h, w).
            argmax_indices: The device address for the int32 class indices, (h, w).
            nonfinite_flag: The device address of an int32.
            batch_id: The value that is written to `nonfinite_flag` if a logit is NaN or infinite.
        """
        class_count, cell_count = self.frame_output_shape[0], math.prod(self.output_size)
        arguments = kernels.ArgmaxArguments(
            self._get_output_pointer(batch_index),
            logits_copy,
            argmax_indices,
            nonfinite_flag,
            class_count,
            cell_count,
            batch_id,
        )
        self._launch(arguments, self.output_size)

    def launch_upsample_argmax(
        self, logits: int, size: Size, argmax_indices: int = 0, mask: int = 0, confidence: int = 0
    ) -> None:
        """Upsample one frame's logits to a mask, a confidence map or both.

        Args:
            logits: The device address of the float32 logits, (classes, h, w).
            size: The size of the outputs.
            argmax_indices: The device address of `launch_argmax`'s result. It may be 0 if
                `confidence` is given.
            mask: The device address for the uint8 or uint16 mask, or 0.
            confidence: The device address for the float32 confidence map, or 0.
        """
        class_count = self.frame_output_shape[0]
        self._launch(
            kernels.UpsampleArgmaxArguments(
                logits, argmax_indices, mask, confidence, class_count, *self.output_size, *size
            ),
            size,
        )

    def launch_resize_nearest(self, batch_index: int, mask: int, size: Size) -> None:
        """Resize the network's mask at `batch_index` to `size`, at the device address `mask`."""
        self._launch(
            kernels.ResizeNearestArguments(
                self._get_output_pointer(batch_index), mask, *self.output_size, *size
            ),
            size,
        )

    def _get_output_pointer(self, batch_index: int) -> int:
        return self.output.pointer + batch_index * self.output.array.strides[0]

    def _launch(self, arguments: Structure, thread_grid: Size) -> None:
        block_count = math.ceil(math.prod(thread_grid) / THREADS_PER_BLOCK)
        self.gpu.launch(self._kernels[type(arguments)], block_count, arguments, self.stream)
