"""Finding and reading unlabelled videos, ROS bags and image directories."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgeseg.arguments import require_nonempty
from edgeseg.data.dataset import Dataset
from edgeseg.data.file_listing import list_files_recursively
from edgeseg.data.splits import infer_split_from_path
from edgeseg.errors import EdgesegError, InputRangeError
from edgeseg.files import PathLike, require_file
from edgeseg.imaging.image_files import is_image
from edgeseg.imaging.input_range import InputRange
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.frame import Frame
from edgeseg.runtime.streaming.sources import is_bag, open_source
from edgeseg.runtime.streaming.sources.base import Source, SourceOptions

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".ts", ".webm")

log = logging.getLogger(__name__)


class Recording(NamedTuple):
    """One sequence of unlabelled frames.

    Args:
        paths: One video or bag, or the images of one directory.
        is_explicit: Whether the user gave this path itself, and not a directory that holds it.
        input_range: The values of a 16-bit or float frame that become 0 and 255.
    """

    paths: list[Path]
    is_explicit: bool
    input_range: InputRange | None = None

    def read_frames(self, topic: str | None) -> Iterator[tuple[Source, Frame]]:
        """Yield each readable frame with its source.

        A power cut often truncates a robot's recording, so an error is only logged. It is raised
        if no frame was read, and the recording is explicit or needs an input range.

        Args:
            topic: The image topic to read from a bag. Other recordings ignore it.
        """
        frame_count = 0
        try:
            options = SourceOptions(topic if is_bag(self.paths[0]) else None, self.input_range)
            source = open_source(self.paths, options)
            for frame in source:
                frame_count += 1
                yield source, frame
        except EdgesegError as error:
            if (self.is_explicit or isinstance(error, InputRangeError)) and not frame_count:
                raise
            log.warning("%s Continuing with the %d frames that were read.", error, frame_count)


def find_recordings(unlabelled: PathLike, dataset: Dataset) -> list[Recording]:
    """Return the recordings at a path.

    Args:
        unlabelled: A video, a bag, an image, or a directory with any of those at any depth.
        dataset: The labelled dataset. Its own files are skipped, and its input range applies.
    """
    require_nonempty(unlabelled=unlabelled)
    path, input_range = Path(unlabelled), dataset.input_range
    if not path.is_dir():
        require_file(path, "unlabelled video")  # This rejects cameras, whose streams never end.
        return [Recording([path], True, input_range)]
    if is_bag(path):
        return [Recording([path], True, input_range)]
    files = _exclude_dataset_files(list_files_recursively(path), dataset)
    bags = [file.parent for file in files if file.name == "metadata.yaml" and is_bag(file.parent)]
    bag_directories = set(bags)
    files = [
        file
        for file in files
        if bag_directories.isdisjoint(file.parents) and not _is_run_preview(file)
    ]
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES or is_bag(file)]
    images_by_directory = defaultdict(list)
    for file in filter(is_image, files):
        images_by_directory[file.parent].append(file)
    path_groups = [*([recording] for recording in videos + bags), *images_by_directory.values()]
    if not path_groups:
        raise EdgesegError(
            f"{format_parameter('unlabelled', str(path))} holds no videos, and no images that "
            "are not labelled or held out.",
            "Give a video, a bag or a directory of other images.",
        )
    return [Recording(paths, False, input_range) for paths in path_groups]


def _is_run_preview(file: Path) -> bool:
    """Return whether `file` is a training run's preview, which shows validation images."""
    return file.name == "predictions.png" and file.with_name("run.json").exists()


def _exclude_dataset_files(files: list[Path], dataset: Dataset) -> list[Path]:
    samples = dataset.list_samples()
    image_paths = {sample.image_path.resolve() for sample in samples}
    label_sources = (sample.label_source for sample in samples)
    mask_paths = {source.resolve() for source in label_sources if isinstance(source, Path)}
    # A dataset may keep instance masks or colour masks beside the masks that are used.
    mask_directories = {path.parent for path in mask_paths} - {path.parent for path in image_paths}
    mask_directories.add((dataset.root / "SegmentationObject").resolve())
    dataset_paths, root = image_paths | mask_paths, dataset.root.resolve()
    return [
        file
        for file, resolved_path in zip(files, map(Path.resolve, files), strict=True)
        if resolved_path not in dataset_paths
        and resolved_path.parent not in mask_directories
        # Test images often have no labels, and are then not among the samples.
        and infer_split_from_path(root, resolved_path) not in ("val", "test")
    ]
