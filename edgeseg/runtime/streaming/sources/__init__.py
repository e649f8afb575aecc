"""Frame sources. Each type of source imports its libraries only when it is opened."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, get_natural_sort_key
from edgeseg.imaging.image_files import IMAGE_SUFFIXES, is_image, require_images
from edgeseg.imaging.input_range import InputRange
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.sources.base import Source, SourceOptions
from edgeseg.runtime.streaming.sources.image_files import ImageReader, warn_about_unsupported_images
from edgeseg.runtime.streaming.sources.redaction import SECRET_NAME_PATTERN

SourceName = PathLike | int | Sequence[PathLike]

BAG_SUFFIXES = (".bag", ".db3", ".mcap")


def open_source(source: SourceName, options: SourceOptions | None = None) -> Source:
    """Detect the type of `source`, and open it. The caller closes the result.

    Args:
        source: a file, a pipe, a directory, a glob pattern, a list of images, a camera, a URL or a
            GStreamer pipeline. "env:NAME" reads it from that environment variable, which `ps` does
            not show.
        options: the bag topic, the input range and the TLS settings.
    """
    options = options or SourceOptions()
    topic, input_range = options.topic, options.input_range
    if not isinstance(source, str | os.PathLike | int):
        if len(source) != 1:
            return ImageReader(_require_only_images(list(map(Path, source))), "images", input_range)
        source = source[0]
    text = str(source)
    variable = re.fullmatch(r"env:(\w+)", text)
    if variable and not (text := os.environ.get(variable[1], "")):
        raise EdgesegError(f"The environment variable {variable[1]} is empty or not set.")
    if not text:  # An unset shell variable, which Path would read as the current directory.
        raise EdgesegError(
            "The source is an empty string.", "Give a video, an image or a directory."
        )
    path = Path(text)
    # Path.exists raises for a pipeline that is longer than the limit for a file name.
    exists = os.path.exists(text) and not isinstance(source, int)  # noqa: PTH110
    if exists and is_bag(path):
        from edgeseg.runtime.streaming.sources.bag import BagReader

        return BagReader(path, topic, input_range)
    if topic is not None and exists:
        raise EdgesegError(
            f"{format_parameter('topic', topic)} is for ROS bags, and {path} is not one.",
            f"Omit {format_parameter('topic')}.",
        )
    if exists and not path.is_char_device():
        return _open_path(path, input_range)
    if exists or re.fullmatch(r"(\d+|/dev/[^?!]+)(\?.*=.*)?", text):
        from edgeseg.runtime.streaming.sources.camera import open_camera

        return open_camera(text, input_range)
    if re.match(r"[\w+]+://", text):
        from edgeseg.runtime.streaming.sources.network.url import open_url

        return open_url(text, options)
    if re.match(r"\s*\w+(\s.*)?!", text, re.DOTALL):
        from edgeseg.runtime.streaming.sources.gstreamer import open_pipeline

        return open_pipeline(text, input_range)
    # A mistyped URL or pipeline may hold a password, so this error does not quote it.
    if re.search(rf"://|:.*@|\?.*=|{SECRET_NAME_PATTERN}", text):
        raise EdgesegError(
            "The source is not a file.",
            "A stream starts with rtsp:// or http://, and a pipeline has a ! between its elements.",
        )
    if glob.has_magic(text):
        return ImageReader(_glob_images(text), "images", input_range)
    return _open_path(path, input_range)


def is_bag(path: Path) -> bool:
    """Return whether `path` is a ROS 1 bag, a ROS 2 bag directory or one of its storage files."""
    if os.path.isfile(path / "metadata.yaml"):  # noqa: PTH113
        # Other recorders write a file of that name too. Storage may be compressed, as .db3.zstd.
        return any(set(file.suffixes) & set(BAG_SUFFIXES) for file in path.iterdir())
    return path.suffix.lower() in BAG_SUFFIXES


def _open_path(path: Path, input_range: InputRange | None) -> Source:
    if path.is_dir():
        warn_about_unsupported_images(path.iterdir())
        return ImageReader(require_images(path), path.resolve().stem, input_range)
    if path.is_fifo():
        from edgeseg.runtime.streaming.sources.byte_stream import PipeRecording

        return PipeRecording(path, input_range)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return ImageReader([path], path.stem, input_range, "image")
    from edgeseg.runtime.streaming.sources.recording import VideoFile

    return VideoFile(path, input_range)


def _glob_images(pattern: str) -> list[Path]:
    # Not Path.glob, since the pattern may be absolute.
    paths = list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    warn_about_unsupported_images(paths)
    if images := sorted(filter(is_image, paths), key=get_natural_sort_key):
        return images
    raise EdgesegError(f"No file is named {pattern}, and no image matches it as a pattern.")


def _require_only_images(files: list[Path]) -> list[Path]:
    if not files or any(file.suffix.lower() not in IMAGE_SUFFIXES for file in files):
        raise EdgesegError(
            f"The source is a list of {len(files)} items, but not a list of image files.",
            "Give one source, or several images. Put a pipeline or a URL in quotes.",
        )
    return sorted(files, key=get_natural_sort_key)
