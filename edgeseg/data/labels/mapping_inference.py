"""Inferring a class mapping from the masks' pixels, where no file defines one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgeseg.data.labels import voc
from edgeseg.data.labels.class_mapping import (
    LABEL_MAP_FILE,
    UNLABELLED_VALUES,
    ClassMapping,
    build_index_table,
    build_value_table,
    get_gray_labels,
)
from edgeseg.data.labels.class_names import CLASSES_FILE, require_class_count
from edgeseg.data.labels.masks import GRAY_MULTIPLIER, IGNORE, MaskFile, read_mask, unpack_color
from edgeseg.data.labels.parsing import format_truncated_list
from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import make_placeholder_name
from edgeseg.sampling import sample_evenly

SAMPLED_MASK_COUNT = 16
# A lower value is always a class index. Any other is one only if half of those below it occur.
SMALL_INDEX_LIMIT = 32
MAX_COLORS = 256
BINARY_VALUES = frozenset((0, 255))


@dataclass
class _MaskStatistics:
    """The values and colours of a set of masks. A solid one fills a 2x2 block somewhere."""

    color_mask_count: int = 0
    index_mask_count: int = 0
    # Each set of values that a mask holds, with the first such mask.
    path_by_value_set: dict[frozenset[int], Path] = field(default_factory=dict)
    solid_values: set[int] = field(default_factory=set)
    solid_colors: set[int] = field(default_factory=set)
    palette: dict[int, tuple[int, Path]] = field(default_factory=dict)

    def add_mask(self, mask: MaskFile) -> None:
        solid_values = _find_solid_values(mask.pixels)
        if mask.values is None:
            self.color_mask_count += 1
            self.solid_colors.update(solid_values[: MAX_COLORS + 1])
            return
        values = frozenset(np.flatnonzero(np.bincount(mask.values.ravel())).tolist())
        self.path_by_value_set.setdefault(values, mask.path)
        self.solid_values.update(solid_values)
        # Only small values prove indices: black, white and visible greys could also be colours.
        self.index_mask_count += any(0 < value < SMALL_INDEX_LIMIT for value in values)
        if mask.palette is not None:
            for index in values:
                self.palette.setdefault(index, (int(mask.palette[index]), mask.path))
        elif mask.rgb is not None:
            self.solid_colors.update(level * GRAY_MULTIPLIER for level in solid_values)


def _find_solid_values(pixels: NDArray[np.uint16] | NDArray[np.uint32]) -> list[int]:
    """Return the values that fill a 2x2 block. Those along an anti-aliased edge do not."""
    corner = pixels[1:, 1:]
    is_solid = (
        (corner == pixels[:-1, 1:]) & (corner == pixels[1:, :-1]) & (corner == pixels[:-1, :-1])
    )
    is_solid[:, 1:] &= ~is_solid[:, :-1]  # One pixel of each run is enough, and sorts faster.
    return np.unique(corner[is_solid]).tolist()


def infer_class_mapping(mask_paths: Sequence[Path], names: tuple[str, ...]) -> ClassMapping:
    """Decide whether masks hold colours, binary values or class indices, and map them to classes.

    Args:
        mask_paths: All masks of the dataset.
        names: The class names in index order, or () if they are unknown. With more than two, the
            class count is certain, so only a sample of the masks is read.
    """
    statistics = _MaskStatistics()
    for path in sample_evenly(mask_paths, SAMPLED_MASK_COUNT) if len(names) > 2 else mask_paths:
        with suppress(EdgesegError):  # The error is reported when its sample is loaded.
            statistics.add_mask(read_mask(path))
    if statistics.color_mask_count > statistics.index_mask_count:
        return _infer_color_mapping(sorted(statistics.solid_colors), names, mask_paths[0].parent)
    if len(names) <= 2 and _is_binary(statistics):
        return ClassMapping(
            names or ("background", "foreground"),
            build_index_table((0, 255)),
            has_class_names=bool(names),
        )
    class_count = len(names) or _infer_class_count(statistics.path_by_value_set)
    return ClassMapping(
        names or tuple(map(make_placeholder_name, range(class_count))),
        build_index_table(range(class_count)),
        expected_palette=statistics.palette,
        has_class_names=bool(names),
    )


def _is_binary(statistics: _MaskStatistics) -> bool:
    path_by_value_set = statistics.path_by_value_set
    values = set().union(*path_by_value_set)
    if (
        values == {0, 1, 255}
        and BINARY_VALUES in path_by_value_set
        and not any({1, 255} <= value_set for value_set in path_by_value_set)
    ):
        other_path = next(path for value_set, path in path_by_value_set.items() if 1 in value_set)
        raise EdgesegError(
            f"The mask {path_by_value_set[BINARY_VALUES]} holds 0 and 255, but {other_path} "
            "holds 1.",
            "Give the foreground one value in all masks; if 255 means unlabelled here, save it "
            "as 65535.",
        )
    has_blurred_edges = (
        statistics.solid_values == BINARY_VALUES
        and max(values - BINARY_VALUES, default=0) > SMALL_INDEX_LIMIT
    )
    return values == BINARY_VALUES or has_blurred_edges


def _infer_class_count(path_by_value_set: dict[frozenset[int], Path]) -> int:
    """Count the classes without high outliers, so that loading a mask with one reports it."""
    if not path_by_value_set:
        return 2  # No mask is readable, and loading each one reports why.
    all_values = set().union(*path_by_value_set)
    values = sorted(all_values - set(UNLABELLED_VALUES))
    indices = (
        value for rank, value in enumerate(values, 1) if value < max(SMALL_INDEX_LIMIT, 2 * rank)
    )
    class_count = max(indices, default=0) + 1
    largest_set = max(path_by_value_set, key=lambda value_set: (len(value_set), max(value_set)))
    example_path = path_by_value_set[largest_set]
    if (class_count < 2 and any(values)) or (class_count == 255 and 255 in all_values):
        raise EdgesegError(
            f"The mask {example_path} looks like shades of grey: "
            f"{format_truncated_list(sorted(largest_set))}.",
            "Save class indices 0, 1, 2, ...; if these are indices, name them all in "
            f"{CLASSES_FILE}.",
        )
    require_class_count(class_count, example_path.parent)
    return class_count


def _infer_color_mapping(
    colors: list[int], names: tuple[str, ...], mask_directory: Path
) -> ClassMapping:
    """Give VOC's colours VOC's indices. Number any other set of packed `colors` in its order."""
    voc_colors = list(map(voc.compute_palette_color, range(len(names) or len(voc.CLASSES))))
    non_void_colors = [color for color in colors if color != voc.VOID_COLOR]
    is_one_class_on_black = len(colors) == len(names) == 2 and colors[0] == 0
    label_by_color = {}
    if non_void_colors and set(non_void_colors) <= set(voc_colors):
        label_by_color[voc.VOID_COLOR] = IGNORE
        colors = voc_colors[: len(names) or max(map(voc_colors.index, non_void_colors)) + 1]
    elif not 2 <= len(colors) <= MAX_COLORS or (names and not is_one_class_on_black):
        examples = format_truncated_list(map(unpack_color, colors), 3) or "all are blended"
        raise EdgesegError(
            f"No file defines which colour in {mask_directory} is which class: {examples}.",
            f"Write {LABEL_MAP_FILE} in the data directory, with a line like road:128,64,128:: "
            "for each class.",
        )
    require_class_count(len(colors), mask_directory)
    label_by_color |= {color: label for label, color in enumerate(colors)}
    return ClassMapping(
        names or tuple(map(make_placeholder_name, range(len(colors)))),
        build_value_table(get_gray_labels(label_by_color)),
        label_by_color,
        class_file_name=LABEL_MAP_FILE,
        has_class_names=bool(names),
        colors=tuple(map(unpack_color, colors)),
    )
