"""ROS 1 and ROS 2 bags as a source. Reading one needs no ROS."""

import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path, PosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.typesys import Stores, get_typestore

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.imaging.input_range import InputRange
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.preprocess import Image
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.decoding.h264 import H264Decoder
from edgeseg.runtime.streaming.decoding.pixel_conversion import PixelConverter
from edgeseg.runtime.streaming.frame import NANOSECOND, Frame, format_frame_name
from edgeseg.runtime.streaming.ros_messages import (
    IMAGE_TYPES,
    decode_image_message,
    get_header_time,
    is_h264,
)
from edgeseg.runtime.streaming.sources.base import DecodeErrors, Source

log = logging.getLogger(__name__)


class _UriSafePath(PosixPath):
    """rosbags formats a database's path into an SQLite URI, where #, ? and % have a meaning."""

    def __format__(self, _: str) -> str:
        return quote(os.fsencode(self))

    @property
    def stem(self) -> str:
        """rosbags gives this name to the temporary copy of a compressed database."""
        return re.sub(r"[#?%]", "_", super().stem)


class _Record(NamedTuple):
    """The metadata of one message, without its pixels."""

    message_index: int
    nanoseconds: int  # the recording time
    header: Any

    def make_frame(self, image: Image) -> Frame:
        recording_time = self.nanoseconds * NANOSECOND
        return Frame(
            image,
            format_frame_name(self.message_index),
            get_header_time(self.header) or recording_time,
            frame_id=self.header.frame_id,
            recording_time=recording_time,
        )


class BagReader(Source):
    """Yields the frames of one Image or CompressedImage topic.

    Args:
        path: a ROS 1 bag, a ROS 2 bag directory or one of its storage files.
        topic: the topic to read, or None if the bag has only one image topic.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """

    def __init__(self, path: Path, topic: str | None, input_range: InputRange | None) -> None:
        if path.is_file() and not path.suffix.islower():
            raise EdgesegError(
                f"The bag {path} needs a lowercase suffix.",
                f"Rename it to end in {path.suffix.lower()}.",
            )
        self._path, self.stem, self._input_range = path, path.resolve().stem, input_range
        self.files = list(path.iterdir()) if path.is_dir() else [path]
        with self._open_bag() as bag:
            message_counts = {
                name: topic_info.msgcount
                for name, topic_info in bag.topics.items()
                if topic_info.msgtype in IMAGE_TYPES and topic_info.msgcount
            }
            self._topic = _select_topic(list(message_counts), topic, path)
            self.frame_count = message_counts[self._topic]
            if self.frame_count > 1 and bag.duration > 1:
                frame_rate = (self.frame_count - 1) / (bag.duration * NANOSECOND)
                self.frame_rate = Fraction(min(1000, max(1, round(frame_rate))))

    @contextmanager
    def _open_bag(self) -> Iterator[AnyReader]:
        # Bags from Humble and earlier hold no definitions of their messages.
        typestore = get_typestore(Stores.ROS2_HUMBLE)
        try:
            with AnyReader([_UriSafePath(self._path)], default_typestore=typestore) as bag:
                yield bag
        except EdgesegError:
            raise
        except Exception as error:  # SQLite, decompressor and rosbags errors share no base class.
            raise EdgesegError(
                f"The bag {self._path} is corrupt or cut short ({get_first_line(error)}).",
                "`rosbag reindex`, `ros2 bag reindex` or `mcap recover` may repair it.",
            ) from error

    def __iter__(self) -> Generator[Frame, None, None]:
        self._errors, frame_count = DecodeErrors(), 0
        with self._open_bag() as bag:
            for frame in self._decode_messages(bag):
                if isinstance(frame, EdgesegError):
                    self._errors.add_error(frame_count, frame)
                    continue
                is_first = not frame_count and not self._errors.get_count()
                if is_first and (index := int(frame.name)):
                    log.warning("Skipped %d messages before the first H.264 keyframe.", index)
                yield frame
                frame_count += 1
        self.raise_errors()
        if not frame_count:
            raise EdgesegError(f"{self._topic} in {self._path} has no H.264 keyframe.")

    def _decode_messages(self, bag: AnyReader) -> Iterator[Frame | EdgesegError]:
        decoder, converter = H264Decoder[_Record](), PixelConverter(self._input_range, self._topic)
        records = bag.messages(bag.topics[self._topic].connections)
        for index, (connection, nanoseconds, content) in enumerate(records):
            try:
                message: Any = bag.deserialize(content, connection.msgtype)
                record = _Record(index, nanoseconds, message.header)
                if not is_h264(message):
                    pixels, pixel_format = decode_image_message(message, self._input_range)
                    yield record.make_frame(PIXEL_FORMATS[pixel_format].to_bgr(pixels))
                    continue
                for video_frame, source_record in decoder.decode_message(message.data, record):
                    yield source_record.make_frame(converter.convert_to_bgr(video_frame))
            except EdgesegError as error:
                yield error.with_cause(f"Message {index} of {self._topic}: {error.cause}")
            except AnyReaderError as error:
                yield EdgesegError(f"Message {index} of {self._topic}: {error}")
        for video_frame, source_record in decoder.flush_frames():
            yield source_record.make_frame(converter.convert_to_bgr(video_frame))


def _select_topic(topics: list[str], requested_topic: str | None, path: Path) -> str:
    if not topics:
        raise EdgesegError(f"The bag {path} holds no Image or CompressedImage messages.")
    matches = [
        name
        for name in topics
        if requested_topic is None or name.strip("/") == requested_topic.strip("/")
    ]
    if len(matches) != 1:
        problem = f"no images on {requested_topic}" if requested_topic else "several image topics"
        raise EdgesegError(
            f"{path} has {problem}.",
            f"Give {format_parameter('topic')}, one of: {', '.join(topics)}.",
        )
    return matches[0]
