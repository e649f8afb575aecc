"""Bilinear upsampling fused with argmax or softmax, which never stores the full-size logits.

A cell is the block of output pixels between four neighbouring logits. Inside a cell, each class's
logit is a weighted mean of its four corners. A class that another class equals or exceeds at all
four corners therefore cannot be the maximum in that cell. Most cells have one candidate class, and
are filled without interpolation.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import NotFiniteError
from edgeseg.imaging.preprocess import Mask, get_mask_dtype
from edgeseg.imaging.size import Size
from edgeseg.runtime.jit import compile_kernel

Float32Array = NDArray[np.float32]
Int32Array = NDArray[np.int32]
UInt32Array = NDArray[np.uint32]  # Numba does not check unsigned indices for negative values.

EXP_SQUARING_COUNT = 6  # exp(x) is exp(x / 64) squared six times
MAX_LOGIT_GAP = 20.0  # A logit this far below the maximum adds nothing to a softmax.


def upsample_argmax(logits: Float32Array, size: Size) -> Mask:
    """Return the class indices, (height, width), as uint8, or as uint16 past 256 classes.

    The result equals bilinear upsampling with `align_corners=False` followed by argmax, up to ties.

    Args:
        logits: float32 (classes, h, w).
        size: The size of the returned mask.

    Raises:
        NotFiniteError: A logit is NaN or infinite.
    """
    mask = np.empty((size.height, size.width), get_mask_dtype(len(logits)))
    if not _fill_mask(*_get_kernel_arguments(logits, size), mask):
        raise NotFiniteError
    return mask


def upsample_confidence(logits: Float32Array, size: Size) -> Float32Array:
    """Return the maximum softmax probability of each pixel, as float32 (height, width).

    Args:
        logits: float32 (classes, h, w).
        size: The size of the returned array.
    """
    confidence = np.empty((size.height, size.width), np.float32)
    _fill_confidence(*_get_kernel_arguments(logits, size), confidence)
    return confidence


def _get_kernel_arguments(logits: Float32Array, size: Size) -> tuple[NDArray[Any], ...]:
    _, row_count, column_count = logits.shape
    contiguous = np.ascontiguousarray(logits, np.float32)
    return (
        contiguous,
        *_compute_cell_layout(row_count, size.height),
        *_compute_cell_layout(column_count, size.width),
    )


@lru_cache(maxsize=32)
def _compute_cell_layout(
    source_length: int, target_length: int
) -> tuple[UInt32Array, Float32Array]:
    """Return each cell's first output pixel, and each pixel's weight, along one axis."""
    position = np.clip(
        (np.arange(target_length) + 0.5) * source_length / target_length - 0.5, 0, source_length - 1
    )
    cell = position.astype(np.int32)
    starts = np.searchsorted(cell, np.arange(source_length + 1)).astype(np.uint32)
    return starts, (position - cell).astype(np.float32)


@compile_kernel
def _compute_argmax(logits: Float32Array, class_map: Int32Array) -> bool:
    """Write the argmax over classes, reading in memory order. Return whether all are finite."""
    best_logit, is_finite = np.full(len(class_map), -np.inf, np.float32), True
    for channel in range(len(logits)):
        plane = logits[channel]
        for index in range(len(plane)):
            value, previous_best, best_class = plane[index], best_logit[index], class_map[index]
            is_finite &= abs(value) < np.float32(np.inf)
            best_logit[index] = value if value > previous_best else previous_best
            class_map[index] = np.int32(channel) if value > previous_best else best_class
    return is_finite


@compile_kernel
def _find_candidate_classes(
    logits: Float32Array,
    top: int,
    bottom: int,
    min_logits: Float32Array,
    row_candidates: Int32Array,
) -> int:
    """List the classes that reach `min_logits`, (2, columns), in two rows. Return their count."""
    count = 0
    for channel in range(len(logits)):
        upper, lower, is_candidate = logits[channel, top], logits[channel, bottom], False
        for column in range(len(upper)):
            min_upper, min_lower = min_logits[0, column], min_logits[1, column]
            is_candidate |= (upper[column] >= min_upper) | (lower[column] >= min_lower)
        row_candidates[count] = channel
        count += is_candidate
    return count


@compile_kernel
def _fill_mask(
    logits: Float32Array,
    row_starts: UInt32Array,
    row_weights: Float32Array,
    column_starts: UInt32Array,
    column_weights: Float32Array,
    mask: Mask,
) -> bool:
    class_count, row_count, column_count = logits.shape
    class_map = np.zeros((row_count, column_count), np.int32)
    if not _compute_argmax(logits.reshape(class_count, -1), class_map.reshape(-1)):
        return False
    boundary_cells = np.empty(column_count, np.int32)
    min_logits = np.empty((2, column_count), np.float32)
    row_candidates, candidates = np.empty(class_count, np.int32), np.empty(class_count, np.int32)
    corners = np.empty((class_count, 4), np.float32)
    mask_row = np.empty(mask.shape[1], mask.dtype)
    for top in range(row_count):
        first_y, end_y = row_starts[top], row_starts[top + 1]
        if first_y == end_y:
            continue
        bottom = min(top + 1, row_count - 1)

        # Fill these rows as if each cell had one class, then recompute the boundary cells.
        min_logits[:] = np.inf
        boundary_count = 0
        for left in range(column_count):
            right, base_class = min(left + 1, column_count - 1), class_map[top, left]
            for x in range(column_starts[left], column_starts[left + 1]):
                mask_row[x] = base_class
            if (
                not base_class
                == class_map[top, right]
                == class_map[bottom, left]
                == class_map[bottom, right]
            ):
                boundary_cells[boundary_count] = left
                boundary_count += 1
                for column in (left, right):
                    min_logits[0, column] = min(
                        min_logits[0, column], logits[base_class, top, column]
                    )
                    min_logits[1, column] = min(
                        min_logits[1, column], logits[base_class, bottom, column]
                    )
        for y in range(first_y, end_y):
            for x in range(mask.shape[1]):
                mask[y, x] = mask_row[x]

        if not boundary_count:
            continue
        row_candidate_count = _find_candidate_classes(
            logits, top, bottom, min_logits, row_candidates
        )
        for left in boundary_cells[:boundary_count]:
            right, base_class, count = min(left + 1, column_count - 1), class_map[top, left], 0
            for channel in row_candidates[:row_candidate_count]:
                if channel == base_class or (
                    logits[channel, top, right] > logits[base_class, top, right]
                    or logits[channel, bottom, left] > logits[base_class, bottom, left]
                    or logits[channel, bottom, right] > logits[base_class, bottom, right]
                ):
                    candidates[count] = channel
                    corners[count, 0] = logits[channel, top, left]
                    corners[count, 1] = logits[channel, top, right] - logits[channel, top, left]
                    corners[count, 2] = logits[channel, bottom, left]
                    corners[count, 3] = (
                        logits[channel, bottom, right] - logits[channel, bottom, left]
                    )
                    count += 1
            for x in range(column_starts[left], column_starts[left + 1]):
                x_weight = column_weights[x]
                for y in range(first_y, end_y):
                    best_logit, best_class = np.float32(-np.inf), base_class
                    for index in range(count):
                        upper = corners[index, 0] + x_weight * corners[index, 1]
                        lower = corners[index, 2] + x_weight * corners[index, 3]
                        value = upper + row_weights[y] * (lower - upper)
                        best_class = candidates[index] if value > best_logit else best_class
                        best_logit = value if value > best_logit else best_logit
                    mask[y, x] = best_class
    return True


@compile_kernel
def _fill_confidence(
    logits: Float32Array,
    row_starts: UInt32Array,
    row_weights: Float32Array,
    column_starts: UInt32Array,
    column_weights: Float32Array,
    confidence: Float32Array,
) -> None:
    (class_count, row_count, column_count), width = logits.shape, confidence.shape[1]
    upsampled_rows = np.empty((2, class_count, width), np.float32)  # indexed by row parity
    best_logit, exp_sum = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(row_count + 1):
        for channel in range(class_count):
            values = logits[channel, min(row, row_count - 1)]
            upsampled_row = upsampled_rows[row % 2, channel]
            for left in range(column_count):
                start, slope = values[left], values[min(left + 1, column_count - 1)] - values[left]
                for x in range(column_starts[left], column_starts[left + 1]):
                    upsampled_row[x] = start + column_weights[x] * slope
        if row == 0:
            continue
        upper_row, lower_row = upsampled_rows[(row - 1) % 2], upsampled_rows[row % 2]
        for y in range(row_starts[row - 1], row_starts[row]):
            y_weight = row_weights[y]
            best_logit[:], exp_sum[:] = -np.inf, 0
            for channel in range(class_count):
                for x in range(width):
                    upper, lower = upper_row[channel, x], lower_row[channel, x]
                    value = upper + y_weight * (lower - upper)
                    best_logit[x] = value if value > best_logit[x] else best_logit[x]
            for channel in range(class_count):
                for x in range(width):
                    upper, lower = upper_row[channel, x], lower_row[channel, x]
                    value = upper + y_weight * (lower - upper)
                    exp_sum[x] += _approximate_exp(best_logit[x] - value)
            for x in range(width):
                confidence[y, x] = min(np.float32(1), np.float32(1) / exp_sum[x])


@compile_kernel
def _approximate_exp(gap: np.float32) -> np.float32:
    """Return exp(-gap) to five decimal places. The C library's exp cannot be vectorized."""
    clipped_gap = gap if gap < np.float32(MAX_LOGIT_GAP) else np.float32(MAX_LOGIT_GAP)
    step = clipped_gap / np.float32(2**EXP_SQUARING_COUNT)
    value = np.float32(1) - step * (
        np.float32(1) - step * (np.float32(1 / 2) - step * np.float32(1 / 6))
    )
    for _ in range(EXP_SQUARING_COUNT):
        value *= value
    return value
