"""Writing the derived datasets that the training benchmarks use."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from edgeseg.data.labels.masks import Labels
from edgeseg.imaging.image_files import write_image
from edgeseg.imaging.preprocess import Image

Pair = tuple[Image, Labels]


def write_dataset(
    directory: Path, classes: Sequence[str], splits: Mapping[str, Iterable[Pair]]
) -> Path:
    """Write a dataset in the masks format, and return its directory.

    Args:
        directory: The output directory.
        classes: The class names, by index.
        splits: By split name, pairs of a uint8 BGR image and its (height, width) labels.
    """
    for split, pairs in splits.items():
        for index, (image, labels) in enumerate(pairs):
            write_image(directory / "images" / split / f"{index:04}.png", image)
            # The cast turns the ignore index -1 into 255.
            write_image(directory / "masks" / split / f"{index:04}.png", labels.astype("uint8"))
    (directory / "classes.txt").write_text("\n".join(classes))
    return directory
