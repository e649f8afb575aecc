"""Opening FFmpeg containers, and decoding their video stream into upright BGR frames."""

import struct
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.deinterlacing import Deinterlacer, TimedFrame
from edgeseg.runtime.streaming.decoding.pixel_conversion import PixelConverter
from edgeseg.runtime.streaming.frame import DEFAULT_FRAME_RATE, Frame

Container = av.container.InputContainer


def open_container(file: Any, **arguments: Any) -> Container:
    """Call `av.open` for reading, and accept metadata that is not UTF-8.

    Args:
        file: a path, a URL or a file-like object.
        **arguments: passed to `av.open`.
    """
    if int(av.__version__.partition(".")[0]) < 19:  # PyAV 19 always does, and has no such option.
        arguments["metadata_errors"] = "ignore"
    return av.open(file, "r", **arguments)


class VideoStreamDecoder:
    """Decodes the main video stream of a container.

    Args:
        container: an open container. The caller demuxes and closes it.
        source_name: identifies the source in errors.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(
        self, container: Container, source_name: object, input_range: InputRange | None
    ) -> None:
        stream = container.streams.best("video")
        # FFmpeg's tty demuxer renders any text file as video.
        if not isinstance(stream, av.VideoStream) or container.format.name == "tty":
            raise EdgesegError(f"{source_name} holds no video.")
        if stream.codec_context is None:
            raise EdgesegError(f"FFmpeg has no decoder for {source_name}.", "Convert it to H.264.")
        self.stream, self.is_avi = stream, container.format.name == "avi"
        self.frame_rate = Fraction(stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
        self._converter = PixelConverter(input_range, f"A frame of {source_name}")
        self._deinterlacer, self._time = Deinterlacer(), -1 / self.frame_rate
        self.is_mjpeg = stream.codec_context.name == "mjpeg"

    def decode_packet(self, packet: Any) -> list[TimedFrame | None]:
        """Return the progressive frames that are ready, preceded by None if `packet` is damaged.

        A damaged Motion JPEG packet gives no frame. Other codecs conceal the damage, since later
        frames depend on this one.

        Args:
            packet: a packet of `stream`. An empty packet, or None, flushes the decoder.
        """
        is_last = packet is None or not packet.size
        is_damaged = not is_last and packet.is_corrupt
        if self.is_mjpeg and not is_last:
            from edgeseg.runtime.streaming.decoding.mjpeg import is_mjpeg_frame_damaged

            is_damaged = is_damaged or is_mjpeg_frame_damaged(bytes(packet))
        try:
            video_frames = [] if is_damaged and self.is_mjpeg else self.stream.decode(packet)
        except av.FFmpegError:
            video_frames, is_damaged = [], True
        ready_frames: list[TimedFrame | None] = []
        if self.is_mjpeg and is_damaged:  # The gap follows any frame that the filter holds.
            ready_frames += self._deinterlacer.flush_frames()
        if is_damaged or any(video_frame.is_corrupt for video_frame in video_frames):
            ready_frames.append(None)
        for video_frame in video_frames:
            ready_frames += self._deinterlacer.push_frame(
                video_frame, self._compute_time(video_frame)
            )
        if is_last:
            ready_frames += self._deinterlacer.flush_frames()
        return ready_frames

    def _compute_time(self, video_frame: av.VideoFrame) -> Fraction:
        """Call this once per frame, in order: a missing timestamp follows the previous one."""
        self._time += 1 / self.frame_rate
        # AVI has no presentation times, and those that FFmpeg generates are out of order.
        ticks = video_frame.dts if self.is_avi else video_frame.pts
        if ticks is not None and video_frame.time_base:
            self._time = ticks * video_frame.time_base
        return self._time

    def convert_frame(self, video_frame: av.VideoFrame, time: Fraction, name: str) -> Frame:
        """Return `video_frame` as an upright uint8 BGR `Frame`.

        Args:
            video_frame: a frame from `decode_packet`.
            time: its timestamp in seconds.
            name: the stem of its output files.
        """
        frame = Frame(self._converter.convert_to_bgr(video_frame), name, time, self._pixel_aspect)
        return _apply_display_matrix(frame, video_frame)


def _apply_display_matrix(frame: Frame, video_frame: av.VideoFrame) -> Frame:
    """Apply the display matrix, with which phones record a rotation or a mirror image."""
    try:
        # On PyAV 17, `video_frame.side_data` keeps the frame alive until garbage collection.
        matrix = SideDataContainer(video_frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV fails on unknown types of side data, such as EXIF.
        quarter_turns = round(video_frame.rotation / 90)
        pixel_aspect = 1 / frame.pixel_aspect if quarter_turns % 2 else frame.pixel_aspect
        return frame._replace(
            image=np.rot90(frame.image, quarter_turns).copy(), pixel_aspect=pixel_aspect
        )
    if matrix is None:
        return frame
    image, pixel_aspect = frame.image, frame.pixel_aspect
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
    if abs(x_to_y) > abs(x_to_x):
        image, pixel_aspect, x_to_x, y_to_y = image.swapaxes(0, 1), 1 / pixel_aspect, y_to_x, x_to_y
    image = image[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1]
    return frame._replace(image=np.ascontiguousarray(image), pixel_aspect=pixel_aspect)
