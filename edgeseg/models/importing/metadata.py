"""What the importers share: licence terms, class names and errors in configuration files."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.model_file.metadata import MAX_CLASSES, make_placeholder_name

NVIDIA_TERMS = (
    "NVIDIA's MiT and SegFormer weights, and any trained from them, are for non-commercial use "
    "only. PVTv2 is a near twin under Apache-2.0."
)


@contextmanager
def wrap_config_errors(source_name: object) -> Iterator[None]:
    """Convert the errors of a malformed configuration to an error that names `source_name`."""
    try:
        yield
    except KeyError as error:
        raise EdgesegError(f"The settings in {source_name} lack the entry {error}.") from error
    except (
        ArithmeticError,
        AttributeError,
        IndexError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise EdgesegError(
            f"The settings in {source_name} are damaged ({get_first_line(error)})."
        ) from error


def sanitize_class_names(names: Iterable[object], source_name: object) -> tuple[str, ...]:
    """Return class names that are printable and distinct, since scores are keyed by name.

    Args:
        names: the names as the checkpoint stores them.
        source_name: the checkpoint's name, for error messages.
    """
    unique_names: dict[str, None] = {}
    for index, raw_name in enumerate(names):
        name = "".join(filter(str.isprintable, str(raw_name))).strip()
        if name in ("", f"LABEL_{index}"):
            name = make_placeholder_name(index)
        while name in unique_names:
            name += f"_{index}"
        unique_names[name] = None
    if not 2 <= len(unique_names) <= MAX_CLASSES:
        raise EdgesegError(
            f"{source_name} has {len(unique_names)} classes; 2 to {MAX_CLASSES} are needed."
        )
    return tuple(unique_names)


def add_background_class(tensors: dict[str, Tensor], classifier: str, threshold: float) -> None:
    """Convert a classifier with one sigmoid output to one with two classes, in place.

    Args:
        tensors: the checkpoint's tensors.
        classifier: the key of the classifier, without ".weight" or ".bias".
        threshold: the probability above which the original predicts the foreground.
    """
    for part, value in (("weight", 0), ("bias", math.log(threshold / (1 - threshold)))):
        name = f"{classifier}.{part}"
        if name in tensors:
            tensors[name] = torch.cat([torch.full_like(tensors[name], value), tensors[name]])
