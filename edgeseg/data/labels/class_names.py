"""Reading and normalizing class names, and assigning their indices."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from edgeseg.data.labels.masks import IGNORE
from edgeseg.data.labels.parsing import read_text
from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import MAX_CLASSES

CLASSES_FILE = "classes.txt"
BACKGROUND_NAME, IGNORE_NAME = "background", "__ignore__"
_RESERVED_NAMES = {"background": BACKGROUND_NAME, "ignore": IGNORE_NAME, "ignored": IGNORE_NAME}


def normalize_class_name(name: str | int) -> str:
    """Return a tool's class `name` in NFC, with one spelling each for background and ignore.

    Raises:
        ValueError: The name is blank, or has a control character or a lone surrogate.
    """
    name = str(name) if isinstance(name, int) else unicodedata.normalize("NFC", name).strip()
    if not _is_plain_text(name):
        raise ValueError(f"the class name {name!r} is blank or not plain text")
    return _RESERVED_NAMES.get(name.strip("_").casefold(), name)


def _is_plain_text(name: str) -> bool:
    return bool(name) and not re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class name on each line of `path`, or () if the file does not exist."""
    if not path.exists():
        return ()
    names = tuple(map(str.strip, read_text(path).rstrip().splitlines()))
    if not 1 <= len(names) <= MAX_CLASSES:
        raise EdgesegError(
            f"{path} has {len(names)} lines.", f"Name 1 to {MAX_CLASSES} classes, one per line."
        )
    for index, name in enumerate(names):
        if not _is_plain_text(name) or names.index(name) != index:
            raise EdgesegError(
                f"Line {index + 1} of {path} is blank, repeated or not plain text: {name!r}.",
                "Write one name per line, in UTF-8; line 1 names the mask value 0.",
            )
    return names


def require_class_count(class_count: int, path: Path) -> None:
    """Raise EdgesegError unless a model can have `class_count` classes.

    Args:
        class_count: The number of classes, including the background.
        path: The file or directory that defines them, for the message.
    """
    if not 2 <= class_count <= MAX_CLASSES:
        raise EdgesegError(
            f"{path} has {class_count} class(es), and 2 to {MAX_CLASSES} are needed, including "
            "the background.",
            "Check that the export holds the labels.",
        )


def assign_class_indices(root: Path, declared_names: Sequence[str]) -> dict[str, int]:
    """Return the label of each class name: its class index, or IGNORE.

    Args:
        root: The dataset's directory. If it has a classes.txt, that file sets the order.
        declared_names: The tool's normalized names. Without a classes.txt, they keep their order,
            except that the background comes first.
    """
    listed_names = [normalize_class_name(name) for name in read_class_names(root / CLASSES_FILE)]
    names = listed_names or sorted(declared_names, key=lambda name: name != BACKGROUND_NAME)
    if BACKGROUND_NAME in declared_names and not {BACKGROUND_NAME, IGNORE_NAME} & set(names):
        names = [BACKGROUND_NAME, *names]
    classes = [name for name in dict.fromkeys(names) if name != IGNORE_NAME]
    require_class_count(len(classes), root)
    index_by_name = {name: index for index, name in enumerate(classes)}
    return {BACKGROUND_NAME: IGNORE, IGNORE_NAME: IGNORE} | index_by_name


def list_class_names(label_by_name: dict[str, int]) -> tuple[str, ...]:
    """Return the names in `label_by_name` whose label is not IGNORE, in index order."""
    names = (name for name, label in label_by_name.items() if label != IGNORE)
    return tuple(sorted(names, key=label_by_name.__getitem__))
