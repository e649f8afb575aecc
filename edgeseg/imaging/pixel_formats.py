"""The pixel formats of camera frames, and their conversion to BGR."""

from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange, convert_to_uint8
from edgeseg.imaging.preprocess import Image, check_array, check_size
from edgeseg.imaging.size import Size


@dataclass(frozen=True)
class PixelFormat:
    """The memory layout of a frame. The CPU path and the CUDA kernels both read these fields.

    Attributes:
        name: the value of the `colour` parameter that selects this format.
        channels: the length of the array's third axis. With 1, that axis may be absent.
        conversion: OpenCV's code for converting to BGR, or None for BGR itself.
        first_channel: the channel index of blue, or of luma.
        channel_step: the index step from blue to green, and from green to red.
        chroma: the YUV layout: "packed" for 4:2:2 with U and V in the other channel, "semi_planar"
            for 4:2:0 with U and V in extra rows, or None for other formats.
        is_v_first: whether V precedes U.
        is_full_range: whether YUV spans 0 to 255, as in JPEG. Otherwise luma spans 16 to 235.
        red_position: the column and row of red in the 2x2 cell of a Bayer mosaic.
    """

    name: str
    channels: int
    conversion: int | None
    first_channel: int = 0
    channel_step: int = 1
    chroma: Literal["packed", "semi_planar"] | None = None
    is_v_first: bool = False
    is_full_range: bool = False
    red_position: tuple[int, int] | None = None

    def get_frame_size(self, shape: tuple[int, ...]) -> Size:
        """Return the image size for an array's `shape`, or raise EdgesegError if it is invalid."""
        shapes = {(*shape[:2], self.channels), shape[:2] if self.channels == 1 else None}
        if len(shape) < 2 or shape not in shapes or 0 in shape:
            rows = "height * 3 / 2" if self.chroma == "semi_planar" else "height"
            channels = f", {self.channels}" if self.channels > 1 else ""
            raise EdgesegError(
                f"A frame must have shape ({rows}, width{channels}), {self.name.upper()}, not "
                f"{shape}.",
                "Set colour if the frame has another pixel format.",
            )
        height, width = shape[:2]
        if (self.chroma and width % 2) or (self.chroma == "semi_planar" and height % 3):
            row_rule = " and a row count that 3 divides" if self.chroma == "semi_planar" else ""
            raise EdgesegError(
                f"A frame in {self.name.upper()} needs an even width{row_rule}; got shape {shape}."
            )
        if self.red_position and min(height, width) < 3:
            raise EdgesegError(
                f"A Bayer frame needs at least 3 rows and 3 columns; got shape {shape}."
            )
        return check_size(Size(width, height * 2 // 3 if self.chroma == "semi_planar" else height))

    def to_uint8(self, frame: object, input_range: InputRange | None) -> Image:
        """Validate a frame, and return it as uint8 with the same shape and pixel format.

        Args:
            frame: a NumPy array in this format. A YUV frame must already be uint8.
            input_range: the range of a 16-bit or float frame, as for `convert_to_uint8`.
        """
        pixels = check_array(frame)
        self.get_frame_size(pixels.shape)
        if pixels.dtype == np.uint8:
            return pixels
        if self.chroma:
            raise EdgesegError(f"A {self.name.upper()} frame must be uint8, not {pixels.dtype}.")
        if self.channels < 4:
            return convert_to_uint8(pixels, input_range, "The frame")
        color_channels = convert_to_uint8(pixels[..., :3], input_range, "The frame")
        return np.asarray(cv2.cvtColor(color_channels, cv2.COLOR_BGR2BGRA), np.uint8)

    def to_bgr(self, frame: Image) -> Image:
        """Convert a uint8 `frame` in this format to BGR, (height, width, 3). BGR is not copied."""
        if self.conversion is None:
            return frame
        if self.is_full_range:
            return self._convert_full_range(frame)
        return np.asarray(cv2.cvtColor(frame, self.conversion), np.uint8)

    def _convert_full_range(self, frame: Image) -> Image:
        """OpenCV reads subsampled YUV only as limited range, and YCrCb only as full range."""
        size = self.get_frame_size(frame.shape)
        if self.chroma == "semi_planar":
            luma, chroma = frame[: size.height], frame[size.height :]
        else:
            luma, chroma = frame[..., self.first_channel], frame[..., 1 - self.first_channel]
        chroma_pairs = cv2.resize(
            chroma.reshape(len(chroma), -1, 2), size, interpolation=cv2.INTER_NEAREST_EXACT
        )
        ycrcb = np.empty((size.height, size.width, 3), np.uint8)
        first_index, second_index = (1, 2) if self.is_v_first else (2, 1)
        cv2.mixChannels(
            [np.ascontiguousarray(luma), chroma_pairs],
            [ycrcb],
            [0, 0, 1, first_index, 2, second_index],
        )
        return np.asarray(cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2BGR), np.uint8)


PIXEL_FORMATS = {
    pixel_format.name: pixel_format
    for pixel_format in (
        PixelFormat("bgr", 3, None),
        PixelFormat("rgb", 3, cv2.COLOR_RGB2BGR, first_channel=2, channel_step=-1),
        PixelFormat("bgra", 4, cv2.COLOR_BGRA2BGR),
        PixelFormat("rgba", 4, cv2.COLOR_RGBA2BGR, first_channel=2, channel_step=-1),
        PixelFormat("grey", 1, cv2.COLOR_GRAY2BGR, channel_step=0),
        PixelFormat("yuyv", 2, cv2.COLOR_YUV2BGR_YUY2, chroma="packed"),
        PixelFormat("uyvy", 2, cv2.COLOR_YUV2BGR_UYVY, first_channel=1, chroma="packed"),
        PixelFormat("nv12", 1, cv2.COLOR_YUV2BGR_NV12, chroma="semi_planar"),
        PixelFormat("nv21", 1, cv2.COLOR_YUV2BGR_NV21, chroma="semi_planar", is_v_first=True),
        # Sensors and ROS name a Bayer pattern by its first 2x2 cell. OpenCV starts at pixel (1, 1).
        PixelFormat("bayer_rggb", 1, cv2.COLOR_BayerBG2BGR, red_position=(0, 0)),
        PixelFormat("bayer_grbg", 1, cv2.COLOR_BayerGB2BGR, red_position=(1, 0)),
        PixelFormat("bayer_gbrg", 1, cv2.COLOR_BayerGR2BGR, red_position=(0, 1)),
        PixelFormat("bayer_bggr", 1, cv2.COLOR_BayerRG2BGR, red_position=(1, 1)),
    )
}
PIXEL_FORMATS |= {
    f"{name}_full": replace(pixel_format, name=f"{name}_full", is_full_range=True)
    for name, pixel_format in PIXEL_FORMATS.items()
    if pixel_format.chroma
}
BGR = PIXEL_FORMATS["bgr"]


def get_pixel_format(name: str) -> PixelFormat:
    """Return the format called `name`, or raise EdgesegError with the valid names."""
    if name not in PIXEL_FORMATS:
        raise EdgesegError(
            f"colour={name!r} is not a pixel format.", f"Choose from: {', '.join(PIXEL_FORMATS)}."
        )
    return PIXEL_FORMATS[name]
