"""The single pass that loads every sample, for `edgeseg data check` and before training."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeseg.data.checks.duplicates import Thumbnail, compute_thumbnail
from edgeseg.data.dataset import Sample
from edgeseg.data.formats.contract import SampleError
from edgeseg.data.labels.masks import IGNORE, Labels
from edgeseg.errors import EdgesegError, InputRangeError
from edgeseg.imaging.preprocess import Image, get_size
from edgeseg.imaging.size import Size
from edgeseg.progress import ProgressCallback

THREAD_COUNT = 4


class SampleStatistics(NamedTuple):
    """The summary of one sample. If it cannot be loaded, it has only zero counts and `error`.

    Args:
        pixel_counts: The number of pixels of each class, (classes,).
        thumbnail: The image's thumbnail, for finding near-duplicates.
        size: The upright image's size.
        error: The reason why the sample cannot be loaded, or None.
        image_checksum: The CRC-32 of the decoded image's shape and pixels.
        labels_checksum: The CRC-32 of the labels' shape and values.
    """

    pixel_counts: NDArray[np.int64]
    thumbnail: Thumbnail | None = None
    size: Size | None = None
    error: SampleError | None = None
    image_checksum: int = 0
    labels_checksum: int = 0


StatisticsBySplit = Mapping[str, Sequence[SampleStatistics]]


def scan_samples(
    samples: Sequence[Sample], class_count: int, progress: ProgressCallback
) -> list[SampleStatistics]:
    """Load every sample, and return their statistics in order. Errors are recorded, not raised.

    Args:
        samples: The samples.
        class_count: The number of classes in the dataset.
        progress: Called with the task, the number of samples loaded and the total.

    Raises:
        InputRangeError: An image needs an input range, which would apply to all samples.
    """
    statistics = []
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for sample_statistics in pool.map(partial(_scan_sample, class_count), samples):
            statistics.append(sample_statistics)
            progress("Reading labels", len(statistics), len(samples))
    return statistics


def _scan_sample(class_count: int, sample: Sample) -> SampleStatistics:
    try:
        image, labels = sample.load()
    except InputRangeError:
        raise
    except EdgesegError as error:
        sample_error = SampleError(error.cause, error.fix)
    except OSError as error:
        cause = f"{error.filename} cannot be read ({error.strerror})."
        sample_error = SampleError(cause, "Copy it again.")
    else:
        return SampleStatistics(
            np.bincount(labels[labels != IGNORE], minlength=class_count),
            compute_thumbnail(image),
            get_size(image),
            image_checksum=_compute_checksum(image),
            labels_checksum=_compute_checksum(labels),
        )
    return SampleStatistics(np.zeros(class_count, np.int64), error=sample_error)


def _compute_checksum(pixels: Image | Labels) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data, zlib.crc32(str(pixels.shape).encode()))


def stack_pixel_counts(statistics: Sequence[SampleStatistics]) -> NDArray[np.int64]:
    """Return the pixel counts in `statistics` as one int64 array, (samples, classes)."""
    return np.stack([sample.pixel_counts for sample in statistics])


def get_most_common_size(statistics: Sequence[SampleStatistics]) -> Size:
    """Return the most frequent image size in `statistics`, which an outlier does not change."""
    return Counter(sample.size for sample in statistics if sample.size).most_common(1)[0][0]
