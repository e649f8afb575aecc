"""The argument structs of the kernels in kernels.cu, which documents their fields."""

from ctypes import Structure, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import count_halvings
from edgeseg.imaging.size import Size

SOURCE_PATH = Path(__file__).with_suffix(".cu")


def _make_fields(pointers: str, ints: str, longs: str = "") -> list[tuple[str, Any]]:
    groups = ((pointers, c_void_p), (longs, c_int64), (ints, c_int))
    return [(name, field_type) for names, field_type in groups for name in names.split()]


class ResizeFrameArguments(Structure):
    _fields_ = _make_fields(
        pointers="pixels chroma image",
        longs="row_stride column_stride channel_stride",
        ints="frame_width frame_height width height halving_count chroma_row_shift is_v_first "
        "is_full_range red_column red_row",
    )


class ArgmaxArguments(Structure):
    _fields_ = _make_fields(
        pointers="logits logits_copy argmax_indices nonfinite_flag",
        ints="class_count cell_count batch_id",
    )


class UpsampleArgmaxArguments(Structure):
    _fields_ = _make_fields(
        pointers="logits argmax_indices mask confidence",
        ints="class_count source_width source_height width height",
    )


class ResizeNearestArguments(Structure):
    _fields_ = _make_fields(
        pointers="source_mask mask", ints="source_width source_height width height"
    )


KERNEL_NAMES: dict[type[Structure], str] = {
    ResizeFrameArguments: "resize_frame",
    ArgmaxArguments: "argmax",
    UpsampleArgmaxArguments: "upsample_argmax",
    ResizeNearestArguments: "resize_nearest",
}


def build_resize_arguments(
    pointer: int,
    strides: tuple[int, ...],
    frame: Size,
    pixel_format: PixelFormat,
    image: int,
    size: Size,
) -> ResizeFrameArguments:
    """Return the arguments of the `resize_frame` kernel.

    The kernel reads every pixel format from a start address and three strides, with a second start
    address for chroma.

    Args:
        pointer: The device address of the uint8 frame.
        strides: The frame's strides in bytes, for two or three axes.
        frame: The frame's size in pixels.
        pixel_format: The frame's pixel format.
        image: The device address of the output, which is contiguous uint8 BGR.
        size: The size of the output.
    """
    row, column, channel = (*strides, 0)[:3]
    chroma = None
    if pixel_format.chroma == "packed":
        chroma = pointer + (1 - pixel_format.first_channel) * channel
    elif pixel_format.chroma == "semi_planar":
        chroma = pointer + frame.height * row
    pixels = pointer + pixel_format.first_channel * channel
    step = pixel_format.channel_step * channel
    halving_count = count_halvings(frame, size)
    layout = (
        pixel_format.chroma == "semi_planar",
        pixel_format.is_v_first,
        pixel_format.is_full_range,
        *(pixel_format.red_position or (-1, -1)),
    )
    return ResizeFrameArguments(
        pixels, chroma, image, row, column, step, *frame, *size, halving_count, *layout
    )
