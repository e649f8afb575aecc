"""The registry of back ends, and the selection of one."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.cpu import CpuBackend, CpuLoader
from edgeseg.runtime.backends.gpu import GpuBackend, GpuLoader
from edgeseg.runtime.backends.interface import Backend
from edgeseg.runtime.backends.onnx_runtime import load_onnxruntime
from edgeseg.runtime.backends.onnx_runtime_gpu import (
    CUDA_PROVIDER,
    TENSORRT_PROVIDER,
    load_provider,
)
from edgeseg.runtime.backends.openvino import load_openvino
from edgeseg.runtime.backends.pytorch.loader import load_pytorch
from edgeseg.runtime.backends.tensorrt.loader import load_tensorrt
from edgeseg.runtime.cuda.device import NoDriverError
from edgeseg.runtime.verification import VerificationError


class BackendSpec(NamedTuple):
    """An entry of the registry.

    Attributes:
        open: Loads a model file, or raises BackendUnavailableError.
        uses_gpu: Whether the back end needs an NVIDIA GPU.
    """

    open: Callable[[ModelFile, ProgressCallback], Backend]
    uses_gpu: bool


def _make_gpu_spec(load_session: GpuLoader) -> BackendSpec:
    return BackendSpec(partial(GpuBackend, load_session), uses_gpu=True)


def _make_cpu_spec(load_session: CpuLoader) -> BackendSpec:
    return BackendSpec(partial(CpuBackend, load_session), uses_gpu=False)


# In order of preference.
BACKENDS = {
    "tensorrt": _make_gpu_spec(load_tensorrt),
    "onnxruntime-tensorrt": _make_gpu_spec(partial(load_provider, TENSORRT_PROVIDER)),
    "onnxruntime-cuda": _make_gpu_spec(partial(load_provider, CUDA_PROVIDER)),
    "pytorch": _make_gpu_spec(load_pytorch),
    "openvino": _make_cpu_spec(load_openvino),
    "onnxruntime": _make_cpu_spec(load_onnxruntime),
}
GPU_BACKENDS = [name for name, spec in BACKENDS.items() if spec.uses_gpu]

log = logging.getLogger(__name__)


def require_backend_name(name: str) -> str:
    """Return `name`, or raise an error unless it is "auto" or a key of `BACKENDS`."""
    if name != "auto" and name not in BACKENDS:
        raise EdgesegError(
            f"{format_parameter('backend', name)} is not a back end.",
            f"Choose from: auto, {', '.join(BACKENDS)}.",
        )
    return name


def open_backend(
    model: ModelFile, name: str = "auto", progress: ProgressCallback = ignore_progress
) -> tuple[str, Backend]:
    """Load `model` on a back end, and return the back end's name and the back end.

    Args:
        model: The model file, which may refer to an engine.
        name: "auto" selects the first usable back end. Any other name selects only that one.
        progress: Called with the task, the completed amount and the total while an engine is built.
    """
    require_backend_name(name)
    if model.engine:
        if name not in ("auto", "tensorrt"):
            raise EdgesegError(
                f"{model.engine} runs only on tensorrt; got {format_parameter('backend', name)}.",
                f"Give {model.path} instead.",
            )
        name = "tensorrt"
    errors: dict[str, EdgesegError] = {}
    for candidate in BACKENDS if name == "auto" else [name]:
        spec = BACKENDS[candidate]
        try:
            backend = spec.open(model, progress)
        except BackendUnavailableError as error:
            errors[candidate] = error
        except VerificationError as error:
            # Another CPU library is an equivalent fallback, but a CPU is not one for a GPU.
            if name != "auto" or spec.uses_gpu:
                raise
            log.warning("%s", error)
            errors[candidate] = EdgesegError("It failed output verification.")
        else:
            gpu_error = errors.get("tensorrt")
            if gpu_error and not spec.uses_gpu and not isinstance(gpu_error, NoDriverError):
                log.warning("Running on the CPU, since the GPU cannot be used: %s", gpu_error)
            return candidate, backend
    # Back ends that fail for the same reason are reported once.
    causes: dict[str, str] = {}
    for candidate, failure in errors.items():
        causes.setdefault(failure.cause, f"{candidate} cannot be used: {failure.cause}")
    fixes = dict.fromkeys(error.fix for error in errors.values() if error.fix)
    raise BackendUnavailableError(" ".join(causes.values()), " ".join(fixes))
