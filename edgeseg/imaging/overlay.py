"""Drawing a mask over its frame, with a legend of the classes."""

from functools import lru_cache

import cv2
import numpy as np

from edgeseg.imaging.preprocess import Color, Image, Mask

OPACITY = 0.5
FONT = cv2.FONT_HERSHEY_SIMPLEX
MAX_LEGEND_ROWS = 16
LEGEND_ROW_FRACTION = 1 / 36  # a row's height, as a fraction of the frame's shorter side
MIN_ROW_PIXELS = 12
LEGEND_SAMPLING_STEP = 4
MAX_NAME_LENGTH = 24


def draw_overlay(frame: Image, mask: Mask, colors: tuple[Color, ...]) -> Image:
    """Return a new uint8 BGR image: `frame` blended with the colour of each pixel's class.

    Args:
        frame: uint8 BGR, (height, width, 3).
        mask: class indices, (height, width).
        colors: the RGB colour of each class.
    """
    palette = _build_palette(colors)
    if mask.dtype == np.uint8:
        color_mask = cv2.applyColorMap(mask, palette[:, None])
    else:
        color_mask = palette.take(mask, axis=0)
    return np.asarray(
        cv2.addWeighted(frame, 1 - OPACITY, color_mask, OPACITY, 0, color_mask), np.uint8
    )


@lru_cache(maxsize=8)
def _build_palette(colors: tuple[Color, ...]) -> Image:
    """Return a BGR lookup table. applyColorMap needs 256 rows, so a shorter one is padded."""
    palette = np.zeros((max(256, len(colors)), 3), np.uint8)
    palette[: len(colors), ::-1] = colors
    return palette


def count_pixels(mask: Mask, class_count: int) -> list[int]:
    """Return the number of pixels of each class.

    Args:
        mask: uint8 or uint16 class indices, (height, width).
        class_count: the length of the result. Larger indices are not counted.
    """
    # calcHist returns float32, which is exact only up to 2**24, so a large mask is split.
    parts = np.array_split(mask, 1 + mask.size // 2**23)
    counts = (
        cv2.calcHist([part], [0], None, [class_count], [0, class_count])
        for part in parts
        if part.size
    )
    return np.sum([histogram.ravel().astype(np.int64) for histogram in counts], 0).tolist()


def draw_legend(
    image: Image, mask: Mask, classes: tuple[str, ...], colors: tuple[Color, ...]
) -> None:
    """Draw a legend of the largest classes in `mask`, in class order, at the top left of `image`.

    The legend takes at most half of the height. It is omitted if it needs over half of the width.

    Args:
        image: uint8 BGR, (height, width, 3). It is modified in place.
        mask: class indices, (height, width).
        classes: the name of each class.
        colors: the RGB colour of each class.
    """
    height = max(MIN_ROW_PIXELS, round(min(mask.shape) * LEGEND_ROW_FRACTION))
    counts = count_pixels(mask[::LEGEND_SAMPLING_STEP, ::LEGEND_SAMPLING_STEP], len(classes))
    indices_by_area = sorted(np.flatnonzero(counts), key=lambda index: -counts[index])
    legend_indices = sorted(indices_by_area[: min(MAX_LEGEND_ROWS, len(image) // 2 // height)])
    rows = [
        _render_legend_row(_get_label(classes[index], int(index)), colors[index], height)
        for index in legend_indices
    ]
    width = max((row.shape[1] for row in rows), default=0)
    if width <= image.shape[1] // 2:
        image[: height * len(rows), :width] = 0
        for row_index, row in enumerate(rows):
            image[row_index * height : (row_index + 1) * height, : row.shape[1]] = row


@lru_cache(maxsize=256)
def _get_label(name: str, class_index: int) -> str:
    """Return `name`, or `class_index` if the font lacks one of its characters."""
    label = " ".join(name.split())[:MAX_NAME_LENGTH]
    return label if label and all(map(_has_glyph, label)) else str(class_index)


def _has_glyph(character: str) -> bool:
    if character.isascii() or not character.isprintable():
        return character.isprintable()
    # For a missing glyph, OpenCV 5 draws one question mark, and OpenCV 4 one for each UTF-8 byte.
    image, *placeholders = (
        cv2.putText(np.zeros((32, 64), np.uint8), text, (4, 24), FONT, 0.6, (255,))
        for text in (character, "?", "?" * len(character.encode()))
    )
    return not any(np.array_equal(image, placeholder) for placeholder in placeholders)


@lru_cache(maxsize=256)
def _render_legend_row(name: str, color: Color, height: int) -> Image:
    margin, thickness = height // 6, 1 + height // 40
    scale = cv2.getFontScaleFromHeight(FONT, round(0.55 * height), thickness)
    (width, _), _ = cv2.getTextSize(name, FONT, scale, thickness)
    row = np.zeros((height, height + width + 3 * margin, 3), np.uint8)
    row[margin:-margin, margin : height - margin] = color[::-1]
    origin = height + margin, round(0.75 * height)
    cv2.putText(row, name, origin, FONT, scale, (255, 255, 255), thickness, cv2.LINE_AA)
    return row
