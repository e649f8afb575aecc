"""Image files as a source."""

import logging
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Literal

from edgeseg.errors import EdgesegError
from edgeseg.files import require_file
from edgeseg.imaging.image_files import count_pages, read_pages
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.frame import Frame, format_frame_name
from edgeseg.runtime.streaming.sources.base import DecodeErrors, Source

UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {
        *(".apng", ".exr", ".fits", ".gif", ".hdr", ".heic", ".heif", ".hif", ".j2k", ".jxl"),
        *(".pam", ".pcx", ".pfm", ".psd", ".qoi", ".tga"),
        *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    }
)

log = logging.getLogger(__name__)


class ImageReader(Source):
    """Yields a frame for each image file, and for each later page of a TIFF.

    Args:
        files: the images, in order.
        stem: the base of the default output name.
        input_range: the values of 16-bit and float frames that become 0 and 255.
        kind: "image" if the user named one file, which must then exist.
    """

    def __init__(
        self,
        files: Sequence[Path],
        stem: str,
        input_range: InputRange | None,
        kind: Literal["image", "images"] = "images",
    ) -> None:
        if kind == "image":
            require_file(files[0], "image")
        self._page_counts, self._input_range = list(map(_count_pages, files)), input_range
        self.files, self.stem, self.frame_count = files, stem, sum(self._page_counts)
        self.kind = kind if self.frame_count == 1 else "images"

    def __iter__(self) -> Generator[Frame, None, None]:
        self._errors, frame_count, index = DecodeErrors(), 0, 0
        names = _choose_frame_names(self.files, self._page_counts)
        for file, name in zip(self.files, names, strict=True):
            try:
                for page_index, image in enumerate(read_pages(file, self._input_range)):
                    yield Frame(image, _get_page_name(name, page_index), index / self.frame_rate)
                    frame_count, index = frame_count + 1, index + 1
            except (EdgesegError, OSError) as error:
                self._errors.add_error(frame_count, error)
                index += 1
        self.raise_errors()


def warn_about_unsupported_images(paths: Iterable[Path]) -> None:
    """Log one warning for the `paths` that are images in a format that is not read."""
    skipped_paths = [
        path
        for path in paths
        if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES and not path.name.startswith(".")
    ]
    if skipped_paths:
        log.warning(
            "Skipping %d image(s) in an unsupported format, such as %s. Convert them to PNG.",
            len(skipped_paths),
            min(skipped_paths),
        )


def _count_pages(path: Path) -> int:
    try:
        return count_pages(path)
    except OSError:
        return 1  # The iteration reports the error when it reaches this file.


def _get_page_name(name: str, page_index: int) -> str:
    return f"{name}_page{page_index + 1:04}" if page_index else name


def _choose_frame_names(files: Sequence[Path], page_counts: Sequence[int]) -> list[str]:
    """Return the shortest names that are unique for all pages, ignoring case."""
    for names in ([file.stem for file in files], [file.name for file in files]):
        page_names = {
            _get_page_name(name, page_index).casefold()
            for name, page_count in zip(names, page_counts, strict=True)
            for page_index in range(page_count)
        }
        if len(page_names) == sum(page_counts):
            return names
    return [f"{format_frame_name(index)}-{file.stem}" for index, file in enumerate(files)]
