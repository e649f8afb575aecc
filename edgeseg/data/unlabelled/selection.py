"""Selecting unlabelled frames for distillation, without leaking validation or test images."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from edgeseg.data.checks.duplicates import MAX_RELATIVE_DIFFERENCE, ThumbnailIndex
from edgeseg.data.checks.scan import StatisticsBySplit
from edgeseg.data.labels.masks import IGNORE, Labels
from edgeseg.data.unlabelled.recordings import Recording
from edgeseg.errors import EdgesegError
from edgeseg.imaging.decoding import decode_image
from edgeseg.imaging.preprocess import Image, get_size, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.sampling import StreamSubsampler, sample_evenly

MIN_FRAME_SPACING_SECONDS = 0.2  # Video frames that are closer add little.
EXCLUSION_MARGIN_SECONDS = 2.0  # of video, on each side of a held-out image
MAX_EXCLUDED_GAP_SECONDS = 60.0  # Between held-out images this close, all frames are excluded.
MAX_STORED_SCALE = 1.5  # relative to the model's input, since augmentation enlarges crops
JPEG_QUALITY = 95

Interval = tuple[float, float]  # start and end in seconds, both inclusive
# Returns the width and height to which inference resizes a frame of the given size.
ScaledSizeFunction = Callable[[Size], tuple[float, float]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnlabelledFrame:
    """A sample without labels, whose image is kept in memory as the bytes `jpeg`."""

    jpeg: bytes

    def load(self) -> tuple[Image, Labels]:
        """Return the uint8 BGR image, (height, width, 3), and labels that are all IGNORE."""
        image = decode_image(self.jpeg, "An unlabelled frame")
        return image, np.full(image.shape[:2], IGNORE, np.int16)


class _Candidate(NamedTuple):
    recording_index: int
    time: float
    frame: UnlabelledFrame


class _DuplicateMatch(NamedTuple):
    """A frame that is a near-duplicate of a labelled image. The closest match sorts first."""

    difference: float
    time: float
    is_held_out: bool


def select_unlabelled_frames(
    recordings: Sequence[Recording],
    topic: str | None,
    statistics: StatisticsBySplit,
    compute_scaled_size: ScaledSizeFunction,
    max_count: int,
    progress: ProgressCallback,
) -> list[UnlabelledFrame]:
    """Return evenly spaced frames, excluding held-out images and the frames around them.

    Args:
        recordings: The result of `find_recordings`.
        topic: The image topic to read from bags, or None.
        statistics: The result of `scan_samples` for each split. All but "train" are held out.
        compute_scaled_size: Gives a frame's size at inference, which limits its stored size.
        max_count: The largest number of frames to return.
        progress: Called with the task, the number of frames read and the recording's total.
    """
    labelled_images = [
        (sample.thumbnail, split != "train")
        for split, split_statistics in statistics.items()
        for sample in split_statistics
        if sample.thumbnail is not None
    ]
    # Training images are indexed too, or every frame of a fixed camera would match a held-out one.
    thumbnail_index = ThumbnailIndex([thumbnail for thumbnail, _ in labelled_images])
    candidates = StreamSubsampler[_Candidate](max_count)
    excluded_intervals: list[list[Interval]] = []  # by recording
    total_frame_count = 0
    for recording_index, recording in enumerate(recordings):
        last_candidate_time, is_video = -np.inf, False
        best_matches: dict[int, _DuplicateMatch] = {}  # by index in `labelled_images`
        for frame_count, (source, frame) in enumerate(recording.read_frames(topic), 1):
            progress(f"Reading unlabelled {source.stem}", frame_count, source.frame_count)
            total_frame_count += 1
            time, is_video = float(frame.time), source.kind == "video"
            image_index, difference = thumbnail_index.find_nearest(frame.image)
            if difference <= MAX_RELATIVE_DIFFERENCE:
                _, is_held_out = labelled_images[image_index]
                match = _DuplicateMatch(difference, time, is_held_out)
                best_matches[image_index] = min(match, best_matches.get(image_index, match))
                if is_held_out:
                    continue
            if not is_video or abs(time - last_candidate_time) >= MIN_FRAME_SPACING_SECONDS:
                last_candidate_time = time
                candidates.add_item(
                    partial(
                        _build_candidate, recording_index, time, frame.image, compute_scaled_size
                    )
                )
        margin = EXCLUSION_MARGIN_SECONDS if is_video else 0
        excluded_intervals.append(_compute_excluded_intervals(best_matches.values(), margin))
    allowed_frames = [
        frame
        for recording_index, time, frame in candidates.items
        if not _is_in_intervals(time, excluded_intervals[recording_index])
    ]
    if not (frames := sample_evenly(allowed_frames, max_count)):
        raise _build_no_frames_error(total_frame_count)
    log.info("Using %d of %d unlabelled frames.", len(frames), total_frame_count)
    if match_count := sum(map(len, excluded_intervals)):
        log.info("The frames around %d validation or test images are excluded.", match_count)
    return frames


def _compute_excluded_intervals(
    matches: Iterable[_DuplicateMatch], margin: float
) -> list[Interval]:
    """Return an interval around each held-out match, extended to the next if that is held out."""
    ordered = sorted(matches, key=lambda match: match.time)
    intervals = []
    for match, next_match in zip(ordered, ordered[1:] + ordered[-1:], strict=True):
        if match.is_held_out:
            is_near = next_match.time - match.time <= MAX_EXCLUDED_GAP_SECONDS
            last_match = next_match if next_match.is_held_out and is_near else match
            intervals.append((match.time - margin, last_match.time + margin))
    return intervals


def _is_in_intervals(time: float, intervals: list[Interval]) -> bool:
    """Search `intervals`, whose starts and ends are both in ascending order."""
    index = bisect_right(intervals, time, key=lambda interval: interval[0]) - 1
    return index >= 0 and time <= intervals[index][1]


def _build_candidate(
    recording_index: int, time: float, image: Image, compute_scaled_size: ScaledSizeFunction
) -> _Candidate:
    """Downscale and compress `image`, so that many candidates fit in memory."""
    size = get_size(image)
    scale = min(1, MAX_STORED_SCALE * max(np.divide(compute_scaled_size(size), size)))
    resized = preprocess_frame(image, Size(*(max(1, round(side * scale)) for side in size)))
    jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    return _Candidate(recording_index, time, UnlabelledFrame(jpeg.tobytes()))


def _build_no_frames_error(total_frame_count: int) -> EdgesegError:
    parameter, fix = format_parameter("unlabelled"), "Use a different recording."
    if not total_frame_count:
        return EdgesegError(f"No frame in {parameter} could be read.", fix)
    return EdgesegError(
        f"All sampled frames in {parameter} ({total_frame_count} read) duplicate a validation or "
        "test image, or are adjacent to one. They are excluded to prevent data leakage.",
        fix,
    )
