"""Video over HTTP: a recording, a camera or an HLS playlist."""

import io
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

import av

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.video import Container, VideoStreamDecoder, open_container
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.base import Source
from edgeseg.runtime.streaming.sources.byte_stream import (
    READ_BYTES,
    ByteStream,
    CallbackErrorHandler,
    StreamRecording,
)
from edgeseg.runtime.streaming.sources.live import Connection, LiveSource
from edgeseg.runtime.streaming.sources.live_video import (
    FAST_PROBE_OPTIONS,
    FORMATS_WITHOUT_TIMESTAMPS,
    create_connection,
    open_stream,
)
from edgeseg.runtime.streaming.sources.network.http_file import HttpFile
from edgeseg.runtime.streaming.sources.network.tls import TlsConfig
from edgeseg.runtime.streaming.sources.recording import Recording
from edgeseg.runtime.streaming.sources.redaction import redact_url

PLAYLIST_HEADER = b"#EXTM3U"
MULTIPART_HEADER_BYTES = 1024  # FFmpeg seeks back over these, so its first read must have them
RATE_WINDOW_SECONDS = 1.0
MAX_CAMERA_SPEED = 1.25  # seconds of video per second, with a margin for jitter
MAX_CAMERA_BACKLOG_SECONDS = 10.0  # a camera may first send everything since its last keyframe


def open_http(url: str, tls: TlsConfig, input_range: InputRange | None) -> Source:
    """Open a recording, a camera or a playlist. A plain stream needs only one request.

    Args:
        url: an http:// or https:// URL, which may hold a user name and a password.
        tls: applies to the URL, its redirects and its HLS segments.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """
    name, file = redact_url(url), HttpFile(url, tls)
    with ExitStack() as stack:
        stream = stack.enter_context(closing(ByteStream(file, _get_format_hint(file))))
        if stream.read_prefix(len(PLAYLIST_HEADER)) == PLAYLIST_HEADER:
            stack.close()
            return open_stream(partial(_open_playlist, url, tls), name, input_range)
        if file.supports_ranges:
            stack.close()
            return Recording(partial(_open_seekable, url, tls), name, "stream", input_range)
        source: Source
        if file.size is None and (_is_multipart(file) or _is_real_time_stream(stream, name)):
            source = LiveSource(
                _HttpCamera(url, tls, input_range, file, stream).connect, name, "stream"
            )
        else:
            source = StreamRecording(stream, name, "stream", input_range)
        stack.pop_all()
        return source


def _get_format_hint(file: HttpFile) -> str:
    """Return a file name with the URL's suffix, and none of its secrets."""
    return "stream" + PurePosixPath(file.final_url.partition("?")[0]).suffix


def _is_multipart(file: HttpFile) -> bool:
    return file.content_type.startswith("multipart/")


def _is_real_time_stream(stream: ByteStream, name: str) -> bool:
    """Return False for a recording, which ends or arrives faster than real time."""
    if stream.download_if_index_is_last():
        return False
    with (
        stream.open_container(name, options=FAST_PROBE_OPTIONS) as container,
        suppress(av.FFmpegError),
    ):
        video_stream = VideoStreamDecoder(container, name, None).stream
        if "mp4" in container.format.name and video_stream.frames > 1:
            return False  # Its header indexes every frame, which a camera's cannot.
        has_timestamps = container.format.name not in FORMATS_WITHOUT_TIMESTAMPS
        start_time = window_start = time.monotonic()
        video_seconds = window_video_seconds = 0.0
        previous_dts = None
        for packet in container.demux():
            if has_timestamps and packet.stream is video_stream and packet.dts is not None:
                ticks = 0 if previous_dts is None else packet.dts - previous_dts
                step_seconds = float(ticks * (packet.time_base or 0))
                video_seconds += min(
                    max(step_seconds, 0), RATE_WINDOW_SECONDS
                )  # Timestamps may jump.
                previous_dts = packet.dts
            now = time.monotonic()
            if video_seconds - (now - start_time) > MAX_CAMERA_BACKLOG_SECONDS or not packet.size:
                break
            if now - window_start >= RATE_WINDOW_SECONDS:
                if video_seconds - window_video_seconds < MAX_CAMERA_SPEED * (now - window_start):
                    return True
                window_start, window_video_seconds = now, video_seconds
    return False


