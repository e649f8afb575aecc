"""The mapping from a dataset's mask values, colours or class names to class indices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgeseg.data.labels.class_names import CLASSES_FILE
from edgeseg.data.labels.masks import GRAY_MULTIPLIER, IGNORE, Labels, MaskFile, unpack_color
from edgeseg.data.labels.parsing import format_truncated_list
from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Color

UNLABELLED_VALUES = (255, 2**16 - 1)
UNKNOWN_LABEL = -2
LABEL_MAP_FILE = "labelmap.txt"


def build_value_table(label_by_value: Mapping[int, int]) -> NDArray[np.int16]:
    """Return `label_by_value` as a lookup table of every 16-bit mask value, (65536,).

    The values that it lacks map to UNKNOWN_LABEL, except that UNLABELLED_VALUES map to IGNORE.
    """
    table = np.full(2**16, UNKNOWN_LABEL, np.int16)
    table[list(UNLABELLED_VALUES)] = IGNORE
    table[list(label_by_value)] = list(label_by_value.values())
    return table


def build_index_table(
    class_values: Iterable[int], void_values: Iterable[int] = ()
) -> NDArray[np.int16]:
    """Return the table of `build_value_table` for masks that have one value for each class.

    Args:
        class_values: The mask value of each class, in index order.
        void_values: Further mask values that map to IGNORE.
    """
    label_by_value = {value: label for label, value in enumerate(class_values)}
    return build_value_table(dict.fromkeys(void_values, IGNORE) | label_by_value)


def get_gray_labels(label_by_color: Mapping[int, int]) -> dict[int, int]:
    """Return the entries of `label_by_color` whose packed colour is grey, keyed by grey level."""
    return {
        color // GRAY_MULTIPLIER: label
        for color, label in label_by_color.items()
        if color % GRAY_MULTIPLIER == 0
    }


@dataclass(frozen=True, eq=False)
class ClassMapping:
    """A dataset's classes, and how its files denote them. A label is a class index or IGNORE.

    Args:
        classes: The class names, in index order.
        label_by_value: The table of `build_value_table`, for grey levels and palette indices.
        label_by_color: Labels by colour, packed as 0xRRGGBB. If it is not empty, it applies to
            every RGB or palette mask.
        label_by_name: Labels by normalized class name, for shapes.
        expected_palette: For each palette index, the packed colour that it must have in every
            mask, and the path of a mask in which it does.
        class_file_name: The file in which a user adds a class, for messages.
        has_class_names: False if `classes` are placeholders.
        colors: The RGB colour of each class, or empty if the labels define none.
        terms: The licence terms that a model trained on the dataset inherits, or "".
    """

    classes: tuple[str, ...]
    label_by_value: NDArray[np.int16] = field(default_factory=lambda: build_value_table({}))
    label_by_color: dict[int, int] = field(default_factory=dict)
    label_by_name: dict[str, int] = field(default_factory=dict)
    expected_palette: dict[int, tuple[int, Path]] = field(default_factory=dict)
    class_file_name: str = CLASSES_FILE
    has_class_names: bool = True
    colors: tuple[Color, ...] = ()
    terms: str = ""

    def decode_mask(self, mask: MaskFile) -> Labels:
        """Return the int16 labels of `mask`, (height, width). An unmapped pixel is an error."""
        if self.label_by_color and mask.has_colors:
            return self._decode_colors(mask)
        if mask.values is None:
            raise EdgesegError(
                f"The mask {mask.path} holds colours, but the classes are defined by index.",
                f"Save it as class indices, or give each class its colour in {LABEL_MAP_FILE}.",
            )
        self._require_expected_palette(mask)
        labels = self.label_by_value[mask.values]
        if labels.min() == UNKNOWN_LABEL:
            unknown_values = format_truncated_list(np.unique(mask.values[labels == UNKNOWN_LABEL]))
            class_values = format_truncated_list(np.flatnonzero(self.label_by_value >= 0))
            raise EdgesegError(
                f"The mask {mask.path} holds the value {unknown_values}, where the classes are "
                f"{class_values}.",
                "Correct it, resizing masks only by nearest neighbour, or add the class to "
                f"{self.class_file_name}.",
            )
        return labels

    def _decode_colors(self, mask: MaskFile) -> Labels:
        known_colors, labels = np.array(sorted(self.label_by_color.items())).T
        colors = mask.get_colors()
        indices = np.searchsorted(known_colors[:-1].astype(np.uint32), colors)
        if (unknown_colors := colors[known_colors[indices] != colors]).size:
            unknown_rgb = map(unpack_color, np.unique(unknown_colors).tolist())
            raise EdgesegError(
                f"The mask {mask.path} holds the colour {format_truncated_list(unknown_rgb, 3)}, "
                "which no class has.",
                "Draw it without anti-aliasing, or give each class its colour in "
                f"{LABEL_MAP_FILE}.",
            )
        return labels.astype(np.int16)[indices]

    def _require_expected_palette(self, mask: MaskFile) -> None:
        """Detect a palette that a PNG optimizer has reordered, which would swap classes."""
        if mask.palette is None:
            return
        for index, (color, example_path) in self.expected_palette.items():
            if mask.palette[index] != color and index in mask.pixels:
                raise EdgesegError(
                    f"The masks {mask.path} and {example_path} give the index {index} different "
                    "colours.",
                    f"If colours define the classes, list them in {LABEL_MAP_FILE}; if indices "
                    "do, save the masks with one palette.",
                )
