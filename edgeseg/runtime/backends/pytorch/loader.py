"""Running a model file's graph with PyTorch on CUDA, for machines without TensorRT."""

from functools import partial
from typing import Any

from edgeseg.errors import BackendUnavailableError, EdgesegError, get_first_line
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.gpu import GpuSession
from edgeseg.runtime.backends.interface import import_library
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline
from edgeseg.runtime.verification import verify_backend

WARM_UP_RUN_COUNT = 3


def load_pytorch(pipeline: DevicePipeline, progress: ProgressCallback) -> GpuSession:
    """Capture the pipeline's model as a CUDA graph, and verify it.

    Args:
        pipeline: Holds the model, the buffers and the stream. Its context must be current.
        progress: Unused, since nothing is built.
    """
    torch, model = import_library("torch", "train"), pipeline.model
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            "This PyTorch has no CUDA.", "Install one of its CUDA builds."
        )
    runner = _GraphRunner(torch, pipeline.stream)
    pipeline.gpu.register_cleanup(runner.close)
    try:
        runner.capture_graph(pipeline)
    except RuntimeError as error:
        raise EdgesegError(
            f"PyTorch cannot run {model.path} ({get_first_line(error)}).",
            f"Choose another {format_parameter('backend')}.",
        ) from error
    verify_backend(
        partial(pipeline.infer, runner.enqueue), model.metadata, f"PyTorch on {model.path}"
    )
    # PyTorch has no INT8 kernels for these layers, so their weights are dequantized once.
    return GpuSession(runner.enqueue, "fp32" if model.metadata.precision == "fp32" else "fp16")


class _GraphRunner:
    """A CUDA graph. PyTorch must capture it itself, so that its allocator keeps the memory."""

    def __init__(self, torch: Any, stream: int) -> None:
        self._torch, self._stream = torch, torch.cuda.ExternalStream(stream, device=0)
        self._graph: Any = None
        self._interpreter: Any = None

    def capture_graph(self, pipeline: DevicePipeline) -> None:
        from edgeseg.runtime.backends.pytorch.interpreter import Interpreter

        torch = self._torch
        image, output = map(torch.from_dlpack, pipeline.get_io_arrays())
        with torch.cuda.device(0), torch.no_grad(), torch.autocast("cuda", enabled=False):
            self._interpreter = Interpreter(
                pipeline.model.parse_proto().graph, image.device, optimize=True
            )
            # Warm up on a PyTorch stream: the allocator would refer to the pipeline's stream after
            # that is destroyed.
            warm_up_stream = torch.cuda.Stream()
            warm_up_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up_stream):
                for _ in range(WARM_UP_RUN_COUNT):
                    self._interpreter(image)
            warm_up_stream.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            # Capture on a new stream, so that cuBLAS allocates its workspace in the graph's memory
            # pool. torch.compile frees the workspaces outside that pool.
            capture_stream = torch.cuda.Stream()
            with torch.cuda.graph(
                self._graph, stream=capture_stream, capture_error_mode="thread_local"
            ):
                output.copy_(self._interpreter(image))

    def enqueue(self) -> None:
        with self._torch.cuda.stream(self._stream):
            self._graph.replay()

    def close(self) -> None:
        self._graph = self._interpreter = None
        self._torch.cuda.empty_cache()
