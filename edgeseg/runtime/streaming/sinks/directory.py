"""A sink that writes one image per frame, a mask or an overlay, to a directory."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from edgeseg.errors import EdgesegError
from edgeseg.files import sync_path
from edgeseg.imaging.image_files import is_image, write_image
from edgeseg.imaging.preprocess import Image, Mask
from edgeseg.output_file import OutputExistsError, copy_permissions
from edgeseg.output_lock import lock_directory
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.results import StreamResult
from edgeseg.runtime.streaming.sinks import Sink
from edgeseg.runtime.streaming.sinks.sync import BackgroundSync

FRAME_NAME_PATTERN = "[0-9]" * 8
# A live source skips the numbers of dropped frames. A name past a larger gap, such as the date
# 20240501, is not part of the sequence.
MAX_FRAME_NUMBER_GAP = 100_000


@contextmanager
def open_directory_sink(
    directory: Path,
    suffix: str,
    get_pixels: Callable[[StreamResult], Image | Mask],
    is_video: bool,
    overwrite: bool,
    inputs: Sequence[Path],
) -> Iterator[Sink]:
    """Open a sink that names each file after its result.

    Args:
        directory: the output directory, which is created and locked.
        suffix: the files' suffix, which selects the image format.
        get_pixels: returns a result's uint8 BGR image, or its mask.
        is_video: whether the frames are numbered. With `overwrite`, the first result then deletes
            an earlier run's sequence, whose later files would appear to belong to this run.
        overwrite: whether files with the results' names may be replaced.
        inputs: files that are never replaced.
    """
    deleted_files: dict[Path, os.stat_result] | None = None

    def write_result(result: StreamResult) -> None:
        nonlocal deleted_files
        if deleted_files is None:
            deleted_files = _delete_sequence(directory, suffix) if overwrite and is_video else {}
        path = directory / f"{result.name}{suffix}"
        original = path.stat() if path.exists() else deleted_files.pop(path, None)
        if original and not overwrite:  # Another program wrote it during this run.
            raise OutputExistsError(f"The output {path} already exists.", "Give another directory.")
        write_image(path, get_pixels(result))
        if original:
            copy_permissions(original, path)
        if sync.is_due():
            sync.start_task(partial(sync_path, directory))

    with lock_directory(directory), closing(BackgroundSync()) as sync:
        _require_replaceable(directory, suffix, overwrite, inputs)
        yield write_result
        sync_path(directory)


def _require_replaceable(
    directory: Path, suffix: str, overwrite: bool, inputs: Sequence[Path]
) -> None:
    images = [path for path in directory.iterdir() if is_image(path)]
    # `is_image` skips hidden files, but a hidden input gives an output with a hidden name.
    candidates = [*images, *directory.glob(f".*{suffix}")]
    if candidates and not _get_file_ids(candidates).isdisjoint(_get_file_ids(inputs)):
        raise EdgesegError(
            f"The output {directory} already holds images that are inputs.",
            "Inputs are never overwritten: give another directory.",
        )
    if images and not overwrite:
        raise OutputExistsError(
            f"The output {directory} already holds images.",
            f"Give another directory, or add {format_parameter('overwrite', True)}.",
        )


def _get_file_ids(paths: Sequence[Path]) -> set[tuple[int, int]]:
    statuses = (path.stat() for path in paths if path.exists())
    return {(status.st_dev, status.st_ino) for status in statuses}


def _delete_sequence(directory: Path, suffix: str) -> dict[Path, os.stat_result]:
    """Delete the numbered frames in `directory`, and return the status that each file had."""
    statuses, previous_number = {}, 0
    for path in sorted(filter(Path.is_file, directory.glob(FRAME_NAME_PATTERN + suffix))):
        if int(path.stem) - previous_number > MAX_FRAME_NUMBER_GAP:
            break
        statuses[path], previous_number = path.stat(), int(path.stem)
    for path in reversed(statuses):  # An interruption leaves a sequence that starts at 0.
        path.unlink()
    return statuses
