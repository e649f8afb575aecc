"""Caching a teacher's fitted decoder and its targets in the user's cache directory."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import safetensors.torch
from torch import Tensor

from edgeseg import cache
from edgeseg.data.dataset import Sample
from edgeseg.digest import compute_digest
from edgeseg.imaging.preprocess import Image, Mask, get_size
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.postprocess import compute_mask
from edgeseg.training.distillation.targets import FEATURE_CHANNELS, TeacherTargets
from edgeseg.training.distillation.teacher import Teacher

MAX_CACHED_TEACHERS = 4


class CachedTeacher:
    """Fits a teacher or loads the cached fit, and caches its targets.

    Cache keys are digests of the content, so a changed image or label never gets a stale entry.

    Args:
        teacher: the teacher, which is fitted in place.
        samples: the labelled samples to fit it on.
        class_weights: the loss weight of each class.
        progress: called while the teacher is fitted.
    """

    def __init__(
        self,
        teacher: Teacher,
        samples: Sequence[Sample],
        class_weights: Tensor,
        progress: ProgressCallback,
    ) -> None:
        self._teacher = teacher
        self._features_by_image: dict[str, Tensor] = {}
        contents = (part for sample in samples for part in sample.load())
        self._directory = cache.get_cache_directory("teachers") / compute_digest(
            [teacher.digest, class_weights.numpy(), compute_digest(contents)]
        )
        self._decoder_entry = self._directory / "decoder"
        if saved := cache.read_entry(self._decoder_entry):
            teacher.fitted_modules.load_state_dict(safetensors.torch.load(saved))
        else:
            teacher.fit(self._encode_samples(samples, progress), samples, class_weights, progress)
            tensors = {
                name: tensor.cpu().contiguous()
                for name, tensor in teacher.fitted_modules.state_dict().items()
            }
            cache.try_write_entry(self._decoder_entry, saved := safetensors.torch.save(tensors))
        cache.evict_lru_entries(self._directory, MAX_CACHED_TEACHERS)
        self._decoder_digest = compute_digest([saved])  # Fitting on a GPU is not deterministic.

    def _encode_samples(
        self, samples: Sequence[Sample], progress: ProgressCallback
    ) -> list[Tensor]:
        features = []
        for sample in samples:
            features.append(self._teacher.encode_image(image := sample.load()[0]))
            self._features_by_image[compute_digest([image])] = features[-1]
            progress("Running the teacher's encoder", len(features), len(samples))
        return features

    def get_targets(self, image: Image) -> TeacherTargets:
        """Return the targets of a uint8 BGR `image`, from the cache if they are there."""
        features = self._features_by_image.pop(image_digest := compute_digest([image]), None)
        entry = self._directory / f"{self._decoder_digest}-{image_digest}"
        if saved := cache.read_entry(entry):
            with suppress(OSError):  # The cache may be read-only.
                os.utime(entry)
            return np.load(io.BytesIO(saved))
        targets = self._teacher.compute_targets(
            self._teacher.encode_image(image) if features is None else features
        )
        np.save(content := io.BytesIO(), targets)
        cache.try_write_entry(entry, content.getvalue())
        return targets

    def predict_mask(self, image: Image) -> Mask:
        """Return the teacher's class indices, (height, width), for a uint8 BGR `image`."""
        return compute_mask(
            self.get_targets(image)[:-FEATURE_CHANNELS].astype(np.float32), get_size(image)
        )

    def evict_targets(self, max_count: int) -> None:
        """Delete this teacher's cached targets, except for the `max_count` most recently used."""
        cache.evict_lru_entries(self._decoder_entry, max_count + 1)
