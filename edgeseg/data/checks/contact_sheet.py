"""The contact sheet: a grid of a dataset's images, overlaid with their labels."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import platformdirs
from numpy.typing import NDArray

from edgeseg.data.dataset import Dataset, FileSample
from edgeseg.data.labels.masks import IGNORE
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.image_files import write_image
from edgeseg.imaging.overlay import FONT, draw_legend, draw_overlay
from edgeseg.imaging.preprocess import Image, get_size
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import generate_distinct_colors
from edgeseg.output_file import OutputFile, claim_unused_path
from edgeseg.parameters import format_parameter
from edgeseg.sampling import sample_evenly

MAX_TILE_COUNT, MAX_COLUMN_COUNT = 20, 4
TILE_SIZE = Size(480, 360)
CAPTION_HEIGHT, MAX_CAPTION_LENGTH = 22, 56
SHEET_SUFFIXES = (".jpg", ".jpeg", ".png")


def claim_sheet(
    stack: ExitStack,
    data_directory: Path,
    dataset: Dataset,
    sheet: PathLike | None,
    overwrite: bool,
) -> OutputFile:
    """Validate and reserve the contact sheet's path.

    Args:
        stack: Releases the reservation when it closes.
        data_directory: The directory that the user gave.
        dataset: The dataset in it.
        sheet: The requested path, or None for an unused default path.
        overwrite: Whether an existing `sheet` may be replaced.
    """
    path = _select_sheet_path(data_directory, dataset, sheet)
    if sheet is None:
        return claim_unused_path(path, lambda path: stack.enter_context(OutputFile(path)))
    input_paths = (sample.image_path for sample in dataset.list_samples())
    return stack.enter_context(OutputFile(path, overwrite=overwrite, inputs=input_paths))


def _select_sheet_path(data_directory: Path, dataset: Dataset, sheet: PathLike | None) -> Path:
    """Return a path outside the data, where the sheet would be read as an image without a mask."""
    image_directories = {sample.image_path.parent for sample in dataset.list_samples()}
    subdirectories = (path for path in dataset.root.iterdir() if path.is_dir())  # may be symlinks
    directories = {path.resolve() for path in (data_directory, *subdirectories, *image_directories)}

    def is_inside_data(path: Path) -> bool:
        return not directories.isdisjoint(path.resolve().parents)

    if sheet is None:
        path = Path(f"{data_directory.resolve().name}-labels.jpg")
        is_usable = not is_inside_data(path) and os.access(".", os.W_OK)
        return path if is_usable else platformdirs.user_cache_path("edgeseg") / "sheets" / path
    path, parameter = Path(sheet), format_parameter("sheet", os.fspath(sheet))
    if path.suffix.lower() not in SHEET_SUFFIXES:
        raise EdgesegError(
            f"{parameter} is not a JPEG or PNG path.", "It must end in .jpg or .png."
        )
    if is_inside_data(path):
        raise EdgesegError(
            f"{parameter} is inside the dataset, and would be read as one of its images.",
            f"Put it outside {data_directory}.",
        )
    return path


def write_sheet(
    output: OutputFile,
    dataset: Dataset,
    samples: Sequence[FileSample],
    pixel_counts: NDArray[np.int64],
) -> Path:
    """Write the contact sheet, and return its path.

    Up to half of the tiles show the sample with the most pixels of each of the rarest classes.
    The others are evenly spaced.

    Args:
        output: The result of `claim_sheet`.
        dataset: The dataset, for its class names and colours.
        samples: The samples to select from. There is at least one, and all can be loaded.
        pixel_counts: The number of pixels of each class in each sample, (samples, classes).
    """
    totals = pixel_counts.sum(0)
    labels_by_rarity = [label for label in np.argsort(totals, kind="stable") if totals[label]]
    rarest_labels = labels_by_rarity[: MAX_TILE_COUNT // 2]
    indices = {int(pixel_counts[:, label].argmax()) for label in rarest_labels}
    other_indices = [index for index in range(len(samples)) if index not in indices]
    indices.update(sample_evenly(other_indices, MAX_TILE_COUNT - len(indices)))
    tiles = [_render_tile(dataset, samples[index]) for index in sorted(indices)]
    column_count = min(MAX_COLUMN_COUNT, len(tiles))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    row_starts = range(0, len(tiles), column_count)
    rows = [np.hstack(tiles[start : start + column_count]) for start in row_starts]
    with output.stage() as staging_path:
        write_image(staging_path, np.vstack(rows))
    return output.path


def _render_tile(dataset: Dataset, sample: FileSample) -> Image:
    image, labels = sample.load()
    image_size = get_size(image)
    scale = min(np.divide(TILE_SIZE, image_size))
    size = Size(
        min(math.ceil(scale * image_size.width), TILE_SIZE.width),
        min(math.ceil(scale * image_size.height), TILE_SIZE.height),
    )
    image = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
    labels = np.asarray(cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT), np.int16)
    classes = (*dataset.classes, "(unlabelled)")
    colors = (*(dataset.colors or generate_distinct_colors(len(dataset.classes))), (0, 0, 0))
    mask = np.where(labels == IGNORE, len(dataset.classes), labels).astype(np.uint16)
    tile = np.zeros((TILE_SIZE.height + CAPTION_HEIGHT, TILE_SIZE.width, 3), np.uint8)
    tile[: size.height, : size.width] = draw_overlay(image, mask, colors)
    draw_legend(tile, mask, classes, colors)
    caption = "/".join(sample.image_path.parts[-2:])[-MAX_CAPTION_LENGTH:]
    caption = caption.encode("ascii", "replace").decode()
    cv2.putText(tile, caption, (4, len(tile) - 7), FONT, 0.45, (255, 255, 255), 1, cv2.LINE_AA)
    return tile
