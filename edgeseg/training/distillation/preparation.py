"""Preparing a distillation run: fitting the teacher, and generating each frame's targets."""

import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from edgeseg.cache import read_entry, write_entry
from edgeseg.data.checks.scan import (
    StatisticsBySplit,
    get_most_common_size,
    scan_samples,
    stack_pixel_counts,
)
from edgeseg.data.dataset import Dataset, Sample
from edgeseg.data.unlabelled.recordings import find_recordings
from edgeseg.data.unlabelled.selection import (
    ScaledSizeFunction,
    UnlabelledFrame,
    select_unlabelled_frames,
)
from edgeseg.digest import compute_digest
from edgeseg.distributed import DistributedContext
from edgeseg.errors import EdgesegError
from edgeseg.evaluation.scoring import score_predictor
from edgeseg.files import PathLike
from edgeseg.model_file.training_state import RunInputs
from edgeseg.models.checkpoint import save_checkpoint
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.sampling import sample_evenly
from edgeseg.training.distillation.targets import serialize_distillation_dataset
from edgeseg.training.distillation.teacher import Teacher
from edgeseg.training.distillation.teacher_cache import CachedTeacher
from edgeseg.training.loss import compute_class_weights
from edgeseg.training.run_directory import RunDirectory
from edgeseg.training.validation import record_scores

MAX_FITTING_BYTES = 3 * 2**30  # for the encoder's features, which stay in memory during the fit
MAX_TARGET_BYTES = 2**30
MAX_UNLABELLED_FRAMES = 1000
MAX_SCORED_IMAGES = 34

log = logging.getLogger(__name__)


