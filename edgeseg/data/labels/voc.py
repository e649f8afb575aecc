"""Pascal VOC's classes (Everingham et al.), and its palette, which many tools share."""

import re
from pathlib import Path

_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
CLASSES = tuple(_NAMES.split())


def compute_palette_color(index: int) -> int:
    """Return the colour of the class `index` in VOC's palette, packed as 0xRRGGBB."""
    # The index's bits go to red, green and blue in turn, from each channel's highest bit down.
    return sum((index >> bit & 1) << 23 - 8 * (bit % 3) - bit // 3 for bit in range(12))


VOID_COLOR = compute_palette_color(255)


def is_voc(mask_paths: list[Path]) -> bool:
    """Return whether all of `mask_paths` are named like Pascal VOC's own masks."""
    return all(
        path.parent.name == "SegmentationClass"
        and re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", path.stem)
        for path in mask_paths
    )
