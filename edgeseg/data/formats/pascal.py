"""The reader for Pascal VOC's layout, which CVAT's mask export and Labelme's converter also use."""

from pathlib import Path

from edgeseg.data.formats.contract import DatasetManifest, SampleError, SampleRecord
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.formats.pairing import (
    build_mask_manifest,
    group_images_by_stem,
    pair_images_with_masks,
)
from edgeseg.data.labels.class_names import normalize_class_name, read_class_names
from edgeseg.data.labels.parsing import read_lines
from edgeseg.data.splits import infer_split_from_name
from edgeseg.errors import EdgesegError

# Where the first exists, the second holds NumPy files.
MASK_DIRECTORY_NAMES = ("SegmentationClassPNG", "SegmentationClass")
IMAGE_DIRECTORY_NAMES = ("JPEGImages", "images")


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the images and masks, or return None if none of MASK_DIRECTORY_NAMES exists."""
    root = directory.root
    mask_directory = _find_first_directory(root, MASK_DIRECTORY_NAMES)
    image_directory = _find_first_directory(root, IMAGE_DIRECTORY_NAMES)
    if not mask_directory:
        return None
    if not image_directory:
        raise EdgesegError(
            f"{root} has masks but no images.",
            f"Copy them to {root / IMAGE_DIRECTORY_NAMES[0]}, or export from CVAT with "
            "'Save images'.",
        )
    images_by_stem = group_images_by_stem(image_directory)
    masks_by_stem = group_images_by_stem(mask_directory)
    mask_pattern = f"{mask_directory}/*.png"
    records: list[SampleRecord] = []
    # The lists select the images: in VOC itself, most images have only bounding boxes.
    for list_path in sorted(root.glob("ImageSets/Segmentation/[!.]*.txt")):
        split = infer_split_from_name(list_path.stem)
        stems = [line for _, line in read_lines(list_path)]
        if split == "test" and not any(stem in masks_by_stem for stem in stems):
            continue
        listed_images = {stem: images_by_stem[stem] for stem in stems if stem in images_by_stem}
        records += pair_images_with_masks(listed_images, masks_by_stem, mask_pattern, split)
        for stem in stems:
            if stem not in images_by_stem:
                cause = f"{list_path} lists {stem!r}, which is not in {image_directory}."
                error = SampleError(cause, "Copy it there.")
                records.append(SampleRecord(image_directory / stem, error, split))
    records = records or pair_images_with_masks(images_by_stem, masks_by_stem, mask_pattern, None)
    names = tuple(map(normalize_class_name, read_class_names(root / "class_names.txt")))
    return build_mask_manifest(root, records, masks_by_stem.values(), names)


def _find_first_directory(root: Path, names: tuple[str, ...]) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)
