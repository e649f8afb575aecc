"""Warnings about a dataset that is valid, but would give a poor model or a misleading score."""

from collections.abc import Iterator, Sequence
from itertools import combinations, compress

import numpy as np

from edgeseg.data.checks.duplicates import find_near_duplicates
from edgeseg.data.checks.scan import StatisticsBySplit, stack_pixel_counts
from edgeseg.data.dataset import Dataset
from edgeseg.data.labels.parsing import format_truncated_list

# A class is rare if its training data is below either limit.
MIN_PIXEL_FRACTION = 0.001
MIN_IMAGE_COUNT = 3
MAX_LISTED_CLASSES = 12


def collect_warnings(dataset: Dataset, statistics: StatisticsBySplit) -> list[str]:
    """Return warnings about missing splits, similar class names, rare classes and duplicates.

    Args:
        dataset: The dataset.
        statistics: The result of `scan_samples` for each split to check.
    """
    missing_splits = [name for name in ("train", "val") if name not in dataset.splits]
    return [
        *(
            f"{dataset.root} has no {name} split, and training needs one."
            for name in missing_splits
        ),
        *_check_class_names(dataset.classes),
        *_check_class_frequencies(dataset.classes, statistics),
        *_check_split_leakage(dataset, statistics),
    ]


def _check_class_names(classes: Sequence[str]) -> Iterator[str]:
    first_spellings: dict[str, str] = {}
    for name in classes:
        if (first := first_spellings.setdefault(name.casefold(), name)) != name:
            yield f"'{first}' and '{name}' are two classes. If they are one, use one spelling."


def _check_class_frequencies(
    classes: Sequence[str], statistics: StatisticsBySplit
) -> Iterator[str]:
    if "train" not in statistics:
        return
    pixel_counts = stack_pixel_counts(statistics["train"])
    totals, image_counts = pixel_counts.sum(0), np.count_nonzero(pixel_counts, 0)
    has_few_pixels = totals < MIN_PIXEL_FRACTION * totals.sum()
    has_few_images = image_counts < min(MIN_IMAGE_COUNT, len(pixel_counts))
    is_affected_by_template = {
        "Absent from train, so never learnt: {}. Label some, or drop the class.": totals == 0,
        f"Rare in train (under {MIN_PIXEL_FRACTION:.1%} of the pixels, or in under "
        f"{MIN_IMAGE_COUNT} images): {{}}. Label more of them.": (
            (has_few_pixels | has_few_images) & (totals > 0)
        ),
    }
    if "val" in statistics:
        is_in_val = stack_pixel_counts(statistics["val"]).any(0)
        template = "Absent from val, so not scored: {}. Put images of them in val."
        is_affected_by_template[template] = (totals > 0) & ~is_in_val
    for template, is_affected in is_affected_by_template.items():
        if is_affected.any():
            names = compress(classes, is_affected)
            yield template.format(format_truncated_list(names, MAX_LISTED_CLASSES))


def _check_split_leakage(dataset: Dataset, statistics: StatisticsBySplit) -> Iterator[str]:
    thumbnails = {
        split: {
            sample.image_path: sample_statistics.thumbnail
            for sample, sample_statistics in zip(
                dataset.get_split(split), split_statistics, strict=True
            )
            if sample_statistics.thumbnail is not None
        }
        for split, split_statistics in statistics.items()
    }
    for first_split, second_split in combinations(thumbnails, 2):
        references, queries = thumbnails[first_split], thumbnails[second_split]
        if matches := find_near_duplicates(list(references.values()), list(queries.values())):
            reference_paths, query_paths = list(references), list(queries)
            examples = (
                f"{query_paths[query_index]} of {reference_paths[reference_index]}"
                for query_index, reference_index in matches
            )
            yield (
                f"{len(matches):,} image(s) in {second_split} are near-duplicates of one in "
                f"{first_split}, which inflates the score: {format_truncated_list(examples, 3)}. "
                "Keep each scene in one split."
            )
