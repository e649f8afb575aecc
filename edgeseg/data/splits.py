"""Assignment of images to the train, val and test splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from edgeseg.files import get_natural_sort_key

SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
VALIDATION_FRACTION = 0.15
# Label Studio adds a random prefix to the name of each uploaded file.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")


def infer_split_from_name(name: str) -> str | None:
    """Return the one split that `name` mentions, as in Train, val2017 or instances_val, or None."""
    words = re.findall("[a-z]+", name.lower())
    splits = {SPLIT_BY_ALIAS[word] for word in words if word in SPLIT_BY_ALIAS}
    return splits.pop() if len(splits) == 1 else None


def infer_split_from_path(root: Path, path: Path) -> str | None:
    """Return the split of the first directory between `root` and `path` that names one, or None.

    Only a year may follow the split's name: val2017 is a split, and test_track is not.

    Args:
        root: The dataset's directory.
        path: An image or a label file.
    """
    directory_names = path.relative_to(root).parts[:-1] if path.is_relative_to(root) else ()
    splits = (SPLIT_BY_ALIAS.get(re.sub(r"\d{4}$", "", name.lower())) for name in directory_names)
    return next(filter(None, splits), None)


def argsort_by_capture_order(image_paths: Sequence[Path]) -> list[int]:
    """Return the indices that sort `image_paths` naturally, ignoring random upload prefixes."""
    prefixes = [match[0] for path in image_paths if (match := UPLOAD_PREFIX.match(path.name))]
    # A date such as 20250102- matches the pattern too, but has no letters.
    has_letters = any(re.search("[a-f]", prefix) for prefix in prefixes)
    if has_letters and len(set(prefixes)) == len(image_paths):
        image_paths = [path.parent / UPLOAD_PREFIX.sub("", path.name) for path in image_paths]
    return sorted(
        range(len(image_paths)), key=lambda index: get_natural_sort_key(image_paths[index])
    )


def compute_validation_count(image_count: int) -> int:
    """Return how many of `image_count` training images to hold out, if there is no val split."""
    return max(1, round(VALIDATION_FRACTION * image_count)) if image_count > 1 else 0
