"""Advisory locks that give one run exclusive use of an output, across processes and threads."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from edgeseg.errors import EdgesegError

RETRY_COUNT = 20


class OutputInUseError(EdgesegError):
    """Another run holds the lock of an output."""


@contextmanager
def lock_output(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold an exclusive lock inside the block, or raise OutputInUseError without waiting.

    The kernel releases the lock of a killed process. On exit the lock file is deleted, and so are
    the created directories that are still empty.

    Args:
        lock_path: the lock file. Parent directories are created.
        output_path: the output that it protects, which error messages name.
    """
    with ExitStack() as stack:
        for directory in reversed(lock_path.parents):
            if not os.path.lexists(directory):
                stack.callback(_remove_if_empty, directory)
        try:
            descriptor = _acquire_lock(lock_path)
        except BlockingIOError:
            raise OutputInUseError(
                f"Another run is writing the output {output_path}.", "Give another path."
            ) from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(output_path)) from error
        stack.callback(os.close, descriptor)
        stack.callback(lock_path.unlink, missing_ok=True)
        yield


def lock_directory(path: Path) -> AbstractContextManager[None]:
    """Lock an output directory. The lock file is inside it, as its parent may be read-only."""
    return lock_output(Path(os.path.realpath(path), ".edgeseg.lock"), path)


def _acquire_lock(path: Path) -> int:
    """Retry if the previous holder deletes `path` or its directory at the same moment."""
    for _ in range(RETRY_COUNT):
        with suppress(FileNotFoundError):
            return _open_locked(path)
    return _open_locked(path)


def _open_locked(path: Path) -> int:
    with suppress(FileExistsError):  # Opening `path` gives the better error: "Not a directory".
        path.parent.mkdir(parents=True, exist_ok=True)
    # NFS locks need write access, which a lock file left by another user does not give.
    access = os.O_RDONLY if path.exists() and not os.access(path, os.W_OK) else os.O_RDWR
    descriptor = os.open(path, access | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        # Not filelock: some of its supported versions do not detect a deleted lock file.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
