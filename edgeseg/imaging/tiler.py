"""Sliding-window inference: running a model on each window of a frame and merging the outputs."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import MAX_FRAME_PIXELS, Image, get_size, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Extent, FrameFit, Windows
from edgeseg.parameters import format_parameter

MAX_OUTPUT_VALUES = 2**30  # in the merged output: 4 GiB of float32 logits


class _Axis:
    """The window geometry along one axis.

    Positions are in units. A unit is the shortest length that is a whole number of both input
    pixels and output cells, so the outputs of windows that start on units are aligned.
    """

    def __init__(self, window_pixels: int, window_cells: int, stride_pixels: int) -> None:
        self.window_units = math.gcd(window_pixels, window_cells)
        self.unit_pixels = window_pixels // self.window_units
        self.unit_cells = window_cells // self.window_units
        self.stride_units = max(1, stride_pixels // self.unit_pixels)

    def count_units(self, pixels: float) -> int:
        return max(1, round(pixels / self.unit_pixels))

    def get_padding(self, unit_count: int) -> tuple[int, int]:
        """Return the units to add before and after a side that is shorter than a window."""
        missing_count = max(0, self.window_units - unit_count)
        return missing_count // 2, missing_count - missing_count // 2

    def get_starts(self, unit_count: int) -> list[int]:
        """Return each window's first unit. The last window is shifted to end at the edge."""
        last_start = unit_count - self.window_units
        return [*range(0, last_start, self.stride_units), last_start]

    def get_input_slice(self, start: int) -> slice:
        return slice(start * self.unit_pixels, (start + self.window_units) * self.unit_pixels)

    def get_output_slice(self, start: int) -> slice:
        return slice(start * self.unit_cells, (start + self.window_units) * self.unit_cells)


class Tiler:
    """Runs a model on each window of a frame, and merges the outputs.

    Logits are averaged where windows overlap. Masks cannot be averaged, so each pixel takes the
    class from the window in which it is most central.

    Args:
        infer: maps a uint8 BGR image of `fit.input_size`, (height, width, 3), to float32 logits,
            (classes, rows, columns), or to a mask, (rows, columns).
        fit: gives the window size and the strides.
    """

    def __init__(self, infer: Callable[[Image], NDArray[Any]], fit: FrameFit) -> None:
        self._infer, self._size, self._strides = infer, fit.input_size, fit.strides

    @cached_property
    def _example_output(self) -> NDArray[Any]:
        """An output, for its shape and dtype. It is lazy, as most frames need no windows."""
        return self._infer(np.zeros((self._size.height, self._size.width, 3), np.uint8))

    def __call__(self, frame: Image, extent: Extent) -> NDArray[Any]:
        """Return the merged logits or mask, with the output stride and dtype of `infer`.

        Args:
            frame: uint8 BGR, (height, width, 3).
            extent: the width and height to scale `frame` to. A side that is shorter than a window
                is padded by reflection, and the padding is cropped from the output.
        """
        *class_axis, output_height, output_width = self._example_output.shape
        y_axis = _Axis(self._size.height, output_height, self._strides.height)
        x_axis = _Axis(self._size.width, output_width, self._strides.width)
        rows, columns = y_axis.count_units(extent[1]), x_axis.count_units(extent[0])
        (top, bottom), (left, right) = y_axis.get_padding(rows), x_axis.get_padding(columns)
        scaled_size = Size(columns * x_axis.unit_pixels, rows * y_axis.unit_pixels)
        padded_rows, padded_columns = top + rows + bottom, left + columns + right
        shape = (*class_axis, padded_rows * y_axis.unit_cells, padded_columns * x_axis.unit_cells)
        if math.prod(shape) > MAX_OUTPUT_VALUES or math.prod(scaled_size) > MAX_FRAME_PIXELS:
            raise EdgesegError(
                f"A {get_size(frame)} frame, scaled to {scaled_size}, is too large for windows: "
                f"its output would exceed {MAX_OUTPUT_VALUES:,} values.",
                f"Scale it down with {format_parameter('short_side')}, or crop it.",
            )
        padded = cv2.copyMakeBorder(
            preprocess_frame(frame, scaled_size),
            top * y_axis.unit_pixels,
            bottom * y_axis.unit_pixels,
            left * x_axis.unit_pixels,
            right * x_axis.unit_pixels,
            cv2.BORDER_REFLECT,
        )
        merged = self._merge_windows(np.asarray(padded, np.uint8), shape, y_axis, x_axis)
        row_slice = slice(top * y_axis.unit_cells, (top + rows) * y_axis.unit_cells)
        column_slice = slice(left * x_axis.unit_cells, (left + columns) * x_axis.unit_cells)
        return np.ascontiguousarray(merged[..., row_slice, column_slice])

    def _merge_windows(
        self, frame: Image, shape: tuple[int, ...], y_axis: _Axis, x_axis: _Axis
    ) -> NDArray[Any]:
        rows, columns = shape[-2] // y_axis.unit_cells, shape[-1] // x_axis.unit_cells
        has_logits = self._example_output.ndim == 3
        merged = np.zeros(shape, self._example_output.dtype)
        # By cell: the number of windows for logits, and the highest centrality for masks.
        weights = np.zeros(shape[-2:], np.float32)
        for top, left in itertools.product(y_axis.get_starts(rows), x_axis.get_starts(columns)):
            window = frame[y_axis.get_input_slice(top), x_axis.get_input_slice(left)]
            output = self._infer(np.ascontiguousarray(window))
            region = y_axis.get_output_slice(top), x_axis.get_output_slice(left)
            if has_logits:
                merged[(..., *region)] += output
                weights[region] += 1
            else:
                centrality = _compute_centrality(output.shape)
                np.copyto(merged[region], output, where=centrality > weights[region])
                np.maximum(weights[region], centrality, out=weights[region])
        if has_logits:
            merged /= weights
        return merged


def _compute_centrality(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Return positive weights of `shape` that are highest at the centre."""
    rows, columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) + 1 for side in shape)
    return np.outer(rows, columns)


def sample_window(frame: Image, size: Size, windows: Windows | None) -> Image:
    """Return one model input from a frame, for calibration, as uint8 BGR of `size`.

    Args:
        frame: uint8 BGR, (height, width, 3).
        size: the model's input size.
        windows: None to stretch the whole frame. Otherwise one window is cropped at the scale of
            inference, at a random position that the frame's pixels seed.
    """
    if windows:
        extent = get_size(frame)
        scale = windows.compute_scale(extent, size)
        width, height = (max(1, round(side / scale)) for side in size)
        rng = np.random.default_rng(int(frame[::64, ::64].sum()))
        top, left = rng.integers((extent.height - height + 1, extent.width - width + 1))
        frame = frame[top : top + height, left : left + width]
    return preprocess_frame(frame, size)
