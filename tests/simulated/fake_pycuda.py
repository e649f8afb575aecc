"""A fake of the PyCUDA calls that edgeseg makes, for environments without PyCUDA."""

import ctypes
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np

from edgeseg.runtime.cuda.nvrtc import compile_cubin
from tests.simulated.driver import CONTEXT


class Error(Exception): ...


def call_driver(name, *arguments):
    values = (ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments)
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*values):
        raise Error(f"{name} failed: {status}")


def create_handle(name, *arguments):
    handle = ctypes.c_uint64()
    call_driver(name, ctypes.byref(handle), *arguments)
    return handle.value


class Allocation:
    def __init__(self, size):
        self.address = create_handle("cuMemAlloc", size)
        self.free = partial(call_driver, "cuMemFree", self.address)

    def __int__(self):
        return self.address


def pagelocked_empty(size, dtype):
    address = create_handle("cuMemHostAlloc", size)
    interface = {"shape": (size,), "typestr": np.dtype(dtype).str, "data": (address, False)}
    free = partial(call_driver, "cuMemFreeHost", address)
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, free=free))


class Stream:
    def __init__(self, flags=0):
        self.handle = create_handle("cuStreamCreate", flags)
        self.synchronize = partial(call_driver, "cuStreamSynchronize", self.handle)

    def __del__(self):
        call_driver("cuStreamDestroy", self.handle)


class Module:
    def __init__(self, cubin):
        self.handle = create_handle("cuModuleLoadData", cubin)

    def get_function(self, name):
        def launch(argument, *, block, grid, stream):
            assert isinstance(argument, np.void)
            function = create_handle("cuModuleGetFunction", self.handle, name.encode())
            pointers = (ctypes.c_char_p * 1)(argument.tobytes())
            call_driver("cuLaunchKernel", function, *grid, 1, *block, 0, stream.handle, pointers, 0)

        return launch

    def __del__(self):
        call_driver("cuModuleUnload", self.handle)


def create_modules():
    context = SimpleNamespace(
        push=partial(call_driver, "cuCtxPushCurrent", CONTEXT),
        pop=partial(call_driver, "cuCtxPopCurrent", 0),
    )
    device = SimpleNamespace(
        name=lambda: "Simulated Orin",
        total_memory=lambda: 2**33,
        compute_capability=lambda: (8, 7),
        retain_primary_context=lambda: context,
    )
    driver = ModuleType("pycuda.driver")
    vars(driver).update(
        Error=Error,
        CompileError=Error,
        init=lambda: None,
        Device=lambda index: device,
        Context=context,
        Stream=Stream,
        pagelocked_empty=pagelocked_empty,
        mem_alloc=Allocation,
        module_from_buffer=Module,
        memcpy_htod_async=lambda d, h, s: call_driver(
            "cuMemcpyHtoDAsync", d, h.ctypes.data, h.nbytes, s.handle
        ),
        memcpy_dtoh_async=lambda h, d, s: call_driver(
            "cuMemcpyDtoHAsync", h.ctypes.data, d, h.nbytes, s.handle
        ),
    )
    compiler = SimpleNamespace(compile=lambda source, **_: compile_cubin(source, (8, 7)))
    return {"pycuda.driver": driver, "pycuda.compiler": compiler}
