"""Opening a URL as a source: RTSP here, and HTTP through `http_video`."""

import errno
from functools import partial

import av

from edgeseg.errors import EdgesegError
from edgeseg.runtime.streaming.decoding.video import Container, open_container
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.base import Source, SourceOptions
from edgeseg.runtime.streaming.sources.live_video import open_stream
from edgeseg.runtime.streaming.sources.network.http_video import open_http
from edgeseg.runtime.streaming.sources.network.tls import TlsConfig
from edgeseg.runtime.streaming.sources.redaction import redact_url

SCHEMES = ("rtsp", "rtsps", "http", "https")


def open_url(url: str, options: SourceOptions) -> Source:
    """Open a network stream or recording.

    Args:
        url: a URL with one of `SCHEMES`. It may hold a user name and a password.
        options: the input range and the TLS settings.
    """
    scheme, _, remainder = url.partition("://")
    if scheme.lower() not in SCHEMES:
        raise EdgesegError(
            f"The URL scheme {scheme}:// is not one of: {', '.join(SCHEMES)}.",
            "Use a GStreamer pipeline for it.",
        )
    url, tls = f"{scheme.lower()}://{remainder}", TlsConfig(options.ca_file, options.insecure)
    if url.startswith("http"):
        return open_http(url, tls, options.input_range)
    return open_stream(partial(_open_rtsp, url, tls), redact_url(url), options.input_range)


def _open_rtsp(url: str, tls: TlsConfig, **options: str) -> Container:
    options["rtsp_flags"] = "prefer_tcp"  # UDP loses packets while inference uses every core.
    options |= tls.get_ffmpeg_options()  # An rtsp:// server may redirect to rtsps://.
    try:
        timeout = live.OPEN_TIMEOUT_SECONDS, live.READ_TIMEOUT_SECONDS
        return open_container(url, container_options=options, timeout=timeout)
    except av.ExitError:
        cause, is_io_error = f"no response in {live.OPEN_TIMEOUT_SECONDS:g} s", False
    except av.FFmpegError as error:
        cause, is_io_error = str(error.strerror), error.errno == errno.EIO
    # Not chained to FFmpeg's error, which holds the full URL.
    if is_io_error:
        tls.raise_if_untrusted(url)
    raise EdgesegError(
        f"Cannot open {redact_url(url)}: {cause}.", "Check its address and password."
    )
