"""Checking a dataset: the report of `edgeseg data check`, and the same check before training."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress, islice
from pathlib import Path

import numpy as np

from edgeseg.arguments import require_nonempty
from edgeseg.data.checks.contact_sheet import claim_sheet, write_sheet
from edgeseg.data.checks.dataset_warnings import collect_warnings
from edgeseg.data.checks.scan import StatisticsBySplit, scan_samples, stack_pixel_counts
from edgeseg.data.dataset import Dataset, open_dataset
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import InputRangeLike, parse_input_range
from edgeseg.output_file import OutputFile
from edgeseg.progress import ProgressCallback, ignore_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassFrequency:
    """How often one class occurs in one split.

    Args:
        percent: Its percentage of the split's labelled pixels.
        images: The number of images in which it occurs.
    """

    percent: float
    images: int


@dataclass(frozen=True)
class DataReport:
    """The result of `check_data`. If the directory cannot be opened, only `problems` is set.

    Args:
        problems: The errors that prevent training. Each names the file and the fix.
        warnings: Findings that do not prevent training.
        format: The name of the label format.
        images: The number of images, by split.
        classes: The frequency of each class, by class name and then by split.
        sheet: The contact sheet's path, or None if no sample can be loaded.
    """

    problems: list[str]
    warnings: list[str] = field(default_factory=list)
    format: str | None = None
    images: dict[str, int] = field(default_factory=dict)
    classes: dict[str, dict[str, ClassFrequency]] = field(default_factory=dict)
    sheet: Path | None = None


def check_data(
    data: PathLike,
    sheet: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    input_range: InputRangeLike | None = None,
    overwrite: bool = False,
) -> DataReport:
    """Read every image and label, and write a contact sheet.

    Errors in the data are returned in the report's `problems`, and not raised.

    Args:
        data: The directory of images and labels.
        sheet: The contact sheet, a .jpg or .png file. By default it gets an unused name.
        progress: Called with the task, the completed amount and the total.
        input_range: (low, high), "LOW:HIGH" or "auto", for 16-bit and float images.
        overwrite: Whether an existing `sheet` may be replaced.
    """
    require_nonempty(data=data, sheet=sheet)
    parsed_range = parse_input_range(input_range)
    try:
        dataset = open_dataset(data, quiet=True).with_input_range(parsed_range)
    except EdgesegError as error:
        if not Path(data).is_dir():
            raise
        return DataReport([str(error)])
    with ExitStack() as stack:
        sheet_file = claim_sheet(stack, Path(data), dataset, sheet, overwrite)
        return _check_dataset(dataset, sheet_file, progress)


def require_trainable(dataset: Dataset, statistics: StatisticsBySplit) -> None:
    """Raise the first problem that `check_data` would report. If there is none, log its warnings.

    Args:
        dataset: The dataset.
        statistics: The result of `scan_samples` for each split that training uses.
    """
    if errors := _collect_errors(statistics):
        other_count = len(errors) - 1
        hint = f" `edgeseg data check` lists {other_count:,} more." if other_count else ""
        raise EdgesegError(errors[0].cause, (errors[0].fix + hint).strip())
    for warning in collect_warnings(dataset, statistics):
        log.info("%s", warning)


def _check_dataset(
    dataset: Dataset, sheet_file: OutputFile, progress: ProgressCallback
) -> DataReport:
    samples = dataset.list_samples()
    all_statistics = scan_samples(samples, len(dataset.classes), progress)
    image_counts = {split: len(split_samples) for split, split_samples in dataset.splits.items()}
    remaining = iter(all_statistics)
    statistics = {split: list(islice(remaining, count)) for split, count in image_counts.items()}
    is_valid = [sample.error is None for sample in all_statistics]
    sheet_path = None
    if any(is_valid):
        pixel_counts = stack_pixel_counts(all_statistics)[is_valid]
        valid_samples = list(compress(samples, is_valid))
        sheet_path = write_sheet(sheet_file, dataset, valid_samples, pixel_counts)
    return DataReport(
        [str(error) for error in _collect_errors(statistics)],
        [*dataset.warnings, *collect_warnings(dataset, statistics)],
        dataset.format,
        image_counts,
        _compute_class_frequencies(dataset, statistics),
        sheet_path,
    )


def _collect_errors(statistics: StatisticsBySplit) -> list[EdgesegError]:
    """Return the samples' errors, or if there are none, an error for each unlabelled split."""
    samples = (sample for split_statistics in statistics.values() for sample in split_statistics)
    return [sample.error.to_exception() for sample in samples if sample.error] or [
        EdgesegError(
            f"Every pixel in the '{split}' masks is marked as unlabelled (255).",
            "Save class indices.",
        )
        for split, split_statistics in statistics.items()
        if split != "test" and not stack_pixel_counts(split_statistics).any()
    ]


def _compute_class_frequencies(
    dataset: Dataset, statistics: StatisticsBySplit
) -> dict[str, dict[str, ClassFrequency]]:
    frequencies: dict[str, dict[str, ClassFrequency]] = {name: {} for name in dataset.classes}
    for split, split_statistics in statistics.items():
        pixel_counts = stack_pixel_counts(split_statistics)
        percents = 100 * pixel_counts.sum(0) / max(pixel_counts.sum(), 1)
        image_counts = np.count_nonzero(pixel_counts, 0)
        for name, percent, image_count in zip(dataset.classes, percents, image_counts, strict=True):
            frequencies[name][split] = ClassFrequency(float(percent), int(image_count))
    return frequencies
