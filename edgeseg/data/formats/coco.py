"""The reader for COCO's JSON, with polygons and run-length masks."""

from functools import partial
from pathlib import Path
from typing import Any

from edgeseg.data.formats.contract import (
    DatasetManifest,
    SampleRecord,
    build_shape_manifest,
    format_skipped_warning,
    try_parse_annotation,
)
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.labels.class_names import normalize_class_name
from edgeseg.data.labels.parsing import wrap_parse_errors
from edgeseg.data.labels.run_lengths import decode_coco_rle
from edgeseg.data.labels.shapes import ImageAnnotation, Shape, build_polygon_shape
from edgeseg.data.splits import infer_split_from_name, infer_split_from_path
from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size

EXPECTED_FORMAT = "COCO's JSON"


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the COCO files, or return None if there are none."""
    if not (documents := directory.find_json_documents(_is_coco_document)):
        return None
    root, image_index = directory.root, directory.image_index
    records: list[SampleRecord] = []
    declared_names: list[str] = []
    for path, document in documents.items():
        split = infer_split_from_path(root, path) or infer_split_from_name(path.stem)
        with wrap_parse_errors(path, EXPECTED_FORMAT):
            name_by_id = _parse_categories(document)
            for image, annotations in _group_by_image(document):
                source = try_parse_annotation(_parse_image, path, image, annotations, name_by_id)
                records.append(image_index.build_record(image["file_name"], path, source, split))
        declared_names += name_by_id.values()
    warnings = format_skipped_warning(
        image_index.find_unlisted_images(records), "no JSON lists them"
    )
    return build_shape_manifest(root, records, declared_names, warnings)


def _is_coco_document(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def _parse_categories(document: Any) -> dict[int, str]:
    categories = sorted(document["categories"], key=lambda category: int(category["id"]))
    used_ids = {int(annotation["category_id"]) for annotation in document["annotations"]}
    supercategories = {category.get("supercategory") for category in categories}
    name_by_id = {}
    for category in categories:
        category_id = int(category["id"])
        # Roboflow lists the supercategory of its classes as one more category.
        is_group = category.get("supercategory") == "none" and category["name"] in supercategories
        if category_id in name_by_id:
            raise ValueError(f"two categories have the id {category['id']}")
        if not is_group or category_id in used_ids:
            name_by_id[category_id] = normalize_class_name(category["name"])
    return name_by_id


def _group_by_image(document: Any) -> list[tuple[Any, list[Any]]]:
    """Return each entry of the document's images, with its annotations."""
    groups: dict[str, list[Any]] = {str(image["id"]): [] for image in document["images"]}
    if len(groups) < len(document["images"]):
        raise ValueError("two images have the same id")
    for annotation in document["annotations"]:
        if (image_id := str(annotation["image_id"])) not in groups:
            raise ValueError(f"an annotation is for the image {image_id}, which is not listed")
        groups[image_id].append(annotation)
    return list(zip(document["images"], groups.values(), strict=True))


def _parse_image(
    path: Path, image: Any, annotations: list[Any], name_by_id: dict[int, str]
) -> ImageAnnotation:
    location = f"The entry for {image['file_name']} in {path}"
    with wrap_parse_errors(location, EXPECTED_FORMAT):
        shapes = [_parse_shape(annotation, name_by_id, location) for annotation in annotations]
        has_size = image.get("width") and image.get("height")
        size = Size(int(image["width"]), int(image["height"])) if has_size else None
    return ImageAnnotation(path, shapes, size, is_upright=False)


def _parse_shape(annotation: Any, name_by_id: dict[int, str], location: str) -> Shape:
    if (category_id := int(annotation["category_id"])) not in name_by_id:
        raise ValueError(f"no category has the id {category_id}")
    class_name, segmentation = name_by_id[category_id], annotation.get("segmentation")
    if isinstance(segmentation, dict):
        height, width = segmentation["size"]
        mask_size = Size(width, height)
        return Shape(class_name, partial(decode_coco_rle, segmentation["counts"], mask_size))
    if not segmentation or not any(segmentation):
        raise EdgesegError(
            f"{location} gives a '{class_name}' no segmentation, at most a box.",
            "Draw it as a polygon or a mask, or delete it.",
        )
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return build_polygon_shape(class_name, polygons)
