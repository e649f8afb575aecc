"""The decoder for all still images: files, data sets and compressed camera messages.

Pillow identifies every image and decodes most. simplejpeg decodes JPEG, because Pillow ignores
libjpeg's warnings about corrupt data. OpenCV decodes 16-bit and float colour, because Pillow
reduces the first to 8 bits and has no mode for the second.
"""

import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import cv2
import numpy as np
import PIL.Image
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, TiffImagePlugin

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.imaging import tiff

MAX_IMAGE_PIXELS = 2**27
UPRIGHT_ORIENTATION = 1
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# By EXIF orientation: the row step and the column step, applied after any transposition.
ORIENTATION_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
HIGH_BIT_DEPTH_GRAY_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
MAX_JPEG_PADDING_BYTES = 16  # cameras leave a few before a marker; a damaged scan leaves more
JPEG_CORRUPTION_PATTERN = "(?i)corrupt jpeg data|premature end"
STANDARD_AC_TABLE = bytes.fromhex("10 00020103030204030505040400 00017d")  # ITU T.81, table K.5
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, HUFFMAN_TABLES, START_OF_SCAN, FIRST_METADATA_MARKER = 0xC0, 0xC4, 0xDA, 0xE0
JPEG_SEGMENT_PATTERN = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # marker, length
RESTART_INTERVAL, RESTART_MARKER_PATTERN = 0xDD, re.compile(rb"\xff[\xd0-\xd7]")
BASELINE_SCAN_PARAMETERS = bytes([0, 63, 0])  # the last bytes of a scan header
ZEROED_BLOCK = bytes(256)
JPEG_2000_SIZ_MARKERS, JPEG_2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42  # ITU T.800, table A.9
DECODER_ERRORS = (
    *(OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error, cv2.error),
    RuntimeError,  # from Pillow's AVIF decoder
)

OPENCV_LOG_LEVEL_SILENT = 0

Pixels = NDArray[Any]  # (height, width, 3) BGR, or (height, width) grey, in the file's own dtype

# MAX_IMAGE_PIXELS replaces Pillow's size warning, and metadata that it cannot parse is not used.
# Images are decoded on several threads, where `catch_warnings` is not safe.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning, append=True)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.", append=True)


def decode_image(content: bytes, description: str, apply_orientation: bool = True) -> Pixels:
    """Decode the first page of an image in memory. The arguments are those of `decode_pages`."""
    return next(decode_pages(io.BytesIO(content), description, apply_orientation))


def decode_pages(
    file: BinaryIO, description: str, apply_orientation: bool = True
) -> Iterator[Pixels]:
    """Yield each page of a TIFF, or the one image of another format, without alpha.

    Args:
        file: a seekable binary file.
        description: names the image in errors, such as "The image a.png".
        apply_orientation: whether to rotate and mirror the pixels as the EXIF tag says.

    Raises:
        EdgesegError: the image is damaged, is not an image, or has too many pixels.
    """
    with _wrap_decoder_errors(description):
        if _is_tiff(file):
            yield from _decode_tiff_pages(file, description, apply_orientation)
            return
        image = PIL.Image.open(file)
        _check_pixel_count(*image.size, description)
        if _needs_opencv(image, file):
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
            flags |= 0 if apply_orientation else cv2.IMREAD_IGNORE_ORIENTATION
            yield _decode_with_opencv(_read_bytes(file), flags)
            return
        # Pillow would decode a corrupt JPEG without an error, so simplejpeg is tried first.
        pixels = _decode_jpeg(file) if image.format in ("JPEG", "MPO") else None
        if pixels is None:
            pixels = _decode_with_pillow(image)
        yield _apply_orientation(pixels, get_orientation(image)) if apply_orientation else pixels


def count_pages(file: BinaryIO) -> int:
    """Return the number of pages that the headers of `file` list, or 1 if they are unreadable."""
    with suppress(*DECODER_ERRORS):
        if _is_tiff(file):
            return sum(1 for _ in tiff.read_page_tags(file))
    return 1


