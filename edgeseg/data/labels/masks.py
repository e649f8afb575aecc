"""Decoding mask files, before their values or colours are mapped to classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
from numpy.typing import ArrayLike, NDArray

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.imaging.decoding import MAX_IMAGE_PIXELS, UPRIGHT_ORIENTATION, get_orientation
from edgeseg.imaging.preprocess import Color

Labels = NDArray[np.int16]  # (height, width): each pixel's class index, or IGNORE
IGNORE = -1
GRAY_MULTIPLIER = 0x010101  # A grey level times this is its packed colour.


@dataclass(frozen=True)
class MaskFile:
    """The upright pixels of a mask file. Colours are packed as 0xRRGGBB.

    Args:
        path: The file.
        orientation: Its EXIF orientation, which has been applied.
        values: Grey levels or palette indices, (height, width). None if the file is RGB and has a
            pixel that is not grey.
        palette: The colour of each index, (256,), if the file has a palette.
        rgb: The colour of each pixel, (height, width), if the file is RGB.
    """

    path: Path
    orientation: int
    values: NDArray[np.uint16] | None
    palette: NDArray[np.uint32] | None = None
    rgb: NDArray[np.uint32] | None = None

    @property
    def pixels(self) -> NDArray[np.uint16] | NDArray[np.uint32]:
        """`values` if there are any, and otherwise the packed colours."""
        return self.get_colors() if self.values is None else self.values

    @property
    def has_colors(self) -> bool:
        """Whether the file is RGB or has a palette."""
        return self.palette is not None or self.rgb is not None

    def get_colors(self) -> NDArray[np.uint32]:
        """Return the packed colour of each pixel, (height, width)."""
        if self.rgb is not None:
            return self.rgb
        if self.palette is not None:
            return self.palette[self.pixels]
        return self.pixels * np.uint32(GRAY_MULTIPLIER)


def pack_color(rgb: ArrayLike) -> NDArray[np.uint32]:
    """Pack `rgb`, which is (..., 3) with values from 0 to 255, as 0xRRGGBB."""
    red, green, blue = np.moveaxis(np.asarray(rgb, np.uint32), -1, 0)
    return red << 16 | green << 8 | blue


def unpack_color(color: int) -> Color:
    """Return the red, green and blue of a `color` that is packed as 0xRRGGBB."""
    return color >> 16, color >> 8 & 255, color & 255


def read_mask(path: Path) -> MaskFile:
    """Decode the mask file `path`. Raise EdgesegError if its values cannot be read exactly."""
    try:
        # Pillow keeps a palette's indices, which OpenCV converts to colours.
        with PIL.Image.open(path) as image:
            _require_exact_decoding(path, image)
            orientation, has_palette = get_orientation(image), image.mode in ("P", "PA")
            is_upright = orientation == UPRIGHT_ORIENTATION
            pixels = np.asarray(image if is_upright else PIL.ImageOps.exif_transpose(image))
            palette_bytes = image.getpalette() or []
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise EdgesegError(
            f"The mask {path} cannot be read ({get_first_line(error)}).", "Export it again."
        ) from error
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if alpha.any():  # Editors leave arbitrary colours in transparent pixels.
            pixels = pixels * (alpha > 0)
    if pixels.ndim == 3 and pixels.shape[2] == 3:
        rgb, levels = pack_color(pixels), pixels[..., 0].astype(np.uint16)
        is_gray = np.array_equal(rgb, levels * np.uint32(GRAY_MULTIPLIER))
        return MaskFile(path, orientation, levels if is_gray else None, rgb=rgb)
    pixels = pixels.reshape(pixels.shape[:2])
    if pixels.itemsize > 2:
        if not np.isin(pixels, np.arange(IGNORE, 2**16)).all():
            raise EdgesegError(
                f"The mask {path} holds values that are not integers from -1 to 65535.",
                "Save it as a PNG of class indices.",
            )
        pixels = pixels.astype(np.int32)  # A float -1 has no defined conversion to uint16.
    palette = None
    if has_palette:
        palette = pack_color(np.reshape([*palette_bytes, *[0] * 768][:768], (256, 3)))
    return MaskFile(path, orientation, pixels.astype(np.uint16), palette)


def _require_exact_decoding(path: Path, image: PIL.ImageFile.ImageFile) -> None:
    if image.format in ("JPEG", "MPO"):
        raise EdgesegError(
            f"The mask {path} is a JPEG, which blurs labels.", "Export masks as PNG."
        )
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise EdgesegError(
            f"The mask {path} is {image.width}x{image.height}, past the limit of "
            f"{MAX_IMAGE_PIXELS:,} pixels.",
            "Split it and its image into tiles.",
        )
    # Pillow would keep only the high byte of each channel.
    if len(image.getbands()) > 1 and ";16" in str(image.tile):
        raise EdgesegError(
            f"The mask {path} has several 16-bit channels.", "Save it with one channel."
        )
