"""Converting FFmpeg's decoded frames to uint8 BGR."""

import re
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange, convert_to_uint8
from edgeseg.imaging.preprocess import Image

BT709, UNSPECIFIED = 1, 2  # AVColorSpace values
# Players assume BT.709 for untagged video of at least this width or this height.
MIN_HD_WIDTH, MIN_HD_HEIGHT = 1280, 577


class PixelConverter:
    """Converts one stream's frames, on one thread at a time.

    Args:
        input_range: the values of 16-bit and float frames that become 0 and 255.
        description: names a frame in errors, such as "A frame of drive.mp4".
    """

    def __init__(self, input_range: InputRange | None, description: str) -> None:
        self._input_range, self._description = input_range, description
        self._reformatter = VideoReformatter()

    def convert_to_bgr(self, video_frame: av.VideoFrame) -> Image:
        """Return `video_frame` as uint8 BGR, (height, width, 3)."""
        if self._uses_input_range(video_frame.format):
            samples = self._read_samples(video_frame)
            image = convert_to_uint8(samples, self._input_range, self._description)
            if image.shape[2] == 1:
                image = np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR), np.uint8)
            return image
        is_hd = video_frame.width >= MIN_HD_WIDTH or video_frame.height >= MIN_HD_HEIGHT
        if is_hd and video_frame.colorspace == UNSPECIFIED:
            video_frame.colorspace = BT709
        return np.asarray(self._reformat(video_frame, "bgr24").to_ndarray(), np.uint8)

    def _uses_input_range(self, pixel_format: av.VideoFormat) -> bool:
        """YUV has a standard scale. So has 9- to 14-bit video, but grey may be a sensor's data."""
        bits = pixel_format.components[0].bits
        if pixel_format.name.startswith(("gray", "ya")):
            return bits >= 16 or (bits > 8 and self._input_range is not None)
        if pixel_format.is_bayer:  # Its components share each sample's bits.
            bits = pixel_format.bits_per_pixel
        return pixel_format.is_rgb and bits >= 16

    def _read_samples(self, video_frame: av.VideoFrame) -> NDArray[Any]:
        """Return the stored values as grey or BGR, (height, width, 1 or 3), without alpha."""
        is_rgb = video_frame.format.is_rgb
        is_float = re.search(r"f(16|32)", video_frame.format.name) is not None
        if not re.match(r"gray|gbra?p", video_frame.format.name):  # Only these are planar.
            planar_name = ("gbrp" if is_rgb else "gray") + ("f32le" if is_float else "16le")
            video_frame = self._reformat(video_frame, planar_name)
        components = video_frame.format.components[: 3 if is_rgb else 1]
        byte_order = ">" if video_frame.format.is_big_endian else "<"
        dtype = np.dtype(f"{byte_order}{'f' if is_float else 'u'}{(components[0].bits + 7) // 8}")
        planes = [video_frame.planes[component.plane] for component in reversed(components)]
        channels = [
            np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
            for plane in planes
        ]
        return np.stack(channels, axis=2)

    def _reformat(self, video_frame: av.VideoFrame, format_name: str) -> av.VideoFrame:
        try:
            return self._reformatter.reformat(video_frame, format=format_name, threads=1)
        except av.FFmpegError as error:
            raise EdgesegError(
                f"{self._description} has a colour space that FFmpeg cannot convert "
                f"({error.strerror}).",
                "Encode the video as BT.709.",
            ) from error