def get_orientation(image: PIL.Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8, without decoding its pixels."""
    try:
        # The base class's method, since the PNG one decodes every pixel.
        orientation = PIL.Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return UPRIGHT_ORIENTATION  # Viewers ignore damaged EXIF too.
    return int(orientation) if orientation and orientation in range(2, 9) else UPRIGHT_ORIENTATION


@contextmanager
def _wrap_decoder_errors(description: str) -> Iterator[None]:
    try:
        yield
    except PIL.Image.DecompressionBombError as error:
        raise _make_size_error(description) from error
    except DECODER_ERRORS as error:
        is_unknown = isinstance(error, PIL.UnidentifiedImageError)
        detail = "" if is_unknown else f" ({get_first_line(error)})"
        raise EdgesegError(
            f"{description} cannot be decoded: it is corrupt or not an image{detail}."
        ) from error


def _is_tiff(file: BinaryIO) -> bool:
    return _read_bytes(file, 4) in TiffImagePlugin.PREFIXES


def _decode_tiff_pages(
    file: BinaryIO, description: str, apply_orientation: bool
) -> Iterator[Pixels]:
    image, content = None, bytearray()
    with suppress(PIL.UnidentifiedImageError):  # It has no mode for some, such as float RGB.
        image = PIL.Image.open(file)
    for index, tags in tiff.read_page_tags(file):
        size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        _check_pixel_count(int(size[0]), int(size[1]), description)
        if image and tiff.is_supported_by_pillow(tags):
            image.seek(index)
            yield _decode_with_pillow(image)  # Pillow always applies a TIFF's orientation.
            continue
        content = content or bytearray(_read_bytes(file))
        decode = partial(_decode_with_opencv, flags=cv2.IMREAD_UNCHANGED)
        pixels = tiff.decode_bands(content, tags, decode)
        orientation = tags.get(ExifTags.Base.Orientation, UPRIGHT_ORIENTATION)
        yield _apply_orientation(pixels, orientation if apply_orientation else UPRIGHT_ORIENTATION)


def _needs_opencv(image: PIL.Image.Image, file: BinaryIO) -> bool:
    """Return whether Pillow would reduce the samples to 8 bits, or would be too slow."""
    if image.format == "PPM":  # Pillow rescales these in Python, a sample at a time.
        return image.mode == "I" or _get_ppm_maximum(image) > 255
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        content = _read_bytes(file)
        position = content.find(JPEG_2000_SIZ_MARKERS) + JPEG_2000_DEPTH_OFFSET
        return content[position : position + 1] == bytes([16 - 1])
    return image.mode not in HIGH_BIT_DEPTH_GRAY_MODES and ";16B" in str(getattr(image, "tile", ""))


def _get_ppm_maximum(image: Any) -> int:
    arguments = image.tile[0].args
    return arguments[-1] if image.tile[0].codec_name != "raw" and image.mode != "1" else 255


def _decode_with_pillow(image: PIL.Image.Image) -> Pixels:
    if image.mode in (*HIGH_BIT_DEPTH_GRAY_MODES, "L"):
        pixels = np.array(image)
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    # Not alpha-blended: a fourth band is as often infrared as it is opacity.
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2BGR)


def _decode_jpeg(file: BinaryIO) -> Pixels | None:
    """Decode with simplejpeg, which reports libjpeg's warnings.

    Returns:
        The pixels, or None for a valid file that Pillow must decode, such as a CMYK one.

    Raises:
        ValueError: the pixel data is corrupt.
    """
    content = _read_bytes(file)
    header, scan, has_standard_tables = _split_jpeg(content)
    # libjpeg accepts a run of zeros that decodes to the right number of pixels. Optimized Huffman
    # tables encode a flat area as zeros. The standard tables, which cameras use, never do.
    if has_standard_tables and ZEROED_BLOCK in scan.rstrip(b"\0"):
        raise ValueError("a block of its pixel data is zeroed")
    with suppress(ValueError):
        color_space = simplejpeg.decode_jpeg_header(content)[2]
        if color_space == "Gray":
            return simplejpeg.decode_jpeg(content, "GRAY")[..., 0]
        pixels = simplejpeg.decode_jpeg(content, "BGR")
        return None if color_space in ("CMYK", "YCCK") else pixels
    # Only the first warning is reported, so a harmless one about the header would hide damage.
    if has_standard_tables:  # Trailing zeros would be decoded in place of missing data.
        scan = scan[: len(scan.rstrip(b"\0")) + MAX_JPEG_PADDING_BYTES]
    minimal_content = header + scan + END_OF_IMAGE
    try:
        simplejpeg.decode_jpeg(minimal_content, "BGR", min_height=1, min_width=1)
    except ValueError as error:
        is_corrupt = re.search(JPEG_CORRUPTION_PATTERN, str(error))
        if is_corrupt and not _is_padding(str(error), minimal_content):
            raise
        if is_corrupt and _is_restart_marker_missing(header, scan):
            raise ValueError("a part of its pixel data is missing") from error
    return None


def _find_segments(content: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start offset and end offset of each segment, up to the first scan's."""
    end, marker = len(START_OF_IMAGE), None
    while marker != START_OF_SCAN:
        if not (match := JPEG_SEGMENT_PATTERN.search(content, end)):
            raise ValueError("it has no pixel data")
        marker, end = match[1][0], match.start(2) + int.from_bytes(match[2], "big")
        yield marker, match.start(), end


def _split_jpeg(content: bytes) -> tuple[bytes, bytes, bool]:
    """Split a JPEG file at the start of its first scan.

    Returns:
        Its header without metadata or padding, its pixel data, and whether that uses the standard
        Huffman tables. Motion JPEG implies them by having none.
    """
    header, markers = START_OF_IMAGE, set[int]()
    for marker, start, end in _find_segments(content):
        markers.add(marker)
        if marker < FIRST_METADATA_MARKER:
            header += content[start:end]
    if is_baseline := BASELINE_FRAME in markers:  # Some phones write zeros, which libjpeg ignores.
        header = header[: -len(BASELINE_SCAN_PARAMETERS)] + BASELINE_SCAN_PARAMETERS
    if STANDARD_AC_TABLE in header or (is_baseline and HUFFMAN_TABLES not in markers):
        return header, content[end:].partition(END_OF_IMAGE)[0], True
    return header, content[end:], False


def _is_padding(message: str, content: bytes) -> bool:
    """Return whether libjpeg's warning is only about padding bytes, which many webcams write."""
    if not (match := re.search(r"(\d+) extraneous bytes before marker 0x(\w\w)", message)):
        return False
    count, marker = int(match[1]), bytes([0xFF, int(match[2], 16)])
    padding = content.rpartition(marker)[0][-count:][MAX_JPEG_PADDING_BYTES:]
    return len(set(padding)) <= 1


def _is_restart_marker_missing(header: bytes, scan: bytes) -> bool:
    """Return whether a baseline scan has too few restart markers for the image's size.

    libjpeg does not report that after a warning about padding before an earlier marker.
    """
    # A segment's data follows its marker and its length, of two bytes each.
    segments = {marker: header[start + 4 : end] for marker, start, end in _find_segments(header)}
    interval = int.from_bytes(segments.get(RESTART_INTERVAL, b""), "big")
    if not interval or BASELINE_FRAME not in segments:
        return False
    frame = segments[BASELINE_FRAME]  # ITU T.81, table B.2
    height, width, component_count = struct.unpack_from(">xHHB", frame)
    sampling_factors = frame[7::3] if component_count > 1 else b"\x11"
    column_count = math.ceil(width / (8 * max(factors >> 4 for factors in sampling_factors)))
    row_count = math.ceil(height / (8 * max(factors & 15 for factors in sampling_factors)))
    return len(RESTART_MARKER_PATTERN.findall(scan)) < (column_count * row_count - 1) // interval


def _decode_with_opencv(content: bytes | bytearray, flags: int) -> Pixels:
    # OpenCV would print libtiff's warnings and errors.
    opencv_logging = getattr(cv2.utils, "logging", cv2)  # In OpenCV 4.8 it is at the top level.
    log_level = opencv_logging.setLogLevel(OPENCV_LOG_LEVEL_SILENT)
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    finally:
        if log_level != OPENCV_LOG_LEVEL_SILENT:  # Otherwise another thread restores it.
            opencv_logging.setLogLevel(log_level)
    if pixels is None:
        raise ValueError("its sample format is unsupported, or its pixel data is damaged")
    return pixels


def _apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    row_step, column_step = ORIENTATION_STEPS.get(orientation, (1, 1))
    pixels = cv2.transpose(pixels) if orientation in TRANSPOSED_ORIENTATIONS else pixels
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def _read_bytes(file: BinaryIO, count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)


def _check_pixel_count(width: int, height: int, description: str) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise _make_size_error(description)


def _make_size_error(description: str) -> EdgesegError:
    return EdgesegError(
        f"{description} is past the limit of {MAX_IMAGE_PIXELS:,} pixels.",
        "Crop it or scale it down.",
    )
