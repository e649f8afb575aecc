"""The choice between stretching a frame to a model's input and dividing it into windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.parameters import format_parameter

DEFAULT_STRIDE_FRACTION = 0.75
# A frame whose stretch is outside the training range by more than this factor is run in windows.
# docs/performance.md gives the accuracy of both choices.
MAX_EXTRA_STRETCH = 1.5
MAX_AUTOMATIC_LENGTH = 8  # in windows; it bounds the inference time for any aspect ratio
DEFAULT_ASPECT_RATIO = 4 / 3
OUTLIER_FRACTION = 0.05  # of the training frames, ignored at each end of the stretch range

# A frame's stretch is its aspect ratio divided by the aspect ratio of the model's input.
StretchRange = tuple[float, float]
Extent = tuple[float, float]  # the width and height of a scaled frame, in pixels


@dataclass(frozen=True)
class Windows:
    """Settings for sliding-window inference. Each window has the model's input size.

    The frame keeps its aspect ratio, and is enlarged if it is smaller than a window.

    Attributes:
        stride: the distance between windows, in pixels, from 16 to the window's shorter side. The
            default is three quarters of a window.
        short_side: the length, from 16 to 16384 pixels, to which the frame's shorter side is scaled
            first. By default the frame keeps its size.
    """

    stride: int | None = None
    short_side: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("stride", self.stride), ("short_side", self.short_side)):
            if value is not None and not (isinstance(value, int) and 16 <= value <= 16384):
                raise EdgesegError(
                    f"{format_parameter(name)} must be from 16 to 16384 pixels, not {value}."
                )

    def get_strides(self, window_size: Size) -> Size:
        """Return the horizontal and vertical strides, in pixels, for windows of `window_size`."""
        if self.stride is None:
            return Size(*(int(DEFAULT_STRIDE_FRACTION * side) for side in window_size))
        if self.stride > min(window_size):
            raise EdgesegError(
                f"{format_parameter('stride', self.stride)} would leave gaps between windows of "
                f"{window_size}.",
                f"Use {min(window_size)} or less.",
            )
        return Size(self.stride, self.stride)

    def compute_scale(self, frame_size: Size | Extent, window_size: Size) -> float:
        """Return the factor by which a frame is scaled before it is divided into windows.

        Args:
            frame_size: the frame's width and height.
            window_size: the model's input size.
        """
        requested_scale = self.short_side / min(frame_size) if self.short_side else 1
        return max(
            requested_scale, window_size.width / frame_size[0], window_size.height / frame_size[1]
        )


class InputGeometry(Protocol):
    """The part of a model's metadata that describes its input in training."""

    @property
    def size(self) -> Size: ...

    @property
    def windows(self) -> Windows | None: ...

    @property
    def stretch_range(self) -> StretchRange | None: ...


def resolve_windows(
    requested: Windows | bool | None, model_windows: Windows | None
) -> Windows | None:
    """Return the window settings to use, or None for no windows.

    Args:
        requested: explicit settings; None for `model_windows`; False for no windows; or True for
            `model_windows` if there are any, and otherwise the default settings.
        model_windows: the settings that the model was trained with.
    """
    if isinstance(requested, Windows):
        return requested
    if requested is None:
        return model_windows
    return (model_windows or Windows()) if requested else None


def measure_stretch_range(frame_sizes: Sequence[Size], input_size: Size) -> StretchRange:
    """Return the minimum and maximum stretch of the training frames, without outliers.

    Args:
        frame_sizes: the size of each training frame. It must not be empty.
        input_size: the model's input size.
    """
    stretches = sorted(_compute_stretch(size, input_size) for size in frame_sizes)
    outlier_count = int(OUTLIER_FRACTION * len(stretches))
    return stretches[outlier_count], stretches[-1 - outlier_count]


@dataclass(frozen=True)
class FrameFit:
    """Decides for each frame whether it is stretched or divided into windows, and at what scale.

    Attributes:
        input_size: the model's input size.
        windows: if set, every frame is divided with these settings.
        stretch_range: without `windows`, a frame is divided only if its stretch is outside this
            range by more than MAX_EXTRA_STRETCH. With None, every frame is stretched.
    """

    input_size: Size
    windows: Windows | None = None
    stretch_range: StretchRange | None = None

    @classmethod
    def resolve(cls, requested: Windows | bool | None, metadata: InputGeometry) -> "FrameFit":
        """Combine the caller's window setting with the model's.

        Args:
            requested: the `windows` parameter of `Segmenter`; see `resolve_windows`.
            metadata: the model's metadata.
        """
        size, windows = metadata.size, resolve_windows(requested, metadata.windows)
        if windows or requested is False:
            return cls(size, windows)
        # If the file does not record the training frames' stretch, assume a typical camera.
        trained_range = metadata.stretch_range or [
            _compute_stretch((DEFAULT_ASPECT_RATIO, 1), size)
        ]
        return cls(size, None, (min(1, *trained_range), max(1, *trained_range)))

    @property
    def strides(self) -> Size:
        """The horizontal and vertical strides. Raises EdgesegError if they would leave gaps."""
        return (self.windows or Windows()).get_strides(self.input_size)

    def get_extent(self, frame_size: Size, pixel_aspect: float = 1) -> Extent | None:
        """Return the size to scale a frame to before it is divided, or None to stretch it.

        One side of the result may be shorter than a window.

        Args:
            frame_size: the frame's size.
            pixel_aspect: the width of a pixel divided by its height.
        """
        width, height = frame_size.width * pixel_aspect, frame_size.height
        if self.windows:
            scale = self.windows.compute_scale((width, height), self.input_size)
            return width * scale, height * scale
        if self.stretch_range is None:
            return None
        stretch = _compute_stretch((width, height), self.input_size)
        low, high = self.stretch_range
        excess = stretch / min(max(stretch, low), high)
        if 1 / MAX_EXTRA_STRETCH <= excess <= MAX_EXTRA_STRETCH:
            return None
        # A wide frame may be a panorama, or a strip of an ordinary view. Keeping the input's area
        # gives a scale halfway between those two, and is accurate for both.
        width_factor, height_factor = math.sqrt(excess), 1 / math.sqrt(excess)
        scale = min(1, MAX_AUTOMATIC_LENGTH / max(width_factor, height_factor))
        return (
            self.input_size.width * width_factor * scale,
            self.input_size.height * height_factor * scale,
        )


def _compute_stretch(frame_size: Size | Extent, input_size: Size) -> float:
    return frame_size[0] * input_size.height / (frame_size[1] * input_size.width)
