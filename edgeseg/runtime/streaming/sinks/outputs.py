"""The outputs of one run: validating their paths, and opening a sink for each."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from edgeseg.arguments import require_nonempty
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.image_files import IMAGE_SUFFIXES
from edgeseg.output_file import claim_unused_path
from edgeseg.runtime.streaming.sinks import Renderer, Sink
from edgeseg.runtime.streaming.sinks.directory import open_directory_sink
from edgeseg.runtime.streaming.sinks.files import (
    open_image_sink,
    open_jsonl_sink,
    open_video_sink,
)
from edgeseg.runtime.streaming.sinks.writer import SinkWriter
from edgeseg.runtime.streaming.sources.base import Source

DEFAULT_SUFFIXES = {"image": ".jpg", "video": ".mp4"}


@dataclass(frozen=True)
class OutputPaths:
    """The paths of one run's outputs. None means that the output is not written."""

    overlay: Path | None = None
    masks: Path | None = None
    jsonl: Path | None = None
    bag: Path | None = None
    has_trailing_slash: bool = False  # of the overlay's path; `Path` drops it

    @classmethod
    def parse_arguments(
        cls,
        output: PathLike | None,
        masks: PathLike | None,
        jsonl: PathLike | None,
        bag: PathLike | None,
    ) -> "OutputPaths":
        """Validate the arguments of `run` that have these names, and convert them to paths."""
        require_nonempty(output=output, masks=masks, jsonl=jsonl, bag=bag)
        paths = cls(
            _parse_path(output),
            _parse_path(masks),
            _parse_path(jsonl),
            _parse_path(bag),
            output is not None and os.fspath(output).endswith(os.sep),
        )
        paths._require_distinct()
        return paths

    def _require_distinct(self) -> None:
        overlay, masks, _, bag = resolved_paths = [
            Path(os.path.realpath(path)) if path else None
            for path in (self.overlay, self.masks, self.jsonl, self.bag)
        ]
        paths = [path for path in resolved_paths if path]
        if duplicates := [path for path in paths if paths.count(path) > 1]:
            raise EdgesegError(
                f"Two outputs have the same name, {duplicates[0]}.", "Give each a different path."
            )
        if any(bag in path.parents for path in paths):
            raise EdgesegError(
                f"The bag {self.bag} must be a directory of its own.",
                "Put other outputs beside it.",
            )
        if overlay and overlay.suffix == ".png" and overlay.parent == masks:
            raise EdgesegError(
                f"{self.overlay} could overwrite a mask.", f"Put it outside {self.masks}."
            )


@dataclass(frozen=True)
class OutputOptions:
    """The settings that all sinks of one run share."""

    source: Source
    frame_count: int | None  # None if it is unknown
    render: Renderer
    class_names: tuple[str, ...]
    overwrite: bool
    inputs: Sequence[Path]


def open_outputs(
    paths: OutputPaths, options: OutputOptions, writer: SinkWriter, use_default: bool
) -> OutputPaths:
    """Open a sink for each of `paths`, and return the paths that are in use.

    Args:
        paths: the requested outputs.
        options: the settings for the sinks.
        writer: receives the sinks, and closes them.
        use_default: whether to write an overlay under an unused name in the current directory if
            `paths` is empty.
    """
    if use_default and paths == OutputPaths():

        def open_default(path: Path) -> OutputPaths:
            return open_outputs(OutputPaths(path), replace(options, overwrite=False), writer, False)

        return claim_unused_path(_get_default_path(options.source), open_default)
    overwrite, inputs = options.overwrite, options.inputs
    if paths.overlay:
        writer.open_sink(_open_overlay_sink(paths.overlay, paths.has_trailing_slash, options))
    if paths.masks:
        is_video = options.source.kind == "video"
        writer.open_sink(
            open_directory_sink(
                paths.masks, ".png", lambda result: result.mask, is_video, overwrite, inputs
            )
        )
    if paths.jsonl:
        writer.open_sink(open_jsonl_sink(paths.jsonl, overwrite, inputs))
    if paths.bag:
        from edgeseg.runtime.streaming.sinks.bag import open_bag_sink

        writer.open_sink(open_bag_sink(paths.bag, options.class_names, overwrite, inputs))
    return paths


def _parse_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _get_default_path(source: Source) -> Path:
    if source.kind == "images":
        return Path(f"{source.stem.replace('.', '-')}-overlay")
    return Path(f"{source.stem}-overlay{DEFAULT_SUFFIXES[source.kind]}")


def _open_overlay_sink(
    path: Path, has_trailing_slash: bool, options: OutputOptions
) -> AbstractContextManager[Sink]:
    source, render, overwrite, inputs = (
        options.source,
        options.render,
        options.overwrite,
        options.inputs,
    )
    if has_trailing_slash or path.is_dir() or not path.suffix:
        return open_directory_sink(path, ".jpg", render, source.kind == "video", overwrite, inputs)
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return open_video_sink(path, render, source.frame_rate, overwrite, inputs)
    if options.frame_count != 1:
        raise EdgesegError(f"{path} can hold only one image.", "Give a .mp4 file or a directory.")
    return open_image_sink(path, render, overwrite, inputs)
