"""Listing, reading and writing image files. The decoder is imported on first use."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from edgeseg.errors import EdgesegError
from edgeseg.files import get_natural_sort_key, require_file, write_atomically
from edgeseg.imaging.input_range import InputRange, convert_to_uint8
from edgeseg.imaging.preprocess import Image, Mask

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
IMAGE_SUFFIXES = TIFF_SUFFIXES | {
    *(".avif", ".bmp", ".dib", ".jp2", ".png", ".webp"),
    *(".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"),
    *(".pbm", ".pgm", ".pnm", ".ppm"),
}


def is_image(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not hidden. The file is not opened."""
    # Hidden files include the AppleDouble files, "._name.jpg", that macOS writes.
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def list_images(directory: Path) -> list[Path]:
    """Return the image files in `directory`, without its subdirectories, in natural sort order."""
    return sorted(filter(is_image, directory.iterdir()), key=get_natural_sort_key)


def require_images(directory: Path) -> list[Path]:
    """Return `list_images(directory)`, or raise EdgesegError if that is empty."""
    if images := list_images(directory):
        return images
    raise EdgesegError(f"The directory {directory} contains no images.", "Check the path.")


def read_image(path: Path, input_range: InputRange | None = None) -> Image:
    """Return the first page of an image file as uint8 BGR, (height, width, 3).

    Args:
        path: the file. Its EXIF orientation is applied.
        input_range: the range of a 16-bit or float image, as for `convert_to_uint8`.
    """
    with closing(read_pages(path, input_range)) as pages:
        return next(pages)


def read_pages(path: Path, input_range: InputRange | None = None) -> Generator[Image, None, None]:
    """Yield each page of an image file as uint8 BGR, (height, width, 3).

    Args:
        path: the file. Only a TIFF has several pages. Its EXIF orientation is applied.
        input_range: the range of a 16-bit or float image, as for `convert_to_uint8`.
    """
    from edgeseg.imaging.decoding import decode_pages

    description = f"The image {path}"
    with require_file(path, "image").open("rb") as file:
        for pixels in decode_pages(file, description):
            image = convert_to_uint8(pixels, input_range, description)
            if image.ndim == 2:
                image = np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR), np.uint8)
            yield image


def count_pages(path: Path) -> int:
    """Return the number of images that `read_pages` yields, without decoding them."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return 1
    from edgeseg.imaging import decoding

    with path.open("rb") as file:
        return decoding.count_pages(file)


def write_image(path: Path, pixels: Image | Mask) -> None:
    """Write an image file atomically.

    Args:
        path: the file. Its suffix selects the format.
        pixels: uint8 BGR, (height, width, 3); or uint8 or uint16 greyscale, (height, width).
    """
    try:
        is_encoded, content = cv2.imencode(path.suffix, pixels)
    except cv2.error:  # OpenCV has no encoder for this suffix, or for this channel count.
        is_encoded = False
    if not is_encoded:
        raise EdgesegError(f"The format of {path} cannot store this image.", "Use the suffix .png.")
    write_atomically(path, content.tobytes())
