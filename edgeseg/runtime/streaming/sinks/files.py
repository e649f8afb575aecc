"""Sinks that write one file: an image, a video or JSON lines."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

from edgeseg.errors import EdgesegError
from edgeseg.files import write_at
from edgeseg.imaging.image_files import write_image
from edgeseg.output_file import OutputFile, attribute_errors_to
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.results import StreamResult
from edgeseg.runtime.streaming.sinks import Renderer, Sink
from edgeseg.runtime.streaming.sinks.sync import BackgroundSync


@contextmanager
def open_image_sink(
    path: Path, render: Renderer, overwrite: bool, inputs: Sequence[Path]
) -> Iterator[Sink]:
    """Open a sink for the overlay of a single frame.

    Args:
        path: the image, whose suffix selects the format.
        render: draws a result as uint8 BGR, (height, width, 3).
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """

    def write_result(result: StreamResult) -> None:
        with output.stage() as staging_path:
            try:
                write_image(staging_path, render(result))
            except EdgesegError as error:
                cause = error.cause.replace(str(staging_path), str(path))
                raise error.with_cause(cause) from error

    with OutputFile(path, overwrite=overwrite, inputs=inputs) as output:
        yield write_result


@contextmanager
def open_video_sink(
    path: Path, render: Renderer, frame_rate: Fraction, overwrite: bool, inputs: Sequence[Path]
) -> Iterator[Sink]:
    """Open a sink that encodes overlays as H.264.

    Args:
        path: the video, whose suffix selects the container.
        render: draws a result as uint8 BGR, (height, width, 3).
        frame_rate: the nominal rate. Each frame keeps its own timestamp.
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """
    from edgeseg.runtime.streaming.sinks.video import VideoWriter

    with VideoWriter(path, frame_rate, overwrite=overwrite, inputs=inputs) as video:
        yield lambda result: video.write(
            render(result), result.frame.time, result.frame.pixel_aspect
        )


@contextmanager
def open_jsonl_sink(path: Path, overwrite: bool, inputs: Sequence[Path]) -> Iterator[Sink]:
    """Open a sink that writes one JSON line per result.

    Lines are not buffered, so another program can follow the file. An incomplete line is removed.

    Args:
        path: the file, which must end in .jsonl.
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """
    if path.suffix.lower() != ".jsonl":
        raise EdgesegError(f"{format_parameter('jsonl')} must end in .jsonl; got {path}.")
    frame_indices, file_size = itertools.count(), 0

    def write_result(result: StreamResult) -> None:
        nonlocal file_size
        line = _serialize_result(next(frame_indices), result)
        with attribute_errors_to(path):
            try:
                write_at(file.fileno(), line, file_size)
            except OSError:
                file.truncate(file_size)
                raise
            file_size += len(line)
            if not output.is_published:
                output.publish()
            elif sync.is_due():
                sync.start_task(partial(os.fsync, file.fileno()))

    with (
        OutputFile(path, overwrite=overwrite, inputs=inputs) as output,
        output.create_staging_file().open("wb", buffering=0) as file,
        closing(BackgroundSync()) as sync,
    ):
        yield write_result
        with attribute_errors_to(path):
            os.fsync(file.fileno())


def _serialize_result(frame_index: int, result: StreamResult) -> bytes:
    shares = {
        name: float(f"{fraction:.5g}") for name, fraction in result.shares.items() if fraction
    }
    fields = {"frame": frame_index, "name": result.name, "time": result.time, "shares": shares}
    if result.age is not None:
        fields |= {"age_ms": round(1000 * result.age, 1), "dropped": result.dropped}
    return json.dumps(fields).encode() + b"\n"
