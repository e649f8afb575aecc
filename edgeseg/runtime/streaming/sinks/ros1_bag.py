"""A ROS 1 bag that has a valid index at every moment.

A reader finds the index through the file header. While the bag is open, the index lies past a gap
after the last chunk, and is moved before the chunks reach it. Closing removes the gap.
"""

import os
import struct
from functools import partial
from io import BytesIO

from rosbags import rosbag1
from rosbags.interfaces import Connection
from rosbags.rosbag1.reader import RecordType
from rosbags.rosbag1.writer import Header, WriteChunk

from edgeseg.files import write_at
from edgeseg.output_file import OutputFile
from edgeseg.runtime.streaming.sinks.sync import BackgroundSync, SyncTask

HEADER_POSITION = len(b"#ROSBAG V2.0\n")
# The gap holds the chunks of this many sync intervals, so writing seldom waits for a move.
GAP_INTERVAL_COUNT = 4
# It is also this multiple of the index's size, so the time spent on moves stays linear.
GAP_INDEX_MULTIPLE = 100
RECORD_OVERHEAD_BYTES = 4096  # an upper bound on the headers of a message and its chunk


class Ros1BagWriter(rosbag1.Writer):
    """Add every connection before the first message. Always end with `abort`, to close the file.

    Args:
        output: the locked output, which is published at the first checkpoint.
        sync: runs the caller's checkpoint tasks.
    """

    def __init__(self, output: OutputFile, sync: BackgroundSync) -> None:
        super().__init__(output.staging_path)
        self.open()
        assert self.bio
        self._file, self._output, self._sync = self.bio, output, sync
        self._index, self._indexed_chunk_count = BytesIO(), 0
        self._index_position = self._checkpoint_position = 0  # of the last checkpoint
        self._stored_index_size = 0
        self._chunk_limit = 0  # the index position in the header on disk; 0 until it is published

    def write(self, connection: Connection, timestamp: int, data: bytes | memoryview) -> None:
        if self._chunk_limit and self._get_end_position(len(data)) > self._chunk_limit:
            self._sync.wait_for_task()
            self.prepare_checkpoint(len(data))()
        super().write(connection, timestamp, data)

    def prepare_checkpoint(self, next_message_size: int = 0) -> SyncTask:
        """Return the task that makes the messages so far readable.

        The previous task must have ended.

        Args:
            next_message_size: the size in bytes of a message that must fit in the gap.
        """
        self._flush_chunks()
        position, index_size = self._file.tell(), self._index.tell()
        gap_size = (
            GAP_INTERVAL_COUNT * (position - self._checkpoint_position + next_message_size)
            + GAP_INDEX_MULTIPLE * index_size
        )
        if self._index_position - position < gap_size // 2:
            # The new index must not overlap the one that the header still refers to.
            stored_end = self._index_position + self._stored_index_size
            self._index_position, self._stored_index_size = max(position + gap_size, stored_end), 0
        self._checkpoint_position = position
        return self._prepare_index_update()

    def close(self) -> None:
        self.prepare_checkpoint()()
        self._index_position, self._stored_index_size = self._file.tell(), 0
        self._prepare_index_update()()
        self._file.truncate(self._index_position + self._stored_index_size)
        os.fsync(self._file.fileno())

    def _get_end_position(self, message_size: int) -> int:
        """Return an upper bound on where the open chunk ends once it holds another message."""
        # A message's entry in the chunk's own index is smaller than the message.
        chunk_size = 2 * self.chunks[-1].data.tell() + message_size
        return self._file.tell() + chunk_size + RECORD_OVERHEAD_BYTES

    def _flush_chunks(self) -> None:
        self.write_chunk(self.chunks[-1])
        self._file.flush()
        if not self._index.tell():
            for connection in self.connections:
                self.write_connection(connection, self._index)
        for chunk in self.chunks[self._indexed_chunk_count : -1]:
            _write_chunk_info(chunk, self._index)
            self._indexed_chunk_count += 1

    def _prepare_index_update(self) -> SyncTask:
        self._index.seek(self._stored_index_size)
        records, records_position = (
            self._index.read(),
            self._index_position + self._stored_index_size,
        )
        self._stored_index_size = self._index.tell()
        return partial(self._store_index, records, records_position)

    def _store_index(self, records: bytes, records_position: int) -> None:
        """The header changes only after everything that it refers to is on the device."""
        descriptor, header, header_bytes = self._file.fileno(), Header(), BytesIO()
        write_at(descriptor, records, records_position)
        os.fsync(descriptor)
        header.set_uint64("index_pos", self._index_position)
        header.set_uint32("conn_count", len(self.connections))
        header.set_uint32("chunk_count", self._indexed_chunk_count)
        header.write(header_bytes, RecordType.BAGHEADER)
        write_at(descriptor, header_bytes.getvalue(), HEADER_POSITION)
        os.fsync(descriptor)
        self._chunk_limit = self._index_position
        if not self._output.is_published:
            self._output.publish()


def _write_chunk_info(chunk: WriteChunk, index: BytesIO) -> None:
    header = Header()
    header.set_uint32("ver", 1)
    header.set_uint64("chunk_pos", chunk.pos)
    header.set_time("start_time", chunk.start)
    header.set_time("end_time", chunk.end)
    header.set_uint32("count", len(chunk.connections))
    header.write(index, RecordType.CHUNK_INFO)
    counts = b"".join(
        struct.pack("<LL", connection_id, len(messages))
        for connection_id, messages in chunk.connections.items()
    )
    index.write(struct.pack("<L", len(counts)) + counts)
