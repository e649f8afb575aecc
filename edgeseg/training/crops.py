"""The dataset of augmented training crops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from edgeseg.data.augmentation import AUGMENTATIONS, sample_random_crop
from edgeseg.data.checks.scan import SampleStatistics, scan_samples
from edgeseg.data.dataset import Sample
from edgeseg.data.labels.masks import Labels
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.distributed import DistributedContext
from edgeseg.imaging.preprocess import Image, get_size
from edgeseg.imaging.size import Size
from edgeseg.progress import ProgressCallback
from edgeseg.training.distillation.targets import (
    FEATURE_CHANNELS,
    TARGET_STRIDE,
    DistillationDataset,
    TeacherTargets,
    compute_target_grid,
    crop_teacher_targets,
)
from edgeseg.training.geometry import compute_scaled_size
from edgeseg.training.recipe import Recipe

CLASS_TARGETED_FRACTION = 0.5
MAX_UNLABELLED_FRACTION = 0.5
INSET_SIDE_RANGE = (0.3, 0.7)  # as fractions of the crop's sides
# Lower seeds are reserved for demos, tests and export checks.
FIRST_TRAINING_SCENE_SEED = 1_000_000


def scan_samples_distributed(
    samples: Sequence[Sample],
    class_count: int,
    context: DistributedContext,
    progress: ProgressCallback,
) -> list[SampleStatistics]:
    """Scan one shard of the samples in each process, and return the statistics of all, in order.

    Args:
        samples: the samples to scan.
        class_count: the number of classes.
        context: the processes that divide the samples between them.
        progress: called after each of this process's samples.
    """
    shards = context.gather_results(
        lambda: scan_samples(context.get_shard(samples), class_count, progress)
    )
    return [
        shards[index % context.world_size][index // context.world_size]
        for index in range(len(samples))
    ]


class Crop(NamedTuple):
    """One training example.

    Attributes:
        image: uint8 BGR, (height, width, 3).
        labels: int16 class indices or `IGNORE`, (height, width).
        teacher_targets: as `crop_teacher_targets` returns them, or with no channels without a
            teacher.
    """

    image: Image
    labels: Labels
    teacher_targets: NDArray[np.float32]


class CropSource(NamedTuple):
    """The sample that a crop is taken from."""

    sample: Sample
    teacher_targets: TeacherTargets | None = None
    target_class_index: int | None = None  # the class to position the crop on


class CropDataset(Dataset[Crop]):
    """An unbounded sequence of crops. A crop depends only on its index and the recipe.

    Args:
        samples: the labelled training samples.
        pixel_counts: the number of pixels of each class, (samples, classes).
        input_size: the model's input size, which sets the scale of the crops.
        crop_size: the size of each crop.
        recipe: the seed, and the sampling and augmentation settings.
        distillation_data: the teacher's targets and the unlabelled frames, if there is a teacher.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        pixel_counts: NDArray[np.int64],
        input_size: Size,
        crop_size: Size,
        recipe: Recipe,
        distillation_data: DistillationDataset | None = None,
    ) -> None:
        self.samples, self.pixel_counts, self.recipe = samples, pixel_counts, recipe
        self.input_size = input_size
        self.crop_size = crop_size
        self.distillation_data = distillation_data
        self._labelled_targets = distillation_data.labelled_targets if distillation_data else {}
        self._augmentation = replace(AUGMENTATIONS[recipe.augmentation], has_flips=recipe.flip)
        class_totals = pixel_counts.sum(0)
        rarity = (class_totals > 0) / np.sqrt(np.maximum(class_totals, 1))
        self.class_probabilities = rarity / rarity.sum()

    def __getitem__(self, crop_index: int) -> Crop:
        rng = np.random.default_rng((self.recipe.seed, crop_index))
        crop = self._extract_crop(self._select_source(crop_index, rng), self.crop_size, rng)
        if rng.random() < self.recipe.insets:
            self._add_inset(crop, rng)
        return crop

    def _select_source(self, crop_index: int, rng: np.random.Generator) -> CropSource:
        recipe, distillation_data = self.recipe, self.distillation_data
        if rng.random() < recipe.synthetic:
            return CropSource(SyntheticScene(FIRST_TRAINING_SCENE_SEED + int(rng.integers(2**31))))
        if distillation_data and (unlabelled_count := len(distillation_data.unlabelled)):
            index = int(rng.integers(unlabelled_count))
            unlabelled_fraction = unlabelled_count / (unlabelled_count + len(self.samples))
            if rng.random() < min(MAX_UNLABELLED_FRACTION, unlabelled_fraction):
                return CropSource(
                    distillation_data.unlabelled[index], distillation_data.unlabelled_targets[index]
                )
        if recipe.balance_classes and rng.random() < CLASS_TARGETED_FRACTION:
            return self._select_rare_class_source(rng)
        epoch, position = divmod(crop_index, len(self.samples))
        index = int(_get_epoch_permutation(len(self.samples), recipe.seed, epoch)[position])
        return CropSource(self.samples[index], self._labelled_targets.get(index))

    def _select_rare_class_source(self, rng: np.random.Generator) -> CropSource:
        # Every class has the same weight in mIoU, but uniform crops seldom contain the rare ones.
        class_index = int(rng.choice(len(self.class_probabilities), p=self.class_probabilities))
        sample_weights = np.sqrt(self.pixel_counts[:, class_index])
        index = int(rng.choice(len(sample_weights), p=sample_weights / sample_weights.sum()))
        return CropSource(self.samples[index], self._labelled_targets.get(index), class_index)

    def _extract_crop(self, source: CropSource, size: Size, rng: np.random.Generator) -> Crop:
        image, labels = source.sample.load()
        frame_size = get_size(image)
        scaled_size = compute_scaled_size(frame_size, self.input_size, self.recipe.windows)
        image, labels, affine_matrix = sample_random_crop(
            image, labels, scaled_size, size, self._augmentation, rng, source.target_class_index
        )
        if source.teacher_targets is not None:
            return Crop(
                image,
                labels,
                crop_teacher_targets(source.teacher_targets, frame_size, affine_matrix, size),
            )
        channel_count = (
            len(self.class_probabilities) + FEATURE_CHANNELS + 1 if self.distillation_data else 0
        )
        return Crop(
            image, labels, np.zeros((channel_count, *compute_target_grid(labels.shape)), np.float32)
        )

    def _add_inset(self, crop: Crop, rng: np.random.Generator) -> None:
        """Paste a region of another sample, so that rare classes appear in varied contexts."""
        cell_counts = np.array(self.crop_size) // TARGET_STRIDE
        extent = np.ceil(cell_counts * rng.uniform(*INSET_SIDE_RANGE, 2)).astype(int)
        corner = rng.integers(cell_counts - extent + 1)
        inset = self._extract_crop(
            self._select_rare_class_source(rng), Size(*(TARGET_STRIDE * extent).tolist()), rng
        )
        (left, top), (right, bottom) = corner, corner + extent
        crop.teacher_targets[:, top:bottom, left:right] = inset.teacher_targets
        box = np.s_[
            TARGET_STRIDE * top : TARGET_STRIDE * bottom,
            TARGET_STRIDE * left : TARGET_STRIDE * right,
        ]
        crop.image[box], crop.labels[box] = inset.image, inset.labels


@lru_cache(maxsize=2)
def _get_epoch_permutation(sample_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng((seed, epoch, 1)).permutation(sample_count)
