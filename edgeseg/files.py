"""Path validation, natural sorting and atomic writes."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from edgeseg.errors import EdgesegError

PathLike = str | os.PathLike[str]


def require_file(path: PathLike, description: str) -> Path:
    """Return `path` as a Path, or raise EdgesegError if it is missing, empty or a directory.

    Args:
        path: the input file.
        description: the kind of file, for the error message, such as "checkpoint".
    """
    path = Path(path)
    if not path.exists():
        raise EdgesegError(f"The {description} {path} does not exist.", "Check the path.")
    if path.is_dir():
        raise EdgesegError(f"The {description} {path} is a directory.", "Give the path of a file.")
    if path.stat().st_size == 0:
        raise EdgesegError(
            f"The {description} {path} is empty (0 bytes).", "Copy or create it again."
        )
    return path


def require_output_file(output: Path, *inputs: Path) -> None:
    """Raise EdgesegError if `output` is a directory or would overwrite an input.

    Args:
        output: the file to be written.
        *inputs: the files that are read. Hard and symbolic links to them are detected.
    """
    if output.is_dir():
        raise EdgesegError(f"The output {output} is a directory.", "Give a file name.")
    if output.exists() and any(source.exists() and output.samefile(source) for source in inputs):
        raise EdgesegError(
            f"The output {output} would overwrite the input.",
            "Inputs are never overwritten: give another path.",
        )


def get_natural_sort_key(path: Path) -> list[Decimal | str]:
    """Return a sort key that puts frame2 before frame10, and 1700000000.15 before 1700000000.2.

    Digits after a point are a counter, not a fraction, in clip1.10 and in 2024.5.10.
    """
    decimal = r"(?<![\d.])(?:(?<![a-zA-Z])\d+|\d{9,})\.\d+(?!\.?\d)"
    parts = re.split(rf"({decimal}|\d+)", str(path))
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]


def _make_partial_path(path: Path) -> Path:
    """Return a random hidden path in the directory of `path`."""
    return path.with_name(f".{secrets.token_hex(6)}.partial")


@contextmanager
def _stage_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_partial_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write a file so that it has either its old content or `content`, even after a power loss.

    This is for files that edgeseg names. `OutputFile` writes a path that the user named.

    Args:
        path: the file. Parent directories are created.
        content: the new content.
    """
    with _stage_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_at(descriptor: int, content: bytes, position: int) -> None:
    """Write all of `content` without changing the file offset.

    Args:
        descriptor: a file descriptor that is open for writing.
        content: the bytes to write.
        position: the offset from the start of the file, in bytes.
    """
    remaining = memoryview(content)
    while remaining:
        written_size = os.pwrite(descriptor, remaining, position)
        remaining, position = remaining[written_size:], position + written_size


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
