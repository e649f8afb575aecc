"""Intersection over union (IoU) and pixel accuracy, for training, evaluation and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgeseg.data.labels.masks import IGNORE, Labels
from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Mask


@dataclass(frozen=True)
class Scores:
    """The accuracy of a set of masks, in percent.

    Args:
        miou: The mean of the values in `per_class` that are not None.
        pixel_accuracy: The percentage of labelled pixels that are predicted correctly.
        per_class: The IoU by class name, or None if a class is neither labelled nor predicted.
        images: The number of images that were scored.
    """

    miou: float
    pixel_accuracy: float
    per_class: dict[str, float | None]
    images: int


class IouAccumulator:
    """Sums the correct, predicted and labelled pixels of each class over images.

    Args:
        classes: The class names, in index order.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.image_count = 0
        # The rows are the correct, the predicted and the labelled pixels.
        self._pixel_counts = np.zeros((3, len(classes)), np.float64)

    def update(self, prediction: Mask, labels: Labels) -> None:
        """Add one image. Its unlabelled pixels are not counted.

        Args:
            prediction: Integer class indices, (height, width).
            labels: int16 class indices or IGNORE, (height, width).
        """
        is_labelled = labels != IGNORE
        predicted, actual = prediction[is_labelled], labels[is_labelled]
        for row, class_indices in enumerate((actual[predicted == actual], predicted, actual)):
            self._pixel_counts[row] += np.bincount(class_indices, minlength=len(self.classes))
        self.image_count += 1

    def update_expected(self, prediction: Mask, probabilities: NDArray[np.floating]) -> None:
        """Add one image's expected counts, as if its labels were drawn from `probabilities`.

        Args:
            prediction: Integer class indices, (height, width).
            probabilities: Float, (classes, height, width), with a sum of 1 at each pixel.
        """
        class_count, predicted = len(self.classes), prediction.ravel().astype(np.intp)
        flat_probabilities = probabilities.reshape(class_count, -1).astype(np.float64)
        correct_probabilities = flat_probabilities[predicted, np.arange(len(predicted))]
        self._pixel_counts[0] += np.bincount(predicted, correct_probabilities, class_count)
        self._pixel_counts[1] += np.bincount(predicted, minlength=class_count)
        self._pixel_counts[2] += flat_probabilities.sum(1)
        self.image_count += 1

    @property
    def predicted_pixel_counts(self) -> NDArray[np.float64]:
        """The number of pixels that were predicted as each class, (classes,)."""
        return self._pixel_counts[1]

    @property
    def labelled_pixel_counts(self) -> NDArray[np.float64]:
        """The number of pixels that are labelled as each class, (classes,)."""
        return self._pixel_counts[2]

    def merge(self, other: "IouAccumulator") -> None:
        """Add the counts of `other`, which has the same classes."""
        self._pixel_counts += other._pixel_counts
        self.image_count += other.image_count

    def compute_metrics(self) -> Scores:
        """Return the scores of all images so far. Raise EdgesegError if no pixel is labelled."""
        correct, predicted, actual = self._pixel_counts
        if not actual.any():
            raise EdgesegError(
                f"There is nothing to score: every pixel of the {self.image_count} image(s) is "
                "marked as unlabelled.",
                "Use images that have labels.",
            )
        ious = [
            float(100 * intersection / union) if union else None
            for intersection, union in zip(correct, predicted + actual - correct, strict=True)
        ]
        return Scores(
            miou=float(np.mean([iou for iou in ious if iou is not None])),
            pixel_accuracy=float(100 * correct.sum() / actual.sum()),
            per_class=dict(zip(self.classes, ious, strict=True)),
            images=self.image_count,
        )
