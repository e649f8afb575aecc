"""The interface to a CUDA device, and the operations that both CUDA libraries share."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import BackendUnavailableError, EdgesegError

ByteArray = NDArray[np.uint8]

THREADS_PER_BLOCK = 256
# From cuda.h.
NON_BLOCKING = 1
DISABLE_TIMING = 2
CAPTURE_THREAD_LOCAL = 1  # Other threads may keep using CUDA during the capture.
POINTER_CONTEXT, POINTER_DEVICE_ORDINAL = 1, 9
LEGACY_STREAM = 1


class NoDriverError(BackendUnavailableError):
    """The machine has no NVIDIA driver. That is normal without a GPU, so it causes no warning."""


def load_driver() -> ctypes.CDLL:
    """Load NVIDIA's driver library, or raise NoDriverError."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NoDriverError("This machine has no NVIDIA GPU driver.") from error


class Device(ABC):
    """The first visible GPU, through its primary context, which PyTorch and TensorRT also use.

    Stream handles and device addresses are integers. Every method except `close` must be called
    inside `activate_context`, and the resources that it creates last until `close`. One thread at a
    time may use a Device.
    """

    name: str
    capability: tuple[int, int]
    memory_bytes: int

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._free_functions: dict[int, Callable[[], object]] = {}
        self._event: int | None = None

    @abstractmethod
    def activate_context(self) -> AbstractContextManager[None]:
        """Make the context current in this thread, and restore the previous one on exit."""

    @abstractmethod
    def create_stream(self) -> int:
        """Return a new stream that does not synchronize with the default stream."""

    @abstractmethod
    def allocate(self, byte_count: int) -> int:
        """Allocate `byte_count` bytes of device memory, and return their address."""

    @abstractmethod
    def allocate_pinned(self, byte_count: int) -> ByteArray:
        """Allocate `byte_count` bytes of page-locked host memory, for asynchronous copies."""

    @abstractmethod
    def upload(self, pointer: int, host: ByteArray, stream: int) -> None:
        """Enqueue on `stream` a copy of the array `host` to the device address `pointer`."""

    @abstractmethod
    def download(self, host: ByteArray, pointer: int, stream: int) -> None:
        """Enqueue on `stream` a copy from the device address `pointer` to the array `host`."""

    @abstractmethod
    def synchronize(self, stream: int) -> None:
        """Block until all the work on `stream` is complete."""

    @abstractmethod
    def load_kernels(self, source: str, names: list[str]) -> list[Any]:
        """Compile the CUDA C++ `source`, and return a handle for each kernel in `names`."""

    @abstractmethod
    def launch(
        self, kernel: Any, block_count: int, arguments: ctypes.Structure, stream: int
    ) -> None:
        """Enqueue a kernel.

        Args:
            kernel: A handle from `load_kernels`.
            block_count: The number of blocks, each of `THREADS_PER_BLOCK` threads.
            arguments: The kernel's only parameter, which is passed by value.
            stream: The stream to run on.
        """

    @abstractmethod
    def _call(self, function: str, *arguments: Any) -> Any:
        """Call a driver function with its input arguments, and return its output argument."""

    def free(self, address: int) -> None:
        """Free memory from `allocate` or `allocate_pinned`. No enqueued work may still use it."""
        self._free_functions.pop(address)()

    def wait_stream(self, stream: int, source_stream: int) -> None:
        """Make later work on `stream` wait for the work that is now enqueued on `source_stream`."""
        if self._event is None:
            self._event = int(self._call("cuEventCreate", DISABLE_TIMING))
            self._resources.callback(self._call, "cuEventDestroy", self._event)
        # A wait uses the event's state at the time of the call, so one event can be reused.
        self._call("cuEventRecord", self._event, source_stream)
        self._call("cuStreamWaitEvent", stream, self._event, 0)

    def capture_graph(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work that `enqueue` puts on `stream`. Return a function that replays it."""
        self._call("cuStreamBeginCapture", stream, CAPTURE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            # Ending an invalidated capture fails, but takes the stream out of capture mode.
            with suppress(EdgesegError):
                self._call("cuGraphDestroy", int(self._call("cuStreamEndCapture", stream)))
            raise
        graph = int(self._call("cuStreamEndCapture", stream))
        try:
            executable = int(self._call("cuGraphInstantiate", graph, 0))
        finally:
            self._call("cuGraphDestroy", graph)
        self._resources.callback(self._call, "cuGraphExecDestroy", executable)
        return partial(self._call, "cuGraphLaunch", executable, stream)

    def owns_pointer(self, pointer: int) -> bool:
        """Return whether `pointer` belongs to this context.

        Memory of another context is unreadable, or its writes cannot be ordered with this one's
        streams.
        """
        try:
            ordinal, context = (
                int(self._call("cuPointerGetAttribute", attribute, pointer))
                for attribute in (POINTER_DEVICE_ORDINAL, POINTER_CONTEXT)
            )
            # Memory from a pool belongs to no context.
            return ordinal == 0 and context in (0, int(self._call("cuCtxGetCurrent")))
        except EdgesegError:
            return False

    def register_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Make `close` call `cleanup` before it releases any earlier resource."""
        self._resources.callback(cleanup)

    def close(self) -> None:
        """Release every resource in reverse order of creation, and then the memory."""
        with self.activate_context(), ExitStack() as allocations, self._resources:
            for address in self._free_functions:
                allocations.callback(self.free, address)
