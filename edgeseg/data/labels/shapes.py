"""Rasterization of annotated shapes to labels, which every shape format shares."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeseg.data.labels.class_names import BACKGROUND_NAME, CLASSES_FILE
from edgeseg.data.labels.masks import Labels
from edgeseg.data.labels.parsing import wrap_parse_errors
from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size

Points = NDArray[np.float64]  # (n, 2): x and y, from the top left corner of the first pixel
MAX_COORDINATE = 2**17
# Pixel coordinates are rounded to the precision that survives a tool's normalized coordinates.
COORDINATE_DECIMALS = 2


class MaskRegion(NamedTuple):
    """A rectangular part of a shape's binary mask. It may extend outside the image.

    Args:
        is_covered: bool, (height, width).
        left: The image column of its first pixel.
        top: The image row of its first pixel.
    """

    is_covered: NDArray[np.bool_]
    left: int = 0
    top: int = 0


class Shape(NamedTuple):
    """One annotated object. It is rasterized on demand, which keeps a dataset small in memory.

    Args:
        class_name: Its normalized class name.
        rasterize: Returns its regions for an image size. It must be picklable.
    """

    class_name: str
    rasterize: Callable[[Size], Iterable[MaskRegion]]


@dataclass(frozen=True)
class ImageAnnotation:
    """The shapes that one label file gives one image.

    Args:
        label_path: The label file, for messages.
        shapes: The shapes, from the bottom layer to the top.
        image_size: The image's size, if the file records it.
        is_upright: Whether the tool is known to have applied the image's EXIF orientation.
    """

    label_path: Path
    shapes: list[Shape]
    image_size: Size | None = None
    is_upright: bool = True

    def rasterize_shapes(
        self, image_path: Path, size: Size, label_by_name: dict[str, int]
    ) -> Labels:
        """Return int16 labels, (height, width). Pixels that no shape covers are background.

        Args:
            image_path: The image file, for messages.
            size: The upright image's size.
            label_by_name: The class index, or IGNORE, of each class name and of the background.
        """
        labels = np.full(size[::-1], label_by_name[BACKGROUND_NAME], np.int16)
        for class_name, rasterize in self.shapes:
            if class_name not in label_by_name:
                raise EdgesegError(
                    f"{self.label_path} gives {image_path.name} the class '{class_name}', which "
                    "is not listed.",
                    f"Correct the name, or list every class in {CLASSES_FILE}.",
                )
            location = f"The '{class_name}' of {image_path.name} in {self.label_path}"
            with wrap_parse_errors(location, "a valid shape"):
                for is_covered, left, top in rasterize(size):
                    is_covered = is_covered[max(-top, 0) :, max(-left, 0) :]
                    window = labels[max(top, 0) :, max(left, 0) :]
                    height, width = np.minimum(window.shape, is_covered.shape)
                    window[:height, :width][is_covered[:height, :width]] = label_by_name[class_name]
        return labels


def parse_points(coordinates: ArrayLike) -> Points:
    """Return `coordinates`, which are x, y, x, y, ... or pairs, as (n, 2), or raise ValueError."""
    values = np.asarray(coordinates, np.float64).ravel()
    if len(values) % 2:
        raise ValueError("a shape has an odd number of coordinates")
    if not (np.abs(values) <= MAX_COORDINATE).all():
        raise ValueError(f"a coordinate is not a number within {MAX_COORDINATE:,}")
    return values.reshape(-1, 2)


def build_polygon_shape(
    class_name: str, polygons: Iterable[ArrayLike], *, is_normalized: bool = False
) -> Shape:
    """Return the shape that is the union of `polygons`.

    Args:
        class_name: Its normalized class name.
        polygons: The vertices of each polygon, as `parse_points` takes them.
        is_normalized: Whether coordinates are fractions of the image's width and height, and not
            pixels.
    """
    parsed_polygons = list(map(parse_points, polygons))
    return Shape(class_name, partial(_rasterize_polygons, parsed_polygons, is_normalized))


def _rasterize_polygons(
    polygons: list[Points], is_normalized: bool, size: Size
) -> Iterator[MaskRegion]:
    from pycocotools import mask as coco

    for polygon in polygons:
        points = parse_points(polygon * size if is_normalized else polygon)
        points = points.round(COORDINATE_DECIMALS)
        if len(points) < 3:  # An accidental click in the tool, which has no area.
            continue
        top_left = np.floor(points.min(0)).clip(0, size).astype(int)
        width, height = (np.ceil(points.max(0)).clip(0, size).astype(int) - top_left).tolist()
        if width and height:
            coordinates = (points - top_left).round(COORDINATE_DECIMALS).ravel().tolist()
            rle = coco.frPyObjects([coordinates], height, width)[0]
            yield MaskRegion(decode_compressed_rle(rle), *top_left.tolist())


def decode_compressed_rle(rle: Any) -> NDArray[np.bool_]:
    """Return the bool mask, (height, width), of `rle`, which is pycocotools' counts and size."""
    from pycocotools import mask as coco

    return coco.decode(rle).astype(bool)
