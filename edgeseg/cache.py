"""The on-disk cache of compiled models and kernels. Any entry may be deleted at any time."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import platformdirs

from edgeseg.digest import compute_digest
from edgeseg.files import write_atomically

CHECKSUM_BYTES = 32  # SHA-256


def get_cache_directory(*keys: object) -> Path:
    """Return the cache directory for `keys`, without creating it.

    Args:
        *keys: everything that the entries depend on, such as library versions and the hardware.
    """
    return platformdirs.user_cache_path("edgeseg") / compute_digest(keys)


def read_entry(path: Path) -> bytes:
    """Return the content of the entry at `path`, or b"" if it is missing or corrupt."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return b""
    return content if hashlib.sha256(content).digest() == checksum else b""


def write_entry(path: Path, content: bytes) -> None:
    """Write an entry atomically, with a checksum, since the libraries that load it verify none.

    Args:
        path: the entry's file. Parent directories are created.
        content: the bytes that `read_entry` will return.
    """
    write_atomically(path, hashlib.sha256(content).digest() + content)


def try_write_entry(path: Path, content: bytes) -> None:
    """Call `write_entry` with the same arguments, and ignore OSError: the disk may be read-only."""
    with suppress(OSError):
        write_entry(path, content)


def evict_lru_entries(used_path: Path, max_count: int) -> None:
    """Mark an entry as used, and delete the least recently used ones in its directory.

    Args:
        used_path: the file or directory that was just used.
        max_count: the number of entries to keep.
    """
    with suppress(OSError):
        os.utime(used_path)
        newest_first = sorted(used_path.parent.iterdir(), key=lambda path: -path.stat().st_mtime)
        for path in newest_first[max_count:]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
