"""The `Device` implementation for NVIDIA's cuda-bindings."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.runtime.cuda.device import NON_BLOCKING, THREADS_PER_BLOCK, ByteArray, Device
from edgeseg.runtime.cuda.nvrtc import compile_cubin

# The index and the type of each argument that must be an enum member instead of an integer.
ENUM_ARGUMENTS = {
    "cuDeviceGetAttribute": (0, "CUdevice_attribute"),
    "cuPointerGetAttribute": (0, "CUpointer_attribute"),
    "cuStreamBeginCapture": (1, "CUstreamCaptureMode"),
}
CAPABILITY_ATTRIBUTES = (75, 76)  # the major and minor compute capability, from cuda.h


class BindingsDevice(Device):
    """Implements `Device` with `driver`, the module `cuda.bindings.driver`."""

    def __init__(self, driver: Any) -> None:
        super().__init__()
        self._driver = driver
        try:
            self._call("cuInit", 0)
            self._device = device = self._call("cuDeviceGet", 0)
            self.name = self._call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
            self.memory_bytes = self._call("cuDeviceTotalMem", device)
            self.capability = tuple(
                self._call("cuDeviceGetAttribute", attribute, device)
                for attribute in CAPABILITY_ATTRIBUTES
            )
            self._context = self._call("cuDevicePrimaryCtxRetain", device)
        except (EdgesegError, RuntimeError) as error:
            raise BackendUnavailableError(f"CUDA has no usable GPU ({error}).") from error

    def _call(self, function: str, *arguments: Any) -> Any:
        values = list(arguments)
        if function in ENUM_ARGUMENTS:
            index, enumeration = ENUM_ARGUMENTS[function]
            values[index] = getattr(self._driver, enumeration)(values[index])
        status, *results = getattr(self._driver, function)(*values)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise EdgesegError(f"{function} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def create_stream(self) -> int:
        stream = int(self._call("cuStreamCreate", NON_BLOCKING))
        self._resources.callback(self._call, "cuStreamDestroy", stream)
        return stream

    def allocate(self, byte_count: int) -> int:
        pointer = int(self._call("cuMemAlloc", byte_count))
        self._free_functions[pointer] = partial(self._call, "cuMemFree", pointer)
        return pointer

    def allocate_pinned(self, byte_count: int) -> ByteArray:
        address = int(self._call("cuMemHostAlloc", byte_count, 0))
        self._free_functions[address] = partial(self._call, "cuMemFreeHost", address)
        return np.frombuffer(
            memoryview((ctypes.c_byte * byte_count).from_address(address)), np.uint8
        )

    def upload(self, pointer: int, host: ByteArray, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", pointer, host.ctypes.data, host.nbytes, stream)

    def download(self, host: ByteArray, pointer: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", host.ctypes.data, pointer, host.nbytes, stream)

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def load_kernels(self, source: str, names: list[str]) -> list[Any]:
        module = self._call("cuModuleLoadData", compile_cubin(source, self.capability))
        self._resources.callback(self._call, "cuModuleUnload", module)
        return [self._call("cuModuleGetFunction", module, name.encode()) for name in names]

    def launch(
        self, kernel: Any, block_count: int, arguments: ctypes.Structure, stream: int
    ) -> None:
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        dimensions = (block_count, 1, 1, THREADS_PER_BLOCK, 1, 1)
        self._call("cuLaunchKernel", kernel, *dimensions, 0, stream, ctypes.addressof(pointers), 0)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._call("cuDevicePrimaryCtxRelease", self._device)
