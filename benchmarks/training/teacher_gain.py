"""Measure the mIoU gained from a teacher and from unlabelled frames, at equal wall time.

    python -m benchmarks.training.teacher_gain CAMVID alone teacher --minutes 45

The time runs from the call to the last step. It includes preparing the teacher from an empty cache.
"""

import argparse
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.training.datasets import write_dataset
from edgeseg import load_recipe, train
from edgeseg.data.dataset import open_dataset
from edgeseg.files import PathLike
from edgeseg.imaging.image_files import write_image
from edgeseg.training.trainer import TrainingReport

TEACHER = "facebook/dinov2-small"


class TrainingStartedError(Exception):
    pass


def train_once(data: PathLike, settings: Mapping[str, Any], **options: Any) -> TrainingReport:
    """Train a SASFormer-B0 with one validation at the end, and return its report."""
    recipe = load_recipe(**settings, validate_every=10**9)
    with tempfile.TemporaryDirectory() as output_directory:
        return train("sasformer_b0", data, Path(output_directory, "run"), recipe, **options)


def measure_preparation_minutes(
    data: Path, settings: dict[str, Any], options: dict[str, Any]
) -> float:
    """Time the work before the first step. This fills the teacher cache for the next run."""

    def stop_at_first_step(status: str, done: float, total: float | None) -> None:
        if status == "Training":
            raise TrainingStartedError

    start_time = time.monotonic()
    with suppress(TrainingStartedError):
        train_once(data, settings, progress=stop_at_first_step, **options)
    return (time.monotonic() - start_time) / 60


def subsample_labels(camvid: Path, label_interval: int, directory: Path) -> tuple[Path, Path]:
    """Return a dataset with every nth training frame, and a directory of the other frames."""
    dataset = open_dataset(camvid)
    frames = dataset.get_split("train")
    for index, sample in enumerate(frames):
        if index % label_interval:
            write_image(directory / "unlabelled" / f"{index:04}.jpg", sample.load()[0])
    splits = {"train": frames[::label_interval], "val": dataset.get_split("val")}
    pairs = {name: (sample.load() for sample in samples) for name, samples in splits.items()}
    return write_dataset(directory / "data", dataset.classes, pairs), directory / "unlabelled"


def run_variant(arguments: argparse.Namespace, variant: str, directory: Path) -> None:
    data, unlabelled_directory = Path(arguments.camvid), None
    if arguments.every > 1:
        data, unlabelled_directory = subsample_labels(data, arguments.every, directory)
    options: dict[str, Any] = {} if variant == "alone" else {"teacher": TEACHER}
    if variant == "unlabelled":
        options["unlabelled"] = unlabelled_directory
    settings: dict[str, Any] = {"size": "256x192", "crop": 128} if arguments.half_size else {}
    settings["seed"] = arguments.seed
    with mock.patch("platformdirs.user_cache_path", lambda _: directory / "cache"):
        preparation_minutes = measure_preparation_minutes(data, settings, options)
        report = train_once(
            data, settings | {"minutes": arguments.minutes - preparation_minutes}, **options
        )
    teacher_summary = f"; its teacher {report.teacher_miou:.1f}" if options else ""
    print(
        f"{variant}: {preparation_minutes:.1f} minutes to prepare, {report.seconds / 60:.1f} for "
        f"{report.steps} steps, {report.miou:.1f} mIoU{teacher_summary}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid")
    parser.add_argument("variants", nargs="+", choices=("alone", "teacher", "unlabelled"))
    parser.add_argument("--minutes", type=float, default=45)
    parser.add_argument("--every", type=int, default=1, help="keep the labels of every nth frame")
    parser.add_argument("--half-size", action="store_true", help="256x192, in crops of 128")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "unlabelled" in arguments.variants and arguments.every == 1:
        parser.error("the variant 'unlabelled' needs --every 2 or more; got --every 1")
    for variant in arguments.variants:
        with tempfile.TemporaryDirectory() as directory:
            run_variant(arguments, variant, Path(directory))


if __name__ == "__main__":
    main()
