"""A strict simulated CUDA driver, which the real bindings load as libcuda.so.1.

Work on a stream runs only when something waits for it, so a missing wait gives a wrong result. A
call with the wrong order, context or size is recorded as a violation, which fails the test even if
the caller handles the error.
"""

import ctypes
import itertools
import threading
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from edgeseg.runtime.cuda import kernels
from tests.support import host_kernels

CONTEXT, LEGACY_STREAM = 0xC0DE, 1
INVALID_VALUE, OUT_OF_MEMORY, CAPTURE_INVALIDATED = 1, 2, 901
GUARD_BYTES, GUARD_VALUE, UNINITIALIZED_BYTE = 64, 0xA5, 0xFF
INT32_MASK = 0xFFFFFFFF  # The upper half of a register that holds a 32-bit argument is undefined.


class DriverError(Exception):
    """An error code that the real driver also returns to a correct program."""


@dataclass
class Stream:
    queue: deque = field(default_factory=deque)
    completed_count: int = 0
    captured: list | None = None
    is_invalidated: bool = False


def write_value(address, value, value_type=ctypes.c_uint64):
    value_type.from_address(address).value = value


class Driver:
    def __init__(self):
        self.lock, self.violations, self.call_counts = threading.RLock(), [], Counter()
        self.context_depths, self.retain_count = Counter(), 0
        self.live_handles = {}  # (type, object) by handle
        self.legacy_stream, self.capturing_threads = Stream(), set()
        self.handles = itertools.count(0x1000, 16)
        self.free_bytes, self.foreign_context_pointers = 2**33, set()

    def dispatch(self, name, arguments):
        with self.lock:
            self.call_counts[name] += 1
            method = getattr(self, name)
            try:
                if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtx")):
                    self.require_context()
                method(*arguments[: method.__code__.co_argcount - 1])
            except DriverError as error:
                return error.args[0]
            except Exception:
                self.violations.append(f"{name}: {traceback.format_exc()}")
                return INVALID_VALUE
            return 0

    def require_context(self):
        assert self.context_depths[threading.get_ident()], "no context is current in this thread"

    def require_no_capture(self):
        assert threading.get_ident() not in self.capturing_threads, "not allowed during capture"

    def create_handle(self, handle_type, value=None, handle=None):
        handle = handle or next(self.handles)
        self.live_handles[handle] = handle_type, value
        return handle

    def get_object(self, handle_type, handle):
        if handle_type == "stream" and handle in (0, LEGACY_STREAM):
            return self.legacy_stream
        assert self.live_handles[handle][0] == handle_type
        return self.live_handles[handle][1]

    def destroy_handle(self, handle_type, handle):
        self.get_object(handle_type, handle)
        del self.live_handles[handle]

    # Devices and contexts

    def cuInit(self): ...

    def cuDriverGetVersion(self, out):
        write_value(out, 13000, ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        assert ordinal & INT32_MASK == 0
        write_value(out, 0, ctypes.c_int)

    cuCtxGetDevice = lambda self, out: write_value(out, 0, ctypes.c_int)  # noqa: E731

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Simulated Orin\0", 15)

    def cuDeviceTotalMem(self, out):
        write_value(out, 2**33)

    def cuDeviceGetAttribute(self, out, attribute):
        write_value(out, {75: 8, 76: 7}[attribute & INT32_MASK], ctypes.c_int)

    def cuDeviceComputeCapability(self, major, minor):
        self.cuDeviceGetAttribute(major, 75)
        self.cuDeviceGetAttribute(minor, 76)

    def cuDevicePrimaryCtxRetain(self, out):
        self.retain_count += 1
        write_value(out, CONTEXT)

    def cuDevicePrimaryCtxRelease(self):
        assert self.retain_count
        self.retain_count -= 1

    def cuCtxGetCurrent(self, out):
        write_value(out, CONTEXT if self.context_depths[threading.get_ident()] else 0)

    def cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        self.context_depths[threading.get_ident()] += 1

    def cuCtxPopCurrent(self, out):
        self.require_context()
        self.context_depths[threading.get_ident()] -= 1
        if out:
            write_value(out, CONTEXT)

    # Memory

    def allocate(self, handle_type, size):
        self.require_no_capture()
        assert size > 0
        if size > self.free_bytes:
            raise DriverError(OUT_OF_MEMORY)
        block = np.full(size + 2 * GUARD_BYTES, GUARD_VALUE, np.uint8)
        block[GUARD_BYTES:-GUARD_BYTES] = UNINITIALIZED_BYTE
        return self.create_handle(handle_type, block, block.ctypes.data + GUARD_BYTES)

    def release(self, handle_type, address):
        self.require_no_capture()
        block = self.get_object(handle_type, address)
        assert (block[:GUARD_BYTES] == GUARD_VALUE).all() and (
            block[-GUARD_BYTES:] == GUARD_VALUE
        ).all()
        block[:] = UNINITIALIZED_BYTE
        streams = [
            self.legacy_stream,
            *(value for item_type, value in self.live_handles.values() if item_type == "stream"),
        ]
        assert not any(
            address in allocations for stream in streams for _, allocations in stream.queue
        ), "in use"
        self.destroy_handle(handle_type, address)

    def find_allocation(self, handle_type, address, size=1):
        """Return the start of the live allocation that contains this range, or None."""
        for start, (item_type, block) in self.live_handles.items():
            if (
                item_type == handle_type
                and start <= address <= start + block.size - 2 * GUARD_BYTES - size
            ):
                return start
        return None

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        start = self.find_allocation("device", address, size)
        assert start, "not inside one allocation on the device"
        offset = GUARD_BYTES + address - start
        return self.live_handles[start][1][offset : offset + size].view(dtype).reshape(shape)

    def cuMemAlloc(self, out, size):
        write_value(out, self.allocate("device", size))

    def cuMemHostAlloc(self, out, size):
        write_value(out, self.allocate("pinned", size))

    def cuMemFree(self, address):
        self.release("device", address)

    def cuMemFreeHost(self, address):
        self.release("pinned", address)

    def cuPointerGetAttribute(self, out, attribute, address):
        if not self.find_allocation("device", address):
            raise DriverError(INVALID_VALUE)
        if attribute & INT32_MASK == 9:
            write_value(out, 0, ctypes.c_int)
        else:
            assert attribute & INT32_MASK == 1
            write_value(out, CONTEXT + (address in self.foreign_context_pointers))

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        source = host
        if not (pinned := self.find_allocation("pinned", host, size)):
            self.call_counts["pageable copy"] += 1
            source = ctypes.string_at(host, size)
        block = self.find_allocation("device", device, size)
        assert block
        self.enqueue(stream, lambda: ctypes.memmove(device, source, size), block, pinned)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        pinned = self.find_allocation("pinned", host, size)
        block = self.find_allocation("device", device, size)
        assert block
        self.enqueue(stream, lambda: ctypes.memmove(host, device, size), block, pinned)
        if not pinned:
            self.call_counts["pageable copy"] += 1
            self.cuStreamSynchronize(stream)

    # Streams, events and graphs

    def enqueue(self, handle, work, *allocations):
        stream = self.get_object("stream", handle)
        (stream.queue if stream.captured is None else stream.captured).append((work, allocations))

    def run_until(self, stream, work_count):
        while stream.completed_count < work_count:
            work, _ = stream.queue.popleft()
            stream.completed_count += 1
            work()

    def cuStreamCreate(self, out, flags):
        assert flags & INT32_MASK == 1, "a blocking stream would wait for other libraries' work"
        write_value(out, self.create_handle("stream", Stream()))

    def cuStreamDestroy(self, handle):
        assert not self.get_object("stream", handle).queue, "work is still queued"
        self.destroy_handle("stream", handle)

    def cuStreamSynchronize(self, handle):
        self.require_no_capture()
        stream = self.get_object("stream", handle)
        self.run_until(stream, stream.completed_count + len(stream.queue))

    def cuEventCreate(self, out):
        write_value(out, self.create_handle("event", []))

    def cuEventDestroy(self, handle):
        self.destroy_handle("event", handle)

    def cuEventRecord(self, event, handle):
        stream = self.get_object("stream", handle)
        self.get_object("event", event)[:] = stream, stream.completed_count + len(stream.queue)

    def cuStreamWaitEvent(self, handle, event):
        stream, work_count = self.get_object("event", event)
        self.enqueue(handle, lambda: self.run_until(stream, work_count))

    def cuStreamBeginCapture(self, handle, mode):
        stream = self.get_object("stream", handle)
        assert mode & INT32_MASK != 0, "global capture would break other threads' calls"
        assert stream.captured is None
        stream.captured = []
        self.capturing_threads.add(threading.get_ident())

    def cuStreamEndCapture(self, handle, out):
        stream = self.get_object("stream", handle)
        self.capturing_threads.remove(threading.get_ident())
        captured, stream.captured, is_invalidated, stream.is_invalidated = (
            stream.captured,
            None,
            stream.is_invalidated,
            False,
        )
        if is_invalidated:
            raise DriverError(CAPTURE_INVALIDATED)
        write_value(out, self.create_handle("graph", captured))

    def cuGraphInstantiateWithFlags(self, out, graph):
        write_value(out, self.create_handle("executable", self.get_object("graph", graph)))

    def cuGraphDestroy(self, handle):
        self.destroy_handle("graph", handle)

    def cuGraphExecDestroy(self, handle):
        self.destroy_handle("executable", handle)

    def cuGraphLaunch(self, executable, stream):
        for work, allocations in self.get_object("executable", executable):
            self.enqueue(stream, work, *allocations)

    # Kernels

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        write_value(
            out, self.create_handle("module", dict(enumerate(kernels.KERNEL_NAMES, start=1)))
        )

    cuModuleLoadDataEx = cuModuleLoadData

    def cuModuleUnload(self, handle):
        self.destroy_handle("module", handle)

    def cuModuleGetFunction(self, out, module, name):
        write_value(
            out,
            module + 1 + list(kernels.KERNEL_NAMES.values()).index(ctypes.string_at(name).decode()),
        )

    def cuFuncSetBlockShape(self): ...

    def cuLaunchKernel(self, function, x, y, z, bx, by, bz, shared_data, stream, parameters, extra):
        assert [value & INT32_MASK for value in (y, z, by, bz, shared_data)] == [1, 1, 1, 1, 0]
        assert 0 < bx & INT32_MASK <= 1024
        structure = self.get_object("module", function & ~15)[function & 15]
        entries = ctypes.cast(parameters or extra, ctypes.POINTER(ctypes.c_uint64))
        if extra:
            assert ctypes.c_size_t.from_address(entries[3]).value == ctypes.sizeof(structure)
        arguments = structure.from_buffer_copy(
            ctypes.string_at(entries[bool(extra)], ctypes.sizeof(structure))
        )
        pointers = [
            getattr(arguments, name)
            for name, field_type in arguments._fields_
            if field_type is ctypes.c_void_p
        ]
        allocations = [self.find_allocation("device", pointer) for pointer in pointers if pointer]
        assert all(allocations), "a kernel was given memory that is not on the device"
        self.enqueue(
            stream,
            lambda: host_kernels.launch(arguments, x & INT32_MASK, bx & INT32_MASK),
            *allocations,
        )


SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
typedef uint64_t A;
int (*dispatch)(const char*, A*);
#define ENTRY(symbol, name) int symbol(A a, A b, A c, A d, A e, A f, A g, A h, A i, A j, A k) \\
    { A all[] = {a, b, c, d, e, f, g, h, i, j, k}; return dispatch(name, all); }
int cuGetProcAddress_v2(const char* symbol, void** out, int version, A flags, int* status) {
    *out = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), symbol);
    if (status) *status = !*out;
    return 0;
}
// cuda-bindings 12.8 looks this function up through itself, by its unversioned name.
int cuGetProcAddress() __attribute__((alias("cuGetProcAddress_v2")));
int cuGetErrorString(int code, const char** out) { *out = "simulated"; return 0; }
"""


class Library:
    """Forwards every call to `driver`. `stub_symbols` are exported, but return an error."""

    def __init__(self, stub_symbols=()):
        self.driver = Driver()
        names = [name for name in vars(Driver) if name.startswith("cu")]
        symbols = {f"{name}{suffix}": name for name in names for suffix in ("", "_v2")}
        source = SHIM + "".join(f'ENTRY({symbol}, "{name}")\n' for symbol, name in symbols.items())
        for symbol in set(stub_symbols) - {*symbols, "cuGetErrorString"}:
            source += f"int {symbol}() {{ return 801; }}\n"
        self._library = host_kernels.compile_library(source, ".c", "-Wl,-soname,libcuda.so.1")
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
        self._callback = signature(lambda name, values: self.driver.dispatch(name.decode(), values))
        pointer = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._library, "dispatch").value = pointer
