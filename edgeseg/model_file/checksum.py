"""The checksum of a checkpoint or a model file, which covers every byte of the file."""

import zlib
from mmap import mmap

# The checksum is stored inside the file, so it is computed with this text in its position.
UNSET_CHECKSUM = "crc32:00000000"


def insert_checksum(content: bytes) -> bytes:
    """Return `content` with its checksum in place of the first UNSET_CHECKSUM."""
    return content.replace(UNSET_CHECKSUM.encode(), _format_checksum(zlib.crc32(content)), 1)


def matches_checksum(content: bytes | mmap, checksum: str) -> bool:
    """Return whether a file is unchanged since `insert_checksum` was applied to it.

    Args:
        content: the whole file.
        checksum: the checksum in its metadata, such as "crc32:0123abcd".
    """
    stored = checksum.encode()
    if (offset := content.find(stored)) < 0:
        return False
    with memoryview(content) as view:
        crc = zlib.crc32(UNSET_CHECKSUM.encode(), zlib.crc32(view[:offset]))
        return _format_checksum(zlib.crc32(view[offset + len(stored) :], crc)) == stored


def _format_checksum(crc: int) -> bytes:
    return b"crc32:%08x" % crc
