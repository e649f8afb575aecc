"""Reading an FFmpeg container as a live source."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import av

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.video import Container, VideoStreamDecoder
from edgeseg.runtime.streaming.frame import NANOSECOND
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.base import Source
from edgeseg.runtime.streaming.sources.live import Capture, Connection, LiveSource
from edgeseg.runtime.streaming.sources.recording import Recording

# FFmpeg generates timestamps for these, from an assumed frame rate.
FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
# The frames that FFmpeg reads while it probes a stream are stale when the probe ends.
FAST_PROBE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0"}


class _NotLiveError(EdgesegError):
    """The stream has a duration, so it is a recording."""


def open_stream(
    opener: Callable[..., AbstractContextManager[Container]],
    name: str,
    input_range: InputRange | None,
) -> Source:
    """Open a stream as a recording if it has a duration, and otherwise as a live source.

    Args:
        opener: opens the container. It takes FFmpeg options as keyword arguments.
        name: identifies the source in messages. It holds no password.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    @contextmanager
    def connect() -> Iterator[Connection]:
        with opener(**FAST_PROBE_OPTIONS) as container:
            if container.duration:
                raise _NotLiveError(f"{name} now serves a recording.")
            yield create_connection(container, name, input_range)

    try:
        return LiveSource(connect, name, "stream")
    except _NotLiveError:
        return Recording(opener, name, "stream", input_range)


def create_connection(
    container: Container,
    name: str,
    input_range: InputRange | None,
    is_complete: Callable[[], bool] = lambda: False,
) -> Connection:
    """Return a connection that decodes the main video stream of `container`.

    Args:
        container: an open container. The caller closes it.
        name: identifies the source in messages. It holds no password.
        input_range: the values of 16-bit and float frames that become 0 and 255.
        is_complete: called at the end of the stream. False means that the connection was lost.
    """
    decoder = VideoStreamDecoder(container, name, input_range)

    def read_captures() -> Iterator[Capture | None]:
        yield from _demux_captures(container, decoder, name)
        if not is_complete():
            raise EdgesegError(f"Lost {name}: it closed the connection.")

    return Connection(decoder.frame_rate, read_captures())


def _demux_captures(
    container: Container, decoder: VideoStreamDecoder, name: str
) -> Iterator[Capture | None]:
    has_timestamps, last_frame_time = (
        container.format.name not in FORMATS_WITHOUT_TIMESTAMPS,
        time.monotonic(),
    )
    cause = "it sends no frame that can be decoded"
    try:
        for packet in container.demux():
            arrival_time, wall_clock_time = time.monotonic(), time.time_ns() * NANOSECOND
            if (
                arrival_time - last_frame_time
                > live.OPEN_TIMEOUT_SECONDS + live.READ_TIMEOUT_SECONDS
            ):
                break
            if packet.stream is not decoder.stream:
                continue
            timed_frames = decoder.decode_packet(packet)
            if None in timed_frames:
                yield None
                continue
            for video_frame, stream_time in filter(None, timed_frames):
                if video_frame.is_corrupt:  # The deinterlacer has delayed it.
                    continue
                timestamp = stream_time if has_timestamps else wall_clock_time
                yield Capture(arrival_time, partial(decoder.convert_frame, video_frame, timestamp))
                last_frame_time = arrival_time
        else:
            if time.monotonic() - last_frame_time < live.READ_TIMEOUT_SECONDS:
                return
            cause = "it stalled"  # Some demuxers report a timeout as the end of the stream.
    except (av.ExitError, TimeoutError):
        cause = "it stalled"
    except (av.FFmpegError, OSError) as error:
        cause = str(error.strerror)
    raise EdgesegError(f"Lost {name}: {cause}.")
