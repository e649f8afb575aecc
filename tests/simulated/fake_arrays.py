"""Other libraries' arrays on the simulated GPU, whose memory is host memory."""

from types import SimpleNamespace

import numpy as np

from edgeseg.runtime.cuda import dlpack
from tests.simulated.driver import LEGACY_STREAM, Stream


def read_dlpack(array):
    """Return a NumPy view of a DeviceArray, through DLPack."""
    capsule = array.__dlpack__(stream=LEGACY_STREAM, max_version=(1, 0))
    tensor = dlpack.get_tensor(capsule)
    assert (tensor.device_type, tensor.device_id) == array.__dlpack_device__() == (2, 0)
    tensor.device_type = 1
    return np.from_dlpack(type("Holder", (), {"__dlpack__": lambda *_, **__: capsule})())


class ArrayProducer:
    """A library that enqueues its writes to a frame on its own stream, without waiting."""

    def __init__(self, driver, shape):
        self.driver, self.stream = driver, driver.create_handle("stream", Stream())
        self.pointer = driver.allocate("device", int(np.prod(shape)))
        self.memory = driver.view(self.pointer, shape, np.uint8)

    def write(self, values, stream=None):
        values = values.copy()
        self.driver.enqueue(stream or self.stream, lambda: np.copyto(self.memory, values))

    def zero_memory(self):
        """Wait for the enqueued writes, then overwrite the frame."""
        for handle in (self.stream, LEGACY_STREAM):
            self.driver.cuStreamSynchronize(handle)
        self.memory[:] = 0

    def as_interface(self, view, **extra):
        interface = {
            key: view.__array_interface__[key] for key in ("shape", "typestr", "data", "strides")
        }
        return SimpleNamespace(__cuda_array_interface__=interface | {"version": 3} | extra)

    def as_dlpack(self, view):
        def export(*, stream):
            producer_stream = self.driver.get_object("stream", self.stream)
            work_count = producer_stream.completed_count + len(producer_stream.queue)
            if stream != -1:  # DLPack's value for no synchronization.
                self.driver.enqueue(
                    stream, lambda: self.driver.run_until(producer_stream, work_count)
                )
            capsule = view.__dlpack__()
            dlpack.get_tensor(capsule).device_type = 2
            return capsule

        return SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))

    def close(self):
        self.driver.release("device", self.pointer)
        self.driver.destroy_handle("stream", self.stream)
