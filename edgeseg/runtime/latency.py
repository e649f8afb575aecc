"""Comparing the latency of a model's INT8 and FP16 versions on one back end."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing

from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.registry import open_backend
from edgeseg.runtime.verification import decode_probe_image

MIN_ROUNDS, MAX_ROUNDS = 3, 25
TIME_LIMIT_SECONDS = 2.0


def measure_latencies(
    files: Mapping[str, ModelFile], backend: str, progress: ProgressCallback = ignore_progress
) -> dict[str, float]:
    """Return the median latency of each file's network in milliseconds, by the keys of `files`.

    The runs are interleaved, so that a change in the machine's load affects every file equally.

    Args:
        files: Model files that have the same input size.
        backend: The name of the back end.
        progress: Called with the task, the completed amount and the total while an engine is built.
    """
    with ExitStack() as stack:
        backends = {
            name: stack.enter_context(closing(open_backend(file, backend, progress)[1]))
            for name, file in files.items()
        }
        images = [decode_probe_image(next(iter(files.values())).metadata)]
        samples_ms: dict[str, list[float]] = {name: [] for name in files}
        deadline = time.perf_counter() + TIME_LIMIT_SECONDS
        for round_index in range(MAX_ROUNDS):
            if round_index >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for name, instance in backends.items():
                start = time.perf_counter()
                instance.infer(images)
                samples_ms[name].append(1000 * (time.perf_counter() - start))
    return {name: sorted(samples)[len(samples) // 2] for name, samples in samples_ms.items()}


def format_latency_comparison(backend: str, latency: Mapping[str, float]) -> str:
    """Return a sentence that gives both latencies and recommends the faster precision.

    Args:
        backend: The name of the back end.
        latency: Milliseconds, under the keys "int8" and "fp16".
    """
    int8, fp16 = latency["int8"], latency["fp16"]
    recommendation = "deploy INT8" if int8 < fp16 else "INT8 is slower, so deploy an FP16 export"
    return f"On {backend}, INT8 takes {int8:.1f} ms and FP16 {fp16:.1f} ms: {recommendation}."
