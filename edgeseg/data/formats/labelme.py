"""The reader for Labelme, which writes a JSON file of shapes for each image."""

import base64
import io
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from edgeseg.data.formats.contract import (
    DatasetManifest,
    SampleError,
    SampleRecord,
    build_shape_manifest,
    try_parse_annotation,
)
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.labels.class_names import normalize_class_name, read_class_names
from edgeseg.data.labels.parsing import wrap_parse_errors
from edgeseg.data.labels.shapes import (
    ImageAnnotation,
    MaskRegion,
    Points,
    Shape,
    build_polygon_shape,
    parse_points,
)
from edgeseg.data.splits import infer_split_from_path
from edgeseg.imaging.size import Size

STROKE_RADIUS = 5  # pixels, for lines and points, as in Labelme's own masks
_ANGLES = np.linspace(0, 2 * np.pi, 360, endpoint=False)
_UNIT_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)


def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None:
    """Read the Labelme files, or return None if there are none."""
    # Each file describes one image, so an unreadable file is an error of one sample only.
    documents = {
        path: document
        for path, document in directory.json_documents.items()
        if _is_labelme_document(document) or isinstance(document, SampleError)
    }
    if not any(map(_is_labelme_document, documents.values())):
        return None
    root, image_index = directory.root, directory.image_index
    image_by_label_path = {path.with_suffix(".json"): path for path in image_index.image_paths}
    records: list[SampleRecord] = []
    for path, document in documents.items():
        is_unreadable, split = isinstance(document, SampleError), infer_split_from_path(root, path)
        source = document if is_unreadable else try_parse_annotation(_parse_file, path, document)
        # The file's name takes priority over imagePath, which is stale once the pair is renamed.
        if path in image_by_label_path:
            records.append(SampleRecord(image_by_label_path[path], source, split))
        elif is_unreadable:
            records.append(SampleRecord(path, source, split))
        else:
            reference = str(document.get("imagePath"))
            records.append(image_index.build_record(reference, path, source, split))
    for image_path in image_index.find_unlisted_images(records):
        error = SampleError(
            f"The image {image_path} has no labels.", f"Add {image_path.stem}.json, or remove it."
        )
        records.append(SampleRecord(image_path, error, infer_split_from_path(root, image_path)))
    declared_names = list(map(normalize_class_name, read_class_names(root / "labels.txt")))
    return build_shape_manifest(root, records, declared_names, [])


def _is_labelme_document(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def _parse_file(path: Path, document: Any) -> ImageAnnotation:
    with wrap_parse_errors(path, "Labelme's JSON", "Correct it in Labelme."):
        width, height = document.get("imageWidth"), document.get("imageHeight")
        size = Size(int(width), int(height)) if width and height else None
        return ImageAnnotation(path, list(map(_parse_shape, document["shapes"])), size)


def _parse_shape(shape: Any) -> Shape:
    class_name, points = normalize_class_name(shape["label"]), parse_points(shape["points"])
    shape_type = shape.get("shape_type") or "polygon"
    match shape_type, len(points):
        case ("polygon", _) | ("rectangle" | "oriented_rectangle", 4):
            return build_polygon_shape(class_name, [points])
        case "rectangle", 2:
            (left, top), (right, bottom) = points
            corners = [left, top, right, top, right, bottom, left, bottom]
            return build_polygon_shape(class_name, [corners])
        case "circle", 2:
            radius = np.hypot(*points[1] - points[0])
            return build_polygon_shape(class_name, [points[0] + radius * _UNIT_CIRCLE])
        case "point", 1:
            return build_polygon_shape(class_name, [points[0] + STROKE_RADIUS * _UNIT_CIRCLE])
        case "line" | "linestrip", _:
            return build_polygon_shape(class_name, _generate_stroke_polygons(points))
        case "mask", 2:
            left, top = points[0].astype(int).tolist()
            png = base64.b64decode(shape["mask"])
            return Shape(class_name, partial(_decode_bitmap, png, left, top))
    raise ValueError(
        f"'{class_name}' is a {shape_type!r} of {len(points)} point(s), which is no known shape"
    )


def _generate_stroke_polygons(points: Points) -> Iterator[Points]:
    """Yield a rectangle for each segment of a polyline."""
    for start, end in pairwise(points):
        if length := np.hypot(*end - start):
            normal = (end - start)[::-1] * (-1, 1) * STROKE_RADIUS / length
            yield np.array([start + normal, end + normal, end - normal, start - normal])


def _decode_bitmap(png: bytes, left: int, top: int, image_size: Size) -> list[MaskRegion]:
    try:
        with PIL.Image.open(io.BytesIO(png)) as bitmap:
            return [MaskRegion(np.atleast_3d(np.asarray(bitmap))[..., 0] > 0, left, top)]
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise ValueError("its mask cannot be decoded") from error
