"""Selecting the input size, the crop size and the flip setting of a run."""

import logging
from collections.abc import Sequence

from edgeseg.data.class_matching import is_flip_sensitive
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Windows
from edgeseg.model_file.metadata import Metadata
from edgeseg.models.config import ModelConfig
from edgeseg.training.recipe import Recipe

DEFAULT_LONG_SIDE = 512

log = logging.getLogger(__name__)


def resolve_flip_setting(recipe: Recipe, class_names: Sequence[str]) -> Recipe:
    """Return the recipe with flips disabled if a class name refers to one side.

    Args:
        recipe: the run's recipe. An explicit `flip` is kept.
        class_names: the dataset's classes.
    """
    sensitive_class = next(filter(is_flip_sensitive, class_names), None)
    if sensitive_class is None or "flip" in recipe.model_fields_set:
        return recipe
    log.info("Crops are not mirrored, since the class '%s' belongs to one side.", sensitive_class)
    return recipe.model_copy(update={"flip": False})


def select_input_and_crop_sizes(
    recipe: Recipe, config: ModelConfig, frame_size: Size
) -> tuple[Size, Size]:
    """Return the model's input size and the size of the training crops.

    Args:
        recipe: the run's recipe.
        config: the model's configuration, which limits the valid sizes.
        frame_size: the most common size of the training images.
    """
    square = config.get_nearest_size(Size(recipe.crop, recipe.crop))
    if recipe.size:
        input_size = recipe.size
    elif recipe.windows:
        input_size = square
    else:
        scale = min(1, DEFAULT_LONG_SIDE / max(frame_size))
        input_size = config.get_nearest_size(
            Size(round(frame_size.width * scale), round(frame_size.height * scale))
        )
    if recipe.windows:
        # Checks the stride before training, and not at the first validation.
        recipe.windows.get_strides(input_size)
    crop_size = Size(min(square.width, input_size.width), min(square.height, input_size.height))
    log.info("The model's input is %s, and it trains on crops of %s.", input_size, crop_size)
    return input_size, crop_size


def compute_scaled_size(
    frame_size: Size, input_size: Size, windows: Windows | None
) -> tuple[float, float]:
    """Return the (width, height) that a whole frame is scaled to for inference.

    Args:
        frame_size: the frame's original size.
        input_size: the model's input size.
        windows: the model's sliding windows, or None if frames are stretched to `input_size`.
    """
    if not windows:
        return input_size
    scale = windows.compute_scale(frame_size, input_size)
    return frame_size.width * scale, frame_size.height * scale


def inherit_input_size(recipe: Recipe, trained: Metadata) -> Recipe:
    """Return the recipe with the input size and the windows of a trained model.

    Args:
        recipe: the run's recipe. It is unchanged if it sets a size or windows.
        trained: the trained model's metadata.
    """
    if recipe.size or recipe.windows:
        return recipe
    windows = trained.windows
    stride = windows and min(windows.get_strides(trained.size))
    overrides = {
        "size": trained.size,
        "stride": stride,
        "short_side": windows and windows.short_side,
    }
    return recipe.model_copy(update=overrides)
