"""A TensorRT engine that is bound to the buffers and the stream of a `DevicePipeline`."""

import logging

from edgeseg.errors import EdgesegError
from edgeseg.model_file.onnx_file import INPUT_NAME
from edgeseg.runtime.backends.tensorrt.builder import NAME_PREFIX, get_engine_name
from edgeseg.runtime.backends.tensorrt.library import (
    create_tensorrt_object,
    get_tensorrt_version,
    pop_error_messages,
    trt,
)
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline, Enqueue

log = logging.getLogger(__name__)


class EngineSession:
    """Owns the runtime, the engine and the execution context for `pipeline`.

    Only its attributes refer to these objects, so that `close` destroys them in the required order.
    """

    def __init__(self, pipeline: DevicePipeline) -> None:
        self._pipeline = pipeline
        self._runtime: trt.Runtime | None = None
        self._engine: trt.ICudaEngine | None = None
        self._context: trt.IExecutionContext | None = None

    def load(self, plan: bytes, description: str) -> None:
        """Deserialize a plan, check that it matches the model, and bind its tensors.

        Args:
            plan: The serialized engine.
            description: Names the engine at the start of an error message.
        """
        model = self._pipeline.model
        self.close()
        self._runtime = create_tensorrt_object(trt.Runtime)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is not None:
            self._context = self._engine.create_execution_context()
        if self._engine is None or self._context is None:
            raise EdgesegError(
                f"{description} does not load in {get_tensorrt_version()} on this GPU "
                f"({pop_error_messages()}).",
                f"Build it here: `edgeseg build {model.path} --overwrite`.",
            )
        names = [
            self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)
        ]
        arrays = dict(
            zip(
                (INPUT_NAME, str(model.metadata.output)),
                self._pipeline.get_io_arrays(),
                strict=True,
            )
        )
        # An engine from trtexec has no edgeseg name, so only the probe can verify its weights.
        is_built_by_edgeseg = self._engine.name.startswith(NAME_PREFIX)
        matches = names == list(arrays) and (
            not is_built_by_edgeseg or self._engine.name == get_engine_name(model)
        )
        for name, array in arrays.items():
            matches = (
                matches
                and tuple(self._engine.get_tensor_shape(name)) == array.shape
                and trt.nptype(self._engine.get_tensor_dtype(name)) == array.dtype
                and self._context.set_tensor_address(name, array.pointer)
            )
        if not matches:
            raise EdgesegError(
                f"{description} was built from another model than {model.path}.",
                f"Build it again: `edgeseg build {model.path}`.",
            )

    def capture_graph(self) -> Enqueue:
        """Return a function that enqueues the engine, as one CUDA graph launch if possible."""
        gpu, stream = self._pipeline.gpu, self._pipeline.stream
        self._enqueue()  # The first run does initialization that cannot be captured.
        gpu.synchronize(stream)
        try:
            return gpu.capture_graph(stream, self._enqueue)
        except EdgesegError as error:
            log.info("This engine runs without a CUDA graph, since capture failed: %s", error)
            return self._enqueue

    def _enqueue(self) -> None:
        if self._context is None or not self._context.execute_async_v3(self._pipeline.stream):
            raise EdgesegError(f"TensorRT failed to run the engine: {pop_error_messages()}")

    def close(self) -> None:
        """Destroy TensorRT's objects. The CUDA context must be current, and the stream idle."""
        self._context = None
        self._engine = None
        self._runtime = None
