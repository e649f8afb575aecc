"""The INT8 stage, which calibrates a network and searches for the layers to keep in FP16.

An export runs this stage, and so does the end of a training run.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from edgeseg.calibration.accuracy import DEFAULT_MAX_DROP, AccuracyEvaluator, HeldOutSample
from edgeseg.calibration.calibrate import AUTO_OBSERVER, calibrate_network
from edgeseg.calibration.config import (
    create_quantization_config,
    get_int8_parameters,
    require_matching_config,
)
from edgeseg.calibration.layers import Layer, compute_int8_fraction, find_layers
from edgeseg.calibration.search import search_fp16_layers
from edgeseg.calibration.simulation import build_fake_quantized_network
from edgeseg.errors import BackendUnavailableError
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import AccuracyResult, Calibration, QuantizationConfig
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.network import Network
from edgeseg.models.predictor import Predictor
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.backends.registry import BACKENDS
from edgeseg.runtime.latency import measure_latencies
from edgeseg.runtime.result import MaskPredictor
from edgeseg.runtime.segmenter import Segmenter

if TYPE_CHECKING:  # Training traces nothing, and must not wait for onnxscript to import.
    from edgeseg.export.traced_model import TracedModel

PYTORCH_DESCRIPTION = "pytorch in fp32"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Int8Report:
    """The measurements of an INT8 export. Its field names are the keys of the JSON report."""

    source: str  # where the ranges and the scores came from
    max_drop: float
    plan: QuantizationConfig
    share: float  # the percentage of the layers' multiply-accumulates that are in INT8
    fp16: AccuracyResult | None  # None without held-out frames
    fp16_ran_on: str  # the back end and its precision, since a CPU computes in a wider type
    before_qat: float | None  # the validation mIoU before quantization-aware training
    latency_ms: dict[str, dict[str, float]]  # by back end, then by precision
    file_bytes: dict[str, int]  # by precision
    # Set where no frames were given, and the recorded accuracy does not apply.
    synthetic_verdict: AccuracyResult | None


class Int8Stage:
    """Produces the INT8 configuration of one network.

    First call `calibrate`, `use_calibration` or `load_config`, which set `config`. Then call
    `search_layers` or `record_accuracy`, which update it.

    Args:
        network: the float network, in evaluation mode.
        rewritten: the result of `rewrite_network(network)`.
        max_drop: the accuracy budget, in mIoU points.
        progress: called with the task, the completed amount and the total.
    """

    config: QuantizationConfig
    source: str  # where `config` came from, for the report

    def __init__(
        self,
        network: Network,
        rewritten: Network,
        max_drop: float = DEFAULT_MAX_DROP,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self.network, self._rewritten = network, rewritten
        self.max_drop, self._progress = max_drop, progress
        self.evaluator: AccuracyEvaluator | None = None  # None until held-out samples are given

    @cached_property
    def _layers(self) -> dict[str, Layer]:
        return find_layers(self._rewritten)

    @property
    def int8_fraction(self) -> float:
        """The fraction of the layers' multiply-accumulates that `config` keeps in INT8."""
        return compute_int8_fraction(self._layers, get_int8_parameters(self.config))

    def calibrate(self, frames: Sequence[Image], observer: str = AUTO_OBSERVER) -> None:
        """Measure new ranges with `observer` on `frames`, which are uint8 BGR at the input size."""
        with _log_duration("INT8 calibration"):
            calibration = calibrate_network(self._rewritten, frames, observer, self._progress)
        self.use_calibration(calibration)

    def use_calibration(self, calibration: Calibration) -> None:
        """Quantize every layer of `calibration`, with its ranges."""
        self.config = create_quantization_config(self.network, calibration)
        self.source = f"{calibration.frame_count} frames"

    def load_config(self, model_path: Path | None) -> None:
        """Use the configuration in the model file `model_path`, or the checkpoint's if None."""
        stored = (ModelFile.open(model_path) if model_path else self.network).metadata.quantization
        self.config = require_matching_config(stored, self.network, model_path or "The checkpoint")
        self.source = f"the ranges in {'an earlier export' if model_path else 'the checkpoint'}"

    def restrict_to_graph(self, traced: "TracedModel") -> None:
        """Remove from `config` the layers that `traced` lacks or keeps in FP32."""
        calibration = self.config.calibration.select_layers(traced.get_quantizable_layers())
        self.config = structs.replace(self.config, calibration=calibration)

    def search_layers(
        self, held_out: Sequence[HeldOutSample], traced: "TracedModel | None" = None
    ) -> None:
        """Keep the fewest layers in FP16 that meet `max_drop`, and record the accuracy in `config`.

        It does not raise if the budget cannot be met, so that a training run can still end.

        Args:
            held_out: the samples to score on, which calibration has not used.
            traced: if given, each candidate is scored as a model file on a CPU back end. Otherwise
                it is simulated in PyTorch on the network's device, which needs no tracing.
        """
        with _log_duration("The INT8 search"):
            output = traced.output if traced else "logits"
            self.evaluator = AccuracyEvaluator(self.network, held_out, self._progress, output)
            config = structs.replace(self.config, input_size=str(self.network.metadata.size))
            measure_accuracy = partial(self._measure_accuracy, self.evaluator, traced)
            self.config = search_fp16_layers(config, self._layers, measure_accuracy, self.max_drop)

    def record_accuracy(self, held_out: Sequence[HeldOutSample]) -> None:
        """Record in `config` its simulated accuracy on `held_out`, and move no layer to FP16."""
        with _log_duration("Scoring INT8"):
            self.evaluator = AccuracyEvaluator(self.network, held_out, self._progress)
            accuracy = self._measure_accuracy(self.evaluator, None, self.config)
        self.config = structs.replace(self.config, accuracy=accuracy)

    def build_smoothed_network(self) -> Network:
        """Return the network to trace: rewritten and smoothed, but still in floating point."""
        return build_fake_quantized_network(self._rewritten, self.config.calibration.smoothing, {})

    def build_simulated_network(self, config: QuantizationConfig | None = None) -> Network:
        """Return the network fake-quantized under `config`, which defaults to this stage's."""
        config = config or self.config
        return build_fake_quantized_network(
            self._rewritten, config.calibration.smoothing, get_int8_parameters(config)
        )

    @contextmanager
    def open_predictor(
        self, file: ModelFile | None, config: QuantizationConfig | None
    ) -> Iterator[tuple[MaskPredictor, str]]:
        """Yield a predictor, and the name and precision of its back end.

        Args:
            file: runs on the first usable CPU back end, which needs no engine build.
            config: is simulated in PyTorch if `file` is None or no CPU back end is installed. If
                it is None too, the float network runs.
        """
        windows = self.evaluator.windows if self.evaluator else None
        for backend, spec in BACKENDS.items():
            if file is None or spec.uses_gpu:
                continue
            try:
                segmenter = Segmenter(file, backend, windows=windows or False)
            except BackendUnavailableError:
                continue
            with segmenter:
                yield segmenter, f"{backend} in {segmenter.precision}"
            return
        network = self.build_simulated_network(config) if config else self._rewritten
        yield Predictor(network, windows), PYTORCH_DESCRIPTION

    def build_report(
        self,
        traced: "TracedModel",
        file: ModelFile,
        backends: Iterable[str],
        synthetic_accuracy: AccuracyResult | None,
    ) -> Int8Report:
        """Compare the INT8 file with an FP16 one in accuracy, latency and size.

        Args:
            traced: the graph that `file` was built from.
            file: the verified INT8 model file.
            backends: the names of the back ends to time both files on.
            synthetic_accuracy: the result of `check_budget_without_frames`.
        """
        files = {"int8": file, "fp16": traced.build_model_file("fp16")}
        fp16_accuracy, fp16_backend = None, PYTORCH_DESCRIPTION
        if self.evaluator:
            with self.open_predictor(files["fp16"], None) as (predictor, fp16_backend):
                fp16_accuracy = self.evaluator.measure_accuracy(predictor, "Scoring FP16")
        self._progress("Timing INT8 against FP16", 0, None)
        return Int8Report(
            source=self.source,
            max_drop=self.max_drop,
            plan=self.config,
            share=100 * self.int8_fraction,
            fp16=fp16_accuracy,
            fp16_ran_on=fp16_backend,
            before_qat=self.network.metadata.miou_before_qat,
            latency_ms={
                backend: measure_latencies(files, backend, self._progress)
                for backend in backends
                if backend != "pytorch"  # It has no INT8 kernels, and runs both files alike.
            },
            file_bytes={precision: len(files[precision].content) for precision in files},
            synthetic_verdict=synthetic_accuracy,
        )

    def _measure_accuracy(
        self, evaluator: AccuracyEvaluator, traced: "TracedModel | None", config: QuantizationConfig
    ) -> AccuracyResult:
        file = None
        if traced:
            file = traced.build_model_file("int8", get_int8_parameters(config), skip_probe=True)
        with self.open_predictor(file, config) as (predictor, _):
            task = f"Scoring INT8 with {len(config.fp16_layers)} layers in FP16"
            return evaluator.measure_accuracy(predictor, task)


@contextmanager
def _log_duration(task: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    log.info("%s took %.1f seconds.", task, time.perf_counter() - start_time)
