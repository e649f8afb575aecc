"""GStreamer pipelines.

They run in `gst-launch-1.0`, because pip's OpenCV has no GStreamer, and because a camera driver
that hangs can then be killed. The raw frames are muxed into Matroska to keep their timestamps.
A pipeline that may hold a password runs in `gstreamer_launcher` instead.
"""

import glob
import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import av

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.video import Container, open_container
from edgeseg.runtime.streaming.sources import gstreamer_launcher, live
from edgeseg.runtime.streaming.sources.base import Source
from edgeseg.runtime.streaming.sources.live import Connection, LiveSource
from edgeseg.runtime.streaming.sources.live_video import FAST_PROBE_OPTIONS, create_connection
from edgeseg.runtime.streaming.sources.recording import Recording
from edgeseg.runtime.streaming.sources.redaction import SECRET_VALUE_PATTERN, redact_secrets

LAUNCHER = "gst-launch-1.0"
FILE_SOURCE_PATTERN = r"\s*(multi|split)?filesrc\b|.*\buri=['\"]?file:"
FINITE_SOURCE_PATTERN = r"(num-buffers|eos-after)=\d|(file|fd|datauri)src\b|file://"
BGR_ELEMENTS = "! videoconvert ! video/x-raw,format=BGR ! deinterlace fields=top"
# matroskamux has no 16-bit format. YUY2 has the same layout, and the decoder's tag is corrected.
GRAY16_ELEMENTS = (
    "! videoconvert ! video/x-raw,format=GRAY16_LE ! capssetter caps=video/x-raw,format=YUY2"
)
GRAY16_CODEC_TAG = "Y1\x00\x10"
MUXER_ELEMENTS = "! matroskamux streamable=true timecodescale=1000 ! fdsink sync=false fd={}"
ARGUS_ERROR_PREFIX = "Error generated."  # nvarguscamerasrc prints this, and then ends with status 0
BUFFER_BYTES = 1 << 20
EXIT_TIMEOUT_SECONDS = 2.0


def open_pipeline(pipeline: str, input_range: InputRange | None) -> Source:
    """Open a pipeline as a recording if it reads a file, and otherwise as a live source.

    Args:
        pipeline: a `gst-launch-1.0` description that ends in raw video or in an appsink.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """
    if not shutil.which(LAUNCHER):
        raise EdgesegError(
            f"A GStreamer pipeline needs {LAUNCHER}.",
            "Install gstreamer1.0-tools and gstreamer1.0-plugins-good.",
        )
    element_name = re.split(r"\W", pipeline.strip())[0]
    name = f"the {element_name} pipeline"
    # A pipeline written for OpenCV ends in an appsink.
    pipeline = re.sub(r"!\s*appsink\b[^!]*$", "", pipeline)
    try:
        tokens = shlex.split(re.sub(r"\s*=\s*", "=", pipeline))
    except ValueError as error:
        raise EdgesegError(f"Cannot parse {name}: {str(error).lower()}.") from None
    source: Source
    if re.match(FILE_SOURCE_PATTERN, pipeline):
        source = Recording(partial(_open_recording, tokens, name), name, element_name, input_range)
    else:
        connect = partial(_connect_pipeline, tokens, name, input_range)
        source = LiveSource(connect, name, element_name)
    source.files = list(_find_input_files(tokens))
    return source


def _find_input_files(tokens: list[str]) -> Iterator[Path]:
    """Yield the existing files that `tokens` name, as paths, file URIs or patterns."""
    for token in tokens:
        if match := re.fullmatch(r"uri=file://(?:localhost)?(.+)", token):
            patterns = {glob.escape(unquote(match[1]))}
        elif match := re.fullmatch(r"location=(.+)", token):
            literal = glob.escape(match[1])
            # multifilesrc takes a printf format, and splitfilesrc takes wildcards.
            patterns = {literal, re.sub(r"%\d*[diu]", "[0-9]*", literal), match[1]}
        else:
            continue
        for pattern in patterns:
            yield from map(Path, glob.iglob(pattern))  # noqa: PTH207  # It may be absolute.


