"""Compare edgeseg's INT8 with that of ONNX Runtime, NNCF and NVIDIA ModelOpt.

    python -m benchmarks.int8.compare_quantizers DATA [MODEL]

Each peer quantizes a baseline export of the same weights with 100 training images, as its own
documentation advises, and is skipped if it is not installed. The peers need other versions of onnx
than edgeseg's tests do, so use a separate environment. Times are of the network alone, interleaved.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.inference.baseline_export import export_baseline, normalize_frame
from benchmarks.inference.baseline_pipelines import quantize_with_nncf
from edgeseg import export_model
from edgeseg.data.dataset import open_dataset
from edgeseg.distributed import DistributedContext
from edgeseg.errors import get_first_line
from edgeseg.evaluation.scoring import score_predictor
from edgeseg.imaging.preprocess import Image, get_size, preprocess_frame
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.loading import load_network
from edgeseg.runtime.backends.onnx_runtime import create_session_options, import_onnxruntime
from edgeseg.runtime.backends.openvino import import_openvino
from edgeseg.runtime.backends.registry import open_backend
from edgeseg.runtime.postprocess import compute_mask
from edgeseg.sampling import sample_evenly

ROUND_COUNT = 30

Batches = list[NDArray[np.float32]]
Infer = Callable[[Any], NDArray[np.float32]]


def load_on_onnxruntime(path: Path) -> Infer:
    library = import_onnxruntime()
    session = library.InferenceSession(
        path, create_session_options(library), ["CPUExecutionProvider"]
    )
    return lambda batch: session.run(None, {"images": batch})[0]


def load_on_openvino(model: Any) -> Infer:
    compiled = import_openvino().Core().compile_model(model, "CPU")
    return lambda batch: compiled(batch)[0]


def quantize_with_onnxruntime(baseline_path: Path, batches: Batches) -> Path:
    """Preprocess, then write static per-channel S8S8 Q/DQ, in the reduced range for AVX2."""
    quantization: Any = importlib.import_module("onnxruntime.quantization")
    preprocessed_path = baseline_path.with_stem("preprocessed")
    path = baseline_path.with_stem("onnxruntime")
    feeds = ({"images": batch} for batch in batches)
    reader = type(
        "Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)}
    )
    quantization.quant_pre_process(baseline_path, preprocessed_path, skip_symbolic_shape=True)
    quantization.quantize_static(
        preprocessed_path, path, reader(), per_channel=True, reduce_range=True
    )
    return path


def quantize_with_modelopt(baseline_path: Path, batches: Batches) -> Path:
    """Use ModelOpt's defaults, but FP32 between INT8 layers so that a CPU can run the result."""
    quantization: Any = importlib.import_module("modelopt.onnx.quantization")
    path = baseline_path.with_stem("modelopt")
    quantization.quantize(
        str(baseline_path),
        calibration_data=np.concatenate(batches),
        output_path=str(path),
        high_precision_dtype="fp32",
        calibration_eps=["cpu"],
        log_level="ERROR",
    )
    return path


def open_peers(baseline_path: Path, batches: Batches) -> dict[str, Infer]:
    peers = {"plain float, OpenVINO": load_on_openvino(baseline_path)}
    for name, quantize in (
        ("ONNX Runtime's quantizer", quantize_with_onnxruntime),
        ("NNCF", quantize_with_nncf),
        ("ModelOpt", quantize_with_modelopt),
    ):
        try:
            model = quantize(baseline_path, batches)
            if isinstance(model, Path):
                peers[f"{name}, ONNX Runtime"] = load_on_onnxruntime(model)
            peers[f"{name}, OpenVINO"] = load_on_openvino(model)
        except Exception as error:  # A peer may fail in any way, and the others still count.
            print(f"Skipped {name}: {get_first_line(error)}", file=sys.stderr)
    return peers


def main(data: str, model: str = "sasformer_b0") -> None:
    network, dataset = load_network(model), open_dataset(data)
    metadata = network.metadata
    prepare_uint8 = partial(preprocess_frame, size=metadata.size)
    prepare_float32 = partial(normalize_frame, metadata=metadata)
    batches = [
        prepare_float32(sample.load()[0])
        for sample in sample_evenly(dataset.get_split("train"), 100)
    ]
    candidates: dict[str, tuple[Callable[[Image], Any], Infer]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for precision in ("fp32", "int8"):
            path = Path(directory, f"{precision}.onnx")
            file = ModelFile.open(export_model(model, path, precision=precision, calib=data).path)
            backend = open_backend(file, "openvino")[1]
            candidates[f"edgeseg {precision}, OpenVINO"] = (
                lambda frame: [prepare_uint8(frame)],
                backend.infer,
            )
        peers = open_peers(export_baseline(model, Path(directory)), batches)
        candidates |= {name: (prepare_float32, infer) for name, infer in peers.items()}

    samples, times = dataset.get_split("val"), {name: list[float]() for name in candidates}
    for sample in sample_evenly(samples, ROUND_COUNT):
        for name, (prepare, infer) in candidates.items():
            batch = prepare(sample.load()[0])
            infer(batch)  # Untimed, since the previous candidate's threads may still be spinning.
            start = time.perf_counter()
            infer(batch)
            times[name].append(1000 * (time.perf_counter() - start))
    print("| Model | Validation mIoU | Median ms |\n|---|---|---|")
    for name, (prepare, infer) in candidates.items():

        def predict(frame: Image, prepare: Any = prepare, infer: Infer = infer) -> Any:
            return compute_mask(infer(prepare(frame))[0], get_size(frame))

        miou = score_predictor(
            SimpleNamespace(predict_mask=predict), samples, metadata.classes, DistributedContext()
        ).miou
        print(f"| {name} | {miou:.2f} | {statistics.median(times[name]):.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
