"""Random training crops."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeseg import Size
from edgeseg.data.augmentation import AUGMENTATIONS, sample_random_crop
from edgeseg.data.labels.masks import IGNORE


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_crop_is_aligned_and_contains_target_class(seed):
    labels = np.kron(np.arange(12).reshape(3, 4), np.ones((40, 40))).astype(np.int16)
    image = np.dstack([20 * labels] * 3).astype(np.uint8)
    rng = np.random.default_rng(seed)
    augmentation = replace(AUGMENTATIONS["camera"], distort_colors=lambda image, _: image)
    crop, crop_labels, _ = sample_random_crop(
        image, labels, (192, 128), Size(64, 64), augmentation, rng, target_class_index=5
    )
    assert (crop[..., 0] == 20 * crop_labels)[crop_labels != IGNORE].mean() > 0.85
    assert (crop_labels == 5).any()


@pytest.mark.parametrize("seed", range(4))
def test_crop_of_large_frame_is_averaged_and_stays_aligned_with_labels(seed):
    rng = np.random.default_rng(seed)
    labels = np.kron(rng.integers(2, size=(6, 8)), np.ones((128, 128))).astype(np.int16)
    noise = rng.integers(40, size=(*labels.shape, 3))
    image = (200 * labels[..., None] + noise).astype(np.uint8)
    augmentation = replace(AUGMENTATIONS["camera"], distort_colors=lambda image, _: image)
    crop, crop_labels, _ = sample_random_crop(
        image, labels, (256, 192), Size(64, 64), augmentation, rng
    )
    assert np.mean((crop[..., 0] > 120) == crop_labels) > 0.99
    assert np.median(np.abs(crop[..., 0] - 200 * crop_labels - 19.5)) < 3  # 5 without averaging
