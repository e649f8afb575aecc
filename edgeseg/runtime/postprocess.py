"""Converting a network's output to a mask on the CPU. Numba is imported on first use."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.imaging.preprocess import Mask
from edgeseg.imaging.size import Size


def compute_mask(output: NDArray[Any], size: Size) -> Mask:
    """Return the class indices, (height, width), as uint8, or as uint16 past 256 classes.

    Args:
        output: The network's output for one frame: float32 logits (classes, h, w) or a uint8 mask
            (h, w).
        size: The size of the returned mask.

    Raises:
        NotFiniteError: A logit is NaN or infinite.
    """
    if output.ndim == 2:
        return np.asarray(cv2.resize(output, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
    from edgeseg.runtime.upsample import upsample_argmax

    return upsample_argmax(output, size)


def compute_confidence(logits: NDArray[np.float32], size: Size) -> NDArray[np.float32]:
    """Return the softmax probability of each pixel's class, as float32 (height, width).

    Args:
        logits: The network's output for one frame, float32 (classes, h, w).
        size: The size of the returned array.
    """
    from edgeseg.runtime.upsample import upsample_confidence

    return upsample_confidence(logits, size)


def warm_up_kernel(class_count: int) -> None:
    """Load or compile the kernel for `class_count` classes, so that the first frame is not slow."""
    compute_mask(np.zeros((class_count, 2, 2), np.float32), Size(2, 2))
