"""A perspective canvas that draws an image and its labels together."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeseg.data.labels import camvid
from edgeseg.imaging.size import Size

NEAR_PLANE_METERS = 1.0
HAZE_DISTANCE_METERS = 900
ELLIPSE_VERTEX_COUNT = 24
_SUBPIXEL_BITS = 3

Vector = Sequence[float]
Range = Sequence[float]  # two coordinates on one axis


class Canvas:
    """Draws flat shapes in perspective. There is no depth buffer: a later shape covers an earlier.

    World coordinates are in metres: x is to the right, y is up, and z is along the road. Every
    `draw_` method takes a BGR `color` from 0 to 255, and a `class_name` from CamVid's classes.

    Args:
        size: The size of `image`, which is uint8 BGR, and of `labels`, which is uint8.
        camera_position: The camera's x, y and z. It looks along z.
        focal_length: In multiples of the image's height.
        vanishing_point: In fractions of the image's width and height.
        haze_color: The BGR colour that distant shapes fade to.
    """

    def __init__(
        self,
        size: Size,
        camera_position: Vector,
        focal_length: float,
        vanishing_point: Vector,
        haze_color: NDArray[np.float64],
    ) -> None:
        self.image = np.zeros((size.height, size.width, 3), np.uint8)
        self.labels = np.zeros((size.height, size.width), np.uint8)
        self.camera_position = np.array(camera_position)
        self.focal_pixels = focal_length * size.height
        self.vanishing_pixel = np.array(vanishing_point) * size
        self.haze_color = haze_color

    def draw_polygon(self, points: ArrayLike, color: ArrayLike, class_name: str) -> None:
        """Fill the polygon whose world vertices are `points`, (n, 3)."""
        relative = np.asarray(points, float) - self.camera_position
        if relative[:, 2].max() <= NEAR_PLANE_METERS:
            return
        depth = np.maximum(relative[:, 2:], NEAR_PLANE_METERS)
        pixels = self.vanishing_pixel + self.focal_pixels * relative[:, :2] * (1, -1) / depth
        contours = [np.round(pixels * 2**_SUBPIXEL_BITS).astype(np.int32)]
        haze_weight = 1 - np.exp(-depth.min() / HAZE_DISTANCE_METERS)
        blended = np.asarray(color) * (1 - haze_weight) + self.haze_color * haze_weight
        cv2.fillPoly(self.image, contours, np.clip(blended, 0, 255).tolist(), shift=_SUBPIXEL_BITS)
        cv2.fillPoly(self.labels, contours, camvid.CLASSES.index(class_name), shift=_SUBPIXEL_BITS)

    def draw_top(self, x: Range, y: float, z: Range, color: ArrayLike, class_name: str) -> None:
        """Fill a horizontal rectangle that spans `x` and `z`, at the height `y`."""
        self.draw_polygon([(a, y, b) for a, b in _list_corners(x, z)], color, class_name)

    def draw_side(self, x: float, y: Range, z: Range, color: ArrayLike, class_name: str) -> None:
        """Fill a vertical rectangle along the road that spans `y` and `z`, at `x`."""
        self.draw_polygon([(x, a, b) for a, b in _list_corners(y, z)], color, class_name)

    def draw_front(self, x: Range, y: Range, z: float, color: ArrayLike, class_name: str) -> None:
        """Fill a rectangle that faces the camera and spans `x` and `y`, at `z`."""
        self.draw_polygon([(a, b, z) for a, b in _list_corners(x, y)], color, class_name)

    def draw_box(
        self, x: Range, y: Range, z: Range, color: NDArray[np.float64], class_name: str
    ) -> None:
        """Fill the nearer side, the top and the front of the box that spans `x`, `y` and `z`."""
        nearer_x = min(x, key=lambda side_x: abs(side_x - self.camera_position[0]))
        self.draw_side(nearer_x, y, z, color * 0.75, class_name)
        self.draw_top(x, y[1], z, color * 1.1, class_name)
        self.draw_front(x, y, z[0], color, class_name)

    def draw_ellipse(
        self,
        center: Vector,
        radii: Vector,
        color: ArrayLike,
        class_name: str,
        radius_scales: ArrayLike = 1.0,
    ) -> None:
        """Fill an ellipse that faces the camera.

        Args:
            center: Its x, y and z.
            radii: Its horizontal and vertical radius.
            color: Its BGR colour.
            class_name: Its class.
            radius_scales: A factor for each of its ELLIPSE_VERTEX_COUNT vertices, or one for all.
        """
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
        offsets = np.stack([np.cos(angles) * radii[0], np.sin(angles) * radii[1], 0 * angles])
        points = np.array(center) + (offsets * np.asarray(radius_scales)).T
        self.draw_polygon(points, color, class_name)


def _list_corners(first: Range, second: Range) -> list[tuple[float, float]]:
    return [(first[i], second[j]) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))]
