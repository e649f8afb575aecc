"""Loading a model file with ONNX Runtime's CUDA or TensorRT provider."""

from contextlib import suppress
from functools import partial
from typing import Any

from edgeseg.errors import BackendUnavailableError, EdgesegError, get_first_line
from edgeseg.model_file.onnx_file import INPUT_NAME
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.gpu import GpuSession
from edgeseg.runtime.backends.interface import get_effective_precision
from edgeseg.runtime.backends.onnx_runtime import create_session_options, import_onnxruntime
from edgeseg.runtime.backends.tensorrt.builder import get_workspace_size
from edgeseg.runtime.backends.tensorrt.cache import get_gpu_cache_directory
from edgeseg.runtime.backends.tensorrt.library import import_tensorrt
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline
from edgeseg.runtime.verification import verify_backend

CUDA_PROVIDER, TENSORRT_PROVIDER = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def load_provider(
    provider: str, pipeline: DevicePipeline, progress: ProgressCallback
) -> GpuSession:
    """Load the pipeline's model, bind it to the pipeline's buffers and stream, and verify it.

    Args:
        provider: `CUDA_PROVIDER` or `TENSORRT_PROVIDER`.
        pipeline: Holds the model, the buffers and the stream. Its context must be current.
        progress: Called before the TensorRT provider builds its engine.
    """
    onnxruntime, model = import_onnxruntime("gpu"), pipeline.model
    if provider not in onnxruntime.get_available_providers():
        raise BackendUnavailableError(
            f"This ONNX Runtime has no {provider}.",
            "Replace the package onnxruntime with onnxruntime-gpu.",
        )
    if hasattr(onnxruntime, "preload_dlls"):  # 1.20, our minimum, lacks it.
        onnxruntime.preload_dlls()  # Finds CUDA and cuDNN where pip installed them.
    stream_option = {"user_compute_stream": str(pipeline.stream)}
    providers = [(CUDA_PROVIDER, stream_option | {"use_tf32": "0"})]
    if provider == TENSORRT_PROVIDER:
        # The provider finds a libnvinfer from pip only if it is already loaded. A system
        # installation needs no import.
        with suppress(BackendUnavailableError):
            import_tensorrt()
        progress("Preparing ONNX Runtime's TensorRT engine", 0, None)
        providers.insert(
            0,
            (
                TENSORRT_PROVIDER,
                stream_option | _get_tensorrt_options(pipeline, onnxruntime.__version__),
            ),
        )
    session = _BoundSession(pipeline)
    pipeline.gpu.register_cleanup(session.close)
    session.open(onnxruntime, providers)
    description = f"ONNX Runtime's {provider} on {model.path}"
    verify_backend(partial(pipeline.infer, session.enqueue), model.metadata, description)
    return GpuSession(session.enqueue, get_effective_precision(model.metadata))


def _get_tensorrt_options(pipeline: DevicePipeline, version: str) -> dict[str, str]:
    model = pipeline.model
    if model.metadata.fp32_node_count:
        raise BackendUnavailableError(
            f"{TENSORRT_PROVIDER} chooses precisions itself, and this model overflows FP16.",
            f"Use {format_parameter('backend', 'tensorrt')}.",
        )
    # Each model needs its own directory, since the provider's cache key omits the weights.
    directory = get_gpu_cache_directory(pipeline.gpu, f"onnxruntime {version}") / model.digest
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)  # The provider creates no parent directories.
    return {
        "trt_fp16_enable": str(model.metadata.precision != "fp32"),
        "trt_int8_enable": str(model.metadata.precision == "int8"),
        "trt_max_workspace_size": str(get_workspace_size(pipeline.gpu)),
        "trt_engine_cache_enable": str(directory.is_dir()),
        "trt_engine_cache_path": str(directory),
    }


class _BoundSession:
    """An InferenceSession whose input and output are bound to a pipeline's buffers."""

    def __init__(self, pipeline: DevicePipeline) -> None:
        self._pipeline = pipeline
        self._session: Any = None
        self._binding: Any = None

    def open(self, onnxruntime: Any, providers: list[tuple[str, dict[str, str]]]) -> None:
        model, options = self._pipeline.model, create_session_options(onnxruntime)
        # By default, ONNX Runtime silently runs unsupported nodes, or the whole graph, on the CPU.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # This pass dequantizes INT8 convolutions' biases from int32, which no GPU provider
        # supports.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "WeightBiasQuantization"
        )
        try:
            self._session = onnxruntime.InferenceSession(
                model.content, options, providers, enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise BackendUnavailableError(
                f"ONNX Runtime cannot run the whole model on the GPU ({get_first_line(error)}).",
                f"Choose another {format_parameter('backend')}.",
            ) from error
        if providers[0][0] not in self._session.get_providers():
            raise BackendUnavailableError(
                f"{providers[0][0]} did not start.",
                "Check that its CUDA, cuDNN and TensorRT libraries are installed.",
            )
        self._session.disable_fallback()
        self._binding = self._session.io_binding()
        image, output = self._pipeline.get_io_arrays()
        for bind, name, array in (
            (self._binding.bind_input, INPUT_NAME, image),
            (self._binding.bind_output, model.metadata.output, output),
        ):
            bind(name, "cuda", 0, array.dtype.type, array.shape, array.pointer)
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def enqueue(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding, self._run_options)
        except Exception as error:
            raise EdgesegError(
                f"ONNX Runtime failed on the GPU: {get_first_line(error)}"
            ) from error

    def close(self) -> None:
        self._binding = None
        self._session = None
