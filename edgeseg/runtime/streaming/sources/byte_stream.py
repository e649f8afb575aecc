"""Video from a pipe or an HTTP response, which FFmpeg reads through Python."""

import os
import select
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Protocol

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.decoding.video import Container
from edgeseg.runtime.streaming.sources.recording import Recording, open_video

READ_BYTES = 1 << 16
MAX_MEMORY_BYTES = 1 << 24  # a larger buffer moves to a temporary file
CANCEL_POLL_MILLISECONDS = 50
MP4_BOX_HEADER = struct.Struct(">I4s")
MP4_LEADING_BOXES = (b"ftyp", b"free", b"skip", b"uuid", b"wide")
# FFmpeg must not open files or URLs that the content names, except for SDP's two protocols.
NESTED_PROTOCOLS = {"protocol_whitelist": "rtp,udp"}


class RawFile(Protocol):
    """An unbuffered binary file that need not be seekable."""

    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class CallbackErrorHandler:
    """Stores the first exception in FFmpeg's callbacks, which PyAV would print or discard."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    @contextmanager
    def catch_error(self) -> Iterator[None]:
        """Suppress any exception in the block, and store it if it is the first."""
        try:
            yield
        except BaseException as error:  # This includes KeyboardInterrupt.
            self.error = self.error or error

    def call_read(self, read: Callable[[int], bytes], size: int) -> bytes:
        """Return `read(size)`, or b"" for the end of the file after any error."""
        with self.catch_error():
            if not self.error:
                return read(size)
        return b""

    def raise_if_interrupted(self) -> None:
        """Raise the stored exception if it is a KeyboardInterrupt or a SystemExit."""
        if self.error and not isinstance(self.error, Exception):
            raise self.error

    @contextmanager
    def open_container(
        self, file: Any, name: str, is_probe: bool = False, **arguments: Any
    ) -> Iterator[Container]:
        """Open a container. A stored exception is raised after the block, in place of any other.

        Args:
            file: a file-like object whose callbacks use this handler.
            name: identifies the source in messages. It holds no password.
            is_probe: whether to defer a read error to a later pass, which first yields the frames.
            **arguments: passed to `av.open`.
        """
        arguments["container_options"] = NESTED_PROTOCOLS | arguments.get("container_options", {})
        try:
            with open_video(file, name, **arguments) as container:
                self.raise_if_interrupted()
                yield container
        except Exception:
            if not self.error:
                raise
            is_probe = False
        self.raise_if_interrupted()
        if self.error and not is_probe:
            raise self.error


class ByteStream:
    """A sequential file, buffered so that it can be probed and then read from its start.

    Args:
        file: its `read` returns the bytes that are available, without waiting for more.
        name: a file name, from whose suffix FFmpeg takes a format hint.
    """

    def __init__(self, file: RawFile, name: str) -> None:
        self._file, self.name, self._error_handler = file, name, CallbackErrorHandler()
        self._buffer: IO[bytes] = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        self.is_buffering, self._can_rewind, self._is_downloaded = True, True, False

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, from the buffer and then from the file."""
        return self._buffer.read(size) or self._error_handler.call_read(self._read_file, size)

    def _read_file(self, size: int) -> bytes:
        content = self._file.read(size)
        if self.is_buffering:
            self._buffer.write(content)
        elif content:
            self._can_rewind = False
        return content

    def read_prefix(self, size: int) -> bytes:
        """Return the first `size` bytes, or all of a shorter stream."""
        self._buffer.seek(0)
        prefix = bytearray()
        while len(prefix) < size and (content := self.read(size - len(prefix))):
            prefix += content
        self._error_handler.raise_if_interrupted()
        return bytes(prefix)

    def get_buffered_size(self) -> int:
        """Return the number of bytes in the buffer."""
        return self._buffer.seek(0, os.SEEK_END)

    def download_if_index_is_last(self) -> bool:
        """Buffer all of an MP4 whose index follows its frames, and return whether it is one."""
        offset = 0
        while header := self.read_prefix(offset + MP4_BOX_HEADER.size)[offset:]:
            size, box_type = MP4_BOX_HEADER.unpack(header.ljust(MP4_BOX_HEADER.size))
            if box_type == b"mdat":
                while self.read(READ_BYTES):
                    pass
                self._is_downloaded = True
            if box_type not in MP4_LEADING_BOXES or not 0 < size < MAX_MEMORY_BYTES - offset:
                break
            offset += size
        return self._is_downloaded

    def open_container(
        self, description: str, **arguments: Any
    ) -> AbstractContextManager[Container]:
        """Open the video from its start.

        Args:
            description: identifies the source in errors.
            **arguments: passed to `av.open`.
        """
        if not self._can_rewind:
            raise EdgesegError(f"{description} has been read, and cannot be read again.")
        self._buffer.seek(0)
        file: Any = self
        if self._is_downloaded:
            file = SimpleNamespace(read=self.read, seek=self._buffer.seek, tell=self._buffer.tell)
        return self._error_handler.open_container(file, description, self.is_buffering, **arguments)

    def close(self) -> None:
        self._file.close()
        self._buffer.close()


class StreamRecording(Recording):
    """A recording that can be iterated only once.

    Args:
        stream: the content. The recording closes it.
        name: identifies the source in messages. It holds no password.
        stem: the base of the default output name.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(
        self, stream: ByteStream, name: str, stem: str, input_range: InputRange | None
    ) -> None:
        self._stream = stream
        try:
            stream.download_if_index_is_last()
            super().__init__(partial(stream.open_container, name), name, stem, input_range)
        except BaseException:
            stream.close()
            raise
        stream.is_buffering = False

    def close(self) -> None:
        self._stream.close()


class _CancellablePipe:
    """A FIFO whose reads wait for the writer without a timeout, until `cancel_event` is set."""

    def __init__(self, path: Path) -> None:
        self._file, self._poller = path.open("rb", buffering=0), select.poll()
        self._poller.register(self._file, select.POLLIN)
        self.cancel_event = threading.Event()

    def read(self, size: int) -> bytes:
        while not self.cancel_event.is_set():
            if self._poller.poll(CANCEL_POLL_MILLISECONDS):
                return self._file.read(size)
        return b""

    def close(self) -> None:
        self._file.close()


class PipeRecording(StreamRecording):
    """A recording from a FIFO.

    Args:
        path: the FIFO, such as /dev/stdin at the end of a shell pipeline.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(self, path: Path, input_range: InputRange | None) -> None:
        self._pipe, self.files = _CancellablePipe(path), [path]
        super().__init__(ByteStream(self._pipe, path.name), str(path), path.stem, input_range)

    def cancel_read(self) -> None:
        self._pipe.cancel_event.set()