class _HttpCamera:
    """Connects to a camera. The first connection reuses `file`, which `stream` has buffered."""

    def __init__(
        self,
        url: str,
        tls: TlsConfig,
        input_range: InputRange | None,
        file: HttpFile,
        stream: ByteStream,
    ) -> None:
        self._url, self._tls, self._input_range = url, tls, input_range
        self._format_name = "mpjpeg" if _is_multipart(file) else None
        self._first_stream: ByteStream | None = stream
        self._prefix = b"" if self._format_name else stream.read_prefix(stream.get_buffered_size())

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        name, stream, self._first_stream = redact_url(self._url), self._first_stream, None
        if stream is None:
            file = HttpFile(self._url, self._tls)
            stream = ByteStream(file, _get_format_hint(file))
        stream.read_prefix(MULTIPART_HEADER_BYTES)
        stream.is_buffering = False
        with (
            closing(stream),
            stream.open_container(
                name, format=self._format_name, options=FAST_PROBE_OPTIONS
            ) as container,
        ):
            yield create_connection(container, name, self._input_range, self._is_recording)

    def _is_recording(self) -> bool:
        """Whether a new request begins with the same bytes, as it does from a slow file server."""
        if not self._prefix:
            return False
        expected = io.BytesIO(self._prefix)
        with suppress(EdgesegError), closing(HttpFile(self._url, self._tls)) as file:
            while content := file.read(min(READ_BYTES, len(self._prefix) - expected.tell())):
                if content != expected.read(len(content)):
                    return False
                if expected.tell() == len(self._prefix):
                    return True
        return False


@contextmanager
def _open_seekable(url: str, tls: TlsConfig) -> Iterator[Container]:
    error_handler = CallbackErrorHandler()
    with closing(HttpFile(url, tls)) as file:
        adapter = SimpleNamespace(
            name=_get_format_hint(file),
            read=partial(error_handler.call_read, file.read),
            seek=file.seek,
            tell=partial(file.seek, 0, os.SEEK_CUR),
        )
        with error_handler.open_container(adapter, redact_url(url)) as container:
            yield container


@contextmanager
def _open_playlist(url: str, tls: TlsConfig, **options: str) -> Iterator[Container]:
    error_handler = CallbackErrorHandler()

    def open_segment(segment_url: str, _: int, segment_options: dict[str, str]) -> Any:
        with error_handler.catch_error():
            if not error_handler.error:
                file = _open_segment(segment_url, tls, segment_options)
                return SimpleNamespace(
                    read=partial(error_handler.call_read, file.read), close=file.close
                )
        return io.BytesIO()

    # FFmpeg can reuse only the connections of its own client.
    options |= {"http_persistent": "0", "http_multiple": "0"}
    with closing(HttpFile(url, tls)) as file:
        playlist = SimpleNamespace(
            name=file.final_url, read=partial(error_handler.call_read, file.read)
        )
        with error_handler.open_container(
            playlist,
            redact_url(url),
            format="hls",
            container_options=options,
            io_open=open_segment,
            timeout=(live.OPEN_TIMEOUT_SECONDS, live.READ_TIMEOUT_SECONDS),
        ) as container:
            yield container


def _open_segment(url: str, tls: TlsConfig, options: dict[str, str]) -> HttpFile | io.BytesIO:
    """`options` are those that FFmpeg's HLS demuxer would give to its own protocols."""
    if not url.startswith("crypto+http"):
        return HttpFile(url, tls, int(options.get("offset", 0)), int(options.get("end_offset", 0)))
    # Only FFmpeg can decrypt a segment. Its "data" demuxer returns the bytes as they are.
    options = {key: options[key] for key in ("key", "iv", "offset", "end_offset") if key in options}
    options |= tls.get_ffmpeg_options() if url.startswith("crypto+https") else {}
    with (
        suppress(av.FFmpegError),
        open_container(
            url, format="data", options=options, timeout=live.OPEN_TIMEOUT_SECONDS
        ) as segment,
    ):
        return io.BytesIO(b"".join(map(bytes, segment.demux())))
    url = url.removeprefix("crypto+")
    tls.raise_if_untrusted(url)
    raise EdgesegError(f"A segment at {redact_url(url)} cannot be read or decrypted.")
