"""Run an export beside PyTorch before it is kept."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from edgeseg.calibration.accuracy import DEFAULT_MAX_DROP
from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.imaging.preprocess import Image, Mask
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.network import Network
from edgeseg.models.predictor import predict_logits
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.registry import BACKENDS
from edgeseg.runtime.segmenter import Segmenter
from edgeseg.runtime.upsample import Float32Array, upsample_argmax

# ONNX Runtime's TensorRT provider would take minutes to build a second engine of the same graph.
CHECKED = [name for name in BACKENDS if name != "onnxruntime-tensorrt"]
MIN_AGREEMENT = {"fp32": 99.9, "fp16": 99.9, "int8": 99.0}  # percent of pixels
MIN_INT8_LOWER_BOUND = 90.0  # however large the accuracy budget is
# Rounding must be free to decide between classes that PyTorch itself hardly tells apart, as it
# does in a barely trained model. The margin is a share of the logits' deviation between classes.
TIE_MARGIN = {"fp32": 0.0, "fp16": 0.05, "int8": 0.1}
BF16_TIE_MARGIN = 0.15  # A CPU that runs FP16 parts in BF16 rounds eight times as coarsely.


class Reference:
    """The logits and masks of `network` for `frames`, which are at its size."""

    def __init__(self, network: Network, frames: Sequence[Image]) -> None:
        self._logits = [predict_logits(network, frame) for frame in frames]
        size = network.metadata.size
        self.masks = np.stack([upsample_argmax(logits, size) for logits in self._logits])

    def compute_agreement(self, masks: Iterable[Mask], tie_margin: float) -> float:
        """Return the percentage of pixels with the reference's class, or one tied with it."""
        gaps = np.stack(list(map(_shortfall, self._logits, masks, self.masks)))
        return float(100 * np.mean(gaps <= tie_margin))


def verify(
    file: ModelFile,
    network: Network,
    frames: Sequence[Image],
    progress: ProgressCallback,
    rounded: Network | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
) -> dict[str, float]:
    """Return the percentage of pixels on which each usable back end agrees with `network`.

    Raises EdgesegError if a back end agrees too little, or none is usable.

    Args:
        file: the export.
        network: the float model.
        frames: images at the model's size.
        progress: called with the task, the completed amount and the total.
        rounded: INT8 simulated in PyTorch, which the caller has held to the accuracy budget.
        max_drop: that budget, in points of mIoU.
    """
    precision, reference = str(file.metadata.precision), Reference(network, frames)
    simulation = Reference(rounded, frames) if rounded else None
    min_agreement, agreements = MIN_AGREEMENT[precision], {}
    if simulation:
        min_agreement -= 2 * (
            100 - reference.compute_agreement(simulation.masks, TIE_MARGIN["int8"])
        )
    # That allowance has no limit, so trained weights also have a fixed lower bound.
    lower_bound = float(np.clip(100 - 2 * max_drop, MIN_INT8_LOWER_BOUND, MIN_AGREEMENT["int8"]))
    for index, backend in enumerate(CHECKED):
        progress("Comparing with PyTorch", index, len(CHECKED))
        try:
            segmenter = Segmenter(file, backend, windows=False, progress=progress)
        except BackendUnavailableError:
            continue
        with segmenter:
            masks = np.stack([result.mask for result in segmenter.map(frames)])
        agreements[backend] = float(100 * np.mean(masks == reference.masks))
        tie_margin = BF16_TIE_MARGIN if "bf16" in segmenter.precision else TIE_MARGIN[precision]
        agreement = reference.compute_agreement(masks, tie_margin)
        _require_agreement(agreement, min_agreement, precision, backend)
        if simulation and agreement < lower_bound and not file.metadata.has_random_weights:
            agreement = max(agreement, simulation.compute_agreement(masks, tie_margin))
            _require_agreement(agreement, lower_bound, precision, backend)
    if not agreements:
        raise EdgesegError(
            "No back end can check the export. Install edgeseg with the [cpu] extra."
        )
    return agreements


def _require_agreement(actual: float, minimum: float, precision: str, backend: str) -> None:
    if actual < minimum:
        raise EdgesegError(
            f"The {precision} export agrees with PyTorch on {actual:.2f}% of pixels on {backend}, "
            f"and needs {minimum:.2f}%. Nothing was written. This is a fault in edgeseg or in that "
            "back end: please report it."
        )


def _shortfall(logits: Float32Array, chosen: Mask, expected: Mask) -> Float32Array:
    """How far below the expected class the chosen one scores, in deviations between classes."""
    gap = np.zeros(chosen.shape, np.float32)
    for label in np.union1d(chosen, expected):
        plane = cv2.resize(logits[label], chosen.shape[::-1])
        gap += plane * (expected == label) - plane * (chosen == label)
    return gap / max(logits.std(0).mean(), 1e-12)
