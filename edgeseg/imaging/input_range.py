"""Conversion of 16-bit and floating-point images to the uint8 that a model reads."""

import math
from collections.abc import Sequence
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError, InputRangeError
from edgeseg.parameters import format_parameter

AUTO: Final = "auto"
# The pixel values that become 0 and 255, or "auto" to take them from each image.
InputRange = tuple[float, float] | Literal["auto"]
InputRangeLike = Sequence[float] | str

OUTLIER_PERCENT = 0.1  # ignored at each end, so that a defective pixel does not set the range
MAX_SAMPLES_PER_SIDE = 256
MIN_SCALE_FRACTION = 0.25  # 14-bit data in a 16-bit file stays just below this
MAX_FLOAT_OVERSHOOT = 0.1  # resampling leaves a 0..1 image slightly outside its scale


def parse_input_range(value: InputRangeLike | None) -> InputRange | None:
    """Return `value` as an InputRange, or raise EdgesegError if it is invalid.

    Args:
        value: "auto", "LOW:HIGH" or a (low, high) pair. None is returned unchanged.
    """
    if value is None:
        return None
    if isinstance(value, str) and value == AUTO:
        return AUTO
    try:
        low, high = map(float, value.split(":") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise EdgesegError(
            f"{format_parameter('input_range')} must be auto, or LOW:HIGH with LOW below HIGH, "
            f"such as 0:1023; got {value!r}."
        )
    return low, high


def format_input_range(input_range: InputRange) -> str:
    """Return `input_range` as the text that `parse_input_range` reads."""
    return AUTO if input_range == AUTO else "{:.10g}:{:.10g}".format(*input_range)


def convert_to_uint8(
    pixels: NDArray[Any], input_range: InputRange | None, description: str
) -> NDArray[np.uint8]:
    """Map `input_range` linearly onto 0..255, and clip the values outside it.

    Args:
        pixels: an image of any integer or float dtype, (height, width) or (height, width,
            channels), without alpha. uint8 is returned unchanged. NaN becomes 0.
        input_range: None for the full scale of the dtype, which is 0..1 for floats. An image that
            does not fit that scale, or uses little of it, then raises EdgesegError.
        description: names the image in that error, such as "The image a.png".
    """
    if pixels.dtype == np.uint8:
        return pixels
    if input_range is None:
        low, high = _require_full_scale(pixels, description)
    else:
        low, high = _measure_range(pixels) if input_range == AUTO else input_range
    levels = pixels.astype(np.promote_types(pixels.dtype, np.float32))
    levels -= low
    levels *= 255 / (high - low or 1)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)  # Unlike clip, fmax replaces NaN.
    return np.rint(levels, out=levels).astype(np.uint8)


def _measure_range(pixels: NDArray[Any]) -> tuple[float, float]:
    # An odd step samples every colour of a Bayer mosaic.
    row_step, column_step = ((side // MAX_SAMPLES_PER_SIDE) | 1 for side in pixels.shape[:2])
    samples = pixels[::row_step, ::column_step].astype(np.float64)
    if not (samples := samples[np.isfinite(samples)]).size:
        return 0, 0
    low, high = np.percentile(samples, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT])
    return float(low), float(high)


def _require_full_scale(pixels: NDArray[Any], description: str) -> tuple[float, float]:
    low, high = _measure_range(pixels)
    scale = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    is_inside = low / scale >= -MAX_FLOAT_OVERSHOOT and high / scale <= 1 + MAX_FLOAT_OVERSHOOT
    # A uniform image, such as that of a covered lens, has no detail to lose.
    if not is_inside or 0 < high - low < MIN_SCALE_FRACTION * scale:
        fixed = format_parameter("input_range", (0, 1023), flag="--input-range 0:1023")
        raise InputRangeError(
            f"{description} has {pixels.dtype} values from {low:.6g} to {high:.6g}, but the scale "
            f"of that type is 0 to {scale}.",
            f"Give the camera's range, such as {fixed} for 10 bits, or use "
            f"{format_parameter('input_range', AUTO)}.",
        )
    return 0, scale
