"""Finding near-duplicate images by their thumbnails.

The relative difference of two thumbnails is their root mean square difference, divided by the
query's contrast, which is its root mean square deviation from its mean colour.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.imaging.preprocess import Image, get_size, preprocess_frame
from edgeseg.imaging.size import Size

Thumbnail = NDArray[np.uint8]  # BGR, (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
THUMBNAIL_SIDE = 12
MAX_INTERMEDIATE_SIDE = 40 * THUMBNAIL_SIDE
MAX_RELATIVE_DIFFERENCE = 0.15
FLANN_KD_TREES: dict[str, bool | int | float | str] = {"algorithm": 1, "trees": 4}
FLANN_CHECK_COUNT = 128  # comparisons for each query, whatever the number of references


def compute_thumbnail(image: Image) -> Thumbnail:
    """Return the thumbnail of `image`, which is uint8 BGR, (height, width, 3)."""
    # In two steps, since averaging all pixels of a large frame takes longer than decoding it.
    size = Size(*(min(side, MAX_INTERMEDIATE_SIDE) for side in get_size(image)))
    intermediate = preprocess_frame(image, size)
    thumbnail_size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    thumbnail = cv2.resize(intermediate, thumbnail_size, interpolation=cv2.INTER_AREA)
    return np.asarray(thumbnail, np.uint8)


def find_near_duplicates(
    references: Sequence[Thumbnail], queries: Sequence[Thumbnail]
) -> list[tuple[int, int]]:
    """Find the queries that duplicate a reference. The search is approximate, and not quadratic.

    Args:
        references: The thumbnails to search in.
        queries: The thumbnails to search for.

    Returns:
        The index of each such query, paired with the index of its nearest reference.
    """
    if not references or not queries:
        return []
    query_vectors = _flatten_thumbnails(queries)
    matcher = cv2.FlannBasedMatcher(FLANN_KD_TREES, {"checks": FLANN_CHECK_COUNT})
    contrasts = _compute_contrasts(query_vectors)
    return [
        (match.queryIdx, match.trainIdx)
        for match in matcher.match(query_vectors, _flatten_thumbnails(references))
        if match.distance <= MAX_RELATIVE_DIFFERENCE * contrasts[match.queryIdx]
    ]


class ThumbnailIndex:
    """An exact nearest-neighbour search, for queries that arrive one at a time.

    Args:
        references: The thumbnails to search in.
    """

    def __init__(self, references: Sequence[Thumbnail]) -> None:
        self._vectors = _flatten_thumbnails(references)
        self._half_squared_norms = np.square(self._vectors).sum(1) / 2

    def find_nearest(self, image: Image) -> tuple[int, float]:
        """Return the index and relative difference of the reference nearest to `image`.

        Args:
            image: uint8 BGR, (height, width, 3).
        """
        query = _flatten_thumbnails([compute_thumbnail(image)])
        index = int(np.argmin(self._half_squared_norms - self._vectors @ query[0]))
        distance = np.linalg.norm(self._vectors[index] - query)
        return index, float(distance / max(_compute_contrasts(query)[0], 1))


def _flatten_thumbnails(thumbnails: Sequence[Thumbnail]) -> NDArray[np.float32]:
    return np.array(thumbnails, np.float32).reshape(len(thumbnails), -1)


def _compute_contrasts(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    pixels = vectors.reshape(len(vectors), -1, 3)
    return np.linalg.norm(pixels - pixels.mean(1, keepdims=True), axis=(1, 2))
