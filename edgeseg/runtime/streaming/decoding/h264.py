"""H.264 in CompressedImage messages, as Isaac ROS publishes it: one Annex B frame in each."""

import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import av

from edgeseg.errors import EdgesegError

NON_IDR_SLICE, IDR_SLICE, SEQUENCE_PARAMETERS = 1, 5, 7  # NAL unit types
# The profile_idc values whose sequence parameters include the chroma format (H.264, 7.3.2.1.1).
HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
MAX_HEADER_BYTES = 1024
MAX_REORDER_DISTANCE = 64  # messages

Tag = TypeVar("Tag")


class H264Decoder(Generic[Tag]):
    """Decodes one topic's messages, in order. It returns no frame that lacks a reference."""

    def __init__(self) -> None:
        self._codec = av.CodecContext.create("h264", "r")
        self._gap_detector = _GapDetector()
        self._tags: dict[int, Tag] = {}
        self._message_count = 0
        self._has_keyframe = False  # A subscription or a bag usually starts between two.

    def decode_message(self, content: Any, tag: Tag) -> Iterator[tuple[av.VideoFrame, Tag]]:
        """Yield the frames that are ready, each with the `tag` of its own message.

        Args:
            content: the message's data, as a bytes-like object.
            tag: any value that identifies the message.

        Raises:
            EdgesegError: this message is damaged, or an earlier one is missing. Frames resume at
                the next keyframe.
        """
        if not (packet_bytes := bytes(content)):
            raise EdgesegError("The H.264 message is empty.")
        packet = av.Packet(packet_bytes)
        packet.pts = self._message_count = self._message_count + 1
        self._tags[packet.pts] = tag
        self._tags.pop(packet.pts - MAX_REORDER_DISTANCE, None)
        is_after_gap = False
        if self._gap_detector.detect_gap(packet_bytes):
            is_after_gap = self._has_keyframe  # Otherwise no frame is due yet.
            yield from self.flush_frames()
        try:
            video_frames = self._codec.decode(packet)
            is_damaged = any(video_frame.is_corrupt for video_frame in video_frames)
        except av.FFmpegError:
            video_frames, is_damaged = [], self._has_keyframe
        if is_damaged:
            self._reset_codec()
        else:
            self._has_keyframe = self._has_keyframe or bool(video_frames)
            yield from self._attach_tags(video_frames)
        if is_after_gap or is_damaged:
            cause = "is damaged" if is_damaged else "follows a lost one"
            raise EdgesegError(f"The H.264 frame {cause}. Masks resume at the next keyframe.")

    def flush_frames(self) -> list[tuple[av.VideoFrame, Tag]]:
        """Return the frames that are held for reordering, and wait for a keyframe again."""
        video_frames = self._codec.decode(None)
        self._reset_codec()
        return self._attach_tags([frame for frame in video_frames if not frame.is_corrupt])

    def _reset_codec(self) -> None:
        self._codec.flush_buffers()
        self._has_keyframe = False

    def _attach_tags(self, video_frames: list[av.VideoFrame]) -> list[tuple[av.VideoFrame, Tag]]:
        return [
            (video_frame, self._tags.pop(video_frame.pts))
            for video_frame in video_frames
            if video_frame.pts in self._tags
        ]


class _GapDetector:
    """Tracks frame_num, since FFmpeg silently substitutes a lost reference frame."""

    def __init__(self) -> None:
        self._frame_num_bits = 0
        self._reference_frame_num: int | None = None

    def detect_gap(self, content: bytes) -> bool:
        """Return whether a reference frame is missing between the previous call and `content`."""
        for start_code in re.finditer(b"\0\0\1(?=.)", content, re.DOTALL):
            unit = content[start_code.end() : start_code.end() + MAX_HEADER_BYTES]
            unit_type, is_reference = unit[0] & 0x1F, bool(unit[0] & 0x60)
            try:
                if unit_type == SEQUENCE_PARAMETERS:
                    self._frame_num_bits = _read_frame_num_bits(_BitReader(unit))
                elif unit_type in (NON_IDR_SLICE, IDR_SLICE) and self._frame_num_bits:
                    return self._check_slice(_BitReader(unit), unit_type, is_reference)
            except ValueError:  # The decoder reports a truncated header.
                break
        return False

    def _check_slice(self, reader: "_BitReader", unit_type: int, is_reference: bool) -> bool:
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            reader.read_golomb()
        frame_num, previous_frame_num = (
            reader.read_bits(self._frame_num_bits),
            self._reference_frame_num,
        )
        # A frame that is not a reference has the number that the next reference will have.
        self._reference_frame_num = frame_num if is_reference else frame_num - 1
        if unit_type == IDR_SLICE or previous_frame_num is None:
            return False
        return (frame_num - previous_frame_num) % 2**self._frame_num_bits > 1


class _BitReader:
    """Reads a NAL unit's payload. Reading past its end raises ValueError."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\0\0\3", b"\0\0")
        self._bits, self._position = f"{int.from_bytes(payload, 'big'):0{8 * len(payload)}b}", 0

    def read_bits(self, count: int) -> int:
        self._position += count
        return int(self._bits[self._position - count : self._position], 2)

    def read_golomb(self) -> int:
        """Read an unsigned Exp-Golomb code."""
        zero_count = self._bits.index("1", self._position) - self._position
        return self.read_bits(2 * zero_count + 1) - 1


def _read_frame_num_bits(reader: _BitReader) -> int:
    """Parse a sequence parameter set as far as log2_max_frame_num."""
    profile = reader.read_bits(24) >> 16
    reader.read_golomb()  # seq_parameter_set_id
    if profile in HIGH_PROFILES:
        is_444 = reader.read_golomb() == 3
        if is_444:
            reader.read_bits(1)  # separate_colour_plane_flag
        for _ in ("bit_depth_luma", "bit_depth_chroma"):
            reader.read_golomb()
        has_scaling_lists = reader.read_bits(2) & 1
        for list_index in range((12 if is_444 else 8) if has_scaling_lists else 0):
            if reader.read_bits(1):
                _skip_scaling_list(reader, 16 if list_index < 6 else 64)
    return min(reader.read_golomb() + 4, 16)


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = reader.read_golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
            return
