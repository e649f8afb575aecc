"""Building a TensorRT engine file for this machine's GPU."""

import logging
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edgeseg import starter
from edgeseg.arguments import require_nonempty
from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.files import PathLike
from edgeseg.model_file.onnx_file import EXPORT_DIRECTORY, ModelFile
from edgeseg.model_file.precision_conversion import remove_qdq_nodes
from edgeseg.output_file import OutputFile
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.tensorrt.builder import NAME_PREFIX, build_plan
from edgeseg.runtime.backends.tensorrt.library import is_rtx
from edgeseg.runtime.backends.tensorrt.loader import load_or_build_engine
from edgeseg.runtime.cuda import open_device
from edgeseg.runtime.cuda.device import NoDriverError
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline
from edgeseg.runtime.latency import measure_latencies

# A plan stores its network's name as text, so an edgeseg engine is recognized without a GPU.
ENGINE_NAME_PATTERN = re.compile(NAME_PREFIX.encode() + rb"[0-9a-f]{32}")

log = logging.getLogger(__name__)


def build_engine(
    model: PathLike,
    output: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    overwrite: bool = False,
) -> Path:
    """Write a plain TensorRT plan for this machine's GPU, and return its path.

    Args:
        model: The model file.
        output: The engine file. By default it is beside `model`, with the suffix .engine.
        progress: Called with the task, the completed amount and the total.
        overwrite: Whether an existing file may be replaced.
    """
    require_nonempty(output=output)
    model_file = ModelFile.open(model)
    path = _get_default_path(model_file) if output is None else Path(output)
    if path.suffix in (".onnx", ".safetensors"):
        raise EdgesegError(
            f"{format_parameter('output', str(path))} is the name of a model file.",
            "Give the engine the suffix .engine.",
        )
    with OutputFile(path, overwrite=overwrite, inputs=[model_file.path]) as engine_file:
        try:
            engine_file.write_bytes(_build_plan_for_this_machine(model_file, progress))
        except BackendUnavailableError as error:
            raise error.with_cause(f"No engine can be built here. {error.cause}") from error
    return path


def refresh_engine(
    model: PathLike, progress: ProgressCallback = ignore_progress, *, overwrite: bool = False
) -> Path | None:
    """Build the engine beside `model`, and return its path, or None if another file is kept there.

    Args:
        model: The model file.
        progress: Called with the task, the completed amount and the total.
        overwrite: Whether to replace a file that edgeseg did not build. An engine that edgeseg
            built is always replaced.
    """
    path = _get_default_path(ModelFile.open(model))
    if path.is_file() and not (overwrite or ENGINE_NAME_PATTERN.search(path.read_bytes())):
        log.warning(
            "Kept %s, which edgeseg did not build. Delete it and run `edgeseg build`.", path
        )
        return None
    return build_engine(model, path, progress, overwrite=True)


def _get_default_path(model_file: ModelFile) -> Path:
    model_path = (
        EXPORT_DIRECTORY / model_file.path.name
        if model_file.path == starter.MODEL_FILE
        else model_file.path
    )
    return model_path.with_suffix(".engine")


def measure_engine_latencies(
    model: PathLike, progress: ProgressCallback = ignore_progress
) -> dict[str, float] | None:
    """Return the latency in milliseconds of the "int8" and "fp16" engines of an INT8 model.

    The result is None if the model is not INT8, or if TensorRT cannot run on this machine.

    Args:
        model: The model file.
        progress: Called with the task, the completed amount and the total while an engine is built.
    """
    model_file = ModelFile.open(model)
    if model_file.metadata.precision != "int8":
        return None
    model_file = replace(model_file, metadata=replace(model_file.metadata, check={}))
    try:
        return measure_latencies(
            {"int8": model_file, "fp16": remove_qdq_nodes(model_file)}, "tensorrt", progress
        )
    except BackendUnavailableError:
        return None


def _build_plan_for_this_machine(model_file: ModelFile, progress: ProgressCallback) -> bytes:
    builds_without_gpu = is_rtx()
    try:
        gpu = open_device()
    except NoDriverError:
        if not builds_without_gpu:
            raise
        log.info(
            "There is no GPU here, so TensorRT-RTX builds for RTX 30 cards and later. The engine "
            "is not verified until edgeseg loads it on one."
        )
        return build_plan(model_file, progress=progress).plan
    with closing(gpu), gpu.activate_context():
        return load_or_build_engine(DevicePipeline(model_file, gpu), progress)[1]
