"""Building a TensorRT plan, which is a serialized engine, from a model file."""

import logging
from typing import Any, NamedTuple

from edgeseg.errors import EdgesegError
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.tensorrt.library import (
    create_tensorrt_object,
    get_logger,
    get_tensorrt_version,
    is_rtx,
    pop_error_messages,
    trt,
)
from edgeseg.runtime.backends.tensorrt.monitor import (
    BUILD_TASK,
    capture_signal_exceptions,
    make_monitor,
)
from edgeseg.runtime.cuda.device import Device
from edgeseg.runtime.verification import format_fp16_parameter

NAME_PREFIX = "edgeseg "
MIN_WORKSPACE_BYTES = 2**29
# A Jetson's GPU shares the system's memory. This divisor gives 1 GiB on an 8 GB module.
WORKSPACE_DIVISOR = 8

log = logging.getLogger(__name__)


class BuildResult(NamedTuple):
    """A plan, and the serialized timing cache, which is empty for TensorRT-RTX."""

    plan: bytes
    timings: bytes


def get_engine_name(model: ModelFile) -> str:
    """Return the name that a plan stores, which identifies the graph and weights of `model`."""
    return NAME_PREFIX + model.digest


def get_workspace_size(gpu: Device | None) -> int:
    """Return the builder's workspace limit in bytes for `gpu`, which may be None."""
    return max(MIN_WORKSPACE_BYTES, gpu.memory_bytes // WORKSPACE_DIVISOR if gpu else 0)


def build_plan(
    model: ModelFile,
    gpu: Device | None = None,
    timings: bytes = b"",
    progress: ProgressCallback = ignore_progress,
) -> BuildResult:
    """Build a plan. The network is strongly typed, so the graph alone decides the precision.

    Args:
        model: The model file.
        gpu: The target GPU, whose context must be current. TensorRT-RTX also builds without one.
        timings: The timing cache of an earlier build on this GPU, which saves most of the build
            time.
        progress: Called with the task, the completed fraction and 1.
    """
    log.info("Building the TensorRT engine for %s; this can take minutes, once.", model.path)
    progress(BUILD_TASK, 0, 1)
    builder = create_tensorrt_object(trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, get_logger())
    if not parser.parse(model.content):
        cause = (
            " ".join(str(parser.get_error(0)).split())
            if parser.num_errors
            else pop_error_messages()
        )
        raise EdgesegError(f"{get_tensorrt_version()} cannot parse {model.path}: {cause}")
    network.name = get_engine_name(model)

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, get_workspace_size(gpu))
    if model.metadata.precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)
    timing_cache = None
    if not is_rtx():  # TensorRT-RTX does not time kernels.
        timing_cache = _attach_timing_cache(config, timings) or _attach_timing_cache(config, b"")
    elif gpu:
        _target_current_gpu(config, trt)
    exceptions: list[BaseException] = []
    config.progress_monitor = monitor = make_monitor(progress, exceptions)
    with capture_signal_exceptions(exceptions):
        plan = builder.build_serialized_network(network, config)
    result = plan and BuildResult(
        bytes(plan), bytes(timing_cache.serialize()) if timing_cache else b""
    )
    del config, monitor  # TensorRT requires the monitor to outlive the configuration.
    if exceptions:
        raise exceptions[0]
    if not result:
        is_int8 = model.metadata.precision == "int8"
        fix = f"Export the model with {format_fp16_parameter()}." if is_int8 else ""
        raise EdgesegError(
            f"{get_tensorrt_version()} cannot build {model.path} ({pop_error_messages()}).", fix
        )
    return result


def _attach_timing_cache(config: "trt.IBuilderConfig", timings: bytes) -> "trt.ITimingCache | None":
    """Return the attached cache, or None if `timings` are corrupt or from another device."""
    timing_cache = config.create_timing_cache(timings)
    return (
        timing_cache
        if timing_cache is not None and config.set_timing_cache(timing_cache, False)
        else None
    )


def _target_current_gpu(config: Any, rtx: Any) -> None:
    """Build for this GPU, since TensorRT-RTX's default targets omit RTX 20 cards."""
    config.num_compute_capabilities = 1
    config.set_compute_capability(rtx.ComputeCapability.CURRENT, 0)
