"""Validation, locking and atomic replacement of the output files that the user names."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import TypeVar

from edgeseg.digest import compute_digest
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, require_output_file, sync_path
from edgeseg.output_lock import OutputInUseError, lock_output
from edgeseg.parameters import format_parameter

ClaimResult = TypeVar("ClaimResult")


class OutputExistsError(EdgesegError):
    """An output would replace existing data, and `overwrite` is not set."""


class OutputFile:
    """A context manager that validates and locks `path`. Enter it before any long work.

    An existing file is unchanged until `write_bytes` or `publish` replaces it atomically.

    Args:
        path: the file to write. A symbolic link is followed, and parent directories are created.
        overwrite: whether an existing file may be replaced. It keeps its mode.
        inputs: files that are never replaced, under any name or link.
        is_replaceable: returns whether an existing file may be replaced even without `overwrite`.

    Raises:
        OutputExistsError: on entry, if the file exists and may not be replaced.
        OutputInUseError: on entry, if another run holds its lock.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
        is_replaceable: Callable[[Path], bool] | None = None,
    ) -> None:
        self.path = Path(path)
        self._overwrite, self._inputs = overwrite, tuple(inputs)
        self._is_replaceable = is_replaceable
        self._target = Path(os.path.realpath(path))
        # FAT and exFAT ignore case. The names are deterministic, so that the next run can delete
        # the files of a killed run.
        prefix = f".edgeseg-{compute_digest([self._target.name.casefold()])}"
        self._lock_path = self._target.parent / f"{prefix}.lock"
        self.staging_path = self._target.parent / f"{prefix}.partial{self.path.suffix}"
        self.is_published = False

    def __enter__(self) -> "OutputFile":
        self._require_replaceable()
        with ExitStack() as stack:
            stack.enter_context(lock_output(self._lock_path, self.path))
            self._require_replaceable()  # Another run may have finished since the first check.
            self.staging_path.unlink(missing_ok=True)
            stack.callback(self.staging_path.unlink, missing_ok=True)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def write_bytes(self, content: bytes | memoryview) -> None:
        """Write atomically: `path` has its old content or `content`, even after a power loss."""
        with self.stage() as staging_path:
            staging_path.write_bytes(content)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield a staging file with the suffix of `path`, and publish it if the block succeeds."""
        with attribute_errors_to(self.path):
            yield self.create_staging_file()
        self.publish()

    def create_staging_file(self) -> Path:
        """Create an empty hidden file beside `path`, no more readable than the file it replaces."""
        with attribute_errors_to(self.path):
            mode = self._target.stat().st_mode | stat.S_IWUSR if self._target.exists() else 0o666
            self.staging_path.unlink(missing_ok=True)
            self.staging_path.touch(stat.S_IMODE(mode), exist_ok=False)
        return self.staging_path

    def publish(self) -> None:
        """Sync the staging file and rename it to `path`. An open handle to it stays valid."""
        if not self.is_published:
            self._require_replaceable()  # Other programs do not take the lock.
        with attribute_errors_to(self.path):
            sync_path(self.staging_path)
            if self._target.exists():
                copy_permissions(self._target.stat(), self.staging_path)
            self.staging_path.replace(self._target)
            self.is_published = True
            sync_path(self._target.parent)

    def _require_replaceable(self) -> None:
        require_output_file(self.path, *self._inputs)
        if not os.path.lexists(self._target):
            return
        if not self._target.is_file():
            raise EdgesegError(
                f"The output {self.path} is not a regular file.", "Give another path."
            )
        if not (self._overwrite or (self._is_replaceable and self._is_replaceable(self.path))):
            raise OutputExistsError(
                f"The output {self.path} already exists.",
                f"Give another path, or add {format_parameter('overwrite', True)}.",
            )


def claim_unused_path(path: Path, claim_path: Callable[[Path], ClaimResult]) -> ClaimResult:
    """Return the result of `claim_path` for the first unused one of name.ext, name-2.ext, ...

    Args:
        path: the preferred path, name.ext.
        claim_path: locks a candidate. If it raises OutputExistsError or OutputInUseError, the next
            candidate is tried.
    """
    paths = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    while True:
        if not os.path.lexists(candidate := next(paths)):
            with suppress(OutputExistsError, OutputInUseError):
                return claim_path(candidate)


def copy_permissions(original: os.stat_result, path: Path) -> None:
    """Copy an owner and a mode, as far as the file system and the user's privileges allow.

    Args:
        original: the status of the file to copy them from.
        path: the file or directory to change.
    """
    with suppress(OSError):
        os.chown(path, original.st_uid if os.geteuid() == 0 else -1, original.st_gid)
    with suppress(OSError):  # FAT and exFAT store no mode.
        path.chmod(stat.S_IMODE(original.st_mode))


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Set the file name of an OSError in the block to `path`, so that it names no staging file."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
