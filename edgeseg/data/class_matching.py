"""Comparison of a model's class names with a dataset's, and detection of flip-sensitive names."""

import re
from collections.abc import Sequence

from edgeseg.data.dataset import Dataset
from edgeseg.errors import EdgesegError

FLIP_SENSITIVE_WORDS = {"left", "right", "oncoming"}


def is_same_class(first: str, second: str) -> bool:
    """Return whether two names can denote the same class.

    One name may start with the other's words, since ADE20K's names are lists of synonyms that
    libraries shorten in different ways. A placeholder such as class_3 matches any name.

    Args:
        first: A class name.
        second: The class name to compare it with.
    """
    if any(re.fullmatch(r"class_\d+", name) for name in (first, second)):
        return True
    words = (re.findall(r"[^\s_]+", name.casefold().partition(",")[0]) for name in (first, second))
    shorter, longer = sorted(words, key=len)
    return longer[: len(shorter)] == shorter


def is_flip_sensitive(name: str) -> bool:
    """Return whether a horizontal flip changes the class `name`, as for left_lane or LaneRight."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
    return any(word.lower() in FLIP_SENSITIVE_WORDS for word in words)


def require_same_classes(classes: Sequence[str], dataset: Dataset) -> None:
    """Raise EdgesegError unless each class index means the same in a model and in a dataset.

    Args:
        classes: The model's class names, in index order.
        dataset: The dataset. If it has no class names, it may lack the model's last classes.
    """
    if len(dataset.classes) > len(classes) or (
        dataset.has_class_names and len(dataset.classes) < len(classes)
    ):
        raise EdgesegError(
            f"The model has {len(classes)} classes and {dataset.root} has {len(dataset.classes)}.",
            "Use a dataset with the classes that the model was trained on.",
        )
    if not dataset.has_class_names:
        return
    index_by_name = {name.casefold(): index for index, name in enumerate(dataset.classes)}
    for index, (model_name, dataset_name) in enumerate(zip(classes, dataset.classes, strict=True)):
        is_reordered = index_by_name.get(model_name.casefold(), index) != index
        if is_reordered or not is_same_class(model_name, dataset_name):
            raise EdgesegError(
                f"Class {index} is '{model_name}' in the model but '{dataset_name}' in "
                f"{dataset.root}.",
                "Use the same classes in the same order.",
            )
