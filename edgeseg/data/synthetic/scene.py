"""Synthetic street scenes, as single samples, video frames or a dataset.

Export checks and resumed training runs regenerate scenes from their seeds, so the order of the
random draws in this package is fixed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from edgeseg.data.labels import camvid
from edgeseg.data.labels.masks import Labels
from edgeseg.data.synthetic import objects
from edgeseg.data.synthetic.canvas import NEAR_PLANE_METERS, Canvas
from edgeseg.files import PathLike, write_atomically
from edgeseg.imaging.image_files import write_image
from edgeseg.imaging.preprocess import Image
from edgeseg.imaging.size import Size

BLOCK_LENGTH_METERS = 14.0  # The street is generated in blocks, each from its own seed.
VISIBLE_BLOCK_COUNT = 10
FAR_PLANE_METERS = 3000.0
LANE_WIDTH_METERS = 3.5
METERS_PER_FRAME = 0.3
DEFAULT_SIZE = Size(512, 384)


class _PlacedObject(NamedTuple):
    draw: Callable[[Canvas, float, float, Generator], None]
    x: float
    z: float  # from the start of its block


@dataclass(frozen=True)
class SyntheticScene:
    """A sample that shows an endless street, labelled with CamVid's classes.

    Args:
        seed: Determines the street and the camera.
        size: The image's size.
        distance: The camera's position along the street, in metres.
    """

    seed: int
    size: Size = DEFAULT_SIZE
    distance: float = 0.0

    def load(self) -> tuple[Image, Labels]:
        """Render the uint8 BGR image, (height, width, 3), and its int16 labels, (height, width)."""
        rng = default_rng(self.seed)
        lane_count, is_urban = int(rng.integers(2, 5)), rng.random() < 0.55
        camera_x = (rng.integers(lane_count) - (lane_count - 1) / 2) * LANE_WIDTH_METERS
        canvas = Canvas(
            self.size,
            camera_position=(camera_x, rng.uniform(1.3, 1.9), self.distance),
            focal_length=rng.uniform(1.0, 1.5),
            vanishing_point=(rng.uniform(0.42, 0.58), rng.uniform(0.45, 0.6)),
            haze_color=rng.uniform(185, 250) * np.array([1, *rng.uniform(0.88, 1, 1).repeat(2)]),
        )
        _draw_sky(canvas, rng)
        self._draw_ground(canvas, rng, lane_count, is_urban)
        first_block = int(self.distance // BLOCK_LENGTH_METERS) - 1
        for block_index in reversed(range(first_block, first_block + VISIBLE_BLOCK_COUNT)):
            block_rng = default_rng((self.seed, block_index + 1))
            for draw, x, z_offset in _place_objects(block_rng, lane_count, is_urban, camera_x):
                # Seeded before the test, so that skipping one object does not change the next.
                object_rng = default_rng(block_rng.integers(2**32))
                z = block_index * BLOCK_LENGTH_METERS + z_offset
                if draw is not objects.draw_car or z > self.distance + NEAR_PLANE_METERS:
                    draw(canvas, x, z, object_rng)
        return _add_texture(canvas, rng), canvas.labels.astype(np.int16)

    def _draw_ground(self, canvas: Canvas, rng: Generator, lane_count: int, is_urban: bool) -> None:
        z_range, curb_x = (self.distance, FAR_PLANE_METERS), _compute_curb_x(lane_count)
        for hill_distance in (1100, 450):
            profile = np.cumsum(rng.normal(0, 2.5, 120))
            heights = (profile - profile.min() + 4) * hill_distance / 900
            skyline = zip(np.linspace(-1500, 1500, 120), heights, strict=True)
            hill_z = self.distance + hill_distance
            points = [(x, y, hill_z) for x, y in [(-1500, 0), *skyline, (1500, 0)]]
            canvas.draw_polygon(points, objects.sample_foliage_color(rng) * 0.8, "Tree")
        grass_color = objects.sample_foliage_color(rng) * rng.uniform(1, 1.7)
        canvas.draw_top((-FAR_PLANE_METERS, FAR_PLANE_METERS), 0, z_range, grass_color, "Tree")
        road_color = rng.uniform(55, 140) + rng.uniform(-7, 7, 3) + (6, 0, 0)
        if is_urban:
            color = road_color * rng.uniform(1.15, 1.5) + (-8, 0, 6)
            canvas.draw_top((-curb_x - 4, curb_x + 4), 0, z_range, color, "Pavement")
            canvas.draw_top((-curb_x - 0.2, curb_x + 0.2), 0, z_range, color * 1.2, "Pavement")
        canvas.draw_top((-curb_x, curb_x), 0, z_range, road_color, "Road")
        marking_color = [rng.uniform(180, 245)] * 3
        dashes = [(start, start + 3) for start in (self.distance // 9 + np.arange(12)) * 9]
        for line_index in range(lane_count + 1):
            x = (line_index - lane_count / 2) * LANE_WIDTH_METERS
            for marking_range in dashes if 0 < line_index < lane_count else [z_range]:
                canvas.draw_top((x - 0.07, x + 0.07), 0, marking_range, marking_color, "Road")


def _compute_curb_x(lane_count: int) -> float:
    return lane_count * LANE_WIDTH_METERS / 2 + 0.6


def _place_objects(
    rng: Generator, lane_count: int, is_urban: bool, camera_x: float
) -> list[_PlacedObject]:
    """Return the objects of one block, in drawing order."""
    curb_x = _compute_curb_x(lane_count)
    background: list[_PlacedObject] = []
    foreground: list[_PlacedObject] = []
    for side in (-1, 1):
        if is_urban and rng.random() < 0.7:
            background.append(_PlacedObject(objects.draw_building, side * (curb_x + 4), 0))
        else:
            for z in (10, 4)[: rng.integers(3)]:
                x = side * (curb_x + rng.uniform(6, 20))
                background.append(_PlacedObject(objects.draw_tree, x, z))
            if rng.random() < 0.3:
                background.append(_PlacedObject(objects.draw_fence, side * (curb_x + 4), 0))
        for draw, probability, curb_offset in (
            (objects.draw_pole, 0.4, 0.6),
            (objects.draw_pedestrian, 0.45 * is_urban, rng.uniform(1.2, 3.3)),
            (objects.draw_bicyclist, 0.12 * is_urban, -0.4),
        ):
            if rng.random() < probability:
                x = side * (curb_x + curb_offset)
                foreground.append(_PlacedObject(draw, x, rng.uniform(0, BLOCK_LENGTH_METERS)))
    for x in (np.arange(lane_count) - (lane_count - 1) / 2) * LANE_WIDTH_METERS:
        if x != camera_x and rng.random() < 0.35:
            car_z = rng.uniform(0, BLOCK_LENGTH_METERS - 5)
            foreground.append(_PlacedObject(objects.draw_car, x, car_z))
    return background + sorted(foreground, key=lambda placed: -placed.z)


def _generate_noise(
    rng: Generator, grid_shape: tuple[int, int], canvas: Canvas
) -> NDArray[np.float32]:
    """Return Gaussian noise of `grid_shape`, interpolated to the canvas's (height, width)."""
    grid = rng.standard_normal(grid_shape, np.float32)
    return np.asarray(cv2.resize(grid, canvas.labels.shape[::-1], interpolation=cv2.INTER_CUBIC))


