"""The objects of a synthetic street.

Every `draw_` function takes the `canvas`, the object's ground position `x` and `z` in metres, and
an `rng` that decides its appearance. Colours are BGR, from 0 to 255.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from edgeseg.data.synthetic.canvas import ELLIPSE_VERTEX_COUNT, Canvas

TIRE_COLOR = np.array([24.0, 22, 22])


def sample_foliage_color(rng: Generator) -> NDArray[np.float64]:
    """Return a random green from `rng`, as BGR."""
    channel_ratios = np.array([rng.uniform(0.35, 0.9), 1, rng.uniform(0.6, 1.15)])
    return channel_ratios * rng.uniform(45, 135)


def _sample_object_color(rng: Generator) -> NDArray[np.float64]:
    """Return a colour for a car or clothes, which is grey half of the time."""
    if rng.random() < 0.5:
        return rng.uniform(25, 230) + rng.uniform(-8, 8, 3)
    return rng.uniform(15, 200, 3)


def draw_building(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a building with windows, whose nearest corner is at (x, z)."""
    height, length = rng.uniform(6, 18), rng.uniform(9, 14)
    color = np.array([rng.uniform(0.55, 1), rng.uniform(0.75, 1), 1]) * rng.uniform(90, 220)
    window_color = rng.uniform(25, 90) * np.array([1.2, 1.05, 1])
    outward_sign = np.sign(x)
    canvas.draw_side(x, (0, height), (z, z + length), color * 0.8, "Building")
    canvas.draw_front((x, x + 12 * outward_sign), (0, height), z, color, "Building")
    for window_bottom in np.arange(1, height - 2, 3):
        for offset in (1, 3.7, 6.4):
            x_range = x + outward_sign * np.array([offset, offset + 1.2])
            y_range = (window_bottom, window_bottom + 1.7)
            canvas.draw_side(x, y_range, (z + offset, z + offset + 1.4), window_color, "Building")
            canvas.draw_front(x_range, y_range, z, window_color, "Building")


def draw_tree(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a trunk at (x, z), and a crown of irregular ellipses."""
    height, radius, color = rng.uniform(3, 9), rng.uniform(1.6, 3.2), sample_foliage_color(rng)
    canvas.draw_front((x - 0.2, x + 0.2), (0, height), z, (35, 45, 58), "Tree")
    radii = (radius, height * rng.uniform(0.5, 0.9))
    radius_scales = rng.uniform(0.8, 1.1, ELLIPSE_VERTEX_COUNT)
    canvas.draw_ellipse((x, height, z), radii, color * 0.7, "Tree", radius_scales)
    for x_offset, y_offset in rng.uniform(-0.65, 0.65, (7, 2)) * radii:
        leaf_color = color * rng.uniform(0.6, 1.3)
        radius_scales = rng.uniform(0.5, 1.2, ELLIPSE_VERTEX_COUNT)
        center = (x + x_offset, height + y_offset, z)
        canvas.draw_ellipse(center, (radius / 2.2,) * 2, leaf_color, "Tree", radius_scales)


def draw_fence(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw 12 metres of fence along the road, starting at (x, z)."""
    height, color = rng.uniform(1, 1.7), rng.uniform(50, 170) * np.array([0.75, 0.9, 1])
    canvas.draw_side(x, (0, height), (z, z + 12), color * 0.55, "Fence")
    for board_z in z + np.arange(0, 12, 0.6):
        canvas.draw_side(x, (0, height), (board_z, board_z + 0.35), color, "Fence")


def draw_pole(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a pole at (x, z), which has a round sign half of the time."""
    has_sign = rng.random() < 0.5
    height = 3 if has_sign else rng.uniform(5, 8)
    canvas.draw_front((x - 0.08, x + 0.08), (0, height), z, [rng.uniform(40, 170)] * 3, "Pole")
    if has_sign:
        border_color = ((30, 30, 200), (180, 80, 20), (30, 190, 230))[rng.integers(3)]
        canvas.draw_ellipse((x, height, z), (0.5, 0.5), border_color, "SignSymbol")
        canvas.draw_ellipse((x, height, z), (0.3, rng.uniform(0.1, 0.3)), [230] * 3, "SignSymbol")


def draw_car(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a car and its shadow, with the middle of its rear at (x, z)."""
    color, roof_y, window_color = _sample_object_color(rng), rng.uniform(1.35, 1.8), (62, 52, 45)
    canvas.draw_top((x - 1, x + 1), 0, (z - 0.2, z + 4.2), TIRE_COLOR * 1.5, "Road")
    for x_offset in (-0.72, 0.72):
        for z_offset in (3.2, 0.4):
            x_range = (x + x_offset - 0.14, x + x_offset + 0.14)
            z_range = (z + z_offset, z + z_offset + 0.6)
            canvas.draw_box(x_range, (0, 0.5), z_range, TIRE_COLOR, "Car")
    canvas.draw_box((x - 0.9, x + 0.9), (0.25, 0.92), (z, z + 4.2), color, "Car")
    side_window_x = x + 0.72 * np.sign(canvas.camera_position[0] - x)
    canvas.draw_side(side_window_x, (0.92, roof_y), (z + 0.3, z + 3), window_color, "Car")
    for half_width, (bottom, top), fill_color in (
        (0.86, (0.92, roof_y), color),  # the cabin
        (0.72, (0.98, roof_y - 0.09), window_color),  # its rear window
    ):
        corners = (
            (-half_width, bottom),
            (half_width, bottom),
            (half_width - 0.18, top),
            (0.18 - half_width, top),
        )
        points = [(x + x_offset, y, z + 0.3) for x_offset, y in corners]
        canvas.draw_polygon(points, fill_color, "Car")
    canvas.draw_front((x - 0.9, x + 0.9), (0.25, 0.42), z, color * 0.4, "Car")
    canvas.draw_front((x - 0.25, x + 0.25), (0.5, 0.62), z, (170, 215, 225), "Car")
    for x_offset in (-0.7, 0.7):
        canvas.draw_ellipse((x + x_offset, 0.76, z), (0.17, 0.09), (30, 30, 180), "Car")


def draw_pedestrian(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a person who stands at (x, z)."""
    _draw_person(canvas, x, 0, z, rng, "Pedestrian")


def draw_bicyclist(canvas: Canvas, x: float, z: float, rng: Generator) -> None:
    """Draw a person on a bicycle at (x, z), seen from behind."""
    canvas.draw_ellipse((x, 0.38, z), (0.07, 0.38), TIRE_COLOR, "Bicyclist")
    canvas.draw_front((x - 0.38, x + 0.38), (1.05, 1.1), z, TIRE_COLOR, "Bicyclist")
    _draw_person(canvas, x, 0.28, z, rng, "Bicyclist")


def _draw_person(
    canvas: Canvas, x: float, y: float, z: float, rng: Generator, class_name: str
) -> None:
    leg_color = _sample_object_color(rng) * 0.4
    skin_color = np.array([120, 150, 200]) * rng.uniform(0.3, 1.1)
    for x_offset in (-0.11, 0.11):
        x_range = (x + x_offset - 0.08, x + x_offset + 0.08)
        canvas.draw_front(x_range, (y, y + 0.95), z, leg_color, class_name)
    canvas.draw_ellipse((x, y + 1.15, z), (0.28, 0.4), _sample_object_color(rng) * 0.8, class_name)
    canvas.draw_ellipse((x, y + 1.64, z), (0.11, 0.14), skin_color, class_name)
