"""The reader for Roboflow's masks: NAME.jpg beside NAME_mask.png, in a directory for each split."""

from pathlib import Path

from edgeseg.data.formats.contract import DatasetManifest, SampleRecord
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.formats.pairing import (
    MASK_STEM_SUFFIX,
    build_mask_manifest,
    group_by_stem,
    pair_images_with_masks,
)
from edgeseg.data.labels.mapping_files import VALUE_TABLE_FILE
from edgeseg.data.splits import SPLIT_BY_ALIAS
from edgeseg.imaging.image_files import list_images


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the splits' directories, or the root if it has none. Return None without masks."""
    root = directory.root
    children = sorted(path for path in root.iterdir() if path.name.lower() in SPLIT_BY_ALIAS)
    split_directories = [path for path in children if path.is_dir()] or [root]
    patterns = (VALUE_TABLE_FILE, f"*{MASK_STEM_SUFFIX}.*")
    if not any(any(path.glob(pattern)) for path in split_directories for pattern in patterns):
        return None
    records: list[SampleRecord] = []
    mask_groups: list[list[Path]] = []
    for split_directory in split_directories:
        images_by_stem = group_by_stem(split_directory, list_images(split_directory))
        mask_stems = [stem for stem in images_by_stem if stem.endswith(MASK_STEM_SUFFIX)]
        masks_by_stem = {stem: images_by_stem.pop(stem) for stem in mask_stems}
        split = None if split_directory == root else SPLIT_BY_ALIAS[split_directory.name.lower()]
        if masks_by_stem or split != "test":
            mask_pattern = f"{split_directory}/*{MASK_STEM_SUFFIX}.png"
            records += pair_images_with_masks(images_by_stem, masks_by_stem, mask_pattern, split)
            mask_groups += masks_by_stem.values()
    if not mask_groups:
        return None
    return build_mask_manifest(root, records, mask_groups)
