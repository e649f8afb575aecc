"""Choosing frames from a user's images or video: some to calibrate on, and others to judge by."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.calibration.accuracy import UnlabeledFrame
from edgeseg.data.class_matching import require_same_classes
from edgeseg.data.dataset import Dataset, FileSample, open_dataset
from edgeseg.errors import EdgesegError, UnknownDatasetFormatError
from edgeseg.files import PathLike, require_file
from edgeseg.imaging.image_files import list_images, read_image, require_images
from edgeseg.imaging.preprocess import Image
from edgeseg.imaging.tiler import sample_window
from edgeseg.model_file.metadata import Metadata
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from edgeseg.sampling import StreamSubsampler, sample_evenly

MIN_FRAMES = 6
CALIBRATION_FRAMES = 32
HELD_OUT_FRAMES = 100
CHECK_FRAMES = 4
POOL = 128  # frames in memory to choose from; a video's are thinned to stay under twice this
STRETCHES = 8
BLANK_DEVIATION = 2.0
SAME_WITHIN = 6  # levels, at every pixel of a thumbnail

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameSelection:
    calibration: list[Image]  # at the model's size
    held_out: Sequence[FileSample | UnlabeledFrame]

    def for_checks(self, metadata: Metadata) -> list[Image]:
        """A few held-out frames, at the model's size."""
        return [
            item.image
            if isinstance(item, UnlabeledFrame)
            else _as_seen(item.read_image(), metadata)
            for item in sample_evenly(self.held_out, CHECK_FRAMES)
        ]


def select_frames(path: PathLike, metadata: Metadata, progress: ProgressCallback) -> FrameSelection:
    """From a video, a folder of images or a data set, whose validation labels then judge."""
    path, dataset = Path(path), None
    if not path.is_dir():
        video = require_file(path, "video")  # Not a camera, which has no end.
        source = open_source(video, SourceOptions(input_range=metadata.input_range))
        pool = _gather(
            (UnlabeledFrame(f.name, f.image) for f in source),
            source.frame_count,
            metadata,
            progress,
        )
    elif dataset := _dataset_in(path):
        dataset = dataset.with_input_range(metadata.input_range)
        samples = dataset.splits.get("train") or next(iter(dataset.splits.values()))
        pool = _read([sample.image_path for sample in samples], metadata, progress)
    else:
        pool = _read(require_images(path), metadata, progress)
    distinct = _without_copies([frame for frame in pool if not _is_blank(frame.image)])
    if len(distinct) < MIN_FRAMES:
        blank = sum(_is_blank(frame.image) for frame in pool)
        raise EdgesegError(
            f"{path} gives too few frames to calibrate on: of {len(pool)} read, {blank} are blank "
            f"and {len(pool) - blank - len(distinct)} are identical to another, which leaves "
            f"{len(distinct)}. Give at least {MIN_FRAMES}, and better 100, from the robot's camera."
        )
    if dataset and _has_labels_for(metadata, dataset):
        chosen = [distinct[index] for index in _most_varied(distinct, CALIBRATION_FRAMES)]
        unseen = _unseen(
            sample_evenly(dataset.splits.get("val", []), HELD_OUT_FRAMES), chosen, metadata
        )
        if len(unseen) >= MIN_FRAMES // 2:
            return FrameSelection([frame.image for frame in chosen], unseen)
        log.warning("%s has too few validation images of its own, so no labels are used.", path)
    # Whole stretches are held out, since a frame's neighbour in a video is nearly its copy.
    stretches = np.array_split(np.arange(len(distinct)), min(STRETCHES, len(distinct)))
    own, others = ([distinct[i] for i in np.concatenate(stretches[first::2])] for first in (0, 1))
    calibration = [own[index].image_path for index in _most_varied(own, CALIBRATION_FRAMES)]
    return FrameSelection(calibration, sample_evenly(others, HELD_OUT_FRAMES))


def _dataset_in(folder: Path) -> Dataset | None:
    try:
        return open_dataset(folder)
    except UnknownDatasetFormatError:
        if any(entry.is_dir() for entry in folder.iterdir()) and not list_images(folder):
            raise
        return None


def _unseen(
    samples: list[FileSample], seen: list[UnlabeledFrame], metadata: Metadata
) -> list[FileSample]:
    known = [_thumbnail(frame.image) for frame in seen]
    looks = (_thumbnail(_as_seen(sample.read_image(), metadata)) for sample in samples)
    return [sample for sample, look in zip(samples, looks, strict=True) if _is_new(look, known)]


def select_training_frames(
    dataset: Dataset, metadata: Metadata, progress: ProgressCallback
) -> list[Image]:
    """For a training run, which makes do with whatever it has."""
    pool = _read([sample.image_path for sample in dataset.get_split("train")], metadata, progress)
    return [pool[index].image for index in _most_varied(pool, CALIBRATION_FRAMES)]


def _has_labels_for(metadata: Metadata, dataset: Dataset) -> bool:
    try:
        require_same_classes(metadata.classes, dataset)
    except EdgesegError:
        log.warning(
            "%s has other classes than the model, so its labels are not used.", dataset.root
        )
        return False
    return True


def _as_seen(image: Image, metadata: Metadata) -> Image:
    return sample_window(image, metadata.size, metadata.windows)


def _read(
    files: list[Path], metadata: Metadata, progress: ProgressCallback
) -> list[UnlabeledFrame]:
    files = sample_evenly(files, POOL)
    images = (UnlabeledFrame(file.name, read_image(file, metadata.input_range)) for file in files)
    return _gather(images, len(files), metadata, progress)


def _gather(
    frames: Iterable[UnlabeledFrame],
    total: int | None,
    metadata: Metadata,
    progress: ProgressCallback,
) -> list[UnlabeledFrame]:
    def shrink(frame: UnlabeledFrame) -> UnlabeledFrame:
        return UnlabeledFrame(frame.name, _as_seen(frame.image, metadata))

    pool = StreamSubsampler[UnlabeledFrame](POOL)
    for index, frame in enumerate(frames):
        progress("Reading calibration frames", index + 1, total)
        pool.add_item(partial(shrink, frame))
    return pool.items


def _is_blank(image: Image) -> bool:
    return image[::4, ::4].std((0, 1)).max() < BLANK_DEVIATION


def _thumbnail(image: Image, side: int = 16) -> NDArray[np.int16]:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA).astype(np.int16)


def _is_new(thumbnail: NDArray[np.int16], known: Iterable[NDArray[np.int16]]) -> bool:
    """A still scene in a video differs from frame to frame only by its compression."""
    return all(np.abs(thumbnail - other).max() > SAME_WITHIN for other in known)


def _without_copies(frames: list[UnlabeledFrame]) -> list[UnlabeledFrame]:
    kept: dict[int, NDArray[np.int16]] = {}
    for index, frame in enumerate(frames):
        if _is_new(thumbnail := _thumbnail(frame.image), kept.values()):
            kept[index] = thumbnail
    return [frames[index] for index in kept]


def _most_varied(frames: Sequence[UnlabeledFrame], count: int) -> list[int]:
    """Each next frame is the one least like those chosen so far."""
    looks = np.stack([_thumbnail(frame.image, 8).ravel() for frame in frames]).astype(float)
    distances = np.square(looks - looks.mean(0)).sum(1)
    chosen: list[int] = []
    for _ in range(min(count, len(frames))):
        chosen.append(int(distances.argmax()))
        nearest = np.square(looks - looks[chosen[-1]]).sum(1)
        distances = np.minimum(distances, nearest) if chosen[1:] else nearest
        distances[chosen] = -1
    return sorted(chosen)
