"""A strict fake of TensorRT. A plan holds the ONNX graph, which ONNX Runtime runs."""

import pickle
from functools import cache
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np

from edgeseg.runtime.backends.onnx_runtime import import_onnxruntime

onnxruntime = import_onnxruntime()
InferenceSession = onnxruntime.InferenceSession  # Kept, since a test may replace the attribute.
DTYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}


@cache
def get_session(content):
    """Return a single-threaded session for a serialized model, which all tests share."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return InferenceSession(content, options)


def enqueue_inference(driver, stream, session, addresses, corrupt_output=None):
    """Enqueue a run of `session` on `stream`, with its tensors at the device `addresses`."""
    tensors = (*session.get_inputs(), *session.get_outputs())
    image, output = (
        driver.view(addresses[tensor.name], tensor.shape, DTYPES[tensor.type]) for tensor in tensors
    )

    def work():
        result = session.run(None, {tensors[0].name: image})[0]
        output[:] = corrupt_output(result) if corrupt_output else result

    with driver.lock:
        driver.require_context()
        driver.enqueue(stream, work, *addresses.values())


class FakeTensorRt:
    __name__ = "tensorrt"
    __spec__ = ModuleSpec("tensorrt", None)  # PyTorch's tracer looks it up.
    __version__ = "10.3.0"
    ILogger = IProgressMonitor = type("Interface", (), {"Severity": None})
    BuilderFlag = SimpleNamespace(TF32=5)
    MemoryPoolType = SimpleNamespace(WORKSPACE=0)
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)

    def __init__(self, driver):
        self.driver, self.builds = driver, []
        self.corrupt_output = None  # a function that is applied to every engine's output
        self.can_capture = True

    def nptype(self, dtype):
        return dtype

    def Builder(self, logger):
        self.driver.require_context()
        return SimpleNamespace(
            create_network=lambda flags: SimpleNamespace(flags=flags),
            create_builder_config=Config,
            build_serialized_network=self._build,
        )

    def _build(self, network, config):
        self.driver.require_context()
        assert network.flags == 1 << int(self.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.builds.append((config.workspace, config.timings.content))
        config.progress_monitor.phase_start("Building", None, 2)
        if not all(config.progress_monitor.step_complete("Building", step) for step in range(2)):
            return None
        config.progress_monitor.phase_finish("Building")
        config.timings.content += b"timed;"
        return pickle.dumps((self.__version__, network.name, network.content))

    def OnnxParser(self, network, logger):
        return SimpleNamespace(parse=lambda content: setattr(network, "content", content) or True)

    def Runtime(self, logger):
        return Runtime(self)


class Config:
    def set_memory_pool_limit(self, pool, size):
        self.workspace = size

    def clear_flag(self, flag): ...

    def create_timing_cache(self, content):
        cache = SimpleNamespace(content=content)
        cache.serialize = lambda: cache.content
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return True


class TrackedObject:
    """An object that must be destroyed with the context current, and before its parent."""

    def __init__(self, library, parent=None):
        self.library, self.driver, self.parent = library, library.driver, parent and parent.handle
        self.driver.require_context()
        self.handle = self.driver.create_handle(type(self).__name__)

    def __del__(self):
        self.driver.require_context()
        assert self.parent is None or self.parent in self.driver.live_handles
        self.driver.destroy_handle(type(self).__name__, self.handle)


class Runtime(TrackedObject):
    def deserialize_cuda_engine(self, plan):
        try:
            version, name, content = pickle.loads(plan)
        except pickle.UnpicklingError:
            return None
        return Engine(self, name, content) if version == self.library.__version__ else None


class Engine(TrackedObject):
    def __init__(self, runtime, name, content):
        super().__init__(runtime.library, runtime)
        self.name, self.session = name, get_session(content)
        self.tensors = {
            tensor.name: tensor
            for tensor in (*self.session.get_inputs(), *self.session.get_outputs())
        }
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_dtype(self, name):
        return DTYPES[self.tensors[name].type]

    def create_execution_context(self):
        return Context(self)


class Context(TrackedObject):
    def __init__(self, engine):
        super().__init__(engine.library, engine)
        self.session, self.addresses, self.run_count = engine.session, {}, 0

    def set_tensor_address(self, name, address):
        assert not self.run_count, "changing a context invalidates its captured graph"
        self.addresses[name] = address
        return True

    def execute_async_v3(self, handle):
        library, stream = self.library, self.driver.get_object("stream", handle)
        if stream.captured is not None:
            assert self.run_count, "the first run cannot be captured"
            if not library.can_capture:
                stream.is_invalidated = True
                return False
        self.run_count += 1
        self.driver.call_counts["execute_async_v3"] += 1
        driver, context_handle = self.driver, self.handle

        def corrupt_output(output):
            assert context_handle in driver.live_handles, (
                "the context was destroyed with work queued"
            )
            return library.corrupt_output(output) if library.corrupt_output else output

        enqueue_inference(driver, handle, self.session, self.addresses, corrupt_output)
        return True
