"""Reading class mappings from CVAT's labelmap.txt and Roboflow's _classes.csv."""

import csv
import re
from pathlib import Path

from edgeseg.data.labels import voc
from edgeseg.data.labels.class_mapping import ClassMapping, build_value_table, get_gray_labels
from edgeseg.data.labels.class_names import (
    CLASSES_FILE,
    assign_class_indices,
    list_class_names,
    normalize_class_name,
    require_class_count,
)
from edgeseg.data.labels.masks import IGNORE, pack_color, unpack_color
from edgeseg.data.labels.parsing import read_lines, wrap_parse_errors
from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import generate_distinct_colors

VALUE_TABLE_FILE = "_classes.csv"


def read_label_map(root: Path, path: Path) -> ClassMapping:
    """Read a labelmap.txt. In a grey mask, the value n denotes its nth class, counted from 0.

    Args:
        root: The dataset's directory, whose classes.txt may reorder the classes.
        path: The file, with lines of name:R,G,B:parts:actions.
    """
    names: list[str] = []
    name_by_color: dict[int, str] = {}
    fix = "Write name:R,G,B::, as CVAT does."
    for line_number, line in read_lines(path):
        if line.startswith("#"):
            continue
        with wrap_parse_errors(f"Line {line_number} of {path}", "a class", fix):
            name, color = _parse_label_map_line(line, len(names))
            if name_by_color.setdefault(color, name) != name:
                raise ValueError(f"{name} has the colour of {name_by_color[color]}")
        names.append(name)
    label_by_name = _assign_labels(root, path, names)
    label_by_color = {color: label_by_name[name] for color, name in name_by_color.items()}
    label_by_index = {index: label_by_name[name] for index, name in enumerate(names)}
    classes = list_class_names(label_by_name)
    rgb_by_label = {label: unpack_color(color) for color, label in label_by_color.items()}
    default_colors = generate_distinct_colors(len(classes))
    return ClassMapping(
        classes,
        build_value_table(get_gray_labels(label_by_color) | label_by_index),
        {voc.VOID_COLOR: IGNORE} | label_by_color,
        class_file_name=path.name,
        colors=tuple(rgb_by_label.get(label, rgb) for label, rgb in enumerate(default_colors)),
    )


def _parse_label_map_line(line: str, index: int) -> tuple[str, int]:
    """Return the class name and its packed colour, which defaults to VOC's for `index`."""
    if name_only_match := re.fullmatch(r"([^:]+):\s*:.*", line):
        return normalize_class_name(name_only_match[1]), voc.compute_palette_color(index)
    match = re.fullmatch(r"(.+?):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?", line)
    if not match or max(rgb := list(map(int, match.groups()[1:]))) > 255:
        raise ValueError(f"{line[:60]!r} gives no colour")
    return normalize_class_name(match[1]), int(pack_color(rgb))


def read_value_tables(root: Path, paths: list[Path]) -> ClassMapping:
    """Read and merge _classes.csv files, which must not contradict each other.

    Args:
        root: The dataset's directory, whose classes.txt may reorder the classes.
        paths: The files, one for each split, with rows of a pixel value and a class name.
    """
    name_by_value: dict[int, str] = {}
    fix = "Write rows like '1,road', as Roboflow's semantic mask export does."
    for path in paths:
        for line_number, line in read_lines(path):
            location = f"Line {line_number} of {path}"
            with wrap_parse_errors(location, "a pixel value and a class", fix):
                if row := _parse_value_row(line):
                    value, name = row
                    if name_by_value.setdefault(value, name) != name:
                        raise ValueError(f"{value} is already {name_by_value[value]}")
    names = [name for _, name in sorted(name_by_value.items())]
    label_by_name = _assign_labels(root, paths[0], names)
    table = build_value_table({value: label_by_name[name] for value, name in name_by_value.items()})
    return ClassMapping(list_class_names(label_by_name), table, class_file_name=VALUE_TABLE_FILE)


def _parse_value_row(line: str) -> tuple[int, str] | None:
    """Return the pixel value and the class name, or None for the header or a row of empty cells."""
    # A spreadsheet may have saved it with semicolons or tabs. The first cell holds no delimiter.
    delimiter = next((character for character in line if character in ",;\t"), ",")
    (row,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in row if cell.strip()]
    if not cells or re.fullmatch(r"pixel.?value", cells[0], re.IGNORECASE):
        return None
    if len(cells) != 2 or not cells[0].isdecimal() or int(cells[0]) >= 2**16:
        raise ValueError(f"it reads {line[:60]!r}")
    return int(cells[0]), normalize_class_name(cells[1])


def _assign_labels(root: Path, path: Path, names: list[str]) -> dict[str, int]:
    require_class_count(len(names), path)
    label_by_name = assign_class_indices(root, names)
    for name in names:
        if name not in label_by_name:
            raise EdgesegError(
                f"{path} has the class '{name}'.", f"Add it to {root / CLASSES_FILE}."
            )
    return label_by_name
