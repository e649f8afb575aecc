"""What a model loses against the float one, on images that calibration has not seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from edgeseg.data.dataset import FileSample
from edgeseg.evaluation.metrics import IouAccumulator
from edgeseg.imaging.preprocess import Image, Mask, get_size, preprocess_frame
from edgeseg.imaging.windows import Windows
from edgeseg.model_file.metadata import AccuracyResult
from edgeseg.models.network import Network
from edgeseg.models.predictor import Predictor, predict_logits
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.postprocess import compute_mask
from edgeseg.runtime.result import MaskPredictor

DEFAULT_MAX_DROP = 0.5
MIN_PIXELS = 100  # for a class to count in the mean
# The IoU of a class with fewer pixels moves by chance, by up to NOISE / sqrt(pixels) points.
STEADY_PIXELS, NOISE = 10_000, 200
MAX_PROBABILITIES = 2**20  # kept for each unlabelled frame


class UnlabeledFrame(NamedTuple):
    name: str
    image: Image  # at the model's size


class AccuracyEvaluator:
    """Scores whatever makes masks, beside `network`. Its frames are all labelled, or none is."""

    def __init__(
        self,
        network: Network,
        held_out: Sequence[FileSample | UnlabeledFrame],
        progress: ProgressCallback = ignore_progress,
        output: str = "logits",
    ) -> None:
        """`output` is that of the graphs to be judged."""
        self.held_out, self._classes, self._progress = held_out, network.metadata.classes, progress
        self.is_labelled = not isinstance(held_out[0], UnlabeledFrame)
        self.windows: Windows | None = network.metadata.windows if self.is_labelled else None
        values = len(self._classes) * math.prod(network.metadata.size)
        self._step = 1 if self.is_labelled else math.ceil(math.sqrt(values / MAX_PROBABILITIES))
        self._probabilities: list[NDArray[np.float16]] = []
        self._masks: list[Mask] = []
        self._reference, predictor = IouAccumulator(self._classes), Predictor(network, self.windows)
        for index, item in enumerate(held_out):
            progress("Scoring the float model", index, len(held_out))
            if isinstance(item, UnlabeledFrame):
                probabilities = self._thinned_probabilities(network, item.image)
                mask = probabilities.argmax(0).astype(np.int16)
                self._probabilities.append(probabilities.astype(np.float16))
                self._reference.update_expected(mask, self._probabilities[-1])
            else:
                image, labels = item.load()
                if output == "mask" and not self.windows:  # Its coarser edges are not INT8's doing.
                    small = predictor.predict_mask(preprocess_frame(image, network.metadata.size))
                    mask = compute_mask(small, get_size(image))
                else:
                    mask = predictor.predict_mask(image)
                self._reference.update(mask, labels)
            self._masks.append(self._thumbnail(mask))

    def _thinned_probabilities(self, network: Network, image: Image) -> NDArray[np.float32]:
        planes = torch.from_numpy(predict_logits(network, image))[:, None, None]
        step, grid = self._step, image.shape[:2]
        thinned = [
            functional.interpolate(plane, grid, mode="bilinear")[0, 0, ::step, ::step].clone()
            for plane in planes
        ]
        return torch.stack(thinned).softmax(0).numpy()

    @staticmethod
    def _thumbnail(mask: Mask) -> Mask:
        step = math.ceil(math.sqrt(mask.size / MAX_PROBABILITIES))
        return mask[::step, ::step].copy()

    def __call__(self, predictor: MaskPredictor, task: str) -> AccuracyResult:
        tally, differences = IouAccumulator(self._classes), []
        for index, item in enumerate(self.held_out):
            self._progress(task, index, len(self.held_out))
            if isinstance(item, UnlabeledFrame):
                mask = predictor.predict_mask(item.image)[:: self._step, :: self._step]
                tally.update_expected(mask, self._probabilities[index])
            else:
                image, labels = item.load()
                tally.update(mask := predictor.predict_mask(image), labels)
            differing = np.mean(self._thumbnail(mask) != self._masks[index])
            differences.append(round(differing.item(), 6))
        return self._verdict(tally, differences)

    def _verdict(self, tally: IouAccumulator, differences: list[float]) -> AccuracyResult:
        # A softmax gives every class some probability, so without labels the float masks count.
        counts = (
            self._reference.labelled_pixel_counts
            if self.is_labelled
            else self._reference.predicted_pixel_counts
        )
        pixels = {name: count for name, count in zip(self._classes, counts, strict=True) if count}
        before, after = (
            {name: ious[name] or 0.0 for name in pixels}
            for ious in (
                self._reference.compute_metrics().per_class,
                tally.compute_metrics().per_class,
            )
        )
        # The same classes for both: one stray pixel of an absent class must not move the mean.
        averaged = [name for name in pixels if pixels[name] >= min(MIN_PIXELS, counts.max())]
        losses = {name: before[name] - after[name] for name in pixels}
        watched = [
            name
            for name, count in pixels.items()
            if count >= min(STEADY_PIXELS, counts.max()) or losses[name] > NOISE / math.sqrt(count)
        ]
        return AccuracyResult(
            len(self.held_out),
            self.is_labelled,
            float(np.mean([before[name] for name in averaged])),
            float(np.mean([after[name] for name in averaged])),
            before,
            after,
            max(watched, key=losses.__getitem__),
            differences,
        )
