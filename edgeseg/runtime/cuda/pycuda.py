"""The `Device` implementation for PyCUDA.

PyCUDA has no CUDA graphs, and cannot wait for a stream that it did not create. Those calls go
directly to the driver library, inside PyCUDA's context.
"""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from edgeseg.errors import BackendUnavailableError, EdgesegError, get_first_line
from edgeseg.runtime.cuda.device import (
    NON_BLOCKING,
    THREADS_PER_BLOCK,
    ByteArray,
    Device,
    load_driver,
)

# The index of each driver function's output argument.
RESULT_ARGUMENT_INDICES = {
    "cuCtxGetCurrent": 0,
    "cuEventCreate": 0,
    "cuGraphInstantiate": 0,
    "cuPointerGetAttribute": 0,
    "cuStreamEndCapture": 1,
}
# The driver's unversioned symbols for these functions have obsolete signatures.
VERSIONED_SYMBOLS = {
    "cuEventDestroy": "cuEventDestroy_v2",
    "cuGraphInstantiate": "cuGraphInstantiateWithFlags",
    "cuStreamBeginCapture": "cuStreamBeginCapture_v2",
}


@cache
def _retain_primary_context(driver: Any) -> tuple[Any, Any]:
    # The context stays retained until the process exits, since PyCUDA cannot release it cleanly.
    driver.init()
    device = driver.Device(0)
    return device, device.retain_primary_context()


class PyCudaDevice(Device):
    """Implements `Device` with `driver`, the module `pycuda.driver`."""

    def __init__(self, driver: Any) -> None:
        super().__init__()
        self._driver, self._library = driver, load_driver()
        self._streams: dict[int, Any] = {}
        try:
            device, self._context = _retain_primary_context(driver)
            self.name, self.memory_bytes = device.name(), device.total_memory()
            self.capability = device.compute_capability()
        except driver.Error as error:
            raise BackendUnavailableError(f"CUDA has no usable GPU ({error}).") from error

    def _call(self, function: str, *arguments: Any) -> Any:
        result = ctypes.c_uint64()
        values: list[Any] = [ctypes.c_uint64(value) for value in arguments]
        if function in RESULT_ARGUMENT_INDICES:
            values.insert(RESULT_ARGUMENT_INDICES[function], ctypes.byref(result))
        if status := getattr(self._library, VERSIONED_SYMBOLS.get(function, function))(*values):
            raise EdgesegError(f"{function} failed with CUDA error {status}")
        return result.value

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        except self._driver.Error as error:
            raise EdgesegError(f"CUDA failed: {error}") from error
        finally:
            self._driver.Context.pop()

    def create_stream(self) -> int:
        stream = self._driver.Stream(NON_BLOCKING)
        self._streams[stream.handle] = stream
        # PyCUDA destroys a stream or a module when its last reference is deleted.
        self._resources.callback(self._streams.__delitem__, stream.handle)
        return stream.handle

    def allocate(self, byte_count: int) -> int:
        allocation = self._driver.mem_alloc(byte_count)
        self._free_functions[int(allocation)] = allocation.free
        return int(allocation)

    def allocate_pinned(self, byte_count: int) -> ByteArray:
        host = self._driver.pagelocked_empty(byte_count, np.uint8)
        self._free_functions[host.ctypes.data] = host.base.free
        return host

    def upload(self, pointer: int, host: ByteArray, stream: int) -> None:
        self._driver.memcpy_htod_async(pointer, host, self._streams[stream])

    def download(self, host: ByteArray, pointer: int, stream: int) -> None:
        self._driver.memcpy_dtoh_async(host, pointer, self._streams[stream])

    def synchronize(self, stream: int) -> None:
        self._streams[stream].synchronize()

    def load_kernels(self, source: str, names: list[str]) -> list[Any]:
        compiler = importlib.import_module("pycuda.compiler")
        try:
            cubin = compiler.compile(source, no_extern_c=True, cache_dir=False)
        except (OSError, self._driver.CompileError) as error:
            raise BackendUnavailableError(
                f"PyCUDA cannot compile the kernels ({get_first_line(error)}).",
                "Put nvcc on the PATH.",
            ) from error
        self._kernels = list(map(self._driver.module_from_buffer(cubin).get_function, names))
        self._resources.callback(self._kernels.clear)
        return list(range(len(names)))

    def launch(
        self, kernel: Any, block_count: int, arguments: ctypes.Structure, stream: int
    ) -> None:
        self._kernels[kernel](
            np.frombuffer(bytes(arguments), f"V{ctypes.sizeof(arguments)}")[0],
            block=(THREADS_PER_BLOCK, 1, 1),
            grid=(block_count, 1),
            stream=self._streams[stream],
        )
