"""A ROS 2 bag whose database and metadata.yaml can be read as of the last checkpoint.

SQLite's journals do not give that, since bag readers open the database read-only or immutable and
cannot replay one. So the pages of the last checkpoint are not changed on disk until the next.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import apsw
from rosbags import rosbag2
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Writer

from edgeseg.errors import EdgesegError
from edgeseg.files import write_at
from edgeseg.output_file import OutputFile
from edgeseg.output_lock import lock_directory
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.sinks.sync import SyncTask

BAG_VERSION: Final = 8  # ROS 2 reads it, in SQLite, from Humble on.
STORAGE_SUFFIXES = (".db3", ".mcap", ".zstd")
PAGE_SIZE = 32768  # Each page is one Python call, so it is larger than SQLite's default.


class Ros2BagFiles(NamedTuple):
    """The two locked files of a bag directory."""

    database: OutputFile
    metadata: OutputFile


@contextmanager
def claim_ros2_bag(path: Path, overwrite: bool, inputs: Sequence[Path]) -> Iterator[Ros2BagFiles]:
    """Lock a bag directory and its two files. No other file in it is ever changed.

    Args:
        path: the directory, which must be new, empty or a bag that edgeseg wrote.
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """
    if path.suffix in STORAGE_SUFFIXES:
        raise EdgesegError(
            f"A ROS 2 bag is a directory, but {path} has the suffix of a storage file.",
            f"Give {format_parameter('bag', str(path.with_suffix('')))}.",
        )
    database_path, metadata_path = path / f"{path.resolve().name}.db3", path / "metadata.yaml"
    with lock_directory(path):
        names = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")}
        storage_names = {name for name in names if name.endswith(STORAGE_SUFFIXES)}
        if names and storage_names != {database_path.name}:
            raise EdgesegError(
                f"The directory {path} is neither empty nor a bag as edgeseg writes it, so it is "
                "never overwritten.",
                f"Give another path for {format_parameter('bag')}.",
            )
        with (
            OutputFile(database_path, overwrite=overwrite, inputs=inputs) as database,
            OutputFile(metadata_path, overwrite=overwrite, inputs=inputs) as metadata,
        ):
            yield Ros2BagFiles(database, metadata)


class Ros2BagWriter(rosbag2.Writer):
    """`close` stores the last checkpoint. Always end with `abort`, to close the file.

    Args:
        files: the files from `claim_ros2_bag`, which are published at the first checkpoint.
    """

    def __init__(self, files: Ros2BagFiles) -> None:
        super().__init__(files.metadata.staging_path, version=BAG_VERSION)
        self.metapath, self._files = files.metadata.staging_path, files
        self._file = _CheckpointedFile(files.database.create_staging_file())
        self.storage = self._storage = _Storage(files.database.path, self._file)

    def prepare_checkpoint(self) -> SyncTask:
        """Return the task that makes the messages so far readable. The previous must have ended."""
        super().close()  # Only `close` generates metadata.yaml. Our storage commits and stays open.
        self.storage = self._storage
        return partial(self._store_checkpoint, self._file.prepare_checkpoint())

    def close(self) -> None:
        self.prepare_checkpoint()()

    def _store_checkpoint(self, store_pages: SyncTask) -> None:
        store_pages()
        if not self._files.database.is_published:
            self._files.database.publish()
        self._files.metadata.publish()


class _Storage(Sqlite3Writer):
    """SQLite is given no path. The base class puts it in a URI without escaping #, ? and %."""

    def __init__(self, path: Path, file: "_CheckpointedFile") -> None:
        self.path, self._vfs = path, _SingleFileVfs(file)
        self._database = apsw.Connection("bag", vfs=self._vfs.vfs_name)
        self._database.pragma("page_size", PAGE_SIZE)
        self._database.pragma("journal_mode", "MEMORY")
        self._database.execute("BEGIN;" + self.SQLITE_SCHEMA)
        self.cursor: Any = self._database.cursor()

    def close(self, version: int, metadata: str) -> None:
        self.cursor.execute("REPLACE INTO metadata VALUES(1, ?, ?)", (version, metadata))
        self.cursor.execute("COMMIT; BEGIN")

    def abort(self) -> None:
        self._database.close(force=True)
        self._vfs.unregister()


class _SingleFileVfs(apsw.VFS):
    def __init__(self, file: "_CheckpointedFile") -> None:
        self.vfs_name, self._file = f"edgeseg-{secrets.token_hex(8)}", file
        super().__init__(self.vfs_name, base="", iVersion=1)

    def xOpen(self, name: object, flags: list[int]) -> Any:
        return self._file

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False


class _CheckpointedFile:
    """An SQLite VFS file. New pages are appended at once, and changed ones wait in memory."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._checkpoint_size = 0
        self._changed_pages: dict[int, bytes] = {}  # by position, since the last checkpoint
        self._checkpoint_pages: dict[int, bytes] = {}  # those that the last task is storing

    def prepare_checkpoint(self) -> SyncTask:
        self._checkpoint_pages, self._changed_pages = self._changed_pages, {}
        self._checkpoint_size = self.xFileSize()
        return self._store_pages

    def _store_pages(self) -> None:
        os.fsync(self._descriptor)  # The changed pages refer to the appended ones.
        for position, page in sorted(self._checkpoint_pages.items()):
            write_at(self._descriptor, page, position)
        os.fsync(self._descriptor)

    def xWrite(self, data: bytes, offset: int) -> None:
        if offset < self._checkpoint_size:
            self._changed_pages[offset] = bytes(data)
        else:
            write_at(self._descriptor, data, offset)

    def xRead(self, amount: int, offset: int) -> bytes:
        start = offset % PAGE_SIZE
        page = self._changed_pages.get(offset - start) or self._checkpoint_pages.get(offset - start)
        return page[start : start + amount] if page else os.pread(self._descriptor, amount, offset)

    def xFileSize(self) -> int:
        return os.fstat(self._descriptor).st_size

    def xTruncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, max(size, self._checkpoint_size))

    def xClose(self) -> None:
        os.close(self._descriptor)

    def xSectorSize(self) -> int:
        return PAGE_SIZE

    def xDeviceCharacteristics(self) -> int:
        return 0

    def xFileControl(self, operation: int, pointer: int) -> bool:
        return False

    def _ignore_call(self, flags: int) -> None:
        """The bag's directory is already locked, and checkpoints do the syncing."""

    xLock = xUnlock = xSync = _ignore_call
