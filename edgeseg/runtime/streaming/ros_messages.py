"""Conversions between arrays and the ROS messages of rclpy or rosbags. It imports neither."""

import re
from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError, InputRangeError
from edgeseg.imaging.decoding import decode_image
from edgeseg.imaging.input_range import InputRange, convert_to_uint8
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.preprocess import Image
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.frame import NANOSECOND

IMAGE, COMPRESSED_IMAGE = IMAGE_TYPES = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"

_PIXEL_FORMATS_BY_PREFIX = {"mono": "grey"} | {
    name: name for name in PIXEL_FORMATS if name.startswith(("bgr", "rgb", "bayer"))
}
_PIXEL_FORMATS_BY_CHANNEL_COUNT = {1: "grey", 3: "bgr", 4: "bgra"}
# Maps a ROS encoding to its key in PIXEL_FORMATS and the dtype of a sample.
ENCODINGS = {
    **{
        f"{name}{8 * sample_bytes}": (pixel_format, f"u{sample_bytes}")
        for name, pixel_format in _PIXEL_FORMATS_BY_PREFIX.items()
        for sample_bytes in (1, 2)
    },
    **{name: (name, "u1") for name in ("uyvy", "yuyv", "nv12", "nv21")},
    "nv24": ("bgr", "u1"),  # `_read_pixels` converts it
    "yuv422": ("uyvy", "u1"),
    "yuv422_yuy2": ("yuyv", "u1"),
    # OpenCV's type names, which imply its channel order.
    **{
        f"{8 * sample_bytes}uc{channel_count}": (pixel_format, f"u{sample_bytes}")
        for channel_count, pixel_format in _PIXEL_FORMATS_BY_CHANNEL_COUNT.items()
        for sample_bytes in (1, 2)
    },
    "16sc1": ("grey", "i2"),
    "32fc1": ("grey", "f4"),
    "32fc3": ("bgr", "f4"),
}
# Depth images and point clouds also use these, so they are accepted only with an input range.
DEPTH_ENCODINGS = ("16uc1", "16sc1", "32fc1", "32fc3")
# The rows of `step` bytes in a message, for every two rows of the image.
PLANAR_ROW_COUNTS = {"nv12": 3, "nv21": 3, "nv24": 6}
# From limited-range BT.601 (Y, U, V, 1) to BGR, as OpenCV converts the other YUV encodings.
YUV_TO_BGR = np.array(
    [[1.164, 2.018, 0, -276.9], [1.164, -0.391, -0.813, 135.5], [1.164, 0, 1.596, -222.9]]
)


def is_h264(message: Any) -> bool:
    """Return whether `message` needs an `H264Decoder` instead of `decode_image_message`."""
    return "h264" in getattr(message, "format", "").lower()


def decode_image_message(message: Any, input_range: InputRange | None = None) -> tuple[Image, str]:
    """Return the uint8 pixels of a message, and their key in `PIXEL_FORMATS`.

    Args:
        message: a sensor_msgs Image or CompressedImage.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """
    is_compressed = hasattr(message, "format")
    format_label = (message.format if is_compressed else message.encoding).lower()
    if "compresseddepth" in format_label:
        raise EdgesegError(
            f"The format '{format_label}' is a depth image.", "Use the camera's colour topic."
        )
    if format_label.startswith(DEPTH_ENCODINGS) and input_range is None:
        raise InputRangeError(
            f"The encoding '{format_label.partition(';')[0].upper()}' is usually depth, not a "
            "camera's colour or grey image.",
            f"If it is an image, give its range with {format_parameter('input_range')}.",
        )
    description = f"The '{format_label}' image"
    if is_compressed:
        pixels, pixel_format = _decompress_pixels(bytes(message.data), format_label, description)
    else:
        pixels, pixel_format = _read_pixels(message, format_label)
    if pixels.dtype != np.uint8 and pixel_format in ("bgra", "rgba"):
        pixels, pixel_format = (
            pixels[..., :3],
            pixel_format[:3],
        )  # Alpha must not count towards the range.
    return convert_to_uint8(pixels, input_range, description), pixel_format


