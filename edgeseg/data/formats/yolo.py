"""The reader for YOLO's polygons: a text file under labels/ for each image under images/."""

from pathlib import Path, PureWindowsPath
from typing import Any

from edgeseg.data.formats.contract import (
    DatasetManifest,
    SampleError,
    SampleRecord,
    build_shape_manifest,
    format_skipped_warning,
    try_parse_annotation,
)
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.formats.image_index import ImageIndex
from edgeseg.data.labels.class_names import CLASSES_FILE, normalize_class_name, read_class_names
from edgeseg.data.labels.parsing import read_lines, read_text, wrap_parse_errors
from edgeseg.data.labels.shapes import ImageAnnotation, Shape, build_polygon_shape, parse_points
from edgeseg.data.splits import SPLIT_BY_ALIAS, infer_split_from_path
from edgeseg.errors import EdgesegError, get_first_line

LABEL_FILE_PATTERNS = ("labels/[!.]*.txt", "labels/*/[!.]*.txt", "*/labels/[!.]*.txt")
MAX_OUTSIDE_FRACTION = 0.25  # of the image's size: how far a vertex may lie outside the image


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the label files and data.yaml, or return None if there are no label files."""
    root = directory.root
    if not (root / "images").is_dir() and any(root.glob(LABEL_FILE_PATTERNS[0])):
        raise EdgesegError(f"{root} has labels but no images.", f"Copy them to {root / 'images'}.")
    unused_label_paths = {path for pattern in LABEL_FILE_PATTERNS for path in root.glob(pattern)}
    if not unused_label_paths:
        return None
    image_index = directory.image_index
    config_path, config = _read_config(root)
    if "kpt_shape" in config:
        raise EdgesegError(f"{config_path} describes poses.", "Export for segmentation.")
    with wrap_parse_errors(config_path, "a YOLO data file", "Correct it."):
        name_by_id, split_by_image = _parse_names(root, config), _assign_splits(image_index, config)
    label_directories = {path.parent for path in unused_label_paths}
    configured_splits = set(split_by_image.values())
    records, unlisted_paths = [], []
    for image_path in image_index.image_paths:
        split = split_by_image.get(image_path) or infer_split_from_path(root, image_path)
        if not (label_path := _get_label_path(root, image_path)):
            continue
        unused_label_paths.discard(label_path)
        if image_path not in split_by_image and (split or "train") in configured_splits:
            unlisted_paths.append(image_path)
        elif label_path.exists():
            label_source = try_parse_annotation(_read_label_file, label_path, name_by_id)
            records.append(SampleRecord(image_path, label_source, split))
        elif label_path.parent in label_directories:  # In YOLO, no label file means no objects.
            records.append(SampleRecord(image_path, ImageAnnotation(label_path, []), split))
        elif split != "test":
            error = SampleError(f"The image {image_path} has no labels.", f"Add {label_path}.")
            records.append(SampleRecord(image_path, error, split))
    unpaired_paths = sorted(path for path in unused_label_paths if path.name != CLASSES_FILE)
    warnings = format_skipped_warning(unlisted_paths, f"{config_path.name} puts them in no split")
    warnings += format_skipped_warning(unpaired_paths, "labels with no image")
    return build_shape_manifest(root, records, list(name_by_id.values()), warnings)


def _get_label_path(root: Path, image_path: Path) -> Path | None:
    """Replace the last images/ in `image_path` with labels/. Return None if it has none."""
    head, separator, tail = f"/{image_path.relative_to(root).as_posix()}".rpartition("/images/")
    return (root / head[1:] / "labels" / tail).with_suffix(".txt") if separator else None


def _read_config(root: Path) -> tuple[Path, dict[str, Any]]:
    """Return the path and content of the first YAML file with `names`, trying data.yaml first."""
    for path in sorted(root.glob("[!.]*.y*ml"), key=lambda path: (path.stem != "data", path)):
        import yaml

        try:
            # BaseLoader keeps every value as text, so a class called "no" or "010" keeps its name.
            config = yaml.load(read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            detail = " ".join(str(getattr(error, "problem", None) or get_first_line(error)).split())
            raise EdgesegError(f"{path} is not valid YAML ({detail}).", "Correct it.") from error
        if isinstance(config, dict) and "names" in config:
            return path, config
    return root / "data.yaml", {}


def _parse_names(root: Path, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names") or read_class_names(root / CLASSES_FILE)
    if not names or isinstance(names, str):
        raise EdgesegError(
            f"{root} has YOLO labels but no list of classes.",
            f"Add data.yaml with 'names', or {CLASSES_FILE}.",
        )
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((int(class_id), normalize_class_name(name)) for class_id, name in items))


def _assign_splits(image_index: ImageIndex, config: dict[str, Any]) -> dict[Path, str]:
    """Give an image in several splits to the first, so that no training image is validated on."""
    split_by_image: dict[Path, str] = {}
    lowercase_config = {key.lower(): value for key, value in config.items()}
    for alias, split in SPLIT_BY_ALIAS.items():
        value = lowercase_config.get(alias) or []
        for location in [value] if isinstance(value, str) else value:
            for image_path in _find_split_images(image_index, location, split):
                split_by_image.setdefault(image_path, split)
    return split_by_image


def _find_split_images(image_index: ImageIndex, location: str, split: str) -> list[Path]:
    """Return the images in the directory or list file `location`.

    Its leading components come from another machine, and are removed until the path exists.
    """
    parts = [part for part in PureWindowsPath(location).parts if part.strip("./\\")]
    # A split's name is never removed: "valid/images" must not resolve to "images".
    split_indices = (index for index, part in enumerate(parts) if part.lower() in SPLIT_BY_ALIAS)
    max_start = next(split_indices, len(parts) - 1)
    candidates = (image_index.root.joinpath(*parts[start:]) for start in range(max_start + 1))
    if not (path := next(filter(Path.exists, candidates), None)):
        return []
    if path.is_dir():
        return [
            image_path for image_path in image_index.image_paths if image_path.is_relative_to(path)
        ]
    return [
        image_path
        for _, line in read_lines(path)
        for image_path in image_index.find_images(line, path, split)
    ]


def _read_label_file(path: Path, name_by_id: dict[int, str]) -> ImageAnnotation:
    shapes = []
    fix = "Export for segmentation: a class, then x and y from 0 to 1 for each vertex."
    for line_number, line in read_lines(path):
        with wrap_parse_errors(f"Line {line_number} of {path}", "a polygon", fix):
            shapes.append(_parse_shape([float(word) for word in line.split()], name_by_id))
    return ImageAnnotation(path, shapes)


def _parse_shape(numbers: list[float], name_by_id: dict[int, str]) -> Shape:
    class_id, points = numbers[0], parse_points(numbers[1:])
    if class_id not in name_by_id:
        raise ValueError(f"the class {class_id:g} has no name")
    if len(points) < 3:
        raise ValueError("it is a box" if len(points) == 2 else "it has fewer than 3 vertices")
    if abs(points - 0.5).max() > 0.5 + MAX_OUTSIDE_FRACTION:
        raise ValueError("its coordinates are not fractions of the image")
    return build_polygon_shape(name_by_id[int(class_id)], [points], is_normalized=True)
