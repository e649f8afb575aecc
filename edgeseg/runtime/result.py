"""The result of segmenting one frame, and the protocol of every class that predicts masks."""

import difflib
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.overlay import count_pixels, draw_legend, draw_overlay
from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import Image, Mask, get_size
from edgeseg.model_file.metadata import Metadata
from edgeseg.parameters import format_parameter


class MaskPredictor(Protocol):
    """`Segmenter` implements this for model files, and `Predictor` for networks in PyTorch."""

    def predict_mask(self, frame: Image, /) -> Mask:
        """Return the class indices, (height, width), of a uint8 BGR frame of any size."""


class Result:
    """The segmentation of one frame. It owns its arrays, so no later call changes them.

    The arrays are NumPy arrays, or GPU arrays if the frame was on the GPU. Everything except the
    mask is computed on first use.

    Args:
        mask: Class indices, (height, width).
        load_confidence: Computes the confidence map. It is None if the model outputs no logits.
        metadata: The model's metadata, for the class names, the colours and the input range.
        pixel_format: The pixel format of the frame.
    """

    mask: Any
    """Class indices, (height, width) like the frame; uint8, or uint16 past 256 classes."""

    def __init__(
        self,
        mask: Any,
        load_confidence: Callable[[], Any] | None,
        metadata: Metadata,
        pixel_format: PixelFormat,
    ) -> None:
        self.mask, self._metadata, self._pixel_format = mask, metadata, pixel_format
        self._confidence: Any = load_confidence

    @property
    def confidence(self) -> Any:
        """The softmax probability of each pixel's class, float32 (height, width)."""
        if (confidence := self._confidence) is None:
            raise EdgesegError(
                f"A model exported with {format_parameter('output', 'mask')} gives no confidence.",
                f"Export it with {format_parameter('output', 'logits')}.",
            )
        if callable(confidence):
            self._confidence = confidence = confidence()
        return confidence

    def mask_of(self, name: str, *others: str) -> NDArray[np.bool_]:
        """Return a bool array, (height, width), that is True where a pixel has a given class.

        Args:
            name: A class name.
            *others: More class names. A pixel of any of the classes is selected.
        """
        mask, classes = self._get_host_mask(), self._metadata.classes
        selection = np.zeros(mask.shape, bool)
        for requested in {name, *others}:
            if requested not in classes:
                suggestions = difflib.get_close_matches(str(requested), classes, 5, cutoff=0)
                raise EdgesegError(
                    f"There is no class '{requested}'.", f"Nearest: {', '.join(suggestions)}."
                )
            for index, class_name in enumerate(classes):
                if class_name == requested:
                    selection |= mask == index
        return selection

    @cached_property
    def shares(self) -> dict[str, float]:
        """The fraction of the frame's pixels that each class covers, by class name."""
        mask, classes = self._get_host_mask(), self._metadata.classes
        fractions = dict.fromkeys(classes, 0.0)
        for name, pixel_count in zip(classes, count_pixels(mask, len(classes)), strict=True):
            fractions[name] += pixel_count / mask.size
        return fractions

    def overlay(self, frame: Image, legend: bool = False) -> Image:
        """Return a new uint8 BGR image, (height, width, 3), of the class colours over the frame.

        Args:
            frame: The frame that was segmented, in the same pixel format.
            legend: Whether to draw the name and the colour of each class in the mask.
        """
        mask, metadata = self._get_host_mask(), self._metadata
        frame = self._pixel_format.to_uint8(frame, metadata.input_range)
        if (size := self._pixel_format.get_frame_size(frame.shape)) != get_size(mask):
            raise EdgesegError(
                f"This result is of a {get_size(mask)} frame, not a {size} one.",
                "Give the frame that was segmented.",
            )
        image = draw_overlay(self._pixel_format.to_bgr(frame), mask, metadata.colours)
        if legend:
            draw_legend(image, mask, metadata.classes, metadata.colours)
        return image

    def _get_host_mask(self) -> Mask:
        if not isinstance(self.mask, np.ndarray):
            raise EdgesegError(
                "This result is on the GPU, as its frame was.",
                "Use `torch.as_tensor(result.mask)` or `cupy.asarray(result.mask)`.",
            )
        return self.mask
