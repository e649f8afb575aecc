"""Wrappers of stdout and stderr that escape control characters and tolerate a closed reader."""

import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# Control characters other than tab and newline, bidirectional overrides, and the surrogates that
# stand for the undecodable bytes of a file name.
UNPRINTABLE_PATTERN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
# huggingface_hub's download bars start a write with a carriage return, or write only "cursor up".
BAR_REDRAW_PATTERN = re.compile(r"\r|(\x1b\[A)+\Z")


def escape_text(text: str) -> str:
    r"""Replace each character that a terminal would act on with its Python escape, such as \x1b."""
    return UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


class TolerantStream:
    """Escapes characters that the encoding lacks, and discards all text once the reader closes.

    Args:
        stream: the stream to write to.
        hang_up_on_broken_pipe: whether a broken pipe also sends SIGHUP to this process.
    """

    def __init__(self, stream: TextIO, hang_up_on_broken_pipe: bool) -> None:
        self._stream, self._hang_up_on_broken_pipe = stream, hang_up_on_broken_pipe

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            # Redirect the descriptor, so that Python's final flush and native writes succeed too.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            if error.errno == errno.EPIPE and self._hang_up_on_broken_pipe:
                os.kill(os.getpid(), signal.SIGHUP)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class EscapingStream:
    """Applies `escape_text` to all that is written to `unescaped`."""

    def __init__(self, unescaped: TolerantStream) -> None:
        self.unescaped = unescaped

    def write(self, text: str) -> int:
        prefix = match[0] if (match := BAR_REDRAW_PATTERN.match(text)) else ""
        self.unescaped.write(prefix + escape_text(text.removeprefix(prefix)))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)


@contextmanager
def wrap_standard_streams() -> Iterator[None]:
    """Send all that Python prints inside the block through an EscapingStream."""
    with open(os.devnull, "w") as null_file:  # noqa: PTH123  # for a descriptor that was closed
        stdout = EscapingStream(TolerantStream(sys.stdout or null_file, False))
        # SSH without a terminal sends no SIGHUP. A broken stderr is the only sign that it dropped.
        stderr = EscapingStream(TolerantStream(sys.stderr or null_file, True))
        with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
            yield
