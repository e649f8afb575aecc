"""The reader for Label Studio's JSON export, with polygons, rectangles and brush masks."""

from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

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
from edgeseg.data.labels.run_lengths import decode_brush_rle
from edgeseg.data.labels.shapes import ImageAnnotation, Shape, build_polygon_shape, parse_points
from edgeseg.data.splits import infer_split_from_name, infer_split_from_path
from edgeseg.errors import EdgesegError
from edgeseg.imaging.image_files import is_image
from edgeseg.imaging.size import Size

EXPECTED_FORMAT = "Label Studio's full JSON export"
GEOMETRY_KEYS = {"points", "rle", "x", "vertices", "imageDataURL"}


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the Label Studio exports, or return None if there are none."""
    if not (documents := directory.find_json_documents(_is_label_studio_document)):
        return None
    root, image_index = directory.root, directory.image_index
    records: list[SampleRecord] = []
    for path, tasks in documents.items():
        split = infer_split_from_path(root, path) or infer_split_from_name(path.stem)
        with wrap_parse_errors(path, EXPECTED_FORMAT, "Export it again as JSON, not JSON-MIN."):
            for task in tasks:
                annotations = [
                    annotation
                    for annotation in task["annotations"]
                    if not annotation.get("was_cancelled")
                ]
                if annotations:
                    reference = _get_image_reference(task)
                    source = try_parse_annotation(_parse_task, path, reference, annotations)
                    records.append(image_index.build_record(reference, path, source, split))
    unlisted_paths = image_index.find_unlisted_images(records)
    warnings = format_skipped_warning(unlisted_paths, "no task for them is annotated")
    return build_shape_manifest(root, records, (), warnings)


def _is_label_studio_document(document: Any) -> bool:
    # "annotation_id" matches the JSON-MIN export, so that it gets a specific error.
    task = document[0] if isinstance(document, list) and document else None
    return isinstance(task, dict) and bool({"annotations", "annotation_id"} & task.keys())


def _get_image_reference(task: Any) -> str:
    """Return the image's path from the URL of an upload, a local file or a storage bucket."""
    data = task["data"]
    for value in [data["image"]] if "image" in data else data.values():
        url = urlsplit(str(value))
        path = parse_qs(url.query).get("d", [unquote(url.path)])[0]
        if is_image(Path(path)):
            return path
    raise ValueError(f"task {task.get('id')} names no image file")


def _parse_task(path: Path, image_reference: str, annotations: list[Any]) -> ImageAnnotation:
    location = f"The task for {Path(image_reference).name} in {path}"
    ground_truths = [annotation for annotation in annotations if annotation.get("ground_truth")]
    annotations = ground_truths or annotations
    if len(annotations) > 1:
        raise EdgesegError(
            f"{location} has {len(annotations)} annotations.",
            "Mark one as ground truth, or delete the others.",
        )
    with wrap_parse_errors(location, "a segmentation", "Correct it in Label Studio."):
        results = annotations[0]["result"]
        regions = [result for result in results if result["type"].endswith("labels")]
        # A tool without classes, such as Polygon, is followed by a region with the same id.
        region_ids = {region["id"] for region in regions if "id" in region}
        for result in results:
            has_geometry = not GEOMETRY_KEYS.isdisjoint(result.get("value", ()))
            if has_geometry and result not in regions and result.get("id") not in region_ids:
                raise ValueError(f"a region of the type {result['type']!r} has no class")
        sizes = (
            Size(int(region["original_width"]), int(region["original_height"]))
            for region in regions
            if "original_width" in region
        )
        size = next(sizes, None)
        return ImageAnnotation(path, [_parse_shape(region, size) for region in regions], size)


def _parse_shape(region: Any, image_size: Size | None) -> Shape:
    value = region["value"]
    if len(names := value[region["type"]]) != 1:
        raise ValueError(f"a region has {len(names)} classes")
    class_name = normalize_class_name(names[0])
    if "rle" in value:
        return Shape(class_name, partial(decode_brush_rle, bytes(list(value["rle"]))))
    if "points" in value:
        points = parse_points(value["points"]) / 100
        return build_polygon_shape(class_name, [points], is_normalized=True)
    if "height" in value and image_size:
        x, y, width, height = (
            float(value[key]) / 100 * side
            for key, side in zip(("x", "y", "width", "height"), image_size * 2, strict=True)
        )
        # A rectangle is rotated clockwise about its top left corner.
        corners = np.array([0, width, width + 1j * height, 1j * height])
        corners = x + 1j * y + corners * np.exp(1j * np.radians(float(value.get("rotation", 0))))
        return build_polygon_shape(class_name, [np.stack([corners.real, corners.imag], 1)])
    raise ValueError(f"the '{class_name}' is not a polygon, a rectangle or a brush stroke")
