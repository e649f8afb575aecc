"""Recorded video as a source. No frame is dropped."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av

from edgeseg.errors import EdgesegError
from edgeseg.files import require_file
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.deinterlacing import TimedFrame
from edgeseg.runtime.streaming.decoding.video import Container, VideoStreamDecoder, open_container
from edgeseg.runtime.streaming.frame import Frame, format_frame_name
from edgeseg.runtime.streaming.sources.base import DecodeErrors, Source

TS_PACKET_SIZES = (188, 192, 204)  # the MPEG-TS variants, in bytes

Opener = Callable[[], AbstractContextManager[Container]]


class Recording(Source):
    """A finite video in any container that FFmpeg reads.

    Args:
        opener: opens the container at its start. It is called once to probe it, and once for each
            iteration.
        name: identifies the source in messages. It holds no password.
        stem: the base of the default output name.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(
        self, opener: Opener, name: object, stem: str, input_range: InputRange | None
    ) -> None:
        self._open_container, self._name, self.stem, self._input_range = (
            opener,
            name,
            stem,
            input_range,
        )
        with opener() as container:
            decoder = VideoStreamDecoder(container, name, input_range)
            self.frame_rate, self.frame_count = decoder.frame_rate, decoder.stream.frames or None

    def __iter__(self) -> Generator[Frame, None, None]:
        self._errors, frame_count, skipped_count, cause = DecodeErrors(), 0, 0, None
        with self._open_container() as container:
            decoder = VideoStreamDecoder(container, self._name, self._input_range)
            try:
                for timed_frame in _decode_packets(container, decoder):
                    index = frame_count + skipped_count
                    if timed_frame:
                        yield decoder.convert_frame(*timed_frame, format_frame_name(index))
                        frame_count += 1
                    else:
                        message = self._describe_damage(f"damaged packet near frame {index}")
                        self._errors.add_error(frame_count, message)
                        skipped_count += decoder.is_mjpeg  # Later frames keep their numbers.
            except (av.FFmpegError, OSError, EOFError) as error:
                cause = getattr(error, "strerror", None) or str(error)
        if cause:  # Not chained to FFmpeg's error, which holds the full URL.
            raise EdgesegError(self._describe_damage(cause))
        self.raise_errors()
        if not frame_count:
            raise EdgesegError(f"{self._name} holds no frame that can be decoded.")

    def _describe_damage(self, cause: str) -> str:
        return f"{self._name} is corrupt or cut short ({cause})."


class VideoFile(Recording):
    """A video in a local file.

    Args:
        path: the file, which must exist.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(self, path: Path, input_range: InputRange | None) -> None:
        self.files = [require_file(path, "video")]
        # FFmpeg would parse a relative path with a colon as a protocol name.
        super().__init__(
            partial(open_video, str(path.absolute()), path), path, path.stem, input_range
        )


def open_video(file: Any, name: object, **arguments: Any) -> Container:
    """Call `open_container`, and convert FFmpeg's errors to EdgesegError.

    Args:
        file: a path, a URL or a file-like object.
        name: identifies the source in messages. It holds no password.
        **arguments: passed to `av.open`.
    """
    try:
        return open_container(file, **arguments)
    except av.FFmpegError as error:
        cause = error.strerror
    # Not chained to FFmpeg's error, which holds the full URL.
    raise EdgesegError(
        f"{name} cannot be opened: it is corrupt, cut short or not a video ({cause})."
    )


def _decode_packets(
    container: Container, decoder: VideoStreamDecoder
) -> Iterator[TimedFrame | None]:
    """Yield the decoded frames, and None for each damaged packet."""
    stream, end_time = decoder.stream, Fraction(0)
    try:
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end_time = max(end_time, (packet.pts + (packet.duration or 0)) * packet.time_base)
            if packet.stream is stream:
                yield from decoder.decode_packet(packet)
    except (av.FFmpegError, OSError):
        yield from decoder.decode_packet(None)  # Flush the frames that the decoder holds.
        raise
    # Truncation between two packets raises no error, so compare with the header's duration.
    declared_duration = (
        (container.duration or 0) + min(0, container.start_time or 0)
    ) / av.time_base
    if decoder.is_avi:  # FFmpeg shortens an AVI's duration to fit the file.
        declared_duration = float(stream.frames * (stream.time_base or 0))
    file_size = max(0, container.size or 0)  # It is negative if the input cannot seek.
    if container.format.name == "mpegts" and all(
        file_size % packet_size for packet_size in TS_PACKET_SIZES
    ):
        raise EOFError("it ends inside a packet")
    # Matroska's duration is accurate to a frame. In other formats, an edit list can extend it.
    tolerance = max(
        0.2 if "matroska" in container.format.name else 0.5, 2 / float(decoder.frame_rate)
    )
    if 0 < end_time < declared_duration - tolerance:
        raise EOFError(f"it ends at {float(end_time):.1f} s of {declared_duration:.1f}")
