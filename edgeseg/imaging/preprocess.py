"""Image types, frame validation, and the resizing that training and inference share."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size

Image = NDArray[np.uint8]  # (height, width, 3), BGR
Mask = NDArray[np.integer[Any]]  # (height, width), class indices
Color = tuple[int, int, int]  # RGB

MAX_FRAME_PIXELS = 16384 * 16384
MAX_HALVINGS = 2  # the maximum that the GPU kernel is compiled for


def get_mask_dtype(class_count: int) -> type[np.unsignedinteger[Any]]:
    """Return uint8 if `class_count` is at most 256, and otherwise uint16."""
    return np.uint8 if class_count <= 256 else np.uint16


def check_array(frame: object) -> NDArray[Any]:
    """Return `frame` if it is a NumPy array of floats, or of integers of up to 32 bits."""
    if frame is None:
        raise EdgesegError(
            "The frame is None.", "Check that the image or the camera was read successfully."
        )
    if not isinstance(frame, np.ndarray):
        raise EdgesegError(f"A frame must be a NumPy array, not {type(frame).__name__}.")
    if frame.dtype.kind != "f" and (frame.dtype.kind not in "iu" or frame.itemsize > 4):
        raise EdgesegError(f"A frame must be uint8, 16-bit or float, not {frame.dtype}.")
    return frame


def get_size(image: Image | Mask) -> Size:
    """Return the size of an array of shape (height, width) or (height, width, channels)."""
    return Size(image.shape[1], image.shape[0])


def check_size(size: Size) -> Size:
    """Return `size`, or raise EdgesegError if it has more than MAX_FRAME_PIXELS pixels."""
    if size.width * size.height > MAX_FRAME_PIXELS:
        raise EdgesegError(
            f"A {size} frame is past the limit of {MAX_FRAME_PIXELS:,} pixels.",
            "Use a smaller frame.",
        )
    return size


def count_halvings(frame_size: Size, size: Size) -> int:
    """Return how many times a frame is halved before the bilinear resize.

    Bilinear interpolation reads four pixels at any scale, so by itself it keeps the sensor noise.

    Args:
        frame_size: the size of the frame.
        size: the size that it is resized to.
    """
    factor = min(frame_size.width // size.width, frame_size.height // size.height)
    return min(MAX_HALVINGS, max(0, factor.bit_length() - 1))


def halve_image(image: Image, count: int) -> Image:
    """Average 2x2 blocks of pixels repeatedly. An odd last row or column is dropped.

    Args:
        image: uint8, (height, width, 3), in any colour order.
        count: the number of halvings, which may be 0.
    """
    for _ in range(count):
        width, height = (side // 2 for side in get_size(image))
        cropped = image[: 2 * height, : 2 * width]
        image = np.asarray(
            cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA), np.uint8
        )
    return image


def preprocess_frame(frame: Image, size: Size) -> Image:
    """Resize a frame, without keeping its aspect ratio. The network normalizes the values.

    Args:
        frame: uint8 BGR, (height, width, 3).
        size: the output size, which is usually the model's input size.

    Returns:
        uint8 BGR, (size.height, size.width, 3).
    """
    frame = halve_image(frame, count_halvings(get_size(frame), size))
    return np.asarray(cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR), np.uint8)
