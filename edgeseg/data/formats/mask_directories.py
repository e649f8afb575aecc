"""The reader for images in one directory and masks in another, as CamVid and ADE20K have them."""

from pathlib import Path

from edgeseg.data.file_listing import list_images_recursively
from edgeseg.data.formats.contract import DatasetManifest, SampleRecord
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.formats.pairing import (
    build_mask_manifest,
    group_by_stem,
    group_images_by_stem,
    pair_images_with_masks,
)
from edgeseg.data.splits import SPLIT_BY_ALIAS, infer_split_from_path
from edgeseg.errors import EdgesegError
from edgeseg.imaging.image_files import list_images

# The image directory and the mask directory of a split.
SPLIT_LAYOUTS = (
    ("{split}", "{split}annot"),
    ("images/{split}", "masks/{split}"),
    ("images/{split}", "annotations/{split}"),
    ("{split}/images", "{split}/masks"),
)


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read one of SPLIT_LAYOUTS, or images/ and masks/. Return None if there is neither."""
    root = directory.root
    records: list[SampleRecord] = []
    mask_groups: list[list[Path]] = []
    for image_directory, mask_directory in _find_directory_pairs(root):
        masks_by_stem = group_by_stem(mask_directory, list_images_recursively(mask_directory))
        records += pair_images_with_masks(
            group_images_by_stem(image_directory), masks_by_stem, f"{mask_directory}/*.png", None
        )
        mask_groups += masks_by_stem.values()
    records = [
        record._replace(split=infer_split_from_path(root, record.image_path)) for record in records
    ]
    return build_mask_manifest(root, records, mask_groups) if records else None


def _find_directory_pairs(root: Path) -> list[tuple[Path, Path]]:
    for image_pattern, mask_pattern in SPLIT_LAYOUTS:
        # Listing the directories finds "Train", and only once on a case-insensitive file system.
        paths = sorted(root.glob(image_pattern.format(split="*")))
        split_depth = image_pattern.split("/").index("{split}")
        names = [path.relative_to(root).parts[split_depth] for path in paths]
        pairs = [
            (root / image_pattern.format(split=name), root / mask_pattern.format(split=name))
            for name in names
            if name.lower() in SPLIT_BY_ALIAS
        ]
        if not any(_is_mask_directory(mask_directory) for _, mask_directory in pairs):
            continue
        for image_directory, mask_directory in pairs:
            is_test_split = infer_split_from_path(root, image_directory / "*") == "test"
            if not mask_directory.is_dir() and not is_test_split:  # Test labels are often withheld.
                raise EdgesegError(
                    f"{image_directory} has no masks.", f"Put them in {mask_directory}."
                )
        return [pair for pair in pairs if pair[1].is_dir()]
    unsplit_pair = root / "images", root / "masks"
    return [unsplit_pair] if all(path.is_dir() for path in unsplit_pair) else []


def _is_mask_directory(path: Path) -> bool:
    # annotations/ may hold another format's files instead.
    return path.is_dir() and (path.parent.name != "annotations" or bool(list_images(path)))
