"""Loading a model file with OpenVINO's CPU plugin."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg import cache
from edgeseg.digest import compute_digest
from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime import machine
from edgeseg.runtime.backends import openvino_graph
from edgeseg.runtime.backends.cpu import CpuSession
from edgeseg.runtime.backends.interface import (
    UPDATE_LIBRARY_FIX,
    get_effective_precision,
    import_library,
)

CONVERTER_MODULE = "openvino.tools.ovc"
MAX_CACHED_MODELS = 8


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which sends telemetry when it is imported."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        return import_library("openvino", "cpu")
    finally:
        del sys.modules[CONVERTER_MODULE]


def load_openvino(model: ModelFile) -> CpuSession:
    """Compile `model`, or load its compiled form from the cache."""
    openvino, settings = import_openvino(), {"PERFORMANCE_HINT": "LATENCY"}
    if model.metadata.precision == "fp32" or model.metadata.fp32_node_count:
        # The default is BF16 or FP16 on a CPU that supports it.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    try:
        compiled = _load_or_compile(openvino, model, settings)
    except RuntimeError as error:
        raise EdgesegError(
            f"OpenVINO cannot load {model.path} ({get_first_line(error)}).", UPDATE_LIBRARY_FIX
        ) from error
    request = compiled.create_infer_request()
    float_type = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    fp16_type = {"f32": "fp32", "f16": "fp16"}.get(float_type, float_type)

    def run(images: NDArray[np.uint8]) -> NDArray[Any]:
        # OpenVINO writes into this array, which avoids a copy.
        output = np.empty(model.output_shape, model.output_dtype)
        request.set_output_tensor(openvino.Tensor(output, shared_memory=True))
        request.infer(images, share_inputs=True, share_outputs=True)
        return output

    return CpuSession(run, get_effective_precision(model.metadata, fp16_type), "OpenVINO")


def _load_or_compile(openvino: Any, model: ModelFile, settings: dict[str, str]) -> Any:
    core = openvino.Core()
    if not model.metadata.is_verified:  # An unfinished export is loaded only once.
        return openvino_graph.compile_model(openvino, core, model, settings)
    directory = cache.get_cache_directory(
        openvino.get_version(), machine.get_cpu_features(), openvino_graph.GRAPH_VERSION
    )
    entry_path = directory / compute_digest([model.digest, sorted(settings.items())])
    if content := cache.read_entry(entry_path):
        with suppress(RuntimeError):
            return core.import_model(content, "CPU", settings)
    compiled = openvino_graph.compile_model(openvino, core, model, settings)
    cache.try_write_entry(entry_path, compiled.export_model().getvalue())
    cache.evict_lru_entries(entry_path, MAX_CACHED_MODELS)
    return compiled
