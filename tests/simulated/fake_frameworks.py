"""Fakes of the GPU APIs of ONNX Runtime and PyTorch."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from edgeseg.runtime.backends.onnx_runtime import import_onnxruntime
from tests.simulated.fake_arrays import read_dlpack
from tests.simulated.fake_tensorrt import enqueue_inference, get_session

PROVIDERS = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]


def install_onnxruntime_gpu(monkeypatch, driver, providers_start=True):
    class Session:
        def __init__(self, content, options, providers, enable_fallback=True):
            assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
            assert not enable_fallback
            (self.stream,) = {int(settings["user_compute_stream"]) for _, settings in providers}
            self.names = [name for name, _ in providers] if providers_start else []
            self.session = get_session(content)

        def get_providers(self):
            return [*self.names, "CPUExecutionProvider"]

        def disable_fallback(self): ...

        def io_binding(self):
            def bind(name, device, index, dtype, shape, pointer):
                assert (device, index) == ("cuda", 0)
                addresses[name] = driver.view(pointer, shape, dtype).ctypes.data

            addresses = {}
            return SimpleNamespace(bind_input=bind, bind_output=bind, addresses=addresses)

        def run_with_iobinding(self, binding, options):
            enqueue_inference(driver, self.stream, self.session, binding.addresses)

    library = import_onnxruntime()
    monkeypatch.setattr(library, "get_available_providers", lambda: PROVIDERS)
    monkeypatch.setattr(library, "preload_dlls", lambda: None)
    monkeypatch.setattr(library, "InferenceSession", Session)


def install_torch_cuda(monkeypatch, driver):
    """Keep tensors on the CPU. A CUDA graph replays the calls made during its capture."""
    stream_stack = []

    class Graph(torch.overrides.TorchFunctionMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert function.__name__ not in ("item", "tolist", "cpu"), "capture cannot wait"
            self.calls.append((function, args, kwargs or {}, result))
            return result

        def replay(self):
            with driver.lock:
                driver.enqueue(stream_stack[-1].handle, self._run)

        def _run(self):
            replayed = {}

            def substitute(value):
                if isinstance(value, list | tuple):
                    return type(value)(map(substitute, value))
                return replayed.get(id(value), value)

            for function, args, kwargs, old in self.calls:
                new = function(*substitute(args), **kwargs)
                pairs = zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)]
                replayed |= {
                    id(old_tensor): new_tensor
                    for old_tensor, new_tensor in pairs
                    if isinstance(old_tensor, torch.Tensor)
                }

    @contextmanager
    def use_stream(stream):
        stream_stack.append(stream)
        yield
        stream_stack.pop()

    def view_as_tensor(array):
        return torch.from_numpy(
            driver.view(read_dlpack(array).ctypes.data, array.shape, array.dtype)
        )

    side_stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    fakes = {
        "is_available": lambda: True,
        "device": lambda index: nullcontext(),
        "Stream": lambda: side_stream,
        "current_stream": lambda: side_stream,
        "ExternalStream": lambda handle, device: SimpleNamespace(handle=handle),
        "stream": use_stream,
        "CUDAGraph": Graph,
        "graph": lambda graph, stream, capture_error_mode: graph,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "from_dlpack", view_as_tensor)
