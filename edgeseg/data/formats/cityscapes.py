"""The reader for Cityscapes (Cordts et al., arXiv 1604.01685), with its 19 scored classes."""

from pathlib import Path

from edgeseg.data.formats.contract import (
    DatasetManifest,
    SampleError,
    SampleRecord,
    list_mask_paths,
)
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.labels.class_mapping import ClassMapping, build_index_table
from edgeseg.imaging.image_files import is_image
from edgeseg.imaging.preprocess import Color

TERMS = "Trained on Cityscapes (Cordts et al.): for non-commercial use only."

# Each class's value in the labelIds masks, and its RGB colour.
_LABELS: dict[str, tuple[int, Color]] = {
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
CLASSES = tuple(_LABELS)
MASK_VALUES = tuple(value for value, _ in _LABELS.values())
COLORS = tuple(color for _, color in _LABELS.values())
VOID_VALUES = tuple(value for value in range(34) if value not in MASK_VALUES)

IMAGE_DIRECTORY_NAME, MASK_DIRECTORY_NAME = "leftImg8bit", "gtFine"
LABEL_IDS_SUFFIX = "_gtFine_labelIds.png"  # as downloaded
TRAIN_IDS_SUFFIX = "_gtFine_labelTrainIds.png"  # from the authors' scripts, with values 0 to 18


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the train and val splits, or return None. The test split's labels are not public."""
    root = directory.root
    image_directory = _find_directory(root, IMAGE_DIRECTORY_NAME)
    mask_directory = _find_directory(root, MASK_DIRECTORY_NAME)
    has_label_ids = any(mask_directory.glob(f"*/*/*{LABEL_IDS_SUFFIX}"))
    suffix = LABEL_IDS_SUFFIX if has_label_ids else TRAIN_IDS_SUFFIX
    records = []
    for split in ("train", "val"):
        paths = image_directory.glob(f"{split}/*/*_{IMAGE_DIRECTORY_NAME}.*")
        for image_path in filter(is_image, paths):
            frame_name = image_path.stem.removesuffix(f"_{IMAGE_DIRECTORY_NAME}")
            mask_stem = mask_directory / split / image_path.parent.name / frame_name
            mask_path = Path(f"{mask_stem}{suffix}")
            error = SampleError(
                f"The image {image_path} has no mask.",
                f"Unpack gtFine_trainvaltest.zip in {root}, which gives "
                f"{mask_stem}{LABEL_IDS_SUFFIX}.",
            )
            label_source = mask_path if mask_path.exists() else error
            records.append(SampleRecord(image_path, label_source, split))
    if not records:
        return None
    if not list_mask_paths(records):
        raise error.to_exception()
    if has_label_ids:
        table = build_index_table(MASK_VALUES, VOID_VALUES)
    else:
        table = build_index_table(range(len(CLASSES)))
    class_mapping = ClassMapping(CLASSES, table, colors=COLORS, terms=TERMS)
    return DatasetManifest(records, class_mapping)


def _find_directory(root: Path, name: str) -> Path:
    # Some archivers unpack each download into a directory with the archive's name.
    return root / name if (root / name).is_dir() else root / f"{name}_trainvaltest" / name
