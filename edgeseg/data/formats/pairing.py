"""Pairing images with mask files, and selecting the masks' class mapping."""

from collections.abc import Iterable
from pathlib import Path

from edgeseg.data.file_listing import list_images_recursively
from edgeseg.data.formats.contract import (
    DatasetManifest,
    LabelSource,
    SampleError,
    SampleRecord,
    format_skipped_warning,
    list_mask_paths,
)
from edgeseg.data.labels import ade20k, camvid, voc
from edgeseg.data.labels.class_mapping import LABEL_MAP_FILE, ClassMapping, build_index_table
from edgeseg.data.labels.class_names import CLASSES_FILE, read_class_names, require_class_count
from edgeseg.data.labels.mapping_files import VALUE_TABLE_FILE, read_label_map, read_value_tables
from edgeseg.data.labels.mapping_inference import infer_class_mapping
from edgeseg.errors import EdgesegError

MASK_STEM_SUFFIX = "_mask"

PathsByStem = dict[str, list[Path]]


def group_by_stem(directory: Path, paths: Iterable[Path]) -> PathsByStem:
    """Group files by their relative path without its extension, such as "drive/frame1".

    Args:
        directory: The directory that the keys are relative to.
        paths: Files under `directory`.
    """
    groups: PathsByStem = {}
    for path in paths:
        groups.setdefault(path.relative_to(directory).with_suffix("").as_posix(), []).append(path)
    return groups


def group_images_by_stem(directory: Path) -> PathsByStem:
    """Return `group_by_stem` of all images under `directory`, which must have at least one."""
    if paths := list_images_recursively(directory):
        return group_by_stem(directory, paths)
    raise EdgesegError(f"The directory {directory} holds no images.", "Copy them there.")


def pair_images_with_masks(
    images_by_stem: PathsByStem, masks_by_stem: PathsByStem, mask_pattern: str, split: str | None
) -> list[SampleRecord]:
    """Return a record for each image. The mask of a.jpg has the stem a, a_mask or a.jpg.

    Args:
        images_by_stem: The images, from `group_by_stem`.
        masks_by_stem: The masks, from `group_by_stem`.
        mask_pattern: The path to suggest for a missing mask, with * for the image's stem.
        split: The split of all the records, or None.
    """
    records = []
    for stem, image_paths in images_by_stem.items():
        mask_paths = (
            masks_by_stem.get(stem)
            or masks_by_stem.get(stem + MASK_STEM_SUFFIX)
            or masks_by_stem.get(stem + image_paths[0].suffix, [])
        )
        label_source: LabelSource
        if conflicts := [paths for paths in (image_paths, mask_paths) if len(paths) > 1]:
            first, second = conflicts[0][:2]
            label_source = SampleError(f"{first} and {second} share a name.", "Rename one.")
        elif mask_paths:
            label_source = mask_paths[0]
        else:
            expected_path = stem.join(mask_pattern.rsplit("*", 1))
            label_source = SampleError(
                f"The image {image_paths[0]} has no mask.", f"Add {expected_path}, or remove it."
            )
        records.append(SampleRecord(image_paths[0], label_source, split))
    return records


def build_mask_manifest(
    root: Path,
    records: list[SampleRecord],
    mask_groups: Iterable[list[Path]],
    default_names: tuple[str, ...] = (),
) -> DatasetManifest:
    """Return the manifest of a format whose labels are mask files.

    Args:
        root: The dataset's directory, which may have a file that defines the classes.
        records: The samples, each with a mask's path or a SampleError.
        mask_groups: All masks, grouped by stem. Those without an image give a warning.
        default_names: The class names to use if there is no classes.txt.
    """
    mask_paths = list_mask_paths(records)
    paired_paths = set(mask_paths)
    unpaired_paths = [path for path, *_ in mask_groups if path not in paired_paths]
    warnings = format_skipped_warning(unpaired_paths, "masks with no image")
    class_mapping = _select_class_mapping(root, mask_paths, default_names)
    return DatasetManifest(records, class_mapping, warnings)


def _select_class_mapping(
    root: Path, mask_paths: list[Path], default_names: tuple[str, ...]
) -> ClassMapping:
    if (root / LABEL_MAP_FILE).exists():
        return read_label_map(root, root / LABEL_MAP_FILE)
    if table_paths := sorted([*root.glob(VALUE_TABLE_FILE), *root.glob(f"*/{VALUE_TABLE_FILE}")]):
        return read_value_tables(root, table_paths)
    if names := read_class_names(root / CLASSES_FILE) or default_names:
        require_class_count(len(names), root / CLASSES_FILE)
    if mask_paths and len(names) in (0, len(ade20k.CLASSES)) and ade20k.is_ade20k(root, mask_paths):
        table = build_index_table(ade20k.MASK_VALUES, ade20k.VOID_VALUES)
        return ClassMapping(names or ade20k.CLASSES, table, terms=ade20k.TERMS)
    if mask_paths and not names:
        if all(path.name.startswith(camvid.FILE_NAME_PREFIXES) for path in mask_paths):
            table = build_index_table(range(len(camvid.CLASSES)), [camvid.VOID_VALUE])
            return ClassMapping(camvid.CLASSES, table, colors=camvid.COLORS, terms=camvid.TERMS)
        if voc.is_voc(mask_paths):
            names = voc.CLASSES
    return infer_class_mapping(mask_paths, names)
