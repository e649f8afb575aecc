"""Random training crops, with geometric and colour augmentation.

A resumed run regenerates its crops from their seeds, so the order of the random draws is fixed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from edgeseg.data.labels.masks import IGNORE, Labels
from edgeseg.imaging.preprocess import Image, count_halvings, get_size, halve_image
from edgeseg.imaging.size import Size

MAX_CROP_ATTEMPTS = 10
PIXEL_LEVELS = np.arange(256.0)

AffineMatrix = NDArray[np.float64]  # (2, 3): maps a frame's pixel coordinates to a crop's


@dataclass(frozen=True)
class Augmentation:
    """The distribution of training crops.

    Args:
        sample_scale: Returns a random horizontal and vertical scale factor.
        max_rotation_degrees: The largest rotation in either direction.
        max_class_fraction: A crop is drawn again if one class has at least this fraction of its
            labelled pixels. 1 accepts every crop.
        distort_colors: Returns a uint8 BGR image with random changes of colour.
        has_flips: Whether half of the crops are flipped horizontally.
    """

    sample_scale: Callable[[Generator], tuple[float, float]]
    max_rotation_degrees: float
    max_class_fraction: float
    distort_colors: Callable[[Image, Generator], Image]
    has_flips: bool = True


def sample_random_crop(
    image: Image,
    labels: Labels,
    scaled_size: tuple[float, float],
    crop_size: Size,
    augmentation: Augmentation,
    rng: Generator,
    target_class_index: int | None = None,
) -> tuple[Image, Labels, AffineMatrix]:
    """Randomly scale, rotate, flip and crop a frame, and distort the crop's colours.

    Args:
        image: uint8 BGR, (height, width, 3).
        labels: int16 class indices or IGNORE, (height, width).
        scaled_size: The width and height to which inference resizes the whole frame.
        crop_size: The size of the result.
        augmentation: The distribution to sample from.
        rng: The source of all randomness.
        target_class_index: A class that occurs in `labels`. If it is given, the crop is placed
            around a random pixel of that class.

    Returns:
        The crop's image, its labels (IGNORE outside the frame) and the map from frame to crop.
    """
    scale = np.array(scaled_size) / labels.shape[::-1] * augmentation.sample_scale(rng)
    for _ in range(MAX_CROP_ATTEMPTS):
        matrix = _sample_matrix(labels, scale, crop_size, augmentation, rng, target_class_index)
        crop_labels = np.asarray(
            cv2.warpAffine(labels, matrix, crop_size, flags=cv2.INTER_NEAREST, borderValue=IGNORE),
            np.int16,
        )
        if augmentation.max_class_fraction == 1:
            break
        pixel_counts = np.bincount(crop_labels[crop_labels != IGNORE], minlength=1)
        if pixel_counts.max() < augmentation.max_class_fraction * pixel_counts.sum():
            break
    crop_image = _warp_image(image, matrix, Size(*map(math.ceil, scaled_size)), crop_size)
    return augmentation.distort_colors(crop_image, rng), crop_labels, matrix


def _sample_matrix(
    labels: Labels,
    scale: NDArray[np.float64],
    crop_size: Size,
    augmentation: Augmentation,
    rng: Generator,
    target_class_index: int | None,
) -> AffineMatrix:
    frame_size = np.array(labels.shape[::-1])
    half_extent = np.array(crop_size) / scale / 2  # of the crop, in the frame's pixels
    low = np.minimum(half_extent, frame_size - half_extent)
    high = np.maximum(half_extent, frame_size - half_extent)
    center = rng.uniform(low, high)
    if target_class_index is not None:
        pixel_index = rng.choice(np.flatnonzero(labels == target_class_index))
        row, column = divmod(pixel_index, labels.shape[1])
        center = np.clip((column, row) + rng.uniform(-0.7, 0.7, 2) * half_extent, low, high)

    max_degrees = augmentation.max_rotation_degrees
    angle = np.radians(rng.uniform(-max_degrees, max_degrees))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    flip_sign = rng.choice((-1, 1)) if augmentation.has_flips else 1
    linear = np.diag(scale * (flip_sign, 1)) @ rotation
    return np.column_stack([linear, (np.array(crop_size) - 1) / 2 - linear @ (center - 0.5)])


def _warp_image(image: Image, matrix: AffineMatrix, scaled_size: Size, crop_size: Size) -> Image:
    """Apply `matrix`. A large frame is halved first, exactly as it is for inference."""
    halving_count = count_halvings(get_size(image), scaled_size)
    factor = 2**halving_count
    halved_to_frame = [[factor, 0, (factor - 1) / 2], [0, factor, (factor - 1) / 2], [0, 0, 1]]
    halved = halve_image(image, halving_count)
    warped = cv2.warpAffine(
        halved, matrix @ halved_to_frame, crop_size, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(warped, np.uint8)


def _sample_anisotropic_scale(rng: Generator) -> tuple[float, float]:
    # Frames are stretched to the model's size, so an object's aspect ratio depends on the camera's.
    scale = _sample_log_uniform(rng, 0.7, 1.6)
    return scale * _sample_log_uniform(rng, 0.75, 1.2), scale


def _sample_isotropic_scale(rng: Generator) -> tuple[float, float]:
    scale = rng.uniform(0.5, 2)
    return scale, scale


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _apply_color_jitter(image: Image, rng: Generator) -> Image:
    """Simulate another camera or time of day: exposure, white balance, saturation and blur."""
    if rng.random() < 0.2:
        return image
    levels = (PIXEL_LEVELS[:, None, None] / 255) ** _sample_log_uniform(rng, 0.6, 1.4)
    levels = (levels - 0.45) * _sample_log_uniform(rng, 0.7, 1.3) + 0.45
    levels = levels * _sample_log_uniform(rng, 0.65, 1.3) * rng.uniform(0.92, 1.08, 3)
    hue_shift, saturation = rng.uniform(-8, 8), _sample_log_uniform(rng, 0.6, 1.9)
    image = _adjust_hue_saturation(_apply_lookup_table(image, 255 * levels), hue_shift, saturation)
    if rng.random() < 0.25:
        return np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.2)), np.uint8)
    return image


def _apply_photometric_distortion(image: Image, rng: Generator) -> Image:
    """Change brightness, contrast, saturation and hue, each half of the time, as the papers do."""
    brightness, contrast, saturation, hue_shift = (
        neutral + rng.uniform(-max_change, max_change) * rng.integers(2)
        for neutral, max_change in ((0, 32), (1, 0.5), (1, 0.5), (0, 18))
    )
    levels = np.clip(PIXEL_LEVELS + brightness, 0, 255) * contrast
    return _adjust_hue_saturation(_apply_lookup_table(image, levels), hue_shift, saturation)


def _adjust_hue_saturation(image: Image, hue_shift: float, saturation: float) -> Image:
    """Add `hue_shift`, of which 180 is a full circle, and multiply by `saturation`."""
    hsv = np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), np.uint8)
    hues = (PIXEL_LEVELS + round(hue_shift)) % 180
    tables = np.dstack([hues, PIXEL_LEVELS * saturation, PIXEL_LEVELS])
    return np.asarray(cv2.cvtColor(_apply_lookup_table(hsv, tables), cv2.COLOR_HSV2BGR), np.uint8)


def _apply_lookup_table(image: Image, table: NDArray[np.floating]) -> Image:
    return np.asarray(cv2.LUT(image, np.clip(table.round(), 0, 255).astype(np.uint8)), np.uint8)


# The keys are the values of a recipe's `augmentation`.
AUGMENTATIONS = {
    "camera": Augmentation(
        _sample_anisotropic_scale,
        max_rotation_degrees=4,
        max_class_fraction=1,
        distort_colors=_apply_color_jitter,
    ),
    "paper": Augmentation(
        _sample_isotropic_scale,
        max_rotation_degrees=0,
        max_class_fraction=0.75,
        distort_colors=_apply_photometric_distortion,
    ),
}
