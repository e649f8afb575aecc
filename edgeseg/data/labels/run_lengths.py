"""Decoders for the run-length encodings (RLE) of COCO and Label Studio."""

import numpy as np

from edgeseg.data.labels.shapes import MaskRegion, decode_compressed_rle
from edgeseg.imaging.size import Size

BRUSH_CHANNEL_COUNT = 4  # Label Studio stores a brush mask as an RGBA image of the full size.


def decode_coco_rle(counts: str | list[int], mask_size: Size, image_size: Size) -> list[MaskRegion]:
    """Decode a COCO mask, or raise ValueError if it does not have exactly the image's pixels.

    Args:
        counts: The lengths of alternating background and foreground runs in column-major order,
            as a list or as COCO's compressed string.
        mask_size: The size that the annotation records.
        image_size: The image's size.
    """
    from pycocotools import mask as coco

    if mask_size != image_size:
        raise ValueError(f"its mask is {mask_size}, and the image {image_size}")
    if isinstance(counts, str):
        is_covered = decode_compressed_rle({"counts": counts, "size": image_size[::-1]})
        # pycocotools does not detect runs that end early, so check the round trip.
        if coco.encode(is_covered.view(np.uint8))["counts"] == counts.encode():
            return [MaskRegion(is_covered)]
    elif sum(counts) == image_size.width * image_size.height and min(counts) >= 0:
        is_foreground_run = np.arange(len(counts)) % 2 == 1
        return [MaskRegion(np.repeat(is_foreground_run, counts).reshape(image_size).T)]
    raise ValueError("its run lengths do not add up to the image's area")


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._content, self._bit_offset = content, 0

    def read_bits(self, bit_count: int) -> int:
        """Return the next `bit_count` bits as an integer, with the most significant bit first."""
        start_byte = self._bit_offset // 8
        self._bit_offset += bit_count
        end_byte = (self._bit_offset + 7) // 8
        if end_byte > len(self._content):
            raise ValueError("its brush mask is truncated")
        window = int.from_bytes(self._content[start_byte:end_byte], "big")
        return window >> -self._bit_offset % 8 & (1 << bit_count) - 1


def decode_brush_rle(content: bytes, image_size: Size) -> list[MaskRegion]:
    """Decode a Label Studio brush mask, or raise ValueError if it does not fit the image.

    Args:
        content: A header, followed by runs that each repeat one byte or list literal bytes.
        image_size: The image's size.
    """
    reader = _BitReader(content)
    byte_count, word_bits = reader.read_bits(32), reader.read_bits(5) + 1
    length_bits = [reader.read_bits(4) + 1 for _ in range(4)]
    if (byte_count, word_bits) != (BRUSH_CHANNEL_COUNT * image_size.width * image_size.height, 8):
        raise ValueError(f"its brush mask is not for an image of {image_size}")
    rgba = bytearray()
    while len(rgba) < byte_count:
        is_repeat = reader.read_bits(1)
        run_length = reader.read_bits(length_bits[reader.read_bits(2)]) + 1
        literal_count, repeat_count = (1, run_length) if is_repeat else (run_length, 1)
        rgba += reader.read_bits(8 * literal_count).to_bytes(literal_count, "big") * repeat_count
    alpha = np.frombuffer(rgba, np.uint8, byte_count).reshape(*image_size[::-1], -1)[..., -1]
    return [MaskRegion(alpha > alpha.max() // 2)]  # The browser anti-aliases a stroke's edge.
