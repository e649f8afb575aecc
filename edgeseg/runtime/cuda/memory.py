"""GPU memory that is reused between frames."""

import math
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgeseg.runtime.cuda import open_device
from edgeseg.runtime.cuda.arrays import DeviceArray
from edgeseg.runtime.cuda.device import ByteArray, Device


class HostDeviceBuffer:
    """A pinned host buffer, `array`, and a device buffer of the same size at `pointer`.

    Both grow to the size of the largest array that they have held.

    Args:
        gpu: The device that allocates both buffers.
        stream: The stream that copies between them.
    """

    def __init__(self, gpu: Device, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._pinned: ByteArray = np.empty(0, np.uint8)
        self._used = self._pinned
        self.array: NDArray[Any] = self._pinned
        self.pointer = 0

    def resize_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> "HostDeviceBuffer":
        """Give `array` this `shape` and `dtype`, and return self.

        No enqueued work may still use the buffers.
        """
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        if byte_count > len(self._pinned):
            # Allocate before freeing, so that an out-of-memory error leaves the old buffers valid.
            pinned, pointer = self._gpu.allocate_pinned(byte_count), self._gpu.allocate(byte_count)
            if self.pointer:
                self._gpu.free(self._pinned.ctypes.data)
                self._gpu.free(self.pointer)
            self._pinned, self.pointer = pinned, pointer
        self._used = self._pinned[:byte_count]
        self.array = self._used.view(dtype).reshape(shape)
        return self

    def upload(self) -> None:
        """Enqueue a copy of `array` to the device."""
        self._gpu.upload(self.pointer, self._used, self._stream)

    def download(self) -> None:
        """Enqueue a copy from the device to `array`."""
        self._gpu.download(self._used, self.pointer, self._stream)


class ArrayPool:
    """Allocates the GPU arrays that callers receive, and reuses those that are garbage collected.

    The pool opens its own Device, so that the arrays stay valid after `close`.
    """

    MAX_IDLE_BLOCKS = 16

    def __init__(self) -> None:
        self._gpu = open_device()
        self._lock = threading.RLock()  # Garbage collection can return an array at any moment.
        self._idle_blocks: list[tuple[int, int]] = []
        self._returned_blocks: list[
            tuple[int, int]
        ] = []  # The caller's enqueued work may still read these blocks.
        self._reference_count = 1  # one for the pool's owner, and one for each live array
        self._is_closed = False

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Return an uninitialized GPU array of this `shape` and `dtype`."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock, self._gpu.activate_context():
            block = next((block for block in self._idle_blocks if block[0] == byte_count), None)
            if block:
                self._idle_blocks.remove(block)
            else:
                self._free_idle_blocks(self.MAX_IDLE_BLOCKS)
                block = byte_count, self._gpu.allocate(byte_count)
            self._reference_count += 1
        array = DeviceArray(block[1], shape, dtype)
        weakref.finalize(array, self._release, block)
        return array

    def recycle(self) -> None:
        """Make the blocks of garbage-collected arrays available for reuse.

        Call this before waiting for the caller's stream, and write to new arrays only after that
        wait.
        """
        with self._lock:
            while self._returned_blocks:
                self._idle_blocks.append(self._returned_blocks.pop())

    def close(self) -> None:
        """Free the unused blocks. The device closes when the last array is garbage collected."""
        self._is_closed = True
        self._release(None)

    def _release(self, block: tuple[int, int] | None) -> None:
        with self._lock:
            if block:
                self._returned_blocks.append(block)
            self._reference_count -= 1
            if not self._reference_count:
                self._gpu.close()
            elif self._is_closed:
                self.recycle()
                with self._gpu.activate_context():
                    self._free_idle_blocks(0)

    def _free_idle_blocks(self, keep_count: int) -> None:
        while len(self._idle_blocks) > keep_count:
            self._gpu.free(self._idle_blocks.pop(0)[1])
