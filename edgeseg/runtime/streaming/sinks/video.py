"""Writing H.264 video that browsers can play."""

import os
import struct
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Image
from edgeseg.output_file import OutputFile
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.frame import SQUARE_PIXEL_ASPECT
from edgeseg.runtime.streaming.sinks.sync import BackgroundSync

CONTAINER_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
TIME_BASE = Fraction(1, 90_000)
MAX_GAP_SECONDS = 6 * 3600  # the longest frame duration that MP4 can store
BT709 = 1
MAX_SIDE = 16384
MATROSKA_OPTIONS = {"cluster_time_limit": "500"}
# MP4 and MOV are written in fragments, which are playable after a kill. Closing appends an index
# and makes the file unfragmented in place. FFmpeg rejects `faststart` with `hybrid_fragmented`.
MP4_OPTIONS = {
    "movflags": "+hybrid_fragmented+empty_moov+default_base_moof",
    "frag_duration": "500000",
}
MP4_BOX_HEADER = struct.Struct(">I4s")


class VideoWriter:
    """A context manager. `path` appears within seconds, and stays playable after any failure.

    Args:
        path: the video, whose suffix selects the container.
        frame_rate: the nominal rate. Each frame keeps its own timestamp.
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """

    def __init__(
        self,
        path: Path,
        frame_rate: Fraction,
        *,
        overwrite: bool = False,
        inputs: Sequence[Path] = (),
    ) -> None:
        if path.suffix.lower() not in CONTAINER_FORMATS:
            raise EdgesegError(
                f"Cannot write a video as {path}.",
                f"Use one of: {', '.join(CONTAINER_FORMATS)}. "
                "For a directory, end the path in a slash.",
            )
        self._path, self._frame_rate = path, frame_rate
        self._container_format = CONTAINER_FORMATS[path.suffix.lower()]
        self._output = OutputFile(path, overwrite=overwrite, inputs=inputs)
        self._write_error: OSError | None = None
        self._stream: av.VideoStream | None = None
        self._reformatter = VideoReformatter()
        self._last_pts = -1

    def write(
        self, image: Image, time: Fraction, pixel_aspect: Fraction = SQUARE_PIXEL_ASPECT
    ) -> None:
        """Encode one frame.

        Args:
            image: uint8 BGR, (height, width, 3). It is resized to the size of the first frame.
            time: the timestamp in seconds, from any origin.
            pixel_aspect: a pixel's width over its height. Only the first frame's is used.
        """
        if self._stream is None:
            self._start_time, self._size = time, (image.shape[1], image.shape[0])
            self._stream = self._open_stream(*self._size, pixel_aspect)
        width, height = self._size
        if image.shape[:2] != (height, width):
            image = np.asarray(cv2.resize(image, self._size), np.uint8)
        if width % 2 or height % 2:
            image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        video_frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "bgr24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        pts = round((time - self._start_time) / TIME_BASE)
        # If the source's clock stopped, restarted or jumped, advance by one frame.
        if not 0 < pts - self._last_pts < MAX_GAP_SECONDS / TIME_BASE:
            pts = self._last_pts + round(1 / self._frame_rate / TIME_BASE)
            self._start_time = time - pts * TIME_BASE
        video_frame.pts, video_frame.time_base, self._last_pts = pts, TIME_BASE, pts
        try:
            self._container.mux(self._stream.encode(video_frame))
            if self._sync.is_due():
                self._sync.start_task(self._sync_file)
        except (OSError, av.FFmpegError) as error:
            self._write_error = self._convert_error(error)
            raise self._write_error from error

    def _open_stream(self, width: int, height: int, pixel_aspect: Fraction) -> av.VideoStream:
        if max(width, height) > MAX_SIDE:
            raise EdgesegError(
                f"H.264 supports sides of up to {MAX_SIDE} pixels; got a {width}x{height} frame.",
                f"Use {format_parameter('masks')} instead.",
            )
        options = MATROSKA_OPTIONS if self._container_format == "matroska" else MP4_OPTIONS
        # FFmpeg would otherwise buffer 256 kB, which can be minutes of a still scene.
        options = options | {"flush_packets": "1"}
        self._container = av.open(
            str(self._output.staging_path), "w", self._container_format, options
        )
        stream = self._container.add_stream(
            "libx264", self._frame_rate, {"preset": "ultrafast", "crf": "23"}
        )
        codec = stream.codec_context
        # Browsers play only 4:2:0, which needs even sides.
        codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        codec.sample_aspect_ratio = pixel_aspect
        codec.time_base, codec.thread_count = TIME_BASE, 1
        return stream

    def __enter__(self) -> "VideoWriter":
        with ExitStack() as stack:
            stack.enter_context(self._output)
            # This handle follows the file when it is renamed.
            self._file = stack.enter_context(self._output.create_staging_file().open("r+b"))
            self._sync = stack.enter_context(closing(BackgroundSync()))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self._stream is not None:
                self._finalize_file(self._stream)

    def _sync_file(self) -> None:
        os.fsync(self._file.fileno())
        if not self._output.is_published and _has_frame(self._output.staging_path):
            self._output.publish()

    def _finalize_file(self, stream: av.VideoStream) -> None:
        write_error = self._write_error
        try:
            with self._container:
                self._sync.wait_for_task()
                self._container.mux(stream.encode())
        except (OSError, av.FFmpegError) as error:
            write_error = write_error or self._convert_error(error)
        if write_error and self._container_format != "matroska":
            _truncate_incomplete_fragment(self._file)
        self._sync_file()
        if write_error and not self._write_error:
            raise write_error

    def _convert_error(self, error: OSError | av.FFmpegError) -> OSError:
        return OSError(error.errno, error.strerror, str(self._path))


def _has_frame(path: Path) -> bool:
    with suppress(OSError, av.FFmpegError), av.open(str(path.absolute())) as container:
        return any(packet.size for packet in container.demux())
    return False


def _truncate_incomplete_fragment(file: BinaryIO) -> None:
    """Truncate an MP4 after its last complete fragment, which is a `moof` box and an `mdat` box.

    After a write error FFmpeg leaves part of a fragment, on which decoding fails (PyAV 17 to 19).
    """
    file_size, position = file.seek(0, os.SEEK_END), file.seek(0)
    fragment_end, previous_type = 0, b""
    while len(header := file.read(MP4_BOX_HEADER.size)) == MP4_BOX_HEADER.size:
        box_size, box_type = MP4_BOX_HEADER.unpack(header)
        if box_type == b"mdat" and previous_type != b"moof":
            return  # FFmpeg has finalized the file, and its index follows this box.
        position += box_size
        if box_size < MP4_BOX_HEADER.size or position > file_size:
            break
        if box_type == b"mdat":
            fragment_end = position
        previous_type = box_type
        file.seek(position)
    file.truncate(fragment_end)