def _draw_sky(canvas: Canvas, rng: Generator) -> None:
    blue = np.array([1, rng.uniform(0.65, 0.85), rng.uniform(0.35, 0.6)])
    zenith_color = rng.uniform(150, 255) * (blue if rng.random() < 0.75 else 0.9 + 0.1 * blue)
    horizon_fractions = np.minimum(np.arange(len(canvas.image)) / canvas.vanishing_pixel[1], 1)
    haze_weight = horizon_fractions[:, None, None] ** 2
    sky = zenith_color + (canvas.haze_color - zenith_color) * haze_weight
    noise = _generate_noise(rng, (8, 5), canvas) + 0.3 * _generate_noise(rng, (30, 20), canvas)
    cloud_opacity = np.clip(0.6 * noise - rng.uniform(0, 1.8), 0, 1)[..., None]
    canvas.image[:] = sky + (240 - sky) * cloud_opacity


def _add_texture(canvas: Canvas, rng: Generator) -> Image:
    """Add noise and blur edges, so that a model cannot identify a class by its flat colour."""
    noise_amplitudes = np.full(len(camvid.CLASSES), 0.04, np.float32)
    for class_name, amplitude in (("Sky", 0.003), ("Road", 0.02), ("Tree", 0.17)):
        noise_amplitudes[camvid.CLASSES.index(class_name)] = amplitude
    noise = sum(_generate_noise(rng, (side, side), canvas) for side in (12, 70, 220))
    textured = canvas.image * (1 + noise_amplitudes[canvas.labels] * noise)[..., None]
    return np.clip(cv2.GaussianBlur(textured, (0, 0), 0.7), 0, 255).astype(np.uint8)


def generate_frames(seed: int, frame_count: int, size: Size = DEFAULT_SIZE) -> Iterator[Image]:
    """Yield the uint8 BGR frames, (height, width, 3), of a drive at 27 km/h and 25 frames a second.

    Args:
        seed: Determines the street and the camera.
        frame_count: The number of frames.
        size: The size of each frame.
    """
    for index in range(frame_count):
        yield SyntheticScene(seed, size, METERS_PER_FRAME * index).load()[0]


def write_dataset(
    root: PathLike, image_count: int, size: Size = DEFAULT_SIZE, seed: int = 0
) -> Path:
    """Write scenes as a dataset with images/, masks/ and classes.txt, and return its path.

    Args:
        root: The directory to write to. It is created if it does not exist.
        image_count: The number of scenes.
        size: The size of each image.
        seed: The seed of the first scene. Each later scene has the next seed.
    """
    root = Path(root)
    write_atomically(root / "classes.txt", "\n".join(camvid.CLASSES).encode() + b"\n")
    for index in range(image_count):
        image, labels = SyntheticScene(seed + index, size).load()
        write_image(root / "images" / f"{index:05}.png", image)
        write_image(root / "masks" / f"{index:05}.png", labels.astype(np.uint8))
    return root
