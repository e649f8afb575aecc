"""Loading a model file with ONNX Runtime's CPU provider."""

import os
from typing import Any

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.model_file.onnx_file import INPUT_NAME, ModelFile
from edgeseg.runtime.backends.cpu import CpuSession
from edgeseg.runtime.backends.interface import (
    UPDATE_LIBRARY_FIX,
    get_effective_precision,
    import_library,
)


def import_onnxruntime(extra: str = "cpu") -> Any:
    """Import ONNX Runtime with telemetry disabled. If that fails, suggest installing `extra`."""
    # The official builds report usage to Microsoft unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_library("onnxruntime", extra)


def create_session_options(onnxruntime: Any) -> Any:
    """Return the SessionOptions that all providers of the module `onnxruntime` use."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are also raised as exceptions.
    # Threads that spin between frames would take CPU time from decoding and encoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def load_onnxruntime(model: ModelFile) -> CpuSession:
    """Load `model` with the CPU provider, with its FP16 parts converted to FP32."""
    from edgeseg.model_file.precision_conversion import convert_to_fp32

    onnxruntime = import_onnxruntime()
    options, content = create_session_options(onnxruntime), convert_to_fp32(model)
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise EdgesegError(
            f"ONNX Runtime cannot load {model.path} ({get_first_line(error)}).", UPDATE_LIBRARY_FIX
        ) from error
    precision = get_effective_precision(model.metadata, "fp32")
    return CpuSession(
        lambda images: session.run(None, {INPUT_NAME: images})[0], precision, "ONNX Runtime"
    )
