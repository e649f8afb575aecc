"""Loading a model with TensorRT: from an engine file, from the cache, or by building it."""

import logging
from functools import partial

from edgeseg.cache import read_entry
from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.files import require_file
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.gpu import GpuSession
from edgeseg.runtime.backends.interface import get_effective_precision
from edgeseg.runtime.backends.tensorrt.builder import build_plan
from edgeseg.runtime.backends.tensorrt.cache import lock_cache, try_write_with_warning
from edgeseg.runtime.backends.tensorrt.session import EngineSession
from edgeseg.runtime.cuda.device_pipeline import DevicePipeline, Enqueue
from edgeseg.runtime.verification import verify_backend

log = logging.getLogger(__name__)


def load_tensorrt(pipeline: DevicePipeline, progress: ProgressCallback) -> GpuSession:
    """Load the engine of the pipeline's model, and verify it.

    Args:
        pipeline: Holds the model, the buffers and the stream. Its context must be current.
        progress: Called with the task, the completed amount and the total while an engine is built.
    """
    model = pipeline.model
    if model.engine:
        plan = require_file(model.engine, "engine").read_bytes()
        enqueue = _load_and_verify_plan(pipeline, plan, f"The engine {model.engine}")
    else:
        enqueue, _ = load_or_build_engine(pipeline, progress)
    latencies = model.metadata.latency_ms
    if latencies and "tensorrt" not in latencies and not model.engine:
        log.info("INT8 is not faster than FP16 on every GPU. `edgeseg build` times both.")
    return GpuSession(enqueue, get_effective_precision(model.metadata))


def load_or_build_engine(
    pipeline: DevicePipeline, progress: ProgressCallback
) -> tuple[Enqueue, bytes]:
    """Return the function that enqueues the cached or newly built engine, and the engine's plan.

    An engine is cached only after it passes verification.

    Args:
        pipeline: Holds the model, the buffers and the stream. Its context must be current.
        progress: Called with the task, the completed amount and the total during a build.
    """
    model = pipeline.model
    description = f"The TensorRT engine for {model.path}"
    with lock_cache(model, pipeline.gpu) as (plan_path, timings_path):
        if plan := read_entry(plan_path):
            try:
                return _load_and_verify_plan(pipeline, plan, description), plan
            except BackendUnavailableError:
                raise
            except EdgesegError:
                log.info("The cached engine failed to load or to verify, so it is built again.")
        result = build_plan(model, pipeline.gpu, read_entry(timings_path), progress)
        enqueue = _load_and_verify_plan(pipeline, result.plan, description)
        try_write_with_warning(plan_path, result.plan)
        if result.timings:
            try_write_with_warning(timings_path, result.timings)
    return enqueue, result.plan


def _load_and_verify_plan(pipeline: DevicePipeline, plan: bytes, description: str) -> Enqueue:
    session = EngineSession(pipeline)
    pipeline.gpu.register_cleanup(session.close)
    try:
        session.load(plan, description)
        enqueue = session.capture_graph()
        verify_backend(partial(pipeline.infer, enqueue), pipeline.model.metadata, description)
    except EdgesegError:
        pipeline.gpu.synchronize(pipeline.stream)
        session.close()  # A new build needs this engine's memory.
        raise
    return enqueue