class _Launcher:
    """The child process and the socket that carries its frames, since cameras print to stdout."""

    def __init__(self, tokens: list[str], name: str, stack: ExitStack) -> None:
        self._tokens, self._name = tokens, name
        self.frame_socket, child_socket = socket.socketpair()
        with child_socket, ExitStack() as files:
            output_elements = (
                f"{GRAY16_ELEMENTS if _is_gray16(tokens) else BGR_ELEMENTS} {MUXER_ELEMENTS}"
            )
            arguments = [*tokens, *output_elements.format(child_socket.fileno()).split()]
            command, stdin = [LAUNCHER, "--quiet", "--no-fault", *arguments], subprocess.DEVNULL
            if any(re.search(SECRET_VALUE_PATTERN, token) for token in tokens):
                command = [sys.executable, "-I", "-S", gstreamer_launcher.__file__]
                file = files.enter_context(tempfile.TemporaryFile("w+"))
                json.dump(arguments, file)
                file.seek(0)
                stdin = file.fileno()
            self.process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops the child.
                errors="replace",
            )
        self._stderr_lines: deque[str] = deque(maxlen=50)
        self._stderr_thread = threading.Thread(
            target=self._stderr_lines.extend, args=[self.process.stderr], daemon=True
        )
        self._stderr_thread.start()
        stack.callback(self._stop_process)

    def raise_if_failed(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> None:
        """Wait up to `timeout` seconds for the process to exit, and raise the error it printed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
            self._stderr_thread.join(EXIT_TIMEOUT_SECONDS)
        exit_status = self.process.returncode
        prefixes = (
            (ARGUS_ERROR_PREFIX, "ERROR", "WARNING") if exit_status else (ARGUS_ERROR_PREFIX,)
        )
        error_lines = [line for line in self._stderr_lines.copy() if line.startswith(prefixes)]
        if error_lines or exit_status:
            cause = error_lines[0].strip().rstrip(".") if error_lines else f"status {exit_status}"
            cause = redact_secrets(cause, self._tokens)
            raise EdgesegError(f"GStreamer cannot run {self._name}: {cause}.")

    def _stop_process(self) -> None:
        self.frame_socket.close()
        self.process.send_signal(signal.SIGINT)  # SIGINT lets it release the camera.
        with self.process:
            try:
                self.process.wait(EXIT_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
            self._stderr_thread.join(EXIT_TIMEOUT_SECONDS)


def _is_gray16(tokens: list[str]) -> bool:
    """Whether the last format that the pipeline names is 16-bit grey, as a thermal camera's is."""
    formats = re.findall(r"format=(?:\(string\))?(\w+)", " ".join(tokens))
    return bool(formats) and formats[-1].startswith("GRAY16")


@contextmanager
def _run_pipeline(tokens: list[str], name: str) -> Iterator[tuple[_Launcher, Container]]:
    with ExitStack() as stack:
        launcher = _Launcher(tokens, name, stack)
        launcher.frame_socket.settimeout(live.OPEN_TIMEOUT_SECONDS)
        reader: Any = SimpleNamespace(read=launcher.frame_socket.recv)
        try:
            container = stack.enter_context(
                open_container(
                    reader, format="matroska", options=FAST_PROBE_OPTIONS, buffer_size=BUFFER_BYTES
                )
            )
            codec_context = container.streams.video[0].codec_context
        except (av.FFmpegError, OSError, IndexError) as error:
            launcher.raise_if_failed()
            raise EdgesegError(
                f"No frame came from {name}.", "End the pipeline with raw video."
            ) from error
        if _is_gray16(tokens):
            codec_context.codec_tag = GRAY16_CODEC_TAG
        launcher.frame_socket.settimeout(live.READ_TIMEOUT_SECONDS)
        try:
            yield launcher, container
        except EdgesegError:
            launcher.raise_if_failed(timeout=0)  # GStreamer's error is more specific.
            raise


@contextmanager
def _open_recording(tokens: list[str], name: str) -> Iterator[Container]:
    with _run_pipeline(tokens, name) as (launcher, container):
        yield container
        if not launcher.frame_socket.recv(1):
            launcher.raise_if_failed()


@contextmanager
def _connect_pipeline(
    tokens: list[str], name: str, input_range: InputRange | None
) -> Iterator[Connection]:
    with _run_pipeline(tokens, name) as (launcher, container):

        def is_complete() -> bool:
            launcher.raise_if_failed()
            # A camera that fails, or a server that disconnects, also sends the end of the stream.
            return any(re.search(FINITE_SOURCE_PATTERN, token) for token in tokens)

        yield create_connection(container, name, input_range, is_complete)
