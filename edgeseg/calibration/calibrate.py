"""From frames to a range and a sensitivity for every layer that gains from INT8."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from edgeseg.calibration.layers import Watcher, find_layers, watching
from edgeseg.calibration.observers import OBSERVERS, Histogram
from edgeseg.calibration.quantizers import QuantizationParameters
from edgeseg.calibration.sensitivity import measure_effects
from edgeseg.calibration.simulation import build_fake_quantized_network
from edgeseg.calibration.smoothing import choose_exponents, find_norm_groups
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import Calibration
from edgeseg.models.network import Network
from edgeseg.models.predictor import predict_logits
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.sampling import sample_evenly

AUTO = "auto"  # for each tensor, the observer whose range changes the network's answer least
SENSITIVITY_FRAMES = 8


def get_layer_parameters(
    calibration: Calibration, excluded_layers: Collection[str] = ()
) -> dict[str, QuantizationParameters]:
    """Return the quantization parameters of each calibrated layer not in `excluded_layers`."""
    return {
        name: QuantizationParameters(top, calibration.bias_corrections.get(name))
        for name, top in calibration.ranges.items()
        if name not in excluded_layers
    }


def calibrate_network(
    rewritten: Network,
    frames: Sequence[Image],
    observer: str = AUTO,
    progress: ProgressCallback = ignore_progress,
) -> Calibration:
    """`frames` are at the network's size."""
    layers = {name: layer for name, layer in find_layers(rewritten).items() if layer.gains}
    inputs = list(dict.fromkeys(layer.input_of for layer in layers.values()))
    peaks: dict[str, Tensor] = {}

    def note_peaks(name: str, source: Tensor, _: Tensor) -> None:
        found = source.abs().flatten(0, -2).amax(0)
        peaks[name] = torch.maximum(peaks.get(name, found), found)

    _watch(rewritten, inputs, note_peaks, _counted(frames, "Finding outliers", progress))
    smoothing = {}
    for norm, readers in find_norm_groups(rewritten).items():
        if quantised := [name for name in readers if name in layers]:
            shared = layers[quantised[0]].input_of
            weights = [rewritten.get_parameter(f"{name}.weight") for name in quantised]
            if any(exponents := choose_exponents(peaks[shared], weights)):
                smoothing[norm] = exponents
                peaks[shared] /= 2.0 ** peaks[shared].new_tensor(exponents)
    smoothed = build_fake_quantized_network(rewritten, smoothing, {})

    histograms = {name: Histogram(peaks[name].max().item()) for name in inputs}
    counted = _counted(frames, "Calibrating", progress)
    _watch(smoothed, inputs, lambda name, source, _: histograms[name].add(source), counted)
    tried = list(OBSERVERS) if observer == AUTO else [observer]
    ranges = {name: list(map(histograms[name].range, tried)) for name in inputs}

    counted = _counted(sample_evenly(frames, SENSITIVITY_FRAMES), "Ranking layers", progress)
    candidates = {name: ranges[layer.input_of] for name, layer in layers.items()}
    effects = measure_effects(smoothed, candidates, counted)
    totals = {name: torch.zeros(len(tried)) for name in inputs}
    for name, layer in layers.items():
        totals[layer.input_of] += torch.tensor(
            [effects[name][top].divergence for top in candidates[name]]
        )
    best = {name: int(totals[layer.input_of].argmin()) for name, layer in layers.items()}
    tops = {name: candidates[name][index] for name, index in best.items()}
    return Calibration(
        smoothing,
        tops,
        {name: effects[name][top].bias_correction() for name, top in tops.items()},
        {name: tried[index] for name, index in best.items()},
        {name: effects[name][top].divergence for name, top in tops.items()},
        len(frames),
    )


def _counted(frames: Sequence[Image], task: str, progress: ProgressCallback) -> Iterator[Image]:
    for index, frame in enumerate(frames):
        progress(task, index, len(frames))
        yield frame


def _watch(network: Network, names: list[str], watch: Watcher, frames: Iterable[Image]) -> None:
    with watching(network, names, watch):
        for frame in frames:
            predict_logits(network, frame)
