"""The label formats, in the order in which they are tried."""

from collections.abc import Callable

from edgeseg.data.formats import (
    cityscapes,
    coco,
    label_studio,
    labelme,
    mask_directories,
    pascal,
    roboflow,
    yolo,
)
from edgeseg.data.formats.contract import DatasetManifest
from edgeseg.data.formats.dataset_directory import DatasetDirectory

# The first reader that returns a manifest is used, and its key is the format's name in reports.
# Mask formats come first: where a directory has shapes too, the masks were made from them.
READER_BY_FORMAT: dict[str, Callable[[DatasetDirectory], DatasetManifest | None]] = {
    "Cityscapes": cityscapes.read_manifest,
    "Pascal VOC": pascal.read_manifest,
    "masks": mask_directories.read_manifest,
    "Roboflow masks": roboflow.read_manifest,
    "YOLO": yolo.read_manifest,
    "Labelme": labelme.read_manifest,
    "COCO": coco.read_manifest,
    "Label Studio": label_studio.read_manifest,
}
