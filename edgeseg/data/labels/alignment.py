"""Checking that labels have the size and the EXIF orientation of their image."""

from pathlib import Path

import PIL.Image

from edgeseg.errors import EdgesegError
from edgeseg.imaging.decoding import TRANSPOSED_ORIENTATIONS, UPRIGHT_ORIENTATION, get_orientation
from edgeseg.imaging.size import Size


def require_aligned(
    image_path: Path,
    image_size: Size,
    label_path: Path,
    label_size: Size,
    label_orientation: int | None,
) -> None:
    """Raise EdgesegError unless the labels certainly align with the image.

    Args:
        image_path: The image file, whose EXIF orientation is read.
        image_size: The image's size, after its orientation is applied.
        label_path: The mask or annotation file, for messages.
        label_size: The labels' size, after their orientation is applied.
        label_orientation: The labels' EXIF orientation, from 1 to 8, or None if they were drawn
            on the upright image.
    """
    with PIL.Image.open(image_path) as image:
        image_orientation = get_orientation(image)
    is_image_transposed = image_orientation in TRANSPOSED_ORIENTATIONS
    is_label_transposed = label_orientation in TRANSPOSED_ORIENTATIONS
    if image_size != label_size:
        if label_size == image_size[::-1] and is_image_transposed and not is_label_transposed:
            raise EdgesegError(
                f"The image {image_path} has an EXIF rotation that {label_path} does not share.",
                "Remove the tag (exiftool -Orientation= FILE), or rotate the labels upright.",
            )
        if label_size == image_size[::-1] and is_label_transposed:
            raise EdgesegError(
                f"The mask {label_path} has an EXIF rotation that its image does not share.",
                "Remove the tag (exiftool -Orientation= FILE).",
            )
        raise EdgesegError(
            f"{label_path} is {label_size}, but its image is {image_size} when upright "
            f"({image_path}).",
            "Export both at the same size.",
        )
    is_square = image_size.width == image_size.height
    is_proven_by_size = not is_square and is_image_transposed != is_label_transposed
    if label_orientation not in (None, image_orientation) and not is_proven_by_size:
        is_image_upright = image_orientation == UPRIGHT_ORIENTATION
        tagged, other = (label_path, image_path) if is_image_upright else (image_path, label_path)
        raise EdgesegError(
            f"{tagged} has an EXIF rotation that {other} does not share, and their sizes do not "
            "show which is correct.",
            "If they match in a viewer, apply it (mogrify -auto-orient FILE); if not, remove it "
            "(exiftool -Orientation= FILE).",
        )