def _read_pixels(message: Any, encoding: str) -> tuple[NDArray[Any], str]:
    if encoding not in ENCODINGS:
        raise EdgesegError(
            f"The encoding '{message.encoding}' is not a supported colour or grey encoding.",
            "Use one such as rgb8, mono8, yuv422 or bayer_rggb8.",
        )
    content, (pixel_format, type_code) = np.frombuffer(message.data, np.uint8), ENCODINGS[encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    width, height, step = message.width, message.height, message.step
    row_count = height * PLANAR_ROW_COUNTS.get(encoding, 2) // 2
    channel_count = 1 if encoding in PLANAR_ROW_COUNTS else PIXEL_FORMATS[pixel_format].channels
    row_bytes = width * channel_count * dtype.itemsize
    if encoding in PLANAR_ROW_COUNTS and len(content) == row_count * width:
        step = width  # Publishers disagree on whether it includes the chroma plane.
    if not (0 < row_bytes <= step and 0 < row_count * step <= len(content)):
        raise EdgesegError(
            f"A {width}x{height} {message.encoding} image with a step of {step} cannot be "
            f"in {len(content)} bytes."
        )
    rows = content[: row_count * step].reshape(row_count, step)
    if encoding == "nv24":  # A row of interleaved U and V takes two steps.
        chroma = rows[height:].reshape(height, step, 2)[:, :width]
        pixels = cv2.transform(np.dstack([rows[:height, :width], chroma]), YUV_TO_BGR)
    else:
        pixels = rows[:, :row_bytes].view(dtype).reshape(row_count, width, channel_count)
    PIXEL_FORMATS[pixel_format].get_frame_size(pixels.shape)
    return pixels, pixel_format


def _decompress_pixels(
    content: bytes, format_label: str, description: str
) -> tuple[NDArray[Any], str]:
    """Decode a CompressedImage. `format_label` is like "rgb8; jpeg compressed bgr8"."""
    # The mask must align with the camera's other topics, to which no EXIF orientation applies.
    pixels = decode_image(content, description, apply_orientation=False)
    if pixels.ndim == 2:
        bayer_match = (
            re.match(r"bayer_[rgb]{4}", format_label) if "bgr" not in format_label[11:] else None
        )
        return pixels, bayer_match[0] if bayer_match else "grey"
    # For TIFF, image_transport keeps the camera's channel order and names no stored encoding.
    is_rgb = re.search(r"compressed rgb|^rgb\w+; tiff compressed\s*$", format_label)
    return pixels, "rgb" if is_rgb else "bgr"


def build_image_fields(pixels: NDArray[Any]) -> dict[str, Any]:
    """Return the fields of a sensor_msgs Image, except its header.

    Args:
        pixels: uint8 BGR, (height, width, 3), or uint8 or uint16, (height, width).
    """
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    return {
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "encoding": "bgr8" if pixels.ndim == 3 else f"mono{8 * pixels.itemsize}",
        "is_bigendian": 0,
        "step": rows.shape[1],
        "data": rows.ravel(),
    }


def quantize_confidence(confidence: NDArray[np.float32]) -> Image:
    """Convert float32 probabilities, (height, width), to uint8 from 0 to 255."""
    return np.asarray(cv2.convertScaleAbs(confidence, alpha=255), np.uint8)


def build_label_info(
    header: Any, class_names: tuple[str, ...], info_type: Any, class_type: Any
) -> Any:
    """Return a vision_msgs LabelInfo.

    Args:
        header: a std_msgs Header.
        class_names: the name of each class index.
        info_type: the LabelInfo class of rclpy or rosbags.
        class_type: the VisionClass class of the same library.
    """
    entries = [
        class_type(class_id=index, class_name=name) for index, name in enumerate(class_names)
    ]
    return info_type(header=header, class_map=entries, threshold=0.0)


def get_header_time(header: Any) -> Fraction:
    """Return the stamp of a std_msgs Header in seconds."""
    return header.stamp.sec + header.stamp.nanosec * NANOSECOND