@dataclass
class DistillationPreparer:
    """Produces the `DistillationDataset` of a run. Only rank 0 loads the teacher.

    Args:
        encoder: the directory or Hugging Face id of the teacher's encoder.
        unlabelled: the paths of unlabelled videos, bags, images or directories.
        topic: the image topic, for a bag that has several.
        dataset: the labelled dataset.
        statistics: the scan of its train and val splits.
        get_scaled_size: maps a frame's size to the size that it is scaled to for the student.
        has_flips: whether the teacher is fitted on mirrored crops too.
        progress: called during each stage.
    """

    encoder: PathLike
    unlabelled: PathLike | Sequence[PathLike]
    topic: str | None
    dataset: Dataset
    statistics: StatisticsBySplit

    get_scaled_size: ScaledSizeFunction
    has_flips: bool
    progress: ProgressCallback

    def extend_run_inputs(self, inputs: RunInputs) -> RunInputs:
        """Return `inputs` with the digests of the teacher's name and the unlabelled paths.

        Their contents are not needed, since a resumed run reads the targets from its own directory.
        """
        return structs.replace(
            inputs,
            teacher_digest=compute_digest([str(self.encoder)]),
            unlabelled_digest=compute_digest([*map(str, self._paths), self.topic]),
        )

    def check_inputs(self, run_directory: RunDirectory) -> None:
        """Load the teacher and the frames of a new run, before it writes to `run_directory`."""
        if not run_directory.has_existing_run:
            with self._wrap_memory_errors():
                _ = self._teacher, self._frames

    def prepare_dataset(self, run_directory: RunDirectory) -> bytes:
        """Return the serialized dataset, which stays in `run_directory` until the run ends."""
        if not (content := read_entry(run_directory.distillation_data)):
            with self._wrap_memory_errors():
                content = self._generate_targets(run_directory)
            write_entry(run_directory.distillation_data, content)
        return content

    @contextmanager
    def _wrap_memory_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise EdgesegError(
                "The GPU has too little memory for "
                f"{format_parameter('teacher', str(self.encoder))}.",
                "Use a smaller teacher, or stop the other processes that use the GPU.",
            ) from error

    @property
    def _paths(self) -> Sequence[PathLike]:
        paths = self.unlabelled
        return [paths] if isinstance(paths, str | os.PathLike) else paths

    @cached_property
    def _teacher(self) -> Teacher:
        scaled_size = self.get_scaled_size(get_most_common_size(self.statistics["train"]))
        return Teacher(self.encoder, self.dataset, scaled_size, self.has_flips)

    @property
    def _max_target_count(self) -> int:
        """The number of frames whose targets fit in `MAX_TARGET_BYTES`."""
        return MAX_TARGET_BYTES // (np.float16().nbytes * math.prod(self._teacher.target_shape))

    @cached_property
    def _frames(self) -> list[UnlabelledFrame]:
        dataset, progress = self.dataset, self.progress
        recordings = [
            recording for path in self._paths for recording in find_recordings(path, dataset)
        ]
        if not recordings:
            return []
        test_statistics = scan_samples(
            dataset.splits.get("test", []), len(dataset.classes), progress
        )
        statistics = {**self.statistics, "test": test_statistics}
        max_count = min(MAX_UNLABELLED_FRAMES, self._max_target_count // 2)
        return select_unlabelled_frames(
            recordings, self.topic, statistics, self.get_scaled_size, max_count, progress
        )

    def _generate_targets(self, run_directory: RunDirectory) -> bytes:
        start_time, dataset, progress = time.monotonic(), self.dataset, self.progress
        samples = dataset.get_split("train")
        pixel_counts = stack_pixel_counts(self.statistics["train"])
        sample_indices = select_class_balanced_indices(
            pixel_counts, self._max_target_count - len(self._frames)
        )
        fitting_indices = select_class_balanced_indices(
            pixel_counts[sample_indices], MAX_FITTING_BYTES // self._teacher.feature_byte_count
        )
        if len(fitting_indices) < len(samples):
            log.info(
                "Of %d training images, the teacher is fitted on %d and gives targets for %d.",
                len(samples),
                len(fitting_indices),
                len(sample_indices),
            )
        labelled = [samples[index] for index in sample_indices]
        class_weights = compute_class_weights(pixel_counts.sum(0))
        teacher = CachedTeacher(
            self._teacher, [labelled[index] for index in fitting_indices], class_weights, progress
        )
        target_samples: list[Sample] = [*labelled, *self._frames]
        targets = np.empty((len(target_samples), *self._teacher.target_shape), np.float16)
        for index, sample in enumerate(target_samples):
            targets[index] = teacher.get_targets(sample.load()[0])
            progress("Generating the teacher's targets", index + 1, len(target_samples))
        validation_samples = sample_evenly(dataset.get_split("val"), MAX_SCORED_IMAGES)
        scores = score_predictor(
            teacher, validation_samples, dataset.classes, DistributedContext(), progress
        )
        teacher.evict_targets(self._max_target_count + MAX_SCORED_IMAGES)
        network = self._teacher.network
        network.metadata = replace(network.metadata, input_range=dataset.input_range)
        record_scores(network, scores)
        save_checkpoint(network, run_directory.teacher)
        log.info(
            "The teacher scores %.1f mIoU on %d validation images. It took %.1f minutes.",
            scores.miou,
            scores.images,
            (time.monotonic() - start_time) / 60,
        )
        return serialize_distillation_dataset(sample_indices, self._frames, targets)


def select_class_balanced_indices(pixel_counts: NDArray[np.int64], max_count: int) -> list[int]:
    """Return the sorted indices of a subset of the images that covers every class.

    Up to half are the images with the most pixels of each class. The rest are evenly spaced.

    Args:
        pixel_counts: the number of pixels of each class, (images, classes).
        max_count: the maximum number of indices.
    """
    ranked = np.argsort(-pixel_counts, 0, kind="stable")  # (rank, class)
    ranked_indices = ranked[np.take_along_axis(pixel_counts, ranked, 0) > 0]
    selected = set(list(dict.fromkeys(ranked_indices.tolist()))[: max_count // 2])
    others = [index for index in range(len(pixel_counts)) if index not in selected]
    return sorted([*selected, *sample_evenly(others, max_count - len(selected))])
