"""From a checkpoint to a checked model file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeseg.arguments import require_nonempty
from edgeseg.calibration.accuracy import DEFAULT_MAX_DROP
from edgeseg.calibration.calibrate import AUTO
from edgeseg.calibration.config import get_int8_parameters
from edgeseg.calibration.frames import CHECK_FRAMES, select_frames
from edgeseg.calibration.observers import OBSERVERS
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import EdgesegError
from edgeseg.export.checks.agreement import MIN_AGREEMENT, verify
from edgeseg.export.int8 import Int8Export, Int8Report
from edgeseg.export.outputs import get_default_path, open_outputs
from edgeseg.export.report_page import render_page
from edgeseg.export.rewrites import rewrite_network
from edgeseg.export.traced_model import TracedModel
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import InputRangeLike, parse_input_range
from edgeseg.imaging.size import Size
from edgeseg.model_file.onnx_file import ModelFile, is_model_file
from edgeseg.models.loading import RANDOM_WEIGHTS, load_network
from edgeseg.progress import ProgressCallback, ignore_progress

OUTPUTS = ("logits", "mask")
MAX_BATCH = 32


@dataclass(frozen=True)
class ExportReport:
    path: Path
    engine: Path | None
    page: Path | None
    precision: str
    size: Size
    checked_on: str
    agreement: dict[str, float]  # percent of pixels with PyTorch's class, by back end
    kept_in_fp32: int  # operations that would overflow FP16
    int8: Int8Report | None
    terms: str


def export_model(
    model: PathLike,
    path: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    encoder: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    precision: str = "fp32",
    calib: PathLike | None = None,
    max_drop: float | None = None,
    observer: str | None = None,
    report: PathLike | None = None,
    size: Size | str | None = None,
    output: str = "logits",
    batch: int = 1,
    input_range: InputRangeLike | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ExportReport:
    """Write a model file if it agrees with PyTorch, and its engine where TensorRT has a GPU.

    Args:
        model: an architecture, a checkpoint, or another library's model.
        path: the model file. By default it is in ./exports, and is named after the weights.
        weights: for an architecture, trained weights or "random".
        encoder: for random weights, a pretrained encoder.
        settings: for random weights, changes to the architecture.
        precision: "fp32", "fp16" or "int8".
        calib: images, a video or a data set; or an INT8 model file whose plan is reused.
        max_drop: the points of mIoU that INT8 may lose.
        observer: how activation ranges are chosen.
        report: an .html file for the INT8 report.
        size: the model's input, if not the trained size.
        output: "logits" or "mask".
        batch: the number of frames in each run.
        input_range: (low, high), "LOW:HIGH" or "auto", for 16-bit and float images. It applies to
            `calib`, and is stored in the model file. The default is the checkpoint's.
        overwrite: whether the outputs may replace files that edgeseg did not export.
        progress: called with the task, the completed amount and the total.
    """
    require_nonempty(path=path, calib=calib, observer=observer, report=report, size=size)
    _check_options(precision, output, batch)
    earlier = Path(calib) if calib and is_model_file(calib) else None
    _check_int8_options(
        precision, bool(calib) and not earlier, max_drop, observer, report or earlier
    )
    max_drop = DEFAULT_MAX_DROP if max_drop is None else max_drop
    parsed_range = parse_input_range(input_range)
    network = load_network(model, weights, encoder, settings)
    metadata = replace(network.metadata, input_range=parsed_range or network.metadata.input_range)
    dropped_windows = bool(size and metadata.windows)
    if size:  # It is the size for whole frames.
        size = Size.parse(size) if isinstance(size, str) else Size(*size)
        metadata = replace(metadata, size=size, windows=None)
    network.metadata, size = metadata, metadata.size
    network.config.check_size(size)
    required_model = None if path else metadata
    path = Path(path) if path else get_default_path(weights or model, network, precision)
    page = Path(report) if report else None
    inputs = [Path(source) for source in (model, weights, None if earlier else calib) if source]

    with open_outputs(path, page, inputs, overwrite, required_model) as outputs:
        frames = select_frames(calib, metadata, progress) if calib and not earlier else None
        streets = [SyntheticScene(seed, size).load()[0] for seed in range(CHECK_FRAMES)]
        check_frames = frames.for_checks(metadata) if frames else streets
        checked_on = f"{len(check_frames)} {'held-out frames' if frames else 'synthetic scenes'}"
        int8 = None
        if precision == "int8":
            int8 = Int8Export(network, frames, max_drop, progress)
            stored = metadata.quantization
            is_learnt = stored and stored.calibration.is_quantization_aware and not observer
            if (frames and not is_learnt) or (weights == RANDOM_WEIGHTS and not earlier):
                int8.calibrate(frames.calibration if frames else streets, observer or AUTO)
            else:
                int8.reuse(earlier)

        progress("Writing the graph", 0, None)
        draft = TracedModel(
            network, int8.smoothed() if int8 else rewrite_network(network), path, output, batch
        )
        if precision != "fp32":
            progress("Looking for FP16 overflow", 0, None)
            draft.find_overflow(check_frames)
        if int8:
            int8.fit_budget(draft)
            int8.check_without_frames(streets, dropped_windows)
        file = draft.build_model_file(precision, get_int8_parameters(int8.plan) if int8 else None)
        rounded = int8.simulated() if int8 else None
        agreement = verify(file, network, check_frames, progress, rounded, max_drop)
        proof = int8.prove(draft, file, agreement) if int8 else None

        check = file.metadata.check | {"frames": checked_on, "agreement": agreement}
        if proof:
            check |= {"latency_ms": proof.latency_ms, "int8_share": proof.share}
        metadata = replace(file.metadata, check=check, quantization=proof.plan if proof else None)
        if outputs.page and int8 and proof:
            with int8.predictor(file, proof.plan) as predictor:
                outputs.page.write_bytes(
                    render_page(network, proof, int8.judge, predictor).encode()
                )
        file = ModelFile.from_proto(path, file.parse_proto(), metadata)
        engine = outputs.write_model(file, "tensorrt" in agreement, progress)
    kept = len(draft.kept_in_fp32)
    return ExportReport(
        path, engine, page, precision, size, checked_on, agreement, kept, proof, metadata.terms
    )


def _check_options(precision: str, output: str, batch: int) -> None:
    if precision not in MIN_AGREEMENT:
        raise EdgesegError(f"'{precision}' is not one of: {', '.join(MIN_AGREEMENT)}.")
    if output not in OUTPUTS:
        raise EdgesegError(f"--output is one of: {', '.join(OUTPUTS)}. To name the file, use -o.")
    if not 1 <= batch <= MAX_BATCH:
        raise EdgesegError(f"--batch must be from 1 to {MAX_BATCH}, not {batch}.")


def _check_int8_options(
    precision: str, has_frames: bool, max_drop: float | None, observer: str | None, other: object
) -> None:
    if precision != "int8" and (max_drop is not None or observer or other):
        raise EdgesegError("--max-drop, --observer, --report and reused ranges are for --int8.")
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise EdgesegError(f"--max-drop is in points of mIoU, from 0 to 100, not {max_drop}.")
    if observer and observer not in (AUTO, *OBSERVERS):
        raise EdgesegError(f"--observer is one of: {', '.join([AUTO, *OBSERVERS])}.")
    if observer and not has_frames:
        raise EdgesegError("--observer chooses new ranges, so it needs --calib with frames.")
